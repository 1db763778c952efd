#include <cmath>

#include "network/layout.h"
#include "optimize/passes.h"
#include "support/containers.h"

namespace kiln {
namespace {

using enum ScalarOp;

// Sums products over the trailing `summed` axes, in the type that a matrix unit would use.
Value contract(Builder& net, Value a, Value b, int summed, Value bias, DType type) {
  const DType wide = compute_type(type);
  const auto widened = [&](Value x) {
    return is_float(wide) && decoder_of(x->dtype) == FromFloat8 ? net.map(FromFloat8, {x}) : net.cast(x, wide);
  };
  Value sum = net.map(Mul, {widened(a), widened(b)});
  sum = net.reduce(Add, sum, slice_of(row_major(sum->rank()), sum->rank() - summed, sum->rank()));
  if (bias != nullptr) sum = net.map(Add, {sum, net.cast(bias, wide)});
  return net.cast(sum, type);
}

Value plain_matmul(Builder& net, const Node& node, const std::vector<Value>& x) {
  const int groups = x[1]->rank() - 2;
  const Shape shape = concatenated(node.shape, {x[0]->shape.back()});
  const Value b = net.view(x[1], shape, [&](const Coordinates& at) {
    return concatenated(slice_of(at, 0, groups), {at.back(), at[at.size() - 2]});
  });
  return contract(net, net.unsqueeze(x[0], x[0]->rank() - 1), b, 1, x.size() > 2 ? x[2] : nullptr, node.dtype);
}

Value depthwise_convolution(Builder& net, Layouts& layouts, const Node& node, const std::vector<Value>& x) {
  const auto& window = *node.as<op::Convolution>();
  const int rank = node.rank();
  const Order order = channels_last(rank);
  const Value input = layouts.order(x[0]) == order ? x[0] : copy_in_order(net, x[0], order);
  const Shape shape = concatenated(node.shape, slice_of(x[1]->shape, 2, rank));
  const auto source = [&](const Coordinates& at) {
    Coordinates read{at[0], at[1] / (node.shape[1] / window.groups)};
    for (int i = 0; i + 2 < rank; ++i) {
      read.push_back(at[i + 2] * window.stride[i] + at[rank + i] * window.dilation[i] - window.padding[i]);
    }
    return read;
  };
  const Value taps =
      net.view(input, shape, source, [&](const Coordinates& at) { return within(source(at), input->shape); });
  const Value by_tap = copy_in_order(net, x[1], concatenated(slice_of(row_major(rank), 1, rank), {0}));
  const Value weights = net.view(
      by_tap, shape, [&](const Coordinates& at) { return concatenated({at[1], 0}, slice_of(at, rank, at.size())); });
  const Value bias =
      x.size() < 3 ? nullptr : net.view(x[2], node.shape, [](const Coordinates& at) { return Coordinates{at[1]}; });
  return contract(net, taps, weights, rank - 2, bias, node.dtype);
}

// Windows that neither overlap nor overhang, over few channels, as when an image is cut into patches.
bool takes_patches(const Node& node) {
  const auto& [stride, padding, dilation, groups] = *node.as<op::Convolution>();
  const Shape& weight = node.operands[1]->shape;
  for (size_t i = 0; i < stride.size(); ++i) {
    if (weight[i + 2] != stride[i] || padding[i] != 0 || dilation[i] != 1) return false;
  }
  return groups == 1 && always(weight[1] < 8 & element_count(slice_of(weight, 2, weight.size())) > 1);
}

Value patch_product(Builder& net, const Node& node, const std::vector<Value>& x) {
  const int rank = node.rank();
  const Shape patch = slice_of(x[1]->shape, 1, rank);
  Shape shape = permuted(node.shape, channels_last(rank));
  shape.back() = element_count(patch);
  const Value patches = net.view(x[0], shape, [&](const Coordinates& at) {
    Coordinates source = concatenated({at[0]}, unflatten(at.back(), patch));
    for (int i = 2; i < rank; ++i) source[i] = source[i] + at[i - 1] * patch[i - 1];
    return source;
  });
  const Value weight = net.transpose(net.reshape(x[1], {node.shape[1], shape.back()}), 0, 1);
  const Node product{op::Matmul{}, node.dtype, permuted(node.shape, channels_last(rank))};
  return net.permute(net.copy(product, concatenated({patches, weight}, slice_of(x, 2, x.size()))),
                     inverse(channels_last(rank)));
}

// Atomic updates of halves would round after each step, in an order that changes from call to call.
Value wide_scatter(Builder& net, const Node& node, std::vector<Value> x) {
  for (int i = 0; i < 2; ++i) x[i] = net.cast(x[i], DType::F32);
  return net.cast(net.copy(Node{node.op, DType::F32, node.shape}, x), node.dtype);
}

// Where few results of a shallow product are picked, each is formed as it is picked, and the product never is.
bool picks_from_product(const Node& node, const std::vector<std::vector<Value>>& users,
                        const std::vector<Value>& roots) {
  if (!node.is<op::View>() || node.operands.size() == 1 || node.as<op::View>()->valid != 1) return false;
  const Value product = node.operands[0];
  if (!product->is<op::Matmul>() || product->operands.size() > 2 || users[product->id].size() > 1 ||
      contains(roots, product))
    return false;
  // Tensor cores form all results far sooner than loops form a few, unless the matrices fill no tile.
  const bool is_tiny = always(product->shape[product->rank() - 2] <= 32 & product->shape.back() <= 32);
  return always(product->operands[0]->shape.back() <= 128) &&
         always((is_tiny ? 2 : 128) * element_count(node.shape) <= element_count(product->shape));
}

Value picked_products(Builder& net, const Node& node, const std::vector<Value>& x) {
  const Value a = x[0]->operands[0];
  const Value b = x[0]->operands[1];
  const Coordinates& picked = node.as<op::View>()->coordinates;
  const Shape shape = concatenated(node.shape, {a->shape.back()});
  const Sym k = axes_of(shape).back();
  const auto gathered = [&](Value operand, const Coordinates& at) {
    const auto indices = mapped(slice_of(x, 1, x.size()),
                                [&](Value index) { return net.broadcast(net.unsqueeze(index, node.rank()), shape); });
    return net.copy(Node{op::View{at}, operand->dtype, shape}, concatenated({operand}, indices));
  };
  return contract(net, gathered(a, concatenated(slice_of(picked, 0, picked.size() - 1), {k})),
                  gathered(b, concatenated(slice_of(picked, 0, b->rank() - 2), {k, picked.back()})), 1, nullptr,
                  node.dtype);
}

// Indices that repeat are checked once. An empty tensor still has none.
Value check_without_repeats(Builder& net, const Node& node, Value indices) {
  Shape distinct = node.shape;
  for (int axis = 0; axis < node.rank(); ++axis) {
    if (!varies_along(indices, axis)) distinct[axis] = min(distinct[axis], 1);
  }
  if (distinct == node.shape) return nullptr;
  const Value checked = net.copy(Node{node.op, node.dtype, distinct}, {net.view(indices, distinct, std::identity())});
  return net.view(checked, node.shape, [&](Coordinates at) {
    for (int axis = 0; axis < node.rank(); ++axis) at[axis] = distinct[axis] == node.shape[axis] ? at[axis] : 0;
    return at;
  });
}

Value plain_attention(Builder& net, const Node& node, const std::vector<Value>& x) {
  const auto& [scale, causal, written_out] = *node.as<op::Attention>();
  const DType wide = compute_type(node.dtype);
  const auto number = [&](double value) { return net.literal(value, wide); };
  const Shape rows = slice_of(node.shape, 0, 3);
  const Sym heads = x[1]->shape[1];
  // The queries that share a key head are rows of one product.
  const auto grouped = [&](Value a, Value b) {
    const Value split = net.reshape(a, {rows[0], heads, rows[1] / heads, rows[2], a->shape[3]});
    return net.reshape(net.matmul(split, net.cast(b, wide)), concatenated(rows, {b->shape[3]}));
  };

  Value scores = net.map(Mul, {grouped(net.cast(x[0], wide), net.transpose(x[1], 2, 3)), number(scale)});
  if (x.size() > 3 && x[3]->dtype != DType::Bool) scores = net.map(Add, {scores, net.cast(x[3], wide)});
  if (x.size() > 3 && x[3]->dtype == DType::Bool) scores = net.map(Select, {x[3], scores, number(-INFINITY)});
  if (causal) {
    const Value seen = net.iota(scores->shape, [](const Coordinates& at) { return at[3] <= at[2]; }, DType::Bool);
    scores = net.map(Select, {seen, scores, number(-INFINITY)});
  }
  const Value largest = net.reduce(Max, scores, {3}, true);
  const Value blind = net.map(Eq, {largest, number(-INFINITY)});
  const Value weights = net.map(Exp, {net.map(Sub, {scores, net.map(Select, {blind, number(0), largest})})});
  const Value share =
      net.map(Select, {blind, number(0), net.map(Div, {number(1), net.reduce(Add, weights, {3}, true)})});
  return net.cast(grouped(net.map(Mul, {weights, share}), x[2]), node.dtype);
}

}  // namespace

bool is_thin(const Node& matmul) {
  const Sym rows = element_count(slice_of(matmul.shape, matmul.operands[1]->rank() - 2, matmul.rank() - 1));
  return rows == 1 || matmul.shape.back() == 1 || always(matmul.operands[0]->shape.back() <= 1);
}

Network expand_composites(const Network& network, const Target& target) {
  const auto users = users_of(network);
  const std::vector<Value> roots = network.roots();
  std::optional<Layouts> layouts;
  return rewrite(network, [&](Builder& net, const Node& node, const std::vector<Value>& x) -> Value {
    if (!layouts) layouts.emplace(net.network());
    if (node.is<op::Check>()) return contains(roots, &node) ? nullptr : check_without_repeats(net, node, x[0]);
    if (node.is<op::Matmul>()) return is_thin(node) ? plain_matmul(net, node, x) : nullptr;
    if (node.is<op::Convolution>() && x[1]->shape[1] == 1 && node.as<op::Convolution>()->groups > 1) {
      return depthwise_convolution(net, *layouts, node, x);
    }
    if (const auto* scatter = node.as<op::Scatter>(); scatter != nullptr && target.is_cuda() && is_half(node.dtype)) {
      // State is updated in place, as PyTorch's own atomics do it.
      const bool is_state = std::ranges::count(network.updates, &node, &Network::Update::value) > 0;
      return !is_state && (scatter->combine == Add || scatter->combine == Mul) ? wide_scatter(net, node, x) : nullptr;
    }
    if (target.is_cuda() && picks_from_product(node, users, roots) && x[0]->is<op::Matmul>())
      return picked_products(net, node, x);
    if (node.is<op::Convolution>() && takes_patches(node)) return patch_product(net, node, x);
    return node.is<op::Attention>() && !has_attention_kernel(x[0], x[1], x[2], target) ? plain_attention(net, node, x)
                                                                                       : nullptr;
  });
}

}  // namespace kiln
