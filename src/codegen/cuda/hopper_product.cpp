// Tiles and tensor maps for the wgmma kernel.
#include <algorithm>

#include "codegen/cuda/product.h"
#include "codegen/cuda/wgmma.h"
#include "support/containers.h"

namespace kiln::cuda {
namespace {

constexpr std::string_view kLibrary =
#include "codegen/cuda/library/tiles.cuh.inc"

#include "codegen/cuda/library/hopper_matmul.cuh.inc"
    ;

constexpr int kDepth = 64;
constexpr int kBarrierBytes = 18 * 8;

struct Tiling {
  int rows;  // 64 splits the depth over `team` blocks, and 128 works through many tiles.
  int columns;
  int team = 1;

  bool splits() const { return rows == 64; }
  bool shares_kernel_with(const Tiling& other) const { return rows == other.rows && columns == other.columns; }
};

// Splits off what is added to the product before anything else happens to it: the bias and a residual.
std::optional<std::pair<Product, std::vector<Expr>>> with_seeds(const Product& product, ExprPool& pool) {
  using Kind = ExprNode::Kind;
  const auto uncast = [](Expr value) {
    return value->op == ScalarOp::Cast && is_float(value->operands[0]->dtype) ? value->operands[0] : value;
  };
  Expr sum = product.accumulator;
  std::vector<Expr> seeds;
  walk({product.store.value}, [&](Expr next) {
    if (next->kind != Kind::Apply || next->op != ScalarOp::Add || compute_type(next->dtype) != DType::F32) return;
    for (int side = 0; side < 2; ++side) {
      const Expr other = uncast(next->operands[1 - side]);
      if (uncast(next->operands[side]) != sum || other->kind != Kind::Load || !is_half(other->dtype) ||
          seeds.size() == 2)
        continue;
      seeds.push_back(other);
      sum = next;
      return;
    }
  });
  Product seeded = product;
  seeded.accumulator = pool.add({.kind = Kind::Product, .dtype = DType::F32, .slot = -1});
  Substitution rest(pool, {}, {});
  seeded.store = substituted(product.store, rest.replace(sum, pool.cast(seeded.accumulator, sum->dtype)));
  const bool needs_bare_product = contains(collect({seeded.store.value}, Kind::Product), product.accumulator);
  return seeds.empty() || needs_bare_product ? std::nullopt : std::optional(std::pair(seeded, seeds));
}

class HopperWriter {
 public:
  HopperWriter(PlanWriter& writer, const Task& task, const Product& product)
      : writer_(writer),
        task_(task),
        product_(product),
        out_(writer, task, is_always_narrow(task)),
        steps_(ceil_div(product.k.extent, kDepth)) {}

  // Describes both operands, if TMA can load them.
  bool describe() {
    const auto& [batch, m, n, k, a, b, accumulator, store, node] = product_;
    if (batch.extent != 1 || !n.extent.constant() || n.extent % 32 != 0 || !always(k.extent >= kDepth)) return false;
    const auto b_pitch = pitch_of(b, n);
    if (!b_pitch) return false;
    b_ = {first_element(writer_, task_, b),
          b->dtype,
          {k.extent, 2, 4, 4, n.extent / 32},
          {*b_pitch, 8 * *b_pitch, 2 * *b_pitch, 32 * *b_pitch}};
    const auto a_pitch = pitch_of(a, m);
    if (!a_pitch) return describe_window();
    a_ = {first_element(writer_, task_, a), a->dtype, {k.extent, m.extent}, {*a_pitch}};
    return true;
  }

  // Each call runs the tiling that is estimated to be quickest at its size.
  std::vector<plan::Variant> emit(Sym when) {
    const std::vector<Tiling> tilings = useful_tilings();
    std::vector<plan::Variant> variants;
    for (size_t i = 0; i < tilings.size(); ++i) {
      Sym best = when;
      for (size_t other = i + 1; other < tilings.size(); ++other) {
        best = best & nanoseconds(tilings[i], product_.m.extent) <= nanoseconds(tilings[other], product_.m.extent);
      }
      variants.push_back({best, {launch(tilings[i])}});
    }
    return variants;
  }

 private:
  Sym tiles(const Tiling& tiling, Sym rows) const {
    return ceil_div(rows, tiling.rows) * ceil_div(product_.n.extent, tiling.columns);
  }

  // Fitted on an H100. A step's time follows the bytes that it loads, and a large tile's epilogue takes time too.
  Sym nanoseconds(const Tiling& tiling, Sym rows) const {
    const Sym waves = ceil_div(tiles(tiling, rows) * tiling.team, writer_.target().processors);
    const Sym products = ceil_div(steps_, tiling.team) * ((tiling.rows + tiling.columns) * 8 / 5);
    // A second small block on a multiprocessor partly hides the waits of the first.
    const Sym fifths = select(equal(waves, 2), 8, 5 * waves);
    if (tiling.splits())
      return fifths * products / 5 + waves * 6 * tiling.columns + (tiling.team > 1 ? 1000 + (150 * tiling.team) : 0);
    return waves * max(products, 14 * tiling.columns) + 14 * tiling.columns + 1000;
  }

  // Each kernel costs compile time, so one is left out where the others come close at all sizes.
  std::vector<Tiling> useful_tilings() const {
    const int64_t columns = product_.n.extent.hint();
    std::vector<Tiling> tilings;
    for (const int width : {32, 64, 96, 128, 192}) {
      if (width - 32 >= columns || (width == 32 && columns > 32)) continue;
      if (width != 96) tilings.push_back({128, width});
      if (width <= 128) tilings.push_back({64, width});
      for (int team = 2; team <= 8 && width <= 64 && always(steps_ >= 2 * team); team *= 2)
        tilings.push_back({64, width, team});
    }
    const Sym unit = max(at_least_sizes(product_.m.extent), 1);
    const int64_t most = std::min<int64_t>(product_.m.extent.range().hi, 1 << 20);
    std::vector<int64_t> sizes{std::min(unit.hint(), most)};
    while (sizes.back() < most) sizes.push_back(std::min(round_up(sizes.back() * 5 / 4 + 1, unit).hint(), most));

    const auto times = [&](const std::vector<Tiling>& among) {
      return mapped(sizes, [&](int64_t rows) {
        return std::ranges::min(mapped(among, [&](const Tiling& tiling) { return nanoseconds(tiling, rows).hint(); }));
      });
    };
    const std::vector<int64_t> best = times(tilings);
    const auto drop_where = [&](const std::function<bool(const Tiling&)>& dropped, int percent) {
      std::vector<Tiling> rest = tilings;
      std::erase_if(rest, dropped);
      const auto close = [&](int64_t time, int64_t least) { return time * 100 <= least * percent; };
      if (!rest.empty() && std::ranges::equal(times(rest), best, close)) tilings = std::move(rest);
    };
    for (const Tiling& candidate : std::vector(tilings.rbegin(), tilings.rend())) {
      drop_where([&](const Tiling& tiling) { return tiling.shares_kernel_with(candidate); },
                 candidate.splits() ? 112 : 105);
    }
    return tilings;
  }

  std::string problem_text(bool splits) {
    const auto seeded = splits ? std::nullopt : with_seeds(product_, out_.pool());
    std::string code = text("struct Problem {{\nstatic constexpr bool kSeeded = {};\n{}", seeded.has_value(),
                            product_members(writer_, out_, task_, seeded ? seeded->first : product_));
    code += problem_function(
        out_, "void load_a", {{product_.m, "m"}, {product_.k, "k", kDepth}},
        [&](const Coordinates& at) { print_load(at[0], at[1]); },
        ", void* shared, Barrier* done, const TensorMap* map");
    if (!seeded) return code + "};\n";
    std::vector<std::vector<Expr>> lanes;
    const auto seeds_of = [&](Substitution& here, int) {
      return lanes.emplace_back(mapped(seeded->second, std::ref(here)));
    };
    return code +
           run_function(out_, "seed", product_, 8, "float (&sums)[8]", seeds_of,
                        [&] {
                          for (size_t lane = 0; lane < lanes.size(); ++lane) {
                            out_.line("sums[{}] = {};", lane,
                                      join(mapped(lanes[lane], [&](Expr seed) { return out_.value(seed); }), " + "));
                          }
                        }) +
           "};\n";
  }

  // The bytes from one row to the next, for an operand that runs along k.
  std::optional<Sym> pitch_of(Expr load, const Axis& rows) const {
    const auto pitch = stride_of(load->index, rows.variable);
    const bool plain = load->guard == 1 && stride_of(load->index, product_.k.variable) == Sym(1);
    return plain && pitch && !pitch->varies() && pitch->hint() > 0 ? std::optional(2 * *pitch) : std::nullopt;
  }

  bool describe_window() {
    const Node& node = *product_.node;
    const auto* window = node.as<op::Convolution>();
    if (window == nullptr || node.rank() != 4) return false;
    const Shape& x = node.operands[0]->shape;
    const Shape& taps = node.operands[1]->shape;
    if (x[1] % kDepth != 0 || !element_count(taps).constant()) return false;
    plan::TensorMap::Window corners{};
    for (int i = 0; i < 2; ++i) {
      const int64_t span = (taps[3 - i].hint() - 1) * window->dilation[1 - i];
      // The limits of the descriptor's fields.
      if (window->stride[1 - i] > 8 || span > 127 || window->padding[1 - i] > 127) return false;
      corners.lower_corner[i] = static_cast<int>(-window->padding[1 - i]);
      corners.upper_corner[i] = static_cast<int>(window->padding[1 - i] - span);
      corners.stride[i] = static_cast<int>(window->stride[1 - i]);
    }
    a_ = {.data = convolution_input(writer_, task_, product_),
          .dtype = node.dtype,
          .extents = {x[1], x[3], x[2], x[0]},
          .byte_strides = {2 * x[1], 2 * x[1] * x[3], 2 * x[1] * x[3] * x[2]},
          .window = corners};
    return true;
  }

  void print_load(Sym m, Sym k) {
    if (!a_.window) return out_.line("load_box(shared, done, map, k, m);");
    const Node& node = *product_.node;
    const Shape& taps = node.operands[1]->shape;
    const auto& dilation = node.as<op::Convolution>()->dilation;
    const auto& [lower, upper, stride] = *a_.window;
    const Coordinates pixel = unflatten(m, {node.shape[0], node.shape[2], node.shape[3]});
    const Coordinates tap = unflatten(k, {taps[2], taps[3], taps[1]});
    const Coordinates at{tap[2],
                         pixel[2] * stride[0] + lower[0],
                         pixel[1] * stride[1] + lower[1],
                         pixel[0],
                         tap[1] * dilation[1],
                         tap[0] * dilation[0]};
    out_.line("load_pixels(shared, done, map, {});",
              join(mapped(at, [&](Sym coordinate) { return out_.index(coordinate); })));
  }

  plan::KernelLaunch launch(const Tiling& tiling) {
    const auto [rows, columns, team] = tiling;
    const bool splits = tiling.splits();
    const int stage_bytes = (rows + columns) * kDepth * 2;
    // Two small blocks fit on a multiprocessor, so the next kernel's weights can arrive beside this one's.
    const int exchange_bytes = team > 1 ? rows * columns * 4 : 0;
    const int room =
        splits ? (112 << 10) - (columns <= 64 ? rows * columns * 4 : 0) : writer_.target().shared_bytes - kBarrierBytes;
    const int stages = static_cast<int>(std::min<int64_t>({room / stage_bytes, 8, splits ? steps_.range().hi : 8}));
    std::string& problem = problems_[static_cast<int>(splits)];
    if (problem.empty()) problem = problem_text(splits);
    const KernelText kernel{
        .kind = text("wgmma_{}x{}", rows, columns),
        .library = wgmma_functions(a_.dtype, columns).append(kLibrary),
        .definitions = problem,
        .body = text("  HopperMatmul<Problem, {}, {}, {}>{{args, maps}}.run();\n", columns, stages, splits),
        .threads = splits ? 160 : 384,
        .resident_blocks = splits ? 2 : 1,
        .tensor_maps = 2};
    const Sym all = tiles(tiling, product_.m.extent);
    plan::KernelLaunch result =
        make_launch(writer_, kernel, splits ? all * team : min(all, writer_.target().processors), out_.arguments());
    result.cluster = team;
    result.shared_bytes = (stages * stage_bytes) + kBarrierBytes + exchange_bytes;
    result.tensor_maps = {a_, b_};
    result.tensor_maps[0].box = {kDepth, rows};
    result.tensor_maps[1].box = {kDepth, 2, 4, 4, columns / 32};
    return result;
  }

  PlanWriter& writer_;
  const Task& task_;
  const Product& product_;
  Printer out_;
  Sym steps_;
  plan::TensorMap a_{};
  plan::TensorMap b_{};
  std::array<std::string, 2> problems_;
};

}  // namespace

std::vector<plan::Variant> emit_hopper_product(PlanWriter& writer, const Task& task, const Product& product, Sym when) {
  if (!writer.target().has_hopper() || never(when)) return {};
  HopperWriter hopper(writer, task, product);
  return hopper.describe() ? hopper.emit(when) : std::vector<plan::Variant>();
}

}  // namespace kiln::cuda
