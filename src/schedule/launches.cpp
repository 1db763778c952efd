#include <algorithm>

#include "schedule/passes.h"

namespace kiln {
namespace {

// A launch's arguments must fit in 4 KB, and moving work far ahead would keep its results alive for long.
constexpr size_t kMostSlots = 160;
constexpr int kFarthestMove = 8;

bool is_loops(const Task& task) { return std::holds_alternative<Loops>(task.work); }
bool reads_size(const Task& task) {
  const auto* call = std::get_if<Opaque>(&task.work);
  return call != nullptr && call->node->is<op::ReadSize>();
}

// The host waits for the last check, so the earlier that is, the sooner a call returns.
void move_input_checks_first(std::vector<Task>& tasks, const std::vector<Buffer>& buffers) {
  std::vector<bool> touched(buffers.size());
  std::vector<bool> written(buffers.size());
  std::vector<Task> first;
  std::vector<Task> rest;
  bool sizes_known = true;
  for (Task& task : tasks) {
    sizes_known = sizes_known && !reads_size(task);
    const bool independent =
        std::ranges::none_of(task.reads, [&](int buffer) { return written[buffer]; }) &&
        (task.writes_a_part || std::ranges::none_of(task.writes, [&](int buffer) { return touched[buffer]; }));
    for (const Binding& slot : task.slots) touched[slot.buffer] = true;
    for (const int buffer : task.writes) written[buffer] = true;
    (sizes_known && independent && !task.checks.empty() ? first : rest).push_back(std::move(task));
  }
  tasks = std::move(first);
  std::ranges::move(rest, std::back_inserter(tasks));
}

}  // namespace

std::vector<std::vector<Task>> form_launches(std::vector<Task> tasks, const std::vector<Buffer>& buffers, bool merge) {
  move_input_checks_first(tasks, buffers);
  std::vector<std::vector<Task>> launches;
  std::vector<size_t> slot_counts;
  std::vector<int> last_read(buffers.size(), -1);
  std::vector<int> last_write(buffers.size(), -1);
  int barrier = -1;
  int last_check = -1;
  for (Task& task : tasks) {
    const int end = static_cast<int>(launches.size());
    int after = std::max(barrier, end - kFarthestMove);
    for (const int buffer : task.reads) after = std::max(after, last_write[buffer]);
    for (const int buffer : task.writes) {
      after = std::max({after, last_read[buffer], task.writes_a_part ? -1 : last_write[buffer]});
      // State is written only once the checks before it have passed.
      if (buffers[buffer].storage.kind == plan::Storage::Kind::Input) after = std::max(after, last_check);
    }
    int position = merge && is_loops(task) ? after + 1 : end;
    while (position < end &&
           !(is_loops(launches[position][0]) && slot_counts[position] + task.slots.size() <= kMostSlots)) {
      ++position;
    }
    if (position == end) {
      launches.emplace_back();
      slot_counts.push_back(0);
    }
    for (const int buffer : task.reads) last_read[buffer] = std::max(last_read[buffer], position);
    for (const int buffer : task.writes) last_write[buffer] = std::max(last_write[buffer], position);
    if (reads_size(task)) barrier = position;
    if (!task.checks.empty()) last_check = std::max(last_check, position);
    slot_counts[position] += task.slots.size();
    launches[position].push_back(std::move(task));
  }
  return launches;
}

}  // namespace kiln
