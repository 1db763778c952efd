#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "support/device.h"
#include "support/dtype.h"

namespace kiln {

inline constexpr int kDefaultLevel = 3;
inline constexpr int kHighestLevel = 5;

// The machine that a plan is built for.
struct Target {
  Device device;
  int processors = 1;  // Threads on the CPU, multiprocessors on a GPU.

  int architecture = 0;  // 80, 89, 90, 120
  int shared_bytes = 0;  // The most that one block may ask for.
  // False on the simulator, which has no cuBLASLt, cuDNN, wgmma or TMA.
  bool real_gpu = false;
  bool matmul_tf32 = false;
  bool convolution_tf32 = false;
  int64_t workspace_bytes = 0;  // The most scratch memory for a library call. 0 leaves it to the runtime.
  int optimization_level = kDefaultLevel;
  bool tunes = false;  // Whether the plan may hold variants on trial.
  std::vector<std::string> disabled_passes;

  // For finding overruns: every buffer gets a slot of its own.
  bool separate_buffers = false;
  std::string name;  // A GPU's model.

  // Whether kernels may use wgmma, TMA and clusters.
  bool has_hopper() const { return real_gpu && architecture == 90; }
  // Whether a kernel may start before the one before it has ended.
  bool has_dependent_launch() const { return architecture >= 90; }
  bool is_cuda() const { return device.kind == Device::Kind::Cuda; }
  bool has_tensor_cores_for(DType type) const { return is_cuda() && (is_half(type) || type == DType::F32); }
};

// The elements in 16 bytes, which is what tensor cores are fed at a time.
inline int run_length(DType type) { return 16 / byte_size(type); }

}  // namespace kiln
