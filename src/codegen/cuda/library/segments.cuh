// Reduces segments of rows, such as embedding bags, whose lengths are uneven. It follows threads.cuh.
//
// A block takes a few neighbouring segments. All of its threads load their rows, evenly, into shared memory, and only
// the cheap summing from there is by segment. Chunks of rows that lie inside one long segment are reduced beforehand,
// each by a block of its own.
namespace kiln {

// `kSpacing` neighbouring threads take neighbouring vectors of one row. Where those are narrow, each takes `kRepeats`.
template <class By, class T, int kWidth, int kSpacing, int kRepeats, int kLoads, int kChunk, class Index>
struct Segments {
  using Total = Wide<T>;
  using Part = Vector<T, kWidth>;
  static constexpr int kSlots = 256 / kSpacing;
  static constexpr int kWindow = kSlots * kLoads;

  int block;
  Index count;
  int vectors;  // In a row.
  Total identity;
  Total* chunk_totals;  // Null if no segment can be long.

  int column_blocks = (vectors + (kRepeats * kSpacing) - 1) / (kRepeats * kSpacing);
  int first_vector = (block % column_blocks * kRepeats * kSpacing) + (threadIdx.x % kSpacing);
  int slot = threadIdx.x / kSpacing;
  Total totals[kRepeats * kWidth] = {};

  KILN_INLINE void start() {
#pragma unroll
    for (Total& total : totals) total = identity;
  }

  KILN_INLINE bool has_vector(int repeat) const { return first_vector + (repeat * kSpacing) < vectors; }
  KILN_INLINE int column_of(int repeat) const {
    return op::min(first_vector + (repeat * kSpacing), vectors - 1) * kWidth;
  }

  // `vector(repeat)` gives each of this thread's vectors of a row.
  template <class VectorOf>
  KILN_INLINE void add(VectorOf vector) {
#pragma unroll
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      const auto values = vector(repeat);
      Total* own = totals + (repeat * kWidth);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) own[i] = By::combine(own[i], widen(values[i]));
    }
  }

  KILN_INLINE Total* totals_of(Index chunk, int repeat) const {
    return chunk_totals + (chunk * vectors * kWidth) + column_of(repeat);
  }

  template <class Bounds, class Element>
  KILN_INLINE void reduce_chunk(Bounds bounds, Element element) {
    const Index first = Index(block / column_blocks) * kChunk;
    start();
    wait_for_previous_kernel();
    // Each warp looks for the last segment that begins at or before the chunk, 32 ways at a time.
    Index low = 0;
    Index begin = 0;
    Index end = 0;
    int found = 0;
    for (Index span = count; span > 0;) {
      const Index stride = (span + 31) / 32;
      const Index offset = threadIdx.x % 32 * stride;
      bounds(low + op::min(offset, span - 1), begin, end);
      found = op::max(31 - __clz(__ballot_sync(kWholeWarp, offset < span && begin <= first)), 0);
      low += found * stride;
      span = stride == 1 ? 0 : op::min(stride, span - (found * stride));
    }
    if (!__shfl_sync(kWholeWarp, static_cast<int>(begin <= first && first + kChunk <= end), found)) return;
#pragma unroll 8
    for (int row = 0; row < kChunk; row += kSlots)
      add([&](int repeat) { return element(first + row + slot, column_of(repeat)); });
    combine_threads<By>(totals, kSpacing, kSlots);
#pragma unroll
    for (int i = 0; i < kRepeats * kWidth; ++i) {
      if (slot == 0 && has_vector(i / kWidth)) totals_of(first / kChunk, i / kWidth)[i % kWidth] = totals[i];
    }
  }

  // Widens [first, last) to cover the ranges of all threads.
  static KILN_INLINE void cover_block(Index& first, Index& last) {
    __shared__ Index ranges[8][2];
#pragma unroll
    for (int distance = kSpacing; distance < 32; distance *= 2) {
      first = op::min(first, __shfl_xor_sync(kWholeWarp, first, distance));
      last = op::max(last, __shfl_xor_sync(kWholeWarp, last, distance));
    }
    if (threadIdx.x % 32 == 0) ranges[threadIdx.x / 32][0] = first, ranges[threadIdx.x / 32][1] = last;
    __syncthreads();
#pragma unroll
    for (const auto& range : ranges) first = op::min(first, range[0]), last = op::max(last, range[1]);
  }

  // `members` threads, a power of two, share each segment's sums.
  template <class Bounds, class Element, class Finish>
  KILN_INLINE void reduce(int members, Bounds bounds, Element element, Finish finish) {
    constexpr Index kNone = Wrapping<Index>(-1) / 2;
    auto* staged = reinterpret_cast<Part*>(dynamic_shared()) + (threadIdx.x % kSpacing);
    const int member = slot & (members - 1);
    const Index segment = ((Index(block / column_blocks) * kSlots) + slot) >> (31 - __clz(members));
    start();
    // The kernel before this one then reduces the chunks, which few threads need.
    chunk_totals != nullptr ? start_beside_previous_kernel() : wait_for_previous_kernel();
    Index cursor = 0;
    Index end = 0;
    if (segment < count) bounds(segment, cursor, end);
    // The rows from `pause` to `resume` are whole chunks.
    Index pause = (cursor + kChunk - 1) / kChunk * kChunk;
    Index resume = end / kChunk * kChunk;
    if (chunk_totals == nullptr || pause >= resume) pause = resume = end;

    while (true) {
      if (cursor == pause) cursor = resume;
      const Index goal = cursor < pause ? pause : end;
      Index first = cursor < goal ? cursor : kNone;
      Index last = cursor < goal ? end : 0;
      cover_block(first, last);
      if (first == kNone) break;
      Part parts[kLoads * kRepeats];
#pragma unroll
      for (int i = 0; i < kLoads * kRepeats; ++i)
        parts[i] = element(op::min<Index>(first + (i / kRepeats * kSlots) + slot, last - 1), column_of(i % kRepeats));
      const auto staged_at = [&](Index row, int repeat) -> Part& {
        return staged[((repeat * kWindow) + row) * kSpacing];
      };
#pragma unroll
      for (int i = 0; i < kLoads * kRepeats; ++i) staged_at((i / kRepeats * kSlots) + slot, i % kRepeats) = parts[i];
      __syncthreads();
      const Index limit = op::min<Index>(goal, first + kWindow);
#pragma unroll 2
      for (Index row = cursor + member; row < limit; row += members)
        add([&](int repeat) { return staged_at(row - first, repeat); });
      cursor = op::max(cursor, limit);
      if (last - first <= op::min(kWindow, kChunk - 1)) break;
    }

    if (pause < resume || (block == 0 && threadIdx.x == 0)) await_previous_kernel();
#pragma unroll 4
    for (Index chunk = (pause / kChunk) + member; chunk < resume / kChunk; chunk += members) {
      add([&](int repeat) { return totals_of(chunk, repeat); });
    }
    combine_threads<By>(totals, kSpacing, members);
#pragma unroll
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      if (segment < count && member == 0 && has_vector(repeat))
        finish(segment, column_of(repeat), totals + (repeat * kWidth));
    }
  }
};

}  // namespace kiln
