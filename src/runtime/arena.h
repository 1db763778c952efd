#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

namespace kiln::runtime {

// An allocation on some device.
using Memory = std::shared_ptr<std::byte>;
using Allocate = std::function<Memory(int64_t bytes)>;

// Room for a set of buffers. It grows when they do, and what they held is then lost.
class Arena {
 public:
  Arena() = default;
  // With `separate`, each buffer is an allocation of exactly its size.
  Arena(Allocate allocate, bool separate) : allocate_(std::move(allocate)), separate_(separate) {}

  // Returns whether it allocated.
  bool place(std::span<const int64_t> bytes);
  int64_t capacity() const { return capacity_; }
  std::byte* operator[](size_t buffer) const { return buffers_[buffer]; }

 private:
  void reallocate(int64_t capacity);

  Allocate allocate_;
  bool separate_ = false;
  std::vector<Memory> allocations_;
  int64_t capacity_ = 0;
  std::vector<std::byte*> buffers_;
};

}  // namespace kiln::runtime
