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
  int row = this->block / parts;
  int part = this->block % parts;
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

  // Counts this part's keys in `kSets` sets of digits, and gives those of this thread's digit.
  // `digit_of(key, set, inside)` may give 256 and more for none.
  template <int kSets, class Digit>
  KILN_INLINE void count_digits(u32 (&counts)[kSets], Digit digit_of) const {
    __shared__ u32 histograms[kSets][256];
    for (auto& histogram : histograms) histogram[threadIdx.x] = 0;
    __syncthreads();
    for (int start = begin; start < end; start += kTile) {
      Item items[kOwn];
      load_tile(start, items);
      const int left = end - start - place_in_tile(0, kOwn);
#pragma unroll
      for (int i = 0; i < kOwn * kSets; ++i) {
        const bool inside = 32 * (i / kSets) < left;
        const Key digit = digit_of(items[i / kSets].key, i % kSets, inside);
        if (inside && digit < 256) atomicAdd(&histograms[i % kSets][digit], 1U);
      }
    }
    __syncthreads();
#pragma unroll
    for (int set = 0; set < kSets; ++set) counts[set] = histograms[set][threadIdx.x];
  }

  struct DigitRun {
    u32 first;
    u32 count;
  };

  // Writes the items to `tile` in the order of one digit, and says where those with this thread's digit lie.
  // `held` is even, which lets two items at a time overlap their waits. `counted` gets the count as soon as it is
  // known.
  template <class Counted>
  static KILN_INLINE DigitRun sort_tile(const Item (&items)[kOwn], int held, int shift, Item* tile, Counted counted) {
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
    counted(run.count);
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

// Pass -1 clears the totals and the tickets. Pass 0 counts the digits of all passes, and clears the tiles' counts.
template <class Problem>
struct CountDigits : RadixKernel<Problem> {
  static constexpr int kPasses = RadixKernel<Problem>::kPasses;

  KILN_INLINE void run() {
    const auto& step = this->step;
    wait_for_previous_kernel();
    if (step.pass < 0) {
      for (int pass = 0; pass < kPasses; ++pass) this->totals_of(pass)[threadIdx.x] = 0;
      if (threadIdx.x < kPasses) step.tickets[threadIdx.x] = 0;
      return;
    }
    // Here `count` is that of the tiles.
    for (i64 tile = blockIdx.x; tile < step.count; tile += gridDim.x) step.counts[(tile * 256) + threadIdx.x] = 0;
    u32 counts[kPasses];
    this->count_digits(counts, [](auto key, int pass, bool) { return key >> (8 * pass) & 255; });
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (counts[pass] != 0) atomicAdd(this->totals_of(pass) + threadIdx.x, counts[pass]);
    }
  }
};

// Moves each key to its place by one digit. A tile is sorted in shared memory first, so that writes come in runs.
// Tiles tell the later ones their counts as they go. A block draws its tile, so that those it waits for are running.
template <class Problem>
struct MoveTile : RadixKernel<Problem> {
  using Base = RadixKernel<Problem>;
  using Item = typename Base::Item;
  // The last tile of a group speaks for all of it, first with the group's count and then with that of all so far.
  static constexpr int kGroup = 16;
  // These top bits of a count go on rising from pass to pass, so nothing is cleared between.
  enum State : u8 { kUnknown, kOwnGroup, kFinal };
  int pass = static_cast<int>(this->step.pass);
  bool ends_group = this->part % kGroup == kGroup - 1;

  KILN_INLINE u32 mark(State state) const { return (2U * pass + state) << 30; }
  KILN_INLINE volatile u32& told_by(int tile) const { return this->counts_of(tile)[threadIdx.x]; }
  KILN_INLINE void tell(u32 count, State state) const { told_by(this->part) = (count << 2 >> 2) + mark(state); }

  // Adds up what the tiles `last`, `last - kStride` and so on down to `first` tell.
  template <int kStride>
  KILN_INLINE u32 look_back(int last, int first) const {
    constexpr int kAtOnce = 8;
    u32 sum = 0;
    while (last >= first) {
      u32 told[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        told[i] = last - (i * kStride) >= first ? told_by(last - (i * kStride)) - mark(kUnknown) : 0;
#pragma unroll
      for (const u32 count : told) {
        if (count >> 30 == kUnknown || last < first) break;
        sum += count << 2 >> 2;
        last = kStride > 1 && count >> 30 == kFinal ? -1 : last - kStride;
      }
    }
    return sum;
  }

  KILN_INLINE u32 count_in_earlier_tiles(u32 own) const {
    const int first_of_group = this->part & -kGroup;
    const u32 in_group = look_back<1>(this->part - 1, first_of_group);
    if (ends_group) tell(in_group + own, kOwnGroup);
    const u32 earlier = in_group + look_back<kGroup>(first_of_group - 1, 0);
    if (ends_group) tell(earlier + own, kFinal);
    return earlier;
  }

  KILN_INLINE void run() {
    __shared__ u32 shifts[256];
    auto* tile = reinterpret_cast<Item*>(dynamic_shared());
    const int shift = 8 * pass;
    const int size = this->end - this->begin;
    const int held = (size + 511) / 512 * 2;
    wait_for_previous_kernel();
    Item items[Base::kOwn];
    u32 total = this->totals_of(pass)[threadIdx.x];
    this->load_tile(this->begin, items, held);
    const u32 with_lower_digit = sum_before_thread(total, total);
    const auto own = Base::sort_tile(items, held, shift, tile, [&](u32 count) {
      if (!ends_group) tell(count, kFinal);
    });
    const u32 earlier = count_in_earlier_tiles(own.count);
    shifts[threadIdx.x] = with_lower_digit + earlier - own.first;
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

template <class Problem>
struct MoveByDigit : SortKernel<Problem> {
  KILN_INLINE void run() {
    __shared__ u32 ticket;
    // The tickets were cleared at least two kernels ago.
    if (threadIdx.x == 0) ticket = atomicAdd(this->step.tickets + this->step.pass, 1U);
    __syncthreads();
    MoveTile<Problem>{{{this->args, ticket}}}.run();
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

  int held = run_length / 256;
  Item items[Base::kOwn];

  KILN_INLINE void load_row() {
    wait_for_previous_kernel();
    this->load_tile(this->begin, items, held);
  }

  // `exchange(shift, digit_run)` returns where this block's items lie once the whole row is sorted by that digit.
  template <class Exchange>
  KILN_INLINE const Item* sort(int first_digit, int digits, Exchange exchange) {
    const Item* sorted = nullptr;
#pragma unroll 1
    for (int shift = 8 * first_digit; shift < 8 * digits; shift += 8) {
      sorted = exchange(shift, Base::sort_tile(items, held, shift, tile, [](u32) {}));
#pragma unroll
      for (int i = 0; i < Base::kOwn; ++i) {
        if (i < held) items[i] = sorted[place_in_tile(i, held)];
      }
    }
    return sorted;
  }

  KILN_INLINE void put_row(const Item* sorted) const {
#pragma unroll 2
    for (int place = threadIdx.x; place < run_length; place += 256)
      this->put(this->row, (this->part * run_length) + place, sorted[place]);
  }

  // Integers seldom use all their digits.
  KILN_INLINE int digits_that_differ() const {
    if constexpr (Base::kPasses < 4 || kSame<typename Problem::Element, f32>) return Base::kPasses;
    Item first[1];
    this->load(this->row, this->end, first, [](int) { return 0; });
    typename Base::Key difference = 0;
#pragma unroll
    for (int i = 0; i < Base::kOwn; ++i)
      difference |= i < held && place_in_tile(i, held) < this->end ? items[i].key ^ first[0].key : 0;
    int digits = Base::kPasses;
    while (digits > 1 && !__syncthreads_or(difference >> (8 * digits - 8) != 0)) --digits;
    return digits;
  }

  KILN_INLINE bool is_in_order() const {
    bool descends = false;
    for (int place = threadIdx.x + 1; place < this->end; place += 256)
      descends |= tile[place].key < tile[place - 1].key;
    return !__syncthreads_or(descends);
  }

  KILN_INLINE void run() {
    // So many leading digits nearly always tell a row's keys apart.
    constexpr int kTelling = 5;
    load_row();
    const int digits = digits_that_differ();
#pragma unroll 1
    for (int first = op::max(digits - kTelling, 0);; first = 0) {
      sort(first, digits, [&](int, auto) {
        __syncthreads();
        return tile;
      });
      if (first == 0 || is_in_order()) return put_row(tile);
    }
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
    this->load_row();
    this->put_row(this->sort(0, this->kPasses, [&](int shift, auto digit_run) {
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
    }));
  }
};
#endif

}  // namespace kiln
