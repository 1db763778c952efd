// A context on a GPU: streams, a caller's capture, and the status of checks.
#include <algorithm>
#include <atomic>
#include <utility>

#include "runtime/cuda/graph.h"

namespace kiln::runtime::cuda {
namespace {

constexpr int kCopyThreads = 256;
constexpr int64_t kCopyBlocksPerProcessor = 32;
// Polls of the host's status between two questions to the driver: some tens of microseconds.
constexpr int kPollsPerQuery = 1 << 16;
// Readings of the clock with no work between them, which measure what a reading costs.
constexpr size_t kIdleReadings = 8;

bool waits_for_data(const Program& program) { return program.routines.size() > 1 || !program.reads.empty(); }

class GpuExecutor final : public Executor {
 public:
  // One `for_captures` launches directly, and never frees memory that a caller's graph may hold.
  GpuExecutor(const GpuExecutable& loaded, bool for_captures)
      : Executor(loaded.shared_from_this(), [this](int64_t bytes) { return allocate(bytes); }),
        loaded_(loaded),
        gpu_(loaded.gpu),
        for_captures_(for_captures),
        status_(gpu_.allocate(sizeof(plan::Status))),
        launcher_(loaded, frame(), [this](int64_t bytes) { return allocate(bytes); }),
        graphs_(loaded.program.sequence_count) {
    CUstream stream = nullptr;
    gpu_.check(gpu_.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
    own_stream_ = gpu_.own(stream, gpu_.cuStreamDestroy);
    CUevent event = nullptr;
    gpu_.check(gpu_.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "create an event");
    finished_ = gpu_.own(event, gpu_.cuEventDestroy);
    // Addresses are unified, so kernels reach it by the host's own.
    void* mapped = nullptr;
    gpu_.check(gpu_.cuMemHostAlloc(&mapped, sizeof(plan::Status), CU_MEMHOSTALLOC_DEVICEMAP), "map host memory");
    host_status_ = std::static_pointer_cast<plan::Status>(gpu_.own(mapped, gpu_.cuMemFreeHost));

    frame().addresses[Program::kStatus] = status_.get();
    frame().addresses[Program::kHostStatus] = static_cast<std::byte*>(mapped);
    stream_ = stream;
    GpuExecutor::clear_status();
  }

  void run(const Call& call) override {
    const Gpu::Scope scope(gpu_);
    auto* stream = static_cast<CUstream>(call.stream);
    if (const CaptureState capture = gpu_.capture_state(stream); capture.graph != nullptr) {
      executor_for(capture, stream).run_captured(call);
    } else {
      run_now(call, nullptr);
    }
  }

  std::vector<StepTime> profile(const Call& call) override {
    const Gpu::Scope scope(gpu_);
    if (gpu_.capture_state(static_cast<CUstream>(call.stream)).graph != nullptr) {
      fail(Fault::Unsupported, "a profile waits for the GPU, so it cannot be captured in a CUDA graph");
    }
    std::vector<StepTime> times;
    run_now(call, &times);
    return times;
  }

  void check_errors() override {
    const Gpu::Scope scope(gpu_);
    // A caller's graph may be running on any stream.
    gpu_.check(for_captures_ ? gpu_.cuCtxSynchronize() : gpu_.cuEventSynchronize(finished()), "run the engine");
    stream_ = own_stream_.get();
    raise_failed_check(loaded_.program.main());
    for (const Captured& captured : captured_) captured.executor->check_errors();
  }

  bool would_stall(void* stream) const override {
    if (stream == last_stream_ || last_stream_ == nullptr) return false;
    const Gpu::Scope scope(gpu_);
    return gpu_.cuEventQuery(finished_.get()) == CUDA_ERROR_NOT_READY;
  }

  bool serves_a_capture() const override {
    return std::ranges::any_of(captured_, [](const Captured& captured) { return !captured.graph_lives.expired(); });
  }

 private:
  // A caller's graph can be replayed at any time, so it has an arena and a status to itself for as long as it lives.
  struct Captured {
    std::unique_ptr<GpuExecutor> executor;
    cuuint64_t capture_id = 0;
    CUstream stream = nullptr;
    std::weak_ptr<void> graph_lives;
  };

  Memory allocate(int64_t bytes) {
    Memory memory = gpu_.allocate(bytes);
    if (for_captures_) pinned_.push_back(memory);
    return memory;
  }

  GpuExecutor& executor_for(const CaptureState& capture, CUstream stream) {
    if (waits_for_data(loaded_.program)) {
      fail(Fault::Unsupported,
           "this engine reads a size or a condition back from the GPU, so it cannot be captured in a CUDA graph");
    }
    for (const Captured& captured : captured_) {
      if (captured.capture_id == capture.id && captured.stream == stream) return *captured.executor;
    }
    auto free =
        std::ranges::find_if(captured_, [](const Captured& captured) { return captured.graph_lives.expired(); });
    if (free == captured_.end()) free = captured_.insert(free, {std::make_unique<GpuExecutor>(loaded_, true)});
    free->graph_lives = tie_to(capture.graph);
    free->capture_id = capture.id;
    free->stream = stream;
    return *free->executor;
  }

  // Expires when the graph and its executables are gone.
  std::weak_ptr<void> tie_to(CUgraph graph) const {
    using Token = std::shared_ptr<void>;
    const Token token = std::make_shared<char>();
    auto held = std::make_unique<Token>(token);
    const auto release = [](void* copy) { delete static_cast<Token*>(copy); };
    CUuserObject object = nullptr;
    gpu_.check(gpu_.cuUserObjectCreate(&object, held.get(), release, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
               "join a capture");
    std::ignore = held.release();
    gpu_.check(gpu_.cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE), "join a capture");
    return token;
  }

  void run_captured(const Call& call) {
    stream_ = static_cast<CUstream>(call.stream);
    execute(call);
  }

  static int64_t load(int64_t& field) { return std::atomic_ref(field).load(std::memory_order_acquire); }

  bool has_failed() const {
    return load(host_status_->failed_check) != 0 ||
           std::ranges::any_of(captured_, [](const Captured& captured) { return captured.executor->has_failed(); });
  }

  void run_now(const Call& call, std::vector<StepTime>* times) {
    if (has_failed()) check_errors();
    move_to(static_cast<CUstream>(call.stream));
    times_ = times;
    awaits_status_ = false;
    try {
      execute(call);
    } catch (...) {
      leave_stream();
      // Queued work must not publish into the next call.
      if (awaits_status_) clear_status();
      throw;
    }
    leave_stream();
    if (awaits_status_) await_status();
  }

  // A stream may be gone by the time that the end of its work matters. The default one never is, so it pays no event.
  void leave_stream() {
    if (last_stream_ != nullptr) gpu_.check(gpu_.cuEventRecord(finished_.get(), last_stream_), "run the engine");
  }

  // An event after the last call.
  CUevent finished() {
    if (last_stream_id_ && last_stream_ == nullptr)
      gpu_.check(gpu_.cuEventRecord(finished_.get(), nullptr), "run the engine");
    return finished_.get();
  }

  void move_to(CUstream stream) {
    const uint64_t id = gpu_.stream_id(stream);
    if (last_stream_id_ && last_stream_id_ != id) {
      gpu_.check(gpu_.cuStreamWaitEvent(stream, finished(), 0), "order two streams");
    }
    last_stream_id_ = id;
    last_stream_ = stream_ = stream;
  }

  // Waits for the checks alone, while the kernels after them run on.
  void await_status() {
    for (int polls = 1; load(host_status_->published) == 0; polls = (polls + 1) % kPollsPerQuery) {
      // A stream that failed publishes nothing, and neither does work that these sizes skip.
      if (polls == 0 && gpu_.cuStreamQuery(stream_) != CUDA_ERROR_NOT_READY) break;
    }
    if (load(host_status_->published) == 0 || load(host_status_->failed_check) != 0) {
      raise_failed_check(loaded_.program.main());
    }
  }

  void launch(const Sequence& sequence) override {
    if (sequence.publishes_status && !for_captures_ && !loaded_.parts.defer_input_checks) {
      std::atomic_ref(host_status_->published).store(0);
      awaits_status_ = true;
    }
    if (times_ != nullptr) {
      launch_timed(sequence);
    } else if (for_captures_) {
      std::vector<Choice> choices;
      for (const Work& work : sequence.works) launcher_.choose(work, choices);
      launch_directly(choices, stream_);
    } else {
      graphs_[sequence.id].launch(sequence, {gpu_, launcher_, frame(), own_stream_.get()}, stream_);
    }
  }

  void launch_directly(const std::vector<Choice>& choices, CUstream stream) {
    for (const Choice* previous = nullptr; const Choice& choice : choices) {
      launcher_.launch(choice, std::exchange(previous, &choice), stream);
    }
  }

  // One graph, with a kernel that reads the GPU's clock after each work. Events would cost more than a small kernel
  // does. A time includes the gap before a launch, and none of the overlap that dependent launch gives.
  void launch_timed(const Sequence& sequence) {
    std::vector<std::vector<Choice>> parts(kIdleReadings);
    const size_t first_time = times_->size();
    for (const Work& work : sequence.works) {
      std::vector<Choice> choices;
      const Variant* variant = launcher_.choose(work, choices);
      if (choices.empty()) continue;
      times_->push_back({label(work, *variant), 0});
      parts.push_back(std::move(choices));
    }

    std::vector<int64_t> readings(parts.size());
    const int64_t bytes = std::ssize(readings) * int64_t{sizeof(int64_t)};
    const Memory clock = gpu_.allocate(bytes);
    const auto graph = gpu_.capture(own_stream_.get(), [&] {
      for (size_t i = 0; i < parts.size(); ++i) {
        launch_directly(parts[i], own_stream_.get());
        const std::byte* reading = clock.get() + (i * sizeof(int64_t));
        launcher_.launch_plain(loaded_.clock_kernel, 1, 1, static_cast<const void*>(&reading), own_stream_.get());
      }
    });
    const auto executable = gpu_.instantiate(graph.get());
    gpu_.check(gpu_.cuGraphUpload(executable.get(), stream_), "upload a graph");
    gpu_.check(gpu_.cuGraphLaunch(executable.get(), stream_), "launch a graph");
    read(readings.data(), clock.get(), bytes);

    constexpr size_t kWarm = kIdleReadings / 2;
    const double idle = static_cast<double>(readings[kIdleReadings - 1] - readings[kWarm - 1]) / kWarm;
    for (size_t i = kIdleReadings; i < parts.size(); ++i) {
      const auto elapsed = static_cast<double>(readings[i] - readings[i - 1]);
      (*times_)[first_time + i - kIdleReadings].microseconds = std::max(elapsed - idle, 0.0) / 1000;
    }
  }

  void copy(const StridedCopy& copy) override {
    // A misaligned access would cost the whole process its GPU.
    for (const std::byte* address : std::initializer_list<const std::byte*>{copy.from, copy.to}) {
      if (reinterpret_cast<intptr_t>(address) % copy.element_bytes == 0) continue;
      fail(Fault::Input, "on a GPU a tensor starts at a multiple of its element's {} bytes, but one starts at {}",
           copy.element_bytes, static_cast<const void*>(address));
    }
    const int64_t blocks =
        std::min((copy.count + kCopyThreads - 1) / kCopyThreads, gpu_.target().processors * kCopyBlocksPerProcessor);
    launcher_.launch_plain(loaded_.copy_kernel, blocks, kCopyThreads, &copy, stream_);
  }

  void fill(std::byte* address, uint8_t value, int64_t bytes) override {
    gpu_.check(gpu_.cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(address), value, bytes, stream_), "fill memory");
  }

  void read(void* to, const std::byte* from, int64_t bytes) override {
    gpu_.check(gpu_.cuMemcpyDtoHAsync(to, reinterpret_cast<CUdeviceptr>(from), bytes, stream_), "run the engine");
    gpu_.check(gpu_.cuStreamSynchronize(stream_), "run the engine");
  }

  void clear_status() override {
    Executor::clear_status();
    gpu_.check(gpu_.cuStreamSynchronize(stream_), "run the engine");
    *host_status_ = {};
    awaits_status_ = false;
  }

  const GpuExecutable& loaded_;
  const Gpu& gpu_;
  bool for_captures_;
  std::vector<Memory> pinned_;
  Memory status_;  // Freeing it waits for the GPU, so the kernels are done before their modules can go.
  std::shared_ptr<plan::Status> host_status_;
  Owned<CUstream> own_stream_;  // For capturing, and for work outside a call.
  Owned<CUevent> finished_;
  Launcher launcher_;
  std::vector<GraphCache> graphs_;  // One for each sequence.
  std::vector<Captured> captured_;

  CUstream stream_ = nullptr;
  CUstream last_stream_ = nullptr;
  std::optional<uint64_t> last_stream_id_;
  bool awaits_status_ = false;
  std::vector<StepTime>* times_ = nullptr;
};

}  // namespace

std::unique_ptr<Executor> GpuExecutable::create_executor() const {
  const Gpu::Scope scope(gpu);
  return std::make_unique<GpuExecutor>(*this, false);
}

}  // namespace kiln::runtime::cuda
