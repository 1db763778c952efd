#include "codegen/printer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <ranges>

#include "shape/polynomial.h"
#include "support/containers.h"
#include "support/hash.h"

namespace kiln {
namespace {

using Kind = ExprNode::Kind;

// A hash that ignores which sizes occur. Ordering by it prints tasks that differ only in their sizes alike.
uint64_t outline(Sym expression) {
  if (!expression.varies()) return 0;
  uint64_t hash = mix(static_cast<uint64_t>(expression->kind), expression->value);
  if (expression->kind == Sym::Kind::Axis || expression->kind == Sym::Kind::Data) return hash;
  for (const Sym operand : expression->operands) hash += mix(1, outline(operand));
  return hash;
}

std::vector<Sym> in_outline_order(std::vector<Sym> expressions) {
  std::ranges::stable_sort(expressions, {}, outline);
  return expressions;
}

Sym without_constant(Sym expression) {
  const bool has_one = expression->kind == Sym::Kind::Sum || expression->kind == Sym::Kind::Constant;
  return has_one ? expression - expression->value : expression;
}

bool is_logical(Sym atom) {
  return atom->kind >= Sym::Kind::NonNegative ||
         std::ranges::all_of(atom->operands, [](Sym operand) { return operand.range() == Interval{0, 1}; });
}

bool needs_rounding(Expr apply) {
  using enum ScalarOp;
  return is_half(apply->dtype) && !contains(std::array{Neg, Abs, Min, Max, Select, Copysign, Bitcast}, apply->op);
}

}  // namespace

Sym is_narrow(Sym number) {
  constexpr int64_t kLimit = int64_t{1} << 30;
  // The extremes of int64 would overflow a symbolic comparison.
  if (const auto fixed = number.constant()) return *fixed < kLimit && *fixed > -kLimit;
  return (number < kLimit) & (number > -kLimit);
}

std::string storage_name(DType type) {
  return std::array{"bool", "u8", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64"}[static_cast<int>(type)];
}

std::string register_name(DType type) { return storage_name(compute_type(type)); }

std::string literal_text(Scalar value, DType type) {
  if (!is_float(type)) {
    return value.integer == INT64_MIN ? "i64(1ULL << 63)" : text("{}({}LL)", register_name(type), value.integer);
  }
  if (std::isfinite(value.real)) return text("{}({:#})", register_name(type), value.real);
  return text("{}(bitcast<f32>({:#x}U))", register_name(type), std::bit_cast<uint32_t>(static_cast<float>(value.real)));
}

Printer::Printer(PlanWriter& writer, const Task& task, bool narrow) : writer_(writer), task_(task), narrow_(narrow) {
  if (narrow) assume(is_narrow(task.largest_count));
}

std::string Printer::function(std::string_view signature, const std::function<void()>& body) {
  declarations_.clear();
  scopes_.assign(1, {});
  code_.clear();
  names_ = 0;
  checks_ = false;
  lanes_.clear();
  body();
  if (checks_) line("report({}, failure);", status());
  return text("{} {{\n{}{}{}}}\n", signature, join(std::views::values(declarations_), ""),
              checks_ ? "  Failure failure{};\n" : "", code_);
}

void Printer::block(const std::string& head, const std::function<void()>& body, std::string_view after) {
  line("{} {{", head);
  scopes_.emplace_back();
  body();
  scopes_.pop_back();
  line("}}{}", after);
}

template <class Key>
const std::string* Printer::find(std::unordered_map<Key, std::string> Scope::* table, Key key) const {
  for (const Scope& scope : std::views::reverse(scopes_)) {
    if (const auto found = (scope.*table).find(key); found != (scope.*table).end()) return &found->second;
  }
  return nullptr;
}

Sym Printer::variable(Sym extent, std::string code) {
  const Sym axis = Sym::axis(kFirstFreeAxis + static_cast<int>(variables_.size()), extent);
  variables_[axis] = std::move(code);
  return axis;
}

std::string Printer::declare(const plan::Argument& argument, const std::string& type, std::string_view prefix) {
  // Arguments are told apart by their use too, so that a chance equality changes no code.
  const bool is_number =
      std::holds_alternative<Sym>(argument) && std::get<Sym>(argument).constant() && prefix == "size";
  const int position = position_or_append(
      uses_, std::pair(argument, text("{}{}{}", type, prefix, is_number && passes_numbers_ ? uses_.size() : 0)));
  if (position == std::ssize(arguments_)) arguments_.push_back(argument);
  const std::string name = text("{}{}", prefix, position);
  declarations_[position] = text("  const auto {} = ({})args[{}];\n", name, type, position);
  return name;
}

void Printer::with_numbers_as_arguments(const std::function<void()>& body) {
  passes_numbers_ = true;
  body();
  passes_numbers_ = false;
}

std::string Printer::argument(Sym size) {
  if (narrow_) assume(is_narrow(size));
  return declare(size, index_type(), "size");
}

std::string Printer::pointer(const Binding& binding) {
  return declare(writer_.pointer(binding), storage_name(writer_.buffer(binding).dtype) + "*", "tensor");
}

std::string Printer::status() { return declare(plan::Pointer{{plan::Storage::Kind::Status}}, "Failure*", "status"); }

std::string Printer::constant(std::string_view type, const std::string& code) {
  const std::string name = fresh_name("v");
  line("const {} {} = {};", type, name, code);
  return name;
}

std::string Printer::atom(Sym expression) {
  const Sym::Kind kind = expression->kind;
  if (kind == Sym::Kind::Axis) {
    ensure(variables_.contains(expression), "{} uses the unbound variable {}", task_.name, expression);
    return text("{}({})", index_type(), variables_[expression]);
  }
  if (kind == Sym::Kind::Data) return text("{}({})", index_type(), value(pool().at(expression)));
  if (const std::string* known = find(&Scope::indices, expression)) return *known;
  const auto& operands = expression->operands;
  const bool wide = !is_logical(expression) && (needs_64_bits(operands[0]) || needs_64_bits(operands[1]));
  const std::string type = wide ? "i64" : index_type();
  std::string code;
  if (kind == Sym::Kind::Div || kind == Sym::Kind::Mod) {
    const Sym dividend = operands[0];
    const Sym divisor = operands[1];
    const bool plain = always(dividend >= 0) && !divisor.varies() && always(divisor >= 0);
    const std::string first = sum(dividend, wide);
    code = text("{}{}<{}>({}, {})", plain ? "" : "floor_", kind == Sym::Kind::Div ? "quotient" : "modulo", type, first,
                sum(plain ? max(divisor, 1) : divisor, wide));
  } else if (is_logical(expression)) {
    code = condition(expression);
  } else {
    const auto both = mapped(in_outline_order(operands), [&](Sym operand) { return sum(operand, wide); });
    code = text("op::{}<{}>({})", kind == Sym::Kind::Min ? "min" : "max", type, join(both));
  }
  return scopes_.back().indices[expression] = constant(type, code);
}

bool Printer::needs_64_bits(Sym expression) {
  if (!narrow_ || expression->kind == Sym::Kind::Axis || expression->kind == Sym::Kind::Data) return false;
  if (expression.range().lo > INT32_MIN && expression.range().hi < INT32_MAX) return false;
  // The lanes of a vector differ by a small constant, and then share one condition.
  constexpr int64_t kSmall = 1 << 20;
  const bool has_small = expression->kind == Sym::Kind::Sum && std::abs(expression->value) < kSmall;
  const Sym fits =
      polynomial::magnitude_below(has_small ? without_constant(expression) : expression, INT32_MAX - kSmall);
  if (always(fits)) return false;
  // A task whose tensors are always small has no other variant to turn to.
  if (never(fits) || always(is_narrow(task_.largest_count))) return true;
  assume(fits);
  return false;
}

std::string Printer::index(Sym expression) { return sum(expression, false); }

std::string Printer::sum(Sym expression, bool wide) {
  if (const auto number = expression.constant(); number && !passes_numbers_ && expression != passed_number_) {
    if (narrow_ && !wide) assume(is_narrow(expression));
    return *number == INT64_MIN ? literal_text({.integer = *number}, DType::I64) : text("{}", *number);
  }
  if (!expression.varies()) return wide ? declare(expression, "i64", "size") : argument(expression);
  auto groups = polynomial::group_by_varying(expression);
  std::ranges::stable_sort(groups, std::greater(), [](const auto& group) { return outline(group.varying); });
  std::vector<std::string> terms;
  for (const auto& [varying, coefficient] : groups) {
    auto factors = mapped(in_outline_order(polynomial::factors_of(varying)), [&](Sym factor) { return atom(factor); });
    if (varying == 1) {
      // The lanes of a vector then share one argument.
      const Sym sizes = without_constant(coefficient);
      if (sizes != 0) terms.push_back(sum(sizes, wide));
      if (sizes != coefficient) terms.push_back(sum(coefficient - sizes, wide));
      continue;
    }
    if (wide) factors[0] = text("i64({})", factors[0]);
    if (coefficient != 1) factors.push_back(sum(coefficient, wide));
    terms.push_back(join(factors, " * "));
  }
  return terms.size() == 1 ? terms[0] : text("({})", join(terms, " + "));
}

std::string Printer::condition(Sym expression) {
  if (!expression.varies()) return text("({} != 0)", index(expression));
  const auto& operands = expression->operands;
  switch (expression->kind) {
    case Sym::Kind::NonNegative:
      return text("({} >= 0)", sum(operands[0], needs_64_bits(operands[0])));
    case Sym::Kind::Zero:
      return text("({} == 0)", sum(operands[0], needs_64_bits(operands[0])));
    case Sym::Kind::Min:
    case Sym::Kind::Max:
      if (is_logical(expression)) {
        const auto parts = mapped(in_outline_order(operands), [&](Sym operand) { return condition(operand); });
        return text("({})", join(parts, expression->kind == Sym::Kind::Min ? " & " : " | "));
      }
      [[fallthrough]];
    default:
      return text("({} != 0)", index(expression));
  }
}

std::string Printer::operation(Expr expression) {
  if (auto code = shortcut_ != nullptr ? shortcut_(*this, expression) : std::nullopt) return *std::move(code);
  const auto operands = mapped(expression->operands, [&](Expr operand) { return value(operand); });
  const DType from = expression->operands[0]->dtype;
  if (expression->op == ScalarOp::Cast) {
    if (compute_type(from) == compute_type(expression->dtype)) return operands[0];
    return text("cast<{}>({})", register_name(expression->dtype), operands[0]);
  }
  if (expression->op == ScalarOp::Bitcast) {
    return text("widen(bitcast<{}>(narrow<{}>({})))", storage_name(expression->dtype), storage_name(from), operands[0]);
  }
  return text("op::{}({})", expression->op, join(operands));
}

std::string Printer::unrounded(Expr expression) {
  if (expression->kind != Kind::Apply || !needs_rounding(expression)) return value(expression);
  return operation(expression);
}

Printer::Lane Printer::lane_of(Expr load) const {
  const auto found = lanes_.find(load);
  return found == lanes_.end() ? Lane{load, 0, 1} : found->second;
}

void Printer::start_load(Expr load) {
  const auto [first, position, width] = lane_of(load);
  if (find(&Scope::loaded, first) != nullptr) return;
  const std::string base = pointer(first->slot);
  const std::string offset = index(first->index);
  const std::string guard = first->guard == 1 ? "" : condition(first->guard);
  std::string code = text("{}[{}]", base, offset);
  if (width > 1) {
    code = text("load_vector<{}>({} + {}{})", width, base, offset, guard.empty() ? "" : ", " + guard);
  } else if (!guard.empty()) {
    code = text("{} ? {} : {}{{}}", guard, code, storage_name(load->dtype));
  }
  scopes_.back().loaded[first] = constant("auto", code);
}

std::optional<std::string> Printer::whole_vector(const std::vector<Expr>& lanes) {
  for (int lane = 0; lane < std::ssize(lanes); ++lane) {
    const auto [first, position, width] = lane_of(lanes[lane]);
    if (first != lanes[0] || position != lane || width != std::ssize(lanes) || width == 1) return std::nullopt;
  }
  start_load(lanes[0]);
  return *find(&Scope::loaded, lanes[0]);
}

std::string Printer::value(Expr expression) {
  if (expression->kind == Kind::Literal && expression->dtype == DType::I64 && passes_numbers_) {
    return declare(Sym(expression->literal.integer), "i64", "size");
  }
  if (expression->kind == Kind::Literal) return literal_text(expression->literal, expression->dtype);
  if (const std::string* known = find(&Scope::values, expression)) return *known;
  std::string code;
  switch (expression->kind) {
    case Kind::Index:
      code = expression->dtype == DType::Bool ? condition(expression->index)
                                              : sum(expression->index, needs_64_bits(expression->index));
      break;
    case Kind::Load: {
      start_load(expression);
      const auto [first, position, width] = lane_of(expression);
      code = text("widen({}{})", *find(&Scope::loaded, first), width == 1 ? "" : text("[{}]", position));
      break;
    }
    case Kind::Apply:
      code = operation(expression);
      if (needs_rounding(expression)) code = text("rounded<{}>({})", storage_name(expression->dtype), code);
      break;
    case Kind::Check: {
      checks_ = true;
      const std::string operand = value(expression->operands[0]);
      const std::string number = declare(Sym(writer_.check_number(task_.checks[expression->slot])), "i32", "check");
      const std::string bound = argument(expression->index);
      code = text("checked<{}>(failure, {}, {}, {}, {})", expression->wraps, number, operand, bound,
                  condition(expression->guard));
      break;
    }
    default:
      ensure(false, "{} uses a reduction before its loop", task_.name);
  }
  const std::string name = constant(register_name(expression->dtype), code);
  define(expression, name);
  return name;
}

void Printer::hoist(const std::vector<Expr>& roots, const std::vector<Sym>& variables) {
  walk(
      roots, [](Expr) {},
      [&](Expr expression) {
        if (find(&Scope::values, expression) != nullptr) return false;
        const bool varies = std::ranges::find_first_of(expression->free_axes, variables) != expression->free_axes.end();
        if (!varies && collect({expression}, Kind::Product).empty()) {
          value(expression);
          return false;
        }
        return true;
      });
}

std::string Printer::accumulated(Expr reduction, Expr element, const std::string& total) {
  const bool is_dot = reduction->op == ScalarOp::Add && is_float(reduction->dtype) && element->is(ScalarOp::Mul);
  if (!is_dot) return text("op::{}({}, {})", reduction->op, total, value(element));
  const std::string first = value(element->operands[0]);
  return text("op::fma({}, {}, {})", first, value(element->operands[1]), total);
}

std::string Printer::store_condition(const Store& store) {
  std::vector<std::string> conditions;
  if (store.condition != nullptr) conditions.push_back(value(store.condition));
  const bool is_state = writer_.buffer(task_.slots[store.place->slot]).storage.kind == plan::Storage::Kind::Input;
  if (is_state && !writer_.plan().checks.empty()) conditions.push_back(text("{}->check == 0", status()));
  return join(conditions, " && ");
}

bool Printer::is_vector(const std::vector<Expr>& places, bool may_assume) {
  const Expr first = places[0];
  const int width = static_cast<int>(places.size());
  for (int lane = 1; lane < width; ++lane) {
    if (places[lane]->index != first->index + lane || places[lane]->guard != first->guard) return false;
  }
  const int alignment = std::min(width, plan::kAlignment / byte_size(first->dtype));
  const Sym aligned = always_divisible(first->index + task_.slots[first->slot].start, alignment);
  if (width == 1 || never(aligned) || (!may_assume && !always(aligned))) return false;
  assume(aligned);
  return true;
}

void Printer::vectorize_loads(const std::vector<Expr>& roots, int width, bool may_assume) {
  if (width == 1) return;
  std::vector<std::vector<Expr>> runs;
  std::map<std::tuple<int, const SymNode*, const SymNode*>, size_t> run_of;
  const auto is_new = [&](Expr expression) { return find(&Scope::values, expression) == nullptr; };
  walk(
      roots,
      [&](Expr load) {
        if (load->kind != Kind::Load || lanes_.contains(load) || find(&Scope::loaded, load) != nullptr) return;
        const auto key = std::tuple(load->slot, load->guard.operator->(), without_constant(load->index).operator->());
        const auto [entry, added] = run_of.try_emplace(key, runs.size());
        if (added) runs.emplace_back();
        runs[entry->second].push_back(load);
      },
      is_new);
  for (std::vector<Expr>& run : runs) {
    std::ranges::sort(run, {}, [](Expr load) { return (load->index - without_constant(load->index)).hint(); });
    for (size_t start = 0; start + width <= run.size(); ++start) {
      if (!is_vector(slice_of(run, start, start + width), may_assume)) continue;
      for (int lane = 0; lane < width; ++lane) lanes_[run[start + lane]] = {run[start], lane, width};
      start += width - 1;
    }
  }
}

}  // namespace kiln
