#include "plan/plan.h"

#include <span>

#include "support/containers.h"

namespace kiln::plan {

void drop_unused_kernels(Plan& plan) {
  std::vector<int> used;
  for (Step& step : plan.steps) {
    auto* work = std::get_if<Work>(&step);
    for (Variant& variant : work != nullptr ? work->variants : std::span<Variant>()) {
      for (Launch& launch : variant.launches) {
        if (auto* call = std::get_if<KernelLaunch>(&launch)) call->kernel = position_or_append(used, call->kernel);
      }
    }
  }
  plan.kernels = mapped(used, [&](int kernel) { return std::move(plan.kernels[kernel]); });
}

}  // namespace kiln::plan
