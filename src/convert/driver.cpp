#include "convert/driver.h"

#include "support/containers.h"

namespace kiln {
namespace {

bool is_placeholder(const aten::Node& node) { return node.op == "placeholder"; }

// Gives a converter's result the sizes as export spells them.
Value conformed(Builder& net, Value value, const TensorType& expected, int result) {
  if (value == nullptr) fail(Fault::Internal, "its converter gave no value for result {}", result);
  if (value->dtype != expected.dtype || value->shape.size() != expected.shape.size()) {
    fail(Fault::Internal, "its converter gave {} for result {}, where PyTorch gives {}", value->type(), result,
         expected);
  }
  return net.broadcast(value, expected.shape);
}

}  // namespace

Value Driver::value_of(aten::TensorRef tensor) const {
  const auto found = values_.find(tensor);
  ensure(found != values_.end(), "result {} of {} has no value", tensor.result, graph_.nodes[tensor.node]);
  return found->second;
}

std::string Driver::objection(const Converter& converter, int node) const {
  const bool takes_symbols = converter.supports_dynamic_shapes || options_.assume_dynamic_shape_support;
  if (!takes_symbols && !symbols_of(graph_, graph_.nodes[node]).empty()) {
    return "its sizes are dynamic, and its converter does not declare supports_dynamic_shapes";
  }
  return converter.validator && !converter.validator(graph_.nodes[node]) ? "its converter's validator refuses it" : "";
}

// Converts the node alone, in a network that is thrown away.
std::string Driver::rehearse(const Converter& converter, int node) const {
  Builder scratch;
  Driver alone(scratch, graph_, options_);
  for (const aten::TensorRef tensor : tensor_arguments(graph_.nodes[node])) {
    alone.define(tensor, scratch.input({.type = meta_of(graph_, tensor).type}));
  }
  try {
    alone.apply(converter, node);
  } catch (const Error& error) {
    if (error.fault() != Fault::Unsupported) throw;
    return error.what();
  }
  return "";
}

std::string Driver::refusal(int node) const {
  if (is_placeholder(graph_.nodes[node])) return "";
  if (!graph_.nodes[node].refusal.empty()) return graph_.nodes[node].refusal;
  std::vector<std::string> reasons;
  for (const auto& converter : Registry::global().candidates(graph_.nodes[node].op)) {
    std::string reason = objection(*converter, node);
    if (reason.empty()) reason = rehearse(*converter, node);
    if (reason.empty()) return "";
    position_or_append(reasons, reason);
  }
  return reasons.empty() ? "it has no converter" : join(reasons, "; ");
}

void Driver::convert(int node) {
  const aten::Node& source = graph_.nodes[node];
  const Candidates candidates = Registry::global().candidates(source.op);
  for (const auto& converter : source.refusal.empty() ? candidates : Candidates{}) {
    if (!objection(*converter, node).empty()) continue;
    if (converter != candidates.back() && !rehearse(*converter, node).empty()) continue;
    apply(*converter, node);
    return;
  }
  fail(Fault::Unsupported, "{}: {}", source, refusal(node));
}

void Driver::apply(const Converter& converter, int node) {
  const aten::Node& source = graph_.nodes[node];
  const Conversion conversion{
      .net = net_,
      .node = source,
      .value_of = [&](aten::TensorRef tensor) { return value_of(tensor); },
      .inner_network = [&](const aten::Graph& graph, const auto& types) { return inner_network(graph, types); },
      .inline_graph = [&](const aten::Graph& graph,
                          const auto& inputs) { return inline_graph(net_, graph, inputs, depth_); },
      .meta_of = [&](aten::TensorRef tensor) { return meta_of(graph_, tensor); },
      .on_gpu = options_.device.kind == Device::Kind::Cuda || !options_.simulator.empty(),
      .depth = depth_};
  net_.set_origin(source.origin);
  try {
    std::vector<Value> results = converter.convert(conversion);
    results.resize(source.results.size());
    for (int i = 0; i < std::ssize(results); ++i) {
      const auto* expected = std::get_if<aten::TensorMeta>(&source.results[i]);
      if (expected != nullptr && source.used[i]) define({node, i}, conformed(net_, results[i], expected->type, i));
    }
    for (const auto& [condition, reason] : source.requirements) net_.require(condition, reason);
  } catch (const Error& error) {
    // The reason for a refusal is reported beside its node.
    if (error.fault() == Fault::Unsupported) throw;
    fail(error.fault(), "{}: {}", source, error.what());
  } catch (const std::logic_error& error) {
    fail(Fault::Internal, "{}: its converter failed: {}", source, error.what());
  } catch (const std::bad_variant_access&) {
    fail(Fault::Internal, "{}: its converter read an argument as the wrong kind", source);
  }
}

std::vector<Value> Driver::inline_graph(Builder& net, const aten::Graph& graph, const std::vector<Value>& inputs,
                                        int depth) const {
  Driver inner(net, graph, options_, depth);
  for (size_t i = 0; i < inputs.size(); ++i) inner.define({graph.inputs.at(i)}, inputs[i]);
  for (int node = 0; node < std::ssize(graph.nodes); ++node) {
    if (!is_placeholder(graph.nodes[node])) inner.convert(node);
  }
  return mapped(graph.outputs, [&](const aten::Argument& output) {
    const auto* tensor = std::get_if<aten::TensorRef>(&output.value);
    return tensor != nullptr ? inner.value_of(*tensor) : nullptr;
  });
}

// The types are those of the graph's tensor inputs. Its integer inputs are sizes that the outer network knows.
std::shared_ptr<const Network> Driver::inner_network(const aten::Graph& graph,
                                                     const std::vector<TensorType>& types) const {
  Builder inner;
  std::vector<Value> inputs;
  for (const int input : graph.inputs) {
    const aten::Node& placeholder = graph.nodes[input];
    const auto* expected = std::get_if<aten::TensorMeta>(&placeholder.results.at(0));
    inputs.push_back(nullptr);
    if (expected == nullptr) continue;
    const Value value = inner.input({placeholder.origin->node, types.at(inner.network().inputs.size())});
    inputs.back() = inner.broadcast(value, expected->type.shape);
  }
  for (const Value output : inline_graph(inner, graph, inputs, depth_ + 1)) {
    if (output == nullptr) fail(Fault::Unsupported, "a subgraph returns something other than a tensor");
    inner.output(text("result {}", inner.network().outputs.size()), output);
  }
  if (!inner.network().weights.empty()) fail(Fault::Unsupported, "a converter adds a constant inside a subgraph");
  return std::make_shared<const Network>(inner.finish());
}

std::vector<std::string> refusals(const aten::Graph& graph, const Options& options) {
  Builder unused;
  const Driver driver(unused, graph, options);
  std::vector<std::string> reasons(graph.nodes.size());
  for (int node = 0; node < std::ssize(reasons); ++node) reasons[node] = driver.refusal(node);
  return reasons;
}

}  // namespace kiln
