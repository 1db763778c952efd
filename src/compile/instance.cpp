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

}  // namespace

Device tensor_device(const Target& target) { return target.real_gpu ? target.device : Device{}; }

Instance::Instance(const Plans& plans, const Options& options, std::span<const TensorView> weights, void* stream)
    : backend_(backend_of(options)),
      preparation_(parts_of(plans.preparation, plans, options, {})),
      prepared_(arena_on(backend_, options.separate_buffers)) {
  prepared_.place(mapped(plans.preparation.outputs, [](const Port& port) {
    const auto count = element_count(port.type.shape).constant();
    if (!count) fail(Fault::Internal, "the weight {} has the dynamic type {}", port.name, port.type);
    return *count > INT64_MAX / 8 ? INT64_MAX : *count * byte_size(port.type.dtype);
  }));
  prepare(weights, stream);
  engine_ = backend_->load(parts_of(plans.main, plans, options, prepared_));
}

void Instance::refit(std::span<const TensorView> weights, void* stream) {
  engine_->check_errors();
  prepare(weights, stream);
}

void Instance::prepare(std::span<const TensorView> weights, void* stream) {
  const Target target = backend_->target();
  const auto moves = [&](const TensorView& weight) { return target.is_cuda() && weight.device == Device{}; };
  const auto extents = mapped(weights, [&](const TensorView& weight) {
    return moves(weight) ? runtime::extent_of(weight) : runtime::Extent{};
  });
  runtime::Arena uploaded = arena_on(backend_, preparation_.separate_buffers);
  uploaded.place(mapped(extents, [](const runtime::Extent& extent) { return int64_t{extent.end - extent.begin}; }));
  std::vector<TensorView> inputs(weights.begin(), weights.end());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!moves(inputs[i])) continue;
    const auto [begin, end] = extents[i];
    inputs[i].device = tensor_device(target);
    if (begin == end) continue;
    backend_->upload(uploaded[i], reinterpret_cast<const void*>(begin), end - begin, stream);
    inputs[i].data = uploaded[i] + (reinterpret_cast<intptr_t>(inputs[i].data) - begin);
  }

  const auto context = backend_->load(preparation_)->create_context();
  context->run({.inputs = inputs, .allocate = [&](int index, auto) { return prepared_[index]; }, .stream = stream});
  context->check_errors();
}

}  // namespace kiln
