#include <algorithm>
#include <map>

#include "optimize/passes.h"
#include "support/containers.h"

namespace kiln {
namespace {

// Copies a constant from the old network ahead of its turn. The builder shares it when its turn comes.
Value copy_early(Builder& net, Value value) {
  return net.copy(*value, mapped(value->operands, [&](Value operand) { return copy_early(net, operand); }));
}

// Whether copying it early visits few nodes. A weight's quantization takes some dozens.
bool is_shallow(Value value, int& room) {
  --room;
  return room > 0 && std::ranges::all_of(value->operands, [&](Value operand) { return is_shallow(operand, room); });
}

}  // namespace

Network merge_sibling_matmuls(const Network& network) {
  const auto users = users_of(network);
  const std::vector<bool> constant = constant_nodes(network);
  const auto mergeable = [&](Value user, Value shared) {
    if (!user->is<op::Matmul>() || user->operands[0] != shared || user->operands[1]->rank() != 2) return false;
    const bool prepared = std::all_of(user->operands.begin() + 1, user->operands.end(), [&](Value operand) {
      int room = 100;
      return constant[operand->id] && is_shallow(operand, room);
    });
    // A product keeps the elementwise work after it in its own kernel, which a slice of a merged one could not.
    const bool has_epilogue = std::ranges::any_of(users[user->id], [](Value next) { return next->is<op::Map>(); });
    return prepared && !has_epilogue && always(equal(user->shape.back() % 8, 0));
  };

  std::map<int, Value> slices;
  return rewrite(network, [&](Builder& net, const Node& node, const std::vector<Value>& operands) -> Value {
    if (!node.is<op::Matmul>() || !mergeable(&node, node.operands[0])) return nullptr;
    if (slices.contains(node.id)) return slices[node.id];
    std::vector<Value> siblings = users[node.operands[0]->id];
    std::erase_if(siblings, [&](Value user) { return !mergeable(user, node.operands[0]); });
    if (siblings.size() < 2) return nullptr;

    const bool biased = std::ranges::any_of(siblings, [](Value sibling) { return sibling->operands.size() > 2; });
    const auto matrices = mapped(siblings, [&](Value sibling) { return copy_early(net, sibling->operands[1]); });
    const auto biases = mapped(siblings, [&](Value sibling) {
      return sibling->operands.size() > 2 ? copy_early(net, sibling->operands[2])
                                          : net.literal(0.0, node.dtype, {sibling->shape.back()});
    });
    const Value merged = net.matmul(operands[0], net.concat(matrices, 1), biased ? net.concat(biases, 0) : nullptr);
    Sym start = 0;
    for (const Value sibling : siblings) {
      slices[sibling->id] = net.slice(merged, node.rank() - 1, start, sibling->shape.back());
      start = start + sibling->shape.back();
    }
    return slices[node.id];
  });
}

}  // namespace kiln
