// What the emitters of CPU kernels share.
#pragma once

#include "codegen/printer.h"

namespace kiln::cpu {

// Prints a kernel that runs `body` for each of `items`, in tasks large enough to be worth a thread.
plan::KernelLaunch emit_kernel(PlanWriter& writer, Printer& out, std::string_view kind, Sym items, Sym work_per_item,
                               const std::function<void(Sym item)>& body);

// A loop whose iterations run in the lanes of a vector, after what they share. `body` gets the roots at the variable.
void vector_loop(Printer& out, const Axis& axis, const std::string& begin, const std::string& end,
                 const std::vector<Expr>& roots, const std::function<void()>& body, const std::string& clause = "");
void print_store(Printer& out, const Store& store);

plan::KernelLaunch emit_loops(PlanWriter& writer, const Task& task, const Loops& loops);
plan::KernelLaunch emit_product(PlanWriter& writer, const Task& task, const Product& product);

}  // namespace kiln::cpu
