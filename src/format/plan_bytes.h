// Compiled plans as bytes. They are a cache, which only the build that wrote them can read.
#pragma once

#include "compile/compile.h"

namespace kiln::format {

// Equal only where one build of Kiln would make the same plans for the same kind of GPU. It is empty for the CPU,
// whose kernels are host code and so are never saved.
std::string plan_key(const Options& options);

// Kernels keep their binaries, and lose their sources.
std::string write_plans(const Plans& plans);
Plans read_plans(std::string_view bytes);

}  // namespace kiln::format
