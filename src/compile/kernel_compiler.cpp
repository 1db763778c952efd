#include "compile/kernel_compiler.h"

#include <omp.h>

#include <atomic>
#include <future>
#include <map>

#include "compile/kernel_cache.h"
#include "support/containers.h"

namespace kiln {

std::vector<plan::Kernel*> kernels_of(plan::Plan& plan) {
  std::vector<plan::Kernel*> kernels;
  kernels.reserve(plan.kernels.size());
  for (plan::Kernel& kernel : plan.kernels) kernels.push_back(&kernel);
  const auto add = [&](plan::Plan& first, plan::Plan& second) {
    kernels = concatenated(std::move(kernels), concatenated(kernels_of(first), kernels_of(second)));
  };
  for (const plan::Step& step : plan.steps) {
    if (const auto* branch = std::get_if<plan::Branch>(&step)) add(*branch->if_true, *branch->if_false);
    if (const auto* loop = std::get_if<plan::Loop>(&step)) add(*loop->condition, *loop->body);
  }
  return kernels;
}

void compile_kernels(std::span<plan::Kernel* const> kernels, const KernelCompiler& compiler, const Options& options) {
  std::map<std::string, std::vector<plan::Kernel*>> by_key;
  for (plan::Kernel* kernel : kernels) {
    by_key[text("{}\n{}\n{}", compiler.identity, kernel->name, kernel->source)].push_back(kernel);
  }
  const auto jobs = mapped(by_key, [](const auto& job) { return &job; });

  const KernelCache cache(options);
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t job = next++; job < jobs.size(); job = next++) {
      const auto& [key, alike] = *jobs[job];
      auto binary = cache.find(key);
      if (!binary) {
        binary = compiler.compile(*alike.front());
        cache.store(key, *binary);
      }
      for (plan::Kernel* kernel : alike) kernel->binary = *binary;
    }
  };
  // Threads of our own, since OMP_NUM_THREADS is about inference.
  std::vector<std::future<void>> workers(std::min<size_t>(jobs.size(), omp_get_num_procs()));
  for (auto& worker : workers) worker = std::async(std::launch::async, work);
  for (auto& worker : workers) worker.get();
}

}  // namespace kiln
