// A quantized operand reaches a product as its codes times a scale. Where the scale is the same along the depth, it can
// wait until after the sum.
#include "network/layout.h"
#include "optimize/passes.h"
#include "support/containers.h"

namespace kiln {
namespace {

using enum ScalarOp;

// Deeper sums of int8 could overflow.
constexpr int kDeepest = 1 << 17;

// Both have the operand's shape.
struct Quantized {
  Value codes;
  Value scale;
};

Value codes_in(Value x) {
  const bool decodes =
      x->is(FromFloat8) || (x->is(Cast) && x->dtype == DType::F32 && x->operands[0]->dtype == DType::I8);
  return decodes ? x->operands[0] : nullptr;
}

std::optional<Quantized> as_quantized(Builder& net, Value x) {
  if (is_plain_view(x)) {
    const auto source = as_quantized(net, x->operands[0]);
    const auto viewed = [&](Value part) { return net.copy(Node{x->op, part->dtype, x->shape}, {part}); };
    return source ? std::optional(Quantized{viewed(source->codes), viewed(source->scale)}) : std::nullopt;
  }
  // Merged siblings, each with its own scales.
  if (const auto* concat = x->as<op::Concat>(); concat != nullptr && x->rank() == 2 && concat->axis == 1) {
    std::vector<Value> codes;
    std::vector<Value> scales;
    for (const Value operand : x->operands) {
      const auto part = operand->is<op::Concat>() ? std::nullopt : as_quantized(net, operand);
      if (!part || varies_along(part->scale, 0) ||
          part->codes->dtype != (codes.empty() ? part->codes : codes[0])->dtype)
        return std::nullopt;
      codes.push_back(part->codes);
      scales.push_back(net.select(part->scale, 0, 0));
    }
    return Quantized{net.concat(codes, 1), net.broadcast(net.concat(scales, 0), x->shape)};
  }
  const Value wide = x->is(Cast) && is_half(x->dtype) ? x->operands[0] : x;
  if (const Value codes = codes_in(wide)) return Quantized{codes, net.literal(1.0, DType::F32, x->shape)};
  for (int side = 0; side < 2 && wide->is(Mul); ++side) {
    if (const Value codes = codes_in(wide->operands[side])) return Quantized{codes, wide->operands[1 - side]};
  }
  return std::nullopt;
}

// The operand, if its scale is the same along these axes.
std::optional<Quantized> scaled_outside(Builder& net, Value x, const std::vector<int>& depth) {
  auto quantized = as_quantized(net, x);
  const auto varies = [&](int axis) { return varies_along(quantized->scale, axis); };
  if (!quantized || std::ranges::any_of(depth, varies)) return std::nullopt;
  quantized->scale = without_repeats(net, quantized->scale, x->rank());
  return quantized;
}

}  // namespace

Network multiply_codes(const Network& network, const Target& target) {
  return rewrite(network, [&](Builder& net, const Node& node, const std::vector<Value>& x) -> Value {
    if (!node.is<op::Matmul, op::Convolution>() || compute_type(node.dtype) != DType::F32) return nullptr;
    const bool is_matmul = node.is<op::Matmul>();
    if (is_matmul ? x[1]->rank() != 2 : node.as<op::Convolution>()->groups != 1) return nullptr;
    const std::vector<int> window = slice_of(row_major(node.rank()), 1, node.rank());
    const std::vector<int> depth = is_matmul ? std::vector{0} : window;
    const auto count = element_count(permuted(x[1]->shape, depth)).constant();
    const auto b = count && *count > 0 && *count < kDeepest ? scaled_outside(net, x[1], depth) : std::nullopt;
    if (!b) return nullptr;
    auto a = scaled_outside(net, x[0], is_matmul ? std::vector{node.rank() - 1} : window);
    if (a && a->codes->dtype != b->codes->dtype) a.reset();
    // Otherwise the weights are decoded once, beforehand.
    const bool has_kernel =
        (is_matmul && is_thin(node)) || (target.is_cuda() && (a || (is_matmul && is_half(node.dtype))));
    if (!has_kernel) return nullptr;

    const auto by_column = [&](Value values) {
      Shape shape(node.rank(), 1);
      shape[is_matmul ? node.rank() - 1 : 1] = element_count(values->shape);
      return net.reshape(values, shape);
    };
    const Value scale = a ? net.map(Mul, {a->scale, by_column(b->scale)}) : by_column(b->scale);
    Value sum = net.copy(Node{node.op, DType::F32, node.shape}, {a ? a->codes : x[0], b->codes});
    sum = x.size() > 2 ? net.map(Fma, {sum, scale, net.cast(by_column(x[2]), DType::F32)}) : net.map(Mul, {sum, scale});
    return net.cast(sum, node.dtype);
  });
}

}  // namespace kiln
