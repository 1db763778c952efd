// The pipeline from a network to a running engine.
#pragma once

#include "compile/options.h"
#include "network/network.h"
#include "runtime/engine.h"

namespace kiln {

// Takes a snapshot of the weights, which lie on the engine's device and match `network.weights`.
std::shared_ptr<Engine> compile(const Network& network, std::span<const TensorView> weights, const Options& options,
                                void* stream = nullptr);

}  // namespace kiln
