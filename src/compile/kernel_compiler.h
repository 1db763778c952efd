// From kernel source to binaries.
#pragma once

#include <functional>
#include <span>

#include "compile/options.h"
#include "plan/plan.h"

namespace kiln {

struct KernelCompiler {
  // All that decides the binary beside the source: the compiler's version, its flags and the processor.
  std::string identity;
  std::function<std::string(const plan::Kernel&)> compile;
  // How many kernels may share one run of the compiler, and so one binary. Their names must then differ.
  size_t most_together = 1;
};

// The system's C++ compiler ($CXX, or c++), making a shared library with these flags.
KernelCompiler host_compiler(const std::vector<std::string>& flags);
// The host compiler, tuned for this processor.
KernelCompiler cpu_compiler();
// NVRTC, or the simulator that stands in for it. It needs no GPU.
KernelCompiler cuda_compiler(int architecture, const std::string& simulator = "");

// The text that many kernels share, before a generated kernel's own.
std::string_view library_of(const plan::Kernel& kernel);
// Those of the plan and of its inner plans.
std::vector<plan::Kernel*> kernels_of(plan::Plan& plan);
// Fills in the missing binaries: each distinct source once, in parallel, through the disk cache.
void compile_kernels(std::span<plan::Kernel* const> kernels, const KernelCompiler& compiler,
                     const Options& options = {});

}  // namespace kiln
