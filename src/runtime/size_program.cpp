#include "runtime/size_program.h"

#include "support/error.h"
#include "support/saturate.h"

namespace kiln::runtime {

int SizeProgram::add(Sym expression) {
  if (const auto found = positions_.find(expression); found != positions_.end()) return found->second;
  const int position = lower(expression);
  positions_.emplace(expression, position);
  return position;
}

int SizeProgram::reserve(int64_t initial_value) {
  initial_values_.push_back(initial_value);
  return static_cast<int>(initial_values_.size()) - 1;
}

int SizeProgram::emit(Sym::Kind kind, int a, int b, int c) {
  instructions_.push_back({kind, reserve(0), a, b, c});
  return instructions_.back().result;
}

int SizeProgram::lower(Sym expression) {
  using Kind = Sym::Kind;
  ensure(!expression.varies(), "a plan holds {}, which depends on more than sizes", expression);
  const auto& operands = expression->operands;
  switch (expression->kind) {
    case Kind::Constant:
      return reserve(expression->value);
    case Kind::Size:
      symbols_.push_back(expression);
      return reserve(expression.range().lo);
    case Kind::Sum: {
      int sum = add(expression->value);
      for (size_t i = 0; i < operands.size(); ++i) {
        sum = emit(Kind::Sum, add(operands[i]), add(expression->coefficients[i]), sum);
      }
      return sum;
    }
    case Kind::Product: {
      int product = add(operands.front());
      for (size_t i = 1; i < operands.size(); ++i) product = emit(Kind::Sum, product, add(operands[i]), add(0));
      return product;
    }
    default:
      return emit(expression->kind, add(operands.front()), add(operands.back()), 0);
  }
}

void SizeProgram::evaluate(std::span<int64_t> values) const {
  for (const auto& [kind, result, a, b, c] : instructions_) {
    if (kind == Sym::Kind::Sum) {
      values[result] = saturated((__int128{values[a]} * values[b]) + values[c]);
    } else {
      values[result] = apply(kind, values[a], values[b]);
    }
  }
}

}  // namespace kiln::runtime
