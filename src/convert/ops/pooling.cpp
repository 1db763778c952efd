// Pooling: a view of each window, and a reduction over it.
#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

// The windows along one dimension.
struct Windows {
  Sym count;
  Sym length;  // Of the longest.
  Sym dilation;
  std::function<Sym(Sym)> start;
  std::function<Sym(Sym)> end;
};

int pooled_rank(const Call& c) { return c.node.op.at(c.node.op.find("pool") + 4) - '0'; }

Windows adaptive_windows(const Call& c, Sym extent, Sym count) {
  c.require(extent > 0 | equal(count, 0), "the pooled dimensions must not be empty");
  if (extent % count == 0) {
    const Sym length = extent / count;
    return {count, length, 1, [=](Sym i) { return i * length; }, [=](Sym i) { return (i + 1) * length; }};
  }
  return {count, ceil_div(extent, count) + 1, 1, [=](Sym i) { return i * extent / count; },
          [=](Sym i) { return ceil_div((i + 1) * extent, count); }};
}

Windows sliding_windows(const Call& c, Sym extent, int dimension) {
  const auto setting = [&](Key key, Sym if_absent) {
    const Shape values = c.sizes(key, pooled_rank(c));
    return values.empty() ? if_absent : values.at(dimension);
  };
  const Sym length = setting("kernel_size", 1);
  const Sym stride = setting("stride", length);
  const Sym padding = setting("padding", 0);
  const Sym dilation = setting("dilation", 1);
  const Sym span = (length - 1) * dilation + 1;
  const Sym room = extent + 2 * padding - span;
  // Rounding up adds no window that would start in the padding.
  const Sym last = c.flag("ceil_mode") ? min(ceil_div(room, stride), (extent + padding - 1) / stride) : room / stride;
  c.require(last >= 0 & extent > 0, text("a window of {} must fit in a padded dimension of size {}", span, extent));
  return {last + 1, length, dilation, [=](Sym i) { return i * stride - padding; },
          [=](Sym i) { return min(i * stride - padding + span, extent + padding); }};
}

// A tensor [leading..., spatial...] seen as [leading..., windows..., elements of a window...].
struct Pool {
  explicit Pool(const Call& c) : x(c.tensor()), leading(x.rank() - pooled_rank(c)), shape(x.shape()) {
    for (int axis = leading; axis < x.rank(); ++axis) {
      windows.push_back(c.named("adaptive") ? adaptive_windows(c, x.size(axis), c.shape()[axis])
                                            : sliding_windows(c, x.size(axis), axis - leading));
      shape[axis] = windows.back().count;
      shape.push_back(windows.back().length);
    }
    axes = axes_between(x.rank(), static_cast<int>(shape.size()));
  }

  Coordinates source(const Coordinates& at) const {
    Coordinates element = slice_of(at, 0, leading);
    for (size_t i = 0; i < windows.size(); ++i) {
      element.push_back(windows[i].start(at[leading + i]) + at[axes[i]] * windows[i].dilation);
    }
    return element;
  }

  Sym inside(const Coordinates& at) const {
    const Coordinates element = source(at);
    Sym holds = within(element, x.shape());
    for (size_t i = 0; i < windows.size(); ++i) holds = holds & element[leading + i] < windows[i].end(at[leading + i]);
    return holds;
  }

  // Zero outside the tensor.
  Tensor elements() const {
    return x.view(shape, std::bind_front(&Pool::source, this), std::bind_front(&Pool::inside, this));
  }

  Tensor x;
  int leading;
  Shape shape;
  std::vector<Windows> windows;
  Axes axes;
};

Tensors max_pool(const Call& c) {
  const Pool pool(c);
  const Tensor inside = c.iota(pool.shape, std::bind_front(&Pool::inside, &pool), DType::Bool);
  const Tensor lowest = c.tensor_of(c.net.literal(identity_of(ScalarOp::Max, c.dtype()), c.dtype()));
  const Tensor elements = where(inside, pool.elements(), lowest);
  const Tensor largest = elements.reduce(ScalarOp::Max, pool.axes).without(pool.axes);
  if (!c.used(1)) return {largest};
  const Shape plane = slice_of(pool.x.shape(), pool.leading, pool.x.rank());
  const Tensor places = c.iota(pool.shape, [&](const Coordinates& at) {
    return flatten(slice_of(pool.source(at), pool.leading, pool.x.rank()), plane);
  });
  // Among equal numbers the first counts, and among NaNs the last.
  const Tensor first = first_extreme(elements, ScalarOp::Max, where(inside, places, element_count(plane)), pool.axes);
  const Tensor last_nan = where(is_nan(elements), places, -1).reduce(ScalarOp::Max, pool.axes);
  return {largest, maximum(first, last_nan).without(pool.axes)};
}

Tensor average_pool(const Call& c) {
  const Pool pool(c);
  const Tensor total = pool.elements().widened().sum(pool.axes).without(pool.axes);
  if (c.has("divisor_override")) return total / c.size("divisor_override");
  const bool counts_padding = c.flag("count_include_pad") || c.named("adaptive");
  const auto divisor = [&](const Coordinates& at) {
    Sym count = 1;
    for (int axis = pool.leading; axis < total.rank(); ++axis) {
      const Sym start = pool.windows[axis - pool.leading].start(at[axis]);
      const Sym end = pool.windows[axis - pool.leading].end(at[axis]);
      count = count * (counts_padding ? end - start : min(end, pool.x.size(axis)) - max(start, 0));
    }
    return count;
  };
  return total / c.iota(total.shape(), divisor, total.dtype());
}

}  // namespace

void add_pooling(Table& table) {
  table.add(
      "max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices "
      "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d",
      max_pool);
  table.add(
      "avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d "
      "_adaptive_avg_pool2d _adaptive_avg_pool3d",
      average_pool);
}

}  // namespace kiln::ops
