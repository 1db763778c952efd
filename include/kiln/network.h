// Builds a model by hand, from the primitives of kiln::Builder.
#pragma once

#include "kiln/model.h"
#include "network/builder.h"

namespace kiln {

// The weights match `network.weights`, lie on the host or on the device, and are copied. The model's inputs are the
// network's tensors and then its integers.
Model compile(const Network& network, std::span<const TensorView> weights, const ModelOptions& options = {});

}  // namespace kiln
