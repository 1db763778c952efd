#include <gtest/gtest.h>

#include "codegen/generate.h"
#include "network/builder.h"
#include "optimize/optimize.h"

namespace kiln {
namespace {

Sym rows() { return Sym::size("rows", {0, 4096}, 8); }
Port port(std::string name, Shape shape) { return {std::move(name), {DType::F32, std::move(shape)}}; }

TEST(Builder, ViewsComposeAndCancel) {
  Builder net;
  const Value x = net.input(port("x", {rows(), 6, 4}));
  const Value split = net.reshape(net.transpose(x, 1, 2), {rows() * 2, 2, 6});
  EXPECT_EQ(split->operands, std::vector{x});
  EXPECT_EQ(net.transpose(net.reshape(split, {rows(), 4, 6}), 1, 2), x);
}

TEST(Builder, IndicesThatRangesProveNeedNoCheck) {
  Builder net;
  const Value counting = net.iota({rows()}, [](const Coordinates& at) { return at[0]; });
  EXPECT_EQ(net.check_index(counting, rows(), false, "").values, counting);
  EXPECT_TRUE(net.check_index(counting, 7, false, "").values->is<op::Check>());
}

TEST(Builder, NamesTheRuleThatANodeBreaks) {
  Builder net;
  const Value x = net.input(port("x", {3}));
  try {
    net.map(ScalarOp::Add, {x, net.literal(1.0, DType::F16)});
    FAIL() << "mixed types were accepted";
  } catch (const Error& error) {
    EXPECT_STREQ(error.what(), "add(float32[3], float16[3]) -> float16[3]: the operands must have one type");
  }
}

TEST(Optimize, WorkOnWeightsRunsOnce) {
  Builder net;
  const Value scale = net.map(ScalarOp::Rsqrt, {net.weight(port("variance", {16}))});
  net.output("y", net.map(ScalarOp::Mul, {net.input(port("x", {rows(), 16})), scale}));
  const Optimized optimized = optimize(net.finish(), {});
  EXPECT_NE(to_string(optimized.preparation).find("= rsqrt("), std::string::npos);
  EXPECT_EQ(to_string(optimized.main).find("= rsqrt("), std::string::npos);
}

TEST(MemoryPlan, AChainOfProductsTakesTurnsInTwoSlots) {
  Builder net;
  const Value weight = net.input(port("weight", {16, 16}));
  Value x = net.input(port("x", {rows(), 16}));
  for (int layer = 0; layer < 9; ++layer) x = net.matmul(x, weight);
  net.output("y", x);
  const plan::Plan plan = generate(legalize(net.finish(), {}), {});
  EXPECT_EQ(plan.steps.size(), 9);
  EXPECT_EQ(plan.kernels.size(), 1);
  ASSERT_EQ(plan.slots.size(), 2);
  EXPECT_EQ(plan.slots[0].bytes, rows() * 16 * 4);
}

}  // namespace
}  // namespace kiln
