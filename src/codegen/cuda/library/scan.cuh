// An inclusive scan of each row by `members` threads, a power of two, in a block of 256.
namespace kiln {

template <class Problem, class By>
KILN_INLINE void scan_rows(const i64* args) {
  using T = Wide<typename Problem::Element>;
  constexpr int kRun = 4;
  const int members = Problem::members(args);
  const int length = Problem::length(args);
  const int member = threadIdx.x & (members - 1);
  const int row = (blockIdx.x * (256 / members)) + (threadIdx.x / members);
  const bool active = row < Problem::rows(args);
  __shared__ T warp_totals[8];
  T carried = Problem::identity();
  wait_for_previous_kernel();
  for (int start = 0; start < length; start += members * kRun) {
    const int first = start + (member * kRun);
    T values[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      values[i] = Problem::identity();
      if (active && first + i < length) Problem::element(args, row, first + i, values[i]);
    }
#pragma unroll
    for (int i = 1; i < kRun; ++i) values[i] = By::combine(values[i - 1], values[i]);

    const auto from_below = [](T value, int distance) {
      return static_cast<T>(__shfl_up_sync(kWholeWarp, Shuffled<T>(value), distance));
    };
    T through = values[kRun - 1];
    for (int distance = 1; distance < members && distance < 32; distance *= 2) {
      const T earlier = from_below(through, distance);
      if (member % 32 >= distance) through = By::combine(earlier, through);
    }
    const T earlier = from_below(through, 1);
    T before = carried;
    if (members <= 32) {
      const int last = (threadIdx.x % 32) | (members - 1);
      carried = By::combine(carried, static_cast<T>(__shfl_sync(kWholeWarp, Shuffled<T>(through), last)));
    } else {
      if (member % 32 == 31) warp_totals[threadIdx.x / 32] = through;
      __syncthreads();
      for (int warp = 0; warp < members / 32; ++warp) {
        if (warp == member / 32) before = carried;
        carried = By::combine(carried, warp_totals[((threadIdx.x - member) / 32) + warp]);
      }
      __syncthreads();
    }
    if (member % 32 != 0) before = By::combine(before, earlier);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (!active || first + i >= length) continue;
      *Problem::out(args, row, first + i).pointer = narrow<typename Problem::Element>(By::combine(before, values[i]));
    }
  }
}

}  // namespace kiln
