// kernels/ptx.cuh for g++, written from the PTX manual. What the manual forbids is a fault here.
//
// STAND_IN_DELAY_STORES needs nothing from this file but that each atomic has its PTX's order, and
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

namespace tenon {
constexpr int WARP = 32;
using Lanes = u32;
constexpr bool FP8_IS_FNUZ = false;
}  // namespace tenon

inline void __syncthreads(int line = __builtin_LINE()) { stand_in::barrier(line); }
inline void __syncwarp() { stand_in::join_warp(nullptr, nullptr, 0); }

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
  tenon::u32 result;

  static void apply(Lanes<Ballot> lanes) {
    tenon::u32 votes = 0;
    for (int i = 0; i < tenon::WARP; i++) votes |= tenon::u32(lanes[i].vote) << i;
    for (int i = 0; i < tenon::WARP; i++) lanes[i].result = votes;
  }
};

// Four neighbouring lanes share each row of a matrix, two elements to a lane.
struct LoadMatrices {
  const tenon::u32* row;
  tenon::u32* fragments;

  static void apply(Lanes<LoadMatrices> lanes) {
    for (int i = 0; i < tenon::WARP; i++) {
      for (int m = 0; m < 4; m++) lanes[i].fragments[m] = lanes[8 * m + i / 4].row[i % 4];
    }
  }
};

inline void require_fp8() {
  if (architecture() < 89) fault(ILLEGAL_INSTRUCTION, "an FP8 instruction before sm_89");
}

// The manual's "Matrix Fragments for mma.m16n8k16 with floating point type", and for `e4m3` its
// "Matrix Fragments for mma.m16n8k32". They differ only in the elements that a register holds.
template <class T>
struct Mma {
  static constexpr int PER_WORD = 4 / sizeof(T), DEPTH = 8 * PER_WORD;
  float* c;
  const tenon::u32* a;
  tenon::u32 b[2];

  static float element(tenon::u32 word, int which) {
    return tenon::widen(T{decltype(T::bits)(word >> 32 / PER_WORD * which)});
  }

  static void apply(Lanes<Mma> lanes) {
    if (sizeof(T) == 1) require_fp8();
    float a[16][DEPTH], b[DEPTH][8], product[16][8] = {};
    for (int i = 0; i < tenon::WARP; i++) {
      int group = i / 4;
      for (int e = 0; e < PER_WORD; e++) {
        int k = i % 4 * PER_WORD + e;
        for (int r = 0; r < 4; r++) {
          a[group + r % 2 * 8][k + r / 2 * DEPTH / 2] = element(lanes[i].a[r], e);
        }
        for (int r = 0; r < 2; r++) b[k + r * DEPTH / 2][group] = element(lanes[i].b[r], e);
      }
    }
    for (int m = 0; m < 16; m++) {
      for (int k = 0; k < DEPTH; k++) {
        for (int n = 0; n < 8; n++) product[m][n] += a[m][k] * b[k][n];
      }
    }
    for (int i = 0; i < tenon::WARP; i++) {
      for (int r = 0; r < 4; r++) lanes[i].c[r] += product[i / 4 + r / 2 * 8][i % 4 * 2 + r % 2];
    }
  }
};

}  // namespace stand_in

namespace tenon {

inline u32 architecture() { return stand_in::architecture(); }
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
inline u32 ballot(bool vote) { return stand_in::across_warp(stand_in::Ballot{vote, 0}).result; }
inline int popcount(u32 bits) { return __builtin_popcount(bits); }
inline int popcount(u64 bits) { return __builtin_popcountll(bits); }
inline void sync_warp() { __syncwarp(); }

// ---- Numbers, beyond those of numbers.h

inline float exponential(float value) { return __builtin_expf(value); }
inline float complementary_error(float value) { return __builtin_erfcf(value); }
inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

inline u32 multiply_f16_pairs(u32 a, u32 b) {
  auto product = [&](int shift) { return widen(f16{u16(a >> shift)}) * widen(f16{u16(b >> shift)}); };
  return narrow_pair<f16>(product(0), product(16));
}

inline Bytes8 f16_of_e4m3(u32 four) {
  stand_in::require_fp8();
  auto value = [&](int i) { return widen(e4m3{u8(four >> 8 * i)}); };
  return {{narrow_pair<f16>(value(0), value(1)), narrow_pair<f16>(value(2), value(3))}};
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

inline void prefetch(const void*) {}

// ---- Ordering

inline u64 load_acquire(const u64* from) {
  stand_in::check_alignment(from, 8);
  stand_in::yield();
  return __atomic_load_n(from, __ATOMIC_ACQUIRE);
}

inline void store_release(u64* to, u64 value) {
  stand_in::check_alignment(to, 8);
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

// ---- Tensor cores, and the pipeline that feeds them

inline void copy_async16(void* to, const void* from, u32 valid) {
  stand_in::check_shared16(to);
  stand_in::check_global16(from);
  if (valid > 16) stand_in::fault(stand_in::ILLEGAL_INSTRUCTION, "a copy of over 16 bytes");
  stand_in::start_copy(to, from, 16, valid);
}

inline void copy_async4(void* to, const void* from, u32 valid) {
  stand_in::check_alignment(to, 4);
  stand_in::check_alignment(from, 4);
  if (!stand_in::is_shared(to) || stand_in::is_shared(from)) {
    stand_in::fault(stand_in::ILLEGAL_ADDRESS, "a copy that is not from global to shared memory");
  }
  if (valid > 4) stand_in::fault(stand_in::ILLEGAL_INSTRUCTION, "a copy of over 4 bytes");
  stand_in::start_copy(to, from, 4, valid);
}

inline void commit_copies() { stand_in::commit_copies(); }

template <int Pending>
void await_copies() {
  stand_in::await_copies(Pending);
}

inline void load_matrices(u32 (&fragments)[4], const void* row, int line = __builtin_LINE()) {
  stand_in::check_shared16(row);
  stand_in::across_warp(stand_in::LoadMatrices{static_cast<const u32*>(row), fragments}, line);
}

template <class T>
void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, int line = __builtin_LINE()) {
  stand_in::across_warp(stand_in::Mma<T>{c, a, {b0, b1}}, line);
}

}  // namespace tenon
