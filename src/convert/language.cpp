// Converters for what is no tensor operator: control flow, assertions on sizes, Python's floats and users' kernels.
#include "convert/ops/call.h"

namespace kiln {
namespace {

using aten::Argument;
using Values = std::vector<Value>;

// Any scalar or one-element argument as a 0-d tensor.
Value scalar(const Conversion& c, const Argument& argument, DType type) {
  return ops::Call(c).operand(argument).reshape({}).to(type).value();
}

// Integers are left out: a subgraph reads them as sizes.
Values tensors_in(const Conversion& c, const Argument& list) {
  Values tensors;
  for (const Argument& item : std::get<Argument::List>(list.value)) {
    if (const auto* tensor = std::get_if<aten::TensorRef>(&item.value)) tensors.push_back(c.value_of(*tensor));
    if (const auto* number = std::get_if<aten::FloatRef>(&item.value)) tensors.push_back(c.value_of(number->tensor));
  }
  return tensors;
}

std::shared_ptr<const Network> subgraph(const Conversion& c, int position, const Values& operands) {
  if (!c.node.new_sizes.empty()) fail(Fault::Unsupported, "the sizes of its results depend on the path taken");
  const auto& graph = std::get<std::shared_ptr<const aten::Graph>>(c.node.arguments.at(position).value);
  for (const aten::Node& node : graph->nodes) {
    if (node.op == "placeholder" && !node.new_sizes.empty()) fail(Fault::Unsupported, "it carries an integer");
  }
  return c.inner_network(*graph, mapped(operands, std::mem_fn(&Node::type)));
}

// cond(predicate, if_true, if_false, operands)
Values convert_cond(const Conversion& c) {
  const Values operands = tensors_in(c, c.node.arguments.at(3));
  return c.net.call(op::Branch{subgraph(c, 1, operands), subgraph(c, 2, operands)},
                    concatenated({scalar(c, c.node.arguments[0], DType::Bool)}, operands));
}

// while_loop(condition, body, carried, others)
Values convert_while_loop(const Conversion& c) {
  const Values operands = concatenated(tensors_in(c, c.node.arguments.at(2)), tensors_in(c, c.node.arguments.at(3)));
  return c.net.call(op::Loop{subgraph(c, 0, operands), subgraph(c, 1, operands)}, operands);
}

// cuda_kernel(inputs, like, name, source, sizes, blocks, threads)
Values convert_cuda_kernel(const Conversion& c) {
  if (!c.on_gpu) fail(Fault::Unsupported, "a CUDA kernel needs a GPU");
  const Argument::List& arguments = c.node.arguments;
  const auto size = [](const Argument& argument) { return std::get<Sym>(argument.value); };
  const auto type = [](const aten::ResultMeta& result) { return std::get<aten::TensorMeta>(result).type; };
  constexpr int kMostThreads = 1024;
  const int64_t threads = size(arguments.at(6)).hint();
  if (size(arguments[6]) != threads) fail(Fault::Unsupported, "the number of threads in a block varies between calls");
  if (threads < 1 || threads > kMostThreads) {
    fail(Fault::Input, "a block has from 1 to {} threads, and the kernel asks for {}", kMostThreads, threads);
  }
  return c.net.call(op::CustomKernel{.name = std::get<std::string>(arguments[2].value),
                                     .source = std::get<std::string>(arguments[3].value),
                                     .sizes = mapped(std::get<Argument::List>(arguments[4].value), size),
                                     .blocks = size(arguments[5]),
                                     .threads = static_cast<int>(threads),
                                     .results = mapped(c.node.results, type)},
                    tensors_in(c, arguments[0]));
}

Values convert_assertion(const Conversion& c) {
  const Sym condition = sizes_of(std::get<aten::Bool>(c.node.arguments.at(0).value))[0];
  c.net.require(condition, std::get<std::string>(c.node.arguments.at(1).value));
  return {};
}

// Computes in float64, as Python does. An integer or boolean that comes of floats is read back as a size.
Values convert_arithmetic(const Conversion& c, ScalarOp op, bool swapped) {
  const auto is_float = [](const Argument& operand) { return std::holds_alternative<aten::FloatRef>(operand.value); };
  const bool gives_size = !c.node.new_sizes.empty();
  if (std::ssize(c.node.arguments) != traits(op).arity ||
      (gives_size && std::ranges::none_of(c.node.arguments, is_float))) {
    fail(Fault::Unsupported, "no size expression gives its result");
  }
  Values operands = mapped(c.node.arguments, [&](const Argument& operand) { return scalar(c, operand, DType::F64); });
  if (swapped) std::swap(operands[0], operands[1]);
  const Value result = op == ScalarOp::Copy ? operands[0] : c.net.map(op, operands);
  if (gives_size) c.net.read_size(result, c.node.new_sizes[0]);
  return {result};
}

void add_arithmetic(Registry& registry) {
  using enum ScalarOp;
  struct Function {
    std::string_view name;
    ScalarOp op;
    bool swapped = false;
  };
  static constexpr Function kFunctions[] = {
      {"add", Add},       {"sub", Sub},       {"mul", Mul},       {"truediv", Div},    {"pow", Pow},
      {"neg", Neg},       {"abs", Abs},       {"pos", Copy},      {"sym_float", Copy}, {"sym_min", Min},
      {"sym_max", Max},   {"sym_sqrt", Sqrt}, {"sym_log2", Log2}, {"sym_sin", Sin},    {"sym_cos", Cos},
      {"sym_tanh", Tanh}, {"trunc", Trunc},   {"sym_int", Trunc}, {"floor", Floor},    {"ceil", Ceil},
      {"round", Round},   {"eq", Eq},         {"ne", Ne},         {"lt", Lt},          {"le", Le},
      {"gt", Lt, true},   {"ge", Le, true}};
  for (const Function& function : kFunctions) {
    registry.add(text("python.{}", function.name), {.convert = [&function](const Conversion& c) {
                   return convert_arithmetic(c, function.op, function.swapped);
                 }});
  }
}

}  // namespace

void add_language_converters(Registry& registry) {
  registry.add("higher_order.cond", {.convert = convert_cond});
  registry.add("higher_order.while_loop", {.convert = convert_while_loop});
  registry.add("aten._assert_scalar", {.convert = convert_assertion});
  registry.add("kiln.cuda_kernel", {.convert = convert_cuda_kernel});
  add_arithmetic(registry);
}

}  // namespace kiln
