#include "convert/ops/tensor.h"

#include <numeric>

namespace kiln::ops {

using enum ScalarOp;

Axes axes_between(int begin, int end) {
  Axes axes(std::max(end - begin, 0));
  std::iota(axes.begin(), axes.end(), begin);
  return axes;
}

Tensor Tensor::constant(const Operand& number) const {
  if (number.tensor) return number.tensor;
  return with(number.integer ? net_->size(*number.integer, dtype()) : net_->literal(number.real, dtype()));
}

Tensor Tensor::filled(const Operand& number) const { return constant(number).broadcast(shape()); }

Tensor Tensor::positions(int axis) const {
  return with(net_->iota(shape(), [&](const Coordinates& at) { return at.at(wrapped(axis)); }));
}

Tensor Tensor::to(DType type) const { return with(net_->cast(value_, type)); }
Tensor Tensor::widened() const { return to(compute_type(dtype())); }

Tensor Tensor::view(const Shape& shape, const Builder::CoordinateMap& source, const Condition& valid) const {
  return with(net_->view(value_, shape, source, valid));
}

Tensor Tensor::reshape(const Shape& shape) const { return with(net_->reshape(value_, shape)); }
Tensor Tensor::flattened() const { return reshape({count()}); }
Tensor Tensor::at_least_1d() const { return rank() == 0 ? flattened() : *this; }
Tensor Tensor::broadcast(const Shape& shape) const { return with(net_->broadcast(value_, shape)); }

Tensor Tensor::placed(int first, int rank) const {
  Shape padded = concatenated(Shape(first, 1), shape());
  padded.resize(rank, 1);
  return view(padded, [&](const Coordinates& at) { return slice_of(at, first, first + shape().size()); });
}

Tensor Tensor::permute(const Order& order) const { return with(net_->permute(value_, order)); }

Tensor Tensor::transpose(int first, int second) const {
  return with(net_->transpose(value_, wrapped(first), wrapped(second)));
}

Tensor Tensor::unsqueeze(int axis) const { return with(net_->unsqueeze(value_, axis < 0 ? axis + rank() + 1 : axis)); }

Tensor Tensor::slice(int axis, Sym start, Sym length, Sym step) const {
  return with(net_->slice(value_, wrapped(axis), start, length, step));
}

Tensor Tensor::select(int axis, Sym position) const { return with(net_->select(value_, wrapped(axis), position)); }

Tensor Tensor::pad(int axis, Sym before, Sym after) const {
  const Shape none(rank(), 0);
  return with(net_->pad(value_, replaced(none, wrapped(axis), before), replaced(none, wrapped(axis), after)));
}

Tensor Tensor::flip(const Axes& axes) const {
  return view(shape(), [&](Coordinates at) {
    for (const int axis : axes) at[axis] = size(axis) - 1 - at[axis];
    return at;
  });
}

Tensor Tensor::take(int axis, const Index& index) const {
  const int after = axis + index.values->rank();
  const Shape result =
      concatenated(concatenated(slice_of(shape(), 0, axis), index.values->shape), slice_of(shape(), axis + 1, rank()));
  const Index aligned{with(index.values).placed(axis, static_cast<int>(result.size())).value(), index.bound};
  return with(net_->gather(value_, result, {aligned}, [&](const Coordinates& at, const std::vector<Sym>& chosen) {
    return concatenated(concatenated(slice_of(at, 0, axis), chosen), slice_of(at, after, at.size()));
  }));
}

Tensor Tensor::take_along(int axis, const Index& index) const {
  return with(net_->gather(
      value_, index.values->shape, {index},
      [&](const Coordinates& at, const std::vector<Sym>& chosen) { return replaced(at, wrapped(axis), chosen[0]); }));
}

Tensor Tensor::reduce(ScalarOp combine, const Axes& axes) const {
  return with(net_->reduce(combine, value_, axes, true));
}

Tensor Tensor::sum(const Axes& axes) const { return reduce(Add, axes); }
Tensor Tensor::mean(const Axes& axes) const { return sum(axes) / count(axes); }

Tensor Tensor::without(const Axes& axes) const {
  Axes kept = this->axes();
  std::erase_if(kept, [&](int axis) { return contains(axes, axis); });
  return view(permuted(shape(), kept), [&](const Coordinates& at) {
    Coordinates source(rank());
    for (size_t i = 0; i < kept.size(); ++i) source[kept[i]] = at[i];
    return source;
  });
}

Tensor Tensor::trimmed_to(int rank) const { return without(axes_between(0, this->rank() - rank)); }

Tensor Tensor::scan(ScalarOp combine, int axis) const { return with(net_->scan(combine, value_, wrapped(axis))); }

Tensor map(ScalarOp op, std::initializer_list<Operand> operands) {
  Tensor model;
  for (const Operand& operand : operands) model = operand.tensor ? operand.tensor : model;
  ensure(static_cast<bool>(model), "{} needs a tensor among its operands", op);
  return model.with(model.net().map(op, mapped(operands, [&](const Operand& x) { return model.constant(x).value(); })));
}

std::vector<Value> values_of(const Tensors& tensors) { return mapped(tensors, std::mem_fn(&Tensor::value)); }

Tensor concat(const Tensors& parts, int axis) {
  return parts.at(0).with(parts[0].net().concat(values_of(parts), axis));
}

Tensor operator-(Tensor x) { return map(Neg, {x}); }
Tensor operator~(Tensor x) { return map(Not, {x}); }
Tensor operator+(const Operand& a, const Operand& b) { return map(Add, {a, b}); }
Tensor operator-(const Operand& a, const Operand& b) { return map(Sub, {a, b}); }
Tensor operator*(const Operand& a, const Operand& b) { return map(Mul, {a, b}); }
Tensor operator/(const Operand& a, const Operand& b) { return map(Div, {a, b}); }
Tensor operator&(const Operand& a, const Operand& b) { return map(And, {a, b}); }
Tensor operator|(const Operand& a, const Operand& b) { return map(Or, {a, b}); }
Tensor operator<(const Operand& a, const Operand& b) { return map(Lt, {a, b}); }
Tensor operator<=(const Operand& a, const Operand& b) { return map(Le, {a, b}); }
Tensor operator>(const Operand& a, const Operand& b) { return b < a; }
Tensor operator>=(const Operand& a, const Operand& b) { return b <= a; }
Tensor eq(const Operand& a, const Operand& b) { return map(Eq, {a, b}); }
Tensor ne(const Operand& a, const Operand& b) { return map(Ne, {a, b}); }
Tensor minimum(const Operand& a, const Operand& b) { return map(Min, {a, b}); }
Tensor maximum(const Operand& a, const Operand& b) { return map(Max, {a, b}); }
Tensor clamp(Tensor x, const Operand& low, const Operand& high) { return minimum(maximum(x, low), high); }

Tensor where(Tensor condition, const Operand& if_true, const Operand& if_false) {
  return map(Select, {condition, if_true, if_false});
}

Tensor abs(Tensor x) { return x.dtype() == DType::Bool ? x : map(Abs, {x}); }
Tensor floor(Tensor x) { return map(Floor, {x}); }
Tensor sqrt(Tensor x) { return map(Sqrt, {x}); }
Tensor rsqrt(Tensor x) { return map(Rsqrt, {x}); }
Tensor exp(Tensor x) { return map(Exp, {x}); }
Tensor log(Tensor x) { return map(Log, {x}); }
Tensor log1p(Tensor x) { return map(Log1p, {x}); }
Tensor tanh(Tensor x) { return map(Tanh, {x}); }
Tensor sigmoid(Tensor x) { return 1 / (1 + exp(-x)); }
Tensor is_nan(Tensor x) { return is_float(x.dtype()) ? ne(x, x) : x.to(DType::Bool).filled(0); }
Tensor is_infinite(Tensor x) { return is_float(x.dtype()) ? eq(abs(x), kInfinity) : x.to(DType::Bool).filled(0); }

Tensor power(Tensor x, double exponent) {
  if (exponent == 0) return x.filled(1);
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (!is_float(x.dtype())) return map(Pow, {x, exponent});
  if (exponent == 0.5) return sqrt(x);
  if (exponent == -0.5) return rsqrt(x);
  return exponent == -1 || exponent == -2 ? 1 / power(x, -exponent) : map(Pow, {x, exponent});
}

Index clamped_index(Tensor positions, Sym bound) {
  positions.net().require(bound > 0 | equal(positions.count(), 0), "cannot read from a dimension of size 0");
  return {clamp(positions.to(DType::I64), 0, bound - 1).value(), bound};
}

}  // namespace kiln::ops
