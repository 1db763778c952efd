// The pipeline from a network to a running engine.
#pragma once

#include "compile/options.h"
#include "network/network.h"
#include "runtime/engine.h"

namespace kiln {

// Takes a snapshot of the weights, which lie on the engine's device and match `network.weights`.
std::shared_ptr<Engine> compile(const Network& network, std::span<const TensorView> weights, const Options& options,
                                void* stream = nullptr);

// Builds the kernels that a GPU of this architecture (80, 89, 90, 120) would run. It needs NVRTC, but no GPU.
std::vector<plan::Kernel> compile_kernels_for_gpu(const Network& network, int architecture);

}  // namespace kiln
