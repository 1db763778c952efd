// Chooses among our matrix kernels, the libraries and plain loops, by type, layout and size.
#include <algorithm>

#include "codegen/cuda/kernel.h"
#include "support/containers.h"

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

// The condition under which eight steps along the axis load 16 aligned bytes.
Sym loads_vectors(const Task& task, Expr load, const Axis& axis) {
  if (load->kind != ExprNode::Kind::Load) return 0;
  const Sym first = Sym::axis(kFirstFreeAxis, ceil_div(axis.extent, 8)) * 8;
  const Expr low = Substitution(*task.pool, {axis.variable}, {first})(load);
  const Expr high = Substitution(*task.pool, {axis.variable}, {first + 7})(load);
  if (high->index != low->index + 7 || high->guard != low->guard) return 0;
  return equal(axis.extent % 8, 0) & always_divisible(low->index, 8);
}

std::string problem_text(PlanWriter& writer, Printer& out, const Task& task, const Product& product, bool b_along_k) {
  const auto& [batch, m, n, k, a, b, accumulator, store, node] = product;
  int lanes = 8;
  while (!always(equal(n.extent % lanes, 0))) lanes /= 2;
  std::string code = text(
      "struct Problem {{\nusing Element = {};\nstatic constexpr int kLanes = {};\n"
      "static constexpr bool kBatched = {}, kBRunsAlongK = {}, kBIsWeight = {};\n",
      storage_name(a->dtype), lanes, batch.extent != 1, b_along_k,
      writer.buffer(task.slots[b->slot]).storage.kind == plan::Storage::Kind::Weight);
  code += size_function(out, "m", m.extent);
  code += size_function(out, "n", n.extent);
  code += size_function(out, "k", k.extent);
  code += address_function(out, "a", {{batch, "batch"}, {m, "m"}, {k, "k", 8}}, a);
  code += address_function(out, "b", {{batch, "batch"}, {k, "k", b_along_k ? 8 : 1}, {n, "n", b_along_k ? 1 : 8}}, b);
  code += problem_function(
      out, "void store", {{batch, "batch"}, {m, "m"}, {n, "n", lanes}},
      [&](const Coordinates& at) {
        std::vector<Expr> roots;
        const auto stores = mapped(row_major(lanes), [&](int lane) {
          const Expr sum = out.pool().add({.kind = ExprNode::Kind::Product, .dtype = DType::F32, .slot = lane});
          out.define(sum, text("sums[{}]", lane));
          Substitution here(out.pool(), {product.batch.variable, product.m.variable, product.n.variable},
                            {at[0], at[1], at[2] + lane});
          const Store result = substituted(product.store, here.replace(product.accumulator, sum));
          roots = concatenated(roots, roots_of(result));
          return result;
        });
        out.vectorize_loads(roots, lanes, false);
        print_stores(out, stores, "", false);
      },
      ", const float (&sums)[kLanes]");
  return code + "};\n";
}

// From the smallest tile to the largest.
std::vector<Tiling> tilings(const Product& product, const Target& target, bool b_along_k) {
  std::vector<Tiling> all{
      {16, 16, 256, 1, 1, 8, 6}, {32, 32, 128, 1, 2, 4, 6}, {64, 64, 64, 2, 2, 2, 5}, {128, 128, 32, 2, 4, 1, 4}};
  const int64_t columns = product.n.extent.range().hi;
  if (columns <= 96 ||
      (product.n.extent.constant() && round_up(columns, 64).hint() * 5 <= round_up(columns, 128).hint() * 4)) {
    all.back() = columns <= 32 ? Tiling{128, columns <= 16 ? 16 : 32, 32, 4, 1, 1, 4} : Tiling{128, 64, 32, 2, 2, 1, 4};
  }
  const int64_t depth = product.k.extent.range().hi;
  for (Tiling& tiling : all) {
    while (tiling.depth / 2 >= std::max<int64_t>(depth, 16)) tiling.depth /= 2;
    tiling.depth_warps = std::min(tiling.depth_warps, tiling.depth / 16);
    // Half of a multiprocessor's shared memory, so that the next kernel can start beside this one.
    const int room = std::min(target.shared_bytes, 112 << 10) / tiling.stage_bytes(b_along_k);
    tiling.stages = static_cast<int>(
        std::min<int64_t>({tiling.stages, room, (std::max<int64_t>(depth, 1) - 1) / tiling.depth + 1}));
  }
  return all;
}

}  // namespace

std::vector<plan::Variant> emit_product(PlanWriter& writer, const Task& task, const Product& product) {
  const Target& target = writer.target();
  const bool b_along_k = !never(loads_vectors(task, product.b, product.k));
  const Sym usable = Sym(is_half(product.a->dtype)) & loads_vectors(task, product.a, product.k) &
                     loads_vectors(task, product.b, b_along_k ? product.k : product.n) & product.m.extent < (1 << 30);
  // Where arithmetic outweighs memory traffic and launches, the libraries use instructions that this template lacks.
  const Sym heavy =
      product.batch.extent * product.m.extent * product.n.extent * product.k.extent >= (int64_t{1} << 29) &
      product.k.extent >= 256 & product.n.extent >= 64;
  std::vector<plan::Variant> variants = emit_library_product(writer, task, product, heavy | !usable);

  if (!never(usable)) {
    Printer out(writer, task, is_always_narrow(task));
    const std::string problem = problem_text(writer, out, task, product, b_along_k);
    const std::vector<Tiling> choices = tilings(product, target, b_along_k);
    Sym untaken = 1;
    // The largest tile that still gives most multiprocessors a block.
    for (size_t i = choices.size(); i-- > 0 && !never(untaken);) {
      const Tiling& tiling = choices[i];
      const Sym fills =
          i == 0 ? 1 : tiling.blocks(product) * 3 >= target.processors * 2 & product.m.extent * 2 > tiling.rows;
      if (never(fills)) continue;
      untaken = untaken & !fills;
      const int shared = tiling.shared_bytes(b_along_k);
      const KernelText kernel{.kind = "matmul",
                              .library = kLibrary,
                              .definitions = problem,
                              .body = text("  Matmul<Problem, {}, {}, {}, {}, {}, {}, {}, {}>{{args}}.run();\n",
                                           tiling.rows, tiling.columns, tiling.depth, tiling.row_warps,
                                           tiling.column_warps, tiling.depth_warps, tiling.stages, shared),
                              .threads = 32 * tiling.row_warps * tiling.column_warps * tiling.depth_warps,
                              .resident_blocks = 2};
      plan::KernelLaunch launch = make_launch(writer, kernel, tiling.blocks(product), out.arguments());
      launch.shared_bytes = shared;
      variants.push_back({usable & fills, {launch}});
    }
  }
  if (!always(usable)) variants = concatenated(variants, emit_loops(writer, {{&task, as_loops(product, *task.pool)}}));
  return variants;
}

}  // namespace kiln::cuda
