#pragma once

#include "kiln/types.h"

namespace kiln {

inline std::string to_string(Device device) {
  return device.kind == Device::Kind::Cpu ? "cpu" : "cuda:" + std::to_string(device.index);
}

}  // namespace kiln
