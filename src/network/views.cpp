// The builder's index maps.
#include "network/axes.h"
#include "network/builder.h"
#include "support/containers.h"

namespace kiln {

Value Builder::view(Value x, const Shape& shape, const CoordinateMap& source,
                    const std::function<Sym(const Coordinates&)>& valid) {
  const Coordinates axes = axes_of(shape);
  return add(op::View{source(axes), valid ? valid(axes) : 1}, x->dtype, shape, {x});
}

// Export may spell one size in two ways, with a guard that they agree.
Value Builder::conform(Value x, const Shape& shape) {
  if (x->shape == shape) return x;
  const std::string reason = text("the sizes [{}] and [{}] must agree", join(x->shape), join(shape));
  require(x->shape.size() == shape.size(), reason);
  for (size_t i = 0; i < shape.size(); ++i) require(equal(x->shape[i], shape[i]), reason);
  return view(x, shape, [](const Coordinates& at) { return at; });
}

Value Builder::reshape(Value x, const Shape& shape) {
  if (x->shape == shape) return x;
  require(equal(element_count(x->shape), element_count(shape)),
          text("cannot reshape [{}] to [{}]", join(x->shape), join(shape)));
  return view(x, shape, [&](const Coordinates& at) { return unflatten(flatten(at, shape), x->shape); });
}

Value Builder::permute(Value x, const Order& order) {
  check_order(order, x->rank());
  return view(x, permuted(x->shape, order), [&](const Coordinates& at) { return permuted(at, inverse(order)); });
}

Value Builder::transpose(Value x, int first, int second) {
  Order order = row_major(x->rank());
  std::swap(order[checked_axis(first, x->rank())], order[checked_axis(second, x->rank())]);
  return permute(x, order);
}

Value Builder::broadcast(Value x, const Shape& shape) {
  if (x->shape == shape) return x;
  if (x->shape.size() > shape.size()) fail(Fault::Input, "cannot broadcast {} to [{}]", x->type(), join(shape));
  const size_t added = shape.size() - x->shape.size();
  Shape agreed = x->shape;
  for (size_t i = 0; i < agreed.size(); ++i) {
    if (agreed[i] != 1) agreed[i] = shape[added + i];
  }
  return view(conform(x, agreed), shape, [&](const Coordinates& at) {
    Coordinates source;
    for (size_t i = 0; i < agreed.size(); ++i) source.push_back(agreed[i] == 1 ? Sym(0) : at[added + i]);
    return source;
  });
}

Shape Builder::broadcast_shape(const std::vector<Value>& operands) {
  Shape shape;
  for (const Value operand : operands) {
    if (operand->shape.size() > shape.size()) shape.insert(shape.begin(), operand->shape.size() - shape.size(), 1);
    auto extent = shape.end() - operand->rank();
    for (const Sym own : operand->shape) {
      if (*extent == 1) *extent = own;
      ++extent;
    }
  }
  return shape;
}

Value Builder::unsqueeze(Value x, int axis) {
  Shape shape = x->shape;
  shape.insert(shape.begin() + checked_axis(axis, x->rank() + 1), 1);
  return view(x, shape, [&](Coordinates at) {
    at.erase(at.begin() + axis);
    return at;
  });
}

Value Builder::slice(Value x, int axis, Sym start, Sym length, Sym step) {
  Shape shape = x->shape;
  shape[checked_axis(axis, x->rank())] = length;
  return view(x, shape, [&](Coordinates at) {
    at[axis] = start + at[axis] * step;
    return at;
  });
}

Value Builder::select(Value x, int axis, Sym position) {
  Shape shape = x->shape;
  const Sym extent = shape[checked_axis(axis, x->rank())];
  require(position >= 0 & position < extent,
          text("index {} is out of range for dimension {} of size {}", position, axis, extent));
  shape.erase(shape.begin() + axis);
  return view(x, shape, [&](Coordinates at) {
    at.insert(at.begin() + axis, position);
    return at;
  });
}

Value Builder::pad(Value x, const std::vector<Sym>& before, const std::vector<Sym>& after, Scalar fill) {
  Shape shape;
  for (int i = 0; i < x->rank(); ++i) {
    shape.push_back(before.at(i) + x->shape[i] + after.at(i));
    require(shape[i] >= 0, text("padding by {} and {} leaves a negative size", before[i], after[i]));
  }
  const auto source = [&](Coordinates at) {
    for (int i = 0; i < x->rank(); ++i) at[i] = at[i] - before[i];
    return at;
  };
  const auto inside = [&](const Coordinates& at) { return within(source(at), x->shape); };
  const Value padded = view(x, shape, source, inside);
  if (fill == Scalar{}) return padded;
  return map(ScalarOp::Select, {iota(shape, inside, DType::Bool), padded, literal(fill, x->dtype)});
}

Value Builder::concat(std::vector<Value> parts, int axis) {
  Shape shape = parts.at(0)->shape;
  Sym total = 0;
  for (Value& part : parts) {
    const Sym length = part->shape[checked_axis(axis, part->rank())];
    shape.at(axis) = length;
    part = conform(part, shape);
    total = total + shape[axis];
  }
  shape[axis] = total;
  const DType type = parts[0]->dtype;
  std::erase_if(parts, [&](Value part) { return part->shape[axis] == 0; });
  if (parts.size() < 2) return parts.empty() ? literal(Scalar{}, type, shape) : parts[0];
  return add(op::Concat{axis}, type, shape, std::move(parts));
}

}  // namespace kiln
