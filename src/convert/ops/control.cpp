// Assertions on tensors, and reading a tensor as a Python number.
#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

// A float stays on the device. An integer or a boolean becomes a size, which the host must know.
Tensor item(const Call& c) {
  if (!c.node.new_sizes.empty()) c.net.read_size(c.tensor().reshape({}).value(), c.node.new_sizes[0]);
  return c.tensor();
}

Tensors assert_true(const Call& c) {
  const std::string message = c.has("assert_msg") ? c.string("assert_msg") : "expected a tensor that is not zero";
  c.net.assert_all(c.operand(0, DType::Bool).value(), c.about(message));
  return {};
}

}  // namespace

void add_control(Table& table) {
  table.add("item _local_scalar_dense", item);
  table.add("_assert_async", assert_true);
}

}  // namespace kiln::ops
