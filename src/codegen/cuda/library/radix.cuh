// Sorting and selection of long rows, a byte of the key at a time. It follows sort.cuh. Thread d looks after digit d.
namespace kiln {

KILN_INLINE u32 sum_through_lane(u32 value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (static_cast<int>(threadIdx.x % 32) >= distance) value += earlier;
  }
  return value;
}

// The sum of the values of the threads before this one, and of them all.
KILN_INLINE u32 sum_before_thread(u32 value, u32& total) {
  __shared__ u32 warp_totals[8];
  const u32 through = sum_through_lane(value);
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

// A kernel whose blocks each take one part of one row.
template <class Problem>
struct RadixKernel : SortKernel<Problem> {
  using Key = typename SortKernel<Problem>::Key;
  static constexpr int kPasses = sizeof(typename Problem::Element);
  static constexpr int kOwn = 8;
  int parts = static_cast<int>(this->step.parts);
  int row = blockIdx.x / parts;
  int part = blockIdx.x % parts;
  int begin = static_cast<int>(op::min(part * this->step.run, this->step.length));
  int end = static_cast<int>(op::min(begin + this->step.run, this->step.length));

  KILN_INLINE u32* counts_of(int which) const { return this->step.counts + ((i64{row} * parts + which) * 256); }
  KILN_INLINE u32* totals_of(int pass) const { return this->step.totals + ((i64{row} * kPasses + pass) * 256); }

  // A warp holds a stretch of the tile, with neighbouring keys in neighbouring lanes.
  static KILN_INLINE int place_in_tile(int i) { return (threadIdx.x / 32 * 32 * kOwn) + (i * 32) + (threadIdx.x % 32); }

  KILN_INLINE void load_tile(int start, Key (&keys)[kOwn]) const {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) keys[i] = this->key_at(row, op::min(start + place_in_tile(i), end - 1));
  }

  // How many of this part's keys `digit_of` gives this thread's digit. It may give 256 and more for none.
  template <class Digit>
  KILN_INLINE u32 count_digit(Digit digit_of) const {
    __shared__ u32 histogram[256];
    histogram[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 2
    for (int start = begin; start < end; start += 256 * kOwn) {
      Key keys[kOwn];
      load_tile(start, keys);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (start + place_in_tile(i) >= end) continue;
        const Key digit = digit_of(keys[i]);
        if (digit < 256) atomicAdd(&histogram[digit], 1U);
      }
    }
    __syncthreads();
    return histogram[threadIdx.x];
  }
};

template <class Problem>
struct CountDigits : RadixKernel<Problem> {
  KILN_INLINE void run() {
    const int shift = 8 * static_cast<int>(this->step.pass);
    wait_for_previous_kernel();
    this->counts_of(this->part)[threadIdx.x] = this->count_digit([&](auto key) { return key >> shift & 255; });
  }
};

// Turns each digit's counts into sums over the parts before, and its total. A block takes eight digits of a row.
template <class Problem>
struct SumCounts : SortKernel<Problem> {
  KILN_INLINE void run() {
    __shared__ u32 stretch_totals[32][8];
    const auto& step = this->step;
    const int parts = static_cast<int>(step.parts);
    const i64 row = blockIdx.x / 32;
    const int digit = (blockIdx.x % 32 * 8) + (threadIdx.x % 8);
    const int stretch = threadIdx.x / 8;
    const int each = (parts + 31) / 32;
    const int last = op::min((stretch + 1) * each, parts);
    u32* counts = step.counts + (row * parts * 256) + digit;
    wait_for_previous_kernel();
    u32 sum = 0;
#pragma unroll 8
    for (int part = stretch * each; part < last; ++part) sum += counts[part * 256];
    stretch_totals[stretch][threadIdx.x % 8] = sum;
    __syncthreads();
    u32 before = 0;
    for (int earlier = 0; earlier < stretch; ++earlier) before += stretch_totals[earlier][threadIdx.x % 8];
    for (int part = stretch * each; part < last; ++part) {
      const u32 own = counts[part * 256];
      counts[part * 256] = before;
      before += own;
    }
    if (stretch == 31) step.totals[(row * sizeof(typename Problem::Element) * 256) + digit] = before;
  }
};

// Finds where each of a tile's keys goes when the tile is sorted by one digit. A warp holds a stretch of the tile,
// with neighbouring keys in neighbouring lanes, and each thread `held` of them.
template <int kOwn>
struct TileRanks {
  u32 places[kOwn];
  u32 count;  // Of this thread's digit.
  u32 first;  // Where that digit starts.

  // The lanes that hold this digit too.
  static KILN_INLINE u32 peers_of(u32 digit) {
    u32 peers = kWholeWarp;
#pragma unroll
    for (int bit = 0; bit < 8; ++bit) {
      const bool set = (digit >> bit & 1) != 0;
      const u32 votes = __ballot_sync(kWholeWarp, set);
      peers &= set ? votes : ~votes;
    }
    return peers;
  }

  template <class Key>
  KILN_INLINE TileRanks(const Key (&keys)[kOwn], int held, int shift) {
    __shared__ u32 warp_counts[8][256];
    u32* own_counts = warp_counts[threadIdx.x / 32];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) own_counts[(i * 32) + (threadIdx.x % 32)] = 0;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (i >= held) break;
      const u32 digit = keys[i] >> shift & 255;
      const u32 peers = peers_of(digit);
      const u32 earlier = __popc(peers & ((1U << threadIdx.x % 32) - 1));
      u32 before = 0;
      if (earlier == 0) before = atomicAdd(own_counts + digit, static_cast<u32>(__popc(peers)));
      places[i] = __shfl_sync(kWholeWarp, before, __ffs(peers) - 1) + earlier;
    }
    __syncthreads();
    u32 counts[8];
    count = 0;
#pragma unroll
    for (int warp = 0; warp < 8; ++warp) count += counts[warp] = warp_counts[warp][threadIdx.x];
    u32 next = 0;
    next = first = sum_before_thread(count, next);
#pragma unroll
    for (int warp = 0; warp < 8; next += counts[warp++]) warp_counts[warp][threadIdx.x] = next;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (i < held) places[i] += own_counts[keys[i] >> shift & 255];
    }
  }
};

// Moves each key to its place by one digit. A tile is sorted in shared memory first, so that writes come in runs.
template <class Problem>
struct MoveByDigit : RadixKernel<Problem> {
  using Base = RadixKernel<Problem>;
  using Key = typename Base::Key;
  static constexpr int kOwn = Base::kOwn;

  KILN_INLINE void run() {
    __shared__ u32 shifts[256];
    __shared__ RankedKey<Key> tile[256 * kOwn];
    const int shift = 8 * static_cast<int>(this->step.pass);
    const int end = this->end;
    wait_for_previous_kernel();
    u32 unused = 0;
    u32 next = this->counts_of(this->part)[threadIdx.x];
    next += sum_before_thread(this->totals_of(0)[threadIdx.x], unused);
    for (int start = this->begin; start < end; start += 256 * kOwn) {
      Key keys[kOwn];
      u32 positions[kOwn];
      this->load_tile(start, keys);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const int index = start + Base::place_in_tile(i);
        positions[i] = this->position_at(this->row, op::min(index, end - 1));
        if (index >= end) keys[i] = ~Key{0};
      }
      const TileRanks<kOwn> ranks(keys, kOwn, shift);
      shifts[threadIdx.x] = next - ranks.first;
      next += ranks.count;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) tile[ranks.places[i]] = {keys[i], positions[i]};
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const int place = (i * 256) + threadIdx.x;
        const auto [key, position] = tile[place];
        if (start + place < end) this->put(this->row, shifts[key >> shift & 255] + place, key, position);
      }
    }
  }
};

// Sorts a whole row in the shared memory of one block or cluster. Each block holds `run` keys, a multiple of 256.
template <class Problem, int kMostBlocks>
struct SortInCluster : RadixKernel<Problem> {
  using Key = typename RadixKernel<Problem>::Key;
  using Item = RankedKey<Key>;
  using Team = Cluster<kMostBlocks>;
  static constexpr int kOwn = sizeof(Key) == 4 ? 16 : 12;

  KILN_INLINE void run() {
    __shared__ u32 counts[kMostBlocks][256];
    __shared__ u32 shifts[256];
    const int run = static_cast<int>(this->step.run);
    const int held = run / 256;
    const int parts = this->parts;
    const int first_own = (threadIdx.x / 32 * 32 * held) + (threadIdx.x % 32);
    auto* tile = reinterpret_cast<Item*>(dynamic_shared());
    Item* arrived = kMostBlocks > 1 ? tile + run : tile;
    Key keys[kOwn];
    u32 positions[kOwn];
    Team::arrive();
    wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      // The padding comes last and stays last, since the sort is stable.
      const int index = (this->part * run) + first_own + (32 * i);
      const bool inside = i < held && index < this->length;
      keys[i] = inside ? this->key_at(this->row, index) : ~Key{0};
      positions[i] = inside ? this->position_at(this->row, index) : 0;
    }
    Team::wait();
#pragma unroll 1
    for (int shift = 0; shift < 8 * this->kPasses; shift += 8) {
      const TileRanks<kOwn> ranks(keys, held, shift);
      if constexpr (kMostBlocks > 1) {
        for (int other = 0; other < parts; ++other)
          *Team::in_block(&counts[this->part][threadIdx.x], other) = ranks.count;
        Team::arrive();
      }
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (i < held) tile[ranks.places[i]] = {keys[i], positions[i]};
      }
      if constexpr (kMostBlocks > 1) {
        Team::wait();
        u32 total = 0;
        u32 earlier = 0;
        for (int other = 0; other < parts; total += counts[other++][threadIdx.x]) {
          if (other == this->part) earlier = total;
        }
        shifts[threadIdx.x] = sum_before_thread(total, total) + earlier - ranks.first;
        __syncthreads();
        // Places are small enough for a multiplication to divide them exactly.
        const u32 reciprocal = (0xffffffffU / run) + 1;
#pragma unroll 4
        for (int place = threadIdx.x; place < run; place += 256) {
          const Item item = tile[place];
          const u32 rank = shifts[item.key >> shift & 255] + place;
          const u32 owner = __umulhi(rank, reciprocal);
          *Team::in_block(arrived + (rank - (owner * run)), owner) = item;
        }
        Team::arrive();
      }
      Team::wait();
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (i < held)
          keys[i] = arrived[first_own + (32 * i)].key, positions[i] = arrived[first_own + (32 * i)].position;
      }
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (i < held) this->put(this->row, (this->part * run) + first_own + (32 * i), keys[i], positions[i]);
    }
  }
};

// Finds a row's count-th key from the top byte down, then writes the keys up to it in their own order. A row in one
// part does all passes in one launch. Otherwise pass -1 clears the totals, and each later pass is a launch.
template <class Problem>
struct SelectKeys : RadixKernel<Problem> {
  using Base = RadixKernel<Problem>;
  using Key = typename Base::Key;
  static constexpr int kPasses = Base::kPasses;
  static constexpr int kOwn = Base::kOwn;
  Key prefix = 0;                                   // The digits found so far.
  u32 wanted = static_cast<u32>(this->step.count);  // How many keys that start so are taken.

  KILN_INLINE void choose_digit(u32 total) {
    __shared__ u32 chosen[2];
    u32 unused = 0;
    const u32 before = sum_before_thread(total, unused);
    if (before < wanted && wanted <= before + total) chosen[0] = threadIdx.x, chosen[1] = wanted - before;
    __syncthreads();
    prefix = prefix << 8 | chosen[0];
    wanted = chosen[1];
  }

  KILN_INLINE u32 count_pass(int pass, u32& smaller) const {
    const int shift = 8 * (kPasses - 1 - pass);
    return this->count_digit([&](Key key) {
      smaller += key >> shift < prefix << 8;
      return (key >> shift) ^ (prefix << 8);
    });
  }

  KILN_INLINE void gather(u32 smaller, u32 equal) const {
    __shared__ u32 warp_totals[2][8];
    for (int start = this->begin, tile = 0; start < this->end; start += 256 * kOwn, tile ^= 1) {
      Key keys[kOwn];
      this->load_tile(start, keys);
      // The smaller keys are counted in the low half, and the equal ones in the high half.
      u32 before[kOwn];
      u32 counted = 0;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const bool inside = start + Base::place_in_tile(i) < this->end;
        const u32 less = __ballot_sync(kWholeWarp, inside && keys[i] < prefix);
        const u32 same = __ballot_sync(kWholeWarp, inside && keys[i] == prefix);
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
      for (int i = 0; i < kOwn; ++i) {
        const int index = start + Base::place_in_tile(i);
        const u32 ties = equal + ((ahead + before[i]) >> 16);
        if (index >= this->end || keys[i] > prefix || (keys[i] == prefix && ties >= wanted)) continue;
        this->put(this->row, smaller + ((ahead + before[i]) & 0xffff) + op::min(ties, wanted), keys[i], index);
      }
      smaller += total & 0xffff;
      equal += total >> 16;
    }
  }

  KILN_INLINE void run() {
    const int pass = static_cast<int>(this->step.pass);
    const bool alone = this->parts == 1;
    // After the last pass, counts[d] is the number of a part's keys below digit d, and `through` those up to 255.
    const auto through = [&](int which) {
      return this->step.counts + (this->step.rows * this->parts * 256) + (i64{this->row} * this->parts) + which;
    };
    wait_for_previous_kernel();
    if (pass < 0) {
      for (int i = 0; i < kPasses && this->part == 0; ++i) this->totals_of(i)[threadIdx.x] = 0;
      return;
    }
    u32 smaller = 0;
    for (int i = 0; i < kPasses && i <= pass; ++i) {
      const bool counts = alone || i == pass;
      smaller = 0;
      const u32 count = counts ? count_pass(i, smaller) : this->totals_of(i)[threadIdx.x];
      if (alone || i < pass) {
        choose_digit(count);
        continue;
      }
      if (count != 0) atomicAdd(this->totals_of(i) + threadIdx.x, count);
      if (i + 1 < kPasses) return;
      u32 below = 0;
      u32 matching = 0;
      sum_before_thread(smaller, below);
      this->counts_of(this->part)[threadIdx.x] = below + sum_before_thread(count, matching);
      if (threadIdx.x == 0) *through(this->part) = below + matching;
      return;
    }
    const int digit = prefix & 255;
    u32 up_to = smaller = 0;
    for (int earlier = threadIdx.x; earlier < this->part; earlier += 256) {
      smaller += this->counts_of(earlier)[digit];
      up_to += digit == 255 ? *through(earlier) : this->counts_of(earlier)[digit + 1];
    }
    if (!alone) {
      sum_before_thread(smaller, smaller);
      sum_before_thread(up_to, up_to);
    }
    gather(smaller, up_to - smaller);
  }
};

}  // namespace kiln
