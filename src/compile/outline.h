// What an engine does at its usual sizes, for people to read.
#pragma once

#include <set>

#include "compile/options.h"
#include "network/network.h"
#include "plan/plan.h"

namespace kiln {

// JSON with the "steps" of the plan that the network compiled to, the bytes of its arena's "slots", and its "kernels".
// A step has its "name", its "origins", and the "bytes" and "operations" that it cannot do without.
std::string outline(const Network& network, const plan::Plan& plan, const Options& options);

// The types of the network's values. Where a product may round to TF32, float16 stands for that, being as exact.
std::set<DType> types_in(const Network& network, const Options& options);

}  // namespace kiln
