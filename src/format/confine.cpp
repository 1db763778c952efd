#include "format/confine.h"

#include <unordered_set>

#include "shape/polynomial.h"
#include "support/containers.h"

namespace kiln::format {
namespace {

using Kind = Sym::Kind;

// Raises if the expression has a loop variable that is not one of the shape's, or reads more index tensors than these.
void expect_variables(Sym expression, const Shape& shape, size_t indices) {
  const Coordinates axes = axes_of(shape);
  for (const Sym leaf : leaves(expression)) {
    const bool known = leaf->kind == Kind::Axis ? contains(axes, leaf)
                                                : leaf->kind != Kind::Data || std::cmp_less(leaf->value, indices);
    if (!known) fail(Fault::Input, "{} is no variable of a node of shape [{}]", leaf, join(shape));
  }
}

// Bounds are proved on the assumption that no index is divided by a size of 0. This is that condition.
Sym has_divisors(Sym expression) {
  Sym condition = 1;
  std::unordered_set<Sym> seen;
  for (std::vector<Sym> pending{expression}; !pending.empty();) {
    const Sym part = pending.back();
    pending.pop_back();
    if (!part.varies() || !seen.insert(part).second) continue;
    pending.insert(pending.end(), part->operands.begin(), part->operands.end());
    const Sym divisor = part->operands.back();
    const bool divides = part->kind == Kind::Div || part->kind == Kind::Mod;
    if (divides && !divisor.varies() && divisor.range().lo == 0) condition = condition & divisor > 0;
  }
  return condition;
}

// Whether each element lies in [0, bound), provided that the bound is positive.
bool is_below(Value indices, Sym bound) {
  while (indices->is<op::View>() && indices->as<op::View>()->valid == 1) indices = indices->operands[0];
  if (const auto* check = indices->as<op::Check>()) return always(check->bound <= bound);
  return indices->is<op::ArgSort>() && always(indices->operands[0]->shape.back() <= bound);
}

Value clamped(Builder& net, Value indices, Sym bound) {
  if (is_below(indices, bound)) return indices;
  const Value low = net.map(ScalarOp::Min, {net.cast(indices, DType::I64), net.size(bound - 1)});
  return net.map(ScalarOp::Max, {low, net.size(0)});
}

// The value of the expression at the corner of its loops where it should be greatest.
Sym at_corner(Sym expression) {
  return substitute(expression, [&](Sym leaf) {
    if (leaf->kind != Kind::Axis) return leaf;
    const bool grows = !never(stride_of(expression, leaf).value_or(1) > 0);
    return grows ? leaf->operands[0] - 1 : 0;
  });
}

// The accesses of one view or scatter: one for each element of `domain`, where `valid` holds.
class Accesses {
 public:
  // If `masked`, a tensor switches off some more of them.
  Accesses(Builder& net, const Shape& domain, Sym valid, bool masked)
      : net_(net), domain_(domain), valid_(valid), all_happen_(valid == 1 && !masked) {}

  void confine(Coordinates& coordinates, const Shape& tensor, std::span<Value> indices) {
    if (coordinates.size() != tensor.size()) fail(Fault::Input, "an access needs a coordinate for each dimension");
    for (Value& index : indices) index = net_.broadcast(index, domain_);
    for (const Sym expression : concatenated(coordinates, {valid_})) {
      expect_variables(expression, domain_, indices.size());
      confine_indices(expression, indices);
      rely_on(has_divisors(expression));
    }
    for (size_t i = 0; i < tensor.size(); ++i) {
      if (holds(coordinates[i], -coordinates[i]) && holds(coordinates[i], coordinates[i] + 1 - tensor[i])) continue;
      coordinates[i] = max(min(coordinates[i], tensor[i] - 1), 0);
      guard_ = guard_ & tensor[i] > 0;
    }
  }

  // The condition on sizes without which no access may happen.
  Sym guard() const { return guard_; }

 private:
  // A condition on sizes that each access of a right network meets.
  void rely_on(Sym condition) {
    if (always(condition)) return;
    if (all_happen_) {
      net_.require(condition | equal(element_count(domain_), 0), "every access must lie inside its tensor");
    } else {
      guard_ = guard_ & condition;
    }
  }

  void confine_indices(Sym expression, std::span<Value> indices) {
    for (const Sym leaf : leaves(expression)) {
      if (leaf->kind != Kind::Data || !seen_.insert(leaf).second) continue;
      indices[leaf->value] = clamped(net_, indices[leaf->value], leaf->operands[0]);
      rely_on(leaf->operands[0] > 0);
    }
  }

  // Whether `excess` is known, or can be required, never to be positive.
  bool holds(Sym coordinate, Sym excess) {
    if (always(excess <= 0) || implies(valid_, excess <= 0)) return true;
    const auto most = polynomial::bound(excess, true);
    if (!most || (coordinate.varies() && !all_happen_)) return false;
    // A bound that no access reaches would refuse calls that are right.
    if (*most != at_corner(excess)) return false;
    rely_on(*most <= 0);
    return true;
  }

  Builder& net_;
  const Shape& domain_;
  Sym valid_;
  bool all_happen_;
  Sym guard_ = 1;
  std::unordered_set<Sym> seen_;
};

}  // namespace

Value confined_iota(Builder& net, const TensorType& type, Sym element) {
  expect_variables(element, type.shape, 0);
  return net.iota(type.shape, [&](const Coordinates&) { return element * has_divisors(element); }, type.dtype);
}

Value confined_view(Builder& net, const Shape& shape, op::View view, std::vector<Value> operands) {
  const Value source = operands.at(0);
  if (view.valid.range().lo < 0 || view.valid.range().hi > 1) view.valid = !equal(view.valid, 0);
  Accesses reads(net, shape, view.valid, false);
  reads.confine(view.coordinates, source->shape, std::span(operands).subspan(1));
  view.valid = view.valid & reads.guard();
  return net.copy({std::move(view), source->dtype, shape}, std::move(operands));
}

Value confined_scatter(Builder& net, op::Scatter scatter, std::vector<Value> operands) {
  const Value base = operands.at(0);
  const Shape& domain = operands.at(1)->shape;
  const Value mask = net.broadcast(operands.at(2), domain);
  Accesses writes(net, domain, 1, mask != net.literal(1.0, DType::Bool, domain));
  writes.confine(scatter.coordinates, base->shape, std::span(operands).subspan(3));
  operands[2] = net.map(ScalarOp::And, {mask, net.size(writes.guard(), DType::Bool)});
  return net.copy({std::move(scatter), base->dtype, base->shape}, std::move(operands));
}

Value confined_segment_reduce(Builder& net, ScalarOp combine, Value values, Value begin, Value end) {
  const Sym bound = values->shape.at(0) + 1;
  return net.segment_reduce(combine, values, clamped(net, begin, bound), clamped(net, end, bound));
}

}  // namespace kiln::format
