#include "codegen/cuda/kernel.h"
#include "support/containers.h"

namespace kiln::cuda {
namespace {

constexpr std::string_view kLibrary =
#include "codegen/cuda/library/tiles.cuh.inc"

#include "codegen/cuda/library/attention.cuh.inc"
    ;

struct Tiling {
  int row_tiles;
  int row_warps;
  int key_warps;
  int keys_per_warp;
  int team = 1;
  int resident_blocks = 1;

  int rows() const { return 16 * row_tiles * row_warps; }
  int shared_bytes(int depth, int value_depth) const {
    const int stage = key_warps * keys_per_warp * (depth + value_depth + 18);
    const int part = 4 * rows() * (value_depth + 8);
    return std::max(2 * ((rows() * (depth + 8)) + (2 * stage)), key_warps * part) + (team > 1 ? team * part : 0);
  }
};

std::string problem_text(Printer& out, const Attention& attention) {
  const auto& [batch, head, key_head, query, key, depth, value_depth, q, k, v, mask, result, options] = attention;
  const bool by_key =
      mask != nullptr && !contains(mask->free_axes, head.variable) && !contains(mask->free_axes, query.variable);
  std::string code = text(
      "struct Problem {{\nusing Element = {};\nusing Mask = {};\n"
      "static constexpr int kGroup = {}, kDepth = {}, kValueDepth = {};\nstatic constexpr float kScale = {};\n"
      "static constexpr bool kCausal = {};\nstatic constexpr Masking kMasking = Masking::{};\n",
      storage_name(q->dtype), register_name(mask != nullptr ? mask->dtype : DType::Bool), head.extent / key_head.extent,
      depth.extent, value_depth.extent, literal_text(scalar_of(options.scale, DType::F32), DType::F32), options.causal,
      mask == nullptr ? "None" : (by_key ? "ByKey" : "ByQueryAndKey"));
  code += size_function(out, "queries", query.extent);
  code += size_function(out, "keys", key.extent);
  code += size_function(out, "key_heads", key_head.extent);
  const std::vector<Parameter> queries{{batch, "batch"}, {head, "head"}, {query, "query"}};
  const std::vector<Parameter> keys{{batch, "batch"}, {key_head, "head"}, {key, "key"}};
  code += address_function(out, "q", concatenated(queries, {{depth, "depth"}}), q);
  code += address_function(out, "k", concatenated(keys, {{depth, "depth"}}), k);
  code += address_function(out, "v", concatenated(keys, {{value_depth, "depth"}}), v);
  code += address_function(out, "out", concatenated(queries, {{value_depth, "depth"}}), result);
  code += value_function(out, "mask", concatenated(queries, {{key, "key"}}),
                         mask != nullptr ? mask : out.pool().literal({.integer = 1}, DType::Bool));
  return code + "};\n";
}

}  // namespace

std::vector<plan::Variant> emit_attention(PlanWriter& writer, const Task& task, const Attention& attention) {
  Printer out(writer, task, is_always_narrow(task));
  const std::string problem = problem_text(out, attention);
  const auto depth = static_cast<int>(round_up(attention.depth.extent, 16).hint());
  const auto value_depth = static_cast<int>(round_up(attention.value_depth.extent, 16).hint());
  const int widest = std::max(depth, value_depth);
  const Sym rows = attention.query.extent * (attention.head.extent / attention.key_head.extent);
  const auto blocks = [&](const Tiling& tiling) {
    return attention.batch.extent * attention.key_head.extent * ceil_div(rows, tiling.rows());
  };

  // With few rows in all, warps split the keys. Otherwise they split the rows, and share each tile of keys.
  const Tiling by_keys = widest <= 64 ? Tiling{1, 1, 4, 32} : Tiling{1, 1, widest <= 128 ? 4 : 2, 16};
  Tiling by_rows = widest <= 64 ? Tiling{tune("ART", 1), tune("AW", 4), 1, tune("AK", 64), 1, tune("AR", 4)}
                                : Tiling{1, 4, 1, widest <= 128 ? 64 : 16};
  Tiling by_blocks = by_keys;
  by_blocks.team = 8;
  const Target& target = writer.target();
  const Sym few = rows <= 32 | blocks(by_keys) <= tune("AFEW", 3) * target.processors;
  const bool has_clusters = target.real_gpu && target.architecture == 90;
  const Sym very_few =
      Sym(has_clusters) & blocks(by_keys) * by_blocks.team <= 2 * target.processors & attention.key.extent > 384;
  std::vector<plan::Variant> variants;
  for (const auto& [tiling, when] :
       {std::pair(by_blocks, very_few), std::pair(by_keys, few), std::pair(by_rows, Sym(1))}) {
    if (never(when)) continue;
    const int shared = tiling.shared_bytes(depth, value_depth);
    const KernelText kernel{
        .kind = "attention",
        .library = std::string(kLibrary),
        .definitions = problem,
        .body = text("  Attention<Problem, {}, {}, {}, {}, {}, {}>{{args}}.run();\n", tiling.row_tiles,
                     tiling.row_warps, tiling.key_warps, tiling.keys_per_warp, tiling.team, shared),
        .threads = 32 * tiling.row_warps * tiling.key_warps,
        .resident_blocks = tiling.resident_blocks};
    plan::KernelLaunch launch = make_launch(writer, kernel, blocks(tiling) * tiling.team, out.arguments());
    launch.shared_bytes = shared;
    launch.cluster = tiling.team;
    variants.push_back({when, {launch}});
    if (always(when)) break;
  }
  return variants;
}

}  // namespace kiln::cuda
