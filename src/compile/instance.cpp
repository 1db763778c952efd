#include "compile/instance.h"

#include "runtime/strides.h"
#include "support/containers.h"

namespace kiln {
namespace {

runtime::Parts parts_of(const plan::Plan& plan, const Plans& plans, const Options& options, runtime::Arena weights) {
  return {plan, plans.runtime_kernels, std::move(weights), options.defer_input_checks, options.separate_buffers};
}

runtime::Arena arena_on(const std::shared_ptr<runtime::Backend>& backend, bool separate) {
  return {[backend](int64_t bytes) { return backend->allocate(bytes); }, separate};
}

// Moves the tensor, with its strides.
void upload(const runtime::Backend& backend, TensorView& tensor, std::byte* to, void* stream) {
  const auto [begin, end] = runtime::extent_of(tensor);
  backend.upload(to, reinterpret_cast<const void*>(begin), end - begin, stream);
  tensor.data = to + (reinterpret_cast<intptr_t>(tensor.data) - begin);
}

}  // namespace

Instance::Instance(const Plans& plans, const Options& options, std::span<const TensorView> weights, void* stream)
    : backend_(backend_of(options)),
      preparation_(parts_of(plans.preparation, plans, options, {})),
      plain_copies_(plans.plain_copies),
      prepared_(arena_on(backend_, options.separate_buffers)) {
  prepared_.place(mapped(plans.preparation.outputs, [](const Port& port) {
    ensure(element_count(port.type.shape).constant().has_value(), "the weight {} is a {}", port.name, port.type);
    return runtime::bytes_in(mapped(port.type.shape, std::mem_fn(&Sym::hint)), port.type.dtype);
  }));
  prepare(weights, stream);
  engine_ = backend_->load(parts_of(plans.main, plans, options, prepared_));
}

void Instance::refit(std::span<const TensorView> weights, void* stream) {
  engine_->check_errors();
  prepare(weights, stream);
}

void Instance::prepare(std::span<const TensorView> weights, void* stream) {
  const std::vector<Port>& ports = preparation_.plan.inputs;
  if (weights.size() != ports.size()) {
    fail(Fault::Input, "the network has {} weights, and got {}", ports.size(), weights.size());
  }
  const Target target = backend_->target();
  std::vector<TensorView> inputs(weights.begin(), weights.end());
  std::vector<size_t> staged;
  for (size_t i = 0; i < inputs.size(); ++i) {
    TensorView& weight = inputs[i];
    const TensorType type{weight.dtype, {weight.shape.begin(), weight.shape.end()}};
    if (type != ports[i].type || weight.strides.size() != weight.shape.size()) {
      fail(Fault::Input, "the weight {} must be a {} with a stride for each dimension, and is a {}", ports[i].name,
           ports[i].type, type);
    }
    if (!target.is_cuda() || weight.device != Device{}) continue;
    weight.device = runtime::tensor_device(target);
    if (contains(weight.shape, 0)) continue;
    if (plain_copies_[i] < 0 || !runtime::is_dense(weight, ports[i].order)) {
      staged.push_back(i);
      continue;
    }
    // It needs no second place on the GPU: the preparation copies it onto itself.
    upload(*backend_, weight, prepared_[plain_copies_[i]], stream);
  }
  runtime::Arena stage = arena_on(backend_, preparation_.separate_buffers);
  stage.place(mapped(staged, [&](size_t i) {
    const auto [begin, end] = runtime::extent_of(inputs[i]);
    return int64_t{end - begin};
  }));
  for (size_t i = 0; i < staged.size(); ++i) upload(*backend_, inputs[staged[i]], stage[i], stream);

  const auto context = backend_->load(preparation_)->create_context();
  context->run({.inputs = inputs, .allocate = [&](int index, auto) { return prepared_[index]; }, .stream = stream});
  context->check_errors();
}

}  // namespace kiln
