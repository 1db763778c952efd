#include "network/layout.h"
#include "optimize/passes.h"
#include "support/containers.h"

namespace kiln {

Network fold_into_convolutions(const Network& network) {
  using enum ScalarOp;
  const std::vector<bool> constant = constant_nodes(network);
  const auto users = users_of(network);
  const std::vector<Value> roots = network.roots();
  const auto used_once = [&](Value value) { return users[value->id].size() == 1 && !contains(roots, value); };
  const auto per_channel = [&](Value value) {
    if (!is_plain_view(value) || !constant[value->operands[0]->id]) return false;
    return std::ranges::all_of(value->as<op::View>()->coordinates, [&](Sym coordinate) {
      return coordinate == 0 || coordinate == axes_of(value->shape)[1];
    });
  };
  const auto uncast = [](Value value) { return value->is(Cast) ? value->operands[0] : value; };

  return rewrite(network, [&](Builder& net, const Node& node, const std::vector<Value>& operands) -> Value {
    if (!node.is(Add) || !is_float(node.dtype) || !node.operands[0]->is(Mul) || !operands[0]->is(Mul)) return nullptr;
    const Value product = node.operands[0];
    const Value original = uncast(product->operands[0]);
    if (!original->is<op::Convolution>() || compute_type(original->dtype) != node.dtype || multiplies_codes(*original))
      return nullptr;
    if (!used_once(original) || !used_once(product->operands[0]) || !used_once(product)) return nullptr;
    if (!constant[original->operands[1]->id] || !per_channel(product->operands[1]) || !per_channel(node.operands[1])) {
      return nullptr;
    }

    const auto by_channel = [&](Value broadcast) {
      return net.view(broadcast, {node.shape[1]}, [&](const Coordinates& at) {
        Coordinates source(node.rank());
        source[1] = at[0];
        return source;
      });
    };
    const Value convolution = uncast(operands[0]->operands[0]);
    const auto& x = convolution->operands;
    const Value scale = by_channel(operands[0]->operands[1]);
    const Value spread = net.view(scale, x[1]->shape, [](const Coordinates& at) { return Coordinates{at[0]}; });
    const Value weight = net.map(Mul, {net.cast(x[1], node.dtype), spread});
    Value bias = by_channel(operands[1]);
    if (x.size() > 2) bias = net.map(Fma, {net.cast(x[2], node.dtype), scale, bias});
    net.set_origin(original->origin);
    const DType type = convolution->dtype;
    return net.cast(net.copy(*convolution, {x[0], net.cast(weight, type), net.cast(bias, type)}), node.dtype);
  });
}

}  // namespace kiln
