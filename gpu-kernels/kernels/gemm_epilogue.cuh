// Turns the sums of a grouped GEMM's tile into elements of Y. For an expert, that includes its
// bias, its activation and its gate, so `up`'s sums never leave the registers.

#pragma once

#include "gemm_fragments.cuh"
#include "gemm_tiles.cuh"

namespace tenon {
namespace gemm {

// The sums of eight adjacent columns of a row.
struct Eight {
  float sums[8];
};

// Unlike `fminf` and `fmaxf`, these keep a NaN.
TENON_INLINE float at_most(float x, float most) { return x > most ? most : x; }
TENON_INLINE float at_least(float x, float least) { return x < least ? least : x; }

// The formulas of cpu-kernels/src/experts/activation.rs.
TENON_INLINE float activate(const Output& o, float x, float up) {
  constexpr float SQRT_HALF = 0.70710678f, SQRT_8_OVER_PI = 1.59576912f;
  float logit = x;
  switch (o.activation) {
    case Activation::GELU:
      return x * (0.5f * complementary_error(-x * SQRT_HALF)) * up;
    case Activation::RELU2:
      return at_least(x, 0) * at_least(x, 0) * up;
    case Activation::GELU_TANH:
      // (1 + tanh(y)) / 2 is sigmoid(2y).
      logit = SQRT_8_OVER_PI * (x + 0.044715f * x * x * x);
      break;
    case Activation::CLAMPED_SWIGLU:
      x = at_most(x, o.limit);
      logit = o.alpha * x;
      up = at_least(at_most(up, o.limit), -o.limit) + 1;
      break;
    default:
      break;
  }
  return x / (1 + exponential(-logit)) * up;
}

template <class T>
TENON_INLINE void store_eight(const Output& o, u32 row, u32 column, const Eight& eight) {
  Bytes16 rounded;
#pragma unroll
  for (u32 i = 0; i < 4; i++) {
    rounded.words[i] = narrow_pair<T>(eight.sums[2 * i], eight.sums[2 * i + 1]);
  }
  store16(reinterpret_cast<T*>(o.y) + (u64(row) * o.n + column), rounded);
}

// Stores an expert's results. It is a real call, since a copy for each of a thread's sums would be
// many times the size of the rest of the kernel. The eight sums come one by one, because AMD's calls
// would pass a second struct through memory.
template <class T, class... Sums>
__device__ __attribute__((noinline)) void store_expert(Output o, u32 group, u32 row, u32 column,
                                                       Sums... given) {
  Eight eight = {{given...}};
  float(&sums)[8] = eight.sums;
  if (o.bias) {
    const T* bias = reinterpret_cast<const T*>(o.bias) + u64(group) * o.n;
#pragma unroll
    for (u32 i = 0; i < 8; i++) sums[i] += widen(bias[o.weight_row(column + i)]);
  }
  if (o.gate != Gate::NONE) {
    Bytes8 rounded;
#pragma unroll
    for (u32 i = 0; i < 2; i++) {
      const float* four = &sums[4 * i];
      const float first = activate(o, four[0], four[1]), second = activate(o, four[2], four[3]);
      rounded.words[i] = narrow_pair<T>(first, second);
    }
    *reinterpret_cast<Bytes8*>(reinterpret_cast<T*>(o.y) + (u64(row) * o.n + column) / 2) = rounded;
    return;
  }
  if (o.activation != Activation::NONE) {
#pragma unroll
    for (u32 i = 0; i < 8; i++) sums[i] = activate(o, sums[i], 1);
  }
  store_eight<T>(o, row, column, eight);
}

// Stores a warp's part of a tile. That is `Height` strips of 16 rows, which start `Apart` rows
// apart, by `SPAN * Width` columns.
template <class T, u32 Apart, u32 Height, u32 Width>
TENON_INLINE void store(const Output& o, Tile tile, u32 first_row, u32 first_column,
                        const float (&sums)[Height][Width][4]) {
  // A lane has so many rows of a strip, and eight of every 32 columns from so many `mma`.
  constexpr u32 ROWS = 16 / SPAN, RUNS = 32 / SPAN;
  const bool is_expert = o.bias || o.activation != Activation::NONE;
#pragma unroll
  for (u32 i = 0; i < Height * ROWS; i++) {
    const u32 row = first_row + i / ROWS * Apart + i % ROWS * SPAN + fragment_line();
#pragma unroll
    for (u32 part = 0; part < Width / RUNS; part++) {
      const u32 column = first_column + part * 32 + fragment_quarter() * 8;
      if (row >= tile.rows || column >= tile.columns) continue;
      Eight eight;
#pragma unroll
      for (u32 j = 0; j < 8; j++) {
        eight.sums[j] = sums[i / ROWS][part * RUNS + j / RUN][i % ROWS * RUN + j % RUN];
      }
      if (is_expert) {
        const float* s = eight.sums;
        store_expert<T>(o, tile.group, tile.row + row, tile.column + column, s[0], s[1], s[2], s[3],
                        s[4], s[5], s[6], s[7]);
      } else {
        store_eight<T>(o, tile.row + row, tile.column + column, eight);
      }
    }
  }
}

}  // namespace gemm
}  // namespace tenon
