// What must hold of any expression and of any memory plan, on seeded random ones.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

#include "runtime/size_program.h"
#include "schedule/memory.h"
#include "shape/polynomial.h"
#include "support/containers.h"

namespace kiln {
namespace {

using Kind = Sym::Kind;

// Values for two sizes and for the loop variables, under which expressions are evaluated without being simplified.
class World {
 public:
  explicit World(unsigned seed) : random_(seed) {
    // Each of them has a variable that runs over it, so none is 0 here.
    for (const Sym size : sizes) values_[size] = between(1, 12);
    for (int id = 0; const Sym extent : {sizes[0], sizes[1], sizes[0] * sizes[1] * 4, Sym(6), sizes[1] * 2 + 3}) {
      values_[axes.emplace_back(Sym::axis(id++, extent))] = between(0, value(extent) - 1);
    }
  }

  int64_t between(int64_t least, int64_t most) { return least + static_cast<int64_t>(random_() % (most - least + 1)); }
  Sym any_of(const std::vector<Sym>& choices) { return choices[between(0, std::ssize(choices) - 1)]; }
  Sym extent() { return any_of({sizes[0], sizes[1], sizes[0] * 4, sizes[1] + 2, (sizes[1] + 1) / 2, 2, 3, 4, 8, 12}); }

  int64_t value(Sym expression) const {
    if (const auto found = values_.find(expression); found != values_.end()) return found->second;
    const auto x = mapped(expression->operands, [&](Sym operand) { return value(operand); });
    if (expression->kind > Kind::Product) return apply(expression->kind, x.front(), x.back());
    const bool is_product = expression->kind == Kind::Product;
    int64_t result = is_product ? 1 : expression->value;
    for (size_t i = 0; i < x.size(); ++i)
      result = is_product ? result * x[i] : result + (x[i] * expression->coefficients[i]);
    return result;
  }

  // Each step is checked against plain arithmetic as it is taken.
  Sym expression(int depth, bool varies = true) {
    if (depth == 0) return between(0, 3) == 0 ? between(-9, 9) : any_of(varies && between(0, 3) != 0 ? axes : sizes);
    const Sym a = expression(depth - 1, varies);
    const Sym b = expression(static_cast<int>(between(0, depth - 1)), varies);
    const Sym d = between(0, 7) == 0 ? -extent() : extent();
    const int64_t x = value(a);
    const int64_t y = value(b);
    const int64_t z = value(d);
    const auto checked = [&](Sym result, int64_t expected) {
      EXPECT_EQ(value(result), expected) << text("{}, from {}, {} and {}", result, a, b, d);
      return result;
    };
    switch (between(0, 10)) {
      case 0:
        return checked(a - b, x - y);
      case 1:
      case 2:
        return checked(a * d + b, (x * z) + y);
      case 3:
      case 4:
        return checked(a / d, apply(Kind::Div, x, z));
      case 5:
      case 6:
        return checked(a % d, apply(Kind::Mod, x, z));
      case 7:
        return checked(min(a, b), std::min(x, y));
      case 8:
        return checked(max(a, b), std::max(x, y));
      case 9:
        return checked(select(a <= b, a, d), x <= y ? x : z);
      default:
        return checked(equal(a, b), x == y ? 1 : 0);
    }
  }

  const std::vector<Sym> sizes{Sym::size("batch", {0, 64}, 4), Sym::size("length", {0, INT64_MAX}, 20)};
  std::vector<Sym> axes;

 private:
  std::mt19937 random_;
  std::unordered_map<Sym, int64_t> values_;
};

void for_each_world(unsigned count, const std::function<void(World&)>& check) {
  for (unsigned seed = 0; seed < count && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    World world(seed);
    check(world);
  }
}

TEST(SymProperty, RangesBoundsAndProofsHold) {
  for_each_world(6000, [](World& world) {
    const Sym expression = world.expression(3);
    const int64_t value = world.value(expression);
    SCOPED_TRACE(to_string(expression));
    EXPECT_LE(expression.range().lo, value);
    EXPECT_GE(expression.range().hi, value);
    EXPECT_LE(world.value(polynomial::bound(expression, false).value_or(value)), value);
    EXPECT_GE(world.value(polynomial::bound(expression, true).value_or(value)), value);
    EXPECT_TRUE(value >= 0 || !polynomial::proves_non_negative(expression));
    EXPECT_TRUE(value % 4 == 0 || world.value(always_divisible(expression, 4)) == 0);
    EXPECT_TRUE(std::abs(value) < 20 || world.value(polynomial::magnitude_below(expression, 20)) == 0);
  });
}

TEST(SymProperty, AChainOfViewsReadsTheRightElement) {
  for_each_world(2000, [](World& world) {
    Shape shape{world.extent(), world.extent(), world.extent()};
    const Sym position = Sym::axis(9, element_count(shape));
    const int64_t start = world.between(0, world.value(element_count(shape)) - 1);
    Sym composed = position;
    int64_t expected = start;
    for (int view = 0; view < 3; ++view) {
      const Order order{2, static_cast<int>(view % 2), static_cast<int>(1 - (view % 2))};
      const auto moved = [&](Sym from, const Shape& extents) {
        return flatten(permuted(unflatten(from, extents), order), permuted(extents, order));
      };
      composed = substitute(moved(position, shape), {position}, {composed});
      expected = moved(expected, mapped(shape, [&](Sym extent) { return Sym(world.value(extent)); })).hint();
      std::swap(shape[world.between(0, 2)], shape[2]);
    }
    EXPECT_EQ(world.value(substitute(composed, {position}, {start})), expected) << to_string(composed);
  });
}

TEST(SymProperty, TheHostComputesWhatAnExpressionMeans) {
  for_each_world(2000, [](World& world) {
    const Sym expression = world.expression(3, false);
    runtime::SizeProgram program;
    const int result = program.add(expression);
    const auto positions = mapped(world.sizes, [&](Sym size) { return program.add(size); });
    std::vector<int64_t> values = program.initial_values();
    for (size_t i = 0; i < positions.size(); ++i) values[positions[i]] = world.value(world.sizes[i]);
    program.evaluate(values);
    EXPECT_EQ(values[result], world.value(expression)) << to_string(expression);
  });
}

TEST(SymProperty, TheLeastIntegerOverflowsWithAnError) {
  const Sym size = Sym::size("size", {0, 64}, 4);
  EXPECT_THROW(size * INT64_MIN / (64 - size), Error);
  EXPECT_EQ(Sym::axis(0, INT64_MIN), 0);
}

TEST(MemoryProperty, LiveBuffersHaveSlotsOfTheirOwnThatHoldThem) {
  for_each_world(300, [](World& world) {
    MemoryPlanner planner(true);
    struct Tenant {
      int slot;
      Sym bytes;
      int phase;
    };
    std::vector<Tenant> all;
    std::vector<int> live;
    size_t most_live = 0;
    int phase = 0;
    for (int step = 0; step < 60; ++step) {
      if (world.between(0, 99) == 0) {
        planner.start_phase();
        ++phase;
      } else if (!live.empty() && world.between(0, 1) == 0) {
        std::swap(live[world.between(0, std::ssize(live) - 1)], live.back());
        planner.release(live.back());
        live.pop_back();
      } else {
        const Sym bytes = world.extent() * world.extent();
        const int slot = planner.acquire(bytes);
        ASSERT_FALSE(contains(live, slot));
        all.push_back({slot, bytes, phase});
        live.push_back(slot);
        most_live = std::max(most_live, live.size());
      }
    }
    for (const Tenant& tenant : all) {
      EXPECT_GE(world.value(planner.slots()[tenant.slot].bytes), world.value(tenant.bytes));
      EXPECT_EQ(planner.slots()[tenant.slot].phase, tenant.phase);
    }
    EXPECT_TRUE(phase > 0 || planner.slots().size() == most_live);
  });
}

}  // namespace
}  // namespace kiln
