// Quotients and remainders, simplified so that reshapes cost no arithmetic where the sizes allow.
#include <algorithm>
#include <numeric>

#include "shape/memo.h"
#include "shape/polynomial.h"
#include "support/containers.h"

namespace kiln {
namespace {

using namespace polynomial;
using Kind = Sym::Kind;

struct Split {
  Sym quotient;
  Sym rest;
};

// Takes the evident multiples of the divisor out of the dividend.
Split split(Sym dividend, Sym divisor) {
  Sym quotient = 0;
  for (const auto& [varying, coefficient] : group_by_varying(dividend)) {
    if (const auto whole = divide_exactly(coefficient, divisor)) {
      quotient = quotient + *whole * varying;
    } else if (varying == 1) {
      for (const Term& term : terms_of(coefficient)) {
        const Sym part = sum({term});
        quotient = quotient +
                   (part.constant() && divisor.constant() ? part / divisor : divide_exactly(part, divisor).value_or(0));
      }
    }
  }
  return {quotient, dividend - quotient * divisor};
}

bool below(Sym value, Sym limit) { return proves_non_negative(value) && proves_non_negative(limit - value - 1); }

// dividend == high * factor + low and divisor == reduced * factor, with low in [0, factor).
struct Factored {
  Sym factor;
  Sym reduced;
  Sym high;
  Sym low;
};

std::optional<Factored> factor_out(Sym dividend, Sym divisor) {
  std::vector<Sym> candidates;
  int64_t content = 0;
  for (const Term& term : terms_of(divisor)) content = std::gcd(content, term.coefficient);
  for (const Group& group : group_by_varying(dividend)) {
    if (!group.coefficient.constant() && group.coefficient.range().lo >= 0) candidates.push_back(group.coefficient);
  }
  for (const Term& term : terms_of(dividend)) {
    if (term.monomial != 1) position_or_append(candidates, Sym(std::gcd(content, term.coefficient)));
  }
  std::ranges::stable_sort(candidates, std::greater(), &Sym::hint);
  for (const Sym factor : candidates) {
    const auto reduced = divide_exactly(divisor, factor);
    if (factor == 1 || !reduced) continue;
    const auto [high, low] = split(dividend, factor);
    if (high != 0 && (low == 0 || below(low, factor))) return Factored{factor, *reduced, high, low};
  }
  return std::nullopt;
}

// The rules below hold for divisors that are positive wherever the result is used.
bool is_extent(Sym divisor) { return !divisor.varies() && divisor.range().lo >= 0; }

std::vector<Sym> remainders_in(Sym expression) {
  std::vector<Sym> found;
  for (const Sym term : expression->operands) {
    for (const Sym factor : factors_of(term)) {
      if (factor->kind == Kind::Mod && is_extent(factor->operands[1])) position_or_append(found, factor);
    }
  }
  return found;
}

Sym quotient_of(Sym a, Sym b) {
  if (b.range().hi < 0) return -a / -b;
  if (!is_extent(b)) return atom(Kind::Div, {a, b});
  const auto [quotient, rest] = split(a, b);
  if (rest == 0 || below(rest, b)) return quotient;
  if (const auto parts = factor_out(rest, b)) return quotient + parts->high / parts->reduced;
  for (const auto& [coefficient, inner] : terms_of(rest)) {
    // (x / c + y) / b == (x + y * c) / (c * b)
    if (coefficient != 1 || inner->kind != Kind::Div || !is_extent(inner->operands[1])) continue;
    if (!(rest - inner).constant()) continue;
    return quotient + (inner->operands[0] + (rest - inner) * inner->operands[1]) / (inner->operands[1] * b);
  }
  if (rest->kind == Kind::Mod && is_extent(rest->operands[1])) {
    if (const auto periods = divide_exactly(rest->operands[1], b)) return quotient + rest->operands[0] / b % *periods;
  }
  return quotient + atom(Kind::Div, {rest, b});
}

Sym remainder_of(Sym a, Sym b) {
  if (b.range().hi < 0) return -(-a % -b);
  if (!is_extent(b)) return atom(Kind::Mod, {a, b});
  const Sym rest = split(a, b).rest;
  if (rest == 0 || below(rest, b)) return rest;
  if (const auto parts = factor_out(rest, b)) return parts->high % parts->reduced * parts->factor + parts->low;
  if (rest->kind == Kind::Mod && is_extent(rest->operands[1]) && divide_exactly(rest->operands[1], b)) {
    return rest->operands[0] % b;
  }
  return atom(Kind::Mod, {rest, b});
}

}  // namespace

Sym operator/(Sym a, Sym b) {
  if (b == 1) return a;
  if (b == 0 || a == 0) return 0;
  return a.constant() && b.constant() ? apply(Kind::Div, a->value, b->value) : remembered<quotient_of>(a, b);
}

Sym operator%(Sym a, Sym b) {
  if (b == 1 || b == 0) return 0;
  return a.constant() && b.constant() ? apply(Kind::Mod, a->value, b->value) : remembered<remainder_of>(a, b);
}

Sym ceil_div(Sym a, Sym b) { return (a + b - 1) / b; }
Sym round_up(Sym a, Sym multiple) { return ceil_div(a, multiple) * multiple; }

Sym power_of_two_below(Sym limit, int64_t most) {
  Sym power = 1;
  for (int64_t step = 1; step < most; step *= 2) power = power + (limit >= 2 * step) * step;
  return power;
}

Sym polynomial::recombine(Sym expression) {
  if (expression->kind != Kind::Sum || expression->operands.size() < 2) return expression;
  const auto remainders = remainders_in(expression);
  for (const Sym low : remainders) {
    const Sym whole = low->operands[0];
    const Sym base = low->operands[1];
    const Sym scale = coefficient_of(expression, low);
    const Sym high = whole / base;
    // A constant may have moved out of the quotient.
    const Sym core = high->kind == Kind::Sum ? high - high->value : high;
    if (core->kind != Kind::Div) continue;
    if (coefficient_of(expression, core) == scale * base) {
      return recombine(expression + scale * (whole - low - high * base));
    }
    for (const Sym middle : remainders) {
      const Sym digits = middle->operands[0];
      if (coefficient_of(digits, core) != 1 || coefficient_of(expression, middle) != scale * base) continue;
      const Sym joined = ((digits - high) * base + whole) % (base * middle->operands[1]);
      const Sym result = expression + scale * (joined - low - middle * base);
      if (result->kind != Kind::Sum || remainders_in(result).size() < remainders.size()) return recombine(result);
    }
  }
  return expression;
}

}  // namespace kiln
