#include "codegen/cuda/seeds.h"

#include "codegen/cuda/product.h"
#include "support/containers.h"

namespace kiln::cuda {

std::optional<std::pair<Product, std::vector<Expr>>> with_seeds(const Product& product, ExprPool& pool) {
  using Kind = ExprNode::Kind;
  Expr sum = product.accumulator;
  std::vector<Expr> seeds;
  walk({product.store.value}, [&](Expr next) {
    if (!next->is(ScalarOp::Add) || compute_type(next->dtype) != DType::F32) return;
    for (int side = 0; side < 2; ++side) {
      const Expr other = uncast(next->operands[1 - side]);
      if (uncast(next->operands[side]) != sum || other->kind != Kind::Load || other->dtype != product.a->dtype ||
          seeds.size() == 2)
        continue;
      seeds.push_back(other);
      sum = next;
      return;
    }
  });
  Product seeded = product;
  seeded.accumulator = pool.add({.kind = Kind::Product, .dtype = DType::F32, .slot = -1});
  Substitution rest(pool, {}, {});
  seeded.store = substituted(product.store, rest.replace(sum, pool.cast(seeded.accumulator, sum->dtype)));
  const bool needs_bare_product = contains(collect({seeded.store.value}, Kind::Product), product.accumulator);
  return seeds.empty() || needs_bare_product ? std::nullopt : std::optional(std::pair(seeded, seeds));
}

}  // namespace kiln::cuda
