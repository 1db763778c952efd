// Matrix products through cuBLASLt. Its matrices are column-major, so it computes out' = b' @ a'.
#include <cublasLt.h>

#include <numeric>

#include "runtime/cuda/library_call.h"

namespace kiln::runtime::cuda {
namespace {

constexpr int64_t kMaxWorkspaceBytes = 32 << 20;

// A matrix as cuBLASLt stores it.
struct Operand {
  cublasOperation_t operation;
  int64_t rows, columns, leading, batch_stride;
  uint32_t alignment;
  auto operator<=>(const Operand&) const = default;
};

struct Problem {
  DType dtype;
  int32_t batch;
  Operand first, second, out;
  int64_t bias_alignment;  // 0 for no bias.
  bool residual, relu, tf32;
  int64_t workspace_bytes;
  auto operator<=>(const Problem&) const = default;
};

struct CublasLt {
  SharedLibrary library = SharedLibrary::require(
      "nvidia/cu13/lib", "libcublasLt.so.13",
      "the CUDA target needs cuBLASLt of CUDA 13, not CUDA 12: install a PyTorch built for CUDA 13");
  KILN_IMPORT(cublasLtCreate);
  KILN_IMPORT(cublasLtGetStatusString);
  KILN_IMPORT(cublasLtMatmulDescCreate);
  KILN_IMPORT(cublasLtMatmulDescDestroy);
  KILN_IMPORT(cublasLtMatmulDescSetAttribute);
  KILN_IMPORT(cublasLtMatrixLayoutCreate);
  KILN_IMPORT(cublasLtMatrixLayoutDestroy);
  KILN_IMPORT(cublasLtMatrixLayoutSetAttribute);
  KILN_IMPORT(cublasLtMatmulPreferenceCreate);
  KILN_IMPORT(cublasLtMatmulPreferenceDestroy);
  KILN_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  KILN_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  KILN_IMPORT(cublasLtMatmul);
  cublasLtHandle_t handle = nullptr;

  CublasLt() { check(cublasLtCreate(&handle)); }
  PreparedCall prepare(const Problem& problem) const;

  void check(cublasStatus_t status) const {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    fail(status == CUBLAS_STATUS_ALLOC_FAILED ? Fault::OutOfMemory : Fault::Environment, "cuBLASLt failed: {}",
         cublasLtGetStatusString(status));
  }
  template <class Handle, class Attribute>
  void set(cublasStatus_t (*setter)(Handle, Attribute, const void*, size_t), Handle object, Attribute attribute,
           const auto& value) const {
    check(setter(object, attribute, static_cast<const void*>(&value), sizeof value));
  }
};

cudaDataType_t data_type(DType dtype) {
  if (is_half(dtype)) return dtype == DType::F16 ? CUDA_R_16F : CUDA_R_16BF;
  return dtype == DType::F32 ? CUDA_R_32F : CUDA_R_64F;
}

class Matmul final : public LibraryCall {
 public:
  Matmul(const CublasLt& lt, const Problem& problem)
      : lt_(lt),
        problem_(problem),
        first_(layout(problem.first)),
        second_(layout(problem.second)),
        out_(layout(problem.out)),
        operation_(operation()) {}

  bool choose_algorithm() {
    cublasLtMatmulPreference_t wishes = nullptr;
    lt_.check(lt_.cublasLtMatmulPreferenceCreate(&wishes));
    const Owned<cublasLtMatmulPreference_t> owner(wishes, lt_.cublasLtMatmulPreferenceDestroy);
    const auto wish = [&](auto attribute, auto value) {
      lt_.set(lt_.cublasLtMatmulPreferenceSetAttribute, wishes, attribute, value);
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, problem_.workspace_bytes);
    // The other schemes round partial sums to the output's type.
    wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem_.first.alignment);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem_.second.alignment);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem_.out.alignment);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem_.out.alignment);
    // The heuristic looks at the bias's address for its alignment alone.
    if (problem_.bias_alignment != 0) set_bias(reinterpret_cast<std::byte*>(problem_.bias_alignment + (1 << 20)));

    int found = 0;
    const cublasStatus_t status = lt_.cublasLtMatmulAlgoGetHeuristic(
        lt_.handle, operation_.get(), first_.get(), second_.get(), out_.get(), out_.get(), wishes, 1, &choice_, &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE) return false;
    lt_.check(status);
    return found > 0;
  }

  int64_t workspace_bytes() const override { return problem_.workspace_bytes; }

  void run(const Launch& launch, const Frame& frame, std::byte* workspace, CUstream stream) const override {
    static constexpr std::array<float, 2> kFloats{0, 1};
    static constexpr std::array<double, 2> kDoubles{0, 1};
    const auto factor = [&](bool one) {
      return problem_.dtype == DType::F64 ? static_cast<const void*>(&kDoubles[one ? 1 : 0]) : &kFloats[one ? 1 : 0];
    };
    const auto& call = std::get<plan::MatmulCall>(*launch.source);
    const auto at = [&](const plan::Pointer& pointer) { return frame(*launch.routine, pointer); };
    const std::scoped_lock lock(bias_mutex_);
    if (call.bias) set_bias(at(*call.bias));
    lt_.check(lt_.cublasLtMatmul(lt_.handle, operation_.get(), factor(true), at(call.b.data), first_.get(),
                                 at(call.a.data), second_.get(), factor(problem_.residual),
                                 at(call.residual.value_or(call.out.data)), out_.get(), at(call.out.data), out_.get(),
                                 &choice_.algo, workspace, problem_.workspace_bytes, stream));
  }

 private:
  Owned<cublasLtMatrixLayout_t> layout(const Operand& operand) const {
    cublasLtMatrixLayout_t made = nullptr;
    lt_.check(lt_.cublasLtMatrixLayoutCreate(&made, data_type(problem_.dtype), operand.rows, operand.columns,
                                             operand.leading));
    Owned<cublasLtMatrixLayout_t> owner(made, lt_.cublasLtMatrixLayoutDestroy);
    lt_.set(lt_.cublasLtMatrixLayoutSetAttribute, made, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, problem_.batch);
    lt_.set(lt_.cublasLtMatrixLayoutSetAttribute, made, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
            operand.batch_stride);
    return owner;
  }

  Owned<cublasLtMatmulDesc_t> operation() const {
    const auto single = problem_.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    cublasLtMatmulDesc_t made = nullptr;
    lt_.check(lt_.cublasLtMatmulDescCreate(&made, problem_.dtype == DType::F64 ? CUBLAS_COMPUTE_64F : single,
                                           data_type(compute_type(problem_.dtype))));
    Owned<cublasLtMatmulDesc_t> owner(made, lt_.cublasLtMatmulDescDestroy);
    const auto set = [&](auto attribute, auto value) {
      lt_.set(lt_.cublasLtMatmulDescSetAttribute, made, attribute, value);
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, problem_.first.operation);
    set(CUBLASLT_MATMUL_DESC_TRANSB, problem_.second.operation);
    if (problem_.bias_alignment != 0) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, problem_.relu ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_BIAS);
    } else if (problem_.relu) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_RELU);
    }
    return owner;
  }

  void set_bias(const std::byte* bias) const {
    lt_.set(lt_.cublasLtMatmulDescSetAttribute, operation_.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }

  const CublasLt& lt_;
  Problem problem_;
  Owned<cublasLtMatrixLayout_t> first_, second_, out_;
  Owned<cublasLtMatmulDesc_t> operation_;
  mutable std::mutex bias_mutex_;  // The operation holds the bias's address, which differs between its users.
  cublasLtMatmulHeuristicResult_t choice_{};
};

PreparedCall CublasLt::prepare(const Problem& problem) const {
  auto matmul = std::make_shared<Matmul>(*this, problem);
  return matmul->choose_algorithm() ? matmul : nullptr;
}

// The transpose of a matrix with these rows and columns, if its strides allow one.
std::optional<Operand> operand_of(const plan::MatmulCall& call, const plan::Matrix& matrix, int64_t rows,
                                  int64_t columns, const Frame& frame) {
  const int64_t row_stride = rows == 1 ? columns : frame(matrix.row_stride);
  const int64_t column_stride = columns == 1 ? 1 : frame(matrix.column_stride);
  Operand operand{};
  if (column_stride == 1 && row_stride >= columns) {
    operand = {CUBLAS_OP_N, columns, rows, row_stride};
  } else if ((row_stride == 1 || rows == 1) && column_stride >= rows) {
    operand = {CUBLAS_OP_T, rows, columns, column_stride};
  } else {
    return std::nullopt;
  }
  operand.batch_stride = frame(call.batch) == 1 ? 0 : frame(matrix.batch_stride);
  const int64_t steps = std::gcd(operand.leading, operand.batch_stride) * byte_size(call.dtype);
  operand.alignment = std::gcd(alignment_of(matrix.data, frame), steps);
  if (operand.batch_stride < 0 || std::max(operand.leading, operand.columns) > INT32_MAX) return std::nullopt;
  return operand;
}

}  // namespace

PreparedCall prepare(const Gpu& gpu, const plan::MatmulCall& call, const Frame& frame) {
  const auto first = operand_of(call, call.b, frame(call.k), frame(call.n), frame);
  const auto second = operand_of(call, call.a, frame(call.m), frame(call.k), frame);
  auto out = operand_of(call, call.out, frame(call.m), frame(call.n), frame);
  if (!first || !second || !out || !is_float(call.dtype) || frame(call.k) == 0 || frame(call.batch) > INT32_MAX) {
    return nullptr;
  }
  if (call.residual) out->alignment = std::gcd(out->alignment, alignment_of(*call.residual, frame));
  return prepare_once<CublasLt>(
      gpu, Problem{call.dtype, static_cast<int32_t>(frame(call.batch)), *first, *second, *out,
                   call.bias ? alignment_of(*call.bias, frame) : 0, call.residual.has_value(), call.relu,
                   call.tf32 && call.dtype == DType::F32, workspace_limit(call.workspace_bytes, kMaxWorkspaceBytes)});
}

}  // namespace kiln::runtime::cuda
