#include "runtime/cuda/gpu.h"

#include <map>
#include <mutex>

#include "runtime/backend.h"
#include "support/error.h"

namespace kiln::runtime::cuda {
namespace {

SharedLibrary load_driver(const std::string& simulator) {
  if (!simulator.empty()) return SharedLibrary::require("", simulator, "no GPU simulator");
  auto driver = SharedLibrary::require("", "libcuda.so.1", "no GPU: the CUDA target needs NVIDIA's driver");
  int version = 0;
  driver.function<decltype(cuDriverGetVersion)>("cuDriverGetVersion")(&version);
  if (version < 13000) {
    fail(Fault::Environment,
         "the CUDA target needs a driver for CUDA 13 (580 or later), but this one is for CUDA {}.{}", version / 1000,
         version % 1000 / 10);
  }
  return driver;
}

}  // namespace

const Gpu& Gpu::get(int index, const std::string& simulator) {
  static std::mutex mutex;
  // Never destroyed, since engines may outlive static objects.
  static auto& known = *new std::map<std::pair<int, std::string>, std::unique_ptr<Gpu>>;
  const std::scoped_lock lock(mutex);
  auto& gpu = known[{index, simulator}];
  if (!gpu) gpu.reset(new Gpu(load_driver(simulator), index, simulator.empty()));
  return *gpu;
}

Gpu::Gpu(SharedLibrary driver, int index, bool real) : Driver{std::move(driver)} {
  check(cuInit(0), "find a GPU");
  int count = 0;
  check(cuDeviceGetCount(&count), "find a GPU");
  if (index < 0 || index >= count) fail(Fault::Environment, "there is no GPU cuda:{}; CUDA sees {}", index, count);
  CUdevice device = 0;
  check(cuDeviceGet(&device, index), "find a GPU");
  const auto attribute = [&](CUdevice_attribute name) {
    int value = 0;
    check(cuDeviceGetAttribute(&value, name, device), "describe the GPU");
    return value;
  };
  const int major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  const int minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  if (major < 8) {
    fail(Fault::Environment, "Kiln needs a GPU of compute capability 8.0 or more, but cuda:{} has {}.{}", index, major,
         minor);
  }
  std::array<char, 256> name{};
  check(cuDeviceGetName(name.data(), name.size(), device), "describe the GPU");
  target_ = {.device = {Device::Kind::Cuda, index},
             .processors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
             .architecture = (major * 10) + minor,
             .shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
             .real_gpu = real,
             .name = name.data()};
  check(cuDevicePrimaryCtxRetain(&context_, device), "open the GPU");
}

Gpu::Scope::Scope(const Gpu& gpu) : gpu_(gpu) {
  // A failure here fails the next call too, which reports it.
  CUcontext current = nullptr;
  gpu.cuCtxGetCurrent(&current);
  pushed_ = current != gpu.context_ && gpu.cuCtxPushCurrent(gpu.context_) == CUDA_SUCCESS;
  gpu.cuThreadExchangeStreamCaptureMode(&mode_);
}

Gpu::Scope::~Scope() {
  gpu_.cuThreadExchangeStreamCaptureMode(&mode_);
  CUcontext popped = nullptr;
  if (pushed_) gpu_.cuCtxPopCurrent(&popped);
}

void Gpu::raise(CUresult result, std::string_view action) const {
  const char* name = nullptr;
  const char* description = nullptr;
  cuGetErrorName(result, &name);
  cuGetErrorString(result, &description);
  const bool forked = result == CUDA_ERROR_NOT_INITIALIZED;
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? Fault::OutOfMemory : Fault::Environment, "CUDA failed to {}: {} ({}){}",
       action, description != nullptr ? description : "", name != nullptr ? name : std::to_string(result),
       forked ? ". A GPU that a process has used is lost to a fork of it: start workers with 'spawn'" : "");
}

void Gpu::with_room(const std::function<CUresult()>& call, std::string_view action) const {
  CUresult result = call();
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    release_cached_memory();
    result = call();
  }
  check(result, action);
}

Memory Gpu::allocate(int64_t bytes) const {
  const Scope scope(*this);
  CUdeviceptr address = 0;
  with_room([&] { return cuMemAlloc(&address, bytes); }, text("allocate {} bytes on {}", bytes, target_.device));
  // Freeing waits for the work that is queued on the device.
  return {reinterpret_cast<std::byte*>(address), [this](std::byte* owned) {
            const Scope freeing(*this);
            cuMemFree(reinterpret_cast<CUdeviceptr>(owned));
          }};
}

uint64_t Gpu::stream_id(CUstream stream) const {
  unsigned long long id = 0;
  check(cuStreamGetId(stream, &id), "inspect the stream");
  return id;
}

CaptureState Gpu::capture_state(CUstream stream) const {
  CUstreamCaptureStatus status{};
  CaptureState state;
  const CUgraphNode* last_nodes = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  size_t count = 0;
  check(cuStreamGetCaptureInfo(stream, &status, &state.id, &state.graph, &last_nodes, &edges, &count),
        "inspect the stream");
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) return {};
  if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED) raise(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "use the stream");
  if (count == 1) state.last_node = *last_nodes;
  return state;
}

Owned<CUgraph> Gpu::capture(CUstream stream, const std::function<void()>& queue) const {
  check(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED), "begin a capture");
  CUgraph graph = nullptr;
  try {
    queue();
  } catch (...) {
    if (cuStreamEndCapture(stream, &graph) == CUDA_SUCCESS) cuGraphDestroy(graph);
    throw;
  }
  check(cuStreamEndCapture(stream, &graph), "capture a graph");
  return own(graph, cuGraphDestroy);
}

Owned<CUgraphExec> Gpu::instantiate(CUgraph graph) const {
  CUgraphExec executable = nullptr;
  with_room([&] { return cuGraphInstantiateWithFlags(&executable, graph, 0); }, "instantiate a graph");
  return own(executable, cuGraphExecDestroy);
}

}  // namespace kiln::runtime::cuda
