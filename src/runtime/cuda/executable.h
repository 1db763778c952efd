#pragma once

#include "runtime/cuda/gpu.h"
#include "runtime/executor.h"

namespace kiln::runtime::cuda {

// An engine's kernels, loaded on its GPU.
struct GpuExecutable final : Executable {
  GpuExecutable(Parts from, const Gpu& on);
  std::unique_ptr<Executor> create_executor() const override;

  const Gpu& gpu;
  std::vector<Owned<CUmodule>> modules;
  std::vector<CUfunction> kernels;  // As in Program::kernels.
  CUfunction copy_kernel;           // Takes a StridedCopy.
  CUfunction clock_kernel;          // Writes the time in nanoseconds to the int64 that it is given.

 private:
  CUfunction load(const plan::Kernel& kernel);
};

}  // namespace kiln::runtime::cuda
