#include "network/layout.h"
#include "optimize/passes.h"
#include "support/containers.h"

namespace kiln {

Network shorten_sorts(const Network& network) {
  const auto users = users_of(network);
  const std::vector<Value> roots = network.roots();
  const auto sort_of = [](Value value) { return value->is<op::SortedKeys>() ? value->operands[0] : value; };

  // How far along its rows each sort is read.
  std::vector<Sym> needed(network.nodes.size());
  for (const auto& node : network.nodes) {
    if (!node->is<op::ArgSort, op::SortedKeys>()) continue;
    Sym& count = needed[sort_of(node.get())->id];
    if (contains(roots, node.get())) count = node->shape.back();
    for (const Value user : users[node->id]) {
      if (user->is<op::SortedKeys>()) continue;
      const Sym last = is_plain_view(user) ? user->as<op::View>()->coordinates.back() : node->shape.back() - 1;
      const Sym reach =
          last->kind == Sym::Kind::Axis ? last->operands[0] : (last.constant() ? last + 1 : node->shape.back());
      count = max(count, reach);
    }
  }

  return rewrite(network, [&](Builder& net, const Node& node, const std::vector<Value>& x) -> Value {
    if (!is_plain_view(&node) || !sort_of(x[0])->is<op::ArgSort>() || !sort_of(node.operands[0])->is<op::ArgSort>())
      return nullptr;
    const Value sort = sort_of(x[0]);
    const Sym count = min(needed[sort_of(node.operands[0])->id], sort->shape.back());
    if (count == sort->shape.back()) return nullptr;
    const auto [keys, positions] =
        net.sort(sort->operands[0], sort->rank() - 1, sort->as<op::ArgSort>()->descending, count);
    return net.copy(node, {x[0] == sort ? positions : keys});
  });
}

}  // namespace kiln
