#include "network/builder.h"

#include <algorithm>

#include "network/axes.h"
#include "support/containers.h"
#include "support/hash.h"

namespace kiln {
namespace {

uint64_t hash_of(const Node& node) {
  uint64_t hash = mix(node.op.index(), static_cast<uint64_t>(node.dtype));
  for (const Sym extent : node.shape) hash = mix(hash, extent->hash);
  for (const Value operand : node.operands) hash = mix(hash, operand->id);
  std::visit(Overloaded{[&](const op::Input& input) { hash = mix(hash, input.index); },
                        [&](const op::Weight& weight) { hash = mix(hash, weight.index); },
                        [&](const op::Iota& iota) { hash = mix(hash, iota.value->hash); },
                        [&](const op::Literal& literal) {
                          hash = mix(mix(hash, std::bit_cast<uint64_t>(literal.value.real)), literal.value.integer);
                        },
                        [&](const op::View& view) {
                          for (const Sym coordinate : view.coordinates) hash = mix(hash, coordinate->hash);
                        },
                        [](const auto&) {}},
             node.op);
  return hash;
}

// Checks of the same indices against the same bound are one check, whichever operator asked first.
bool same_operation(const Node& a, const Node& b) {
  const auto* first = a.as<op::Check>();
  const auto* second = b.as<op::Check>();
  if (first == nullptr || second == nullptr || first->fault != Fault::Index) return a.op == b.op;
  return first->bound == second->bound && first->wraps == second->wraps && first->fault == second->fault;
}

Port& complete(Port& port) {
  if (port.order.empty()) port.order = row_major(port.type.shape.size());
  check_order(port.order, port.type.shape.size());
  return port;
}

Order moving_last(int rank, int axis) {
  Order order = row_major(rank);
  const auto moved = order.begin() + checked_axis(axis, rank);
  std::rotate(moved, moved + 1, order.end());
  return order;
}

}  // namespace

Builder::Builder(const Network& interface)
    : network_{.inputs = interface.inputs,
               .size_inputs = interface.size_inputs,
               .weights = interface.weights,
               .size_outputs = interface.size_outputs,
               .requirements = interface.requirements,
               .runs_once = interface.runs_once} {
  for (const Requirement& requirement : network_.requirements) required_.insert(requirement.condition);
}

Network Builder::finish() {
  auto& effects = network_.effects;
  std::ranges::sort(effects, {}, &Node::id);
  effects.erase(std::ranges::unique(effects).begin(), effects.end());
  verify(network_);
  known_.clear();
  return std::move(network_);
}

Value Builder::append(Node node) {
  const uint64_t hash = hash_of(node);
  for (auto [entry, end] = known_.equal_range(hash); entry != end; ++entry) {
    const Node& other = *entry->second;
    if (other.operands == node.operands && other.type() == node.type() && same_operation(other, node)) return &other;
  }
  node.id = static_cast<int>(network_.nodes.size());
  if (node.id == kMostNodes) fail(Fault::Unsupported, "an engine may have {} nodes, and this needs more", kMostNodes);
  network_.nodes.push_back(std::make_unique<Node>(std::move(node)));
  return known_.emplace(hash, network_.nodes.back().get())->second;
}

Value Builder::add(Op op, DType type, Shape shape, std::vector<Value> operands) {
  Node node{std::move(op), type, std::move(shape), std::move(operands), origin_};
  verify(node);
  const Value simpler = simplify(node);
  return simpler != nullptr ? simpler : append(std::move(node));
}

Value Builder::copy(const Node& node, std::vector<Value> operands) {
  return add(node.op, node.dtype, node.shape, std::move(operands));
}

Value Builder::input(Port port) {
  network_.inputs.push_back(complete(port));
  return add(op::Input{static_cast<int>(network_.inputs.size()) - 1}, port.type.dtype, port.type.shape, {});
}

Value Builder::weight(Port port) {
  network_.weights.push_back(complete(port));
  return add(op::Weight{static_cast<int>(network_.weights.size()) - 1}, port.type.dtype, port.type.shape, {});
}

void Builder::output(std::string name, Value value, Order order) {
  Port port{std::move(name), value->type(), std::move(order)};
  network_.outputs.push_back({complete(port), value});
}

void Builder::update(int input, Value value) {
  network_.updates.push_back({input, conform(value, network_.inputs.at(input).type.shape)});
}

void Builder::require(Sym condition, std::string reason) {
  if (never(condition)) throw Error(Fault::Input, reason);
  if (!always(condition) && required_.insert(condition).second) {
    network_.requirements.push_back({condition, std::move(reason)});
  }
}

Value Builder::literal(double value, DType type, const Shape& shape) {
  return literal(scalar_of(value, type), type, shape);
}
Value Builder::literal(int64_t value, DType type, const Shape& shape) {
  return literal(scalar_of(value, type), type, shape);
}
Value Builder::literal(Scalar value, DType type, const Shape& shape) {
  return add(op::Literal{value}, type, shape, {});
}

Value Builder::iota(const Shape& shape, const std::function<Sym(const Coordinates&)>& element, DType type) {
  return cast(add(op::Iota{element(axes_of(shape))}, DType::I64, shape, {}), type);
}

Value Builder::size(Sym value, DType type) {
  return iota({}, [&](const Coordinates&) { return value; }, type);
}

Value Builder::map(ScalarOp op, std::vector<Value> operands) {
  const Shape shape = broadcast_shape(operands);
  for (Value& operand : operands) operand = broadcast(operand, shape);
  DType type = is_comparison(op) ? DType::Bool : operands.at(operands.size() - 1)->dtype;
  if (op == ScalarOp::ToFloat8 || op == ScalarOp::FromFloat8) type = op == ScalarOp::ToFloat8 ? DType::U8 : DType::F32;
  return add(op::Map{op}, type, shape, std::move(operands));
}

Value Builder::cast(Value x, DType type) { return add(op::Map{ScalarOp::Cast}, type, x->shape, {x}); }
Value Builder::bitcast(Value x, DType type) { return add(op::Map{ScalarOp::Bitcast}, type, x->shape, {x}); }

Builder::Index Builder::check_index(Value indices, Sym bound, bool wraps, std::string message) {
  // A failed check goes on with index 0, which must exist.
  const Sym possible = bound > 0 | equal(element_count(indices->shape), 0);
  require(possible, text("{} indexes a dimension of size 0", origin_ ? origin_->node : "the network"));
  const op::Check check{bound, wraps, Fault::Index, std::move(message)};
  return {add(check, DType::I64, indices->shape, {cast(indices, DType::I64)}), bound};
}

Coordinates Builder::indexed(const Shape& shape, const std::vector<Index>& indices, const IndexedMap& map,
                             std::vector<Value>& operands) {
  std::vector<Sym> elements;
  for (const Index& index : indices) {
    elements.push_back(Sym::data(static_cast<int>(elements.size()), index.bound));
    operands.push_back(broadcast(index.values, shape));
    // A bound of 1 leaves no trace in the coordinates, so nothing else would keep the check.
    if (elements.back().constant() && index.values->is<op::Check>()) network_.effects.push_back(index.values);
  }
  return map(axes_of(shape), elements);
}

Value Builder::gather(Value x, const Shape& shape, const std::vector<Index>& indices, const IndexedMap& source) {
  std::vector<Value> operands{x};
  Coordinates coordinates = indexed(shape, indices, source, operands);
  return add(op::View{std::move(coordinates)}, x->dtype, shape, std::move(operands));
}

Value Builder::scatter(Value base, Value updates, const std::vector<Index>& indices, const IndexedMap& destination,
                       ScalarOp combine, Value mask) {
  const Shape& shape = updates->shape;
  std::vector<Value> operands{base, updates, broadcast(mask != nullptr ? mask : literal(1.0, DType::Bool), shape)};
  Coordinates coordinates = indexed(shape, indices, destination, operands);
  return add(op::Scatter{std::move(coordinates), combine}, base->dtype, base->shape, std::move(operands));
}

void Builder::assert_all(Value condition, std::string message, Fault fault) {
  const Value holds = reduce(ScalarOp::Min, condition, row_major(condition->rank()));
  const Value failed = cast(map(ScalarOp::Not, {holds}), DType::I64);
  const Value check = add(op::Check{1, false, fault, std::move(message)}, DType::I64, {}, {failed});
  if (check->is<op::Check>()) network_.effects.push_back(check);
}

void Builder::read_size(Value scalar, Sym symbol) {
  if (symbol.constant()) return;
  network_.effects.push_back(add(op::ReadSize{symbol}, DType::I64, {}, {cast(scalar, DType::I64)}));
}

Value Builder::reduce(ScalarOp combine, Value x, std::vector<int> axes, bool keep_axes) {
  std::ranges::sort(axes);
  Shape shape;
  Shape kept;
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (!contains(axes, axis)) shape.push_back(x->shape[axis]);
    kept.push_back(contains(axes, axis) ? Sym(1) : x->shape[axis]);
  }
  const Value reduced = add(op::Reduce{combine, std::move(axes)}, x->dtype, shape, {x});
  return keep_axes ? reshape(reduced, kept) : reduced;
}

Value Builder::segment_reduce(ScalarOp combine, Value values, Value begin, Value end) {
  Shape shape = values->shape;
  shape.at(0) = begin->shape.at(0);
  return add(op::SegmentReduce{combine}, values->dtype, shape, {values, begin, conform(end, begin->shape)});
}

Value Builder::scan(ScalarOp combine, Value x, int axis) {
  const Order order = moving_last(x->rank(), axis);
  const Value rows = permute(x, order);
  return permute(add(op::Scan{combine}, x->dtype, rows->shape, {rows}), inverse(order));
}

std::pair<Value, Value> Builder::sort(Value keys, int axis, bool descending, Sym count) {
  const Order order = moving_last(keys->rank(), axis);
  const Value rows = permute(keys, order);
  const Sym length = rows->shape.back();
  require(count >= 0 & count <= length, text("cannot take the first {} of {} sorted elements", count, length));
  require(length <= INT32_MAX, "a sorted dimension holds fewer than 2^31 elements");
  Shape shape = rows->shape;
  shape.back() = count;
  const Value positions = add(op::ArgSort{descending}, DType::I64, shape, {rows});
  return {permute(add(op::SortedKeys{}, keys->dtype, shape, {positions}), inverse(order)),
          permute(positions, inverse(order))};
}

Value Builder::matmul(Value a, Value b, Value bias) {
  if (b->rank() < 2 || a->rank() < b->rank() - 1) fail(Fault::Input, "cannot multiply {} by {}", a->type(), b->type());
  const Sym columns = b->shape.back();
  Shape shape = a->shape;
  shape.back() = columns;
  const Shape groups = slice_of(a->shape, 0, b->rank() - 2);
  std::vector<Value> operands{a, conform(b, concatenated(groups, {a->shape.back(), columns}))};
  if (bias != nullptr) operands.push_back(broadcast(bias, {columns}));
  return add(op::Matmul{}, a->dtype, shape, std::move(operands));
}

Value Builder::convolution(Value x, Value weight, Value bias, op::Convolution window) {
  Shape expected = x->shape;
  expected.at(1) = weight->shape.at(1) * window.groups;
  Shape shape{x->shape[0], weight->shape[0]};
  for (int i = 0; i + 2 < x->rank(); ++i) {
    const Sym span = (weight->shape.at(i + 2) - 1) * window.dilation.at(i) + 1;
    const Sym room = x->shape[i + 2] + 2 * window.padding.at(i) - span;
    require(room >= 0, text("a convolution's window of {} must fit in its padded input", span));
    shape.push_back(room / window.stride.at(i) + 1);
  }
  std::vector<Value> operands{conform(x, expected), weight};
  if (bias != nullptr) operands.push_back(broadcast(bias, {shape[1]}));
  return add(std::move(window), x->dtype, shape, std::move(operands));
}

Value Builder::attention(Value q, Value k, Value v, Value mask, op::Attention options) {
  if (q->rank() != 4 || k->rank() != 4 || v->rank() != 4) fail(Fault::Input, "attention takes tensors of rank 4");
  const Shape& queries = q->shape;
  const Sym heads = k->shape[1];
  const Sym keys = k->shape[2];
  require(equal(queries[1] % heads, 0), "the number of query heads must be a multiple of the number of key heads");
  std::vector<Value> operands{q, broadcast(k, {queries[0], heads, keys, queries[3]}),
                              broadcast(v, {queries[0], heads, keys, v->shape[3]})};
  if (mask != nullptr) operands.push_back(broadcast(mask, {queries[0], queries[1], queries[2], keys}));
  return add(options, q->dtype, {queries[0], queries[1], queries[2], v->shape[3]}, std::move(operands));
}

std::vector<Value> Builder::call(Op op, std::vector<Value> operands) {
  const Value node = add(std::move(op), DType::Bool, {}, std::move(operands));
  std::vector<Value> results;
  for (const TensorType& type : result_types(*node)) {
    results.push_back(add(op::Result{static_cast<int>(results.size())}, type.dtype, type.shape, {node}));
  }
  return results;
}

Network rewrite(const Network& network, const Replacement& replace) {
  Builder builder(network);
  const std::vector<bool> live = live_nodes(network);
  std::vector<Value> values(network.nodes.size());
  for (const auto& node : network.nodes) {
    if (!live[node->id]) continue;
    builder.set_origin(node->origin);
    auto operands = mapped(node->operands, [&](Value operand) { return values[operand->id]; });
    const Value replaced = replace(builder, *node, operands);
    values[node->id] = replaced != nullptr ? replaced : builder.copy(*node, std::move(operands));
    ensure(values[node->id]->type() == node->type(), "a pass changed the type of {} from {} to {}", node->name(),
           node->type(), values[node->id]->type());
  }
  Network& result = builder.network();
  for (const auto& [port, value] : network.outputs) result.outputs.push_back({port, values[value->id]});
  for (const auto& [input, value] : network.updates) result.updates.push_back({input, values[value->id]});
  for (const Value effect : network.effects) result.effects.push_back(values[effect->id]);
  return builder.finish();
}

}  // namespace kiln
