// The simulator must act as a GPU does, and catch what a GPU would let pass by luck.
#include <algorithm>

#include "fixtures.h"

namespace kiln::testing {
namespace {

// Runs one block of 64 threads. Each has `i`, the zeroed output `p(0)` and 2 KB of dynamic shared memory.
Numbers run_block(const std::string& body) {
  PlanWriter writer(Machine::Simulator);
  writer.plan.outputs = {port("y", {64})};
  auto launch = writer.each(64, body, {output()});
  launch.shared_bytes = 2048;
  writer.plan.steps.emplace_back(plan::Work{"block", {{1, {launch}}}});
  return run(*writer.build(), {});
}

::testing::AssertionResult fails(const std::string& body, const std::string& words) {
  return raises(Fault::Environment, words, [&] { run_block(body); });
}

Numbers for_each_thread(const std::function<int64_t(int64_t)>& value) {
  Numbers values;
  for (int64_t thread = 0; thread < 64; ++thread) values.push_back(value(thread));
  return values;
}

TEST(Simulator, ExchangesValuesInAWarp) {
  const auto expected = for_each_thread([](int64_t i) {
    return (i ^ 5) + (100 * (i % 8 >= 2 ? i - 2 : i)) + (10'000 * (i % 32 < 29 ? i + 3 : i)) + 1'000'000'000;
  });
  EXPECT_EQ(run_block(R"(
    long sum = __shfl_xor_sync(~0u, i, 5) + 100 * __shfl_up_sync(~0u, int(i), 2, 8);
    sum += 10000 * __shfl_down_sync(~0u, double(i), 3);
    const bool votes = __ballot_sync(~0u, i % 32 < 3) == 7 && __match_any_sync(~0u, i / 16) == 0xffffu << (i & 16);
    p(0)[i] = sum + 1000000000 * (votes && __syncthreads_or(i == 40) && !__syncthreads_or(0)))"),
            expected);
}

TEST(Simulator, MultipliesFragmentsLoadedFromSharedMemory) {
  const auto expected = for_each_thread([](int64_t i) {
    int64_t sum = 0;  // Of the element that a lane's last fragment holds.
    for (int k = 0; k < 16; ++k) sum += ((i % 32 / 4) + 8 - k) * ((k * k % 7) + (i % 4 * 2) + 1);
    return sum;
  });
  EXPECT_EQ(run_block(R"(
    __shared__ __align__(16) unsigned a[16][8], b[16][8];
    for (int j = 0; i < 16 && j < 8; ++j) {
      a[i][j] = kiln::pack_pair<false>(i - 2 * j, i - 2 * j - 1);
      b[i][j] = kiln::pack_pair<false>(i * i % 7 + 2 * j, i * i % 7 + 2 * j + 1);
    }
    __syncthreads();
    unsigned left[4], right[4];
    kiln::load_matrices(left, &a[i % 16][i % 32 / 16 * 4]);
    kiln::load_matrices_transposed(right, &b[i % 16][i % 32 / 16 * 4]);
    float sum[4] = {};
    kiln::mma<false>(sum, left, right[0], right[1]);
    p(0)[i] = sum[3])"),
            expected);
}

TEST(Simulator, ShowsAMissingBarrierAsPoison) {
  const std::string write = "__shared__ long cells[64]; cells[i] = 5;";
  const std::string read = "p(0)[i] = cells[63 - i]";
  EXPECT_EQ(run_block(write + "__syncthreads();" + read), Numbers(64, 5));
  EXPECT_EQ(std::ranges::count(run_block(write + read), -1), 32);
}

TEST(Simulator, DelaysCopiesUntilTheirWait) {
  EXPECT_EQ(run_block(R"(
    alignas(16) const long source[2] = {3, 3};
    long* cells = (long*)kiln::dynamic_shared() + 4 * i;
    kiln::copy_async(cells, source, true);
    kiln::commit_copies();
    kiln::copy_async(cells + 2, nullptr, false);
    kiln::commit_copies();
    kiln::wait_for_copies<1>();
    p(0)[i] = 10 * cells[0] + cells[2];
    kiln::wait_for_copies<0>();
    p(0)[i] += cells[2])"),
            Numbers(64, 29));
}

TEST(Simulator, ReportsFaultsAndCarriesOn) {
  EXPECT_TRUE(fails("if (i == 3) __syncthreads(); else __syncwarp()", "deadlock"));
  EXPECT_TRUE(fails("struct alignas(16) V { long a, b; }; ((V*)(p(0) + 1))[i / 4] = *(V*)p(0)", "misaligned"));
  EXPECT_TRUE(fails("kiln::dynamic_shared()[2048] = 0", "past its dynamic shared memory"));
  EXPECT_TRUE(fails("__syncwarp(1)", "missing from the mask"));
  EXPECT_EQ(run_block("if (i < 10) return; __syncthreads(); atomicAdd((unsigned long long*)p(0), 1)")[0], 54);
}

}  // namespace
}  // namespace kiln::testing
