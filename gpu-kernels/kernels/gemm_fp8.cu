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

// The `mma` that it takes to cover a warp's 32 columns.
constexpr u32 WIDTH = 32 / SPAN;

// A lane's share of `SPAN` rows of an operand `E`, over the depth of a stage. Each `mma` takes
// `MMA_PIECES` words of it.
//
// A lane has the elements that `load_matrices` gives it of a row in FP8, whatever `E` is. The 16-bit
// `mma` expects another order, but a sum is the same if both operands have this one.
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
        // These add up to a place in the line, in fours of elements. One of them is even.
        const u32 word = i % 4 * WORD_STRIDE, own = fragment_quarter() * (4 / WORD_STRIDE);
        const u32 within = swizzled<O::template PIECES_READ<E>>(fragment_line(), word / 2 + own / 2) +
                           (word % 2 + own % 2) * 8;
        const char* half = lines + i / 4 * O::TILE_ROWS * LINE_BYTES;
        set(i, *reinterpret_cast<const Bytes8*>(half + within));
      }
    } else {
#pragma unroll
      for (u32 piece = 0; piece < O::DEPTH / 16; piece += 4) {
        u32 loaded[4];
        load_matrices(loaded, lines + swizzled(lane % SPAN, piece + lane / SPAN));
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
          if constexpr (sizeof(As) == 1) {
            words[piece + i] = loaded[i];
          } else {
            set(piece + i, widen_fp8<As>(loaded[i]));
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
      bits[odd] = p.w_scale_type == ScaleType::F32
                      ? load_global(reinterpret_cast<const u32*>(p.w_scales) + at)
                      : load_global(reinterpret_cast<const u16*>(p.w_scales) + at);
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
TENON_INLINE void multiply_strip(float (&sums)[WIDTH][4], const char* stage, u32 row,
                                 const Fragments<O, typename O::W> (&w)[WIDTH],
                                 const float (&w_scales)[2]) {
  // A warp that spans all 16 rows has no `lower` half.
  Fragments<O, typename O::X> upper, lower;
  upper.load(stage, row);
  if constexpr (SPAN == 8) lower.load(stage, row + 8);
  float partial[WIDTH][4] = {};
#pragma unroll
  for (u32 i = 0; i < upper.WORDS; i += MMA_PIECES) {
    u32 x[4];
#pragma unroll
    for (u32 j = 0; j < 4; j++) {
      x[j] = SPAN == 8 ? (j % 2 ? lower : upper).words[i + j / 2] : upper.words[i + j];
    }
#pragma unroll
    for (u32 j = 0; j < WIDTH; j++) mma<typename O::As>(partial[j], x, &w[j].words[i]);
  }

  const float* x_scales = reinterpret_cast<const float*>(stage + SCALES_AT) + row;
  const u32 own_row = fragment_line();
#pragma unroll
  for (u32 i = 0; i < 4; i++) {
    const float x_scale = sizeof(typename O::X) == 1 ? x_scales[i / RUN * SPAN + own_row] : 1;
    const float scale = x_scale * w_scales[i % 2];
#pragma unroll
    for (u32 j = 0; j < WIDTH; j++) sums[j][i] = multiply_add(partial[j][i], scale, sums[j][i]);
  }
}

template <class O, class Scales, class T>
TENON_INLINE void run(const Parameters& p) {
  constexpr u32 HEIGHT = O::TILE_ROWS / 16;
  static_assert(HEIGHT >= STEPS, "each strip starts at most one step's copies");
  const u32 first_column = threadIdx.x / WARP * 32;

  each_tile<O>(p, [&](const Tile& tile, Pipeline<O>& pipeline) {
    const u32 rows = tile.rows;
    Scales scales(p, tile, first_column + fragment_quarter() * 8);
    float sums[HEIGHT][WIDTH][4] = {};
    // With `k` of zero, a tile is one stage of zeros.
    for (u32 depth = 0; depth < p.k || depth == 0; depth += O::DEPTH) {
      const char* stage = pipeline.next();
      float w_scales[2];
      scales.take(depth, w_scales);
#pragma unroll
      for (float& scale : w_scales) scale *= pipeline.gain();
      Fragments<O, typename O::W> w[WIDTH];
#pragma unroll
      for (u32 j = 0; j < WIDTH; j++) w[j].load(stage, X_LINES + first_column + j * SPAN);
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
  if constexpr (HAS_FP8_MMA) {
    if (FP8_IS_FNUZ || architecture() == 89 || architecture() >= 120) {
      return run<Operands<fp8, fp8, fp8>, WeightScales, T>(p);
    }
  }
  run<Operands<fp8, fp8, f16>, WeightScales, T>(p);
}

// A kernel's name says which operands are in FP8, and ends with the type of the rest.
#define KERNELS(T)                                                                            \
  extern "C" __global__ void __launch_bounds__(THREADS) gemm_fp8_both_##T(Parameters p) {     \
    run_both<T>(p);                                                                           \
  }                                                                                           \
  extern "C" __global__ void __launch_bounds__(THREADS) gemm_fp8_weights_##T(Parameters p) {  \
    run<Operands<T, fp8, T>, WeightScales, T>(p);                                             \
  }                                                                                           \
  extern "C" __global__ void __launch_bounds__(THREADS) gemm_fp8_rows_##T(Parameters p) {     \
    run<Operands<fp8, T, T>, NoScales, T>(p);                                                 \
  }

KERNELS(bf16)
KERNELS(f16)

}  // namespace gemm
}  // namespace tenon
