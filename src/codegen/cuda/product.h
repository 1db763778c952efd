// What the emitters of matrix kernels share.
#pragma once

#include "codegen/cuda/kernel.h"

namespace kiln::cuda {

// The condition under which runs along the axis load as 16 aligned bytes.
Sym loads_vectors(const Task& task, Expr load, const Axis& axis);
// Whether the product is in float32 and may not be rounded to TF32.
bool splits_floats(const Target& target, const Product& product);
// The members that every Problem has: its element type, the sizes of its result and its epilogue, which takes `lanes`
// neighbouring columns. For `ragged` rows it returns the results and does not store them.
std::string product_members(PlanWriter& writer, Printer& out, const Task& task, const Product& product, int lanes,
                            bool ragged = false);
// What one result of a run needs. One that lies past the end of its row stands at the last column instead.
using LaneLoads = std::function<std::vector<Expr>(Substitution& at, int lane, Sym exists)>;
// A function of a run's place, which loads what `lane` needs for each result, and returns one that runs `body`.
std::string run_function(Printer& out, std::string_view name, const Product& product, int lanes,
                         const std::string& parameter, const LaneLoads& lane, const std::function<void()>& body);
// The float that the expression converts, or else the expression.
Expr uncast(Expr expression);
// What the expression gives at the least sizes that are not empty.
Sym at_least_sizes(Sym expression);
// The index of the first element of a convolution's input, and its address.
Sym convolution_start(const Product& product);
plan::Pointer convolution_input(const PlanWriter& writer, const Task& task, const Product& product);

// For all sizes whose rows 32 bits can count, or nothing if the product is no convolution with narrow groups.
std::optional<plan::KernelLaunch> emit_grouped_convolution(PlanWriter& writer, const Task& task,
                                                           const Product& product);

// Each gives variants for the sizes at which `when` holds, or none if its kernels cannot express the product.
// Its other tilings go on trial for the sizes at which `tried` holds.
std::vector<plan::Variant> emit_library_product(PlanWriter& writer, const Task& task, const Product& product, Sym when);
std::vector<plan::Variant> emit_hopper_product(PlanWriter& writer, const Task& task, const Product& product, Sym when,
                                               Sym tried);
std::vector<plan::Variant> emit_ampere_product(PlanWriter& writer, const Task& task, const Product& product, Sym when,
                                               Sym tried);

}  // namespace kiln::cuda
