// The plan under construction, as the emitters of both targets see it.
#pragma once

#include "schedule/memory.h"
#include "schedule/schedule.h"

namespace kiln {

// Stands for the kernel's name in its source, until the source is complete.
inline constexpr std::string_view kKernelName = "KILN_KERNEL";

class PlanWriter {
 public:
  PlanWriter(const Target& target, std::vector<Buffer> buffers);

  const Target& target() const { return target_; }
  plan::Plan& plan() { return plan_; }
  const Buffer& buffer(const Binding& binding) const { return buffers_[binding.buffer]; }
  plan::Pointer pointer(const Binding& binding, Sym offset = 0) const;

  // A buffer that lives until the end of the current step.
  Binding temporary(DType type, Sym count);
  // States a limit of a kernel, which each call then checks.
  void require(Sym condition, std::string reason);
  int check_number(Value check);
  // `library` is the text that the source builds on. `kind` starts the name that profilers show.
  int kernel(std::string_view kind, std::string_view library, std::string source);

  void allocate(int buffer);
  void release(int buffer);
  // With `beside`, the step joins the team of those before it, and shares no memory with them.
  void start_step(bool beside, bool precedes_product = false);
  // Whether the step is loops, and a product that waits for them comes next.
  bool precedes_product() const { return precedes_product_; }
  void finish_step(plan::Step step);
  plan::Plan finish();

 private:
  void join_team(plan::Variant& variant);

  const Target& target_;
  std::vector<Buffer> buffers_;
  std::vector<bool> allocated_;
  std::vector<int> released_;  // Free once the team has ended.
  int team_ = 0;
  bool beside_ = false;
  bool precedes_product_ = false;
  std::unordered_map<Value, int> checks_;
  std::unordered_map<std::string, int> kernels_;
  std::unordered_map<int, int> kernels_beside_;
  MemoryPlanner memory_;
  plan::Plan plan_;
};

}  // namespace kiln
