// The part of a context that all devices share: it checks a call, places its buffers and walks the plan's steps.
#pragma once

#include "runtime/backend.h"
#include "runtime/program.h"
#include "runtime/signature.h"
#include "runtime/strides.h"

namespace kiln::runtime {

class Executor;

// What the contexts of an engine share. Each device adds its loaded kernels.
struct Executable : std::enable_shared_from_this<Executable> {
  Executable(Parts from, Device tensor_device)
      : parts(std::move(from)), program(parts.plan), signature(program, tensor_device) {}
  virtual ~Executable() = default;
  virtual std::unique_ptr<Executor> create_executor() const = 0;

  Parts parts;
  Program program;
  Signature signature;
};

// An engine that keeps a pool of the executable's contexts.
std::shared_ptr<Engine> make_engine(std::shared_ptr<const Executable> executable);

class Executor : public Context {
 public:
  // Whether a call on this stream would have to wait for the context's earlier work on another.
  virtual bool would_stall(void* /*stream*/) const { return false; }
  // Whether a caller's graph may still use its memory.
  virtual bool serves_a_capture() const { return false; }
  int64_t arena_bytes() const;

 protected:
  // What fresh buffers hold under separate_buffers: NaN, or -1.
  static constexpr uint8_t kPoison = 0xff;

  Executor(std::shared_ptr<const Executable> executable, const Allocate& allocate);

  void execute(const Call& call);
  // Waits for the queued work, and raises the first check that failed in it.
  void raise_failed_check(const Routine& routine);
  // What a profile calls the work: its name, and those of the kernels and libraries that did it.
  std::string label(const Work& work, const Variant& variant) const;

  Frame& frame() { return frame_; }

  // All of these are ordered with the work before them. Only `read` waits.
  virtual void launch(const Sequence& sequence) = 0;
  virtual void copy(const StridedCopy& copy) = 0;
  virtual void fill(std::byte* address, uint8_t value, int64_t bytes) = 0;
  virtual void read(void* to, const std::byte* from, int64_t bytes) = 0;
  virtual void clear_status() { fill(frame_.addresses[Program::kStatus], 0, sizeof(plan::Status)); }

 private:
  struct PhaseState {
    Arena arena;
    uint64_t generation = 0;  // The frame's, when the slots were placed.
  };

  void bind_sizes(const Call& call);
  void refuse_overlaps(const Call& call);
  void bind_inputs(const Call& call);
  void bind_outputs(const Phase& phase, const Call& call);
  std::byte* staging_buffer(int address, int64_t bytes);

  // `call` is null for an inner plan.
  void run_routine(const Routine& routine, const Call* call);
  void enter(const Phase& phase, const Call* call);
  void read_size(const Routine& routine, const plan::ReadSize& step);
  bool read_condition(const Routine& routine, const plan::Pointer& condition);
  void run_inner(const Routine& inner, const Routine& outer, std::span<const plan::Pointer> arguments,
                 std::span<const plan::Pointer> results);
  void run_loop(const Routine& routine, const Step& step, const plan::Loop& loop);

  std::shared_ptr<const Executable> executable_;
  Frame frame_;
  std::vector<PhaseState> phases_;
  std::vector<Arena> staging_;  // One for each input and output.
  std::vector<StridedCopy> copies_back_;

  bool bound_ = false;
  std::vector<int64_t> bound_sizes_;
  std::vector<Extent> disjoint_extents_;  // Of the dense inputs, when they were last found not to overlap.
  std::vector<Extent> extents_;
  std::vector<int64_t> numbers_;  // Reused, so that a call allocates nothing.
};

}  // namespace kiln::runtime
