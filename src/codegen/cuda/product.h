// What the emitters of matrix kernels share.
#pragma once

#include "codegen/cuda/kernel.h"

namespace kiln::cuda {

// The condition under which eight steps along the axis load 16 aligned bytes.
Sym loads_vectors(const Task& task, Expr load, const Axis& axis);
// The members that every Problem has: its element type, its sizes and its epilogue.
std::string product_members(PlanWriter& writer, Printer& out, const Task& task, const Product& product);
// The address of the first element of a convolution's input.
plan::Pointer convolution_input(const PlanWriter& writer, const Task& task, const Product& product);

// Each gives variants for the sizes at which `when` holds, or none if its kernels cannot express the product.
std::vector<plan::Variant> emit_library_product(PlanWriter& writer, const Task& task, const Product& product, Sym when);
std::vector<plan::Variant> emit_hopper_product(PlanWriter& writer, const Task& task, const Product& product, Sym when);
std::vector<plan::Variant> emit_ampere_product(PlanWriter& writer, const Task& task, const Product& product, Sym when);

}  // namespace kiln::cuda
