// Graphs. A launch queues their nodes again, with the parameters that they had at the capture. The
// branches of a graph run on streams of their own, so only its edges order them.

#include "calls.h"
#include "streams.h"

namespace stand_in {

struct Executable {
  Graph graph;
  // A stream for each captured one but the origin, whose place the launch's stream takes.
  std::map<const Stream*, std::unique_ptr<Stream>> branches;
  // Its launches never overlap, whatever streams they are on.
  Mark last_launch;

  void launch(Stream& stream) {
    stream.push_wait(last_launch);
    for (auto& [_, branch] : branches) branch->push_wait(stream.end);
    std::vector<Mark> ends;
    for (Node& node : graph.nodes) {
      Stream& branch = node.branch == graph.origin ? stream : *branches[node.branch];
      for (size_t earlier : node.dependencies) {
        if (graph.nodes[earlier].branch != node.branch) branch.push_wait(ends[earlier]);
      }
      node.replay(branch);
      ends.push_back(branch.end);
    }
    for (auto& [_, branch] : branches) stream.push_wait(branch->end);
    last_launch = stream.end;
  }
};

static auto& graphs = *new Handles<Graph>;
static auto& executables = *new Handles<Executable>;

Graph* add_graph(Graph graph) { return graphs.add(std::make_shared<Graph>(std::move(graph))); }

extern "C" {

int instantiate_graph(Executable** handle, Graph* graph, unsigned long long flags) {
  constexpr unsigned AUTO_FREE_ON_LAUNCH = 1, USE_NODE_PRIORITY = 8;
  return in_context([&](Context&) {
    require(graphs.live.count(graph) && !(flags & ~(AUTO_FREE_ON_LAUNCH | USE_NODE_PRIORITY)));
    auto executable = std::make_shared<Executable>(Executable{*graph});
    for (Node& node : graph->nodes) {
      if (node.branch == graph->origin || executable->branches.count(node.branch)) continue;
      executable->branches[node.branch] = std::make_unique<Stream>(*graph->context, false);
    }
    *handle = executables.add(executable);
  });
}

int launch_graph(Executable* executable, Stream* handle) {
  return in_context([&](Context&) {
    require(executables.live.count(executable));
    auto stream = use_stream(handle);
    if (auto capture = stream->captured.capture) {
      spoil(*capture, STREAM_CAPTURE_UNSUPPORTED, "a graph was launched into it");
    }
    require(stream->context == executable->graph.context);
    count(GRAPH_LAUNCHES);
    executable->launch(*stream);
  });
}

int destroy_graph(Graph* graph) {
  return locked([&] { require(graphs.live.erase(graph)); });
}

// Launches that are under way run to their end.
int destroy_executable(Executable* executable) {
  return locked([&] { require(executables.live.erase(executable)); });
}

}  // extern "C"
}  // namespace stand_in
