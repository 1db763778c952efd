// Finds attention that a model writes out, and brings all attention into the forms that the kernels are quick at.
#include <cmath>

#include "network/layout.h"
#include "optimize/passes.h"
#include "support/containers.h"

namespace kiln {
namespace {

using enum ScalarOp;

// No score survives the softmax beside a key that is seen.
constexpr double kHidingValue = -1e4;

std::optional<double> number_in(Value x) {
  const auto* literal = x->as<op::Literal>();
  return literal != nullptr && is_float(x->dtype) ? std::optional(literal->value.real) : std::nullopt;
}

// The operand and the positive factor of a multiplication or division by a number.
std::optional<std::pair<Value, double>> as_scaled(Value x) {
  for (int side = 0; side < (x->is(Mul) ? 2 : x->is(Div) ? 1 : 0); ++side) {
    const auto number = number_in(x->operands[1 - side]);
    if (number && *number > 1e-6 && *number < 1e6)
      return std::pair(x->operands[side], x->is(Mul) ? *number : 1 / *number);
  }
  return std::nullopt;
}

// Whether it has its operand's matrices, in another floating-point type or with the batch in another shape.
bool passes_matrices_on(Value x) {
  if (x->is(Cast) || x->is(Copy)) return is_float(x->dtype) && is_float(x->operands[0]->dtype);
  if (!is_reshape(x) || x->rank() < 2 || x->operands[0]->rank() < 2) return false;
  return std::equal(x->shape.end() - 2, x->shape.end(), x->operands[0]->shape.end() - 2);
}

// The x of exp(x - max(x)) / sum(exp(x - max(x))) along the last axis.
Value softmax_operand(Value weights) {
  const auto spreads = [](Value view, ScalarOp combine, Value x) {
    const Value total = storage_of(view);
    const auto* reduce = total->as<op::Reduce>();
    return view != total && reduce != nullptr && *reduce == op::Reduce{combine, {x->rank() - 1}} &&
           total->operands[0] == x &&
           view->as<op::View>()->coordinates == slice_of(axes_of(x->shape), 0, x->rank() - 1);
  };
  if (!weights->is(Div) || !weights->operands[0]->is(Exp) || !spreads(weights->operands[1], Add, weights->operands[0]))
    return nullptr;
  const Value shifted = weights->operands[0]->operands[0];
  return shifted->is(Sub) && spreads(shifted->operands[1], Max, shifted->operands[0]) ? shifted->operands[0] : nullptr;
}

// The way from a product to scores: each step, with the position of the operand that it continues.
struct ScoreSteps {
  Value product;
  std::vector<std::pair<Value, int>> steps;
};

std::optional<ScoreSteps> steps_to(Value x, DType type, int room = 16) {
  if (x->is<op::Matmul>()) return x->operands.size() == 2 ? std::optional(ScoreSteps{x}) : std::nullopt;
  // A rounding to a coarser type is no longer the same scores.
  if (room == 0 || (x->dtype != type && x->dtype != DType::F32)) return std::nullopt;
  for (int side = 0; side < std::ssize(x->operands); ++side) {
    const auto scaled = as_scaled(x);
    const bool hides = x->is(Select) && side > 0 && number_in(x->operands[3 - side]).value_or(0) <= kHidingValue;
    if (!passes_matrices_on(x) && !x->is(Add) && !hides && !(scaled && scaled->first == x->operands[side])) continue;
    if (auto found = steps_to(x->operands[side], type, room - 1)) {
      found->steps.emplace_back(x, side);
      return found;
    }
  }
  return std::nullopt;
}

double lowest(DType type) { return type == DType::F16 ? -65504 : -3e38; }

// Gathers the steps into a scale and a mask of this shape, if they come in an order that allows it.
bool gather_steps(Builder& net, const ScoreSteps& scores, const Shape& shape, double& scale, Value& mask) {
  const DType type = scores.product->dtype;
  const auto addends = [&] { return mask != nullptr ? as_addends(net, mask, type) : net.literal(0.0, type, shape); };
  bool takes_addends = true;
  for (const auto& [step, side] : scores.steps) {
    if (const auto scaled = as_scaled(step)) {
      if (mask != nullptr) return false;
      scale *= scaled->second;
    } else if (step->is(Add)) {
      if (!takes_addends) return false;
      const Value addend = net.reshape(step->operands[1 - side], shape);
      const DType wider = addend->dtype == type ? addends()->dtype : DType::F32;
      mask = mask == nullptr ? addend : net.map(Add, {net.cast(addends(), wider), net.cast(addend, wider)});
    } else if (step->is(Select)) {
      const Value condition = net.reshape(step->operands[0], shape);
      const Value seen = side == 1 ? condition : net.map(Not, {condition});
      const double hidden = *number_in(step->operands[3 - side]);
      if (std::isinf(hidden) && (mask == nullptr || mask->dtype == DType::Bool)) {
        mask = mask == nullptr ? seen : net.map(And, {mask, seen});
        continue;
      }
      // The lowest number swallows the score, and so stands for any number in its place, unless more is added to it.
      if (!takes_addends || (hidden > lowest(type) && mask != nullptr && mask->dtype != DType::Bool)) return false;
      takes_addends = hidden <= lowest(type);
      mask = net.map(Select, {seen, addends(), net.literal(std::min(hidden, lowest(type)), addends()->dtype)});
    }
  }
  return true;
}

// The same values with no factor, which goes into `scale`.
Value without_factor(Builder& net, Value x, double& scale) {
  const Value source = storage_of(x);
  // A half is multiplied by most numbers in float32.
  const bool widened = source->is(Cast) && is_half(x->dtype) && source->operands[0]->dtype == DType::F32;
  const auto scaled = as_scaled(widened ? source->operands[0] : source);
  if (!scaled || (widened && !(scaled->first->is(Cast) && scaled->first->operands[0]->dtype == x->dtype))) return x;
  scale *= scaled->second;
  const Value plain = widened ? scaled->first->operands[0] : scaled->first;
  return source == x ? plain : net.copy(*x, {plain});
}

// The conditions that all hold where a boolean mask does.
std::vector<Value> conjuncts(Builder& net, Value mask, int room = 4) {
  const Value source = storage_of(mask);
  if (room == 0 || !source->is(And)) return {mask};
  const auto parts = mapped(source->operands, [&](Value part) {
    return conjuncts(net, source == mask ? part : net.copy(*mask, {part}), room - 1);
  });
  return concatenated(parts[0], parts[1]);
}

}  // namespace

Value as_addends(Builder& net, Value mask, DType type) {
  if (mask->dtype != DType::Bool) return mask;
  return net.map(Select, {mask, net.literal(0.0, type), net.literal(-double{INFINITY}, type)});
}

bool has_attention_kernel(Value q, Value k, Value v, const Target& target) {
  const auto fits = [&](Sym width) {
    return width.constant() && width.hint() % 8 == 0 && width.hint() > 0 && width.hint() <= 512 / byte_size(q->dtype);
  };
  return target.has_tensor_cores_for(q->dtype) && fits(q->shape[3]) && fits(v->shape[3]) &&
         (q->shape[1] / k->shape[1]).constant();
}

Network find_attention(const Network& network, const Target& target) {
  return rewrite(network, [&](Builder& net, const Node& node, const std::vector<Value>& x) -> Value {
    if (!node.is<op::Matmul>() || x.size() > 2 || x[0]->rank() != x[1]->rank()) return nullptr;
    Value weights = x[0];
    while (passes_matrices_on(weights) && (weights->dtype == node.dtype || weights->dtype == DType::F32))
      weights = weights->operands[0];
    const Value operand = softmax_operand(weights);
    const auto scores = operand != nullptr ? steps_to(operand, node.dtype) : std::nullopt;
    if (!scores || scores->product->dtype != node.dtype ||
        scores->product->operands[1]->rank() != scores->product->rank())
      return nullptr;

    // The last axis before the matrices counts as the heads.
    const Shape batch = slice_of(operand->shape, 0, operand->rank() - 2);
    const Shape heads =
        batch.empty() ? Shape{1, 1} : Shape{element_count(slice_of(batch, 0, batch.size() - 1)), batch.back()};
    const auto shape_of = [&](Value matrices) {
      return concatenated(heads, slice_of(matrices->shape, matrices->rank() - 2, matrices->rank()));
    };
    const auto by_head = [&](Value matrices) { return net.reshape(matrices, shape_of(matrices)); };
    const Value q = by_head(scores->product->operands[0]);
    const Value k = net.transpose(by_head(scores->product->operands[1]), 2, 3);
    const Value v = by_head(x[1]);
    double scale = 1;
    Value mask = nullptr;
    if (!has_attention_kernel(q, k, v, target) || !gather_steps(net, *scores, shape_of(operand), scale, mask))
      return nullptr;
    return net.reshape(net.attention(q, k, v, mask, {.scale = scale, .written_out = true}), node.shape);
  });
}

Network simplify_attention(const Network& network) {
  return rewrite(network, [&](Builder& net, const Node& node, std::vector<Value> x) -> Value {
    if (!node.is<op::Attention>()) return nullptr;
    op::Attention options = *node.as<op::Attention>();
    for (int i = 0; i < 2; ++i) x[i] = without_factor(net, x[i], options.scale);
    Value mask = x.size() > 3 ? x[3] : nullptr;
    if (mask != nullptr && mask->dtype == DType::Bool) {
      const Coordinates at = axes_of(mask->shape);
      std::vector<Value> rest = conjuncts(net, mask);
      const auto is_triangle = [&](Value part) {
        return part->is<op::Iota>() && part->as<op::Iota>()->value == (at[3] <= at[2]);
      };
      if (std::erase_if(rest, is_triangle) > 0) {
        options.causal = true;
        mask = nullptr;
        for (const Value part : rest) mask = mask == nullptr ? part : net.map(And, {mask, part});
      }
    }
    return net.attention(x[0], x[1], x[2], mask, options);
  });
}

}  // namespace kiln
