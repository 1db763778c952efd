#pragma once

#include <cstdint>

#include "support/device.h"

namespace kiln {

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

  // For finding overruns: every buffer gets a slot of its own.
  bool separate_buffers = false;

  // Whether kernels may use wgmma, TMA and clusters.
  bool has_hopper() const { return real_gpu && architecture == 90; }
  bool is_cuda() const { return device.kind == Device::Kind::Cuda; }
};

}  // namespace kiln
