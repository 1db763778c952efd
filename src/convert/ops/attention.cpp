// Scaled dot-product attention, under each of its names.
#include <cmath>

#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

// Gives x the rank of 4, with all the batch's dimensions in its first. Its last three sizes stay.
Tensor with_one_batch_axis(Tensor x, const Shape& batch) {
  const int rank = static_cast<int>(batch.size()) + 3;
  x = x.placed(rank - x.rank(), rank);
  const Shape matrices = slice_of(x.shape(), batch.size(), rank);
  return x.broadcast(concatenated(batch, matrices)).reshape(concatenated({element_count(batch)}, matrices));
}

Tensor repeat_heads(Tensor x, Sym heads) {
  const Sym repeats = heads / x.size(1);
  return x.view(replaced(x.shape(), 1, heads), [&](const Coordinates& at) { return replaced(at, 1, at[1] / repeats); });
}

Tensor every_nth_head(Tensor x, int64_t step) {
  return x.view(replaced(x.shape(), 1, x.size(1) / step),
                [&](const Coordinates& at) { return replaced(at, 1, at[1] * step); });
}

// Many models repeat their key and value heads themselves. The kernels would then read each one several times.
int64_t head_repeats(Tensor k, Tensor v) {
  const int64_t heads = k.size(1).constant().value_or(1);
  for (int64_t step = heads; step > 1; --step) {
    const auto is_repeated = [&](Tensor x) {
      return repeat_heads(every_nth_head(x, step), heads).value() == x.value();
    };
    if (heads % step == 0 && is_repeated(k) && is_repeated(v)) return step;
  }
  return 1;
}

Tensor attend(const Call& c) {
  if (c.real("dropout_p") != 0) c.refuse("attention with dropout is random");
  for (int i = 1; i < std::ssize(c.node.results); ++i) {
    if (c.used(i)) c.refuse("only the first result of fused attention is built, since the others serve training");
  }
  const int rank = static_cast<int>(c.shape().size());
  const Shape batch = slice_of(c.shape(), 0, std::max(rank - 3, 0));
  const auto operand = [&](Key key) { return with_one_batch_axis(c.operand(key, c.dtype()), batch); };
  Tensor q = operand(0);
  Tensor k = operand(1);
  Tensor v = operand(2);
  if (rank > 2 && q.size(1) == 1) q = repeat_heads(q, c.shape()[rank - 3]);
  if (k.size(1) != v.size(1)) {
    k = repeat_heads(k, q.size(1));
    v = repeat_heads(v, q.size(1));
  }
  const int64_t repeats = head_repeats(k, v);
  k = every_nth_head(k, repeats);
  v = every_nth_head(v, repeats);

  Tensor mask = c.tensor("attn_mask|attn_bias");
  if (mask) mask = with_one_batch_axis(mask, batch);
  bool causal = c.flag("is_causal");
  // CUDA's flash kernel alone lines the last query up with the last key.
  if (causal && c.named("flash_attention.") && q.size(2) != k.size(2)) {
    const auto visible = [&](const Coordinates& at) { return at[1] - k.size(2) <= at[0] - q.size(2); };
    mask = c.iota({q.size(2), k.size(2)}, visible, DType::Bool);
    causal = false;
  }

  std::optional<double> scale = c.number("scale");
  if (const auto depth = q.size(3).constant(); depth && !c.has("scale"))
    scale = 1 / std::sqrt(std::max<int64_t>(*depth, 1));
  if (!scale) {
    q = q.widened() * (c.has("scale") ? c.widened("scale") : rsqrt(q.widened().constant(q.size(3))));
    k = k.widened();
    v = v.widened();
  }
  const Tensor result =
      q.with(c.net.attention(q.value(), k.value(), v.value(), mask.value(), {scale.value_or(1), causal}));
  return result.reshape(concatenated(batch, slice_of(result.shape(), rank > 2 ? 1 : 2, 4)));
}

}  // namespace

void add_attention(Table& table) {
  table.add(
      "scaled_dot_product_attention _scaled_dot_product_flash_attention.default "
      "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_efficient_attention "
      "_scaled_dot_product_cudnn_attention",
      attend);
}

}  // namespace kiln::ops
