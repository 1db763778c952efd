// A convolution with narrow groups, on mma.sync. Taken one by one, such groups would read a few bytes of each cache
// line once for each tap. Here a block takes a band of neighbouring groups, and loads the patch under a square of
// results once. Each warp gives eight channels, whose weights stay in its registers while the block goes from square to
// square.
namespace kiln {

template <class Problem>
struct GroupedConvolution {
  using Element = typename Problem::Element;
  static constexpr int kRun = kRunOf<Element>;
  static constexpr int kSide = 8;
  static constexpr int kIn = Problem::kIn, kOut = Problem::kOut;  // The channels of a group.
  static constexpr int kBand = Problem::kBand;                    // In groups.
  static constexpr int kColumns = kBand * kOut;
  static constexpr int kThreads = 4 * kColumns;
  // Groups that share a warp are multiplied in turns, since a zero weight would spread a NaN from one to the other.
  static constexpr int kTurns = kOut < 8 ? 8 / kOut : 1;
  static constexpr int kRunsOfTap = kTurns * kIn / kRun;
  static constexpr int kRuns = Problem::kTapsX * Problem::kTapsY * kRunsOfTap;
  static constexpr int kSteps = (kRuns + 1) / 2;
  static constexpr int kWidth = Problem::kPatchX, kPitch = Problem::kPitch;

  struct Shared {
    Element patch[Problem::kPatchY * kWidth * kPitch];
    float sums[kSide * kSide][kColumns + 8];
  };
  static_assert(sizeof(Shared) == Problem::kSharedBytes);

  const i64* args;
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  int groups = Problem::groups(args);
  int width = Problem::width(args), height = Problem::height(args);
  u32 bands = (groups + kBand - 1) / kBand;
  int first_group = blockIdx.x % bands * kBand;
  int lane = threadIdx.x % 32;
  int warp_column = threadIdx.x / 32 * 8;
  Operand<Problem> weights[(kSteps + 1) / 2];

  struct Corner {
    int image, y, x;
  };
  KILN_INLINE Corner corner_of(u32 square) const {
    const u32 across = (width + kSide - 1) / kSide;
    const u32 down = (height + kSide - 1) / kSide;
    return {static_cast<int>(square / across / down), static_cast<int>(square / across % down * kSide),
            static_cast<int>(square % across * kSide)};
  }

  // The first channel that this thread holds of a run, among those that its warp reads.
  KILN_INLINE int channel_of(int run) const { return (run % kRunsOfTap * kRun) + (lane % 4 * kRun / 4); }

  KILN_INLINE void load_weights() {
    const int column = warp_column + (lane / 4);
    const int group = op::min(first_group + (column / kOut), groups - 1);
#pragma unroll
    for (int first = 0; first < kRuns; first += 4) {
      unsigned fragment[4] = {};
#pragma unroll
      for (int run = first; run < first + 4 && run < kRuns; ++run) {
        if (kTurns > 1 && channel_of(run) / kIn != lane / 4 / kOut) continue;
        const int depth = (run / kRunsOfTap * kIn) + (kTurns > 1 ? channel_of(run) % kIn : channel_of(run));
        fragment[run - first] = load_vector<kRun / 4>(Problem::b(args, group, depth, column % kOut).pointer).words[0];
      }
      weights[first / 4].take(fragment);
    }
  }

  KILN_INLINE void load_patch(Corner corner) const {
    copy_tile<Problem::kPatchY * kWidth, kBand * kIn, kPitch, kThreads>(shared.patch, [&](u32 pixel, int column) {
      const int channel = (first_group * kIn) + column;
      return only_if(channel < groups * kIn,
                     Problem::padded_input(args, corner.image, (corner.y * Problem::kStrideY) + (pixel / kWidth),
                                           (corner.x * Problem::kStrideX) + (pixel % kWidth), channel));
    });
    commit_copies();
  }

  static constexpr KILN_INLINE int offset_of(int run) {
    const int tap = run / kRunsOfTap;
    const int pixel =
        (tap / Problem::kTapsX * Problem::kDilationY * kWidth) + (tap % Problem::kTapsX * Problem::kDilationX);
    return (pixel * kPitch) + (run % kRunsOfTap * kRun);
  }

  // Two lines of the square are the 16 rows of a fragment.
  KILN_INLINE void multiply(int line) const {
    const int pixel = ((line + (lane % 16 / 8)) * Problem::kStrideY * kWidth) + (lane % 8 * Problem::kStrideX);
    const Element* window = shared.patch + (pixel * kPitch) + (warp_column / kOut * kIn);
    float sums[kTurns][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      unsigned loaded[4];
      load_matrices(loaded,
                    window + (lane < 16 || 2 * step + 1 == kRuns ? offset_of(2 * step) : offset_of((2 * step) + 1)));
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        unsigned fragment[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int run = (2 * step) + (i / 2);
          fragment[i] = run < kRuns && (kTurns == 1 || channel_of(run) / kIn == turn) ? loaded[i] : 0;
        }
        Operand<Problem> pixels;
        pixels.take(fragment);
        pixels.multiply(sums[turn], weights[step / 2], step % 2);
      }
    }
    float own[1][4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kTurns; ++i) {
      const float sum = sums[i / 4][i % 4];
      if (i < 4 || lane % 4 * 2 / kOut == i / 4) own[0][i % 4] = sum;
    }
    store_sums<kColumns + 8>(shared.sums[line * kSide] + warp_column, own);
  }

  KILN_INLINE void finish(Corner corner) const {
    constexpr int kLanes = Problem::kLanes;
    const int column = threadIdx.x % (kColumns / kLanes) * kLanes;
    const int group = first_group + (column / kOut);
#pragma unroll
    for (int first = 0; first < kSide * kSide; first += 4 * kLanes) {
      const u32 row = first + (threadIdx.x / (kColumns / kLanes));
      const int y = corner.y + (row / kSide);
      const int x = corner.x + (row % kSide);
      if (y >= height || x >= width || group >= groups) continue;
      float totals[kLanes] = {};
      add_run(totals, shared.sums[row] + column, 1, true);
      Problem::prepare(args, group, (((corner.image * height) + y) * width) + x, column % kOut)(totals);
    }
  }

  KILN_INLINE void run() {
    const u32 squares = Problem::squares(args);
    const u32 stride = gridDim.x / bands;
    if constexpr (Problem::kBIsWeight) load_weights();
    wait_for_previous_kernel();
    load_patch(corner_of(blockIdx.x / bands));
    if constexpr (!Problem::kBIsWeight) load_weights();
    for (u32 square = blockIdx.x / bands; square < squares; square += stride) {
      wait_for_copies<0>();
      __syncthreads();
#pragma unroll 2
      for (int line = 0; line < kSide; line += 2) multiply(line);
      __syncthreads();
      if (square + stride < squares) load_patch(corner_of(square + stride));
      finish(corner_of(square));
    }
  }
};

}  // namespace kiln
