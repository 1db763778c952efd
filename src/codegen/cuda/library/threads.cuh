// What every CUDA kernel may use: vector accesses, and ways for threads to combine values. It follows scalar.h.
namespace kiln {

constexpr unsigned kWholeWarp = 0xffffffff;
// The elements in 16 bytes, which is what tensor cores are fed at a time.
template <class T>
constexpr int kRunOf = 16 / sizeof(T);
template <class T>
using SumOf = Either<kSame<T, i8>, int, float>;

// For a kernel that needs nothing from the one before it. It must still not end first, since the next waits for it
// alone.
KILN_INLINE void start_beside_previous_kernel() {
  release_next_kernel();
  forget_cached_memory();
}

#ifndef KILN_RUNS_BESIDE
#define KILN_RUNS_BESIDE false
#endif
// A small kernel is soon over, so the one after it needs a head start to load its weights. That one must then wait.
KILN_INLINE void release_next_kernel_early(unsigned most_blocks) {
  if (gridDim.x <= most_blocks) release_next_kernel();
}
// Every thread calls this before it touches anything but weights. So once a kernel that runs beside another starts, all
// before their team have ended.
KILN_INLINE void wait_for_previous_kernel() {
  if (KILN_RUNS_BESIDE) return start_beside_previous_kernel();
  await_previous_kernel();
  release_next_kernel();
}
KILN_INLINE void outlast_previous_kernel() {
  if (KILN_RUNS_BESIDE && blockIdx.x + 1 == gridDim.x && threadIdx.x == 0) await_previous_kernel();
}

// Neighbouring elements, held as whole words so that they move in as few instructions as can be.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  using Word = Either<kCount == 1 || sizeof(T) == 8, Bits<T>, Either<sizeof(T) * kCount == 2, u16, u32>>;
  static constexpr int kPerWord = sizeof(Word) / sizeof(T);
  Word words[kCount / kPerWord];

  KILN_INLINE T operator[](int lane) const {
    return bitcast<T>(static_cast<Bits<T>>(words[lane / kPerWord] >> (lane % kPerWord * 8 * sizeof(T))));
  }
};

template <int kCount, class T>
KILN_INLINE Vector<T, kCount> load_vector(const T* address, bool valid = true) {
  Vector<T, kCount> vector{};
  if (valid) vector = *reinterpret_cast<const Vector<T, kCount>*>(address);
  return vector;
}

template <class T, int kCount>
KILN_INLINE Vector<T, kCount> make_vector(const Wide<T> (&values)[kCount]) {
  using Packed = Vector<T, kCount>;
  Packed vector{};
#pragma unroll
  for (int lane = 0; lane < kCount; ++lane) {
    auto& word = vector.words[lane / Packed::kPerWord];
    if constexpr (kIsHalf<T> && kCount > 1) {
      if (lane % 2 == 1) word = pack_pair<kSame<T, bf16>>(values[lane - 1], values[lane]);
    } else {
      word |= typename Packed::Word{bitcast<Bits<T>>(narrow<T>(values[lane]))}
              << (lane % Packed::kPerWord * 8 * sizeof(T));
    }
  }
  return vector;
}

template <int kCount, class T>
KILN_INLINE void store_vector(T* address, const Wide<T> (&values)[kCount]) {
  *reinterpret_cast<Vector<T, kCount>*>(address) = make_vector<T, kCount>(values);
}

// Cheaper forms for results that are rounded to half precision. This one is within 1e-6 of the truth.
KILN_INLINE float one_plus_erf(float x) {
  const float size = op::abs(x);
  const float exponent = op::polynomial(size, -0.0029441586F, 0.029590044F, -0.14866564F, -0.91850936F, -1.6278890F);
  const float tail = fast_exp2(exponent * size);
  return x < 0 ? tail : 2 - tail;
}
KILN_INLINE float over_one_plus_exp(float dividend, float x) {
  return dividend * fast_reciprocal(1 + fast_exp2(x * 1.44269504F));
}

// An element of a template's operand. One that is not valid is zero, and its address must not be used.
template <class T>
struct Address {
  T* pointer;
  bool valid;
};

#define KILN_COMBINER(name)                  \
  struct By_##name {                         \
    template <class T>                       \
    static KILN_INLINE T combine(T a, T b) { \
      return op::name(a, b);                 \
    }                                        \
  };
KILN_COMBINER(add)
KILN_COMBINER(mul)
KILN_COMBINER(min)
KILN_COMBINER(max)

template <class T>
using Shuffled = Either<(sizeof(T) < 4), int, T>;

// Gives each of `members` threads, `spacing` apart in a block of 256, the totals of them all. Both are powers of two.
template <class By, class T, int kCount>
KILN_INLINE void combine_threads(T (&totals)[kCount], int spacing, int members) {
  const int span = spacing * members;
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    if (distance < spacing || distance >= span) continue;
#pragma unroll
    for (T& total : totals) {
      total = By::combine(total, static_cast<T>(__shfl_xor_sync(kWholeWarp, Shuffled<T>(total), distance)));
    }
  }
  if (span <= 32) return;
  __shared__ T partial[256][kCount];
  const int column = threadIdx.x & (spacing - 1);
  if (static_cast<int>(threadIdx.x % 32) < spacing) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) partial[threadIdx.x][i] = totals[i];
  }
  __syncthreads();
  const int first = (threadIdx.x & -span) + column;
#pragma unroll
  for (int i = 0; i < kCount; ++i) totals[i] = partial[first][i];
  for (int warp = 32; warp < span; warp += 32) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals[i] = By::combine(totals[i], partial[first + warp][i]);
  }
  __syncthreads();
}

template <class By, class T>
KILN_INLINE void combine_atomically(T* address, Wide<T> value) {
  if constexpr (kSame<By, By_add> && sizeof(T) >= 4) {
    using Native = Either<kIsFloat<T>, T, Bits<T>>;
    atomicAdd(reinterpret_cast<Native*>(address), static_cast<Native>(value));
  } else {
    // There is no swap of one byte, so a byte shares one with its neighbour.
    using Word = Either<sizeof(T) == 1, u16, Bits<T>>;
    const u64 skew = reinterpret_cast<u64>(address) % sizeof(Word);
    auto* word = reinterpret_cast<Word*>(reinterpret_cast<char*>(address) - skew);
    for (Word seen = *word;;) {
      const auto old = static_cast<Bits<T>>(seen >> (8 * skew));
      const auto updated = bitcast<Bits<T>>(narrow<T>(By::combine(widen(bitcast<T>(old)), value)));
      if (updated == old) return;
      const Word found = atomicCAS(word, seen, static_cast<Word>(seen ^ (Word(old ^ updated) << (8 * skew))));
      if (found == seen) return;
      seen = found;
    }
  }
}

// Hopper adds a whole aligned vector at once.
KILN_INLINE void add_atomically(f32* address, const f32 (&values)[4]) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(values[0]), "f"(values[1]),
               "f"(values[2]), "f"(values[3])
               : "memory");
#else
  for (int i = 0; i < 4; ++i) atomicAdd(address + i, values[i]);
#endif
}

// Which of a launch's parts this block belongs to, given where the blocks of each end.
struct Part {
  int index;
  int block;
};
template <int kParts>
KILN_INLINE Part find_part(const i64* ends) {
  int index = 0;
#pragma unroll
  for (int step = 128; step > 0; step /= 2) {
    if (step < kParts && blockIdx.x >= static_cast<u32>(ends[op::min(index + step, kParts) - 1])) index += step;
  }
  return {index, static_cast<int>(blockIdx.x - (index == 0 ? 0 : ends[index - 1]))};
}

KILN_INLINE void publish_status(const Failure* status, volatile i64* host) {
  wait_for_previous_kernel();
  if (status->check != 0) {
    host[0] = status->check;
    host[1] = status->value;
    host[2] = status->bound;
    __threadfence_system();
  }
  host[3] = 1;
}

}  // namespace kiln
