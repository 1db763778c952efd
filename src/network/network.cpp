#include "network/network.h"

#include <array>

#include "support/containers.h"

namespace kiln {
namespace {

std::string attribute_text(const Node& node) {
  return std::visit(
      Overloaded{
          [](const op::Input& input) { return text(" {}", input.index); },
          [](const op::Weight& weight) { return text(" {}", weight.index); },
          [](const op::Result& result) { return text(" {}", result.index); },
          [&](const op::Literal& literal) {
            return is_float(node.dtype) ? text(" {}", literal.value.real) : text(" {}", literal.value.integer);
          },
          [](const op::Iota& iota) { return text(" {}", iota.value); },
          [](const op::View& view) {
            return text(" at [{}]{}", join(view.coordinates), view.valid == 1 ? "" : text(" if {}", view.valid));
          },
          [](const op::Check& check) { return text(" below {}", check.bound); },
          [](const op::Concat& concat) { return text(" along {}", concat.axis); },
          [](const op::Reduce& reduce) { return text(" {} over [{}]", reduce.combine, join(reduce.axes)); },
          [](const op::SegmentReduce& reduce) { return text(" {}", reduce.combine); },
          [](const op::Scan& scan) { return text(" {}", scan.combine); },
          [](const op::Scatter& scatter) { return text(" {} at [{}]", scatter.combine, join(scatter.coordinates)); },
          [](const op::ArgSort& sort) { return std::string(sort.descending ? " descending" : ""); },
          [](const op::Convolution& window) {
            return text(" stride [{}] padding [{}] dilation [{}] groups {}", join(window.stride), join(window.padding),
                        join(window.dilation), window.groups);
          },
          [](const op::Attention& options) {
            return text(" scale {}{}", options.scale, options.causal ? " causal" : "");
          },
          [](const op::ReadSize& read) { return text(" {}", read.symbol); },
          [](const op::CustomKernel& kernel) { return " " + kernel.name; }, [](const auto&) { return std::string(); }},
      node.op);
}

}  // namespace

std::string Origin::place() const {
  return (module.empty() ? "" : ", in " + module) + (source.empty() ? "" : ", at " + source);
}

std::string Node::name() const { return text("{}#{}", origin ? origin->node : kind_name(*this), id); }

std::vector<Value> Network::roots() const {
  std::vector<Value> values = effects;
  for (const Output& output : outputs) values.push_back(output.value);
  for (const Update& update : updates) values.push_back(update.value);
  return values;
}

std::vector<bool> live_nodes(const Network& network) {
  std::vector<bool> live(network.nodes.size());
  for (const Value root : network.roots()) live[root->id] = true;
  for (size_t id = live.size(); id-- > 0;) {
    if (!live[id]) continue;
    for (const Value operand : network.nodes[id]->operands) live[operand->id] = true;
  }
  return live;
}

std::vector<std::vector<Value>> users_of(const Network& network) {
  const std::vector<bool> live = live_nodes(network);
  std::vector<std::vector<Value>> users(network.nodes.size());
  for (const auto& node : network.nodes) {
    if (!live[node->id]) continue;
    for (const Value operand : node->operands) {
      auto& known = users[operand->id];
      if (known.empty() || known.back() != node.get()) known.push_back(node.get());
    }
  }
  return users;
}

std::vector<TensorType> result_types(const Node& call) {
  if (const auto* kernel = call.as<op::CustomKernel>()) return kernel->results;
  const Network& network = call.is<op::Branch>() ? *call.as<op::Branch>()->if_true : *call.as<op::Loop>()->body;
  return mapped(network.outputs, [](const Network::Output& output) { return output.port.type; });
}

std::string kind_name(const Node& node) {
  static constexpr std::array<std::string_view, std::variant_size_v<Op>> kNames = {
      "input",     "weight",         "literal", "iota",    "map",           "view",        "check",  "concat",
      "reduce",    "segment_reduce", "scan",    "scatter", "argsort",       "sorted_keys", "matmul", "convolution",
      "attention", "read_size",      "branch",  "loop",    "custom_kernel", "result"};
  return node.is<op::Map>() ? to_string(node.as<op::Map>()->op) : std::string(kNames[node.op.index()]);
}

std::string to_string(const Network& network) {
  std::string printed;
  const std::vector<bool> live = live_nodes(network);
  for (const auto& node : network.nodes) {
    if (!live[node->id]) continue;
    printed += text("{}: {} = {}({}){}\n", node->name(), node->type(), kind_name(*node),
                    join(mapped(node->operands, std::mem_fn(&Node::name))), attribute_text(*node));
  }
  for (const auto& [port, value] : network.outputs) printed += text("output {} = {}\n", port.name, value->name());
  for (const auto& [input, value] : network.updates) {
    printed += text("update {} = {}\n", network.inputs[input].name, value->name());
  }
  for (const Requirement& requirement : network.requirements) printed += text("require {}\n", requirement.condition);
  return printed;
}

}  // namespace kiln
