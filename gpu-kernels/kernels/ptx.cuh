// Wrappers for every instruction of NVIDIA's that plain C++ cannot express. Kernels use no other
// intrinsic and no other PTX, so other versions of this one header let them run on AMD's GPUs, and
// in tests on a CPU.

#pragma once

#include "types.cuh"

namespace tenon {

// 90 for sm_90. A branch on it is resolved before PTX is made, so it may guard newer instructions.
TENON_INLINE constexpr u32 architecture() { return __CUDA_ARCH__ / 10; }

// Whether the chip's own FP8 is `e4m3fnuz` rather than `e4m3`.
constexpr bool FP8_IS_FNUZ = false;

// The block's dynamic shared memory, aligned to 128 bytes.
TENON_INLINE char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

// A kernel's only parameter, for a struct too large to keep in registers.
template <class P>
TENON_INLINE const P& in_place(const P& parameters) {
  return parameters;
}

// ---- Warps. All lanes must take part.

constexpr int WARP = 32;
// A bit for each lane.
using Lanes = u32;

TENON_INLINE u32 shuffle(u32 value, int lane) { return __shfl_sync(~0u, value, lane); }
TENON_INLINE u32 shuffle_xor(u32 value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
// The value of the lane `delta` below, or the lane's own if there is none.
TENON_INLINE u32 shuffle_up(u32 value, int delta) { return __shfl_up_sync(~0u, value, delta); }
// NVRTC declares a `ballot` of its own, which no GPU since sm_70 can run.
#define ballot ballot_of_warp
TENON_INLINE Lanes ballot(bool vote) { return __ballot_sync(~0u, vote); }
TENON_INLINE int popcount(u32 bits) { return __popc(bits); }
TENON_INLINE int popcount(u64 bits) { return __popcll(bits); }
// Waits for the other lanes, and orders their accesses to memory.
TENON_INLINE void sync_warp() { __syncwarp(); }

// Calls `attempt`, which must not wait, until it returns true. Any lanes may call it. It is the
// only loop in which a lane may wait for another of its warp, and only for what that does in its
// own `attempt`: on AMD's GPUs, a lane that leaves a loop stands still until the others have left.
template <class Attempt>
TENON_INLINE void repeat_until(Attempt attempt) {
  while (!attempt()) {}
}

// ---- Numbers. Narrowing rounds to nearest, ties to even.

TENON_INLINE u32 bits_of(float value) { return __float_as_uint(value); }
TENON_INLINE u64 bits_of(double value) { return __double_as_longlong(value); }
TENON_INLINE float float_of(u32 bits) { return __uint_as_float(bits); }
TENON_INLINE double double_of(u64 bits) { return __longlong_as_double(bits); }

TENON_INLINE float exponential(float value) { return expf(value); }
TENON_INLINE float complementary_error(float value) { return erfcf(value); }
// `a * b + c`, rounded once.
TENON_INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }

TENON_INLINE float widen(float value) { return value; }
TENON_INLINE float widen(bf16 value) { return float_of(u32(value.bits) << 16); }
TENON_INLINE float widen(f16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

// Any NaN becomes the positive quiet one, as on the CPU.
template <class T>
TENON_INLINE T narrow(float value);

template <>
TENON_INLINE float narrow<float>(float value) {
  return value == value ? value : float_of(0x7fc00000);
}

template <>
TENON_INLINE bf16 narrow<bf16>(float value) {
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return {value == value ? bits : u16(0x7fc0)};
}

template <>
TENON_INLINE f16 narrow<f16>(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return {value == value ? bits : u16(0x7e00)};
}

// Two 16-bit numbers in a word, much faster than one at a time. A NaN may become any NaN.
template <class T>
TENON_INLINE u32 narrow_pair(float low, float high);

#define TENON_NARROW_PAIR(T)                                                    \
  template <>                                                                   \
  TENON_INLINE u32 narrow_pair<T>(float low, float high) {                      \
    u32 pair;                                                                   \
    asm("cvt.rn." #T "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));  \
    return pair;                                                                \
  }

TENON_NARROW_PAIR(bf16)
TENON_NARROW_PAIR(f16)
#undef TENON_NARROW_PAIR

TENON_INLINE u32 multiply_f16_pairs(u32 a, u32 b) {
  u32 products;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(products) : "r"(a), "r"(b));
  return products;
}

// Four `e4m3` as four `f16`, in the same order. From sm_89 on.
TENON_INLINE Bytes8 f16_of_e4m3(u32 four) {
  Bytes8 wide;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(wide.words[0]), "=r"(wide.words[1])
      : "r"(four));
  return wide;
}

// Each hexadecimal digit of `places` picks a byte of the result: 0 to 3 of `low`, 4 to 7 of `high`.
TENON_INLINE u32 pick_bytes(u32 low, u32 high, u32 places) { return __byte_perm(low, high, places); }

// ---- Global memory, 16 aligned bytes at a time.

// Bypasses the multiprocessor's own cache, so it suits data that is read once or that a peer wrote.
TENON_INLINE Bytes16 load16(const void* from) {
  Bytes16 v;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3])
               : "l"(from)
               : "memory");
  return v;
}

TENON_INLINE void store16(void* to, Bytes16 v) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(v.words[0]), "r"(v.words[1]), "r"(v.words[2]), "r"(v.words[3])
               : "memory");
}

// Starts to bring the 128 bytes around an address into the cache. It cannot fault.
TENON_INLINE void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" : : "l"(address));
}

// ---- Ordering, as seen by the host and by other GPUs too.

TENON_INLINE u64 load_acquire(const u64* from) {
  u64 value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

TENON_INLINE void store_release(u64* to, u64 value) {
  asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(to), "l"(value) : "memory");
}

TENON_INLINE void fence() { asm volatile("fence.acq_rel.sys;" : : : "memory"); }

// Stores to a card's register, such as a doorbell: once, whole, and never merged with another store.
// It takes a `fence` to order it after earlier ones.
TENON_INLINE void store_register(u64* to, u64 value) {
  asm volatile("st.mmio.relaxed.sys.global.u64 [%0], %1;" : : "l"(to), "l"(value) : "memory");
}

// ---- Atomics among the threads of one GPU, on global or shared memory. They order nothing, and
// return the old value.

TENON_INLINE u32 atomic_add(u32* to, u32 value) { return atomicAdd(to, value); }
TENON_INLINE u64 atomic_add(u64* to, u64 value) { return atomicAdd(to, value); }
TENON_INLINE u64 atomic_compare_swap(u64* to, u64 expected, u64 value) {
  return atomicCAS(to, expected, value);
}

// ---- Time

TENON_INLINE u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Backs off briefly. Every polling loop must call it.
TENON_INLINE void pause() { asm volatile("nanosleep.u32 64;"); }

// ---- Tensor cores, and the pipeline that feeds them

TENON_INLINE u32 shared_address(const void* pointer) {
  return u32(__cvta_generic_to_shared(pointer));
}

// Whether a copy to shared memory can bypass the registers, by the next two functions.
constexpr bool HAS_ASYNC_COPIES = true;

// Starts to copy 16 aligned bytes to shared memory. Only the first `valid` are read, and the rest
// become zeros. L2 fetches the 256 bytes around them, which DRAM serves faster than two halves.
TENON_INLINE void copy_async16(void* to, const void* from, u32 valid) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(from), "r"(valid)
               : "memory");
}

// The same for 4 aligned bytes. They pass through the multiprocessor's cache, as their neighbours do.
TENON_INLINE void copy_async4(void* to, const void* from, u32 valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :
               : "r"(shared_address(to)), "l"(from), "r"(valid)
               : "memory");
}

// Makes a group of this thread's copies since the last one.
TENON_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Waits until at most the latest `Pending` of this thread's groups are incomplete.
template <int Pending>
TENON_INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(Pending) : "memory");
}

// An ordinary load, from an address that is known to be in global memory.
template <class T>
TENON_INLINE T load_global(const T* from) {
  return *from;
}

// This lane's place in the operands of an `mma`, in the terms of gemm_fragments.cuh.
TENON_INLINE u32 fragment_line() { return threadIdx.x % WARP / 4; }
TENON_INLINE u32 fragment_quarter() { return threadIdx.x % 4; }

// Where the four words that `load_matrices` gives a lane lie in four pieces of a line: so many
// words apart.
constexpr u32 WORD_STRIDE = 4;

// Loads four 8 × 8 matrices of 16-bit elements. Lane 8i + r gives row r of matrix i.
TENON_INLINE void load_matrices(u32 (&fragments)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(shared_address(row))
               : "memory");
}

// Whether `mma` compiles for the chip's own FP8. It runs only from sm_89 on.
constexpr bool HAS_FP8_MMA = true;

// c (16 × 8) += a (16 × 16, by rows) · b (16 × 8, by columns), over a warp. With `e4m3`, from
// sm_89 on, the depth is 32 instead of 16.
template <class T>
TENON_INLINE void mma(float (&c)[4], const u32 (&a)[4], const u32* b);

#define TENON_MMA(T, shape)                                                                 \
  template <>                                                                               \
  TENON_INLINE void mma<T>(float(&c)[4], const u32(&a)[4], const u32* b) {                  \
    asm volatile("mma.sync.aligned." #shape ".row.col.f32." #T "." #T ".f32 "               \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"          \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                           \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));       \
  }

TENON_MMA(bf16, m16n8k16)
TENON_MMA(f16, m16n8k16)
TENON_MMA(e4m3, m16n8k32)
#undef TENON_MMA

// Four `e4m3fnuz` as four of `T`, in the same order. It is defined only where `FP8_IS_FNUZ`.
template <class T>
__device__ Bytes8 widen_fnuz(u32 four);

}  // namespace tenon
