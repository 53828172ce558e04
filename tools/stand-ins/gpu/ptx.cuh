// kernels/ptx.cuh for g++, written from the PTX manual. What the manual forbids is a fault here.

#pragma once

#include "types.cuh"

namespace tenon {
constexpr int WARP = 32;
using Lanes = u32;
constexpr bool FP8_IS_FNUZ = false;
}  // namespace tenon

namespace stand_in {
constexpr bool IS_AMD = false;
}

#include "common.cuh"

// A program's own kernel may use CUDA's name.
inline void __syncwarp() { tenon::sync_warp(); }

namespace stand_in {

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

inline Bytes8 f16_of_e4m3(u32 four) {
  stand_in::require_fp8();
  auto value = [&](int i) { return widen(e4m3{u8(four >> 8 * i)}); };
  return {{narrow_pair<f16>(value(0), value(1)), narrow_pair<f16>(value(2), value(3))}};
}

// ---- Tensor cores, and the pipeline that feeds them

constexpr bool HAS_ASYNC_COPIES = true;
constexpr bool HAS_FP8_MMA = true;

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

inline u32 fragment_line() { return threadIdx.x % WARP / 4; }
inline u32 fragment_quarter() { return threadIdx.x % 4; }

constexpr u32 WORD_STRIDE = 4;

inline void load_matrices(u32 (&fragments)[4], const void* row, int line = __builtin_LINE()) {
  stand_in::check_shared16(row);
  stand_in::across_warp(stand_in::LoadMatrices{static_cast<const u32*>(row), fragments}, line);
}

template <class T>
void mma(float (&c)[4], const u32 (&a)[4], const u32* b, int line = __builtin_LINE()) {
  stand_in::across_warp(stand_in::Mma<T>{c, a, {b[0], b[1]}}, line);
}

template <class T>
Bytes8 widen_fnuz(u32 four);

}  // namespace tenon
