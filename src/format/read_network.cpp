#include <unordered_set>

#include "format/checksum.h"
#include "format/confine.h"
#include "format/expressions.h"
#include "format/network_text.h"
#include "support/containers.h"

namespace kiln::format {
namespace {

using Values = std::vector<Value>;

// What a network shares with its inner networks.
struct Tables {
  std::vector<Sym> expressions;
  std::vector<std::shared_ptr<const Origin>> origins;
  std::span<const std::string> kernel_sources;
};

DType dtype_of(const std::string& name) {
  const auto type = parse_dtype(name);
  expect(type.has_value(), "a value has the unknown type {:?}", name);
  return *type;
}

ScalarOp function_of(const Json& node) {
  const std::string name = node.at("function");
  const auto* found = std::ranges::find(kScalarOps, name, &ScalarOpTraits::name);
  expect(found != std::end(kScalarOps), "a node has the unknown function {:?}", name);
  return static_cast<ScalarOp>(found - std::begin(kScalarOps));
}

std::vector<int> distinct_axes(const Json& json, size_t rank) {
  std::vector<int> axes;
  for (const Json& axis : json) position_or_append(axes, position_in(axis, rank));
  expect(axes.size() == json.size(), "an axis is named twice");
  return axes;
}

// The types of all nodes but the sources are inferred again.
class Reader {
 public:
  // An inner network may use the sizes that are known around it.
  explicit Reader(const Tables& tables, const Reader* outer = nullptr)
      : tables_(tables), is_inner_(outer != nullptr), known_(is_inner_ ? outer->known_ : std::unordered_set<Sym>()) {}

  Network read(const Json& json) {
    Network& network = net_.network();
    expect(!is_inner_ || json.at("size_inputs").empty(), "an inner network has integer inputs");
    for (const Json& input : json.at("inputs")) learn(input.at("type").at("shape"));
    learn(json.at("size_inputs"));
    network.size_inputs = sizes(json.at("size_inputs"));
    inputs_ = mapped(json.at("inputs"), [&](const Json& each) { return net_.input(port(each)); });
    weights_ = mapped(json.at("weights"), [&](const Json& each) { return net_.weight(port(each)); });
    for (const Value weight : weights_)
      expect(element_count(weight->shape).constant().has_value(), "a weight is dynamic");
    // They come first, since the first that fails gives its reason.
    for (const Json& each : json.at("requirements")) {
      expect(!expression(each.at("condition")).varies(), "a requirement varies");
      net_.require(expression(each.at("condition")), each.at("reason"));
    }
    for (const Json& each : json.at("nodes")) add(each);
    for (const Json& each : json.at("outputs")) {
      const Value result = value(each.at("value"));
      net_.output(each.at("name"), result, order(each, result->shape.size()));
    }
    for (const Json& each : json.at("updates")) {
      const int input = position_in(each.at("input"), inputs_.size());
      expect(std::ranges::count(network.updates, input, &Network::Update::input) == 0, "an input is updated twice");
      net_.update(input, value(each.at("value")));
    }
    for (const Json& each : json.at("effects")) {
      position_or_append(network.effects, nodes_[position_in(each, nodes_.size())].value);
    }
    std::erase(network.effects, nullptr);
    network.size_outputs = sizes(json.at("size_outputs"));
    return net_.finish();
  }

 private:
  struct Built {
    Value value = nullptr;  // None for a node that only others read, or that has only an effect.
    Values results;         // Those of a call, or the keys of a sort.
  };

  Sym expression(const Json& json) const { return tables_.expressions[position_in(json, tables_.expressions.size())]; }

  void learn(const Json& given) {
    for (const Json& each : given) {
      for (const Sym leaf : is_inner_ ? std::vector<Sym>() : leaves(expression(each))) known_.insert(leaf);
    }
  }

  Sym expect_known(Sym whole) const {
    for (const Sym leaf : leaves(whole)) {
      expect(leaf.varies() || known_.contains(leaf), "the size {} is used where it has no value", leaf);
    }
    return whole;
  }
  Sym known_expression(const Json& json) const { return expect_known(expression(json)); }

  Sym size(const Json& json) const {
    expect(!expression(json).varies(), "a size depends on a loop variable");
    return known_expression(json);
  }
  std::vector<Sym> sizes(const Json& json) const {
    return mapped(json, [&](const Json& each) { return size(each); });
  }
  Coordinates coordinates(const Json& node) const {
    return mapped(node.at("coordinates"), [&](const Json& each) { return known_expression(each); });
  }

  Shape shape(const Json& json) {
    const Shape extents = sizes(json.at("shape"));
    expect(std::cmp_less_equal(extents.size(), kMostRank), "a value has {} dimensions", extents.size());
    for (const Sym extent : extents) net_.require(extent >= 0, "no size may be negative");
    return extents;
  }
  TensorType type(const Json& json) { return {dtype_of(json.at("dtype")), shape(json)}; }

  Order order(const Json& port, size_t rank) const {
    const Order axes = distinct_axes(port.at("order"), rank);
    expect(axes.size() == rank, "an order leaves out a dimension");
    return is_inner_ ? row_major(rank) : axes;
  }
  Port port(const Json& json) {
    const TensorType declared = type(json.at("type"));
    return {json.at("name"), declared, order(json, declared.shape.size()), json.at("stable")};
  }

  Value value(const Json& json) const {
    const Value found = nodes_[position_in(json, nodes_.size())].value;
    expect(found != nullptr, "a node that has no value is read");
    return found;
  }
  Values operands(const Json& node, size_t least, size_t most = SIZE_MAX) const {
    const Json& list = node.at("operands");
    expect(list.size() >= least && list.size() <= most, "a {} has {} operands", node.at("op").dump(), list.size());
    return mapped(list, [&](const Json& each) { return value(each); });
  }

  void add(const Json& node) {
    static const std::unordered_map<std::string_view, Built (Reader::*)(const Json&)> kPrimitives = {
        {"input", &Reader::input},
        {"weight", &Reader::weight},
        {"literal", &Reader::literal},
        {"iota", &Reader::iota},
        {"map", &Reader::map},
        {"view", &Reader::view},
        {"check", &Reader::check},
        {"concat", &Reader::concat},
        {"reduce", &Reader::reduce},
        {"segment_reduce", &Reader::segment_reduce},
        {"scan", &Reader::scan},
        {"scatter", &Reader::scatter},
        {"argsort", &Reader::argsort},
        {"sorted_keys", &Reader::result},
        {"matmul", &Reader::matmul},
        {"convolution", &Reader::convolution},
        {"attention", &Reader::attention},
        {"read_size", &Reader::read_size},
        {"branch", &Reader::branch},
        {"loop", &Reader::loop},
        {"custom_kernel", &Reader::custom_kernel},
        {"result", &Reader::result}};
    const std::string name = node.at("op");
    const auto found = kPrimitives.find(name);
    expect(found != kPrimitives.end(), "a node has the unknown primitive {:?}", name);
    const auto& origins = tables_.origins;
    net_.set_origin(node.contains("origin") ? origins[position_in(node["origin"], origins.size())] : nullptr);
    nodes_.push_back((this->*found->second)(node));
  }

  Built input(const Json& node) { return {inputs_[position_in(node.at("index"), inputs_.size())]}; }
  Built weight(const Json& node) { return {weights_[position_in(node.at("index"), weights_.size())]}; }

  Built literal(const Json& node) {
    const auto [dtype, extents] = type(node.at("type"));
    const int64_t bits = integer_in(node.at("bits"));
    return {is_float(dtype) ? net_.literal(std::bit_cast<double>(bits), dtype, extents)
                            : net_.literal(bits, dtype, extents)};
  }

  Built iota(const Json& node) {
    return {confined_iota(net_, type(node.at("type")), known_expression(node.at("value")))};
  }

  Built map(const Json& node) {
    const ScalarOp function = function_of(node);
    const Values x = operands(node, traits(function).arity, traits(function).arity);
    if (function == ScalarOp::Cast) return {net_.cast(x[0], dtype_of(node.at("dtype")))};
    if (function == ScalarOp::Bitcast) return {net_.bitcast(x[0], dtype_of(node.at("dtype")))};
    return {net_.map(function, x)};
  }

  Built view(const Json& node) {
    return {
        confined_view(net_, shape(node), {coordinates(node), known_expression(node.at("valid"))}, operands(node, 1))};
  }

  Built scatter(const Json& node) {
    return {confined_scatter(net_, {coordinates(node), function_of(node)}, operands(node, 3))};
  }

  Built check(const Json& node) {
    const Values x = operands(node, 1, 1);
    const Json& raises = node.at("raises");
    const Fault fault = raises == "index" ? Fault::Index : raises == "assertion" ? Fault::Assertion : Fault::Input;
    const op::Check rule{size(node.at("bound")), node.at("wraps"), fault, node.at("message")};
    return {net_.copy({rule, DType::I64, x[0]->shape}, x)};
  }

  Built concat(const Json& node) {
    const Values parts = operands(node, 1);
    return {net_.concat(parts, position_in(node.at("axis"), parts[0]->rank()))};
  }

  Built reduce(const Json& node) {
    const Value x = operands(node, 1, 1)[0];
    return {net_.reduce(function_of(node), x, distinct_axes(node.at("axes"), x->rank()))};
  }

  Built segment_reduce(const Json& node) {
    const Values x = operands(node, 3, 3);
    return {confined_segment_reduce(net_, function_of(node), x[0], x[1], x[2])};
  }

  Value rows(const Json& node) const {
    const Value x = operands(node, 1, 1)[0];
    expect(x->rank() > 0, "a scan or a sort has no dimension");
    return x;
  }

  Built scan(const Json& node) { return {net_.scan(function_of(node), rows(node), rows(node)->rank() - 1)}; }

  Built argsort(const Json& node) {
    const auto [keys, positions] =
        net_.sort(rows(node), rows(node)->rank() - 1, node.at("descending"), size(node.at("count")));
    return {positions, {keys}};
  }

  Built matmul(const Json& node) {
    const Values x = operands(node, 2, 3);
    return {net_.matmul(x[0], x[1], x.size() > 2 ? x[2] : nullptr)};
  }

  Built convolution(const Json& node) {
    const Values x = operands(node, 2, 3);
    expect(x[0]->rank() > 2 && x[1]->rank() == x[0]->rank(), "a convolution's operands have one rank, of 3 or more");
    const auto per_axis = [&](const char* name, int64_t least) {
      expect(std::ssize(node.at(name)) == x[0]->rank() - 2, "a convolution needs a {} for each dimension", name);
      return mapped(node.at(name), [&](const Json& each) { return integer_in(each, least, INT32_MAX); });
    };
    const op::Convolution window{per_axis("stride", 1), per_axis("padding", 0), per_axis("dilation", 1),
                                 integer_in(node.at("groups"), 1, INT32_MAX)};
    net_.require(equal(x[1]->shape[0] % window.groups, 0), "a convolution's groups must divide its channels");
    return {net_.convolution(x[0], x[1], x.size() > 2 ? x[2] : nullptr, window)};
  }

  Built attention(const Json& node) {
    const Values x = operands(node, 3, 4);
    net_.require(x[1]->shape.at(1) > 0 | equal(x[0]->shape.at(1), 0), "attention needs a head of keys");
    return {net_.attention(x[0], x[1], x[2], x.size() > 3 ? x[3] : nullptr,
                           {std::bit_cast<double>(integer_in(node.at("scale_bits"))), node.at("causal")})};
  }

  Built read_size(const Json& node) {
    const Sym symbol = expression(node.at("symbol"));
    expect(symbol->kind == Sym::Kind::Size, "what is read from data must be a plain size");
    expect(known_.insert(symbol).second, "the size {} gets a second value", symbol);
    net_.read_size(operands(node, 1, 1)[0], symbol);
    return {};
  }

  std::shared_ptr<const Network> inner(const Json& json) const {
    auto network = std::make_shared<const Network>(Reader(tables_, this).read(json));
    for (const Network::Output& output : network->outputs) {
      for (const Sym extent : output.value->shape) expect_known(extent);
    }
    return network;
  }

  Built branch(const Json& node) {
    return {nullptr, net_.call(op::Branch{inner(node.at("if_true")), inner(node.at("if_false"))}, operands(node, 1))};
  }

  Built loop(const Json& node) {
    return {nullptr, net_.call(op::Loop{inner(node.at("condition")), inner(node.at("body"))}, operands(node, 0))};
  }

  Built custom_kernel(const Json& node) {
    constexpr int kMostThreads = 1024;
    const std::string name = node.at("name");
    const auto source = std::ranges::find(tables_.kernel_sources, node.at("source_checksum").get<uint64_t>(), checksum);
    if (source == tables_.kernel_sources.end()) {
      fail(Fault::Unsupported,
           "the model calls the custom kernel {:?}, and files hold no source: pass the text that it was compiled "
           "from in `kernels`",
           name);
    }
    const op::CustomKernel kernel{name,
                                  *source,
                                  sizes(node.at("sizes")),
                                  size(node.at("blocks")),
                                  static_cast<int>(integer_in(node.at("threads"), 1, kMostThreads)),
                                  mapped(node.at("results"), [&](const Json& each) { return type(each); })};
    return {nullptr, net_.call(kernel, operands(node, 0))};
  }

  Built result(const Json& node) {
    const Values& results = nodes_[position_in(node.at("operands").at(0), nodes_.size())].results;
    return {results[position_in(node.value("index", Json(0)), results.size())]};
  }

  const Tables& tables_;
  bool is_inner_;
  std::unordered_set<Sym> known_;  // The symbols that have a value so far.
  Builder net_;
  Values inputs_;
  Values weights_;
  std::vector<Built> nodes_;
};

}  // namespace

Network read_network(std::string_view source, std::span<const std::string> kernel_sources) {
  const Json document = parse_json(source);
  const auto origin = [](const Json& row) {
    return std::make_shared<const Origin>(Origin{row.at(0), row.at(1), row.at(2)});
  };
  const Tables tables{read_expressions(document.at("expressions"), false), mapped(document.at("origins"), origin),
                      kernel_sources};
  return Reader(tables).read(document.at("network"));
}

}  // namespace kiln::format
