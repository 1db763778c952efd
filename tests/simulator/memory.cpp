// Device memory: poisoned, with unmapped pages on both sides and no more alignment than plans are promised.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "plan/plan.h"
#include "simulator.h"

namespace kiln::simulator {
namespace {

constexpr size_t kGuardBytes = 1 << 16;  // A multiple of any page size.
constexpr size_t kMemoryBytes = size_t{16} << 30;

struct Allocation {
  std::span<std::byte> mapping;
  std::span<std::byte> before, after;  // Poisoned, and too close to the buffer to be unmapped.
};
std::map<CUdeviceptr, Allocation> allocations;

size_t rounded_up(size_t bytes, size_t multiple) { return (bytes + multiple - 1) / multiple * multiple; }

CUdeviceptr allocate(size_t bytes) {
  require(bytes > 0, CUDA_ERROR_INVALID_VALUE, "an allocation of no bytes");
  require(bytes <= kMemoryBytes, CUDA_ERROR_OUT_OF_MEMORY, "out of memory");
  constexpr size_t kFenceBytes = 64;
  const size_t aligned = rounded_up(bytes, plan::kAlignment);
  const size_t usable = rounded_up(aligned + kFenceBytes, kGuardBytes);
  const size_t total = usable + (2 * kGuardBytes);
  auto* mapping = static_cast<std::byte*>(mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  require(mapping != MAP_FAILED && mprotect(mapping + kGuardBytes, usable, PROT_READ | PROT_WRITE) == 0,
          CUDA_ERROR_OUT_OF_MEMORY, "out of memory");
  std::byte* buffer = mapping + kGuardBytes + usable - aligned;
  std::memset(buffer - kFenceBytes, kPoison, kFenceBytes + aligned);
  const auto address = reinterpret_cast<CUdeviceptr>(buffer);
  allocations[address] = {{mapping, total}, {buffer - kFenceBytes, buffer}, {buffer + bytes, buffer + aligned}};
  ++counts.allocations;
  ++counts.live_allocations;
  return address;
}

bool mend(std::span<std::byte> fence) {
  const bool broken = std::ranges::count(fence, std::byte{kPoison}) != std::ssize(fence);
  if (broken) std::ranges::fill(fence, std::byte{kPoison});
  return broken;
}

}  // namespace

bool any_fence_is_broken() {
  bool broken = false;
  for (const auto& [address, allocation] : allocations) {
    broken |= mend(allocation.before);
    broken |= mend(allocation.after);
  }
  return broken;
}

}  // namespace kiln::simulator

using namespace kiln::simulator;

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return serve([&] {
    require_relaxed_during_captures();
    *address = allocate(bytes);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return serve([&] {
    require_relaxed_during_captures();
    const auto freed = allocations.extract(address);
    require(!freed.empty(), CUDA_ERROR_INVALID_VALUE, "not an allocation");
    munmap(freed.mapped().mapping.data(), freed.mapped().mapping.size());
    --counts.live_allocations;
  });
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  return cuMemAlloc(reinterpret_cast<CUdeviceptr*>(address), bytes);
}

CUresult cuMemFreeHost(void* address) { return cuMemFree(reinterpret_cast<CUdeviceptr>(address)); }

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream) {
  return serve([&] { submit(stream, Fill{reinterpret_cast<void*>(address), value, bytes}); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return cuMemcpyDtoHAsync(reinterpret_cast<void*>(to), reinterpret_cast<CUdeviceptr>(from), bytes, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return serve([&] {
    require_no_capture(stream);
    std::memcpy(to, reinterpret_cast<const void*>(from), bytes);
  });
}
