// Devices and their primary contexts.

#include <sys/resource.h>

#include <cstdio>
#include <cstring>
#include <vector>

#include "calls.h"

namespace stand_in {

std::mutex& lock = *new std::mutex;
thread_local bool in_host_function;
thread_local const char* entry_point;

static Context* const contexts = new Context[DEVICES]{{0}, {1}};
// The top of this thread's stack of contexts, and the rest of it.
static thread_local Context* bound;
static thread_local std::vector<Context*> pushed_down;
static std::atomic<bool> initialized;

static void start() {
  // Each allocation keeps a file open.
  rlimit files;
  if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  initialized = true;
}

void require_initialized() { require(initialized, NOT_INITIALIZED); }

Context& context() {
  require(bound, INVALID_CONTEXT);
  require(bound->references > 0, CONTEXT_IS_DESTROYED);
  if (int error = bound->error) throw Error(error);
  return *bound;
}

Context& context_of(int device) {
  require(device >= 0 && device < DEVICES, INVALID_DEVICE);
  return contexts[device];
}

void bind_default_device() {
  if (bound) return;
  std::lock_guard guard(lock);
  start();
  for (int device = 0; device < DEVICES; device++) contexts[device].references = 1;
  bound = contexts;
}

void drain_with_peers(Context& context) {
  for (Context* other = contexts; other < contexts + DEVICES; other++) {
    bool is_peer = context.has_access_to[other->device] || other->has_access_to[context.device];
    if (other == &context || is_peer) drain(*other);
  }
}

static void require_context(const Context* context) {
  require(context >= contexts && context < contexts + DEVICES, INVALID_CONTEXT);
}

void Context::set_sticky_error(Fault fault, const std::string& why) {
  int none = 0;
  if (error.compare_exchange_strong(none, fault)) fprintf(stderr, "stand-in: %s\n", why.c_str());
}

static void pop_context() {
  bound = pushed_down.empty() ? nullptr : pushed_down.back();
  if (bound) pushed_down.pop_back();
}

extern "C" {

int initialize(unsigned flags) {
  if (flags != 0) return INVALID_VALUE;
  start();
  return 0;
}

int count_devices(int* count) {
  return locked([&] { *count = DEVICES; });
}

int get_device(int* device, int ordinal) {
  return on_device(ordinal, [&](Context&) { *device = ordinal; });
}

int device_name(char* name, int bytes, int device) {
  return on_device(device, [&](Context&) { snprintf(name, bytes, "Tenon stand-in"); });
}

int device_pci_address(char* id, int bytes, int device) {
  return on_device(device, [&](Context&) { snprintf(id, bytes, "0000:%02x:00.0", device + 1); });
}

int device_uuid(char* uuid, int device) {
  return on_device(device, [&](Context&) {
    memcpy(uuid, "tenon stand-in ", 15);
    uuid[15] = '0' + device;
  });
}

int device_memory(size_t* bytes, int device) {
  return on_device(device, [&](Context&) { *bytes = MEMORY; });
}

int can_access_peer(int* can, int device, int peer) {
  return on_device(device, [&](Context&) { *can = device != peer; });
}

int enable_peer_access(Context* peer, unsigned flags) {
  return in_context([&](Context& context) {
    require_context(peer);
    require(peer != &context && flags == 0);
    require(!std::exchange(context.has_access_to[peer->device], true), PEER_ACCESS_ALREADY_ENABLED);
  });
}

int retain_context(Context** handle, int device) {
  return on_device(device, [&](Context& context) {
    context.references++;
    *handle = &context;
  });
}

int release_context(int device) {
  return on_device(device, [&](Context& context) {
    require(context.references > 0, INVALID_CONTEXT);
    if (context.references == 1) drain(context);
    if (--context.references == 0) context.error = 0;
  });
}

int context_state(int device, unsigned* flags, int* is_active) {
  return on_device(device, [&](Context& context) {
    *flags = 0;
    *is_active = context.references > 0;
  });
}

int set_context(Context* context) {
  return locked([&] {
    if (!context) return pop_context();
    require_context(context);
    bound = context;
  });
}

int set_device(int device) {
  return on_device(device, [&](Context& context) { bound = &context; });
}

int push_context(Context* context) {
  return locked([&] {
    require_context(context);
    if (bound) pushed_down.push_back(bound);
    bound = context;
  });
}

int take_context(Context** context) {
  return locked([&] {
    require(bound, INVALID_CONTEXT);
    if (context) *context = bound;
    pop_context();
  });
}

int get_context(Context** context) {
  return locked([&] { *context = bound; });
}

int current_device(int* device) {
  return in_context([&](Context& context) { *device = context.device; });
}

int synchronize_device() {
  return in_context([](Context& current) {
    require_no_capture(current);
    require_safe_for_captures();
    count(SYNCHRONIZATIONS);
    drain(current);
    context();
  });
}

}  // extern "C"
}  // namespace stand_in
