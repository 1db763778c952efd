// The program's own memory and stream, on the host or on a GPU.
#pragma once

#include <kiln/types.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

class Device {
 public:
  // Starts CUDA, if there is a GPU, so that it does not count as loading.
  static void start() {
#ifdef WITH_CUDA
    cudaFree(nullptr);
#endif
  }

  explicit Device(kiln::Device device) {
    if (device.kind == kiln::Device::Kind::Cpu) return;
#ifdef WITH_CUDA
    cudaStream_t stream = nullptr;
    check(cudaStreamCreate(&stream));
    stream_.reset(stream, cudaStreamDestroy);
#else
    throw std::runtime_error("the model runs on a GPU, and this program was built without the CUDA toolkit");
#endif
  }

  void* stream() const { return stream_.get(); }

  // It lasts as long as this object.
  void* allocate(size_t bytes) {
#ifdef WITH_CUDA
    if (void* memory = nullptr; stream_) {
      check(cudaMalloc(&memory, bytes));
      return allocations_.emplace_back(memory, cudaFree).get();
    }
#endif
    return allocations_.emplace_back(std::malloc(bytes), std::free).get();
  }

  // To or from the host, after all earlier work.
  void copy(void* to, const void* from, size_t bytes) const {
#ifdef WITH_CUDA
    if (stream_) return check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
#endif
    std::memcpy(to, from, bytes);
  }

  void wait() const {
#ifdef WITH_CUDA
    if (stream_) check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream())));
#endif
  }

 private:
#ifdef WITH_CUDA
  static void check(cudaError_t result) {
    if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
  }
#endif

  std::shared_ptr<void> stream_;
  std::vector<std::shared_ptr<void>> allocations_;
};
