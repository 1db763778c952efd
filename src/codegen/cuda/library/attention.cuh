// Attention in one pass over the keys, on mma.sync. It follows tiles.cuh and softmax.cuh.
namespace kiln {

// A block takes some rows: the queries of all heads that share one key head. Its warps split those rows and the keys,
// and on Hopper so may the `kTeam` blocks of a cluster.
template <class Problem, int kRowWarps, int kKeyWarps, int kKeysPerWarp, int kTeam, int kSharedBytes>
struct Attention {
  using Element = typename Problem::Element;
  static constexpr int kRun = kRunOf<Element>;
  static constexpr int kGroup = Problem::kGroup;
  static constexpr int kThreads = 32 * kRowWarps * kKeyWarps;
  static constexpr int kRows = 16 * kRowWarps;
  static constexpr int kKeys = kKeyWarps * kKeysPerWarp;
  static constexpr int kDepth = (Problem::kDepth + 15) / 16 * 16;
  static constexpr int kValueDepth = (Problem::kValueDepth + 15) / 16 * 16;
  static constexpr int kPitch = kDepth + kRun;
  static constexpr int kValuePitch = kValueDepth + kRun;
  static constexpr int kStageElements = kKeys * (kPitch + kValuePitch + (4 / sizeof(Element)));
  static constexpr int kPartFloats = kRows * kValuePitch;
  static constexpr int kOwnBytes = kSharedBytes - (kTeam > 1 ? kTeam * kPartFloats * 4 : 0);
  static_assert(kKeys <= kThreads && (kRows * kPitch + 2 * kStageElements) * sizeof(Element) <= kOwnBytes &&
                kKeyWarps * kPartFloats * 4 <= kOwnBytes);
  using Softmax = RunningSoftmax<Problem, kKeysPerWarp, kValueDepth>;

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
  int warp_row = threadIdx.x / 32 % kRowWarps * 16;
  int key_warp = threadIdx.x / 32 / kRowWarps;
  Element* queries = reinterpret_cast<Element*>(dynamic_shared());
  Softmax softmax = {};

  KILN_INLINE int first_key(int step) const { return ((step * kTeam) + rank) * kKeys; }
  KILN_INLINE Query query_of(int row) const {
    return {(key_head * kGroup) + ((row0 + row) % kGroup), (row0 + row) / kGroup};
  }
  KILN_INLINE Element* key_tile(int step) const { return queries + (kRows * kPitch) + (step % 2 * kStageElements); }
  KILN_INLINE Element* value_tile(int step) const { return key_tile(step) + (kKeys * kPitch); }
  KILN_INLINE float* key_biases(int step) const {
    return reinterpret_cast<float*>(value_tile(step) + (kKeys * kValuePitch));
  }

  // Of the key that this thread looks after.
  KILN_INLINE float own_bias(int step) const {
    return threadIdx.x < kKeys ? key_bias<Problem>(args, batch, first_key(step) + threadIdx.x) : unseen();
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

  KILN_INLINE void attend(int step) {
    const int own_keys = key_warp * kKeysPerWarp;
    const auto own_query = [&](int half) { return query_of(warp_row + (8 * half) + (threadIdx.x % 32 / 4)); };
    const auto addends = Softmax::load_addends(args, batch, own_query, first_key(step) + own_keys);
    typename Softmax::Scores scores = {};
    unsigned fragment[4];
    Operand<Problem> left;
    Operand<Problem> right;
#pragma unroll
    for (int depth = 0; depth < kDepth; depth += 2 * kRun) {
      load_left<kPitch>(fragment, queries, warp_row, depth);
      left.take(fragment);
#pragma unroll
      for (int key = 0; key < kKeysPerWarp; key += 16) {
        load_right<kPitch, Lying::AlongDepth>(fragment, key_tile(step), depth, own_keys + key);
        right.take(fragment);
        left.multiply(scores[key / 8], right, 0);
        left.multiply(scores[(key / 8) + 1], right, 1);
      }
    }
    Softmax::mask(own_query, first_key(step) + own_keys, key_biases(step) + own_keys, addends, scores);
    softmax.weigh(scores, 1);
#pragma unroll
    for (int key = 0; key < kKeysPerWarp; key += 2 * kRun) {
      Softmax::pack(scores, key, fragment);
      left.take(fragment);
#pragma unroll
      for (int column = 0; column < kValueDepth; column += 16) {
        load_right<kValuePitch, Lying::AlongColumnsForSums>(fragment, value_tile(step), own_keys + key, column);
        right.take(fragment);
        left.multiply(softmax.sums[column / 8], right, 0);
        left.multiply(softmax.sums[(column / 8) + 1], right, 1);
      }
    }
  }

  // Eight results of a row, over some of the keys.
  struct Run {
    int row;
    int column;
    float values[8];
    float largest;
    float total;
  };

  // Joins parts whose rows hold their sums, and in the padding behind those their largest score and their total.
  template <int kParts, class Use>
  KILN_INLINE void merge(const float* parts, Use use) const {
    constexpr int kRuns = Problem::kValueDepth / 8;
    for (int index = threadIdx.x; index < kRows * kRuns && row0 + index / kRuns < rows; index += kThreads) {
      Run run{index / kRuns, index % kRuns * 8, {}, unseen(), 0};
      const float* row = parts + (run.row * kValuePitch);
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        run.largest = op::max(run.largest, row[(part * kPartFloats) + kValueDepth]);
#pragma unroll
      for (int part = 0; part < kParts; ++part, row += kPartFloats) {
        const float share = kParts == 1 || run.largest == unseen() ? 1 : fast_exp2(row[kValueDepth] - run.largest);
        run.total = op::fma(share, row[kValueDepth + 1], run.total);
        add_run(run.values, row + run.column, share, part == 0);
      }
      use(run);
    }
  }

  template <int kParts>
  KILN_INLINE void merge_and_store(const float* parts) const {
    merge<kParts>(parts, [&](Run& run) {
#pragma unroll
      for (float& value : run.values) value *= Softmax::share_of(args, run.total);
      const auto [head, position] = query_of(run.row);
      store_vector<8>(Problem::out(args, batch, head, position, run.column).pointer, run.values);
    });
  }

  // Leaves each warp's part in shared memory.
  KILN_INLINE const float* attend_all() {
    const int seen = Problem::kCausal ? op::min(keys, query_of(kRows - 1).position + 1) : keys;
    const int steps = (seen - first_key(0) + (kTeam * kKeys) - 1) / (kTeam * kKeys);
    wait_for_previous_kernel();
    copy_tile<kRows, kDepth, kPitch, kThreads>(queries, [&](int row, int depth) {
      const auto [head, position] = query_of(row);
      return only_if(row0 + row < rows && depth < Problem::kDepth, Problem::q(args, batch, head, position, depth));
    });
    load_keys(0);
    commit_copies();
    float bias = own_bias(0);
    float next_bias = own_bias(1);
    bool visible = true;
    for (int step = 0; step < steps; ++step) {
      if (visible && threadIdx.x < kKeys) key_biases(step)[threadIdx.x] = bias;
      wait_for_copies<0>();
      // Keys that are all masked are not even loaded.
      const bool next_visible = __syncthreads_or(next_bias != unseen()) && step + 1 < steps;
      if (next_visible) load_keys(step + 1);
      commit_copies();
      bias = next_bias;
      next_bias = own_bias(step + 2);
      if (visible && row0 + warp_row < rows && first_key(step) + (key_warp * kKeysPerWarp) < seen) attend(step);
      visible = next_visible;
    }
    wait_for_copies<0>();
    __syncthreads();
    auto* parts = reinterpret_cast<float*>(dynamic_shared());
    float* corner = parts + (key_warp * kPartFloats) + (warp_row * kValuePitch);
    store_sums<kValuePitch>(corner, softmax.sums);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = softmax.total_of_row(half);
      float* behind = corner + ((threadIdx.x % 32 / 4 + 8 * half) * kValuePitch) + kValueDepth;
      if (threadIdx.x % 4 == 0) store_vector<2>(behind, {softmax.largest[half], total});
    }
    __syncthreads();
    return parts;
  }

  KILN_INLINE void run() { merge_and_store<kKeyWarps>(attend_all()); }

#if __CUDA_ARCH__ == 900
  // Every block sends its part to the first.
  KILN_INLINE void run_in_cluster() {
    __shared__ Barrier gathered;
    auto* parts = reinterpret_cast<float*>(dynamic_shared() + kOwnBytes);
    if (threadIdx.x == 0 && rank == 0) {
      gathered.initialize(1);
      gathered.arrive_expecting(kTeam * op::min(rows - row0, kRows) * (Problem::kValueDepth + 2) * 4);
      Barrier::publish_initialization();
    }
    arrive_in_cluster();
    const float* own_parts = attend_all();
    wait_in_cluster();
    merge<kKeyWarps>(own_parts, [&](const Run& run) {
      const float* row = parts + (rank * kPartFloats) + (run.row * kValuePitch);
      gathered.send(0, row + run.column,
                    make_vector<float, 4>({run.values[0], run.values[1], run.values[2], run.values[3]}));
      gathered.send(0, row + run.column + 4,
                    make_vector<float, 4>({run.values[4], run.values[5], run.values[6], run.values[7]}));
      if (run.column == 0) gathered.send(0, row + kValueDepth, make_vector<float, 2>({run.largest, run.total}));
    });
    if (rank != 0) return;
    gathered.wait(0);
    merge_and_store<kTeam>(parts);
  }
#endif
};

}  // namespace kiln
