// What the emitters of CUDA kernels share.
#pragma once

#include "codegen/printer.h"

namespace kiln::cuda {

inline constexpr int kBlockThreads = 256;

struct KernelText {
  std::string kind;
  std::string library;  // Beside the common one.
  std::string definitions;
  std::string body;  // Sees the arguments as `const i64* args`.
  int threads = kBlockThreads;
  int resident_blocks = 1;  // How many must fit on one multiprocessor.
  int tensor_maps = 0;      // The body sees them as `maps`.
};

// A few words for a kernel's name, such as "_sum_rsqrt", on what stands out in these expressions.
std::string summary_of(const std::vector<Expr>& roots);
plan::KernelLaunch make_launch(PlanWriter& writer, const KernelText& kernel, Sym blocks,
                               std::vector<plan::Argument> arguments);
// Appends the variant, and compiles its kernels, only if some size can reach it. Returns whether it takes all sizes.
bool add_variant(std::vector<plan::Variant>& variants, Sym when,
                 const std::function<std::vector<plan::Launch>()>& launches);
// Whether 32 bits index all of the task's tensors at every size.
bool is_always_narrow(const Task& task);

// The index and the address that a Load has where all its loop variables are 0.
Sym first_index(Expr load);
plan::Pointer first_element(const PlanWriter& writer, const Task& task, Expr load);

// Stores these lanes, as one vector where they allow it, if `active` (which may be empty) holds.
void print_stores(Printer& out, const std::vector<Store>& lanes, const std::string& active, bool may_assume);
// A static member function of a template's Problem. `parameters` name the coordinates that stand for `axes`.
struct Parameter {
  Axis axis;
  std::string name;
  int alignment = 1;
};
std::string problem_function(Printer& out, std::string_view result_and_name, const std::vector<Parameter>& parameters,
                             const std::function<void(const Coordinates& at)>& body, std::string_view more = "");
std::string size_function(Printer& out, std::string_view name, Sym size);
// A function that gives the address of a Load, and one that gives an expression's value.
std::string address_function(Printer& out, std::string_view name, const std::vector<Parameter>& parameters, Expr load);
std::string value_function(Printer& out, std::string_view name, const std::vector<Parameter>& parameters, Expr value);

struct LoopsTask {
  const Task* task;
  Loops loops;
};
std::vector<plan::Variant> emit_loops(PlanWriter& writer, const std::vector<LoopsTask>& tasks);
std::vector<plan::Variant> emit_product(PlanWriter& writer, const Task& task, const Product& product);
std::vector<plan::Variant> emit_attention(PlanWriter& writer, const Task& task, const Attention& attention);
std::vector<plan::Variant> emit_sort(PlanWriter& writer, const Task& task, const Sort& sort);
std::vector<plan::Variant> emit_scan(PlanWriter& writer, const Task& task, const Scan& scan);

}  // namespace kiln::cuda
