// The imported program: a functional ATen graph with symbolic sizes.
#pragma once

#include <memory>
#include <variant>

#include "network/network.h"

namespace kiln::aten {

struct Graph;

// One result of a node, which is a tensor. `getitem` nodes are resolved at import.
struct TensorRef {
  int node;
  int result = 0;
  auto operator<=>(const TensorRef&) const = default;
};
// A boolean, or a condition on sizes.
struct Bool {
  Sym value;
};
// A float that depends on sizes or data. Its value is a 0-d float64 tensor.
struct FloatRef {
  TensorRef tensor;
};

// Arithmetic on sizes leaves no nodes: it arrives folded into Syms. Devices, layouts and memory formats are strings.
struct Argument {
  using List = std::vector<Argument>;
  std::variant<std::monostate, TensorRef, Sym, Bool, double, FloatRef, std::string, DType, List,
               std::shared_ptr<const Graph>>
      value;
};

// What export recorded about a tensor.
struct TensorMeta {
  TensorType type;
  Shape strides;
  Sym storage_offset;
};

// None, a tensor, an integer, a boolean, or a float (as a 0-d float64 tensor).
using ResultMeta = std::variant<std::monostate, TensorMeta, Sym, Bool>;

struct Node {
  std::string op;  // "aten.add.Tensor", "higher_order.cond", "mylib.warp.default"
  // All of the schema's arguments in its order, keyword-only ones too, with defaults filled in.
  std::vector<std::string> argument_names;
  std::vector<Argument> arguments;
  std::vector<ResultMeta> results;  // An operator that returns a list has one for each element.
  std::vector<bool> used;           // Whether anything reads each result.
  // Sizes that depend on data and first appear in this node's results. Its converter gives them values.
  std::vector<Sym> new_sizes;
  std::shared_ptr<const Origin> origin;

  std::vector<Requirement> requirements;  // What export assumed of the new sizes.
  std::string refusal;                    // Why no converter may take it, where the front end already knows.
  std::vector<int> after;                 // Nodes that come first although no argument says so.
  int64_t key = 0;                        // Finds the node again in the front end.
};

// Placeholders are nodes too.
struct Graph {
  std::vector<Node> nodes;
  std::vector<int> inputs;
  std::vector<Argument> outputs;
};

// What the placeholder of a tensor stands for.
enum class Role : uint8_t {
  Argument,
  State,   // A parameter or buffer that each call reads where it lies.
  Weight,  // Copied when the engine is built.
};

struct Program {
  Graph graph;
  std::vector<Role> roles;  // One for each of the graph's inputs.
  std::vector<Requirement> requirements;
};

// Reads the JSON that the Python package writes.
Program import_program(std::string_view json);

// The tensors among a node's arguments, with those that stand for floats.
std::vector<TensorRef> tensor_arguments(const Node& node);
const TensorMeta& meta_of(const Graph& graph, TensorRef tensor);
// A tensor's sizes, or the one value of an integer or boolean.
std::vector<Sym> sizes_of(const ResultMeta& result);
// Each symbol in the node's arguments, subgraphs and results, once.
std::vector<Sym> symbols_of(const Graph& graph, const Node& node);
// The dense layout that is nearest to the recorded strides.
Order order_of(const TensorMeta& tensor);
// "node add_3 (aten.add.Tensor, in encoder.layer.0, at model.py:42)"
std::string to_string(const Node& node);

}  // namespace kiln::aten
