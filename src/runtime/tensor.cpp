#include "runtime/tensor.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "support/error.h"

namespace kiln {
namespace {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kPage = 4096;
constexpr int64_t kHugePage = int64_t{2} << 20;

}  // namespace

std::shared_ptr<std::byte> allocate_host(int64_t bytes) {
  void* address = nullptr;
  if (posix_memalign(&address, bytes < kHugePage ? kCacheLine : kHugePage, bytes) != 0) {
    fail(Fault::OutOfMemory, "out of memory: cannot allocate {} bytes on the CPU", bytes);
  }
  // Small pages take longer to fault in than to fill.
  if (bytes >= kHugePage) madvise(address, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(address), std::free};
}

std::shared_ptr<std::byte> allocate_resident(int64_t bytes) {
  std::shared_ptr<std::byte> memory = allocate_host(bytes);
#pragma omp parallel for if (bytes >= kHugePage)
  for (int64_t offset = 0; offset < bytes; offset += kPage) memory.get()[offset] = {};
  return memory;
}

std::vector<int64_t> dense_strides(std::span<const int64_t> shape, std::span<const int> order) {
  std::vector<int64_t> strides(shape.size());
  int64_t stride = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    const size_t axis = order.empty() ? i : order[i];
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

}  // namespace kiln
