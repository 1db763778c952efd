// Stores rows of results that are not aligned.
namespace kiln {

// A warp's eight rows of results, which start at any address. A store to a part of a 32-byte sector costs as much as
// several whole ones. So each row passes through shared memory, where it is aligned as it will be in the result.
template <class T, int kColumns>
struct RaggedRows {
  static constexpr int kSector = 32 / sizeof(T);
  T lines[8][kColumns + kSector];

  static KILN_INLINE int skew_of(const T* row) { return reinterpret_cast<u64>(row) % 32 / sizeof(T); }
  KILN_INLINE T* line_for(int index, const T* row) { return lines[index] + skew_of(row); }

  KILN_INLINE void store(int index, T* row, int length) {
    const int lane = threadIdx.x % 32;
    const T* line = line_for(index, row);
    const int begin = op::min(-skew_of(row) & (kSector - 1), length);
    const int end = begin + ((length - begin) & -kSector);
#pragma unroll
    for (int first = 0; first < kColumns; first += 32 * kRunOf<T>) {
      const int column = begin + first + (lane * kRunOf<T>);
      if (column < end) *reinterpret_cast<Vector<T, kRunOf<T>>*>(row + column) = load_vector<kRunOf<T>>(line + column);
    }
    const int column = lane < 16 ? lane : end + lane - 16;
    if (column < (lane < 16 ? begin : length)) row[column] = line[column];
  }
};

}  // namespace kiln
