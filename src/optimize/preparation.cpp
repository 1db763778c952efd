#include <algorithm>

#include "network/layout.h"
#include "optimize/passes.h"
#include "support/containers.h"

namespace kiln {
namespace {

bool is_fixed(Sym expression) { return std::ranges::all_of(leaves(expression), &Sym::varies); }

bool uses_no_size(const Node& node) {
  std::vector<Sym> expressions = node.shape;
  std::visit(
      Overloaded{[&](const op::Iota& iota) { expressions.push_back(iota.value); },
                 [&](const op::Check& check) { expressions.push_back(check.bound); },
                 [&](const op::View& view) {
                   expressions = concatenated(expressions, concatenated(view.coordinates, {view.valid}));
                 },
                 [&](const op::Scatter& scatter) { expressions = concatenated(expressions, scatter.coordinates); },
                 [](const auto&) {}},
      node.op);
  return std::ranges::all_of(expressions, is_fixed);
}

// Whether reading the result from memory beats forming it where it is used.
std::vector<bool> worth_storing(const Network& network, const std::vector<bool>& constant) {
  constexpr double kSmall = 1 << 22;
  std::vector<bool> worth(network.nodes.size());
  std::vector<double> elements_read(network.nodes.size());
  for (const auto& node : network.nodes) {
    if (!constant[node->id]) continue;
    const double count = usual_count(node->shape);
    double& read = elements_read[node->id];
    for (const Value operand : node->operands) read += elements_read[operand->id];
    const bool widens = (node->is(ScalarOp::Cast) || node->is(ScalarOp::FromFloat8)) &&
                        byte_size(node->dtype) > byte_size(node->operands[0]->dtype);
    const bool free =
        node->is<op::Literal, op::Iota>() || (node->is<op::View>() && node->operands.size() == 1) || widens;
    const bool bloats =
        node->is<op::Map, op::View>() && !node->is(ScalarOp::Copy) && count > std::max(kSmall, 2 * read);
    worth[node->id] = !free && !bloats;
    if (worth[node->id]) read = count;
  }
  return worth;
}

}  // namespace

std::vector<bool> constant_nodes(const Network& network) {
  std::vector<bool> constant(network.nodes.size());
  for (const auto& node : network.nodes) {
    constant[node->id] = !node->is<op::Input>() && !node->is_opaque() &&
                         std::ranges::all_of(node->operands, [&](Value operand) { return constant[operand->id]; }) &&
                         uses_no_size(*node);
  }
  return constant;
}

Optimized split_off_preparation(const Network& network) {
  const std::vector<bool> constant = constant_nodes(network);
  const std::vector<bool> stored = worth_storing(network, constant);

  // What each call still computes, and so which stored constants it reads.
  std::vector<bool> needed(network.nodes.size());
  for (const Value root : network.roots()) needed[root->id] = true;
  for (size_t id = needed.size(); id-- > 0;) {
    if (!needed[id] || stored[id]) continue;
    for (const Value operand : network.nodes[id]->operands) needed[operand->id] = true;
  }

  Layouts layouts(network);
  Builder preparation;
  preparation.network().runs_once = true;
  const auto originals = mapped(network.weights, [&](const Port& port) { return preparation.input(port); });
  std::vector<Value> prepared(network.nodes.size());
  std::vector<Port> ports;
  std::vector<int> positions(network.nodes.size());
  for (const auto& node : network.nodes) {
    if (!constant[node->id]) continue;
    preparation.set_origin(node->origin);
    const auto* weight = node->as<op::Weight>();
    const auto operands = mapped(node->operands, [&](Value operand) { return prepared[operand->id]; });
    prepared[node->id] = weight != nullptr ? originals[weight->index] : preparation.copy(*node, operands);
    if (!stored[node->id] || !needed[node->id]) continue;
    positions[node->id] = static_cast<int>(ports.size());
    const std::string name = weight != nullptr ? network.weights[weight->index].name : node->name();
    ports.push_back({name, node->type(), layouts.order(node.get())});
    preparation.output(name, prepared[node->id], ports.back().order);
  }

  Network main = rewrite(network, [&](Builder& net, const Node& node, const std::vector<Value>&) -> Value {
    if (!stored[node.id] || !needed[node.id]) return nullptr;
    return net.copy(Node{op::Weight{positions[node.id]}, node.dtype, node.shape}, {});
  });
  // The constant work is still there, unused, and refers to the original weights.
  main = rewrite(main, [](Builder&, const Node&, const std::vector<Value>&) { return nullptr; });
  main.weights = std::move(ports);
  return {preparation.finish(), std::move(main)};
}

}  // namespace kiln
