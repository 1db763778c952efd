// The builder believes a converter that coordinates and indices are in range. A file is not believed: what cannot be
// proved becomes a requirement of each call, or is clamped. Neither changes the results of a network that is right.
#pragma once

#include "network/builder.h"

namespace kiln::format {

// The operands are those of the primitive.
Value confined_view(Builder& net, const Shape& shape, op::View view, std::vector<Value> operands);
Value confined_scatter(Builder& net, op::Scatter scatter, std::vector<Value> operands);
Value confined_segment_reduce(Builder& net, ScalarOp combine, Value values, Value begin, Value end);

// Raises if the expression has a loop variable that is not one of the shape's, or reads more index tensors than these.
void expect_variables(Sym expression, const Shape& shape, size_t indices = 0);

}  // namespace kiln::format
