// The path of a call: arguments into slots, engines and PyTorch steps over the slots, and slots into the result.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <memory_resource>

#include "runtime/engine.h"
#include "support/containers.h"
#include "tensors.h"
#include "tree.h"

namespace kiln::python {
namespace {

struct EngineStep {
  std::shared_ptr<Engine> engine;
  Device device;  // Where the tensors lie.
  std::vector<int> inputs;
  // A slot, and the dimension to read if it holds a tensor.
  std::vector<std::pair<int, std::optional<int>>> size_inputs;
  // A slot, and a function from a shape and strides to a new tensor. PyTorch makes the outputs itself, since a tensor
  // that comes in through DLPack ignores record_stream() and cannot be resized.
  std::vector<std::pair<int, nb::object>> outputs;
  std::vector<int> size_outputs;
};

// The function returns a sequence with one value for each output.
struct PythonStep {
  nb::object function;
  std::vector<int> inputs;
  std::vector<int> outputs;
};

// A step, and the slots that nothing reads after it.
using Step = std::pair<std::variant<EngineStep, PythonStep>, std::vector<int>>;

template <class Item>
nb::object tuple_of(size_t size, const Item& item) {
  nb::object tuple = nb::steal(PyTuple_New(static_cast<Py_ssize_t>(size)));
  if (!tuple.is_valid()) throw nb::python_error();
  for (size_t i = 0; i < size; ++i) PyTuple_SET_ITEM(tuple.ptr(), i, item(i).release().ptr());
  return tuple;
}

// The state of one call. It lives on the stack, unless the model has hundreds of inputs.
class Frame {
 public:
  explicit Frame(const std::vector<nb::object>& initial) : slots_(initial.begin(), initial.end(), &memory_) {}

  Slots slots() { return slots_; }

  void run(const PythonStep& step, std::vector<StepTime>* /*times*/) {
    const nb::object results =
        step.function(*tuple_of(step.inputs.size(), [&](size_t i) { return slots_[step.inputs[i]]; }));
    for (size_t i = 0; i < step.outputs.size(); ++i) slots_[step.outputs[i]] = results[i];
  }

  void run(const EngineStep& step, std::vector<StepTime>* times) {
    const plan::Plan& plan = step.engine->plan();
    std::pmr::vector<TensorView> inputs(step.inputs.size(), &memory_);
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = view_of(slots_[step.inputs[i]], plan.inputs[i].name);
    std::pmr::vector<int64_t> size_inputs(step.size_inputs.size(), &memory_);
    for (size_t i = 0; i < size_inputs.size(); ++i) size_inputs[i] = read_size(step, i);
    std::pmr::vector<int64_t> size_outputs(step.size_outputs.size(), &memory_);
    const Call call{inputs, size_inputs,
                    [this, &step](int output, std::span<const int64_t> shape) { return allocate(step, output, shape); },
                    size_outputs, current_stream(step.device)};
    {
      const nb::gil_scoped_release unlocked;
      if (times == nullptr) {
        step.engine->run(call);
      } else {
        *times = concatenated(std::move(*times), step.engine->create_context()->profile(call));
      }
    }
    for (size_t i = 0; i < size_outputs.size(); ++i) slots_[step.size_outputs[i]] = nb::int_(size_outputs[i]);
    if (const std::vector<int>& updated = plan.updated_inputs; !updated.empty()) {
      bump_versions(tuple_of(updated.size(), [&](size_t i) { return slots_[step.inputs[updated[i]]]; }));
    }
  }

 private:
  int64_t read_size(const EngineStep& step, size_t index) const {
    const auto& [slot, dimension] = step.size_inputs[index];
    const nb::object value = dimension ? slots_[slot].attr("size")(*dimension) : slots_[slot];
    int64_t size = 0;
    if (!nb::isinstance<nb::int_>(value) || !nb::try_cast(value, size)) {
      fail(Fault::Input, "input {} must be an integer of 64 bits, and is {}", step.engine->plan().size_inputs[index],
           nb::repr(value).c_str());
    }
    return size;
  }

  void* allocate(const EngineStep& step, int output, std::span<const int64_t> shape) {
    const nb::gil_scoped_acquire locked;
    const std::vector<int64_t> strides = dense_strides(shape, step.engine->plan().outputs[output].order);
    const auto& [slot, make] = step.outputs[output];
    slots_[slot] = make(tuple_of(shape.size(), [&](size_t i) { return nb::int_(shape[i]); }),
                        tuple_of(shape.size(), [&](size_t i) { return nb::int_(strides[i]); }));
    return data_of(slots_[slot]);
  }

  std::array<std::byte, 24576> room_;
  std::pmr::monotonic_buffer_resource memory_{room_.data(), room_.size()};
  std::pmr::vector<nb::object> slots_;
};

struct Runner {
  std::vector<nb::object> initial;  // For each slot: a buffer, a constant, or None.
  std::vector<Parameter> parameters;
  std::vector<Step> steps;
  Tree result;

  nb::object run(const nb::tuple& args, const nb::dict& kwargs, std::vector<StepTime>* times) const {
    Frame frame(initial);
    flatten_arguments(parameters, args, kwargs, frame.slots());
    for (const auto& [step, finished] : steps) {
      std::visit([&](const auto& work) { frame.run(work, times); }, step);
      for (const int slot : finished) frame.slots()[slot].reset();
    }
    return result.rebuild(frame.slots());
  }
};

void bind_tree(nb::module_& module) {
  nb::class_<Tree> tree(module, "Tree");
  nb::enum_<Tree::Kind>(tree, "Kind")
      .value("LEAF", Tree::Kind::Leaf)
      .value("CONSTANT", Tree::Kind::Constant)
      .value("TUPLE", Tree::Kind::Tuple)
      .value("LIST", Tree::Kind::List)
      .value("DICT", Tree::Kind::Dict)
      .value("CUSTOM", Tree::Kind::Custom);
  tree.def(nb::init<Tree::Kind, std::string, int, nb::object, std::vector<Tree>>(), nb::arg("kind"), nb::arg("name"),
           nb::arg("slot") = 0, nb::arg("detail") = nb::none(), nb::arg("children") = nb::list());
  nb::class_<Parameter>(module, "Parameter").def(nb::init<nb::str, int, Tree>());
}

}  // namespace

void bind_runner(nb::module_& module) {
  connect_to_pytorch();
  bind_tree(module);
  nb::class_<EngineStep>(module, "EngineStep")
      .def(nb::init<std::shared_ptr<Engine>, Device, std::vector<int>, decltype(EngineStep::size_inputs),
                    decltype(EngineStep::outputs), std::vector<int>>());
  nb::class_<PythonStep>(module, "PythonStep").def(nb::init<nb::object, std::vector<int>, std::vector<int>>());
  nb::class_<Runner>(module, "Runner")
      .def(nb::init<std::vector<nb::object>, std::vector<Parameter>, std::vector<Step>, Tree>())
      .def("run", [](const Runner& runner, const nb::tuple& args,
                     const nb::dict& kwargs) { return runner.run(args, kwargs, nullptr); })
      .def("profile",
           [](const Runner& runner, const nb::tuple& args, const nb::dict& kwargs) {
             std::vector<StepTime> times;
             runner.run(args, kwargs, &times);
             return mapped(times, [](const StepTime& time) { return std::pair(time.name, time.microseconds); });
           })
      // The slots before the first step. The first of them hold the leaves of the arguments.
      .def("flatten", [](const Runner& runner, const nb::tuple& args, const nb::dict& kwargs) {
        std::vector<nb::object> slots = runner.initial;
        flatten_arguments(runner.parameters, args, kwargs, slots);
        return slots;
      });
}

}  // namespace kiln::python
