// The product of one group, in any type and shape and at any alignment, without tensor cores. It
// takes the layouts on the host that gemm.cu cannot, on a GPU that has no cuBLAS.

#include "vendor.cuh"

namespace tenon {
namespace gemm {

// A block computes a square of Y, and each of its threads `EACH` × `EACH` scattered sums of that.
constexpr u32 ACROSS = 16, EACH = 4, SIDE = ACROSS * EACH, THREADS = ACROSS * ACROSS;

struct Group {
  u64 x, w, y;
  u32 rows, n, k;
};

// `ACROSS` elements of each of `SIDE` rows. The odd length spreads a column over the banks.
using Panel = float[SIDE][ACROSS + 1];

// Fills a panel from `first_row` and `depth` on. Whatever lies outside the matrix becomes zeros.
template <class T>
TENON_INLINE void fill(Panel& panel, u64 matrix, u32 rows, u32 k, u32 first_row, u32 depth) {
  const u32 along = threadIdx.x % ACROSS;
#pragma unroll
  for (u32 i = 0; i < EACH; i++) {
    const u32 line = i * ACROSS + threadIdx.x / ACROSS, row = first_row + line;
    const T* from = reinterpret_cast<const T*>(matrix) + (u64(row) * k + depth + along);
    panel[line][along] = row < rows && depth + along < k ? widen(*from) : 0;
  }
}

template <class T>
TENON_INLINE void multiply_square(const Group& p, u32 first_row, u32 first_column) {
  Panel* panels = reinterpret_cast<Panel*>(shared_memory());
  Panel &x = panels[0], &w = panels[1];
  const u32 own_row = threadIdx.x / ACROSS, own_column = threadIdx.x % ACROSS;
  float sums[EACH * EACH] = {};
  for (u32 depth = 0; depth < p.k; depth += ACROSS) {
    fill<T>(x, p.x, p.rows, p.k, first_row, depth);
    fill<T>(w, p.w, p.n, p.k, first_column, depth);
    __syncthreads();
    for (u32 along = 0; along < ACROSS; along++) {
#pragma unroll
      for (u32 i = 0; i < EACH * EACH; i++) {
        sums[i] = multiply_add(x[i / EACH * ACROSS + own_row][along],
                               w[i % EACH * ACROSS + own_column][along], sums[i]);
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (u32 i = 0; i < EACH * EACH; i++) {
    const u32 row = first_row + i / EACH * ACROSS + own_row;
    const u32 column = first_column + i % EACH * ACROSS + own_column;
    if (row >= p.rows || column >= p.n) continue;
    reinterpret_cast<T*>(p.y)[u64(row) * p.n + column] = narrow<T>(sums[i]);
  }
}

template <class T>
TENON_INLINE void run(const Group& p) {
  const u64 down = (p.rows + SIDE - 1) / SIDE, across = (p.n + SIDE - 1) / SIDE;
  for (u64 square = blockIdx.x; square < down * across; square += gridDim.x) {
    multiply_square<T>(p, u32(square % down) * SIDE, u32(square / down) * SIDE);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) gemm_any_bf16(Group p) { run<bf16>(p); }
extern "C" __global__ void __launch_bounds__(THREADS) gemm_any_f16(Group p) { run<f16>(p); }
extern "C" __global__ void __launch_bounds__(THREADS) gemm_any_f32(Group p) { run<float>(p); }

}  // namespace gemm
}  // namespace tenon
