// Sorting, order statistics and searching. Equal elements always keep their order.
#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

using enum ScalarOp;

Tensors sort(const Call& c) {
  const Tensor x = c.tensor().at_least_1d();
  return sorted(x, c.axis("dim"), c.flag("descending"), x.size(c.axis("dim")));
}

Tensors top_k(const Call& c) {
  const Tensor x = c.tensor().at_least_1d();
  const Sym extent = x.size(c.axis("dim"));
  const Sym k = c.size("k");
  c.require(k >= 0 & k <= extent, text("k = {} is out of range for a dimension of size {}", k, extent));
  return sorted(x, c.axis("dim"), c.flag("largest"), k);
}

Tensors with_kept_axis(const Call& c, const Tensors& results, int axis) {
  return mapped(results, [&](Tensor x) { return c.flag("keepdim") ? x : x.without({axis}); });
}

Tensors kth_value(const Call& c) {
  const Tensor x = c.tensor().at_least_1d();
  const int axis = c.axis("dim");
  const Sym k = c.size("k");
  c.require(k >= 1 & k <= x.size(axis), text("k = {} is out of range for a dimension of size {}", k, x.size(axis)));
  const auto last = [&](Tensor first_k) { return first_k.slice(axis, k - 1, 1); };
  return with_kept_axis(c, mapped(sorted(x, axis, false, k), last), axis);
}

// The lower of two middle elements. NaNs sort last: median gives the first of them, and nanmedian leaves them out.
Tensors median(const Call& c) {
  const Tensor x = c.has("dim") ? c.tensor().at_least_1d() : c.tensor().flattened();
  const int axis = c.axis("dim");
  const Sym extent = x.size(axis);
  if (extent == 0 && !c.has("dim")) return {x.constant(std::numeric_limits<double>::quiet_NaN())};
  const Tensor numbers = (~is_nan(x)).to(DType::I64).sum({axis});
  const Tensor middle = (numbers - 1) / 2;
  const Index place = clamped_index(c.named("nanmedian") ? middle : where(numbers < extent, numbers, middle), extent);
  const auto at_place = [&](Tensor ordered) { return ordered.take_along(axis, place); };
  return with_kept_axis(c, mapped(sorted(x, axis, false, extent), at_place), axis);
}

// A binary search, unrolled for the longest sequence that the sizes allow. It probes the elements that PyTorch does,
// since a NaN at the end of the sequence misleads any search that meets it.
Tensor insertion_points(Tensor sequence, Tensor values, bool after_equal) {
  const Sym length = sequence.size(-1);
  const int64_t longest = std::min<int64_t>(length.range().hi, INT32_MAX);
  sequence.net().require(length <= longest, "a searched dimension holds fewer than 2^31 elements");
  const Tensor padded = sequence.pad(-1, 0, 1);
  Tensor low = values.to(DType::I64).filled(0);
  Tensor high = low.filled(length);
  for (int64_t left = longest; left > 0; left /= 2) {
    const Tensor middle = map(Shr, {low + high, 1});
    const Index probe{middle.value(), length + 1};
    const Tensor element = sequence.rank() == 1 ? padded.take(0, probe) : padded.take_along(-1, probe);
    const Tensor lies_before = after_equal ? element > values : element >= values;
    low = where(lies_before, low, minimum(middle + 1, high));
    high = where(lies_before, middle, high);
  }
  return low;
}

}  // namespace

Tensors sorted(Tensor x, int axis, bool descending, Sym count) {
  const auto [keys, positions] = x.net().sort(x.value(), axis, descending, count);
  return {x.with(keys), x.with(positions)};
}

void add_sorting(Table& table) {
  table.add("sort", sort);
  table.add("argsort", [](const Call& c) { return sort(c)[1]; });
  table.add("topk", top_k);
  table.add("kthvalue", kth_value);
  table.add("median nanmedian", median);
  table.add("searchsorted bucketize", [](const Call& c) {
    const DType type = c.common_type("sorted_sequence|boundaries", "self");
    Tensor sequence = c.operand("sorted_sequence|boundaries", type);
    if (c.has("sorter"))
      sequence = sequence.take_along(-1, c.checked(c.tensor("sorter"), sequence, sequence.rank() - 1));
    return insertion_points(sequence, c.operand("self", type), c.flag("right") || c.string("side") == "right");
  });
}

}  // namespace kiln::ops
