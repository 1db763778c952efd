#include <algorithm>
#include <set>

#include "schedule/passes.h"
#include "support/containers.h"

namespace kiln {
namespace {

using StorageKind = plan::Storage::Kind;

class CopyElision {
 public:
  CopyElision(std::vector<Task>& tasks, const std::vector<Buffer>& buffers)
      : tasks_(tasks), buffers_(buffers), users_(buffers.size()), dropped_(tasks.size()) {
    for (int index = 0; index < std::ssize(tasks); ++index) {
      for (const Binding& slot : tasks[index].slots) users_[slot.buffer].insert(index);
    }
  }

  void run() {
    // Scratch to scratch comes first, so that a chain of updates is one buffer by the time that it meets its input.
    for (const StorageKind destination : {StorageKind::Scratch, StorageKind::Output, StorageKind::Input}) {
      for (int index = 0; index < std::ssize(tasks_); ++index) {
        if (dropped_[index] || !is_whole_copy(tasks_[index])) continue;
        const int from = tasks_[index].reads[0];
        const int to = tasks_[index].writes[0];
        if (buffers_[from].storage.kind != StorageKind::Scratch || buffers_[to].storage.kind != destination) continue;
        if (destination == StorageKind::Scratch && *users_[from].rbegin() != index) continue;
        if (destination == StorageKind::Input && !may_overwrite_early(to, from, index)) continue;
        // Of two scratch buffers the older one stays, so that a long chain renames each of its tasks once.
        destination == StorageKind::Scratch ? rename(to, from) : rename(from, to);
      }
    }
    std::vector<Task> kept;
    for (size_t index = 0; index < tasks_.size(); ++index) {
      const bool in_place = is_whole_copy(tasks_[index]) && tasks_[index].reads == tasks_[index].writes;
      if (!dropped_[index] && !in_place) kept.push_back(std::move(tasks_[index]));
    }
    tasks_ = std::move(kept);
  }

 private:
  bool is_whole_copy(const Task& task) const {
    const auto* loops = std::get_if<Loops>(&task.work);
    if (loops == nullptr || loops->may_collide || loops->store.condition != nullptr || task.writes_a_part) return false;
    const auto [place, value, condition, combine] = loops->store;
    if (value->kind != ExprNode::Kind::Load || value->index != place->index || value->guard != 1) return false;
    const Buffer& from = buffers_[task.slots[value->slot].buffer];
    const Sym count = element_count(mapped(loops->rows, std::mem_fn(&Axis::extent)));
    return task.reads.size() == 1 && from.count == count && buffers_[task.writes[0]].count == count;
  }

  // Whether the input's old value is dead once its new value starts to be written.
  bool may_overwrite_early(int input, int new_value, int copy) const {
    const int first = *users_[new_value].begin();
    for (const int user : users_[new_value]) {
      // Only plain loops can hold back their stores once a check has failed, and not for a check of their own.
      const Task& task = tasks_[user];
      if (contains(task.writes, new_value) && !(task.checks.empty() && std::holds_alternative<Loops>(task.work)))
        return false;
    }
    return std::ranges::all_of(users_[input], [&](int user) {
      return user < first || user == copy || dropped_[user] ||
             (user == first && reads_only_its_own_element(tasks_[user], input));
    });
  }

  static bool reads_only_its_own_element(const Task& task, int buffer) {
    const auto* loops = std::get_if<Loops>(&task.work);
    if (loops == nullptr || task.writes_a_part || !collect({loops->store.value}, ExprNode::Kind::Reduce).empty())
      return false;
    return std::ranges::all_of(collect(roots_of(loops->store), ExprNode::Kind::Load), [&](Expr load) {
      return task.slots[load->slot].buffer != buffer || load->index == loops->store.place->index;
    });
  }

  void rename(int old, int kept) {
    for (const int user : users_[old]) {
      Task& task = tasks_[user];
      for (Binding& slot : task.slots) slot.buffer = slot.buffer == old ? kept : slot.buffer;
      std::ranges::replace(task.reads, old, kept);
      std::ranges::replace(task.writes, old, kept);
      if (is_whole_copy(task) && task.reads == task.writes) dropped_[user] = true;
      if (dropped_[user]) {
        users_[kept].erase(user);
      } else {
        users_[kept].insert(user);
      }
    }
  }

  std::vector<Task>& tasks_;
  const std::vector<Buffer>& buffers_;
  std::vector<std::set<int>> users_;  // For each buffer, the tasks that touch it.
  std::vector<bool> dropped_;
};

}  // namespace

void elide_copies(std::vector<Task>& tasks, const std::vector<Buffer>& buffers) { CopyElision(tasks, buffers).run(); }

}  // namespace kiln
