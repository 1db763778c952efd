// Rounding to 8 bits and back. A result with no zero point is `decoded codes * scale`, which products look through.
#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

using enum ScalarOp;

constexpr double kLargestFloat8 = 448;
constexpr int kLargestInt8 = 127;

Tensor through_float8(Tensor steps) { return map(FromFloat8, {map(ToFloat8, {steps})}); }

Tensor through_integers(Tensor steps, int64_t low, int64_t high) {
  const Tensor level = clamp(map(Round, {steps}), low, high);
  return low >= -kLargestInt8 - 1 && high <= kLargestInt8 ? level.to(DType::I8).to(steps.dtype()) : level;
}

bool has_zero_point(const Call& c) {
  if (!c.has("zero_point|zero_points")) return false;
  const auto* literal = c.operand("zero_point|zero_points", DType::F32).value()->as<op::Literal>();
  return literal == nullptr || literal->value.real != 0;
}

// One for the tensor, for each channel or for each token.
Tensor parameter(const Call& c, Key key, DType type) {
  const Tensor values = c.operand(key, type);
  if (c.has("axis")) return values.placed(c.axis("axis"), c.tensor().rank());
  return c.named("per_token") ? values : values.reshape({});
}

Tensor fake_quantize(const Call& c) {
  const Tensor x = c.widened();
  const Tensor scale = parameter(c, "scale", DType::F32).to(x.dtype());
  const Tensor steps = x * (1 / scale);
  if (!has_zero_point(c)) return through_integers(steps, c.integer("quant_min"), c.integer("quant_max")) * scale;
  const Tensor zero = parameter(c, "zero_point", x.dtype());
  const bool whole_zero = !is_float(c.operand(c.argument("zero_point")).dtype());
  const Tensor level = whole_zero ? map(Round, {steps}) + zero : map(Round, {steps + zero});
  return (clamp(level, c.size("quant_min"), c.size("quant_max")) - zero) * scale;
}

Tensor quantize(const Call& c) {
  // PyTorch inverts a tensor's one scale in float64, and multiplies in float32.
  const bool per_tensor = c.named("per_tensor");
  const DType given = per_tensor ? DType::F64 : compute_type(c.tensor("scales").dtype());
  const DType type = per_tensor ? DType::F32 : given;
  const Tensor steps = c.tensor().to(type) * (1 / parameter(c, "scale|scales", given)).to(type);
  const Tensor zero = parameter(c, "zero_point|zero_points", type);
  const Tensor level = c.named("per_token") ? map(Round, {steps + zero}) : map(Round, {steps}) + zero;
  return clamp(level, c.operand("quant_min", type), c.operand("quant_max", type));
}

Tensor dequantize(const Call& c) {
  const DType type = compute_type(c.dtype());
  Tensor level = c.tensor().to(type);
  if (has_zero_point(c)) level = level - parameter(c, "zero_point|zero_points", type);
  return level * parameter(c, "scale|scales", type);
}

// ModelOpt's operator: the largest code stands for `amax`.
Tensor round_to_range(const Call& c) {
  const int64_t bits = c.integer("num_bits");
  const bool is_float8 = bits == 8 && c.integer("exponent_bits") == 4;
  if (!is_float8 && (c.integer("exponent_bits") != 0 || bits < 2 || bits > 16)) {
    c.refuse("its format is neither an integer of 2 to 16 bits nor FP8 with 4 bits of exponent");
  }
  const Tensor x = c.tensor().to(DType::F32);
  Tensor largest = c.operand("amax", DType::F32);
  if (largest.count() == 1) largest = largest.reshape({});
  if (largest.rank() != 0 && largest.rank() != x.rank()) c.refuse("its amax does not have the rank of its input");
  const auto times = [&](double top) { return x * where(largest > 0x1p-24, top / largest, 0); };
  if (is_float8) return through_float8(times(kLargestFloat8)) * (largest / kLargestFloat8);
  const int64_t high = (int64_t{1} << (c.flag("unsigned") ? bits : bits - 1)) - 1;
  const int64_t low = c.flag("unsigned") ? 0 : -high - (c.flag("narrow_range") ? 0 : 1);
  return through_integers(times(static_cast<double>(high)), low, high) * (largest / high);
}

// Kiln's own operator, which _precision/quantization.py defines.
Tensor round_to_8_bits(const Call& c) {
  const Tensor x = c.tensor().to(DType::F32);
  const Tensor largest = c.has("largest") ? x.constant(c.real("largest")) : abs(x).reduce(Max, c.axes("dim"));
  const Tensor scale = maximum(largest, 0x1p-100) / (c.flag("float8") ? kLargestFloat8 : kLargestInt8);
  const Tensor steps = x * (1 / scale);
  return (c.flag("float8") ? through_float8(steps) : through_integers(steps, -kLargestInt8, kLargestInt8)) * scale;
}

}  // namespace

void add_quantization(Table& table) {
  table.add("fake_quantize_per_tensor_affine fake_quantize_per_channel_affine", fake_quantize);
  table.add(
      "quantized_decomposed::quantize_per_tensor quantized_decomposed::quantize_per_channel "
      "quantized_decomposed::quantize_per_token",
      quantize);
  table.add(
      "quantized_decomposed::dequantize_per_tensor quantized_decomposed::dequantize_per_channel "
      "quantized_decomposed::dequantize_per_token",
      dequantize);
  table.add("tensorrt::quantize_op", round_to_range);
  table.add("kiln::round_to_8_bits", round_to_8_bits);
}

}  // namespace kiln::ops
