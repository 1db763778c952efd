// A device, as the pipeline sees it.
#pragma once

#include "runtime/arena.h"
#include "runtime/engine.h"
#include "support/target.h"

namespace kiln::runtime {

// All that an engine is made of.
struct Parts {
  plan::Plan plan;
  std::vector<plan::Kernel> runtime_kernels;  // Backend::runtime_kernels, compiled.
  Arena weights;                              // One buffer for each of the plan's.
  bool defer_input_checks = false;
  bool separate_buffers = false;
};

class Backend {
 public:
  virtual ~Backend() = default;
  virtual Target target() const = 0;
  virtual Memory allocate(int64_t bytes) const = 0;
  // From host memory, which is free again on return. The copy is ordered with the stream's work.
  virtual void upload(std::byte* to, const void* from, int64_t bytes, void* stream) const = 0;
  // Tells streams apart, which their handles do not. Empty for one that is being captured, and so runs nothing.
  virtual std::optional<uint64_t> stream_id(void* /*stream*/) const { return 0; }
  // The kernels that the runtime itself launches, as source.
  virtual std::vector<plan::Kernel> runtime_kernels() const { return {}; }
  virtual std::shared_ptr<Engine> load(Parts parts) const = 0;
};

// Where the tensors of a call lie. The simulator's are on the host.
inline Device tensor_device(const Target& target) { return target.real_gpu ? target.device : Device{}; }

// Called when a GPU is out of memory, before one more try. The program that embeds Kiln may set it, before any compile,
// to give back what its own allocator holds unused.
extern void (*release_cached_memory)();

std::shared_ptr<Backend> cpu_backend();
// `simulator` is the path of a library that stands in for the driver, or is empty.
std::shared_ptr<Backend> cuda_backend(int device, const std::string& simulator);

}  // namespace kiln::runtime
