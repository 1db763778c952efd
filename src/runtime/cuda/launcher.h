// Chooses the launches for the current sizes, and hands them to the driver.
#pragma once

#include "runtime/cuda/executable.h"
#include "runtime/cuda/library_call.h"

namespace kiln::runtime::cuda {

struct Choice {
  const Launch* launch;
  PreparedCall library;  // Null for a kernel.
};

class Launcher {
 public:
  Launcher(const GpuExecutable& executable, Frame& frame, Allocate allocate)
      : executable_(executable), gpu_(executable.gpu), frame_(frame), allocate_(std::move(allocate)) {}

  // Appends the launches that do the work. Returns their variant, or null when there is nothing to do.
  const Variant* choose(const Work& work, std::vector<Choice>& choices);
  // `previous` is the launch just before it on the stream, if that is known.
  void launch(const Choice& choice, const Choice* previous, CUstream stream);
  void patch(CUgraphExec graph, CUgraphNode node, const Launch& launch);
  // One of the runtime's own kernels, which take one parameter.
  void launch_plain(CUfunction kernel, int64_t blocks, int threads, const void* parameter, CUstream stream) const;

  const std::byte* workspace() const { return workspace_.get(); }

 private:
  bool try_variant(const Variant& variant, std::vector<Choice>& choices);
  void reserve_workspace(const LibraryCall& library);
  // Valid until the next call.
  CUDA_KERNEL_NODE_PARAMS parameters_of(const Launch& launch);
  void encode(const plan::TensorMap& map, const Launch& launch, CUtensorMap& encoded) const;
  void check(CUresult result, std::string_view action, const Launch& launch) const;

  const GpuExecutable& executable_;
  const Gpu& gpu_;
  Frame& frame_;
  Allocate allocate_;
  Memory workspace_;
  int64_t workspace_bytes_ = 0;
  std::vector<CUtensorMap> arguments_;  // The tensor maps and then the words, as the kernel's struct lays them out.
  std::vector<void*> parameters_;
};

}  // namespace kiln::runtime::cuda
