#include "schedule/schedule.h"

namespace kiln {

Axis reduced_axis(Expr reduction) {
  return {reduction->index, reduction->index.constant() ? Sym(1) : reduction->index->operands[0]};
}

std::vector<Expr> roots_of(const Store& store) {
  std::vector<Expr> roots = store.place->inputs;
  roots.push_back(store.value);
  if (store.condition != nullptr) roots.push_back(store.condition);
  return roots;
}

Store substituted(const Store& store, Substitution& substitution) {
  return {substitution(store.place), substitution(store.value), substitution(store.condition), store.combine};
}

Loops with_merged_rows(const Loops& loops, ExprPool& pool) {
  Loops merged = loops;
  std::erase_if(merged.rows, [](const Axis& axis) { return axis.extent == 1; });
  for (size_t i = merged.rows.size(); i-- > 1;) {
    const Axis outer = merged.rows[i - 1];
    const Axis inner = merged.rows[i];
    const Sym extent = outer.extent * inner.extent;
    const Axis both{Sym::axis(static_cast<int>(std::max(outer.variable->value, inner.variable->value)), extent),
                    extent};
    Substitution join(pool, {outer.variable, inner.variable}, {0, both.variable});
    const Store joined = substituted(merged.store, join);
    // They are used as one if splitting them again gives back what was there.
    Substitution split(pool, {both.variable}, {outer.variable * inner.extent + inner.variable});
    const Store again = substituted(joined, split);
    const Store& before = merged.store;
    if (again.place != before.place || again.value != before.value || again.condition != before.condition) continue;
    merged.store = joined;
    merged.rows[i - 1] = both;
    merged.rows.erase(merged.rows.begin() + static_cast<std::ptrdiff_t>(i));
  }
  if (merged.rows.empty()) merged.rows.push_back({0, 1});
  return merged;
}

Loops as_loops(const Product& product, ExprPool& pool) {
  const DType wide = product.accumulator->dtype;
  const Sym inner = Sym::axis(kInnerAxis, product.k.extent);
  Substitution along(pool, {product.k.variable}, {inner});
  const auto widened = [&](Expr load) {
    return load->dtype == wide ? along(load) : pool.apply(decoder_of(load->dtype), wide, {along(load)});
  };
  Expr sum = pool.apply(ScalarOp::Mul, wide, {widened(product.a), widened(product.b)});
  sum = pool.add({.kind = ExprNode::Kind::Reduce,
                  .dtype = wide,
                  .op = ScalarOp::Add,
                  .operands = {sum},
                  .index = inner,
                  .end = product.k.extent});
  Substitution summed(pool, {}, {});
  return {.rows = {product.batch, product.m, product.n},
          .store = substituted(product.store, summed.replace(product.accumulator, sum))};
}

}  // namespace kiln
