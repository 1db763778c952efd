// Attention in one pass over the keys, with a running softmax, on mma.sync.
namespace kiln {

enum class Masking : u8 { None, ByKey, ByQueryAndKey };

// A block takes some rows: the queries of all heads that share one key head. Its warps split those rows and the keys.
template <class Problem, int kRowTiles, int kRowWarps, int kKeyWarps, int kKeysPerWarp, int kSharedBytes>
struct Attention {
  using Element = typename Problem::Element;
  static constexpr bool kBrainFloat = kSame<Element, bf16>;
  static constexpr int kGroup = Problem::kGroup;
  static constexpr int kThreads = 32 * kRowWarps * kKeyWarps;
  static constexpr int kRows = 16 * kRowTiles * kRowWarps;
  static constexpr int kKeys = kKeyWarps * kKeysPerWarp;
  static constexpr int kDepth = (Problem::kDepth + 15) / 16 * 16;
  static constexpr int kValueDepth = (Problem::kValueDepth + 15) / 16 * 16;
  static constexpr int kPitch = kDepth + 8;
  static constexpr int kValuePitch = kValueDepth + 8;
  static constexpr int kStageElements = kKeys * (kPitch + kValuePitch + 2);
  static constexpr float kLog2E = 1.44269504F;
  static_assert(kKeys <= kThreads && (kRows * kPitch + 2 * kStageElements) * 2 <= kSharedBytes &&
                kKeyWarps * kRows * kValuePitch * 4 <= kSharedBytes);

  const i64* args;
  int rows = Problem::queries(args) * kGroup;
  int keys = Problem::keys(args);
  int row_blocks = (rows + kRows - 1) / kRows;
  // The last rows of a causal problem have the most to do, and start first.
  int row0 = (row_blocks - 1 - blockIdx.x % row_blocks) * kRows;
  int key_head = blockIdx.x / row_blocks % Problem::key_heads(args);
  int batch = blockIdx.x / row_blocks / Problem::key_heads(args);
  int lane = threadIdx.x % 32;
  int warp_row = threadIdx.x / 32 % kRowWarps * kRowTiles * 16;
  int key_warp = threadIdx.x / 32 / kRowWarps;
  Element* queries = reinterpret_cast<Element*>(dynamic_shared());
  float sums[kRowTiles][kValueDepth / 8][4] = {};
  // For a thread's two rows of each tile, in units of log 2.
  float largest[kRowTiles][2];
  float total[kRowTiles][2] = {};

  static KILN_INLINE float nothing() { return bitcast<float>(0xff800000U); }
  KILN_INLINE int head_of(int row) const { return (key_head * kGroup) + (row % kGroup); }
  KILN_INLINE Element* key_tile(int step) const { return queries + (kRows * kPitch) + (step % 2 * kStageElements); }
  KILN_INLINE Element* value_tile(int step) const { return key_tile(step) + (kKeys * kPitch); }
  KILN_INLINE float* key_biases(int step) const {
    return reinterpret_cast<float*>(value_tile(step) + (kKeys * kValuePitch));
  }

  KILN_INLINE float mask_bias(int row, int key) const {
    typename Problem::Mask mask{};
    Problem::mask(args, batch, head_of(row), row / kGroup, key, mask);
    if constexpr (kSame<typename Problem::Mask, bool>) {
      return mask ? 0 : nothing();
    } else {
      // The most negative finite number, a common mask, must stay finite.
      return mask == nothing() ? nothing() : op::max(static_cast<float>(mask) * kLog2E, -3e38F);
    }
  }

  // What the key that this thread looks after adds to every score.
  KILN_INLINE float key_bias(int step) const {
    const int key = (step * kKeys) + threadIdx.x;
    if (threadIdx.x >= kKeys || key >= keys) return nothing();
    if constexpr (Problem::kMasking == Masking::ByKey) return mask_bias(0, key);
    return 0;
  }

  KILN_INLINE void load_keys(int step) const {
    const int first = step * kKeys;
    copy_tile<kKeys, kDepth, kPitch, kThreads>(key_tile(step), [&](int key, int depth) {
      return only_if(first + key < keys && depth < Problem::kDepth,
                     Problem::k(args, batch, key_head, first + key, depth));
    });
    copy_tile<kKeys, kValueDepth, kValuePitch, kThreads>(value_tile(step), [&](int key, int depth) {
      return only_if(first + key < keys && depth < Problem::kValueDepth,
                     Problem::v(args, batch, key_head, first + key, depth));
    });
  }

  using Scores = float[kRowTiles][kKeysPerWarp / 8][4];

  KILN_INLINE void score(int step, Scores& scores) const {
#pragma unroll
    for (int depth = 0; depth < kDepth; depth += 16) {
      unsigned q[kRowTiles][4];
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) load_left<kPitch>(q[i], queries, warp_row + (16 * i), depth);
#pragma unroll
      for (int j = 0; j < kKeysPerWarp / 8; j += 2) {
        unsigned k[4];
        load_right<kPitch, true>(k, key_tile(step), depth, (key_warp * kKeysPerWarp) + (8 * j));
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) {
          mma<kBrainFloat>(scores[i][j], q[i], k[0], k[1]);
          mma<kBrainFloat>(scores[i][j + 1], q[i], k[2], k[3]);
        }
      }
    }
#pragma unroll
    for (int j = 0; j < kKeysPerWarp / 8; ++j) {
      const int column = (key_warp * kKeysPerWarp) + (8 * j) + (lane % 4 * 2);
      const auto biases = load_vector<2>(key_biases(step) + column);
#pragma unroll
      for (int i = 0; i < kRowTiles * 4; ++i) {
        float& score = scores[i / 4][j][i % 4];
        const int row = row0 + warp_row + (i / 2 * 8) + (lane / 4);
        const int key = (step * kKeys) + column + (i % 2);
        score = op::fma(score, Problem::kScale * kLog2E, biases[i % 2]);
        if constexpr (Problem::kMasking == Masking::ByQueryAndKey)
          score += mask_bias(op::min(row, rows - 1), op::min(key, keys - 1));
        if (Problem::kCausal && key > row / kGroup) score = nothing();
      }
    }
  }

  // Turns scores into weights, and scales what came before to match.
  KILN_INLINE void weigh(Scores& scores) {
#pragma unroll
    for (int r = 0; r < kRowTiles * 2; ++r) {
      const int i = r / 2;
      const int half = r % 2;
      float most = largest[i][half];
#pragma unroll
      for (const auto& tile : scores[i]) most = op::max(most, op::max(tile[2 * half], tile[(2 * half) + 1]));
      most = op::max(most, __shfl_xor_sync(kWholeWarp, most, 1));
      most = op::max(most, __shfl_xor_sync(kWholeWarp, most, 2));
      const float base = most == nothing() ? 0 : most;
      const float shrink = fast_exp2(largest[i][half] - base);
      largest[i][half] = most;
      total[i][half] *= shrink;
#pragma unroll
      for (int e = 2 * half; e < (2 * half) + 2; ++e) {
#pragma unroll
        for (auto& tile : sums[i]) tile[e] *= shrink;
#pragma unroll
        for (auto& tile : scores[i]) total[i][half] += tile[e] = fast_exp2(tile[e] - base);
      }
    }
  }

  KILN_INLINE void add_values(int step, const Scores& weights) {
#pragma unroll
    for (int j = 0; j < kKeysPerWarp / 8; j += 2) {
      unsigned p[kRowTiles][4];
#pragma unroll
      for (int i = 0; i < kRowTiles * 4; ++i) {
        const float* pair = weights[i / 4][j + (i % 4 / 2)] + (i % 2 * 2);
        p[i / 4][i % 4] = pack_pair<kBrainFloat>(pair[0], pair[1]);
      }
#pragma unroll
      for (int d = 0; d < kValueDepth / 8; d += 2) {
        unsigned v[4];
        load_right<kValuePitch, false>(v, value_tile(step), (key_warp * kKeysPerWarp) + (8 * j), 8 * d);
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) {
          mma<kBrainFloat>(sums[i][d], p[i], v[0], v[1]);
          mma<kBrainFloat>(sums[i][d + 1], p[i], v[2], v[3]);
        }
      }
    }
  }

  // Each warp leaves its sums in shared memory, with a row's largest score and total in the padding behind them.
  KILN_INLINE void finish() {
    auto* shared = reinterpret_cast<float*>(dynamic_shared());
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      float* corner = shared + ((key_warp * kRows + warp_row + 16 * i) * kValuePitch);
      store_sums<kValuePitch>(corner, sums[i]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float whole = total[i][half];
        whole += __shfl_xor_sync(kWholeWarp, whole, 1);
        whole += __shfl_xor_sync(kWholeWarp, whole, 2);
        if (lane % 4 == 0)
          store_vector<2>(corner + ((lane / 4 + 8 * half) * kValuePitch) + kValueDepth, {largest[i][half], whole});
      }
    }
    __syncthreads();
    constexpr int kRuns = Problem::kValueDepth / 8;
    for (int run = threadIdx.x; run < kRows * kRuns && row0 + run / kRuns < rows; run += kThreads) {
      const int row = run / kRuns;
      const auto part = [&](int warp) { return shared + ((warp * kRows + row) * kValuePitch); };
      float most = nothing();
#pragma unroll
      for (int warp = 0; warp < kKeyWarps; ++warp) most = op::max(most, part(warp)[kValueDepth]);
      float values[8];
      float whole = 0;
#pragma unroll
      for (int warp = 0; warp < kKeyWarps; ++warp) {
        const float share = kKeyWarps == 1 || most == nothing() ? 1 : fast_exp2(part(warp)[kValueDepth] - most);
        whole = op::fma(share, part(warp)[kValueDepth + 1], whole);
        add_run(values, part(warp) + (run % kRuns * 8), share, warp == 0);
      }
      const float scale = whole == 0 ? 0 : fast_reciprocal(whole);
#pragma unroll
      for (float& value : values) value *= scale;
      store_vector<8>(Problem::out(args, batch, head_of(row0 + row), (row0 + row) / kGroup, run % kRuns * 8).pointer,
                      values);
    }
  }

  KILN_INLINE void run() {
#pragma unroll
    for (auto& pair : largest) pair[0] = pair[1] = nothing();
    const int seen = Problem::kCausal ? op::min(keys, ((row0 + kRows - 1) / kGroup) + 1) : keys;
    const int steps = (seen + kKeys - 1) / kKeys;
    wait_for_previous_kernel();
    copy_tile<kRows, kDepth, kPitch, kThreads>(queries, [&](int row, int depth) {
      const int at = row0 + row;
      return only_if(at < rows && depth < Problem::kDepth, Problem::q(args, batch, head_of(at), at / kGroup, depth));
    });
    load_keys(0);
    commit_copies();
    float bias = key_bias(0);
    float next_bias = key_bias(1);
    bool visible = true;
    for (int step = 0; step < steps; ++step) {
      if (visible && threadIdx.x < kKeys) key_biases(step)[threadIdx.x] = bias;
      wait_for_copies<0>();
      // Keys that are all masked are not even loaded.
      const bool next_visible = __syncthreads_or(next_bias != nothing()) && step + 1 < steps;
      if (next_visible) load_keys(step + 1);
      commit_copies();
      bias = next_bias;
      next_bias = key_bias(step + 2);
      if (visible && row0 + warp_row < rows && (step * kKeys) + (key_warp * kKeysPerWarp) < seen) {
        Scores scores = {};
        score(step, scores);
        weigh(scores);
        add_values(step, scores);
      }
      visible = next_visible;
    }
    wait_for_copies<0>();
    finish();
  }
};

}  // namespace kiln
