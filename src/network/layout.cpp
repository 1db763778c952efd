#include "network/layout.h"

#include <algorithm>

#include "support/containers.h"

namespace kiln {

bool is_plain_view(Value value) {
  return value->is<op::View>() && value->operands.size() == 1 && value->as<op::View>()->valid == 1;
}

bool is_reshape(Value value) {
  if (!is_plain_view(value)) return false;
  const Shape& source = value->operands[0]->shape;
  return element_count(source) == element_count(value->shape) &&
         flatten(value->as<op::View>()->coordinates, source) == flatten(axes_of(value->shape), value->shape);
}

Value storage_of(Value value) { return is_plain_view(value) ? value->operands[0] : value; }

int index_work(const Coordinates& at) {
  int most = 0;
  for (const Sym coordinate : at) most = std::max(most, coordinate->work);
  return most;
}

Order channels_last(int rank) {
  Order order = row_major(rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Sym dense_offset(const Coordinates& at, const Shape& shape, const Order& order) {
  return flatten(permuted(at, order), permuted(shape, order));
}

double usual_count(const Shape& shape) {
  double count = 1;
  for (const Sym extent : shape) count *= static_cast<double>(std::max<int64_t>(extent.hint(), 1));
  return count;
}

Order Layouts::order(Value value) {
  while (std::ssize(entries_) <= value->id) entries_.push_back(infer(*network_.nodes[entries_.size()]));
  return entries_[value->id].order;
}

void Layouts::change_order(Value value, Order order) {
  this->order(network_.nodes.back().get());
  entries_[value->id].order = std::move(order);
}

Sym Layouts::offset(Value value, const Coordinates& at) {
  const Value storage = storage_of(value);
  if (storage == value) return dense_offset(at, value->shape, order(value));
  const Sym own = dense_offset(value->as<op::View>()->coordinates, storage->shape, order(storage));
  return substitute(own, axes_of(value->shape), at);
}

// Sorts the dimensions that move through the source by their strides. The others keep their places.
Order Layouts::order_of_view(const Node& view) {
  const Value source = view.operands[0];
  const Sym offset = dense_offset(view.as<op::View>()->coordinates, source->shape, entries_[source->id].order);
  // A list of indices along one dimension counts as steps of one.
  const auto runs_along = [&](Value indices, int dimension) {
    return dimension >= 0 && view.shape[dimension] != 1 && is_plain_view(indices) &&
           indices->as<op::View>()->coordinates == Coordinates{axes_of(view.shape)[dimension]};
  };
  const auto stepped = [&](int dimension) {
    return substitute(offset, [&](Sym leaf) {
      if (!leaf.varies()) return Sym(std::max<int64_t>(leaf.hint(), 2));
      return Sym(leaf->kind == Sym::Kind::Axis ? leaf->value == dimension
                                               : runs_along(view.operands[leaf->value + 1], dimension));
    });
  };
  const Sym origin = stepped(-1);
  std::vector<int64_t> strides;
  std::vector<int> moving;
  for (int dimension = 0; dimension < view.rank(); ++dimension) {
    strides.push_back(std::abs((stepped(dimension) - origin).hint()));
    if (strides.back() != 0) moving.push_back(dimension);
  }
  std::vector<int> sorted = moving;
  std::ranges::stable_sort(sorted, std::greater(), [&](int dimension) { return strides[dimension]; });
  Order order = row_major(view.rank());
  for (size_t i = 0; i < moving.size(); ++i) order[moving[i]] = sorted[i];
  return order;
}

Layouts::Entry Layouts::infer(const Node& node) {
  const double count = usual_count(node.shape);
  if (const auto* input = node.as<op::Input>()) return {network_.inputs[input->index].order, count};
  if (const auto* weight = node.as<op::Weight>()) return {network_.weights[weight->index].order, count};
  if (node.is<op::Literal, op::Iota>()) return {row_major(node.rank()), 0};
  if (node.is<op::Convolution>()) return {channels_last(node.rank()), count};
  // Heads next to each other, as the projection after it reads them.
  if (node.is<op::Attention>()) return {{0, 2, 1, 3}, count};
  if (node.is<op::Scatter>()) return {entries_[node.operands[0]->id].order, count};
  if (node.is<op::View>()) {
    return {order_of_view(node),
            is_plain_view(&node) ? std::min(count, entries_[node.operands[0]->id].elements) : count};
  }
  if (const auto* reduce = node.as<op::Reduce>()) {
    Order order;
    for (const int dimension : entries_[node.operands[0]->id].order) {
      const auto removed = std::ranges::count_if(reduce->axes, [&](int axis) { return axis < dimension; });
      if (!contains(reduce->axes, dimension)) order.push_back(dimension - static_cast<int>(removed));
    }
    return {order, count};
  }
  if (node.is<op::Map, op::Check, op::Concat>() && !node.is(ScalarOp::Copy)) {
    // Among equals the latest, which is most likely the product that this work will be fused with.
    const Value largest = std::ranges::max(
        node.operands, {}, [&](Value operand) { return std::pair(entries_[operand->id].elements, operand->id); });
    return {entries_[largest->id].order, node.is<op::Concat>() ? count : entries_[largest->id].elements};
  }
  return {row_major(node.rank()), count};
}

}  // namespace kiln
