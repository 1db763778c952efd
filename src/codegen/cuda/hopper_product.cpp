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

class HopperWriter {
 public:
  HopperWriter(PlanWriter& writer, const Task& task, const Product& product)
      : writer_(writer), task_(task), product_(product), out_(writer, task, is_always_narrow(task)) {}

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
    if (const auto a_pitch = pitch_of(a, m)) {
      a_ = {first_element(writer_, task_, a), a->dtype, {k.extent, m.extent}, {*a_pitch}};
    } else if (!describe_window()) {
      return false;
    }
    problem_ = "struct Problem {\n" + product_members(writer_, out_, task_, product_);
    problem_ += problem_function(
        out_, "void load_a", {{m, "m"}, {k, "k", kDepth}}, [&](const Coordinates& at) { print_load(at[0], at[1]); },
        ", void* shared, Barrier* done, const TensorMap* map");
    problem_ += "};\n";
    return true;
  }

  std::vector<plan::Variant> emit(Sym when) {
    const int processors = writer_.target().processors;
    const int64_t columns = product_.n.extent.hint();
    const Sym steps = ceil_div(product_.k.extent, kDepth);
    std::vector<plan::Variant> variants;
    const auto add = [&](Sym condition, const std::function<plan::KernelLaunch()>& make) {
      if (!never(condition)) variants.push_back({when & condition, {make()}});
      return always(condition);
    };

    // Wider tiles move fewer bytes through shared memory, which bounds the rate, but they come in fewer waves.
    std::vector<int> widths{columns <= 32 ? 32 : 64};
    if (columns > 64) widths.push_back(128);
    if (columns >= 192 && always(steps >= 4) && tune("W192", 1)) widths.push_back(192);
    const auto cost = [&](int width) {
      const int step_cycles = width <= 64 ? 520 : (width == 128 ? 680 : 850);
      return ceil_div(tiles(128, width), processors) * max(steps * step_cycles, width * 24) + width * 16;
    };
    const Sym many = tiles(64, 64) > tune("SMALL", 2 * processors);
    for (bool decided = false; !widths.empty() && !decided; widths.pop_back()) {
      const int width = widths.back();
      Sym best = 1;
      for (const int other : widths) best = best & cost(width) <= cost(other);
      if (tune("FORCE", 0)) best = width <= tune("FORCE", 0) || widths.size() == 1;
      const Sym shares = Sym(width >= 128) & tiles(128, width) >= processors & steps >= tune("PAIR", 1000);
      add(many & best & shares, [&] { return persistent(128, width, true); });
      if (add(many & best, [&] { return persistent(128, width, false); })) return variants;
      decided = always(best);
    }

    // Each doubling of the cluster must leave every block some depth, and room on the GPU.
    const Sym blocks = tiles(64, 64);
    for (int team = tune("TEAM", 8); team >= 1; team /= 2) {
      const Sym worth = team == 1 ? 1 : blocks * team <= tune("ROOM", processors) & steps >= team * tune("STEPS", 3);
      if (add(worth, [&] { return split(team); })) break;
    }
    return variants;
  }

 private:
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

  Sym tiles(int rows, int columns) const {
    return ceil_div(product_.m.extent, rows) * ceil_div(product_.n.extent, columns);
  }

  plan::KernelLaunch launch(int rows, int columns, int stages, std::string_view teamwork, int cluster, Sym blocks) {
    const bool splits = teamwork == "SplitDepth";
    const int shared = (stages * (((rows + columns) * kDepth * 2) + 16)) + (splits ? rows * columns * 4 : 0) + 8;
    const KernelText kernel{.kind = text("wgmma_{}x{}", rows, columns),
                            .library = wgmma_functions(a_.dtype, columns).append(kLibrary),
                            .definitions = problem_,
                            .body = text("  HopperMatmul<Problem, {}, {}, {}, Teamwork::{}, {}>{{args, maps}}.run();\n",
                                         rows, columns, stages, teamwork, shared),
                            .threads = splits ? 160 : 384,
                            .resident_blocks = splits ? 2 : 1,
                            .tensor_maps = 2};
    plan::KernelLaunch result = make_launch(writer_, kernel, blocks * cluster, out_.arguments());
    result.cluster = cluster;
    result.shared_bytes = shared;
    result.tensor_maps = {a_, b_};
    result.tensor_maps[0].box = {kDepth, rows};
    result.tensor_maps[1].box = {kDepth, 2, 4, 4, columns / (teamwork == "Paired" ? 64 : 32)};
    return result;
  }

  plan::KernelLaunch persistent(int rows, int columns, bool paired) {
    const int stages =
        std::min(writer_.target().shared_bytes / (((rows + columns) * kDepth * 2) + 16), tune("STAGES", 8));
    const int team = paired ? 2 : 1;
    return launch(rows, columns, stages, paired ? "Paired" : "Alternating", team,
                  min(tiles(rows * team, columns), writer_.target().processors / team));
  }

  plan::KernelLaunch split(int team) {
    // Two blocks fit on a multiprocessor, so the next kernel's weights can arrive beside this one's.
    const int stages = static_cast<int>(std::min<int64_t>(ceil_div(product_.k.extent, kDepth).range().hi, 6));
    return launch(64, 64, stages, "SplitDepth", team, tiles(64, 64));
  }

  PlanWriter& writer_;
  const Task& task_;
  const Product& product_;
  Printer out_;
  plan::TensorMap a_{};
  plan::TensorMap b_{};
  std::string problem_;
};

}  // namespace

std::vector<plan::Variant> emit_hopper_product(PlanWriter& writer, const Task& task, const Product& product, Sym when) {
  if (!writer.target().has_hopper() || never(when) || tune("HOPPER", 1) == 0) return {};
  HopperWriter hopper(writer, task, product);
  return hopper.describe() ? hopper.emit(when) : std::vector<plan::Variant>();
}

}  // namespace kiln::cuda
