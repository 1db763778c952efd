#include "compile/tuner.h"

#include <cmath>
#include <map>

#include "compile/kernel_cache.h"
#include "runtime/program.h"
#include "support/containers.h"
#include "support/progress.h"

namespace kiln {
namespace {

// Launches in a row overlap as they do in a model.
constexpr int kRepeats = 4;
constexpr int kRounds = 3;
// What a winner's time must come under. A library also ends the overlap with the kernels around it.
constexpr double kShareForKernel = 0.98;
constexpr double kShareForLibrary = 0.93;

// The works of one problem, such as the same layer of each block.
struct Trial {
  std::vector<plan::Work*> works;
  std::vector<const plan::Variant*> contenders;  // The last is the one that runs unless another wins.
  std::optional<size_t> winner;
};

bool uses_library(const plan::Variant& variant) {
  return !std::ranges::all_of(variant.launches,
                              [](const auto& launch) { return std::holds_alternative<plan::KernelLaunch>(launch); });
}

std::vector<const plan::Variant*> contenders_of(const plan::Work& work) {
  std::vector<const plan::Variant*> contenders;
  for (const plan::Variant& variant : work.variants) {
    if (variant.on_trial) contenders.push_back(&variant);
  }
  const auto runs = [](const plan::Variant& variant) { return !variant.on_trial && variant.when.hint() != 0; };
  const auto usual = std::ranges::find_if(work.variants, runs);
  if (!contenders.empty()) contenders.push_back(usual != work.variants.end() ? &*usual : contenders[0]);
  return contenders;
}

// All that the times depend on. Our kernels hold the problem's sizes in their source or their arguments.
std::string describe(const plan::Plan& plan, const std::vector<const plan::Variant*>& contenders) {
  std::string description;
  for (const plan::Variant* contender : contenders) {
    for (const plan::Launch& launch : contender->launches) {
      const auto* call = std::get_if<plan::KernelLaunch>(&launch);
      description += text("\n{}", launch.index());
      if (call == nullptr) continue;
      description += text(" {:x} {} {}", std::hash<std::string>()(plan.kernels[call->kernel].source),
                          call->blocks.hint(), call->cluster);
      for (const plan::Argument& argument : call->arguments) {
        if (const Sym* size = std::get_if<Sym>(&argument)) description += text(" {}", size->hint());
      }
    }
  }
  return description;
}

// A plan that runs each contender at the usual sizes, on tensors whose values do not matter.
plan::Plan plan_of_trials(const plan::Plan& original, const std::vector<Trial*>& trials) {
  const auto flat = [](const Port& port) {
    return Port{port.name, {port.type.dtype, {element_count(port.type.shape).hint()}}, {0}};
  };
  plan::Plan plan{
      .device = original.device,
      .dependent_launch = original.dependent_launch,
      .inputs = mapped(original.inputs, flat),
      .outputs = mapped(original.outputs, flat),
      .weights = original.weights,
      .kernels = original.kernels,
      .slots = mapped(original.slots, [](const plan::Slot& slot) { return plan::Slot{slot.bytes.hint()}; })};
  for (int teams = 0; const Trial* trial : trials) {
    for (const plan::Variant* contender : trial->contenders) {
      plan::Variant repeated;
      for (int i = 0; i < kRepeats; ++i)
        repeated.launches = concatenated(std::move(repeated.launches), contender->launches);
      for (plan::Launch& launch : repeated.launches) {
        if (auto* call = std::get_if<plan::KernelLaunch>(&launch)) call->team = teams++;
      }
      // A library may refuse, which leaves nothing to time.
      plan.steps.emplace_back(plan::Work{std::to_string(plan.steps.size()), {repeated, {}}});
    }
  }
  plan.size_inputs = runtime::Program(plan).sizes.symbols();
  drop_unused_kernels(plan);
  return plan;
}

// The least time of each of the plan's steps.
std::vector<double> time_steps(runtime::Parts parts, const runtime::Backend& backend, Device device) {
  const plan::Plan& plan = parts.plan;
  std::vector<double> least(plan.steps.size(), INFINITY);
  int64_t bytes = plan::kAlignment;
  for (const Port& port : concatenated(concatenated(plan.inputs, plan.outputs), plan.weights)) {
    bytes = std::max(bytes, element_count(port.type.shape).hint() * byte_size(port.type.dtype));
  }
  runtime::Memory shared = backend.allocate(bytes);
  parts.weights = runtime::Arena([&](int64_t) { return shared; }, true);
  parts.weights.place(std::vector(plan.weights.size(), bytes));
  const auto counts = mapped(plan.inputs, [](const Port& port) { return port.type.shape[0].hint(); });
  constexpr std::array<int64_t, 1> kStrides{1};
  std::vector<TensorView> inputs(counts.size());
  for (size_t i = 0; i < counts.size(); ++i) {
    inputs[i] = {shared.get(), plan.inputs[i].type.dtype, device, {&counts[i], 1}, kStrides};
  }
  const auto sizes = mapped(plan.size_inputs, std::mem_fn(&Sym::hint));

  const auto context = backend.load(std::move(parts))->create_context();
  Progress progress(text("timing {} kernels", least.size()), kRounds);
  for (int round = 0; round < kRounds; ++round) {
    for (const auto& [name, time] : context->profile({inputs, sizes, [&](int, auto) { return shared.get(); }})) {
      least[std::stoul(name)] = std::min(least[std::stoul(name)], time);
    }
    progress.advance();
  }
  return least;
}

void run_trials(plan::Plan& plan, const std::vector<Trial*>& trials, const runtime::Backend& backend,
                const KernelCompiler& compiler, const Options& options) {
  // All kernels at once, which keeps the cores busy.
  runtime::Parts parts{.runtime_kernels = backend.runtime_kernels()};
  std::vector<plan::Kernel*> kernels = kernels_of(plan);
  for (plan::Kernel& kernel : parts.runtime_kernels) kernels.push_back(&kernel);
  compile_kernels(kernels, compiler, options);
  parts.plan = plan_of_trials(plan, trials);

  const std::vector<double> times = time_steps(std::move(parts), backend, options.device);
  auto time = times.begin();
  for (Trial* trial : trials) {
    const auto handicapped = mapped(trial->contenders, [&](const plan::Variant* contender) {
      return *time++ / (!contender->on_trial ? 1 : uses_library(*contender) ? kShareForLibrary : kShareForKernel);
    });
    trial->winner = std::ranges::min_element(handicapped) - handicapped.begin();
  }
}

void keep_winner(plan::Work& work, size_t winner) {
  std::vector<plan::Variant> kept;
  for (size_t contender = 0; plan::Variant& variant : work.variants) {
    if (!std::exchange(variant.on_trial, false)) {
      kept.push_back(std::move(variant));
    } else if (contender++ == winner) {
      kept.insert(kept.begin(), std::move(variant));
    }
  }
  // With fixed sizes, the winner is all that ever runs.
  if (!kept.empty() && always(kept[0].when) && !uses_library(kept[0])) kept.resize(1);
  work.variants = std::move(kept);
}

}  // namespace

void tune(plan::Plan& plan, const runtime::Backend& backend, const KernelCompiler& compiler, const Options& options) {
  const Target target = backend.target();
  const std::string machine =
      text("timings on {} with {} processors, {}", target.name, target.processors, compiler.identity);
  std::map<std::string, Trial> trials;
  for (plan::Step& step : plan.steps) {
    auto* work = std::get_if<plan::Work>(&step);
    const auto contenders = work != nullptr ? contenders_of(*work) : std::vector<const plan::Variant*>();
    if (contenders.empty()) continue;
    Trial& trial = trials[machine + describe(plan, contenders)];
    trial.works.push_back(work);
    trial.contenders = contenders;
  }
  if (trials.empty()) return;

  const KernelCache cache(options);
  std::vector<Trial*> open;
  for (auto& [key, trial] : trials) {
    if (const auto verdict = cache.find(key)) trial.winner = std::stoul(*verdict);
    if (!trial.winner) open.push_back(&trial);
  }
  if (!open.empty()) run_trials(plan, open, backend, compiler, options);
  for (auto& [key, trial] : trials) {
    if (contains(open, &trial)) cache.store(key, std::to_string(*trial.winner));
    for (plan::Work* work : trial.works) keep_winner(*work, *trial.winner);
  }
  drop_unused_kernels(plan);
}

}  // namespace kiln
