// From JSON to a Program. python/torch_kiln/_lowering/serialize.py writes the format.
#include <charconv>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "aten/program.h"
#include "support/containers.h"

namespace kiln::aten {
namespace {

using Json = nlohmann::json;

template <class T>
T named(const std::unordered_map<std::string_view, T>& table, const std::string& name) {
  const auto found = table.find(name);
  ensure(found != table.end(), "the program holds the unknown name '{}'", name);
  return found->second;
}

DType read_dtype(const std::string& name) {
  const std::optional<DType> type = parse_dtype(name);
  if (!type) fail(Fault::Unsupported, "there are no {} tensors in an engine", name);
  return *type;
}

// Floats travel as text, since JSON has no infinity or NaN.
double read_float(const std::string& digits) {
  double value = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), value);
  return value;
}

class Reader {
 public:
  explicit Reader(const Json& symbols) {
    for (const auto& [key, symbol] : symbols.items()) {
      symbols_[key] = Sym::size(symbol.at("name"), {symbol.at("min"), symbol.at("max")}, symbol.at("hint"));
    }
  }

  Graph graph(const Json& json) const {
    return {.nodes = mapped(json.at("nodes"), [&](const Json& item) { return node(item); }),
            .inputs = json.at("inputs"),
            .outputs = arguments(json.at("outputs"))};
  }

  std::vector<Requirement> requirements(const Json& json) const {
    return mapped(json, [&](const Json& item) { return Requirement{size(item.at(0)), item.at(1)}; });
  }

 private:
  // A number, a symbol's key, or [operation, first, second].
  Sym size(const Json& json) const {
    if (json.is_number()) return json.get<int64_t>();
    if (json.is_string()) return symbols_.at(json);
    static const std::unordered_map<std::string_view, Sym (*)(Sym, Sym)> kOperations = {
        {"+", operator+},   {"*", operator*},
        {"//", operator/},  {"%", operator%},
        {"min", min},       {"max", max},
        {"<=", operator<=}, {"<", operator<},
        {"==", equal},      {"!=", [](Sym a, Sym b) { return !equal(a, b); }}};
    return named(kOperations, json.at(0))(size(json.at(1)), size(json.at(2)));
  }

  std::vector<Sym> sizes(const Json& json) const {
    return mapped(json, [&](const Json& item) { return size(item); });
  }

  Argument argument(const Json& json) const {
    if (json.is_null()) return {};
    if (json.is_array()) return {arguments(json)};
    const std::string& kind = json.begin().key();
    const Json& value = json.front();
    if (kind == "tensor") return {TensorRef{value.at(0), value.at(1)}};
    if (kind == "float_of") return {FloatRef{{value.at(0), value.at(1)}}};
    if (kind == "int") return {size(value)};
    if (kind == "bool") return {Bool{size(value)}};
    if (kind == "float") return {read_float(value)};
    if (kind == "dtype") return {read_dtype(value)};
    if (kind == "graph") return {std::make_shared<const Graph>(graph(value))};
    return {value.get<std::string>()};
  }

  Argument::List arguments(const Json& json) const {
    return mapped(json, [&](const Json& item) { return argument(item); });
  }

  ResultMeta result(const Json& json) const {
    if (json.is_null()) return {};
    if (json.contains("int")) return size(json.front());
    if (json.contains("bool")) return Bool{size(json.front())};
    return TensorMeta{
        {read_dtype(json.at("dtype")), sizes(json.at("shape"))}, sizes(json.at("strides")), size(json.at("offset"))};
  }

  Node node(const Json& json) const {
    return {.op = json.at("op"),
            .argument_names = json.at("argument_names"),
            .arguments = arguments(json.at("arguments")),
            .results = mapped(json.at("results"), [&](const Json& item) { return result(item); }),
            .used = json.at("used"),
            .new_sizes = sizes(json.at("new_sizes")),
            .origin = std::make_shared<const Origin>(Origin{json.at("name"), json.at("module"), json.at("source")}),
            .requirements = requirements(json.at("requirements")),
            .refusal = json.at("refusal"),
            .after = json.at("after"),
            .key = json.at("key")};
  }

  std::unordered_map<std::string, Sym> symbols_;
};

}  // namespace

Program import_program(std::string_view json) {
  static const std::unordered_map<std::string_view, Role> kRoles = {
      {"argument", Role::Argument}, {"state", Role::State}, {"weight", Role::Weight}};
  const Json document = Json::parse(json);
  const Reader reader(document.at("symbols"));
  return {.graph = reader.graph(document.at("graph")),
          .roles = mapped(document.at("roles"), [](const Json& role) { return named(kRoles, role); }),
          .requirements = reader.requirements(document.at("requirements"))};
}

}  // namespace kiln::aten
