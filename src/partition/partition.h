// Decides which nodes go to an engine and which stay in PyTorch, between as few engines as the dependencies allow.
#pragma once

#include "aten/program.h"
#include "compile/options.h"

namespace kiln {

struct Segment {
  bool in_engine;
  std::vector<int> nodes;  // In the program's order, and without placeholders.
};

struct Partition {
  std::vector<Segment> segments;     // In the order in which they run.
  std::vector<std::string> reasons;  // For each node, why it stays in PyTorch. Empty for the others.
};

// `refusals` says, for each node that no engine can take, why.
Partition partition(const aten::Program& program, std::vector<std::string> refusals, const Options& options);

}  // namespace kiln
