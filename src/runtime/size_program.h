// Many Syms as one flat list of instructions over an array of values.
#pragma once

#include <span>
#include <unordered_map>

#include "shape/sym.h"

namespace kiln::runtime {

class SizeProgram {
 public:
  // The position of the expression's value. Shared parts are computed once.
  int add(Sym expression);
  int position(Sym expression) const { return positions_.at(expression); }

  // Every Size that an added expression depends on.
  const std::vector<Sym>& symbols() const { return symbols_; }
  // The constants, and the least value of each symbol.
  const std::vector<int64_t>& initial_values() const { return initial_values_; }
  // Computes all values from those of the symbols. Overflow saturates, so that a huge size never passes for a small
  // one.
  void evaluate(std::span<int64_t> values) const;

 private:
  // Sum stands for `a * b + c`, which serves products too.
  struct Instruction {
    Sym::Kind kind;
    int result, a, b, c;
  };

  int reserve(int64_t initial_value);
  int emit(Sym::Kind kind, int a, int b, int c);
  int lower(Sym expression);

  std::unordered_map<Sym, int> positions_;
  std::vector<Sym> symbols_;
  std::vector<int64_t> initial_values_;
  std::vector<Instruction> instructions_;
};

}  // namespace kiln::runtime
