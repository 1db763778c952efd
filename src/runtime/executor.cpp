#include "runtime/executor.h"

#include "support/containers.h"

namespace kiln::runtime {
namespace {

using Kind = plan::Storage::Kind;

bool is_aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % plan::kAlignment == 0; }

std::string filled_in(std::string message, std::string_view field, int64_t value) {
  for (size_t at = message.find(field); at != std::string::npos; at = message.find(field, at)) {
    message.replace(at, field.size(), std::to_string(value));
  }
  return message;
}

}  // namespace

Executor::Executor(std::shared_ptr<const Executable> executable, const Allocate& allocate)
    : executable_(std::move(executable)), frame_(executable_->program) {
  const auto& [plan, runtime_kernels, weights, defer_input_checks, separate_buffers] = executable_->parts;
  const Program& program = executable_->program;
  const Arena empty(allocate, separate_buffers);
  phases_.resize(program.phase_count, {empty});
  staging_.resize(plan.inputs.size() + plan.outputs.size(), empty);
  disjoint_extents_.resize(plan.inputs.size());
  for (int i = 0; i < std::ssize(plan.weights); ++i) {
    frame_.addresses[program.main().address_of({Kind::Weight, i})] = weights[i];
  }
}

int64_t Executor::arena_bytes() const {
  int64_t bytes = 0;
  for (const PhaseState& phase : phases_) bytes += phase.arena.capacity();
  for (const Arena& arena : staging_) bytes += arena.capacity();
  return bytes;
}

void Executor::execute(const Call& call) {
  const Routine& main = executable_->program.main();
  bind_sizes(call);
  if (!main.plan->updated_inputs.empty()) refuse_overlaps(call);
  bind_inputs(call);
  run_routine(main, &call);
  for (const StridedCopy& back : copies_back_) copy(back);
  for (size_t i = 0; i < call.size_outputs.size(); ++i) call.size_outputs[i] = frame_(main.plan->size_outputs[i]);
}

void Executor::bind_sizes(const Call& call) {
  executable_->signature.gather_sizes(call, numbers_);
  if (bound_ && numbers_ == bound_sizes_) return;
  bound_ = false;
  // What an earlier call read from its data must not make equal sizes look different.
  for (const auto& [symbol, step] : executable_->program.reads) frame_[symbol] = symbol.range().lo;
  executable_->signature.bind(numbers_, frame_);
  bound_sizes_ = numbers_;
  bound_ = true;
}

void Executor::refuse_overlaps(const Call& call) {
  const plan::Plan& plan = executable_->parts.plan;
  extents_.clear();
  for (const TensorView& input : call.inputs) extents_.push_back(extent_of(input));
  const auto refuse_pair = [&](size_t updated, size_t other) {
    if (updated != other && extents_[updated].intersects(extents_[other]) &&
        overlap(call.inputs[updated], call.inputs[other])) {
      fail(Fault::Input, "input '{}' is updated in place, so it must not share memory with input '{}'",
           plan.inputs[updated].name, plan.inputs[other].name);
    }
  };
  // Most inputs of a model with state stay where they are, and pairs of those need no second look.
  for (size_t i = 0; i < extents_.size(); ++i) {
    const bool dense = is_dense(call.inputs[i], plan.inputs[i].order);
    if (dense && extents_[i] == disjoint_extents_[i]) continue;
    for (const int updated : plan.updated_inputs) refuse_pair(updated, i);
    if (!contains(plan.updated_inputs, static_cast<int>(i))) continue;
    if (!dense && overlaps_itself(call.inputs[i])) {
      fail(Fault::Input,
           "input '{}' is updated in place, so its elements must not share memory, but it has shape [{}] "
           "and strides [{}]",
           plan.inputs[i].name, join(call.inputs[i].shape), join(call.inputs[i].strides));
    }
    for (size_t other = 0; other < extents_.size(); ++other) refuse_pair(i, other);
  }
  for (size_t i = 0; i < extents_.size(); ++i) {
    disjoint_extents_[i] = is_dense(call.inputs[i], plan.inputs[i].order) ? extents_[i] : Extent{};
  }
}

std::byte* Executor::staging_buffer(int address, int64_t bytes) {
  Arena& arena = staging_[address - executable_->program.main().first_address];
  arena.place({&bytes, 1});
  return arena[0];
}

void Executor::bind_inputs(const Call& call) {
  const Routine& main = executable_->program.main();
  copies_back_.clear();
  for (int i = 0; i < std::ssize(call.inputs); ++i) {
    const TensorView& input = call.inputs[i];
    const Order& order = main.plan->inputs[i].order;
    const int address = main.first_address + i;
    frame_.addresses[address] = static_cast<std::byte*>(input.data);
    if ((is_aligned(input.data) && is_dense(input, order)) || count_of(input.shape) == 0) continue;

    frame_.addresses[address] = staging_buffer(address, bytes_in(input.shape, input.dtype));
    const auto packing = StridedCopy::packing(frame_.addresses[address], input, order);
    copy(packing);
    if (contains(main.plan->updated_inputs, i)) copies_back_.push_back(packing.reversed());
  }
}

void Executor::bind_outputs(const Phase& phase, const Call& call) {
  const Routine& main = executable_->program.main();
  for (const auto& [index, shape] : phase.outputs) {
    const Port& port = main.plan->outputs[index];
    numbers_.clear();
    for (const int size : shape) numbers_.push_back(frame_.values[size]);
    if (std::ranges::any_of(numbers_, [](int64_t size) { return size < 0; })) {
      fail(Fault::Input, "these inputs give output '{}' the negative shape [{}]", port.name, join(numbers_));
    }
    auto* data = static_cast<std::byte*>(call.allocate(index, numbers_));
    const int address = main.address_of({Kind::Output, index});
    const int64_t count = count_of(numbers_);
    frame_.addresses[address] = data;
    if (count == 0) continue;
    if (data == nullptr)
      fail(Fault::OutOfMemory, "got no memory for output '{}' of shape [{}]", port.name, join(numbers_));
    if (is_aligned(data)) continue;
    frame_.addresses[address] = staging_buffer(address, bytes_in(numbers_, port.type.dtype));
    copies_back_.push_back(StridedCopy::dense(data, frame_.addresses[address], port.type.dtype, count));
  }
}

void Executor::enter(const Phase& phase, const Call* call) {
  auto& [arena, generation] = phases_[phase.id];
  const bool poisons = executable_->parts.separate_buffers;
  if (generation != frame_.generation || poisons) {
    for (const Requirement* requirement : phase.requirements) executable_->signature.check(*requirement, frame_);
    numbers_.clear();
    for (const Word slot : phase.slots) numbers_.push_back(frame_.values[slot.value]);
    if (arena.place(numbers_)) ++frame_.generation;
    for (size_t i = 0; i < phase.slots.size(); ++i) {
      frame_.addresses[phase.slots[i].address] = arena[i];
      if (poisons && numbers_[i] > 0) fill(arena[i], kPoison, numbers_[i]);
    }
    generation = frame_.generation;
  }
  if (call != nullptr) bind_outputs(phase, *call);
}

void Executor::run_routine(const Routine& routine, const Call* call) {
  auto phase = routine.phases.begin();
  enter(*phase, call);
  for (const Step& step : routine.steps) {
    std::visit(Overloaded{[&](const plan::Work&) { launch(step.sequence); },
                          [&](const plan::ReadSize& read) {
                            read_size(routine, read);
                            enter(*++phase, call);
                          },
                          [&](const plan::Branch& branch) {
                            const Routine* chosen =
                                read_condition(routine, branch.condition) ? step.first : step.second;
                            run_inner(*chosen, routine, branch.arguments, branch.results);
                          },
                          [&](const plan::Loop& loop) { run_loop(routine, step, loop); }},
               *step.source);
  }
}

void Executor::read_size(const Routine& routine, const plan::ReadSize& step) {
  raise_failed_check(routine);
  int64_t value = 0;
  read(&value, frame_(routine, step.source), sizeof value);
  const auto [lo, hi] = step.symbol.range();
  if (value < lo || value > hi) {
    fail(Fault::Assertion, "the model requires {0} {1}, but got {0} = {2} (from the data{3})", step.symbol,
         value < lo ? text(">= {}", lo) : text("<= {}", hi), value, step.place);
  }
  if (step.symbol.constant()) return;
  bound_ = false;
  frame_[step.symbol] = value;
  frame_.evaluate();
}

bool Executor::read_condition(const Routine& routine, const plan::Pointer& condition) {
  raise_failed_check(routine);
  uint8_t holds = 0;
  read(&holds, frame_(routine, condition), 1);
  return holds != 0;
}

void Executor::run_inner(const Routine& inner, const Routine& outer, std::span<const plan::Pointer> arguments,
                         std::span<const plan::Pointer> results) {
  for (int i = 0; const auto& argument : arguments) {
    frame_.addresses[inner.address_of({Kind::Input, i++})] = frame_(outer, argument);
  }
  for (int i = 0; const auto& result : results) {
    frame_.addresses[inner.address_of({Kind::Output, i++})] = frame_(outer, result);
  }
  run_routine(inner, nullptr);
  // Checks are numbered within their plan, so none may be pending when the plan changes.
  if (inner.checks != outer.checks) raise_failed_check(inner);
}

void Executor::run_loop(const Routine& routine, const Step& step, const plan::Loop& loop) {
  const auto carry = [&](const std::vector<plan::Pointer>& from) {
    for (size_t i = 0; i < loop.results.size(); ++i) {
      const auto& [dtype, shape] = loop.body->inputs[i].type;
      const int64_t count = count_of(mapped(shape, [&](Sym size) { return frame_(size); }));
      if (count > 0) copy(StridedCopy::dense(frame_(routine, loop.results[i]), frame_(routine, from[i]), dtype, count));
    }
  };
  std::vector<plan::Pointer> arguments = loop.arguments;
  std::ranges::copy(loop.results, arguments.begin());
  raise_failed_check(routine);
  for (carry(loop.arguments);; carry(loop.next)) {
    run_inner(*step.first, routine, arguments, {&loop.verdict, 1});
    if (!read_condition(routine, loop.verdict)) return;
    run_inner(*step.second, routine, arguments, loop.next);
  }
}

void Executor::raise_failed_check(const Routine& routine) {
  if (routine.checks->empty()) return;
  plan::Status status{};
  read(&status, frame_.addresses[Program::kStatus], sizeof status);
  if (status.failed_check == 0) return;
  clear_status();
  const auto& [fault, message] = routine.checks->at(status.failed_check - 1);
  throw Error(fault, filled_in(filled_in(message, "{value}", status.value), "{bound}", status.bound));
}

std::string Executor::label(const Work& work, const Variant& variant) const {
  const auto names = mapped(variant.launches, [&](const Launch& launch) -> std::string {
    if (launch.kernel >= 0) return executable_->program.kernels[launch.kernel]->name;
    return std::holds_alternative<plan::MatmulCall>(*launch.source) ? "cuBLASLt" : "cuDNN";
  });
  return text("{} [{}]", work.source->name, join(names));
}

}  // namespace kiln::runtime
