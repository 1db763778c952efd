#include "codegen/cuda/kernel.h"
#include "codegen/cuda/wgmma.h"
#include "support/containers.h"

namespace kiln::cuda {
namespace {

constexpr std::string_view kSoftmaxLibrary =
#include "codegen/cuda/library/softmax.cuh.inc"
    ;
constexpr std::string_view kAmpereLibrary =
#include "codegen/cuda/library/tiles.cuh.inc"

#include "codegen/cuda/library/attention.cuh.inc"
    ;
constexpr std::string_view kHopperLibrary =
#include "codegen/cuda/library/hopper_attention.cuh.inc"
    ;

struct Tiling {
  int row_warps;
  int key_warps;
  int keys_per_warp;
  int team = 1;

  int rows() const { return 16 * row_warps; }
  int shared_bytes(DType type, int depth, int value_depth) const {
    const int size = byte_size(type);
    const int stage = key_warps * keys_per_warp * ((size * (depth + value_depth)) + 36);
    const int part = 4 * rows() * (value_depth + run_length(type));
    return std::max((rows() * ((size * depth) + 16)) + (2 * stage), key_warps * part) + (team > 1 ? team * part : 0);
  }
};

std::string problem_text(Printer& out, const Attention& attention) {
  const auto& [batch, head, key_head, query, key, depth, value_depth, q, k, v, mask, result, options] = attention;
  const bool by_key =
      mask != nullptr && !contains(mask->free_axes, head.variable) && !contains(mask->free_axes, query.variable);
  std::string code = text(
      "struct Problem {{\nusing Element = {};\nusing Mask = {};\n"
      "static constexpr int kGroup = {}, kDepth = {}, kValueDepth = {};\nstatic constexpr float kScale = {};\n"
      "static constexpr bool kTf32 = false, kCausal = {}, kWrittenOut = {};\nstatic constexpr Masking kMasking = "
      "Masking::{};\n",
      storage_name(q->dtype), storage_name(mask != nullptr ? mask->dtype : DType::Bool), head.extent / key_head.extent,
      depth.extent, value_depth.extent, literal_text(scalar_of(options.scale, DType::F32), DType::F32), options.causal,
      options.written_out, mask == nullptr ? "None" : (by_key ? "ByKey" : "ByQueryAndKey"));
  code += size_function(out, "batches", batch.extent);
  code += size_function(out, "queries", query.extent);
  code += size_function(out, "keys", key.extent);
  code += size_function(out, "key_heads", key_head.extent);
  const std::vector<Parameter> queries{{batch, "batch"}, {head, "head"}, {query, "query"}};
  const std::vector<Parameter> keys{{batch, "batch"}, {key_head, "head"}, {key, "key"}};
  code += address_function(out, "q", concatenated(queries, {{depth, "depth"}}), q);
  code += address_function(out, "k", concatenated(keys, {{depth, "depth"}}), k);
  code += address_function(out, "v", concatenated(keys, {{value_depth, "depth"}}), v);
  code += address_function(out, "out", concatenated(queries, {{value_depth, "depth"}}), result);
  if (by_key) code += value_function(out, "mask", {{batch, "batch"}, {key, "key"}}, mask);
  if (mask != nullptr && !by_key) {
    ensure(mask->kind == ExprNode::Kind::Load, "a mask that differs between queries must be laid out");
    code += address_function(out, "mask_row", queries, Substitution(out.pool(), {key.variable}, {0})(mask));
  }
  return code + "};\n";
}

class AttentionWriter {
 public:
  AttentionWriter(PlanWriter& writer, const Task& task, const Attention& attention)
      : writer_(writer),
        task_(task),
        attention_(attention),
        out_(writer, task, is_always_narrow(task)),
        problem_(problem_text(out_, attention)),
        depth_(static_cast<int>(round_up(attention.depth.extent, 16).hint())),
        value_depth_(static_cast<int>(round_up(attention.value_depth.extent, 16).hint())),
        widest_(std::max(depth_, value_depth_) * byte_size(attention.q->dtype) / 2),
        rows_(attention.query.extent * (attention.head.extent / attention.key_head.extent)) {}

  // With few rows in all, warps and then blocks split the keys. Otherwise they split the rows, and share the keys.
  std::vector<plan::Variant> emit() {
    const int processors = writer_.target().processors;
    const bool has_hopper = writer_.target().has_hopper();
    const Tiling by_keys{1, widest_ <= 128 ? 4 : 2, widest_ <= 64 ? 32 : 16};
    const Tiling by_blocks{1, by_keys.key_warps, by_keys.keys_per_warp, 8};
    const Tiling by_rows{4, 1, widest_ <= 128 ? 64 : 16};
    std::vector<plan::Variant> variants;
    const auto add = [&](Sym when, const std::function<plan::KernelLaunch()>& make) {
      return add_variant(variants, when, [&] { return std::vector<plan::Launch>{make()}; });
    };
    const Sym very_few = Sym(has_hopper) & blocks(by_blocks) <= 2 * processors & attention_.key.extent > 384;
    if (add(very_few, [&] { return ampere(by_blocks); })) return variants;
    if (add(rows_ <= 32 | blocks(by_keys) <= 3 * processors, [&] { return ampere(by_keys); })) return variants;
    const auto maps = has_hopper && is_half(attention_.q->dtype) && widest_ <= 128 ? tensor_maps() : std::nullopt;
    if (maps && add(attention_.query.extent > 64 & attention_.key.extent > 0, [&] { return hopper(*maps); }))
      return variants;
    add(1, [&] { return ampere(by_rows); });
    return variants;
  }

 private:
  Sym blocks(const Tiling& tiling) const {
    return attention_.batch.extent * attention_.key_head.extent * ceil_div(rows_, tiling.rows()) * tiling.team;
  }

  plan::KernelLaunch ampere(const Tiling& tiling) {
    const int shared = tiling.shared_bytes(attention_.q->dtype, depth_, value_depth_);
    const KernelText kernel{
        .kind = "attention",
        .library = text("{}{}", kSoftmaxLibrary, kAmpereLibrary),
        .definitions = problem_,
        .body = text("  Attention<Problem, {}, {}, {}, {}, {}>{{args}}.{}();\n", tiling.row_warps, tiling.key_warps,
                     tiling.keys_per_warp, tiling.team, shared, tiling.team > 1 ? "run_in_cluster" : "run"),
        .threads = 32 * tiling.row_warps * tiling.key_warps,
        .resident_blocks = widest_ <= 64 ? 4 : 1};
    plan::KernelLaunch launch = make_launch(writer_, kernel, blocks(tiling), out_.arguments());
    launch.shared_bytes = shared;
    launch.cluster = tiling.team;
    return launch;
  }

  // Of q, k and v, if they have fixed strides.
  std::optional<std::vector<plan::TensorMap>> tensor_maps() const {
    const auto& [batch, head, key_head, query, key, depth, value_depth, q, k, v, mask, result, options] = attention_;
    std::vector<plan::TensorMap> maps;
    for (const auto& [load, axes] : {std::pair(q, std::vector{depth, query, head, batch}),
                                     {k, {depth, key, key_head, batch}},
                                     {v, {value_depth, key, key_head, batch}}}) {
      plan::TensorMap map{first_element(writer_, task_, load),
                          load->dtype,
                          mapped(axes, std::mem_fn(&Axis::extent)),
                          {},
                          {64, maps.empty() ? 128 : 64, 1, 1}};
      for (const Axis& axis : slice_of(axes, 1, axes.size())) {
        const auto stride = axis.extent == 1 ? Sym(8) : stride_of(load->index, axis.variable);
        if (!stride || stride->varies() || stride->hint() <= 0) return std::nullopt;
        map.byte_strides.push_back(2 * *stride);
      }
      maps.push_back(std::move(map));
    }
    return maps;
  }

  plan::KernelLaunch hopper(const std::vector<plan::TensorMap>& maps) {
    constexpr int kStages = 4;
    const int boxes = (widest_ + 63) / 64;
    const int shared = (boxes * (2 + kStages) << 14) + 2048;
    const KernelText kernel{
        .kind = "wgmma_attention",
        .library = text("{}{}{}", wgmma_functions(attention_.q->dtype, 64), kSoftmaxLibrary, kHopperLibrary),
        .definitions = problem_,
        .body = text("  HopperAttention<Problem, {}, {}, {}>{{args, maps}}.run();\n", boxes, kStages, shared),
        .threads = 288,
        .resident_blocks = boxes == 1 ? 2 : 1,
        .tensor_maps = 3};
    const Sym tiles = attention_.batch.extent * attention_.head.extent * ceil_div(attention_.query.extent, 128);
    plan::KernelLaunch launch = make_launch(
        writer_, kernel, min(tiles, writer_.target().processors * kernel.resident_blocks), out_.arguments());
    launch.shared_bytes = shared;
    launch.tensor_maps = maps;
    return launch;
  }

  PlanWriter& writer_;
  const Task& task_;
  const Attention& attention_;
  Printer out_;
  std::string problem_;
  int depth_;
  int value_depth_;
  int widest_;  // In halves.
  Sym rows_;    // The queries that share a key head.
};

}  // namespace

std::vector<plan::Variant> emit_attention(PlanWriter& writer, const Task& task, const Attention& attention) {
  const Sym rows = attention.query.extent * (attention.head.extent / attention.key_head.extent);
  writer.require(is_narrow(rows) & is_narrow(attention.key.extent),
                 "attention on a GPU has fewer than 2^30 queries and keys for each head of keys");
  return AttentionWriter(writer, task, attention).emit();
}

}  // namespace kiln::cuda
