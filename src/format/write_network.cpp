#include "format/checksum.h"
#include "format/expressions.h"
#include "format/network_text.h"
#include "support/containers.h"

namespace kiln::format {
namespace {

// Each primitive is taken apart whole, so that a new attribute does not compile until it is saved.
class Writer {
 public:
  Json document(const Network& network) {
    Json main = write(network);
    return {{"expressions", expressions_.table()}, {"origins", origins_}, {"network", std::move(main)}};
  }

 private:
  int write(Sym expression) { return expressions_.add(expression); }
  Json write(const TensorType& type) { return {{"dtype", to_string(type.dtype)}, {"shape", write(type.shape)}}; }
  Json write(const Requirement& requirement) {
    return {{"condition", write(requirement.condition)}, {"reason", requirement.reason}};
  }
  Json write(const Port& port) {
    const auto& [name, type, order, stable] = port;
    return {{"name", name}, {"type", write(type)}, {"order", order}, {"stable", stable}};
  }
  template <class T>
  Json write(const std::vector<T>& items) {
    return mapped(items, [this](const T& item) { return write(item); });
  }

  Json write(const Network& network) {
    const std::vector<bool> live = live_nodes(network);
    std::vector<size_t> positions(network.nodes.size());
    const auto position = [&](Value value) { return positions[value->id]; };
    Json nodes = Json::array();
    for (const auto& node : network.nodes) {
      if (!live[node->id]) continue;
      Json written = std::visit([&](const auto& op) { return attributes(op, *node); }, node->op);
      written["operands"] = mapped(node->operands, position);
      if (node->origin) written["origin"] = origin_number(*node->origin);
      positions[node->id] = nodes.size();
      nodes.push_back(std::move(written));
    }
    const auto output = [&](const Network::Output& each) {
      return Json{{"name", each.port.name}, {"order", each.port.order}, {"value", position(each.value)}};
    };
    const auto update = [&](const Network::Update& each) {
      return Json{{"input", each.input}, {"value", position(each.value)}};
    };
    return {{"inputs", write(network.inputs)},
            {"size_inputs", write(network.size_inputs)},
            {"weights", write(network.weights)},
            {"nodes", std::move(nodes)},
            {"outputs", mapped(network.outputs, output)},
            {"size_outputs", write(network.size_outputs)},
            {"updates", mapped(network.updates, update)},
            {"effects", mapped(network.effects, position)},
            {"requirements", write(network.requirements)}};
  }

  size_t origin_number(const Origin& origin) {
    const auto [entry, is_new] = origin_numbers_.try_emplace(&origin, origins_.size());
    if (is_new) origins_.push_back({origin.node, origin.module, origin.source});
    return entry->second;
  }

  static Json attributes(const op::Input& input, const Node&) { return {{"op", "input"}, {"index", input.index}}; }
  static Json attributes(const op::Weight& weight, const Node&) { return {{"op", "weight"}, {"index", weight.index}}; }
  static Json attributes(const op::Result& result, const Node&) { return {{"op", "result"}, {"index", result.index}}; }
  static Json attributes(const op::SortedKeys&, const Node&) { return {{"op", "sorted_keys"}}; }
  Json attributes(const op::Literal& literal, const Node& node) {
    const auto& [real, integer] = literal.value;
    return {{"op", "literal"},
            {"type", write(node.type())},
            {"bits", is_float(node.dtype) ? std::bit_cast<int64_t>(real) : integer}};
  }
  Json attributes(const op::Iota& iota, const Node& node) {
    const auto& [value] = iota;
    return {{"op", "iota"}, {"type", write(node.type())}, {"value", write(value)}};
  }
  static Json attributes(const op::Map& map, const Node& node) {
    const auto& [function] = map;
    return {{"op", "map"}, {"function", to_string(function)}, {"dtype", to_string(node.dtype)}};
  }
  Json attributes(const op::View& view, const Node& node) {
    const auto& [coordinates, valid] = view;
    return {{"op", "view"}, {"shape", write(node.shape)}, {"coordinates", write(coordinates)}, {"valid", write(valid)}};
  }
  Json attributes(const op::Check& check, const Node&) {
    const auto& [bound, wraps, fault, message] = check;
    const char* raises = fault == Fault::Index ? "index" : fault == Fault::Assertion ? "assertion" : "input";
    return {{"op", "check"}, {"bound", write(bound)}, {"wraps", wraps}, {"raises", raises}, {"message", message}};
  }
  static Json attributes(const op::Concat& concat, const Node&) {
    const auto& [axis] = concat;
    return {{"op", "concat"}, {"axis", axis}};
  }
  static Json attributes(const op::Reduce& reduce, const Node&) {
    const auto& [combine, axes] = reduce;
    return {{"op", "reduce"}, {"function", to_string(combine)}, {"axes", axes}};
  }
  static Json attributes(const op::SegmentReduce& reduce, const Node&) {
    const auto& [combine] = reduce;
    return {{"op", "segment_reduce"}, {"function", to_string(combine)}};
  }
  static Json attributes(const op::Scan& scan, const Node&) {
    const auto& [combine] = scan;
    return {{"op", "scan"}, {"function", to_string(combine)}};
  }
  Json attributes(const op::Scatter& scatter, const Node&) {
    const auto& [coordinates, combine] = scatter;
    return {{"op", "scatter"}, {"coordinates", write(coordinates)}, {"function", to_string(combine)}};
  }
  Json attributes(const op::ArgSort& sort, const Node& node) {
    const auto& [descending] = sort;
    return {{"op", "argsort"}, {"descending", descending}, {"count", write(node.shape.back())}};
  }
  static Json attributes(const op::Matmul& matmul, const Node&) {
    static_assert(std::is_empty_v<std::decay_t<decltype(matmul)>>);
    return {{"op", "matmul"}};
  }
  static Json attributes(const op::Convolution& window, const Node&) {
    const auto& [stride, padding, dilation, groups] = window;
    return {
        {"op", "convolution"}, {"stride", stride}, {"padding", padding}, {"dilation", dilation}, {"groups", groups}};
  }
  static Json attributes(const op::Attention& attention, const Node&) {
    const auto& [scale, causal, set_only_by_passes] = attention;
    return {{"op", "attention"}, {"scale_bits", std::bit_cast<int64_t>(scale)}, {"causal", causal}};
  }
  Json attributes(const op::ReadSize& read, const Node&) {
    const auto& [symbol] = read;
    return {{"op", "read_size"}, {"symbol", write(symbol)}};
  }
  Json attributes(const op::Branch& branch, const Node&) {
    const auto& [if_true, if_false] = branch;
    return {{"op", "branch"}, {"if_true", write(*if_true)}, {"if_false", write(*if_false)}};
  }
  Json attributes(const op::Loop& loop, const Node&) {
    const auto& [condition, body] = loop;
    return {{"op", "loop"}, {"condition", write(*condition)}, {"body", write(*body)}};
  }
  Json attributes(const op::CustomKernel& kernel, const Node&) {
    const auto& [name, source, sizes, blocks, threads, results] = kernel;
    return {{"op", "custom_kernel"},
            {"name", name},
            {"source_checksum", checksum(source)},
            {"sizes", write(sizes)},
            {"blocks", write(blocks)},
            {"threads", threads},
            {"results", write(results)}};
  }

  ExpressionWriter expressions_;
  Json origins_ = Json::array();
  std::unordered_map<const Origin*, size_t> origin_numbers_;
};

}  // namespace

std::string write_network(const Network& network) { return to_text(Writer().document(network)); }

std::vector<std::string> custom_kernel_sources(const Network& network) {
  std::vector<std::string> sources;
  const auto add_inner = [&](const auto& pair) {
    const auto& [first, second] = pair;
    sources = concatenated(sources, concatenated(custom_kernel_sources(*first), custom_kernel_sources(*second)));
  };
  for (const auto& node : network.nodes) {
    if (const auto* kernel = node->as<op::CustomKernel>()) position_or_append(sources, kernel->source);
    if (const auto* branch = node->as<op::Branch>()) add_inner(*branch);
    if (const auto* loop = node->as<op::Loop>()) add_inner(*loop);
  }
  return sources;
}

}  // namespace kiln::format
