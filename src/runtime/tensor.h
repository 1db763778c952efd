#pragma once

#include <memory>
#include <vector>

#include "support/device.h"
#include "support/dtype.h"

namespace kiln {

// A row-major tensor that owns its memory, with its copies.
struct OwnedTensor {
  std::shared_ptr<std::byte> memory;
  DType dtype = DType::U8;
  Device device;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;

  TensorView view() const { return {memory.get(), dtype, device, shape, strides}; }
};

}  // namespace kiln
