// How a task's loads move through memory, which decides how its loops are laid out on either target.
#pragma once

#include "codegen/plan_writer.h"

namespace kiln {

// Whether neighbouring values of the variable load neighbouring elements.
bool is_contiguous(Expr load, const Axis& axis, ExprPool& pool);
// Whether the loads of these loops' reductions run along the reduced axis rather than along the last row axis.
bool reduces_along_memory(const Loops& loops, const Task& task, const PlanWriter& writer);

}  // namespace kiln
