// Network to kernels: which work shares a kernel, which values reach memory, and in what order it all runs.
#pragma once

#include "plan/plan.h"
#include "schedule/expr.h"
#include "support/target.h"

namespace kiln {

struct Buffer {
  plan::Storage storage;  // A Scratch buffer gets its slot from the memory plan.
  DType dtype;
  Sym count;
};

// A tensor as one task sees it. Keeping the start out of the expressions lets tasks share code.
struct Binding {
  int buffer;
  Sym start;
  bool operator==(const Binding&) const = default;
};

struct Axis {
  Sym variable;  // The constant 0 where the extent is 1.
  Sym extent;
};
inline Axis make_axis(int id, Sym extent) { return {Sym::axis(id, extent), extent}; }

// Ids of loop variables. A kernel's own axes count up from 0.
inline constexpr int kInnerAxis = 100;
inline constexpr int kFirstFreeAxis = 101;

struct Store {
  Expr place;  // A Load: the element that is written.
  Expr value;
  Expr condition = nullptr;
  ScalarOp combine = ScalarOp::Copy;
};

// For each row: its reductions, then the store, for each of its columns. No reduction depends on a column.
struct Loops {
  std::vector<Axis> rows;  // Outermost first.
  Axis column{0, 1};
  Store store;
  bool segments_in_order = false;  // Whether the first row axis is that of a SegmentReduce.
  bool may_collide = false;        // Whether two iterations may store to one place.
};

// sum(a[batch, m, k] * b[batch, k, n]) over k, where a and b are Loads, and `store` may use it as `accumulator`.
struct Product {
  Axis batch, m, n, k;
  Expr a, b, accumulator;
  Store store;
  Value node;  // The Matmul or Convolution.
};

// Loads in terms of these axes. The mask, if any, is any expression.
struct Attention {
  Axis batch, head, key_head, query, key, depth, value_depth;
  Expr q, k, v, mask, out;
  op::Attention options;
};

// The results are dense, with `count` elements for each row. One that nothing reads has no slot.
struct Sort {
  Axis row, position;
  Sym count;
  Expr key;
  std::optional<int> values, positions;
  bool descending;
};

struct Scan {
  Axis row, position;
  Expr value;
  int out;
  ScalarOp combine;
};

// A node that takes and gives whole row-major tensors: ReadSize, Branch, Loop or CustomKernel.
struct Opaque {
  Value node;
  std::vector<Expr> arguments;  // A Load of the first element of each.
  std::vector<int> results;
};

struct Task {
  std::string name;
  std::variant<Loops, Product, Attention, Sort, Scan, Opaque> work;
  std::shared_ptr<ExprPool> pool = std::make_shared<ExprPool>();
  std::vector<Binding> slots;
  std::vector<int> reads, writes;  // Buffers.
  std::vector<Value> checks;
  std::vector<Value> nodes;    // Those that it computes, some more than once.
  Sym largest_count;           // Of any tensor that it indexes, stored or not.
  bool writes_a_part = false;  // Its writes do not overlap those of other tasks.
};

struct Schedule {
  std::vector<Buffer> buffers;
  // In order. Tasks that share a launch are independent Loops.
  std::vector<std::vector<Task>> launches;
  std::vector<bool> beside;  // For each launch, whether it runs beside the one before it.
};

// The network must be legalized, and outlive the schedule.
Schedule schedule(const Network& network, const Target& target);

Axis reduced_axis(Expr reduction);
// The expressions that a store evaluates.
std::vector<Expr> roots_of(const Store& store);
Store substituted(const Store& store, Substitution& substitution);
// The same loops with fewer rows, where neighbouring axes are always used as one.
Loops with_merged_rows(const Loops& loops, ExprPool& pool);
// The product as plain loops: its twin, for types and layouts that no template takes.
Loops as_loops(const Product& product, ExprPool& pool);

}  // namespace kiln
