#pragma once

#include "codegen/plan_writer.h"

namespace kiln::cuda {

// One launch's tasks.
plan::Work emit(PlanWriter& writer, const std::vector<Task>& tasks);
plan::Work publish_status(PlanWriter& writer);

}  // namespace kiln::cuda
