// Checks of the axes that the builder's callers name.
#pragma once

#include <algorithm>

#include "shape/shape.h"
#include "support/error.h"

namespace kiln {

inline int checked_axis(int axis, int rank) {
  if (axis < 0 || axis >= rank) fail(Fault::Input, "an axis must lie in [0, {}), and is {}", rank, axis);
  return axis;
}

inline void check_order(const Order& order, size_t rank) {
  if (std::ranges::is_permutation(order, row_major(rank))) return;
  fail(Fault::Input, "an order must name each of {} axes once, and is [{}]", rank, join(order));
}

}  // namespace kiln
