#include "codegen/cuda/wgmma.h"

#include "codegen/printer.h"
#include "support/containers.h"

namespace kiln::cuda {

namespace {

// The instruction's depth and types, and what follows its operands: their signs, and for halves whether they are
// transposed.
std::pair<std::string, std::string_view> spelling_of(DType type) {
  if (is_half(type)) return {text("k16.f32.{0}.{0}", storage_name(type)), ", 1, 1, 0, 0"};
  if (type == DType::I8) return {"k32.s32.s8.s8", ""};
  return {type == DType::U8 ? "k32.f32.e4m3.e4m3" : "k8.f32.tf32.tf32", ", 1, 1"};
}

}  // namespace

std::string wgmma_functions(DType type, int columns) {
  const bool whole = type == DType::I8;
  const int count = columns / 2;
  const std::vector<int> registers = row_major(count);
  const auto function = [&](std::string_view name, std::string_view parameters, int predicate,
                            const std::string& operands, std::string_view inputs) {
    return text(
        "KILN_INLINE void {0}({10} (&sums)[{1}][4], {2}) {{\n"
        "  asm volatile(\"{{ .reg .pred p; setp.ne.b32 p, %{3}, 0; wgmma.mma_async.sync.aligned.m64n{4}{5} \"\n"
        "               \"{{{6}}}, {7}; }}\"\n"
        "               : {8}\n               : {9});\n}}\n",
        name, columns / 8, parameters, predicate, columns, spelling_of(type).first,
        join(mapped(registers, [](int i) { return text("%{}", i); })), operands,
        join(mapped(registers, [&](int i) { return text("\"+{}\"(sums[{}][{}])", whole ? "r" : "f", i / 4, i % 4); })),
        inputs, whole ? "int" : "float");
  };
  return text(
      "namespace kiln {{\n{}{}}}\n",
      function("multiply_tile", "u64 a, u64 b, int adds", count + 2,
               text("%{}, %{}, p{}", count, count + 1, spelling_of(type).second), R"("l"(a), "l"(b), "r"(adds))"),
      function("multiply_fragment", "const unsigned (&a)[4], u64 b, int adds", count + 5,
               text("{{%{}, %{}, %{}, %{}}}, %{}, p, 1, 1{}", count, count + 1, count + 2, count + 3, count + 4,
                    is_half(type) ? ", 1" : ""),
               R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds))"));
}

}  // namespace kiln::cuda
