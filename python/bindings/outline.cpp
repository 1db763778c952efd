#include "compile/outline.h"

#include <nanobind/stl/string.h>

#include <algorithm>

#include "bindings.h"
#include "format/model_file.h"
#include "format/network_text.h"

namespace kiln::python {
namespace {

Network network_of(const format::Recipe& recipe) {
  return format::read_network(recipe.network.get(), recipe.kernel_sources);
}

}  // namespace

void bind_outline(nb::module_& module) {
  const auto of_recipe = [](const format::Recipe& recipe) {
    const Network network = network_of(recipe);
    const plan::Plan& plan = recipe.plans.get().main;
    // A file keeps no generated source.
    const bool has_sources = std::ranges::none_of(plan.kernels, &std::string::empty, &plan::Kernel::source);
    return outline(network, has_sources ? plan : compile(network, recipe.options).main, recipe.options);
  };
  module.def("outline", of_recipe, nb::call_guard<nb::gil_scoped_release>());
  module.def("types_in", [](const format::Recipe& recipe) {
    nb::list names;
    for (const DType type : types_in(network_of(recipe), recipe.options)) names.append(to_string(type));
    return names;
  });
}

}  // namespace kiln::python
