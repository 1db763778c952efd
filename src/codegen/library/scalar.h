// Scalar types and operations for generated kernels, on both targets. It includes nothing, so it compiles at once.
#ifdef __CUDACC__
#define KILN_INLINE __device__ __forceinline__
#define KILN_MATH(name) ::name
#else
#define KILN_INLINE inline __attribute__((always_inline))
#define KILN_MATH(name) __builtin_##name
#endif

namespace kiln {

using u8 = unsigned char;
using i8 = signed char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
// For storage only. In registers they are floats that have been rounded.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;
template <class T>
constexpr bool kIsHalf = kSame<T, f16> || kSame<T, bf16>;
template <class T>
constexpr bool kIsFloat = kSame<T, f32> || kSame<T, f64>;

template <bool kCondition, class A, class B>
struct Choose {
  using Type = A;
};
template <class A, class B>
struct Choose<false, A, B> {
  using Type = B;
};
template <bool kCondition, class A, class B>
using Either = typename Choose<kCondition, A, B>::Type;
template <class T>
using Wide = Either<kIsHalf<T>, f32, T>;
template <class T>
using Bits = Either<sizeof(T) == 8, u64, Either<sizeof(T) == 4, u32, Either<sizeof(T) == 2, u16, u8>>>;
// Integers wrap, which only unsigned ones do by the rules of C++.
template <class T>
using Wrapping = Either<kIsFloat<T>, T, Either<sizeof(T) == 8, u64, u32>>;

template <class To, class From>
KILN_INLINE To bitcast(From value) {
  return __builtin_bit_cast(To, value);
}

template <class T>
KILN_INLINE T widen(T value) {
  return value;
}
KILN_INLINE f32 widen(bf16 value) { return bitcast<f32>(u32{value.bits} << 16); }
KILN_INLINE f32 widen(f16 value) {
#ifdef __CUDACC__
  f32 wide = 0;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  // Multiplying moves the exponent's bias. Subnormals go by way of an integer, since some processors flush them.
  const u32 magnitude = value.bits & 0x7fffU;
  const f32 normal = bitcast<f32>((magnitude << 13) + ((magnitude >= 0x7c00 ? 224U : 112U) << 23));
  const f32 size = magnitude < 0x400 ? static_cast<f32>(static_cast<i32>(magnitude)) * 0x1p-24F : normal;
  return bitcast<f32>(bitcast<u32>(size) | (u32{value.bits} >> 15 << 31));
#endif
}

// Rounds to the nearest value of a storage type.
template <class T>
KILN_INLINE T narrow(Wide<T> value) {
  if constexpr (!kIsHalf<T>) {
    return value;
  } else {
#ifdef __CUDACC__
    T half;
    if constexpr (kSame<T, f16>) {
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
    } else {
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
    }
    return half;
#else
    const u32 bits = bitcast<u32>(value);
    if constexpr (kSame<T, bf16>) {
      return {static_cast<u16>(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
    } else {
      const u32 magnitude = bits & 0x7fffffff;
      const u32 normal = (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
      // Next to one half, a float's last place is a float16's smallest step.
      const u32 subnormal = bitcast<u32>(bitcast<f32>(magnitude) + 0.5F) & 0x7ff;
      const u32 finite = magnitude < (113U << 23) ? subnormal : normal;
      const u32 large = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
      return {static_cast<u16>((magnitude >= (143U << 23) ? large : finite) | (bits >> 31 << 15))};
    }
#endif
  }
}

template <class T>
KILN_INLINE f32 rounded(f32 value) {
  return widen(narrow<T>(value));
}

template <class To, class From>
KILN_INLINE To cast(From value) {
  // As in PyTorch, a float reaches a small integer type by wrapping.
  if constexpr (kIsFloat<From> && sizeof(To) < 4 && !kSame<To, bool>) {
    return static_cast<To>(static_cast<i64>(value));
  } else if constexpr (kSame<From, i8> && kSame<To, f32>) {
    // Next to 2^23, a float's last place is 1. A GPU converts too slowly to keep up with its memory.
    return bitcast<f32>(static_cast<u8>(value) ^ 0x4b000080U) - 0x1.0001p23F;
  } else {
    return static_cast<To>(value);
  }
}

// The operations of scalar_op.h.
namespace op {

#define KILN_BINARY(name, Result, expression) \
  template <class T>                          \
  KILN_INLINE Result name(T a, T b) {         \
    return static_cast<Result>(expression);   \
  }
KILN_BINARY(add, T, Wrapping<T>(a) + Wrapping<T>(b))
KILN_BINARY(sub, T, Wrapping<T>(a) - Wrapping<T>(b))
KILN_BINARY(mul, T, Wrapping<T>(a) * Wrapping<T>(b))
KILN_BINARY(min, T, (a < b) | (a != a) ? a : b)
KILN_BINARY(max, T, (a > b) | (a != a) ? a : b)
KILN_BINARY(bit_and, T, (a & b))
KILN_BINARY(bit_or, T, a | b)
KILN_BINARY(bit_xor, T, a ^ b)
KILN_BINARY(shl, T, Wrapping<T>(b) < 8 * sizeof(T) ? Wrapping<T>(a) << b : 0)
KILN_BINARY(shr, T, Wrapping<T>(b) < 8 * sizeof(T) ? a >> b : -(a < 0))
KILN_BINARY(eq, bool, a == b)
KILN_BINARY(ne, bool, a != b)
KILN_BINARY(lt, bool, a < b)
KILN_BINARY(le, bool, a <= b)

template <class T>
KILN_INLINE T neg(T a) {
  return static_cast<T>(-Wrapping<T>(a));
}
template <class T>
KILN_INLINE T abs(T a) {
  return a < 0 ? neg(a) : a;
}
template <class T>
KILN_INLINE T bit_not(T a) {
  return static_cast<T>(~a);
}
KILN_INLINE bool bit_not(bool a) { return !a; }
template <class T>
KILN_INLINE T select(bool condition, T a, T b) {
  return condition ? a : b;
}

// Dividing by 0, or the least integer by -1, would stop the process.
KILN_BINARY(div, T, b == 0 || b + 1LL == 0 ? mul(a, b) : a / b)
KILN_BINARY(rem, T, b == 0 || b + 1LL == 0 ? 0 : a % b)
KILN_INLINE f32 div(f32 a, f32 b) { return a / b; }
KILN_INLINE f64 div(f64 a, f64 b) { return a / b; }

template <class T>
KILN_INLINE T pow(T base, T exponent) {
  if (exponent < 0) return base == 1 || base + 1LL == 0 ? (exponent % 2 != 0 ? base : T{1}) : T{0};
  T result = 1;
  for (; exponent != 0; exponent /= 2, base = mul(base, base)) result = exponent % 2 != 0 ? mul(result, base) : result;
  return result;
}

#define KILN_MATH_1(name, function)                                 \
  KILN_INLINE f32 name(f32 a) { return KILN_MATH(function##f)(a); } \
  KILN_INLINE f64 name(f64 a) { return KILN_MATH(function)(a); }
#define KILN_MATH_2(name, function)                                           \
  KILN_INLINE f32 name(f32 a, f32 b) { return KILN_MATH(function##f)(a, b); } \
  KILN_INLINE f64 name(f64 a, f64 b) { return KILN_MATH(function)(a, b); }
#define KILN_UNARY(name) KILN_MATH_1(name, name)
// clang-format off
KILN_UNARY(floor) KILN_UNARY(ceil) KILN_UNARY(trunc) KILN_UNARY(rint) KILN_UNARY(sqrt)
KILN_UNARY(exp) KILN_UNARY(exp2) KILN_UNARY(expm1) KILN_UNARY(log) KILN_UNARY(log2) KILN_UNARY(log10) KILN_UNARY(log1p)
KILN_UNARY(sin) KILN_UNARY(cos) KILN_UNARY(tan) KILN_UNARY(asin) KILN_UNARY(acos) KILN_UNARY(atan)
KILN_UNARY(sinh) KILN_UNARY(cosh) KILN_UNARY(tanh) KILN_UNARY(asinh) KILN_UNARY(acosh) KILN_UNARY(atanh)
KILN_UNARY(erfc) KILN_UNARY(lgamma) KILN_MATH_1(abs, fabs)
KILN_MATH_2(rem, fmod) KILN_MATH_2(atan2, atan2) KILN_MATH_2(hypot, hypot)
KILN_MATH_2(copysign, copysign)

KILN_INLINE f32 pow(f32 a, f32 b) { return KILN_MATH(powf)(a, b); }
// CUDA's can fall just short of a whole power, which a cast to an integer would then make one too small.
KILN_INLINE f64 pow(f64 a, f64 b) {
  const f64 result = KILN_MATH(pow)(a, b);
  return b >= 0 && a == trunc(a) && b == trunc(b) ? rint(result) : result;
}

KILN_INLINE f32 fma(f32 a, f32 b, f32 c) { return KILN_MATH(fmaf)(a, b, c); }
KILN_INLINE f64 fma(f64 a, f64 b, f64 c) { return KILN_MATH(fma)(a, b, c); }
#ifdef __CUDACC__
KILN_UNARY(rsqrt) KILN_UNARY(erf)
KILN_INLINE f32 min(f32 a, f32 b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
KILN_INLINE f32 max(f32 a, f32 b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#else
KILN_INLINE f32 rsqrt(f32 a) { return 1 / sqrt(a); }
KILN_INLINE f64 rsqrt(f64 a) { return 1 / sqrt(a); }
#endif
// clang-format on

// The coefficients go from the highest power down.
template <class... Lower>
KILN_INLINE f32 polynomial(f32 x, f32 total, Lower... lower) {
  ((total = fma(total, x, lower)), ...);
  return total;
}

#ifndef __CUDACC__
KILN_INLINE f64 erf(f64 a) { return __builtin_erf(a); }
// glibc's vector version is slower, and three last places off near 1, where GELU keeps only the difference.
KILN_INLINE f32 erf(f32 a) {
  const f32 excess = polynomial(a * a, 7.85381e-05F, -0.000801018F, 0.0051883264F, -0.026853811F, 0.112835854F,
                                -0.37612626F, 0.12837917F);
  const f32 size = min(abs(a), 4.0F);
  const f32 log2_tail = polynomial(size, 0.00023616196F, -0.0039413967F, 0.030298917F, -0.14630663F, -0.9233803F,
                                   -1.6244483F, -0.0008751223F);
  // Next to 2^23, a float's last place is 1, so its low bits become the whole part.
  const f32 shifted = log2_tail + 0x1.8p23F;
  const f32 power = bitcast<f32>((bitcast<u32>(shifted) + 127) << 23);
  const f32 rest = polynomial(log2_tail - (shifted - 0x1.8p23F), 0.0013276482F, 0.009675547F, 0.055507135F, 0.2402212F,
                              0.69314694F, 1.0000001F);
  return size < 1 ? fma(a, excess, a) : copysign(fma(-rest, power, 1.0F), a);
}
#endif

KILN_INLINE u8 to_float8(f32 value) {
#if __CUDA_ARCH__ >= 890
  u16 pair = 0;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  return static_cast<u8>(pair);
#else
  const f32 size = min(abs(value), 448.0F);
  const u32 bits = bitcast<u32>(size);
  // Next to 2^14, a float's last place is the smallest step of e4m3.
  const u32 code =
      size < 0x1p-6F ? bitcast<u32>(size + 0x1p14F) : (bits - (120U << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  return static_cast<u8>(value != value ? 0x7f : code | (bitcast<u32>(value) >> 31 << 7));
#endif
}
KILN_INLINE f32 from_float8(u8 code) {
#if __CUDA_ARCH__ >= 890
  u32 pair = 0;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16{code}));
  return widen(f16{static_cast<u16>(pair)});
#else
  const u32 magnitude = (code & 0x7fU) == 0x7f ? 0x7e00 : (code & 0x7fU) << 7;
  return widen(f16{static_cast<u16>(magnitude | (code >> 7 << 15))}) * 256;
#endif
}

}  // namespace op

// Index arithmetic. `quotient` and `modulo` are for a dividend that is not negative and a divisor that is positive.
template <class T>
KILN_INLINE T quotient(T a, T b) {
  return static_cast<T>(Wrapping<T>(a) / Wrapping<T>(b));
}
template <class T>
KILN_INLINE T modulo(T a, T b) {
  return static_cast<T>(Wrapping<T>(a) % Wrapping<T>(b));
}
template <class T>
KILN_INLINE T floor_quotient(T a, T b) {
  return op::div(a, b) - (op::rem(a, b) != 0 && (a < 0) != (b < 0));
}
template <class T>
KILN_INLINE T floor_modulo(T a, T b) {
  return b == 0 ? 0 : a - (floor_quotient(a, b) * b);
}

// The first check that failed. It is laid out as the start of plan::Status.
struct Failure {
  i64 check;
  i64 value;
  i64 bound;
};

// Has no branch, so that the loads around it can overlap. A bad index becomes 0.
template <bool kWraps>
KILN_INLINE i64 checked(Failure& failure, i64 check, i64 value, i64 bound, bool applies) {
  const i64 index = kWraps && value < 0 ? value + bound : value;
  const bool bad = static_cast<u64>(index) >= static_cast<u64>(bound);
  const bool first = bad & applies & (failure.check == 0);
  failure = {first ? check : failure.check, first ? value : failure.value, first ? bound : failure.bound};
  return bad ? 0 : index;
}

KILN_INLINE void report(Failure* status, const Failure& failure) {
  if (failure.check == 0) return;
#ifdef __CUDACC__
  const bool first = atomicCAS(reinterpret_cast<u64*>(&status->check), 0ULL, static_cast<u64>(failure.check)) == 0;
#else
  const bool first = __sync_bool_compare_and_swap(&status->check, 0, failure.check);
#endif
  if (!first) return;
  status->value = failure.value;
  status->bound = failure.bound;
}

// Unsigned integers that sort as the values do, with the two zeros equal and every NaN last.
template <class T, bool kDescending>
KILN_INLINE Bits<T> sort_key(Wide<T> value) {
  constexpr auto kTop = static_cast<Bits<T>>(Bits<T>{1} << (8 * sizeof(T) - 1));
  Bits<T> key = 0;
  if constexpr (kIsFloat<Wide<T>>) {
    key = bitcast<Bits<T>>(narrow<T>(value == 0 ? 0 : value));
    key = static_cast<Bits<T>>(value != value ? ~Bits<T>{0} : (key & kTop) != 0 ? ~key : key | kTop);
  } else {
    key = static_cast<Bits<T>>(static_cast<Bits<T>>(value) ^ (kSame<T, bool> || kSame<T, u8> ? 0 : kTop));
  }
  return static_cast<Bits<T>>(kDescending ? ~key : key);
}

template <class T, bool kDescending>
KILN_INLINE T from_sort_key(Bits<T> key) {
  constexpr auto kTop = static_cast<Bits<T>>(Bits<T>{1} << (8 * sizeof(T) - 1));
  if (kDescending) key = ~key;
  if (kIsFloat<Wide<T>>) return bitcast<T>(static_cast<Bits<T>>((key & kTop) != 0 ? key ^ kTop : ~key));
  return bitcast<T>(static_cast<Bits<T>>(key ^ (kSame<T, bool> || kSame<T, u8> ? 0 : kTop)));
}

}  // namespace kiln
