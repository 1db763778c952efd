// What a built-in converter sees of its node, and the table that names the converters.
#pragma once

#include "convert/ops/tensor.h"
#include "convert/registry.h"

namespace kiln::ops {

std::vector<std::string> split(std::string_view words, char separator);

// An argument's position in the schema, or its name. "dim|dims" is whichever of them the schema has.
struct Key {
  // NOLINTBEGIN(google-explicit-constructor)
  Key(int position) : position(position) {}
  Key(const char* names) : names(names) {}
  // NOLINTEND(google-explicit-constructor)
  int position = 0;
  const char* names = nullptr;
};

// An argument that the schema lacks reads as None, so that one converter serves several overloads. A value that must
// be known when the engine is built, and is not, raises Fault::Unsupported.
class Call {
 public:
  explicit Call(const Conversion& conversion) : net(conversion.net), node(conversion.node), conversion(conversion) {}

  // Whether the operator's name holds this text.
  bool named(std::string_view part) const;
  const aten::Argument& argument(Key key) const;
  bool has(Key key) const;
  bool is_tensor(Key key) const;

  Tensor tensor(Key key = 0) const;
  Tensors tensors(Key key) const;
  // A tensor or a number. A number is 0-d, and bool, int64 or float64.
  Tensor operand(const aten::Argument& argument) const;
  Tensor operand(Key key, DType type) const;
  // An operand in the result's type. As in PyTorch, a number that an integer type cannot hold is an error.
  Tensor element(Key key) const;
  // An operand of the result's arithmetic, in its compute type. Numbers skip the rounding to the result's own type.
  Tensor widened(Key key = 0) const;
  // The type that PyTorch promotes two operands to.
  DType common_type(Key first, Key second) const;

  Sym size(Key key) const;
  // With a `count`, a single size is repeated that often.
  Shape sizes(Key key, int count = 0) const;
  int64_t known(Sym size) const;
  int64_t integer(Key key, int64_t if_none = 0) const;
  std::vector<int64_t> integers(Key key, int count = 0) const;
  // Empty unless it is a number that is the same in every call.
  std::optional<double> number(Key key) const;
  double real(Key key, double if_none = 0) const;
  std::vector<double> reals(Key key) const;
  bool flag(Key key) const;
  std::string string(Key key) const;
  // A dimension among `rank`, or by default among the first argument's. None is dimension 0.
  int axis(Key key, std::optional<int> rank = {}) const;
  Axes axes(Key key) const;
  // None and the empty list mean all dimensions.
  Axes reduced_axes(Key key) const;

  // What export recorded about the results.
  DType dtype(int result = 0) const;
  const Shape& shape(int result = 0) const;
  bool used(int result) const;

  Tensor tensor_of(Value value) const { return {net, value}; }
  Tensor full(const Shape& shape, const Operand& number, DType type) const;
  Tensor iota(const Shape& shape, const Condition& element, DType type = DType::I64) const;
  Tensor arange(Sym length, DType type = DType::I64) const;

  // Leads a message with the node and its operator.
  std::string about(const std::string& message) const;
  [[noreturn]] void refuse(const std::string& reason) const;
  void require(Sym condition, const std::string& rule) const;
  // Makes the call raise for an index outside dimension `axis` of x.
  Index checked(Tensor indices, Tensor x, int axis, bool wraps = false) const;
  // Reads an integer back from the device, as the node's new size where it has one.
  Sym read_size(Tensor scalar) const;

  Builder& net;
  const aten::Node& node;
  const Conversion& conversion;

 private:
  std::vector<aten::Argument> items(Key key) const;
  Sym size_of(const aten::Argument& argument) const;
  int wrap(int64_t dimension, int rank) const;
};

// Names are separated by spaces, and are ATen's unless they have a "namespace::". Each result is cast to the type that
// export recorded, so a converter may leave it widened, and may give a 0-d result as one element of any rank.
class Table {
 public:
  explicit Table(Registry& registry) : registry_(registry) {}
  void add(std::string_view names, Tensor (*convert)(const Call&));
  void add(std::string_view names, Tensors (*convert)(const Call&));

 private:
  void add_each(std::string_view names, const std::function<Tensors(const Call&)>& convert);
  Registry& registry_;
};

}  // namespace kiln::ops
