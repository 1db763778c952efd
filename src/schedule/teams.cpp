#include <algorithm>
#include <set>

#include "schedule/passes.h"
#include "support/containers.h"

namespace kiln {
namespace {

// A team keeps all its operands and results alive at once.
constexpr size_t kLargestTeam = 4;
constexpr size_t kFarthestMove = 6;

using Launch = std::vector<Task>;

// The buffers that some launches use.
class Footprint {
 public:
  void add(const Launch& launch) {
    for (const Task& task : launch) {
      read_.insert(task.reads.begin(), task.reads.end());
      for (const int buffer : task.writes) (task.writes_a_part ? partly_written_ : written_).insert(buffer);
    }
  }

  bool meets(const Launch& launch) const {
    return std::ranges::any_of(launch, [&](const Task& task) {
      const auto is_changed = [&](int buffer) { return written_.contains(buffer) || partly_written_.contains(buffer); };
      const auto is_in_use = [&](int buffer) {
        return read_.contains(buffer) || (task.writes_a_part ? written_.contains(buffer) : is_changed(buffer));
      };
      return std::ranges::any_of(task.reads, is_changed) || std::ranges::any_of(task.writes, is_in_use);
    });
  }

 private:
  std::set<int> read_, written_, partly_written_;
};

// The host's steps keep their places, and so do writes of state, which follow the checks before them.
bool keeps_its_place(const Launch& launch, const std::vector<Buffer>& buffers) {
  return std::ranges::any_of(launch, [&](const Task& task) {
    const auto is_state = [&](int buffer) { return buffers[buffer].storage.kind == plan::Storage::Kind::Input; };
    return std::holds_alternative<Opaque>(task.work) || std::ranges::any_of(task.writes, is_state);
  });
}

}  // namespace

void form_teams(Schedule& schedule) {
  auto& [buffers, launches, beside] = schedule;
  for (size_t first = 0, end = 1; first < launches.size(); first = end++) {
    Footprint before;
    const size_t horizon = std::min(first + 1 + kFarthestMove, launches.size());
    for (size_t next = first; next < horizon && end - first < kLargestTeam && !keeps_its_place(launches[next], buffers);
         ++next) {
      const bool joins = next > first && !before.meets(launches[next]);
      before.add(launches[next]);
      if (!joins) continue;
      std::rotate(&launches[end], &launches[next], &launches[next] + 1);
      beside[end++] = true;
    }
  }
}

}  // namespace kiln
