#include "optimize/passes.h"
#include "support/containers.h"

namespace kiln {
namespace {

enum Role : uint8_t {
  Improves,   // Runs on the main network alone.
  Fits,       // Runs on every network.
  Legalizes,  // Runs on every network, and the scheduler relies on it.
};

struct Pass {
  std::string_view name;
  Network (*run)(const Network&, const Target&);
  Role role = Improves;
};

template <Network (*kRun)(const Network&)>
Network for_any_target(const Network& network, const Target& /*target*/) {
  return kRun(network);
}

// In the order in which they run.
constexpr Pass kPasses[] = {
    {"find_attention", find_attention},
    {"simplify_attention", for_any_target<simplify_attention>},
    {"widen_activations", for_any_target<widen_activations>},
    {"merge_sibling_matmuls", for_any_target<merge_sibling_matmuls>},
    {"multiply_codes", multiply_codes},
    {"fold_into_convolutions", for_any_target<fold_into_convolutions>},
    {"shorten_sorts", for_any_target<shorten_sorts>},
    {"split_statistics", split_statistics},
    {"expand_composites", expand_composites, Legalizes},
    {"split_long_rows", split_long_rows, Fits},
    // From here on each operand of a template is a plain view of something that can be stored.
    {"lay_out_operands", lay_out_operands, Legalizes},
};
// It comes last, so that the padding and repacking of weights happen once too.
constexpr std::string_view kSplit = "split_off_preparation";

Network run_passes(const Network& network, const Target& target, bool improves, const PassObserver& observer) {
  std::optional<Network> result;
  for (const auto& [name, run, role] : kPasses) {
    if (role == Improves && !improves) continue;
    if (role != Legalizes && contains(target.disabled_passes, std::string(name))) continue;
    observer.before(name);
    result = run(result ? *result : network, target);
    observer.after(name, *result);
  }
  return std::move(result).value();
}

}  // namespace

std::vector<PassName> pass_names() {
  std::vector<PassName> names;
  for (const Pass& pass : kPasses) names.push_back({pass.name, pass.role == Legalizes});
  names.push_back({kSplit, true});
  return names;
}

Network legalize(const Network& network, const Target& target) { return run_passes(network, target, false, {}); }

Optimized optimize(const Network& network, const Target& target, const PassObserver& observer) {
  const Network whole = run_passes(network, target, true, observer);
  observer.before(kSplit);
  Optimized optimized = split_off_preparation(whole);
  observer.after(kSplit, optimized.main);
  return optimized;
}

}  // namespace kiln
