#pragma once

#include "network/network.h"
#include "plan/plan.h"
#include "support/target.h"

namespace kiln {

// Schedules a legalized network and emits its kernels as source, each distinct one once. Compiles nothing.
plan::Plan generate(const Network& network, Target target);

}  // namespace kiln
