// How the CUDA runtime uses the driver, as the simulator sees it.
#include <sys/resource.h>

#include <fstream>

#include "api/contents.h"
#include "fixtures.h"
#include "runtime/cuda/gpu.h"
#include "simulator/simulator.h"

namespace kiln::testing {
namespace {

using runtime::cuda::Gpu;
using runtime::cuda::Owned;
using simulator::Counts;

class Graphs : public ::testing::Test {
 protected:
  long since_start(long Counts::* count) const { return counts.*count - start.*count; }

  Owned<CUstream> make_stream() const {
    const Gpu::Scope scope(gpu);
    CUstream stream = nullptr;
    gpu.check(gpu.cuStreamCreate(&stream, 0), "create a stream");
    return gpu.own(stream, gpu.cuStreamDestroy);
  }

  // As a caller captures: in the mode that forbids allocating and waiting.
  Owned<CUgraphExec> capture(CUstream stream, const std::function<void()>& call) const {
    in_scope([&] { return gpu.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL); });
    const auto end = [&] {
      CUgraph graph = nullptr;
      in_scope([&] { return gpu.cuStreamEndCapture(stream, &graph); });
      return gpu.own(graph, gpu.cuGraphDestroy);
    };
    try {
      call();
    } catch (const Error&) {
      end();
      throw;
    }
    const Gpu::Scope scope(gpu);
    return gpu.instantiate(end().get());
  }

  Owned<CUgraphExec> capture(const Engine& engine, Invocation& invocation) const {
    const auto stream = make_stream();
    invocation.call.stream = stream.get();
    return capture(stream.get(), [&] { engine.run(invocation.call); });
  }

  void replay(const Owned<CUgraphExec>& graph) const {
    in_scope([&] { return gpu.cuGraphLaunch(graph.get(), nullptr); });
  }

  void in_scope(const std::function<CUresult()>& call) const {
    const Gpu::Scope scope(gpu);
    gpu.check(call(), "serve the test");
  }

  const Gpu& gpu = Gpu::get(0, simulator_path());
  const Counts& counts = *simulator_library().function<const Counts*()>("kiln_simulator_counts")();
  Counts start = counts;
  Sym n = Sym::size("n", {0, INT64_MAX}, 8);
  PlanWriter writer = twice_plus_one(Machine::Simulator, n);
};

TEST_F(Graphs, PatchOnlyTheKernelsWhosePointersMoved) {
  const auto engine = writer.build();
  Invocation first({Numbers{1, 2}});
  engine->run(first.call);
  start = counts;
  engine->run(first.call);
  engine->run(first.call);
  EXPECT_EQ(since_start(&Counts::patches), 0);

  const Tensor other = Numbers{5, 6};
  first.views[0] = other.view();
  engine->run(first.call);
  EXPECT_EQ(first.output, (Numbers{11, 13}));
  EXPECT_EQ(since_start(&Counts::patches), 1);
  EXPECT_EQ(since_start(&Counts::instantiations), 1);
  EXPECT_EQ(since_start(&Counts::direct_launches), 0);
}

TEST_F(Graphs, FollowANewSizeThatFewKernelsUse) {
  const Sym k = Sym::size("k", {0, 100}, 1);
  writer.plan.size_inputs = {k};
  writer.add(n, "p(0)[i] += n(1)", {output(), k});
  const auto engine = writer.build();
  Invocation invocation({Numbers{1, 2}}, {0});
  engine->run(invocation.call);
  start = counts;
  for (int64_t value = 1; value <= 50; ++value) {
    invocation.size_inputs[0] = value;
    engine->run(invocation.call);
    EXPECT_EQ(invocation.output, (Numbers{3 + value, 5 + value}));
  }
  EXPECT_EQ(since_start(&Counts::instantiations), 1);
  EXPECT_EQ(since_start(&Counts::graph_launches), 50);
}

TEST_F(Graphs, CatchUpWithSizesThatWereLaunchedDirectly) {
  const auto engine = writer.build();
  for (const size_t size : {300, 7, 150}) {
    const Invocation invocation({Numbers(size, 1)});
    for (int round = 0; round < 3; ++round) {
      invocation.inputs[0].storage->assign(size, round);
      engine->run(invocation.call);
      EXPECT_EQ(invocation.output, Numbers(size, (2 * round) + 1));
    }
  }
  EXPECT_EQ(since_start(&Counts::instantiations), 1);
  EXPECT_EQ(since_start(&Counts::graph_launches), 6);
}

TEST_F(Graphs, AreNotBuiltForPassingSizesAndStayBounded) {
  const auto engine = writer.build();
  for (size_t size = 200; size > 0; --size) EXPECT_EQ(run(*engine, {Numbers(size, 1)}), Numbers(size, 3));
  EXPECT_EQ(since_start(&Counts::instantiations), 0);
  const long allocations = counts.allocations;
  for (size_t call = 0; call < 1000; ++call) {
    const size_t size = 1 + (call * 7 % 40);
    ASSERT_EQ(run(*engine, {Numbers(size, 2)}), Numbers(size, 5));
  }
  EXPECT_LE(since_start(&Counts::instantiations), 16);
  EXPECT_EQ(counts.allocations, allocations);
}

TEST_F(Graphs, KeepOneForEachSizeThatComesBack) {
  const auto engine = writer.build();
  const Invocation small({Numbers(2, 1)});
  const Invocation large({Numbers(500, 1)});
  const auto alternate = [&] {
    for (int round = 0; round < 3; ++round) {
      engine->run(small.call);
      engine->run(large.call);
    }
  };
  alternate();
  start = counts;
  alternate();
  EXPECT_EQ(since_start(&Counts::patches) + since_start(&Counts::instantiations), 0);
  EXPECT_EQ(since_start(&Counts::graph_launches), 6);
  EXPECT_EQ(small.output, Numbers(2, 3));
}

TEST_F(Graphs, StartEarlyOnlyKernelsThatWait) {
  writer.plan.kernels.push_back({"users", R"(extern "C" __global__ void users(long* y, long long by) { *y += by; })"});
  const plan::KernelLaunch users{
      .kernel = 2, .blocks = 1, .threads = 1, .arguments = {output(), Sym(100)}, .separate_arguments = true};
  writer.plan.steps.emplace_back(plan::Work{"users", {{1, {users}}}});
  writer.add(n, "p(0)[i] += 1000", {output()});
  EXPECT_EQ(run(*writer.build(), {Numbers{1, 2}}), (Numbers{1103, 1005}));
  EXPECT_EQ(since_start(&Counts::programmatic_launches), 3);
}

TEST_F(Graphs, UseTheNextVariantWhenALibraryHasNothing) {
  const plan::MatmulCall product{.dtype = DType::F32, .batch = 1, .m = n, .n = 1, .k = 1};
  auto& variants = std::get<plan::Work>(writer.plan.steps[1]).variants;
  variants.insert(variants.begin(), {1, {writer.each(n, "p(0)[i] = 0", {input(0)}), product}});
  const Tensor x = Numbers{4};
  EXPECT_EQ(run(*writer.build(), {x}), Numbers{9});
  EXPECT_EQ(*x.storage, Numbers{4});
  variants.pop_back();
  EXPECT_TRUE(raises(Fault::Unsupported, "no kernel for work1", [&] { run(*writer.build(), {x}); }));
}

TEST_F(Graphs, OrderAContextAfterItsWorkOnAnotherStream) {
  const auto context = writer.build()->create_context();
  const auto stream = make_stream();
  for (void* chosen : std::vector<void*>{nullptr, nullptr, stream.get(), stream.get(), nullptr}) {
    context->run(Invocation({Numbers{1}}, {}, chosen).call);
  }
  EXPECT_EQ(since_start(&Counts::stream_waits), 2);
}

TEST_F(Graphs, DeferChecksToTheNextCallOrToCheckErrors) {
  writer.add_check(input(0), n, 10);
  const auto engine = writer.build(true);
  run(*engine, {Numbers{11}});
  EXPECT_TRUE(raises(Fault::Index, "11 is not below 10", [&] { run(*engine, {Numbers{1}}); }));
  run(*engine, {Numbers{12}});
  EXPECT_TRUE(raises(Fault::Index, "12 is not below 10", [&] { engine->check_errors(); }));
  EXPECT_EQ(run(*engine, {Numbers{1}}), Numbers{3});
  EXPECT_NO_THROW(engine->check_errors());
}

TEST_F(Graphs, FindAFailureThatNoKernelPublished) {
  writer.add_check(input(0), n, 10);
  std::get<plan::Work>(writer.plan.steps.back()).variants[0].when = n > 100;
  EXPECT_TRUE(raises(Fault::Index, "11 is not below 10", [&] { run(*writer.build(), {Numbers{11}}); }));
}

TEST_F(Graphs, OfACallerKeepTheirMemoryAndReportFailures) {
  writer.add_check(input(0), n, 10);
  const auto engine = writer.build();
  Invocation captured({Numbers{1, 2}});
  const auto graph = capture(*engine, captured);
  EXPECT_EQ(captured.output, (Numbers{0, 0}));

  EXPECT_EQ(run(*engine, {Numbers(9000, 1)}), Numbers(9000, 3));
  replay(graph);
  EXPECT_EQ(captured.output, (Numbers{3, 5}));
  captured.inputs[0].storage->front() = 15;
  replay(graph);
  EXPECT_TRUE(raises(Fault::Index, "15 is not below 10", [&] { run(*engine, {Numbers{1}}); }));
  EXPECT_NO_THROW(engine->check_errors());
}

TEST_F(Graphs, OfACallerGiveTheirMemoryBack) {
  auto engine = writer.build();
  Invocation invocation({Numbers{1, 2}});
  capture(*engine, invocation);
  const long allocations = counts.allocations;
  for (int round = 0; round < 5; ++round) capture(*engine, invocation);
  EXPECT_EQ(counts.allocations, allocations);
  engine.reset();
  EXPECT_EQ(since_start(&Counts::live_allocations), 0);
  EXPECT_EQ(since_start(&Counts::live_graphs), 0);
}

TEST_F(Graphs, OfACallerHoldAModelOfSeveralEnginesOnAnyStream) {
  const auto engine = writer.build();
  const Model model(std::make_shared<const Model::Contents>(Model::Contents{
      .backend = runtime::cuda_backend(0, simulator_path()),
      .inputs = {{"x", DType::I64}},
      .variants = {
          {.slots = 3, .inputs = {0}, .steps = {{engine, {0}, {}, {1}}, {engine, {1}, {}, {2}}}, .results = {2}}}}));
  Model::Context context = model.create_context();
  const Tensor x = Numbers{1, 2};
  const TensorView inputs[] = {x.view()};
  for (const auto& stream : {make_stream(), make_stream()}) {
    Numbers y(2);
    const OutputBuffer outputs[] = {{y.data(), 16}};
    replay(capture(stream.get(), [&] { context.run(inputs, outputs, stream.get()); }));
    EXPECT_EQ(y, (Numbers{7, 11}));
  }
}

TEST_F(Graphs, RefuseATensorThatSplitsItsElements) {
  Invocation invocation({Numbers{1, 2, 3}});
  invocation.views[0].data = static_cast<char*>(invocation.views[0].data) + 4;
  const auto engine = writer.build();
  EXPECT_TRUE(raises(Fault::Input, "a multiple of its element's 8 bytes", [&] { engine->run(invocation.call); }));
  EXPECT_EQ(run(*engine, {Numbers{1}}), Numbers{3});
}

// The simulator's memory is the process's, so a limit on that fills the GPU.
TEST_F(Graphs, TryAnAllocationAgainOnceCachesAreEmptied) {
  constexpr int64_t kBytes = 32 << 20;
  static rlimit usual;
  getrlimit(RLIMIT_AS, &usual);
  rlim_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const rlimit tight{(pages * getpagesize()) + (kBytes / 2), usual.rlim_max};
  setrlimit(RLIMIT_AS, &tight);
  EXPECT_TRUE(raises(Fault::OutOfMemory, "33554432 bytes", [&] { gpu.allocate(kBytes); }));
  const auto lift = [] { setrlimit(RLIMIT_AS, &usual); };
  const auto before = std::exchange(runtime::release_cached_memory, lift);
  EXPECT_NO_THROW(gpu.allocate(kBytes));
  runtime::release_cached_memory = before;
  lift();
}

TEST_F(Graphs, OfACallerCannotHoldAReadBack) {
  writer.plan.steps.emplace_back(plan::ReadSize{input(0), Sym::size("u", {0, 9}, 1)});
  Invocation invocation({Numbers{1}});
  EXPECT_TRUE(raises(Fault::Unsupported, "cannot be captured", [&] { capture(*writer.build(), invocation); }));
}

}  // namespace
}  // namespace kiln::testing
