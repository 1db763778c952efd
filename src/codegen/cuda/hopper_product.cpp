// Tiles and tensor maps for the wgmma kernel.
#include <algorithm>
#include <map>

#include "codegen/cuda/product.h"
#include "codegen/cuda/seeds.h"
#include "codegen/cuda/wgmma.h"
#include "support/containers.h"

namespace kiln::cuda {
namespace {

constexpr std::string_view kLibrary =
#include "codegen/cuda/library/tiles.cuh.inc"

#include "codegen/cuda/library/ragged_rows.cuh.inc"

#include "codegen/cuda/library/hopper_matmul.cuh.inc"
    ;

constexpr int kStepBytes = 128;
constexpr int kBarrierBytes = 20 * 8;
constexpr int kLongestSlide = 8;  // In pixels, as in the kernel.

struct Tiling {
  int rows;  // 64 splits the depth over `team` blocks. 128 works through many tiles, and a team shares b.
  int columns;
  int team = 1;

  auto operator<=>(const Tiling&) const = default;
  bool splits() const { return rows == 64; }
  // A narrow tile's epilogue takes longer than its products, and leaves registers for more warpgroups.
  int groups() const { return splits() ? 1 : columns <= 96 ? 3 : 2; }
  int exchange_bytes() const { return rows * columns * 4; }
  bool shares_kernel_with(const Tiling& other) const { return rows == other.rows && columns == other.columns; }
};

class HopperWriter {
 public:
  // With `slides`, it takes only narrow convolutions whose taps along a line can share their loads.
  HopperWriter(PlanWriter& writer, const Task& task, const Product& product, bool slides)
      : slides_(slides),
        writer_(writer),
        task_(task),
        product_(product),
        out_(writer, task, is_always_narrow(task)),
        in_parts_(splits_floats(writer.target(), product)),
        size_(byte_size(product.a->dtype)),
        depth_(kStepBytes / size_),
        run_(std::min(run_length(product.a->dtype), 8)),
        steps_(ceil_div(product.k.extent, depth_)),
        rows_(product.m.extent) {}

  // Describes both operands, if TMA can load them.
  bool describe() {
    const auto& [batch, m, n, k, a, b, accumulator, store, node] = product_;
    if (a->dtype != b->dtype || batch.extent != 1 || !n.extent.constant() || !always(k.extent >= std::min(depth_, 64)))
      return false;
    const auto b_pitch = pitch_of(b, n);
    if (!b_pitch) return false;
    const Sym groups = ceil_div(n.extent, 4 * run_);
    const plan::Pointer first = first_element(writer_, task_, b);
    const Sym end = first.byte_offset + ((groups * 4 * run_ - 1) * *b_pitch) + (k.extent * size_);
    if (n.extent % (4 * run_) != 0 && !always(end <= writer_.buffer(task_.slots[b->slot]).count * size_)) return false;
    b_ = {first,
          b->dtype,
          {k.extent, 2, 4, run_ / 2, groups},
          {*b_pitch, run_ * *b_pitch, 2 * *b_pitch, 4 * run_ * *b_pitch}};
    const auto a_pitch = pitch_of(a, m);
    if (!a_pitch || slides_) return describe_window();
    a_ = {first_element(writer_, task_, a), a->dtype, {k.extent, m.extent}, {*a_pitch}};
    return true;
  }

  // For the sizes that fill the GPU and have long lines.
  plan::Variant emit_sliding(Sym when) {
    const Tiling tiling = sliding_tiling();
    return {when & tiles(tiling, rows_) >= writer_.target().processors & 2 * rows_ <= 3 * product_.m.extent &
                is_narrow(rows_),
            {launch(tiling)}};
  }

  // Each call runs the tiling that is estimated to be quickest at its size.
  std::vector<plan::Variant> emit(Sym when, Sym tried) {
    std::vector<plan::Variant> variants;
    for (const Tiling& tiling : (when & tried).hint() != 0 ? tilings_to_try() : std::vector<Tiling>()) {
      variants.push_back({when & tried, {launch(tiling)}, true});
    }
    const std::vector<Tiling> tilings = useful_tilings();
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
  Tiling sliding_tiling() const { return {128, always(product_.n.extent <= 32) ? 32 : 64}; }
  // Whether plain rows end inside a run, or are long and would split many sectors of memory.
  bool is_ragged() const {
    const Sym bytes = product_.n.extent * byte_size(product_.store.place->dtype);
    return (product_.n.extent % run_ != 0 || (bytes % 32 != 0 && always(bytes > 2048))) && stores_plain_rows();
  }
  // Whether each row of results is one run of memory, which is stored with no condition.
  bool stores_plain_rows() const {
    const auto& [place, value, condition, combine] = product_.store;
    return stride_of(place->index, product_.n.variable) == Sym(1) && condition == nullptr &&
           combine == ScalarOp::Copy && contains(std::array{2, 4}, byte_size(place->dtype)) &&
           writer_.buffer(task_.slots[place->slot]).storage.kind != plan::Storage::Kind::Input;
  }
  int rows_of_a(const Tiling& tiling) const { return tiling.rows + (slides_ ? kLongestSlide : 0); }
  int stage_bytes(const Tiling& tiling) const {
    return (rows_of_a(tiling) + (shared_taps_ * tiling.columns)) * kStepBytes;
  }
  int stages(const Tiling& tiling) const {
    const int exchange_bytes = tiling.columns <= 64 ? tiling.exchange_bytes() : 0;
    // Two small blocks fit on a multiprocessor, so the next kernel's weights can arrive beside this one's.
    const int room = tiling.splits() ? (112 << 10) - parts_bytes(tiling) - exchange_bytes
                                     : writer_.target().shared_bytes - kBarrierBytes;
    return std::min((room - ragged_bytes(tiling)) / stage_bytes(tiling),
                    tiling.splits() && always(steps_ <= 2) ? 2 : 8);
  }
  int ragged_bytes(const Tiling& tiling) const {
    return is_ragged() ? 32 * tiling.groups() * ((tiling.columns * byte_size(product_.store.place->dtype)) + 32) : 0;
  }
  int parts_bytes(const Tiling& tiling) const { return in_parts_ ? 2 * tiling.columns * kStepBytes : 0; }
  // The blocks that work through many tiles. With a multiple of the tiles in a row, each can keep a shallow b.
  int persistent_blocks(const Tiling& tiling) const {
    const int processors = writer_.target().processors;
    const auto spare = static_cast<int>(processors % ceil_div(product_.n.extent, tiling.columns).hint());
    const bool keeps_b = tiling.team == 1 && always(steps_ <= stages(tiling)) && 32 * spare <= processors;
    return keeps_b ? processors - spare : processors / tiling.team * tiling.team;
  }
  // The blocks that it would take if each had one tile.
  Sym tiles(const Tiling& tiling, Sym rows) const {
    return ceil_div(rows, tiling.rows * (tiling.splits() ? 1 : tiling.team)) * tiling.team *
           ceil_div(product_.n.extent, tiling.columns);
  }

  // Fitted on an H100. A step's time follows the bytes that it loads, and a large tile's epilogue takes time too.
  Sym nanoseconds(const Tiling& tiling, Sym rows) const {
    const Sym waves = ceil_div(tiles(tiling, rows), writer_.target().processors);
    // Short rows that straddle cache lines load slowly.
    const bool straddles = always(a_.byte_strides[0] % kStepBytes > 0 & steps_ <= 4);
    const int step = in_parts_ ? 150 + (4 * tiling.columns) : (tiling.rows + tiling.columns) * (straddles ? 16 : 8) / 5;
    if (!tiling.splits()) {
      // A pair starts later, but saves power, which is what limits a long product.
      const Sym products = steps_ * (step * 100 / (tiling.team > 1 ? 107 : 100));
      return waves * max(products, 14 * tiling.columns) + 14 * tiling.columns + (tiling.team > 1 ? 2500 : 1000);
    }
    // A second small block on a multiprocessor partly hides the waits of the first.
    const Sym fifths = select(equal(waves, 2), 8, 5 * waves);
    return fifths * (ceil_div(steps_, tiling.team) * step) / 5 + waves * 6 * tiling.columns +
           (tiling.team > 1 ? 1000 + (150 * tiling.team) : 0);
  }

  std::vector<Tiling> all_tilings() const {
    const int64_t columns = product_.n.extent.hint();
    std::vector<Tiling> tilings;
    for (const int width : {32, 64, 96, 128, 192}) {
      // The widest leaves too few registers for float32 results, or for the scales of codes.
      if (width - 32 >= columns || (width == 32 && columns > 32) || (width > 128 && size_ != 2)) continue;
      if (!in_parts_ && (width != 96 || columns <= 96)) tilings.push_back({128, width});
      if (width == 192) tilings.push_back({128, width, 2});
      if (width <= 128) tilings.push_back({64, width});
      for (int team = 2; team <= 8 && width <= 64 && !is_ragged() && always(steps_ >= 2 * team); team *= 2)
        tilings.push_back({64, width, team});
    }
    return tilings;
  }

  // Those with the best estimates at the usual size.
  std::vector<Tiling> tilings_to_try() const {
    std::vector<Tiling> tilings = all_tilings();
    std::ranges::stable_sort(
        tilings, {}, [&](const Tiling& tiling) { return nanoseconds(tiling, product_.m.extent.hint()).hint(); });
    const size_t most = size_t{3} << (writer_.target().optimization_level - kDefaultLevel);
    return slice_of(tilings, 0, std::min(most, tilings.size()));
  }

  // Each kernel costs compile time, so one is left out where the others come close at all sizes.
  std::vector<Tiling> useful_tilings() const {
    std::vector<Tiling> tilings = all_tilings();
    const Sym unit = max(at_least_sizes(product_.m.extent), 1);
    const int64_t most = std::min<int64_t>(product_.m.extent.range().hi, 1 << 20);
    std::vector<int64_t> sizes{std::min(unit.hint(), most)};
    while (sizes.back() < most) sizes.push_back(std::min(round_up(sizes.back() * 5 / 4 + 1, unit).hint(), most));

    std::map<Tiling, std::vector<int64_t>> estimates;
    for (const Tiling& tiling : tilings) {
      estimates[tiling] = mapped(sizes, [&](int64_t rows) { return nanoseconds(tiling, rows).hint(); });
    }
    const auto times = [&](const std::vector<Tiling>& among) {
      std::vector<int64_t> least(sizes.size(), INT64_MAX);
      for (const Tiling& tiling : among)
        std::ranges::transform(least, estimates[tiling], least.begin(), std::ranges::min);
      return least;
    };
    const std::vector<int64_t> best = times(tilings);
    const auto drop_where = [&](const std::function<bool(const Tiling&)>& dropped, int percent) {
      std::vector<Tiling> rest = tilings;
      std::erase_if(rest, dropped);
      const auto close = [&](int64_t time, int64_t least) { return time * 100 <= least * percent; };
      if (!rest.empty() && std::ranges::equal(times(rest), best, close)) tilings = std::move(rest);
    };
    for (const Tiling& candidate : std::vector(tilings.rbegin(), tilings.rend())) {
      const int haste = std::max(kDefaultLevel - writer_.target().optimization_level, 0);
      drop_where([&](const Tiling& tiling) { return tiling.shares_kernel_with(candidate); },
                 (candidate.splits() ? 112 : 105) + (20 * haste));
    }
    return tilings;
  }

  std::string problem_text(bool splits) {
    const auto seeded = splits || size_ == 1 ? std::nullopt : with_seeds(product_, out_.pool());
    out_.pass_as_argument(product_.n.extent);
    std::string code =
        text("struct Problem {{\nstatic constexpr bool kSeeded = {}, kHasWindow = {}, kRagged = {};\n{}",
             seeded.has_value(), a_.window.has_value(), is_ragged(),
             product_members(writer_, out_, task_, seeded ? seeded->first : product_, run_, is_ragged()));
    // A tap of few channels leaves the end of each step empty.
    const Sym slices = slides_ ? min(ceil_div(4 * window_[0], depth_), 4) : 4;
    code += text("static constexpr int kTaps = {}, kSlices = {};\n", shared_taps_, slices);
    out_.with_numbers_as_arguments([&] {
      code += size_function(out_, "rows", rows_);
      code += size_function(out_, "steps", steps_);
      code += problem_function(out_, "Window window", {}, [&](const Coordinates&) {
        out_.line("return {{{}}};",
                  join(mapped(window_, [&](Sym number) { return text("int({})", out_.argument(number)); })));
      });
    });
    if (!seeded) return code + "};\n";
    std::vector<std::vector<Expr>> lanes;
    const auto seeds_of = [&](Substitution& here, int, Sym) {
      return lanes.emplace_back(mapped(seeded->second, std::ref(here)));
    };
    return code +
           run_function(out_, "seed", product_, run_, "float (&sums)[kLanes]", seeds_of,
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
    return plain && pitch && !pitch->varies() && pitch->hint() > 0 ? std::optional(size_ * *pitch) : std::nullopt;
  }

  bool describe_window() {
    const Node& node = *product_.node;
    const auto* window = node.as<op::Convolution>();
    if (window == nullptr || node.rank() > 4) return false;
    // Along x and y. A signal is an image of one line.
    const auto pair = [&](const auto& values, int64_t missing) {
      using Pair = std::array<std::decay_t<decltype(values[0])>, 2>;
      return Pair{values.back(), node.rank() == 4 ? values[values.size() - 2] : missing};
    };
    const Shape& x = node.operands[0]->shape;
    const auto [pixels, height] = pair(x, 1);
    auto taps = pair(node.operands[1]->shape, 1);
    const auto [stride, padding, dilation] =
        std::array{pair(window->stride, 1), pair(window->padding, 0), pair(window->dilation, 1)};
    if (!element_count(node.operands[1]->shape).constant()) return false;
    const Sym slide = slides_ ? (taps[0] - 1) * dilation[0] : 0;
    if (slides_) {
      shared_taps_ = static_cast<int>(std::exchange(taps[0], 1).hint());
      const bool suits =
          stride[0] == 1 && shared_taps_ >= 3 && always(slide <= kLongestSlide & product_.n.extent <= 64);
      if (!suits || in_parts_ || stages(sliding_tiling()) < 4) return false;
    }
    // With no padding or gaps, the taps along a line are one run of memory, which fills a step better.
    const Sym merged = padding[0] == 0 && dilation[0] == 1 && x[1] % depth_ != 0 ? std::exchange(taps[0], 1) : 1;
    const Sym channels = x[1] * merged;
    if (channels.hint() < depth_ / 2) return false;
    plan::TensorMap::Window corners{};
    for (int i = 0; i < 2; ++i) {
      const int64_t span = ((taps[i] - 1) * dilation[i]).hint();
      // The limits of the descriptor's fields.
      if (stride[i] > 8 || span > 127 || padding[i] > 127) return false;
      corners.lower_corner[i] = static_cast<int>(-padding[i]);
      corners.upper_corner[i] = static_cast<int>(padding[i] - span);
      corners.stride[i] = static_cast<int>(stride[i]);
    }
    a_ = {.data = convolution_input(writer_, task_, product_),
          .dtype = product_.a->dtype,
          .extents = {channels, pixels - merged + 1, height, x[0]},
          .byte_strides = {size_ * x[1], size_ * x[1] * pixels, size_ * x[1] * pixels * height},
          .window = corners};
    steps_ = taps[0] * taps[1] * ceil_div(channels, depth_);
    const auto result = pair(node.shape, 1);
    if (slides_) rows_ = x[0] * result[1] * (result[0] + slide);
    window_ = {channels,  taps[0],     result[0] + slide, result[1],   stride[0],
               stride[1], -padding[0], -padding[1],       dilation[0], dilation[1]};
    return true;
  }

  plan::KernelLaunch launch(const Tiling& tiling) {
    const auto [rows, columns, team] = tiling;
    const bool splits = tiling.splits();
    const int groups = tiling.groups();
    const int exchange_bytes = splits && team > 1 ? tiling.exchange_bytes() : ragged_bytes(tiling);
    std::string& problem = problems_[static_cast<int>(splits)];
    if (problem.empty()) problem = problem_text(splits);
    const KernelText kernel{.kind = text("wgmma_{}x{}{}", rows, columns, summary_of({product_.store.value})),
                            .library = wgmma_functions(a_.dtype, columns).append(kLibrary),
                            .definitions = problem,
                            .body = text("  HopperMatmul<Problem, {}, {}, {}, {}>{{args, maps}}.run();\n", columns,
                                         product_.n.extent % columns == 0, stages(tiling), groups),
                            .threads = splits ? 160 : 128 * (groups + 1),
                            .resident_blocks = splits ? 2 : 1,
                            .tensor_maps = 2};
    const Sym all = tiles(tiling, rows_);
    plan::KernelLaunch result =
        make_launch(writer_, kernel, splits ? all : min(all, persistent_blocks(tiling)), out_.arguments());
    result.cluster = team;
    result.shared_bytes = (stages(tiling) * stage_bytes(tiling)) + parts_bytes(tiling) + kBarrierBytes + exchange_bytes;
    result.tensor_maps = {a_, b_};
    for (plan::TensorMap& map : result.tensor_maps) map.rounds_to_tf32 = size_ == 4 && !in_parts_;
    result.tensor_maps[0].box = {depth_, rows_of_a(tiling)};
    result.tensor_maps[1].box = {depth_, 2, 4, run_ / 2, columns / (splits ? 1 : team) / (4 * run_)};
    return result;
  }

  bool slides_;
  PlanWriter& writer_;
  const Task& task_;
  const Product& product_;
  Printer out_;
  bool in_parts_;
  int size_;   // Of an element.
  int depth_;  // Of a step.
  int run_;
  Sym steps_;
  int shared_taps_ = 1;
  Sym rows_;      // With those that sliding taps compute in vain.
  Shape window_;  // As Window in the kernel.
  plan::TensorMap a_{};
  plan::TensorMap b_{};
  std::array<std::string, 2> problems_;
};

}  // namespace

std::vector<plan::Variant> emit_hopper_product(PlanWriter& writer, const Task& task, const Product& product, Sym when,
                                               Sym tried) {
  if (!writer.target().has_hopper() || never(when)) return {};
  HopperWriter plain(writer, task, product, false);
  if (!plain.describe()) return {};
  HopperWriter sliding(writer, task, product, true);
  if (!sliding.describe()) return plain.emit(when, tried);
  const plan::Variant first = sliding.emit_sliding(when);
  return concatenated({first}, plain.emit(when, tried & !first.when));
}

}  // namespace kiln::cuda
