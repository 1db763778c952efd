// Converters turn one ATen node into network nodes. One registry serves C++ and Python.
#pragma once

#include "aten/program.h"
#include "network/builder.h"

namespace kiln {

// What a converter is given: a node's arguments, with its tensors already in the network.
struct Conversion {
  Builder& net;
  const aten::Node& node;
  // The value of a tensor among the node's arguments.
  std::function<Value(aten::TensorRef)> value_of;
  // Converts a subgraph into a network of its own, whose inputs have these types.
  std::function<std::shared_ptr<const Network>(const aten::Graph&, const std::vector<TensorType>&)> inner_network;
};

enum class Priority : uint8_t { Standard, High };

struct Converter {
  // Gives one value for each result, and nullptr for one that is unused or no tensor. Each must have the type and
  // rank that export recorded. It may raise Fault::Unsupported, with the reason, to leave the node to PyTorch:
  // partitioning finds that out by converting each node alone in a scratch network.
  std::function<std::vector<Value>(const Conversion&)> convert;
  std::function<bool(const aten::Node&)> validator;
  Priority priority = Priority::Standard;
  bool supports_dynamic_shapes = true;
};

class Registry {
 public:
  // Holds the built-in converters from its first use.
  static Registry& global();

  // `op` is "aten.add.Tensor" for one overload, or "aten.relu" for all.
  void add(const std::string& op, Converter converter);
  // In the order in which they are tried.
  std::vector<std::shared_ptr<const Converter>> candidates(const std::string& op) const;
  std::vector<std::string> operators() const;

 private:
  std::unordered_map<std::string, std::vector<std::shared_ptr<const Converter>>> converters_;
};

void add_builtin_converters(Registry& registry);

}  // namespace kiln
