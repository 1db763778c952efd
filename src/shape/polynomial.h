// The canonical form behind Sym, for use inside this folder.
#pragma once

#include "shape/sym.h"

namespace kiln::polynomial {

struct Term {
  int64_t coefficient;
  Sym monomial;  // An atom, a Product, or 1 for the constant term.
};
using Terms = std::vector<Term>;

// Interns an atom as it is, with no simplification but that a known value becomes a constant.
Sym atom(Sym::Kind kind, std::vector<Sym> operands);
Sym monomial(std::vector<Sym> factors);
Sym sum(Terms terms);
Terms terms_of(Sym expression);
std::vector<Sym> factors_of(Sym monomial);

// One part of `expression == the sum of coefficient * varying`, where coefficients depend on sizes alone.
struct Group {
  Sym varying;  // 1 for the part that does not vary.
  Sym coefficient;
};
std::vector<Group> group_by_varying(Sym expression);

// The polynomial that multiplies `factor` in the expression.
Sym coefficient_of(Sym expression, Sym factor);
std::optional<Sym> divide_exactly(Sym dividend, Sym divisor);
// An upper or a lower bound in terms of sizes alone.
std::optional<Sym> bound(Sym expression, bool upper);
bool proves_non_negative(Sym expression);
// A condition on sizes under which the expression lies strictly between -limit and limit.
Sym magnitude_below(Sym expression, int64_t limit);
// Undoes the splitting of an index into quotient and remainder.
Sym recombine(Sym expression);

}  // namespace kiln::polynomial
