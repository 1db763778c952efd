// The engine: lends each call a context.
#include <algorithm>
#include <mutex>
#include <ranges>

#include "runtime/executor.h"

namespace kiln::runtime {
namespace {

// Each context holds an arena, so only this many are made for the sake of overlapping streams. Threads that call at
// the same time always get one each.
constexpr size_t kContextsForStreams = 4;

class PooledEngine final : public Engine {
 public:
  explicit PooledEngine(std::shared_ptr<const Executable> executable) : executable_(std::move(executable)) {}

  const plan::Plan& plan() const override { return executable_->parts.plan; }
  std::unique_ptr<Context> create_context() const override { return executable_->create_executor(); }

  void run(const Call& call) const override {
    const Loan loan = borrow(call.stream);
    loan.member.context->run(call);
  }

  void check_errors() const override {
    for (size_t i = 0; Member* member = member_at(i); ++i) {
      const std::scoped_lock turn(member->in_use);
      member->context->check_errors();
    }
  }

  int64_t release_memory() const override {
    int64_t freed = 0;
    for (size_t i = 0; Member* member = member_at(i); ++i) {
      const std::unique_lock turn(member->in_use, std::try_to_lock);
      if (!turn || member->context->serves_a_capture()) continue;
      member->context->check_errors();
      freed += member->context->arena_bytes();
      member->context = executable_->create_executor();
    }
    return freed;
  }

 private:
  struct Member {
    std::unique_ptr<Executor> context;
    std::mutex in_use;
  };
  struct Loan {
    Member& member;
    std::unique_lock<std::mutex> turn;
  };

  Member* member_at(size_t position) const {
    const std::scoped_lock lock(members_mutex_);
    return position < members_.size() ? &members_[position] : nullptr;
  }

  Loan borrow(void* stream) const {
    std::unique_lock lock(members_mutex_);
    // Calls that update state all use one context, which orders them across threads and streams.
    if (!plan().updated_inputs.empty() && !members_.empty()) {
      Member& only = members_.front();
      lock.unlock();
      return {only, std::unique_lock(only.in_use)};
    }
    for (const bool may_stall : {false, true}) {
      if (may_stall && members_.size() < kContextsForStreams) break;
      for (Member& member : members_) {
        std::unique_lock turn(member.in_use, std::try_to_lock);
        if (turn && (may_stall || !member.context->would_stall(stream))) return {member, std::move(turn)};
      }
    }
    Member& added = members_.emplace_back(executable_->create_executor());
    return {added, std::unique_lock(added.in_use)};
  }

  std::shared_ptr<const Executable> executable_;
  mutable std::mutex members_mutex_;
  mutable std::deque<Member> members_;
};

}  // namespace

std::shared_ptr<Engine> make_engine(std::shared_ptr<const Executable> executable) {
  return std::make_shared<PooledEngine>(std::move(executable));
}

}  // namespace kiln::runtime
