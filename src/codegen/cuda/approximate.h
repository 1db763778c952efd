// Cheaper forms of the activation functions, for values that are about to be rounded to half precision.
#pragma once

#include "codegen/printer.h"

namespace kiln::cuda {

// Lets the printer use them, if this store rounds their error away, or quantization has made a larger one.
void approximate_for(Printer& out, const Store& store, bool is_quantized = false);

}  // namespace kiln::cuda
