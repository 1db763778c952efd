#include "codegen/cuda/emit.h"

#include "codegen/cuda/kernel.h"
#include "support/containers.h"

namespace kiln::cuda {
namespace {

constexpr std::string_view kCommonLibrary =
#include "codegen/cuda/library/hardware.cuh.inc"
#include "codegen/cuda/library/hopper.cuh.inc"
#include "codegen/cuda/library/threads.cuh.inc"
    ;

Substitution at_parameters(Printer& out, const std::vector<Parameter>& parameters, const Coordinates& at) {
  return {out.pool(), mapped(parameters, [](const Parameter& parameter) { return parameter.axis.variable; }), at};
}

}  // namespace

std::string summary_of(const std::vector<Expr>& roots) {
  using Kind = ExprNode::Kind;
  constexpr size_t kMostWords = 4;
  std::vector<std::string> words;
  walk(roots, [&](Expr next) {
    if (next->kind == Kind::Load && !next->inputs.empty()) position_or_append(words, std::string("_gather"));
    if (next->kind == Kind::Reduce)
      position_or_append(words, next->op == ScalarOp::Add ? "_sum" : text("_reduce_{}", next->op));
    if (next->kind == Kind::Apply && next->op != ScalarOp::Div &&
        (traits(next->op).costly || next->op == ScalarOp::Max))
      position_or_append(words, text("_{}", next->op));
  });
  return join(slice_of(words, 0, std::min(words.size(), kMostWords)), "");
}

plan::KernelLaunch make_launch(PlanWriter& writer, const KernelText& kernel, Sym blocks,
                               std::vector<plan::Argument> arguments) {
  const bool mapped_tensors = kernel.tensor_maps > 0;
  const std::string source = text(
      "{}struct Arguments {{\n{}  i64 words[{}];\n}};\n"
      "extern \"C\" __global__ void __launch_bounds__({}, {}) {}(const __grid_constant__ Arguments arguments) {{\n"
      "  const i64* args = arguments.words;\n{}  [&] {{\n{}  }}();\n  outlast_previous_kernel();\n}}\n",
      kernel.definitions, mapped_tensors ? text("  TensorMap maps[{}];\n", kernel.tensor_maps) : "", arguments.size(),
      kernel.threads, kernel.resident_blocks, kKernelName,
      mapped_tensors ? "  const TensorMap* maps = arguments.maps;\n" : "", kernel.body);
  return {.kernel = writer.kernel(kernel.kind, text("{}{}", kCommonLibrary, kernel.library), source),
          .blocks = blocks,
          .threads = kernel.threads,
          .arguments = std::move(arguments)};
}

bool add_variant(std::vector<plan::Variant>& variants, Sym when,
                 const std::function<std::vector<plan::Launch>()>& launches) {
  if (!never(when)) variants.push_back({when, launches()});
  return always(when);
}

bool is_always_narrow(const Task& task) {
  // An index that is a value may be larger than any tensor.
  const bool counts = task.pool->any_of(
      [](const ExprNode& node) { return node.kind == ExprNode::Kind::Index && !always(is_narrow(node.index)); });
  return !counts && always(is_narrow(task.largest_count));
}

Sym first_index(Expr load) {
  return substitute(load->index, [](Sym leaf) { return leaf.varies() ? 0 : leaf; });
}

plan::Pointer first_element(const PlanWriter& writer, const Task& task, Expr load) {
  return writer.pointer(task.slots[load->slot], first_index(load));
}

void print_stores(Printer& out, const std::vector<Store>& lanes, const std::string& active, bool may_assume) {
  const auto guarded = [&](const Store& store, const std::string& statement) {
    std::vector<std::string> conditions{active, out.store_condition(store)};
    std::erase(conditions, "");
    out.line("{}{};", conditions.empty() ? "" : text("if ({}) ", join(conditions, " && ")), statement);
  };
  const auto address = [&](const Store& store) {
    const std::string base = out.pointer(store.place->slot);
    return text("{} + {}", base, out.index(store.place->index));
  };
  const Store& first = lanes[0];
  const auto values = mapped(lanes, [&](const Store& store) {
    return store.combine == ScalarOp::Copy ? out.unrounded(store.value) : out.value(store.value);
  });
  const bool adds_floats = first.combine == ScalarOp::Add && first.place->dtype == DType::F32 && lanes.size() % 4 == 0;
  const bool alike = (first.combine == ScalarOp::Copy || adds_floats) &&
                     std::ranges::count(lanes, first.condition, &Store::condition) == std::ssize(lanes);
  if (alike && out.is_vector(mapped(lanes, std::mem_fn(&Store::place)), may_assume)) {
    for (size_t lane = 0; adds_floats && lane < lanes.size(); lane += 4) {
      guarded(first, text("add_atomically({}, {{{}}})", address(lanes[lane]), join(slice_of(values, lane, lane + 4))));
    }
    if (adds_floats) return;
    if (const auto copied = out.whole_vector(mapped(lanes, std::mem_fn(&Store::value)))) {
      return guarded(first, text("*(Vector<{}, {}>*)({}) = {}", storage_name(first.place->dtype), lanes.size(),
                                 address(first), *copied));
    }
    guarded(first, text("store_vector<{}>({}, {{{}}})", lanes.size(), address(first), join(values)));
    return;
  }
  const std::string type = storage_name(first.place->dtype);
  for (size_t lane = 0; lane < lanes.size(); ++lane) {
    const std::string place = address(lanes[lane]);
    if (first.combine == ScalarOp::Copy) {
      guarded(lanes[lane], text("*({}) = narrow<{}>({})", place, type, values[lane]));
    } else {
      guarded(lanes[lane], text("combine_atomically<By_{}>({}, {})", first.combine, place, values[lane]));
    }
  }
}

std::string problem_function(Printer& out, std::string_view result_and_name, const std::vector<Parameter>& parameters,
                             const std::function<void(const Coordinates& at)>& body, std::string_view more) {
  const auto declared = mapped(parameters, [](const Parameter& parameter) { return ", int " + parameter.name; });
  return out.function(text("static KILN_INLINE {}(const i64* args{}{})", result_and_name, join(declared, ""), more),
                      [&] {
                        body(mapped(parameters, [&](const Parameter& parameter) {
                          const auto& [axis, name, alignment] = parameter;
                          return out.variable(ceil_div(axis.extent, alignment),
                                              alignment == 1 ? name : text("u32({}) / {}", name, alignment)) *
                                 alignment;
                        }));
                      });
}

std::string size_function(Printer& out, std::string_view name, Sym size) {
  return problem_function(out, text("int {}", name), {},
                          [&](const Coordinates&) { out.line("return {};", out.index(size)); });
}

std::string address_function(Printer& out, std::string_view name, const std::vector<Parameter>& parameters, Expr load) {
  return problem_function(out, text("Address<{}> {}", storage_name(load->dtype), name), parameters,
                          [&](const Coordinates& at) {
                            const Expr here = at_parameters(out, parameters, at)(load);
                            const std::string base = out.pointer(load->slot);
                            if (here->kind != ExprNode::Kind::Load) return out.line("return {{{}, false}};", base);
                            const std::string offset = out.index(here->index);
                            out.line("return {{{} + {}, {}}};", base, offset, out.condition(here->guard));
                          });
}

std::string value_function(Printer& out, std::string_view name, const std::vector<Parameter>& parameters, Expr value) {
  // The result is a parameter, since checks report after the last statement.
  return problem_function(
      out, text("void {}", name), parameters,
      [&](const Coordinates& at) { out.line("result = {};", out.value(at_parameters(out, parameters, at)(value))); },
      text(", {}& result", register_name(value->dtype)));
}

plan::Work emit(PlanWriter& writer, const std::vector<Task>& tasks) {
  const Task& task = tasks[0];
  auto variants =
      std::visit(Overloaded{[&](const Loops&) {
                              return emit_loops(writer, mapped(tasks, [](const Task& each) {
                                                  return LoopsTask{&each, std::get<Loops>(each.work)};
                                                }));
                            },
                            [&](const Product& product) { return emit_product(writer, task, product); },
                            [&](const Attention& attention) { return emit_attention(writer, task, attention); },
                            [&](const Sort& sort) { return emit_sort(writer, task, sort); },
                            [&](const Scan& scan) { return emit_scan(writer, task, scan); },
                            [](const Opaque&) { return std::vector<plan::Variant>(); }},
                 task.work);
  return {tasks.size() == 1 ? task.name : text("{} and {} more", task.name, tasks.size() - 1), std::move(variants)};
}

plan::Work publish_status(PlanWriter& writer) {
  using Kind = plan::Storage::Kind;
  const KernelText kernel{
      .kind = "publish_status", .body = "  publish_status((Failure*)args[0], (i64*)args[1]);\n", .threads = 1};
  const auto launch =
      make_launch(writer, kernel, 1, {plan::Pointer{{Kind::Status}}, plan::Pointer{{Kind::HostStatus}}});
  return {"publish the checks", {{1, {launch}}}, true};
}

}  // namespace kiln::cuda
