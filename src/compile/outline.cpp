#include "compile/outline.h"

#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "compile/compile.h"
#include "compile/kernel_compiler.h"
#include "optimize/optimize.h"
#include "schedule/schedule.h"
#include "support/containers.h"

namespace kiln {
namespace {

using Json = nlohmann::json;

double usual(Sym size) { return static_cast<double>(size.hint()); }

// The elements that a load or a store can reach. Segments share out the rows that their reductions run over.
double elements_reached(Expr access, const Task& task) {
  const auto* loops = std::get_if<Loops>(&task.work);
  const bool in_segment = loops != nullptr && loops->segments_in_order &&
                          std::ranges::any_of(access->free_axes, [](Sym axis) { return axis->value == kInnerAxis; });
  double count = 1;
  for (const Sym axis : access->free_axes) count *= in_segment && axis->value == 0 ? 1 : usual(axis->operands[0]);
  return count;
}

// Each buffer counts once, and only as far as the task reaches into it.
double bytes_moved(const Task& task, const std::vector<Buffer>& buffers) {
  std::map<int, double> reached;
  task.pool->any_of([&](const ExprNode& node) {
    if (node.kind != ExprNode::Kind::Load) return false;
    double& most = reached[task.slots[node.slot].buffer];
    most = std::max(most, elements_reached(&node, task));
    return false;
  });
  const bool writes_whole_buffers = !std::holds_alternative<Loops>(task.work);
  double bytes = 0;
  for (const auto& [index, elements] : reached) {
    const Buffer& buffer = buffers[index];
    const bool is_whole = writes_whole_buffers && !task.writes_a_part && contains(task.writes, index);
    bytes += byte_size(buffer.dtype) * (is_whole ? usual(buffer.count) : std::min(elements, usual(buffer.count)));
  }
  return bytes;
}

// Multiplications and additions in products. Other arithmetic hides behind its memory traffic.
std::pair<double, DType> arithmetic(const Task& task) {
  if (const auto* product = std::get_if<Product>(&task.work)) {
    return {2 * usual(product->batch.extent * product->m.extent) * usual(product->n.extent * product->k.extent),
            product->a->dtype};
  }
  if (const auto* attention = std::get_if<Attention>(&task.work)) {
    const double pairs = usual(attention->batch.extent * attention->head.extent) *
                         usual(attention->query.extent * attention->key.extent) / (attention->options.causal ? 2 : 1);
    return {2 * pairs * usual(attention->depth.extent + attention->value_depth.extent), attention->q->dtype};
  }
  return {0, DType::F32};
}

bool is_spread_constant(const Node& node) { return node.is<op::View>() && node.operands[0]->is<op::Literal>(); }

Json origins_of(const std::vector<Task>& tasks) {
  std::vector<Value> nodes;
  for (const Task& task : tasks) nodes = concatenated(std::move(nodes), task.nodes);
  std::ranges::sort(nodes, {}, &Node::id);
  std::set<std::string> seen;
  Json origins = Json::array();
  for (const Value node : nodes) {
    // Equal constants are one node, whichever operator asked first.
    if (node->origin == nullptr || node->operands.empty() || is_spread_constant(*node)) continue;
    if (!seen.insert(node->origin->node).second) continue;
    origins.push_back(
        {{"node", node->origin->node}, {"module", node->origin->module}, {"source", node->origin->source}});
  }
  return origins;
}

// The bytes of the intermediate buffers that are alive during each launch.
std::vector<double> live_bytes(const Schedule& scheduled) {
  std::map<int, std::pair<size_t, size_t>> lives;
  for (size_t step = 0; step < scheduled.launches.size(); ++step) {
    for (const Task& task : scheduled.launches[step]) {
      for (const Binding& slot : task.slots) lives.try_emplace(slot.buffer, step, step).first->second.second = step;
    }
  }
  std::vector<double> bytes(scheduled.launches.size() + 1);
  for (const auto& [index, life] : lives) {
    const auto& [storage, dtype, count] = scheduled.buffers[index];
    if (storage.kind != plan::Storage::Kind::Scratch) continue;
    bytes[life.first] += usual(count) * byte_size(dtype);
    bytes[life.second + 1] -= usual(count) * byte_size(dtype);
  }
  for (size_t step = 1; step < bytes.size(); ++step) bytes[step] += bytes[step - 1];
  return bytes;
}

}  // namespace

std::set<DType> types_in(const Network& network, const Options& options) {
  std::set<DType> types;
  for (const auto& node : network.nodes) {
    const bool may_use_tf32 = node->is<op::Convolution>()
                                  ? options.convolution_tf32
                                  : node->is<op::Matmul, op::Attention>() && options.matmul_tf32;
    const bool uses_tf32 = may_use_tf32 && node->dtype == DType::F32 && options.device.kind == Device::Kind::Cuda;
    types.insert(uses_tf32 ? DType::F16 : node->dtype);
    if (const auto* branch = node->as<op::Branch>()) {
      types.merge(types_in(*branch->if_true, options));
      types.merge(types_in(*branch->if_false, options));
    } else if (const auto* loop = node->as<op::Loop>()) {
      types.merge(types_in(*loop->body, options));
    }
  }
  return types;
}

std::string outline(const Network& network, const plan::Plan& plan, const Options& options) {
  // A plan keeps none of this, so the network is scheduled again.
  const Target target = configured(backend_of(options)->target(), options);
  const Optimized optimized = optimize(network, target);
  const Schedule scheduled = schedule(optimized.main, target);
  const std::vector<double> live = live_bytes(scheduled);

  Json steps = Json::array();
  for (size_t i = 0; i < scheduled.launches.size(); ++i) {
    const std::vector<Task>& tasks = scheduled.launches[i];
    double bytes = 0;
    for (const Task& task : tasks) bytes += bytes_moved(task, scheduled.buffers);
    const auto [operations, dtype] = arithmetic(tasks[0]);
    steps.push_back({{"name", tasks[0].name},
                     {"origins", origins_of(tasks)},
                     {"bytes", bytes},
                     {"operations", operations},
                     {"dtype", to_string(dtype)},
                     {"live_bytes", live[i]}});
  }
  Json kernels = Json::object();
  std::set<std::string> libraries;
  for (const plan::Kernel& kernel : plan.kernels) {
    const std::string_view library = library_of(kernel);
    kernels[kernel.name] = kernel.source.substr(library.size());
    if (!library.empty()) libraries.emplace(library);
  }
  const auto slots = mapped(plan.slots, [](const plan::Slot& slot) {
    return Json{{"bytes", slot.bytes.hint()}, {"formula", to_string(slot.bytes)}};
  });
  const Json all{{"steps", steps}, {"slots", slots}, {"kernels", kernels}, {"libraries", libraries}};
  return all.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace kiln
