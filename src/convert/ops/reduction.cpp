// Reductions and scans.
#include <cmath>

#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

using enum ScalarOp;

Axes reduced(const Call& c) { return c.reduced_axes("dim|dims"); }
Tensor shaped(const Call& c, Tensor kept, const Axes& axes) { return c.flag("keepdim") ? kept : kept.without(axes); }
Tensor shaped(const Call& c, Tensor kept) { return shaped(c, kept, reduced(c)); }

// To the prims, and to any and all, an empty list of dimensions means none.
template <ScalarOp kCombine>
Tensor over_listed(const Call& c, Tensor x) {
  const Axes axes = c.has(1) ? c.axes(1) : x.axes();
  return shaped(c, x.reduce(kCombine, axes), axes);
}

template <ScalarOp kCombine>
Tensor total(const Call& c) {
  const Tensor x = c.operand(0, c.dtype());
  return c.named("prims.") ? over_listed<kCombine>(c, x) : shaped(c, x.reduce(kCombine, reduced(c)));
}

template <ScalarOp kCombine>
Tensor extreme(const Call& c) {
  c.require(c.tensor().count(reduced(c)) > 0, "the reduced dimensions must not be empty");
  return total<kCombine>(c);
}

template <ScalarOp kCombine>
Tensor extreme_position(const Call& c) {
  c.require(c.tensor().count(reduced(c)) > 0, "the reduced dimensions must not be empty");
  const Tensor x = c.has("dim") ? c.tensor().at_least_1d() : c.tensor().flattened();
  const int axis = c.axis("dim");
  const Tensor first = first_extreme(x, kCombine, x.positions(axis), {axis});
  return c.has("dim") ? shaped(c, first) : first.reshape(c.shape());
}

template <ScalarOp kCombine>
Tensors extreme_with_position(const Call& c) {
  return {extreme<kCombine>(c), c.used(1) ? extreme_position<kCombine>(c) : Tensor()};
}

template <bool kRoot>
Tensors spread(const Call& c) {
  const Tensor x = c.widened();
  const Axes axes = c.named("prims.") ? c.axes(1) : reduced(c);
  const Tensor mean = x.mean(axes);
  const Tensor correction = c.has("correction|unbiased") ? c.widened("correction|unbiased") : x.constant(1);
  const Tensor variance = power(x - mean, 2).sum(axes) / maximum(x.count(axes) - correction, 0);
  return {shaped(c, kRoot ? sqrt(variance) : variance, axes), shaped(c, mean, axes)};
}

Tensor log_sum_exp(const Call& c) {
  const Tensor largest = c.widened().reduce(Max, reduced(c));
  const Tensor shift = where(is_infinite(largest), 0, largest);
  return shaped(c, log(exp(c.widened() - shift).sum(reduced(c))) + shift);
}

// Along the last axis. Unlike a norm of order 0, a distance does not count NaN as one difference.
Tensor length_of(Tensor differences, double order) {
  const Axes last{differences.rank() - 1};
  const Tensor length = vector_norm(differences, order, last);
  return (order == 0 ? length + where(is_nan(differences), differences, 0).sum(last) : length).without(last);
}

Tensor pairwise_distances(Tensor a, Tensor b, double order) {
  return length_of(a.widened().unsqueeze(-2) - b.widened().unsqueeze(-3), order);
}

// Row i of the upper triangle starts at position i * (2n - i - 1) / 2, which the square root inverts.
Tensor distances_within(const Call& c) {
  const Tensor x = c.widened();
  const Sym n = x.size(0);
  const Tensor position = c.arange(c.shape()[0]);
  const Tensor from_end = (c.shape()[0] - 1 - position).to(DType::F64);
  const Tensor row = n - 2 - ((sqrt(8 * from_end + 1) - 1) / 2).to(DType::I64);
  const Tensor column = position - row * (2 * n - row - 1) / 2 + row + 1;
  const Tensor differences = x.take(0, clamped_index(row, n)) - x.take(0, clamped_index(column, n));
  return length_of(differences, c.real("p"));
}

template <ScalarOp kCombine>
Tensor running(const Call& c) {
  return c.operand(0, c.dtype()).at_least_1d().scan(kCombine, c.axis("dim"));
}

template <ScalarOp kCombine>
Tensors running_extreme(const Call& c) {
  const Tensor x = c.tensor().at_least_1d();
  const Tensor best = running<kCombine>(c);
  return {best, where(eq(x, best) | is_nan(x), x.positions(c.axis("dim")), 0).scan(Max, c.axis("dim"))};
}

}  // namespace

Tensor first_extreme(Tensor x, ScalarOp combine, Tensor positions, const Axes& axes) {
  const Tensor never_first = x.with(x.net().literal(identity_of(Min, DType::I64), DType::I64));
  return where(eq(x, x.reduce(combine, axes)) | is_nan(x), positions, never_first).reduce(Min, axes);
}

Tensor vector_norm(Tensor x, double order, const Axes& axes) {
  if (order == 0) return ne(x, 0).to(x.dtype()).sum(axes);
  if (std::isinf(order)) return order > 0 ? maximum(abs(x).reduce(Max, axes), 0) : abs(x).reduce(Min, axes);
  return power(power(order == 2 ? x : abs(x), order).sum(axes), 1 / order);
}

void add_reductions(Table& table) {
  table.add("sum prims::sum", total<Add>);
  table.add("prod prims::prod", total<Mul>);
  table.add("mean", [](const Call& c) { return shaped(c, c.widened().mean(reduced(c))); });
  table.add("amax max.default prims::amax", extreme<Max>);
  table.add("amin min.default prims::amin", extreme<Min>);
  table.add("aminmax", [](const Call& c) { return Tensors{extreme<Min>(c), extreme<Max>(c)}; });
  table.add("argmax", extreme_position<Max>);
  table.add("argmin", extreme_position<Min>);
  table.add("max.dim", extreme_with_position<Max>);
  table.add("min.dim", extreme_with_position<Min>);
  table.add("any _is_any_true", [](const Call& c) { return over_listed<Max>(c, c.operand(0, DType::Bool)); });
  table.add("all _is_all_true", [](const Call& c) { return over_listed<Min>(c, c.operand(0, DType::Bool)); });
  table.add("var var_mean prims::var", spread<false>);
  table.add("std std_mean", spread<true>);
  table.add("logsumexp", log_sum_exp);
  table.add("linalg_vector_norm norm",
            [](const Call& c) { return shaped(c, vector_norm(c.widened(), c.real("ord|p", 2), reduced(c))); });
  table.add("cdist _cdist_forward",
            [](const Call& c) { return pairwise_distances(c.tensor(), c.tensor(1), c.real("p")); });
  table.add("pdist _pdist_forward", distances_within);

  table.add("cumsum", running<Add>);
  table.add("cumprod", running<Mul>);
  table.add("cummax", running_extreme<Max>);
  table.add("cummin", running_extreme<Min>);
}

}  // namespace kiln::ops
