// Chooses among our matrix kernels, the libraries and plain loops, by type, layout and size.
#include "codegen/cuda/product.h"

#include <algorithm>

#include "codegen/cuda/approximate.h"
#include "support/containers.h"

namespace kiln::cuda {

Sym loads_vectors(const Task& task, Expr load, const Axis& axis) {
  if (load->kind != ExprNode::Kind::Load || !is_half(load->dtype)) return 0;
  const Sym first = Sym::axis(kFirstFreeAxis, ceil_div(axis.extent, 8)) * 8;
  const Expr low = Substitution(*task.pool, {axis.variable}, {first})(load);
  const Expr high = Substitution(*task.pool, {axis.variable}, {first + 7})(load);
  if (high->index != low->index + 7 || high->guard != low->guard) return 0;
  return equal(axis.extent % 8, 0) & always_divisible(low->index, 8);
}

std::string run_function(Printer& out, std::string_view name, const Product& product, int lanes,
                         const std::string& parameter,
                         const std::function<std::vector<Expr>(Substitution& at, int lane)>& lane,
                         const std::function<void()>& body) {
  const std::vector<Parameter> place{{product.batch, "batch"}, {product.m, "m"}, {product.n, "n", lanes}};
  return problem_function(out, text("auto {}", name), place, [&](const Coordinates& at) {
    std::vector<Expr> roots;
    for (int i = 0; i < lanes; ++i) {
      Substitution here(out.pool(), {product.batch.variable, product.m.variable, product.n.variable},
                        {at[0], at[1], at[2] + i});
      roots = concatenated(std::move(roots), lane(here, i));
    }
    out.vectorize_loads(roots, lanes, false);
    for (const Expr load : collect(roots, ExprNode::Kind::Load)) out.start_load(load);
    out.block(text("return [=]({})", parameter), body, ";");
  });
}

std::string product_members(PlanWriter& writer, Printer& out, const Task& task, const Product& product) {
  approximate_for(out, product.store);
  int lanes = 8;
  while (!always(equal(product.n.extent % lanes, 0))) lanes /= 2;
  std::string code =
      text("using Element = {};\nstatic constexpr int kLanes = {};\nstatic constexpr bool kBIsWeight = {};\n",
           storage_name(product.a->dtype), lanes,
           writer.buffer(task.slots[product.b->slot]).storage.kind == plan::Storage::Kind::Weight);
  code += size_function(out, "m", product.m.extent);
  code += size_function(out, "n", product.n.extent);
  code += size_function(out, "k", product.k.extent);
  std::vector<Store> stores;
  const auto store_of = [&](Substitution& here, int lane) {
    const Expr sum = out.pool().add({.kind = ExprNode::Kind::Product, .dtype = DType::F32, .slot = lane});
    out.define(sum, text("sums[{}]", lane));
    return roots_of(stores.emplace_back(substituted(product.store, here.replace(product.accumulator, sum))));
  };
  return code + run_function(out, "prepare", product, lanes, "const float (&sums)[kLanes]", store_of,
                             [&] { print_stores(out, stores, "", false); });
}

Sym at_least_sizes(Sym expression) {
  return substitute(expression, [](Sym size) { return std::max<int64_t>(size.range().lo, 1); });
}

plan::Pointer convolution_input(const PlanWriter& writer, const Task& task, const Product& product) {
  // The first tap lies in the padding, before the tensor's start.
  plan::Pointer start = first_element(writer, task, product.a);
  const Shape& shape = product.node->operands[0]->shape;
  const auto& padding = product.node->as<op::Convolution>()->padding;
  Sym step = shape[1] * byte_size(product.a->dtype);
  for (size_t i = padding.size(); i-- > 0; step = step * shape[i + 2])
    start.byte_offset = start.byte_offset + padding[i] * step;
  return start;
}

std::vector<plan::Variant> emit_product(PlanWriter& writer, const Task& task, const Product& product) {
  const auto& [batch, m, n, k, a, b, accumulator, store, node] = product;
  const Sym usable =
      loads_vectors(task, a, k) & (loads_vectors(task, b, k) | loads_vectors(task, b, n)) & m.extent < (1 << 30);
  // With fewer rows, most of wgmma's smallest tile would be wasted.
  const Sym tall = at_least_sizes(m.extent > 32) | m.extent > 32;
  std::vector<plan::Variant> variants = emit_hopper_product(writer, task, product, usable & tall);
  const Sym left = variants.empty() ? 1 : !tall;
  // Where arithmetic outweighs memory traffic and launches, the libraries beat mma.sync.
  const Sym heavy = batch.extent * m.extent * n.extent * k.extent >= (int64_t{1} << 29) & k.extent >= 256 &
                    n.extent >= 64 & node->operands[1]->shape[1] >= (node->is<op::Convolution>() ? 32 : 0);
  variants =
      concatenated(variants, emit_library_product(writer, task, product, (variants.empty() ? heavy : 0) | !usable));
  variants = concatenated(variants, emit_ampere_product(writer, task, product, usable & left));
  if (!always(usable)) variants = concatenated(variants, emit_loops(writer, {{&task, as_loops(product, *task.pool)}}));
  return variants;
}

}  // namespace kiln::cuda
