#include "format/expressions.h"

#include "shape/polynomial.h"
#include "support/containers.h"

namespace kiln::format {
namespace {

using Kind = Sym::Kind;

constexpr int kMostVariables = 1024;

std::string_view name_of(Kind kind) {
  switch (kind) {
    case Kind::Constant:
      return "constant";
    case Kind::Size:
      return "size";
    case Kind::Axis:
      return "axis";
    case Kind::Data:
      return "data";
    case Kind::Sum:
      return "sum";
    case Kind::Product:
      return "product";
    case Kind::Div:
      return "div";
    case Kind::Mod:
      return "mod";
    case Kind::Min:
      return "min";
    case Kind::Max:
      return "max";
    case Kind::NonNegative:
      return "non_negative";
    case Kind::Zero:
      return "zero";
  }
  return {};
}

Sym sum_of(const Json& row, const std::vector<Sym>& operands) {
  polynomial::Terms terms{{integer_in(row.at(2)), 1}};
  for (size_t i = 0; i < operands.size(); ++i) {
    terms = concatenated(std::move(terms), polynomial::terms_of(operands[i] * integer_in(row.at(3).at(i))));
  }
  return polynomial::sum(std::move(terms));
}

Sym product_of(const std::vector<Sym>& factors) {
  constexpr size_t kMostTerms = 4096;
  constexpr size_t kMostFactors = 256;
  Sym product = 1;
  for (const Sym factor : factors) {
    expect(polynomial::terms_of(product).size() * polynomial::terms_of(factor).size() <= kMostTerms,
           "a product has more than {} terms", kMostTerms);
    product = product * factor;
    for (const polynomial::Term& term : polynomial::terms_of(product)) {
      expect(polynomial::factors_of(term.monomial).size() <= kMostFactors, "a product has more than {} factors",
             kMostFactors);
    }
  }
  return product;
}

Sym leaf_of(const std::string& name, const Json& row, const std::vector<Sym>& operands) {
  if (name == "constant") return integer_in(row.at(2));
  if (name == "size") {
    const int64_t least = integer_in(row.at(3));
    return Sym::size(row.at(2), {least, integer_in(row.at(4), least)}, integer_in(row.at(5)));
  }
  expect(name == "axis" || name == "data", "an expression has the unknown kind {:?}", name);
  expect(!operands.at(0).varies(), "the bound of a variable varies");
  return (name == "axis" ? Sym::axis : Sym::data)(position_in(row.at(2), kMostVariables), operands[0]);
}

Sym expression_of(const Json& row, const std::vector<Sym>& x) {
  static const std::unordered_map<std::string_view, Sym (*)(Sym, Sym)> kBinary = {
      {"div", operator/}, {"mod", operator%}, {"min", min}, {"max", max}};
  const std::string name = row.at(0);
  if (const auto found = kBinary.find(name); found != kBinary.end()) return found->second(x.at(0), x.at(1));
  if (name == "sum") return sum_of(row, x);
  if (name == "product") return product_of(x);
  if (name == "non_negative") return x.at(0) >= 0;
  return name == "zero" ? equal(x.at(0), 0) : leaf_of(name, row, x);
}

}  // namespace

int ExpressionWriter::add(Sym expression) {
  if (const auto found = positions_.find(expression); found != positions_.end()) return found->second;
  const Kind kind = expression->kind;
  Json row = Json::array({name_of(kind), mapped(expression->operands, [&](Sym operand) { return add(operand); })});
  if (kind == Kind::Size) {
    row.insert(row.end(), {expression->name, expression.range().lo, expression.range().hi, expression.hint()});
  } else if (kind <= Kind::Sum) {
    row.push_back(expression->value);
  }
  if (kind == Kind::Sum) row.push_back(expression->coefficients);
  rows_.push_back(std::move(row));
  return positions_[expression] = static_cast<int>(rows_.size()) - 1;
}

std::vector<Sym> read_expressions(const Json& table, bool trusted) {
  // Messages write sizes out in full.
  constexpr int64_t kMostParts = int64_t{1} << 20;
  std::vector<Sym> expressions;
  std::vector<int64_t> parts;
  for (const Json& row : table) {
    int64_t own_parts = 1;
    const auto operands = mapped(row.at(1), [&](const Json& operand) {
      const int position = position_in(operand, expressions.size());
      own_parts = std::min(own_parts + parts[position], kMostParts + 1);
      return expressions[position];
    });
    expressions.push_back(expression_of(row, operands));
    parts.push_back(own_parts);
    expect(trusted || expressions.back().varies() || own_parts <= kMostParts, "a size has more than {} parts",
           kMostParts);
  }
  return expressions;
}

}  // namespace kiln::format
