// Converters turn one ATen node into network nodes. One registry serves C++ and Python.
#pragma once

#include <mutex>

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
  // Converts a graph in this network, from a value for each of its inputs to one for each of its outputs.
  std::function<std::vector<Value>(const aten::Graph&, const std::vector<Value>&)> inline_graph;
  // What export recorded about a tensor among the node's arguments.
  std::function<aten::TensorMeta(aten::TensorRef)> meta_of;
  bool on_gpu = false;
  int depth = 0;  // How many branches and loops lie around the node.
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

  // `op` is "aten.add.Tensor" for one overload, "aten.relu" for all, or a schema such as "aten::relu(Tensor self) ->
  // Tensor". High-priority converters are tried first, the latest first; then the others, the earliest first.
  std::shared_ptr<const Converter> add(const std::string& op, Converter converter);
  void remove(const Converter& converter);
  // In the order in which they are tried.
  std::vector<std::shared_ptr<const Converter>> candidates(const std::string& op) const;
  std::vector<std::string> operators() const;
  // Those with a converter that is not built in.
  std::vector<std::string> extended_operators() const;

 private:
  struct Entry {
    std::shared_ptr<const Converter> converter;
    int rank;  // The lowest is tried first.
  };
  std::vector<std::string> operators_from(int first) const;

  mutable std::mutex mutex_;
  std::unordered_map<std::string, std::vector<Entry>> entries_;
  int added_ = 0;
  int built_in_ = 0;
};

// Control flow, assertions on sizes, and arithmetic on Python's floats.
void add_language_converters(Registry& registry);
void add_builtin_converters(Registry& registry);

}  // namespace kiln
