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
};

// Placeholders are nodes too.
struct Graph {
  std::vector<Node> nodes;
  std::vector<int> inputs;
  std::vector<Argument> outputs;
};

}  // namespace kiln::aten
