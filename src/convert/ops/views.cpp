// Operators that rearrange one tensor's elements.
#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

Tensor reshape(const Call& c) { return c.tensor().reshape(c.shape()); }

// Export decided which dimensions go, and one that it kept stays even where its size turns out to be 1.
Tensor squeeze(const Call& c) {
  const Tensor x = c.tensor();
  Axes axes = c.has(1) ? c.axes(1) : x.axes();
  std::erase_if(axes, [&](int axis) { return x.size(axis) != 1; });
  return x.rank() - std::ssize(axes) == std::ssize(c.shape()) ? x.without(axes) : reshape(c);
}

Tensor transpose(const Call& c) { return c.tensor().at_least_1d().transpose(c.axis(1), c.axis(2)); }

Tensor reverse_axes(const Call& c) {
  Order order = c.tensor().axes();
  std::ranges::reverse(order);
  return c.tensor().permute(order);
}

Tensor move_axes(const Call& c) {
  const Axes sources = c.axes(1);
  const Axes destinations = c.axes(2);
  Order order;
  int next = 0;
  for (const int axis : c.tensor().axes()) {
    const size_t moved = std::ranges::find(destinations, axis) - destinations.begin();
    while (contains(sources, next)) ++next;
    order.push_back(moved < sources.size() ? sources[moved] : next++);
  }
  return c.tensor().permute(order);
}

Tensor broadcast_in_dim(const Call& c) {
  Shape shape(c.shape().size(), 1);
  const auto places = c.integers("broadcast_dimensions");
  for (const int axis : c.tensor().axes()) shape.at(places.at(axis)) = c.tensor().size(axis);
  return c.tensor().reshape(shape).broadcast(c.shape());
}

Tensors broadcast_together(const Call& c) {
  const Shape shape = c.net.broadcast_shape(values_of(c.tensors(0)));
  return mapped(c.tensors(0), [&](Tensor x) { return x.broadcast(shape); });
}

Tensors meshgrid(const Call& c) {
  Tensors grids = c.tensors(0);
  const int rank = static_cast<int>(grids.size());
  const bool swapped = c.string("indexing") == "xy" && rank > 1;
  for (int i = 0; i < rank; ++i) grids[i] = grids[i].placed(swapped && i < 2 ? 1 - i : i, rank).broadcast(c.shape());
  return grids;
}

Tensor repeat(const Call& c) {
  const Tensor x = c.tensor();
  const size_t added = c.shape().size() - x.rank();
  return x.view(c.shape(), [&](const Coordinates& at) {
    return mapped(x.axes(), [&](int axis) { return at[added + axis] % x.size(axis); });
  });
}

Tensor roll(const Call& c) {
  const bool flat = c.axes("dims").empty();
  const Tensor x = flat ? c.tensor().flattened() : c.tensor();
  const Axes axes = flat ? Axes{0} : c.axes("dims");
  const Shape shifts = c.sizes("shifts");
  const Tensor rolled = x.view(x.shape(), [&](Coordinates at) {
    for (size_t i = 0; i < axes.size(); ++i) at[axes[i]] = (at[axes[i]] - shifts.at(i)) % x.size(axes[i]);
    return at;
  });
  return rolled.reshape(c.tensor().shape());
}

Tensor unfold(const Call& c) {
  const Tensor x = c.tensor().at_least_1d();
  const int axis = c.axis("dimension");
  const Sym length = c.size("size");
  c.require(length <= x.size(axis), text("a window of {} must fit in a dimension of size {}", length, x.size(axis)));
  if (c.tensor().rank() == 0) return x.slice(0, 0, length);
  const Shape windows = replaced(x.shape(), axis, (x.size(axis) - length) / c.size("step") + 1);
  return x.view(concatenated(windows, {length}), [&](const Coordinates& at) {
    return replaced(slice_of(at, 0, x.rank()), axis, at[axis] * c.size("step") + at.back());
  });
}

Tensor pixel_shuffle(const Call& c) {
  const Sym factor = c.size(1);
  return c.tensor().view(c.shape(), [&](Coordinates at) {
    const auto last = at.rbegin();
    last[2] = (last[2] * factor + last[1] % factor) * factor + last[0] % factor;
    last[1] = last[1] / factor;
    last[0] = last[0] / factor;
    return at;
  });
}

Tensor pixel_unshuffle(const Call& c) {
  const Sym factor = c.size(1);
  c.require(equal(c.tensor().count(), element_count(c.shape())), "the factor must divide the height and the width");
  return c.tensor().view(c.shape(), [&](Coordinates at) {
    const auto last = at.rbegin();
    last[0] = last[0] * factor + last[2] % factor;
    last[1] = last[1] * factor + last[2] / factor % factor;
    last[2] = last[2] / (factor * factor);
    return at;
  });
}

// New elements are zero.
Tensor resize(const Call& c) {
  if (!c.string("memory_format").empty() && c.string("memory_format").find("contiguous") == std::string::npos) {
    c.refuse("it resizes into a memory format other than the contiguous one");
  }
  return c.tensor().flattened().pad(0, 0, element_count(c.shape()) - c.tensor().count()).reshape(c.shape());
}

}  // namespace

void add_views(Table& table) {
  table.add(
      "view.default view_copy.default _unsafe_view reshape _reshape_copy _reshape_alias view_as reshape_as flatten "
      "unflatten ravel prims::reshape prims::collapse_view prims::split_dim",
      reshape);
  table.add("squeeze squeeze_copy prims::squeeze", squeeze);
  table.add("unsqueeze unsqueeze_copy",
            [](const Call& c) { return c.tensor().unsqueeze(c.axis(1, c.tensor().rank() + 1)); });
  table.add("permute permute_copy prims::transpose", [](const Call& c) { return c.tensor().permute(c.axes(1)); });
  table.add("transpose transpose_copy swapaxes swapdims", transpose);
  table.add("t t_copy numpy_T", reverse_axes);
  table.add("mT", [](const Call& c) { return c.tensor().rank() == 0 ? c.tensor() : c.tensor().transpose(-2, -1); });
  table.add("movedim moveaxis", move_axes);
  table.add("expand expand_copy expand_as broadcast_to", [](const Call& c) { return c.tensor().broadcast(c.shape()); });
  table.add("prims::broadcast_in_dim", broadcast_in_dim);
  table.add("broadcast_tensors", broadcast_together);
  table.add("meshgrid", meshgrid);
  table.add("repeat tile", repeat);
  table.add("flip prims::rev", [](const Call& c) { return c.tensor().flip(c.axes(1)); });
  table.add("roll", roll);
  table.add("unfold unfold_copy", unfold);
  table.add("pixel_shuffle", pixel_shuffle);
  table.add("pixel_unshuffle", pixel_unshuffle);
  table.add("resize", resize);
}

}  // namespace kiln::ops
