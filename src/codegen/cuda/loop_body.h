#pragma once

#include "codegen/cuda/kernel.h"

namespace kiln::cuda {

struct LoopStyle {
  bool vectors;
  bool narrow;
  // A thread takes a strip of rows. It applies only where there are many.
  bool strips = false;
};

// One task's loops as a device function `(const i64* args, int block)`, whose text starts at its parameter list.
struct LoopBody {
  std::string code;
  std::vector<plan::Argument> arguments;
  Sym blocks;
  Sym when;
  int shared_bytes = 0;
  bool uses_segments = false;
};

LoopBody emit_loop_body(PlanWriter& writer, const Task& task, const Loops& loops, LoopStyle style);

// The loops' one reduction, if it is over segments in the form that the next two take.
Expr segment_reduction(const Loops& loops, const ExprPool& pool);
Binding chunk_totals_for(PlanWriter& writer, const Loops& loops, Expr reduction);
// The first body reduces the chunks of long segments, in a launch before that of the second.
std::pair<LoopBody, LoopBody> emit_segment_bodies(PlanWriter& writer, const Task& task, const Loops& loops,
                                                  LoopStyle style, const Binding& chunk_totals);

}  // namespace kiln::cuda
