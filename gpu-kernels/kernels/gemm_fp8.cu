// Grouped GEMM in which the rows, the weights or both are in FP8, with a scale for each 128 values
// of a row of X, and for each block of 128 × 128 of W.
//
// Tiles and stages are those of gemm.cu, and a stage has as many bytes of W, so weights stream in
// the same way. Tensor cores sum one stage's products from zero. Those sums are then scaled and
// added to the tile's in `f32`. Unless both operands are in FP8 and the tensor cores take that, FP8
// is widened in registers.
//
// The eight warps stand side by side, with 32 columns each, so that no weight is widened twice.

#include "e4m3.cuh"
#include "gemm_epilogue.cuh"
#include "gemm_pipeline.cuh"

namespace tenon {
namespace gemm {

// A lane's share of eight rows of an operand `E`, over the depth of a stage. Each `mma` takes two
// words of it.
//
// Of every 16 elements of a row, a lane has four adjacent ones. That is the order of `mma<e4m3>`.
// The 16-bit `mma` expects another, but a sum is the same if both operands have this one.
template <class O, class E>
struct Fragments {
  using As = typename O::As;
  static constexpr u32 WORDS = O::DEPTH * sizeof(As) / 16;
  u32 words[WORDS];

  TENON_INLINE void load(const char* stage, u32 first_line) {
    const u32 lane = threadIdx.x % WARP;
    const char* lines = stage + first_line * LINE_BYTES;
    if constexpr (sizeof(E) == 2) {
#pragma unroll
      for (u32 i = 0; i < O::DEPTH / 16; i++) {
        const u32 within = swizzled<2>(lane / 4, i % 4 * 2 + lane % 4 / 2) + lane % 2 * 8;
        const char* half = lines + i / 4 * O::TILE_ROWS * LINE_BYTES;
        set(i, *reinterpret_cast<const Bytes8*>(half + within));
      }
    } else {
#pragma unroll
      for (u32 piece = 0; piece < O::DEPTH / 16; piece += 4) {
        u32 loaded[4];
        load_matrices(loaded, lines + swizzled(lane % 8, piece + lane / 8));
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
          if constexpr (sizeof(As) == 1) {
            words[piece + i] = loaded[i];
          } else {
            set(piece + i, widen_four<As>(loaded[i]));
          }
        }
      }
    }
  }

 private:
  TENON_INLINE void set(u32 i, Bytes8 four) {
    words[2 * i] = four.words[0];
    words[2 * i + 1] = four.words[1];
  }
};

// The scales of a lane's eight columns: one for the even ones and one for the odd, which lie in
// different blocks if the gate is in the first half of W. They are loaded a stage ahead.
class WeightScales {
 public:
  TENON_INLINE WeightScales(const Parameters& p, const Tile& tile, u32 column) : p(p) {
    const Output& o = p.output;
    // Columns past the tile's edge are never stored, so any scales will do.
    column = tile.column + (column < tile.columns ? column : 0);
#pragma unroll
    for (u32 odd = 0; odd < 2; odd++) {
      const u32 band = o.weight_row(column + odd) / SCALE_BLOCK;
      first[odd] = (tile.group * divide_up(o.n, SCALE_BLOCK) + band) * divide_up(p.k, SCALE_BLOCK);
    }
    load(0);
  }

  // Gives the scales of the stage at `depth`, and starts to load those of the next.
  TENON_INLINE void take(u32 depth, float (&scales)[2]) {
#pragma unroll
    for (u32 odd = 0; odd < 2; odd++) {
      scales[odd] = p.w_scale_type == ScaleType::F32   ? float_of(bits[odd])
                    : p.w_scale_type == ScaleType::F16 ? widen(f16{u16(bits[odd])})
                                                       : widen(bf16{u16(bits[odd])});
    }
    load(depth + SCALE_BLOCK);
  }

 private:
  TENON_INLINE void load(u32 depth) {
    if (depth >= p.k) return;
#pragma unroll
    for (u32 odd = 0; odd < 2; odd++) {
      const u32 at = first[odd] + depth / SCALE_BLOCK;
      bits[odd] = p.w_scale_type == ScaleType::F32 ? reinterpret_cast<const u32*>(p.w_scales)[at]
                                                   : reinterpret_cast<const u16*>(p.w_scales)[at];
    }
  }

  const Parameters& p;
  u32 first[2], bits[2] = {};
};

// Stands for the scales of weights that have none.
struct NoScales {
  TENON_INLINE NoScales(const Parameters&, const Tile&, u32) {}
  TENON_INLINE void take(u32, float (&scales)[2]) { scales[0] = scales[1] = 1; }
};

// Adds one stage's products to the sums of the 16 rows from `row`.
template <class O>
TENON_INLINE void multiply_strip(float (&sums)[4][4], const char* stage, u32 row,
                                 const Fragments<O, typename O::W> (&w)[4],
                                 const float (&w_scales)[2]) {
  Fragments<O, typename O::X> upper, lower;
  upper.load(stage, row);
  lower.load(stage, row + 8);
  float partial[4][4] = {};
#pragma unroll
  for (u32 i = 0; i < upper.WORDS; i += 2) {
    const u32 x[4] = {upper.words[i], lower.words[i], upper.words[i + 1], lower.words[i + 1]};
#pragma unroll
    for (u32 j = 0; j < 4; j++) {
      mma<typename O::As>(partial[j], x, w[j].words[i], w[j].words[i + 1]);
    }
  }

  const float* x_scales = reinterpret_cast<const float*>(stage + SCALES_AT) + row;
  const u32 own_row = threadIdx.x % WARP / 4;
#pragma unroll
  for (u32 i = 0; i < 4; i++) {
    const float x_scale = sizeof(typename O::X) == 1 ? x_scales[i / 2 * 8 + own_row] : 1;
    const float scale = x_scale * w_scales[i % 2];
#pragma unroll
    for (u32 j = 0; j < 4; j++) sums[j][i] = multiply_add(partial[j][i], scale, sums[j][i]);
  }
}

template <class O, class Scales, class T>
TENON_INLINE void run(const Parameters& p) {
  constexpr u32 HEIGHT = O::TILE_ROWS / 16;
  static_assert(HEIGHT >= STEPS, "each strip starts at most one step's copies");
  const u32 first_column = threadIdx.x / WARP * 32;

  each_tile<O>(p, [&](const Tile& tile, Pipeline<O>& pipeline) {
    const u32 rows = tile.rows;
    Scales scales(p, tile, first_column + threadIdx.x % 4 * 8);
    float sums[HEIGHT][4][4] = {};
    // With `k` of zero, a tile is one stage of zeros.
    for (u32 depth = 0; depth < p.k || depth == 0; depth += O::DEPTH) {
      const char* stage = pipeline.next();
      float w_scales[2];
      scales.take(depth, w_scales);
      Fragments<O, typename O::W> w[4];
#pragma unroll
      for (u32 j = 0; j < 4; j++) w[j].load(stage, X_LINES + first_column + j * 8);
#pragma unroll
      for (u32 i = 0; i < HEIGHT; i++) {
        if (i < STEPS) pipeline.fetch(i);
        if (i * 16 < rows) multiply_strip<O>(sums[i], stage, i * 16, w, w_scales);
      }
    }
    store<T, 16>(p.output, tile, 0, first_column, sums);
  });
}

template <class T>
TENON_INLINE void run_both(const Parameters& p) {
  // On sm_90 and sm_100 the assembler turns `mma<e4m3>` into conversions and `mma<f16>`, and then
  // adds each result to its sum separately. Widening here does the same work without those
  // additions.
  if (architecture() == 89 || architecture() >= 120) {
    run<Operands<e4m3, e4m3, e4m3>, WeightScales, T>(p);
  } else {
    run<Operands<e4m3, e4m3, f16>, WeightScales, T>(p);
  }
}

// A kernel's name says which operands are in FP8, and ends with the type of the rest.
#define KERNELS(T)                                                                            \
  extern "C" __global__ void __launch_bounds__(THREADS) gemm_fp8_both_##T(Parameters p) {     \
    run_both<T>(p);                                                                           \
  }                                                                                           \
  extern "C" __global__ void __launch_bounds__(THREADS) gemm_fp8_weights_##T(Parameters p) {  \
    run<Operands<T, e4m3, T>, WeightScales, T>(p);                                            \
  }                                                                                           \
  extern "C" __global__ void __launch_bounds__(THREADS) gemm_fp8_rows_##T(Parameters p) {     \
    run<Operands<e4m3, T, T>, NoScales, T>(p);                                                \
  }

KERNELS(bf16)
KERNELS(f16)

}  // namespace gemm
}  // namespace tenon
