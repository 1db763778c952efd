// The executable as plain data. Every Sym in it depends on sizes alone.
#pragma once

#include <memory>
#include <variant>

#include "shape/shape.h"
#include "support/device.h"
#include "support/error.h"

namespace kiln::plan {

// All storage starts at a multiple of this. An input or output that does not is staged through a copy.
inline constexpr int kAlignment = 16;

struct Storage {
  enum class Kind : uint8_t {
    Input,
    Output,
    Weight,
    Scratch,     // A slot of the context's arena.
    Status,      // The context's Status, in the device's memory.
    HostStatus,  // CUDA only: its copy in mapped host memory.
  };
  Kind kind = Kind::Scratch;
  int index = 0;
  bool operator==(const Storage&) const = default;
};

struct Pointer {
  Storage storage;
  Sym byte_offset;
  bool operator==(const Pointer&) const = default;
};

// Kernels record the first failed check here. It starts as zeros, and the runtime clears it after raising.
struct Status {
  int64_t failed_check;  // 1 + its position in Plan::checks.
  int64_t value;
  int64_t bound;
  int64_t published;  // Set to 1 in the host's copy, after the other fields.
};

struct Check {
  Fault fault;
  std::string message;  // "{value}" and "{bound}" are filled in.
};

// A CUDA kernel is `extern "C" __global__ void name(Arguments)`, where Arguments holds the launch's tensor maps and
// then one 64-bit word for each argument. It waits for the kernel before it by itself where Plan::dependent_launch.
//
// A CPU kernel is a CpuKernel, and does the tasks in [begin, end) of the launch's `blocks`.
struct Kernel {
  std::string name;
  std::string source;
  std::string binary;  // A cubin, or a shared library.
};

// What a CPU kernel may use beside its arguments. The products are CBLAS's, and run on the calling thread.
struct CpuServices {
  void* scratch;  // The launch's `shared_bytes`, for this thread alone, aligned to 64 bytes.
  void* sgemm;
  void* dgemm;
};
using CpuKernel = void(const int64_t* arguments, int64_t begin, int64_t end, const CpuServices* services);

// A TMA descriptor, innermost dimension first. Elements outside the extents read as zeros.
struct TensorMap {
  Pointer data;
  DType dtype;
  Shape extents;
  Shape byte_strides;  // Of all dimensions but the innermost.
  std::vector<int> box;
  int swizzle_bytes = 128;
  bool rounds_to_tf32 = false;

  // Makes it an im2col descriptor of [channels, x, y, images], whose box is {channels, pixels}.
  struct Window {
    std::array<int, 2> lower_corner, upper_corner, stride;
  };
  std::optional<Window> window;
};

using Argument = std::variant<Sym, Pointer>;

// Skipped when `blocks` is 0.
struct KernelLaunch {
  int kernel = 0;
  Sym blocks;
  int threads = 0;  // CUDA: for each block. CPU: 1 runs the tasks in order on one thread, 0 spreads them over all.
  int cluster = 1;
  Sym shared_bytes;
  std::vector<TensorMap> tensor_maps;
  std::vector<Argument> arguments;
  // Works of one team need nothing from each other. A launch that `runs_beside` does not wait for its teammate before
  // it.
  int team = 0;
  bool runs_beside = false;
  bool separate_arguments = false;  // A user's kernel: one parameter for each argument, and no dependent launch.
};

// Strides count elements. One of row_stride and column_stride is 1.
struct Matrix {
  Pointer data;
  Sym batch_stride;
  Sym row_stride;
  Sym column_stride;
};

// out[m, n] = relu(a[m, k] @ b[k, n] + bias[n] + residual), through cuBLASLt. `out` has column_stride 1.
struct MatmulCall {
  DType dtype;
  Sym batch, m, n, k;
  Matrix a, b, out;
  std::optional<Pointer> bias;
  std::optional<Pointer> residual;  // Laid out as `out` is.
  bool relu = false;
  bool tf32 = false;
  int64_t workspace_bytes = 0;  // As Target has it.
};

// out = relu(conv(x, weight) + bias + residual), through cuDNN. All are dense and channels-last, of rank 4 or 5, with
// shapes in PyTorch's order.
struct ConvolutionCall {
  DType dtype;
  Shape x_shape, weight_shape, out_shape;
  std::vector<int64_t> stride, padding, dilation;
  Pointer x, weight, out;
  std::optional<Pointer> bias;
  std::optional<Pointer> residual;
  bool relu = false;
  bool tf32 = false;
  int64_t workspace_bytes = 0;  // As Target has it.
};

using Launch = std::variant<KernelLaunch, MatmulCall, ConvolutionCall>;

struct Variant {
  Sym when = 1;
  std::vector<Launch> launches;
  // It may be quicker than the variant that would run at the usual sizes. The tuner keeps the winner, and no other.
  bool on_trial = false;
};

// Runs the first variant whose condition holds and whose library calls the libraries accept. If no condition holds
// there is nothing to do.
struct Work {
  std::string name;
  std::vector<Variant> variants;
  // CUDA only: it copies Status to HostStatus, after the last kernel that can fail a check.
  bool publishes_status = false;
};

// Waits for the work before it, reads an int64 as the symbol's value, and starts the next phase.
struct ReadSize {
  Pointer source;
  Sym symbol;
  std::string place;  // Origin::place of the read, for errors about the value.
};

struct Plan;

// Inner plans have no weights. Their tensors are row-major, and they may use any size that the outer plan knows.
struct Branch {
  Pointer condition;
  std::shared_ptr<Plan> if_true, if_false;
  std::vector<Pointer> arguments, results;
};

// The results start as copies of the first arguments, and stand in for them in each round. The body writes to `next`.
struct Loop {
  std::shared_ptr<Plan> condition, body;
  Pointer verdict;  // Room for the condition's output.
  std::vector<Pointer> arguments, results, next;
};

using Step = std::variant<Work, ReadSize, Branch, Loop>;

// Room for buffers that are never live together. Phase n starts after the n-th ReadSize.
struct Slot {
  Sym bytes;
  int phase = 0;
};

struct Plan {
  Device device;
  bool dependent_launch = false;

  std::vector<Port> inputs;
  std::vector<Sym> size_inputs;
  std::vector<int> updated_inputs;
  std::vector<Port> outputs;  // Each is allocated as soon as its sizes are known.
  std::vector<Sym> size_outputs;
  std::vector<Port> weights;
  std::vector<Requirement> requirements;

  std::vector<Kernel> kernels;
  std::vector<Check> checks;
  std::vector<Slot> slots;
  std::vector<Step> steps;
};

// Removes the kernels that no launch uses.
void drop_unused_kernels(Plan& plan);

}  // namespace kiln::plan
