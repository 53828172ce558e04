// What the parts of the stand-in driver share.
//
// One lock guards all state. An entry point holds it except while it waits, and a stream holds it
// except while it works. Nothing is destroyed at exit, when streams may still be running.

#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "../thread.h"

namespace stand_in {

#define STAND_IN_ERRORS(X)               \
  X(INVALID_VALUE, 1)                    \
  X(OUT_OF_MEMORY, 2)                    \
  X(NOT_INITIALIZED, 3)                  \
  X(INVALID_DEVICE, 101)                 \
  X(INVALID_IMAGE, 200)                  \
  X(INVALID_CONTEXT, 201)                \
  X(NO_BINARY_FOR_GPU, 209)              \
  X(INVALID_HANDLE, 400)                 \
  X(NOT_FOUND, 500)                      \
  X(NOT_READY, 600)                      \
  X(CONTEXT_IS_DESTROYED, 709)           \
  X(HOST_MEMORY_ALREADY_REGISTERED, 712) \
  X(HOST_MEMORY_NOT_REGISTERED, 713)     \
  X(NOT_PERMITTED, 800)                  \
  X(NOT_SUPPORTED, 801)

// Thrown inside the driver, and returned from its entry points.
enum Error : int {
#define X(name, code) name = code,
  STAND_IN_ERRORS(X)
#undef X
};

inline void require(bool condition, Error otherwise = INVALID_VALUE) {
  if (!condition) throw otherwise;
}

// An H100's limits, but with far fewer multiprocessors and less memory.
constexpr int DEVICES = 2, MULTIPROCESSORS = 4, CAPABILITY = 90;
constexpr size_t MEMORY = size_t(4) << 30;
constexpr unsigned BLOCK_THREADS = 1024, MULTIPROCESSOR_THREADS = 2048, MULTIPROCESSOR_BLOCKS = 4;
constexpr unsigned DEFAULT_SHARED = 48 << 10, BLOCK_SHARED = 227 << 10;
constexpr unsigned MULTIPROCESSOR_SHARED = 228 << 10, RESERVED_SHARED = 1 << 10;

struct Stream;

struct Context {
  int device;
  int references = 0;
  size_t allocated = 0;
  // The sticky error: the first fault. It ends all work, and every later call returns it.
  std::atomic<int> error{0};
  std::shared_ptr<Stream> null_stream;

  void set_sticky_error(Fault, const std::string& why);
};

extern std::mutex& lock;
extern thread_local bool in_host_function;

// This thread's current context. Throws if there is none, or if it has a sticky error.
Context& context();
void require_initialized();

// Runs the body of an entry point.
template <class Body>
int locked(Body body) {
  if (in_host_function) return NOT_PERMITTED;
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
int in_context(Body body) {
  return locked([&] { body(context()); });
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

// Queues work, which will run without the lock, on a stream of the current context.
void enqueue(const void* stream, std::function<void()> work);
void synchronize(const void* stream);
// Waits for everything that has been queued, whether or not it succeeds.
void drain(Context&);

// ---- memory.cc

enum class Space { PAGEABLE, PINNED, DEVICE };

// Where `bytes` at `address` lie. They must not run off the end of an allocation.
Space space_of(const void* address, size_t bytes);
// The device that holds this address, or -1.
int device_of(const void* address);
// Whether something has been written just outside an allocation, short of its guard pages.
bool any_margin_written(const Context&);

}  // namespace stand_in
