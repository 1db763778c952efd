#include <algorithm>
#include <ranges>

#include "network/layout.h"
#include "optimize/passes.h"
#include "support/containers.h"

namespace kiln {
namespace {

// One block, or one CPU task, handles this many elements at a good rate.
constexpr int64_t kChunkElements = 8192;

Value split_reduction(Builder& net, Layouts& layouts, const Node& node, Value x, const Target& target,
                      bool feeds_its_row) {
  const auto& [combine, axes] = *node.as<op::Reduce>();
  Order kept;
  Order reduced;
  double inner = 1;  // The kept elements that lie inside the reduced ones, which one block takes side by side.
  for (const int axis : layouts.order(x)) {
    (contains(axes, axis) ? reduced : kept).push_back(axis);
    if (x->shape[axis] != 1) inner = contains(axes, axis) ? 1 : inner * usual_count({x->shape[axis]});
  }
  std::ranges::sort(kept);
  inner = std::min(inner, 64.0);
  const Sym count = element_count(permuted(x->shape, reduced));
  const bool starved = usual_count(node.shape) / inner < target.processors;
  const bool is_long = usual_count({count}) * inner >= 8 * kChunkElements && count.hint() >= 1024;
  // The usual sizes say little where few rows may have any length. A norm or softmax is better off as one kernel.
  const int64_t most_rows = feeds_its_row || !target.is_cuda() ? 1 : 4 * target.processors;
  const bool may_grow_alone = always(element_count(node.shape) <= most_rows) && count.range().hi >= 64 * kChunkElements;
  if (!(starved && is_long) && !may_grow_alone) return nullptr;

  const Value rows = net.reshape(net.permute(x, concatenated(kept, reduced)), concatenated(node.shape, {count}));
  auto length = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(kChunkElements / inner)));
  // A length that divides the row needs no padding.
  for (int64_t even = 2 * length; count.constant() && even >= length / 2; even -= 8) {
    if (count.hint() % even == 0) {
      length = even;
      break;
    }
  }
  const Sym chunk = is_long ? length : min(max(count, 1), length / 4);
  const Value chunks = filled_up(net, in_chunks(net, net.cast(rows, compute_type(x->dtype)), chunk), count, combine);
  return net.cast(net.reduce(combine, net.reduce(combine, chunks, {node.rank() + 1}), {node.rank()}), x->dtype);
}

}  // namespace

Value in_chunks(Builder& net, Value rows, Sym length) {
  const size_t last = rows->rank() - 1;
  const Shape shape = concatenated(slice_of(rows->shape, 0, last), {ceil_div(rows->shape.back(), length), length});
  const auto source = [&](const Coordinates& at) {
    return concatenated(slice_of(at, 0, last), {at[last] * length + at.back()});
  };
  return net.view(rows, shape, source, [&](const Coordinates& at) { return source(at).back() < rows->shape.back(); });
}

Value filled_up(Builder& net, Value chunks, Sym count, ScalarOp combine) {
  const auto inside = [&](const Coordinates& at) {
    return at[at.size() - 2] * chunks->shape.back() + at.back() < count;
  };
  return net.map(ScalarOp::Select, {net.iota(chunks->shape, inside, DType::Bool), chunks,
                                    net.literal(identity_of(combine, chunks->dtype), chunks->dtype)});
}

Network split_long_rows(const Network& network, const Target& target) {
  // Whether elementwise work carries each value into a tensor with more elements.
  std::vector<bool> spreads(network.nodes.size());
  for (const auto& node : std::views::reverse(network.nodes)) {
    if (!node->is<op::Map, op::View>()) continue;
    for (const Value operand : node->operands) {
      if (spreads[node->id] || element_count(operand->shape) != element_count(node->shape)) spreads[operand->id] = true;
    }
  }
  std::optional<Layouts> layouts;
  return rewrite(network, [&](Builder& net, const Node& node, const std::vector<Value>& x) -> Value {
    if (!layouts) layouts.emplace(net.network());
    return node.is<op::Reduce>() ? split_reduction(net, *layouts, node, x[0], target, spreads[node.id]) : nullptr;
  });
}

}  // namespace kiln
