// GELU is often written out in half precision. Its many roundings would take longer than the product before it.
#include <map>

#include "optimize/passes.h"
#include "support/containers.h"

namespace kiln {
namespace {

using enum ScalarOp;

// A function of one tensor, made of arithmetic and numbers.
struct Formula {
  Value argument;
  int saturations = 0;  // Each tanh or erf keeps an overflow before it from showing.
  int size = 0;
};

bool is_step_of_formula(const Node& node) {
  // A cast that the model itself asks for has an origin of its own, and must round.
  if (node.is(Cast)) {
    const Value from = node.operands[0];
    const bool own = node.origin != nullptr && from->origin != nullptr && node.origin->node == from->origin->node;
    return is_half(from->dtype) ? node.dtype == DType::F32 : from->is(Mul) && from->dtype == DType::F32 && own;
  }
  return node.is(Add) || node.is(Mul) || node.is(Div) || node.is(Tanh) || node.is(Erf);
}

Value widened(Builder& net, Value x, Value argument) {
  if (x == argument || !x->is<op::Map>()) return net.cast(x, DType::F32);
  const auto operands = mapped(x->operands, [&](Value operand) { return widened(net, operand, argument); });
  return x->is(Cast) ? operands[0] : net.map(x->as<op::Map>()->op, operands);
}

}  // namespace

Network widen_activations(const Network& network) {
  constexpr int kLargestFormula = 40;
  std::map<Value, Formula> formulas;
  const auto formula_of = [&](Value x) { return formulas.contains(x) ? formulas[x] : Formula{x}; };
  return rewrite(network, [&](Builder& net, const Node& node, const std::vector<Value>& x) -> Value {
    if (!is_step_of_formula(node) || !is_float(node.dtype) || node.dtype == DType::F64) return nullptr;
    const Value copy = net.copy(node, x);
    Formula formula{nullptr, node.is(Tanh) || node.is(Erf) ? 1 : 0, 1};
    for (const Value operand : x) {
      if (operand->is<op::Literal>()) continue;
      const Formula part = formula_of(operand);
      if (formula.argument != nullptr && formula.argument != part.argument) return copy;
      formula = {part.argument, formula.saturations + part.saturations, formula.size + part.size};
    }
    if (formula.argument == nullptr || !is_half(formula.argument->dtype) || formula.size > kLargestFormula ||
        copy->operands != x)
      return copy;
    // It ends where the saturating part gates the argument.
    const bool gates = node.is(Mul) && is_half(node.dtype) && !x[0]->is<op::Literal>() && !x[1]->is<op::Literal>();
    if (gates && formula.saturations == 1) return net.cast(widened(net, copy, formula.argument), node.dtype);
    formulas[copy] = formula;
    return copy;
  });
}

}  // namespace kiln
