#include "aten/program.h"

#include "support/containers.h"

namespace kiln::aten {
namespace {

// Visits every argument but the lists that hold them.
void for_each_argument(const Argument::List& arguments, const std::function<void(const Argument&)>& visit) {
  for (const Argument& argument : arguments) {
    const auto* list = std::get_if<Argument::List>(&argument.value);
    list != nullptr ? for_each_argument(*list, visit) : visit(argument);
  }
}

// The symbols that a subgraph takes from the graph around it.
std::vector<Sym> free_symbols(const Graph& graph) {
  std::vector<Sym> symbols;
  for (const Node& node : graph.nodes) symbols = concatenated(std::move(symbols), symbols_of(graph, node));
  for (const Node& node : graph.nodes) {
    for (const Sym own : node.new_sizes) std::erase(symbols, own);
  }
  return symbols;
}

}  // namespace

std::vector<TensorRef> tensor_arguments(const Node& node) {
  std::vector<TensorRef> tensors;
  for_each_argument(node.arguments, [&](const Argument& argument) {
    if (const auto* tensor = std::get_if<TensorRef>(&argument.value)) position_or_append(tensors, *tensor);
    if (const auto* number = std::get_if<FloatRef>(&argument.value)) position_or_append(tensors, number->tensor);
  });
  return tensors;
}

const TensorMeta& meta_of(const Graph& graph, TensorRef tensor) {
  return std::get<TensorMeta>(graph.nodes.at(tensor.node).results.at(tensor.result));
}

std::vector<Sym> sizes_of(const ResultMeta& result) {
  return std::visit(
      Overloaded{[](std::monostate) { return Shape{}; }, [](const TensorMeta& tensor) { return tensor.type.shape; },
                 [](Sym size) { return Shape{size}; }, [](Bool condition) { return Shape{condition.value}; }},
      result);
}

std::vector<Sym> symbols_of(const Graph& graph, const Node& node) {
  std::vector<Sym> symbols;
  const auto add = [&](const std::vector<Sym>& sizes) {
    for (const Sym size : sizes) {
      for (const Sym leaf : leaves(size)) position_or_append(symbols, leaf);
    }
  };
  for_each_argument(node.arguments, [&](const Argument& argument) {
    std::visit(
        Overloaded{[&](Sym size) { add({size}); }, [&](Bool condition) { add({condition.value}); },
                   [&](TensorRef tensor) { add(sizes_of(graph.nodes[tensor.node].results[tensor.result])); },
                   [&](const std::shared_ptr<const Graph>& inner) { add(free_symbols(*inner)); }, [](const auto&) {}},
        argument.value);
  });
  for (const ResultMeta& result : node.results) {
    add(sizes_of(result));
    if (const auto* tensor = std::get_if<TensorMeta>(&result)) {
      add(concatenated(tensor->strides, {tensor->storage_offset}));
    }
  }
  add(mapped(node.requirements, std::mem_fn(&Requirement::condition)));
  return symbols;
}

Order order_of(const TensorMeta& tensor) {
  const Shape& shape = tensor.type.shape;
  const auto outer = [&](int first, int second) {
    const auto place = [&](int axis) { return std::pair(tensor.strides[axis].hint(), shape[axis] != 1); };
    return place(first) > place(second);
  };
  // The stride of a dimension that has one element, or repeats it, says nothing.
  Order telling = row_major(shape.size());
  std::erase_if(telling, [&](int axis) { return shape[axis] == 1 || tensor.strides[axis] == 0; });
  Order order = row_major(shape.size());
  if (!std::ranges::is_sorted(telling, outer)) std::ranges::stable_sort(order, outer);
  return order;
}

std::string to_string(const Node& node) {
  return text("node {} ({}{})", node.origin->node, node.op, node.origin->place());
}

}  // namespace kiln::aten
