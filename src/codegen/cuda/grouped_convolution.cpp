// Bands and patches for the kernel of convolutions with narrow groups.
#include <algorithm>

#include "codegen/cuda/product.h"
#include "network/layout.h"
#include "support/containers.h"

namespace kiln::cuda {
namespace {

constexpr std::string_view kLibrary =
#include "codegen/cuda/library/tiles.cuh.inc"

#include "codegen/cuda/library/grouped_convolution.cuh.inc"
    ;

constexpr int64_t kSide = 8;  // Of a square of results, as in the kernel.
constexpr int64_t kMostColumns = 64;
constexpr int64_t kMostWeightRegisters = 72;

// For a convolution over images whose weights have fixed sizes. An axis is 0 for y and 1 for x.
class GroupedWriter {
 public:
  GroupedWriter(PlanWriter& writer, const Task& task, const Product& product)
      : writer_(writer),
        task_(task),
        product_(product),
        node_(*product.node),
        window_(*node_.as<op::Convolution>()),
        in_(node_.operands[1]->shape[1].hint()),
        out_(product.n.extent.hint()),
        run_(run_length(product.a->dtype)) {}

  bool fits() const {
    const bool fills_warps = shares_warps() || (in_ % run_ == 0 && out_ % 8 == 0 && out_ <= kMostColumns);
    if (!fills_warps || weight_registers() > kMostWeightRegisters) return false;
    const bool windows_overlap = patch(0) * patch(1) < kSide * kSide * taps(0) * taps(1);
    const bool fills_squares = !never(node_.shape[2] >= kSide / 2 & node_.shape[3] >= kSide / 2);
    return windows_overlap && fills_squares && shared_bytes() <= writer_.target().shared_bytes &&
           always(always_divisible(convolution_start(product_), run_) &
                  always_divisible(first_index(product_.b), run_ / 4));
  }

  plan::KernelLaunch launch() const {
    const Target& target = writer_.target();
    const int64_t by_registers = weight_registers() <= 20 ? 4 : weight_registers() <= 28 ? 3 : 2;
    const auto resident = static_cast<int>(std::min(by_registers, target.shared_bytes / shared_bytes()));
    Printer out(writer_, task_, is_always_narrow(task_));
    const KernelText kernel{.kind = text("grouped_convolution{}", summary_of({product_.store.value})),
                            .library = std::string(kLibrary),
                            .definitions = problem_text(out),
                            .body = "  GroupedConvolution<Problem>{args}.run();\n",
                            .threads = static_cast<int>(4 * band() * out_),
                            .resident_blocks = resident};
    const Sym bands = ceil_div(product_.batch.extent, band());
    const Sym blocks_of_band = min(squares(), max(target.processors * resident / bands, 1));
    plan::KernelLaunch result = make_launch(writer_, kernel, bands * blocks_of_band, out.arguments());
    result.shared_bytes = static_cast<int>(shared_bytes());
    return result;
  }

 private:
  bool shares_warps() const { return in_ == out_ && (out_ == 2 || out_ == 4) && window_.groups * out_ % 8 == 0; }
  int64_t taps(int axis) const { return node_.operands[1]->shape[axis + 2].hint(); }
  int64_t patch(int axis) const {
    return ((kSide - 1) * window_.stride[axis]) + ((taps(axis) - 1) * window_.dilation[axis]) + 1;
  }
  int64_t band() const { return std::min(kMostColumns / out_, window_.groups); }
  // An odd number of runs, so that neighbouring pixels lie in different banks.
  int64_t pitch() const { return ((band() * in_ / run_) | 1) * run_; }
  int64_t shared_bytes() const {
    return (patch(0) * patch(1) * pitch() * byte_size(product_.a->dtype)) + (kSide * kSide * ((band() * out_) + 8) * 4);
  }
  int64_t weight_registers() const {
    return taps(0) * taps(1) * (shares_warps() ? 8 : in_) / run_ * (splits_floats(writer_.target(), product_) ? 2 : 1);
  }
  Sym squares() const { return node_.shape[0] * ceil_div(node_.shape[2], kSide) * ceil_div(node_.shape[3], kSide); }

  std::string padded_input_function(Printer& out) const {
    const Shape& shape = node_.operands[0]->shape;
    // Squares overhang the result, and so their patches overhang the padding.
    const auto padded = [&](int axis) {
      return make_axis(axis + 2, shape[axis + 2] + (2 * window_.padding[axis]) + patch(axis));
    };
    const Axis image = make_axis(0, shape[0]);
    const Axis channel = make_axis(1, shape[1]);
    const Coordinates at{image.variable, channel.variable, padded(0).variable - window_.padding[0],
                         padded(1).variable - window_.padding[1]};
    const Sym index = convolution_start(product_) + dense_offset(at, shape, channels_last(4));
    return address_function(out, "padded_input",
                            {{image, "image"}, {padded(0), "y"}, {padded(1), "x"}, {channel, "channel", run_}},
                            out.pool().load(product_.a->slot, product_.a->dtype, index, within(at, shape)));
  }

  std::string problem_text(Printer& out) const {
    const auto lanes = static_cast<int>(std::min<int64_t>(out_, run_));
    std::string code = "struct Problem {\n" + product_members(writer_, out, task_, product_, lanes);
    code += text("static constexpr int kIn = {}, kOut = {}, kBand = {}, kPitch = {}, kSharedBytes = {};\n", in_, out_,
                 band(), pitch(), shared_bytes());
    for (int axis = 0; axis < 2; ++axis) {
      code += text("static constexpr int kTaps{0} = {1}, kStride{0} = {2}, kDilation{0} = {3}, kPatch{0} = {4};\n",
                   axis == 0 ? "Y" : "X", taps(axis), window_.stride[axis], window_.dilation[axis], patch(axis));
    }
    code += size_function(out, "groups", product_.batch.extent);
    code += size_function(out, "height", node_.shape[2]);
    code += size_function(out, "width", node_.shape[3]);
    code += size_function(out, "squares", squares());
    code += padded_input_function(out);
    code += address_function(out, "b", {{product_.batch, "group"}, {product_.k, "k"}, {product_.n, "n"}}, product_.b);
    return code + "};\n";
  }

  PlanWriter& writer_;
  const Task& task_;
  const Product& product_;
  const Node& node_;
  const op::Convolution& window_;
  int64_t in_;  // The channels of a group.
  int64_t out_;
  int run_;
};

}  // namespace

std::optional<plan::KernelLaunch> emit_grouped_convolution(PlanWriter& writer, const Task& task,
                                                           const Product& product) {
  const auto& [groups, m, n, k, a, b, accumulator, store, node] = product;
  if (!node->is<op::Convolution>() || groups.extent == 1 || node->rank() != 4) return std::nullopt;
  const bool has_weights = (n.extent * k.extent).constant().value_or(0) > 0;
  const bool loads = a->kind == ExprNode::Kind::Load && b->kind == ExprNode::Kind::Load;
  if (!has_weights || !loads || !writer.target().has_tensor_cores_for(a->dtype)) return std::nullopt;
  const GroupedWriter grouped(writer, task, product);
  return grouped.fits() ? std::optional(grouped.launch()) : std::nullopt;
}

}  // namespace kiln::cuda
