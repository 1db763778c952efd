// Runs plans on the CPU: kernels are shared libraries, and OpenMP spreads their tasks.
#include "runtime/backend.h"

#include <omp.h>
#include <pthread.h>

#include <bit>
#include <chrono>
#include <cstring>

#include "runtime/executor.h"
#include "runtime/shared_library.h"
#include "support/containers.h"

namespace kiln::runtime {
namespace {

// More pieces than threads, so that uneven tasks and busy cores even out.
constexpr int64_t kPiecesPerThread = 4;
// A smaller copy is done before other threads would have started.
constexpr int64_t kParallelCopyElements = 1 << 15;
// Under separate_buffers, this much poison lies on both sides of each buffer.
constexpr int64_t kFenceBytes = 256;

plan::CpuServices load_services() {
  const auto blas = SharedLibrary::require("scipy_openblas32/lib", "libscipy_openblas.so",
                                           "the CPU target needs OpenBLAS: pip install scipy-openblas32");
  // A child of fork() would wait forever for OpenMP's threads, which it does not inherit. They start again on demand.
  pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
  // Kernels call it for one tile at a time, from threads of their own.
  blas.function<void(int)>("scipy_openblas_set_num_threads")(1);
  return {nullptr, blas.symbol("scipy_cblas_sgemm"), blas.symbol("scipy_cblas_dgemm")};
}

template <size_t kBytes>
void copy_elements(const StridedCopy& copy) {
  const int64_t rows = copy.count / copy.dimensions[0].size;
#pragma omp parallel for if (copy.count >= kParallelCopyElements)
  for (int64_t row = 0; row < rows; ++row) {
    const auto [length, to_step, from_step] = copy.dimensions[0];
    int64_t to = 0;
    int64_t from = 0;
    for (int64_t axis = 1, rest = row; axis < copy.rank; rest /= copy.dimensions[axis++].size) {
      const auto& dimension = copy.dimensions[axis];
      to += rest % dimension.size * dimension.to_stride;
      from += rest % dimension.size * dimension.from_stride;
    }
    for (int64_t i = 0; i < length; ++i, to += to_step, from += from_step) {
      std::memcpy(copy.to + (to * int64_t{kBytes}), copy.from + (from * int64_t{kBytes}), kBytes);
    }
  }
}

struct CpuExecutable final : Executable {
  explicit CpuExecutable(Parts from) : Executable(std::move(from), Device{}) {
    static const plan::CpuServices loaded = load_services();
    services = loaded;
    for (const plan::Kernel* kernel : program.kernels) {
      auto found = libraries.find(kernel->binary);
      if (found == libraries.end())
        found = libraries.emplace(kernel->binary, SharedLibrary::from_bytes(kernel->binary)).first;
      kernels.push_back(found->second.function<plan::CpuKernel>(kernel->name));
    }
  }
  std::unique_ptr<Executor> create_executor() const override;

  plan::CpuServices services{};
  std::unordered_map<std::string_view, SharedLibrary> libraries;  // By binary, which kernels may share.
  std::vector<plan::CpuKernel*> kernels;
};

class CpuExecutor final : public Executor {
 public:
  explicit CpuExecutor(const CpuExecutable& loaded)
      : Executor(loaded.shared_from_this(), [this](int64_t bytes) { return allocate(bytes); }),
        loaded_(loaded),
        scratch_([this](int64_t bytes) { return allocate(bytes); }, loaded.parts.separate_buffers) {
    frame().addresses[Program::kStatus] = reinterpret_cast<std::byte*>(&status_);
  }

  void run(const Call& call) override {
    times_ = nullptr;
    execute(call);
  }

  std::vector<StepTime> profile(const Call& call) override {
    std::vector<StepTime> times;
    times_ = &times;
    execute(call);
    return times;
  }

  // A call on the CPU has nothing to wait for, so it raises by itself.
  void check_errors() override {}

 private:
  struct Fenced {
    std::weak_ptr<std::byte> memory;
    int64_t bytes;
  };

  Memory allocate(int64_t bytes) {
    if (!loaded_.parts.separate_buffers) return allocate_host(bytes);
    const Memory whole = allocate_host(bytes + (2 * kFenceBytes));
    fill(whole.get(), kPoison, bytes + (2 * kFenceBytes));
    Memory inner(whole, whole.get() + kFenceBytes);
    std::erase_if(fenced_, [](const Fenced& fenced) { return fenced.memory.expired(); });
    fenced_.push_back({inner, bytes});
    return inner;
  }

  void check_fences(const Work& work) const {
    const auto intact = [](const std::byte* fence) {
      return std::count(fence, fence + kFenceBytes, std::byte{kPoison}) == kFenceBytes;
    };
    for (const auto& [weak, bytes] : fenced_) {
      const Memory memory = weak.lock();
      ensure(!memory || (intact(memory.get() - kFenceBytes) && intact(memory.get() + bytes)),
             "{} wrote outside a buffer of {} bytes", work.source->name, bytes);
    }
  }

  void launch(const Sequence& sequence) override {
    using Clock = std::chrono::steady_clock;
    for (const Work& work : sequence.works) {
      const auto variant =
          std::ranges::find_if(work.variants, [&](const Variant& one) { return frame().values[one.when] != 0; });
      if (variant == work.variants.end()) continue;
      const auto start = times_ != nullptr ? Clock::now() : Clock::time_point();
      for (const Launch& one : variant->launches) run_kernel(one);
      if (times_ != nullptr) {
        const std::chrono::duration<double, std::micro> elapsed = Clock::now() - start;
        times_->push_back({label(work, *variant), elapsed.count()});
      }
      check_fences(work);
      if (status_.failed_check != 0) raise_failed_check(*variant->launches.front().routine);
    }
  }

  void run_kernel(const Launch& launch) {
    words_.clear();
    for (const Word word : launch.words) words_.push_back(frame()(word));
    const int64_t tasks = words_[Launch::kBlocks];
    if (tasks <= 0) return;
    const bool spread = tasks > 1 && std::get<plan::KernelLaunch>(*launch.source).threads != 1;
    const int threads = spread ? omp_get_max_threads() : 1;
    scratch_bytes_.assign(threads, words_[Launch::kSharedBytes]);
    scratch_.place(scratch_bytes_);

    const auto run_tasks = [&](int thread, int64_t begin, int64_t end) {
      plan::CpuServices services = loaded_.services;
      services.scratch = scratch_[thread];
      loaded_.kernels[launch.kernel](words_.data() + Launch::kFirstArgument, begin, end, &services);
    };
    if (threads == 1) {
      run_tasks(0, 0, tasks);
      return;
    }
    const int64_t pieces = std::min(tasks, threads * kPiecesPerThread);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t piece = 0; piece < pieces; ++piece) {
      run_tasks(omp_get_thread_num(), tasks * piece / pieces, tasks * (piece + 1) / pieces);
    }
  }

  void copy(const StridedCopy& copy) override {
    constexpr std::array kBySize{copy_elements<1>, copy_elements<2>, copy_elements<4>, copy_elements<8>};
    kBySize[std::countr_zero(static_cast<uint64_t>(copy.element_bytes))](copy);
  }
  void fill(std::byte* address, uint8_t value, int64_t bytes) override { std::memset(address, value, bytes); }
  void read(void* to, const std::byte* from, int64_t bytes) override { std::memcpy(to, from, bytes); }

  const CpuExecutable& loaded_;
  alignas(plan::kAlignment) plan::Status status_{};
  Arena scratch_;  // One buffer for each thread.
  std::vector<int64_t> scratch_bytes_;
  std::vector<int64_t> words_;
  std::vector<Fenced> fenced_;
  std::vector<StepTime>* times_ = nullptr;
};

std::unique_ptr<Executor> CpuExecutable::create_executor() const { return std::make_unique<CpuExecutor>(*this); }

class CpuBackend final : public Backend {
 public:
  Target target() const override { return {.processors = omp_get_max_threads()}; }
  Memory allocate(int64_t bytes) const override { return allocate_host(bytes); }
  void upload(std::byte* to, const void* from, int64_t bytes, void* /*stream*/) const override {
    std::memcpy(to, from, bytes);
  }
  std::shared_ptr<Engine> load(Parts parts) const override {
    return make_engine(std::make_shared<CpuExecutable>(std::move(parts)));
  }
};

}  // namespace

std::shared_ptr<Backend> cpu_backend() { return std::make_shared<CpuBackend>(); }

}  // namespace kiln::runtime
