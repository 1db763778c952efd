#include "schedule/memory.h"

namespace kiln {

int MemoryPlanner::acquire(Sym bytes) {
  if (free_.empty()) {
    slots_.push_back({bytes, phase_});
    return static_cast<int>(slots_.size()) - 1;
  }
  // The least growth, then the least waste, then the slot freed last, which is still in the cache.
  const auto fitting = free_.lower_bound(bytes.hint());
  const auto best = std::prev(fitting == free_.end() ? fitting : free_.upper_bound(fitting->first));
  const int slot = best->second;
  free_.erase(best);
  slots_[slot].bytes = max(slots_[slot].bytes, bytes);
  return slot;
}

void MemoryPlanner::release(int slot) {
  // Each size that cannot be compared with the others nests the slot's maximum deeper.
  const auto& [bytes, phase] = slots_[slot];
  if (reuse_ && phase == phase_ && bytes->depth < kDeepestSym / 4) free_.emplace(bytes.hint(), slot);
}

void MemoryPlanner::start_phase() {
  ++phase_;
  free_.clear();
}

}  // namespace kiln
