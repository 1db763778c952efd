// The pipeline from a network to compiled plans.
#pragma once

#include "compile/options.h"
#include "network/network.h"
#include "runtime/backend.h"

namespace kiln {

// They hold no weight, and depend on none.
struct Plans {
  plan::Plan preparation;  // From the network's weights to those of `main`.
  plan::Plan main;
  // For each of the network's weights, the weight of `main` that is a plain copy of it, or else -1.
  std::vector<int> plain_copies;
  std::vector<plan::Kernel> runtime_kernels;
};

Plans compile(const Network& network, const Options& options);

std::shared_ptr<runtime::Backend> backend_of(const Options& options);
// The machine as the options would have it.
Target configured(Target target, const Options& options);

// Builds the kernels that a GPU of this architecture (80, 89, 90, 120) would run. It needs NVRTC, but no GPU.
std::vector<plan::Kernel> compile_kernels_for_gpu(const Network& network, int architecture);

}  // namespace kiln
