#include "runtime/strides.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "support/containers.h"
#include "support/error.h"

namespace kiln::runtime {
namespace {

// For each distance in bytes, how many steps of it can be taken.
using Steps = std::map<int64_t, int64_t, std::greater<>>;

void add_steps(const TensorView& tensor, Steps& steps) {
  for (size_t i = 0; i < tensor.shape.size(); ++i) {
    if (tensor.shape[i] > 1) steps[std::abs(tensor.strides[i]) * byte_size(tensor.dtype)] += tensor.shape[i] - 1;
  }
}

// Whether some of the steps add up to `distance`. `reach` is what all of them add up to.
bool reaches(Steps::const_iterator step, int64_t reach, int64_t distance, int& tries_left) {
  if (distance == 0 || --tries_left < 0) return true;
  if (distance > reach) return false;
  const auto [length, count] = *step;
  const int64_t rest = reach - (length * count);
  for (int64_t taken = std::min(count, distance / length); taken >= 0 && distance - (taken * length) <= rest; --taken) {
    if (reaches(std::next(step), rest, distance - (taken * length), tries_left)) return true;
  }
  return false;
}

}  // namespace

StridedCopy StridedCopy::dense(std::byte* to, const std::byte* from, DType dtype, int64_t count) {
  return {to, from, byte_size(dtype), count, 1, {{{count, 1, 1}}}};
}

StridedCopy StridedCopy::packing(std::byte* to, const TensorView& from, const Order& order) {
  StridedCopy copy = dense(to, static_cast<const std::byte*>(from.data), from.dtype, 1);
  for (const int axis : std::views::reverse(order)) {
    const int64_t size = from.shape[axis];
    if (size == 1) continue;
    Dimension& last = copy.dimensions[copy.rank - 1];
    if (last.size == 1) {
      last = {size, 1, from.strides[axis]};
    } else if (last.size * last.from_stride == from.strides[axis]) {
      last.size *= size;
    } else if (copy.rank < kMaxRank) {
      copy.dimensions[copy.rank++] = {size, copy.count, from.strides[axis]};
    } else {
      fail(Fault::Unsupported, "a strided input may have {} dimensions, but one has {}", kMaxRank, order.size());
    }
    copy.count *= size;
  }
  return copy;
}

StridedCopy StridedCopy::reversed() const {
  StridedCopy copy = *this;
  copy.to = const_cast<std::byte*>(from);
  copy.from = to;
  for (Dimension& dimension : copy.dimensions) std::swap(dimension.to_stride, dimension.from_stride);
  return copy;
}

int64_t count_of(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

int64_t bytes_in(std::span<const int64_t> shape, DType type) {
  int64_t bytes = contains(shape, 0) ? 0 : byte_size(type);
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) {
      fail(Fault::OutOfMemory, "out of memory: a {}[{}] needs 2^63 bytes or more", type, join(shape));
    }
  }
  return bytes;
}

bool is_dense(const TensorView& tensor, const Order& order) {
  if (std::ranges::count(tensor.shape, 0) > 0) return true;
  int64_t stride = 1;
  for (const int axis : std::views::reverse(order)) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return false;
    stride *= tensor.shape[axis];
  }
  return true;
}

Extent extent_of(const TensorView& tensor) {
  const auto start = reinterpret_cast<intptr_t>(tensor.data);
  Extent extent{start, start + byte_size(tensor.dtype)};
  for (size_t i = 0; i < tensor.shape.size(); ++i) {
    if (tensor.shape[i] == 0) return {};
    const int64_t span = (tensor.shape[i] - 1) * tensor.strides[i] * byte_size(tensor.dtype);
    (span < 0 ? extent.begin : extent.end) += span;
  }
  return extent;
}

bool overlaps_itself(const TensorView& tensor) {
  if (count_of(tensor.shape) == 0) return false;
  std::vector<std::pair<int64_t, int64_t>> dimensions;
  for (size_t i = 0; i < tensor.shape.size(); ++i) {
    if (tensor.shape[i] > 1) dimensions.emplace_back(std::abs(tensor.strides[i]), tensor.shape[i]);
  }
  std::ranges::sort(dimensions);
  int64_t reach = 0;
  for (const auto& [stride, size] : dimensions) {
    if (stride <= reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

bool overlap(const TensorView& first, const TensorView& second) {
  const Extent a = extent_of(first);
  const Extent b = extent_of(second);
  if (!a.intersects(b)) return false;
  // Steps forward from the first byte of one must meet steps back from the last byte of the other.
  Steps steps{{1, byte_size(first.dtype) + byte_size(second.dtype) - 2}};
  add_steps(first, steps);
  add_steps(second, steps);
  int tries_left = 100'000;
  return reaches(steps.begin(), (a.end - a.begin) + (b.end - b.begin) - 2, b.end - 1 - a.begin, tries_left);
}

}  // namespace kiln::runtime
