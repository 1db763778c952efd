// What all sort kernels share, and the ones that compare keys. All are stable, and blocks have 256 threads.
namespace kiln {

// Positions break ties, which makes any sort by comparison stable.
template <class Key>
struct alignas(2 * sizeof(Key)) RankedKey {
  Key key;
  u32 position;

  static KILN_INLINE RankedKey last() { return {~Key{0}, ~0U}; }
  KILN_INLINE bool operator<(const RankedKey& other) const {
    if constexpr (sizeof(Key) == 4) {
      return (u64{key} << 32 | position) < (u64{other.key} << 32 | other.position);
    } else {
      return (key < other.key) | ((key == other.key) & (position < other.position));
    }
  }
  KILN_INLINE RankedKey from_lane_xor(int mask) const {
    return {__shfl_xor_sync(kWholeWarp, key, mask), __shfl_xor_sync(kWholeWarp, position, mask)};
  }
};

// Keys with the positions that they came from, row after row.
template <class Key>
struct Items {
  Key* keys;
  u32* positions;
};

// One launch's part in a sort. It follows the Problem's own arguments.
template <class Key, class Element>
struct SortStep {
  i64 rows;
  i64 length;       // Of a row of the source.
  i64 count;        // How many of each row are wanted.
  Items<Key> from;  // If null, the Problem's elements.
  Items<Key> to;    // If null, the results.
  Element* values;  // Each result is null if nothing reads it.
  i64* positions;
  i64 run;    // The length of the part of a row that one block takes.
  i64 parts;  // Blocks for each row.
  i64 pass;
  u32* counts;   // [row][part][256]
  u32* totals;   // [row][pass][256]
  u32* tickets;  // [pass]
};

template <class Problem>
struct SortKernel {
  using Element = typename Problem::Element;
  using Key = Either<sizeof(Element) == 8, u64, u32>;
  using Item = RankedKey<Key>;
  const i64* args;
  u32 block = blockIdx.x;
  const SortStep<Key, Element>& step = *reinterpret_cast<const SortStep<Key, Element>*>(args + Problem::kArguments);
  int length = static_cast<int>(step.length);

  // Loads the items at `index_of(0)` and so on, all at once. Those from `end` on sort last.
  template <int kCount, class Index>
  KILN_INLINE void load(int row, int end, Item (&items)[kCount], Index index_of) const {
    if (step.from.keys != nullptr) {
      const Key* keys = step.from.keys + (row * step.length);
      const u32* positions = step.from.positions + (row * step.length);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int index = op::min(index_of(i), length - 1);
        items[i] = {keys[index], positions[index]};
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        Wide<Element> value{};
        Problem::element(args, row, op::min(index_of(i), length - 1), value);
        items[i] = {sort_key<Element, Problem::kDescending>(value), static_cast<u32>(index_of(i))};
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) items[i] = index_of(i) < end ? items[i] : Item::last();
  }

  KILN_INLINE void put(int row, int rank, Item item) const {
    if (rank >= step.count) return;
    const i64 place = (row * step.count) + rank;
    if (step.to.keys != nullptr) {
      step.to.keys[place] = item.key;
      step.to.positions[place] = item.position;
      return;
    }
    if (step.positions != nullptr) step.positions[place] = item.position;
    if (step.values == nullptr) return;
    Element value = from_sort_key<Element, Problem::kDescending>(static_cast<Bits<Element>>(item.key));
    // Keys keep neither the sign of a zero nor the bits of a NaN.
    if (auto exact = widen(value); kIsFloat<Wide<Element>> && !(exact < 0 || exact > 0)) {
      Problem::element(args, row, item.position, exact);
      value = narrow<Element>(exact);
    }
    step.values[place] = value;
  }
};

// For little work in all, where the time of one step counts most: a key's rank is the number of keys before it.
template <class Problem>
struct CountRanks : SortKernel<Problem> {
  using Item = typename SortKernel<Problem>::Item;
  static constexpr int kRanked = 16;  // By each block.

  KILN_INLINE void run() {
    __shared__ int ranks[kRanked];
    const int length = this->length;
    const int row = blockIdx.x / static_cast<int>(this->step.parts);
    const int first = blockIdx.x % static_cast<int>(this->step.parts) * kRanked;
    if (threadIdx.x < kRanked) ranks[threadIdx.x] = 0;
    __syncthreads();
    wait_for_previous_kernel();
    Item own[kRanked];
    Item written[1];
    int before[kRanked] = {};
    this->load(row, length, own, [&](int i) { return first + i; });
    this->load(row, length, written, [&](int) { return first + static_cast<int>(threadIdx.x % kRanked); });
    for (int start = threadIdx.x; start < length; start += 4 * 256) {
      Item others[4];
      this->load(row, length, others, [&](int i) { return start + (i * 256); });
#pragma unroll
      for (int i = 0; i < 4 * kRanked; ++i) before[i % kRanked] += others[i / kRanked] < own[i % kRanked];
    }
    // Each exchange halves the counts that a lane holds, until lane i has the warp's count for key i / 2.
#pragma unroll
    for (int held = kRanked / 2; held > 0; held /= 2) {
      const bool upper = (threadIdx.x & (2 * held)) != 0;
#pragma unroll
      for (int i = 0; i < held; ++i) {
        before[i] = (upper ? before[i + held] : before[i]) +
                    __shfl_xor_sync(kWholeWarp, upper ? before[i] : before[i + held], 2 * held);
      }
    }
    if (before[0] != 0) atomicAdd(ranks + (threadIdx.x % 32 / 2), before[0]);
    __syncthreads();
    if (threadIdx.x < kRanked && first + static_cast<int>(threadIdx.x) < length)
      this->put(row, ranks[threadIdx.x], written[0]);
  }
};

// For the first few keys of many rows: a warp takes its row's least key again and again. Each lane knows the least of
// its own share, so only the share that gave the last one is searched anew.
template <class Problem>
struct TakeLeast : SortKernel<Problem> {
  using Item = typename SortKernel<Problem>::Item;

  static KILN_INLINE Item least_in_warp(Item item) {
#pragma unroll
    for (int mask = 16; mask > 0; mask /= 2) {
      const Item other = item.from_lane_xor(mask);
      item = other < item ? other : item;
    }
    return item;
  }

  KILN_INLINE void run() {
    const int length = this->length;
    const int row = (blockIdx.x * 8) + (threadIdx.x / 32);
    const int lane = threadIdx.x % 32;
    wait_for_previous_kernel();
    if (row >= this->step.rows) return;
    Item own = Item::last();
    for (int start = lane; start < length; start += 8 * 32) {
      Item items[8];
      this->load(row, length, items, [&](int i) { return start + (i * 32); });
#pragma unroll
      for (const Item& item : items) own = item < own ? item : own;
    }
    // Lane i keeps the i-th, so that they are written together.
    Item kept = own;
    for (int rank = 0;; ++rank) {
      const Item least = least_in_warp(own);
      if (lane == rank) kept = least;
      if (rank + 1 == this->step.count) break;
      const int giver = least.position % 32;
      Item next = Item::last();
      for (int start = giver + (32 * lane); start < length; start += 2 * 1024) {
        Item items[2];
        this->load(row, length, items, [&](int i) { return start + (i * 1024); });
#pragma unroll
        for (const Item& item : items) next = least < item && item < next ? item : next;
      }
      next = least_in_warp(next);
      if (lane == giver) own = next;
    }
    this->put(row, lane, kept);
  }
};

// A bitonic network sorts rows of up to 2048 keys, padded to `run`, a power of two. A thread holds eight neighbours.
template <class Problem>
struct SortShortRows : SortKernel<Problem> {
  using Item = typename SortKernel<Problem>::Item;
  static constexpr int kOwn = 8;
  Item items[kOwn];

  // Orders the items whose numbers differ by the bits of `kMask`.
  template <int kMask>
  KILN_INLINE void order_own() {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if ((i ^ kMask) < i) continue;
      const Item low = items[i];
      const Item high = items[i ^ kMask];
      const bool swap = high < low;
      items[i] = swap ? high : low;
      items[i ^ kMask] = swap ? low : high;
    }
  }

  // Orders them against those of the thread whose number differs by `mask`, in reverse with `kMirror` 7.
  template <int kMirror>
  KILN_INLINE void order_across(int mask, Item* shared) {
    Item others[kOwn];
    if (mask < 32) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) others[i] = items[i ^ kMirror].from_lane_xor(mask);
    } else {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) shared[(i * 256) + threadIdx.x] = items[i ^ kMirror];
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kOwn; ++i) others[i] = shared[(i * 256) + (threadIdx.x ^ mask)];
      __syncthreads();
    }
    const bool keeps_low = threadIdx.x < (threadIdx.x ^ mask);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) items[i] = (others[i] < items[i]) == keeps_low ? others[i] : items[i];
  }

  KILN_INLINE void run() {
    __shared__ Item shared[256 * (kOwn + 1)];
    const int members = static_cast<int>(this->step.run) / kOwn;
    const int member = threadIdx.x & (members - 1);
    const int row = (blockIdx.x * (256 / members)) + (threadIdx.x / members);
    const int last_row = static_cast<int>(this->step.rows) - 1;
    wait_for_previous_kernel();
    this->load(op::min(row, last_row), this->length, items, [&](int i) { return (i * members) + member; });
    order_own<1>(), order_own<3>(), order_own<1>(), order_own<7>(), order_own<2>(), order_own<1>();
    for (int size = 2; size <= members; size *= 2) {
      order_across<kOwn - 1>(size - 1, shared);
      for (int mask = size / 4; mask > 0; mask /= 2) order_across<0>(mask, shared);
      order_own<4>(), order_own<2>(), order_own<1>();
    }
    // Neighbouring threads write neighbouring items.
#pragma unroll
    for (int i = 0; i < kOwn; ++i) shared[(threadIdx.x * (kOwn + 1)) + i] = items[i];
    __syncthreads();
    const int shift = 31 - __clz(members * kOwn);
#pragma unroll 2
    for (int place = threadIdx.x; place < 256 * kOwn; place += 256) {
      const int its_row = (blockIdx.x * (256 / members)) + (place >> shift);
      if (its_row <= last_row) this->put(its_row, place & ((1 << shift) - 1), shared[place + (place / kOwn)]);
    }
  }
};

}  // namespace kiln
