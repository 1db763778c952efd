// Chooses how to sort by the length of the rows, their number, and how many keys of each are wanted.
#include "codegen/cuda/kernel.h"
#include "support/containers.h"

namespace kiln::cuda {
namespace {

constexpr std::string_view kLibrary =
#include "codegen/cuda/library/sort.cuh.inc"

#include "codegen/cuda/library/radix.cuh.inc"

#include "codegen/cuda/library/select.cuh.inc"
    ;

// These follow the kernels.
constexpr int kRankedByBlock = 16;
constexpr int kNetworkTile = 2048;
constexpr int kRadixTile = 4096;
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

using Launches = std::vector<plan::Launch>;

class SortWriter {
 public:
  SortWriter(PlanWriter& writer, const Task& task, const Sort& sort)
      : writer_(writer),
        processors_(writer.target().processors),
        rows_(sort.row.extent),
        length_(sort.position.extent),
        count_(sort.count),
        passes_(byte_size(sort.key->dtype)),
        key_type_(passes_ == 8 ? DType::I64 : DType::I32) {
    if (sort.values) values_ = writer.pointer(task.slots[*sort.values]);
    if (sort.positions) positions_ = writer.pointer(task.slots[*sort.positions]);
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
    const Sym partial = count_ == length_ ? 0 : 3 * count_ <= length_;
    const Sym many_short = rows_ >= 4 * processors_ & count_ <= 32 & 12 * count_ <= length_ & length_ <= kRadixTile;
    const Sym takes = partial & (many_short | count_ == 1 & length_ <= 512);
    const Sym selects = partial & !takes & length_ > 512 & !is_little(length_);
    const Sym sorted = select(selects, count_, length_);
    const Sym is_long = sorted > longest_in_cluster();
    counts_ = temporary(
        DType::I32, (selects | is_long) * rows_ * max(parts_of(length_), ceil_div(sorted, tile_length(sorted))) * 257);
    totals_ = temporary(DType::I32, (selects | is_long) * rows_ * passes_ * 256);
    tickets_ = temporary(DType::I32, is_long * passes_);
    first_ = items(is_long * rows_ * sorted);
    second_ = items(is_long * rows_ * sorted);

    add_variant(variants_, takes & count_ > 0,
                [&] { return Launches{launch("take_least", "TakeLeast", ceil_div(rows_, 8), {length_, count_})}; });
    if (!never(selects)) {
      const Items chosen = items(selects * rows_ * count_);
      add_sorts(selects & count_ > 0, select_keys(chosen), count_, chosen);
    }
    if (!always(takes | selects)) add_sorts(count_ > 0, {}, length_, {});
    return std::move(variants_);
  }

 private:
  int longest_in_cluster() const { return kRadixTile * (writer_.target().has_hopper() ? kLargestCluster : 1); }
  plan::Argument temporary(DType type, Sym count) { return writer_.pointer(writer_.temporary(type, count)); }
  Items items(Sym count) { return {temporary(key_type_, count), temporary(DType::I32, count)}; }
  Sym item_bytes(Sym count) const { return count * 2 * byte_size(key_type_); }

  // Whether comparing all pairs ends sooner than the many steps of a better method.
  Sym is_little(Sym length) const {
    const Sym rounds = ceil_div(min(length, 1 << 16), 4 * kBlockThreads) + 1;
    return rows_ * ceil_div(min(length, 1 << 16), kRankedByBlock) * rounds <= processors_ * std::min(4 * passes_, 16);
  }

  int resident_blocks() const { return key_type_ == DType::I64 ? 2 : 3; }

  // As many blocks as the GPU holds at once.
  Sym part_length(Sym length) const {
    const Sym wanted = max(processors_ * resident_blocks() / max(rows_, 1), 1);
    return max(round_up(ceil_div(length, wanted), 2 * kBlockThreads), 1024);
  }
  Sym tile_length(Sym length) const { return min(part_length(length), kRadixTile); }
  Sym parts_of(Sym length) const { return ceil_div(length, part_length(length)); }

  plan::KernelLaunch launch(std::string kind, std::string_view kernel, Sym blocks, const Step& step,
                            Sym shared_bytes = 0) {
    const KernelText source{.kind = std::move(kind),
                            .library = std::string(kLibrary),
                            .definitions = problem_,
                            .body = text("  {}<Problem>{{args}}.run();\n", kernel),
                            .resident_blocks = resident_blocks()};
    plan::KernelLaunch result =
        make_launch(writer_, source, blocks,
                    concatenated(arguments_, {rows_, step.length, step.count, step.from.keys, step.from.positions,
                                              step.to.keys, step.to.positions, values_, positions_, step.run,
                                              step.parts, step.pass, counts_, totals_, tickets_}));
    result.shared_bytes = shared_bytes;
    return result;
  }

  Launches select_keys(const Items& chosen) {
    // Launches cost more than a few tiles in turn.
    const Sym split = length_ > 3 * kRadixTile & parts_of(length_) > 1;
    Step step{
        length_, count_, {}, chosen, select(split, part_length(length_), length_), select(split, parts_of(length_), 1)};
    Launches launches;
    for (int pass = never(split) ? passes_ : -1; pass <= passes_; ++pass) {
      step.pass = pass;
      launches.emplace_back(launch("select", "SelectKeys", rows_ * step.parts * (pass < passes_ ? split : 1), step));
    }
    return launches;
  }

  Launches rank_sort(Sym length, const Items& source) {
    const Sym parts = ceil_div(length, kRankedByBlock);
    return {launch("count_ranks", "CountRanks", rows_ * parts, {length, count_, source, {}, 0, parts})};
  }

  Launches bitonic_sort(Sym length, const Items& source) {
    const Sym run = max(power_of_two_below(2 * length - 1, kNetworkTile), 8);
    return {launch("sort_short_rows", "SortShortRows", ceil_div(rows_, kNetworkTile / run),
                   {length, count_, source, {}, run})};
  }

  Launches shared_sort(Sym length, const Items& source, int blocks) {
    const Sym run = round_up(ceil_div(length, blocks), 2 * kBlockThreads);
    const Step step{length, count_, source, {}, run, blocks};
    if (blocks == 1) return {launch("sort_in_block", "SortInBlock", rows_, step, item_bytes(run))};
    plan::KernelLaunch result = launch("sort_in_cluster", "SortInCluster", rows_ * blocks, step, item_bytes(2 * run));
    result.cluster = blocks;
    return {result};
  }

  Launches device_sort(Sym length, const Items& source) {
    Step step{length, length, source, first_, tile_length(length), ceil_div(length, tile_length(length))};
    const Step counting{length, rows_ * step.parts, source, {}, part_length(length), parts_of(length), 0};
    Launches launches{launch("count_digits", "CountDigits", rows_, {.parts = 1, .pass = -1}),
                      launch("count_digits", "CountDigits", rows_ * counting.parts, counting)};
    for (int pass = 0; pass < passes_; ++pass) {
      step.pass = pass;
      if (pass + 1 == passes_) std::tie(step.count, step.to) = std::pair(count_, Items{});
      launches.emplace_back(launch("move_by_digit", "MoveByDigit", rows_ * step.parts, step, item_bytes(kRadixTile)));
      step.from = std::exchange(step.to, pass % 2 == 0 ? second_ : first_);
    }
    return launches;
  }

  void add_sorts(Sym when, const Launches& before, Sym length, const Items& source) {
    const auto add = [&](Sym fits, const std::function<Launches()>& launches) {
      add_variant(variants_, when & fits, [&] { return concatenated(before, launches()); });
      return always(fits);
    };
    if (add(is_little(length), [&] { return rank_sort(length, source); })) return;
    // A network's work grows faster than the row, and a radix sort's with the width of the key.
    if (add(length <= std::clamp(256 * passes_, 512, 1024), [&] { return bitonic_sort(length, source); })) return;
    for (int blocks = 1; blocks * kRadixTile <= longest_in_cluster(); blocks *= 2) {
      // Few rows are worth more blocks than they need.
      const bool last = blocks * kRadixTile == longest_in_cluster();
      const Sym enough = last ? 1 : 2 * rows_ * blocks > processors_ | length <= 1024 * (blocks + 1);
      if (add(length <= blocks * kRadixTile & enough, [&] { return shared_sort(length, source, blocks); })) return;
    }
    add(1, [&] { return device_sort(length, source); });
  }

  PlanWriter& writer_;
  int processors_;
  Sym rows_;
  Sym length_;
  Sym count_;
  int passes_;
  DType key_type_;
  std::string problem_;
  std::vector<plan::Argument> arguments_;
  plan::Argument values_;
  plan::Argument positions_;
  plan::Argument counts_;
  plan::Argument totals_;
  plan::Argument tickets_;
  Items first_;
  Items second_;
  std::vector<plan::Variant> variants_;
};

}  // namespace

std::vector<plan::Variant> emit_sort(PlanWriter& writer, const Task& task, const Sort& sort) {
  writer.require(is_narrow(sort.row.extent) & is_narrow(sort.position.extent),
                 "a sort on a GPU has fewer than 2^30 rows, of fewer than 2^30 elements");
  return SortWriter(writer, task, sort).emit();
}

}  // namespace kiln::cuda
