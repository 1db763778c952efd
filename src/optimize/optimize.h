// Network to network: everything that happens before kernels are formed. No pass looks at a weight's value.
#pragma once

#include "network/network.h"
#include "support/target.h"

namespace kiln {

struct Optimized {
  // Runs once. Its inputs are the original weights, in order, and its outputs are the weights of `main`.
  Network preparation;
  Network main;
};

Optimized optimize(const Network& network, const Target& target);

// Only the rewrites that the scheduler relies on. For a preparation network, and the inner networks of control flow.
Network legalize(const Network& network, const Target& target);

}  // namespace kiln
