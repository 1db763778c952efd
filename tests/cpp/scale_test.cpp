// Networks that are long or wide in each way that a pass could mind, and the limits past which they are refused.
#include <pthread.h>

#include <future>

#include "codegen/generate.h"
#include "fixtures.h"
#include "format/container.h"
#include "network/builder.h"
#include "optimize/optimize.h"
#include "runtime/program.h"

namespace kiln::testing {
namespace {

using enum ScalarOp;

constexpr int kNodes = 50'000;

Sym rows() { return Sym::size("rows", {0, INT64_MAX}, 8); }
Value tensor(Builder& net, const Shape& shape = {rows(), 16}) { return net.input({"x", {DType::F32, shape}}); }

// Takes steps until the network has about this many nodes.
Value repeated(Builder& net, Value x, const std::function<Value(Value, int step)>& next, int nodes = kNodes) {
  for (int step = 0; std::ssize(net.network().nodes) < nodes; ++step) x = next(x, step);
  return x;
}

struct Form {
  const char* name;
  Value (*build)(Builder& net);
};

const Form kForms[] = {
    {"Chain", [](Builder& net) { return repeated(net, tensor(net), [&](Value x, int) { return net.map(Sin, {x}); }); }},
    {"Layers",
     [](Builder& net) {
       const Value weight = net.weight({"weight", {DType::F32, {16, 16}}});
       return repeated(net, tensor(net),
                       [&](Value x, int) { return net.map(Add, {x, net.map(Tanh, {net.matmul(x, weight)})}); });
     }},
    {"Reductions",
     [](Builder& net) {
       return repeated(net, tensor(net),
                       [&](Value x, int) { return net.map(Sub, {x, net.reduce(Add, x, {1}, true)}); });
     }},
    {"SlicesOfOneValue",
     [](Builder& net) {
       const Value whole = net.map(Sin, {tensor(net, {kNodes, 16})});
       return repeated(net, tensor(net, {16}),
                       [&](Value x, int step) { return net.map(Add, {x, net.select(whole, 0, step)}); });
     }},
    {"ReshapedTransposes",
     [](Builder& net) {
       return repeated(net, tensor(net, {6, 35}), [&](Value x, int step) {
         return net.reshape(net.transpose(x, 0, 1), step % 2 == 0 ? Shape{14, 15} : Shape{10, 21});
       });
     }},
    {"ConcatenatedParts",
     [](Builder& net) {
       std::vector<Value> parts;
       repeated(net, tensor(net), [&](Value x, int) { return parts.emplace_back(net.map(Sin, {x})); }, kNodes / 10);
       return net.concat(parts, 0);
     }},
    {"SumOfManyInputs",
     [](Builder& net) {
       std::vector<Value> sums(kNodes / 10);
       for (Value& input : sums) input = tensor(net, {4, 16});
       for (size_t i = 0; i + 1 < sums.size(); i += 2) sums.push_back(net.map(Add, {sums[i], sums[i + 1]}));
       return sums.back();
     }},
};

// Recursion on the depth of a network would overflow it.
void on_a_small_stack(std::packaged_task<void()> task) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 1 << 20);
  const auto start = [](void* work) -> void* {
    (*static_cast<decltype(task)*>(work))();
    return nullptr;
  };
  pthread_t thread{};
  ASSERT_EQ(pthread_create(&thread, &attributes, start, &task), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
  task.get_future().get();
}

class Scale : public ::testing::TestWithParam<Form> {};

TEST_P(Scale, KernelsStaySmallHoweverLargeTheNetwork) {
  on_a_small_stack(std::packaged_task<void()>([] {
    Builder net;
    net.output("y", GetParam().build(net));
    const Target cpu;
    const plan::Plan plan = generate(optimize(net.finish(), cpu).main, cpu);
    for (const plan::Kernel& kernel : plan.kernels) EXPECT_LT(kernel.source.size(), 256 << 10);
    const runtime::Program program(plan);
    for (const auto& work : program.main().steps.at(0).sequence.works) {
      // A GPU's launch takes 32,764 bytes of arguments.
      EXPECT_LT(work.variants.at(0).launches.at(0).words.size(), 2000);
    }
  }));
}

INSTANTIATE_TEST_SUITE_P(, Scale, ::testing::ValuesIn(kForms), [](const auto& form) { return form.param.name; });

TEST(Limits, ARankPastTheLimitIsRefused) {
  Builder net;
  const Value x = tensor(net, Shape(kMostRank, 1));
  EXPECT_TRUE(
      raises(Fault::Unsupported, "may have 64 dimensions, and this needs one with 65", [&] { net.unsqueeze(x, 0); }));
}

TEST(Limits, ANodePastTheLimitIsRefused) {
  Builder net;
  // Empty places stand in for all nodes but the last.
  net.network().nodes.resize(kMostNodes - 1);
  const Value x = tensor(net);
  EXPECT_TRUE(raises(Fault::Unsupported, "may have 2000000 nodes", [&] { net.map(Sin, {x}); }));
}

TEST(Limits, AHeaderPastTheLimitIsRefusedBeforeAnythingIsWritten) {
  const format::Metadata metadata{{"model", std::string(32 << 20, ' ')}};
  const auto sink = [](std::string_view) { ADD_FAILURE() << "it wrote"; };
  EXPECT_TRUE(
      raises(Fault::File, "holds at most 33554432 bytes", [&] { format::write_container(sink, metadata, {}); }));
}

TEST(Limits, SizesNestedPastTheLimitAreRefused) {
  EXPECT_TRUE(raises(Fault::Unsupported, "may be nested 1000 deep", [] {
    Sym size = rows();
    for (int i = 0; i <= kDeepestSym; ++i) size = size & Sym::size(text("size{}", i), {0, INT64_MAX}, 1);
  }));
}

}  // namespace
}  // namespace kiln::testing
