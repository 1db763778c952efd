// Finds the loops whose threads should each take several neighbours along an outer axis too.
#pragma once

#include "codegen/plan_writer.h"

namespace kiln::cuda {

// The longest reduction that one thread does in straight code.
inline constexpr int kLargestWindow = 49;

struct Strip {
  size_t axis = 0;     // Among the rows.
  int length = 1;      // 1 where the loops gain nothing from strips.
  int neighbours = 1;  // How many threads side by side take strips that follow each other.
};

Strip strip_of(const PlanWriter& writer, const Task& task, const Loops& loops);

}  // namespace kiln::cuda
