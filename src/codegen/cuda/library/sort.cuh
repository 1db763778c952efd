// Stable sorting of rows that fit in shared memory, and what all sort kernels share. Blocks have 256 threads.
namespace kiln {

// Keys with the positions that they came from, row after row.
template <class Key>
struct Items {
  Key* keys;
  u32* positions;
};

// One launch's part in a sort. It follows the Problem's own arguments.
template <class Key>
struct SortStep {
  i64 rows;
  i64 length;       // Of a row of the source.
  i64 count;        // How many of each row are wanted.
  Items<Key> from;  // If null, the Problem's elements.
  Items<Key> to;    // If null, the result.
  i64* result;
  i64 run;    // The length of the part of a row that one block takes.
  i64 parts;  // Blocks for each row.
  i64 pass;
  u32* counts;  // [row][part][256]
  u32* totals;  // [row][pass][256]
};

template <class Problem>
struct SortKernel {
  using Element = typename Problem::Element;
  using Key = Either<sizeof(Element) == 8, u64, u32>;
  const i64* args;
  const SortStep<Key>& step = *reinterpret_cast<const SortStep<Key>*>(args + Problem::kArguments);
  int length = static_cast<int>(step.length);

  KILN_INLINE Key key_at(int row, int index) const {
    if (step.from.keys != nullptr) return step.from.keys[(row * step.length) + index];
    Wide<Element> value{};
    Problem::element(args, row, index, value);
    return sort_key<Element, Problem::kDescending>(value);
  }

  KILN_INLINE u32 position_at(int row, int index) const {
    return step.from.keys != nullptr ? step.from.positions[(row * step.length) + index] : index;
  }

  KILN_INLINE void put(int row, int rank, Key key, u32 position) const {
    if (rank >= step.count) return;
    const i64 place = (row * step.count) + rank;
    if (step.to.keys == nullptr) {
      step.result[place] = position;
    } else {
      step.to.keys[place] = key;
      step.to.positions[place] = position;
    }
  }
};

// Positions break ties, which makes any sorting network stable.
template <class Key>
struct alignas(2 * sizeof(Key)) RankedKey {
  Key key;
  u32 position;

  KILN_INLINE bool operator<(const RankedKey& other) const {
    if constexpr (sizeof(Key) == 4) {
      return (u64{key} << 32 | position) < (u64{other.key} << 32 | other.position);
    } else {
      return (key < other.key) | ((key == other.key) & (position < other.position));
    }
  }
};

// A bitonic network sorts rows of up to 2048 keys, padded to `run`, a power of two. A thread holds eight neighbours in
// registers.
template <class Problem>
struct SortShortRows : SortKernel<Problem> {
  using Key = typename SortKernel<Problem>::Key;
  using Item = RankedKey<Key>;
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
  KILN_INLINE void order_across(int mask, Key* keys, u32* positions) {
    Item others[kOwn];
    if (mask < 32) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const Item& sent = items[i ^ kMirror];
        others[i] = {__shfl_xor_sync(kWholeWarp, sent.key, mask), __shfl_xor_sync(kWholeWarp, sent.position, mask)};
      }
    } else {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        keys[(i * 256) + threadIdx.x] = items[i ^ kMirror].key;
        positions[(i * 256) + threadIdx.x] = items[i ^ kMirror].position;
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kOwn; ++i)
        others[i] = {keys[(i * 256) + (threadIdx.x ^ mask)], positions[(i * 256) + (threadIdx.x ^ mask)]};
      __syncthreads();
    }
    const bool keeps_low = threadIdx.x < (threadIdx.x ^ mask);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) items[i] = (others[i] < items[i]) == keeps_low ? others[i] : items[i];
  }

  KILN_INLINE void run() {
    __shared__ Key keys[256 * (kOwn + 1)];
    __shared__ u32 positions[256 * (kOwn + 1)];
    const auto& step = this->step;
    const int members = static_cast<int>(step.run) / kOwn;
    const int member = threadIdx.x & (members - 1);
    const int row = (blockIdx.x * (256 / members)) + (threadIdx.x / members);
    const int end = row < step.rows ? this->length : 0;
    wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int index = (i * members) + member;
      items[i] = index < end ? Item{this->key_at(row, index), this->position_at(row, index)} : Item{~Key{0}, ~0U};
    }
    order_own<1>(), order_own<3>(), order_own<1>(), order_own<7>(), order_own<2>(), order_own<1>();
    for (int size = 2; size <= members; size *= 2) {
      order_across<kOwn - 1>(size - 1, keys, positions);
      for (int mask = size / 4; mask > 0; mask /= 2) order_across<0>(mask, keys, positions);
      order_own<4>(), order_own<2>(), order_own<1>();
    }
    // Neighbouring threads write neighbouring items.
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      keys[(threadIdx.x * (kOwn + 1)) + i] = items[i].key;
      positions[(threadIdx.x * (kOwn + 1)) + i] = items[i].position;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int rank = (i * members) + member;
      const int place = ((threadIdx.x - member) * (kOwn + 1)) + rank + (rank / kOwn);
      if (rank < end) this->put(row, rank, keys[place], positions[place]);
    }
  }
};

}  // namespace kiln
