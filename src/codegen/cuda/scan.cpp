#include "codegen/cuda/kernel.h"

namespace kiln::cuda {
namespace {

constexpr std::string_view kLibrary =
#include "codegen/cuda/library/scan.cuh.inc"
    ;

}  // namespace

std::vector<plan::Variant> emit_scan(PlanWriter& writer, const Task& task, const Scan& scan) {
  const auto& [row, position, value, slot, combine] = scan;
  writer.require(row.extent < (1 << 30) & position.extent < (1 << 30),
                 "a scan on a GPU has fewer than 2^30 rows, of fewer than 2^30 elements");
  Printer out(writer, task, is_always_narrow(task));
  const Sym members = power_of_two_below(
      min(position.extent / 2, max(writer.target().processors * 2048 / max(row.extent, 1), 32)), kBlockThreads);
  const DType wide = compute_type(value->dtype);
  std::string problem =
      text("struct Problem {{\nusing Element = {};\nstatic KILN_INLINE auto identity() {{ return {}; }}\n",
           storage_name(value->dtype), literal_text(identity_of(combine, wide), wide));
  problem += size_function(out, "rows", row.extent);
  problem += size_function(out, "length", position.extent);
  problem += size_function(out, "members", members);
  const std::vector<Parameter> at{{row, "row"}, {position, "position"}};
  problem += value_function(out, "element", at, value);
  problem += address_function(out, "out", at,
                              out.pool().load(slot, value->dtype, row.variable * position.extent + position.variable));
  const KernelText kernel{.kind = "scan",
                          .library = std::string(kLibrary),
                          .definitions = problem + "};\n",
                          .body = text("  scan_rows<Problem, By_{}>(args);\n", combine)};
  return {{1, {make_launch(writer, kernel, ceil_div(row.extent, kBlockThreads / members), out.arguments())}}};
}

}  // namespace kiln::cuda
