// What an engine accepts: checks a call's inputs, and derives the symbols' values from their sizes.
#pragma once

#include "runtime/engine.h"
#include "runtime/program.h"

namespace kiln::runtime {

class Signature {
 public:
  // `device` is where the caller's tensors lie. Adds the expressions that it needs to the program.
  Signature(Program& program, Device device);

  // Checks the number, rank, type and device of the inputs, and lists their dimensions and then the size inputs.
  void gather_sizes(const Call& call, std::vector<int64_t>& given) const;
  // Evaluates the frame for these sizes, and checks their ranges and that they agree.
  void bind(std::span<const int64_t> given, Frame& frame) const;
  void check(const Requirement& requirement, const Frame& frame) const;

 private:
  struct GivenSize {
    Sym size;
    int position;
    std::string description;
  };
  // given == scale * symbol + rest
  struct Binding {
    int given;
    Sym symbol;
    int position;
    Sym scale;
    Sym rest;
  };

  void solve(SizeProgram& sizes);
  const Binding* binding_of(Sym symbol) const;
  int64_t solve_for(const Binding& binding, int64_t given, Frame& frame) const;
  [[noreturn]] void reject_range(const Binding& binding, int64_t given) const;
  [[noreturn]] void reject_size(const GivenSize& expected, int64_t given, const Frame& frame) const;
  std::string describe_symbols(Sym expression, const Frame& frame) const;

  const Program& program_;
  const plan::Plan& plan_;
  Device device_;
  std::vector<GivenSize> given_;
  std::vector<Binding> bindings_;
};

}  // namespace kiln::runtime
