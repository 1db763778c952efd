// Convolutions, plain and transposed, and the operators that move their patches.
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

// Outputs at the same position modulo the stride, which is their phase, use the same few taps. So one convolution of
// stride 1 computes each phase as a channel of its own, with no work on inserted zeros, and a view interleaves them.
Tensor transposed(const Call& c, Tensor x, Tensor weight, Tensor bias) {
  const int count = weight.rank() - 2;
  const Shape stride = c.sizes("stride", count);
  const Shape padding = c.sizes("padding", count);
  const Shape extra = c.sizes("output_padding", count);
  const auto dilation = c.integers("dilation", count);
  op::Convolution window{.stride = std::vector<int64_t>(count, 1), .groups = c.integer("groups")};
  const Sym phases = element_count(stride);
  const Sym inputs = weight.size(0) / window.groups;
  const Sym channels = weight.size(1) * window.groups;
  Shape filters{channels * phases, inputs};
  Shape result{x.size(0), channels};
  Shape reach;
  for (int i = 0; i < count; ++i) {
    const Sym span = (weight.size(i + 2) - 1) * dilation[i] + 1;
    window.dilation.push_back(stride[i] == 1 ? dilation[i] : 1);
    filters.push_back(ceil_div(ceil_div(span + max(extra[i] - padding[i], 0), stride[i]) - 1, window.dilation[i]) + 1);
    reach.push_back((filters.back() - 1) * window.dilation[i]);
    result.push_back((x.size(i + 2) - 1) * stride[i] + span - 2 * padding[i] + extra[i]);
    c.require(x.size(i + 2) > 0, "the input's spatial dimensions must not be empty");
    c.require(result.back() >= 0, text("the output's size {} must not be negative", result.back()));
  }

  const auto offset = [&](const Coordinates& at, int i) {
    return unflatten(at[0] % phases, stride)[i] + (reach[i] - at[i + 2] * window.dilation[i]) * stride[i];
  };
  const auto tap = [&](const Coordinates& at) {
    const Sym channel = at[0] / phases;
    Coordinates source{channel / weight.size(1) * inputs + at[1], channel % weight.size(1)};
    for (int i = 0; i < count; ++i) source.push_back(offset(at, i) / dilation[i]);
    return source;
  };
  const auto is_tap = [&](const Coordinates& at) {
    Sym holds = 1;
    for (int i = 0; i < count; ++i) {
      holds = holds & equal(offset(at, i) % dilation[i], 0) & offset(at, i) / dilation[i] < weight.size(i + 2);
    }
    return holds;
  };
  if (bias) bias = bias.unsqueeze(1).broadcast({channels, phases}).flattened();
  return convolve(x, weight.view(filters, tap, is_tap), bias, window, reach, reach).view(result, [&](Coordinates at) {
    for (int i = 0; i < count; ++i) {
      at[1] = at[1] * stride[i] + (at[i + 2] + padding[i]) % stride[i];
      at[i + 2] = (at[i + 2] + padding[i]) / stride[i];
    }
    return at;
  });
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
