// Text comes as bytes, since a command line need not be valid UTF-8.
#include "format/input_spec.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace kiln::python {

void bind_input_spec(nb::module_& module) {
  nb::class_<InputSpec>(module, "InputSpec")
      .def(nb::new_([](const nb::bytes& spec) { return parse_input_spec({spec.c_str(), spec.size()}); }))
      .def_ro("min_shape", &InputSpec::min_shape)
      .def_ro("opt_shape", &InputSpec::opt_shape)
      .def_ro("max_shape", &InputSpec::max_shape)
      .def_ro("channels_last", &InputSpec::channels_last)
      .def_prop_ro("dtype", [](const InputSpec& spec) {
        return spec.dtype ? std::optional(to_string(*spec.dtype)) : std::nullopt;
      });
  module.def("type_name",
             [](const nb::bytes& name) { return to_string(parse_type_name({name.c_str(), name.size()})); });
}

}  // namespace kiln::python
