// The elementwise operations, each with its traits.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kiln {

// Operands share one type, except Select's condition. Arithmetic on float16 and bfloat16 happens in float32 and
// rounds once. Integers wrap. On booleans Add, Max and Or are "or", and Mul, Min and And are "and".
//
// X(enumerator, name in generated code, operands, operand types, costly)
#define KILN_SCALAR_OPS(X)                                                                          \
  X(Copy, copy, 1, Any, false)                                                                      \
  X(Cast, cast, 1, Any, false)                                                                      \
  X(Bitcast, bitcast, 1, Any, false) /* between types of one size */                                \
  X(Neg, neg, 1, Number, false)                                                                     \
  X(Abs, abs, 1, Number, false)                                                                     \
  X(Not, bit_not, 1, Bits, false) /* logical on booleans */                                         \
  X(Add, add, 2, Any, false)                                                                        \
  X(Sub, sub, 2, Number, false)                                                                     \
  X(Mul, mul, 2, Any, false)                                                                        \
  X(Div, div, 2, Number, true) /* integers round toward zero, and by zero give 0 */                 \
  X(Rem, rem, 2, Number, true) /* has the sign of the dividend, as in C */                          \
  X(Pow, pow, 2, Number, true)                                                                      \
  X(Min, min, 2, Any, false) /* Min and Max give NaN if either operand is NaN */                    \
  X(Max, max, 2, Any, false)                                                                        \
  X(And, bit_and, 2, Bits, false)                                                                   \
  X(Or, bit_or, 2, Bits, false)                                                                     \
  X(Xor, bit_xor, 2, Bits, false)                                                                   \
  X(Shl, shl, 2, Bits, false) /* a count outside the width shifts all bits out */                   \
  X(Shr, shr, 2, Bits, false)                                                                       \
  X(Eq, eq, 2, Any, false)                                                                          \
  X(Ne, ne, 2, Any, false)                                                                          \
  X(Lt, lt, 2, Any, false)                                                                          \
  X(Le, le, 2, Any, false)                                                                          \
  X(Select, select, 3, Any, false)                                                                  \
  X(Fma, fma, 3, Float, false)                                                                      \
  X(Floor, floor, 1, Float, false)                                                                  \
  X(Ceil, ceil, 1, Float, false)                                                                    \
  X(Trunc, trunc, 1, Float, false)                                                                  \
  X(Round, rint, 1, Float, false) /* halves go to the even neighbour */                             \
  X(Sqrt, sqrt, 1, Float, true)                                                                     \
  X(Rsqrt, rsqrt, 1, Float, true)                                                                   \
  X(Exp, exp, 1, Float, true)                                                                       \
  X(Exp2, exp2, 1, Float, true)                                                                     \
  X(Expm1, expm1, 1, Float, true)                                                                   \
  X(Log, log, 1, Float, true)                                                                       \
  X(Log2, log2, 1, Float, true)                                                                     \
  X(Log10, log10, 1, Float, true)                                                                   \
  X(Log1p, log1p, 1, Float, true)                                                                   \
  X(Sin, sin, 1, Float, true)                                                                       \
  X(Cos, cos, 1, Float, true)                                                                       \
  X(Tan, tan, 1, Float, true)                                                                       \
  X(Asin, asin, 1, Float, true)                                                                     \
  X(Acos, acos, 1, Float, true)                                                                     \
  X(Atan, atan, 1, Float, true)                                                                     \
  X(Sinh, sinh, 1, Float, true)                                                                     \
  X(Cosh, cosh, 1, Float, true)                                                                     \
  X(Tanh, tanh, 1, Float, true)                                                                     \
  X(Asinh, asinh, 1, Float, true)                                                                   \
  X(Acosh, acosh, 1, Float, true)                                                                   \
  X(Atanh, atanh, 1, Float, true)                                                                   \
  X(Erf, erf, 1, Float, true)                                                                       \
  X(Erfc, erfc, 1, Float, true)                                                                     \
  X(Lgamma, lgamma, 1, Float, true)                                                                 \
  X(Atan2, atan2, 2, Float, true)                                                                   \
  X(Hypot, hypot, 2, Float, true)                                                                   \
  X(Copysign, copysign, 2, Float, false)                                                            \
  X(ToFloat8, to_float8, 1, Float, false) /* float32 to the bits of e4m3, as uint8; stops at 448 */ \
  X(FromFloat8, from_float8, 1, Bits, false)

enum class ScalarOp : uint8_t {
#define KILN_ENUMERATOR(enumerator, ...) enumerator,
  KILN_SCALAR_OPS(KILN_ENUMERATOR)
#undef KILN_ENUMERATOR
};

struct ScalarOpTraits {
  enum Operands : uint8_t { Any, Number, Float, Bits };
  std::string_view name;
  int arity;
  Operands operands;
  bool costly;  // Worth storing rather than computing again.
};

inline constexpr ScalarOpTraits kScalarOps[] = {
#define KILN_TRAITS(enumerator, name, arity, operands, costly) {#name, arity, ScalarOpTraits::operands, costly},
    KILN_SCALAR_OPS(KILN_TRAITS)
#undef KILN_TRAITS
};

constexpr const ScalarOpTraits& traits(ScalarOp op) { return kScalarOps[static_cast<int>(op)]; }
constexpr bool is_comparison(ScalarOp op) { return op >= ScalarOp::Eq && op <= ScalarOp::Le; }
inline std::string to_string(ScalarOp op) { return std::string(traits(op).name); }

}  // namespace kiln
