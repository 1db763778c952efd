// The parts of the module torch_kiln._core.
#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

namespace nb = nanobind;

void bind_registry(nb::module_& module);
void bind_compiler(nb::module_& module);
void bind_files(nb::module_& module);
void bind_input_spec(nb::module_& module);
void bind_outline(nb::module_& module);
void bind_runner(nb::module_& module);

}  // namespace kiln::python
