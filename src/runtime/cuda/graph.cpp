#include "runtime/cuda/graph.h"

#include <algorithm>
#include <utility>

#include "support/hash.h"

namespace kiln::runtime::cuda {
namespace {

constexpr size_t kMaxGraphs = 16;

}  // namespace

Graph::Graph(const std::vector<Choice>& choices) {
  for (const Choice& choice : choices) {
    const bool direct = choice.library && choice.launch->uses_unstable_memory;
    if (segments_.empty() || segments_.back().direct != direct) segments_.push_back({.direct = direct});
    segments_.back().nodes.push_back({choice, std::vector<int64_t>(choice.launch->words.size())});
    segments_.back().has_library |= choice.library != nullptr;
    launches_.push_back(choice.launch);
  }
  for (Segment& segment : segments_) {
    for (Node& node : segment.nodes) {
      if (node.choice.launch->uses_caller_memory) segment.movable.push_back(&node);
    }
  }
}

bool Graph::has_launches_of(const std::vector<Choice>& choices) const {
  return std::ranges::equal(launches_, choices, {}, {}, &Choice::launch);
}

void Graph::retarget(const std::vector<Choice>& choices) {
  auto choice = choices.begin();
  for (Segment& segment : segments_) {
    for (Node& node : segment.nodes) {
      segment.stale |= node.choice.library != choice->library;
      node.choice = *choice++;
    }
  }
}

// Returns whether any changed.
bool Graph::take_words(Node& node, const Frame& frame) {
  int64_t difference = 0;
  for (size_t i = 0; i < node.words.size(); ++i) {
    const int64_t word = frame(node.choice.launch->words[i]);
    difference |= word ^ node.words[i];
    node.words[i] = word;
  }
  return difference != 0;
}

void Graph::refresh(Segment& segment, bool all_nodes, const GraphContext& context) {
  segment.stale |= segment.has_library && segment.workspace != context.launcher.workspace();
  const auto visit = [&](Node& node) {
    if (!take_words(node, context.frame) || segment.stale) return;
    if (node.choice.library) {
      segment.stale = true;
    } else {
      context.launcher.patch(segment.executable.get(), node.handle, *node.choice.launch);
    }
  };
  if (all_nodes) {
    for (Node& node : segment.nodes) visit(node);
  } else {
    for (Node* node : segment.movable) visit(*node);
  }
  if (segment.stale) capture(segment, context);
}

void Graph::capture(Segment& segment, const GraphContext& context) {
  const Gpu& gpu = context.gpu;
  std::vector<CUgraphNode> handles;
  std::vector<size_t> kernel_positions;
  auto captured = gpu.capture(context.capture_stream, [&] {
    for (const Choice* previous = nullptr; const Node& node : segment.nodes) {
      context.launcher.launch(node.choice, std::exchange(previous, &node.choice), context.capture_stream);
      const CaptureState state = node.choice.library ? CaptureState{} : gpu.capture_state(context.capture_stream);
      handles.push_back(state.last_node);
      if (node.choice.library || !segment.has_library) continue;
      gpu.check(gpu.cuGraphGetNodes(state.graph, nullptr, &kernel_positions.emplace_back()), "inspect a graph");
    }
  });
  segment.stale = false;
  segment.workspace = context.launcher.workspace();

  // Updating costs a fraction of instantiating. It pairs nodes by position, so ours must be where they were.
  CUgraphExecUpdateResultInfo outcome{};
  if (segment.executable && kernel_positions == segment.kernel_positions &&
      gpu.cuGraphExecUpdate(segment.executable.get(), captured.get(), &outcome) == CUDA_SUCCESS) {
    return;
  }
  segment.executable = gpu.instantiate(captured.get());
  segment.original = std::move(captured);
  segment.kernel_positions = std::move(kernel_positions);
  for (size_t i = 0; i < handles.size(); ++i) segment.nodes[i].handle = handles[i];
}

void Graph::launch(const GraphContext& context, CUstream stream) {
  for (Segment& segment : segments_) {
    if (segment.direct) {
      for (const Node& node : segment.nodes) context.launcher.launch(node.choice, nullptr, stream);
    } else {
      refresh(segment, generation_ != context.frame.generation, context);
      context.gpu.check(context.gpu.cuGraphLaunch(segment.executable.get(), stream), "launch a graph");
    }
  }
  generation_ = context.frame.generation;
}

void GraphCache::launch(const Sequence& sequence, const GraphContext& context, CUstream stream) {
  if (current_ == nullptr || generation_ != context.frame.generation) {
    current_ = nullptr;
    current_ = &find(sequence, context);
    current_->last_use = ++clock_;
    generation_ = context.frame.generation;
  }
  try {
    current_->graph.launch(context, stream);
  } catch (...) {
    std::erase_if(entries_, [&](const auto& entry) { return entry.get() == current_; });
    current_ = nullptr;
    throw;
  }
}

GraphCache::Entry& GraphCache::find(const Sequence& sequence, const GraphContext& context) {
  sizes_.clear();
  uint64_t hash = 1;
  for (const Sym symbol : context.frame.sizes->symbols()) hash = mix(hash, sizes_.emplace_back(context.frame(symbol)));
  for (const auto& entry : entries_) {
    if (entry->hash != hash || entry->sizes != sizes_) continue;
    entry->repeated |= entry->last_use != clock_;
    return *entry;
  }

  choices_.clear();
  for (const Work& work : sequence.works) context.launcher.choose(work, choices_);
  const bool seen_before = std::exchange(recent_hashes_[hash % recent_hashes_.size()], hash) == hash;
  Entry& entry = make_room(seen_before);
  entry.sizes = sizes_;
  entry.hash = hash;
  entry.repeated = seen_before;
  return entry;
}

// Sizes that come once share a graph, which is patched. Those that come back earn their own, while there is room.
GraphCache::Entry& GraphCache::make_room(bool seen_before) {
  const auto worth = [](const auto& entry) { return std::pair(entry->repeated, entry->last_use); };
  Entry* alike = nullptr;
  for (const auto& entry : entries_) {
    if ((alike == nullptr || worth(entry) < worth(alike)) && entry->graph.has_launches_of(choices_))
      alike = entry.get();
  }
  const bool full = entries_.size() == kMaxGraphs;
  if (alike != nullptr && (full || (!alike->repeated && !seen_before))) {
    alike->graph.retarget(choices_);
    return *alike;
  }
  if (full) entries_.erase(std::ranges::min_element(entries_, {}, [](const auto& entry) { return entry->last_use; }));
  return *entries_.emplace_back(std::make_unique<Entry>(Entry{Graph(choices_)}));
}

}  // namespace kiln::runtime::cuda
