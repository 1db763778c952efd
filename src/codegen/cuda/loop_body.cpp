// Maps a loop nest onto threads. An item is a row, or a vector of neighbouring rows. Several threads, its members,
// share an item's reductions. Threads past the end repeat the last item and store nothing, so no load needs a test.
#include "codegen/cuda/loop_body.h"

#include <algorithm>

#include "codegen/access.h"
#include "codegen/cuda/approximate.h"
#include "codegen/cuda/strips.h"
#include "support/containers.h"

namespace kiln::cuda {
namespace {

using Kind = ExprNode::Kind;

constexpr int kLoadsInFlight = 4;
constexpr size_t kMostEarlyLoads = 12;

// One of a thread's steps along an inner loop.
struct Position {
  Sym first;  // Of its vector.
  Sym active;
};

class BodyWriter {
 public:
  BodyWriter(PlanWriter& writer, const Task& task, const Loops& loops, LoopStyle style)
      : writer_(writer),
        task_(task),
        out_(writer, task, style.narrow),
        pool_(*task.pool),
        loops_(loops),
        reductions_(collect(roots_of(loops.store), Kind::Reduce)),
        by_rows_(reduces_along_memory(loops, task, writer)),
        extents_(mapped(loops.rows, std::mem_fn(&Axis::extent))) {
    approximate_for(out_, loops.store);
    if (style.strips) strip_ = strip_of(writer, task, loops);
    if (style.vectors) choose_width();
    extents_.back() = extents_.back() / row_width();
    if (strip_.length > 1) {
      out_.assume(equal(extents_[strip_.axis] % (strip_.length * strip_.neighbours), 0));
      extents_[strip_.axis] = extents_[strip_.axis] / (strip_.length * strip_.neighbours);
      extents_.emplace_back(strip_.neighbours);
    }
    items_ = element_count(extents_);
    if (strip_.length > 1) out_.assume(items_ >= writer.target().processors * (reductions_.empty() ? 64 : 384));
    if (!reductions_.empty()) choose_members();
    // One narrow load for each thread would leave the memory idle.
    const bool light = reductions_.empty() && width_ == 1 && strip_.length == 1 &&
                       collect(roots_of(loops.store), Kind::Load).size() <= 8;
    units_ = light && !always(items_ < (1 << 18)) ? kLoadsInFlight : 1;
  }

  LoopBody write() {
    std::string code = out_.function("(const i64* args, int block)", [&] { print_body(); });
    return {std::move(code), out_.arguments(), ceil_div(items_, kBlockThreads / members_ * units_), out_.assumptions()};
  }

 private:
  int row_width() const { return by_rows_ ? 1 : width_; }
  int inner_width() const { return by_rows_ ? width_ : 1; }

  std::vector<Axis> inner_axes() const {
    auto axes = mapped(reductions_, reduced_axis);
    if (loops_.column.extent != 1) axes.push_back(loops_.column);
    return axes;
  }

  void choose_width() {
    if (by_rows_ && std::ranges::any_of(reductions_, [](Expr reduction) { return reduction->end.varies(); })) return;
    const std::vector<Axis> axes = by_rows_ ? inner_axes() : std::vector{loops_.rows.back()};
    int smallest = plan::kAlignment;
    for (const Expr access : collect(concatenated(roots_of(loops_.store), {loops_.store.place}), Kind::Load)) {
      const bool contiguous =
          std::ranges::any_of(axes, [&](const Axis& axis) { return is_contiguous(access, axis, pool_); });
      if (contiguous) smallest = std::min(smallest, byte_size(access->dtype));
    }
    const int most = strip_.length > 1 && !reductions_.empty()                            ? 4
                     : by_rows_ && loops_.column.extent == 1 && axes[0].extent.constant() ? 16
                                                                                          : 8;
    for (width_ = std::min(plan::kAlignment / smallest, most); width_ > 1; width_ /= 2) {
      Sym divides = 1;
      for (const Axis& axis : axes) divides = divides & equal(axis.extent % width_, 0);
      if (!never(divides)) return out_.assume(divides);
    }
  }

  void choose_members() {
    Sym steps = 1;
    for (const Axis& axis : inner_axes()) steps = max(steps, axis.extent / inner_width());
    const bool ragged = reductions_[0]->end.varies();
    if (ragged) steps = steps / loops_.rows[0].extent;
    // How many threads each item could have before the GPU is full.
    const Sym spare = writer_.target().processors * 1024 / max(items_, 1);
    if (by_rows_) {
      Sym wanted = max((2 * steps - 1) / kLoadsInFlight, min(steps, 4));
      if (items_.constant()) wanted = max(wanted, min(spare, steps));
      if (!steps.constant()) wanted = min(steps / 2, max(max(spare, 32), steps / 32));
      members_ = power_of_two_below(wanted, kBlockThreads);
    } else if (ragged || !always(steps <= kLargestWindow)) {
      // Neighbouring threads cover a cache line between them.
      spacing_ = width_ > 1 ? 8 : 32;
      if (extents_.back().constant())
        spacing_ = std::min<int>(spacing_, std::bit_ceil<uint64_t>(extents_.back().hint()));
      members_ =
          power_of_two_below(min(steps / 3, ragged ? max(spare, 32 / spacing_) : spare), kBlockThreads / spacing_);
    }
  }

  // Runs `body` on batches of this thread's steps from `begin` to `end`. A short fixed loop becomes straight code, in
  // which values that several loops need stay in registers.
  void for_each_step(Sym extent, Sym begin, Sym end, const std::vector<Expr>& roots, Sym variable,
                     const std::function<void(const std::vector<Position>&)>& body) {
    const int width = inner_width();
    const Sym last = end / width - 1;
    const auto steps_from = [&](Sym start, int64_t count, bool first_is_active) {
      std::vector<Position> positions;
      for (int64_t step = 0; step < count; ++step) {
        const Sym at = start + step * members_;
        positions.push_back(step == 0 && first_is_active ? Position{at * width, 1}
                                                         : Position{min(at, last) * width, at <= last});
      }
      return positions;
    };
    if (const auto rounds = fixed_rounds(begin, end)) return body(steps_from(member_, *rounds, false));
    start();
    if (!variable.constant()) out_.hoist(roots, {variable});
    const std::string name = out_.fresh_name("r");
    const int batch = collect(roots, Kind::Load).size() <= 4 * static_cast<size_t>(row_width()) ? kLoadsInFlight : 1;
    const std::string first = out_.index(begin / width + member_);
    const std::string past = out_.index(end / width);
    out_.block(text("for ({0} {1} = {2}; {1} < {3}; {1} += {4})", out_.index_type(), name, first, past,
                    out_.index(members_ * batch)),
               [&] { body(steps_from(out_.variable(extent / width, name), batch, true)); });
  }

  std::optional<int64_t> fixed_rounds(Sym begin, Sym end) const {
    if (begin != 0 || !end.constant() || !members_.constant()) return std::nullopt;
    const int64_t rounds = ceil_div(end / inner_width(), members_).hint();
    return rounds <= (by_rows_ ? 8 : kLargestWindow) ? std::optional(rounds) : std::nullopt;
  }

  // Weights do not depend on the kernel before, so their loads can be under way while it finishes.
  void start(const std::vector<Expr>& roots = {}) {
    if (std::exchange(started_, true)) return;
    size_t count = 0;
    walk(
        roots,
        [&](Expr load) {
          if (load->kind != Kind::Load || !load->inputs.empty() || count >= kMostEarlyLoads * width_) return;
          if (writer_.buffer(task_.slots[load->slot]).storage.kind != plan::Storage::Kind::Weight) return;
          out_.start_load(load);
          ++count;
        },
        [](Expr expression) { return expression->kind != Kind::Reduce; });
    out_.line("wait_for_previous_kernel();");
  }

  // Starts all loads before the arithmetic that waits for the first of them.
  void load_all(const std::vector<Expr>& roots) {
    out_.vectorize_loads(roots, width_, true);
    start(concatenated(roots, upcoming_));
  }

  // Reductions over one range, none of which needs another.
  void print_reductions(const std::vector<Expr>& group) {
    const Expr leader = group[0];
    const std::string totals = out_.fresh_name("totals");
    const std::string identity = literal_text(identity_of(leader->op, leader->dtype), leader->dtype);
    out_.line("{} {}[] = {{{}}};", register_name(leader->dtype), totals, join(std::vector(group.size(), identity)));
    const auto bodies = mapped(group, [](Expr reduction) { return reduction->operands[0]; });
    // A long sum would lose the low bits of each small element, so each batch is summed by itself first.
    const bool in_batches =
        leader->op == ScalarOp::Add && is_float(leader->dtype) && !fixed_rounds(leader->begin, leader->end);
    const std::string sums = in_batches ? out_.fresh_name("sums") : totals;
    for_each_step(reduced_axis(leader).extent, leader->begin, leader->end, bodies, leader->index,
                  [&](const std::vector<Position>& positions) {
                    std::vector<Expr> elements;
                    for (const Position& position : positions) {
                      for (int lane = 0; lane < inner_width(); ++lane) {
                        Substitution here(pool_, {leader->index}, {position.first + lane});
                        for (const Expr body : bodies) elements.push_back(here(body));
                      }
                    }
                    load_all(elements);
                    if (in_batches) out_.line("{} {}[{}] = {{}};", register_name(leader->dtype), sums, group.size());
                    for (size_t i = 0; i < elements.size(); ++i) {
                      const Sym active = positions[i / group.size() / inner_width()].active;
                      const std::string total = text("{}[{}]", sums, i % group.size());
                      const std::string sum = out_.accumulated(leader, elements[i], total);
                      out_.line("{}{} = {};", active == 1 ? "" : text("if ({}) ", out_.condition(active)), total, sum);
                    }
                    for (size_t i = 0; in_batches && i < group.size(); ++i)
                      out_.line("{0}[{2}] += {1}[{2}];", totals, sums, i);
                  });
    if (members_ != 1)
      out_.line("combine_threads<By_{}>({}, {}, {});", leader->op, totals, spacing_, out_.index(members_));
    for (size_t i = 0; i < group.size(); ++i) out_.define(group[i], text("{}[{}]", totals, i));
  }

  void print_all_reductions(const std::vector<Expr>& roots) {
    std::vector<Expr> waiting = collect(roots, Kind::Reduce);
    while (!waiting.empty()) {
      const Expr leader = waiting[0];
      std::vector<Expr> group;
      for (const Expr other : waiting) {
        const auto needed = collect(other->inputs, Kind::Reduce);
        const bool alike = std::tie(other->op, other->dtype, other->index, other->begin, other->end) ==
                           std::tie(leader->op, leader->dtype, leader->index, leader->begin, leader->end);
        if (alike && std::ssize(group) < std::max(16, 8 * strip_.length) &&
            std::ranges::find_first_of(needed, waiting) == needed.end())
          group.push_back(other);
      }
      print_reductions(group);
      std::erase_if(waiting, [&](Expr reduction) { return contains(group, reduction); });
    }
  }

  // The lanes of the store at each of these positions along the columns.
  std::vector<std::vector<Store>> stores_at(const Store& store, const std::vector<Position>& positions) {
    return mapped(positions, [&](const Position& position) {
      return mapped(row_major(width_), [&](int lane) {
        Substitution here(pool_, {loops_.column.variable}, {position.first + lane});
        return substituted(store, here);
      });
    });
  }

  static std::vector<Expr> roots_of_all(const std::vector<std::vector<Store>>& vectors) {
    std::vector<Expr> roots;
    for (const auto& lanes : vectors) {
      for (const Store& store : lanes) roots = concatenated(std::move(roots), roots_of(store));
    }
    return roots;
  }

  void print_all_stores(const std::vector<std::vector<Store>>& vectors, const std::vector<std::string>& active) {
    const std::vector<Expr> roots = roots_of_all(vectors);
    load_all(roots);
    // The compiler moves no load past a store, so all loads come first.
    walk(
        roots,
        [&](Expr load) {
          if (load->kind == Kind::Load) out_.start_load(load);
        },
        [](Expr expression) { return expression->kind != Kind::Reduce; });
    for (size_t i = 0; i < vectors.size(); ++i) print_stores(out_, vectors[i], active[i], true);
  }

  void print_body() {
    const std::string type = out_.index_type();
    const std::string members = out_.index(members_);
    out_.line("const int member = threadIdx.x / {} & ({} - 1);", spacing_, members);
    out_.line("const {0} item = {0}(block) * {1} + (threadIdx.x / {2} >> (31 - __clz({3}))) * {2} + threadIdx.x % {2};",
              type, out_.index(kBlockThreads / members_ * units_), spacing_, members);
    member_ = out_.variable(members_, "member");

    const std::string items = out_.argument(items_);
    std::vector<std::vector<Store>> vectors;
    std::vector<std::string> active;
    for (int unit = 0; unit < units_; ++unit) {
      out_.line("const {0} item{1} = op::min<{0}>(item + {2}, {3} - 1);", type, unit, unit * kBlockThreads, items);
      const Coordinates first = unflatten(out_.variable(items_, text("item{}", unit)), extents_);
      const bool shared = members_ != 1 && loops_.column.extent == 1;
      for (int window = 0; window < strip_.length; ++window) {
        vectors.push_back(mapped(row_major(row_width()), [&](int lane) {
          Coordinates at = first;
          if (strip_.length > 1) {
            at[strip_.axis] = (at[strip_.axis] * strip_.neighbours + at.back()) * strip_.length + window;
            at.pop_back();
          }
          at.back() = at.back() * row_width() + lane;
          Substitution here(pool_, mapped(loops_.rows, std::mem_fn(&Axis::variable)), at);
          return substituted(loops_.store, here);
        }));
        active.push_back(text("item + {} < {}{}", unit * kBlockThreads, items, shared ? " && member == 0" : ""));
      }
    }

    if (loops_.column.extent == 1) {
      upcoming_ = roots_of_all(vectors);
      out_.vectorize_loads(upcoming_, row_width(), true);
      if (reductions_.empty()) out_.vectorize_loads(upcoming_, strip_.length, true);
      print_all_reductions(upcoming_);
      return print_all_stores(vectors, active);
    }
    const Store& store = vectors[0][0];
    const auto [column, length] = loops_.column;
    if (const auto rounds = fixed_rounds(0, length)) {
      for_each_step(length, 0, length, {}, column,
                    [&](const auto& positions) { upcoming_ = roots_of_all(stores_at(store, positions)); });
      out_.vectorize_loads(upcoming_, width_, true);
    }
    print_all_reductions(roots_of(store));
    for_each_step(length, 0, length, roots_of(store), column, [&](const std::vector<Position>& positions) {
      print_all_stores(stores_at(store, positions), mapped(positions, [&](const Position& position) {
                         return text("{} && {}", active[0], out_.condition(position.active));
                       }));
    });
  }

  PlanWriter& writer_;
  const Task& task_;
  Printer out_;
  ExprPool& pool_;
  const Loops& loops_;
  std::vector<Expr> reductions_;
  bool by_rows_;  // Whether vectors and neighbouring threads run along the inner loops, or else along the rows.
  Shape extents_;
  int width_ = 1;
  Sym items_;
  Strip strip_;
  int units_ = 1;  // Items for each thread.
  Sym members_ = 1;
  int spacing_ = 1;  // Between an item's members.
  Sym member_;
  bool started_ = false;
  std::vector<Expr> upcoming_;  // What the stores will need.
};

}  // namespace

LoopBody emit_loop_body(PlanWriter& writer, const Task& task, const Loops& loops, LoopStyle style) {
  return BodyWriter(writer, task, loops, style).write();
}

}  // namespace kiln::cuda
