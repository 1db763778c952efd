#include "runtime/program.h"

#include "support/containers.h"

namespace kiln::runtime {
namespace {

using Kind = plan::Storage::Kind;

// Collects the words of one launch.
class LaunchIndexer {
 public:
  LaunchIndexer(SizeProgram& sizes, Launch& launch) : sizes_(sizes), launch_(launch) {}

  void add(const plan::KernelLaunch& call) {
    add_all(call.blocks, call.shared_bytes, call.arguments, call.tensor_maps);
  }
  void add(const plan::MatmulCall& call) {
    add_all(call.batch, call.m, call.n, call.k, call.a, call.b, call.out, call.bias, call.residual);
  }
  void add(const plan::ConvolutionCall& call) {
    add_all(call.x_shape, call.weight_shape, call.out_shape, call.x, call.weight, call.out, call.bias, call.residual);
  }
  template <class... Choices>
  void add(const std::variant<Choices...>& choice) {
    std::visit([this](const auto& chosen) { add(chosen); }, choice);
  }

 private:
  void add(Sym size) { launch_.words.push_back({Program::kNull, sizes_.add(size)}); }
  void add(const plan::Pointer& pointer) {
    const auto [kind, index] = pointer.storage;
    launch_.words.push_back({launch_.routine->address_of(pointer.storage), sizes_.add(pointer.byte_offset)});
    if (kind != Kind::Input && kind != Kind::Output) return;
    launch_.uses_caller_memory = true;
    launch_.uses_unstable_memory |= kind == Kind::Output || !launch_.routine->plan->inputs[index].stable;
  }
  void add(const std::optional<plan::Pointer>& pointer) {
    if (pointer) add(*pointer);
  }
  void add(const plan::Matrix& matrix) {
    add_all(matrix.data, matrix.batch_stride, matrix.row_stride, matrix.column_stride);
  }
  void add(const plan::TensorMap& map) { add_all(map.data, map.extents, map.byte_strides); }
  template <class T>
  void add(const std::vector<T>& items) {
    for (const T& item : items) add(item);
  }
  void add_all(const auto&... parts) { (add(parts), ...); }

  SizeProgram& sizes_;
  Launch& launch_;
};

class RoutineIndexer {
 public:
  RoutineIndexer(Program& program, const plan::Plan& plan, const Routine* outer)
      : program_(program),
        plan_(plan),
        routine_(program.routines.emplace_back()),
        first_kernel_(static_cast<int>(program.kernels.size())) {
    routine_.plan = &plan;
    routine_.checks = outer != nullptr && plan.checks.empty() ? outer->checks : &plan.checks;
    routine_.first_address = program.address_count;
    program.address_count = routine_.address_of({Kind::Scratch, static_cast<int>(plan.slots.size())});
    for (const auto& kernel : plan.kernels) program.kernels.push_back(&kernel);
  }

  const Routine* index() {
    for (const Port& port : plan_.inputs) add_sizes(port.type.shape);
    add_sizes(plan_.size_inputs);
    add_sizes(plan_.size_outputs);
    for (const plan::Step& step : plan_.steps) {
      const bool continues = std::holds_alternative<plan::Work>(step) && !routine_.steps.empty() &&
                             std::holds_alternative<plan::Work>(*routine_.steps.back().source);
      if (!continues) routine_.steps.push_back({.source = &step});
      std::visit([this](const auto& chosen) { add(chosen, routine_.steps.back()); }, step);
    }
    add_phases();
    return &routine_;
  }

 private:
  std::vector<int> add_sizes(const std::vector<Sym>& sizes) {
    return mapped(sizes, [this](Sym size) { return program_.sizes.add(size); });
  }
  void add_pointers(const std::vector<plan::Pointer>& pointers) {
    for (const auto& pointer : pointers) program_.sizes.add(pointer.byte_offset);
  }
  const Routine* add_inner(const plan::Plan& inner) { return RoutineIndexer(program_, inner, &routine_).index(); }

  void add(const plan::Work& work, Step& step) {
    if (step.sequence.works.empty()) step.sequence.id = program_.sequence_count++;
    step.sequence.publishes_status |= work.publishes_status;
    const auto index_launch = [this](const plan::Launch& source) {
      Launch launch{.source = &source, .routine = &routine_};
      if (const auto* call = std::get_if<plan::KernelLaunch>(&source)) launch.kernel = first_kernel_ + call->kernel;
      LaunchIndexer(program_.sizes, launch).add(source);
      return launch;
    };
    step.sequence.works.push_back({&work, mapped(work.variants, [&](const plan::Variant& variant) {
                                     return Variant{program_.sizes.add(variant.when),
                                                    mapped(variant.launches, index_launch)};
                                   })});
  }
  void add(const plan::ReadSize& read, Step& /*step*/) {
    add_sizes({read.symbol, read.source.byte_offset});
    read_symbols_.push_back(read.symbol);
    program_.reads.emplace(read.symbol, &read);
  }
  void add(const plan::Branch& branch, Step& step) {
    add_pointers(concatenated(concatenated({branch.condition}, branch.arguments), branch.results));
    step.first = add_inner(*branch.if_true);
    step.second = add_inner(*branch.if_false);
  }
  void add(const plan::Loop& loop, Step& step) {
    add_pointers(concatenated(concatenated({loop.verdict}, loop.arguments), concatenated(loop.results, loop.next)));
    step.first = add_inner(*loop.condition);
    step.second = add_inner(*loop.body);
  }

  // The first phase in which all of the sizes are known.
  Phase& phase_of(const std::vector<Sym>& sizes) {
    size_t phase = read_symbols_.size();
    const auto needs_last = [&](Sym size) { return depends_on(size, read_symbols_[phase - 1]); };
    while (phase > 0 && std::ranges::none_of(sizes, needs_last)) --phase;
    return routine_.phases[phase];
  }

  void add_phases() {
    for (size_t i = 0; i <= read_symbols_.size(); ++i) routine_.phases.push_back({.id = program_.phase_count++});
    for (int i = 0; const auto& [bytes, phase] : plan_.slots) {
      routine_.phases.at(phase).slots.push_back({routine_.address_of({Kind::Scratch, i++}), program_.sizes.add(bytes)});
    }
    for (int i = 0; const Port& port : plan_.outputs) {
      phase_of(port.type.shape).outputs.push_back({i++, add_sizes(port.type.shape)});
    }
    for (const Requirement& requirement : plan_.requirements) {
      program_.sizes.add(requirement.condition);
      phase_of({requirement.condition}).requirements.push_back(&requirement);
    }
  }

  Program& program_;
  const plan::Plan& plan_;
  Routine& routine_;
  int first_kernel_;
  std::vector<Sym> read_symbols_;
};

}  // namespace

int Routine::address_of(plan::Storage storage) const {
  size_t before = 0;
  switch (storage.kind) {
    case Kind::Status:
      return Program::kStatus;
    case Kind::HostStatus:
      return Program::kHostStatus;
    case Kind::Scratch:
      before += plan->weights.size();
      [[fallthrough]];
    case Kind::Weight:
      before += plan->outputs.size();
      [[fallthrough]];
    case Kind::Output:
      before += plan->inputs.size();
      [[fallthrough]];
    case Kind::Input:
      break;
  }
  return first_address + static_cast<int>(before) + storage.index;
}

Program::Program(const plan::Plan& plan) { RoutineIndexer(*this, plan, nullptr).index(); }

}  // namespace kiln::runtime
