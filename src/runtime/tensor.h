#pragma once

#include <cstdint>
#include <span>

#include "support/device.h"
#include "support/dtype.h"

namespace kiln {

// A caller's tensor. Strides count elements.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::F32;
  Device device;
  std::span<const int64_t> shape;
  std::span<const int64_t> strides;
};

}  // namespace kiln
