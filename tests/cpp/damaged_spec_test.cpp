#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "format/input_spec.h"
#include "support/error.h"

namespace kiln {
namespace {

TEST(DamagedSpec, IsReadAsARangeOrRefusedInOneLine) {
  const std::vector<std::string> pieces{"(",    ")",
                                        "[",    "]",
                                        ";",    ",",
                                        "@",    "%",
                                        " ",    "\n",
                                        "-",    "0",
                                        "7",    "f16",
                                        "nhwc", "9223372036854775807",
                                        "\xff", std::string(1, '\0')};
  const char* wanted = std::getenv("KILN_DAMAGED_FILES");
  int accepted = 0;
  for (int seed = 0; seed < (wanted != nullptr ? std::stoi(wanted) : 20'000); ++seed) {
    std::minstd_rand random(seed + 1);
    random.discard(2);
    std::string spec = seed % 2 == 0 ? "[(1,3,8,8);(4,3,8,8);(8,3,16,16)]@f16%NHWC" : "(2, 3,) @int";
    for (auto changes = 1 + (random() % 3); changes > 0; --changes) {
      const size_t at = random() % (spec.size() + 1);
      const size_t cut = random() % 16 == 0 ? spec.size() : random() % 3;
      spec.replace(at, cut, random() % 4 == 0 ? "" : pieces[random() % pieces.size()]);
    }
    // With no terminator behind it, a sanitizer sees a read past the end.
    const std::vector<char> letters(spec.begin(), spec.end());
    try {
      const InputSpec read = parse_input_spec({letters.data(), letters.size()});
      EXPECT_TRUE(std::ranges::equal(read.min_shape, read.opt_shape, std::less_equal())) << spec;
      EXPECT_TRUE(std::ranges::equal(read.opt_shape, read.max_shape, std::less_equal())) << spec;
      EXPECT_TRUE(std::ranges::all_of(read.min_shape, [](int64_t size) { return size >= 0; })) << spec;
      ++accepted;
    } catch (const Error& error) {
      EXPECT_EQ(error.fault(), Fault::Input) << spec;
      EXPECT_TRUE(std::ranges::all_of(std::string(error.what()), [](char c) { return c >= ' ' && c <= '~'; })) << spec;
    }
  }
  EXPECT_GT(accepted, 0);
}

}  // namespace
}  // namespace kiln
