#include "schedule/expr.h"

#include <algorithm>
#include <unordered_set>

#include "support/containers.h"
#include "support/hash.h"

namespace kiln {
namespace {

using Kind = ExprNode::Kind;

auto identity(const ExprNode& node) {
  return std::tie(node.kind, node.dtype, node.op, node.operands, node.slot, node.wraps, node.literal, node.index,
                  node.guard, node.begin, node.end);
}

void walk(Expr expression, std::unordered_set<Expr>& seen, const std::function<void(Expr)>& visit,
          const std::function<bool(Expr)>& enter) {
  if (!seen.insert(expression).second || (enter && !enter(expression))) return;
  for (const Expr input : expression->inputs) walk(input, seen, visit, enter);
  visit(expression);
}

}  // namespace

Expr ExprPool::add(ExprNode node) {
  if (node.kind == Kind::Load && never(node.guard)) return literal({}, node.dtype);
  if (node.kind == Kind::Index && node.index.constant())
    return literal(scalar_of(node.index.hint(), node.dtype), node.dtype);
  if (node.op == ScalarOp::Select && node.operands[0]->kind == Kind::Literal) {
    return node.operands[node.operands[0]->literal.integer != 0 ? 1 : 2];
  }

  uint64_t hash = mix(mix(static_cast<uint64_t>(node.kind), static_cast<uint64_t>(node.op)), node.slot);
  hash = mix(mix(hash, node.index->hash), node.literal.integer ^ std::bit_cast<int64_t>(node.literal.real));
  for (const Expr operand : node.operands) hash = mix(hash, operand->id);
  for (auto [entry, end] = known_.equal_range(hash); entry != end; ++entry) {
    if (identity(*entry->second) == identity(node)) return entry->second;
  }

  node.id = static_cast<int>(nodes_.size());
  node.inputs = node.operands;
  node.free_axes.clear();
  for (const Sym expression : {node.index, node.guard, node.begin, node.end}) {
    if (!expression.varies()) continue;
    for (const Sym leaf : leaves(expression)) {
      if (leaf->kind == Sym::Kind::Data) position_or_append(node.inputs, at(leaf));
      if (leaf->kind == Sym::Kind::Axis) position_or_append(node.free_axes, leaf);
    }
  }
  for (const Expr input : node.inputs) {
    for (const Sym axis : input->free_axes) position_or_append(node.free_axes, axis);
  }
  if (node.kind == Kind::Reduce) std::erase(node.free_axes, node.index);
  return known_.emplace(hash, &nodes_.emplace_back(std::move(node)))->second;
}

Expr ExprPool::index(Sym value, DType type) { return add({.kind = Kind::Index, .dtype = type, .index = value}); }

Expr ExprPool::load(int slot, DType type, Sym offset, Sym guard) {
  return add({.kind = Kind::Load, .dtype = type, .slot = slot, .index = offset, .guard = guard});
}

Expr ExprPool::apply(ScalarOp op, DType type, std::vector<Expr> operands) {
  if (op == ScalarOp::Copy) return operands[0];
  return add({.kind = Kind::Apply, .dtype = type, .op = op, .operands = std::move(operands)});
}

bool ExprPool::any_of(const std::function<bool(const ExprNode&)>& test) const {
  return std::ranges::any_of(nodes_, test);
}

std::vector<Sym> ExprPool::free_axes(Sym expression) const {
  std::vector<Sym> axes;
  for (const Sym leaf : leaves(expression)) {
    if (!leaf.varies()) continue;
    for (const Sym axis : leaf->kind == Sym::Kind::Data ? at(leaf)->free_axes : std::vector{leaf}) {
      position_or_append(axes, axis);
    }
  }
  return axes;
}

Substitution& Substitution::replace(Expr old, Expr replacement) {
  replaced_[old] = replacement;
  inside_.clear();
  return *this;
}

Sym Substitution::operator()(Sym expression) {
  if (!expression.varies()) return expression;
  return substitute(expression, [&](Sym leaf) {
    if (leaf->kind == Sym::Kind::Data) return Sym::data((*this)(pool_.at(leaf))->id, leaf->operands[0]);
    const auto found = std::ranges::find(axes_, leaf);
    return found == axes_.end() ? leaf : values_[found - axes_.begin()];
  });
}

Expr Substitution::operator()(Expr expression) {
  if (expression == nullptr) return nullptr;
  if (const auto found = replaced_.find(expression); found != replaced_.end()) return found->second;
  const auto is_replaced = [&](Sym axis) { return contains(axes_, axis); };
  if (replaced_.empty() && std::ranges::none_of(expression->free_axes, is_replaced)) return expression;
  if (const auto found = done_.find(expression); found != done_.end()) return found->second;

  ExprNode node = *expression;
  if (node.kind == Kind::Reduce && is_replaced(node.index)) {
    // The reduction has its own variable of that name.
    auto& inside = inside_[node.index];
    if (!inside) {
      inside = std::make_shared<Substitution>(pool_, axes_, values_);
      // No variable is a constant, so this one is no longer replaced.
      std::ranges::replace(inside->axes_, node.index, Sym(-1));
      inside->replaced_ = replaced_;
    }
    node.operands[0] = (*inside)(node.operands[0]);
  } else {
    for (Expr& operand : node.operands) operand = (*this)(operand);
    node.index = (*this)(node.index);
  }
  for (Sym* part : {&node.guard, &node.begin, &node.end}) *part = (*this)(*part);
  return done_[expression] = pool_.add(std::move(node));
}

void walk(const std::vector<Expr>& roots, const std::function<void(Expr)>& visit,
          const std::function<bool(Expr)>& enter) {
  std::unordered_set<Expr> seen;
  for (const Expr root : roots) {
    if (root != nullptr) walk(root, seen, visit, enter);
  }
}

std::vector<Expr> collect(const std::vector<Expr>& roots, Kind kind) {
  std::vector<Expr> found;
  walk(roots, [&](Expr expression) {
    if (expression->kind == kind) found.push_back(expression);
  });
  return found;
}

}  // namespace kiln
