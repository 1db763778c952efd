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
constexpr int kLargestCluster = 8;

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
    const Sym any_radix = selects | sorted > longest_in_cluster();
    counts_ = temporary(DType::I32, any_radix * rows_ * max(parts_of(length_), parts_of(sorted)) * 257);
    totals_ = temporary(DType::I32, any_radix * rows_ * passes_ * 256);
    first_ = items((sorted > longest_in_cluster()) * rows_ * sorted);
    second_ = items((sorted > longest_in_cluster()) * rows_ * sorted);

    std::vector<plan::Variant> variants;
    if (!never(selects)) {
      const Items chosen = items(selects * rows_ * count_);
      add_sorts(variants, selects & count_ > 0, select_keys(chosen), count_, chosen);
    }
    add_sorts(variants, !selects & count_ > 0, {}, length_, {});
    return variants;
  }

 private:
  // As SortInCluster::kOwn allows.
  int longest_in_block() const { return kBlockThreads * (passes_ == 8 ? 12 : 16); }
  int longest_in_cluster() const {
    return longest_in_block() *
           (writer_.target().real_gpu && writer_.target().architecture == 90 ? kLargestCluster : 1);
  }
  plan::Argument temporary(DType type, Sym count) { return writer_.pointer(writer_.temporary(type, count)); }
  Items items(Sym count) { return {temporary(key_type_, count), temporary(DType::I32, count)}; }

  // Enough blocks to fill the GPU, and few enough that their counts stay small.
  Sym part_length(Sym length) const {
    const Sym wanted = max(writer_.target().processors * 6 / max(rows_, 1), 1);
    return round_up(ceil_div(max(length, 1), wanted), kTile);
  }
  Sym parts_of(Sym length) const { return ceil_div(length, part_length(length)); }

  plan::KernelLaunch launch(std::string_view kind, std::string_view kernel, Sym blocks, const Step& step) {
    const KernelText source{.kind = std::string(kind),
                            .library = std::string(kLibrary),
                            .definitions = problem_,
                            .body = text("  {}{{args}}.run();\n", kernel),
                            .resident_blocks = key_type_ == DType::I64 ? 2 : 3};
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
      launches.emplace_back(
          launch("select", "SelectKeys<Problem>", rows_ * step.parts * (pass < passes_ ? split : 1), step));
    }
    return launches;
  }

  plan::KernelLaunch bitonic_sort(Sym length, const Items& source) {
    const Sym run = max(power_of_two_below(2 * length - 1, kTile), 8);
    return launch("sort_short_rows", "SortShortRows<Problem>", ceil_div(rows_, kTile / run),
                  {length, count_, source, {}, run});
  }

  plan::KernelLaunch cluster_sort(Sym length, const Items& source, int blocks) {
    const Sym run = round_up(ceil_div(length, blocks), kBlockThreads);
    plan::KernelLaunch result =
        launch("sort_in_cluster", text("SortInCluster<Problem, {}>", blocks > 1 ? kLargestCluster : 1), rows_ * blocks,
               {length, count_, source, {}, run, blocks});
    result.cluster = blocks;
    result.shared_bytes = run * 2 * byte_size(key_type_) * (blocks > 1 ? 2 : 1);
    return result;
  }

  std::vector<plan::Launch> radix_sort(Sym length, const Items& source) {
    std::vector<plan::Launch> launches;
    Step step{length, length, source, first_, part_length(length), parts_of(length)};
    for (int pass = 0; pass < passes_; ++pass) {
      step.pass = pass;
      if (pass + 1 == passes_) std::tie(step.count, step.to) = std::pair(count_, Items{});
      launches.emplace_back(launch("count_digits", "CountDigits<Problem>", rows_ * step.parts, step));
      launches.emplace_back(launch("sum_counts", "SumCounts<Problem>", rows_ * 32, step));
      launches.emplace_back(launch("move_by_digit", "MoveByDigit<Problem>", rows_ * step.parts, step));
      step.from = std::exchange(step.to, pass % 2 == 0 ? second_ : first_);
    }
    return launches;
  }

  void add_sorts(std::vector<plan::Variant>& variants, Sym when, const std::vector<plan::Launch>& before, Sym length,
                 const Items& source) {
    const auto add = [&](Sym fits, const std::function<std::vector<plan::Launch>()>& launches) {
      if (!never(when & fits)) variants.push_back({when & fits, concatenated(before, launches())});
      return always(fits);
    };
    // A network's work grows faster than the row, and a radix sort's with the width of the key.
    const int longest_for_network = passes_ == 8 ? kTile : tune("NET", 256) * passes_;
    if (add(length <= longest_for_network, [&] { return std::vector<plan::Launch>{bitonic_sort(length, source)}; }))
      return;
    for (int blocks = 1; blocks * longest_in_block() <= longest_in_cluster(); blocks *= 2) {
      // Few rows are worth more blocks than they need.
      const bool last = blocks * longest_in_block() == longest_in_cluster();
      const Sym enough = last ? 1
                              : rows_ * blocks >= writer_.target().processors |
                                    length <= blocks * tune("CL", 2048) / (blocks > 1 ? 4 : 1);
      const Sym fits = length <= blocks * longest_in_block() & enough;
      if (add(fits, [&] { return std::vector<plan::Launch>{cluster_sort(length, source, blocks)}; })) return;
    }
    add(1, [&] { return radix_sort(length, source); });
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
