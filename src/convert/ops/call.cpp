#include "convert/ops/call.h"

#include <ranges>

namespace kiln::ops {
namespace {

using aten::Argument;

// Booleans, then integers, then floating-point numbers.
int category(DType type) { return is_float(type) ? 2 : static_cast<int>(type != DType::Bool); }

DType promote(DType a, DType b) {
  const auto [low, high] = std::minmax(a, b);
  if (low == DType::U8 && high == DType::I8) return DType::I16;
  return low == DType::F16 && high == DType::BF16 ? DType::F32 : high;
}

std::optional<double> number_of(const Argument& argument) {
  if (const auto* real = std::get_if<double>(&argument.value)) return *real;
  if (const auto* size = std::get_if<Sym>(&argument.value)) return size->constant();
  if (const auto* flag = std::get_if<aten::Bool>(&argument.value)) return flag->value.constant();
  return std::nullopt;
}

bool is_read(const Network& network, Sym symbol) {
  return std::ranges::any_of(network.effects, [&](Value effect) { return effect->op == Op(op::ReadSize{symbol}); });
}

// Gives a converter's result the recorded type, and a value to each new size that is one of its dimensions.
Value finished(const Call& c, Tensor result, int position) {
  const auto* meta = std::get_if<aten::TensorMeta>(&c.node.results.at(position));
  if (!result || meta == nullptr) return nullptr;
  const Shape& recorded = meta->type.shape;
  result = result.to(meta->type.dtype);
  if (recorded.empty()) return result.reshape({}).value();
  for (int axis = 0; axis < std::min<int>(result.rank(), std::ssize(recorded)); ++axis) {
    if (!contains(c.node.new_sizes, recorded[axis]) || is_read(c.net.network(), recorded[axis])) continue;
    c.net.read_size(c.net.size(result.size(axis)), recorded[axis]);
    result = result.slice(axis, 0, recorded[axis]);
  }
  return result.value();
}

}  // namespace

std::vector<std::string> split(std::string_view words, char separator) {
  std::vector<std::string> parts;
  for (const auto word : std::views::split(words, separator)) parts.emplace_back(word.begin(), word.end());
  return parts;
}

bool Call::named(std::string_view part) const { return node.op.find(part) != std::string::npos; }

const Argument& Call::argument(Key key) const {
  static const Argument none;
  size_t position = key.position;
  if (key.names != nullptr) {
    position = std::ranges::find_first_of(node.argument_names, split(key.names, '|')) - node.argument_names.begin();
  }
  return position < node.arguments.size() ? node.arguments[position] : none;
}

bool Call::has(Key key) const { return !std::holds_alternative<std::monostate>(argument(key).value); }
bool Call::is_tensor(Key key) const { return std::holds_alternative<aten::TensorRef>(argument(key).value); }

std::vector<Argument> Call::items(Key key) const {
  if (const auto* list = std::get_if<Argument::List>(&argument(key).value)) return *list;
  return has(key) ? std::vector{argument(key)} : std::vector<Argument>{};
}

Tensor Call::operand(const Argument& argument) const {
  return tensor_of(std::visit(Overloaded{[](std::monostate) -> Value { return nullptr; },
                                         [&](aten::TensorRef tensor) { return conversion.value_of(tensor); },
                                         [&](aten::FloatRef real) { return conversion.value_of(real.tensor); },
                                         [&](Sym size) { return net.size(size); },
                                         [&](aten::Bool flag) { return net.size(flag.value, DType::Bool); },
                                         [&](double real) { return net.literal(real, DType::F64); },
                                         [&](const auto&) -> Value { refuse("an operand is no tensor or number"); }},
                              argument.value));
}

Tensor Call::tensor(Key key) const { return operand(argument(key)); }

Tensors Call::tensors(Key key) const {
  return mapped(items(key), [&](const Argument& item) { return operand(item); });
}

Tensor Call::operand(Key key, DType type) const { return has(key) ? tensor(key).to(type) : Tensor(); }

Tensor Call::element(Key key) const {
  const DType type = dtype();
  if (!is_integer(type)) return operand(key, type);
  const int64_t least = identity_of(ScalarOp::Max, type).integer;
  const int64_t most = identity_of(ScalarOp::Min, type).integer;
  const auto rule = [&](auto number) { return text("{} cannot hold the number {}", type, number); };
  if (const auto* real = std::get_if<double>(&argument(key).value)) {
    require(*real >= static_cast<double>(least) && *real < static_cast<double>(most) + 1, rule(*real));
  } else if (const auto* whole = std::get_if<Sym>(&argument(key).value); whole != nullptr && type != DType::I64) {
    // An unsigned type takes negative integers too, which wrap.
    require(*whole >= (least == 0 ? -most : least) & *whole <= most, rule(*whole));
  }
  return operand(key, type);
}

Tensor Call::widened(Key key) const {
  if (!has(key)) return {};
  const Tensor x = tensor(key);
  return (x.rank() == 0 ? x : x.to(dtype())).to(compute_type(dtype()));
}

DType Call::common_type(Key first, Key second) const {
  // A tensor with dimensions outranks one with none, which outranks a number, unless the lesser's category is higher.
  const auto ranked = [&](Key key) {
    const Tensor x = tensor(key);
    if (is_tensor(key)) return std::pair(x.rank() > 0 ? 2 : 1, x.dtype());
    return std::pair(0, is_float(x.dtype()) ? DType::F32 : x.dtype());
  };
  const auto [lesser, greater] = std::minmax({ranked(first), ranked(second)});
  const bool both_count = lesser.first == greater.first || category(lesser.second) > category(greater.second);
  return both_count ? promote(lesser.second, greater.second) : greater.second;
}

Sym Call::size_of(const Argument& argument) const {
  if (const auto* size = std::get_if<Sym>(&argument.value)) return *size;
  if (const auto* flag = std::get_if<aten::Bool>(&argument.value)) return flag->value;
  refuse("an argument that should be an integer is not");
}

Sym Call::size(Key key) const { return size_of(argument(key)); }

Shape Call::sizes(Key key, int count) const {
  const Shape sizes = mapped(items(key), [&](const Argument& item) { return size_of(item); });
  return count > 0 && sizes.size() == 1 ? Shape(count, sizes[0]) : sizes;
}

int64_t Call::known(Sym size) const {
  if (const auto value = size.constant()) return *value;
  refuse(text("it needs a fixed value in place of {}", size));
}

int64_t Call::integer(Key key, int64_t if_none) const { return has(key) ? known(size(key)) : if_none; }

std::vector<int64_t> Call::integers(Key key, int count) const {
  return mapped(sizes(key, count), [&](Sym size) { return known(size); });
}

std::optional<double> Call::number(Key key) const { return number_of(argument(key)); }
double Call::real(Key key, double if_none) const { return has(key) ? reals(key).at(0) : if_none; }

std::vector<double> Call::reals(Key key) const {
  return mapped(items(key), [&](const Argument& item) {
    if (const auto value = number_of(item)) return *value;
    refuse("it needs a fixed number in place of one that varies between calls");
  });
}

bool Call::flag(Key key) const { return integer(key) != 0; }

std::string Call::string(Key key) const {
  const auto* value = std::get_if<std::string>(&argument(key).value);
  return value != nullptr ? *value : "";
}

int Call::wrap(int64_t dimension, int rank) const {
  const int count = std::max(rank, 1);
  require(dimension >= -count && dimension < count, text("a tensor of rank {} has no dimension {}", rank, dimension));
  return static_cast<int>((dimension + count) % count);
}

int Call::axis(Key key, std::optional<int> rank) const { return wrap(integer(key), rank ? *rank : tensor().rank()); }

Axes Call::axes(Key key) const {
  const int rank = tensor().rank();
  return rank == 0 ? Axes{} : mapped(integers(key), [&](int64_t dimension) { return wrap(dimension, rank); });
}

Axes Call::reduced_axes(Key key) const { return items(key).empty() ? tensor().axes() : axes(key); }

DType Call::dtype(int result) const { return std::get<aten::TensorMeta>(node.results.at(result)).type.dtype; }
const Shape& Call::shape(int result) const { return std::get<aten::TensorMeta>(node.results.at(result)).type.shape; }
bool Call::used(int result) const { return result < std::ssize(node.used) && node.used[result]; }

Tensor Call::full(const Shape& shape, const Operand& number, DType type) const {
  return tensor_of(net.literal(Scalar{}, type, shape)).filled(number);
}

Tensor Call::iota(const Shape& shape, const Condition& element, DType type) const {
  return tensor_of(net.iota(shape, element, type));
}

Tensor Call::arange(Sym length, DType type) const {
  return iota({length}, [](const Coordinates& at) { return at[0]; }, type);
}

std::string Call::about(const std::string& message) const {
  return node.origin ? text("{} ({}): {}", node.origin->node, node.op, message) : text("{}: {}", node.op, message);
}

void Call::refuse(const std::string& reason) const { throw Error(Fault::Unsupported, reason); }
void Call::require(Sym condition, const std::string& rule) const { net.require(condition, about(rule)); }

Index Call::checked(Tensor indices, Tensor x, int axis, bool wraps) const {
  const std::string rule = text("index {{value}} is out of range for dimension {} of size {{bound}}", axis);
  return net.check_index(indices.value(), x.size(axis), wraps, about(rule));
}

Sym Call::read_size(Tensor scalar) const {
  const Value value = scalar.reshape({}).to(DType::I64).value();
  const auto& effects = net.network().effects;
  for (const Value effect : effects) {
    if (effect->is<op::ReadSize>() && effect->operands[0] == value) return effect->as<op::ReadSize>()->symbol;
  }
  const auto fresh = std::ranges::find_if(node.new_sizes, [&](Sym size) { return !is_read(net.network(), size); });
  // A size is known by its name, and a subgraph's nodes may have the names of those around it.
  const std::string name =
      text("{}_count{}{}", node.origin ? node.origin->node : "", effects.size(), std::string(conversion.depth, '\''));
  const Sym symbol = fresh != node.new_sizes.end() ? *fresh : Sym::size(name, {.lo = 0}, 64);
  net.read_size(value, symbol);
  return symbol;
}

void Table::add(std::string_view names, Tensor (*convert)(const Call&)) {
  add_each(names, [convert](const Call& c) { return Tensors{convert(c)}; });
}

void Table::add(std::string_view names, Tensors (*convert)(const Call&)) { add_each(names, convert); }

void Table::add_each(std::string_view names, const std::function<Tensors(const Call&)>& convert) {
  const auto adapted = [convert](const Conversion& conversion) {
    const Call c(conversion);
    Tensors results = convert(c);
    results.resize(c.node.results.size());
    return mapped(axes_between(0, static_cast<int>(results.size())), [&](int i) { return finished(c, results[i], i); });
  };
  for (std::string& name : split(names, ' ')) {
    const size_t colons = name.find("::");
    registry_.add(colons == std::string::npos ? "aten." + name : name.replace(colons, 2, "."), {.convert = adapted});
  }
}

}  // namespace kiln::ops
