#pragma once

#include <string>

#include "support/dtype.h"

namespace kiln::cuda {

// wgmma names every register of its result, so each width needs text of its own. This defines, for 64 rows:
//   multiply_tile(sums, a, b, adds)      both operands in shared memory, along the depth;
//   multiply_fragment(sums, a, b, adds)  a in registers, and b in shared memory: halves along the columns, or TF32.
std::string wgmma_functions(DType type, int columns);

}  // namespace kiln::cuda
