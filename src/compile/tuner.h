// Settles a plan's trials by timing them on the device.
#pragma once

#include "compile/kernel_compiler.h"
#include "runtime/backend.h"

namespace kiln {

// Keeps each work's quickest variant on trial if it beats the one that would run without it, and removes the others
// with their kernels. Verdicts are kept in the kernel cache, so a problem is timed once on a machine.
void tune(plan::Plan& plan, const runtime::Backend& backend, const KernelCompiler& compiler, const Options& options);

}  // namespace kiln
