#include "compile/kernel_compiler.h"

#include <omp.h>

#include <atomic>
#include <future>
#include <map>

#include "compile/kernel_cache.h"
#include "support/containers.h"
#include "support/interrupt.h"
#include "support/progress.h"

namespace kiln {
namespace {

// Kernels that are the same to the cache, under its key.
using Alike = std::pair<const std::string, std::vector<plan::Kernel*>>;
using Job = std::vector<const Alike*>;

std::string_view library_of(const Alike* alike) { return kiln::library_of(*alike->second[0]); }

// Deals the kernels out in turn, so that the jobs are about as long as each other.
std::vector<Job> jobs_for(const std::vector<const Alike*>& missing, size_t count) {
  std::vector<Job> jobs(count);
  for (size_t i = 0; i < missing.size(); ++i) {
    const bool fits = i < count || library_of(jobs[i % count][0]) == library_of(missing[i]);
    (fits ? jobs[i % count] : jobs.emplace_back()).push_back(missing[i]);
  }
  return jobs;
}

plan::Kernel joined(const Job& job) {
  plan::Kernel all{job[0]->second[0]->name, std::string(library_of(job[0]))};
  for (const Alike* alike : job) all.source += alike->second[0]->source.substr(library_of(alike).size());
  return all;
}

}  // namespace

std::string_view library_of(const plan::Kernel& kernel) {
  const size_t last_namespace = kernel.source.rfind("\nnamespace kiln {\n");
  return std::string_view(kernel.source).substr(0, last_namespace == std::string::npos ? 0 : last_namespace + 1);
}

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
  std::vector<const Alike*> missing;
  for (const Alike& alike : by_key) {
    if (const auto binary = cache.find(alike.first)) {
      deliver(alike.second, *binary);
    } else {
      missing.push_back(&alike);
    }
  }
  // The longest first, so that the cores finish together.
  std::ranges::stable_sort(missing, std::greater(), [](const Alike* alike) { return alike->first.size(); });
  // Threads of our own, since OMP_NUM_THREADS is about inference.
  const size_t threads = std::min<size_t>(missing.size(), omp_get_num_procs());
  const auto jobs =
      jobs_for(missing, std::max(threads, (missing.size() + compiler.most_together - 1) / compiler.most_together));

  Progress progress("compiling kernels", jobs.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t job = next++; job < jobs.size(); job = next++) {
      const std::string binary = compiler.compile(joined(jobs[job]));
      for (const Alike* alike : jobs[job]) {
        cache.store(alike->first, binary);
        deliver(alike->second, binary);
      }
      progress.advance();
    }
  };
  std::vector<std::future<void>> workers(threads);
  for (auto& worker : workers) worker = std::async(std::launch::async, work);
  try {
    for (auto& worker : workers) {
      while (worker.wait_for(std::chrono::milliseconds(50)) == std::future_status::timeout) check_for_interrupt();
      worker.get();
    }
  } catch (...) {
    next = jobs.size();
    // Ctrl-C stops the compiler's processes too, and is then the cause to report.
    check_for_interrupt();
    throw;
  }
}

}  // namespace kiln
