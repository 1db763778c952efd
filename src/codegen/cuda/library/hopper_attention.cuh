// Attention on wgmma, for many queries. It follows softmax.cuh. A block works through tiles of 128 queries of one
// head: one warp loads through TMA and reads the key mask, and two warpgroups take 64 queries each.
namespace kiln {

// Heads are padded to `kBoxes` boxes of 64 elements.
template <class Problem, int kBoxes, int kStages, int kSharedBytes>
struct HopperAttention {
  static constexpr int kRows = 128;
  static constexpr int kKeys = 64;
  static constexpr int kKeyBoxBytes = kKeys * 128;
  static constexpr int kQueryBoxBytes = kRows * 128;
  using Softmax = RunningSoftmax<Problem, kKeys, 64 * kBoxes>;

  struct Step {
    int first_key;
    bool is_visible;  // If not, nothing was loaded.
    bool is_unbiased;
    bool is_last;
  };
  struct Shared {
    char queries[2][kBoxes][kQueryBoxBytes];
    char keys[kStages][kBoxes][kKeyBoxBytes];
    char values[kStages][kBoxes][kKeyBoxBytes];
    float biases[kStages][kKeys];
    Step steps[kStages];
    Barrier full[kStages], empty[kStages], queries_full[2], queries_empty[2];
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  const i64* args;
  const TensorMap* maps;
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  int lane = threadIdx.x % 32;
  int queries = Problem::queries(args);

  struct Tile {
    int batch;
    int head;
    int first_query;
  };
  // Runs `body(tile, turn)` on this block's tiles.
  template <class Body>
  KILN_INLINE void for_each_tile(Body body) const {
    const u32 heads = Problem::key_heads(args) * Problem::kGroup;
    const u32 row_blocks = (queries + kRows - 1) / kRows;
    for (u32 tile = blockIdx.x, turn = 0; tile < Problem::batches(args) * heads * row_blocks;
         tile += gridDim.x, ++turn) {
      // Turning the order from head to head gives every block both long and short tiles.
      const u32 head = tile / row_blocks;
      const u32 row_block = (tile + (head * row_blocks / gridDim.x)) % row_blocks;
      body(Tile{static_cast<int>(head / heads), static_cast<int>(head % heads), static_cast<int>(row_block * kRows)},
           turn);
    }
  }

  KILN_INLINE void produce_step(const Tile& tile, u32& position, Step step, float low, float high) const {
    step.is_visible = __any_sync(kWholeWarp, low != unseen() || high != unseen());
    step.is_unbiased = __all_sync(kWholeWarp, low == 0 && high == 0);
    if (!step.is_visible && !step.is_last) return;
    const int stage = position % kStages;
    shared.empty[stage].wait((position++ / kStages & 1) ^ 1);
    shared.biases[stage][lane] = low;
    shared.biases[stage][lane + 32] = high;
    if (lane != 0) return shared.full[stage].arrive();
    shared.steps[stage] = step;
    shared.full[stage].arrive_expecting(step.is_visible ? 2 * kBoxes * kKeyBoxBytes : 0);
    for (int box = 0; box < kBoxes && step.is_visible; ++box) {
      const int head = tile.head / Problem::kGroup;
      load_box(shared.keys[stage][box], shared.full + stage, maps + 1, 64 * box, step.first_key, head, tile.batch);
      load_box(shared.values[stage][box], shared.full + stage, maps + 2, 64 * box, step.first_key, head, tile.batch);
    }
  }

  KILN_INLINE void produce() const {
    u32 position = 0;
    for_each_tile([&](const Tile& tile, u32 turn) {
      const int seen = Problem::kCausal ? op::min(Problem::keys(args), tile.first_query + kRows) : Problem::keys(args);
      for (int first = 0; first < seen; first += 4 * kKeys) {
        float biases[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) biases[i] = key_bias<Problem>(args, tile.batch, first + (32 * i) + lane);
        if (first == 0 && lane == 0) {
          Barrier* arrived = shared.queries_full + (turn % 2);
          shared.queries_empty[turn % 2].wait((turn / 2 & 1) ^ 1);
          arrived->arrive_expecting(kBoxes * kQueryBoxBytes);
          for (int box = 0; box < kBoxes; ++box)
            load_box(shared.queries[turn % 2][box], arrived, maps, 64 * box, tile.first_query, tile.head, tile.batch);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int key = first + (i * kKeys);
          __syncwarp();
          if (key < seen)
            produce_step(tile, position, {.first_key = key, .is_last = key + kKeys >= seen}, biases[2 * i],
                         biases[(2 * i) + 1]);
        }
      }
    });
  }

  // `first_row` is the warp's.
  KILN_INLINE void attend(Softmax& softmax, const Tile& tile, int first_row, const char* own_queries, int stage,
                          Step step) const {
    const auto query_of = [&](int half) { return Query{tile.head, first_row + (8 * half) + (lane / 4)}; };
    const auto addends = Softmax::load_addends(args, tile.batch, query_of, step.first_key);
    typename Softmax::Scores scores;
    begin_products();
#pragma unroll
    for (int depth = 0; depth < Problem::kDepth; depth += 16) {
      const u64 q = matrix_descriptor(own_queries + (depth / 64 * kQueryBoxBytes));
      multiply_tile(scores, q + (depth % 64 / 8), matrix_descriptor(shared.keys[stage][depth / 64]) + (depth % 64 / 8),
                    depth != 0);
    }
    commit_products();
    wait_for_products<0>();
    pin(scores);
    // A warp past the last query joins the products, whose results it never stores.
    if (first_row < queries) {
      const bool is_plain = Problem::kMasking != Masking::ByQueryAndKey && Softmax::kScale > 0 && step.is_unbiased &&
                            (!Problem::kCausal || step.first_key + kKeys <= first_row);
      if (!is_plain) Softmax::mask(query_of, step.first_key, shared.biases[stage], addends, scores);
      softmax.weigh(scores, is_plain ? Softmax::kScale : 1);
    }
    unsigned weights[kKeys / 16][4];
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) Softmax::pack(scores, key, weights[key / 16]);
    auto& sums = reinterpret_cast<float (&)[kBoxes][8][4]>(softmax.sums);
    pin(softmax.sums);
    begin_products();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box)
        multiply_fragment(sums[box], weights[key / 16], matrix_descriptor(shared.values[stage][box] + (key * 128)), 1);
    }
    commit_products();
    wait_for_products<0>();
    pin(softmax.sums);
  }

  // The results pass through the warp's own rows of the queries, swizzled as those were, to become whole vectors.
  KILN_INLINE void finish(const Softmax& softmax, const Tile& tile, int first_row, char* rows) const {
    constexpr int kRuns = Problem::kValueDepth / 8;
    const auto place_of = [&](int row, int run) {
      return rows + (run / 8 * kQueryBoxBytes) + (row * 128) + ((run ^ row) % 8 * 16);
    };
    using Element = typename Problem::Element;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float share = Softmax::share_of(args, softmax.total_of_row(half));
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const float* pair = softmax.sums[run] + (2 * half);
        store_vector<2>(reinterpret_cast<Element*>(place_of((8 * half) + (lane / 4), run)) + (lane % 4 * 2),
                        {pair[0] * share, pair[1] * share});
      }
    }
    __syncwarp();
#pragma unroll
    for (int first = 0; first < 16 * kRuns; first += 32) {
      const int row = (first + lane) / kRuns;
      const int run = (first + lane) % kRuns;
      if (row >= 16 || first_row + row >= queries) continue;
      auto* out = Problem::out(args, tile.batch, tile.head, first_row + row, 8 * run).pointer;
      *reinterpret_cast<Vector<Element, 8>*>(out) = load_vector<8>(reinterpret_cast<Element*>(place_of(row, run)));
    }
    order_before_tensor_copies();
    __syncwarp();
  }

  KILN_INLINE void consume(int warp) const {
    u32 position = 0;
    for_each_tile([&](const Tile& tile, u32 turn) {
      const int group_row = tile.first_query + (warp / 4 * 64);
      const int first_row = tile.first_query + (warp * 16);
      char* all_queries = shared.queries[turn % 2][0];
      Softmax softmax;
      shared.queries_full[turn % 2].wait(turn / 2 & 1);
      for (bool is_last = false; !is_last; ++position) {
        const int stage = position % kStages;
        shared.full[stage].wait(position / kStages & 1);
        const Step step = shared.steps[stage];
        is_last = step.is_last;
        if (step.is_visible && group_row < queries && (!Problem::kCausal || step.first_key < group_row + 64)) {
          attend(softmax, tile, first_row, all_queries + (warp / 4 * 64 * 128), stage, step);
        }
        shared.empty[stage].arrive();
      }
      finish(softmax, tile, first_row, all_queries + (warp * 16 * 128));
      shared.queries_empty[turn % 2].arrive();
    });
  }

  KILN_INLINE void run() const {
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    if (threadIdx.x == 0) {
      for (int map = 0; map < 3; ++map) prefetch_map(maps + map);
      // Every thread arrives for itself. That costs no time, and racecheck cannot follow one that stands for its warp.
      for (int stage = 0; stage < kStages; ++stage)
        shared.full[stage].initialize(32), shared.empty[stage].initialize(256);
      for (int turn = 0; turn < 2; ++turn)
        shared.queries_full[turn].initialize(1), shared.queries_empty[turn].initialize(256);
      Barrier::publish_initialization();
    }
    __syncthreads();
    wait_for_previous_kernel();
    if (warp == 8) {
      produce();
    } else {
      consume(warp);
    }
  }
};

}  // namespace kiln
