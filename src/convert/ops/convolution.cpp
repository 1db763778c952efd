// Convolutions, plain and transposed, and the operators that move their patches.
#include <numeric>

#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

// Padding that is symbolic or uneven becomes a view.
Tensor convolve(Tensor x, Tensor weight, Tensor bias, op::Convolution window, const Shape& before, const Shape& after) {
  for (int i = 0; i < std::ssize(before); ++i) {
    const auto amount = before[i].constant();
    const bool native = amount && *amount >= 0 && before[i] == after[i];
    window.padding.push_back(native ? *amount : 0);
    if (!native) x = x.pad(i + 2, before[i], after[i]);
  }
  return x.with(x.net().convolution(x.value(), weight.value(), bias.value(), window));
}

Tensor forward(const Call& c, Tensor x, Tensor weight, Tensor bias) {
  const int count = weight.rank() - 2;
  const op::Convolution window{c.integers("stride", count), {}, c.integers("dilation", count), c.integer("groups")};
  const std::string mode = c.string("padding");
  Shape before = mode.empty() ? c.sizes("padding", count) : Shape(count, 0);
  Shape after = before;
  for (int i = 0; i < count && mode == "same"; ++i) {
    const Sym total = (weight.size(i + 2) - 1) * window.dilation[i];
    before[i] = total / 2;
    after[i] = total - before[i];
  }
  return convolve(x, weight, bias, window, before, after);
}

// Along one axis of a transposed convolution, the results at the same position modulo the stride have one phase, and
// use the same few taps. These are neighbouring phases with equally many.
struct Phases {
  int64_t first, count;
  int64_t first_tap, tap_step;  // Of the first phase.
  Sym taps;
  int64_t delay, dilation;  // In pixels of the input.
};

std::vector<Phases> phases_along(Sym taps, int64_t stride, int64_t dilation) {
  const int64_t common = std::gcd(stride, dilation);
  std::vector<Phases> all;
  for (int64_t tap = 0; tap < stride / common && !always(taps <= tap); ++tap) {
    const Phases next{tap * dilation % stride,
                      1,
                      tap,
                      stride / common,
                      ceil_div(taps - tap, stride / common),
                      tap * dilation / stride,
                      dilation / common};
    if (dilation == 1 && !all.empty() && all.back().taps == next.taps) {
      ++all.back().count;
    } else {
      all.push_back(next);
    }
  }
  return all;
}

// A convolution of stride 1 computes each phase as channels of its own, and a view interleaves them. So there is no
// work on inserted zeros, and no tap of zero weight, which would spread a NaN.
class Transposed {
 public:
  Transposed(const Call& c, Tensor x, Tensor weight, Tensor bias)
      : c_(c),
        x_(x),
        weight_(weight),
        bias_(bias),
        groups_(c.integer("groups")),
        stride_(c.integers("stride", x.rank() - 2)),
        padding_(c.sizes("padding", x.rank() - 2)),
        shape_{x.size(0), weight.size(1) * groups_} {
    const Shape extra = c.sizes("output_padding", x.rank() - 2);
    const auto dilation = c.integers("dilation", x.rank() - 2);
    for (int i = 0; i + 2 < x.rank(); ++i) {
      const Sym span = (weight.size(i + 2) - 1) * dilation[i] + 1;
      shape_.push_back((x.size(i + 2) - 1) * stride_[i] + span - 2 * padding_[i] + extra[i]);
      c.require(stride_[i] > 0 && dilation[i] > 0, "the stride and the dilation must be positive");
      c.require(x.size(i + 2) > 0, "the input's spatial dimensions must not be empty");
      c.require(shape_.back() >= 0, text("the output's size {} must not be negative", shape_.back()));
      phases_.push_back(phases_along(weight.size(i + 2), stride_[i], dilation[i]));
    }
  }

  Tensor result() const {
    // What no tap reaches.
    return filled_in(bias_ ? bias_.placed(1, x_.rank()).broadcast(shape_) : c_.full(shape_, 0, x_.dtype()), {});
  }

 private:
  Tensor filled_in(Tensor result, const std::vector<Phases>& chosen) const {
    if (chosen.size() < phases_.size()) {
      for (const Phases& next : phases_[chosen.size()]) result = filled_in(result, concatenated(chosen, {next}));
      return result;
    }
    const Shape counts = mapped(chosen, [](const Phases& each) { return Sym(each.count); });
    const Tensor sums = convolved(chosen, counts);
    const auto phase_at = [&](const Coordinates& at) {
      return mapped(row_major(chosen.size()),
                    [&](int i) { return (at[i + 2] + padding_[i]) % stride_[i] - chosen[i].first; });
    };
    const auto source = [&](Coordinates at) {
      const Sym width = weight_.size(1);
      const Sym group = groups_ == 1 ? 0 : at[1] / width;
      at[1] = (group * element_count(counts) + flatten(phase_at(at), counts)) * width + at[1] - group * width;
      for (size_t i = 0; i < chosen.size(); ++i) at[i + 2] = (at[i + 2] + padding_[i]) / stride_[i] - chosen[i].delay;
      return at;
    };
    const auto is_reached = [&](const Coordinates& at) {
      Sym holds = within(phase_at(at), counts) &
                  within(slice_of(source(at), 2, at.size()), slice_of(sums.shape(), 2, at.size()));
      for (const Phases& each : chosen) holds = holds & each.taps > 0;
      return holds;
    };
    return where(x_.with(c_.net.iota(shape_, is_reached, DType::Bool)), sums.view(shape_, source, is_reached), result);
  }

  // Its channels are [group, phase, channel].
  Tensor convolved(const std::vector<Phases>& chosen, const Shape& counts) const {
    const Shape channels{groups_, element_count(counts), weight_.size(1)};
    Shape filters{element_count(channels), weight_.size(0) / groups_};
    op::Convolution window{.stride = std::vector<int64_t>(chosen.size(), 1), .groups = groups_};
    Shape reach;
    for (const Phases& each : chosen) {
      filters.push_back(max(each.taps, 1));
      window.dilation.push_back(each.dilation);
      reach.push_back((filters.back() - 1) * each.dilation);
    }
    const auto tap = [&](const Coordinates& at) {
      const Coordinates channel = unflatten(at[0], channels);
      const Coordinates phase = unflatten(channel[1], counts);
      Coordinates source{channel[0] * filters[1] + at[1], channel[2]};
      for (size_t i = 0; i < chosen.size(); ++i) {
        const Sym reversed = filters[i + 2] - 1 - at[i + 2];
        source.push_back(min(chosen[i].first_tap + phase[i] + reversed * chosen[i].tap_step,
                             weight_.size(static_cast<int>(i) + 2) - 1));
      }
      return source;
    };
    const Tensor bias = bias_ ? bias_.reshape({groups_, 1, channels[2]}).broadcast(channels).flattened() : bias_;
    return convolve(x_, weight_.view(filters, tap), bias, window, reach, reach);
  }

  const Call& c_;
  Tensor x_, weight_, bias_;
  int64_t groups_;
  std::vector<int64_t> stride_;
  Shape padding_;
  Shape shape_;
  std::vector<std::vector<Phases>> phases_;  // For each spatial axis.
};

Tensor transposed(const Call& c, Tensor x, Tensor weight, Tensor bias) {
  return Transposed(c, x, weight, bias).result();
}

Tensor convolution(const Call& c) {
  const Tensor x = c.operand(0, c.dtype());
  const Tensor weight = c.operand("weight", c.dtype());
  const auto apply = c.named("transpose") || c.flag("transposed") ? transposed : forward;
  const Tensor result =
      apply(c, x.placed(weight.rank() - x.rank(), weight.rank()), weight, c.operand("bias", c.dtype()));
  return x.rank() < weight.rank() ? result.without({0}) : result;
}

// The patches of images [..., C, H, W], as [..., C, kernel height, kernel width, rows, columns].
struct Patches {
  Patches(const Call& c, Shape images)
      : images(std::move(images)),
        stride(c.sizes("stride", 2)),
        padding(c.sizes("padding", 2)),
        dilation(c.sizes("dilation", 2)),
        leading(this->images.size() - 2),
        shape(concatenated(slice_of(this->images, 0, leading), c.sizes("kernel_size", 2))) {
    for (size_t i = 0; i < 2; ++i) {
      const Sym room = this->images[leading + i] + 2 * padding[i] - (shape[leading + i] - 1) * dilation[i] - 1;
      c.require(room >= 0, "a patch must fit in the padded image");
      shape.push_back(room / stride[i] + 1);
    }
  }

  Coordinates pixel(const Coordinates& at) const {
    Coordinates source = slice_of(at, 0, leading);
    for (size_t i = 0; i < 2; ++i) {
      source.push_back(at[leading + i] * dilation[i] + at[leading + 2 + i] * stride[i] - padding[i]);
    }
    return source;
  }

  Shape images;
  Shape stride;
  Shape padding;
  Shape dilation;
  size_t leading;
  Shape shape;
};

Tensor image_to_columns(const Call& c) {
  const Patches patches(c, c.tensor().shape());
  const auto pixel = [&](const Coordinates& at) { return patches.pixel(at); };
  const auto inside = [&](const Coordinates& at) { return within(pixel(at), patches.images); };
  return c.tensor().view(patches.shape, pixel, inside).reshape(c.shape());
}

Tensor columns_to_image(const Call& c) {
  const Patches patches(c, c.shape());
  const Tensor updates = c.widened().reshape(patches.shape);
  const auto inside = [&](const Coordinates& at) { return within(patches.pixel(at), patches.images); };
  return c.tensor_of(c.net.scatter(
      c.full(c.shape(), 0, updates.dtype()).value(), updates.value(), {},
      [&](const Coordinates& at, const std::vector<Sym>&) { return patches.pixel(at); }, ScalarOp::Add,
      c.iota(patches.shape, inside, DType::Bool).value()));
}

}  // namespace

void add_convolutions(Table& table) {
  table.add("convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d", convolution);
  table.add("im2col", image_to_columns);
  table.add("col2im", columns_to_image);
}

}  // namespace kiln::ops
