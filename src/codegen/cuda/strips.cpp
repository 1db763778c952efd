#include "codegen/cuda/strips.h"

#include <algorithm>
#include <numeric>

#include "codegen/access.h"
#include "network/layout.h"
#include "support/containers.h"

namespace kiln::cuda {
namespace {

using Kind = ExprNode::Kind;

// Neighbouring windows share their loads.
Strip of_windows(const Loops& loops, Expr reduction, ExprPool& pool) {
  const size_t axis = loops.rows.size() - 2;
  const Axis& along = loops.rows[axis];
  if (!along.extent.constant() || !always(reduction->end <= kLargestWindow & reduction->end >= 9)) return {};
  // A load that is the same for all windows, such as a weight, is what makes it pay.
  const auto loads = collect(reduction->operands, Kind::Load);
  const bool shares = std::ranges::any_of(loads, [&](Expr load) { return !contains(load->free_axes, along.variable); });
  if (!shares || !std::ranges::all_of(loads, [&](Expr load) { return is_contiguous(load, loops.rows.back(), pool); }))
    return {};
  for (const int length : {7, 4, 5, 6, 3, 2}) {
    if (along.extent % length == 0) return {axis, length};
  }
  return {};
}

// A thread loads vectors along one axis and stores them along another, so it transposes a square in its registers.
Strip of_transposition(const PlanWriter& writer, const Task& task, const Loops& loops) {
  constexpr size_t kMostLoads = 6;
  const auto loads = collect(roots_of(loops.store), Kind::Load);
  if (loads.size() > kMostLoads) return {};
  const double stored = usual_count(mapped(loops.rows, std::mem_fn(&Axis::extent)));
  for (const Expr load : loads) {
    const bool is_large = 2 * usual_count({writer.buffer(task.slots[load->slot]).count}) >= stored;
    if (!is_large || !load->inputs.empty() || load->guard != 1 ||
        !contains(load->free_axes, loops.rows.back().variable) || is_contiguous(load, loops.rows.back(), *task.pool))
      continue;
    for (size_t axis = 0; axis + 1 < loops.rows.size(); ++axis) {
      if (!is_contiguous(load, loops.rows[axis], *task.pool)) continue;
      const int64_t longest = std::min(run_length(load->dtype), 8);
      const int64_t extent = loops.rows[axis].extent.constant().value_or(longest);
      const int64_t length = std::gcd(extent, longest);
      return {axis, static_cast<int>(length), static_cast<int>(std::gcd(extent / length, 4))};
    }
  }
  return {};
}

}  // namespace

Strip strip_of(const PlanWriter& writer, const Task& task, const Loops& loops) {
  const auto reductions = collect(roots_of(loops.store), Kind::Reduce);
  if (reductions.size() > 1 || loops.rows.size() < 2 || loops.column.extent != 1) return {};
  return reductions.empty() ? of_transposition(writer, task, loops) : of_windows(loops, reductions[0], *task.pool);
}

}  // namespace kiln::cuda
