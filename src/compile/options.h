#pragma once

#include <string>
#include <vector>

#include "support/device.h"

namespace kiln {

// Every setting of a compile, defined here alone.
struct Options {
  Device device;
  // Whether float32 products may use TF32. The Python package derives both from PyTorch's switches and disable_tf32.
  bool matmul_tf32 = false;
  bool convolution_tf32 = false;
  // A call returns without waiting for its index checks, and a failure is raised by check_errors() or the next call.
  bool defer_input_checks = false;
  // Emits the kernels of an older GPU (80 has no Hopper instruction). 0 means the device's own.
  int gpu_architecture = 0;
  // From 0 to 5. Below 3, fewer kernels are built. From 3 up, more and more products are timed at their usual sizes.
  int optimization_level = 3;
  // The most scratch memory that a call into cuBLASLt or cuDNN may use, in bytes. 0 means 32 MiB and 512 MiB.
  int64_t workspace_size = 0;
  // The names of optional passes that do not run. Any other name, which an old file may hold, has no effect.
  std::vector<std::string> disabled_passes;

  // The fewest operators that earn an engine, where part of a program stays in PyTorch.
  int min_block_size = 1;
  // Treats every converter as able to take dynamic sizes.
  bool assume_dynamic_shape_support = false;

  // The kernel cache: its folder (empty for the user's own), its bound in bytes, and whether it is written and read.
  std::string engine_cache_dir;
  int64_t engine_cache_size = int64_t{1} << 30;
  bool cache_built_engines = true;
  bool reuse_cached_engines = true;

  // For tests: a library that stands in for the CUDA driver, so that GPU kernels run on tensors in host memory.
  std::string simulator;
  // For tests: one poisoned allocation for each buffer, so that sanitizers see overruns.
  bool separate_buffers = false;
};

}  // namespace kiln
