// Symbolic integers as a table, whose rows refer to earlier rows by their positions.
#pragma once

#include <unordered_map>

#include "format/json.h"
#include "shape/sym.h"

namespace kiln::format {

class ExpressionWriter {
 public:
  // The position of the expression's row.
  int add(Sym expression);
  const Json& table() const { return rows_; }

 private:
  Json rows_ = Json::array();
  std::unordered_map<Sym, int> positions_;
};

// Refuses a table that would take unbounded time or memory. A `trusted` one may have sizes of any length.
std::vector<Sym> read_expressions(const Json& table, bool trusted);

}  // namespace kiln::format
