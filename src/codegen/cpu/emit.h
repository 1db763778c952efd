#pragma once

#include "codegen/plan_writer.h"

namespace kiln::cpu {

plan::Work emit(PlanWriter& writer, const Task& task);

}  // namespace kiln::cpu
