// Streams, events and graphs. Work runs as soon as it is submitted, so there is never anything to wait for.
#include <cstring>
#include <deque>
#include <utility>

#include "simulator.h"
#include "support/containers.h"

using namespace kiln::simulator;

struct CUgraphNode_st {
  Operation operation;
  size_t position;
  cuuint64_t graph_id;
};

struct CUuserObject_st {
  std::shared_ptr<void> object;
};

struct CUgraph_st {
  cuuint64_t id;
  std::deque<CUgraphNode_st> nodes;
  std::vector<std::shared_ptr<void>> user_objects;
  CUgraphNode last = nullptr;
};

struct CUgraphExec_st {
  CUgraph_st graph;
};

struct CUstream_st {
  cuuint64_t id;
  std::unique_ptr<CUgraph_st> capture;
  CUstreamCaptureMode mode;
};

struct CUevent_st {};

namespace {

cuuint64_t next_id = 1;
int strict_captures = 0;
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUgraph capture_of(CUstream stream) { return stream != nullptr ? stream->capture.get() : nullptr; }

void perform(const Operation& operation) {
  std::visit(kiln::Overloaded{[](const Launch& launch) {
                                counts.programmatic_launches += launch.programmatic ? 1 : 0;
                                run(launch);
                              },
                              [](const Fill& fill) { std::memset(fill.address, fill.value, fill.bytes); }},
             operation);
}

}  // namespace

void kiln::simulator::submit(CUstream stream, Operation operation) {
  if (CUgraph graph = capture_of(stream)) {
    graph->last = &graph->nodes.emplace_back(CUgraphNode_st{std::move(operation), graph->nodes.size(), graph->id});
    return;
  }
  counts.direct_launches += std::holds_alternative<Launch>(operation) ? 1 : 0;
  perform(operation);
}

void kiln::simulator::require_no_capture(CUstream stream) {
  require(capture_of(stream) == nullptr, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing");
}

void kiln::simulator::require_relaxed_during_captures() {
  require(strict_captures == 0 || thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
          "a stream is capturing");
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return serve([&] { *stream = new CUstream_st{next_id++}; });
}
CUresult cuStreamDestroy(CUstream stream) {
  return serve([&] { delete stream; });
}
CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  *id = stream != nullptr ? stream->id : 0;
  return CUDA_SUCCESS;
}
CUresult cuStreamSynchronize(CUstream stream) {
  return serve([&] {
    require_no_capture(stream);
    require_relaxed_during_captures();
  });
}
CUresult cuStreamQuery(CUstream stream) { return cuStreamSynchronize(stream); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent /*event*/, unsigned /*flags*/) {
  return serve([&] {
    require_no_capture(stream);
    ++counts.stream_waits;
  });
}
CUresult cuCtxSynchronize() {
  return serve([] { require(strict_captures == 0, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a stream is capturing"); });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return serve([&] { *event = new CUevent_st; });
}
CUresult cuEventDestroy(CUevent event) {
  return serve([&] { delete event; });
}
CUresult cuEventRecord(CUevent /*event*/, CUstream stream) {
  return serve([&] { require_no_capture(stream); });
}
CUresult cuEventQuery(CUevent /*event*/) { return serve(require_relaxed_during_captures); }
CUresult cuEventSynchronize(CUevent event) { return cuEventQuery(event); }

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return serve([&] {
    require(stream != nullptr, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the default stream cannot capture");
    require_no_capture(stream);
    stream->capture = std::make_unique<CUgraph_st>(CUgraph_st{next_id++});
    stream->mode = mode;
    strict_captures += mode != CU_STREAM_CAPTURE_MODE_RELAXED ? 1 : 0;
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return serve([&] {
    require(capture_of(stream) != nullptr, CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    *graph = stream->capture.release();
    strict_captures -= stream->mode != CU_STREAM_CAPTURE_MODE_RELAXED ? 1 : 0;
  });
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                const CUgraphNode** last_nodes, const CUgraphEdgeData** /*edges*/, size_t* count) {
  *graph = capture_of(stream);
  *status = *graph != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  if (*graph != nullptr) {
    *id = (*graph)->id;
    *last_nodes = &(*graph)->last;
    *count = (*graph)->nodes.empty() ? 0 : 1;
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  return serve([&] { delete graph; });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
  return serve([&] {
    *executable = new CUgraphExec_st{*graph};
    ++counts.instantiations;
    ++counts.live_graphs;
  });
}
CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return serve([&] {
    delete executable;
    --counts.live_graphs;
  });
}
CUresult cuGraphUpload(CUgraphExec /*executable*/, CUstream stream) {
  return serve([&] { require_no_capture(stream); });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return serve([&] {
    require_no_capture(stream);
    ++counts.graph_launches;
    for (const auto& node : executable->graph.nodes) perform(node.operation);
  });
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* to) {
  return serve([&] {
    require(
        node != nullptr && node->graph_id == executable->graph.id && std::holds_alternative<Launch>(node->operation),
        CUDA_ERROR_INVALID_VALUE, "not a kernel of the graph that was instantiated");
    auto& launch = std::get<Launch>(executable->graph.nodes[node->position].operation);
    launch = Launch(*to, launch.programmatic);
    ++counts.patches;
  });
}

CUresult cuUserObjectCreate(CUuserObject* made, void* object, CUhostFn destroy, unsigned /*references*/,
                            unsigned /*flags*/) {
  return serve([&] { *made = new CUuserObject_st{{object, destroy}}; });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned /*references*/, unsigned flags) {
  return serve([&] {
    require(flags == CU_GRAPH_USER_OBJECT_MOVE, CUDA_ERROR_NOT_SUPPORTED, "only a move is simulated");
    graph->user_objects.push_back(object->object);
    delete object;
  });
}
