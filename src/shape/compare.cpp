// Bounds of expressions, and the conditions, minima and maxima that they decide.
#include <algorithm>
#include <numeric>

#include "shape/memo.h"
#include "shape/polynomial.h"

namespace kiln {
namespace {

using namespace polynomial;
using Kind = Sym::Kind;

std::optional<Sym> numeric_bound(Sym expression, bool upper) {
  // Larger bounds prove nothing useful, and could overflow once multiplied.
  constexpr int64_t kLargest = int64_t{1} << 32;
  const int64_t limit = upper ? expression.range().hi : expression.range().lo;
  return limit < -kLargest || limit > kLargest ? std::nullopt : std::optional<Sym>(limit);
}

std::optional<Sym> atom_bound(Sym atom, bool upper) {
  if (!atom.varies()) return atom;
  const Sym a = atom->operands.front();
  const Sym b = atom->operands.back();
  switch (atom->kind) {
    case Kind::Axis:
    case Kind::Data:
      return upper ? a - 1 : 0;
    case Kind::Mod:
      if (upper && !b.varies() && !b.constant() && b.range().lo >= 0) return b - 1;
      break;
    case Kind::Div:
      if (b.varies() || b.range().lo < 0) break;
      if (const auto dividend = bound(a, upper)) return *dividend / b;
      break;
    case Kind::Min:
    case Kind::Max: {
      const auto first = bound(a, upper);
      const auto second = bound(b, upper);
      if (first && second) return atom->kind == Kind::Min ? min(*first, *second) : max(*first, *second);
      if (upper == (atom->kind == Kind::Min) && (first || second)) return first ? first : second;
      break;
    }
    default:
      break;
  }
  return numeric_bound(atom, upper);
}

std::optional<Sym> monomial_bound(Sym monomial, bool upper) {
  const auto factors = factors_of(monomial);
  if (factors.size() > 1 && std::ranges::any_of(factors, [](Sym factor) { return factor.range().lo < 0; })) {
    return numeric_bound(monomial, upper);
  }
  Sym product = 1;
  for (const Sym factor : factors) {
    const auto limit = atom_bound(factor, upper);
    if (!limit) return std::nullopt;
    product = product * (factors.size() > 1 && !upper ? max(*limit, 0) : *limit);
  }
  return product;
}

// Relates a minimum, maximum, quotient or remainder of sizes to its operands.
bool proves_by_cases(Sym expression, int depth) {
  if (expression.range().lo >= 0) return true;
  if (depth == 0 || expression.hint() < 0) return false;
  for (const auto& [coefficient, atom] : terms_of(expression)) {
    if (atom->kind < Kind::Div || atom->kind > Kind::Max) continue;
    const Sym a = atom->operands[0];
    const Sym b = atom->operands[1];
    const Sym rest = expression - atom * coefficient;
    const auto holds_with = [&](Sym value) { return proves_by_cases(rest + value * coefficient, depth - 1); };
    if (atom->kind == Kind::Min || atom->kind == Kind::Max) {
      const bool either_suffices = (atom->kind == Kind::Max) == (coefficient > 0);
      return either_suffices ? holds_with(a) || holds_with(b) : holds_with(a) && holds_with(b);
    }
    if (b.range().lo < 1) continue;
    if (atom->kind == Kind::Mod && coefficient < 0 && (holds_with(b - 1) || (a.range().lo >= 0 && holds_with(a)))) {
      return true;
    }
    if (atom->kind == Kind::Div && b.constant() && b.hint() < (1 << 16)) {
      // b * (a / b) lies in (a - b, a], and an integer above -1 is not negative.
      const Sym scaled = rest * b + (coefficient > 0 ? a - b + 1 : a) * coefficient;
      if (proves_by_cases(scaled + b - 1, depth - 1)) return true;
    }
  }
  return false;
}

int64_t common_factor(Sym expression) {
  if (expression->kind != Kind::Sum) return 1;
  return std::reduce(expression->coefficients.begin(), expression->coefficients.end(), int64_t{0},
                     [](int64_t a, int64_t b) { return std::gcd(a, b); });
}

// Whether `part` is among the operands of a nest of minima, or of maxima.
bool is_among(Sym part, Sym nest, Kind kind) {
  return part == nest ||
         (nest->kind == kind && (is_among(part, nest->operands[0], kind) || is_among(part, nest->operands[1], kind)));
}

bool at_most(Sym a, Sym b) {
  if (is_among(a, b, Kind::Max) || is_among(b, a, Kind::Min)) return true;
  if (a.range().hi <= b.range().lo) return true;
  // A slice's "no end" is the largest integer, which must not enter a difference.
  if (a.range().lo > b.range().hi || a == INT64_MAX || b == INT64_MIN) return false;
  return proves_non_negative(b - a);
}

std::optional<Sym> sum_bound(Sym expression, Sym direction) {
  const bool upper = direction == 1;
  Sym total = 0;
  for (const auto& [varying, coefficient] : group_by_varying(expression)) {
    const bool grows = varying == 1 || proves_non_negative(coefficient);
    if (!grows && !proves_non_negative(-coefficient)) return numeric_bound(expression, upper);
    const auto limit = monomial_bound(varying, upper == grows);
    if (!limit) return std::nullopt;
    total = total + coefficient * *limit;
  }
  return total;
}

bool proves_by_bound(Sym expression, Sym depth) {
  const auto least = bound(expression, false);
  return least && proves_by_cases(*least, static_cast<int>(depth->value));
}

}  // namespace

std::optional<Sym> polynomial::bound(Sym expression, bool upper) {
  return expression.varies() ? remembered<sum_bound>(expression, upper) : expression;
}

bool polynomial::proves_non_negative(Sym expression) {
  constexpr int kMostCases = 4;
  if (expression.range().lo >= 0) return true;
  return expression.range().hi >= 0 && remembered<proves_by_bound>(expression, kMostCases);
}

Sym polynomial::magnitude_below(Sym expression, int64_t limit) {
  const auto least = bound(expression, false);
  const auto most = bound(expression, true);
  return least && most ? *least > -limit & *most < limit : 0;
}

Sym min(Sym a, Sym b) {
  if (at_most(a, b)) return a;
  return at_most(b, a) ? b : atom(Kind::Min, {a, b});
}

Sym max(Sym a, Sym b) {
  if (at_most(a, b)) return b;
  return at_most(b, a) ? a : atom(Kind::Max, {a, b});
}

Sym operator<=(Sym a, Sym b) {
  if (at_most(a, b)) return 1;
  if (a.range().lo > b.range().hi || proves_non_negative(a - b - 1)) return 0;
  // Dividing through makes the lanes of a vector share one condition.
  return atom(Kind::NonNegative, {(b - a) / common_factor(b - a)});
}
Sym operator<(Sym a, Sym b) { return !(b <= a); }
Sym operator>=(Sym a, Sym b) { return b <= a; }
Sym operator>(Sym a, Sym b) { return b < a; }

Sym equal(Sym a, Sym b) {
  if (a == b) return 1;
  if (always(a < b) || always(a > b)) return 0;
  const Sym difference = terms_of(a - b)[0].coefficient < 0 ? b - a : a - b;
  const int64_t factor = common_factor(difference);
  return difference % factor == 0 ? atom(Kind::Zero, {difference / factor}) : Sym(0);
}

Sym operator!(Sym condition) {
  if (condition->kind == Kind::NonNegative) return atom(Kind::NonNegative, {-condition->operands[0] - 1});
  return 1 - condition;
}

Sym operator&(Sym first, Sym second) { return min(first, second); }
Sym operator|(Sym first, Sym second) { return max(first, second); }
Sym select(Sym condition, Sym if_true, Sym if_false) { return if_false + condition * (if_true - if_false); }

}  // namespace kiln
