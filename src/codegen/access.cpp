#include "codegen/access.h"

#include "support/containers.h"

namespace kiln {

bool is_contiguous(Expr load, const Axis& axis, ExprPool& pool) {
  if (!contains(load->free_axes, axis.variable)) return false;
  const Sym even = Sym::axis(kFirstFreeAxis, axis.extent / 2) * 2;
  const auto offset_at = [&](Sym position) { return Substitution(pool, {axis.variable}, {position})(load->index); };
  return offset_at(even + 1) - offset_at(even) == 1;
}

bool reduces_along_memory(const Loops& loops, const Task& task, const PlanWriter& writer) {
  if (loops.column.extent != 1) return true;
  // Each load votes with the size of its tensor.
  double balance = 0;
  bool all_short = true;
  for (const Expr reduction : collect(roots_of(loops.store), ExprNode::Kind::Reduce)) {
    const Axis inner = reduced_axis(reduction);
    const bool ragged = reduction->end.varies();
    all_short = all_short && (ragged || always(inner.extent <= 64));
    for (const Expr load : collect(reduction->operands, ExprNode::Kind::Load)) {
      if (!contains(load->free_axes, inner.variable)) continue;
      const double votes = static_cast<double>(writer.buffer(task.slots[load->slot]).count.hint()) + 1;
      if (is_contiguous(load, loops.rows.back(), *task.pool)) {
        if (ragged) return false;
        balance -= votes;
      } else if (is_contiguous(load, inner, *task.pool)) {
        balance += votes;
      }
    }
  }
  return balance > 0 || (balance == 0 && !all_short);
}

}  // namespace kiln
