// Shapes, coordinates, and how a tensor's dimensions are laid out in memory.
#pragma once

#include "shape/sym.h"
#include "support/dtype.h"

namespace kiln {

using Shape = std::vector<Sym>;
using Coordinates = std::vector<Sym>;
// Dimensions from the outermost in memory to the innermost: {0, 2, 3, 1} is channels-last.
using Order = std::vector<int>;

struct TensorType {
  DType dtype = DType::F32;
  Shape shape;
  bool operator==(const TensorType&) const = default;
};

// A tensor that an engine takes or gives. It is dense in its order.
struct Port {
  std::string name;
  TensorType type;
  Order order;
  // For inputs: a parameter or buffer, whose address seldom changes between calls.
  bool stable = false;
};

// A condition on sizes that every call must meet.
struct Requirement {
  Sym condition;
  std::string reason;
};

Sym element_count(const Shape& shape);
// One Axis per dimension, numbered from `first_id`. A dimension of size 1 gets the constant 0.
Coordinates axes_of(const Shape& shape, int first_id = 0);
Order row_major(size_t rank);
Order inverse(const Order& order);
// The condition that the coordinates name an element of the shape.
Sym within(const Coordinates& coordinates, const Shape& shape);
Sym flatten(const Coordinates& coordinates, const Shape& shape);
Coordinates unflatten(Sym position, const Shape& shape);

std::string to_string(const TensorType& type);

}  // namespace kiln
