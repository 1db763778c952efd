// What the CPU and CUDA runtimes have in common.
#include <future>

#include "fixtures.h"

namespace kiln::testing {
namespace {

class Runtime : public ::testing::TestWithParam<Machine> {
 protected:
  Sym n = Sym::size("n", {0, 1000}, 8);
  PlanWriter writer{GetParam()};
  plan::Plan& plan = writer.plan;
};
INSTANTIATE_TEST_SUITE_P(, Runtime, ::testing::Values(Machine::Cpu, Machine::Simulator), machine_name);

TEST_P(Runtime, FollowsSizesThatGrowAndShrinkToNothing) {
  for (const bool separate_buffers : {false, true}) {
    const auto engine = twice_plus_one(GetParam()).build(false, separate_buffers);
    for (const size_t size : {3, 0, 5000, 3, 1, 5001}) EXPECT_EQ(run(*engine, {Numbers(size, 4)}), Numbers(size, 9));
  }
}

TEST_P(Runtime, NamesTheInputThatBreaksARule) {
  plan.inputs = {port("a", {n, 2}), port("b", {n})};
  plan.requirements = {{equal(n % 4, 0), "a guard of the model"}};
  const auto engine = writer.build();
  const auto matrix = [](int64_t rows, int64_t columns) {
    return Tensor(Numbers(rows * columns), {rows, columns}, {columns, 1});
  };
  const auto rejects = [&](const std::vector<Tensor>& inputs, const std::string& words) {
    return raises(Fault::Input, words, [&] { run(*engine, inputs); });
  };
  Tensor floats = Numbers(4);
  floats.dtype = DType::F64;
  Tensor elsewhere = Numbers(4);
  elsewhere.device = {Device::Kind::Cuda, 1};

  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(rejects({matrix(4, 2)}, "takes 2 tensors and 0 integers, but got 1 and 0"));
    EXPECT_TRUE(rejects({Numbers(4), Numbers(4)}, "input 'a' has rank 1 (shape [4]), but the engine takes rank 2"));
    EXPECT_TRUE(rejects({matrix(4, 2), floats}, "input 'b' has dtype float64, but the engine takes int64"));
    EXPECT_TRUE(rejects({matrix(4, 2), elsewhere}, "input 'b' is on device cuda:1, but the engine runs on cpu"));
    EXPECT_TRUE(rejects({matrix(4, 3), Numbers(4)}, "dimension 1 of input 'a' is 3, but the engine was built for 2"));
    EXPECT_TRUE(rejects({matrix(1004, 2), Numbers(1004)}, "of input 'a' is 1004, outside the range [0, 1000]"));
    EXPECT_TRUE(
        rejects({matrix(4, 2), Numbers(8)}, "'b' is 8, but it must equal dimension 0 of input 'a', which is 4"));
    EXPECT_TRUE(rejects({matrix(5, 2), Numbers(5)}, "n % 4 == 0, but got n = 5 (from dimension 0 of input 'a')"));
    EXPECT_TRUE(rejects({matrix(5, 2), Numbers(5)}, "a guard of the model"));
    EXPECT_NO_THROW(run(*engine, {matrix(4, 2), Numbers(4)}));
  }
}

TEST_P(Runtime, SolvesForSizesInsideExpressions) {
  const Sym k = Sym::size("k", {0, 50}, 8);
  plan.inputs = {port("sum", {n + k}), port("affine", {(3 * n) + 1})};
  plan.size_inputs = {k * n};
  plan.outputs = {port("y", {1})};
  writer.add(1, "p(0)[0] = 100 * n(1) + n(2)", {output(), n, k});
  const auto engine = writer.build();
  EXPECT_EQ(run(*engine, {Numbers(9), Numbers(7)}, {14}), Numbers{207});
  EXPECT_TRUE(
      raises(Fault::Input, "is 8, but it must have the form", [&] { run(*engine, {Numbers(9), Numbers(8)}, {14}); }));
  EXPECT_TRUE(
      raises(Fault::Input, "with k in the range [0, 50]", [&] { run(*engine, {Numbers(1), Numbers(7)}, {0}); }));
  EXPECT_TRUE(raises(Fault::Input, "is 15, but it must equal", [&] { run(*engine, {Numbers(9), Numbers(7)}, {15}); }));
}

TEST_P(Runtime, RefusesSizesThatOverflow) {
  const Sym k = Sym::size("k", {0, INT64_MAX}, 8);
  plan.size_inputs = {k};
  writer.scratch(k * k);
  const auto engine = writer.build();
  EXPECT_TRUE(raises(Fault::OutOfMemory, "out of memory", [&] { run(*engine, {}, {int64_t{1} << 32}); }));
  EXPECT_NO_THROW(run(*engine, {}, {3}));
}

TEST_P(Runtime, StagesOtherStridesAndAlignments) {
  plan.inputs = {port("x", {2, 3})};
  plan.updated_inputs = {0};
  plan.outputs = {port("y", {6})};
  writer.add(6, "p(1)[i] = p(0)[i]; p(0)[i] = 10 * (i + 1) + (n(0) | n(1)) % 16", {input(0), output()});
  const auto engine = writer.build();

  const Tensor transposed({1, 2, 3, 4, 5, 6}, {2, 3}, {1, 2});
  EXPECT_EQ(run(*engine, {transposed}), (Numbers{1, 3, 5, 2, 4, 6}));
  EXPECT_EQ(*transposed.storage, (Numbers{10, 40, 20, 50, 30, 60}));

  const Tensor shifted({0, 1, 2, 3, 4, 5, 6, 7}, {2, 3}, {3, 1}, 1);
  Invocation invocation({shifted});
  Numbers out(7);
  invocation.call.allocate = [&](int, auto) { return &out[1]; };
  engine->run(invocation.call);
  EXPECT_EQ(out, (Numbers{0, 1, 2, 3, 4, 5, 6}));
  EXPECT_EQ(*shifted.storage, (Numbers{0, 10, 20, 30, 40, 50, 60, 7}));
}

TEST_P(Runtime, RefusesToUpdateSharedMemory) {
  plan.inputs = {port("state", {3}), port("x", {3})};
  plan.updated_inputs = {0};
  writer.add(3, "p(0)[i] += p(1)[i]", {input(0), input(1)});
  const auto engine = writer.build();
  const Tensor even({1, 2, 3, 4, 5, 6, 7}, {3}, {2});
  const auto shifted = [&](int64_t offset) {
    Tensor view = even;
    view.offset = offset;
    return view;
  };
  run(*engine, {even, shifted(1)});
  EXPECT_EQ(*even.storage, (Numbers{3, 2, 7, 4, 11, 6, 7}));
  EXPECT_TRUE(raises(Fault::Input, "must not share memory with input 'x'", [&] { run(*engine, {even, shifted(2)}); }));
  EXPECT_TRUE(raises(Fault::Input, "strides [0]", [&] { run(*engine, {Tensor({1}, {3}, {0}), even}); }));
  const Tensor dense = Numbers{1, 2, 3};
  run(*engine, {dense, even});
  EXPECT_TRUE(raises(Fault::Input, "must not share memory", [&] { run(*engine, {dense, dense}); }));
}

TEST_P(Runtime, RaisesAFailedCheckAndRecovers) {
  writer = twice_plus_one(GetParam(), n);
  writer.add_check(input(0), n, 10);
  const auto engine = writer.build();
  EXPECT_TRUE(raises(Fault::Index, "12 is not below 10", [&] { run(*engine, {Numbers{1, 12}}); }));
  EXPECT_EQ(run(*engine, {Numbers{1, 2}}), (Numbers{3, 5}));
}

TEST_P(Runtime, ReadsSizesFromData) {
  const Sym count = Sym::size("count", {0, 500}, 8);
  plan.inputs = {port("x", {1})};
  plan.outputs = {port("y", {count})};
  plan.requirements = {{!equal(count, 13), "an assertion"}};
  const auto early = writer.scratch(1);
  const auto late = writer.scratch(count, 1);
  writer.add(1, "p(1)[0] = p(0)[0]", {input(0), early});
  plan.steps.emplace_back(plan::ReadSize{early, count});
  writer.add(count, "p(1)[i] = p(0)[0]", {early, late});
  writer.add(count, "p(1)[i] = p(0)[i]", {late, output()});
  const auto engine = writer.build();
  EXPECT_TRUE(raises(Fault::Assertion, "count <= 500, but got count = 501", [&] { run(*engine, {Numbers{501}}); }));
  EXPECT_TRUE(raises(Fault::Assertion, "count = 13 (from the data)", [&] { run(*engine, {Numbers{13}}); }));
  for (const int64_t size : {2, 400, 0, 2}) EXPECT_EQ(run(*engine, {Numbers{size}}), Numbers(size, size));
}

TEST_P(Runtime, BranchesAndLoops) {
  PlanWriter is_small(GetParam());
  is_small.plan.inputs = {port("x", {n})};
  is_small.plan.outputs = {port("verdict", {})};
  is_small.add(1, "p(1)[0] = p(0)[0] < 20", {input(0), output()});
  const auto grow = std::make_shared<plan::Plan>(twice_plus_one(GetParam(), n).plan);
  PlanWriter checked = twice_plus_one(GetParam(), n);
  checked.add_check(input(0), n, 25);

  plan.inputs = {port("x", {n}), port("choice", {1})};
  plan.outputs = {port("y", {n})};
  const auto grown = writer.scratch(n);
  plan.steps.emplace_back(plan::Loop{
      std::make_shared<plan::Plan>(is_small.plan), grow, writer.scratch(1), {input(0)}, {grown}, {writer.scratch(n)}});
  plan.steps.emplace_back(
      plan::Branch{input(1), std::make_shared<plan::Plan>(checked.plan), grow, {grown}, {output()}});
  const auto engine = writer.build();
  EXPECT_EQ(run(*engine, {Numbers{1, 2}, Numbers{0}}), (Numbers{63, 95}));
  EXPECT_TRUE(raises(Fault::Index, "31 is not below 25", [&] { run(*engine, {Numbers{1}, Numbers{1}}); }));
  EXPECT_EQ(run(*engine, {Numbers{20, 0, 3}, Numbers{1}}), (Numbers{41, 1, 7}));
}

TEST_P(Runtime, RunsAndProfilesTheFirstVariantThatHolds) {
  plan.inputs = {port("x", {n})};
  plan.outputs = {port("y", {1})};
  plan.steps.emplace_back(plan::Work{
      "choice",
      {{n > 4, {writer.each(1, "p(0)[0] = 1", {output()})}}, {n > 0, {writer.each(1, "p(0)[0] = 2", {output()})}}}});
  const auto engine = writer.build();
  EXPECT_EQ(run(*engine, {Numbers(5)}), Numbers{1});
  EXPECT_EQ(run(*engine, {Numbers(0)}), Numbers{0});
  const Invocation invocation({Numbers(4)});
  const auto times = engine->create_context()->profile(invocation.call);
  EXPECT_EQ(invocation.output, Numbers{2});
  ASSERT_EQ(times.size(), 1);
  EXPECT_EQ(times[0].name, "choice [" + plan.kernels[1].name + "]");
}

TEST_P(Runtime, ServesThreadsAtOnceAndLetsUpdatesTakeTurns) {
  plan.inputs = {port("state", {1})};
  plan.updated_inputs = {0};
  const auto old = writer.scratch(1);
  writer.add(1, "p(1)[0] = p(0)[0]", {input(0), old});
  writer.add(1, "p(1)[0] = p(0)[0] + 1", {old, input(0)});
  const auto counter = writer.build();
  const auto pure = twice_plus_one(GetParam()).build();
  const Tensor state = Numbers{0};
  std::vector<std::future<void>> threads(4);
  for (int64_t id = 0; auto& thread : threads) {
    thread = std::async(std::launch::async, [&, value = id++] {
      for (size_t size = 1; size <= 100; ++size) {
        EXPECT_EQ(run(*pure, {Numbers(size, value)}), Numbers(size, (2 * value) + 1));
        run(*counter, {state});
      }
    });
  }
  for (auto& thread : threads) thread.get();
  EXPECT_EQ(*state.storage, Numbers{400});
}

TEST_P(Runtime, SeparateBuffersShowOverrunsAndStaleReads) {
  plan.size_inputs = {n};
  plan.outputs = {port("y", {1})};
  writer.add(1, "p(2)[0] = p(0)[0]; p(0)[n(1)] = 7", {writer.scratch(3), n, output()});
  const auto engine = writer.build(false, true);
  for (int round = 0; round < 2; ++round) EXPECT_EQ(run(*engine, {}, {0}), Numbers{-1});
  const Fault fault = GetParam() == Machine::Cpu ? Fault::Internal : Fault::Environment;
  for (const int64_t past : {3, 4}) EXPECT_TRUE(raises(fault, "outside", [&] { run(*engine, {}, {past}); }));
}

TEST(Arena, GoesWithoutHeadroomWhereThatDoesNotFit) {
  const auto allocate = [](int64_t bytes) {
    if (bytes > 9000) fail(Fault::OutOfMemory, "full");
    return allocate_host(bytes);
  };
  runtime::Arena arena(allocate, false);
  arena.place(Numbers{8192});
  arena.place(Numbers{8193});
  EXPECT_EQ(arena.capacity(), 8192 + 256);
  EXPECT_TRUE(raises(Fault::OutOfMemory, "full", [&] { arena.place(Numbers{9001}); }));
}

}  // namespace
}  // namespace kiln::testing
