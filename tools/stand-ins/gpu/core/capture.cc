// Stream capture, and the rules of CUDA's programming guide on what spoils one.
//
// A call that spoils a capture fails, and says why on stderr. Later calls on the capture's streams
// fail too, until end_capture.

#include <algorithm>
#include <cstdio>
#include <thread>

#include "calls.h"
#include "streams.h"

namespace stand_in {

enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };
enum CaptureStatus { NOT_CAPTURING, CAPTURING, SPOILED };

struct Capture {
  uint64_t id;
  CaptureMode mode;
  std::thread::id thread;
  Graph graph;
  // The stream on which it began, and those that have joined it by waiting for one of its events.
  std::vector<Stream*> streams;
  CaptureStatus status = CAPTURING;
  // For each wait by a fork: the stream of the event, and the fork.
  std::vector<std::pair<const Stream*, const Stream*>> waits;
};

// Those that have begun and not ended.
static auto& captures = *new std::vector<std::shared_ptr<Capture>>;
static thread_local CaptureMode thread_mode = GLOBAL;

static void mark_spoiled(Capture& capture, const char* why) {
  if (capture.status != CAPTURING) return;
  capture.status = SPOILED;
  fprintf(stderr, "stand-in: %s spoiled a capture: %s\n", entry_point, why);
}

void spoil(Capture& capture, Error error, const char* why) {
  mark_spoiled(capture, why);
  throw error;
}

// Fails the call if it conflicts with any capture, and spoils each one that it conflicts with.
template <class Conflicts>
static void require_none(Conflicts conflicts, Error otherwise, const char* why) {
  bool found = false;
  for (auto& capture : captures) {
    if (!conflicts(*capture)) continue;
    mark_spoiled(*capture, why);
    found = true;
  }
  require(!found, otherwise);
}

void require_unspoiled(const Capture& capture) {
  require(capture.status == CAPTURING, STREAM_CAPTURE_INVALIDATED);
}

void require_safe_for_captures() {
  auto forbids = [](const Capture& capture) {
    if (thread_mode == RELAXED || capture.mode == RELAXED) return false;
    return capture.thread == std::this_thread::get_id() ||
           (thread_mode == GLOBAL && capture.mode == GLOBAL);
  };
  require_none(forbids, STREAM_CAPTURE_UNSUPPORTED,
               "a thread allocated, freed, queried or waited outside the relaxed mode");
}

void require_no_capture(const Context& context) {
  require_none([&](const Capture& capture) { return capture.graph.context == &context; },
               STREAM_CAPTURE_UNSUPPORTED, "the host waited for its whole context");
}

static bool blocks_legacy_stream(const Capture& capture, const Context& context) {
  return std::any_of(capture.streams.begin(), capture.streams.end(), [&](Stream* stream) {
    return stream->blocking && stream->context == &context;
  });
}

void require_no_blocking_capture(const Context& context) {
  require_none([&](const Capture& capture) { return blocks_legacy_stream(capture, context); },
               STREAM_CAPTURE_IMPLICIT, "the legacy stream would wait for a captured stream");
}

void add_node(Stream& stream, std::function<void(Stream&)> replay) {
  auto& [capture, last] = stream.captured;
  require_unspoiled(*capture);
  capture->graph.nodes.push_back({&stream, last, std::move(replay)});
  last = {capture->graph.nodes.size() - 1};
}

// Whether `later` is `earlier`, or has waited for it through any chain of forks.
static bool follows(const Capture& capture, const Stream* later, const Stream* earlier) {
  return later == earlier || std::any_of(capture.waits.begin(), capture.waits.end(), [&](auto wait) {
           return wait.first == earlier && follows(capture, later, wait.second);
         });
}

static void require_sound_wait(Capture& capture, const Stream& stream, const Event& event) {
  if (event.has_had_nodes && event.captured.nodes.empty()) {
    spoil(capture, INVALID_VALUE, "the event would still have the nodes of an earlier capture");
  }
  std::pair wait{event.branch, &stream};
  auto& waits = capture.waits;
  if (&stream == capture.graph.origin || std::count(waits.begin(), waits.end(), wait)) return;
  if (follows(capture, event.branch, &stream)) {
    spoil(capture, NOT_SUPPORTED, "forks waited for each other, so its end would never return");
  }
  waits.push_back(wait);
}

void wait_in_capture(Stream& stream, const Event& event) {
  auto& [own, last] = stream.captured;
  auto& [other, nodes] = event.captured;
  if (own) require_unspoiled(*own);
  if (!other) {
    // An event that was never recorded stands for no work.
    if (!event.mark.queue) return;
    spoil(*own, STREAM_CAPTURE_ISOLATION, "it waited for an event that was recorded outside it");
  }
  if (other->status == NOT_CAPTURING) {
    if (own) mark_spoiled(*own, "it waited for an event of a capture that has ended");
    throw INVALID_VALUE;
  }
  require_unspoiled(*other);
  if (own && own != other) {
    for (auto& capture : {own, other}) mark_spoiled(*capture, "one capture waited for another");
    throw STREAM_CAPTURE_MERGE;
  }
  if (&stream == stream.context->legacy_stream.get()) {
    spoil(*other, STREAM_CAPTURE_IMPLICIT, "the legacy stream waited for one of its events");
  }
  // CUDA allows a graph to span devices. Nothing of Tenon's needs that.
  require(stream.context == other->graph.context, NOT_SUPPORTED);
  if (CAPTURED_WAITS_ARE_FRAGILE) require_sound_wait(*other, stream, event);
  if (!own) other->streams.push_back(&stream);
  own = other;
  last.insert(last.end(), nodes.begin(), nodes.end());
}

// Returns whether it was among the `captures`.
static bool unlist(const std::shared_ptr<Capture>& capture) {
  auto place = std::find(captures.begin(), captures.end(), capture);
  if (place == captures.end()) return false;
  captures.erase(place);
  return true;
}

static void end(std::shared_ptr<Capture> capture) {
  for (Stream* stream : capture->streams) stream->captured = {};
  capture->status = NOT_CAPTURING;
  unlist(capture);
}

void abandon_capture(Stream& stream) {
  auto capture = stream.captured.capture;
  auto& streams = capture->streams;
  if (&stream == capture->graph.origin) return end(capture);
  streams.erase(std::find(streams.begin(), streams.end(), &stream));
}

// Whether the stream on which the capture began has waited for every node.
static bool is_joined(const Graph& graph) {
  std::vector<bool> awaited(graph.nodes.size());
  for (size_t node : graph.origin->captured.nodes) awaited[node] = true;
  for (size_t node = graph.nodes.size(); node-- > 0;) {
    if (!awaited[node]) return false;
    for (size_t earlier : graph.nodes[node].dependencies) awaited[earlier] = true;
  }
  return true;
}

// Asking spoils nothing, not even on the legacy stream.
static const Capture* capture_of(const void* handle) {
  auto stream = stream_of(handle);
  if (stream == stream->context->legacy_stream) {
    for (auto& capture : captures) {
      require(!blocks_legacy_stream(*capture, *stream->context), STREAM_CAPTURE_IMPLICIT);
    }
  }
  return stream->captured.capture.get();
}

extern "C" {

int begin_capture(Stream* handle, unsigned mode) {
  return in_context([&](Context&) {
    static uint64_t captures_begun;
    auto stream = stream_of(handle);
    require(mode <= RELAXED);
    require(stream != stream->context->legacy_stream, STREAM_CAPTURE_UNSUPPORTED);
    if (auto old = stream->captured.capture; FAILED_CAPTURES_LINGER && old) {
      if (old->status == SPOILED && old->graph.origin == stream.get()) end(old);
    }
    require(!stream->captured.capture, ILLEGAL_STATE);
    Capture capture{++captures_begun, CaptureMode(mode), std::this_thread::get_id(),
                    {stream->context, stream.get()}, {stream.get()}};
    stream->captured = {captures.emplace_back(std::make_shared<Capture>(capture))};
  });
}

int end_capture(Stream* handle, Graph** graph) {
  return in_context([&](Context&) {
    auto stream = stream_of(handle);
    auto capture = stream->captured.capture;
    if (graph) *graph = nullptr;
    require(bool(capture), ILLEGAL_STATE);
    if (stream.get() != capture->graph.origin) {
      spoil(*capture, STREAM_CAPTURE_UNMATCHED, "it began on another stream");
    }
    bool spoiled = capture->status == SPOILED, joined = is_joined(capture->graph);
    require(unlist(capture), STREAM_CAPTURE_WRONG_THREAD);
    if (!FAILED_CAPTURES_LINGER || (joined && !spoiled)) end(capture);
    require(capture->mode == RELAXED || capture->thread == std::this_thread::get_id(),
            STREAM_CAPTURE_WRONG_THREAD);
    require(!spoiled, STREAM_CAPTURE_INVALIDATED);
    require(joined, STREAM_CAPTURE_UNJOINED);
    if (graph) *graph = add_graph(std::move(capture->graph));
  });
}

int capture_info(Stream* stream, int* status, uint64_t* id, Graph** graph,
                 const void** dependencies, size_t* count) {
  return in_context([&](Context&) {
    require(status);
    // Nothing here can edit a graph.
    require(!graph && !dependencies && !count, NOT_SUPPORTED);
    const Capture* capture = capture_of(stream);
    *status = capture ? capture->status : NOT_CAPTURING;
    if (id && *status == CAPTURING) *id = capture->id;
  });
}

int last_nodes(Stream* handle, const size_t** nodes, size_t* count) {
  return in_context([&](Context&) {
    auto& last = stream_of(handle)->captured.nodes;
    if (nodes) *nodes = last.data();
    if (count) *count = last.size();
  });
}

int follow_nodes(Stream* handle, const size_t* nodes, size_t count) {
  return in_context([&](Context&) {
    auto& [capture, last] = stream_of(handle)->captured;
    require(bool(capture), ILLEGAL_STATE);
    for (size_t index = 0; index < count; index++) {
      require(nodes[index] < capture->graph.nodes.size());
      if (!std::count(last.begin(), last.end(), nodes[index])) last.push_back(nodes[index]);
    }
  });
}

int capture_status(Stream* stream, int* status) {
  return capture_info(stream, status, nullptr, nullptr, nullptr, nullptr);
}

int exchange_capture_mode(unsigned* mode) {
  return locked([&] {
    require(mode && *mode <= RELAXED);
    *mode = std::exchange(thread_mode, CaptureMode(*mode));
  });
}

}  // extern "C"
}  // namespace stand_in
