#include "codegen/cpu/emit.h"

#include "codegen/cpu/kernel.h"
#include "support/containers.h"

namespace kiln::cpu {
namespace {

constexpr std::string_view kLibrary =
#include "codegen/cpu/library/kernels.h.inc"
    ;

// Waking a thread costs about as much as this many elements.
constexpr int kWorkPerTask = 16384;

// Prints a loop over one row, and gives `body` the element there.
void along_row(Printer& out, const Axis& row_axis, Sym row, const Axis& position, Expr element,
               const std::function<void(const std::string&)>& body) {
  const Expr here = Substitution(out.pool(), {row_axis.variable, position.variable},
                                 {row, out.variable(position.extent, "i")})(element);
  out.block(text("for (i64 i = 0; i < {}; ++i)", out.index(position.extent)), [&] { body(out.value(here)); });
}

plan::KernelLaunch emit_sort(PlanWriter& writer, const Task& task, const Sort& sort) {
  Printer out(writer, task, false);
  const std::string type = storage_name(sort.key->dtype);
  const Sym length = sort.position.extent;
  plan::KernelLaunch launch = emit_kernel(writer, out, "sort", sort.row.extent, 16 * length, [&](Sym row) {
    out.line("auto* items = reinterpret_cast<SortItem<Bits<{}>>*>(services->scratch);", type);
    along_row(out, sort.row, row, sort.position, sort.key, [&](const std::string& key) {
      out.line("items[i] = {{sort_key<{}, {}>({}), u32(i)}};", type, sort.descending, key);
    });
    out.line("const auto* sorted = sort(items, {});", out.index(length));
    const std::string count = out.index(sort.count);
    out.block(text("for (i64 i = 0; i < {}; ++i)", count), [&] {
      if (sort.positions) out.line("{}[item * {} + i] = sorted[i].position;", out.pointer(*sort.positions), count);
      if (!sort.values) return;
      Substitution source(out.pool(), {sort.row.variable, sort.position.variable},
                          {row, out.variable(length, "sorted[i].position")});
      const std::string value = out.value(source(sort.key));
      out.line("{}[item * {} + i] = narrow<{}>({});", out.pointer(*sort.values), count, type, value);
    });
  });
  launch.shared_bytes = 2 * length * (byte_size(sort.key->dtype) == 8 ? 16 : 8);
  return launch;
}

plan::KernelLaunch emit_scan(PlanWriter& writer, const Task& task, const Scan& scan) {
  Printer out(writer, task, false);
  const DType type = scan.value->dtype;
  // As PyTorch does on the CPU.
  const DType wide = is_float(type) ? DType::F64 : type;
  return emit_kernel(writer, out, "scan", scan.row.extent, 4 * scan.position.extent, [&](Sym row) {
    out.line("auto total = {};", literal_text(identity_of(scan.combine, wide), wide));
    along_row(out, scan.row, row, scan.position, scan.value, [&](const std::string& element) {
      out.line("total = op::{}(total, {}({}));", scan.combine, register_name(wide), element);
      const std::string length = out.index(scan.position.extent);
      out.line("{}[item * {} + i] = narrow<{}>(total);", out.pointer(scan.out), length, storage_name(type));
    });
  });
}

}  // namespace

plan::KernelLaunch emit_kernel(PlanWriter& writer, Printer& out, std::string_view kind, Sym items, Sym work_per_item,
                               const std::function<void(Sym item)>& body) {
  const Sym per_task = ceil_div(kWorkPerTask, max(work_per_item, 1));
  const auto signature =
      text("extern \"C\" void {}(const i64* args, i64 begin, i64 end, const Services* services)", kKernelName);
  const std::string source = out.function(signature, [&] {
    const std::string step = out.argument(per_task);
    out.line("const i64 last = op::min(end * {}, {});", step, out.argument(items));
    out.block(text("for (i64 item = begin * {}; item < last; ++item)", step),
              [&] { body(out.variable(items, "item")); });
  });
  return {.kernel = writer.kernel(kind, kLibrary, source),
          .blocks = ceil_div(items, per_task),
          .arguments = out.arguments()};
}

plan::Work emit(PlanWriter& writer, const Task& task) {
  const plan::KernelLaunch launch = std::visit(
      Overloaded{
          [&](const Loops& loops) { return emit_loops(writer, task, loops); },
          [&](const Product& product) {
            return is_float(product.a->dtype) ? emit_product(writer, task, product)
                                              : emit_loops(writer, task, as_loops(product, *task.pool));
          },
          [&](const Sort& sort) { return emit_sort(writer, task, sort); },
          [&](const Scan& scan) { return emit_scan(writer, task, scan); },
          [&](const auto&) -> plan::KernelLaunch { fail(Fault::Unsupported, "{} runs only on a GPU", task.name); }},
      task.work);
  return {task.name, {{1, {launch}}}};
}

}  // namespace kiln::cpu
