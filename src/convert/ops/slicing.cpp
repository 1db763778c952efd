// Parts of a tensor at positions that sizes decide: reading them, writing them, and joining tensors.
#include <numeric>

#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

// Where each element of a part lies in its tensor.
struct Part {
  Shape shape;
  Builder::CoordinateMap place;
};

Sym from_end_if_negative(Sym position, Sym extent) { return position + (position < 0) * extent; }

// A slice's start or end as Python reads it.
Sym slice_limit(Sym position, Sym extent) {
  if (always(position >= 0)) return min(position, extent);
  if (always(position < 0)) return max(position, -extent) + extent;
  return max(min(from_end_if_negative(position, extent), extent), 0);
}

// Export's length is the plainer expression, but it may rest on the assumption that every size is 2 or more.
Sym slice_length(const Call& c, Sym exact, Sym recorded) {
  if (contains(c.node.new_sizes, recorded)) return exact;
  c.require(equal(recorded, exact), text("the program was exported for a slice of length {}", recorded));
  return recorded;
}

Part slice_part(const Call& c, const Shape& recorded) {
  const int axis = c.axis("dim");
  const Sym extent = c.tensor().size(axis);
  const Sym step = c.size("step");
  const Sym start = c.has("start") ? slice_limit(c.size("start"), extent) : 0;
  const Sym end = c.has("end") ? slice_limit(c.size("end"), extent) : extent;
  c.require(step > 0, "a slice's step must be positive");
  const Sym length = slice_length(c, (max(end - start, 0) - 1) / step + 1, recorded.at(axis));
  return {replaced(c.tensor().shape(), axis, length),
          [=](const Coordinates& at) { return replaced(at, axis, start + at[axis] * step); }};
}

Part select_part(const Call& c) {
  const int axis = c.axis("dim");
  Shape shape = c.tensor().shape();
  const Sym position = from_end_if_negative(c.size("index"), shape.at(axis));
  c.require(position >= 0 & position < shape[axis],
            text("index {} is out of range for dimension {} of size {}", c.size("index"), axis, shape[axis]));
  shape.erase(shape.begin() + axis);
  return {shape, [=](Coordinates at) {
            at.insert(at.begin() + axis, position);
            return at;
          }};
}

Part diagonal_part(const Call& c) {
  const Tensor x = c.tensor();
  const int rows = c.axis("dim1");
  const int columns = c.axis("dim2");
  const Sym first_row = max(-c.size("offset"), 0);
  const Sym first_column = max(c.size("offset"), 0);
  Axes others = x.axes();
  std::erase_if(others, [&](int axis) { return axis == rows || axis == columns; });
  const Sym length = max(min(x.size(rows) - first_row, x.size(columns) - first_column), 0);
  return {concatenated(permuted(x.shape(), others), {length}), [=](const Coordinates& at) {
            const Coordinates moved =
                concatenated(slice_of(at, 0, others.size()), {first_row + at.back(), first_column + at.back()});
            return permuted(moved, inverse(concatenated(others, {rows, columns})));
          }};
}

// as_strided names positions in memory, which are elements of the tensor only if that is dense.
Part strided_part(const Call& c) {
  const aten::TensorMeta meta = c.conversion.meta_of(std::get<aten::TensorRef>(c.argument(0).value));
  const Order order = order_of(meta);
  const Shape stored = permuted(meta.type.shape, order);
  for (int i = 0; i < std::ssize(order); ++i) {
    const Sym dense = equal(meta.strides[order[i]], element_count(slice_of(stored, i + 1, stored.size())));
    if (stored[i] == 1) continue;
    if (dense.hint() == 0) c.refuse("its tensor is not dense in memory");
    c.require(dense, "the tensor must be dense in memory");
  }
  const Sym first = c.has("storage_offset") ? c.size("storage_offset") - meta.storage_offset : 0;
  const auto position = [first, strides = c.sizes("stride")](const Coordinates& at) {
    return std::inner_product(at.begin(), at.end(), strides.begin(), first);
  };
  const Shape shape = c.sizes("size");
  const Sym last = position(mapped(shape, [](Sym extent) { return extent - 1; }));
  const Sym inside = (first >= 0 & last < element_count(stored)) | equal(element_count(shape), 0);
  if (inside.hint() == 0) c.refuse("it reaches memory outside its tensor");
  c.require(inside, "the view must stay inside its tensor");
  return {shape, [=](const Coordinates& at) { return permuted(unflatten(position(at), stored), inverse(order)); }};
}

Tensor read(const Call& c, const Part& part) { return c.tensor().view(part.shape, part.place); }

Tensor write(const Call& c, const Part& part) {
  const Tensor updates = c.operand("src", c.dtype()).broadcast(part.shape);
  if (part.shape == c.tensor().shape() && part.place(axes_of(part.shape)) == axes_of(part.shape)) return updates;
  return c.tensor_of(c.net.scatter(c.tensor().value(), updates.value(), {},
                                   [&](const Coordinates& at, const std::vector<Sym>&) { return part.place(at); }));
}

Tensor narrow(const Call& c) {
  const int axis = c.axis("dim");
  const Sym extent = c.tensor().size(axis);
  const Sym start = from_end_if_negative(c.size("start"), extent);
  const Sym length = c.size("length");
  c.require(start >= 0 & length >= 0 & start + length <= extent,
            text("{} elements from {} must fit in a dimension of size {}", length, start, extent));
  return c.tensor().slice(axis, start, length);
}

Tensors split_up(const Call& c) {
  const int axis = c.axis("dim");
  Tensors parts;
  Sym start = 0;
  for (int i = 0; i < std::ssize(c.node.results); ++i) {
    const Sym length = c.shape(i).at(axis);
    c.require(length >= 0, text("part {} has the size {}, which must not be negative", i, length));
    parts.push_back(c.tensor().slice(axis, start, length));
    start = start + length;
  }
  const Sym extent = c.tensor().size(axis);
  c.require(equal(start, extent), text("the sizes of the parts add up to {}, and must give {}", start, extent));
  return parts;
}

Tensors unbind(const Call& c) {
  const int axis = c.axis("dim");
  const int count = static_cast<int>(c.node.results.size());
  c.require(equal(c.tensor().size(axis), count), text("the program was exported for {} slices", count));
  return mapped(axes_between(0, count), [&](int position) { return c.tensor().select(axis, position); });
}

Tensor join(const Call& c) {
  const int rank = static_cast<int>(c.shape().size());
  const int axis = c.axis("dim", rank);
  Tensors parts;
  for (const Tensor part : c.tensors(0)) {
    const Tensor aligned = c.named("stack") ? part.unsqueeze(axis) : part;
    // An empty vector may stand among tensors of any rank.
    if (aligned.rank() == rank) parts.push_back(aligned.to(c.dtype()));
  }
  return concat(parts, axis);
}

}  // namespace

void add_slicing(Table& table) {
  table.add("slice slice_copy", [](const Call& c) { return read(c, slice_part(c, c.shape())); });
  table.add("select select_copy", [](const Call& c) { return read(c, select_part(c)); });
  table.add("diagonal diagonal_copy", [](const Call& c) { return read(c, diagonal_part(c)); });
  table.add("as_strided as_strided_copy", [](const Call& c) { return read(c, strided_part(c)); });
  table.add("as_strided_scatter", [](const Call& c) { return write(c, strided_part(c)); });
  table.add("slice_scatter", [](const Call& c) { return write(c, slice_part(c, c.tensor("src").shape())); });
  table.add("select_scatter", [](const Call& c) { return write(c, select_part(c)); });
  table.add("diagonal_scatter", [](const Call& c) { return write(c, diagonal_part(c)); });
  table.add("narrow.default narrow_copy", narrow);
  table.add("split split_copy split_with_sizes split_with_sizes_copy unsafe_split chunk unsafe_chunk", split_up);
  table.add("unbind unbind_copy", unbind);
  table.add("cat concat concatenate stack prims::cat", join);
}

}  // namespace kiln::ops
