// Streams and events. Each stream has a queue of its own, so its work overlaps the host's and other
// streams'. With STAND_IN_ONE_QUEUE, all the streams of a context share one.

#include "streams.h"

#include <set>
#include <thread>

#include "calls.h"

namespace stand_in {

constexpr uintptr_t LEGACY = 1, PER_THREAD = 2;

static const bool has_one_queue = getenv("STAND_IN_ONE_QUEUE");

// Every stream and queue, including those that have no handle.
static auto& all_streams = *new std::set<Stream*>;
static auto& queues = *new std::set<std::shared_ptr<Queue>>;
static auto& streams = *new Handles<Stream>;
static auto& events = *new Handles<Event>;

static void serve(std::shared_ptr<Queue> queue) {
  std::unique_lock guard(lock);
  while (true) {
    queue->has_work.wait(lock, [&] { return !queue->work.empty() || queue->closed; });
    if (queue->work.empty()) break;
    Work work = std::move(queue->work.front());
    queue->work.pop_front();
    guard.unlock();
    if (!queue->context->error) work();
    guard.lock();
    queue->done++;
    queue->has_advanced.notify_all();
  }
  queues.erase(queue);
}

static std::shared_ptr<Queue> queue_for(Context& context) {
  for (auto& queue : queues) {
    if (has_one_queue && queue->context == &context) return queue;
  }
  std::shared_ptr<Queue> queue(new Queue{&context});
  queues.insert(queue);
  std::thread(serve, queue).detach();
  return queue;
}

Stream::Stream(Context& context, bool blocking)
    : context(&context), blocking(blocking), queue(queue_for(context)) {
  static uint64_t streams_made;
  id = ++streams_made;
  all_streams.insert(this);
}

Stream::~Stream() {
  if (captured.capture) abandon_capture(*this);
  if (blocking) context->legacy_stream->push_wait(end);
  all_streams.erase(this);
  queue->closed = !has_one_queue;
  queue->has_work.notify_one();
}

void Stream::push(Work work) {
  queue->work.push_back(std::move(work));
  end = {queue, ++queue->queued};
  queue->has_work.notify_one();
}

void Stream::push_wait(Mark mark) {
  if (mark.passed()) return;
  push([mark] {
    std::lock_guard guard(lock);
    mark.await();
  });
}

static std::shared_ptr<Stream> legacy_stream(Context& context) {
  if (!context.legacy_stream) context.legacy_stream = std::make_shared<Stream>(context, false);
  return context.legacy_stream;
}

static std::shared_ptr<Stream> new_stream(Context& context, bool blocking) {
  if (blocking) legacy_stream(context);
  return std::make_shared<Stream>(context, blocking);
}

static std::shared_ptr<Stream> per_thread_stream(Context& context) {
  struct OfThread {
    std::shared_ptr<Stream> streams[DEVICES];

    ~OfThread() {
      std::lock_guard guard(lock);
      for (auto& stream : streams) stream.reset();
    }
  };
  static thread_local OfThread own;
  auto& stream = own.streams[context.device];
  return stream ? stream : stream = new_stream(context, true);
}

std::shared_ptr<Stream> stream_of(const void* handle) {
  if (uintptr_t(handle) <= LEGACY) return legacy_stream(context());
  return uintptr_t(handle) == PER_THREAD ? per_thread_stream(context()) : streams.at(handle);
}

// The legacy stream waits for its context's blocking streams, and they for it.
std::shared_ptr<Stream> use_stream(const void* handle) {
  auto stream = stream_of(handle), legacy = stream->context->legacy_stream;
  if (stream->blocking && !stream->captured.capture) stream->push_wait(legacy->end);
  if (stream == legacy) {
    require_no_blocking_capture(*legacy->context);
    for (Stream* other : all_streams) {
      if (other->blocking && other->context == legacy->context) legacy->push_wait(other->end);
    }
  }
  return stream;
}

bool is_captured(const void* handle) { return bool(stream_of(handle)->captured.capture); }

// Does this to the stream now or, during a capture, at each launch of the graph.
static void submit(Stream& stream, std::function<void(Stream&)> action) {
  stream.captured.capture ? add_node(stream, std::move(action)) : action(stream);
}

void enqueue(const void* handle, Work work) {
  auto stream = use_stream(handle);
  require(stream->context == &context(), INVALID_HANDLE);
  submit(*stream, [work = std::move(work)](Stream& stream) { stream.push(work); });
}

// Fails unless the host may query or wait for this stream or event.
template <class StreamOrEvent>
static void require_observable(const StreamOrEvent& object, Error otherwise) {
  if (auto capture = object.captured.capture) {
    spoil(*capture, otherwise, "the host asked after work that is only being captured");
  }
  require_safe_for_captures();
}

static void require_observable(const Event& event) {
  auto stream = event.stream.lock();
  if (EVENTS_FOLLOW_THEIR_STREAMS && stream && stream->captured.capture) {
    spoil(*stream->captured.capture, CAPTURED_EVENT,
          "the host asked after an event whose stream has begun a capture since");
  }
  // HIP would read the stream that it has freed.
  require(!EVENTS_FOLLOW_THEIR_STREAMS || stream || !event.is_of_a_thread, CONTEXT_IS_DESTROYED);
  require_observable(event, CAPTURED_EVENT);
}

static void report(const Context& context) {
  if (int error = context.error) throw Error(error);
}

static void synchronize(Mark mark, const Context& context) {
  count(SYNCHRONIZATIONS);
  mark.await();
  report(context);
}

static void query(const Mark& mark, const Context& context) {
  count(QUERIES);
  report(context);
  require(mark.passed(), NOT_READY);
}

void synchronize(const void* handle) {
  auto stream = use_stream(handle);
  require_observable(*stream, STREAM_CAPTURE_UNSUPPORTED);
  synchronize(stream->end, *stream->context);
}

void drain(Context& context) {
  std::vector<Mark> ends;
  for (auto& queue : queues) {
    if (queue->context == &context) ends.push_back({queue, queue->queued});
  }
  for (auto& end : ends) end.await();
}

extern "C" {

int create_stream(Stream** stream, unsigned flags) {
  return in_context([&](Context& context) {
    require(flags <= 1);
    *stream = streams.add(new_stream(context, flags == 0));
  });
}

int destroy_stream(Stream* stream) {
  return locked([&] { require(streams.live.erase(stream), INVALID_HANDLE); });
}

int stream_context(Stream* stream, Context** context) {
  return locked([&] { *context = stream_of(stream)->context; });
}

int stream_id(Stream* stream, uint64_t* id) {
  return locked([&] { *id = stream_of(stream)->id; });
}

int query_stream(Stream* handle) {
  return in_context([&](Context&) {
    auto stream = use_stream(handle);
    require_observable(*stream, STREAM_CAPTURE_UNSUPPORTED);
    query(stream->end, *stream->context);
  });
}

int synchronize_stream(Stream* stream) {
  return in_context([&](Context&) { synchronize(stream); });
}

int wait_for_event(Stream* stream_handle, Event* event_handle, unsigned flags) {
  constexpr unsigned EXTERNAL = 1;
  return in_context([&](Context&) {
    auto event = events.at(event_handle);
    auto stream = use_stream(stream_handle);
    require(flags <= EXTERNAL);
    require(flags == 0 || stream->captured.capture, ILLEGAL_STATE);
    if (flags == 0 && (stream->captured.capture || event->captured.capture)) {
      return wait_in_capture(*stream, *event);
    }
    if (auto recorder = event->stream.lock(); EVENTS_FOLLOW_THEIR_STREAMS && recorder) {
      require(!recorder->captured.capture, STREAM_CAPTURE_ISOLATION);
    }
    submit(*stream, [event](Stream& stream) { stream.push_wait(event->mark); });
  });
}

int launch_host_function(Stream* stream, void (*function)(void*), void* argument) {
  return in_context([&](Context&) {
    enqueue(stream, [=] {
      in_host_function = true;
      function(argument);
      in_host_function = false;
    });
  });
}

int create_event(Event** event, unsigned flags) {
  constexpr unsigned DISABLE_TIMING = 2;
  return in_context([&](Context& context) {
    // An emulator's times say nothing about a GPU's, so it offers none that could be reported.
    require(flags & DISABLE_TIMING, NOT_SUPPORTED);
    *event = events.add(std::make_shared<Event>(Event{&context}));
  });
}

int destroy_event(Event* event) {
  return locked([&] { require(events.live.erase(event), INVALID_HANDLE); });
}

int record_event_with_flags(Event* event_handle, Stream* stream_handle, unsigned flags) {
  constexpr unsigned EXTERNAL = 1;
  return in_context([&](Context&) {
    auto event = events.at(event_handle);
    auto stream = use_stream(stream_handle);
    require(event->context == stream->context, INVALID_HANDLE);
    require(flags <= EXTERNAL);
    require(flags == 0 || stream->captured.capture, ILLEGAL_STATE);
    if (flags == 0 && stream->captured.capture) {
      require_unspoiled(*stream->captured.capture);
      bool has_had_nodes = event->has_had_nodes || !stream->captured.nodes.empty();
      *event = {event->context, {}, stream->captured, {}, false, stream.get(), has_had_nodes};
      return;
    }
    bool is_of_a_thread = uintptr_t(stream_handle) == PER_THREAD;
    submit(*stream, [event, is_of_a_thread](Stream& stream) {
      stream.push([] {});
      *event = {event->context, stream.end, {}, stream.weak_from_this(), is_of_a_thread,
                nullptr, event->has_had_nodes};
    });
  });
}

int record_event(Event* event, Stream* stream) { return record_event_with_flags(event, stream, 0); }

int query_event(Event* event) {
  return locked([&] {
    require_observable(*events.at(event));
    query(event->mark, *event->context);
  });
}

int synchronize_event(Event* event) {
  return locked([&] {
    require_observable(*events.at(event));
    synchronize(event->mark, *event->context);
  });
}

}  // extern "C"
}  // namespace stand_in
