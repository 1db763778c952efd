// Cheaper forms of the activation functions, for values that are about to be rounded to half precision.
#pragma once

#include "codegen/printer.h"

namespace kiln::cuda {

// Lets the printer use them, if this store rounds their error away.
void approximate_for(Printer& out, const Store& store);

}  // namespace kiln::cuda
