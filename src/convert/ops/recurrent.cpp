// LSTM, GRU and plain recurrent layers.
#include "convert/ops/families.h"

namespace kiln::ops {
namespace {

// Longer and dynamic sequences become a loop, which costs a wait for the device at each step.
constexpr int64_t kLongestUnrolled = 64;

// From the input's projection, the hidden state's projection and the state, to the next state.
using Cell = Tensors (*)(Tensor input, Tensor hidden, const Tensors& state);

Tensor gate(Tensor gates, int position, int count) {
  const Sym width = gates.size(-1) / count;
  return gates.slice(-1, position * width, width).widened();
}

// The two results are the planes of one tensor, so that one kernel gives both.
Tensors lstm(Tensor input, Tensor hidden, const Tensors& state) {
  const auto twice = [](Tensor x) { return x.broadcast(concatenated({2}, x.shape())); };
  const auto sum = [&](int position) { return gate(twice(input), position, 4) + gate(twice(hidden), position, 4); };
  const Tensor memory = sigmoid(sum(1)) * twice(state[1]).widened() + sigmoid(sum(0)) * tanh(sum(2));
  const Tensor both = where(eq(memory.positions(0), 0), sigmoid(sum(3)) * tanh(memory), memory).to(input.dtype());
  return {both.select(0, 0), both.select(0, 1)};
}

Tensors gru(Tensor input, Tensor hidden, const Tensors& state) {
  const auto opening = [&](int position) { return sigmoid(gate(input, position, 3) + gate(hidden, position, 3)); };
  const Tensor candidate = tanh(gate(input, 2, 3) + opening(0) * gate(hidden, 2, 3));
  return {candidate + opening(1) * (state[0].widened() - candidate)};
}

Cell cell_of(const Call& c) {
  if (c.named("lstm")) return lstm;
  if (c.named("gru")) return gru;
  if (c.named("tanh"))
    return [](Tensor a, Tensor b, const Tensors&) { return Tensors{tanh(a.widened() + b.widened())}; };
  return [](Tensor a, Tensor b, const Tensors&) { return Tensors{maximum(a + b, 0)}; };
}

// One direction of one layer.
struct Layer {
  Cell cell;
  Tensor inputs;  // [steps, batch, gates], already projected
  Tensor weight;
  Tensor bias;
  Tensor projection;

  Tensors step(Tensor input, const Tensors& state) const {
    Tensors next = cell(input, linear(state[0], weight, bias), state);
    for (Tensor& part : next) part = part.to(input.dtype());
    if (projection) next[0] = linear(next[0], projection, {});
    return next;
  }
};

// Both ways to run a layer give its outputs, followed by its last state.
Tensors unrolled(const Layer& layer, Tensors state, int64_t steps) {
  Tensors outputs;
  for (int64_t step = 0; step < steps; ++step) {
    state = layer.step(layer.inputs.select(0, step), state);
    outputs.push_back(state[0].unsqueeze(0));
  }
  return concatenated({concat(outputs, 0)}, state);
}

// A network that takes the operands that are not None.
std::shared_ptr<const Network> network_over(const Tensors& operands,
                                            const std::function<Tensors(const Tensors&)>& body) {
  Builder inner;
  const Tensors inputs = mapped(operands, [&](Tensor x) {
    return x ? Tensor(inner, inner.input({text("operand {}", inner.network().inputs.size()), x.value()->type()})) : x;
  });
  for (const Tensor result : body(inputs))
    inner.output(text("result {}", inner.network().outputs.size()), result.value());
  return std::make_shared<const Network>(inner.finish());
}

Tensors looped(const Call& c, const Layer& layer, const Tensors& state) {
  const Sym steps = layer.inputs.size(0);
  const Tensor outputs = c.full(concatenated({steps}, state[0].shape()), 0, c.dtype());
  const Tensors carried = concatenated({c.full({}, 0, DType::I64), outputs}, state);
  const Tensors operands = concatenated(carried, {layer.inputs, layer.weight, layer.bias, layer.projection});
  const size_t fixed = carried.size();
  const auto condition = network_over(operands, [&](const Tensors& x) { return Tensors{x[0] < steps}; });
  const auto body = network_over(operands, [&](const Tensors& x) {
    const Layer inner{layer.cell, x[fixed], x[fixed + 1], x[fixed + 2], x[fixed + 3]};
    const Index step{x[0].value(), steps};
    const Tensors next = inner.step(inner.inputs.take(0, step), slice_of(x, 2, fixed));
    return concatenated({x[0] + 1, scatter_along(x[1], 0, step, next[0].unsqueeze(0), ScalarOp::Copy)}, next);
  });
  std::vector<Value> values = values_of(operands);
  std::erase(values, nullptr);
  values = c.net.call(op::Loop{condition, body}, values);
  return mapped(slice_of(values, 1, fixed), [&](Value value) { return c.tensor_of(value); });
}

// The parameters are the input's weight, the hidden weight, maybe their two biases, and maybe a projection.
Tensors run_direction(const Call& c, Tensor x, const Tensors& parameters, const Tensors& state, bool backward) {
  const auto bias = [&](int position) { return c.flag("has_biases") ? parameters.at(position) : Tensor(); };
  const Axes flipped = backward ? Axes{0} : Axes{};
  const Layer layer{cell_of(c), linear(x, parameters[0], bias(2)).flip(flipped), parameters[1], bias(3),
                    parameters.size() % 2 == 1 ? parameters.back() : Tensor()};
  const auto steps = x.size(0).constant();
  Tensors results = steps && *steps <= kLongestUnrolled ? unrolled(layer, state, *steps) : looped(c, layer, state);
  results[0] = results[0].flip(flipped);
  return results;
}

Tensors run_layers(const Call& c) {
  const int layers = static_cast<int>(c.integer("num_layers"));
  if (c.flag("train") && c.real("dropout") != 0 && layers > 1) c.refuse("dropout is random in training mode");
  const int time_axis = c.flag("batch_first") ? 1 : 0;
  const int directions = c.flag("bidirectional") ? 2 : 1;
  const Tensors parameters = mapped(c.tensors("params"), [&](Tensor parameter) { return parameter.to(c.dtype()); });
  const size_t share = parameters.size() / layers / directions;
  Tensor x = c.operand(0, c.dtype()).transpose(0, time_axis);
  c.require(x.size(0) > 0, "the sequence must not be empty");
  std::vector<Tensors> last_states(c.tensors("hx").size());
  for (int layer = 0; layer < layers; ++layer) {
    Tensors outputs;
    for (int direction = 0; direction < directions; ++direction) {
      const int slot = (layer * directions) + direction;
      const Tensors first = mapped(c.tensors("hx"), [&](Tensor all) { return all.select(0, slot).to(c.dtype()); });
      const Tensors results =
          run_direction(c, x, slice_of(parameters, slot * share, (slot + 1) * share), first, direction == 1);
      outputs.push_back(results[0]);
      for (size_t i = 0; i < first.size(); ++i) last_states[i].push_back(results[i + 1].unsqueeze(0));
    }
    x = concat(outputs, 2);
  }
  return concatenated({x.transpose(0, time_axis)},
                      mapped(last_states, [](const Tensors& all) { return concat(all, 0); }));
}

Tensors run_cell(const Call& c) {
  const Tensors state = c.tensors("hx");
  return cell_of(c)(linear(c.tensor(), c.tensor("w_ih"), c.tensor("b_ih")),
                    linear(state[0], c.tensor("w_hh"), c.tensor("b_hh")), state);
}

}  // namespace

void add_recurrent(Table& table) {
  table.add("lstm.input gru.input rnn_tanh.input rnn_relu.input", run_layers);
  table.add("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", run_cell);
}

}  // namespace kiln::ops
