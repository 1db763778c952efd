// Loads and runs a model, with neither Python nor PyTorch. Every failure is a kiln::Error.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "kiln/types.h"

namespace kiln {

// An input or an output. A number is a tensor of rank 0.
struct TensorSpec {
  struct Dimension {
    int64_t min;
    int64_t usual;
    int64_t max;  // INT64_MAX if there is no bound.
  };
  std::string name;
  DType dtype;
  std::vector<Dimension> shape;
};

// Room for one output, on the model's device.
struct OutputBuffer {
  void* data;
  size_t bytes;
};

struct ModelOptions {
  // By default the kind of device that the file was saved for, and the CPU for a network.
  std::optional<Device> device;
  // A file's GPU binaries are code. Without trust they are built again, from the checked network.
  bool trust_binaries = true;
  // A call returns without waiting for its index checks. By default it is as the file was compiled.
  std::optional<bool> defer_input_checks;
  // The source of each custom kernel that the file names.
  std::vector<std::string> kernels;
  // For tests: a library that stands in for the CUDA driver.
  std::string simulator;
};

// Kernels and weights, which its copies and its contexts share. Safe to use from several threads.
class Model {
 public:
  // Gives the memory for an output, once its shape is known.
  using Allocator = std::function<void*(int output, std::span<const int64_t> shape, size_t bytes)>;

  // An arena and a copy of the model's state, for one call at a time. It keeps the model alive.
  class Context {
   public:
    Context(Context&&) noexcept;
    Context& operator=(Context&&) noexcept;
    ~Context();

    // Checks the inputs, and queues the work on the stream, a cudaStream_t. Inputs may have any strides, and one that
    // is a number is an int64 on the host. The views describe the outputs until the next call.
    std::span<const TensorView> run(std::span<const TensorView> inputs, std::span<const OutputBuffer> outputs,
                                    void* stream = nullptr);
    std::span<const TensorView> run(std::span<const TensorView> inputs, const Allocator& allocate,
                                    void* stream = nullptr);
    // Waits for earlier calls, and raises what their deferred checks found.
    void check_errors();

   private:
    friend Model;
    struct State;
    explicit Context(std::unique_ptr<State> state);
    std::unique_ptr<State> state_;
  };

  struct Contents;
  explicit Model(std::shared_ptr<const Contents> contents) : contents_(std::move(contents)) {}
  // Refuses a file that leaves operators to PyTorch, and names them.
  static Model load(const std::string& path, const ModelOptions& options = {});

  // Where the tensors of a call lie.
  Device device() const;
  // The leaves of the arguments and of the result, in PyTorch's order. Constant arguments are left out, and so are
  // results that are neither tensors nor numbers.
  const std::vector<TensorSpec>& inputs() const;
  const std::vector<TensorSpec>& outputs() const;
  Context create_context() const;

 private:
  std::shared_ptr<const Contents> contents_;
};

size_t element_bytes(DType type);

}  // namespace kiln
