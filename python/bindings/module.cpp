#include <nanobind/stl/string_view.h>

#include "bindings.h"
#include "runtime/shared_library.h"
#include "support/build.h"
#include "support/error.h"
#include "support/interrupt.h"

namespace kiln::python {
namespace {

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object type = nb::module_::import_("torch_kiln._errors").attr("BY_FAULT")[nb::cast(error.fault())];
    // Unlike PyErr_SetString, this takes a message that is not UTF-8.
    PyErr_Format(type.ptr(), "%s", error.what());
  }
}

void raise_pending_signal() {
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void bind_faults(nb::module_& module) {
  nb::enum_<Fault>(module, "Fault")
      .value("INPUT", Fault::Input)
      .value("INDEX", Fault::Index)
      .value("ASSERTION", Fault::Assertion)
      .value("UNSUPPORTED", Fault::Unsupported)
      .value("ENVIRONMENT", Fault::Environment)
      .value("OUT_OF_MEMORY", Fault::OutOfMemory)
      .value("FILE", Fault::File)
      .value("INTERNAL", Fault::Internal);
  nb::register_exception_translator(translate_error);
}

void share_wheel_folders() {
  std::vector<std::string> folders;
  for (const nb::handle entry : nb::module_::import_("sys").attr("path")) {
    const nb::bytes path(nb::module_::import_("os").attr("fsencode")(nb::str(entry)));
    folders.emplace_back(path.c_str());
  }
  set_wheel_folders(std::move(folders));
}

}  // namespace
}  // namespace kiln::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  // Dynamo's caches keep compiled modules until after the interpreter has shut down.
  nanobind::set_leak_warnings(false);
  kiln::check_for_interrupt = kiln::python::raise_pending_signal;
  kiln::python::share_wheel_folders();
  module.def("version", &kiln::version);
  kiln::python::bind_faults(module);
  kiln::python::bind_registry(module);
  kiln::python::bind_compiler(module);
  kiln::python::bind_files(module);
  kiln::python::bind_input_spec(module);
  kiln::python::bind_outline(module);
  kiln::python::bind_runner(module);
}
