// The memory plan: scratch buffers take turns in the slots of an arena.
#pragma once

#include <map>

#include "plan/plan.h"

namespace kiln {

// Sizes are symbolic, so a slot is as large as the largest buffer that it ever holds, and is sized anew for each call.
class MemoryPlanner {
 public:
  explicit MemoryPlanner(bool reuse) : reuse_(reuse) {}

  int acquire(Sym bytes);
  void release(int slot);
  // Later buffers may have sizes that were unknown when the earlier slots were laid out.
  void start_phase();
  const std::vector<plan::Slot>& slots() const { return slots_; }

 private:
  bool reuse_;
  int phase_ = 0;
  std::vector<plan::Slot> slots_;
  std::multimap<int64_t, int> free_;  // By their usual bytes.
};

}  // namespace kiln
