// Convolutions through cuDNN.
#include "runtime/cuda/cudnn_graph.h"
#include "runtime/cuda/library_call.h"
#include "support/containers.h"

namespace kiln::runtime::cuda {
namespace {

constexpr int64_t kMaxWorkspaceBytes = int64_t{512} << 20;

using Sizes = std::vector<int64_t>;

enum Tensor : uint8_t { kX, kWeight, kOut, kBias, kResidual, kFirstVirtual };

struct Problem {
  DType dtype;
  Sizes x, weight, out, stride, padding, dilation;
  std::array<int64_t, kFirstVirtual> alignments;  // 0 for a tensor that is absent.
  bool relu, tf32;
  int64_t workspace_bytes;
  auto operator<=>(const Problem&) const = default;
};

cudnnDataType_t data_type(DType dtype) {
  if (is_half(dtype)) return dtype == DType::F16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
  return dtype == DType::F32 ? CUDNN_DATA_FLOAT : CUDNN_DATA_DOUBLE;
}

Sizes channels_last_strides(const Sizes& shape) {
  Sizes strides(shape.size(), 1);
  int64_t stride = shape[1];
  for (size_t axis = shape.size() - 1; axis > 1; stride *= shape[axis--]) strides[axis] = stride;
  strides[0] = stride;
  return strides;
}

// Describes convolution, residual, bias and ReLU in that order, which is the one that the fused engines know.
class GraphWriter {
 public:
  GraphWriter(const Cudnn& cudnn, const Problem& problem)
      : cudnn_(cudnn), problem_(problem), compute_(data_type(compute_type(problem.dtype))) {}

  // With `adds_residual` and no residual, the output stands in for one, with a factor of zero.
  Descriptor write(bool adds_residual) {
    const bool has_bias = problem_.alignments[kBias] != 0;
    const bool has_residual = problem_.alignments[kResidual] != 0;
    remaining_ = 1 + static_cast<int>(adds_residual) + static_cast<int>(has_bias) + static_cast<int>(problem_.relu);
    convolve();
    if (adds_residual) {
      add(tensor(kResidual, problem_.out, problem_.alignments[has_residual ? kResidual : kOut]), has_residual ? 1 : 0);
    }
    if (has_bias) {
      Sizes shape(problem_.out.size(), 1);
      shape[1] = problem_.out[1];
      add(tensor(kBias, shape, problem_.alignments[kBias]), 1);
    }
    if (problem_.relu) operations_.push_back(pointwise(CUDNN_POINTWISE_RELU_FWD).finalize());
    return Descriptor(cudnn_, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
        .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations_)
        .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, cudnn_.handle)
        .finalize();
  }

 private:
  Descriptor tensor(int64_t id, const Sizes& shape, int64_t alignment) const {
    const bool is_virtual = id >= kFirstVirtual;
    return Descriptor(cudnn_, CUDNN_BACKEND_TENSOR_DESCRIPTOR)
        .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, is_virtual ? compute_ : data_type(problem_.dtype))
        .set(CUDNN_ATTR_TENSOR_DIMENSIONS, shape)
        .set(CUDNN_ATTR_TENSOR_STRIDES, channels_last_strides(shape))
        .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id + 1)
        .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, alignment)
        .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, is_virtual)
        .finalize();
  }

  const std::vector<Descriptor>& next_result() {
    --remaining_;
    result_ = {
        tensor(remaining_ == 0 ? int{kOut} : kFirstVirtual + remaining_, problem_.out, problem_.alignments[kOut])};
    return result_;
  }

  void set_factor(Descriptor& operation, cudnnBackendAttributeName_t name, float factor) const {
    if (problem_.dtype == DType::F64) {
      operation.set(name, CUDNN_TYPE_DOUBLE, double{factor});
    } else {
      operation.set(name, CUDNN_TYPE_FLOAT, factor);
    }
  }

  void convolve() {
    Descriptor window(cudnn_, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
    window.set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, compute_)
        .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
        .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, std::ssize(problem_.stride))
        .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, problem_.padding)
        .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, problem_.padding)
        .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, problem_.dilation)
        .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, problem_.stride)
        .finalize();
    Descriptor operation(cudnn_, CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR);
    operation.set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, {tensor(kX, problem_.x, problem_.alignments[kX])})
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
             {tensor(kWeight, problem_.weight, problem_.alignments[kWeight])})
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, next_result())
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, {window});
    set_factor(operation, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, 1);
    set_factor(operation, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, 0);
    operations_.push_back(operation.finalize());
  }

  Descriptor pointwise(cudnnPointwiseMode_t mode) {
    Descriptor function(cudnn_, CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    function.set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
        .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, compute_)
        .set(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_TYPE_NAN_PROPOGATION, CUDNN_PROPAGATE_NAN);
    Descriptor operation(cudnn_, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    operation.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, {function.finalize()})
        .set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, result_);
    operation.set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, next_result());
    set_factor(operation, CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, 1);
    return operation;
  }

  void add(const Descriptor& addend, float factor) {
    Descriptor operation = pointwise(CUDNN_POINTWISE_ADD);
    set_factor(operation, CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2, factor);
    operations_.push_back(operation.set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, {addend}).finalize());
  }

  const Cudnn& cudnn_;
  const Problem& problem_;
  cudnnDataType_t compute_;
  int remaining_ = 0;  // Operations still to write. The last one gives the output.
  std::vector<Descriptor> result_;
  std::vector<Descriptor> operations_;
};

bool is_acceptable(const Descriptor& configuration, const Problem& problem) {
  const auto engines = configuration.parts(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  if (engines.empty()) return false;
  const auto numerics = engines[0].values<cudnnBackendNumericalNote_t>(
      CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  const auto behaviors = engines[0].values<cudnnBackendBehaviorNote_t>(
      CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, CUDNN_BEHAVIOR_NOTE_TYPE_COUNT);
  // In float32, tensor cores mean TF32.
  const bool needs_full_float = problem.dtype == DType::F32 && !problem.tf32;
  return !contains(behaviors, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) &&
         !contains(numerics, CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) &&
         !contains(numerics, CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS) &&
         !contains(numerics, CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION) &&
         !(needs_full_float && contains(numerics, CUDNN_NUMERICAL_NOTE_TENSOR_CORE));
}

struct Convolutions {
  PreparedCall prepare(const Problem& problem);

  Cudnn cudnn;
  std::mutex handle_mutex;  // A handle serves one thread at a time.
};

class Convolution final : public LibraryCall {
 public:
  Convolution(Convolutions& library, Descriptor plan, int64_t workspace_bytes, bool adds_residual)
      : library_(library), plan_(std::move(plan)), workspace_bytes_(workspace_bytes), adds_residual_(adds_residual) {}

  int64_t workspace_bytes() const override { return workspace_bytes_; }

  void run(const Launch& launch, const Frame& frame, std::byte* workspace, CUstream stream) const override {
    const auto& call = std::get<plan::ConvolutionCall>(*launch.source);
    std::array<int64_t, kFirstVirtual> ids{};
    std::array<void*, kFirstVirtual> addresses{};
    size_t count = 0;
    const auto give = [&](Tensor tensor, const plan::Pointer& pointer) {
      ids[count] = tensor + 1;
      addresses[count++] = frame(*launch.routine, pointer);
    };
    give(kX, call.x);
    give(kWeight, call.weight);
    give(kOut, call.out);
    if (call.bias) give(kBias, *call.bias);
    if (adds_residual_) give(kResidual, call.residual.value_or(call.out));

    const Cudnn& cudnn = library_.cudnn;
    Descriptor operands(cudnn, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    operands.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, std::span<const int64_t>(ids.data(), count))
        .set_array(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, count,
                   static_cast<void*>(addresses.data()))
        .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace)
        .finalize();
    const std::scoped_lock lock(library_.handle_mutex);
    cudnn.check(cudnn.cudnnSetStream(cudnn.handle, stream));
    cudnn.check(cudnn.cudnnBackendExecute(cudnn.handle, plan_.get(), operands.get()));
  }

 private:
  Convolutions& library_;
  Descriptor plan_;
  int64_t workspace_bytes_;
  bool adds_residual_;
};

PreparedCall Convolutions::prepare(const Problem& problem) {
  const std::scoped_lock lock(handle_mutex);
  // The handle's last stream may be gone, or capturing.
  cudnn.check(cudnn.cudnnSetStream(cudnn.handle, nullptr));
  // The precompiled engines that add a bias expect a residual too.
  std::vector<bool> forms{problem.alignments[kResidual] != 0};
  if (problem.alignments[kBias] != 0 && !forms.front()) forms = {true, false};

  for (const auto mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    for (const bool adds_residual : forms) {
      Descriptor ranking(cudnn, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
      ranking.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, {GraphWriter(cudnn, problem).write(adds_residual)})
          .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
          .finalize();
      for (const auto& configuration :
           ranking.parts(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR)) {
        if (!is_acceptable(configuration, problem)) continue;
        Descriptor plan(cudnn, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
        plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, cudnn.handle)
            .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, {configuration})
            .finalize();
        const auto workspace = plan.values<int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1);
        if (!workspace.empty() && workspace[0] <= problem.workspace_bytes) {
          return std::make_shared<Convolution>(*this, plan, workspace[0], adds_residual);
        }
      }
    }
  }
  return nullptr;
}

}  // namespace

PreparedCall prepare(const Gpu& gpu, const plan::ConvolutionCall& call, const Frame& frame) {
  if (!is_float(call.dtype)) return nullptr;
  const auto sizes = [&](const Shape& shape) { return mapped(shape, [&](Sym size) { return frame(size); }); };
  const auto alignment = [&](const std::optional<plan::Pointer>& pointer) {
    return pointer ? alignment_of(*pointer, frame) : 0;
  };
  return prepare_once<Convolutions>(gpu, Problem{call.dtype,
                                                 sizes(call.x_shape),
                                                 sizes(call.weight_shape),
                                                 sizes(call.out_shape),
                                                 call.stride,
                                                 call.padding,
                                                 call.dilation,
                                                 {alignment(call.x), alignment(call.weight), alignment(call.out),
                                                  alignment(call.bias), alignment(call.residual)},
                                                 call.relu,
                                                 call.tf32,
                                                 workspace_limit(call.workspace_bytes, kMaxWorkspaceBytes)});
}

}  // namespace kiln::runtime::cuda
