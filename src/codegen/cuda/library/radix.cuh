// Sorting of long rows, a byte of the key at a time. It follows sort.cuh. Thread d looks after digit d.
namespace kiln {

// The sum of the values of the threads before this one, and of them all.
KILN_INLINE u32 sum_before_thread(u32 value, u32& total) {
  __shared__ u32 warp_totals[8];
  u32 through = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = __shfl_up_sync(kWholeWarp, through, distance);
    if (static_cast<int>(threadIdx.x % 32) >= distance) through += earlier;
  }
  __syncthreads();
  if (threadIdx.x % 32 == 31) warp_totals[threadIdx.x / 32] = through;
  __syncthreads();
  u32 before = through - value;
  total = 0;
#pragma unroll
  for (unsigned warp = 0; warp < 8; ++warp) {
    if (warp < threadIdx.x / 32) before += warp_totals[warp];
    total += warp_totals[warp];
  }
  return before;
}

// A warp holds a stretch of a tile, with neighbouring keys in neighbouring lanes, and each thread `held` of them.
KILN_INLINE int place_in_tile(int i, int held) {
  return (threadIdx.x / 32 * 32 * held) + (i * 32) + (threadIdx.x % 32);
}

// A kernel whose blocks each take one part of one row.
template <class Problem>
struct RadixKernel : SortKernel<Problem> {
  using Key = typename SortKernel<Problem>::Key;
  using Item = RankedKey<Key>;
  static constexpr int kPasses = sizeof(typename Problem::Element);
  static constexpr int kOwn = 16;
  static constexpr int kTile = 256 * kOwn;
  int parts = static_cast<int>(this->step.parts);
  int row = blockIdx.x / parts;
  int part = blockIdx.x % parts;
  int begin = static_cast<int>(op::min(part * this->step.run, this->step.length));
  int end = static_cast<int>(op::min(begin + this->step.run, this->step.length));

  KILN_INLINE u32* counts_of(int which) const { return this->step.counts + ((i64{row} * parts + which) * 256); }
  KILN_INLINE u32* totals_of(int pass) const { return this->step.totals + ((i64{row} * kPasses + pass) * 256); }

  template <int kCount>
  KILN_INLINE void load_tile(int start, Item (&items)[kCount], int held = kCount) const {
    const auto& [keys, positions] = this->step.from;
    if (keys == nullptr || held < kCount || start + (256 * kCount) > end) {
      return this->load(row, end, items, [&](int i) { return start + place_in_tile(i, held); });
    }
    // The common case needs no arithmetic for each item.
    const i64 first = (row * this->step.length) + start + place_in_tile(0, kCount);
#pragma unroll
    for (int i = 0; i < kCount; ++i) items[i] = {keys[first + (32 * i)], positions[first + (32 * i)]};
  }

  // How many of this part's keys `digit_of` gives this thread's digit. It may give 256 and more for none.
  template <class Digit>
  KILN_INLINE u32 count_digit(Digit digit_of) const {
    __shared__ u32 histogram[256];
    histogram[threadIdx.x] = 0;
    __syncthreads();
    for (int start = begin; start < end; start += kTile) {
      Item items[kOwn];
      load_tile(start, items);
      const int left = end - start - place_in_tile(0, kOwn);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const Key digit = digit_of(items[i].key, 32 * i < left);
        if (32 * i < left && digit < 256) atomicAdd(&histogram[digit], 1U);
      }
    }
    __syncthreads();
    return histogram[threadIdx.x];
  }

  struct DigitRun {
    u32 first;
    u32 count;
  };

  // Writes the items to `tile` in the order of one digit, and says where those with this thread's digit lie.
  // `held` is even, which lets two items at a time overlap their waits.
  static KILN_INLINE DigitRun sort_tile(const Item (&items)[kOwn], int held, int shift, Item* tile) {
    __shared__ u32 warp_counts[8][256];
    u32* own_counts = warp_counts[threadIdx.x / 32];
    u32 places[kOwn];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) own_counts[(i * 32) + (threadIdx.x % 32)] = 0;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (i % 2 == 0 && i >= held) break;
      const u32 digit = items[i].key >> shift & 255;
      const u32 peers = lanes_with_same_byte(digit);
      places[i] = own_counts[digit] + __popc(peers & ((1U << threadIdx.x % 32) - 1));
      __syncwarp();
      if (peers >> threadIdx.x % 32 == 1) own_counts[digit] = places[i] + 1;
      __syncwarp();
    }
    __syncthreads();
    u32 counts[8];
    DigitRun run{};
#pragma unroll
    for (int warp = 0; warp < 8; ++warp) run.count += counts[warp] = warp_counts[warp][threadIdx.x];
    u32 next = 0;
    next = run.first = sum_before_thread(run.count, next);
#pragma unroll
    for (int warp = 0; warp < 8; next += counts[warp++]) warp_counts[warp][threadIdx.x] = next;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwn; ++i) places[i] += own_counts[items[i].key >> shift & 255];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (i < held) tile[places[i]] = items[i];
    }
    return run;
  }
};

template <class Problem>
struct CountDigits : RadixKernel<Problem> {
  KILN_INLINE void run() {
    const int shift = 8 * static_cast<int>(this->step.pass);
    wait_for_previous_kernel();
    this->counts_of(this->part)[threadIdx.x] = this->count_digit([&](auto key, bool) { return key >> shift & 255; });
  }
};

// Turns each digit's counts into sums over the parts before, and its total. A block takes four digits of a row.
template <class Problem>
struct SumCounts : SortKernel<Problem> {
  static constexpr int kDigits = 4;
  static constexpr int kStretches = 256 / kDigits;
  static constexpr int kMostEach = 48;

  KILN_INLINE void run() {
    __shared__ u32 stretch_totals[kStretches][kDigits];
    const auto& step = this->step;
    const int parts = static_cast<int>(step.parts);
    const i64 row = blockIdx.x / (256 / kDigits);
    const int digit = (blockIdx.x % (256 / kDigits) * kDigits) + (threadIdx.x % kDigits);
    const int stretch = threadIdx.x / kDigits;
    u32 total = 0;
    wait_for_previous_kernel();
    for (int first = 0; first < parts; first += kStretches * kMostEach) {
      const int each = op::min((parts - first + kStretches - 1) / kStretches, kMostEach);
      const int held = op::min(each, parts - first - (stretch * each));
      u32* counts = step.counts + (((row * parts) + first + (stretch * each)) * 256) + digit;
      u32 own[kMostEach];
      u32 sum = 0;
#pragma unroll
      for (int i = 0; i < kMostEach; ++i) sum += own[i] = i < held ? counts[i * 256] : 0;
      __syncthreads();
      stretch_totals[stretch][threadIdx.x % kDigits] = sum;
      __syncthreads();
      u32 before = 0;
#pragma unroll 16
      for (int other = 0; other < kStretches; total += stretch_totals[other++][threadIdx.x % kDigits]) {
        if (other == stretch) before = total;
      }
#pragma unroll
      for (int i = 0; i < kMostEach; before += own[i++]) {
        if (i < held) counts[i * 256] = before;
      }
    }
    if (stretch == 0) step.totals[(row * sizeof(typename Problem::Element) * 256) + digit] = total;
  }
};

// Moves each key to its place by one digit. A part is sorted in shared memory first, so that writes come in runs.
// It is a single tile: blocks that run together then fill whole cache lines between them.
template <class Problem>
struct MoveByDigit : RadixKernel<Problem> {
  using Base = RadixKernel<Problem>;
  using Item = typename Base::Item;

  KILN_INLINE void run() {
    __shared__ u32 shifts[256];
    auto* tile = reinterpret_cast<Item*>(dynamic_shared());
    const int shift = 8 * static_cast<int>(this->step.pass);
    const int size = this->end - this->begin;
    const int held = (size + 511) / 512 * 2;
    wait_for_previous_kernel();
    Item items[Base::kOwn];
    u32 total = this->totals_of(0)[threadIdx.x];
    const u32 in_earlier_parts = this->counts_of(this->part)[threadIdx.x];
    this->load_tile(this->begin, items, held);
    const u32 next = sum_before_thread(total, total) + in_earlier_parts;
    shifts[threadIdx.x] = next - Base::sort_tile(items, held, shift, tile).first;
    __syncthreads();
    const auto for_each = [&](auto write) {
#pragma unroll 4
      for (int place = threadIdx.x; place < size; place += 256) {
        const Item item = tile[place];
        write(shifts[item.key >> shift & 255] + place, item);
      }
    };
    if (this->step.to.keys == nullptr) return for_each([&](int rank, Item item) { this->put(this->row, rank, item); });
    auto* keys = this->step.to.keys + (this->row * this->step.length);
    u32* positions = this->step.to.positions + (this->row * this->step.length);
    for_each([&](u32 rank, Item item) { keys[rank] = item.key, positions[rank] = item.position; });
  }
};

// Sorts a whole row in shared memory. Each block holds `run` keys, a multiple of 512. The padding comes last and
// stays last, since the sort is stable.
template <class Problem>
struct SortInBlock : RadixKernel<Problem> {
  using Base = RadixKernel<Problem>;
  using Item = typename Base::Item;
  int run_length = static_cast<int>(this->step.run);
  Item* tile = reinterpret_cast<Item*>(dynamic_shared());

  // `exchange(shift, digit_run)` returns where this block's items lie once the whole row is sorted by that digit.
  template <class Exchange>
  KILN_INLINE void sort(Exchange exchange) {
    const int held = run_length / 256;
    Item items[Base::kOwn];
    wait_for_previous_kernel();
    this->load_tile(this->begin, items, held);
    const Item* sorted = nullptr;
#pragma unroll 1
    for (int shift = 0;; shift += 8) {
      sorted = exchange(shift, Base::sort_tile(items, held, shift, tile));
      if (shift + 8 == 8 * Base::kPasses) break;
#pragma unroll
      for (int i = 0; i < Base::kOwn; ++i) {
        if (i < held) items[i] = sorted[place_in_tile(i, held)];
      }
    }
#pragma unroll 2
    for (int place = threadIdx.x; place < run_length; place += 256)
      this->put(this->row, (this->part * run_length) + place, sorted[place]);
  }

  KILN_INLINE void run() {
    sort([&](int, auto) {
      __syncthreads();
      return tile;
    });
  }
};

#if __CUDA_ARCH__ == 900
// The same over up to eight blocks, which send each other their counts and then their items.
template <class Problem>
struct SortInCluster : SortInBlock<Problem> {
  using Item = typename SortInBlock<Problem>::Item;

  KILN_INLINE void run() {
    // A block may be one pass ahead of another, so counts have two places.
    __shared__ u32 counts[2][8][256];
    __shared__ u32 shifts[256];
    __shared__ Barrier counted[2];
    __shared__ Barrier delivered;
    const int parts = this->parts;
    const int run = this->run_length;
    Item* arrived = this->tile + run;
    if (threadIdx.x == 0) {
      counted[0].initialize(1), counted[1].initialize(1), delivered.initialize(1);
      Barrier::publish_initialization();
    }
    __syncthreads();
    arrive_in_cluster();
    this->sort([&](int shift, auto digit_run) {
      const int turn = shift / 8 % 2;
      if (shift == 0) wait_in_cluster();
      if (threadIdx.x == 0)
        counted[turn].arrive_expecting(parts * 256 * 4), delivered.arrive_expecting(run * sizeof(Item));
      for (int other = 0; other < parts; ++other)
        counted[turn].send(other, &counts[turn][this->part][threadIdx.x], digit_run.count);
      counted[turn].wait(shift / 16 % 2);
      u32 total = 0;
      u32 earlier = 0;
      for (int other = 0; other < parts; total += counts[turn][other++][threadIdx.x]) {
        if (other == this->part) earlier = total;
      }
      shifts[threadIdx.x] = sum_before_thread(total, total) + earlier - digit_run.first;
      __syncthreads();
      // Ranks are small enough for a multiplication to divide them exactly.
      const u32 reciprocal = (0xffffffffU / run) + 1;
#pragma unroll 2
      for (int place = threadIdx.x; place < run; place += 256) {
        const Item item = this->tile[place];
        const u32 rank = shifts[item.key >> shift & 255] + place;
        const u32 owner = __umulhi(rank, reciprocal);
        delivered.send(owner, arrived + (rank - (owner * run)), item);
      }
      delivered.wait(turn);
      return arrived;
    });
  }
};
#endif

}  // namespace kiln
