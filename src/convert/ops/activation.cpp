// Activation functions and dropout.
#include <numbers>

#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

using enum ScalarOp;

Tensor gelu(const Call& c) {
  using std::numbers::inv_sqrtpi;
  using std::numbers::sqrt2;
  const Tensor x = c.widened();
  if (c.string("approximate") != "tanh") return 0.5 * x * (1 + map(Erf, {x * (sqrt2 / 2)}));
  return 0.5 * x * (1 + tanh(sqrt2 * inv_sqrtpi * (x + 0.044715 * power(x, 3))));
}

Tensor elu(Tensor x, double alpha, double scale, double input_scale) {
  return where(x > 0, x * scale, map(Expm1, {x * input_scale}) * (alpha * scale));
}

Tensor leaky(Tensor x, Tensor slope) { return where(x > 0, x, x * slope); }

Tensor prelu(const Call& c) {
  const Tensor x = c.tensor();
  return leaky(x, x.rank() < 2 ? c.tensor(1).reshape({}) : c.tensor(1).flattened().placed(1, x.rank()));
}

Tensor softplus(const Call& c) {
  const Tensor scaled = c.widened() * c.widened("beta");
  return where(scaled > c.widened("threshold"), c.widened(), log1p(exp(scaled)) / c.widened("beta"));
}

Tensor threshold(const Call& c) {
  const auto read = [&](Key key) { return is_float(c.dtype()) ? c.widened(key) : c.element(key); };
  return where(read(0) <= read(1), read(2), read(0));
}

Tensor glu(const Call& c) {
  const int axis = c.axis("dim");
  const Sym half = c.tensor().size(axis) / 2;
  c.require(equal(c.tensor().size(axis) % 2, 0), "the dimension to halve must have an even size");
  return c.tensor().slice(axis, 0, half).widened() * sigmoid(c.tensor().slice(axis, half, half).widened());
}

Tensors dropout(const Call& c) {
  if ((!c.has("train") || c.flag("train")) && c.real("p") != 0) c.refuse("dropout is random in training mode");
  return {c.tensor(), c.full(c.shape(), 1, DType::Bool)};
}

}  // namespace

void add_activations(Table& table) {
  table.add("relu", [](const Call& c) { return maximum(c.tensor(), 0); });
  table.add("relu6", [](const Call& c) { return clamp(c.tensor(), 0, 6); });
  table.add("leaky_relu", [](const Call& c) { return leaky(c.widened(), c.widened(1)); });
  table.add("prelu", prelu);
  table.add("_prelu_kernel", [](const Call& c) { return leaky(c.tensor(), c.tensor(1)); });
  table.add("gelu", gelu);
  table.add("sigmoid", [](const Call& c) { return sigmoid(c.widened()); });
  table.add("silu", [](const Call& c) { return c.widened() / (1 + exp(-c.widened())); });
  table.add("mish", [](const Call& c) { return c.widened() * tanh(log1p(exp(c.widened()))); });
  table.add("hardsigmoid", [](const Call& c) { return clamp(c.widened() + 3, 0, 6) * (1.0 / 6); });
  table.add("hardswish", [](const Call& c) { return c.widened() * clamp(c.widened() + 3, 0, 6) * (1.0 / 6); });
  table.add("elu", [](const Call& c) { return elu(c.widened(), c.real(1), c.real(2), c.real(3)); });
  table.add("celu", [](const Call& c) { return elu(c.widened(), c.real(1), 1, 1 / c.real(1)); });
  table.add("selu", [](const Call& c) { return elu(c.widened(), 1.6732632423543772, 1.0507009873554805, 1); });
  table.add("softplus", softplus);
  table.add("log_sigmoid", [](const Call& c) { return minimum(c.widened(), 0) - log1p(exp(-abs(c.widened()))); });
  table.add("threshold", threshold);
  table.add("glu", glu);
  table.add("native_dropout", dropout);
}

}  // namespace kiln::ops
