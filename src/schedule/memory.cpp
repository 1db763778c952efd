#include "schedule/memory.h"

#include <algorithm>

namespace kiln {

int MemoryPlanner::acquire(Sym bytes) {
  if (free_.empty()) {
    slots_.push_back({bytes, phase_});
    return static_cast<int>(slots_.size()) - 1;
  }
  // The least growth, then the least waste, then the slot freed last, which is still in the cache.
  const auto best = std::ranges::min_element(free_.rbegin(), free_.rend(), {}, [&](int slot) {
    const int64_t spare = slots_[slot].bytes.hint() - bytes.hint();
    return std::pair(std::max<int64_t>(-spare, 0), spare);
  });
  const int slot = *best;
  std::erase(free_, slot);
  slots_[slot].bytes = max(slots_[slot].bytes, bytes);
  return slot;
}

void MemoryPlanner::release(int slot) {
  if (reuse_ && slots_[slot].phase == phase_) free_.push_back(slot);
}

void MemoryPlanner::start_phase() {
  ++phase_;
  free_.clear();
}

}  // namespace kiln
