#include "compile/kernel_compiler.h"

#include <omp.h>

#include <atomic>
#include <future>
#include <map>

#include "compile/kernel_cache.h"
#include "support/containers.h"
#include "support/progress.h"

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
    if (kernel->binary.empty())
      by_key[text("{}\n{}\n{}", compiler.identity, kernel->name, kernel->source)].push_back(kernel);
  }
  const KernelCache cache(options);
  const auto deliver = [](const std::vector<plan::Kernel*>& alike, const std::string& binary) {
    for (plan::Kernel* kernel : alike) kernel->binary = binary;
  };
  std::vector<const decltype(by_key)::value_type*> jobs;
  for (const auto& job : by_key) {
    if (const auto binary = cache.find(job.first)) {
      deliver(job.second, *binary);
    } else {
      jobs.push_back(&job);
    }
  }
  // The longest first, so that the cores finish together.
  std::ranges::stable_sort(jobs, std::greater(), [](const auto* job) { return job->first.size(); });

  Progress progress("compiling kernels", jobs.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t job = next++; job < jobs.size(); job = next++) {
      const auto& [key, alike] = *jobs[job];
      const std::string binary = compiler.compile(*alike.front());
      cache.store(key, binary);
      deliver(alike, binary);
      progress.advance();
    }
  };
  // Threads of our own, since OMP_NUM_THREADS is about inference.
  std::vector<std::future<void>> workers(std::min<size_t>(jobs.size(), omp_get_num_procs()));
  for (auto& worker : workers) worker = std::async(std::launch::async, work);
  for (auto& worker : workers) worker.get();
}

}  // namespace kiln
