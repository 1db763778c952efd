// An inclusive scan of each row by `members` threads, a power of two, in a block of 256. A long row has a block for
// each of its parts, which starts from the total of all before it.
namespace kiln {

template <class Problem, class By>
struct RowScan {
  using Element = typename Problem::Element;
  using T = Wide<Element>;
  static constexpr int kRun = 8;

  const i64* args;
  int members = Problem::members(args);
  int parts = Problem::parts(args);
  int member = threadIdx.x & (members - 1);
  int part = blockIdx.x % parts;
  int row = (blockIdx.x / parts * (256 / members)) + (threadIdx.x / members);
  int read_row = op::min(row, Problem::rows(args) - 1);
  int begin = part * Problem::part_length(args);
  int end = op::min(begin + Problem::part_length(args), Problem::length(args));

  // Neighbouring threads load neighbouring elements.
  KILN_INLINE void load(int start, int stop, T (&values)[kRun]) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      Problem::element(args, read_row, op::min(start + (i * members) + member, stop - 1), values[i]);
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = start + (i * members) + member < stop ? values[i] : Problem::identity();
  }

  KILN_INLINE T total_of(T own) const {
    T totals[] = {own};
    combine_threads<By>(totals, 1, 256);
    return totals[0];
  }

  KILN_INLINE T total_between(int first, int stop) const {
    T total = Problem::identity();
    for (int start = first; start < stop; start += 256 * kRun) {
      T values[kRun];
      load(start, stop, values);
#pragma unroll
      for (const T value : values) total = By::combine(total, value);
    }
    return total_of(total);
  }

  KILN_INLINE void total_parts() const {
    wait_for_previous_kernel();
    const T total = total_between(begin, end);
    if (threadIdx.x == 0) *Problem::part_total(args, blockIdx.x).pointer = total;
  }

  KILN_INLINE T total_before() const {
    if (part == 0) return Problem::identity();
    if (!Problem::has_totals(args)) return total_between(0, begin);
    T total = Problem::identity();
    for (int earlier = threadIdx.x; earlier < part; earlier += 256) {
      total = By::combine(total, *Problem::part_total(args, blockIdx.x - part + earlier).pointer);
    }
    return total_of(total);
  }

  // The total of the members before this one, after `carried`, to which all of theirs is then added.
  KILN_INLINE T scan_members(T through, T& carried) const {
    __shared__ T warp_totals[8];
    const auto from_below = [](T value, int distance) {
      return static_cast<T>(__shfl_up_sync(kWholeWarp, Shuffled<T>(value), distance));
    };
    for (int distance = 1; distance < members && distance < 32; distance *= 2) {
      const T earlier = from_below(through, distance);
      if (member % 32 >= distance) through = By::combine(earlier, through);
    }
    const T earlier = from_below(through, 1);
    T before = carried;
    if (members <= 32) {
      carried = By::combine(
          carried, static_cast<T>(__shfl_sync(kWholeWarp, Shuffled<T>(through), (threadIdx.x % 32) | (members - 1))));
    } else {
      if (member % 32 == 31) warp_totals[threadIdx.x / 32] = through;
      __syncthreads();
      for (int warp = 0; warp < members / 32; ++warp) {
        if (warp == member / 32) before = carried;
        carried = By::combine(carried, warp_totals[((threadIdx.x - member) / 32) + warp]);
      }
    }
    return member % 32 != 0 ? By::combine(before, earlier) : before;
  }

  KILN_INLINE void run() const {
    // Elements pass through here, so that each thread scans neighbours. The padding spreads them over the banks.
    __shared__ T shared[256 * (kRun + 1)];
    T* own = shared + (threadIdx.x * (kRun + 1));
    const auto in_row = [&](int i) -> T& {
      const int place = ((threadIdx.x - member) * kRun) + (i * members) + member;
      return shared[place + (place / kRun)];
    };
    wait_for_previous_kernel();
    T carried = total_before();
    for (int start = begin; start < end; start += members * kRun) {
      T values[kRun];
      load(start, end, values);
#pragma unroll
      for (int i = 0; i < kRun; ++i) in_row(i) = values[i];
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = i == 0 ? own[0] : By::combine(values[i - 1], own[i]);
      const T before = scan_members(values[kRun - 1], carried);
#pragma unroll
      for (int i = 0; i < kRun; ++i) own[i] = By::combine(before, values[i]);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const int position = start + (i * members) + member;
        if (row == read_row && position < end) *Problem::out(args, row, position).pointer = narrow<Element>(in_row(i));
      }
    }
  }
};

}  // namespace kiln
