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

// The compiler would load all the fields into scalar registers as the kernel starts, and spill
// those that do not fit. Read through this pointer, each is loaded where it is used.
template <class P>
TENON_INLINE const P& in_place(const P&) {
  return *(const P*)__builtin_amdgcn_kernarg_segment_ptr();
}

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

// The lanes that call it together stay in one loop until all are done. The ballot keeps the
// compiler from moving any part of `attempt` behind the loop, or into an outer one.
template <class Attempt>
TENON_INLINE void repeat_until(Attempt attempt) {
  bool is_done = false;
  do {
    if (!is_done) is_done = attempt();
  } while (ballot(!is_done) != 0);
}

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
  constexpr int VMCNT_ZERO = 0x0f70;
  asm volatile("" : : : "memory");
  __builtin_amdgcn_s_waitcnt(VMCNT_ZERO);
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

// ROCm 6.3's compiler leaves out the wait for the write-back where it has seen no store since its
// last wait, although other warps' stores may be in L2. It cannot remove this one.
TENON_INLINE void release() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  asm volatile("s_waitcnt vmcnt(0)" : : : "memory");
}

TENON_INLINE void store_release(u64* to, u64 value) {
  release();
  __hip_atomic_store(to, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

TENON_INLINE void fence() {
  release();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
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

// ---- Matrix cores, and the pipeline that feeds them

constexpr bool HAS_ASYNC_COPIES = false;
constexpr bool HAS_FP8_MMA = FP8_IS_FNUZ;

// NVIDIA's alone. They are declared so that the branches which are not taken here compile.
__device__ void copy_async16(void* to, const void* from, u32 valid);
__device__ void copy_async4(void* to, const void* from, u32 valid);
__device__ Bytes8 f16_of_e4m3(u32 four);

// A load into registers needs neither: the compiler waits for it where its value is used.
TENON_INLINE void commit_copies() {}
template <int Pending>
TENON_INLINE void await_copies() {}

template <class T>
TENON_INLINE T load_global(const T* from) {
  return *(Global<const T>)from;
}

TENON_INLINE Bytes16 load_global(const Bytes16* from) {
  return __builtin_bit_cast(Bytes16, *(Global<const Vector<u32, 4>>)from);
}

TENON_INLINE u32 fragment_line() { return threadIdx.x % 16; }
TENON_INLINE u32 fragment_quarter() { return threadIdx.x % WARP / 16; }

constexpr u32 WORD_STRIDE = 1;

// A lane keeps the 16 bytes that it names. That is another order of a line's elements than MFMA
// expects, but a sum is the same if both operands have it.
TENON_INLINE void load_matrices(u32 (&fragments)[4], const void* row) {
  const Vector<u32, 4> v = *static_cast<const Vector<u32, 4>*>(row);
#pragma unroll
  for (int i = 0; i < 4; i++) fragments[i] = v[i];
}

using Sums = Vector<float, 4>;

// One instruction of 16 × 16, over 32 bytes of each line.
TENON_INLINE Sums mfma(bf16, u64 a, u64 b, Sums c) {
  using Four = Vector<i16, 4>;
  return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(__builtin_bit_cast(Four, a),
                                                   __builtin_bit_cast(Four, b), c, 0, 0, 0);
}

TENON_INLINE Sums mfma(f16, u64 a, u64 b, Sums c) {
  using Four = Vector<_Float16, 4>;
  return __builtin_amdgcn_mfma_f32_16x16x16f16(__builtin_bit_cast(Four, a),
                                               __builtin_bit_cast(Four, b), c, 0, 0, 0);
}

// c (16 × 16) += a · b, over 64 bytes of each line. MFMA gives a lane four adjacent rows of one
// column, so the operands change places, which gives it four adjacent columns of one row.
template <class T>
TENON_INLINE void mma(float (&c)[4], const u32 (&a)[4], const u32* b) {
  Sums sums = {c[0], c[1], c[2], c[3]};
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    sums = mfma(T{}, u64(b[i + 1]) << 32 | b[i], u64(a[i + 1]) << 32 | a[i], sums);
  }
#pragma unroll
  for (int i = 0; i < 4; i++) c[i] = sums[i];
}

template <class T>
__device__ Bytes8 widen_fnuz(u32 four);

#ifdef __gfx942__
TENON_INLINE Sums mfma(e4m3fnuz, u64 a, u64 b, Sums c) {
  return __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(a, b, c, 0, 0, 0);
}

// Two numbers that `T` holds exactly, so that it does not matter how they are rounded.
TENON_INLINE u32 exact_pair(bf16, Vector<float, 2> two) {
  return pick_bytes(bits_of(two.x), bits_of(two.y), 0x7632);
}

TENON_INLINE u32 exact_pair(f16, Vector<float, 2> two) {
  return __builtin_bit_cast(u32, __builtin_amdgcn_cvt_pkrtz(two.x, two.y));
}

template <class T>
TENON_INLINE Bytes8 widen_fnuz(u32 four) {
  return {{exact_pair(T{}, __builtin_amdgcn_cvt_pk_f32_fp8(four, false)),
           exact_pair(T{}, __builtin_amdgcn_cvt_pk_f32_fp8(four, true))}};
}
#endif

}  // namespace tenon
