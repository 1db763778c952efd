// Operators whose result has a size that depends on data: each counts, reads the count back, and then fills the result.
#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

using enum ScalarOp;

// The last of some running totals, or 0 if there are none.
Tensor last_total(Tensor totals) { return totals.pad(0, 1, 0).select(0, totals.size(0)); }

// The positions of a vector's first `count` true elements, and `fill` where it has fewer.
Tensor positions_of_true(const Call& c, Tensor mask, Sym count, int64_t fill) {
  const Tensor slot = mask.to(DType::I64).scan(Add, 0) - 1;
  const Index index{clamp(slot, 0, count).value(), count + 1};
  const Tensor spare = c.full({count + 1}, fill, DType::I64);
  return scatter_along(spare, 0, index, mask.positions(0), Copy, mask & (slot < count)).slice(0, 0, count);
}

Tensor positions_of_true(const Call& c, Tensor mask) {
  return positions_of_true(c, mask, c.read_size(last_total(mask.to(DType::I64).scan(Add, 0))), 0);
}

Tensors unravel(Tensor positions, const Shape& shape) {
  Tensors coordinates(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    coordinates[axis] = axis == 0 ? positions : map(Rem, {positions, shape[axis]});
    positions = positions / shape[axis];
  }
  return coordinates;
}

Tensor as_rows(const Call& c, Tensor positions) {
  const Tensors columns = unravel(positions.unsqueeze(1), c.tensor().shape());
  return columns.empty() ? c.full({positions.size(0), 0}, 0, DType::I64) : concat(columns, 1);
}

Tensor nonzero_static(const Call& c) {
  const Tensor positions = positions_of_true(c, c.operand(0, DType::Bool).flattened(), c.size("size"), -1);
  return where((positions < 0).unsqueeze(1), c.size("fill_value"), as_rows(c, positions));
}

// The first of each run of equal rows, each row's run, and the lengths of the runs.
Tensors runs_of(const Call& c, Tensor rows) {
  const Sym total = rows.size(0);
  const Axes within = axes_between(1, rows.rank());
  const Tensor opens = ne(rows, rows.pad(0, 1, -1)).reduce(Max, within).without(within) | eq(c.arange(total), 0);
  const Tensor starts = positions_of_true(c, opens);
  const Tensor ends = where(starts.positions(0) < starts.size(0) - 1, starts.pad(0, -1, 1), total);
  return {rows.take(0, {starts.value(), total}), opens.to(DType::I64).scan(Add, 0) - 1, ends - starts};
}

// Orders rows by their first column, then by their second and so on: stable sorts, from the last column to the first.
Tensor order_of_rows(const Call& c, Tensor rows) {
  const Sym total = rows.size(0);
  const int64_t width = c.known(rows.count(axes_between(1, rows.rank())));
  if (width > 64) c.refuse(text("it sorts slices of {} elements, and at most 64 are built", width));
  const Tensor matrix = rows.reshape({total, width});
  Tensor order = c.arange(total);
  for (int64_t column = width - 1; column >= 0; --column) {
    const Tensor moves = sorted(matrix.select(1, column).take(0, {order.value(), total}), 0, false, total)[1];
    order = column == width - 1 ? moves : order.take(0, {moves.value(), total});
  }
  return order;
}

Tensors unique(const Call& c) {
  const int axis = c.axis("dim");
  const Tensor x = c.has("dim") ? c.tensor() : c.tensor().flattened();
  const Order axis_first = concatenated(concatenated({axis}, axes_between(0, axis)), axes_between(axis + 1, x.rank()));
  const Tensor rows = x.permute(axis_first);
  Tensors results;
  if (c.named("consecutive")) {
    results = runs_of(c, rows);
  } else {
    const Index order{order_of_rows(c, rows).value(), rows.size(0)};
    results = runs_of(c, rows.take(0, order));
    results[1] = scatter_along(results[1].filled(0), 0, order, results[1], Copy);
  }
  results[0] = results[0].permute(inverse(axis_first));
  if (!c.has("dim")) results[1] = results[1].reshape(c.tensor().shape());
  // Whether a result that was not asked for is empty differs between the operators and devices.
  for (int i = 1; i < std::ssize(c.node.results); ++i) {
    if (c.shape(i) == Shape{0}) results[i] = c.full({0}, 0, DType::I64);
  }
  return results;
}

// Each position of `repeats`, as often as it says.
Tensor repeated_positions(const Call& c, Tensor repeats) {
  repeats = repeats.to(DType::I64);
  c.net.assert_all((repeats >= 0).value(), c.about("repeats must not be negative"), Fault::Index);
  const Tensor ends = repeats.scan(Add, 0);
  const Sym total = c.has("output_size") ? c.size("output_size") : c.read_size(last_total(ends));
  if (c.has("output_size")) {
    const std::string rule = c.about(text("the repeats must add up to the output_size {}", total));
    c.net.assert_all(eq(last_total(ends), total).value(), rule, Fault::Index);
  }
  const Tensor zeros = c.full({total + 1}, 0, DType::I64);
  return scatter_along(zeros, 0, clamped_index(ends, total + 1), ends.filled(1), Add).slice(0, 0, total).scan(Add, 0);
}

Tensor repeat_interleave(const Call& c) {
  const Tensor x = c.has("dim") ? c.tensor() : c.tensor().flattened();
  const int axis = c.axis("dim");
  if (c.is_tensor("repeats")) {
    const Tensor positions = repeated_positions(c, c.tensor("repeats").broadcast({x.size(axis)}));
    return x.take(axis, clamped_index(positions, x.size(axis)));
  }
  const Sym repeats = c.size("repeats");
  c.require(repeats >= 0, "repeats must not be negative");
  return x.view(replaced(x.shape(), axis, x.size(axis) * repeats),
                [&](const Coordinates& at) { return replaced(at, axis, at[axis] / repeats); });
}

Tensor count_bins(const Call& c) {
  const Tensor bins = c.operand(0, DType::I64);
  const Sym count = c.read_size(maximum(maximum(bins.reduce(Max, {0}), -1) + 1, c.size("minlength")));
  const Tensor weights = c.has("weights") ? c.operand("weights", c.dtype()) : c.full({}, 1, c.dtype());
  const Tensor zeros = c.full({count}, 0, c.dtype());
  return scatter_along(zeros, 0, c.checked(bins, zeros, 0), weights.broadcast(bins.shape()), Add);
}

Tensor histogram(const Call& c) {
  const Tensor x = c.tensor().flattened().to(is_float(c.dtype()) ? compute_type(c.dtype()) : DType::I64);
  const Sym bins = c.size("bins");
  Tensor low = c.operand("min", x.dtype());
  Tensor high = c.operand("max", x.dtype());
  if (c.real("min") == c.real("max")) {
    low = x.reduce(Min, {0});
    high = x.reduce(Max, {0});
    const Tensor is_finite = ~(is_nan(low) | is_infinite(low) | is_infinite(high));
    c.net.assert_all((is_finite | c.full({}, equal(x.count(), 0), DType::Bool)).value(),
                     c.about("the range must be finite"));
    const Tensor margin = eq(low, high).to(x.dtype());
    low = low - margin;
    high = high + margin;
  }
  const Index bin = clamped_index((x - low) * bins / (high - low), bins);
  return scatter_along(c.full({bins}, 0, DType::I64), 0, bin, c.full(x.shape(), 1, DType::I64), Add,
                       (x >= low) & (x <= high));
}

}  // namespace

Tensors coordinates_of_true(const Call& c, Tensor mask) {
  return unravel(positions_of_true(c, mask.flattened()), mask.shape());
}

void add_compaction(Table& table) {
  table.add("nonzero argwhere",
            [](const Call& c) { return as_rows(c, positions_of_true(c, c.operand(0, DType::Bool).flattened())); });
  table.add("nonzero_numpy where.default",
            [](const Call& c) { return coordinates_of_true(c, c.operand(0, DType::Bool).at_least_1d()); });
  table.add("nonzero_static", nonzero_static);
  table.add("_unique2 unique_dim unique_consecutive", unique);
  table.add("repeat_interleave.Tensor", [](const Call& c) { return repeated_positions(c, c.tensor()); });
  table.add("repeat_interleave.self_Tensor repeat_interleave.self_int", repeat_interleave);
  table.add("histc", histogram);
  table.add("bincount", count_bins);
}

}  // namespace kiln::ops
