// Reading and writing at positions that tensors hold.
#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

using enum ScalarOp;

bool is_mask(Tensor index) { return index && (index.dtype() == DType::Bool || index.dtype() == DType::U8); }

// x[a, :, b]: the index tensors broadcast together. Their dimensions take the place of the indexed ones if those are
// adjacent, and otherwise come first.
class Selection {
 public:
  Selection(const Call& c, Tensor x, const Tensors& subscripts) {
    int axis = 0;
    for (const Tensor subscript : subscripts) {
      if (is_mask(subscript)) {
        for (const Tensor positions : coordinates_of_true(c, mask_at(c, subscript, x, axis))) {
          add(axis, {positions.value(), x.size(axis)});
          ++axis;
        }
        continue;
      }
      if (subscript) add(axis, c.checked(subscript, x, axis, true));
      ++axis;
    }
    if (indexed_.empty()) c.refuse("it has no index with a dimension");
    others_ = x.axes();
    std::erase_if(others_, [&](int other) { return contains(indexed_, other); });
    const Shape common = c.net.broadcast_shape(mapped(indices, std::mem_fn(&Index::values)));
    first_ = indexed_.back() - indexed_[0] + 1 == std::ssize(indexed_) ? indexed_[0] : 0;
    end_ = first_ + static_cast<int>(common.size());
    shape = permuted(x.shape(), others_);
    shape.insert(shape.begin() + first_, common.begin(), common.end());
    for (Index& index : indices) {
      index.values = x.with(index.values).placed(end_ - index.values->rank(), static_cast<int>(shape.size())).value();
    }
  }

  static Tensor mask_at(const Call& c, Tensor mask, Tensor x, int axis) {
    if (mask.rank() == 0) c.refuse("it has a mask with no dimensions");
    for (const int i : mask.axes()) {
      c.require(equal(mask.size(i), x.size(axis + i)),
                text("a mask of sizes [{}] must match the tensor's [{}]", join(mask.shape()), join(x.shape())));
    }
    return mask.to(DType::Bool);
  }

  Coordinates operator()(Coordinates at, const std::vector<Sym>& chosen) const {
    at.erase(at.begin() + first_, at.begin() + end_);
    return permuted(concatenated(at, chosen), inverse(concatenated(others_, indexed_)));
  }

  Shape shape;
  std::vector<Index> indices;

 private:
  void add(int axis, const Index& index) {
    indexed_.push_back(axis);
    indices.push_back(index);
  }

  Axes indexed_;
  Axes others_;
  int first_ = 0;
  int end_ = 0;
};

Tensor read_selection(const Call& c, Tensor x, const Tensors& subscripts) {
  const Selection selection(c, x, subscripts);
  return x.with(c.net.gather(x.value(), selection.shape, selection.indices, selection));
}

// x[:, mask] = values needs no count of the mask when the values are the same for each of its elements.
Tensor fill_masked(const Call& c, Tensor values) {
  const Tensor x = c.tensor();
  Tensors subscripts = c.tensors("indices");
  while (!subscripts.empty() && !subscripts.back()) subscripts.pop_back();
  const auto given = std::ranges::count_if(subscripts, [](Tensor index) { return static_cast<bool>(index); });
  if (given != 1 || !is_mask(subscripts.back())) return {};
  const int axis = static_cast<int>(subscripts.size()) - 1;
  const Tensor mask = Selection::mask_at(c, subscripts.back(), x, axis);
  const int trailing = x.rank() - axis - mask.rank();
  if (values.count(axes_between(0, values.rank() - trailing)) != 1) return {};
  values = values.trimmed_to(trailing);
  return where(mask.placed(axis, x.rank()), c.flag("accumulate") ? x + values : values, x);
}

Tensor index_put(const Call& c) {
  const Tensor x = c.tensor();
  const Tensor values = c.operand("values", x.dtype());
  if (const Tensor filled = fill_masked(c, values)) return filled;
  const Selection selection(c, x, c.tensors("indices"));
  const Tensor updates = values.trimmed_to(static_cast<int>(selection.shape.size())).broadcast(selection.shape);
  return x.with(
      c.net.scatter(x.value(), updates.value(), selection.indices, selection, c.flag("accumulate") ? Add : Copy));
}

// The index of a gather or a scatter, which may be smaller than the tensor in the other dimensions.
Index elementwise_index(const Call& c, Tensor x, int axis) {
  const Tensor index = c.tensor("index").at_least_1d();
  for (const int other : x.axes()) {
    c.require(other == axis ? 1 : index.size(other) <= x.size(other) | equal(index.count(), 0),
              text("in dimension {} the index's size {} must not exceed {}", other, index.size(other), x.size(other)));
  }
  return c.checked(index, x, axis);
}

Tensor gather(const Call& c) {
  if (c.tensor("index").count() == 0) return c.full(c.shape(), 0, c.dtype());
  const Tensor x = c.tensor().at_least_1d();
  return x.take_along(c.axis("dim"), elementwise_index(c, x, c.axis("dim")));
}

Tensor index_select(const Call& c) {
  const Tensor x = c.tensor().at_least_1d();
  return x.take(c.axis("dim"), c.checked(c.tensor("index").at_least_1d(), x, c.axis("dim")));
}

Tensor take(const Call& c) {
  const Tensor x = c.tensor().flattened();
  return x.take(0, c.checked(c.tensor("index"), x, 0, true));
}

// Scatters with the reduction that the operator's name or arguments give.
Tensor combine_into(const Call& c, Tensor x, const Index& index, Tensor updates) {
  const int axis = c.axis("dim");
  const std::string reduction = c.named("_add") ? "sum" : c.string("reduce");
  if (reduction.empty()) return scatter_along(x, axis, index, updates, Copy);
  ScalarOp combine = Add;
  if (reduction == "prod" || reduction == "multiply") combine = Mul;
  if (reduction == "amax" || reduction == "max") combine = Max;
  if (reduction == "amin" || reduction == "min") combine = Min;
  const bool includes_self = !c.has("include_self") || c.flag("include_self");
  if (!includes_self) {
    const Value identity = c.net.literal(identity_of(combine, x.dtype()), x.dtype(), updates.shape());
    x = scatter_along(x, axis, index, x.with(identity), Copy);
  }
  if (reduction != "mean") return scatter_along(x, axis, index, updates, combine);
  const Tensor ones = c.full(updates.shape(), 1, DType::I32);
  const Tensor hits = scatter_along(c.full(x.shape(), includes_self ? 1 : 0, DType::I32), axis, index, ones, Add);
  const Tensor total = scatter_along(x.widened(), axis, index, updates.widened(), Add);
  if (is_float(x.dtype())) return total / maximum(hits, 1).to(total.dtype());
  return floor_divide(total.to(DType::I64), maximum(hits, 1).to(DType::I64));
}

Tensor scatter(const Call& c) {
  if (c.tensor("index").count() == 0) return c.tensor();
  const Tensor x = c.tensor().at_least_1d();
  const Index index = elementwise_index(c, x, c.axis("dim"));
  const Shape& shape = index.values->shape;
  Tensor updates = c.element("src|value");
  for (const int axis : updates.axes()) {
    c.require(shape.at(axis) <= updates.size(axis), "the index must not be larger than the source");
    updates = updates.slice(axis, 0, shape[axis]);
  }
  return combine_into(c, x, index, updates.broadcast(shape));
}

// index_copy and its kin, whose index is a vector of whole slices.
Tensor scatter_slices(const Call& c) {
  const Tensor x = c.tensor().at_least_1d();
  const int axis = c.axis("dim");
  // With nothing to copy, PyTorch does not look at the indices.
  if (c.named("index_copy") && c.tensor("source").count() == 0) return x;
  Index index = c.checked(c.tensor("index").at_least_1d(), x, axis, c.named("index_fill"));
  Tensor updates = c.element("source|value");
  if (c.has("alpha") && c.number("alpha") != 1) updates = (updates.widened() * c.widened("alpha")).to(x.dtype());
  updates = updates.broadcast(replaced(x.shape(), axis, index.values->shape[0]));
  index.values = x.with(index.values).placed(axis, x.rank()).value();
  return combine_into(c, x, index, updates);
}

Tensor masked_scatter(const Call& c) {
  const Shape& shape = c.shape();
  const Tensor mask = c.operand("mask", DType::Bool).broadcast(shape).flattened();
  // The extra element is what the positions before the first true one read.
  const Tensor source = c.tensor("source").flattened().pad(0, 1, 0);
  const std::string rule = c.about("the mask asks for element {value}, counted from 1, which the source lacks");
  const Index taken = c.net.check_index(mask.to(DType::I64).scan(Add, 0).value(), source.size(0), false, rule);
  return where(mask.reshape(shape), source.take(0, taken).reshape(shape), c.tensor());
}

}  // namespace

Tensor scatter_along(Tensor base, int axis, const Index& index, Tensor updates, ScalarOp combine, Tensor mask) {
  const auto place = [&](const Coordinates& at, const std::vector<Sym>& chosen) {
    return replaced(at, axis, chosen[0]);
  };
  return base.with(base.net().scatter(base.value(), updates.value(), {index}, place, combine, mask.value()));
}

void add_indexing(Table& table) {
  table.add("index.Tensor _unsafe_index", [](const Call& c) { return read_selection(c, c.tensor(), c.tensors(1)); });
  table.add("masked_select", [](const Call& c) {
    const Shape shape = c.net.broadcast_shape({c.tensor().value(), c.tensor(1).value()});
    return read_selection(c, c.tensor().broadcast(shape).flattened(), {c.tensor(1).broadcast(shape).flattened()});
  });
  table.add("gather", gather);
  table.add("index_select", index_select);
  table.add("take", take);
  table.add("index_put _unsafe_index_put", index_put);
  table.add("scatter scatter_add scatter_reduce", scatter);
  table.add("index_copy index_add index_fill index_reduce", scatter_slices);
  table.add("masked_scatter", masked_scatter);
}

}  // namespace kiln::ops
