// What ptx.cuh and amdgcn.cuh have in common. Each defines `WARP`, `Lanes` and `IS_AMD` before
// it includes this.
//
// STAND_IN_DELAY_STORES needs nothing from this file but that each atomic has the real one's order, and
// that global memory is never touched by `memcpy` or `memset`, which g++ does not instrument.

#pragma once

#include "numbers.h"
#include "thread.h"
#include "types.cuh"

#define __device__
#define __forceinline__ inline
#define threadIdx (::stand_in::current->thread)
#define blockIdx (::stand_in::current->block)
#define blockDim (::stand_in::current->threads)
#define gridDim (::stand_in::current->blocks)

inline void __syncthreads(int line = __builtin_LINE()) { stand_in::barrier(line); }

namespace stand_in {

inline bool is_shared(const void* address) {
  return tenon::u64(address) - tenon::u64(current->shared) < current->shared_bytes;
}

inline void check_alignment(const void* address, unsigned bytes) {
  if (tenon::u64(address) % bytes != 0) fault(MISALIGNED_ADDRESS, "a misaligned access");
}

inline void check_global16(const void* address) {
  check_alignment(address, 16);
  if (is_shared(address)) fault(ILLEGAL_ADDRESS, "a global access to shared memory");
}

inline void check_shared16(const void* address) {
  check_alignment(address, 16);
  if (!is_shared(address)) fault(ILLEGAL_ADDRESS, "a shared access outside shared memory");
}

inline void check_flag(const void* address) {
  check_alignment(address, 8);
  // AMD's L2 does not see what others store to the GPU's ordinary memory while a kernel runs.
  if (IS_AMD) check_coherent(address);
}

// Every lane's operands. A `Lane` has them as members, and what is done with them as `apply`.
template <class Lane>
struct Lanes {
  void* const* operands;
  Lane& operator[](int lane) const { return *static_cast<Lane*>(operands[lane]); }
};

template <class Lane>
Lane across_warp(Lane mine, int line = 0) {
  join_warp([](void* const* operands) { Lane::apply({operands}); }, &mine, line);
  return mine;
}

struct Shuffle {
  tenon::u32 value, source, result;

  static void apply(Lanes<Shuffle> lanes) {
    for (int i = 0; i < tenon::WARP; i++) {
      lanes[i].result = lanes[lanes[i].source % tenon::WARP].value;
    }
  }
};

struct Ballot {
  bool vote;
  tenon::Lanes result;

  static void apply(Lanes<Ballot> lanes) {
    tenon::Lanes votes = 0;
    for (int i = 0; i < tenon::WARP; i++) votes |= tenon::Lanes(lanes[i].vote) << i;
    for (int i = 0; i < tenon::WARP; i++) lanes[i].result = votes;
  }
};

}  // namespace stand_in

namespace tenon {

inline char* shared_memory() { return stand_in::current->shared; }

// ---- Warps

inline u32 shuffle(u32 value, int lane) {
  return stand_in::across_warp(stand_in::Shuffle{value, u32(lane), 0}).result;
}
inline u32 shuffle_xor(u32 value, int mask) { return shuffle(value, threadIdx.x ^ mask); }
inline u32 shuffle_up(u32 value, int delta) {
  int lane = threadIdx.x % WARP;
  return shuffle(value, lane < delta ? lane : lane - delta);
}
inline Lanes ballot(bool vote) { return stand_in::across_warp(stand_in::Ballot{vote, 0}).result; }
inline int popcount(u32 bits) { return __builtin_popcount(bits); }
inline int popcount(u64 bits) { return __builtin_popcountll(bits); }
inline void sync_warp() { stand_in::join_warp(nullptr, nullptr, 0); }

template <class Attempt>
inline void repeat_until(Attempt attempt, int line = __builtin_LINE()) {
  if (stand_in::IS_AMD) stand_in::enter_loop(line);
  while (!attempt()) {}
  if (stand_in::IS_AMD) stand_in::leave_loop();
}

template <class P>
inline const P& in_place(const P& parameters) {
  return parameters;
}

// ---- Numbers, beyond those of numbers.h

inline float exponential(float value) { return __builtin_expf(value); }
inline float complementary_error(float value) { return __builtin_erfcf(value); }
inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

inline u32 multiply_f16_pairs(u32 a, u32 b) {
  auto product = [&](int shift) { return widen(f16{u16(a >> shift)}) * widen(f16{u16(b >> shift)}); };
  return narrow_pair<f16>(product(0), product(16));
}

inline u32 pick_bytes(u32 low, u32 high, u32 places) {
  u32 picked = 0;
  for (int i = 0; i < 4; i++) {
    picked |= u32(u8((u64(high) << 32 | low) >> (places >> 4 * i & 7) * 8)) << 8 * i;
  }
  return picked;
}

// ---- Global memory

inline Bytes16 load16(const void* from) {
  stand_in::check_global16(from);
  return *static_cast<const Bytes16*>(from);
}

inline void store16(void* to, Bytes16 v) {
  stand_in::check_global16(to);
  *static_cast<Bytes16*>(to) = v;
}

template <class T>
T load_global(const T* from) {
  stand_in::check_alignment(from, sizeof(T));
  if (stand_in::is_shared(from)) {
    stand_in::fault(stand_in::ILLEGAL_ADDRESS, "a global access to shared memory");
  }
  return *from;
}

inline void prefetch(const void*) {}

// ---- Ordering

inline u64 load_acquire(const u64* from) {
  stand_in::check_flag(from);
  stand_in::yield();
  return __atomic_load_n(from, __ATOMIC_ACQUIRE);
}

inline void store_release(u64* to, u64 value) {
  stand_in::check_flag(to);
  __atomic_store_n(to, value, __ATOMIC_RELEASE);
  stand_in::publish();
}

inline void fence() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }

// A model of a card, where one is preloaded, takes the stores to its doorbells.
extern "C" [[gnu::weak, gnu::visibility("default")]] bool stand_in_doorbell(void* to, u64 value);

inline void store_register(u64* to, u64 value) {
  stand_in::check_alignment(to, 8);
  if (!stand_in_doorbell || !stand_in_doorbell(to, value)) {
    __atomic_store_n(to, value, __ATOMIC_RELAXED);
  }
  stand_in::publish();
}

// ---- Atomics

inline u32 atomic_add(u32* to, u32 value) {
  stand_in::check_alignment(to, 4);
  return __atomic_fetch_add(to, value, __ATOMIC_RELAXED);
}

inline u64 atomic_add(u64* to, u64 value) {
  stand_in::check_alignment(to, 8);
  return __atomic_fetch_add(to, value, __ATOMIC_RELAXED);
}

inline u64 atomic_compare_swap(u64* to, u64 expected, u64 value) {
  stand_in::check_alignment(to, 8);
  __atomic_compare_exchange_n(to, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}

// ---- Time

inline u64 now_ns() { return stand_in::now_ns(); }
inline void pause() { stand_in::back_off(); }

}  // namespace tenon
