// Chooses among our matrix kernels, the libraries and plain loops, by type, layout and size.
#include "codegen/cuda/product.h"

#include <algorithm>

#include "codegen/cuda/approximate.h"
#include "network/layout.h"
#include "support/containers.h"

namespace kiln::cuda {
namespace {

// Whether arithmetic outweighs memory traffic and launches.
Sym is_heavy(const Product& product) {
  const auto& [batch, m, n, k, a, b, accumulator, store, node] = product;
  return batch.extent * m.extent * n.extent * k.extent >= (int64_t{1} << 28) & k.extent >= 256 & n.extent >= 64 &
         node->operands[1]->shape[1] >= (node->is<op::Convolution>() ? 32 : 0);
}

// For heavy products. Only data center GPUs do three TF32 products sooner than one in float32.
bool libraries_beat_mma(const Target& target, const Product& product) {
  return !splits_floats(target, product) || (target.architecture != 80 && target.architecture != 90);
}

// With many rows, decoding all weights first and then using the quickest kernel beats decoding them for each tile.
std::vector<plan::Variant> emit_with_decoded_weights(PlanWriter& writer, const Task& task, const Product& product,
                                                     Sym when) {
  if (!writer.target().has_hopper() || never(when)) return {};
  const auto& [batch, m, n, k, a, b, accumulator, store, node] = product;
  Task both = task;
  ExprPool& pool = *both.pool;
  // wgmma takes a last, partial group of columns only where the room for it is there at every size.
  both.slots.push_back(writer.temporary(a->dtype, (n.extent % 32 == 0 ? when : 1) * round_up(n.extent, 32) * k.extent));
  Product plain = product;
  plain.b = pool.load(static_cast<int>(both.slots.size()) - 1, a->dtype, n.variable * k.extent + k.variable);
  const Expr decoded = pool.cast(pool.apply(decoder_of(b->dtype), DType::F32, {b}), a->dtype);
  std::vector<plan::Variant> variants;
  for (const plan::Variant& first : emit_loops(writer, {{&both, {.rows = {n, k}, .store = {plain.b, decoded}}}})) {
    for (const plan::Variant& second : emit_hopper_product(writer, both, plain, when & first.when, 0)) {
      variants.push_back({second.when, concatenated(first.launches, second.launches)});
    }
  }
  return variants;
}

// The sizes near the usual ones, if the tuner should time the product there.
Sym sizes_on_trial(const Target& target, const Task& task, const Product& product) {
  const auto& [batch, m, n, k, a, b, accumulator, store, node] = product;
  // Timed alone, a short kernel has its weights in the cache, and so misleads more than the estimate does.
  const int64_t least_work = int64_t{1} << (target.optimization_level == kDefaultLevel ? 32 : 29);
  const bool worth_it = target.optimization_level == kHighestLevel ||
                        (batch.extent * m.extent * n.extent * k.extent).hint() >= least_work;
  // A trial runs on whatever its buffers hold, which must not be taken for indices.
  const bool gathers =
      task.pool->any_of([](const ExprNode& load) { return load.kind == ExprNode::Kind::Load && !load.inputs.empty(); });
  Sym near = target.tunes && worth_it && !gathers;
  for (const Sym extent : {batch.extent, m.extent, n.extent, k.extent}) {
    near = near & extent >= Sym(extent.hint()) * 7 / 8 &
           extent <= (extent == m.extent ? round_up(extent.hint(), 64) : extent.hint());
  }
  return near;
}

Sym is_countable(const Product& product) {
  return is_narrow(product.m.extent) & is_narrow(product.n.extent) & is_narrow(product.k.extent);
}

Sym is_tileable(const Target& target, const Task& task, const Product& product) {
  const auto& [batch, m, n, k, a, b, accumulator, store, node] = product;
  if (!target.has_tensor_cores_for(node->dtype)) return 0;
  return loads_vectors(task, a, k) & (loads_vectors(task, b, k) | loads_vectors(task, b, n)) & is_countable(product);
}

std::vector<plan::Variant> emit_general_product(PlanWriter& writer, const Task& task, const Product& product,
                                                Sym when) {
  const auto& [batch, m, n, k, a, b, accumulator, store, node] = product;
  const Target& target = writer.target();
  const Sym tileable = is_tileable(target, task, product);
  const Sym usable = tileable & when;
  // With fewer rows, most of wgmma's smallest tile would be wasted. It still streams large weights best.
  const Sym weights = n.extent * k.extent;
  const Sym few = always(weights >= (1 << 24)) ? 4 : always(weights >= (1 << 22)) ? 16 : 32;
  const Sym tall = at_least_sizes(m.extent > few) | m.extent > few;
  const Sym tried = sizes_on_trial(target, task, product) & usable;
  std::vector<plan::Variant> variants = emit_hopper_product(writer, task, product, usable & tall, tried);
  const Sym left = variants.empty() ? 1 : !tall;
  if (a->dtype != b->dtype) variants = emit_with_decoded_weights(writer, task, product, usable & m.extent > 128);
  const Sym for_library = variants.empty() && libraries_beat_mma(target, product) ? is_heavy(product) : 0;
  // cuDNN takes milliseconds over each new size, and a second to start.
  const bool convolves = node->is<op::Convolution>();
  if ((!convolves || target.optimization_level > kDefaultLevel) && (for_library & left).hint() == 0) {
    auto trial =
        emit_library_product(writer, task, product, tried & (convolves ? equal(m.extent, m.extent.hint()) : 1));
    std::erase_if(trial, [](const plan::Variant& variant) { return variant.when.hint() == 0; });
    if (!trial.empty()) variants.insert(variants.begin(), {trial[0].when, trial[0].launches, true});
  }
  variants = concatenated(variants, emit_library_product(writer, task, product, (for_library | !tileable) & when));
  variants = concatenated(variants, emit_ampere_product(writer, task, product, usable & left, tried & left));
  if (always(tileable)) return variants;
  return concatenated(variants, emit_loops(writer, {{&task, as_loops(product, *task.pool)}}));
}

}  // namespace

Sym loads_vectors(const Task& task, Expr load, const Axis& axis) {
  if (load->kind != ExprNode::Kind::Load) return 0;
  const int run = run_length(load->dtype);
  const Sym first = Sym::axis(kFirstFreeAxis, ceil_div(axis.extent, run)) * run;
  const Expr low = Substitution(*task.pool, {axis.variable}, {first})(load);
  const Expr high = Substitution(*task.pool, {axis.variable}, {first + (run - 1)})(load);
  if (high->index != low->index + (run - 1) || high->guard != low->guard) return 0;
  return equal(axis.extent % run, 0) & always_divisible(low->index, run);
}

bool splits_floats(const Target& target, const Product& product) {
  const bool tf32 = product.node->is<op::Convolution>() ? target.convolution_tf32 : target.matmul_tf32;
  return product.a->dtype == DType::F32 && !tf32;
}

std::string run_function(Printer& out, std::string_view name, const Product& product, int lanes,
                         const std::string& parameter, const LaneLoads& lane, const std::function<void()>& body) {
  const std::vector<Parameter> place{{product.batch, "batch"}, {product.m, "m"}, {product.n, "n", lanes}};
  const bool fits = always(equal(product.n.extent % lanes, 0));
  return problem_function(out, text("auto {}", name), place, [&](const Coordinates& at) {
    std::vector<Expr> roots;
    for (int i = 0; i < lanes; ++i) {
      Substitution here(out.pool(), {product.batch.variable, product.m.variable, product.n.variable},
                        {at[0], at[1], fits ? at[2] + i : min(at[2] + i, product.n.extent - 1)});
      roots = concatenated(std::move(roots), lane(here, i, fits ? 1 : at[2] + i < product.n.extent));
    }
    out.vectorize_loads(roots, lanes, false);
    for (const Expr load : collect(roots, ExprNode::Kind::Load)) out.start_load(load);
    out.block(text("return [=]({})", parameter), body, ";");
  });
}

std::string product_members(PlanWriter& writer, Printer& out, const Task& task, const Product& product, int lanes,
                            bool ragged) {
  approximate_for(out, product.store, multiplies_codes(*product.node));

  std::string code =
      text("using Element = {};\nstatic constexpr int kLanes = {};\nstatic constexpr bool kBIsWeight = {};\n",
           storage_name(product.a->dtype), lanes,
           writer.buffer(task.slots[product.b->slot]).storage.kind == plan::Storage::Kind::Weight);
  code += text("static constexpr bool kTf32 = {};\n", !splits_floats(writer.target(), product));
  code += size_function(out, "m", product.m.extent);
  code += size_function(out, "n", product.n.extent);

  std::vector<Store> stores;
  const auto store_of = [&](Substitution& here, int lane, Sym exists) {
    const Expr sum = out.pool().add({.kind = ExprNode::Kind::Product, .dtype = DType::F32, .slot = lane});
    out.define(sum, text("sums[{}]", lane));
    Store store = substituted(product.store, here.replace(product.accumulator, sum));
    if (exists != 1 && !ragged) {
      const Expr inside = out.pool().index(exists, DType::Bool);
      store.condition =
          store.condition == nullptr ? inside : out.pool().apply(ScalarOp::And, DType::Bool, {inside, store.condition});
    }
    return roots_of(stores.emplace_back(store));
  };
  const auto finish = [&] {
    if (!ragged) return print_stores(out, stores, "", false);
    out.line("return make_vector<Result, kLanes>({{{}}});",
             join(mapped(stores, [&](const Store& store) { return out.unrounded(store.value); })));
  };
  code += text("using Result = {};\n", storage_name(product.store.place->dtype));
  if (ragged) {
    code += address_function(out, "result", {{product.batch, "batch"}, {product.m, "m"}, {product.n, "n"}},
                             product.store.place);
  }
  return code + run_function(out, "prepare", product, lanes, "const float (&sums)[kLanes]", store_of, finish);
}

Expr uncast(Expr expression) {
  return expression->is(ScalarOp::Cast) && is_float(expression->operands[0]->dtype) ? expression->operands[0]
                                                                                    : expression;
}

Sym at_least_sizes(Sym expression) {
  return substitute(expression, [](Sym size) { return std::max<int64_t>(size.range().lo, 1); });
}

Sym convolution_start(const Product& product) {
  // The first tap lies in the padding, before the tensor's start.
  const auto& padding = product.node->as<op::Convolution>()->padding;
  const Coordinates margins = concatenated(Coordinates(2), Coordinates(padding.begin(), padding.end()));
  return first_index(product.a) +
         dense_offset(margins, product.node->operands[0]->shape, channels_last(product.node->rank()));
}

plan::Pointer convolution_input(const PlanWriter& writer, const Task& task, const Product& product) {
  return writer.pointer(task.slots[product.a->slot], convolution_start(product));
}

std::vector<plan::Variant> emit_product(PlanWriter& writer, const Task& task, const Product& product) {
  const auto launch = emit_grouped_convolution(writer, task, product);
  if (!launch) return emit_general_product(writer, task, product, 1);
  const Target& target = writer.target();
  // Where its blocks would leave two thirds of the GPU idle, small tiles of single groups finish sooner.
  const Sym when =
      is_countable(product) & (launch->blocks * 3 >= target.processors | !is_tileable(target, task, product));
  std::vector<plan::Variant> grouped;
  if (add_variant(grouped, when, [&] { return std::vector<plan::Launch>{*launch}; })) return grouped;
  return concatenated(grouped, emit_general_product(writer, task, product, !when));
}

}  // namespace kiln::cuda
