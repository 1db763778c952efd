// Moving tiles between global memory, shared memory and the fragments of mma.sync.
namespace kiln {

template <class T>
KILN_INLINE Address<T> only_if(bool wanted, Address<T> address) {
  return {address.pointer, address.valid && wanted};
}

// Starts the copy of a whole tile. `source(row, column)` gives the address of a run of 16 bytes.
template <int kHeight, int kWidth, int kPitch, int kThreads, bool kCached = false, class Element, class Source>
KILN_INLINE void copy_tile(Element* tile, Source source) {
  constexpr int kRuns = kWidth / kRunOf<Element>;
#pragma unroll
  for (int first = 0; first < kHeight * kRuns; first += kThreads) {
    // Where it can, a thread keeps its column, and so the part of the address that depends on it.
    constexpr bool kKeepsColumn = kThreads % kRuns == 0;
    const int row = kKeepsColumn ? (first / kRuns) + (threadIdx.x / kRuns) : (first + threadIdx.x) / kRuns;
    const int column = ((kKeepsColumn ? 0 : first) + threadIdx.x) % kRuns * kRunOf<Element>;
    if (first + kThreads > kHeight * kRuns && row >= kHeight) break;
    const auto [pointer, valid] = source(row, column);
    (kCached ? copy_async_cached : copy_async)(tile + (row * kPitch) + column, pointer, valid);
  }
}

// The left operand at (row, depth): 16 rows of two runs.
template <int kPitch, class Element>
KILN_INLINE void load_left(unsigned (&fragment)[4], const Element* tile, int row, int depth) {
  const int lane = threadIdx.x % 32;
  load_matrices(fragment, tile + ((row + lane % 16) * kPitch) + depth + (lane / 16 * kRunOf<Element>));
}

// The two codes in the low bits, as halves, which hold them exactly.
template <class Code, class Half>
KILN_INLINE unsigned decode_pair(unsigned codes) {
  const auto value = [](unsigned code) {
    return kSame<Code, i8> ? static_cast<float>(static_cast<i8>(code)) : op::from_float8(code);
  };
  return pack_pair<kSame<Half, bf16>>(value(codes), value(codes >> 8));
}

// Two right operands as below, for halves on the left, from codes that run along the depth.
template <int kPitch, class Half, class Code>
KILN_INLINE void decode_right(unsigned (&fragments)[4], const Code* tile, int depth, int column) {
  const Code* own = tile + ((column + (threadIdx.x % 32 / 4)) * kPitch) + depth + (threadIdx.x % 4 * 2);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    fragments[i] = decode_pair<Code, Half>(load_vector<2>(own + (i / 2 * 8 * kPitch) + (i % 2 * 8)).words[0]);
}

// How a right operand lies in its tile. The last kind meets a left operand made of sums, of which a thread holds pairs.
enum class Lying : u8 { AlongDepth, AlongColumns, AlongColumnsForSums };

// Two right operands of eight columns, side by side at (depth, column).
template <int kPitch, Lying kLying, class Element>
KILN_INLINE void load_right(unsigned (&fragments)[4], const Element* tile, int depth, int column) {
  const int lane = threadIdx.x % 32;
  if constexpr (kLying == Lying::AlongDepth) {
    load_matrices(fragments,
                  tile + ((column + lane / 16 * 8 + lane % 8) * kPitch) + depth + (lane / 8 % 2 * kRunOf<Element>));
  } else if constexpr (kIsHalf<Element>) {
    load_matrices_transposed(fragments, tile + ((depth + lane % 16) * kPitch) + column + (lane / 16 * 8));
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = kLying == Lying::AlongColumns ? (lane % 4) + (i % 2 * 4) : (lane % 4 * 2) + (i % 2);
      fragments[i] = bitcast<unsigned>(tile[((depth + row) * kPitch) + column + (i / 2 * 8) + (lane / 4)]);
    }
  }
}

// A fragment as the tensor cores take it. Unless TF32 is allowed, a float32 is the sum of two TF32 numbers, and three
// products of those are as accurate as one in float32. FP8 goes as two sets of halves.
template <class Problem>
struct Operand {
  using Element = typename Problem::Element;
  unsigned high[4];
  unsigned low[4];

  KILN_INLINE void take(const unsigned (&fragment)[4]) {
    constexpr float kLargestTf32 = 0x1.ffcp127F;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto whole = bitcast<float>(fragment[i]);
      if constexpr (kSame<Element, u8>) {
        high[i] = decode_pair<u8, f16>(fragment[i] >> 16);
        low[i] = decode_pair<u8, f16>(fragment[i]);
      } else if constexpr (sizeof(Element) < 4) {
        high[i] = fragment[i];
      } else {
        // An infinity goes to the low part alone, where it meets no rounding error of the other sign.
        const float rounded = round_to_tf32(Problem::kTf32 ? whole : clamp_magnitude(whole, kLargestTf32));
        high[i] = bitcast<unsigned>(rounded);
        low[i] = bitcast<unsigned>(whole - rounded);
      }
    }
  }

  // Adds the product with the first or the second of two right operands.
  KILN_INLINE void multiply(SumOf<Element> (&sum)[4], const Operand& right, int which) const {
    const int i = 2 * which;
    if constexpr (kIsHalf<Element>) {
      mma<kSame<Element, bf16>>(sum, high, right.high[i], right.high[i + 1]);
    } else if constexpr (kSame<Element, i8>) {
      mma_int8(sum, high, right.high[i], right.high[i + 1]);
    } else if constexpr (kSame<Element, u8>) {
      mma<false>(sum, low, right.low[i], right.low[i + 1]);
      mma<false>(sum, high, right.high[i], right.high[i + 1]);
    } else if constexpr (Problem::kTf32) {
      mma_tf32(sum, high, right.high[i], right.high[i + 1]);
    } else {
      // Tensor cores round their sums toward zero, which would add up along the depth.
      float part[4] = {};
      mma_tf32(part, low, right.high[i], right.high[i + 1]);
      mma_tf32(part, high, right.low[i], right.low[i + 1]);
      mma_tf32(part, high, right.high[i], right.high[i + 1]);
#pragma unroll
      for (int j = 0; j < 4; ++j) sum[j] += part[j];
    }
  }
};

// Writes a warp's 16 rows of sums.
template <int kPitch, int kTiles, class Sum>
KILN_INLINE void store_sums(float* corner, const Sum (&sums)[kTiles][4]) {
  const int lane = threadIdx.x % 32;
  float* own = corner + (lane / 4 * kPitch) + (lane % 4 * 2);
#pragma unroll
  for (int j = 0; j < kTiles; ++j) {
    const auto at = [&](int i) { return static_cast<float>(sums[j][i]); };
    store_vector<2>(own + (8 * j), {at(0), at(1)});
    store_vector<2>(own + (8 * j) + (8 * kPitch), {at(2), at(3)});
  }
}

// Holds what the epilogue has loaded for several runs, so that those loads overlap each other and the product.
template <int kFirst, int kCount, class Finisher>
struct Finishers {
  Finisher first;
  Finishers<kFirst + 1, kCount - 1, Finisher> rest;

  template <class Prepare>
  KILN_INLINE explicit Finishers(const Prepare& prepare) : first(prepare(kFirst)), rest(prepare) {}
  template <class Use>
  KILN_INLINE void each(const Use& use) const {
    use(kFirst, first);
    rest.each(use);
  }
};
template <int kFirst, class Finisher>
struct Finishers<kFirst, 0, Finisher> {
  template <class Prepare>
  KILN_INLINE explicit Finishers(const Prepare& /*prepare*/) {}
  template <class Use>
  KILN_INLINE void each(const Use& /*use*/) const {}
};
template <int kFirst, int kCount, class Prepare>
KILN_INLINE auto prepare_each(const Prepare& prepare) {
  return Finishers<kFirst, kCount, decltype(prepare(0))>(prepare);
}

// totals += scale * the run, or just the latter.
template <int kLanes>
KILN_INLINE void add_run(float (&totals)[kLanes], const float* run, float scale, bool first) {
  const auto values = load_vector<kLanes>(run);
#pragma unroll
  for (int i = 0; i < kLanes; ++i) totals[i] = first ? values[i] * scale : op::fma(values[i], scale, totals[i]);
}

}  // namespace kiln
