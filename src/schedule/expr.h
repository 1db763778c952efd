// The loop form that both targets share: scalar expressions over loop variables.
#pragma once

#include <deque>
#include <unordered_map>

#include "network/network.h"

namespace kiln {

struct ExprNode;
using Expr = const ExprNode*;

struct ExprNode {
  enum class Kind : uint8_t {
    Literal,
    Index,    // The value of `index`.
    Load,     // Element `index` of the tensor `slot`, or zero where `guard` is false.
    Apply,    // `op` on the operands.
    Check,    // The operand, which must lie below `index` where `guard` is true. `slot` is the task's check.
    Reduce,   // Combines the operand by `op` while the variable `index` runs from `begin` to `end`.
    Product,  // The element that a matrix product has accumulated. `slot` is its lane.
  };
  Kind kind = Kind::Literal;
  DType dtype = DType::F32;
  ScalarOp op = ScalarOp::Copy;
  std::vector<Expr> operands;
  int slot = 0;
  bool wraps = false;
  Scalar literal;
  Sym index;
  Sym guard = 1;
  Sym begin;
  Sym end;

  // Filled in by the pool.
  int id = 0;
  std::vector<Expr> inputs;  // The operands, and the expressions that its Syms read as Data.
  std::vector<Sym> free_axes;

  bool is(ScalarOp scalar) const { return kind == Kind::Apply && op == scalar; }
};

// Owns one task's expressions, and keeps one copy of each. `Sym::data(e->id, bound)` stands for the value of e.
class ExprPool {
 public:
  Expr add(ExprNode node);
  Expr literal(Scalar value, DType type) { return add({.dtype = type, .literal = value}); }
  Expr index(Sym value, DType type);
  Expr load(int slot, DType type, Sym offset, Sym guard = 1);
  Expr apply(ScalarOp op, DType type, std::vector<Expr> operands);
  Expr cast(Expr value, DType type) { return value->dtype == type ? value : apply(ScalarOp::Cast, type, {value}); }
  Expr at(Sym data) const { return &nodes_[data->value]; }

  bool any_of(const std::function<bool(const ExprNode&)>& test) const;
  // The loop variables that it depends on, through data too.
  std::vector<Sym> free_axes(Sym expression) const;

 private:
  std::deque<ExprNode> nodes_;
  std::unordered_multimap<uint64_t, Expr> known_;
};

// Replaces loop variables, and whole expressions, all at once.
class Substitution {
 public:
  Substitution(ExprPool& pool, std::vector<Sym> axes, std::vector<Sym> values)
      : pool_(pool), axes_(std::move(axes)), values_(std::move(values)) {}
  Substitution& replace(Expr old, Expr replacement);

  Expr operator()(Expr expression);
  Sym operator()(Sym expression);

 private:
  ExprPool& pool_;
  std::vector<Sym> axes_;
  std::vector<Sym> values_;
  std::unordered_map<Expr, Expr> replaced_;
  std::unordered_map<Expr, Expr> done_;
  std::unordered_map<Sym, std::shared_ptr<Substitution>> inside_;  // For reductions over a variable that is replaced.
};

// Visits each expression below the roots once, inputs first. `enter` may refuse an expression with all that is below.
void walk(const std::vector<Expr>& roots, const std::function<void(Expr)>& visit,
          const std::function<bool(Expr)>& enter = {});
std::vector<Expr> collect(const std::vector<Expr>& roots, ExprNode::Kind kind);

}  // namespace kiln
