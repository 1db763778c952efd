// Padding in every mode. Amounts may be symbolic, and negative ones crop.
#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

struct Amounts {
  Shape before;
  Shape after;
};

Amounts amounts_of(const Call& c) {
  const Tensor x = c.tensor();
  const Shape pairs = c.sizes(1);
  Amounts amounts{Shape(x.rank()), Shape(x.rank())};
  for (size_t i = 0; i < pairs.size() / 2; ++i) {
    amounts.before.at(x.rank() - 1 - i) = pairs[2 * i];
    amounts.after.at(x.rank() - 1 - i) = pairs[(2 * i) + 1];
  }
  return amounts;
}

Tensor pad_with_constant(const Call& c) {
  const Tensor x = c.tensor();
  const auto [before, after] = amounts_of(c);
  for (const int axis : x.axes()) {
    c.require(x.size(axis) + min(before[axis], 0) + min(after[axis], 0) >= 0,
              text("padding by {} and {} crops more than a size of {}", before[axis], after[axis], x.size(axis)));
  }
  const Tensor fill = c.has("value") ? c.element("value") : x.constant(0);
  if (const auto* literal = fill.value()->as<op::Literal>()) {
    return x.with(c.net.pad(x.value(), before, after, literal->value));
  }
  const Tensor inside = x.with(c.net.pad(c.full(x.shape(), 1, DType::Bool).value(), before, after));
  return where(inside, x.with(c.net.pad(x.value(), before, after)), fill);
}

// A mode checks one dimension's amounts, and maps a position, counted from the first element, to an element.
using Mode = Sym (*)(const Call&, Sym position, Sym extent, Sym before, Sym after);

Sym reflect(const Call& c, Sym position, Sym extent, Sym before, Sym after) {
  c.require(max(before, after) < extent,
            text("reflection by {} and {} must be less than the size {}", before, after, extent));
  const Sym distance = max(position, -position);
  return min(distance, 2 * (extent - 1) - distance);
}

Sym replicate(const Call& c, Sym position, Sym extent, Sym /*before*/, Sym /*after*/) {
  c.require(extent > 0, "an empty dimension has no edge to replicate");
  return max(min(position, extent - 1), 0);
}

// It wraps what is left after cropping.
Sym wrap_around(const Call& c, Sym position, Sym extent, Sym before, Sym after) {
  const Sym first = max(-before, 0);
  const Sym period = extent - first + min(after, 0);
  c.require(max(before, after) <= period,
            text("padding by {} and {} wraps a size of {} more than once", before, after, period));
  return first + (position - first) % period;
}

template <Mode kMode>
Tensor pad_from_inside(const Call& c) {
  const Tensor x = c.tensor();
  const Amounts amounts = amounts_of(c);
  const Shape shape =
      mapped(x.axes(), [&](int axis) { return amounts.before[axis] + x.size(axis) + amounts.after[axis]; });
  for (const Sym extent : shape) c.require(extent >= 0, text("padding leaves the negative size {}", extent));
  return x.view(shape, [&](Coordinates at) {
    for (const int axis : x.axes()) {
      const Sym before = amounts.before[axis];
      const Sym after = amounts.after[axis];
      if (before != 0 || after != 0) at[axis] = kMode(c, at[axis] - before, x.size(axis), before, after);
    }
    return at;
  });
}

Tensor pad(const Call& c) {
  const std::string mode = c.string("mode");
  if (mode == "reflect") return pad_from_inside<reflect>(c);
  if (mode == "replicate") return pad_from_inside<replicate>(c);
  return mode == "circular" ? pad_from_inside<wrap_around>(c) : pad_with_constant(c);
}

}  // namespace

void add_padding(Table& table) {
  table.add("pad constant_pad_nd", pad);
  table.add("reflection_pad1d reflection_pad2d reflection_pad3d", pad_from_inside<reflect>);
  table.add("replication_pad1d replication_pad2d replication_pad3d", pad_from_inside<replicate>);
  table.add("_pad_circular", pad_from_inside<wrap_around>);
}

}  // namespace kiln::ops
