// PyTorch's tensors and streams, through DLPack's C exchange API. All of these need the GIL.
#pragma once

#include <string_view>

#include "bindings.h"
#include "runtime/tensor.h"

namespace kiln::python {

// Finds the API. It runs once, when the module loads.
void connect_to_pytorch();
// Borrows from the tensor. `name` is for errors.
TensorView view_of(nb::handle tensor, std::string_view name);
void* data_of(nb::handle tensor);
void* current_stream(Device device);
// Tells autograd that each tensor of the tuple was written.
void bump_versions(nb::handle tensors);

}  // namespace kiln::python
