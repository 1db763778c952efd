// From a serialized program to engines.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "convert/block.h"
#include "convert/driver.h"
#include "format/model_file.h"
#include "optimize/optimize.h"
#include "partition/partition.h"
#include "support/containers.h"

namespace kiln::python {
namespace {

// A node and one of its results.
using Ref = std::pair<int, int>;
aten::TensorRef from_pair(Ref ref) { return {ref.first, ref.second}; }
Ref to_pair(aten::TensorRef ref) { return {ref.node, ref.result}; }

// A network only claims to be copyable, and nanobind would take it at its word.
struct Converted : std::shared_ptr<const ConvertedBlock> {};

void bind_options(nb::module_& module) {
  nb::class_<Device>(module, "Device").def("__init__", [](Device* device, bool cuda, int index) {
    new (device) Device{cuda ? Device::Kind::Cuda : Device::Kind::Cpu, index};
  });
  // Each property is a keyword of `compile`, but for those that the package derives, which start with an underscore.
  nb::class_<Options>(module, "Options")
      .def(nb::init<>())
      .def("__copy__", [](const Options& options) { return options; })
      .def_rw("_device", &Options::device)
      .def_rw("_matmul_tf32", &Options::matmul_tf32)
      .def_rw("_convolution_tf32", &Options::convolution_tf32)
      .def_rw("defer_input_checks", &Options::defer_input_checks)
      .def_rw("gpu_architecture", &Options::gpu_architecture)
      .def_rw("optimization_level", &Options::optimization_level)
      .def_rw("workspace_size", &Options::workspace_size)
      .def_rw("disabled_passes", &Options::disabled_passes)
      .def_rw("min_block_size", &Options::min_block_size)
      .def_rw("assume_dynamic_shape_support", &Options::assume_dynamic_shape_support)
      .def_rw("engine_cache_dir", &Options::engine_cache_dir)
      .def_rw("engine_cache_size", &Options::engine_cache_size)
      .def_rw("cache_built_engines", &Options::cache_built_engines)
      .def_rw("reuse_cached_engines", &Options::reuse_cached_engines)
      .def_rw("simulator", &Options::simulator)
      .def_rw("separate_buffers", &Options::separate_buffers);
}

void bind_program(nb::module_& module) {
  nb::class_<Segment>(module, "Segment").def_ro("in_engine", &Segment::in_engine).def_ro("nodes", &Segment::nodes);
  nb::class_<Partition>(module, "Partition")
      .def_ro("segments", &Partition::segments)
      .def_ro("reasons", &Partition::reasons);
  nb::class_<aten::Program>(module, "Program")
      .def(nb::new_(&aten::import_program))
      .def("refusals",
           [](const aten::Program& program, const Options& options) { return refusals(program.graph, options); })
      .def("partition", &partition)
      .def("convert", [](const aten::Program& program, std::vector<int> nodes, std::vector<int> measured,
                         const std::vector<Ref>& outputs, const std::vector<std::pair<int, Ref>>& updates,
                         const Options& options) {
        const auto update = [](const auto& item) { return std::pair(item.first, from_pair(item.second)); };
        const Block block{std::move(nodes), std::move(measured), mapped(outputs, from_pair), mapped(updates, update)};
        return Converted{std::make_shared<const ConvertedBlock>(convert_block(program, block, options))};
      });
}

void bind_network(nb::module_& module) {
  nb::class_<Converted>(module, "Network")
      .def("__str__", [](const Converted& block) { return to_string(block->network); })
      .def("inputs", [](const Converted& block) { return mapped(block->inputs, to_pair); })
      .def("size_inputs",
           [](const Converted& block) {
             return mapped(block->size_inputs,
                           [](const SizeSource& size) { return std::pair(to_pair(size.value), size.dimension); });
           })
      .def("weights", [](const Converted& block) { return mapped(block->network.weights, std::mem_fn(&Port::name)); })
      .def("gpu_binaries",
           [](const Converted& block, int architecture) {
             return mapped(compile_kernels_for_gpu(block->network, architecture), [](const plan::Kernel& kernel) {
               return nb::bytes(kernel.binary.data(), kernel.binary.size());
             });
           })
      .def("watch_passes",
           [](const Converted& block, const Options& options, const nb::callable& before, const nb::callable& after) {
             optimize(block->network, configured(backend_of(options)->target(), options),
                      {[&](std::string_view pass) { before(pass); },
                       [&](std::string_view pass, const Network& network) { after(pass, to_string(network)); }});
           })
      .def("recipe", [](const Converted& block, const Options& options) {
        return format::recipe_of({block, &block->network}, options);
      });
  module.def("pass_names", [] {
    return mapped(pass_names(), [](const PassName& pass) { return std::pair(pass.name, pass.required); });
  });
}

std::string step_name(const plan::Step& step) {
  return std::visit(Overloaded{[](const plan::Work& work) { return work.name; },
                               [](const plan::ReadSize& read) { return text("read {}", read.symbol); },
                               [](const plan::Branch&) { return std::string("branch"); },
                               [](const plan::Loop&) { return std::string("loop"); }},
                    step);
}

void bind_engine(nb::module_& module) {
  nb::class_<Engine>(module, "Engine")
      .def("check_errors", &Engine::check_errors, nb::call_guard<nb::gil_scoped_release>())
      .def("release_memory", &Engine::release_memory, nb::call_guard<nb::gil_scoped_release>())
      .def(
          "input_counts",
          [](const Engine& engine) { return std::pair(engine.plan().inputs.size(), engine.plan().size_inputs.size()); })
      .def("output_dtypes",
           [](const Engine& engine) {
             return mapped(engine.plan().outputs, [](const Port& port) { return to_string(port.type.dtype); });
           })
      .def("step_names", [](const Engine& engine) { return mapped(engine.plan().steps, step_name); })
      .def("kernel_sources", [](const Engine& engine) {
        return mapped(engine.plan().kernels,
                      [](const plan::Kernel& kernel) { return std::pair(kernel.name, kernel.source); });
      });
}

}  // namespace

void bind_compiler(nb::module_& module) {
  bind_options(module);
  bind_program(module);
  bind_network(module);
  bind_engine(module);
}

}  // namespace kiln::python
