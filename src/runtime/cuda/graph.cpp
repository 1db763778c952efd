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
      segment.library_changed |= node.choice.library != choice->library;
      node.choice = *choice++;
    }
  }
}

// Returns whether any changed.
bool Graph::take_words(Node& node, Segment& segment, const Frame& frame) {
  int64_t difference = 0;
  for (size_t i = 0; i < node.words.size(); ++i) {
    const int64_t word = frame(node.choice.launch->words[i]);
    difference |= word ^ node.words[i];
    node.words[i] = word;
  }
  if (difference == 0) return false;
  segment.library_changed |= node.choice.library != nullptr;
  if (!std::exchange(node.outdated, true)) segment.outdated.push_back(&node);
  return true;
}

// Whether this call is so like the last one that the graph should serve it.
bool Graph::has_settled(Segment& segment, bool all_nodes, const GraphContext& context) {
  size_t resized = 0;
  if (all_nodes) {
    for (Node& node : segment.nodes) resized += take_words(node, segment, context.frame) ? 1 : 0;
  } else {
    for (Node* node : segment.movable) take_words(*node, segment, context.frame);
  }
  const std::byte* workspace = segment.has_library ? context.launcher.workspace() : nullptr;
  segment.library_changed |= std::exchange(segment.workspace, workspace) != workspace;
  if (!std::exchange(segment.library_changed, false)) return 2 * resized <= segment.nodes.size();
  segment.executable.reset();
  return false;
}

void Graph::catch_up(Segment& segment, const GraphContext& context) {
  for (Node* node : segment.outdated) {
    if (segment.executable) context.launcher.patch(segment.executable.get(), node->handle, *node->choice.launch);
    node->outdated = false;
  }
  segment.outdated.clear();
  if (segment.executable) return;
  segment.original = context.gpu.capture(context.capture_stream,
                                         [&] { launch_directly(segment, context, context.capture_stream, true); });
  segment.executable = context.gpu.instantiate(segment.original.get());
}

void Graph::launch_directly(Segment& segment, const GraphContext& context, CUstream stream, bool is_capture) {
  for (const Choice* previous = nullptr; Node& node : segment.nodes) {
    context.launcher.launch(node.choice, std::exchange(previous, &node.choice), stream);
    if (is_capture) node.handle = context.gpu.capture_state(stream).last_node;
  }
}

void Graph::launch(const GraphContext& context, CUstream stream) {
  for (Segment& segment : segments_) {
    if (segment.direct || !has_settled(segment, generation_ != context.frame.generation, context)) {
      launch_directly(segment, context, stream, false);
    } else {
      catch_up(segment, context);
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
  return entry;
}

// Sizes that come once share an entry. Those that come back earn their own, while there is room.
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
    alike->repeated = false;
    return *alike;
  }
  if (full) entries_.erase(std::ranges::min_element(entries_, {}, [](const auto& entry) { return entry->last_use; }));
  return *entries_.emplace_back(std::make_unique<Entry>(Entry{.graph = Graph(choices_), .repeated = seen_before}));
}

}  // namespace kiln::runtime::cuda
