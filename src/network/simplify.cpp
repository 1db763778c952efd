// Local rewrites that the builder applies to each new node. None changes a result by a single bit.
#include <algorithm>

#include "network/builder.h"
#include "network/layout.h"
#include "support/containers.h"

namespace kiln {
namespace {

using enum ScalarOp;

bool is_literal(Value value, double number) {
  return value->is<op::Literal>() && value->as<op::Literal>()->value == scalar_of(number, value->dtype);
}

// The elements of an integer or boolean tensor as an expression, where that is known.
std::optional<Sym> expression_of(Value value) {
  // Large numbers stay with the kernels, whose integers wrap.
  constexpr int64_t kSmall = int64_t{1} << 24;
  if (value->dtype != DType::I64 && value->dtype != DType::Bool) return std::nullopt;
  if (const auto* iota = value->as<op::Iota>()) {
    const bool small = std::ranges::all_of(concatenated(iota->value->coefficients, {iota->value->value}),
                                           [](int64_t number) { return number > -kSmall && number < kSmall; });
    const bool simple = iota->value->operands.size() <= 8 && iota->value->work <= 100 && iota->value->depth <= 50;
    return small && simple ? std::optional(iota->value) : std::nullopt;
  }
  const auto* literal = value->as<op::Literal>();
  if (literal == nullptr || literal->value.integer <= -kSmall || literal->value.integer >= kSmall) return std::nullopt;
  return Sym(literal->value.integer);
}

std::optional<Sym> fold_expression(const Node& node) {
  if (node.dtype != DType::I64 && node.dtype != DType::Bool) return std::nullopt;
  std::vector<Sym> x;
  for (const Value operand : node.operands) {
    const auto expression = expression_of(operand);
    if (!expression) return std::nullopt;
    x.push_back(*expression);
  }
  const bool logical = node.dtype == DType::Bool;
  const auto when = [](bool applies, Sym result) { return applies ? std::optional(result) : std::nullopt; };
  switch (node.as<op::Map>()->op) {
    case Cast:
      return logical && (x[0].range().lo < 0 || x[0].range().hi > 1) ? !equal(x[0], 0) : x[0];
    case Add:
      return logical ? x[0] | x[1] : x[0] + x[1];
    case Sub:
      return x[0] - x[1];
    case Mul:
      return when(!x[0].varies() || !x[1].varies(), x[0] * x[1]);
    case Min:
      return min(x[0], x[1]);
    case Max:
      return max(x[0], x[1]);
    case And:
      return when(logical, x[0] & x[1]);
    case Or:
      return when(logical, x[0] | x[1]);
    case Not:
      return logical ? !x[0] : -x[0] - 1;
    case Eq:
      return equal(x[0], x[1]);
    case Ne:
      return !equal(x[0], x[1]);
    case Lt:
      return x[0] < x[1];
    case Le:
      return x[0] <= x[1];
    default:
      return std::nullopt;
  }
}

bool holds_exactly(DType wide, DType narrow) {
  if (narrow == DType::Bool) return true;
  return is_float(wide) == is_float(narrow) && byte_size(wide) > byte_size(narrow);
}

// Whether it is one float32 operation on values that `half` holds, which is what that operation means on `half`.
bool is_widened_arithmetic(Value value, DType half) {
  if (!is_half(half) || value->dtype != DType::F32 || !(value->is(Add) || value->is(Mul) || value->is(Max)))
    return false;
  return std::ranges::all_of(value->operands, [&](Value operand) {
    if (const auto* literal = operand->as<op::Literal>()) return literal->value == scalar_of(literal->value.real, half);
    return operand->is(Cast) && operand->operands[0]->dtype == half;
  });
}

bool known_in_range(Value indices, Sym bound) {
  while (indices->is<op::View>() && indices->as<op::View>()->valid == 1) indices = indices->operands[0];
  if (const auto expression = expression_of(indices)) return always(*expression >= 0 & *expression < bound);
  if (const auto* check = indices->as<op::Check>()) return always(check->bound <= bound);
  return indices->is<op::ArgSort>() && always(indices->operands[0]->shape.back() <= bound);
}

// Renumbers the index operands of a view: each becomes an expression, or another index.
Sym replace_indices(Sym expression, const std::function<Sym(int index, Sym bound)>& replace) {
  return substitute(expression, [&](Sym leaf) {
    return leaf->kind == Sym::Kind::Data ? replace(static_cast<int>(leaf->value), leaf->operands[0]) : leaf;
  });
}

}  // namespace

Value Builder::simplify_map(const Node& node) {
  const auto& x = node.operands;
  if (const auto folded = fold_expression(node)) return add(op::Iota{*folded}, node.dtype, node.shape, {});
  const auto other_than = [&](double neutral) -> Value {
    if (is_literal(x[1], neutral)) return x[0];
    return is_literal(x[0], neutral) ? x[1] : nullptr;
  };
  switch (node.as<op::Map>()->op) {
    case Cast:
      if (x[0]->dtype == node.dtype) return x[0];
      if (const auto* constant = x[0]->as<op::Literal>()) {
        return is_float(x[0]->dtype) ? literal(constant->value.real, node.dtype, node.shape)
                                     : literal(constant->value.integer, node.dtype, node.shape);
      }
      if (x[0]->is(Cast) && holds_exactly(x[0]->dtype, x[0]->operands[0]->dtype)) {
        return cast(x[0]->operands[0], node.dtype);
      }
      if (is_widened_arithmetic(x[0], node.dtype)) {
        return map(x[0]->as<op::Map>()->op, mapped(x[0]->operands, [&](Value wide) { return cast(wide, node.dtype); }));
      }
      return nullptr;
    case Bitcast:
      return x[0]->dtype == node.dtype ? x[0] : nullptr;
    case Add:
      // Adding a positive zero turns a negative one positive.
      return other_than(is_float(node.dtype) ? -0.0 : 0.0);
    case Sub:
      return is_literal(x[1], 0) ? x[0] : nullptr;
    case Mul:
      return other_than(1);
    case Div:
      return is_literal(x[1], 1) ? x[0] : nullptr;
    case And:
      return node.dtype == DType::Bool ? other_than(1) : nullptr;
    case Or:
      return other_than(0);
    case Select:
      if (x[0]->is<op::Literal>()) return is_literal(x[0], 1) ? x[1] : x[2];
      return x[1] == x[2] ? x[1] : nullptr;
    default:
      return nullptr;
  }
}

Value Builder::simplify_view(const Node& node) {
  const auto& [coordinates, valid] = *node.as<op::View>();
  const Value source = node.operands[0];
  if (never(valid)) return literal(Scalar{}, node.dtype, node.shape);
  if (const auto* constant = source->as<op::Literal>(); constant != nullptr && node.operands.size() == 1) {
    if (valid == 1 || constant->value == Scalar{}) return literal(constant->value, node.dtype, node.shape);
  }

  // An index that is an expression needs no tensor.
  for (int index = 0; index + 1 < std::ssize(node.operands); ++index) {
    const auto known = expression_of(node.operands[index + 1]);
    if (!known) continue;
    const auto without = [&](Sym expression) {
      return replace_indices(expression, [&](int other, Sym bound) {
        return other == index ? *known : Sym::data(other > index ? other - 1 : other, bound);
      });
    };
    auto operands = node.operands;
    operands.erase(operands.begin() + index + 1);
    return add(op::View{mapped(coordinates, without), without(valid)}, node.dtype, node.shape, operands);
  }

  const bool plain = node.operands.size() == 1;
  if (plain && valid == 1 && source->shape == node.shape && coordinates == axes_of(node.shape)) return source;
  const auto through = [&, &at = coordinates](Sym inner) { return substitute(inner, axes_of(source->shape), at); };
  if (const auto* iota = source->as<op::Iota>(); iota != nullptr && plain && iota->value->work <= kMostIndexWork) {
    return add(op::Iota{through(iota->value) * valid}, node.dtype, node.shape, {});
  }
  if (const auto* inner = source->as<op::View>(); inner != nullptr && source->operands.size() == 1) {
    auto operands = node.operands;
    if (index_work(concatenated(inner->coordinates, {inner->valid})) > kMostIndexWork) {
      operands[0] = map(Copy, {source});
      return add(node.op, node.dtype, node.shape, operands);
    }
    operands[0] = source->operands[0];
    const op::View composed{mapped(inner->coordinates, through), valid & through(inner->valid)};
    return add(composed, node.dtype, node.shape, operands);
  }
  return nullptr;
}

Value Builder::simplify(const Node& node) {
  if (node.is<op::Input, op::Weight, op::Literal>()) return nullptr;
  if (contains(node.shape, 0)) return literal(Scalar{}, node.dtype, node.shape);
  if (node.is<op::Map>()) return simplify_map(node);
  if (node.is<op::View>()) return simplify_view(node);
  if (const auto* iota = node.as<op::Iota>()) {
    return iota->value.constant() ? literal(iota->value->value, node.dtype, node.shape) : nullptr;
  }
  if (const auto* check = node.as<op::Check>()) {
    return known_in_range(node.operands[0], check->bound) ? node.operands[0] : nullptr;
  }
  if (const auto* reduction = node.as<op::Reduce>()) {
    const Value x = node.operands[0];
    const Sym count = element_count(permuted(x->shape, reduction->axes));
    const Scalar identity = identity_of(reduction->combine, node.dtype);
    if (count == 0 || x->op == Op(op::Literal{identity})) return literal(identity, node.dtype, node.shape);
    if (count == 1) return reshape(x, node.shape);
  }
  if (node.is<op::Scatter>() && contains(node.operands[1]->shape, 0)) return node.operands[0];
  return nullptr;
}

}  // namespace kiln
