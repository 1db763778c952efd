#include "runtime/cuda/launcher.h"

#include <algorithm>
#include <cstring>

namespace kiln::runtime::cuda {
namespace {

// The launch as one of our kernels, if those wait for the kernel before them by themselves.
const plan::KernelLaunch* self_waiting(const Launch& launch) {
  const auto* call = std::get_if<plan::KernelLaunch>(launch.source);
  return call != nullptr && !call->separate_arguments && launch.routine->plan->dependent_launch ? call : nullptr;
}

bool may_start_early(const Launch& launch, const Choice* previous) {
  const auto* call = self_waiting(launch);
  if (call == nullptr || !call->runs_beside) return call != nullptr;
  // These sizes may have skipped its teammates.
  const auto* before = previous != nullptr ? self_waiting(*previous->launch) : nullptr;
  return before != nullptr && before->team == call->team;
}

CUtensorMapDataType tensor_map_type(const plan::TensorMap& map) {
  const DType dtype = map.dtype;
  if (map.rounds_to_tf32) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  if (is_half(dtype)) return dtype == DType::F16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  if (is_float(dtype)) return dtype == DType::F32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_FLOAT64;
  if (byte_size(dtype) >= 4) return dtype == DType::I32 ? CU_TENSOR_MAP_DATA_TYPE_INT32 : CU_TENSOR_MAP_DATA_TYPE_INT64;
  return dtype == DType::I16 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
}

CUtensorMapSwizzle swizzle_of(int bytes) {
  if (bytes >= 64) return bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  return bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B : CU_TENSOR_MAP_SWIZZLE_NONE;
}

}  // namespace

const Variant* Launcher::choose(const Work& work, std::vector<Choice>& choices) {
  const size_t before = choices.size();
  bool refused = false;
  for (const Variant& variant : work.variants) {
    if (frame_.values[variant.when] == 0) continue;
    if (try_variant(variant, choices)) return &variant;
    choices.resize(before);
    refused = true;
  }
  if (refused) fail(Fault::Unsupported, "NVIDIA's libraries have no kernel for {} at these sizes", work.source->name);
  return nullptr;
}

bool Launcher::try_variant(const Variant& variant, std::vector<Choice>& choices) {
  const auto any_zero = [&](const Shape& sizes) {
    return std::ranges::any_of(sizes, [&](Sym size) { return frame_(size) == 0; });
  };
  for (const Launch& launch : variant.launches) {
    if (launch.kernel >= 0) {
      if (frame_(launch.words[Launch::kBlocks]) > 0) choices.push_back({&launch});
      continue;
    }
    PreparedCall library;
    if (const auto* matmul = std::get_if<plan::MatmulCall>(launch.source)) {
      if (any_zero({matmul->batch, matmul->m, matmul->n})) continue;
      if (gpu_.target().real_gpu) library = prepare(gpu_, *matmul, frame_);
    } else {
      const auto& convolution = std::get<plan::ConvolutionCall>(*launch.source);
      if (any_zero(convolution.out_shape)) continue;
      if (gpu_.target().real_gpu) library = prepare(gpu_, convolution, frame_);
    }
    if (!library) return false;
    choices.push_back({&launch, library});
    reserve_workspace(*library);
  }
  return true;
}

void Launcher::reserve_workspace(const LibraryCall& library) {
  const int64_t bytes = library.workspace_bytes();
  if (bytes <= workspace_bytes_) return;
  // Should the allocation fail, the old workspace stays, and with it every graph that uses it.
  workspace_ = allocate_(bytes);
  workspace_bytes_ = bytes;
  ++frame_.generation;
}

void Launcher::encode(const plan::TensorMap& map, const Launch& launch, CUtensorMap& encoded) const {
  constexpr size_t kMaxRank = 5;
  std::array<cuuint64_t, kMaxRank> extents{};
  std::array<cuuint64_t, kMaxRank> strides{};
  std::array<cuuint32_t, kMaxRank> box{};
  constexpr std::array<cuuint32_t, kMaxRank> kSteps{1, 1, 1, 1, 1};
  for (size_t i = 0; i < map.extents.size(); ++i) {
    extents.at(i) = frame_(map.extents[i]);
    if (i > 0) strides[i - 1] = frame_(map.byte_strides[i - 1]);
  }
  std::ranges::copy(map.box, box.begin());
  if (const auto& window = map.window) {
    const std::array<cuuint32_t, 4> steps{1, static_cast<cuuint32_t>(window->stride[0]),
                                          static_cast<cuuint32_t>(window->stride[1]), 1};
    return check(gpu_.cuTensorMapEncodeIm2col(
                     &encoded, tensor_map_type(map), steps.size(), frame_(*launch.routine, map.data), extents.data(),
                     strides.data(), window->lower_corner.data(), window->upper_corner.data(), box[0], box[1],
                     steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_of(map.swizzle_bytes),
                     CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                 "encode a tensor map of", launch);
  }
  check(gpu_.cuTensorMapEncodeTiled(&encoded, tensor_map_type(map), map.extents.size(),
                                    frame_(*launch.routine, map.data), extents.data(), strides.data(), box.data(),
                                    kSteps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_of(map.swizzle_bytes),
                                    CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "encode a tensor map of", launch);
}

CUDA_KERNEL_NODE_PARAMS Launcher::parameters_of(const Launch& launch) {
  const auto& call = std::get<plan::KernelLaunch>(*launch.source);
  const int64_t blocks = frame_(launch.words[Launch::kBlocks]);
  if (blocks > INT32_MAX) {
    fail(Fault::Unsupported, "these sizes need {} blocks for kernel {}, but a GPU takes at most {}", blocks,
         executable_.program.kernels[launch.kernel]->name, INT32_MAX);
  }
  const size_t maps = call.tensor_maps.size();
  const size_t needed = maps + (call.arguments.size() * sizeof(int64_t) / sizeof(CUtensorMap)) + 1;
  if (arguments_.size() < needed) arguments_.resize(needed);
  for (size_t i = 0; i < maps; ++i) encode(call.tensor_maps[i], launch, arguments_[i]);

  auto* word = reinterpret_cast<std::byte*>(&arguments_[maps]);
  parameters_.assign(1, arguments_.data());
  for (size_t i = 0; i < call.arguments.size(); ++i, word += sizeof(int64_t)) {
    const int64_t value = frame_(launch.words[Launch::kFirstArgument + i]);
    std::memcpy(word, &value, sizeof value);
    if (call.separate_arguments && i > 0) parameters_.push_back(word);
  }
  return {.func = executable_.kernels[launch.kernel],
          .gridDimX = static_cast<unsigned>(blocks),
          .gridDimY = 1,
          .gridDimZ = 1,
          .blockDimX = static_cast<unsigned>(call.threads),
          .blockDimY = 1,
          .blockDimZ = 1,
          .sharedMemBytes = static_cast<unsigned>(frame_(launch.words[Launch::kSharedBytes])),
          .kernelParams = parameters_.data()};
}

void Launcher::launch(const Choice& choice, const Choice* previous, CUstream stream) {
  const Launch& launch = *choice.launch;
  if (choice.library) {
    choice.library->run(launch, frame_, workspace_.get(), stream);
    return;
  }
  std::array<CUlaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (const unsigned cluster = std::get<plan::KernelLaunch>(*launch.source).cluster; cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {cluster, 1, 1};
  }
  if (may_start_early(launch, previous)) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  const auto node = parameters_of(launch);
  const CUlaunchConfig config{node.gridDimX,     1,    1, node.blockDimX, 1, 1, node.sharedMemBytes, stream,
                              attributes.data(), count};
  check(gpu_.cuLaunchKernelEx(&config, node.func, node.kernelParams, nullptr), "launch", launch);
}

void Launcher::patch(CUgraphExec graph, CUgraphNode node, const Launch& launch) {
  const auto parameters = parameters_of(launch);
  check(gpu_.cuGraphExecKernelNodeSetParams(graph, node, &parameters), "update", launch);
}

void Launcher::launch_plain(CUfunction kernel, int64_t blocks, int threads, const void* parameter,
                            CUstream stream) const {
  const CUlaunchConfig config{static_cast<unsigned>(blocks), 1, 1, static_cast<unsigned>(threads), 1, 1, 0, stream};
  void* address = const_cast<void*>(parameter);
  gpu_.check(gpu_.cuLaunchKernelEx(&config, kernel, &address, nullptr), "launch a kernel");
}

void Launcher::check(CUresult result, std::string_view action, const Launch& launch) const {
  if (result == CUDA_SUCCESS) return;
  gpu_.check(result, text("{} kernel {}", action, executable_.program.kernels[launch.kernel]->name));
}

}  // namespace kiln::runtime::cuda
