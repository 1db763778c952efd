// A group or instance norm of a channels-last tensor sums over pixels, which lie far apart. One pass then sums chunks
// of pixels for all channels side by side, and both the mean and the variance come from those sums.
#include <algorithm>
#include <map>
#include <set>

#include "network/layout.h"
#include "optimize/passes.h"
#include "support/containers.h"

namespace kiln {
namespace {

using enum ScalarOp;

// Sums are of the differences from the chunk's first element. Even an outlier there costs few bits of a short chunk.
constexpr int64_t kChunkPixels = 64;

// The sum of x, if the node is the sum of (x - that sum / count)^2 over the same axes.
Value sum_behind_variance(const Node& node) {
  const auto* reduce = node.as<op::Reduce>();
  if (reduce == nullptr || reduce->combine != Add || node.dtype != DType::F32) return nullptr;
  const Value square = node.operands[0];
  if (!square->is(Mul) || square->operands[0] != square->operands[1] || !square->operands[0]->is(Sub)) return nullptr;
  const Value x = square->operands[0]->operands[0];
  const Value spread = square->operands[0]->operands[1];
  const Value mean = storage_of(spread);
  if (mean == spread || !mean->is(Div)) return nullptr;
  const Value sum = storage_of(mean->operands[0]);
  if (sum->op != node.op || sum->operands[0] != x || !(sum == mean->operands[0] || is_reshape(mean->operands[0])))
    return nullptr;

  Coordinates kept;
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (!contains(reduce->axes, axis)) kept.push_back(axes_of(x->shape)[axis]);
  }
  const Sym count = element_count(permuted(x->shape, reduce->axes));
  Value divisor = storage_of(mean->operands[1]);
  if (divisor->is(Cast)) divisor = storage_of(divisor->operands[0]);
  const bool divides_by_count =
      divisor->is<op::Literal>()
          ? count.constant() && divisor->as<op::Literal>()->value == scalar_of(count.hint(), divisor->dtype)
          : divisor->op == Op(op::Iota{count});
  const bool lines_up = flatten(spread->as<op::View>()->coordinates, mean->shape) == flatten(kept, sum->shape);
  return divides_by_count && lines_up ? sum : nullptr;
}

// A kernel stores one value, so two floats travel as one int64.
Value packed(Builder& net, Value low, Value high) {
  const auto bits = [&](Value x) { return net.cast(net.bitcast(x, DType::I32), DType::I64); };
  return net.map(Or, {net.map(And, {bits(low), net.literal(int64_t{UINT32_MAX}, DType::I64)}),
                      net.map(Shl, {bits(high), net.literal(int64_t{32}, DType::I64)})});
}

Value unpacked(Builder& net, Value pair, int64_t position) {
  const Value bits = net.map(Shr, {pair, net.literal(32 * position, DType::I64)});
  return net.bitcast(net.cast(bits, DType::I32), DType::F32);
}

// Each is [kept..., channels of a group..., chunks].
struct Chunks {
  Value count, sum, squared_deviations;
};

// Of [..., pixels].
Chunks chunks_of(Builder& net, Value rows) {
  const int last = rows->rank() - 1;
  const Sym pixels = rows->shape.back();
  const Value zero = net.literal(0.0, DType::F32);
  const Value elements = in_chunks(net, rows, kChunkPixels);
  const Value first = net.slice(elements, last + 1, 0, 1);
  const Value origin = net.map(Select, {net.map(Eq, {net.map(Sub, {first, first}), zero}), first, zero});
  const Value offsets = filled_up(net, net.map(Sub, {elements, origin}), pixels, Add);
  const Value total = net.reduce(Add, offsets, {last + 1});
  const Value squares = net.reduce(Add, net.map(Mul, {offsets, offsets}), {last + 1});
  const auto length = [&](const Coordinates& at) { return min(pixels - at.back() * kChunkPixels, kChunkPixels); };
  const Value count = net.cast(net.iota(total->shape, length), DType::F32);
  const Value excess = net.map(Mul, {total, net.map(Div, {total, count})});
  const Value both = packed(net, net.map(Fma, {net.select(origin, last + 1, 0), count, total}),
                            net.map(Max, {net.map(Sub, {squares, excess}), zero}));
  return {count, unpacked(net, both, 0), unpacked(net, both, 1)};
}

// The sum of x and its squared deviations, unless the reduced axes lie innermost or have few elements.
std::optional<std::pair<Value, Value>> statistics(Builder& net, Layouts& layouts, Value x,
                                                  const std::vector<int>& axes) {
  Order kept;
  Order pixels;
  Order channels;
  for (const int axis : layouts.order(x)) {
    (contains(axes, axis) ? channels : kept).push_back(axis);
    if (!contains(axes, axis) && x->shape[axis] != 1) pixels = concatenated(pixels, std::exchange(channels, {}));
  }
  std::ranges::sort(kept);
  const auto count_of = [&](const Order& some) { return element_count(permuted(x->shape, some)); };
  if (always(count_of(pixels) <= 2 * kChunkPixels) || !always(count_of(channels) <= 128)) return std::nullopt;

  const Order outer = concatenated(kept, channels);
  const Value rows = net.reshape(net.permute(x, concatenated(outer, pixels)),
                                 concatenated(permuted(x->shape, outer), {count_of(pixels)}));
  const auto [count, sum, squared_deviations] = chunks_of(net, rows);
  const std::vector<int> rest = slice_of(row_major(sum->rank()), kept.size(), sum->rank());
  // A mean of its own keeps the variance in one kernel, which runs beside that of the sum.
  const Value share = net.map(Div, {net.literal(1.0, DType::F32), net.size(count_of(axes), DType::F32)});
  const Value mean = net.reduce(Add, net.map(Mul, {sum, share}), rest, true);
  const Value deviation = net.map(Sub, {net.map(Div, {sum, count}), mean});
  const Value squares = net.map(Fma, {net.map(Mul, {deviation, count}), deviation, squared_deviations});
  return std::pair(net.reduce(Add, sum, rest), net.reduce(Add, squares, rest));
}

}  // namespace

Network split_statistics(const Network& network, const Target& target) {
  std::set<Value> sums;
  for (const auto& node : network.nodes) sums.insert(target.is_cuda() ? sum_behind_variance(*node) : nullptr);
  std::map<Value, Value> variances;  // By their old sums.
  std::optional<Layouts> layouts;
  return rewrite(network, [&](Builder& net, const Node& node, const std::vector<Value>& x) -> Value {
    if (!layouts) layouts.emplace(net.network());
    if (!sums.contains(&node)) return variances[sum_behind_variance(node)];
    const auto found = statistics(net, *layouts, x[0], node.as<op::Reduce>()->axes);
    if (found) variances[&node] = found->second;
    return found ? found->first : nullptr;
  });
}

}  // namespace kiln
