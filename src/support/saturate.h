#pragma once

#include <algorithm>
#include <cstdint>

namespace kiln {

// The nearest int64, so that a huge size never passes for a small one.
constexpr int64_t saturated(__int128 exact) {
  return static_cast<int64_t>(std::clamp<__int128>(exact, INT64_MIN, INT64_MAX));
}

}  // namespace kiln
