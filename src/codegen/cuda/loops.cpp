// Puts the loops of independent tasks into one kernel, in the variants that their sizes may call for.
#include <algorithm>

#include "codegen/cuda/loop_body.h"
#include "support/containers.h"

namespace kiln::cuda {
namespace {

// The first arguments say where each part's blocks end. Parts with the same code call one function.
plan::KernelLaunch combined_launch(PlanWriter& writer, const std::vector<LoopBody>& parts) {
  std::vector<std::string> functions;
  std::vector<std::vector<const LoopBody*>> callers;
  for (const LoopBody& part : parts) {
    const size_t function = position_or_append(functions, part.code);
    callers.resize(functions.size());
    callers[function].push_back(&part);
  }
  KernelText kernel{.kind = "loops"};
  for (size_t i = 0; i < functions.size(); ++i)
    kernel.definitions += text("KILN_INLINE void part{}{}", i, functions[i]);
  if (parts.size() == 1) {
    kernel.body = "  part0(args, blockIdx.x);\n";
    return make_launch(writer, kernel, parts[0].blocks, parts[0].arguments);
  }

  kernel.body = text("  const Part part = find_part<{}>(args);\n", parts.size());
  std::vector<plan::Argument> arguments(parts.size());
  Sym blocks = 0;
  size_t position = 0;
  for (size_t i = 0; i < functions.size(); ++i) {
    kernel.body += text("  if (part.index < {}) return part{}(args + {} + (part.index - {}) * {}, part.block);\n",
                        position + callers[i].size(), i, arguments.size(), position, callers[i][0]->arguments.size());
    for (const LoopBody* part : callers[i]) {
      blocks = blocks + part->blocks;
      arguments[position++] = blocks;
      arguments = concatenated(std::move(arguments), part->arguments);
    }
  }
  return make_launch(writer, kernel, blocks, std::move(arguments));
}

}  // namespace

std::vector<plan::Variant> emit_loops(PlanWriter& writer, const std::vector<LoopsTask>& tasks) {
  const auto merged =
      mapped(tasks, [](const LoopsTask& each) { return with_merged_rows(each.loops, *each.task->pool); });
  std::vector<plan::Variant> variants;
  for (const LoopStyle style : {LoopStyle{true, true}, LoopStyle{false, true}, LoopStyle{false, false}}) {
    std::vector<LoopBody> parts;
    Sym when = 1;
    for (size_t i = 0; i < tasks.size(); ++i) {
      parts.push_back(emit_loop_body(writer, *tasks[i].task, merged[i], style));
      if (never(parts[i].when)) parts[i] = emit_loop_body(writer, *tasks[i].task, merged[i], {style.vectors, false});
      when = when & parts[i].when;
    }
    if (!variants.empty() && variants.back().when == when) continue;
    variants.push_back({when, {combined_launch(writer, parts)}});
    if (always(when)) break;
  }
  return variants;
}

}  // namespace kiln::cuda
