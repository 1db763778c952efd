#include <gtest/gtest.h>

#include <random>

#include "shape/shape.h"
#include "support/containers.h"

namespace kiln {
namespace {

Sym batch() { return Sym::size("batch", {0, 64}, 4); }
Sym length() { return Sym::size("length", {0, INT64_MAX}, 20); }

TEST(Sym, EqualPolynomialsAreOneValue) {
  EXPECT_EQ((batch() + 1) * (length() - 1), batch() * length() + length() - batch() - 1);
  EXPECT_EQ((length() - 1) / 2 + 1, (length() + 1) / 2);
}

TEST(Sym, RangesDecideConditions) {
  EXPECT_EQ(min(batch(), 64), batch());
  EXPECT_EQ(min(length(), INT64_MAX), length());
  EXPECT_TRUE(always(length() / 2 <= length()));
  EXPECT_TRUE(always(Sym::axis(0, length()) < length()));
  EXPECT_FALSE(always(batch() < 64));
}

TEST(Sym, NestedConditionsPrintUnambiguously) {
  const Sym three = equal(Sym::size("u", {0, 9}, 1), 3);
  EXPECT_EQ(to_string(equal(three, 1)), "u == 3");
  EXPECT_EQ(to_string(three >= 1), "u == 3");
  EXPECT_EQ(to_string(equal(three, 0)), "(u == 3) == 0");
}

TEST(Sym, ReshapingCostsNoDivision) {
  const Shape split{batch(), length() + 1, 12, 64};
  const Coordinates at = axes_of(split);
  EXPECT_EQ(unflatten(flatten(at, split), {batch(), length() + 1, 768}),
            (Coordinates{at[0], at[1], at[2] * 64 + at[3]}));
  const Sym position = Sym::axis(0, element_count(split));
  EXPECT_EQ(flatten(unflatten(position, split), split), position);
}

TEST(Sym, TheLanesOfAVectorShareTheirQuotient) {
  const Sym first = Sym::axis(0, length()) * 8;
  EXPECT_EQ((first + 5) / 64, first / 64);
  EXPECT_EQ((first + 5) % 64, first % 64 + 5);
  EXPECT_EQ(first + 5 < 32, first < 32);
}

// Builds a random expression twice over: symbolically, and on the numbers that its leaves stand for.
struct Sample {
  Sym expression;
  int64_t value;
};

Sample random_sample(std::mt19937& random, const std::vector<Sample>& leaves, int depth) {
  const auto pick = [&](size_t count) { return random() % count; };
  if (depth == 0) {
    const auto number = static_cast<int64_t>(pick(13)) - 3;
    return pick(3) == 0 ? Sample{number, number} : leaves[pick(leaves.size())];
  }
  const auto [a, x] = random_sample(random, leaves, depth - 1);
  const auto [b, y] = random_sample(random, leaves, static_cast<int>(pick(depth)));
  const auto small = static_cast<int64_t>(pick(8)) + 1;
  const auto [d, z] = pick(2) == 0 ? Sample{small, small} : leaves[pick(2)];
  switch (pick(11)) {
    case 0:
      return {a + b, x + y};
    case 1:
      return {a - b, x - y};
    case 2:
      return {a * d + b, (x * z) + y};
    case 3:
      return {a * b, x * y};
    case 4:
      return {a / d, apply(Sym::Kind::Div, x, z)};
    case 5:
      return {a % d, apply(Sym::Kind::Mod, x, z)};
    case 6:
      return {min(a, b), std::min(x, y)};
    case 7:
      return {max(a, b), std::max(x, y)};
    case 8:
      return {a < b, x < y};
    case 9:
      return {equal(a, b), x == y};
    default: {
      const Shape shape{small + 100000, small, d};
      const Coordinates at = unflatten(a, shape);
      return {flatten({at[1], at[2]}, {small, d}), apply(Sym::Kind::Mod, x, small * z)};
    }
  }
}

TEST(Sym, SimplifyingKeepsValuesAndRanges) {
  for (unsigned seed = 0; seed < 20000; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int64_t count) { return static_cast<int64_t>(random() % count); };
    const int64_t rows = below(9) + 1;
    const int64_t columns = below(9) + 1;
    const std::vector<Sample> leaves{{batch(), rows},
                                     {length(), columns},
                                     {Sym::axis(0, batch()), below(rows)},
                                     {Sym::axis(1, length()), below(columns)},
                                     {Sym::axis(2, 4), below(4)}};
    const auto [expression, value] = random_sample(random, leaves, 3);
    const Sym evaluated = substitute(expression, mapped(leaves, [](const Sample& leaf) { return leaf.expression; }),
                                     mapped(leaves, [](const Sample& leaf) { return Sym(leaf.value); }));
    ASSERT_EQ(evaluated.constant(), value) << "seed " << seed << ": " << to_string(expression);
    ASSERT_TRUE(expression.range().lo <= value && value <= expression.range().hi) << "seed " << seed;
  }
}

}  // namespace
}  // namespace kiln
