// Elementwise operators of several operands: arithmetic, bits, comparisons and choices.
#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

using enum ScalarOp;

// Two tensors meet in the result's type, since a single Map rounds only once. A number keeps its precision.
std::pair<Tensor, Tensor> operands(const Call& c) {
  const auto fits = [&](int key) { return c.tensor(key).rank() > 0 || c.tensor(key).dtype() == c.dtype(); };
  if (fits(0) && fits(1)) return {c.operand(0, c.dtype()), c.operand(1, c.dtype())};
  return {c.widened(0), c.widened(1)};
}

template <ScalarOp kOp>
Tensor binary(const Call& c) {
  const auto [a, b] = operands(c);
  return map(kOp, {a, b});
}

template <ScalarOp kOp>
Tensor with_alpha(const Call& c) {
  if (!c.has("alpha") || c.number("alpha") == 1) return binary<kOp>(c);
  return map(kOp, {c.widened(0), c.widened("alpha") * c.widened(1)});
}

// Where C's remainder has the wrong sign for Python's.
Tensor rounds_up(Tensor rest, Tensor divisor) { return ne(rest, 0) & ne(rest < 0, divisor < 0); }

Tensor remainder(const Call& c) {
  const Tensor divisor = c.operand(1, c.dtype());
  const Tensor rest = map(Rem, {c.operand(0, c.dtype()), divisor});
  return where(rounds_up(rest, divisor), rest + divisor, rest);
}

Tensor divide(const Call& c) {
  const std::string rounding = c.string("rounding_mode");
  if (rounding == "floor" || c.named("floor_")) return floor_divide(c.widened(0), c.widened(1));
  const Tensor quotient = binary<Div>(c);
  return rounding == "trunc" && is_float(c.dtype()) ? map(Trunc, {quotient}) : quotient;
}

Tensor raise(const Call& c) {
  if (c.dtype() == DType::Bool) return c.widened(0) | ~c.widened(1);
  const auto exponent = c.number(1);
  if (!exponent) return binary<Pow>(c);
  c.require(is_float(c.dtype()) || *exponent >= 0, text("integers cannot be raised to the power {}", *exponent));
  return power(c.widened(), *exponent);
}

template <ScalarOp kOp, bool kSwapped = false>
Tensor compare(const Call& c) {
  const DType type = c.common_type(0, 1);
  return map(kOp, {c.operand(kSwapped ? 1 : 0, type), c.operand(kSwapped ? 0 : 1, type)});
}

template <ScalarOp kOp>
Tensor logical(const Call& c) {
  return map(kOp, {c.operand(0, DType::Bool), c.operand(1, DType::Bool)});
}

template <ScalarOp kOp>
Tensor ignoring_nan(const Call& c) {
  const auto [a, b] = operands(c);
  return where(is_nan(a), b, where(is_nan(b), a, map(kOp, {a, b})));
}

Tensor clamp_between(const Call& c) {
  Tensor x = c.operand(0, c.dtype());
  if (const Tensor low = c.element("min|min_val")) x = maximum(x, low);
  if (const Tensor high = c.element("max|max_val")) x = minimum(x, high);
  return x;
}

Tensor lerp(const Call& c) {
  const Tensor start = c.widened(0);
  const Tensor end = c.widened(1);
  const Tensor weight = c.widened(2);
  // Starting from the nearer end makes both ends exact.
  return where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight));
}

}  // namespace

Tensor floor_divide(Tensor a, Tensor b) {
  const Tensor rest = map(Rem, {a, b});
  const Tensor excess = rounds_up(rest, b).to(a.dtype());
  if (!is_float(a.dtype())) return a / b - excess;
  // floor(a / b) is one too large where the quotient rounds up to a whole number. This one is whole but for rounding.
  const Tensor quotient = (a - rest) / b - excess;
  const Tensor whole = floor(quotient) + (quotient - floor(quotient) > 0.5).to(a.dtype());
  return where(eq(b, 0), a / b, where(eq(quotient, 0), map(Copysign, {0, a / b}), whole));
}

void add_binary(Table& table) {
  table.add("add prims::add", with_alpha<Add>);
  table.add("sub subtract prims::sub", with_alpha<Sub>);
  table.add("rsub", [](const Call& c) { return c.widened(1) - c.widened("alpha") * c.widened(0); });
  table.add("mul multiply prims::mul", binary<Mul>);
  table.add("div divide true_divide floor_divide prims::div", divide);
  table.add("remainder prims::remainder", remainder);
  table.add("fmod prims::fmod",
            [](const Call& c) { return map(Rem, {c.operand(0, c.dtype()), c.operand(1, c.dtype())}); });
  table.add("pow prims::pow", raise);
  table.add("atan2 prims::atan2", binary<Atan2>);
  table.add("hypot prims::hypot", binary<Hypot>);
  table.add("copysign", binary<Copysign>);
  table.add("lerp", lerp);
  table.add("addcmul", [](const Call& c) { return c.widened(0) + c.widened("value") * c.widened(1) * c.widened(2); });
  table.add("addcdiv", [](const Call& c) { return c.widened(0) + c.widened("value") * c.widened(1) / c.widened(2); });

  table.add("bitwise_and __and__ prims::bitwise_and", binary<And>);
  table.add("bitwise_or __or__ prims::bitwise_or", binary<Or>);
  table.add("bitwise_xor __xor__ prims::bitwise_xor", binary<Xor>);
  table.add("bitwise_left_shift __lshift__ prims::shift_left", binary<Shl>);
  table.add("bitwise_right_shift __rshift__ prims::shift_right_arithmetic", binary<Shr>);
  table.add("logical_and", logical<And>);
  table.add("logical_or", logical<Or>);
  table.add("logical_xor", logical<Xor>);

  table.add("eq prims::eq", compare<Eq>);
  table.add("ne not_equal prims::ne", compare<Ne>);
  table.add("lt less prims::lt", compare<Lt>);
  table.add("le less_equal prims::le", compare<Le>);
  table.add("gt greater prims::gt", compare<Lt, true>);
  table.add("ge greater_equal prims::ge", compare<Le, true>);

  table.add("minimum min.other prims::minimum", binary<Min>);
  table.add("maximum max.other prims::maximum", binary<Max>);
  table.add("fmin prims::fmin", ignoring_nan<Min>);
  table.add("fmax prims::fmax", ignoring_nan<Max>);
  table.add("clamp clip clamp_min clamp_max hardtanh", clamp_between);
  table.add("where.self where.ScalarSelf where.ScalarOther where.Scalar prims::where",
            [](const Call& c) { return where(c.operand(0, DType::Bool), c.element(1), c.element(2)); });
  table.add("masked_fill", [](const Call& c) { return where(c.tensor(1), c.element(2), c.tensor()); });
}

}  // namespace kiln::ops
