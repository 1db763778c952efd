// The public C++ API, on networks that are built by hand.
#include <future>

#include "compile/instance.h"
#include "fixtures.h"
#include "format/network_text.h"
#include "kiln/network.h"
#include "support/containers.h"

namespace kiln::testing {
namespace {

// out = table[indices] + shift, where shift is an integer input.
Network lookup() {
  Builder net;
  const Sym count = Sym::size("count", {0, 100}, 4);
  const Sym shift = Sym::size("shift", {0, 1000}, 1);
  net.network().size_inputs = {shift};
  const Value indices = net.input(port("indices", {count}));
  const Value table = net.weight(port("table", {3}));
  const Value found = net.gather(table, {count}, {net.check_index(indices, 3, false, "bad row {value}")},
                                 [](const Coordinates&, const std::vector<Sym>& rows) { return rows; });
  net.output("out", net.map(ScalarOp::Add, {found, net.size(shift)}));
  return net.finish();
}

class Api : public ::testing::TestWithParam<Machine> {
 protected:
  static Model compiled() {
    const Tensor table({30, 0, 20, 0, 10}, {3}, {-2}, 4);
    const TensorView weights[] = {table.view()};
    return compile(lookup(), weights, {.simulator = GetParam() == Machine::Cpu ? "" : simulator_path()});
  }

  static Numbers call(Model::Context& context, const Tensor& indices, int64_t shift, size_t room = 100) {
    Numbers out(room);
    const TensorView inputs[] = {indices.view(), {&shift, DType::I64}};
    const OutputBuffer buffers[] = {{out.data(), room * sizeof(int64_t)}};
    const TensorView result = context.run(inputs, buffers)[0];
    EXPECT_EQ(result.data, out.data());
    out.resize(result.shape[0]);
    return out;
  }
};

TEST_P(Api, DescribesItsInputs) {
  const Model model = compiled();
  EXPECT_EQ(mapped(model.inputs(), std::mem_fn(&TensorSpec::name)), (std::vector<std::string>{"indices", "shift"}));
  EXPECT_EQ(model.outputs().at(0).shape.at(0).max, 100);
  EXPECT_EQ(model.device(), Device{});
}

TEST_P(Api, ContextsRunAtOnceAndOutliveTheModel) {
  std::vector<std::future<Numbers>> results;
  {
    const Model model = compiled();
    for (int shift = 0; shift < 3; ++shift) {
      results.push_back(std::async(
          [shift, context = model.create_context()]() mutable { return call(context, Numbers{2, 0}, shift); }));
    }
  }
  for (int64_t shift = 0; shift < 3; ++shift) EXPECT_EQ(results[shift].get(), (Numbers{30 + shift, 10 + shift}));
}

// A product, a reduction and a checked gather: y = (x @ 2I)[rows] + the sum of x.
Network mixture() {
  Builder net;
  const Sym n = Sym::size("n", {0, 100}, 4);
  const Value x = net.cast(net.input(port("x", {n, 4})), DType::F32);
  const auto rows = net.check_index(net.input(port("rows", {n, 1})), n, false, "bad row {value}");
  const Value twice =
      net.matmul(x, net.iota({4, 4}, [](const auto& at) { return 2 * equal(at[0], at[1]); }, DType::F32));
  const Value picked =
      net.gather(twice, x->shape, {rows}, [](const auto& at, const auto& row) { return Coordinates{row[0], at[1]}; });
  net.output("y", net.cast(net.map(ScalarOp::Add, {picked, net.reduce(ScalarOp::Add, x, {0, 1})}), DType::I64));
  return net.finish();
}

// Each thread takes turns between a context of its own and the engine's pool. One call in 16 has a bad index.
TEST_P(Api, EightThreadsMakeTenThousandCallsWithChangingSizes) {
  const Options options{.simulator = GetParam() == Machine::Cpu ? "" : simulator_path()};
  const Model model = compile(mixture(), {}, {.simulator = options.simulator});
  const auto engine = Instance(compile(mixture(), options), options, {}).engine();
  const auto serve = [&](int64_t thread) {
    Model::Context context = model.create_context();
    for (int64_t turn = 0; turn < 1250 && !HasFailure(); ++turn) {
      // Some threads repeat each size, and so build graphs, while the others never do.
      const int64_t n = 1 + ((thread + (turn / (1 + (2 * (thread % 4))))) * 7 % 23);
      const int64_t value = (thread * 1250) + turn;
      Invocation both({Tensor(Numbers(4 * n, value), {n, 4}, {4, 1}), Tensor(Numbers(n, n - 1), {n, 1}, {1, 1})});
      const auto call = [&] {
        if (turn % 2 == 0) return engine->run(both.call);
        context.run(both.views, [&](int output, auto shape, size_t) { return both.call.allocate(output, shape); });
      };
      if (turn % 16 == thread) {
        both.inputs[1].storage->back() = value + n;
        EXPECT_TRUE(raises(Fault::Index, text("bad row {}", value + n), call));
        both.inputs[1].storage->back() = 0;
      }
      call();
      EXPECT_EQ(both.output, Numbers(4 * n, (2 + (4 * n)) * value));
      if (turn % 400 == 0) engine->release_memory();
    }
  };
  std::vector<std::future<void>> threads(8);
  for (int thread = 0; auto& each : threads) each = std::async(std::launch::async, serve, thread++);
  for (auto& each : threads) each.get();
}

TEST_P(Api, RaisesAndGoesOn) {
  Model::Context context = compiled().create_context();
  const Tensor indices(Numbers{1, 1});
  const auto with = [&](const std::vector<TensorView>& inputs) {
    return [&, inputs] { context.run(inputs, std::span<const OutputBuffer>()); };
  };
  EXPECT_TRUE(raises(Fault::Index, "bad row 3", [&] { call(context, Numbers{0, 3}, 0); }));
  EXPECT_TRUE(raises(Fault::Input, "needs a buffer of 16 bytes, but got 8", [&] { call(context, indices, 0, 1); }));
  EXPECT_TRUE(raises(Fault::Input, "takes 2 inputs (indices, shift), and got 1", with({indices.view()})));
  EXPECT_TRUE(raises(Fault::Input, "must be an int64 of rank 0", with({indices.view(), indices.view()})));
  EXPECT_TRUE(raises(Fault::Input, "its pointer is null", with({indices.view(), {}})));
  EXPECT_TRUE(raises(Fault::File, "cannot open no-such.kiln", [] { Model::load("no-such.kiln"); }));
  EXPECT_EQ(call(context, indices, 1), (Numbers{21, 21}));
}

TEST_P(Api, RefusesAnOutputThatLiesOnAnInput) {
  Model::Context context = compiled().create_context();
  const Tensor indices({2, 0, 0, 0}, {2}, {1});
  int64_t shift = 0;
  const TensorView inputs[] = {indices.view(), {&shift, DType::I64}};
  const auto write_at = [&](int offset) {
    context.run(inputs, std::array{OutputBuffer{indices.storage->data() + offset, 16}});
  };
  EXPECT_TRUE(raises(Fault::Input, "shares some with input 'indices'", [&] { write_at(1); }));
  write_at(2);
  EXPECT_EQ(*indices.storage, (Numbers{2, 0, 30, 10}));
}

INSTANTIATE_TEST_SUITE_P(, Api, ::testing::Values(Machine::Cpu, Machine::Simulator), machine_name);

TEST(Builder, RefusesAxesThatATensorLacks) {
  Builder net;
  const Value x = net.input(port("x", {2, 3}));
  const std::function<void()> misuses[] = {[&] { net.unsqueeze(x, 3); },     [&] { net.transpose(x, -1, 0); },
                                           [&] { net.slice(x, 2, 0, 1); },   [&] { net.select(x, 2, 0); },
                                           [&] { net.concat({x, x}, 2); },   [&] { net.scan(ScalarOp::Add, x, -1); },
                                           [&] { net.sort(x, 2, false, 1); }};
  for (const auto& misuse : misuses) EXPECT_TRUE(raises(Fault::Input, "an axis must lie in [0, ", misuse));
  EXPECT_TRUE(raises(Fault::Input, "each of 2 axes once, and is [0, 0]", [&] { net.permute(x, {0, 0}); }));
  EXPECT_TRUE(raises(Fault::Input, "each of 2 axes once, and is [1]", [&] { net.output("y", x, {1}); }));
}

TEST(Format, ARightNetworkComesBackAsItWas) {
  EXPECT_EQ(format::write_network(format::read_network(format::write_network(lookup()), {})),
            format::write_network(lookup()));
}

// Reads a vector of any length at the positions that `source` gives, after a trip through a file.
Numbers read_back(const std::function<Value(Builder&, Value x, Sym n)>& source, Numbers x) {
  Builder net;
  const Sym n = Sym::size("n", {0, 100}, 4);
  net.output("out", source(net, net.input(port("x", {n})), n));
  const Network network = format::read_network(format::write_network(net.finish()), {});
  return run(*Instance(compile(network, Options{}), {}, {}).engine(), {std::move(x)});
}

TEST(Format, ChecksTheSizesOfAViewThatMayLeaveItsTensor) {
  const auto third = [](Builder& net, Value x, Sym) { return net.slice(x, 0, 1, 2); };
  EXPECT_EQ(read_back(third, {5, 6, 7}), (Numbers{6, 7}));
  EXPECT_TRUE(raises(Fault::Input, "every access must lie inside its tensor", [&] { read_back(third, {5, 6}); }));
}

TEST(Format, ClampsAViewWhoseBoundIsNotReached) {
  const auto wild = [](Builder& net, Value x, Sym n) {
    return net.view(x, {n}, [](const Coordinates& at) { return Coordinates{at[0] * 7 % 5 * 1000 - 1000}; });
  };
  EXPECT_EQ(read_back(wild, {5, 6, 7}), (Numbers{5, 7, 7}));
}

TEST(Format, DoesNotBelieveARemainderByZero) {
  // The bound of a remainder would put it below n even where n is 0.
  const auto remainders = [](Builder& net, Value, Sym n) {
    return net.iota({3}, [&](const Coordinates& at) { return (at[0] % n) + 1; });
  };
  EXPECT_EQ(read_back(remainders, {5, 6}), (Numbers{1, 2, 1}));
  EXPECT_EQ(read_back(remainders, {}), (Numbers{0, 0, 0}));
}

TEST(Format, KeepsTheNamesOfVersion1) {
  std::istringstream names(
      "copy cast bitcast neg abs bit_not add sub mul div rem pow min max bit_and bit_or bit_xor shl shr eq ne lt le "
      "select fma floor ceil trunc rint sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh "
      "cosh tanh asinh acosh atanh erf erfc lgamma atan2 hypot copysign");
  for (std::string name; names >> name;) {
    EXPECT_EQ(std::ranges::count(kScalarOps, name, &ScalarOpTraits::name), 1) << name;
  }
}

}  // namespace
}  // namespace kiln::testing
