// Streams and events. Each stream is a thread, so its work overlaps the host's and other streams'.

#include <thread>
#include <vector>

#include "driver.h"

namespace stand_in {

struct Stream {
  Context* context;
  // Whether it synchronises implicitly with the null stream.
  bool blocking;
  bool destroyed = false;
  std::deque<std::function<void()>> queue;
  uint64_t queued = 0, done = 0;
  std::condition_variable_any has_work, has_advanced;
};

// A place in a stream.
struct Mark {
  std::shared_ptr<Stream> stream;
  uint64_t position = 0;

  bool passed() const { return !stream || stream->done >= position; }

  void await() const {
    while (!passed()) stream->has_advanced.wait(lock);
  }
};

struct Event {
  Context* context;
  Mark mark;
};

static auto& streams = *new Handles<Stream>;
static auto& events = *new Handles<Event>;

static void serve(std::shared_ptr<Stream> stream) {
  std::unique_lock guard(lock);
  while (true) {
    stream->has_work.wait(lock, [&] { return !stream->queue.empty() || stream->destroyed; });
    if (stream->queue.empty()) break;
    auto work = std::move(stream->queue.front());
    stream->queue.pop_front();
    guard.unlock();
    if (!stream->context->error) work();
    guard.lock();
    stream->done++;
    stream->has_advanced.notify_all();
  }
  streams.live.erase(stream.get());
}

static std::shared_ptr<Stream> start_stream(Context& context, bool blocking) {
  std::shared_ptr<Stream> stream(new Stream{&context, blocking});
  streams.add(stream);
  std::thread(serve, stream).detach();
  return stream;
}

static std::shared_ptr<Stream> stream_of(const void* handle) {
  // 0, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD.
  if (uintptr_t(handle) <= 2) {
    auto& null = context().null_stream;
    return null ? null : null = start_stream(context(), false);
  }
  auto stream = streams.at(handle);
  require(!stream->destroyed, INVALID_HANDLE);
  return stream;
}

static Mark end_of(const std::shared_ptr<Stream>& stream) { return {stream, stream->queued}; }

static void push(Stream& stream, std::function<void()> work) {
  stream.queue.push_back(std::move(work));
  stream.queued++;
  stream.has_work.notify_one();
}

static void push_wait(Stream& stream, Mark mark) {
  if (mark.passed()) return;
  push(stream, [mark] {
    std::lock_guard guard(lock);
    mark.await();
  });
}

// The null stream waits for its context's blocking streams, and they for it.
static std::shared_ptr<Stream> with_implicit_sync(const void* handle) {
  auto stream = stream_of(handle), null = stream->context->null_stream;
  if (stream->blocking && null) push_wait(*stream, end_of(null));
  if (stream == null) {
    for (auto& [_, other] : streams.live) {
      if (other->blocking && other->context == null->context) push_wait(*null, end_of(other));
    }
  }
  return stream;
}

void enqueue(const void* handle, std::function<void()> work) {
  auto stream = with_implicit_sync(handle);
  require(stream->context == &context(), INVALID_HANDLE);
  push(*stream, std::move(work));
}

static void report(const Context& context) {
  if (int error = context.error) throw Error(error);
}

void synchronize(const void* handle) {
  auto stream = with_implicit_sync(handle);
  end_of(stream).await();
  report(*stream->context);
}

void drain(Context& context) {
  std::vector<Mark> ends;
  for (auto& [_, stream] : streams.live) {
    if (stream->context == &context) ends.push_back(end_of(stream));
  }
  for (auto& end : ends) end.await();
}

extern "C" {

int cuStreamCreate(Stream** stream, unsigned flags) {
  return in_context([&](Context& context) {
    require(flags <= 1);
    *stream = start_stream(context, flags == 0).get();
  });
}

int cuStreamCreateWithPriority(Stream** stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}

int cuStreamDestroy_v2(Stream* handle) {
  return locked([&] {
    require(!streams.at(handle)->destroyed, INVALID_HANDLE);
    handle->destroyed = true;
    handle->has_work.notify_one();
  });
}

int cuStreamGetCtx(Stream* stream, Context** context) {
  return locked([&] { *context = stream_of(stream)->context; });
}

int cuStreamQuery(Stream* stream) {
  return in_context([&](Context&) {
    require(end_of(with_implicit_sync(stream)).passed(), NOT_READY);
  });
}

int cuStreamSynchronize(Stream* stream) {
  return in_context([&](Context&) { synchronize(stream); });
}

int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  return in_context([&](Context&) {
    push_wait(*with_implicit_sync(stream), events.at(event)->mark);
  });
}

int cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* argument) {
  return in_context([&](Context&) {
    enqueue(stream, [=] {
      in_host_function = true;
      function(argument);
      in_host_function = false;
    });
  });
}

int cuEventCreate(Event** event, unsigned flags) {
  constexpr unsigned DISABLE_TIMING = 2;
  return in_context([&](Context& context) {
    // An emulator's times say nothing about a GPU's, so it offers none that could be reported.
    require(flags & DISABLE_TIMING, NOT_SUPPORTED);
    *event = events.add(std::make_shared<Event>(Event{&context}));
  });
}

int cuEventDestroy_v2(Event* event) {
  return locked([&] { require(events.live.erase(event), INVALID_HANDLE); });
}

int cuEventRecord(Event* event, Stream* stream) {
  return in_context([&](Context& context) {
    require(events.at(event)->context == &context, INVALID_HANDLE);
    enqueue(stream, [] {});
    event->mark = end_of(stream_of(stream));
  });
}

int cuEventQuery(Event* event) {
  return in_context([&](Context&) {
    bool passed = events.at(event)->mark.passed();
    report(*event->context);
    require(passed, NOT_READY);
  });
}

int cuEventSynchronize(Event* handle) {
  return in_context([&](Context&) {
    Event event = *events.at(handle);
    event.mark.await();
    report(*event.context);
  });
}

}  // extern "C"
}  // namespace stand_in
