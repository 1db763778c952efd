// A matrix product on mma.sync, for any GPU from Ampere on. The Problem gives the addresses of both operands, so a
// convolution is the same kernel, and finishes each run of results, so any epilogue rides along.
namespace kiln {

// Warps split the tile's rows, columns and depth. Splitting the depth keeps all of them busy on a small tile.
template <class Problem, int kRows, int kColumns, int kDepth, int kRowWarps, int kColumnWarps, int kDepthWarps,
          int kStages, int kSharedBytes>
struct Matmul {
  using Element = typename Problem::Element;
  using ElementB = typename Problem::ElementB;  // The same, or codes beside halves.
  static constexpr bool kAlongK = Problem::kBRunsAlongK;
  static constexpr int kThreads = 32 * kRowWarps * kColumnWarps * kDepthWarps;
  static constexpr int kRowTiles = kRows / kRowWarps / 16;
  static constexpr int kColumnTiles = kColumns / kColumnWarps / 8;
  // Rows are padded by 16 bytes, so that the eight rows of a fragment lie in different banks.
  static constexpr int kRun = kRunOf<Element>;
  static constexpr int kPitchA = kDepth + kRun;
  static constexpr int kPitchB = kAlongK ? kDepth + kRunOf<ElementB> : kColumns + 8;
  static constexpr int kStageElements =
      (kRows * kPitchA) + ((kAlongK ? kColumns : kDepth) * kPitchB * sizeof(ElementB) / sizeof(Element));
  static constexpr int kPitchSums = kColumns + 8;
  static_assert(kStages * kStageElements * sizeof(Element) <= kSharedBytes &&
                kDepthWarps * kRows * kPitchSums * 4 <= kSharedBytes);

  const i64* args;
  int m = Problem::m(args);
  int n = Problem::n(args);
  int k = Problem::k(args);
  // Neighbouring blocks share their rows of a.
  int column_blocks = (n + kColumns - 1) / kColumns;
  int row_blocks = (m + kRows - 1) / kRows;
  int n0 = blockIdx.x % column_blocks * kColumns;
  int m0 = (Problem::kBatched ? blockIdx.x / column_blocks % row_blocks : blockIdx.x / column_blocks) * kRows;
  int batch = Problem::kBatched ? blockIdx.x / column_blocks / row_blocks : 0;
  int lane = threadIdx.x % 32;
  int warp_n = threadIdx.x / 32 % kColumnWarps * kColumnTiles * 8;
  int warp_m = threadIdx.x / 32 / kColumnWarps % kRowWarps * kRowTiles * 16;
  int warp_k = threadIdx.x / 32 / kColumnWarps / kRowWarps;
  SumOf<Element> sums[kRowTiles][kColumnTiles][4] = {};

  KILN_INLINE Element* stage_a(int step) const {
    return reinterpret_cast<Element*>(dynamic_shared()) + (step % kStages * kStageElements);
  }
  KILN_INLINE ElementB* stage_b(int step) const {
    return reinterpret_cast<ElementB*>(stage_a(step) + (kRows * kPitchA));
  }

  KILN_INLINE void load_a(int step) const {
    copy_tile<kRows, kDepth, kPitchA, kThreads, Problem::kRereadsA>(stage_a(step), [&](int row, int column) {
      const int depth = (step * kDepth) + column;
      return only_if(m0 + row < m && depth < k, Problem::a(args, batch, m0 + row, depth));
    });
  }

  KILN_INLINE void load_b(int step) const {
    constexpr int kHeight = kAlongK ? kColumns : kDepth;
    constexpr int kWidth = kAlongK ? kDepth : kColumns;
    copy_tile<kHeight, kWidth, kPitchB, kThreads, Problem::kBIsSmall>(stage_b(step), [&](int row, int column) {
      const int depth = (step * kDepth) + (kAlongK ? column : row);
      const int at = n0 + (kAlongK ? row : column);
      return only_if(at < n && depth < k, Problem::b(args, batch, depth, at));
    });
  }

  KILN_INLINE void multiply(int step) {
#pragma unroll
    for (int slice = 0; slice < kDepth / (2 * kRun) / kDepthWarps; ++slice) {
      const int depth = (slice * kDepthWarps + warp_k) * 2 * kRun;
      unsigned fragment[4];
      Operand<Problem> a[kRowTiles];
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        load_left<kPitchA>(fragment, stage_a(step), warp_m + (16 * i), depth);
        a[i].take(fragment);
      }
#pragma unroll
      for (int j = 0; j < kColumnTiles; j += 2) {
        Operand<Problem> b;
        if constexpr (kSame<Element, ElementB>) {
          load_right<kPitchB, kAlongK ? Lying::AlongDepth : Lying::AlongColumns>(fragment, stage_b(step), depth,
                                                                                 warp_n + (8 * j));
        } else {
          decode_right<kPitchB, Element>(fragment, stage_b(step), depth, warp_n + (8 * j));
        }
        b.take(fragment);
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; ++i) a[i / 2].multiply(sums[i / 2][j + (i % 2)], b, i % 2);
      }
    }
  }

  static constexpr int kLanes = Problem::kLanes;
  static constexpr int kRuns = kRows * kColumns / kLanes;
  static constexpr int kRunsEach = (kRuns + kThreads - 1) / kThreads;
  static constexpr int kBatch = kRunsEach < 4 ? kRunsEach : 4;
  static KILN_INLINE int row_of(int run) { return ((run * kThreads) + threadIdx.x) / (kColumns / kLanes); }
  static KILN_INLINE int column_of(int run) { return ((run * kThreads) + threadIdx.x) % (kColumns / kLanes) * kLanes; }

  KILN_INLINE auto prepare(int first) const {
    return prepare_each<0, kBatch>([&](int run) {
      return Problem::prepare(args, batch, op::min(m0 + row_of(first + run), m - 1),
                              op::min(n0 + column_of(first + run), n - kLanes));
    });
  }

  template <class Finishers>
  KILN_INLINE void finish_runs(int first, const Finishers& finishers) const {
    finishers.each([&](int run, const auto& finisher) {
      const int row = row_of(first + run);
      const int column = column_of(first + run);
      if (row >= kRows || m0 + row >= m || n0 + column >= n) return;
      float totals[kLanes] = {};
#pragma unroll
      for (int part = 0; part < kDepthWarps; ++part) {
        add_run(totals, reinterpret_cast<float*>(dynamic_shared()) + ((part * kRows + row) * kPitchSums) + column, 1,
                part == 0);
      }
      finisher(totals);
    });
  }

  // The sums pass through shared memory, where the depth's parts meet and rows become whole vectors.
  KILN_INLINE void share_sums() const {
    auto* shared = reinterpret_cast<float*>(dynamic_shared());
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      store_sums<kPitchSums>(shared + ((warp_k * kRows + warp_m + 16 * i) * kPitchSums) + warp_n, sums[i]);
    }
    __syncthreads();
  }

  KILN_INLINE void multiply_all(int steps, int ahead) {
    for (int step = 0; step < steps; ++step) {
      const int next = step + kStages - 1;
      const auto load_next = [&] {
        if (next < steps) load_a(next);
        if (next < steps && !(Problem::kBIsWeight && next < ahead)) load_b(next);
        commit_copies();
      };
      if (steps <= kStages) {
        load_next();
        wait_for_copies<kStages - 1>();
        __syncthreads();
      } else {
        if constexpr (kStages > 1) wait_for_copies<kStages - 2>();
        __syncthreads();
        load_next();
      }
      multiply(step);
    }
    share_sums();
  }

  KILN_INLINE void run() {
    const int steps = (k + kDepth - 1) / kDepth;
    // When every step has a stage of its own, all of them load at once.
    const int ahead = steps <= kStages ? kStages : kStages - 1;
    if constexpr (Problem::kBIsWeight) {
      for (int step = 0; step < ahead && step < steps; ++step) load_b(step);
    }
    wait_for_previous_kernel();
    for (int step = 0; step < kStages - 1; ++step) {
      if (step < steps) {
        load_a(step);
        if constexpr (!Problem::kBIsWeight) load_b(step);
      }
      commit_copies();
    }
    if constexpr (kRunsEach <= 2) {
      const auto finishers = prepare(0);
      multiply_all(steps, ahead);
      finish_runs(0, finishers);
    } else {
      multiply_all(steps, ahead);
#pragma unroll 1
      for (int first = 0; first < kRunsEach; first += kBatch) finish_runs(first, prepare(first));
    }
  }
};

}  // namespace kiln
