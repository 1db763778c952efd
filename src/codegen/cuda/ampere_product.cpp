// Tiles for the mma.sync kernel.
#include <algorithm>

#include "codegen/cuda/product.h"

namespace kiln::cuda {
namespace {

constexpr std::string_view kLibrary =
#include "codegen/cuda/library/tiles.cuh.inc"

#include "codegen/cuda/library/matmul.cuh.inc"
    ;

struct Tiling {
  int rows, columns, depth;
  int row_warps, column_warps, depth_warps;
  int stages;

  int stage_bytes(bool b_along_k) const {
    return 2 * ((rows * (depth + 8)) + (b_along_k ? columns * (depth + 8) : depth * (columns + 8)));
  }
  int shared_bytes(bool b_along_k) const {
    return std::max(stages * stage_bytes(b_along_k), 4 * depth_warps * rows * (columns + 8));
  }
  Sym blocks(const Product& product) const {
    return product.batch.extent * ceil_div(product.m.extent, rows) * ceil_div(product.n.extent, columns);
  }
};

// From the largest tile to the smallest.
std::vector<Tiling> tilings(const Product& product, const Target& target, bool b_along_k) {
  std::vector<Tiling> all{
      {128, 128, 32, 2, 4, 1, 4}, {64, 64, 64, 2, 2, 2, 5}, {32, 32, 128, 1, 2, 4, 6}, {16, 16, 256, 1, 1, 8, 6}};
  const int64_t columns = product.n.extent.range().hi;
  const int64_t depth = std::max<int64_t>(product.k.extent.range().hi, 1);
  // A shallow product is bound by memory, and needs many blocks in flight rather than large ones.
  const bool narrow =
      columns <= 96 || depth <= 128 ||
      (product.n.extent.constant() && round_up(columns, 64).hint() * 5 <= round_up(columns, 128).hint() * 4);
  if (narrow) all[0] = {128, 64, 32, 4, 2, 1, 4};
  if (columns <= 32 || (columns > 64 && columns <= 96))
    all[0] = {128, static_cast<int>(round_up(columns, 16).hint()), 32, 8, 1, 1, 4};
  if (columns > 32 && columns <= 48) all[0] = {128, 48, 32, 8, 1, 1, 4};
  if (depth <= 64 && product.m.extent.range().hi <= 32) all[2] = {32, 32, 64, 2, 2, 1, 1};
  for (Tiling& tiling : all) {
    while (tiling.depth / 2 >= std::max<int64_t>(depth, 16)) tiling.depth /= 2;
    tiling.depth_warps = std::min(tiling.depth_warps, tiling.depth / 16);
    // Half of a multiprocessor's shared memory, so that the next kernel can start beside this one.
    const int room = std::min(target.shared_bytes, 112 << 10) / tiling.stage_bytes(b_along_k);
    tiling.stages = static_cast<int>(std::min<int64_t>({tiling.stages, room, ((depth - 1) / tiling.depth) + 1}));
  }
  return all;
}

}  // namespace

std::vector<plan::Variant> emit_ampere_product(PlanWriter& writer, const Task& task, const Product& product, Sym when) {
  if (never(when)) return {};
  const auto& [batch, m, n, k, a, b, accumulator, store, node] = product;
  const bool b_along_k = !never(loads_vectors(task, b, k));
  when = when & loads_vectors(task, b, b_along_k ? k : n);
  Printer out(writer, task, is_always_narrow(task));
  std::string problem = "struct Problem {\n" + product_members(writer, out, task, product);
  problem += text("static constexpr bool kBatched = {}, kBRunsAlongK = {};\n", batch.extent != 1, b_along_k);
  const bool overlapping = node->is<op::Convolution>() && k.extent != node->operands[1]->shape[1];
  problem += text("static constexpr bool kRereadsA = {}, kBIsSmall = {};\n", overlapping,
                  batch.extent == 1 && always(n.extent * k.extent <= 16384));
  problem += address_function(out, "a", {{batch, "batch"}, {m, "m"}, {k, "k", 8}}, a);
  problem +=
      address_function(out, "b", {{batch, "batch"}, {k, "k", b_along_k ? 8 : 1}, {n, "n", b_along_k ? 1 : 8}}, b);

  // The largest tile that still gives most multiprocessors a block.
  std::vector<plan::Variant> variants;
  for (const Tiling& tiling : tilings(product, writer.target(), b_along_k)) {
    const bool smallest = tiling.rows == 16;
    const Sym uses_rows = m.extent * 2 > tiling.rows;
    Sym fills = smallest ? 1 : tiling.blocks(product) * 3 >= writer.target().processors * 2 & uses_rows;
    fills = fills | at_least_sizes(fills);
    if (never(fills) || (!smallest && implies(when, m.extent <= 32) && tiling.rows > 32)) continue;
    const int shared = tiling.shared_bytes(b_along_k);
    const int threads = 32 * tiling.row_warps * tiling.column_warps * tiling.depth_warps;
    const KernelText kernel{
        .kind = "matmul",
        .library = std::string(kLibrary),
        .definitions = problem + "};\n",
        .body = text("  Matmul<Problem, {}, {}, {}, {}, {}, {}, {}, {}>{{args}}.run();\n", tiling.rows, tiling.columns,
                     tiling.depth, tiling.row_warps, tiling.column_warps, tiling.depth_warps, tiling.stages, shared),
        .threads = threads,
        .resident_blocks = tiling.rows == 128 && tiling.columns <= 80 ? 3 : 2};
    plan::KernelLaunch launch = make_launch(writer, kernel, tiling.blocks(product), out.arguments());
    launch.shared_bytes = shared;
    variants.push_back({when & fills, {launch}});
    if (always(fills)) break;
  }
  return variants;
}

}  // namespace kiln::cuda
