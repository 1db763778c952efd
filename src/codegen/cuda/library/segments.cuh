// Reduces segments of rows, such as embedding bags, whose lengths are uneven. It follows threads.cuh.
//
// A block takes a few neighbouring segments. All of its threads load their rows, evenly, into shared memory, and only
// the cheap summing from there is by segment. Chunks of rows that lie inside one long segment are reduced beforehand,
// each by a block of its own.
namespace kiln {

// `kSpacing` neighbouring threads take neighbouring vectors of one row.
template <class By, class T, int kWidth, int kSpacing, int kLoads, int kChunk, class Index>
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

  int column_blocks = (vectors + kSpacing - 1) / kSpacing;
  int own_vector = (block % column_blocks * kSpacing) + (threadIdx.x % kSpacing);
  int column = op::min(own_vector, vectors - 1) * kWidth;
  int slot = threadIdx.x / kSpacing;
  Total totals[kWidth] = {};

  KILN_INLINE void start() {
#pragma unroll
    for (Total& total : totals) total = identity;
    wait_for_previous_kernel();
  }

  template <class Values>
  KILN_INLINE void add(const Values& values) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) totals[i] = By::combine(totals[i], widen(values[i]));
  }

  KILN_INLINE Total* totals_of(Index chunk) const { return chunk_totals + (chunk * vectors * kWidth) + column; }

  template <class Bounds, class Element>
  KILN_INLINE void reduce_chunk(Bounds bounds, Element element) {
    const Index first = Index(block / column_blocks) * kChunk;
    start();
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
    for (int row = 0; row < kChunk; row += kSlots) add(element(first + row + slot, column));
    combine_threads<By>(totals, kSpacing, kSlots);
    if (slot != 0 || own_vector >= vectors) return;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) totals_of(first / kChunk)[i] = totals[i];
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
    Index cursor = 0;
    Index end = 0;
    if (segment < count) bounds(segment, cursor, end);
    // The rows from `pause` to `resume` are whole chunks.
    Index pause = (cursor + kChunk - 1) / kChunk * kChunk;
    Index resume = end / kChunk * kChunk;
    if (chunk_totals == nullptr || pause >= resume) pause = resume = end;
#pragma unroll 4
    for (Index chunk = (pause / kChunk) + member; chunk < resume / kChunk; chunk += members) add(totals_of(chunk));

    while (true) {
      if (cursor == pause) cursor = resume;
      const Index goal = cursor < pause ? pause : end;
      Index first = cursor < goal ? cursor : kNone;
      Index last = cursor < goal ? goal : 0;
      cover_block(first, last);
      if (first == kNone) break;
      Part parts[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        parts[i] = element(op::min<Index>(first + (i * kSlots) + slot, last - 1), column);
#pragma unroll
      for (int i = 0; i < kLoads; ++i) staged[((i * kSlots) + slot) * kSpacing] = parts[i];
      __syncthreads();
      const Index limit = op::min<Index>(goal, first + kWindow);
#pragma unroll 2
      for (Index row = cursor + member; row < limit; row += members) add(Part(staged[(row - first) * kSpacing]));
      cursor = op::max(cursor, limit);
    }
    combine_threads<By>(totals, kSpacing, members);
    if (segment < count && member == 0 && own_vector < vectors) finish(segment, column, totals);
  }
};

}  // namespace kiln
