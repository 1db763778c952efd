// CUDA's built-ins and hardware.cuh, for the host compiler. It includes nothing, to keep each compile short.
#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
// One block runs at a time, on one host thread. This puts a kernel's shared variables together, to be poisoned.
#define __shared__ thread_local

#define threadIdx (kiln::simulator::machine->thread)
#define blockIdx (kiln::simulator::machine->block)
#define blockDim (kiln::simulator::machine->block_size)
#define gridDim (kiln::simulator::machine->grid_size)

namespace kiln::simulator {

static Machine* machine;
static thread_local char anchor;

inline long long nanoseconds() { return machine->nanoseconds(); }
inline int lane() { return static_cast<int>(threadIdx.x % 32); }

template <class T>
unsigned long long in_warp(WarpOperation operation, unsigned mask, T value, int source = 0) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "a warp exchanges values of 4 or 8 bytes");
  WarpRequest request{operation, mask, 0, source};
  __builtin_memcpy(&request.value, &value, sizeof value);
  machine->execute(request);
  return request.result;
}

inline void in_whole_warp(WarpOperation operation, const void* input, void* output) {
  WarpRequest request{operation, ~0U, 0, 0, input, output};
  machine->execute(request);
}

template <class T>
T shuffle(unsigned mask, T value, int source) {
  const unsigned long long bits = in_warp(WarpOperation::Shuffle, mask, value, source);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T exchange(T* address, T value) {
  const T old = *address;
  *address = value;
  return old;
}

template <auto kKernel, class Function = decltype(kKernel)>
struct Caller;

template <auto kKernel, class... Parameters>
struct Caller<kKernel, void (*)(Parameters...)> {
  template <class Next = void, class... Rest>
  static void call(void* const* parameters, const auto&... taken) {
    if constexpr (sizeof...(taken) == sizeof...(Parameters)) {
      kKernel(taken...);
    } else {
      call<Rest...>(parameters + 1, taken..., *static_cast<Next*>(*parameters));
    }
  }
  static constexpr unsigned kSizes[] = {sizeof(Parameters)..., 0};
  static constexpr Entry kEntry{&machine, [](void* const* parameters) { call<Parameters...>(parameters); },
                                []() -> void* { return &anchor; }, kSizes, sizeof...(Parameters)};
};

}  // namespace kiln::simulator

#define KILN_SIMULATOR_ENTRY(name)                                                              \
  extern "C" __attribute__((visibility("default"))) const kiln::simulator::Entry name##_entry = \
      kiln::simulator::Caller<name>::kEntry;

constexpr int warpSize = 32;

inline void __syncthreads() { kiln::simulator::machine->barrier(false); }
inline int __syncthreads_or(int vote) { return kiln::simulator::machine->barrier(vote != 0); }
inline int __syncthreads_and(int vote) { return !__syncthreads_or(!vote); }
inline void __syncwarp(unsigned mask = ~0U) { in_warp(kiln::simulator::WarpOperation::Sync, mask, 0); }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return kiln::simulator::shuffle(mask, value, (kiln::simulator::lane() & -width) | (source & (width - 1)));
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  const int lane = kiln::simulator::lane();
  const int source = lane ^ (bits & 31);
  return kiln::simulator::shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = 32) {
  const int lane = kiln::simulator::lane();
  return kiln::simulator::shuffle(mask, value, lane % width >= distance ? lane - distance : lane);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = 32) {
  const int lane = kiln::simulator::lane();
  return kiln::simulator::shuffle(mask, value, (lane % width) + distance < width ? lane + distance : lane);
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
  return in_warp(kiln::simulator::WarpOperation::Ballot, mask, vote);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
  return in_warp(kiln::simulator::WarpOperation::Match, mask, value);
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __clz(int bits) { return bits == 0 ? 32 : __builtin_clz(bits); }
inline int __clzll(long long bits) { return bits == 0 ? 64 : __builtin_clzll(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long long>(a) * b >> 32; }
template <class T>
T __ldg(const T* address) {
  return *address;
}
template <class T>
T __ldcg(const T* address) {
  return *address;
}

// Threads give way only at barriers and warp instructions, so plain accesses are atomic.
#define KILN_ATOMIC(name, T, result) \
  inline T name(T* address, T value) { return kiln::simulator::exchange<T>(address, result); }
#define KILN_ATOMIC_CAS(T)                                                                 \
  inline T atomicCAS(T* address, T expected, T value) {                                    \
    return kiln::simulator::exchange<T>(address, *address == expected ? value : *address); \
  }
#define KILN_ATOMIC_EXTREMES(T)                                  \
  KILN_ATOMIC(atomicMax, T, *address < value ? value : *address) \
  KILN_ATOMIC(atomicMin, T, *address < value ? *address : value)
#define KILN_INTEGER_ATOMICS(T)               \
  KILN_ATOMIC(atomicAdd, T, *address + value) \
  KILN_ATOMIC(atomicOr, T, *address | value)  \
  KILN_ATOMIC(atomicAnd, T, *address& value)  \
  KILN_ATOMIC(atomicExch, T, value)           \
  KILN_ATOMIC_EXTREMES(T)                     \
  KILN_ATOMIC_CAS(T)
KILN_INTEGER_ATOMICS(int)
KILN_INTEGER_ATOMICS(unsigned)
KILN_INTEGER_ATOMICS(unsigned long long)
KILN_ATOMIC_EXTREMES(long long)
KILN_ATOMIC(atomicAdd, float, *address + value)
KILN_ATOMIC(atomicAdd, double, *address + value)
KILN_ATOMIC(atomicExch, float, value)
KILN_ATOMIC_CAS(unsigned short)

namespace kiln {

inline char* dynamic_shared() { return simulator::machine->dynamic_shared; }
inline void await_previous_kernel() { simulator::machine->waited_for_previous_kernel = true; }

inline void release_next_kernel() {}
inline void forget_cached_memory() {}

inline void copy_async(void* shared, const void* global, bool valid) {
  simulator::machine->copy_async(shared, global, valid);
}
inline void copy_async_cached(void* shared, const void* global, bool valid) { copy_async(shared, global, valid); }
inline void commit_copies() { simulator::machine->commit_copies(); }
template <int kPending>
void wait_for_copies() {
  simulator::machine->wait_for_copies(kPending);
}

inline void load_matrices(unsigned (&out)[4], const void* row) {
  in_whole_warp(simulator::WarpOperation::LoadMatrices, row, out);
}
inline void load_matrices_transposed(unsigned (&out)[4], const void* row) {
  in_whole_warp(simulator::WarpOperation::LoadMatricesTransposed, row, out);
}

template <bool kBrainFloat>
void mma(float (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const unsigned fragments[] = {a[0], a[1], a[2], a[3], b0, b1};
  in_whole_warp(kBrainFloat ? simulator::WarpOperation::MmaBrainFloat : simulator::WarpOperation::MmaHalf, fragments,
                sum);
}

inline void mma_tf32(float (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const unsigned fragments[] = {a[0], a[1], a[2], a[3], b0, b1};
  in_whole_warp(simulator::WarpOperation::MmaTf32, fragments, sum);
}
// TF32 holds each byte exactly, and so does float32 the sum of eight products.
inline void mma_int8(int (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  for (int shift = 0; shift < 32; shift += 8) {
    const auto byte = [&](unsigned word) {
      return __builtin_bit_cast(unsigned, static_cast<float>(static_cast<signed char>(word >> shift)));
    };
    float part[4] = {};
    mma_tf32(part, {byte(a[0]), byte(a[1]), byte(a[2]), byte(a[3])}, byte(b0), byte(b1));
    for (int i = 0; i < 4; ++i) sum[i] += static_cast<int>(part[i]);
  }
}
inline float round_to_tf32(float x) {
  return x - x != 0 ? x : __builtin_bit_cast(float, (__builtin_bit_cast(unsigned, x) + 0x1000) & 0xffffe000);
}
inline float clamp_magnitude(float x, float limit) { return __builtin_fminf(__builtin_fmaxf(x, -limit), limit); }

template <bool kBrainFloat>
unsigned pack_pair(float low, float high) {
  const auto round = simulator::machine->round_to_half;
  return round(low, kBrainFloat) | (static_cast<unsigned>(round(high, kBrainFloat)) << 16);
}

inline float flushed(float x) { return __builtin_fabsf(x) < __FLT_MIN__ ? __builtin_copysignf(0, x) : x; }
inline float fast_exp2(float x) { return flushed(__builtin_exp2f(x)); }
inline float fast_reciprocal(float x) { return flushed(1 / flushed(x)); }
inline unsigned lanes_with_same_byte(unsigned value) { return __match_any_sync(0xffffffff, value & 255); }

}  // namespace kiln
