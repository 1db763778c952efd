// Questions about how tensors lie in memory, and copies between layouts.
#pragma once

#include <array>

#include "runtime/tensor.h"
#include "shape/shape.h"

namespace kiln::runtime {

// A copy of elements, with dimensions from the innermost outwards. It is also the parameter of the CUDA copy kernel.
struct StridedCopy {
  static constexpr int kMaxRank = 32;
  struct Dimension {
    int64_t size, to_stride, from_stride;
  };

  std::byte* to;
  const std::byte* from;
  int64_t element_bytes;
  int64_t count;
  int64_t rank;
  std::array<Dimension, kMaxRank> dimensions;

  static StridedCopy dense(std::byte* to, const std::byte* from, DType dtype, int64_t count);
  // Into a tensor that is dense in `order`.
  static StridedCopy packing(std::byte* to, const TensorView& from, const Order& order);
  StridedCopy reversed() const;
};

// The addresses from a tensor's first byte to just past its last.
struct Extent {
  intptr_t begin = 0;
  intptr_t end = 0;
  bool operator==(const Extent&) const = default;
  bool intersects(const Extent& other) const { return std::max(begin, other.begin) < std::min(end, other.end); }
};

int64_t count_of(std::span<const int64_t> shape);
// Of a dense tensor. Raises where that is more than any memory holds.
int64_t bytes_in(std::span<const int64_t> shape, DType type);
bool is_dense(const TensorView& tensor, const Order& order);
Extent extent_of(const TensorView& tensor);
// These two answer yes for strides so irregular that the truth is costly to find.
bool overlaps_itself(const TensorView& tensor);
bool overlap(const TensorView& first, const TensorView& second);

}  // namespace kiln::runtime
