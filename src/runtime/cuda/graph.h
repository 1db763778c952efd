// A list of launches as CUDA graphs, which follow the frame's sizes and addresses.
//
// Patching a node costs about as much as launching it, and the GPU idles meanwhile. So a call that differs much from
// the one before is launched directly, and the graph catches up once calls settle. Graphs are never updated as a whole:
// cuGraphExecUpdate does not carry over the cluster shapes of the libraries' kernels.
#pragma once

#include "runtime/cuda/launcher.h"

namespace kiln::runtime::cuda {

// What graphs are made with and for.
struct GraphContext {
  const Gpu& gpu;
  Launcher& launcher;
  const Frame& frame;
  CUstream capture_stream;
};

class Graph {
 public:
  explicit Graph(const std::vector<Choice>& choices);

  bool has_launches_of(const std::vector<Choice>& choices) const;
  // Takes the same launches for other sizes.
  void retarget(const std::vector<Choice>& choices);
  // Brings the graph up to date with the frame, and launches it. After a failure it must not be used again.
  void launch(const GraphContext& context, CUstream stream);

 private:
  struct Node {
    Choice choice;
    std::vector<int64_t> words;  // Those of the last call.
    bool outdated = false;       // The graph holds other words.
    CUgraphNode handle = nullptr;
  };
  // A library's nodes cannot be patched, so a call on addresses that keep changing is a direct segment of its own.
  struct Segment {
    bool direct = false;
    std::vector<Node> nodes;
    std::vector<Node*> movable;  // Those that use an input or output.
    std::vector<Node*> outdated;
    bool has_library = false;
    bool library_changed = false;  // Since the last call.
    const std::byte* workspace = nullptr;
    Owned<CUgraph> original;  // The executable knows its nodes by their handles in here.
    Owned<CUgraphExec> executable;
  };

  static bool take_words(Node& node, Segment& segment, const Frame& frame);
  static bool has_settled(Segment& segment, bool all_nodes, const GraphContext& context);
  static void catch_up(Segment& segment, const GraphContext& context);
  static void launch_directly(Segment& segment, const GraphContext& context, CUstream stream, bool is_capture);

  std::vector<const Launch*> launches_;
  std::vector<Segment> segments_;
  uint64_t generation_ = 0;  // The frame's, at the last launch.
};

// The graphs of one sequence, by sizes.
class GraphCache {
 public:
  void launch(const Sequence& sequence, const GraphContext& context, CUstream stream);

 private:
  struct Entry {
    Graph graph;
    std::vector<int64_t> sizes;
    uint64_t hash = 0;
    uint64_t last_use = 0;
    bool repeated = false;  // Its sizes have come more than once.
  };

  Entry& find(const Sequence& sequence, const GraphContext& context);
  Entry& make_room(bool seen_before);

  std::vector<std::unique_ptr<Entry>> entries_;
  Entry* current_ = nullptr;
  uint64_t generation_ = 0;  // The frame's, when `current_` was found.
  uint64_t clock_ = 0;
  std::array<uint64_t, 64> recent_hashes_{};
  std::vector<int64_t> sizes_;
  std::vector<Choice> choices_;
};

}  // namespace kiln::runtime::cuda
