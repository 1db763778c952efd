// Symbolic integers: the sizes of tensors, and the index arithmetic of kernels.
//
// A Sym is an interned polynomial over atoms, so equal structure is pointer equality. Conditions are Syms whose value
// is 0 or 1. Division rounds down, and by zero gives zero.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace kiln {

// Inclusive. The extreme int64 values stand for no bound.
struct Interval {
  int64_t lo = INT64_MIN;
  int64_t hi = INT64_MAX;
  bool operator==(const Interval&) const = default;
};

// Walks over an expression recurse, so a deeper one is refused.
inline constexpr int kDeepestSym = 1000;

struct SymNode;

class Sym {
 public:
  enum class Kind : uint8_t {
    Constant,
    Size,     // Known to the host before a kernel starts.
    Axis,     // A loop variable in [0, operand).
    Data,     // A value read from a tensor, in [0, operand).
    Sum,      // constant + the sum of coefficient * operand
    Product,  // of two or more atoms
    Div,
    Mod,
    Min,
    Max,
    NonNegative,  // operand >= 0
    Zero,         // operand == 0
  };

  Sym() : Sym(0) {}
  template <std::integral Integer>
  Sym(Integer value) : node_(constant_node(static_cast<int64_t>(value))) {}  // NOLINT(google-explicit-constructor)
  explicit Sym(const SymNode* node) : node_(node) {}

  // `hint` is the usual value. It steers choices and never affects results.
  static Sym size(const std::string& name, Interval range, int64_t hint);
  static Sym axis(int id, Sym extent);
  static Sym data(int id, Sym bound);

  const SymNode* operator->() const { return node_; }
  // Compares structure. For the condition that two values agree, see `equal`.
  bool operator==(const Sym&) const = default;

  std::optional<int64_t> constant() const;
  // Whether it depends on an Axis or on Data.
  bool varies() const;
  Interval range() const;
  int64_t hint() const;

 private:
  static const SymNode* constant_node(int64_t value);
  const SymNode* node_;
};

struct SymNode {
  Sym::Kind kind = Sym::Kind::Constant;
  int64_t value = 0;  // The constant, or the id of an Axis or of Data.
  std::vector<Sym> operands;
  std::vector<int64_t> coefficients;
  std::string name;
  Interval range;
  int64_t hint = 0;
  bool varies = false;
  int depth = 0;  // Of its nesting.
  // The operations that a kernel would do for it if it shared none, up to a large cap. The host does those on sizes.
  int work = 0;
  uint64_t hash = 0;
};

inline std::optional<int64_t> Sym::constant() const {
  return node_->kind == Kind::Constant ? std::optional(node_->value) : std::nullopt;
}
inline bool Sym::varies() const { return node_->varies; }
inline Interval Sym::range() const { return node_->range; }
inline int64_t Sym::hint() const { return node_->hint; }

Sym operator+(Sym a, Sym b);
Sym operator-(Sym a, Sym b);
Sym operator-(Sym a);
Sym operator*(Sym a, Sym b);
Sym operator/(Sym a, Sym b);
Sym operator%(Sym a, Sym b);
Sym ceil_div(Sym a, Sym b);
Sym round_up(Sym a, Sym multiple);
// The largest power of two in [1, most] that is at most `limit`.
Sym power_of_two_below(Sym limit, int64_t most);
Sym min(Sym a, Sym b);
Sym max(Sym a, Sym b);

Sym operator<=(Sym a, Sym b);
Sym operator<(Sym a, Sym b);
Sym operator>=(Sym a, Sym b);
Sym operator>(Sym a, Sym b);
Sym equal(Sym a, Sym b);
Sym operator!(Sym condition);
Sym operator&(Sym first, Sym second);
Sym operator|(Sym first, Sym second);
Sym select(Sym condition, Sym if_true, Sym if_false);
// Whether the condition is proved for all values in range.
inline bool always(Sym condition) { return condition.range().lo >= 1; }
inline bool never(Sym condition) { return condition.range().hi <= 0; }

// Whether the second condition is proved to hold wherever the first does.
inline bool implies(Sym first, Sym second) { return always(first <= second); }

// Applies one of Div, Mod, Min, Max, NonNegative and Zero to numbers.
int64_t apply(Sym::Kind kind, int64_t a, int64_t b);

// Replaces all leaves (Size, Axis, Data) at once, and simplifies.
Sym substitute(Sym expression, const std::function<Sym(Sym leaf)>& replace);
Sym substitute(Sym expression, const std::vector<Sym>& leaves, const std::vector<Sym>& replacements);
// Each Size, Axis and Data in the expression, once.
std::vector<Sym> leaves(Sym expression);
bool depends_on(Sym expression, Sym leaf);
// The factor s with `expression == s * leaf + rest`, where neither s nor rest depends on the leaf.
std::optional<Sym> stride_of(Sym expression, Sym leaf);
// The condition on sizes under which the expression is a multiple of `factor` for all values of its loop variables.
Sym always_divisible(Sym expression, int64_t factor);

std::string to_string(Sym expression);

}  // namespace kiln

template <>
struct std::hash<kiln::Sym> {
  size_t operator()(kiln::Sym expression) const { return expression->hash; }
};
