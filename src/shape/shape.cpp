#include "shape/shape.h"

#include <numeric>

#include "shape/polynomial.h"
#include "support/text.h"

namespace kiln {

Sym element_count(const Shape& shape) { return std::accumulate(shape.begin(), shape.end(), Sym(1), std::multiplies()); }

Coordinates axes_of(const Shape& shape, int first_id) {
  Coordinates axes;
  for (const Sym extent : shape) axes.push_back(Sym::axis(first_id++, extent));
  return axes;
}

Order row_major(size_t rank) {
  Order order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Order inverse(const Order& order) {
  Order positions(order.size());
  for (int position = 0; position < std::ssize(order); ++position) positions[order[position]] = position;
  return positions;
}

Sym within(const Coordinates& coordinates, const Shape& shape) {
  Sym condition = 1;
  for (size_t i = 0; i < shape.size(); ++i) condition = condition & coordinates[i] >= 0 & coordinates[i] < shape[i];
  return condition;
}

Sym flatten(const Coordinates& coordinates, const Shape& shape) {
  Sym position = 0;
  for (size_t i = 0; i < shape.size(); ++i) position = position * shape[i] + coordinates[i];
  return polynomial::recombine(position);
}

Coordinates unflatten(Sym position, const Shape& shape) {
  Coordinates coordinates(shape.size());
  // The outermost dimension that is not 1 takes what is left, and needs no remainder.
  size_t outermost = 0;
  while (outermost + 1 < shape.size() && shape[outermost] == 1) ++outermost;
  for (size_t i = shape.size(); i-- > outermost;) {
    coordinates[i] = i == outermost && shape[i] != 1 ? position : position % shape[i];
    position = position / shape[i];
  }
  return coordinates;
}

std::string to_string(const TensorType& type) { return text("{}[{}]", type.dtype, join(type.shape)); }

}  // namespace kiln
