// Chooses how to sort by the length of the rows, their number, and how many keys of each are wanted.
#include "codegen/cuda/kernel.h"
#include "support/containers.h"

namespace kiln::cuda {
namespace {

constexpr std::string_view kLibrary =
#include "codegen/cuda/library/sort.cuh.inc"

#include "codegen/cuda/library/radix.cuh.inc"
    ;

// The keys that one block holds in registers.
constexpr int kTile = 2048;
constexpr int kMergeBytes = 96 << 10;

// A null pointer where there is none.
struct Items {
  plan::Argument keys;
  plan::Argument positions;
};

// As SortStep in sort.cuh.
struct Step {
  Sym length;
  Sym count;
  Items from;
  Items to;
  Sym run;
  Sym parts;
  Sym pass;
};

class SortWriter {
 public:
  SortWriter(PlanWriter& writer, const Task& task, const Sort& sort)
      : writer_(writer),
        rows_(sort.row.extent),
        length_(sort.position.extent),
        count_(sort.count),
        passes_(byte_size(sort.key->dtype)),
        key_type_(passes_ == 8 ? DType::I64 : DType::I32),
        result_(writer.pointer(task.slots[sort.out])) {
    Printer out(writer, task, is_always_narrow(task));
    const std::string element =
        value_function(out, "element", {{sort.row, "row"}, {sort.position, "position"}}, sort.key);
    arguments_ = out.arguments();
    problem_ = text(
        "struct Problem {{\nusing Element = {};\nstatic constexpr bool kDescending = {};\nstatic constexpr int "
        "kArguments = {};\n{}}};\n",
        storage_name(sort.key->dtype), sort.descending, arguments_.size(), element);
  }

  std::vector<plan::Variant> emit() {
    const Sym selects = count_ == length_ ? 0 : length_ > kTile & 3 * count_ <= length_;
    const Sym sorted = select(selects, count_, length_);
    const Sym any_radix = selects | sorted > longest_merge();
    counts_ = temporary(DType::I32, any_radix * rows_ * max(parts_of(length_), parts_of(sorted)) * 257);
    totals_ = temporary(DType::I32, any_radix * rows_ * passes_ * 256);
    first_ = items((sorted > kTile) * rows_ * sorted);
    second_ = items((sorted > longest_merge()) * rows_ * sorted);

    std::vector<plan::Variant> variants;
    if (!never(selects)) {
      const Items chosen = items(selects * rows_ * count_);
      add_sorts(variants, selects & count_ > 0, select_keys(chosen), count_, chosen);
    }
    add_sorts(variants, !selects & count_ > 0, {}, length_, {});
    return variants;
  }

 private:
  int longest_merge() const { return kMergeBytes / byte_size(key_type_); }
  plan::Argument temporary(DType type, Sym count) { return writer_.pointer(writer_.temporary(type, count)); }
  Items items(Sym count) { return {temporary(key_type_, count), temporary(DType::I32, count)}; }

  // Enough blocks to fill the GPU, and few enough that their counts stay small.
  Sym part_length(Sym length) const {
    const Sym wanted = max(writer_.target().processors * 6 / max(rows_, 1), 1);
    return round_up(ceil_div(max(length, 1), wanted), kTile);
  }
  Sym parts_of(Sym length) const { return ceil_div(length, part_length(length)); }

  plan::KernelLaunch launch(std::string_view kind, std::string_view kernel, Sym blocks, const Step& step) {
    const KernelText source{.kind = kind,
                            .library = kLibrary,
                            .definitions = problem_,
                            .body = text("  {}<Problem>{{args}}.run();\n", kernel)};
    return make_launch(
        writer_, source, blocks,
        concatenated(arguments_, {rows_, step.length, step.count, step.from.keys, step.from.positions, step.to.keys,
                                  step.to.positions, result_, step.run, step.parts, step.pass, counts_, totals_}));
  }

  std::vector<plan::Launch> select_keys(const Items& chosen) {
    // Launches cost more than a few tiles in turn.
    const Sym split = length_ > 8 * kTile & parts_of(length_) > 1;
    Step step{
        length_, count_, {}, chosen, select(split, part_length(length_), length_), select(split, parts_of(length_), 1)};
    std::vector<plan::Launch> launches;
    for (int pass = never(split) ? passes_ : -1; pass <= passes_; ++pass) {
      step.pass = pass;
      launches.emplace_back(launch("select", "SelectKeys", rows_ * step.parts * (pass < passes_ ? split : 1), step));
    }
    return launches;
  }

  plan::KernelLaunch sort_runs(Step step) {
    step.parts = ceil_div(step.length, step.run);
    return launch("sort_runs", "SortRuns", ceil_div(rows_ * step.parts, kTile / step.run), step);
  }

  std::vector<plan::Launch> merge_sort(Sym length, const Items& source) {
    const int processors = writer_.target().processors;
    // Short runs are sorted sooner, and long ones merged with less work.
    const Sym run = select(length <= 4 * kTile & rows_ * length <= processors * 512, 512, kTile);
    const Sym parts = min(ceil_div(length, kBlockThreads), ceil_div(2 * processors, max(rows_, 1)));
    plan::KernelLaunch merge =
        launch("merge_runs", "MergeRuns", rows_ * parts, {length, count_, first_, {}, run, parts});
    merge.shared_bytes = round_up(length, run) * byte_size(key_type_);
    return {sort_runs({length, length, source, first_, run}), merge};
  }

  std::vector<plan::Launch> radix_sort(Sym length, const Items& source) {
    std::vector<plan::Launch> launches;
    Step step{length, length, source, first_, part_length(length), parts_of(length)};
    for (int pass = 0; pass < passes_; ++pass) {
      step.pass = pass;
      if (pass + 1 == passes_) std::tie(step.count, step.to) = std::pair(count_, Items{});
      launches.emplace_back(launch("count_digits", "CountDigits", rows_ * step.parts, step));
      launches.emplace_back(launch("sum_counts", "SumCounts", rows_ * 32, step));
      launches.emplace_back(launch("move_by_digit", "MoveByDigit", rows_ * step.parts, step));
      step.from = std::exchange(step.to, pass % 2 == 0 ? second_ : first_);
    }
    return launches;
  }

  void add_sorts(std::vector<plan::Variant>& variants, Sym when, const std::vector<plan::Launch>& before, Sym length,
                 const Items& source) {
    if (const Sym fits = when & length <= kTile; !never(fits)) {
      const Sym run = max(power_of_two_below(2 * length - 1, kTile), 8);
      variants.push_back({fits, concatenated(before, {sort_runs({length, count_, source, {}, run})})});
    }
    if (const Sym merges = when & length > kTile & length <= longest_merge(); !never(merges)) {
      variants.push_back({merges, concatenated(before, merge_sort(length, source))});
    }
    if (const Sym is_long = when & length > longest_merge(); !never(is_long)) {
      variants.push_back({is_long, concatenated(before, radix_sort(length, source))});
    }
  }

  PlanWriter& writer_;
  Sym rows_;
  Sym length_;
  Sym count_;
  int passes_;
  DType key_type_;
  plan::Pointer result_;
  std::string problem_;
  std::vector<plan::Argument> arguments_;
  plan::Argument counts_;
  plan::Argument totals_;
  Items first_;
  Items second_;
};

}  // namespace

std::vector<plan::Variant> emit_sort(PlanWriter& writer, const Task& task, const Sort& sort) {
  writer.require(sort.row.extent < (1 << 30) & sort.position.extent < (1 << 30),
                 "a sort on a GPU has fewer than 2^30 rows, of fewer than 2^30 elements");
  return SortWriter(writer, task, sort).emit();
}

}  // namespace kiln::cuda
