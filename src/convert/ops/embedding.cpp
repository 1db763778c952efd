// Embedding tables and bags.
#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

using enum ScalarOp;
enum class Mode : uint8_t { Sum, Mean, Max };

Tensor look_up(const Call& c) {
  const Tensor table = c.tensor("weight");
  const std::string rule = c.about("index {value} is out of range for a table of {bound} rows");
  return table.take(0, c.net.check_index(c.tensor("indices").value(), table.size(0), false, rule));
}

// Ranges of positions in the list of indices.
struct Bags {
  Tensor begin;
  Tensor length;

  Tensor reduce(ScalarOp combine, Tensor rows) const {
    return rows.with(rows.net().segment_reduce(combine, rows.value(), begin.value(), (begin + length).value()));
  }
};

Bags checked_bags(const Call& c, Sym total) {
  const auto at_most_total = [&](Tensor x, const std::string& rule) {
    return x.with(c.net.check_index(x.value(), total + 1, false, c.about(rule)).values);
  };
  const Tensor offsets =
      at_most_total(c.tensor("offsets"), "offset {value} is outside the indices, and must be in [0, {bound})");
  const bool closed = c.flag("include_last_offset");
  const Sym count = offsets.size(0) - (closed ? 1 : 0);
  c.require(count >= 0, "include_last_offset needs at least one offset");
  const Tensor bag = c.arange(count);
  const Tensor begin = offsets.slice(0, 0, count);
  const Tensor end = closed ? offsets.slice(0, 1, count) : where(bag < count - 1, offsets.pad(0, -1, 1), total);
  // One check serves both rules: a first offset other than 0 shows as the step back to 0.
  const Tensor step = where(eq(bag, 0) & (begin > 0), -begin, end - begin);
  return {begin, at_most_total(step, "offsets must start at 0 and never decrease, but are off by {value}")};
}

// The bag that each position of the indices belongs to.
Tensor bag_of_each(const Call& c, const Bags& bags, Sym total) {
  const Tensor zeros = c.full({total + 1}, 0, DType::I64);
  const Tensor starts = scatter_along(zeros, 0, {bags.begin.value(), total + 1}, bags.begin.filled(1), Add);
  return starts.scan(Add, 0).slice(0, 0, total) - 1;
}

// For each bag and column, the table row that first gives the maximum.
Tensor rows_of_maxima(const Call& c, const Bags& bags, Tensor rows, Tensor largest, Tensor counted) {
  const Sym total = rows.size(0);
  const Tensor wins = counted & eq(rows, largest.take(0, clamped_index(bag_of_each(c, bags, total), largest.size(0))));
  const Tensor first = bags.reduce(Min, where(wins, rows.positions(0), total));
  return c.tensor("indices").pad(0, 0, 1).take(0, clamped_index(first, total + 1));
}

Tensors embedding_bag(const Call& c) {
  const Tensor indices = c.operand("indices", DType::I64);
  if (indices.rank() != 1) c.refuse("with offsets, the indices of a bag must be a vector");
  const auto mode = static_cast<Mode>(c.integer("mode"));
  const Bags bags = checked_bags(c, indices.size(0));
  Tensor rows = look_up(c);
  if (const Tensor weights = c.widened("per_sample_weights")) rows = rows.widened() * weights.unsqueeze(1);

  // The public operator counts a negative padding_idx from the end. To the internal ones it means none.
  const bool is_public = c.named("aten.embedding_bag");
  Tensor counted = c.full({1, 1}, 1, DType::Bool);
  Tensor sizes = bags.length;
  if (const int64_t padding = c.integer("padding_idx"); c.has("padding_idx") && (is_public || padding >= 0)) {
    const Tensor kept = ne(indices, padding < 0 ? c.tensor("weight").size(0) + padding : padding);
    counted = kept.unsqueeze(1);
    sizes = bags.reduce(Add, kept.to(DType::I64));
    rows = where(counted, rows, mode == Mode::Max ? -kInfinity : 0.0);
  }

  Tensors results(4);
  if (mode == Mode::Sum) results[0] = bags.reduce(Add, rows);
  if (mode == Mode::Mean) {
    results[0] = bags.reduce(Add, rows.widened()) / maximum(sizes, 1).to(compute_type(c.dtype())).unsqueeze(1);
  }
  if (mode == Mode::Max) results[0] = where((sizes > 0).unsqueeze(1), bags.reduce(Max, rows), 0);

  // The other results serve the backward pass, and their sizes differ between PyTorch's devices.
  const auto fitted = [&](Tensor x, int result) { return x.pad(0, 0, c.shape(result).at(0) - x.size(0)); };
  if (c.used(1)) results[1] = fitted(bag_of_each(c, bags, indices.size(0)), 1);
  if (c.used(2)) results[2] = fitted(sizes, 2);
  if (c.used(3) && mode != Mode::Max) results[3] = c.full(c.shape(3), 0, c.dtype(3));
  if (c.used(3) && mode == Mode::Max) results[3] = rows_of_maxima(c, bags, rows, results[0], counted);
  return results;
}

Tensor one_hot(const Call& c) {
  const Tensor labels = c.operand(0, DType::I64);
  const Sym classes =
      c.size(1) == -1 ? c.read_size(maximum(labels.reduce(Max, labels.axes()), 0) + 1) : c.size("num_classes");
  const std::string rule = c.about("class {value} is out of range for {bound} classes");
  return eq(labels.with(c.net.check_index(labels.value(), classes, false, rule).values).unsqueeze(-1),
            c.arange(classes));
}

}  // namespace

void add_embeddings(Table& table) {
  table.add("embedding", look_up);
  table.add("embedding_bag _embedding_bag _embedding_bag_forward_only", embedding_bag);
  table.add("one_hot", one_hot);
}

}  // namespace kiln::ops
