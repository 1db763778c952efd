// What CPU kernels use beside scalar operations. It follows scalar.h.
#include <features.h>

// glibc has vector versions of these, which the compiler uses once it is told.
#if defined(__x86_64__) && defined(__GLIBC__)
#define KILN_VECTORIZED(name) extern "C" float name(float) noexcept __attribute__((simd("notinbranch")))
KILN_VECTORIZED(expf);
KILN_VECTORIZED(logf);
KILN_VECTORIZED(sinf);
KILN_VECTORIZED(cosf);
#if __GLIBC_PREREQ(2, 35)
KILN_VECTORIZED(tanhf);
KILN_VECTORIZED(expm1f);
KILN_VECTORIZED(log1pf);
#endif
#endif

namespace kiln {

#define KILN_PRAGMA(text) _Pragma(#text)
#define KILN_REDUCTION(name)                                                      \
  KILN_PRAGMA(omp declare reduction(by_##name : bool, u8, i8, i16, i32, i64, f32, \
                                    f64 : omp_out = op::name(omp_out, omp_in)) initializer(omp_priv = omp_orig))
KILN_REDUCTION(add)
KILN_REDUCTION(mul)
KILN_REDUCTION(min)
KILN_REDUCTION(max)

template <class T>
using Gemm = void(int order, int transpose_a, int transpose_b, int m, int n, int k, T alpha, const T* a, int lda,
                  const T* b, int ldb, T beta, T* c, int ldc);

// As plan::CpuServices.
struct Services {
  char* scratch;
  Gemm<f32>* sgemm;
  Gemm<f64>* dgemm;
};

// A matrix with unit stride along k, or else along its other dimension.
template <class T>
struct Panel {
  const T* data;
  i64 stride;
  bool runs_along_k;
};

// c[m, n] = a[m, k] @ b[k, n], with c dense.
template <class T>
void multiply(const Services* services, i64 m, i64 n, i64 k, Panel<T> a, Panel<T> b, T* c) {
  constexpr int kRowMajor = 101;
  constexpr int kAsItIs = 111;
  constexpr int kTransposed = 112;
  const auto call = [&](Gemm<T>* gemm) {
    gemm(kRowMajor, a.runs_along_k ? kAsItIs : kTransposed, b.runs_along_k ? kTransposed : kAsItIs, static_cast<int>(m),
         static_cast<int>(n), static_cast<int>(k), 1, a.data, static_cast<int>(op::max(a.stride, 1LL)), b.data,
         static_cast<int>(op::max(b.stride, 1LL)), 0, c, static_cast<int>(n));
  };
  if constexpr (kSame<T, f32>) {
    call(services->sgemm);
  } else {
    call(services->dgemm);
  }
}

template <class Key>
struct SortItem {
  Key key;
  u32 position;
};

// A stable sort, with room for as many items again behind them. Returns where the sorted items are.
template <class Key>
const SortItem<Key>* sort(SortItem<Key>* items, i64 count) {
  if (count <= 48) {
    for (i64 next = 1; next < count; ++next) {
      const SortItem<Key> item = items[next];
      i64 place = next;
      for (; place > 0 && items[place - 1].key > item.key; --place) items[place] = items[place - 1];
      items[place] = item;
    }
    return items;
  }
  SortItem<Key>* other = items + count;
  for (unsigned shift = 0; shift < 8 * sizeof(Key); shift += 8) {
    const auto digit = [&](i64 i) { return items[i].key >> shift & 255; };
    u32 starts[257] = {};
    for (i64 i = 0; i < count; ++i) ++starts[digit(i) + 1];
    if (starts[digit(0) + 1] == count) continue;
    for (int value = 1; value < 256; ++value) starts[value] += starts[value - 1];
    for (i64 i = 0; i < count; ++i) other[starts[digit(i)]++] = items[i];
    SortItem<Key>* const sorted = other;
    other = items;
    items = sorted;
  }
  return items;
}

}  // namespace kiln
