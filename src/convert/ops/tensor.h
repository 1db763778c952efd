// A thin handle on a network value, so that converters read like the mathematics.
#pragma once

#include <limits>

#include "network/builder.h"
#include "support/containers.h"

namespace kiln::ops {

using Axes = std::vector<int>;
using Index = Builder::Index;
using Condition = std::function<Sym(const Coordinates&)>;
struct Operand;

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The axes from `begin` up to `end`.
Axes axes_between(int begin, int end);

template <class T>
std::vector<T> replaced(std::vector<T> items, int position, const std::type_identity_t<T>& item) {
  items.at(position) = item;
  return items;
}

// A negative axis counts from the last. A default-constructed tensor stands for None.
class Tensor {
 public:
  Tensor() = default;
  Tensor(Builder& net, Value value) : net_(&net), value_(value) {}
  explicit operator bool() const { return value_ != nullptr; }

  Builder& net() const { return *net_; }
  Value value() const { return value_; }
  DType dtype() const { return value_->dtype; }
  const Shape& shape() const { return value_->shape; }
  int rank() const { return value_->rank(); }
  Sym size(int axis) const { return shape().at(wrapped(axis)); }
  Sym count() const { return element_count(shape()); }
  Sym count(const Axes& axes) const { return element_count(permuted(shape(), axes)); }
  Axes axes() const { return axes_between(0, rank()); }

  // Another value of the same network.
  Tensor with(Value value) const { return {*net_, value}; }
  // A number as a 0-d tensor of this type.
  Tensor constant(const Operand& number) const;
  Tensor filled(const Operand& number) const;
  // Each element's int64 position along the axis.
  Tensor positions(int axis) const;
  Tensor to(DType type) const;
  // In the type that arithmetic happens in.
  Tensor widened() const;

  Tensor view(const Shape& shape, const Builder::CoordinateMap& source, const Condition& valid = {}) const;
  Tensor reshape(const Shape& shape) const;
  Tensor flattened() const;
  Tensor at_least_1d() const;
  Tensor broadcast(const Shape& shape) const;
  // Puts this tensor's axes at `first` and after, among `rank` axes of size 1.
  Tensor placed(int first, int rank) const;
  Tensor permute(const Order& order) const;
  Tensor transpose(int first, int second) const;
  Tensor unsqueeze(int axis) const;
  Tensor slice(int axis, Sym start, Sym length, Sym step = 1) const;
  Tensor select(int axis, Sym position) const;
  Tensor pad(int axis, Sym before, Sym after) const;
  Tensor flip(const Axes& axes) const;

  // The index's axes take the place of `axis`.
  Tensor take(int axis, const Index& index) const;
  // The result has the index's shape.
  Tensor take_along(int axis, const Index& index) const;

  // These keep the reduced axes, with size 1.
  Tensor reduce(ScalarOp combine, const Axes& axes) const;
  Tensor sum(const Axes& axes) const;
  Tensor mean(const Axes& axes) const;
  // Removes axes of size 1.
  Tensor without(const Axes& axes) const;
  // Removes leading axes, of size 1, until at most `rank` are left.
  Tensor trimmed_to(int rank) const;
  Tensor scan(ScalarOp combine, int axis) const;

 private:
  int wrapped(int axis) const { return axis < 0 ? axis + rank() : axis; }
  Builder* net_ = nullptr;
  Value value_ = nullptr;
};
using Tensors = std::vector<Tensor>;

// A tensor, or a number that takes the type of the tensor beside it.
struct Operand {
  // NOLINTBEGIN(google-explicit-constructor)
  Operand(Tensor tensor) : tensor(tensor) {}
  Operand(double real) : real(real) {}
  Operand(Sym integer) : integer(integer) {}
  Operand(std::integral auto integer) : integer(integer) {}
  // NOLINTEND(google-explicit-constructor)
  Tensor tensor;
  double real = 0;
  std::optional<Sym> integer;
};

Tensor map(ScalarOp op, std::initializer_list<Operand> operands);
Tensor concat(const Tensors& parts, int axis);
std::vector<Value> values_of(const Tensors& tensors);

Tensor operator-(Tensor x);
Tensor operator~(Tensor x);
Tensor operator+(const Operand& a, const Operand& b);
Tensor operator-(const Operand& a, const Operand& b);
Tensor operator*(const Operand& a, const Operand& b);
Tensor operator/(const Operand& a, const Operand& b);
Tensor operator&(const Operand& a, const Operand& b);
Tensor operator|(const Operand& a, const Operand& b);
Tensor operator<(const Operand& a, const Operand& b);
Tensor operator<=(const Operand& a, const Operand& b);
Tensor operator>(const Operand& a, const Operand& b);
Tensor operator>=(const Operand& a, const Operand& b);
Tensor eq(const Operand& a, const Operand& b);
Tensor ne(const Operand& a, const Operand& b);
Tensor minimum(const Operand& a, const Operand& b);
Tensor maximum(const Operand& a, const Operand& b);
Tensor clamp(Tensor x, const Operand& low, const Operand& high);
Tensor where(Tensor condition, const Operand& if_true, const Operand& if_false);

Tensor abs(Tensor x);
Tensor floor(Tensor x);
Tensor sqrt(Tensor x);
Tensor rsqrt(Tensor x);
Tensor exp(Tensor x);
Tensor log(Tensor x);
Tensor log1p(Tensor x);
Tensor tanh(Tensor x);
Tensor sigmoid(Tensor x);
Tensor is_nan(Tensor x);
Tensor is_infinite(Tensor x);
// Avoids the costly general power for the usual exponents.
Tensor power(Tensor x, double exponent);
// Limits positions to [0, bound), which makes them safe to index with.
Index clamped_index(Tensor positions, Sym bound);

}  // namespace kiln::ops
