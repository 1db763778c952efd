// The builder believes a converter that coordinates and indices are in range. A file is not believed: what cannot be
// proved becomes a requirement of each call, or is clamped. Neither changes the results of a network that is right.
#pragma once

#include "network/builder.h"

namespace kiln::format {

// The operands are those of the primitive.
Value confined_view(Builder& net, const Shape& shape, op::View view, std::vector<Value> operands);
Value confined_scatter(Builder& net, op::Scatter scatter, std::vector<Value> operands);
Value confined_segment_reduce(Builder& net, ScalarOp combine, Value values, Value begin, Value end);
// Its elements may serve as indices.
Value confined_iota(Builder& net, const TensorType& type, Sym element);

}  // namespace kiln::format
