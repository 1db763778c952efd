// Resizing and sampling images [N, C, spatial...] between their pixels.
#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

using enum ScalarOp;
// In the order of grid_sampler's modes.
enum class Filter : uint8_t { Linear, Nearest, Cubic };
enum class Outside : uint8_t { Zeros, Border, Reflection };

// A pixel along one dimension, as a whole floating-point number, and its share of the result.
struct Tap {
  Tensor pixel;
  Tensor weight;
};
using Taps = std::vector<Tap>;

// Keys's cubic kernel, for distances up to 2.
Tensor cubic_weight(Tensor distance, double a) {
  const Tensor near = ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return where(distance <= 1, near, ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a);
}

Taps taps_around(Tensor position, Filter filter) {
  if (filter == Filter::Nearest) return {{map(Round, {position}), position.constant(1)}};
  const Tensor first = floor(position);
  const Tensor fraction = position - first;
  if (filter == Filter::Linear) return {{first, 1 - fraction}, {first + 1, fraction}};
  return mapped(axes_between(-1, 3), [&](int i) { return Tap{first + i, cubic_weight(abs(fraction - i), -0.75)}; });
}

// The weighted sum over each choice of one tap for every spatial dimension.
Tensor blend(const Call& c, const std::vector<Taps>& taps, Outside outside, const Tensors& chosen = {}) {
  if (chosen.size() < taps.size()) {
    Tensor total;
    for (const auto& [pixel, weight] : taps[chosen.size()]) {
      const Tensor part = blend(c, taps, outside, concatenated(chosen, {pixel})) * weight;
      total = total ? total + part : part;
    }
    return total;
  }
  const Tensor x = c.tensor();
  Tensor inside = c.full({}, 1, DType::Bool);
  std::vector<Index> indices;
  for (const Tensor pixel : chosen) {
    const Sym extent = x.size(2 + static_cast<int>(indices.size()));
    indices.push_back(clamped_index(pixel, extent));
    if (outside == Outside::Zeros) inside = inside & (pixel >= 0) & (pixel < extent);
  }
  const auto source = [](const Coordinates& at, const std::vector<Sym>& pixel) {
    return concatenated(slice_of(at, 0, 2), pixel);
  };
  return where(inside, x.with(c.net.gather(x.value(), c.shape(), indices, source)).to(chosen[0].dtype()), 0);
}

// One spatial dimension of a resize.
struct Resize {
  // It computes positions in `type`.
  Resize(const Call& c, int axis, DType type)
      : from(c.tensor().size(axis)), to(c.shape()[axis]), corners(c.flag("align_corners")) {
    c.require(from > 0 & to > 0, text("the sizes {} and {} must be positive", from, to));
    const int first_scale = c.has("align_corners") ? 3 : 2;
    if (c.has("scale_factors")) factor = c.reals("scale_factors").at(axis - 2);
    if (!c.named(".vec")) factor = c.real(first_scale + axis - 2);
    pixels = c.arange(to, type);
    scale = factor > 0 ? pixels.constant(1 / factor) : pixels.constant(from) / to;
    if (corners) scale = pixels.constant(select(to > 1, from - 1, 0)) / max(to - 1, 1);
  }

  // The positions, or else the pixels themselves.
  Tensor unless_same_size(Tensor positions) const {
    return where(pixels.with(pixels.net().size(equal(from, to), DType::Bool)), pixels, positions);
  }

  Sym from;
  Sym to;
  bool corners;
  double factor = 0;
  Tensor pixels;  // Of the result.
  Tensor scale;   // Source pixels for each of those.
};

Tensor resize_nearest(const Call& c) {
  Tensor x = c.tensor();
  for (const int axis : axes_between(2, x.rank())) {
    // PyTorch picks the pixel in float32, whatever the image's type.
    const Resize resize(c, axis, DType::F32);
    // Only for a power of two does PyTorch's floating-point arithmetic surely agree with integer division.
    const int64_t ratio = (resize.to / resize.from).constant().value_or(0);
    const bool whole =
        resize.to == resize.from * ratio && (resize.factor <= 0 || resize.factor == static_cast<double>(ratio));
    if (whole && std::has_single_bit(static_cast<uint64_t>(ratio))) {
      x = x.view(replaced(x.shape(), axis, resize.to),
                 [&](const Coordinates& at) { return replaced(at, axis, at[axis] / ratio); });
    } else {
      Tensor pixel = (resize.pixels + (c.named("exact") ? 0.5 : 0.0)) * resize.scale;
      // Only in two dimensions does PyTorch ignore a factor that leaves the size as it is.
      if (x.rank() == 4 && resize.factor > 1) pixel = resize.unless_same_size(pixel);
      x = x.take(axis, clamped_index(pixel, resize.from));
    }
  }
  return x;
}

void refuse_integers(const Call& c) {
  if (!is_float(c.dtype())) c.refuse("PyTorch filters integer images in a fixed-point arithmetic of its own");
}

template <Filter kFilter>
Tensor resize_smoothly(const Call& c) {
  refuse_integers(c);
  const int rank = c.tensor().rank();
  const auto taps_along = [&](int axis) {
    const Resize resize(c, axis, compute_type(c.dtype()));
    Tensor position = resize.corners ? resize.pixels * resize.scale : (resize.pixels + 0.5) * resize.scale - 0.5;
    if (kFilter == Filter::Linear) position = resize.unless_same_size(maximum(position, 0));
    return taps_around(position, kFilter);
  };
  // One dimension after the other, so that a great enlargement can store its rows and reuse them.
  Tensor x = c.widened();
  for (int axis = rank - 1; axis >= 2; --axis) {
    Tensor total;
    for (const auto& [pixel, weight] : taps_along(axis)) {
      const Tensor part = x.take(axis, clamped_index(pixel, x.size(axis))) * weight.placed(axis, rank);
      total = total ? total + part : part;
    }
    x = total;
  }
  return x;
}

// When the image shrinks, the filter widens by as much.
template <Filter kFilter>
Tensor resize_antialiased(const Call& c) {
  refuse_integers(c);
  const int radius = kFilter == Filter::Cubic ? 2 : 1;
  Tensor x = c.widened();
  for (const int axis : {3, 2}) {
    const Resize resize(c, axis, compute_type(c.dtype()));
    const Tensor stretch = maximum(resize.scale, 1);
    const Tensor center = ((resize.pixels + 0.5) * resize.scale).unsqueeze(1);
    const Sym window = 2 * radius * ceil_div(resize.from, max(resize.to - 1, 1)) + 1;
    const Tensor pixel = maximum(floor(center - stretch * radius + 0.5), 0) + c.arange(window, x.dtype());
    const Tensor distance = abs((pixel - center + 0.5) / stretch);
    const Tensor counts = (distance < radius) & (pixel < resize.from);
    Tensor weight = where(counts, kFilter == Filter::Cubic ? cubic_weight(distance, -0.5) : 1 - distance, 0);
    weight = (weight / weight.sum({1})).placed(axis, 5);
    const Tensor parts = where(counts.placed(axis, 5), x.take(axis, clamped_index(pixel, resize.from)) * weight, 0);
    x = where(c.full({}, equal(resize.from, resize.to), DType::Bool), x.pad(axis, 0, resize.to - resize.from),
              parts.sum({axis + 1}).without({axis + 1}));
  }
  return x;
}

// Moves a position into the image as the padding mode says.
Tensor bring_inside(Tensor position, Sym extent, Outside outside, bool corners) {
  if (outside == Outside::Zeros) return position;
  if (outside == Outside::Reflection) {
    const double edge = corners ? 0 : -0.5;
    const Sym span = max(corners ? extent - 1 : extent, 1);
    const Tensor phase = map(Rem, {abs(position - edge), 2 * span});
    position = minimum(phase, 2 * span - phase) + edge;
  }
  return where(is_nan(position), 0, clamp(position, 0, extent - 1));
}

Tensor sample_grid(const Call& c) {
  const auto filter = static_cast<Filter>(c.integer("interpolation_mode"));
  const auto outside = static_cast<Outside>(c.integer("padding_mode"));
  const bool corners = !c.has("align_corners") || c.flag("align_corners");
  const int rank = c.tensor().rank();
  const auto taps_along = [&](int axis) {
    const Sym extent = c.tensor().size(axis);
    const Tensor unit = c.tensor("grid").select(-1, rank - 1 - axis).unsqueeze(1).to(compute_type(c.dtype()));
    const Tensor position = corners ? (unit + 1) / 2 * (extent - 1) : ((unit + 1) * extent - 1) / 2;
    if (filter != Filter::Cubic) return taps_around(bring_inside(position, extent, outside, corners), filter);
    Taps taps = taps_around(position, filter);
    for (Tap& tap : taps) tap.pixel = bring_inside(tap.pixel, extent, outside, corners);
    return taps;
  };
  return blend(c, mapped(axes_between(2, rank), taps_along), outside);
}

Tensor affine_grid(const Call& c) {
  const Tensor theta = c.widened();
  const int count = static_cast<int>(c.shape().size()) - 2;
  const auto column = [&](int i) {
    return theta.select(2, i).reshape(concatenated(replaced(Shape(count + 1, 1), 0, theta.size(0)), {count}));
  };
  Tensor grid = column(count);
  for (int i = 0; i < count; ++i) {
    const Sym extent = c.shape()[count - i];
    const Tensor doubled = (2 * c.arange(extent) - (extent - 1)).to(theta.dtype());
    grid = grid +
           column(i) * (doubled / (c.flag("align_corners") ? max(extent - 1, 1) : extent)).placed(count - i, count + 2);
  }
  return grid;
}

}  // namespace

void add_resampling(Table& table) {
  table.add(
      "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d "
      "_upsample_nearest_exact3d",
      resize_nearest);
  table.add("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", resize_smoothly<Filter::Linear>);
  table.add("upsample_bicubic2d", resize_smoothly<Filter::Cubic>);
  table.add("_upsample_bilinear2d_aa", resize_antialiased<Filter::Linear>);
  table.add("_upsample_bicubic2d_aa", resize_antialiased<Filter::Cubic>);
  table.add("grid_sampler grid_sampler_2d grid_sampler_3d cudnn_grid_sampler", sample_grid);
  table.add("affine_grid_generator", affine_grid);
}

}  // namespace kiln::ops
