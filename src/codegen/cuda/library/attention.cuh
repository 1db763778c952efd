// Attention in one pass over the keys, with a running softmax, on mma.sync.
namespace kiln {

enum class Masking : u8 { None, ByKey, ByQueryAndKey };

// A block takes some rows: the queries of all heads that share one key head. Its warps split those rows and the keys,
// and so may the `kTeam` blocks of a cluster.
template <class Problem, int kRowTiles, int kRowWarps, int kKeyWarps, int kKeysPerWarp, int kTeam, int kSharedBytes>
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
  static constexpr int kPartFloats = kRows * kValuePitch;
  static constexpr int kOwnBytes = kSharedBytes - (kTeam > 1 ? kTeam * kPartFloats * 4 : 0);
  static_assert(kKeys <= kThreads && (kRows * kPitch + 2 * kStageElements) * 2 <= kOwnBytes &&
                kKeyWarps * kPartFloats * 4 <= kOwnBytes);

  const i64* args;
  u32 block = blockIdx.x / kTeam;
  int rank = blockIdx.x % kTeam;
  int rows = Problem::queries(args) * kGroup;
  int keys = Problem::keys(args);
  int row_blocks = (rows + kRows - 1) / kRows;
  // The last rows of a causal problem have the most to do, and start first.
  int row0 = (row_blocks - 1 - block % row_blocks) * kRows;
  int key_head = block / row_blocks % Problem::key_heads(args);
  int batch = block / row_blocks / Problem::key_heads(args);
  int lane = threadIdx.x % 32;
  int warp_row = threadIdx.x / 32 % kRowWarps * kRowTiles * 16;
  int key_warp = threadIdx.x / 32 / kRowWarps;
  Element* queries = reinterpret_cast<Element*>(dynamic_shared());
  float sums[kRowTiles][kValueDepth / 8][4] = {};
  // For a thread's two rows of each tile, in units of log 2.
  float largest[kRowTiles][2];
  float total[kRowTiles][2] = {};

  static KILN_INLINE float nothing() { return bitcast<float>(0xff800000U); }
  KILN_INLINE int first_key(int step) const { return ((step * kTeam) + rank) * kKeys; }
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
    const int key = first_key(step) + threadIdx.x;
    if (threadIdx.x >= kKeys || key >= keys) return nothing();
    if constexpr (Problem::kMasking == Masking::ByKey) return mask_bias(0, key);
    return 0;
  }

  KILN_INLINE void load_keys(int step) const {
    const int first = first_key(step);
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
        const int key = first_key(step) + column + (i % 2);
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
    if constexpr (kTeam == 1) {
      merge<kKeyWarps>(shared, [&](auto... result) { store(result...); });
    } else {
      float* gathered = shared + (kOwnBytes / 4);
      Cluster<kTeam>::wait();
      merge<kKeyWarps>(shared, [&](int row, int column, const float (*values)[8], float most, float whole) {
        float* place = Cluster<kTeam>::in_block(gathered, 0) + (rank * kPartFloats) + (row * kValuePitch);
        store_vector<8>(place + column, *values);
        if (column == 0) store_vector<2>(place + kValueDepth, {most, whole});
      });
      Cluster<kTeam>::arrive();
      Cluster<kTeam>::wait();
      if (rank == 0) merge<kTeam>(gathered, [&](auto... result) { store(result...); });
    }
  }

  // Joins the parts of each run of eight results.
  template <int kParts, class Use>
  KILN_INLINE void merge(const float* parts, Use use) const {
    constexpr int kRuns = Problem::kValueDepth / 8;
    for (int run = threadIdx.x; run < kRows * kRuns && row0 + run / kRuns < rows; run += kThreads) {
      const float* row = parts + (run / kRuns * kValuePitch);
      float most = nothing();
#pragma unroll
      for (int part = 0; part < kParts; ++part) most = op::max(most, row[(part * kPartFloats) + kValueDepth]);
      float values[8];
      float whole = 0;
#pragma unroll
      for (int part = 0; part < kParts; ++part, row += kPartFloats) {
        const float share = kParts == 1 || most == nothing() ? 1 : fast_exp2(row[kValueDepth] - most);
        whole = op::fma(share, row[kValueDepth + 1], whole);
        add_run(values, row + (run % kRuns * 8), share, part == 0);
      }
      use(run / kRuns, run % kRuns * 8, &values, most, whole);
    }
  }

  KILN_INLINE void store(int row, int column, float (*values)[8], float /*most*/, float whole) const {
    const float scale = whole == 0 ? 0 : fast_reciprocal(whole);
#pragma unroll
    for (float& value : *values) value *= scale;
    store_vector<8>(Problem::out(args, batch, head_of(row0 + row), (row0 + row) / kGroup, column).pointer, *values);
  }

  KILN_INLINE void run() {
#pragma unroll
    for (auto& pair : largest) pair[0] = pair[1] = nothing();
    const int seen = Problem::kCausal ? op::min(keys, ((row0 + kRows - 1) / kGroup) + 1) : keys;
    const int steps = (seen - first_key(0) + (kTeam * kKeys) - 1) / (kTeam * kKeys);
    if constexpr (kTeam > 1) Cluster<kTeam>::arrive();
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
      if (visible && row0 + warp_row < rows && first_key(step) + (key_warp * kKeysPerWarp) < seen) {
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
