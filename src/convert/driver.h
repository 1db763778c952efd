// Chooses a converter for each node of a graph, runs it, and holds its results to what export recorded.
#pragma once

#include <map>

#include "compile/options.h"
#include "convert/registry.h"

namespace kiln {

class Driver {
 public:
  Driver(Builder& net, const aten::Graph& graph, const Options& options, int depth = 0)
      : net_(net), graph_(graph), options_(options), depth_(depth) {}

  void define(aten::TensorRef tensor, Value value) { values_[tensor] = value; }
  Value value_of(aten::TensorRef tensor) const;
  void convert(int node);
  // Why no converter takes the node, or nothing when one does. It leaves the network as it is.
  std::string refusal(int node) const;

 private:
  using Candidates = std::vector<std::shared_ptr<const Converter>>;

  std::string objection(const Converter& converter, int node) const;
  std::string rehearse(const Converter& converter, int node) const;
  void apply(const Converter& converter, int node);
  std::vector<Value> inline_graph(Builder& net, const aten::Graph& graph, const std::vector<Value>& inputs,
                                  int depth) const;
  std::shared_ptr<const Network> inner_network(const aten::Graph& graph, const std::vector<TensorType>& types) const;

  Builder& net_;
  const aten::Graph& graph_;
  const Options& options_;
  int depth_;
  std::map<aten::TensorRef, Value> values_;
};

// For each node, why it cannot go into an engine. It is empty for those that can, and for placeholders.
std::vector<std::string> refusals(const aten::Graph& graph, const Options& options);

}  // namespace kiln
