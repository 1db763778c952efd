#pragma once

#include <cstdint>

namespace kiln {

// The same in every process, so that what is ordered by hash is emitted alike each time.
constexpr uint64_t mix(uint64_t seed, uint64_t value) {
  const uint64_t spread = (seed + 0x9e3779b97f4a7c15 + (value * 0xff51afd7ed558ccd)) * 0xbf58476d1ce4e5b9;
  return spread ^ (spread >> 31);
}

}  // namespace kiln
