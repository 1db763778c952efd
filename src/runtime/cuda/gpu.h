// The CUDA driver, loaded on first use, and one of its devices.
#pragma once

#include <cuda.h>

#include "runtime/arena.h"
#include "runtime/shared_library.h"
#include "support/target.h"

namespace kiln::runtime::cuda {

struct Driver {
  SharedLibrary library;
  KILN_IMPORT(cuInit);
  KILN_IMPORT(cuGetErrorName);
  KILN_IMPORT(cuGetErrorString);
  KILN_IMPORT(cuDeviceGet);
  KILN_IMPORT(cuDeviceGetCount);
  KILN_IMPORT(cuDeviceGetName);
  KILN_IMPORT(cuDeviceGetAttribute);
  KILN_IMPORT(cuDevicePrimaryCtxRetain);
  KILN_IMPORT(cuCtxGetCurrent);
  KILN_IMPORT(cuCtxPushCurrent);
  KILN_IMPORT(cuCtxPopCurrent);
  KILN_IMPORT(cuCtxSynchronize);
  KILN_IMPORT(cuThreadExchangeStreamCaptureMode);

  KILN_IMPORT(cuMemAlloc);
  KILN_IMPORT(cuMemFree);
  KILN_IMPORT(cuMemHostAlloc);
  KILN_IMPORT(cuMemFreeHost);
  KILN_IMPORT(cuMemsetD8Async);
  KILN_IMPORT(cuMemcpyDtoHAsync);
  KILN_IMPORT(cuMemcpyHtoDAsync);

  KILN_IMPORT(cuModuleLoadData);
  KILN_IMPORT(cuModuleUnload);
  KILN_IMPORT(cuModuleGetFunction);
  KILN_IMPORT(cuFuncGetAttribute);
  KILN_IMPORT(cuFuncSetAttribute);
  KILN_IMPORT(cuTensorMapEncodeTiled);
  KILN_IMPORT(cuTensorMapEncodeIm2col);
  KILN_IMPORT(cuLaunchKernelEx);

  KILN_IMPORT(cuStreamCreate);
  KILN_IMPORT(cuStreamDestroy);
  KILN_IMPORT(cuStreamGetId);
  KILN_IMPORT(cuStreamQuery);
  KILN_IMPORT(cuStreamSynchronize);
  KILN_IMPORT(cuStreamWaitEvent);
  KILN_IMPORT(cuEventCreate);
  KILN_IMPORT(cuEventDestroy);
  KILN_IMPORT(cuEventRecord);
  KILN_IMPORT(cuEventQuery);
  KILN_IMPORT(cuEventSynchronize);

  KILN_IMPORT(cuStreamBeginCapture);
  KILN_IMPORT(cuStreamEndCapture);
  KILN_IMPORT(cuStreamGetCaptureInfo);
  KILN_IMPORT(cuGraphDestroy);
  KILN_IMPORT(cuGraphInstantiateWithFlags);
  KILN_IMPORT(cuGraphUpload);
  KILN_IMPORT(cuGraphLaunch);
  KILN_IMPORT(cuGraphExecDestroy);
  KILN_IMPORT(cuGraphExecKernelNodeSetParams);
  KILN_IMPORT(cuUserObjectCreate);
  KILN_IMPORT(cuGraphRetainUserObject);
};

template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

// What a stream is capturing into. `graph` is null when it is not capturing.
struct CaptureState {
  CUgraph graph = nullptr;
  cuuint64_t id = 0;
  CUgraphNode last_node = nullptr;
};

class Gpu : public Driver {
 public:
  // Lives as long as the process. `simulator` is the path of a library that stands in for the driver, or is empty.
  static const Gpu& get(int index, const std::string& simulator);

  // While one exists, this thread's calls go to the GPU, and are not held against a capture on another stream.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    const Gpu& gpu_;
    bool pushed_ = false;
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  const Target& target() const { return target_; }
  // `action` completes "CUDA failed to ...".
  void check(CUresult result, std::string_view action) const {
    if (result != CUDA_SUCCESS) raise(result, action);
  }
  // Checks a call that takes GPU memory. If there is none, it tries once more after `release_cached_memory`.
  void with_room(const std::function<CUresult()>& call, std::string_view action) const;

  template <class Handle>
  Owned<Handle> own(Handle handle, CUresult (*destroy)(Handle)) const {
    return {handle, [this, destroy](Handle owned) {
              const Scope scope(*this);
              destroy(owned);
            }};
  }
  Memory allocate(int64_t bytes) const;
  // Unlike its handle, a stream's id is never used again.
  uint64_t stream_id(CUstream stream) const;
  CaptureState capture_state(CUstream stream) const;
  // Records what `queue` puts on the stream, and runs none of it.
  Owned<CUgraph> capture(CUstream stream, const std::function<void()>& queue) const;
  Owned<CUgraphExec> instantiate(CUgraph graph) const;

 private:
  Gpu(SharedLibrary driver, int index, bool real);
  [[noreturn]] void raise(CUresult result, std::string_view action) const;

  CUcontext context_ = nullptr;
  Target target_;
};

}  // namespace kiln::runtime::cuda
