#include "runtime/arena.h"

#include <algorithm>

#include "support/error.h"

namespace kiln::runtime {
namespace {

// Whole cache lines, and the most that any library asks for.
constexpr int64_t kBufferAlignment = 256;
constexpr int64_t kMaxBytes = int64_t{1} << 46;

int64_t padded(int64_t bytes) {
  if (bytes > kMaxBytes)
    fail(Fault::OutOfMemory, "out of memory: these sizes need a buffer of {} bytes or more", bytes);
  return (std::max<int64_t>(bytes, 0) + kBufferAlignment - 1) / kBufferAlignment * kBufferAlignment;
}

}  // namespace

void Arena::reallocate(int64_t capacity) {
  allocations_.clear();
  capacity_ = 0;
  allocations_.push_back(allocate_(capacity));
  capacity_ = capacity;
}

bool Arena::place(std::span<const int64_t> bytes) {
  int64_t total = 0;
  for (const int64_t size : bytes) total += padded(size);
  buffers_.clear();
  if (separate_) {
    allocations_.clear();
    for (const int64_t size : bytes) {
      buffers_.push_back(allocations_.emplace_back(allocate_(std::max<int64_t>(size, 1))).get());
    }
    return true;
  }

  const bool grows = total > capacity_;
  if (grows) {
    // Headroom keeps slowly rising sizes from allocating on every call.
    const int64_t roomy = std::max(total, padded(capacity_ + (capacity_ / 4)));
    try {
      reallocate(roomy);
    } catch (const Error& error) {
      if (error.fault() != Fault::OutOfMemory || roomy == total) throw;
      reallocate(total);
    }
  }
  std::byte* next = allocations_.empty() ? nullptr : allocations_.front().get();
  for (const int64_t size : bytes) {
    buffers_.push_back(next);
    next += padded(size);
  }
  return grows;
}

}  // namespace kiln::runtime
