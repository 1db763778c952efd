#include "shape/polynomial.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <unordered_set>

#include "shape/memo.h"
#include "support/containers.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/saturate.h"

namespace kiln {
namespace {

using Kind = Sym::Kind;

bool unbounded(int64_t value) { return value == INT64_MIN || value == INT64_MAX; }

int64_t saturating_product(int64_t a, int64_t b) {
  if (a == 0 || b == 0) return 0;
  if (unbounded(a) || unbounded(b)) return (a < 0) == (b < 0) ? INT64_MAX : INT64_MIN;
  return saturated(static_cast<__int128>(a) * b);
}

Interval operator*(Interval a, Interval b) {
  const auto [lo, hi] = std::minmax({saturating_product(a.lo, b.lo), saturating_product(a.lo, b.hi),
                                     saturating_product(a.hi, b.lo), saturating_product(a.hi, b.hi)});
  return {lo, hi};
}

Interval operator+(Interval a, Interval b) {
  return {a.lo == INT64_MIN || b.lo == INT64_MIN ? INT64_MIN : saturated(static_cast<__int128>(a.lo) + b.lo),
          a.hi == INT64_MAX || b.hi == INT64_MAX ? INT64_MAX : saturated(static_cast<__int128>(a.hi) + b.hi)};
}

Interval quotient_range(Interval a, Interval b) {
  if (b.lo < 0) return {};
  const auto divide = [](int64_t x, int64_t y) { return unbounded(x) ? x : apply(Kind::Div, x, y); };
  const int64_t least = std::max<int64_t>(b.lo, 1);
  const int64_t most = std::max<int64_t>(b.hi, 1);
  return {divide(a.lo, a.lo < 0 ? least : most), divide(a.hi, a.hi < 0 ? most : least)};
}

Interval atom_range(Kind kind, Interval a, Interval b) {
  switch (kind) {
    case Kind::Div:
      return quotient_range(a, b);
    case Kind::Mod:
      if (b.lo < 0) return {};
      return {0, std::min(std::max<int64_t>(b.hi, 1) - 1, a.lo >= 0 ? a.hi : INT64_MAX)};
    case Kind::Min:
      return {std::min(a.lo, b.lo), std::min(a.hi, b.hi)};
    case Kind::Max:
      return {std::max(a.lo, b.lo), std::max(a.hi, b.hi)};
    default:
      return {0, 1};
  }
}

struct SameNode {
  size_t operator()(const SymNode& node) const { return node.hash; }
  bool operator()(const SymNode& a, const SymNode& b) const {
    return a.kind == b.kind && a.value == b.value && a.operands == b.operands && a.coefficients == b.coefficients &&
           a.name == b.name && a.range == b.range && a.hint == b.hint;
  }
};

const SymNode* intern(SymNode node) {
  node.hash = mix(static_cast<uint64_t>(node.kind), node.value);
  for (const Sym operand : node.operands) node.hash = mix(node.hash, operand->hash);
  for (const int64_t coefficient : node.coefficients) node.hash = mix(node.hash, coefficient);
  for (const char letter : node.name) node.hash = mix(node.hash, letter);
  if (node.kind == Kind::Size) node.hash = mix(mix(mix(node.hash, node.range.lo), node.range.hi), node.hint);
  node.varies |= std::ranges::any_of(node.operands, &Sym::varies);
  for (const Sym operand : node.operands) {
    constexpr int kCap = 1 << 29;
    node.depth = std::max(node.depth, operand->depth + 1);
    if (node.varies) node.work = std::min(node.work + operand->work + 1, kCap);
  }
  if (node.depth > kDeepestSym) {
    fail(Fault::Unsupported, "an expression of sizes may be nested {} deep, and one is nested deeper", kDeepestSym);
  }

  static std::mutex mutex;
  // Never destroyed: engines may outlive static destructors.
  static auto& nodes = *new std::unordered_set<SymNode, SameNode, SameNode>;
  const std::scoped_lock lock(mutex);
  return &*nodes.insert(std::move(node)).first;
}

Sym intern_or_fold(SymNode node) {
  const bool known = node.range.lo == node.range.hi && !unbounded(node.range.lo);
  return known ? Sym(node.range.lo) : Sym(intern(std::move(node)));
}

Sym variable(Kind kind, int id, Sym bound) {
  const int64_t most = bound.range().hi;
  const Interval range{0, most == INT64_MAX ? most : std::max<int64_t>(most, 1) - 1};
  return intern_or_fold({.kind = kind, .value = id, .operands = {bound}, .range = range, .varies = true});
}

bool precedes(Sym a, Sym b) { return a->hash < b->hash; }

int64_t checked(__int128 value) {
  if (value != saturated(value)) fail(Fault::Input, "a size does not fit in 64 bits");
  return static_cast<int64_t>(value);
}

// A monomial order: by degree, then by factors.
bool lower_term(const polynomial::Term& a, const polynomial::Term& b) {
  const auto first = polynomial::factors_of(a.monomial);
  const auto second = polynomial::factors_of(b.monomial);
  if (first.size() != second.size()) return first.size() < second.size();
  return std::ranges::lexicographical_compare(first, second, precedes);
}

std::optional<polynomial::Term> divide_term(const polynomial::Term& a, const polynomial::Term& b) {
  if (apply(Kind::Mod, a.coefficient, b.coefficient) != 0) return std::nullopt;
  auto factors = polynomial::factors_of(a.monomial);
  for (const Sym factor : polynomial::factors_of(b.monomial)) {
    const auto found = std::ranges::find(factors, factor);
    if (found == factors.end()) return std::nullopt;
    factors.erase(found);
  }
  return polynomial::Term{checked(static_cast<__int128>(a.coefficient) / b.coefficient),
                          polynomial::monomial(std::move(factors))};
}

Sym add_terms(Sym a, Sym b) { return polynomial::sum(concatenated(polynomial::terms_of(a), polynomial::terms_of(b))); }

Sym multiply_terms(Sym a, Sym b) {
  using namespace polynomial;
  Terms terms;
  const Terms others = terms_of(b);
  for (const Term& x : terms_of(a)) {
    for (const Term& y : others) {
      terms.push_back({checked(static_cast<__int128>(x.coefficient) * y.coefficient),
                       monomial(concatenated(factors_of(x.monomial), factors_of(y.monomial)))});
    }
  }
  return sum(std::move(terms));
}

}  // namespace

const SymNode* Sym::constant_node(int64_t value) {
  // A prime, since sizes tend to be multiples of powers of two.
  constexpr size_t kRecent = 4093;
  static std::array<std::atomic<const SymNode*>, kRecent> recent{};
  auto& entry = recent[static_cast<uint64_t>(value) % kRecent];
  const SymNode* node = entry.load(std::memory_order_acquire);
  if (node == nullptr || node->value != value) {
    node = intern({.value = value, .range = {value, value}, .hint = value});
    entry.store(node, std::memory_order_release);
  }
  return node;
}

Sym Sym::size(const std::string& name, Interval range, int64_t hint) {
  ensure(range.lo <= range.hi, "size {} has the empty range [{}, {}]", name, range.lo, range.hi);
  return intern_or_fold(
      {.kind = Kind::Size, .name = name, .range = range, .hint = std::clamp(hint, range.lo, range.hi)});
}
Sym Sym::axis(int id, Sym extent) { return variable(Kind::Axis, id, extent); }
Sym Sym::data(int id, Sym bound) { return variable(Kind::Data, id, bound); }

int64_t apply(Kind kind, int64_t a, int64_t b) {
  switch (kind) {
    case Kind::Div:
      if (b == 0 || b == -1) return static_cast<int64_t>(static_cast<uint64_t>(a) * b);
      return (a / b) - static_cast<int64_t>(a % b != 0 && (a < 0) != (b < 0));
    case Kind::Mod:
      if (b == 0 || b == -1) return 0;
      return (a % b) + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
    case Kind::Min:
      return std::min(a, b);
    case Kind::Max:
      return std::max(a, b);
    case Kind::NonNegative:
      return static_cast<int64_t>(a >= 0);
    default:
      return static_cast<int64_t>(a == 0);
  }
}

Sym operator+(Sym a, Sym b) {
  if (a.constant() && b.constant()) return checked(static_cast<__int128>(a->value) + b->value);
  if (a == 0) return b;
  return b == 0 ? a : remembered<add_terms>(a, b);
}

Sym operator*(Sym a, Sym b) {
  if (a.constant() && b.constant()) return checked(static_cast<__int128>(a->value) * b->value);
  if (a == 1) return b;
  return b == 1 ? a : remembered<multiply_terms>(a, b);
}

namespace polynomial {

Sym atom(Kind kind, std::vector<Sym> operands) {
  if (kind == Kind::Min || kind == Kind::Max) std::ranges::sort(operands, precedes);
  const Sym a = operands.front();
  const Sym b = operands.back();
  return intern_or_fold({.kind = kind,
                         .operands = std::move(operands),
                         .range = atom_range(kind, a.range(), b.range()),
                         .hint = apply(kind, a.hint(), b.hint())});
}

Sym monomial(std::vector<Sym> factors) {
  if (factors.size() < 2) return factors.empty() ? Sym(1) : factors[0];
  std::ranges::sort(factors, precedes);
  SymNode node{.kind = Kind::Product, .operands = std::move(factors), .range = {1, 1}, .hint = 1};
  for (const Sym factor : node.operands) {
    node.range = node.range * factor.range();
    node.hint = saturating_product(node.hint, factor.hint());
  }
  return Sym(intern(std::move(node)));
}

Sym sum(Terms terms) {
  std::ranges::sort(terms, precedes, &Term::monomial);
  SymNode node{.kind = Kind::Sum, .range = {0, 0}};
  for (auto term = terms.begin(); term != terms.end();) {
    const Sym shared = term->monomial;
    __int128 total = 0;
    for (; term != terms.end() && term->monomial == shared; ++term) total += term->coefficient;
    const int64_t coefficient = checked(total);
    if (coefficient == 0) continue;
    node.range = node.range + (shared.range() * Interval{coefficient, coefficient});
    node.hint = saturated(static_cast<__int128>(node.hint) + saturating_product(coefficient, shared.hint()));
    if (shared == 1) {
      node.value = coefficient;
    } else {
      node.operands.push_back(shared);
      node.coefficients.push_back(coefficient);
    }
  }
  if (node.operands.empty()) return node.value;
  if (node.operands.size() == 1 && node.coefficients[0] == 1 && node.value == 0) return node.operands[0];
  return Sym(intern(std::move(node)));
}

Terms terms_of(Sym expression) {
  if (expression->kind != Kind::Sum && expression->kind != Kind::Constant) return {{1, expression}};
  Terms terms;
  for (size_t i = 0; i < expression->operands.size(); ++i) {
    terms.push_back({expression->coefficients[i], expression->operands[i]});
  }
  if (expression->value != 0) terms.push_back({expression->value, 1});
  return terms;
}

std::vector<Sym> factors_of(Sym monomial) {
  if (monomial->kind == Kind::Product || monomial->kind == Kind::Constant) return monomial->operands;
  return {monomial};
}

std::vector<Group> group_by_varying(Sym expression) {
  std::vector<Group> groups;
  for (const Term& term : terms_of(expression)) {
    std::vector<Sym> varying;
    std::vector<Sym> fixed;
    for (const Sym factor : factors_of(term.monomial)) (factor.varies() ? varying : fixed).push_back(factor);
    const Group part{monomial(varying), sum({{term.coefficient, monomial(fixed)}})};
    const auto found = std::ranges::find(groups, part.varying, &Group::varying);
    if (found == groups.end()) {
      groups.push_back(part);
    } else {
      found->coefficient = found->coefficient + part.coefficient;
    }
  }
  return groups;
}

Sym coefficient_of(Sym expression, Sym factor) {
  Terms terms;
  for (const Term& term : terms_of(expression)) {
    if (const auto quotient = divide_term(term, {1, factor})) terms.push_back(*quotient);
  }
  return sum(std::move(terms));
}

std::optional<Sym> divide_exactly(Sym dividend, Sym divisor) {
  if (divisor == 0) return std::nullopt;
  const Term leading = std::ranges::max(terms_of(divisor), lower_term);
  Terms quotient;
  while (dividend != 0) {
    const auto next = divide_term(std::ranges::max(terms_of(dividend), lower_term), leading);
    if (!next) return std::nullopt;
    quotient.push_back(*next);
    dividend = dividend - sum({*next}) * divisor;
  }
  return sum(std::move(quotient));
}

}  // namespace polynomial
}  // namespace kiln
