#include "bindings.h"
#include "support/error.h"

namespace kiln::python {
namespace {

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object type = nb::module_::import_("torch_kiln._errors").attr("BY_FAULT")[nb::cast(error.fault())];
    PyErr_SetString(type.ptr(), error.what());
  }
}

void bind_faults(nb::module_& module) {
  nb::enum_<Fault>(module, "Fault")
      .value("INPUT", Fault::Input)
      .value("INDEX", Fault::Index)
      .value("ASSERTION", Fault::Assertion)
      .value("UNSUPPORTED", Fault::Unsupported)
      .value("ENVIRONMENT", Fault::Environment)
      .value("OUT_OF_MEMORY", Fault::OutOfMemory)
      .value("INTERNAL", Fault::Internal);
  nb::register_exception_translator(translate_error);
}

}  // namespace
}  // namespace kiln::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  // Dynamo's caches keep compiled modules until after the interpreter has shut down.
  nanobind::set_leak_warnings(false);
  kiln::python::bind_faults(module);
  kiln::python::bind_registry(module);
  kiln::python::bind_compiler(module);
  kiln::python::bind_runner(module);
}
