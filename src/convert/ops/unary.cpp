// Elementwise operators of one tensor.
#include <cmath>
#include <numbers>

#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

using enum ScalarOp;

template <ScalarOp kOp>
Tensor unary(const Call& c) {
  return map(kOp, {c.operand(0, c.dtype())});
}

template <ScalarOp kOp>
Tensor rounded(const Call& c) {
  return is_float(c.dtype()) ? unary<kOp>(c) : c.tensor();
}

Tensor round_to_decimals(const Call& c) {
  if (!is_float(c.dtype())) return c.tensor();
  const double decimals = c.real("decimals");
  const double unit = std::pow(10.0, std::abs(decimals));
  return decimals < 0 ? map(Round, {c.widened() / unit}) * unit : map(Round, {c.widened() * unit}) / unit;
}

Tensor sign(const Call& c) {
  const Tensor x = c.tensor();
  return x.dtype() == DType::Bool ? x : (x > 0).to(x.dtype()) - (x < 0).to(x.dtype());
}

Tensor sign_bit(const Call& c) {
  const Tensor x = c.tensor();
  return (is_float(x.dtype()) ? map(Copysign, {1, x}) : x) < 0;
}

// Winitzki's approximation is within 0.4%, and each of Halley's steps triples the digits that are right.
Tensor inverse_erf(const Call& c) {
  constexpr double kShape = 0.147;
  const Tensor y = abs(c.widened());
  const Tensor spread = log1p(-y) + log1p(y);
  const Tensor middle = 2 / (std::numbers::pi * kShape) + spread / 2;
  Tensor x = where(y < 0.1, y / (2 * std::numbers::inv_sqrtpi), sqrt(sqrt(middle * middle - spread / kShape) - middle));
  for (int step = 0; step < (y.dtype() == DType::F64 ? 4 : 2); ++step) {
    const Tensor excess = where(y < 0.5, map(Erf, {x}) - y, (1 - y) - map(Erfc, {x}));
    x = x - excess / (2 * std::numbers::inv_sqrtpi * exp(-x * x) + x * excess);
  }
  return map(Copysign, {where(eq(y, 1), kInfinity, x), c.widened()});
}

double largest_finite(DType type) {
  if (is_half(type)) return type == DType::F16 ? 0x1.ffcp15 : 0x1.fep127;
  return type == DType::F32 ? std::numeric_limits<float>::max() : std::numeric_limits<double>::max();
}

Tensor nan_to_num(const Call& c) {
  const Tensor x = c.tensor();
  if (!is_float(x.dtype())) return x;
  const double largest = largest_finite(x.dtype());
  const Tensor finite =
      where(eq(x, kInfinity), c.real("posinf", largest), where(eq(x, -kInfinity), c.real("neginf", -largest), x));
  return where(is_nan(x), c.real("nan"), finite);
}

}  // namespace

void add_unary(Table& table) {
  table.add("neg negative prims::neg", unary<Neg>);
  table.add("bitwise_not prims::bitwise_not", unary<Not>);
  table.add("sqrt prims::sqrt", unary<Sqrt>);
  table.add("rsqrt prims::rsqrt", unary<Rsqrt>);
  table.add("exp prims::exp", unary<Exp>);
  table.add("exp2 prims::exp2", unary<Exp2>);
  table.add("expm1 prims::expm1", unary<Expm1>);
  table.add("log prims::log", unary<Log>);
  table.add("log2 prims::log2", unary<Log2>);
  table.add("log10 prims::log10", unary<Log10>);
  table.add("log1p prims::log1p", unary<Log1p>);
  table.add("sin prims::sin", unary<Sin>);
  table.add("cos prims::cos", unary<Cos>);
  table.add("tan prims::tan", unary<Tan>);
  table.add("asin prims::asin", unary<Asin>);
  table.add("acos prims::acos", unary<Acos>);
  table.add("atan prims::atan", unary<Atan>);
  table.add("sinh prims::sinh", unary<Sinh>);
  table.add("cosh prims::cosh", unary<Cosh>);
  table.add("tanh prims::tanh", unary<Tanh>);
  table.add("asinh prims::asinh", unary<Asinh>);
  table.add("acosh prims::acosh", unary<Acosh>);
  table.add("atanh prims::atanh", unary<Atanh>);
  table.add("erf prims::erf", unary<Erf>);
  table.add("erfc prims::erfc", unary<Erfc>);
  table.add("erfinv prims::erf_inv", inverse_erf);
  table.add("lgamma prims::lgamma", unary<Lgamma>);

  table.add("floor prims::floor", rounded<Floor>);
  table.add("ceil prims::ceil", rounded<Ceil>);
  table.add("trunc fix prims::trunc", rounded<Trunc>);
  table.add("round.default prims::round", rounded<Round>);
  table.add("round.decimals", round_to_decimals);
  table.add("frac", [](const Call& c) { return c.tensor() - unary<Trunc>(c); });

  table.add("abs prims::abs", [](const Call& c) { return abs(c.tensor()); });
  table.add("reciprocal prims::reciprocal", [](const Call& c) { return 1 / c.widened(); });
  table.add("square", [](const Call& c) { return power(c.widened(), 2); });
  table.add("deg2rad", [](const Call& c) { return c.widened() * (std::numbers::pi / 180); });
  table.add("rad2deg", [](const Call& c) { return c.widened() * (180 / std::numbers::pi); });
  table.add("sign sgn prims::sign", sign);
  table.add("signbit", sign_bit);
  table.add("logical_not", [](const Call& c) { return ~c.operand(0, DType::Bool); });
  table.add("isnan", [](const Call& c) { return is_nan(c.tensor()); });
  table.add("isinf", [](const Call& c) { return is_infinite(c.tensor()); });
  table.add("isfinite prims::isfinite", [](const Call& c) { return ~(is_nan(c.tensor()) | is_infinite(c.tensor())); });
  table.add("nan_to_num", nan_to_num);
}

}  // namespace kiln::ops
