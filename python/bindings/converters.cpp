// Python's converters in the one registry. Each is traced to an ATen graph, which is converted in its node's place.
#include <dlfcn.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "convert/registry.h"
#include "support/containers.h"

namespace kiln::python {
namespace {

// The registry outlives the interpreter, so it holds a converter's number and never a Python object.
nb::object ask(const char* question, int converter, const aten::Node& node) {
  return nb::module_::import_("torch_kiln._lowering.converters").attr(question)(converter, node.key);
}

// The graph's inputs are the node's tensors, and then its integers and the constants that the converter made.
std::vector<Value> convert(int converter, const Conversion& conversion) {
  const auto [json, refusal] = nb::cast<std::pair<std::string, std::string>>(ask("expand", converter, conversion.node));
  if (!refusal.empty()) throw Error(Fault::Unsupported, refusal);
  const aten::Graph graph = aten::import_program(json).graph;
  std::vector<Value> inputs = mapped(tensor_arguments(conversion.node), std::cref(conversion.value_of));
  for (const int constant : slice_of(graph.inputs, inputs.size(), graph.inputs.size())) {
    const auto* tensor = std::get_if<aten::TensorMeta>(&graph.nodes[constant].results.at(0));
    inputs.push_back(tensor != nullptr ? conversion.net.weight({graph.nodes[constant].origin->node, tensor->type})
                                       : nullptr);
  }
  return conversion.inline_graph(graph, inputs);
}

// The library stays loaded, and finds Kiln's symbols in this module, which Python has loaded for itself alone.
void load_converters(const std::string& own_path, const std::string& path) {
  dlopen(own_path.c_str(), RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
  void* library = dlopen(path.c_str(), RTLD_NOW);
  void* entry = library != nullptr ? dlsym(library, "kiln_add_converters") : nullptr;
  if (entry == nullptr) fail(Fault::Environment, "cannot load converters: {}", dlerror());
  reinterpret_cast<void (*)(Registry&)>(entry)(Registry::global());
}

struct Registration {
  std::shared_ptr<const Converter> converter;
};

}  // namespace

void bind_registry(nb::module_& module) {
  nb::class_<Registration>(module, "Registration").def("remove", [](const Registration& registration) {
    Registry::global().remove(*registration.converter);
  });
  module.def("add_converter", [](const std::string& op, int number, bool high_priority, bool supports_dynamic_shapes) {
    return Registration{Registry::global().add(
        op, {.convert = [number](const Conversion& conversion) { return convert(number, conversion); },
             .validator = [number](const aten::Node& node) { return nb::cast<bool>(ask("validate", number, node)); },
             .priority = high_priority ? Priority::High : Priority::Standard,
             .supports_dynamic_shapes = supports_dynamic_shapes})};
  });
  module.def("load_converters", &load_converters);
  module.def("operators", [] { return Registry::global().operators(); });
  module.def("extended_operators", [] { return Registry::global().extended_operators(); });
}

}  // namespace kiln::python
