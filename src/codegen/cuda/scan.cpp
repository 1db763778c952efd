#include "codegen/cuda/kernel.h"

namespace kiln::cuda {
namespace {

constexpr std::string_view kLibrary =
#include "codegen/cuda/library/scan.cuh.inc"
    ;

constexpr int kRun = 8;
constexpr int kTile = kRun * kBlockThreads;

}  // namespace

std::vector<plan::Variant> emit_scan(PlanWriter& writer, const Task& original, const Scan& scan) {
  const auto& [row, position, value, slot, combine] = scan;
  const Sym length = position.extent;
  writer.require(is_narrow(row.extent) & is_narrow(length),
                 "a scan on a GPU has fewer than 2^30 rows, of fewer than 2^30 elements");
  const Sym members = power_of_two_below(2 * ceil_div(length, kRun) - 1, kBlockThreads);
  const Sym part_length =
      round_up(ceil_div(max(length, 1), max(writer.target().processors * 8 / max(row.extent, 1), 1)), kTile);
  const Sym parts = ceil_div(length, part_length);
  // Up to here, reading all earlier elements again is quicker than a launch for their totals.
  const Sym has_totals = parts > 1 & length > 3 * kTile;

  const DType wide = compute_type(value->dtype);
  Task task = original;
  task.slots.push_back(writer.temporary(wide, has_totals * row.extent * parts));
  Printer out(writer, task, is_always_narrow(task));
  std::string problem =
      text("struct Problem {{\nusing Element = {};\nstatic KILN_INLINE auto identity() {{ return {}; }}\n",
           storage_name(value->dtype), literal_text(identity_of(combine, wide), wide));
  for (const auto& [name, size] : {std::pair("rows", row.extent),
                                   {"length", length},
                                   {"members", members},
                                   {"parts", max(parts, 1)},
                                   {"part_length", part_length},
                                   {"has_totals", has_totals}}) {
    problem += size_function(out, name, size);
  }
  const std::vector<Parameter> at{{row, "row"}, {position, "position"}};
  const Axis part{Sym::axis(0, row.extent * parts), row.extent * parts};
  problem += value_function(out, "element", at, value);
  problem +=
      address_function(out, "out", at, out.pool().load(slot, value->dtype, row.variable * length + position.variable));
  problem += address_function(out, "part_total", {{part, "part"}},
                              out.pool().load(static_cast<int>(task.slots.size()) - 1, wide, part.variable));

  const auto launch = [&, by = combine](std::string kind, std::string_view function, Sym blocks) {
    const KernelText kernel{.kind = std::move(kind),
                            .library = std::string(kLibrary),
                            .definitions = problem + "};\n",
                            .body = text("  RowScan<Problem, By_{}>{{args}}.{}();\n", by, function)};
    return make_launch(writer, kernel, blocks, out.arguments());
  };
  const Sym blocks = ceil_div(row.extent, kBlockThreads / members) * parts;
  plan::Variant variant;
  if (!never(has_totals)) variant.launches.emplace_back(launch("scan_totals", "total_parts", has_totals * blocks));
  variant.launches.emplace_back(launch("scan", "run", blocks));
  return {variant};
}

}  // namespace kiln::cuda
