// Streams, events and captures, as streams.cc, capture.cc and graphs.cc share them.

#pragma once

#include <vector>

#include "driver.h"

namespace stand_in {

// A hardware queue: a thread that does its work in order.
struct Queue {
  Context* context;
  bool closed = false;
  std::deque<Work> work;
  uint64_t queued = 0, done = 0;
  std::condition_variable_any has_work, has_advanced;
};

// A place in a queue.
struct Mark {
  std::shared_ptr<Queue> queue;
  uint64_t position = 0;

  bool passed() const { return !queue || queue->done >= position; }

  void await() const {
    while (!passed()) queue->has_advanced.wait(lock);
  }
};

struct Capture;

// A place in a capture: the nodes that the next one will depend on.
struct CapturedMark {
  std::shared_ptr<Capture> capture;
  std::vector<size_t> nodes;
};

struct Stream : std::enable_shared_from_this<Stream> {
  Context* context;
  // Whether it synchronises implicitly with the legacy stream.
  bool blocking;
  uint64_t id;
  std::shared_ptr<Queue> queue;
  // The end of its work, and of its capture if it is in one.
  Mark end;
  CapturedMark captured;

  Stream(Context&, bool blocking);
  Stream(const Stream&) = delete;
  ~Stream();

  void push(Work);
  void push_wait(Mark);
};

// At most one of the two marks is set, by the last recording.
struct Event {
  Context* context;
  Mark mark;
  CapturedMark captured;
  // The stream of the last recording that was not captured.
  std::weak_ptr<Stream> stream;
  // Whether that was a thread's default stream.
  bool is_of_a_thread = false;
  // The stream of the last recording, if that was captured.
  const Stream* branch = nullptr;
  // Whether any captured recording has come after a node.
  bool has_had_nodes = false;
};

struct Node {
  // The captured stream that it came from.
  const Stream* branch;
  std::vector<size_t> dependencies;
  // Queues it on a stream, at each launch of the graph.
  std::function<void(Stream&)> replay;
};

// Each node comes after its dependencies.
struct Graph {
  Context* context;
  const Stream* origin;
  std::vector<Node> nodes;
};

// ---- streams.cc

std::shared_ptr<Stream> stream_of(const void* handle);
// The same, for a call that queues or waits. It applies the rules of the legacy stream.
std::shared_ptr<Stream> use_stream(const void* handle);

// ---- capture.cc

void add_node(Stream&, std::function<void(Stream&)> replay);
// Waits for an event, where the stream is being captured or the event was.
void wait_in_capture(Stream&, const Event&);
// Fails the call, and spoils the capture unless it has ended.
[[noreturn]] void spoil(Capture&, Error, const char* why);
void require_unspoiled(const Capture&);
// Fails a use of the legacy stream while a stream that synchronises with it is being captured.
void require_no_blocking_capture(const Context&);
// Takes a stream that is being destroyed out of its capture.
void abandon_capture(Stream&);

// ---- graphs.cc

Graph* add_graph(Graph);

}  // namespace stand_in
