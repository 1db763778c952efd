// A matrix product on wgmma. One thread feeds a ring of stages through TMA, and warpgroups multiply.
//
// With many tiles, each block works through several, and its `kGroups` warpgroups take turns: one multiplies while the
// others finish. The two blocks of a cluster take tiles one below the other, and each loads half of b for both.
// With few tiles a block has one warpgroup, and a cluster takes one tile, whose depth its blocks split.
//
// A narrow convolution is bound by the loads of its pixels. There `kTaps` taps along a line share one load, and each
// starts some rows further into it. Lines are then longer by that slide, and the results past their ends are dropped.
//
// b's columns are loaded in an order that leaves each thread with runs of neighbouring results, so the epilogue
// works straight from registers.
namespace kiln {

// A convolution's geometry, in pairs along x and y. Like the product's sizes, it comes as arguments, so that most
// layers of a network share their kernels.
struct Window {
  int channels, taps_across;
  int width, height;  // Of the result.
  int stride[2], corner[2], dilation[2];
};

// With `kColumnsFit`, the columns are a whole number of tiles, which spares an address for each run.
template <class Problem, int kColumns, bool kColumnsFit, int kStages, int kGroups>
struct HopperMatmul {
  using Element = typename Problem::Element;
  static constexpr int kRun = kSame<Element, f32> ? 4 : 8;
  static constexpr bool kSplits = kGroups == 1;
  static constexpr bool kInParts = kSame<Element, f32> && !Problem::kTf32;  // See Operand.

  static constexpr bool kRagged = Problem::kRagged;
  static constexpr int kRowTiles = kSplits ? 1 : 2;
  static constexpr int kRows = 64 * kRowTiles;
  static constexpr int kDepth = 128 / sizeof(Element);
  static constexpr int kTaps = Problem::kTaps;
  static constexpr int kBytesOfA = (kRows + (kTaps > 1 ? 8 : 0)) * 128;
  static constexpr int kRuns = kRowTiles * 2 * kColumns / (4 * kRun);  // For each thread.

  static constexpr int kProducerRegisters = kColumns > 128 ? 24 : kGroups == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters =
      (((kGroups + 1) * (512 / (kGroups + 1) & -8)) - kProducerRegisters) / kGroups & -8;

  struct Shared {
    struct {
      char a[kBytesOfA];
      char b[kTaps * kColumns * 128];
    } stages[kStages];
    char low_parts[2][kInParts ? kColumns * 128 : 8];  // Of b.
    Barrier full[8], empty[8], exchanged[2];
    // Only blocks that split the depth, or have ragged rows, have room for these.
    union {
      float exchange[kRuns * 4][32 * kRun];
      RaggedRows<typename Problem::Result, kColumns> ragged[4 * kGroups];
    };
  };

  const i64* args;
  const TensorMap* maps;
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  int m = Problem::m(args);
  int n = Problem::n(args);
  int team = kSplits ? cluster_size() : 1;
  int rank = blockIdx.x & (team - 1);
  int paired = !kSplits && kColumns % 64 == 0 ? cluster_size() - 1 : 0;
  int partner = blockIdx.x & paired;
  int row_blocks = (((Problem::rows(args) + kRows - 1) / kRows) + paired) >> paired;
  int column_blocks = (n + kColumns - 1) / kColumns;
  int tiles = row_blocks * column_blocks;
  int first_tile = blockIdx.x >> paired >> (31 - __clz(team));
  int tile_stride = kSplits ? tiles : gridDim.x >> paired;
  int all_steps = Problem::steps(args);
  int first_step = all_steps * rank >> (31 - __clz(team));
  int steps = (all_steps * (rank + 1) >> (31 - __clz(team))) - first_step;
  // A block whose tiles all lie below each other loads a shallow b once.
  bool keeps_b = !kSplits && paired == 0 && steps <= kStages && modulo(tile_stride, column_blocks) == 0;

  struct Corner {
    int m;
    int n;
  };
  // Tiles go down a band of rows before they go across, so that blocks running together share both operands.
  KILN_INLINE Corner corner_of(int tile) const {
    const int usual_height = keeps_b ? 1 : 8;
    const int band = quotient(tile, usual_height * column_blocks) * usual_height;
    const int height = op::min(usual_height, row_blocks - band);
    const int within = tile - (band * column_blocks);
    return {(((band + modulo(within, height)) << paired) + partner) * kRows, quotient(within, height) * kColumns};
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

  // Where a step lies along the depth. A tap's last step may run past its channels, where a is zero.
  struct Cursor {
    Window window;
    int k = 0, channel = 0, tap_x = 0, tap_y = 0;

    KILN_INLINE Cursor(const i64* args, int step) : window(Problem::window(args)), k(step * kDepth) {
      if constexpr (Problem::kHasWindow) {
        const int steps_of_tap = (window.channels + kDepth - 1) / kDepth;
        const int tap = quotient(step, steps_of_tap);
        channel = (step - (tap * steps_of_tap)) * kDepth;
        tap_y = quotient(tap, window.taps_across);
        tap_x = tap - (tap_y * window.taps_across);
        k = (tap * kTaps * window.channels) + channel;
      }
    }
    KILN_INLINE void advance() {
      k += kDepth;
      if (!Problem::kHasWindow || (channel += kDepth) < window.channels) return;
      k += (kTaps * window.channels) - channel;
      channel = 0;
      if (++tap_x == window.taps_across) tap_x = 0, ++tap_y;
    }
  };

  // A tile's corner, and for a convolution the corner of its first window.
  struct Source {
    Corner corner;
    int x, y, image;
  };
  KILN_INLINE Source source_of(int tile, const Window& window) const {
    const Corner corner = corner_of(tile);
    if constexpr (!Problem::kHasWindow) return {corner};
    const int line = quotient(corner.m, window.width);
    const int image = quotient(line, window.height);
    return {corner, ((corner.m - (line * window.width)) * window.stride[0]) + window.corner[0],
            ((line - (image * window.height)) * window.stride[1]) + window.corner[1], image};
  }

  KILN_INLINE void load_a(int stage, const Source& from, const Cursor& at) const {
    if constexpr (Problem::kHasWindow) {
      load_pixels(shared.stages[stage].a, shared.full + stage, maps, at.channel, from.x, from.y, from.image,
                  at.tap_x * at.window.dilation[0], at.tap_y * at.window.dilation[1]);
    } else {
      load_box(shared.stages[stage].a, shared.full + stage, maps, at.k, from.corner.m);
    }
  }
  KILN_INLINE void load_b(int stage, const Source& from, const Cursor& at) const {
    shared.full[stage].arrive_expecting(sizeof shared.stages[stage]);
    const int first = partner * kColumns / 2;
    const int group = (from.corner.n + first) / (4 * kRun);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      char* place = shared.stages[stage].b + (((tap * kColumns) + first) * 128);
      const int k = at.k + (tap * at.window.channels);
      paired != 0 ? share_deep_box(place, shared.full + stage, maps + 1, k, group)
                  : load_deep_box(place, shared.full + stage, maps + 1, k, group);
    }
  }

  KILN_INLINE void produce() const {
    const Cursor start(args, first_step);
    Source from = source_of(first_tile, start.window);
    // Weights start to arrive while the kernel before this one still runs.
    int early = 0;
    if constexpr (Problem::kBIsWeight) {
      Cursor at = start;
#pragma unroll 1
      for (; early < kStages && early < steps; ++early, at.advance()) load_b(early, from, at);
    }
    Ring ring;
    wait_for_previous_kernel();
    for (int tile = first_tile;; early = 0) {
      Cursor at = start;
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ring.advance(1), at.advance()) {
        if (step >= early) {
          shared.empty[ring.stage].wait(ring.parity ^ 1);
          const bool has_b = keeps_b && tile != first_tile;
          has_b ? shared.full[ring.stage].arrive_expecting(kBytesOfA) : load_b(ring.stage, from, at);
        }
        load_a(ring.stage, from, at);
      }
      if (kSplits || (tile += tile_stride) >= tiles) return;
      from = source_of(tile, start.window);
    }
  }

  using Sums = SumOf<Element>[kRowTiles][kColumns / 8][4];

  KILN_INLINE void release(int stage) const {
    if (paired != 0) {
      if (threadIdx.x % 32 < 2) shared.empty[stage].arrive_in_block(threadIdx.x % 32);
    } else if (threadIdx.x % 32 == 0) {
      shared.empty[stage].arrive();
    }
  }

  // Returns with the last products in flight, and gives their stage.
  KILN_INLINE int multiply(Sums& sums, Ring& ring) const {
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance(1)) {
      const u64 a = matrix_descriptor(shared.stages[ring.stage].a);
      const u64 b = matrix_descriptor(shared.stages[keeps_b ? step : ring.stage].b);
      shared.full[ring.stage].wait(ring.parity);
      begin_products();
#pragma unroll
      for (int part = 0; part < kTaps * Problem::kSlices; ++part) {
        const int tap = part / Problem::kSlices;
        const int slice = part % Problem::kSlices;
        const int first_row = tap == 0 ? 0 : tap * Problem::window(args).dilation[0];
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) {
          multiply_tile(sums[i], a + (8 * ((64 * i) + first_row)) + (2 * slice), b + (8 * tap * kColumns) + (2 * slice),
                        Problem::kSeeded || step != 0 || part != 0);
        }
      }
      commit_products();
      wait_for_products<1>();
      if (step > 0) release(previous);
      previous = ring.stage;
    }
    return previous;
  }

  // The warpgroup splits b in shared memory and a in registers, while another block on its multiprocessor multiplies.
  KILN_INLINE void multiply_in_parts(Sums& sums, Ring& ring) const {
    using Words = Vector<unsigned, 4>;
    const auto words = [](const unsigned (&four)[4]) { return Words{{four[0], four[1], four[2], four[3]}}; };
    const int row = (threadIdx.x / 32 * 16) + (threadIdx.x % 16);
    float part[kColumns / 8][4];
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) sums[0][i / 4][i % 4] = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance(1)) {
      auto& stage = shared.stages[ring.stage];
      auto* high = reinterpret_cast<Words*>(stage.b);
      auto* low = reinterpret_cast<Words*>(shared.low_parts[step % 2]);
      shared.full[ring.stage].wait(ring.parity);
      Words whole[kColumns / 16];
#pragma unroll
      for (int i = 0; i < kColumns / 16; ++i) whole[i] = high[(128 * i) + threadIdx.x];
#pragma unroll
      for (int i = 0; i < kColumns / 16; ++i) {
        Operand<Problem> b;
        b.take(whole[i].words);
        high[(128 * i) + threadIdx.x] = words(b.high);
        low[(128 * i) + threadIdx.x] = words(b.low);
      }
      order_before_tensor_copies();
      Operand<Problem> a[4];
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) {
        unsigned fragment[4];
        load_matrices(fragment, stage.a + (row * 128) + ((((2 * slice) + (threadIdx.x % 32 / 16)) ^ (row % 8)) * 16));
        a[slice].take(fragment);
      }
      sync_warpgroup();
      begin_products();
      // The small products first, while there is little to round them against.
#pragma unroll
      for (int i = 0; i < 12; ++i) {
        multiply_fragment(part, i < 4 ? a[i % 4].low : a[i % 4].high,
                          matrix_descriptor(i / 4 == 1 ? low : high) + (i % 4 * 2), i != 0);
      }
      commit_products();
      wait_for_products<0>();
      pin(part);
      release(ring.stage);
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) sums[0][i / 4][i % 4] += part[i / 4][i % 4];
    }
  }

  // A thread's runs go down its rows first, which lets them share what they load for a column. Ragged rows are
  // finished one after the other.
  static constexpr int kRunsInRow = kColumns / (4 * kRun);
  static KILN_INLINE int down(int run) { return kRagged ? run / kRunsInRow : run % (2 * kRowTiles); }
  static KILN_INLINE int across(int run) { return kRagged ? run % kRunsInRow : run / (2 * kRowTiles); }
  static KILN_INLINE int warp_row_of(int run) {
    return (down(run) / 2 * 64) + (threadIdx.x / 32 % 4 * 16) + (down(run) % 2 * 8);
  }
  static KILN_INLINE int row_of(int run) { return warp_row_of(run) + (threadIdx.x % 32 / 4); }
  static KILN_INLINE int column_of(int run) { return ((across(run) * 4) + (threadIdx.x % 4)) * kRun; }
  static KILN_INLINE auto& sum_at(Sums& sums, int run, int i) {
    return sums[down(run) / 2][(across(run) * kRun / 2) + (i / 2)][(down(run) % 2 * 2) + (i % 2)];
  }

  // The row of the result that a tile's row stands for, or one past them all.
  KILN_INLINE int result_row(Corner corner, int row) const {
    row += corner.m;
    if constexpr (kTaps == 1) return row;
    const Window window = Problem::window(args);
    const int slide = (kTaps - 1) * window.dilation[0];
    const int line = quotient(row, window.width);
    return row + slide < (line + 1) * window.width ? row - (line * slide) : m;
  }
  KILN_INLINE bool is_inside(Corner corner, int run) const {
    return result_row(corner, row_of(run)) < m && (kColumnsFit || corner.n + column_of(run) < n);
  }
  KILN_INLINE Corner nearest_inside(Corner corner, int run) const {
    const int column = corner.n + column_of(run);
    return {op::min(result_row(corner, row_of(run)), m - 1), kColumnsFit ? column : op::min(column, (n - 1) & -kRun)};
  }

  template <int kFirst, int kCount>
  KILN_INLINE auto prepare(Corner corner) const {
    return prepare_each<kFirst, kCount>([&](int run) {
      const Corner at = nearest_inside(corner, run);
      return Problem::prepare(args, 0, at.m, at.n);
    });
  }

  // The sums start from the bias and the residual, which load into their registers while the other group multiplies.
  KILN_INLINE void seed(Sums& sums, Corner corner) const {
    const auto seeds = prepare_each<0, kRuns>([&](int run) {
      const Corner at = nearest_inside(corner, run);
      return Problem::seed(args, 0, at.m, at.n);
    });
    seeds.each([&](int run, const auto& seed) {
      float values[kRun];
      seed(values);
#pragma unroll
      for (int i = 0; i < kRun; ++i) sum_at(sums, run, i) = values[i];
    });
#pragma unroll
    for (auto& part : sums) pin(part);
  }

  static constexpr int kFirstBatch = kRuns <= 8 ? kRuns : 2;

  // Each batch's loads start before the batch before it is finished, and finished runs make room for larger batches.
  template <int kDone, int kPrepared, class Finishers, class Use>
  KILN_INLINE void finish(Sums& sums, const Finishers& finishers, Corner corner, const Use& use) const {
    constexpr int kRoom = kDone < 4 ? 2 : 4;
    constexpr int kNext = kRuns - kPrepared < kRoom ? kRuns - kPrepared : kRoom;
    const auto next = prepare<kPrepared, kNext>(corner);
    finishers.each([&](int run, const auto& finisher) {
      float values[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = sum_at(sums, run, i);
      use(run, finisher, values);
    });
    if constexpr (kNext > 0) finish<kPrepared, kPrepared + kNext>(sums, next, corner, use);
  }

  template <class Finishers>
  KILN_INLINE void finish_ragged(Sums& sums, Corner corner, const Finishers& finishers) const {
    auto& rows = shared.ragged[threadIdx.x / 32];
    const auto start_of = [&](int row) {
      return Problem::result(args, 0, op::min(result_row(corner, row), m - 1), corner.n).pointer;
    };
    finish<0, kFirstBatch>(sums, finishers, corner, [&](int run, const auto& finisher, const auto& values) {
      const auto results = finisher(values);
      auto* place = rows.line_for(threadIdx.x % 32 / 4, start_of(row_of(run))) + column_of(run);
#pragma unroll
      for (int i = 0; i < kRun; ++i) place[i] = results[i];
      if (across(run) + 1 < kRunsInRow) return;
      __syncwarp();
#pragma unroll 4
      for (int i = 0; i < 8; ++i) {
        const int row = warp_row_of(run) + i;
        rows.store(i, start_of(row), result_row(corner, row) < m ? op::min(n - corner.n, kColumns) : 0);
      }
      __syncwarp();
    });
  }

  // Each warp's run is finished by one block of the cluster, to which all of them send their parts.
  template <class Finishers>
  KILN_INLINE void finish_together(Sums& sums, Corner corner, const Finishers& finishers) const {
    const auto unit_of = [](int run) { return (run * 4) + static_cast<int>(threadIdx.x / 32); };
    const auto place_of = [&](int run, int part) {
      return shared.exchange[(unit_of(run) & -team) + part] + (threadIdx.x % 32 * 4);
    };
    wait_in_cluster();
#pragma unroll
    for (int first = 0; first < kRuns * kRun; first += 4) {
      const int run = first / kRun;
      const auto at = [&](int i) -> float { return sum_at(sums, run, (first % kRun) + i); };
      shared.exchanged->send(unit_of(run) & (team - 1), place_of(run, rank) + (first % kRun * 32),
                             make_vector<float, 4>({at(0), at(1), at(2), at(3)}));
    }
    shared.exchanged->wait(0);
    finishers.each([&](int run, const auto& finisher) {
      if ((unit_of(run) & (team - 1)) != rank || !is_inside(corner, run)) return;
      float values[kRun] = {};
#pragma unroll 2
      for (int part = 0; part < team; ++part) {
#pragma unroll
        for (int first = 0; first < kRun; first += 4) {
          const auto four = load_vector<4>(place_of(run, part) + (first * 32));
#pragma unroll
          for (int i = 0; i < 4; ++i) values[first + i] += four[i];
        }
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
      Sums sums;
      if constexpr (Problem::kSeeded) seed(sums, corner);
      const auto finishers = prepare<0, kFirstBatch>(corner);
      if (!kSplits && tile != first_tile) wait_for_turn(1 + group);
      int last = 0;
      if constexpr (kInParts) {
        multiply_in_parts(sums, ring);
      } else {
        last = multiply(sums, ring);
      }
      if (!kSplits && tile + tile_stride < tiles) give_turn(1 + ((group + 1) % kGroups));
      wait_for_products<0>();
#pragma unroll
      for (auto& part : sums) pin(part);
      if constexpr (!kSplits) {
        release(last);
        ring.advance((kGroups - 1) * steps);
      }
      if constexpr (kRagged) {
        finish_ragged(sums, corner, finishers);
      } else if (team > 1) {
        if constexpr (kSplits) finish_together(sums, corner, finishers);
      } else {
        finish<0, kFirstBatch>(sums, finishers, corner, [&](int run, const auto& finisher, const auto& values) {
          if (is_inside(corner, run)) finisher(values);
        });
      }
      if (kSplits) return;
    }
  }

  KILN_INLINE void run() const {
    const int group = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0);
    const bool produces = threadIdx.x == 128 * kGroups;
    if (produces) {
      prefetch_map(maps);
      prefetch_map(maps + 1);
      for (int stage = 0; stage < kStages; ++stage)
        shared.full[stage].initialize(1), shared.empty[stage].initialize(4 << paired);
      shared.exchanged->initialize(1);
      if (kSplits) shared.exchanged->arrive_expecting(sizeof shared.exchange);
      Barrier::publish_initialization();
    }
    __syncthreads();
    // No block may reach into another before that one has started.
    if (team > 1 || paired != 0) arrive_in_cluster();
    if (paired != 0) wait_in_cluster();
    if (group == kGroups) {
      if constexpr (!kSplits) give_up_registers<kProducerRegisters>();
      if (produces) produce();
      __syncwarp();
      if (team > 1) wait_in_cluster();
    } else {
      if constexpr (!kSplits) take_registers<kConsumerRegisters>();
      consume(group);
    }
    // Nor may one leave while its partner can still reach into it.
    if (paired != 0) arrive_in_cluster(), wait_in_cluster();
  }
};

}  // namespace kiln
