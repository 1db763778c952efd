// Loop nests for the CPU. The innermost loop runs along memory, and the compiler vectorizes it.
#include "codegen/access.h"
#include "codegen/cpu/kernel.h"
#include "support/containers.h"

namespace kiln::cpu {
namespace {

using Kind = ExprNode::Kind;

// Running totals for this many columns stay in the first-level cache.
constexpr int kChunk = 1024;
constexpr int kLongestFloatSum = 4096;

Axis named_axis(Printer& out, Expr reduction, const std::string& name) {
  const Sym extent = reduced_axis(reduction).extent;
  return {out.variable(extent, name), extent};
}

Expr element_at(Printer& out, Expr reduction, const Axis& axis) {
  return Substitution(out.pool(), {reduction->index}, {axis.variable})(reduction->operands[0]);
}

std::string identity_text(Expr reduction) {
  return literal_text(identity_of(reduction->op, reduction->dtype), reduction->dtype);
}

// A float32 total rounds away more of each element as it grows, so a long one is kept in float64.
bool is_long_sum(Expr reduction) {
  return reduction->op == ScalarOp::Add && reduction->dtype == DType::F32 && !reduction->end.varies() &&
         !always(reduction->end <= kLongestFloatSum);
}

void reduce_one_row(Printer& out, Expr reduction, const Axis& axis) {
  const Expr element = element_at(out, reduction, axis);
  const auto reduce = [&](const std::string& begin, const std::string& end) {
    const std::string total = out.fresh_name("total");
    out.line("auto {} = {};", total, identity_text(reduction));
    vector_loop(
        out, axis, begin, end, {element},
        [&] { out.line("{} = {};", total, out.accumulated(reduction, element, total)); },
        text(" reduction(by_{} : {})", reduction->op, total));
    return total;
  };
  const std::string begin = out.index(reduction->begin);
  const std::string end = out.index(reduction->end);
  if (!is_long_sum(reduction)) return out.define(reduction, reduce(begin, end));
  const std::string sum = out.fresh_name("sum");
  out.line("f64 {} = 0;", sum);
  out.block(text("for (i64 run = {}; run < {}; run += {})", begin, end, kLongestFloatSum), [&] {
    out.line("const i64 run_end = op::min<i64>(run + {}, {});", kLongestFloatSum, end);
    out.line("{} += {};", sum, reduce("run", "run_end"));
  });
  out.define(reduction, text("f32({})", sum));
}

// Reduces a chunk of neighbouring rows side by side.
void reduce_columns(Printer& out, Expr reduction, const Axis& across) {
  const std::string totals = out.fresh_name("totals");
  const std::string total = totals + "[i - first]";
  const bool widens = is_long_sum(reduction);
  out.line("alignas(64) {} {}[{}];", register_name(widens ? DType::F64 : reduction->dtype), totals, kChunk);
  out.line("for (i64 i = first; i < past; ++i) {} = {};", total, identity_text(reduction));
  const auto add_element = [&](Expr element) {
    out.line("{} = {};", total,
             widens ? text("{} + {}", total, out.value(element)) : out.accumulated(reduction, element, total));
  };
  const Expr element = element_at(out, reduction, named_axis(out, reduction, "r"));
  const auto loop_head = [&] {
    const std::string begin = out.index(reduction->begin);
    return text("for (i64 r = {}; r < {}; ++r)", begin, out.index(reduction->end));
  };
  if (contains(out.pool().free_axes(reduction->begin + 2 * reduction->end), across.variable)) {
    out.block("for (i64 i = first; i < past; ++i)", [&] { out.block(loop_head(), [&] { add_element(element); }); });
  } else {
    const std::string head = loop_head();
    if (always(reduction->end <= 32)) out.line("#pragma GCC unroll 32");
    out.block(head, [&] { vector_loop(out, across, "first", "past", {element}, [&] { add_element(element); }); });
  }
  out.define(reduction, widens ? text("f32({})", total) : total);
}

Sym reduced_work(const Loops& loops) {
  Sym work = loops.column.extent;
  for (const Expr reduction : collect(roots_of(loops.store), Kind::Reduce)) {
    const Sym rows = reduced_axis(reduction).extent;
    work = work + (reduction->end.varies() ? rows / loops.rows[0].extent : rows);
  }
  return work;
}

}  // namespace

void vector_loop(Printer& out, const Axis& axis, const std::string& begin, const std::string& end,
                 const std::vector<Expr>& roots, const std::function<void()>& body, const std::string& clause) {
  if (!axis.variable.constant()) out.hoist(roots, {axis.variable});
  // A check's record passes from one iteration to the next.
  const bool checks = std::ranges::any_of(collect(roots, Kind::Check), [&](Expr check) {
    return axis.variable.constant() || contains(check->free_axes, axis.variable);
  });
  if (!checks) out.line("#pragma omp simd{}", clause);
  out.block(text("for (i64 i = {}; i < {}; ++i)", begin, end), body);
}

void print_store(Printer& out, const Store& store) {
  std::string value = store.combine == ScalarOp::Copy ? out.unrounded(store.value) : out.value(store.value);
  const std::string base = out.pointer(store.place->slot);
  const std::string place = text("{}[{}]", base, out.index(store.place->index));
  if (store.combine != ScalarOp::Copy) value = text("op::{}(widen({}), {})", store.combine, place, value);
  const std::string condition = out.store_condition(store);
  out.line("{}{} = narrow<{}>({});", condition.empty() ? "" : text("if ({}) ", condition), place,
           storage_name(store.place->dtype), value);
}

plan::KernelLaunch emit_loops(PlanWriter& writer, const Task& task, const Loops& original) {
  Printer out(writer, task, false);
  const Loops loops = with_merged_rows(original, out.pool());
  const bool by_rows = reduces_along_memory(loops, task, writer);
  const Axis last = loops.rows.back();
  Shape extents = mapped(loops.rows, std::mem_fn(&Axis::extent));
  if (!by_rows) extents.back() = ceil_div(last.extent, kChunk);

  // Copies of all lengths share one kernel, and most of the preparation of weights is such copies.
  const bool is_plain_copy = loops.rows.size() == 1 && loops.store.value->kind == Kind::Load && last.extent != 1;
  const Sym work = reduced_work(loops) * (by_rows ? 1 : min(last.extent, kChunk));
  plan::KernelLaunch launch = emit_kernel(writer, out, "loops", element_count(extents), work, [&](Sym item) {
    Coordinates at = unflatten(item, extents);
    const Sym inner_extent = by_rows ? loops.column.extent : last.extent;
    const Axis inner{out.variable(inner_extent, "i"), inner_extent};
    const bool whole = by_rows || (always(inner_extent <= kChunk) && !is_plain_copy);
    const std::string length = whole ? out.index(inner_extent) : out.argument(inner_extent);
    if (whole) {
      out.line("const i64 first = 0, past = {};", length);
    } else {
      const std::string chunk = is_plain_copy ? "item" : out.index(at.back());
      out.line("const i64 first = {} * {}, past = op::min(first + {}, {});", chunk, kChunk, kChunk, length);
    }
    if (!by_rows) at.back() = inner.variable;
    Substitution here(out.pool(),
                      concatenated(mapped(loops.rows, std::mem_fn(&Axis::variable)), {loops.column.variable}),
                      concatenated(at, {inner.variable}));
    const Store store = substituted(loops.store, here);
    for (const Expr reduction : collect(roots_of(store), Kind::Reduce)) {
      if (contains(reduction->free_axes, inner.variable)) {
        reduce_columns(out, reduction, inner);
      } else {
        reduce_one_row(out, reduction, named_axis(out, reduction, "i"));
      }
    }
    if (loops.may_collide && stride_of(store.place->index, inner.variable).value_or(0) != 1 ||
        std::ranges::any_of(store.place->inputs,
                            [&](Expr index) { return contains(index->free_axes, inner.variable); })) {
      out.block("for (i64 i = first; i < past; ++i)", [&] { print_store(out, store); });
    } else {
      vector_loop(out, inner, "first", "past", roots_of(store), [&] { print_store(out, store); });
    }
  });
  launch.threads = loops.may_collide ? 1 : 0;
  return launch;
}

}  // namespace kiln::cpu
