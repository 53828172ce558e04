// What ptx.cuh gives, for AMD's gfx90a and gfx942. That header says what each function does, and
// this one only what differs.

#pragma once

#include "types.cuh"

namespace tenon {

TENON_INLINE constexpr u32 architecture() { return 0; }

#ifdef __gfx942__
constexpr bool FP8_IS_FNUZ = true;
#else
constexpr bool FP8_IS_FNUZ = false;
#endif

TENON_INLINE char* shared_memory() {
  extern __shared__ __attribute__((aligned(128))) char memory[];
  return memory;
}

// Clang's vectors, which its builtins take.
template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));

// A pointer that is known to be to global memory. Accesses through any other also occupy the queue
// of shared memory, so a wait for that would wait for them too.
template <class T>
using Global = T __attribute__((address_space(1)))*;

// ---- Warps

constexpr int WARP = 64;
using Lanes = u64;

TENON_INLINE int own_lane() {
  return __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0));
}

TENON_INLINE u32 shuffle(u32 value, int lane) {
  return __builtin_amdgcn_ds_bpermute(lane * 4, value);
}
TENON_INLINE u32 shuffle_xor(u32 value, int mask) { return shuffle(value, own_lane() ^ mask); }
TENON_INLINE u32 shuffle_up(u32 value, int delta) {
  return shuffle(value, own_lane() < delta ? own_lane() : own_lane() - delta);
}
TENON_INLINE Lanes ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }
TENON_INLINE int popcount(u32 bits) { return __builtin_popcount(bits); }
TENON_INLINE int popcount(u64 bits) { return __builtin_popcountll(bits); }

// The lanes are in step already, so this only restrains the compiler.
TENON_INLINE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// HIP's barrier lets a warp pass while its stores to global memory are in flight, and a release
// waits only for the stores of its own warp. Kernels have one thread signal for a whole block after
// a barrier, so here each warp first waits until its stores have been acknowledged.
TENON_INLINE void sync_block() {
  asm volatile("s_waitcnt vmcnt(0)" : : : "memory");
  __syncthreads();
}
#define __syncthreads ::tenon::sync_block

// ---- Numbers

TENON_INLINE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
TENON_INLINE u64 bits_of(double value) { return __builtin_bit_cast(u64, value); }
TENON_INLINE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
TENON_INLINE double double_of(u64 bits) { return __builtin_bit_cast(double, bits); }

TENON_INLINE float exponential(float value) { return expf(value); }
TENON_INLINE float complementary_error(float value) { return erfcf(value); }
TENON_INLINE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

TENON_INLINE float widen(float value) { return value; }
TENON_INLINE float widen(bf16 value) { return float_of(u32(value.bits) << 16); }
TENON_INLINE float widen(f16 value) { return __builtin_bit_cast(_Float16, value.bits); }

template <class T>
TENON_INLINE T narrow(float value);

template <>
TENON_INLINE float narrow<float>(float value) {
  return value == value ? value : float_of(0x7fc00000);
}

// Neither chip has an instruction for this.
template <>
TENON_INLINE bf16 narrow<bf16>(float value) {
  const u32 bits = bits_of(value);
  return {value == value ? u16((bits + 0x7fff + (bits >> 16 & 1)) >> 16) : u16(0x7fc0)};
}

template <>
TENON_INLINE f16 narrow<f16>(float value) {
  // Keeps the compiler from merging this with the arithmetic before it, which would round once
  // where the CPU rounds twice.
  asm("" : "+v"(value));
  return {value == value ? __builtin_bit_cast(u16, _Float16(value)) : u16(0x7e00)};
}

// The instruction that narrows two numbers at once rounds towards zero, so it is of no use.
template <class T>
TENON_INLINE u32 narrow_pair(float low, float high) {
  return narrow<T>(low).bits | u32(narrow<T>(high).bits) << 16;
}

TENON_INLINE u32 multiply_f16_pairs(u32 a, u32 b) {
  using Pair = Vector<_Float16, 2>;
  return __builtin_bit_cast(u32, __builtin_bit_cast(Pair, a) * __builtin_bit_cast(Pair, b));
}

// The instruction takes a byte for each place.
TENON_INLINE u32 pick_bytes(u32 low, u32 high, u32 places) {
  const u32 pairs = (places | places << 8) & 0x00ff00ff;
  return __builtin_amdgcn_perm(high, low, (pairs | pairs << 4) & 0x07070707);
}

// ---- Global memory

// A non-temporal load bypasses the compute unit's own cache. L2 holds nothing of a window, which is
// uncached memory, and an acquire drops what it holds of the host's memory or another GPU's.
TENON_INLINE Bytes16 load16(const void* from) {
  const Vector<u32, 4> v = __builtin_nontemporal_load((Global<const Vector<u32, 4>>)from);
  return {{v.x, v.y, v.z, v.w}};
}

TENON_INLINE void store16(void* to, Bytes16 v) {
  *(Global<Vector<u32, 4>>)to = {v.words[0], v.words[1], v.words[2], v.words[3]};
}

// Neither chip has a load that cannot fault.
TENON_INLINE void prefetch(const void*) {}

// ---- Ordering. At the scope of the system, a release writes L2 back and an acquire invalidates
// the caches.

TENON_INLINE u64 load_acquire(const u64* from) {
  return __hip_atomic_load(from, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM);
}

TENON_INLINE void store_release(u64* to, u64 value) {
  __hip_atomic_store(to, value, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_SYSTEM);
}

TENON_INLINE void fence() {
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "");
  // Unless it believes that memory may have changed, the compiler may send a later load through the
  // scalar cache, which no fence invalidates.
  asm volatile("" : : : "memory");
}

TENON_INLINE void store_register(u64* to, u64 value) {
  __hip_atomic_store((Global<volatile u64>)to, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

// ---- Atomics among the threads of one GPU

TENON_INLINE u32 atomic_add(u32* to, u32 value) {
  return __hip_atomic_fetch_add(to, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

TENON_INLINE u64 atomic_add(u64* to, u64 value) {
  return __hip_atomic_fetch_add(to, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

TENON_INLINE u64 atomic_compare_swap(u64* to, u64 expected, u64 value) {
  __hip_atomic_compare_exchange_strong(to, &expected, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                       __HIP_MEMORY_SCOPE_AGENT);
  return expected;
}

// ---- Time

// The rate of the clock is an attribute of the device, which the host passes as a macro.
TENON_INLINE u64 now_ns() {
  constexpr u64 KHZ = TENON_CLOCK_KHZ, NS_PER_MS = 1000000;
  const u64 ticks = wall_clock64();
  if (NS_PER_MS % KHZ == 0) return ticks * (NS_PER_MS / KHZ);
  return ticks / KHZ * NS_PER_MS + ticks % KHZ * NS_PER_MS / KHZ;
}

// About 128 cycles.
TENON_INLINE void pause() { __builtin_amdgcn_s_sleep(2); }

}  // namespace tenon
