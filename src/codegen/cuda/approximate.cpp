#include "codegen/cuda/approximate.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "support/containers.h"

namespace kiln::cuda {
namespace {

using enum ScalarOp;
using Kind = ExprNode::Kind;

// A step would turn a tiny error into a whole one.
bool is_step(Expr apply) {
  const bool to_integer = apply->op == Cast && !is_float(apply->dtype) && is_float(apply->operands[0]->dtype);
  return to_integer || contains(std::array{Floor, Ceil, Trunc, Round, Rem, Eq, Ne}, apply->op);
}

// The x of 1 + function(x).
Expr argument_in(Expr sum, ScalarOp function) {
  for (int side = 0; side < 2 && sum->is(Add); ++side) {
    const Expr other = sum->operands[1 - side];
    const bool is_one = sum->operands[side]->kind == Kind::Literal && sum->operands[side]->literal.real == 1;
    if (is_one && other->is(function)) return other->operands[0];
  }
  return nullptr;
}

std::optional<std::string> approximation(Printer& out, Expr apply) {
  if (apply->dtype != DType::F32) return std::nullopt;
  if (const Expr x = argument_in(apply, Erf)) return text("one_plus_erf({})", out.value(x));
  if (const Expr x = argument_in(apply, Tanh)) return text("over_one_plus_exp(2, -2 * {})", out.value(x));
  if (apply->op != Div) return std::nullopt;
  const std::string dividend = out.value(apply->operands[0]);
  const Expr divisor = apply->operands[1];
  if (const Expr x = argument_in(divisor, Exp)) return text("over_one_plus_exp({}, {})", dividend, out.value(x));
  const Scalar reciprocal = scalar_of(1 / divisor->literal.real, DType::F32);
  if (divisor->kind != Kind::Literal || !std::isnormal(static_cast<float>(reciprocal.real))) return std::nullopt;
  return text("{} * {}", dividend, literal_text(reciprocal, DType::F32));
}

}  // namespace

void approximate_for(Printer& out, const Store& store, bool is_quantized) {
  if (is_quantized ||
      (is_half(store.place->dtype) && std::ranges::none_of(collect({store.value}, Kind::Apply), is_step))) {
    out.use_shortcuts(approximation);
  }
}

}  // namespace kiln::cuda
