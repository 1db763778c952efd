// Finds a row's count-th key from the top byte down, then writes the keys up to it in their own order. It follows
// radix.cuh. A row in one part does all passes in one launch. Otherwise pass -1 clears the totals, each later pass is
// a launch, and the last one writes.
namespace kiln {

template <class Problem>
struct SelectKeys : RadixKernel<Problem> {
  using Base = RadixKernel<Problem>;
  using Key = typename Base::Key;
  static constexpr int kPasses = Base::kPasses;
  static constexpr int kOwn = 8;
  Key prefix = 0;                                   // The digits found so far.
  int shift = 8 * kPasses;                          // The bits below them.
  u32 wanted = static_cast<u32>(this->step.count);  // How many keys that start so are taken.

  // Returns whether all keys that start so are taken, which leaves nothing for lower digits to decide.
  KILN_INLINE bool choose_digit(u32 total) {
    __shared__ u32 chosen[3];
    u32 unused = 0;
    const u32 before = sum_before_thread(total, unused);
    if (before < wanted && wanted <= before + total)
      chosen[0] = threadIdx.x, chosen[1] = wanted - before, chosen[2] = total;
    __syncthreads();
    prefix = prefix << 8 | chosen[0];
    shift -= 8;
    wanted = chosen[1];
    return wanted == chosen[2];
  }

  KILN_INLINE u32 count_next_digit(u32& smaller) const {
    u32 count[1];
    this->count_digits(count, [&](Key key, int, bool inside) {
      smaller += inside && key >> (shift - 8) < prefix << 8;
      return (key >> (shift - 8)) ^ (prefix << 8);
    });
    return count[0];
  }

  // Where a part keeps the number of its keys before digit d of the latest pass, for d up to 256.
  KILN_INLINE u32& keys_before(int which, int digit) const {
    const i64 all_parts = this->step.rows * this->parts;
    return digit < 256 ? this->counts_of(which)[digit]
                       : this->step.counts[(all_parts * 256) + (i64{this->row} * this->parts) + which];
  }

  KILN_INLINE void count_pass(int pass) const {
    u32 smaller = 0;
    u32 matching = 0;
    const u32 count = count_next_digit(smaller);
    if (count != 0) atomicAdd(this->totals_of(pass) + threadIdx.x, count);
    sum_before_thread(smaller, smaller);
    keys_before(this->part, threadIdx.x) = smaller + sum_before_thread(count, matching);
    if (threadIdx.x == 0) keys_before(this->part, 256) = smaller + matching;
  }

  KILN_INLINE void gather(u32 smaller, u32 equal) const {
    __shared__ u32 warp_totals[2][8];
    for (int start = this->begin, tile = 0; start < this->end; start += 256 * kOwn, tile ^= 1) {
      typename Base::Item items[kOwn];
      this->load_tile(start, items);
      bool any = false;
#pragma unroll
      for (const auto& item : items) any |= item.key >> shift <= prefix;
      any = __any_sync(kWholeWarp, any);
      // The smaller keys are counted in the low half, and the equal ones in the high half.
      u32 before[kOwn];
      u32 counted = 0;
#pragma unroll
      for (int i = 0; i < kOwn && any; ++i) {
        const bool inside = start + place_in_tile(i, kOwn) < this->end;
        const u32 less = __ballot_sync(kWholeWarp, inside && items[i].key >> shift < prefix);
        const u32 same = __ballot_sync(kWholeWarp, inside && items[i].key >> shift == prefix);
        const u32 earlier = (1U << threadIdx.x % 32) - 1;
        before[i] = counted + __popc(less & earlier) + (__popc(same & earlier) << 16);
        counted += __popc(less) + (__popc(same) << 16);
      }
      if (threadIdx.x % 32 == 0) warp_totals[tile][threadIdx.x / 32] = counted;
      __syncthreads();
      u32 ahead = 0;
      u32 total = 0;
#pragma unroll
      for (unsigned warp = 0; warp < 8; ++warp) {
        if (warp < threadIdx.x / 32) ahead += warp_totals[tile][warp];
        total += warp_totals[tile][warp];
      }
#pragma unroll
      for (int i = 0; i < kOwn && any; ++i) {
        const Key start_of_key = items[i].key >> shift;
        const u32 ties = equal + ((ahead + before[i]) >> 16);
        if (start + place_in_tile(i, kOwn) >= this->end || start_of_key > prefix ||
            (start_of_key == prefix && ties >= wanted))
          continue;
        this->put(this->row, smaller + ((ahead + before[i]) & 0xffff) + op::min(ties, wanted), items[i]);
      }
      smaller += total & 0xffff;
      equal += total >> 16;
    }
  }

  KILN_INLINE void run() {
    const int pass = static_cast<int>(this->step.pass);
    const bool alone = this->parts == 1;
    wait_for_previous_kernel();
    if (pass < 0) {
      for (int i = 0; i < kPasses && this->part == 0; ++i) this->totals_of(i)[threadIdx.x] = 0;
      return;
    }
    u32 smaller = 0;
    bool settled = false;
#pragma unroll 1
    for (int i = 0; i < pass && !settled; ++i)
      settled = choose_digit(alone ? count_next_digit(smaller) : this->totals_of(i)[threadIdx.x]);
    if (pass < kPasses) {
      if (!settled) count_pass(pass);
      return;
    }
    u32 up_to = smaller = 0;
    for (int earlier = threadIdx.x; earlier < this->part; earlier += 256) {
      smaller += keys_before(earlier, prefix & 255);
      up_to += keys_before(earlier, (prefix & 255) + 1);
    }
    if (!alone) {
      sum_before_thread(smaller, smaller);
      sum_before_thread(up_to, up_to);
    }
    gather(smaller, up_to - smaller);
  }
};

}  // namespace kiln
