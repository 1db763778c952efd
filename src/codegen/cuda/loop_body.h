#pragma once

#include "codegen/cuda/kernel.h"

namespace kiln::cuda {

struct LoopStyle {
  bool vectors;
  bool narrow;
};

// One task's loops as a device function `(const i64* args, int block)`, whose text starts at its parameter list.
struct LoopBody {
  std::string code;
  std::vector<plan::Argument> arguments;
  Sym blocks;
  Sym when;
};

LoopBody emit_loop_body(PlanWriter& writer, const Task& task, const Loops& loops, LoopStyle style);

}  // namespace kiln::cuda
