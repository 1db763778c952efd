// The instructions that a warp executes together.
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "simulator.h"

namespace kiln::simulator {
namespace {

using Lanes = std::span<WarpRequest* const, kWarp>;

float widen(uint16_t bits, bool brain_float) {
  if (brain_float) return std::bit_cast<float>(uint32_t{bits} << 16);
  const auto shifted = std::bit_cast<float>(((bits & 0x8000U) << 16) | ((bits & 0x7fffU) << 13));
  if ((bits & 0x7c00) != 0x7c00) return shifted * 0x1p112F;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(shifted) | 0x7f800000);
}

const char* load_matrices(Lanes lanes, bool transposed) {
  std::array<std::array<uint16_t, 8>, kWarp> rows{};
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    if (reinterpret_cast<uintptr_t>(lanes[lane]->input) % 16 != 0) return "ldmatrix got a misaligned row";
    std::memcpy(rows[lane].data(), lanes[lane]->input, sizeof rows[lane]);
  }
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    for (unsigned matrix = 0; matrix < 4; ++matrix) {
      const auto element = [&](unsigned row, unsigned column) -> unsigned {
        return transposed ? rows[(matrix * 8) + column][row] : rows[(matrix * 8) + row][column];
      };
      const unsigned column = lane % 4 * 2;
      static_cast<unsigned*>(lanes[lane]->output)[matrix] =
          element(lane / 4, column) | (element(lane / 4, column + 1) << 16);
    }
  }
  return nullptr;
}

// A TF32 element counts as a pair whose second half is zero.
float element_of(unsigned word, unsigned half, WarpOperation operation) {
  if (operation == WarpOperation::MmaTf32) return half == 0 ? std::bit_cast<float>(word & 0xffffe000) : 0;
  return widen(word >> (16 * half), operation == WarpOperation::MmaBrainFloat);
}

void multiply(Lanes lanes, WarpOperation operation) {
  std::array<std::array<float, 16>, 16> a{};
  std::array<std::array<float, 8>, 16> b{};
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    const auto* fragments = static_cast<const unsigned*>(lanes[lane]->input);
    for (unsigned half = 0; half < 2; ++half) {
      const unsigned k = (lane % 4 * 2) + half;
      const auto element = [&](unsigned fragment) { return element_of(fragments[fragment], half, operation); };
      for (unsigned i = 0; i < 4; ++i) a[(lane / 4) + (i % 2 * 8)][k + (i / 2 * 8)] = element(i);
      for (unsigned i = 0; i < 2; ++i) b[k + (i * 8)][lane / 4] = element(4 + i);
    }
  }
  for (unsigned row = 0; row < 16; ++row) {
    const auto sum_at = [&](unsigned column) -> float& {
      return static_cast<float*>(lanes[(row % 8 * 4) + (column / 2)]->output)[(row / 8 * 2) + (column % 2)];
    };
    // Products have a wider exponent than their sum does.
    std::array<double, 8> sums{};
    for (unsigned k = 0; k < 16; ++k) {
      for (unsigned column = 0; column < 8; ++column) sums[column] += double{a[row][k]} * b[k][column];
    }
    for (unsigned column = 0; column < 8; ++column) sum_at(column) = static_cast<float>(sum_at(column) + sums[column]);
  }
}

unsigned lanes_where(Lanes lanes, const auto& holds) {
  unsigned found = 0;
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    if (lanes[lane] != nullptr && holds(*lanes[lane])) found |= 1U << lane;
  }
  return found;
}

}  // namespace

unsigned short round_to_half(float value, bool brain_float) {
  if (std::isnan(value)) return 0x7fff;
  if (!brain_float) return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

const char* execute_in_warp(Lanes lanes) {
  const unsigned present = lanes_where(lanes, [](const WarpRequest&) { return true; });
  const WarpRequest& first = *lanes[std::countr_zero(present)];
  const auto agrees = [&](const WarpRequest& lane) { return lane.operation == first.operation; };
  if (lanes_where(lanes, agrees) != present) return "the lanes of a warp met at different instructions";

  if (first.operation >= WarpOperation::LoadMatrices) {
    if (present != ~0U) return "ldmatrix and mma need all 32 lanes";
    if (first.operation < WarpOperation::MmaHalf) {
      return load_matrices(lanes, first.operation == WarpOperation::LoadMatricesTransposed);
    }
    multiply(lanes, first.operation);
    return nullptr;
  }
  const unsigned votes = lanes_where(lanes, [](const WarpRequest& lane) { return lane.value != 0; });
  for (WarpRequest* lane : lanes) {
    if (lane == nullptr) continue;
    if (first.operation == WarpOperation::Shuffle) {
      lane->result = lanes[lane->source] != nullptr ? lanes[lane->source]->value : ~0ULL;
    } else if (first.operation == WarpOperation::Match) {
      lane->result = lanes_where(lanes, [&](const WarpRequest& other) { return other.value == lane->value; });
    } else {
      lane->result = votes;
    }
  }
  return nullptr;
}

}  // namespace kiln::simulator
