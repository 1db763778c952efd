// The description of an input on the command line, in torchtrtc's form:
//
//   spec  = (shape | "[" shape ";" shape ";" shape "]") ["@" type] ["%" layout]
//   shape = "(" [size {"," size} [","]] ")"
#pragma once

#include <string_view>
#include <vector>

#include "support/dtype.h"

namespace kiln {

struct InputSpec {
  std::vector<int64_t> min_shape, opt_shape, max_shape;
  std::optional<DType> dtype;
  bool channels_last = false;
};

// Fails with Fault::Input, and says where. Spaces may stand between any two parts.
InputSpec parse_input_spec(std::string_view spec);
// One of torchtrtc's names for a type, or of PyTorch's.
DType parse_type_name(std::string_view name);

}  // namespace kiln
