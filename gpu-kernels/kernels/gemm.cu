// Grouped GEMM of `bf16` or `f16` on tensor cores, for groups whose sizes are in device memory.
//
// Experts have few rows, so the cost is that of reading W. A tile is tall so that W is read once
// for up to 128 rows, and wide so that reading X again adds only half to the traffic from L2. A
// tile with fewer rows skips their arithmetic.

#include "gemm_epilogue.cuh"
#include "gemm_pipeline.cuh"

namespace tenon {
namespace gemm {

// A step is the depth of one `mma`.
template <class T>
using Plain = Operands<T, T, T>;

// Computes a tile of at most `32 * Height` rows. The warps stand two by four: each has 64 columns,
// and 16 of every 32 rows.
template <class T, u32 Height>
TENON_INLINE void multiply(const Parameters& p, const Tile& tile, Pipeline<Plain<T>>& pipeline) {
  const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const u32 first_row = warp / 4 * 16, first_column = warp % 4 * 64;
  float sums[Height][64 / SPAN][4] = {};

  // With `k` of zero, a tile is one stage of zeros.
  for (u32 depth = 0; depth < p.k || depth == 0; depth += Plain<T>::DEPTH) {
    const char* stage = pipeline.next();
    // One step's fragments load while those of the step before are multiplied.
    u32 x[2][Height][4], w[2][4][4];
    const auto load = [&](u32 step) {
      const u32 x_line = first_row + lane % 16;
      const u32 w_line = X_LINES + first_column + lane / (SPAN * MMA_PIECES) * SPAN + lane % SPAN;
      const char* x_from = stage + swizzled(x_line, step * MMA_PIECES + lane / 16);
      const char* w_from = stage + swizzled(w_line, step * MMA_PIECES + lane / SPAN % MMA_PIECES);
#pragma unroll
      for (u32 i = 0; i < Height; i++) load_matrices(x[step % 2][i], x_from + i * 32 * LINE_BYTES);
#pragma unroll
      for (u32 j = 0; j < 4; j++) load_matrices(w[step % 2][j], w_from + j * 16 * LINE_BYTES);
    };
    load(0);
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
      if (step + 1 < STEPS) load(step + 1);
#pragma unroll
      for (u32 j = 0; j < 64 / SPAN; j++) {
        const u32* words = &w[step % 2][j * MMA_PIECES / 4][j * MMA_PIECES % 4];
#pragma unroll
        for (u32 i = 0; i < Height; i++) mma<T>(sums[i][j], x[step % 2][i], words);
      }
      pipeline.fetch(step);
    }
  }
  store<T, 32>(p.output, tile, first_row, first_column, sums);
}

template <class T>
TENON_INLINE void run(const Parameters& p) {
  each_tile<Plain<T>>(p, [&](const Tile& tile, Pipeline<Plain<T>>& pipeline) {
    if (tile.rows <= 32) {
      multiply<T, 1>(p, tile, pipeline);
    } else if (tile.rows <= 64) {
      multiply<T, 2>(p, tile, pipeline);
    } else {
      multiply<T, 4>(p, tile, pipeline);
    }
  });
}

extern "C" __global__ void __launch_bounds__(THREADS) gemm_bf16(Parameters p) { run<bf16>(p); }
extern "C" __global__ void __launch_bounds__(THREADS) gemm_f16(Parameters p) { run<f16>(p); }

// Brings a list from the host to device memory: the addresses of matrices for cuBLAS, or a layout for
// the kernels above.
constexpr u32 TABLE_ENTRIES = 3 * 128;

struct Table {
  u64* to;
  u64 addresses[TABLE_ENTRIES];
};

extern "C" __global__ void __launch_bounds__(TABLE_ENTRIES) gemm_write_table(Table p) {
  p.to[threadIdx.x] = p.addresses[threadIdx.x];
}

}  // namespace gemm
}  // namespace tenon
