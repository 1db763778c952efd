// From recipes to engines, and to and from files.
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "compile/instance.h"
#include "format/choice.h"
#include "format/model_file.h"
#include "support/containers.h"
#include "tensors.h"

namespace kiln::python {
namespace {

using format::ModelFile;
using format::Recipe;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

struct BoundInstance {
  Instance instance;
  Device device;  // Whose current stream it prepares weights on.
};

std::vector<TensorView> views_of(const std::vector<nb::object>& weights) {
  return mapped(weights, [](const nb::object& weight) { return view_of(weight, "weight"); });
}

std::string_view chars_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::ndarray<nb::pytorch, uint8_t> as_tensor(const std::shared_ptr<std::byte>& memory, size_t bytes) {
  using Owner = std::shared_ptr<std::byte>;
  const nb::capsule owner(new Owner(memory), [](void* held) noexcept { delete static_cast<Owner*>(held); });
  return {memory.get(), {bytes}, owner};
}

BoundInstance build(const Recipe& recipe, const std::vector<nb::object>& weights) {
  const Device device = runtime::tensor_device(backend_of(recipe.options)->target());
  const std::vector<TensorView> views = views_of(weights);
  void* stream = current_stream(device);
  const nb::gil_scoped_release unlocked;
  return {{recipe.plans.get(), recipe.options, views, stream}, device};
}

void refit(BoundInstance& bound, const std::vector<nb::object>& weights) {
  const std::vector<TensorView> views = views_of(weights);
  void* stream = current_stream(bound.device);
  const nb::gil_scoped_release unlocked;
  bound.instance.refit(views, stream);
}

// The destination is a path, or a function that takes each stretch of bytes.
void write_model(nb::handle destination, const std::string& model, const std::vector<Recipe>& engines,
                 const std::map<std::string, nb::object>& tensors) {
  std::map<std::string, TensorView> views;
  for (const auto& [name, tensor] : tensors) views[name] = view_of(tensor, name);
  const auto write = [&](const format::Sink& sink) { format::write_model(sink, model, engines, views); };
  if (nb::isinstance<nb::bytes>(destination)) {
    const std::string path(chars_of(nb::borrow<nb::bytes>(destination)));
    const nb::gil_scoped_release unlocked;
    format::write_atomically(path, write);
    return;
  }
  // The function may keep what it gets, and an unbuffered file takes only so much at once.
  constexpr size_t kStretch = size_t{16} << 20;
  write([&](std::string_view bytes) {
    for (size_t start = 0; start < bytes.size(); start += kStretch) {
      destination(nb::bytes(bytes.data() + start, std::min(kStretch, bytes.size() - start)));
    }
  });
}

void bind_model_file(nb::module_& module) {
  nb::class_<ModelFile>(module, "ModelFile")
      .def("__init__",
           [](ModelFile* file, const nb::bytes& path) {
             new (file) ModelFile(format::open_file(std::string(chars_of(path))));
           })
      .def_static(
          "from_bytes", [](const nb::bytes& bytes) { return ModelFile(format::open_bytes(chars_of(bytes))); },
          nb::keep_alive<0, 1>())
      .def_prop_ro(
          "name",
          [](const ModelFile& file) { return nb::steal(PyUnicode_DecodeFSDefault(file.container().name().c_str())); })
      .def_prop_ro("version", [](const ModelFile& file) { return file.container().version(); })
      .def_prop_ro("model", &ModelFile::model)
      .def_prop_ro("options", &ModelFile::options, nb::rv_policy::copy)
      .def_prop_ro("is_for_cuda",
                   [](const ModelFile& file) { return file.options().device.kind == Device::Kind::Cuda; })
      .def("metadata", [](const ModelFile& file, const std::string& key) { return file.container().metadata(key); })
      .def("read", &ModelFile::read, Unlocked())
      .def("tensor_bytes",
           [](const ModelFile& file, const std::string& name) {
             const OwnedTensor& tensor = file.tensor(name);
             return as_tensor(tensor.memory, format::bytes_of(tensor.view()).size());
           })
      .def("engine", &ModelFile::engine);
}

}  // namespace

void bind_files(nb::module_& module) {
  nb::class_<BoundInstance>(module, "Instance")
      .def_prop_ro("engine", [](const BoundInstance& bound) { return bound.instance.engine(); })
      .def("refit", &refit);
  nb::class_<Recipe>(module, "Recipe")
      .def_ro("options", &Recipe::options, nb::rv_policy::copy)
      .def_ro("kernel_sources", &Recipe::kernel_sources)
      .def("build", &build);
  nb::class_<format::Choice>(module, "Choice")
      .def(nb::init<std::string_view, size_t>())
      .def("variant",
           [](const format::Choice& choice, const std::vector<int64_t>& sizes) { return choice.variant(sizes); });
  bind_model_file(module);
  module.def("write_model", &write_model);
  module.def("write_file", [](const nb::bytes& path, const nb::bytes& content) {
    format::write_atomically(std::string(chars_of(path)), [&](const format::Sink& sink) { sink(chars_of(content)); });
  });
  module.def("host_bytes", [](int64_t bytes) { return as_tensor(allocate_resident(bytes), bytes); });
}

}  // namespace kiln::python
