// Norms and softmax. Each makes plain passes over its rows, which the back end fuses.
#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

using enum ScalarOp;

struct Standardized {
  Tensor values;
  Tensor mean;
  Tensor inverse_deviation;
};

Standardized standardize(const Call& c, Tensor x, const Axes& axes) {
  const Tensor mean = x.mean(axes);
  const Tensor inverse_deviation = rsqrt(power(x - mean, 2).mean(axes) + c.widened("eps"));
  return {(x - mean) * inverse_deviation, mean, inverse_deviation};
}

// Parameters may be float32 beside a float16 input, and must not be rounded to its type.
Tensor parameter(const Call& c, Key key) { return c.operand(key, compute_type(c.dtype())); }

// The weight and the bias line up with the axes from `first`.
Tensor affine(const Call& c, Tensor x, int first) {
  if (const Tensor weight = parameter(c, "weight")) x = x * weight.placed(first, x.rank());
  if (const Tensor bias = parameter(c, "bias")) x = x + bias.placed(first, x.rank());
  return x;
}

int first_normalized(const Call& c) { return c.tensor().rank() - static_cast<int>(c.sizes("normalized_shape").size()); }

Tensors layer_norm(const Call& c) {
  const int first = first_normalized(c);
  const auto [values, mean, inverse_deviation] = standardize(c, c.widened(), axes_between(first, c.tensor().rank()));
  return {affine(c, values, first), mean, inverse_deviation};
}

Tensors rms_norm(const Call& c) {
  const Tensor x = c.widened();
  const int first = first_normalized(c);
  const Tensor eps = c.has("eps") ? c.widened("eps") : x.constant(x.dtype() == DType::F64 ? 0x1p-52 : 0x1p-23);
  const Tensor scale = rsqrt((x * x).mean(axes_between(first, x.rank())) + eps);
  return {affine(c, x * scale, first), scale};
}

Tensors group_norm(const Call& c) {
  const Tensor x = c.tensor();
  const Sym groups = c.size("num_groups|group");
  const Shape grouped = concatenated({x.size(0), groups, x.size(1) / groups}, slice_of(x.shape(), 2, x.rank()));
  const Axes axes = axes_between(2, x.rank() + 1);
  const auto [values, mean, inverse_deviation] = standardize(c, x.reshape(grouped).widened(), axes);
  return {affine(c, values.reshape(x.shape()), 1), mean.without(axes), inverse_deviation.without(axes)};
}

Tensor running_inverse_deviation(const Call& c) { return 1 / sqrt(parameter(c, "running_var") + c.widened("eps")); }

// The arithmetic on channels comes first, so that the optimizer can fold it into a convolution's weights.
Tensor with_running_statistics(const Call& c) {
  const Tensor x = c.widened();
  Tensor scale = running_inverse_deviation(c);
  if (const Tensor weight = parameter(c, "weight")) scale = scale * weight;
  Tensor shift = -parameter(c, "running_mean") * scale;
  if (const Tensor bias = parameter(c, "bias")) shift = shift + bias;
  return x * scale.placed(1, x.rank()) + shift.placed(1, x.rank());
}

Tensors batch_norm(const Call& c) {
  const bool returns_updates = c.named("_functional");
  if (!c.flag("training|use_input_stats")) {
    Tensors results{with_running_statistics(c)};
    // PyTorch returns the statistics that it used on the GPU, and empty tensors on the CPU.
    const Tensor mean = parameter(c, "running_mean");
    if (std::ssize(c.node.results) > 1 && c.shape(1) == mean.shape()) {
      results.insert(results.end(), {mean, running_inverse_deviation(c)});
    }
    for (int i = static_cast<int>(results.size()); i < std::ssize(c.node.results); ++i) {
      results.push_back(c.full(c.shape(i), 0, c.dtype(i)));
    }
    if (!returns_updates) return results;
    return concatenated(slice_of(results, 0, 3), {c.tensor("running_mean"), c.tensor("running_var")});
  }
  if (c.has("running_mean") && !returns_updates) c.refuse("it updates its running statistics, as in training");
  const Tensor x = c.widened();
  const Axes axes = concatenated(c.named("instance") ? Axes{} : Axes{0}, axes_between(2, x.rank()));
  const auto [values, mean, inverse_deviation] = standardize(c, x, axes);
  Tensors results{affine(c, values, 1), mean.without(axes), inverse_deviation.without(axes)};
  if (!returns_updates) return results;
  const auto updated = [&](Key key, Tensor current) {
    return parameter(c, key) * (1 - c.widened("momentum")) + current.without(axes) * c.widened("momentum");
  };
  const Tensor unbiased = power(x - mean, 2).sum(axes) / (x.count(axes) - 1);
  return concatenated(results, {updated("running_mean", mean), updated("running_var", unbiased)});
}

Tensor softmax(const Call& c) {
  const Axes axes = c.axes("dim");
  const Tensor x = c.operand(0, c.dtype()).widened();
  const Tensor largest = x.reduce(Max, axes);
  const Tensor shifted = x - largest;
  const Tensor total = exp(shifted).sum(axes);
  if (c.named("log_")) return shifted - log(total);
  const Tensor weights = exp(shifted) / total;
  return c.named("_safe_") ? where(eq(largest, -kInfinity), 0, weights) : weights;
}

Tensors weight_norm(const Call& c) {
  const Tensor direction = c.widened();
  Axes axes = direction.axes();
  if (c.integer("dim") != -1) std::erase(axes, c.axis("dim"));
  const Tensor norm = vector_norm(direction, 2, axes);
  return {direction * (c.widened(1) / norm), norm};
}

}  // namespace

void add_normalization(Table& table) {
  table.add("layer_norm native_layer_norm", layer_norm);
  table.add("rms_norm _fused_rms_norm", rms_norm);
  table.add("group_norm native_group_norm", group_norm);
  table.add(
      "batch_norm instance_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
      "_native_batch_norm_legit_functional _batch_norm_no_update",
      batch_norm);
  table.add("softmax _softmax _safe_softmax log_softmax _log_softmax", softmax);
  table.add("_weight_norm _weight_norm_interface", weight_norm);
}

}  // namespace kiln::ops
