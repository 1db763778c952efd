// Assertions, and operators that give a Python number.
#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

// A float stays on the device. An integer or a boolean becomes a size, which the host must know.
Tensor as_python_number(const Call& c, Tensor x) {
  if (!c.node.new_sizes.empty()) {
    c.net.read_size(x.reshape({}).value(), c.node.new_sizes[0]);
  } else if (const auto* size = std::get_if<Sym>(&c.node.results.at(0)); size != nullptr && leaves(*size).empty()) {
    c.net.assert_all(eq(x.to(DType::I64), *size).value(), c.about(text("the program was exported for {}", *size)));
  }
  return x;
}

Tensors assert_true(const Call& c) {
  const std::string message = c.has("assert_msg") ? c.string("assert_msg") : "expected a tensor that is not zero";
  c.net.assert_all(c.operand(0, DType::Bool).value(), c.about(message));
  return {};
}

Tensors constrain_range(const Call& c) {
  const Sym size = c.size(0);
  if (c.named("for_size")) c.require(size >= 0, text("the size {} must not be negative", size));
  if (c.has("min")) c.require(size >= c.size("min"), text("{} must be at least {}", size, c.size("min")));
  if (c.has("max")) c.require(size <= c.size("max"), text("{} must be at most {}", size, c.size("max")));
  return {};
}

}  // namespace

void add_control(Table& table) {
  table.add("item _local_scalar_dense", [](const Call& c) { return as_python_number(c, c.tensor()); });
  table.add("_assert_async", assert_true);
  table.add("sym_constrain_range sym_constrain_range_for_size", constrain_range);
  // It restates the traced type, and an engine checks the types of its inputs.
  table.add("_assert_tensor_metadata", [](const Call&) { return Tensors{}; });
}

}  // namespace kiln::ops
