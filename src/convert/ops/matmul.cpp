// Matrix products.
#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

Shape batch_of(Tensor x) { return slice_of(x.shape(), 0, x.rank() - 2); }

Tensor product_of(const Call& c, Key first, Key second) {
  return product(c.operand(first, c.dtype()), c.operand(second, c.dtype()));
}

// beta * self + alpha * product, where a factor of 0 ignores even NaN.
Tensor accumulate(const Call& c, Tensor product) {
  const Tensor scaled = c.number("alpha") == 0 ? product.widened().filled(0) : product.widened() * c.widened("alpha");
  return c.number("beta") == 0 ? scaled : scaled + c.widened() * c.widened("beta");
}

Tensor add_product(const Call& c) {
  const Tensor b = c.operand(2, c.dtype());
  const bool plain = c.number("alpha") == 1 && c.number("beta") == 1;
  if (plain && b.rank() == 2) return linear(c.operand(1, c.dtype()), b.transpose(0, 1), c.operand(0, c.dtype()));
  return accumulate(c, product_of(c, 1, 2));
}

Tensor add_batch_of_products(const Call& c) {
  const Tensor a = c.tensor(1);
  const Sym depth = a.size(0) * a.size(2);
  return accumulate(c,
                    product(a.transpose(0, 1).reshape({a.size(1), depth}), c.tensor(2).reshape({depth, c.shape()[1]})));
}

Tensor bilinear(const Call& c) {
  const Tensor weight = c.tensor("weight");
  const Tensor rows = linear(c.tensor(1), weight.reshape({weight.count({0, 1}), weight.size(2)}), {});
  const Tensor parts = rows.reshape(concatenated(c.shape(), {weight.size(1)})).widened() * c.widened().unsqueeze(-2);
  const Tensor total = parts.sum({parts.rank() - 1}).select(-1, 0);
  return c.has("bias") ? total + c.widened("bias") : total;
}

Tensor cross(const Call& c) {
  const int axis = c.axis("dim");
  const auto turned = [&](Key key, int steps) {
    const Tensor x = c.tensor(key);
    return x.view(x.shape(), [&](const Coordinates& at) { return replaced(at, axis, (at[axis] + steps) % 3); })
        .widened();
  };
  return turned(0, 1) * turned(1, 2) - turned(0, 2) * turned(1, 1);
}

}  // namespace

Tensor product(Tensor a, Tensor b) {
  if (b.rank() == 1) return product(a, b.unsqueeze(1)).select(-1, 0);
  if (a.rank() == 1) return product(a.unsqueeze(0), b).select(-2, 0);
  if (b.rank() > 2) {
    Builder& net = a.net();
    const auto batch_like = [&](Tensor x) { return net.literal(Scalar{}, DType::Bool, batch_of(x)); };
    const Shape batch = net.broadcast_shape({batch_like(a), batch_like(b)});
    a = a.broadcast(concatenated(batch, {a.size(-2), a.size(-1)}));
    b = b.broadcast(concatenated(batch, {b.size(-2), b.size(-1)}));
  }
  return a.with(a.net().matmul(a.value(), b.value()));
}

Tensor linear(Tensor x, Tensor weight, Tensor bias) {
  if (weight.rank() == 2 && x.rank() == 1) return linear(x.unsqueeze(0), weight, bias).select(0, 0);
  if (weight.rank() == 2 && (!bias || bias.rank() == 1)) {
    return x.with(x.net().matmul(x.value(), weight.transpose(0, 1).value(), bias.value()));
  }
  const Tensor result = product(x, weight.transpose(0, -1));
  return bias ? result + bias : result;
}

void add_matmul(Table& table) {
  table.add("matmul linalg_matmul mm bmm mv dot vdot _int_mm", [](const Call& c) { return product_of(c, 0, 1); });
  table.add("linear", [](const Call& c) {
    return linear(c.operand(0, c.dtype()), c.operand(1, c.dtype()), c.operand(2, c.dtype()));
  });
  table.add("addmm addmv baddbmm", add_product);
  table.add("addbmm", add_batch_of_products);
  table.add("bilinear", bilinear);
  table.add("outer", [](const Call& c) { return c.widened(0).unsqueeze(1) * c.widened(1); });
  table.add("linalg_cross", cross);
}

}  // namespace kiln::ops
