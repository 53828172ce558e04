// What g++'s `-fsanitize=thread` makes a kernel call: one function before each access to memory,
// and one in place of each atomic. They serve STAND_IN_DELAY_STORES, and no sanitizer is linked.

#include "delayed.h"

namespace stand_in {

static void before_load(const void* address, size_t bytes) {
  if (delayed) delayed->before_load(address, bytes);
}

static void before_store(const void* address, size_t bytes) {
  if (delayed) delayed->before_store(current->thread.x, address, bytes);
}

static void release_if_ordered(int order) {
  // The upper bits are hints.
  if (delayed && (order & 0xffff) >= __ATOMIC_RELEASE) delayed->release(current->thread.x);
}

static void before_atomic(const void* address, size_t bytes, int order = __ATOMIC_RELAXED) {
  release_if_ordered(order);
  if (delayed) delayed->before_atomic(address, bytes);
}

// PTX treats a volatile access as a relaxed one.
#define ACCESSES(bytes)                                                               \
  void __tsan_read##bytes(void* address) { before_load(address, bytes); }             \
  void __tsan_write##bytes(void* address) { before_store(address, bytes); }           \
  void __tsan_volatile_read##bytes(void* address) { before_atomic(address, bytes); }  \
  void __tsan_volatile_write##bytes(void* address) { before_atomic(address, bytes); }

#define UPDATE(bits, T, name, builtin)                        \
  T __tsan_atomic##bits##_##name(T* to, T value, int order) { \
    before_atomic(to, sizeof(T), order);                      \
    return builtin(to, value, __ATOMIC_SEQ_CST);              \
  }

#define ATOMICS(bits, T)                                                                         \
  T __tsan_atomic##bits##_load(const T* from, int) {                                             \
    before_atomic(from, sizeof(T));                                                              \
    return __atomic_load_n(from, __ATOMIC_ACQUIRE);                                              \
  }                                                                                              \
  void __tsan_atomic##bits##_store(T* to, T value, int order) {                                  \
    before_atomic(to, sizeof(T), order);                                                         \
    __atomic_store_n(to, value, __ATOMIC_RELEASE);                                               \
  }                                                                                              \
  bool __tsan_atomic##bits##_compare_exchange_strong(T* to, T* expected, T value, int order,     \
                                                     int) {                                      \
    before_atomic(to, sizeof(T), order);                                                         \
    return __atomic_compare_exchange_n(to, expected, value, false, __ATOMIC_SEQ_CST,             \
                                       __ATOMIC_SEQ_CST);                                        \
  }                                                                                              \
  UPDATE(bits, T, exchange, __atomic_exchange_n)                                                 \
  UPDATE(bits, T, fetch_add, __atomic_fetch_add)                                                 \
  UPDATE(bits, T, fetch_sub, __atomic_fetch_sub)                                                 \
  UPDATE(bits, T, fetch_and, __atomic_fetch_and)                                                 \
  UPDATE(bits, T, fetch_or, __atomic_fetch_or)                                                   \
  UPDATE(bits, T, fetch_xor, __atomic_fetch_xor)

extern "C" {

void __tsan_init() {}

ACCESSES(1)
ACCESSES(2)
ACCESSES(4)
ACCESSES(8)
ACCESSES(16)
void __tsan_read_range(void* address, size_t bytes) { before_load(address, bytes); }
void __tsan_write_range(void* address, size_t bytes) { before_store(address, bytes); }

ATOMICS(32, uint32_t)
ATOMICS(64, uint64_t)

void __tsan_atomic_thread_fence(int order) {
  release_if_ordered(order);
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

}  // extern "C"

#undef ACCESSES
#undef UPDATE
#undef ATOMICS

}  // namespace stand_in
