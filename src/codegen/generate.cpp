#include "codegen/generate.h"

#include "codegen/cpu/emit.h"
#include "codegen/cuda/emit.h"
#include "optimize/optimize.h"
#include "support/containers.h"

namespace kiln {
namespace {

template <class Work>
bool is_a(const std::vector<std::vector<Task>>& launches, size_t step) {
  return step < launches.size() && std::holds_alternative<Work>(launches[step][0].work);
}

std::shared_ptr<plan::Plan> generate_inner(const Network& network, Target target) {
  target.tunes = false;
  return std::make_shared<plan::Plan>(generate(legalize(network, target), target));
}

plan::Step emit_opaque(PlanWriter& writer, const Task& task, const Opaque& call) {
  const Target& target = writer.target();
  const Node& node = *call.node;
  std::vector<plan::Pointer> arguments =
      mapped(call.arguments, [&](Expr first) { return writer.pointer(task.slots[first->slot], first->index); });
  const auto results = mapped(call.results, [&](int slot) { return writer.pointer(task.slots[slot]); });
  if (const auto* read = node.as<op::ReadSize>()) {
    return plan::ReadSize{arguments[0], read->symbol, node.origin ? node.origin->place() : ""};
  }
  if (const auto* branch = node.as<op::Branch>()) {
    return plan::Branch{arguments[0], generate_inner(*branch->if_true, target),
                        generate_inner(*branch->if_false, target), slice_of(arguments, 1, arguments.size()), results};
  }
  const auto temporary = [&](const TensorType& type) {
    return writer.pointer(writer.temporary(type.dtype, element_count(type.shape)));
  };
  if (const auto* loop = node.as<op::Loop>()) {
    return plan::Loop{generate_inner(*loop->condition, target),
                      generate_inner(*loop->body, target),
                      temporary({DType::Bool, {}}),
                      arguments,
                      results,
                      mapped(result_types(node), temporary)};
  }
  const auto& kernel = *node.as<op::CustomKernel>();
  if (!target.is_cuda()) fail(Fault::Unsupported, "{} is CUDA source, and runs only on a GPU", task.name);
  auto& kernels = writer.plan().kernels;
  plan::KernelLaunch launch{.kernel = static_cast<int>(kernels.size()),
                            .blocks = kernel.blocks,
                            .threads = kernel.threads,
                            .separate_arguments = true};
  kernels.push_back({kernel.name, kernel.source});
  for (const plan::Pointer& pointer : concatenated(arguments, results)) launch.arguments.emplace_back(pointer);
  launch.arguments.insert(launch.arguments.end(), kernel.sizes.begin(), kernel.sizes.end());
  return plan::Work{task.name, {{1, {launch}}}};
}

}  // namespace

plan::Plan generate(const Network& network, Target target) {
  target.tunes &= !network.runs_once;
  auto [buffers, launches, beside] = schedule(network, target);
  std::vector<size_t> last_use(buffers.size());
  size_t last_check = SIZE_MAX;
  for (size_t step = 0; step < launches.size(); ++step) {
    for (const Task& task : launches[step]) {
      for (const Binding& slot : task.slots) last_use[slot.buffer] = step;
      if (!task.checks.empty()) last_check = step;
    }
  }

  PlanWriter writer(target, buffers);
  for (size_t step = 0; step < launches.size(); ++step) {
    const std::vector<Task>& tasks = launches[step];
    const bool ends_team = step + 1 == launches.size() || !beside[step + 1];
    writer.start_step(beside[step], ends_team && is_a<Loops>(launches, step) && is_a<Product>(launches, step + 1));
    for (const Task& task : tasks) {
      for (const int buffer : task.writes) writer.allocate(buffer);
      for (const Value check : task.checks) writer.check_number(check);
    }
    if (const auto* call = std::get_if<Opaque>(&tasks[0].work)) {
      writer.finish_step(emit_opaque(writer, tasks[0], *call));
    } else {
      writer.finish_step(target.is_cuda() ? cuda::emit(writer, tasks) : cpu::emit(writer, tasks[0]));
    }
    for (const Task& task : tasks) {
      for (const Binding& slot : task.slots) {
        if (last_use[slot.buffer] == step) writer.release(slot.buffer);
      }
    }
    if (target.is_cuda() && step >= last_check && ends_team) {
      last_check = SIZE_MAX;
      writer.start_step(false);
      writer.finish_step(cuda::publish_status(writer));
    }
  }

  plan::Plan plan = writer.finish();
  plan.device = target.device;
  plan.dependent_launch = target.has_dependent_launch();
  plan.inputs = network.inputs;
  plan.size_inputs = network.size_inputs;
  plan.updated_inputs = mapped(network.updates, std::mem_fn(&Network::Update::input));
  plan.outputs = mapped(network.outputs, std::mem_fn(&Network::Output::port));
  plan.size_outputs = network.size_outputs;
  plan.weights = network.weights;
  plan.requirements = concatenated(network.requirements, plan.requirements);
  return plan;
}

}  // namespace kiln
