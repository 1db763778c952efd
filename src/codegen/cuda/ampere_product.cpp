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
  int rows, columns;
  int depth;  // In halves.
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
  const int64_t depth =
      std::clamp<int64_t>(product.k.extent.range().hi, 1, INT32_MAX) * byte_size(product.a->dtype) / 2;
  // A shallow product is bound by memory, and needs many blocks in flight rather than large ones.
  const bool narrow =
      columns <= 96 || depth <= 128 ||
      (product.n.extent.constant() && (round_up(columns, 64) * 5 <= round_up(columns, 128) * 4).hint() != 0);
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

// Whether a tile is better than the smaller ones after it.
Sym suits(const Tiling& tiling, const Tiling& next, const Product& product, const Target& target) {
  if (!splits_floats(target, product)) {
    return tiling.blocks(product) * 3 >= target.processors * 2 & product.m.extent * 2 > tiling.rows;
  }
  // Arithmetic then sets the pace, and a small tile spends more of it on splitting.
  const auto time = [&](const Tiling& of) {
    return ceil_div(of.blocks(product), target.processors) * ((of.rows * of.columns) + (16 * (of.rows + of.columns)));
  };
  return time(tiling) <= time(next);
}

std::string problem_text(PlanWriter& writer, Printer& out, const Task& task, const Product& product, bool b_along_k) {
  const auto& [batch, m, n, k, a, b, accumulator, store, node] = product;
  const int run = run_length(a->dtype);
  const bool overlapping = node->is<op::Convolution>() && k.extent != node->operands[1]->shape[1];
  int lanes = std::min(run, 8);
  while (!always(equal(n.extent % lanes, 0))) lanes /= 2;
  std::string code = "struct Problem {\n" + product_members(writer, out, task, product, lanes);
  code += text("static constexpr bool kBatched = {}, kBRunsAlongK = {}, kRereadsA = {}, kBIsSmall = {};\n",
               batch.extent != 1, b_along_k, overlapping, batch.extent == 1 && always(n.extent * k.extent <= 16384));
  code += text("using ElementB = {};\n", storage_name(b->dtype));
  code += size_function(out, "k", k.extent);
  code += address_function(out, "a", {{batch, "batch"}, {m, "m"}, {k, "k", run}}, a);
  code += address_function(
      out, "b", {{batch, "batch"}, {k, "k", b_along_k ? run_length(b->dtype) : 1}, {n, "n", b_along_k ? 1 : run}}, b);
  return code + "};\n";
}

}  // namespace

std::vector<plan::Variant> emit_ampere_product(PlanWriter& writer, const Task& task, const Product& product, Sym when,
                                               Sym tried) {
  if (never(when)) return {};
  const Target& target = writer.target();
  const bool b_along_k = !never(loads_vectors(task, product.b, product.k));
  when = when & loads_vectors(task, product.b, b_along_k ? product.k : product.n);
  Printer out(writer, task, is_always_narrow(task));
  const std::string problem = problem_text(writer, out, task, product, b_along_k);
  const auto launch = [&](const Tiling& tiling) {
    const int shared = tiling.shared_bytes(b_along_k);
    const KernelText kernel{
        .kind = text("mma_{}x{}{}", tiling.rows, tiling.columns, summary_of({product.store.value})),
        .library = std::string(kLibrary),
        .definitions = problem,
        .body = text("  Matmul<Problem, {}, {}, {}, {}, {}, {}, {}, {}>{{args}}.run();\n", tiling.rows, tiling.columns,
                     tiling.depth * 2 / byte_size(product.a->dtype), tiling.row_warps, tiling.column_warps,
                     tiling.depth_warps, tiling.stages, shared),
        .threads = 32 * tiling.row_warps * tiling.column_warps * tiling.depth_warps,
        .resident_blocks = tiling.rows == 128 && tiling.columns <= 80 && !splits_floats(target, product) ? 3 : 2};
    plan::KernelLaunch result = make_launch(writer, kernel, tiling.blocks(product), out.arguments());
    result.shared_bytes = shared;
    return result;
  };

  const std::vector<Tiling> all = tilings(product, target, b_along_k);
  std::vector<plan::Variant> variants;
  // The larger half of the tiles, or the smaller.
  const size_t first_tried = suits(all[1], all[2], product, target).hint() != 0 ? 0 : 2;
  for (size_t i = first_tried; i < first_tried + 2 && (when & tried).hint() != 0; ++i) {
    variants.push_back({when & tried, {launch(all[i])}, true});
  }
  for (size_t i = 0; i < all.size(); ++i) {
    Sym fits = i + 1 == all.size() ? 1 : suits(all[i], all[i + 1], product, target);
    if (!splits_floats(target, product)) fits = fits | at_least_sizes(fits);
    if (never(fits) || (implies(when, product.m.extent <= 32) && all[i].rows > 32)) continue;
    variants.push_back({when & fits, {launch(all[i])}});
    if (always(fits)) break;
  }
  return variants;
}

}  // namespace kiln::cuda
