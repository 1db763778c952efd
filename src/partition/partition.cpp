#include "partition/partition.h"

#include <map>
#include <unordered_map>

#include "support/containers.h"

namespace kiln {
namespace {

// Stages alternate: the even ones are engines, and the odd ones run in PyTorch.
class Stager {
 public:
  explicit Stager(const aten::Program& program) : graph_(program.graph), fixed_(graph_.nodes.size(), true) {
    for (size_t i = 0; i < graph_.inputs.size(); ++i) fixed_[graph_.inputs[i]] = program.roles[i] == aten::Role::Weight;
    std::unordered_map<Sym, int> makers;
    for (int position = 0; position < std::ssize(graph_.nodes); ++position) {
      const aten::Node& node = graph_.nodes[position];
      std::vector<int> needs = concatenated(node.after, mapped(tensor_arguments(node), [](auto t) { return t.node; }));
      for (const Sym symbol : symbols_of(graph_, node)) {
        if (makers.contains(symbol)) needs.push_back(makers[symbol]);
      }
      for (const Sym symbol : node.new_sizes) makers[symbol] = position;
      for (const int need : needs) fixed_[position] = fixed_[position] && fixed_[need];
      needs_.push_back(std::move(needs));
    }
  }

  std::vector<Segment> segments(const std::vector<std::string>& reasons, int first_stage) const {
    std::vector<int> stages(graph_.nodes.size());
    for (size_t node = 0; node < stages.size(); ++node) {
      if (is_placeholder(node)) continue;
      int stage = first_stage;
      for (const int need : needs_[node]) stage = std::max(stage, stages[need]);
      stages[node] = stage + static_cast<int>((stage % 2 == 0) != reasons[node].empty());
    }
    sink_fixed_nodes(stages);
    std::map<int, std::vector<int>> members;
    for (int node = 0; node < std::ssize(stages); ++node) {
      if (!is_placeholder(node)) members[stages[node]].push_back(node);
    }
    return mapped(members, [](const auto& stage) { return Segment{stage.first % 2 == 0, stage.second}; });
  }

 private:
  bool is_placeholder(size_t node) const { return graph_.nodes[node].op == "placeholder"; }

  // Work on weights and sizes alone joins the engine that first reads it, where it folds away or fuses.
  void sink_fixed_nodes(std::vector<int>& stages) const {
    std::vector<int> first_reader(stages.size(), INT32_MAX);
    for (size_t node = stages.size(); node-- > 0;) {
      if (fixed_[node] && stages[node] % 2 == 0 && first_reader[node] != INT32_MAX) {
        stages[node] = first_reader[node] / 2 * 2;
      }
      for (const int need : needs_[node]) first_reader[need] = std::min(first_reader[need], stages[node]);
    }
  }

  const aten::Graph& graph_;
  std::vector<std::vector<int>> needs_;
  std::vector<bool> fixed_;  // Whether a node's value follows from weights and sizes.
};

std::vector<Segment> fewest_engines(const Stager& stager, const std::vector<std::string>& reasons) {
  const auto engines = [](const std::vector<Segment>& segments) {
    return std::ranges::count(segments, true, &Segment::in_engine);
  };
  const std::vector<Segment> engine_first = stager.segments(reasons, 0);
  const std::vector<Segment> pytorch_first = stager.segments(reasons, 1);
  return engines(pytorch_first) < engines(engine_first) ? pytorch_first : engine_first;
}

// Assertions and arithmetic on Python's numbers do not earn an engine.
bool does_work(const aten::Node& node) { return !node.results.empty() && !node.op.starts_with("python."); }

}  // namespace

Partition partition(const aten::Program& program, std::vector<std::string> refusals, const Options& options) {
  const Stager stager(program);
  Partition result{fewest_engines(stager, refusals), std::move(refusals)};
  if (result.segments.size() < 2) return result;
  for (Segment& segment : result.segments) {
    const auto size = std::ranges::count_if(segment.nodes, [&](int n) { return does_work(program.graph.nodes[n]); });
    if (!segment.in_engine || size >= std::max(options.min_block_size, 1)) continue;
    segment.in_engine = false;
    for (const int node : segment.nodes) {
      result.reasons[node] =
          text("its engine would hold {} operators, and min_block_size is {}", size, options.min_block_size);
    }
  }
  std::vector<Segment> merged;
  for (const Segment& segment : result.segments) {
    if (merged.empty() || merged.back().in_engine != segment.in_engine) merged.push_back({segment.in_engine});
    merged.back().nodes = concatenated(std::move(merged.back().nodes), segment.nodes);
  }
  for (Segment& segment : merged) std::ranges::sort(segment.nodes);
  result.segments = std::move(merged);
  return result;
}

}  // namespace kiln
