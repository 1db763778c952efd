// Runs a kernel: one block at a time, and its threads as fibers that give way at barriers and warp instructions.

// The checked longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include <link.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csetjmp>
#include <csignal>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>

#include "simulator.h"
#include "support/text.h"

namespace kiln::simulator {
namespace {

// Not a power of two, so that the tops of the stacks fall in different cache sets.
constexpr size_t kStackBytes = (256 << 10) + 320;
constexpr size_t kCopyBytes = 16;
constexpr size_t kSharedFenceBytes = 4096;

struct Copy {
  void* shared;
  const void* global;  // Null for zeros.
  int group;
};

struct Fiber {
  std::unique_ptr<char[]> stack;
  jmp_buf start;   // Runs the kernel from its beginning.
  jmp_buf resume;  // Returns from the wait that it is in.
  bool started;
  std::vector<Copy> copies;
  int committed_groups;
};

struct Warp {
  unsigned alive;
  unsigned waiting;
  std::array<WarpRequest*, kWarp> requests;
};

// The driver serves one call at a time, so all of this is for the one block that is running.
Machine machine;
std::array<Fiber, kMaxThreads> fibers;
std::array<Warp, kMaxThreads / kWarp> warps;
std::vector<unsigned> ready, at_barrier;
unsigned alive;
bool barrier_votes, barrier_result;
const Entry* entry;
std::vector<void*> parameters;
jmp_buf scheduler;
const char* trouble;
std::minstd_rand order;  // NOLINT(bugprone-random-generator-seed): each launch seeds it.
alignas(1024) std::array<char, kMaxSharedBytes + kSharedFenceBytes> dynamic_shared;

Fiber& current() { return fibers[machine.thread.x]; }

[[noreturn]] void stop(const char* reason) {
  trouble = reason;
  _longjmp(scheduler, 1);
}

[[noreturn]] void switch_to_next() {
  if (ready.empty())
    stop(alive == 0 ? nullptr : "deadlock: its threads wait at different barriers or warp instructions");
  std::swap(ready[order() % ready.size()], ready.back());
  machine.thread.x = ready.back();
  ready.pop_back();
  _longjmp(std::exchange(current().started, true) ? current().resume : current().start, 1);
}

void give_way() {
  if (_setjmp(current().resume) == 0) switch_to_next();
}

// Threads that have returned count as having arrived, here and in a warp.
void release_barrier_if_full() {
  if (at_barrier.size() != alive) return;
  barrier_result = std::exchange(barrier_votes, false);
  ready.swap(at_barrier);
}

void release_lanes_if_full(unsigned index, unsigned mask) {
  Warp& warp = warps[index];
  const unsigned members = mask & warp.alive;
  if ((members & ~warp.waiting) != 0) return;
  std::array<WarpRequest*, kWarp> lanes{};
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    if ((members >> lane & 1) == 0) continue;
    if (warp.requests[lane]->mask != mask) return;
    lanes[lane] = warp.requests[lane];
  }
  if (const char* wrong = execute_in_warp(lanes)) stop(wrong);
  warp.waiting &= ~members;
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    if (lanes[lane] != nullptr) ready.push_back((index * kWarp) + lane);
  }
}

bool barrier(bool vote) {
  barrier_votes |= vote;
  at_barrier.push_back(machine.thread.x);
  release_barrier_if_full();
  give_way();
  return barrier_result;
}

void execute(WarpRequest& request) {
  const unsigned lane = machine.thread.x % kWarp;
  if ((request.mask >> lane & 1) == 0) stop("a lane is missing from the mask of its own warp instruction");
  Warp& warp = warps[machine.thread.x / kWarp];
  warp.requests[lane] = &request;
  warp.waiting |= 1U << lane;
  release_lanes_if_full(machine.thread.x / kWarp, request.mask);
  give_way();
}

[[noreturn]] void finish_thread() {
  const unsigned index = machine.thread.x / kWarp;
  Warp& warp = warps[index];
  warp.alive &= ~(1U << (machine.thread.x % kWarp));
  --alive;
  for (unsigned lane = 0; lane < kWarp && warp.waiting != 0; ++lane) {
    if ((warp.waiting >> lane & 1) != 0) release_lanes_if_full(index, warp.requests[lane]->mask);
  }
  release_barrier_if_full();
  switch_to_next();
}

// The copy may land at any time before its wait, so until then the destination holds poison.
void copy_async(void* shared, const void* global, bool valid) {
  const auto addresses = reinterpret_cast<uintptr_t>(shared) | (valid ? reinterpret_cast<uintptr_t>(global) : 0);
  if (addresses % kCopyBytes != 0) stop("cp.async got a misaligned address");
  std::memset(shared, kPoison, kCopyBytes);
  current().copies.push_back({shared, valid ? global : nullptr, current().committed_groups});
}

void wait_for_copies(int pending) {
  static constexpr std::array<char, kCopyBytes> kZeros{};
  auto& copies = current().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < current().committed_groups - pending; ++copy) {
    std::memcpy(copy->shared, copy->global != nullptr ? copy->global : kZeros.data(), kCopyBytes);
  }
  copies.erase(copies.begin(), copy);
}

void fiber_main(int thread) {
  if (_setjmp(fibers[thread].start) == 0) _longjmp(scheduler, 1);
  entry->run(parameters.data());
  finish_thread();
}

// ucontext only makes the stack. Its own switch costs a system call.
void create_fiber(unsigned thread) {
  fibers[thread].stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fibers[thread].stack.get(), .ss_size = kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, reinterpret_cast<void (*)()>(fiber_main), 1, thread);
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

void run_threads() {
  if (_setjmp(scheduler) == 0) switch_to_next();
}

void run_block(const Launch& launch, std::span<std::byte> static_shared) {
  const std::span shared(dynamic_shared.data(), launch.shared_bytes + kSharedFenceBytes);
  std::memset(shared.data(), kPoison, shared.size());
  std::memset(static_shared.data(), kPoison, static_shared.size());
  alive = launch.threads;
  ready.resize(alive);
  std::iota(ready.begin(), ready.end(), 0);
  at_barrier.clear();
  barrier_votes = false;
  for (unsigned thread = 0; thread < alive; ++thread) {
    fibers[thread].started = false;
    fibers[thread].copies.clear();
    fibers[thread].committed_groups = 0;
    if (thread % kWarp == 0) warps[thread / kWarp] = {.alive = ~0U >> (kWarp - std::min(kWarp, alive - thread))};
  }
  run_threads();
  const auto fence = shared.last(kSharedFenceBytes);
  if (trouble == nullptr && std::ranges::count(fence, static_cast<char>(kPoison)) != std::ssize(fence)) {
    trouble = "it wrote past its dynamic shared memory";
  }
}

// While one exists, a kernel's faults end its launch instead of the process.
class FaultTrap {
 public:
  FaultTrap() {
    struct sigaction action{};
    action.sa_flags = SA_NODEFER;
    action.sa_handler = [](int signal) {
      if (signal == SIGFPE) stop("it divided an integer by zero");
      stop(signal == SIGSEGV || signal == SIGBUS ? "it touched memory outside any buffer"
                                                 : "it made a misaligned access, or trapped");
    };
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &action, &before_[i]);
  }
  ~FaultTrap() {
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &before_[i], nullptr);
  }
  FaultTrap(const FaultTrap&) = delete;
  FaultTrap& operator=(const FaultTrap&) = delete;

 private:
  static constexpr std::array kSignals{SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};
  std::array<struct sigaction, kSignals.size()> before_{};
};

long long nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

std::span<std::byte> static_shared_memory(const Entry& kernel) {
  std::span found(static_cast<std::byte*>(kernel.shared_anchor()), 0);
  const auto visit = [](dl_phdr_info* module, size_t, void* data) {
    auto& result = *static_cast<std::span<std::byte>*>(data);
    auto* begin = static_cast<std::byte*>(module->dlpi_tls_data);
    for (const auto& segment : std::span(module->dlpi_phdr, module->dlpi_phnum)) {
      if (segment.p_type != PT_TLS || begin == nullptr) continue;
      if (result.data() < begin || result.data() >= begin + segment.p_memsz) continue;
      result = {begin, segment.p_memsz};
      return 1;
    }
    return 0;
  };
  dl_iterate_phdr(visit, &found);
  return found;
}

void run(const Launch& launch) {
  const char* seed = std::getenv("KILN_SIMULATOR_SEED");
  order.seed(std::hash<std::string_view>()(seed != nullptr ? seed : "") + launch.blocks);
  machine = {.block_size = {launch.threads, 1, 1},
             .grid_size = {launch.blocks, 1, 1},
             .dynamic_shared = dynamic_shared.data(),
             .barrier = barrier,
             .execute = execute,
             .copy_async = copy_async,
             .commit_copies = [] { ++current().committed_groups; },
             .wait_for_copies = wait_for_copies,
             .round_to_half = round_to_half,
             .nanoseconds = nanoseconds};
  entry = launch.function->entry;
  *entry->machine = &machine;
  auto arguments = launch.parameters;
  parameters.clear();
  for (auto& argument : arguments) parameters.push_back(argument.data());
  for (unsigned thread = 0; thread < launch.threads; ++thread) {
    if (!fibers[thread].stack) create_fiber(thread);
  }

  std::vector<unsigned> blocks(launch.blocks);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::ranges::shuffle(blocks, order);
  const auto static_shared = static_shared_memory(*entry);
  const FaultTrap trap;
  const std::string& name = launch.function->name;
  for (const unsigned block : blocks) {
    machine.block.x = block;
    run_block(launch, static_shared);
    if (trouble != nullptr) {
      throw Failure{CUDA_ERROR_LAUNCH_FAILED,
                    text("kernel {} failed in block {}, thread {}: {}", name, block, machine.thread.x, trouble)};
    }
  }
  if (any_fence_is_broken()) throw Failure{CUDA_ERROR_LAUNCH_FAILED, text("kernel {} wrote outside a buffer", name)};
  if (launch.programmatic && !machine.waited_for_previous_kernel) {
    throw Failure{CUDA_ERROR_LAUNCH_FAILED, text("kernel {} may start early, but waits for no other", name)};
  }
}

}  // namespace kiln::simulator
