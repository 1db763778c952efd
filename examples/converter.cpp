// Converters in a library of their own, for torch_kiln.load_converters(). docs/converters.md says how to build it.
#include "convert/registry.h"

namespace {

// demo::squared_relu(x) is max(x, 0)^2.
std::vector<kiln::Value> convert_squared_relu(const kiln::Conversion& c) {
  const kiln::Value x = c.value_of(std::get<kiln::aten::TensorRef>(c.node.arguments.at(0).value));
  if (!kiln::is_float(x->dtype)) kiln::fail(kiln::Fault::Unsupported, "the converter takes floats, not {}", x->dtype);
  const kiln::Value positive = c.net.map(kiln::ScalarOp::Max, {x, c.net.literal(0.0, x->dtype)});
  return {c.net.map(kiln::ScalarOp::Mul, {positive, positive})};
}

}  // namespace

extern "C" void kiln_add_converters(kiln::Registry& registry) {
  registry.add("demo::squared_relu(Tensor x) -> Tensor", {.convert = convert_squared_relu});
}
