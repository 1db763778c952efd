// A matrix product on wgmma. One thread feeds a ring of stages through TMA, and warpgroups multiply.
//
// b's columns are loaded in an order that leaves each thread with runs of eight neighbouring results, so the epilogue
// works straight from registers.
namespace kiln {

enum class Teamwork : u8 {
  // Each block works through many tiles with two warpgroups, one of which multiplies while the other finishes.
  Alternating,
  // The same, and two blocks with neighbouring rows share the loads of b.
  Paired,
  // For few tiles: a cluster takes one, and its blocks split the depth.
  SplitDepth,
};

template <class Problem, int kRows, int kColumns, int kStages, Teamwork kTeamwork, int kSharedBytes>
struct HopperMatmul {
  static constexpr bool kSplits = kTeamwork == Teamwork::SplitDepth;
  static constexpr bool kPaired = kTeamwork == Teamwork::Paired;
  static constexpr int kGroups = kSplits ? 1 : 2;
  static constexpr int kDepth = 64;
  static constexpr int kRowTiles = kRows / 64;
  static constexpr int kRuns = kRowTiles * 2 * kColumns / 32;  // For each thread.
  static constexpr int kStageBytes = (kRows + kColumns) * kDepth * 2;
  static constexpr int kExchangeBytes = kSplits ? kRows * kColumns * 4 : 0;
  static_assert((kStages * (kStageBytes + 16)) + kExchangeBytes + 8 <= kSharedBytes);

  const i64* args;
  const TensorMap* maps;
  int m = Problem::m(args);
  int n = Problem::n(args);
  int team = kSplits ? cluster_size() : (kPaired ? 2 : 1);
  int rank = blockIdx.x & (team - 1);
  int row_blocks = (m + (kPaired ? 2 : 1) * kRows - 1) / ((kPaired ? 2 : 1) * kRows);
  int column_blocks = (n + kColumns - 1) / kColumns;
  int tiles = row_blocks * column_blocks;
  int first_tile = blockIdx.x >> (31 - __clz(team));
  int tile_stride = kSplits ? tiles : gridDim.x / team;
  int all_steps = (Problem::k(args) + kDepth - 1) / kDepth;
  int first_step = kSplits ? all_steps * rank >> (31 - __clz(team)) : 0;
  int steps = (kSplits ? all_steps * (rank + 1) >> (31 - __clz(team)) : all_steps) - first_step;
  Barrier* full = reinterpret_cast<Barrier*>(dynamic_shared() + (kStages * kStageBytes) + kExchangeBytes);
  Barrier* empty = full + kStages;
  Barrier* exchanged = empty + kStages;

  static KILN_INLINE char* stage_a(int stage) { return dynamic_shared() + (stage * kStageBytes); }
  static KILN_INLINE char* stage_b(int stage) { return stage_a(stage) + (kRows * kDepth * 2); }

  struct Corner {
    int m;
    int n;
  };
  // Tiles go down a band of rows before they go across, so that blocks running together share both operands.
  KILN_INLINE Corner corner_of(int tile) const {
    constexpr int kBand = 8;
    const int band = tile / (kBand * column_blocks) * kBand;
    const int height = op::min(kBand, row_blocks - band);
    const int within = tile - (band * column_blocks);
    const int row = band + modulo(within, height);
    return {(kPaired ? (2 * row) + rank : row) * kRows, quotient(within, height) * kColumns};
  }

  struct Ring {
    int stage = 0;
    int parity = 0;
    KILN_INLINE void advance(int steps) {
      const u32 position = stage + steps;
      stage = position % kStages;
      parity ^= position / kStages & 1;
    }
  };

  KILN_INLINE void load_b(int stage, int step, int n0) const {
    const int half = kPaired ? rank * kColumns / 2 : 0;
    full[stage].arrive_expecting(kStageBytes);
    load_deep_box<kPaired>(stage_b(stage) + (half * kDepth * 2), full + stage, maps + 1, (first_step + step) * kDepth,
                           (n0 + half) / 32);
  }

  KILN_INLINE void produce() const {
    // Weights start to arrive while the kernel before this one still runs.
    int early = 0;
    if constexpr (Problem::kBIsWeight) {
      const int n0 = corner_of(first_tile).n;
#pragma unroll 1
      for (; early < kStages && early < steps; ++early) load_b(early, early, n0);
#pragma unroll 1
      for (int step = early; kSplits && step < steps; ++step)
        prefetch_deep_box(maps + 1, (first_step + step) * kDepth, n0 / 32);
    }
    Ring ring;
    Corner corner = corner_of(first_tile);
    wait_for_previous_kernel();
    for (int tile = first_tile; tile < tiles; corner = corner_of(op::min(tile += tile_stride, tiles - 1)), early = 0) {
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ring.advance(1)) {
        if (step >= early) {
          empty[ring.stage].wait(ring.parity ^ 1);
          load_b(ring.stage, step, corner.n);
        }
        Problem::load_a(args, corner.m, (first_step + step) * kDepth, stage_a(ring.stage), full + ring.stage, maps);
      }
    }
    // The other block's warps still signal to this one's barriers.
    for (int stage = 0; kPaired && stage < kStages; ++stage, ring.advance(1)) empty[ring.stage].wait(ring.parity ^ 1);
  }

  using Sums = float[kRowTiles][kColumns / 8][4];

  KILN_INLINE void release(int stage) const {
    const int lane = threadIdx.x % 32;
    if constexpr (kPaired) {
      if (lane < 2) empty[stage].arrive_in_block(lane);
    } else {
      if (lane == 0) empty[stage].arrive();
    }
  }

  // Returns with the last products in flight, and gives their stage.
  KILN_INLINE int multiply(Sums& sums, Ring& ring) const {
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance(1)) {
      const u64 a = matrix_descriptor(stage_a(ring.stage));
      const u64 b = matrix_descriptor(stage_b(ring.stage));
      full[ring.stage].wait(ring.parity);
      begin_products();
#pragma unroll
      for (int slice = 0; slice < kDepth / 16; ++slice) {
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) {
          multiply_tile(sums[i], a + (i * 512) + (2 * slice), b + (2 * slice), step != 0 || slice != 0);
        }
      }
      commit_products();
      wait_for_products<1>();
      if (step > 0) release(previous);
      previous = ring.stage;
    }
    return previous;
  }

  // A thread's runs go down its rows first, which lets them share what they load for a column.
  static KILN_INLINE int row_of(int run) {
    return (run / 2 % kRowTiles * 64) + (threadIdx.x / 32 % 4 * 16) + (run % 2 * 8) + (threadIdx.x % 32 / 4);
  }
  static KILN_INLINE int column_of(int run) { return (run / 2 / kRowTiles * 32) + (threadIdx.x % 4 * 8); }
  static KILN_INLINE void take_run(const Sums& sums, int run, float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values[i] = sums[run / 2 % kRowTiles][(run / 2 / kRowTiles * 4) + (i / 2)][(run % 2 * 2) + (i % 2)];
  }

  // Known when compiling. It spares the epilogue an address for each run.
  KILN_INLINE bool fits_columns() const { return n % kColumns == 0; }

  template <int kFirst, int kCount>
  KILN_INLINE auto prepare(Corner corner) const {
    return prepare_each<kFirst, kCount>([&](int run) {
      return Problem::prepare(args, 0, op::min(corner.m + row_of(run), m - 1),
                              fits_columns() ? corner.n + column_of(run) : op::min(corner.n + column_of(run), n - 8));
    });
  }
  KILN_INLINE bool is_inside(Corner corner, int run) const {
    return corner.m + row_of(run) < m && (fits_columns() || corner.n + column_of(run) < n);
  }

  // What the epilogue loads must fit in the registers that the sums leave free.
  static constexpr int kFirstBatch =
      kSplits || (kRuns <= 8 && Problem::kBytesByRow <= 2) ? kRuns : (kRuns > 16 || Problem::kBytesByRow > 2 ? 2 : 4);

  // Each batch's loads start before the batch before it is finished, and finished runs make room for larger batches.
  template <int kDone, int kPrepared, class Finishers>
  KILN_INLINE void finish(const Sums& sums, Corner corner, const Finishers& finishers) const {
    constexpr int kRoom = kDone < 4 ? kFirstBatch : 4;
    constexpr int kNext = kRuns - kPrepared < kRoom ? kRuns - kPrepared : kRoom;
    const auto next = prepare<kPrepared, kNext>(corner);
    finishers.each([&](int run, const auto& finisher) {
      float values[8];
      take_run(sums, run, values);
      if (is_inside(corner, run)) finisher(values);
    });
    if constexpr (kNext > 0) finish<kPrepared, kPrepared + kNext>(sums, corner, next);
  }

  // What cannot be loaded yet is brought as far as the L2 cache.
  KILN_INLINE void prefetch_tile(Corner corner) const {
    constexpr int kLines = (kColumns + 63) / 64;
#pragma unroll 1
    for (int line = threadIdx.x % 128; line < kRows * kLines; line += 128) {
      Problem::prefetch_at(args, 0, op::min(corner.m + (line / kLines), m - 1),
                           op::min(corner.n + (line % kLines * 64), n - 8));
    }
  }

  // Each warp's run is finished by one block of the cluster, to which all of them send their parts.
  template <class Finishers>
  KILN_INLINE void finish_together(const Sums& sums, Corner corner, const Finishers& finishers) const {
    auto* exchange = reinterpret_cast<float*>(stage_a(kStages)) + (threadIdx.x % 32 * 4);
    const auto unit_of = [](int run) { return (run * 4) + static_cast<int>(threadIdx.x / 32); };
    wait_in_cluster();
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      float values[8];
      take_run(sums, run, values);
      const float* place = exchange + (((unit_of(run) & -team) + rank) * 256);
      exchanged->send(unit_of(run) & (team - 1), place,
                      make_vector<float, 4>({values[0], values[1], values[2], values[3]}));
      exchanged->send(unit_of(run) & (team - 1), place + 128,
                      make_vector<float, 4>({values[4], values[5], values[6], values[7]}));
    }
    exchanged->wait(0);
    finishers.each([&](int run, const auto& finisher) {
      if ((unit_of(run) & (team - 1)) != rank || !is_inside(corner, run)) return;
      float values[8] = {};
#pragma unroll 2
      for (int part = 0; part < team; ++part) {
        const float* place = exchange + (((unit_of(run) & -team) + part) * 256);
        const auto low = load_vector<4>(place);
        const auto high = load_vector<4>(place + 128);
#pragma unroll
        for (int i = 0; i < 4; ++i) values[i] += low[i], values[i + 4] += high[i];
      }
      finisher(values);
    });
  }

  KILN_INLINE void consume(int group) const {
    Ring ring;
    ring.advance(group * steps);
    wait_for_previous_kernel();
    for (int tile = first_tile + (group * tile_stride); tile < tiles; tile += kGroups * tile_stride) {
      const Corner corner = corner_of(tile);
      const auto finishers = prepare<0, kFirstBatch>(corner);
      if constexpr (kFirstBatch < kRuns && Problem::kBytesByRow > 0) prefetch_tile(corner);
      if (!kSplits && tile != first_tile) wait_for_turn(1 + group);
      Sums sums;
      const int last = multiply(sums, ring);
      if (!kSplits && tile + tile_stride < tiles) give_turn(2 - group);
      wait_for_products<0>();
#pragma unroll
      for (auto& part : sums) pin(part);
      if constexpr (kSplits) {
        if (team > 1) return finish_together(sums, corner, finishers);
        return finish<0, kFirstBatch>(sums, corner, finishers);
      } else {
        release(last);
        ring.advance(steps);
        finish<0, kFirstBatch>(sums, corner, finishers);
      }
    }
  }

  KILN_INLINE void run() const {
    const int group = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0);
    const bool produces = threadIdx.x == 128 * kGroups;
    if (produces) {
      prefetch_map(maps);
      prefetch_map(maps + 1);
      for (int stage = 0; stage < kStages; ++stage) {
        full[stage].initialize(1);
        empty[stage].initialize(kPaired ? 8 : 4);
      }
      exchanged->initialize(1);
      if (kSplits) exchanged->arrive_expecting(kExchangeBytes);
      Barrier::publish_initialization();
    }
    __syncthreads();
    // No block may reach into another before that one has started.
    if (team > 1) arrive_in_cluster();
    if (kPaired) wait_in_cluster();
    if (group == kGroups) {
      if constexpr (!kSplits) give_up_registers<24>();
      if (produces) produce();
      __syncwarp();
      if (kSplits && team > 1) wait_in_cluster();
    } else {
      if constexpr (!kSplits) take_registers<240>();
      consume(group);
    }
  }
};

}  // namespace kiln
