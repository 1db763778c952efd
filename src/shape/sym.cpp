// Walks over expressions: substitution, questions about leaves, and printing.
#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>

#include "shape/polynomial.h"
#include "support/containers.h"
#include "support/text.h"

namespace kiln {
namespace {

using Kind = Sym::Kind;

bool is_leaf(Sym expression) { return expression->kind >= Kind::Size && expression->kind <= Kind::Data; }

bool is_relation(Sym expression) { return expression->kind == Kind::NonNegative || expression->kind == Kind::Zero; }

Sym rebuild(Sym original, const std::vector<Sym>& operands) {
  const Sym a = operands.front();
  const Sym b = operands.back();
  switch (original->kind) {
    case Kind::Sum: {
      polynomial::Terms terms{{original->value, 1}};
      for (size_t i = 0; i < operands.size(); ++i) {
        terms = concatenated(std::move(terms), polynomial::terms_of(operands[i] * original->coefficients[i]));
      }
      return polynomial::recombine(polynomial::sum(std::move(terms)));
    }
    case Kind::Product: {
      Sym product = 1;
      for (const Sym factor : operands) product = product * factor;
      return product;
    }
    case Kind::Div:
      return a / b;
    case Kind::Mod:
      return a % b;
    case Kind::Min:
      return min(a, b);
    case Kind::Max:
      return max(a, b);
    case Kind::NonNegative:
      return a >= 0;
    default:
      return equal(a, 0);
  }
}

Sym substitute(Sym expression, const std::function<Sym(Sym)>& replace, std::unordered_map<Sym, Sym>& done) {
  if (expression.constant()) return expression;
  if (is_leaf(expression)) return replace(expression);
  if (const auto found = done.find(expression); found != done.end()) return found->second;
  const auto operands = mapped(expression->operands, [&](Sym operand) { return substitute(operand, replace, done); });
  return done[expression] = operands == expression->operands ? expression : rebuild(expression, operands);
}

void collect_leaves(Sym expression, std::unordered_set<Sym>& seen, std::vector<Sym>& found) {
  if (is_leaf(expression)) {
    position_or_append(found, expression);
  } else if (!expression.constant() && seen.insert(expression).second) {
    for (const Sym operand : expression->operands) collect_leaves(operand, seen, found);
  }
}

std::string factor_text(Sym expression) {
  const bool bare = expression->kind < Kind::Sum || expression->kind == Kind::Min || expression->kind == Kind::Max;
  return bare ? to_string(expression) : text("({})", expression);
}

std::string sum_text(Sym expression) {
  auto terms = polynomial::terms_of(expression);
  std::ranges::stable_partition(terms, [](const auto& term) { return term.coefficient > 0; });
  std::string printed;
  for (const auto& [coefficient, monomial] : terms) {
    auto factors = mapped(polynomial::factors_of(monomial), factor_text);
    if (std::abs(coefficient) != 1 || factors.empty())
      factors.insert(factors.begin(), text("{}", std::abs(coefficient)));
    if (!printed.empty()) printed += coefficient > 0 ? " + " : " - ";
    if (printed.empty() && coefficient < 0) printed += '-';
    printed += join(factors, "*");
  }
  return printed;
}

// Writes `difference` against zero with positive terms on both sides.
std::string relation_text(Sym difference, std::string_view relation) {
  auto terms = polynomial::terms_of(difference);
  std::erase_if(terms, [](const auto& term) { return term.coefficient < 0; });
  const Sym left = polynomial::sum(std::move(terms));
  const Sym right = left - difference;
  if (is_relation(left) && right == 1) return to_string(left);
  const auto side = [](Sym each) { return is_relation(each) ? factor_text(each) : to_string(each); };
  return text("{} {} {}", side(left), relation, side(right));
}

}  // namespace

Sym operator-(Sym a) { return a * -1; }
Sym operator-(Sym a, Sym b) { return a + -b; }

Sym substitute(Sym expression, const std::function<Sym(Sym)>& replace) {
  std::unordered_map<Sym, Sym> done;
  return substitute(expression, replace, done);
}

Sym substitute(Sym expression, const std::vector<Sym>& leaves, const std::vector<Sym>& replacements) {
  return substitute(expression, [&](Sym leaf) {
    const auto found = std::ranges::find(leaves, leaf);
    return found == leaves.end() ? leaf : replacements[found - leaves.begin()];
  });
}

std::vector<Sym> leaves(Sym expression) {
  std::unordered_set<Sym> seen;
  std::vector<Sym> found;
  collect_leaves(expression, seen, found);
  return found;
}

bool depends_on(Sym expression, Sym leaf) { return contains(leaves(expression), leaf); }

std::optional<Sym> stride_of(Sym expression, Sym leaf) {
  if (leaf.constant()) return Sym(0);
  const Sym stride = polynomial::coefficient_of(expression, leaf);
  if (depends_on(stride, leaf) || depends_on(expression - stride * leaf, leaf)) return std::nullopt;
  return stride;
}

Sym always_divisible(Sym expression, int64_t factor) {
  Sym condition = 1;
  for (const auto& group : polynomial::group_by_varying(expression)) {
    condition = condition & equal(group.coefficient % factor, 0);
  }
  return condition;
}

std::string to_string(Sym expression) {
  const auto& operands = expression->operands;
  switch (expression->kind) {
    case Kind::Constant:
      return text("{}", expression->value);
    case Kind::Size:
      return expression->name;
    case Kind::Axis:
      return text("i{}", expression->value);
    case Kind::Data:
      return text("data{}", expression->value);
    case Kind::Sum:
    case Kind::Product:
      return sum_text(expression);
    case Kind::Div:
      return text("{} // {}", factor_text(operands[0]), factor_text(operands[1]));
    case Kind::Mod:
      return text("{} % {}", factor_text(operands[0]), factor_text(operands[1]));
    case Kind::Min:
      return text("min({})", join(operands));
    case Kind::Max:
      return text("max({})", join(operands));
    case Kind::NonNegative:
      return relation_text(operands[0], ">=");
    default:
      return relation_text(operands[0], "==");
  }
}

}  // namespace kiln
