// A built engine, and the contexts that run it.
#pragma once

#include <functional>
#include <memory>

#include "plan/plan.h"
#include "runtime/tensor.h"

namespace kiln {

// Gives the memory for one output, dense in its port's order. The shape is in the tensor's own order of dimensions.
using AllocateOutput = std::function<void*(int output, std::span<const int64_t> shape)>;

struct Call {
  std::span<const TensorView> inputs;  // Any strides.
  std::span<const int64_t> size_inputs;
  AllocateOutput allocate;
  std::span<int64_t> size_outputs;
  void* stream = nullptr;
};

struct StepTime {
  std::string name;
  double microseconds;
};

// An arena and cached launches, for one call at a time.
class Context {
 public:
  virtual ~Context() = default;
  // Checks the inputs, and queues the work on the caller's stream.
  virtual void run(const Call& call) = 0;
  // Runs, and times each step on the device.
  virtual std::vector<StepTime> profile(const Call& call) = 0;
  // Waits for earlier calls, and raises what their deferred checks found.
  virtual void check_errors() = 0;
};

// The plan, its loaded kernels and its weights, which contexts share. Safe to use from several threads.
class Engine {
 public:
  virtual ~Engine() = default;
  virtual const plan::Plan& plan() const = 0;
  // The context keeps the engine alive.
  virtual std::unique_ptr<Context> create_context() const = 0;
  // Runs on a context from a pool. Calls that share state take turns.
  virtual void run(const Call& call) const = 0;
  virtual void check_errors() const = 0;
  // Frees the arenas of the pool, but for those that a call or a caller's graph is using. Returns their bytes.
  virtual int64_t release_memory() const = 0;
};

}  // namespace kiln
