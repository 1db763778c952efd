#pragma once

#include <memory>
#include <vector>

#include "support/device.h"
#include "support/dtype.h"

namespace kiln {

// A tensor that owns its memory, together with its copies.
struct OwnedTensor {
  std::shared_ptr<std::byte> memory;
  DType dtype = DType::U8;
  Device device;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;

  TensorView view() const { return {memory.get(), dtype, device, shape, strides}; }
};

// Aligned to a cache line.
std::shared_ptr<std::byte> allocate_host(int64_t bytes);
// The same, with its pages faulted in by all threads. That takes longer than filling them does.
std::shared_ptr<std::byte> allocate_resident(int64_t bytes);
// For a tensor that is dense in this order of its dimensions, or else row-major.
std::vector<int64_t> dense_strides(std::span<const int64_t> shape, std::span<const int> order = {});

}  // namespace kiln
