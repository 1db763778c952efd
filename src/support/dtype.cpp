#include "support/dtype.h"

#include <algorithm>

namespace kiln {
namespace {
constexpr std::array<std::string_view, 10> kNames = {"bool",  "uint8",   "int8",     "int16",   "int32",
                                                     "int64", "float16", "bfloat16", "float32", "float64"};
}

std::string to_string(DType type) { return std::string(kNames[static_cast<int>(type)]); }

std::optional<DType> parse_dtype(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) return std::nullopt;
  return static_cast<DType>(found - kNames.begin());
}

}  // namespace kiln
