// The device, its modules and launches, and errors.
#include <cstdio>
#include <cstring>
#include <deque>
#include <mutex>

#include "runtime/shared_library.h"
#include "simulator.h"
#include "support/error.h"

using namespace kiln::simulator;

struct CUfunc_st : Function {};

struct CUmod_st {
  kiln::SharedLibrary library;
  std::deque<CUfunc_st> functions;
};

struct CUctx_st {};

namespace {

constexpr int kMultiprocessors = 4;

CUctx_st primary_context;
thread_local std::vector<CUcontext> contexts;
thread_local std::string last_message;

}  // namespace

namespace kiln::simulator {

Counts counts;

CUresult serve(const std::function<void()>& call) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  try {
    require(!contexts.empty(), CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    call();
    return CUDA_SUCCESS;
  } catch (const Failure& failure) {
    last_message = failure.what();
    return failure.code;
  } catch (const Error& error) {
    last_message = error.what();
    return CUDA_ERROR_UNKNOWN;
  }
}

Launch::Launch(const CUDA_KERNEL_NODE_PARAMS& from, bool programmatic)
    : function(from.func),
      blocks(from.gridDimX),
      threads(from.blockDimX),
      shared_bytes(from.sharedMemBytes),
      programmatic(programmatic) {
  require(blocks >= 1 && blocks <= INT32_MAX, CUDA_ERROR_INVALID_VALUE, "a grid has 1 to 2^31 - 1 blocks");
  require(threads >= 1 && threads <= kMaxThreads, CUDA_ERROR_INVALID_VALUE, "a block has 1 to 1024 threads");
  require(shared_bytes <= function->max_dynamic_shared_bytes, CUDA_ERROR_INVALID_VALUE, "too much shared memory");
  for (unsigned i = 0; i < function->entry->parameter_count; ++i) {
    const unsigned bytes = function->entry->parameter_sizes[i];
    std::memcpy(parameters.emplace_back((bytes / sizeof(Block)) + 1).data(), from.kernelParams[i], bytes);
  }
}

}  // namespace kiln::simulator

const Counts* kiln_simulator_counts() { return &counts; }

CUresult cuGetErrorName(CUresult /*error*/, const char** name) {
  *name = "simulated";
  return CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult /*error*/, const char** message) {
  *message = last_message.c_str();
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) {
  *count = 1;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetName(char* name, int length, CUdevice /*device*/) {
  std::snprintf(name, length, "simulator");
  return CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  for (const auto& [name, known] : {std::pair{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 8},
                                    {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
                                    {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, kMultiprocessors},
                                    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, kMaxSharedBytes}}) {
    *value = known;
    if (name == attribute) return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice /*device*/) {
  *context = &primary_context;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = contexts.empty() ? nullptr : contexts.back();
  return CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(context);
  return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  return serve([&] {
    *context = contexts.back();
    contexts.pop_back();
  });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return serve([&] {
    size_t bytes = 0;
    std::memcpy(&bytes, image, sizeof bytes);
    *module = new CUmod_st{kiln::SharedLibrary::from_bytes({static_cast<const char*>(image) + sizeof bytes, bytes})};
  });
}
CUresult cuModuleUnload(CUmodule module) {
  return serve([&] { delete module; });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return serve([&] {
    const auto* entry = static_cast<const Entry*>(module->library.symbol(kiln::text("{}_entry", name)));
    // Less the anchor and its padding.
    const size_t static_bytes = (static_shared_memory(*entry).size() - 1) / 32 * 32;
    require(static_bytes <= kPlainSharedBytes, CUDA_ERROR_INVALID_IMAGE, "more than 48 KB of static shared memory");
    *function =
        &module->functions.emplace_back(CUfunc_st{{name, entry, static_bytes, kPlainSharedBytes - static_bytes}});
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  *value = static_cast<int>(function->static_shared_bytes);
  return attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return serve([&] {
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_NOT_SUPPORTED, "not simulated");
    require(value + function->static_shared_bytes <= kMaxSharedBytes, CUDA_ERROR_INVALID_VALUE,
            "too much shared memory");
    function->max_dynamic_shared_bytes = value;
  });
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* /*map*/, CUtensorMapDataType /*type*/, cuuint32_t /*rank*/,
                                 void* /*data*/, const cuuint64_t* /*extents*/, const cuuint64_t* /*strides*/,
                                 const int* /*lower*/, const int* /*upper*/, cuuint32_t /*channels*/,
                                 cuuint32_t /*pixels*/, const cuuint32_t* /*steps*/,
                                 CUtensorMapInterleave /*interleave*/, CUtensorMapSwizzle /*swizzle*/,
                                 CUtensorMapL2promotion /*promotion*/, CUtensorMapFloatOOBfill /*fill*/) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* /*map*/, CUtensorMapDataType /*type*/, cuuint32_t /*rank*/, void* /*data*/,
                                const cuuint64_t* /*extents*/, const cuuint64_t* /*strides*/, const cuuint32_t* /*box*/,
                                const cuuint32_t* /*steps*/, CUtensorMapInterleave /*interleave*/,
                                CUtensorMapSwizzle /*swizzle*/, CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill /*fill*/) {
  return serve([] { require(false, CUDA_ERROR_NOT_SUPPORTED, "TMA is not simulated"); });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** /*extra*/) {
  return serve([&] {
    for (const auto& attribute : std::span(config->attrs, config->numAttrs)) {
      require(attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, CUDA_ERROR_NOT_SUPPORTED,
              "clusters are not simulated");
    }
    const CUDA_KERNEL_NODE_PARAMS node{.func = function,
                                       .gridDimX = config->gridDimX,
                                       .blockDimX = config->blockDimX,
                                       .sharedMemBytes = config->sharedMemBytes,
                                       .kernelParams = parameters};
    submit(config->hStream, Launch(node, config->numAttrs > 0));
  });
}
