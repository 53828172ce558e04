// What the parts of the stand-in driver share. It is built once for CUDA and once for HIP.
//
// One lock guards all state. An entry point holds it except while it waits, and a stream holds it
// except while it works. Nothing is destroyed at exit, when streams may still be running.

#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "../thread.h"
// The limits of the GPU, from the folder of the vendor for which this is built.
#include "model.h"

namespace stand_in {

#define STAND_IN_ERRORS(X)               \
  X(INVALID_VALUE, 1)                    \
  X(OUT_OF_MEMORY, 2)                    \
  X(NOT_INITIALIZED, 3)                  \
  X(NO_DEVICE, 100)                      \
  X(INVALID_DEVICE, 101)                 \
  X(INVALID_IMAGE, 200)                  \
  X(INVALID_CONTEXT, 201)                \
  X(NO_BINARY_FOR_GPU, 209)              \
  X(INVALID_HANDLE, 400)                 \
  X(ILLEGAL_STATE, 401)                  \
  X(NOT_FOUND, 500)                      \
  X(NOT_READY, 600)                      \
  X(PEER_ACCESS_ALREADY_ENABLED, 704)    \
  X(CONTEXT_IS_DESTROYED, 709)           \
  X(HOST_MEMORY_ALREADY_REGISTERED, 712) \
  X(HOST_MEMORY_NOT_REGISTERED, 713)     \
  X(NOT_PERMITTED, 800)                  \
  X(NOT_SUPPORTED, 801)                  \
  X(STREAM_CAPTURE_UNSUPPORTED, 900)     \
  X(STREAM_CAPTURE_INVALIDATED, 901)     \
  X(STREAM_CAPTURE_MERGE, 902)           \
  X(STREAM_CAPTURE_UNMATCHED, 903)       \
  X(STREAM_CAPTURE_UNJOINED, 904)        \
  X(STREAM_CAPTURE_ISOLATION, 905)       \
  X(STREAM_CAPTURE_IMPLICIT, 906)        \
  X(CAPTURED_EVENT, 907)                 \
  X(STREAM_CAPTURE_WRONG_THREAD, 908)

// Thrown inside the driver, and returned from its entry points.
enum Error : int {
#define X(name, code) name = code,
  STAND_IN_ERRORS(X)
#undef X
};

inline void require(bool condition, Error otherwise = INVALID_VALUE) {
  if (!condition) throw otherwise;
}

// Far fewer multiprocessors and less memory than a real GPU has.
constexpr int DEVICES = 2, MULTIPROCESSORS = 4;
inline const size_t MEMORY = size_t(getenv("STAND_IN_MIB") ? atoi(getenv("STAND_IN_MIB")) : 4096) << 20;
constexpr unsigned BLOCK_THREADS = 1024, MULTIPROCESSOR_THREADS = 2048, MULTIPROCESSOR_BLOCKS = 4;

// Whether a variable such as CUDA_VISIBLE_DEVICES hides every device. No other value has an effect.
inline bool hides_devices(const char* variable) {
  return getenv(variable) && getenv(variable) == std::string("-1");
}

struct Stream;

struct Context {
  int device;
  int references = 0;
  size_t allocated = 0;
  // The sticky error: the first fault. It ends all work, and every later call returns it.
  std::atomic<int> error{0};
  std::shared_ptr<Stream> legacy_stream;
  // The devices whose memory it has been given access to.
  bool has_access_to[DEVICES] = {};

  void set_sticky_error(Fault, const std::string& why);
};

extern std::mutex& lock;
extern thread_local bool in_host_function;
// The name of the call in calls.h that this thread made last, for messages.
extern thread_local const char* entry_point;

// counters.cc has their names, and gpu-kernels/tests/stand_in/mod.rs says what each one counts.
enum Counter {
  CALLS,
  LAUNCHES,
  GRAPH_LAUNCHES,
  SYNCHRONIZATIONS,
  QUERIES,
  ALLOCATIONS,
  FREES,
  COPIES,
  FILLS,
  MODULE_LOADS,
  COUNTERS,
};

void count(Counter);
// Notes the size of a grid that this thread has launched.
void note_grid(unsigned blocks);

// This thread's current context. Throws if there is none, or if it has a sticky error.
Context& context();
Context& context_of(int device);
void require_initialized();
// HIP has no contexts. It starts at its first call, and each thread starts on device 0.
void bind_default_device();
// Waits as a free does: for the context's work, and for that of the devices with which it has peer
// access, in either direction.
void drain_with_peers(Context&);

// Runs the body of an entry point.
template <class Body>
int locked(Body body, const char* name = __builtin_FUNCTION()) {
  if (in_host_function) return NOT_PERMITTED;
  entry_point = name;
  count(CALLS);
  std::lock_guard guard(lock);
  try {
    require_initialized();
    body();
    return 0;
  } catch (Error error) {
    return error;
  }
}

// The same, for one that needs a current context.
template <class Body>
int in_context(Body body, const char* name = __builtin_FUNCTION()) {
  return locked([&] { body(context()); }, name);
}

// The same, for one that names a device.
template <class Body>
int on_device(int device, Body body, const char* name = __builtin_FUNCTION()) {
  return locked([&] { body(context_of(device)); }, name);
}

// The live objects of one type, by the handles that callers have for them.
template <class T>
struct Handles {
  std::map<const void*, std::shared_ptr<T>> live;

  T* add(std::shared_ptr<T> object) { return (live[object.get()] = object).get(); }

  std::shared_ptr<T> at(const void* handle) const {
    auto found = live.find(handle);
    require(found != live.end(), INVALID_HANDLE);
    return found->second;
  }
};

// ---- streams.cc

using Work = std::function<void()>;

// Queues work, which will run without the lock, on a stream of the current context. If the stream
// is being captured, the work runs at each launch of the graph instead.
void enqueue(const void* stream, Work);
bool is_captured(const void* stream);
void synchronize(const void* stream);
// Waits for everything that has been queued, whether or not it succeeds.
void drain(Context&);

// ---- capture.cc

// Begins each of CUDA's "potentially unsafe" calls. It fails if the modes of this thread and of some
// capture forbid those, and spoils that capture.
void require_safe_for_captures();
// Begins a wait for a whole context, which no mode allows while one of its streams is captured.
void require_no_capture(const Context&);

// ---- memory.cc

enum class Space { PAGEABLE, PINNED, DEVICE };

// Where `bytes` at `address` lie. They must not run off the end of an allocation.
Space space_of(const void* address, size_t bytes);
// The device that holds this address, or -1.
int device_of(const void* address);

struct Extent {
  const char* start;
  size_t bytes;

  bool contains(const void* address) const { return uintptr_t(address) - uintptr_t(start) < bytes; }
};

// Some bytes around `address` in which this GPU's kernels may exchange flags with others. There are
// none in cached device memory that a card, another process or another GPU uses too.
Extent coherent_extent(const void* address, const Context&);
// Whether something has been written just outside an allocation, short of its guard pages.
bool any_margin_written(const Context&);

}  // namespace stand_in
