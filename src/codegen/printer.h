// Prints one task's expressions as C++ statements, each value once in a scope. Both targets use it.
#pragma once

#include <map>

#include "codegen/plan_writer.h"

namespace kiln {

// Whether 32 bits hold the number, with room for the padding of windows and tiles.
Sym is_narrow(Sym number);

// How generated code names a type in memory, and in registers.
std::string storage_name(DType type);
std::string register_name(DType type);
std::string literal_text(Scalar value, DType type);

class Printer {
 public:
  // With `narrow`, indices have 32 bits, which `assumptions()` then makes a condition.
  Printer(PlanWriter& writer, const Task& task, bool narrow);

  ExprPool& pool() const { return *task_.pool; }
  // Each generated function reads these from `const i64* args`.
  const std::vector<plan::Argument>& arguments() const { return arguments_; }
  // What the code printed so far takes for granted about sizes.
  Sym assumptions() const { return assumptions_; }
  void assume(Sym condition) { assumptions_ = assumptions_ & condition; }
  std::string index_type() const { return narrow_ ? "i32" : "i64"; }

  // A shortcut may give other code for an operation.
  using Shortcut = std::optional<std::string> (*)(Printer&, Expr);
  void use_shortcuts(Shortcut shortcut) { shortcut_ = shortcut; }

  // Prints with integers as arguments, for code that tasks of different fixed sizes should share.
  void with_numbers_as_arguments(const std::function<void()>& body);

  // The same for one integer, wherever it occurs from now on.
  void pass_as_argument(Sym number) { passed_number_ = number; }

  // Returns a function whose statements `body` prints. One that evaluates a check must not return early.
  std::string function(std::string_view signature, const std::function<void()>& body);
  template <class... Args>
  void line(Pattern<Args...> pattern, const Args&... arguments) {
    code_.append(2 * scopes_.size(), ' ').append(text<Args...>(pattern, arguments...)).push_back('\n');
  }
  void block(const std::string& head, const std::function<void()>& body, std::string_view after = "");
  std::string fresh_name(std::string_view prefix) { return text("{}{}", prefix, names_++); }

  // A new loop variable in [0, extent), whose value is this code.
  Sym variable(Sym extent, std::string code);
  // A size that travels as an argument even where it is constant, so that more tasks share the code.
  std::string argument(Sym size);
  std::string pointer(const Binding& binding);
  std::string pointer(int slot) { return pointer(task_.slots[slot]); }
  std::string index(Sym expression);
  std::string condition(Sym expression);
  std::string value(Expr expression);
  // The value before its last rounding to half precision, for a store that rounds anyway.
  std::string unrounded(Expr expression);
  void define(Expr expression, std::string code) { scopes_.back().values[expression] = std::move(code); }
  // Prints what does not depend on these variables, ahead of their loop.
  void hoist(const std::vector<Expr>& roots, const std::vector<Sym>& variables);
  // The running total with one more element combined in.
  std::string accumulated(Expr reduction, Expr element, const std::string& total);
  // The condition under which a store may happen, or nothing if it always may.
  std::string store_condition(const Store& store);

  // Makes loads of `width` neighbours into one, where they are aligned or, with `may_assume`, could be.
  void vectorize_loads(const std::vector<Expr>& roots, int width, bool may_assume);
  // Whether these places are such neighbours.
  bool is_vector(const std::vector<Expr>& places, bool may_assume);
  // The loaded vector that has exactly these lanes, if there is one.
  std::optional<std::string> whole_vector(const std::vector<Expr>& lanes);
  // Prints the load that gives this element, with no conversion that would wait for it.
  void start_load(Expr load);

 private:
  struct Scope {
    std::unordered_map<Expr, std::string> values;
    std::unordered_map<Expr, std::string> loaded;  // By the first element of each load.
    std::unordered_map<Sym, std::string> indices;
  };
  struct Lane {
    Expr first;
    int position;
    int width;
  };

  template <class Key>
  const std::string* find(std::unordered_map<Key, std::string> Scope::* table, Key key) const;
  std::string declare(const plan::Argument& argument, const std::string& type, std::string_view prefix);
  std::string status();
  std::string constant(std::string_view type, const std::string& code);
  std::string atom(Sym expression);
  std::string sum(Sym expression, bool wide);
  // An offset may wrap on its way to a small result. An operand of a division or a comparison, or a value, may not.
  bool needs_64_bits(Sym expression);
  std::string operation(Expr expression);

  Lane lane_of(Expr load) const;

  PlanWriter& writer_;
  const Task& task_;
  bool narrow_;
  Shortcut shortcut_ = nullptr;
  bool passes_numbers_ = false;
  std::optional<Sym> passed_number_;
  Sym assumptions_ = 1;
  std::vector<plan::Argument> arguments_;
  std::vector<std::pair<plan::Argument, std::string>> uses_;
  std::unordered_map<Sym, std::string> variables_;
  std::unordered_map<Expr, Lane> lanes_;

  // Of the current function.
  std::map<int, std::string> declarations_;
  std::vector<Scope> scopes_;
  std::string code_;
  int names_ = 0;
  bool checks_ = false;
};

}  // namespace kiln
