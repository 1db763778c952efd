// Loops around one reduction over segments, through the template in segments.cuh.
#include <algorithm>

#include "codegen/cuda/loop_body.h"
#include "support/containers.h"

namespace kiln::cuda {
namespace {

using Kind = ExprNode::Kind;

constexpr int kChunk = 1024;
// With fewer rows in all, even one segment that holds them all ends soon.
constexpr int kRowsForChunks = 8 * kChunk;
constexpr int kStagedBytesPerThread = 128;

class SegmentWriter {
 public:
  SegmentWriter(PlanWriter& writer, const Task& task, const Loops& loops, Expr reduction, LoopStyle style)
      : writer_(writer),
        task_(task),
        loops_(loops),
        reduction_(reduction),
        style_(style),
        element_(reduction->operands[0]),
        segment_(loops.rows[0]),
        column_(loops.rows.size() > 1 ? loops.rows[1] : Axis{0, 1}),
        rows_(reduced_axis(reduction).extent) {
    if (element_->is(ScalarOp::Cast) && is_half(element_->operands[0]->dtype) && element_->dtype == DType::F32) {
      element_ = element_->operands[0];
    }
    width_ = style.vectors ? std::min(plan::kAlignment / byte_size(element_->dtype), 8) : 1;
    while (never(equal(column_.extent % width_, 0))) width_ /= 2;
    vectors_ = column_.extent / width_;
    const int vector_bytes = width_ * byte_size(element_->dtype);
    if (const auto vectors = vectors_.constant()) {
      const auto over = [](int64_t dividend, int64_t divisor) {
        return static_cast<int>((dividend + divisor - 1) / divisor);
      };
      const int most =
          std::clamp(over(std::min<int64_t>(*vectors, 32), 8), 1, std::min(plan::kAlignment / vector_bytes, 4));
      spacing_ = static_cast<int>(std::bit_ceil<unsigned>(over(std::min<int64_t>(*vectors, 32 * most), most)));
      repeats_ = over(over(*vectors, spacing_), over(*vectors, spacing_ * most));
    }
    // Each load takes a register at least.
    loads_ = std::min(kStagedBytesPerThread / (repeats_ * std::max(vector_bytes, 4)), 8);
  }

  std::pair<LoopBody, LoopBody> write(const Binding& chunk_totals) {
    const int slots = kBlockThreads / spacing_;
    // A block's segments hold about as many rows as it loads at once. With few rows in all, they should hardly ever
    // hold more, since the slowest block sets the time.
    const Sym crowding = select(rows_ <= 2048, 6, 2);
    const Sym members = power_of_two_below(crowding * rows_ / (segment_.extent * loads_), slots);
    const Sym column_blocks = ceil_div(vectors_, spacing_ * repeats_);
    LoopBody main = body(chunk_totals, ceil_div(segment_.extent * members, slots) * column_blocks, [&](Printer& out) {
      print_finish(out);
      out.line("segments.reduce({}, bounds, element, finish);", out.argument(members));
    });
    main.shared_bytes = kBlockThreads * loads_ * repeats_ * width_ * byte_size(element_->dtype);
    const Sym chunks = (segment_.extent > 0) * chunk_count(reduction_) * column_blocks;
    return {body(chunk_totals, chunks, [](Printer& out) { out.line("segments.reduce_chunk(bounds, element);"); }),
            main};
  }

  static Sym chunk_count(Expr reduction) {
    const Sym rows = reduced_axis(reduction).extent;
    return (rows >= kRowsForChunks) * (rows / kChunk);
  }

 private:
  LoopBody body(const Binding& chunk_totals, Sym blocks, const std::function<void(Printer&)>& call) {
    Printer out(writer_, task_, style_.narrow);
    out.assume(equal(column_.extent % width_, 0));
    const std::string index = out.index_type();
    std::string code = out.function("(const i64* args, int block)", [&] {
      const std::string count = out.argument(segment_.extent);
      const std::string vectors = out.index(vectors_);
      std::string chunks;
      out.with_numbers_as_arguments([&] { chunks = out.condition(rows_ >= kRowsForChunks); });
      out.line("Segments<By_{}, {}, {}, {}, {}, {}, {}, {}> segments{{block, {}, int({}), {}, {} ? {} : nullptr}};",
               reduction_->op, storage_name(element_->dtype), width_, spacing_, repeats_, loads_, kChunk, index, count,
               vectors, literal_text(identity_of(reduction_->op, reduction_->dtype), reduction_->dtype), chunks,
               out.pointer(chunk_totals));
      out.block(
          text("const auto bounds = [&]({0} segment, {0}& begin, {0}& end)", index),
          [&] {
            Substitution here(out.pool(), {segment_.variable}, {out.variable(segment_.extent, "segment")});
            out.with_numbers_as_arguments([&] {
              out.line("begin = {};", out.index(here(reduction_->begin)));
              out.line("end = {};", out.index(here(reduction_->end)));
            });
          },
          ";");
      out.block(text("const auto element = [&]({} row, int column)", index), [&] { print_element(out); }, ";");
      call(out);
    });
    return {std::move(code), out.arguments(), blocks, out.assumptions(), 0, true};
  }

  std::vector<Sym> lanes(Printer& out) const {
    const Sym first = out.variable(vectors_, text("u32(column) / {}", width_)) * width_;
    return mapped(row_major(width_), [&](int lane) { return first + lane; });
  }

  void print_element(Printer& out) const {
    const Sym row = out.variable(rows_, "row");
    const auto elements = mapped(lanes(out), [&](Sym column) {
      return Substitution(out.pool(), {reduction_->index, column_.variable}, {row, column})(element_);
    });
    out.vectorize_loads(elements, width_, true);
    if (const auto loaded = out.whole_vector(elements)) return out.line("return {};", *loaded);
    const auto values = mapped(elements, [&](Expr element) { return out.unrounded(element); });
    out.line("return make_vector<{}, {}>({{{}}});", storage_name(element_->dtype), width_, join(values));
  }

  void print_finish(Printer& out) const {
    out.block(
        text("const auto finish = [&]({} segment, int column, const auto& totals)", out.index_type()),
        [&] {
          const Sym segment = out.variable(segment_.extent, "segment");
          std::vector<Store> stores;
          for (const Sym column : lanes(out)) {
            const Expr total = out.pool().add(
                {.kind = Kind::Product, .dtype = reduction_->dtype, .slot = static_cast<int>(stores.size())});
            out.define(total, text("totals[{}]", stores.size()));
            Substitution here(out.pool(), {segment_.variable, column_.variable}, {segment, column});
            stores.push_back(substituted(loops_.store, here.replace(reduction_, total)));
          }
          print_stores(out, stores, "", true);
        },
        ";");
  }

  PlanWriter& writer_;
  const Task& task_;
  const Loops& loops_;
  Expr reduction_;
  LoopStyle style_;
  Expr element_;
  Axis segment_;
  Axis column_;
  Sym rows_;
  int width_;
  Sym vectors_;
  int spacing_ = 8;
  int repeats_ = 1;
  int loads_;
};

}  // namespace

Expr segment_reduction(const Loops& loops, const ExprPool& pool) {
  const auto reductions = collect(roots_of(loops.store), Kind::Reduce);
  if (reductions.size() != 1 || loops.rows.size() > 2 || loops.column.extent != 1) return nullptr;
  const Expr reduction = reductions[0];
  const Sym segment = loops.rows[0].variable;
  const bool by_segment = reduction->index.varies() && pool.free_axes(reduction->end) == std::vector{segment} &&
                          pool.free_axes(reduction->begin) == std::vector{segment};
  // Neighbouring segments must lie next to each other, and be told apart by their bounds alone.
  return by_segment && loops.segments_in_order && !contains(reduction->operands[0]->free_axes, segment) ? reduction
                                                                                                        : nullptr;
}

Binding chunk_totals_for(PlanWriter& writer, const Loops& loops, Expr reduction) {
  return writer.temporary(reduction->dtype,
                          SegmentWriter::chunk_count(reduction) * (loops.rows.size() > 1 ? loops.rows[1].extent : 1));
}

std::pair<LoopBody, LoopBody> emit_segment_bodies(PlanWriter& writer, const Task& task, const Loops& loops,
                                                  LoopStyle style, const Binding& chunk_totals) {
  return SegmentWriter(writer, task, loops, segment_reduction(loops, *task.pool), style).write(chunk_totals);
}

}  // namespace kiln::cuda
