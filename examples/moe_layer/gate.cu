// silu(a) * b, for the halves a and b of each row.

#include "ptx.cuh"

using namespace tenon;

struct Gate {
  const bf16* wide;
  bf16* gated;
  u64 rows;
  u64 inner;
};

extern "C" __global__ void __launch_bounds__(256) gate(Gate p) {
  const u64 threads = u64(gridDim.x) * blockDim.x;
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < p.rows * p.inner; i += threads) {
    const bf16* pair = p.wide + i + i / p.inner * p.inner;
    const float a = widen(pair[0]), b = widen(pair[p.inner]);
    p.gated[i] = narrow<bf16>(a / (1.0f + exponential(-a)) * b);
  }
}
