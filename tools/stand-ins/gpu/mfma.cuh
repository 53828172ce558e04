// The matrix cores' part of kernels/amdgcn.cuh, for g++.
//
// The places of elements in lanes and registers are those that AMD's Matrix Instruction Calculator
// prints with `--detail-instruction`, for `v_mfma_f32_16x16x16bf16_1k` and `v_mfma_f32_16x16x16f16`
// on CDNA2, their twins on CDNA3, and `v_mfma_f32_16x16x32_fp8_fp8` on CDNA3.

#pragma once

#include "common.cuh"

namespace stand_in {

// D = A · B + C, of 16 × 16. A lane gives two registers of A and two of B, and four of C and D.
template <class T>
struct Mfma {
  static constexpr int PER_LANE = 8 / sizeof(T), DEPTH = 4 * PER_LANE;
  tenon::u64 a, b;
  float* c;

  static float element(tenon::u64 registers, int k) {
    const T value{decltype(T::bits)(registers >> 64 / PER_LANE * (k % PER_LANE))};
    const float wide = tenon::widen(value);
#ifndef __gfx942__
    // MIOpen's "MI200 MFMA behavior specifics": subnormal inputs are flushed to zero.
    if (__builtin_fabsf(wide) < (__is_same(T, tenon::f16) ? 0x1p-14f : 0x1p-126f)) return 0;
#endif
    return wide;
  }

  static void apply(Lanes<Mfma> lanes) {
    float a[16][DEPTH], b[DEPTH][16];
    for (int k = 0; k < DEPTH; k++) {
      for (int i = 0; i < 16; i++) a[i][k] = element(lanes[16 * (k / PER_LANE) + i].a, k);
      for (int j = 0; j < 16; j++) b[k][j] = element(lanes[16 * (k / PER_LANE) + j].b, k);
    }
    for (int i = 0; i < 16; i++) {
      float row[16] = {};
      for (int k = 0; k < DEPTH; k++) {
        for (int j = 0; j < 16; j++) row[j] += a[i][k] * b[k][j];
      }
      for (int j = 0; j < 16; j++) lanes[16 * (i / 4) + j].c[i % 4] += row[j];
    }
  }
};

}  // namespace stand_in

namespace tenon {

constexpr bool HAS_ASYNC_COPIES = false;
constexpr bool HAS_FP8_MMA = FP8_IS_FNUZ;

// NVIDIA's alone, so a kernel that calls one does not link.
void copy_async16(void* to, const void* from, u32 valid);
void copy_async4(void* to, const void* from, u32 valid);
Bytes8 f16_of_e4m3(u32 four);

inline void commit_copies() {}
template <int Pending>
void await_copies() {}

inline u32 fragment_line() { return threadIdx.x % 16; }
inline u32 fragment_quarter() { return threadIdx.x % WARP / 16; }

constexpr u32 WORD_STRIDE = 1;

inline void load_matrices(u32 (&fragments)[4], const void* row) {
  stand_in::check_shared16(row);
  for (int i = 0; i < 4; i++) fragments[i] = static_cast<const u32*>(row)[i];
}

template <class T>
void mma(float (&c)[4], const u32 (&a)[4], const u32* b, int line = __builtin_LINE()) {
  static_assert(sizeof(T) == 2 || (FP8_IS_FNUZ && __is_same(T, e4m3fnuz)), "the chip lacks it");
  for (int i = 0; i < 4; i += 2) {
    const u64 x = u64(a[i + 1]) << 32 | a[i], w = u64(b[i + 1]) << 32 | b[i];
    stand_in::across_warp(stand_in::Mfma<T>{w, x, c}, line);
  }
}

template <class T>
Bytes8 widen_fnuz(u32 four) {
  static_assert(FP8_IS_FNUZ && sizeof(T) == 2, "the chip lacks it");
  auto value = [&](int i) { return widen(e4m3fnuz{u8(four >> 8 * i)}); };
  return {{narrow_pair<T>(value(0), value(1)), narrow_pair<T>(value(2), value(3))}};
}

}  // namespace tenon
