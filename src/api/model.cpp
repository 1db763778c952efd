// Models and their contexts.
#include "api/contents.h"
#include "kiln/network.h"
#include "runtime/strides.h"
#include "support/containers.h"

namespace kiln {
namespace {

using Contents = Model::Contents;
using runtime::bytes_in;
using runtime::tensor_device;

TensorSpec spec_of(const Port& port) {
  return {port.name, port.type.dtype, mapped(port.type.shape, [](Sym size) {
            return TensorSpec::Dimension{std::max<int64_t>(size.range().lo, 0), size.hint(), size.range().hi};
          })};
}

}  // namespace

struct Model::Context::State {
  // What an engine gives, unless the caller gave the memory.
  struct Slot {
    int result = -1;
    runtime::Arena arena;
    std::vector<int64_t> shape;
    std::vector<int64_t> strides;
    int64_t integer = 0;
  };
  struct Frame {
    std::vector<TensorView> views;
    std::vector<Slot> slots;
    std::vector<std::unique_ptr<kiln::Context>> contexts;  // One for each step.
  };

  explicit State(std::shared_ptr<const Contents> of)
      : model(std::move(of)), device(tensor_device(model->backend->target())) {
    for (OwnedTensor& tensor : state) {
      const int64_t bytes = bytes_in(tensor.shape, tensor.dtype);
      const runtime::Memory memory = model->backend->allocate(std::max<int64_t>(bytes, 1));
      if (bytes > 0) model->backend->upload(memory.get(), tensor.memory.get(), bytes, nullptr);
      tensor.memory = memory;
      tensor.device = device;
    }
    // A caller's graph may hold an address, so an arena that grows keeps what it had.
    const runtime::Arena empty([this](int64_t bytes) { return held.emplace_back(model->backend->allocate(bytes)); },
                               false);
    for (const Contents::Variant& variant : model->variants) {
      Frame& frame = frames.emplace_back(
          Frame{std::vector<TensorView>(variant.slots), {static_cast<size_t>(variant.slots), {.arena = empty}}});
      for (const auto& [slot, tensor] : variant.state) frame.views[slot] = state[tensor].view();
      for (int result = 0; const int slot : variant.results) frame.slots[slot].result = result++;
      for (const Contents::Step& step : variant.steps) frame.contexts.push_back(step.engine->create_context());
    }
  }

  int choose(std::span<const TensorView> given) {
    if (!model->choice) return 0;
    sizes.clear();
    for (const auto [leaf, axis] : model->choice->dimensions()) {
      const auto shape = given[model->input_of_leaf[leaf]].shape;
      if (axis >= std::ssize(shape)) return 0;
      sizes.push_back(shape[axis]);
    }
    if (sizes != chosen_sizes) chosen = model->choice->variant(sizes);
    chosen_sizes = sizes;
    return chosen;
  }

  static int64_t size_in(const TensorView& value, int dimension, Sym size) {
    if (dimension >= 0) {
      if (dimension < std::ssize(value.shape)) return value.shape[dimension];
      fail(Fault::Input, "the input that gives the size {} has rank {}", size, value.shape.size());
    }
    if (value.data == nullptr || value.dtype != DType::I64 || value.device != Device{} || !value.shape.empty()) {
      fail(Fault::Input, "input {} is an integer, so it must be an int64 of rank 0 on the host, and is {}[{}] on {}",
           size, value.dtype, join(value.shape), value.device);
    }
    return *static_cast<const int64_t*>(value.data);
  }

  // Kernels write an output while they still read the inputs.
  void claim(int result, const TensorView& output) {
    const runtime::Extent extent = runtime::extent_of(output);
    for (size_t i = 0; const auto& [other, covered] : callers) {
      if (output.data != nullptr && extent.intersects(covered) && runtime::overlap(output, other)) {
        fail(Fault::Input, "output {} needs memory of its own, but shares some with {}", result,
             i < model->inputs.size() ? text("input '{}'", model->inputs[i].name) : "another output");
      }
      ++i;
    }
    callers.emplace_back(output, extent);
  }

  void* place(Frame& frame, int position, const Port& port, std::span<const int64_t> shape, const Allocator& allocate) {
    Slot& slot = frame.slots[position];
    const int64_t bytes = bytes_in(shape, port.type.dtype);
    if (!std::ranges::equal(shape, slot.shape)) {
      slot.shape.assign(shape.begin(), shape.end());
      slot.strides = dense_strides(shape, port.order);
    }
    if (slot.result < 0) slot.arena.place({&bytes, 1});
    void* data = slot.result < 0 ? slot.arena[0] : allocate(slot.result, shape, bytes);
    frame.views[position] = {data, port.type.dtype, device, slot.shape, slot.strides};
    if (slot.result >= 0) claim(slot.result, frame.views[position]);
    return data;
  }

  void run(const Contents::Step& step, kiln::Context& context, Frame& frame, const Allocator& allocate, void* stream) {
    const plan::Plan& plan = step.engine->plan();
    inputs.clear();
    for (const int slot : step.inputs) inputs.push_back(frame.views[slot]);
    sizes.clear();
    for (const auto [slot, dimension] : step.size_inputs) {
      sizes.push_back(size_in(frame.views[slot], dimension, plan.size_inputs[sizes.size()]));
    }
    integers.resize(step.size_outputs.size());
    const auto place_output = [&](int output, std::span<const int64_t> shape) {
      return place(frame, step.outputs[output], plan.outputs[output], shape, allocate);
    };
    context.run({inputs, sizes, std::cref(place_output), integers, stream});
    for (size_t i = 0; const int slot : step.size_outputs) {
      frame.slots[slot].integer = integers[i++];
      frame.views[slot] = {&frame.slots[slot].integer, DType::I64};
    }
  }

  std::shared_ptr<const Contents> model;
  Device device;
  std::vector<OwnedTensor> state = model->state;
  std::vector<runtime::Memory> held;
  std::vector<Frame> frames;  // One for each variant.
  std::vector<int64_t> chosen_sizes;
  int chosen = 0;
  std::optional<uint64_t> last_stream;
  // Reused, so that a call allocates nothing.
  std::vector<TensorView> inputs;
  std::vector<TensorView> results;
  std::vector<std::pair<TensorView, runtime::Extent>> callers;  // The call's inputs, and then its outputs so far.
  std::vector<int64_t> sizes;
  std::vector<int64_t> integers;
};

Model::Context::Context(std::unique_ptr<State> state) : state_(std::move(state)) {}
Model::Context::Context(Context&&) noexcept = default;
Model::Context& Model::Context::operator=(Context&&) noexcept = default;
Model::Context::~Context() = default;

std::span<const TensorView> Model::Context::run(std::span<const TensorView> inputs, const Allocator& allocate,
                                                void* stream) {
  const Contents& model = *state_->model;
  if (inputs.size() != model.inputs.size()) {
    fail(Fault::Input, "the model takes {} inputs ({}), and got {}", model.inputs.size(),
         join(mapped(model.inputs, std::mem_fn(&TensorSpec::name))), inputs.size());
  }
  state_->callers.clear();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& [data, dtype, device, shape, strides] = inputs[i];
    if (data == nullptr && !contains(shape, 0)) {
      fail(Fault::Input, "input '{}' has elements, and its pointer is null", model.inputs[i].name);
    }
    if (strides.size() != shape.size()) {
      fail(Fault::Input, "input '{}' has {} sizes, and {} strides", model.inputs[i].name, shape.size(), strides.size());
    }
    state_->callers.emplace_back(inputs[i], runtime::extent_of(inputs[i]));
  }
  const int chosen = state_->choose(inputs);
  const Contents::Variant& variant = model.variants[chosen];
  State::Frame& frame = state_->frames[chosen];
  // An engine orders its own work across streams, and knows nothing of the memory that it shares with the others.
  const bool shares = variant.steps.size() > 1 || (model.choice && !model.state.empty());
  if (const auto id = shares ? model.backend->stream_id(stream) : std::nullopt; id && id != state_->last_stream) {
    check_errors();
    state_->last_stream = id;
  }
  for (size_t i = 0; i < inputs.size(); ++i) frame.views[variant.inputs[i]] = inputs[i];
  for (size_t i = 0; i < variant.steps.size(); ++i)
    state_->run(variant.steps[i], *frame.contexts[i], frame, allocate, stream);
  state_->results.clear();
  for (const int slot : variant.results) state_->results.push_back(frame.views[slot]);
  return state_->results;
}

std::span<const TensorView> Model::Context::run(std::span<const TensorView> inputs,
                                                std::span<const OutputBuffer> outputs, void* stream) {
  const auto room = [&outputs](int output, std::span<const int64_t> shape, size_t bytes) {
    const size_t given = output < std::ssize(outputs) ? outputs[output].bytes : 0;
    if (output >= std::ssize(outputs) || given < bytes) {
      fail(Fault::Input, "output {} has the shape [{}] and needs a buffer of {} bytes, but got {}", output, join(shape),
           bytes, output < std::ssize(outputs) ? std::to_string(given) : "none");
    }
    return outputs[output].data;
  };
  return run(inputs, room, stream);
}

void Model::Context::check_errors() {
  for (const State::Frame& frame : state_->frames) {
    for (const auto& context : frame.contexts) context->check_errors();
  }
}

Device Model::device() const { return tensor_device(contents_->backend->target()); }
const std::vector<TensorSpec>& Model::inputs() const { return contents_->inputs; }
const std::vector<TensorSpec>& Model::outputs() const { return contents_->outputs; }
Model::Context Model::create_context() const { return Context(std::make_unique<Context::State>(contents_)); }

size_t element_bytes(DType type) { return byte_size(type); }

Options overridden(Options options, const ModelOptions& changes) {
  options.device = changes.device.value_or(options.device);
  options.defer_input_checks = changes.defer_input_checks.value_or(options.defer_input_checks);
  options.simulator = changes.simulator;
  return options;
}

Model compile(const Network& network, std::span<const TensorView> weights, const ModelOptions& options) {
  if (!network.size_outputs.empty()) {
    fail(Fault::Unsupported, "a model gives only tensors: make an output of Builder::size for each integer");
  }
  const Options settings = overridden({}, options);
  Contents contents{.backend = backend_of(settings)};
  Contents::Variant& variant = contents.variants.emplace_back();
  Contents::Step& step = variant.steps.emplace_back();
  step.engine = Instance(compile(network, settings), settings, weights).engine();
  for (const Port& port : network.inputs) {
    contents.inputs.push_back(spec_of(port));
    step.inputs.push_back(variant.slots++);
  }
  for (const Sym size : network.size_inputs) {
    contents.inputs.push_back({to_string(size), DType::I64});
    step.size_inputs.push_back({variant.slots++, -1});
  }
  variant.inputs = row_major(variant.slots);
  for (const Network::Output& output : network.outputs) {
    contents.outputs.push_back(spec_of(output.port));
    step.outputs.push_back(variant.slots++);
  }
  variant.results = step.outputs;
  return Model(std::make_shared<const Contents>(std::move(contents)));
}

}  // namespace kiln
