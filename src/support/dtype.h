#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "kiln/types.h"

namespace kiln {

constexpr int byte_size(DType type) { return std::array{1, 1, 1, 2, 4, 8, 2, 2, 4, 8}[static_cast<int>(type)]; }
constexpr bool is_float(DType type) { return type >= DType::F16; }
constexpr bool is_half(DType type) { return type == DType::F16 || type == DType::BF16; }
constexpr bool is_integer(DType type) { return type != DType::Bool && !is_float(type); }
// The type that arithmetic on `type` happens in.
constexpr DType compute_type(DType type) { return is_half(type) ? DType::F32 : type; }

// PyTorch's names: "float16", "int64", "bool".
std::string to_string(DType type);
std::optional<DType> parse_dtype(std::string_view name);

}  // namespace kiln
