// Matrix products and convolutions on the CPU. Each task gathers what BLAS cannot read in place, multiplies one tile,
// and runs the epilogue while the tile is in the cache.
#include "codegen/cpu/kernel.h"
#include "support/containers.h"

namespace kiln::cpu {
namespace {

// One operand's side of a tile: `count` rows or columns from `first`.
struct Side {
  Expr load;
  Axis axis;
  std::string first;
  std::string count;
};

struct Strides {
  Sym other;
  bool runs_along_k;
};

std::optional<Strides> blas_strides(Expr load, const Axis& axis, const Axis& k) {
  const auto across = stride_of(load->index, axis.variable);
  const auto along = stride_of(load->index, k.variable);
  if (is_half(load->dtype) || load->guard != 1 || !across || !along || across->varies() || along->varies()) return {};
  const auto usable = [](Sym stride, Sym extent) {
    return always(stride >= extent) || stride / extent * extent == stride && stride.hint() > 0 && always(stride >= 0);
  };
  if (*along == 1 && usable(*across, k.extent)) return Strides{*across, true};
  if (*across == 1 && usable(*along, axis.extent)) return Strides{*along, false};
  return {};
}

struct Tile {
  Sym rows;
  Sym columns;
};

// BLAS repacks an operand for each tile, so tiles are as large as the cache and the number of threads allow.
Tile tile_for(const Product& product, bool packs_a, int threads) {
  const Sym batch = product.batch.extent;
  const Sym m = product.m.extent;
  const Sym n = product.n.extent;
  const auto share = [](Sym extent, Sym tiles) { return max(round_up(ceil_div(extent, max(tiles, 1)), 16), 16); };
  const Sym fewest = ceil_div(m, packs_a ? min(max(1'000'000 / max(product.k.extent, 1), 128), 1024) : 1024);
  const Sym even = min(round_up(fewest * batch, threads) / batch, ceil_div(m, 16));
  const Sym rows = share(m, select(m >= n | fewest >= threads, even, fewest));
  const Sym idle_threads = ceil_div(threads, max(batch * ceil_div(m, rows), 1));
  return {rows, share(n, round_up(ceil_div(n, packs_a ? 4096 : 768), idle_threads))};
}

}  // namespace

plan::KernelLaunch emit_product(PlanWriter& writer, const Task& task, const Product& product) {
  Printer out(writer, task, false);
  ExprPool& pool = out.pool();
  const Axis& batch = product.batch;
  const Axis& k = product.k;
  const std::string type = register_name(product.accumulator->dtype);
  constexpr const char* kLimit = "the rows of a matrix product on the CPU have fewer than 2^31 elements";
  writer.require(k.extent <= INT32_MAX, kLimit);
  const bool packs_a = !blas_strides(product.a, product.m, k);
  const bool packs_b = !blas_strides(product.b, product.n, k);
  const auto [rows, columns] = tile_for(product, packs_a, writer.target().processors);
  const Shape tiles{batch.extent, ceil_div(product.m.extent, rows), ceil_div(product.n.extent, columns)};

  const Sym work = rows * columns * (k.extent / 16 + 1);
  plan::KernelLaunch launch = emit_kernel(writer, out, "product", element_count(tiles), work, [&](Sym) {
    const std::string tile_rows = out.argument(rows);
    const std::string tile_columns = out.argument(columns);
    const std::string across = out.argument(tiles[2]);
    const std::string down = out.argument(tiles[1]);
    out.line("const i64 batch = item / {0} / {1}, m0 = item / {0} % {1} * {2}, n0 = item % {0} * {3};", across, down,
             tile_rows, tile_columns);
    out.line("const i64 rows = op::min({}, {} - m0);", tile_rows, out.argument(product.m.extent));
    out.line("const i64 columns = op::min({}, {} - n0);", tile_columns, out.argument(product.n.extent));
    const std::string depth = out.index(k.extent);
    out.line("auto* sums = reinterpret_cast<{}*>(services->scratch);", type);
    out.line("auto* room = sums + {} * {};", tile_rows, tile_columns);
    const Sym which = out.variable(batch.extent, "batch");

    const auto panel = [&](const std::string& name, const Side& side) {
      if (const auto strides = blas_strides(side.load, side.axis, k)) {
        writer.require(strides->other <= INT32_MAX, kLimit);
        Substitution corner(pool, {batch.variable, side.axis.variable, k.variable},
                            {which, out.variable(side.axis.extent, side.first), 0});
        const std::string base = out.pointer(side.load->slot);
        const std::string offset = out.index(corner(side.load->index));
        out.line("const Panel<{}> {}{{{} + {}, {}, {}}};", type, name, base, offset, out.index(strides->other),
                 strides->runs_along_k);
        return;
      }
      // A convolution's k runs over channels within taps, and only the channels are neighbours.
      const Sym run = product.node->is<op::Convolution>() ? product.node->operands[1]->shape[1] : k.extent;
      const Axis inner{out.variable(run, "i"), run};
      Substitution here(pool, {batch.variable, side.axis.variable, k.variable},
                        {which, out.variable(side.axis.extent, side.first + " + row"),
                         out.variable(k.extent / run, "tap") * run + inner.variable});
      const Expr element = here(side.load);
      const std::string length = out.index(run);
      out.block(text("for (i64 row = 0; row < {}; ++row)", side.count), [&] {
        out.block(text("for (i64 tap = 0; tap < {}; ++tap)", out.index(k.extent / run)), [&] {
          vector_loop(out, inner, "0", length, {element},
                      [&] { out.line("room[row * {} + tap * {} + i] = {};", depth, length, out.value(element)); });
        });
      });
      out.line("const Panel<{}> {}{{room, {}, true}};", type, name, depth);
      out.line("room += {} * {};", side.count, depth);
    };
    panel("a", {product.a, product.m, "m0", "rows"});
    panel("b", {product.b, product.n, "n0", "columns"});
    out.line("multiply(services, rows, columns, {}, a, b, sums);", depth);

    const Axis column{out.variable(product.n.extent, "i"), product.n.extent};
    Substitution here(pool, {batch.variable, product.m.variable, product.n.variable},
                      {which, out.variable(product.m.extent, "m0 + row"), column.variable});
    const Store result = substituted(product.store, here);
    out.block("for (i64 row = 0; row < rows; ++row)", [&] {
      vector_loop(out, column, "n0", "n0 + columns", roots_of(result), [&] {
        out.define(product.accumulator, "sums[row * columns + i - n0]");
        print_store(out, result);
      });
    });
  });
  const Sym packed = (packs_a ? rows : 0) + (packs_b ? columns : 0);
  launch.shared_bytes = (rows * columns + packed * k.extent) * byte_size(product.accumulator->dtype);
  return launch;
}

}  // namespace kiln::cpu
