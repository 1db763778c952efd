// A stand-in for the CUDA driver and NVRTC, which runs kernels on host memory. It is stricter than a GPU: what would be
// undefined there is poison or an error here. $KILN_SIMULATOR_SEED chooses the order of blocks and threads.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "library/interface.h"

namespace kiln::simulator {

inline constexpr int kPoison = 0xff;
inline constexpr int kPlainSharedBytes = 48 * 1024;
inline constexpr int kMaxSharedBytes = 99 * 1024;
inline constexpr unsigned kMaxThreads = 1024;
inline constexpr unsigned kWarp = 32;

struct Failure : std::runtime_error {
  Failure(CUresult code, const std::string& message) : std::runtime_error(message), code(code) {}
  CUresult code;
};
inline void require(bool holds, CUresult code, const char* message) {
  if (!holds) throw Failure{code, message};
}
// Runs one call of the driver, alone, and keeps a failure's message for cuGetErrorString.
CUresult serve(const std::function<void()>& call);

struct Function {
  std::string name;
  const Entry* entry = nullptr;
  size_t static_shared_bytes = 0;
  size_t max_dynamic_shared_bytes = 0;
};

// A kernel with its configuration and a copy of its parameters.
struct Launch {
  struct alignas(CUtensorMap) Block {
    std::byte bytes[sizeof(CUtensorMap)];
  };
  Launch(const CUDA_KERNEL_NODE_PARAMS& from, bool programmatic);

  const Function* function;
  unsigned blocks, threads, shared_bytes;
  bool programmatic;
  std::vector<std::vector<Block>> parameters;
};

void run(const Launch& launch);
// The calling thread's copy of the kernel's __shared__ variables.
std::span<std::byte> static_shared_memory(const Entry& entry);
// Finishes a warp's instruction. Lanes that take no part are null. Returns what is wrong with it, or null.
const char* execute_in_warp(std::span<WarpRequest* const, kWarp> lanes);
unsigned short round_to_half(float value, bool brain_float);

// Whether a kernel wrote just outside an allocation. Accesses further out fault.
bool any_fence_is_broken();

struct Fill {
  void* address;
  int value;
  size_t bytes;
};
using Operation = std::variant<Launch, Fill>;
// Runs the operation, or adds it to the graph that the stream is capturing.
void submit(CUstream stream, Operation operation);
// For calls that a capture must not meet.
void require_no_capture(CUstream stream);
void require_relaxed_during_captures();

// What the runtime asked of the driver, for tests to read through kiln_simulator_counts().
struct Counts {
  long allocations, live_allocations, direct_launches, programmatic_launches;
  long instantiations, live_graphs, patches, graph_launches, stream_waits;
};
extern Counts counts;

}  // namespace kiln::simulator

extern "C" const kiln::simulator::Counts* kiln_simulator_counts();
