#include <algorithm>

#include "network/network.h"
#include "support/containers.h"

namespace kiln {
namespace {

// One overload for each primitive, which states its rules.
struct Rules {
  const Node& node;
  const std::vector<Value>& x = node.operands;

  void rule(bool holds, std::string_view statement) const {
    if (holds) return;
    fail(Fault::Input, "{}({}) -> {}: {}", kind_name(node), join(mapped(x, std::mem_fn(&Node::type))), node.type(),
         statement);
  }

  void same_type(size_t begin, size_t end, DType type) const {
    for (size_t i = begin; i < end; ++i) rule(x[i]->dtype == type, "the operands must have one type");
  }

  void indices(size_t first, const Shape& shape) const {
    for (size_t i = first; i < x.size(); ++i) {
      rule(x[i]->dtype == DType::I64 && x[i]->shape == shape, "indices must be int64, one for each element");
    }
  }

  void combines(ScalarOp combine) const {
    using enum ScalarOp;
    rule(combine == Add || combine == Mul || combine == Min || combine == Max, "it combines by add, mul, min or max");
  }

  void takes(const Network& network, size_t first) const {
    rule(network.inputs.size() == x.size() - first, "an inner network takes one input for each argument");
    rule(network.weights.empty() && network.updates.empty(), "an inner network has no weights or updates of its own");
    for (size_t i = first; i < x.size(); ++i) {
      rule(network.inputs[i - first].type == x[i]->type(), "an inner network's inputs have the arguments' types");
    }
  }

  void operator()(const op::Map& map) const {
    const ScalarOpTraits& expected = traits(map.op);
    rule(std::ssize(x) == expected.arity, "wrong number of operands");
    for (const Value operand : x) rule(operand->shape == node.shape, "the operands must have the result's shape");
    const DType type = x.back()->dtype;
    const bool selects = map.op == ScalarOp::Select;
    rule(!selects || x[0]->dtype == DType::Bool, "the condition must be boolean");
    same_type(selects ? 1 : 0, x.size(), type);
    rule(expected.operands != ScalarOpTraits::Float || is_float(type), "the operands must be floating-point");
    rule(expected.operands != ScalarOpTraits::Bits || !is_float(type), "the operands must be integers or booleans");
    rule(expected.operands != ScalarOpTraits::Number || type != DType::Bool, "the operands must be numbers");
    rule(map.op != ScalarOp::Bitcast || byte_size(type) == byte_size(node.dtype), "the types must have one size");
    rule(map.op != ScalarOp::ToFloat8 || type == DType::F32, "the operand must be float32");
    rule(map.op != ScalarOp::FromFloat8 || type == DType::U8, "the operand must be uint8");
  }

  void operator()(const op::View& view) const {
    rule(view.coordinates.size() == x[0]->shape.size(), "it needs a coordinate for each dimension of the source");
    indices(1, node.shape);
  }

  void operator()(const op::Check&) const { indices(0, node.shape); }
  void operator()(const op::Concat&) const { same_type(0, x.size(), node.dtype); }
  void operator()(const op::Scan& scan) const { combines(scan.combine); }

  void operator()(const op::Reduce& reduce) const {
    combines(reduce.combine);
    rule(node.shape.size() + reduce.axes.size() == x[0]->shape.size(), "the axes must exist and be distinct");
  }

  void operator()(const op::SegmentReduce& reduce) const {
    combines(reduce.combine);
    indices(1, {node.shape[0]});
  }

  void operator()(const op::Scatter& scatter) const {
    if (scatter.combine != ScalarOp::Copy) combines(scatter.combine);
    rule(scatter.coordinates.size() == node.shape.size(), "it needs a coordinate for each dimension of the base");
    same_type(0, 2, node.dtype);
    rule(x[2]->dtype == DType::Bool, "the mask must be boolean");
    indices(3, x[1]->shape);
  }

  void operator()(const op::Matmul&) const {
    if (!multiplies_codes(node)) return same_type(0, x.size(), node.dtype);
    rule(x.size() == 2 && (x[0]->dtype == x[1]->dtype || is_float(x[0]->dtype)),
         "codes multiply their like, or floats");
  }

  void operator()(const op::Convolution& window) const {
    (*this)(op::Matmul{});
    rule(node.rank() > 2 && x[1]->rank() == node.rank(), "the input and the weight must have one rank, of 3 or more");
    rule(window.groups > 0 && std::ranges::min(window.stride) > 0, "groups and strides must be positive");
  }

  void operator()(const op::Attention&) const {
    same_type(0, 3, node.dtype);
    rule(is_float(node.dtype), "the operands must be floating-point");
    rule(x.size() == 3 || x[3]->dtype == DType::Bool || is_float(x[3]->dtype), "the mask is boolean or floating-point");
  }

  void operator()(const op::ReadSize& read) const {
    indices(0, {});
    rule(read.symbol->kind == Sym::Kind::Size, "it must define a plain symbol");
  }

  void operator()(const op::Branch& branch) const {
    rule(!x.empty() && x[0]->type() == TensorType{DType::Bool, {}}, "the condition must be a 0-d boolean");
    takes(*branch.if_true, 1);
    takes(*branch.if_false, 1);
    const auto types = mapped(branch.if_false->outputs, [](const auto& output) { return output.port.type; });
    rule(types == result_types(node), "both branches must give the same types and sizes");
  }

  void operator()(const op::Loop& loop) const {
    takes(*loop.condition, 0);
    takes(*loop.body, 0);
    const auto& verdict = loop.condition->outputs;
    rule(verdict.size() == 1 && verdict[0].port.type == TensorType{DType::Bool, {}}, "the condition is a 0-d boolean");
    const auto carried = result_types(node);
    rule(carried.size() <= x.size() && carried == mapped(slice_of(x, 0, carried.size()), std::mem_fn(&Node::type)),
         "the carried values must keep their types and sizes");
  }

  template <class Other>
  void operator()(const Other&) const {}
};

}  // namespace

void verify(const Node& node) {
  if (node.rank() > kMostRank) {
    fail(Fault::Unsupported, "a tensor may have {} dimensions, and this needs one with {}", kMostRank, node.rank());
  }
  const Rules rules{node};
  for (const Sym extent : node.shape) {
    rules.rule(!extent.varies() && extent.range().hi >= 0, "sizes must not be negative");
  }
  std::visit(rules, node.op);
}

void verify(const Network& network) {
  const auto owns = [&](Value value) {
    return value->id < std::ssize(network.nodes) && network.nodes[value->id].get() == value;
  };
  for (const auto& node : network.nodes) {
    for (const Value operand : node->operands) {
      ensure(owns(operand) && operand->id < node->id, "{} reads a value that is not defined before it", node->name());
    }
  }
  for (const Value root : network.roots()) ensure(owns(root), "{} belongs to another network", root->name());
  for (const auto& [input, value] : network.updates) {
    const Port& port = network.inputs.at(input);
    if (port.type != value->type())
      fail(Fault::Input, "cannot update {}, a {}, with a {}", port.name, port.type, value->type());
  }
}

}  // namespace kiln
