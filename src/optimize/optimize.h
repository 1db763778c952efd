// Network to network: everything that happens before kernels are formed. No pass looks at a weight's value.
#pragma once

#include <functional>

#include "network/network.h"
#include "support/target.h"

namespace kiln {

struct Optimized {
  // Runs once. Its inputs are the original weights, in order, and its outputs are the weights of `main`.
  Network preparation;
  Network main;
};

struct PassName {
  std::string_view name;
  bool required;  // Whether it runs even if the target names it among the disabled passes.
};

// All passes, in the order in which they run.
std::vector<PassName> pass_names();

// Is told of each pass that runs on the main network.
struct PassObserver {
  std::function<void(std::string_view pass)> before = [](std::string_view) {};
  std::function<void(std::string_view pass, const Network&)> after = [](std::string_view, const Network&) {};
};

Optimized optimize(const Network& network, const Target& target, const PassObserver& observer = {});

// Only the rewrites that the scheduler relies on. For a preparation network, and the inner networks of control flow.
Network legalize(const Network& network, const Target& target);

}  // namespace kiln
