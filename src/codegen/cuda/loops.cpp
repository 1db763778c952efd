// Puts the loops of independent tasks into one kernel, in the variants that their sizes may call for.
#include <algorithm>

#include "codegen/cuda/loop_body.h"
#include "codegen/cuda/strips.h"
#include "support/containers.h"

namespace kiln::cuda {
namespace {

constexpr std::string_view kSegmentsLibrary =
#include "codegen/cuda/library/segments.cuh.inc"
    ;

// The first arguments say where each part's blocks end. Parts with the same code call one function.
plan::KernelLaunch combined_launch(PlanWriter& writer, const std::vector<LoopBody>& parts, const std::string& summary) {
  std::vector<std::string> functions;
  std::vector<std::vector<const LoopBody*>> callers;
  for (const LoopBody& part : parts) {
    const size_t function = position_or_append(functions, part.code);
    callers.resize(functions.size());
    callers[function].push_back(&part);
  }
  KernelText kernel{.kind = "loops" + summary, .resident_blocks = 2};
  for (size_t i = 0; i < functions.size(); ++i)
    kernel.definitions += text("KILN_INLINE void part{}{}", i, functions[i]);
  if (std::ranges::any_of(parts, &LoopBody::uses_segments)) {
    kernel.kind = "segments";
    kernel.library = kSegmentsLibrary;
    kernel.resident_blocks = 4;
  } else if (writer.precedes_product() && writer.target().has_dependent_launch()) {
    kernel.body = text("  release_next_kernel_early({});\n", writer.target().processors);
  }
  const auto launch = [&](Sym blocks, std::vector<plan::Argument> arguments) {
    plan::KernelLaunch result = make_launch(writer, kernel, blocks, std::move(arguments));
    result.shared_bytes = std::ranges::max(parts, {}, &LoopBody::shared_bytes).shared_bytes;
    return result;
  };
  if (parts.size() == 1) {
    kernel.body += "  part0(args, blockIdx.x);\n";
    return launch(parts[0].blocks, parts[0].arguments);
  }

  kernel.body += text("  const Part part = find_part<{}>(args);\n", parts.size());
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
  return launch(blocks, std::move(arguments));
}

}  // namespace

std::vector<plan::Variant> emit_loops(PlanWriter& writer, const std::vector<LoopsTask>& tasks) {
  const auto merged =
      mapped(tasks, [](const LoopsTask& each) { return with_merged_rows(each.loops, *each.task->pool); });
  std::vector<std::optional<Binding>> chunk_totals;
  for (size_t i = 0; i < tasks.size(); ++i) {
    const Expr reduction = segment_reduction(merged[i], *tasks[i].task->pool);
    chunk_totals.push_back(reduction != nullptr ? std::optional(chunk_totals_for(writer, merged[i], reduction))
                                                : std::nullopt);
  }
  const auto bodies = [&](size_t i, LoopStyle style) {
    if (chunk_totals[i]) return emit_segment_bodies(writer, *tasks[i].task, merged[i], style, *chunk_totals[i]);
    return std::pair(LoopBody{}, emit_loop_body(writer, *tasks[i].task, merged[i], style));
  };

  const std::string summary = summary_of(roots_of(merged[0].store));
  std::vector<plan::Variant> variants;
  std::vector<LoopStyle> styles{{true, true}, {false, true}, {false, false}};
  if (tasks.size() == 1 && strip_of(writer, *tasks[0].task, merged[0]).length > 1)
    styles.insert(styles.begin(), {true, true, true});
  for (const LoopStyle style : styles) {
    std::vector<LoopBody> early_parts;
    std::vector<LoopBody> parts;
    plan::Variant variant;
    for (size_t i = 0; i < tasks.size(); ++i) {
      auto [early, part] = bodies(i, style);
      if (never(part.when)) std::tie(early, part) = bodies(i, {style.vectors, false, style.strips});
      variant.when = variant.when & part.when;
      if (early.blocks != 0) early_parts.push_back(std::move(early));
      parts.push_back(std::move(part));
    }
    if (never(variant.when) || (!variants.empty() && variants.back().when == variant.when)) continue;
    if (!early_parts.empty()) variant.launches.emplace_back(combined_launch(writer, early_parts, summary));
    variant.launches.emplace_back(combined_launch(writer, parts, summary));
    variants.push_back(variant);
    if (always(variant.when)) break;
  }
  return variants;
}

}  // namespace kiln::cuda
