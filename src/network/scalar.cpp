#include <algorithm>
#include <cmath>
#include <limits>

#include "network/network.h"

namespace kiln {
namespace {

// Rounds to the nearest number with `digits` significant bits and a binary exponent within the limits.
double round_to_format(double value, int digits, int least_exponent, int most_exponent) {
  if (!std::isfinite(value) || value == 0) return value;
  const int unit = std::max(std::ilogb(value), least_exponent) - digits + 1;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -unit)), unit);
  return std::abs(rounded) < std::ldexp(1.0, most_exponent + 1) ? rounded : std::copysign(INFINITY, value);
}

}  // namespace

Scalar scalar_of(double value, DType type) {
  if (type == DType::Bool) return {.integer = static_cast<int64_t>(value != 0)};
  if (!is_float(type)) return scalar_of(std::abs(value) < 0x1p63 ? static_cast<int64_t>(value) : INT64_MIN, type);
  if (type == DType::F64) return {.real = value};
  // PyTorch reaches the half types by way of float32.
  const double single = round_to_format(value, 24, -126, 127);
  if (type == DType::F32) return {.real = single};
  return {.real = type == DType::F16 ? round_to_format(single, 11, -14, 15) : round_to_format(single, 8, -126, 127)};
}

Scalar scalar_of(int64_t value, DType type) {
  if (is_float(type))
    return scalar_of(type == DType::F64 ? static_cast<double>(value) : static_cast<float>(value), type);
  if (type == DType::Bool) return {.integer = static_cast<int64_t>(value != 0)};
  if (type == DType::U8) return {.integer = value & 0xff};
  const int unused = 64 - (8 * byte_size(type));
  return {.integer = value << unused >> unused};
}

Scalar identity_of(ScalarOp combine, DType type) {
  if (combine == ScalarOp::Add || combine == ScalarOp::Mul)
    return scalar_of(combine == ScalarOp::Add ? 0.0 : 1.0, type);
  const bool largest = combine == ScalarOp::Min;
  if (is_float(type)) return {.real = (largest ? 1 : -1) * std::numeric_limits<double>::infinity()};
  if (type == DType::Bool || type == DType::U8) return scalar_of(largest ? 255.0 : 0.0, type);
  return {.integer = (largest ? INT64_MAX : INT64_MIN) >> (64 - (8 * byte_size(type)))};
}

}  // namespace kiln
