// What an engine does at its usual sizes, for people to read.
#pragma once

#include "compile/options.h"
#include "network/network.h"
#include "plan/plan.h"

namespace kiln {

// JSON with the "steps" of the plan that the network compiled to, the bytes of its arena's "slots", and its "kernels".
// A step has its "name", its "origins", and the "bytes" and "operations" that it cannot do without.
std::string outline(const Network& network, const plan::Plan& plan, const Options& options);

}  // namespace kiln
