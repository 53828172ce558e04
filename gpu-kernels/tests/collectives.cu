// Holds a stream up until the host lets it go.

#include "vendor.cuh"

using namespace tenon;

struct Parameters {
  const u64* gate;
  u32* numbers;
  u64 count, value;
};

extern "C" __global__ void __launch_bounds__(32) fill_when_opened(Parameters p) {
  u64 deadline = now_ns() + 60000000000;
  while (load_acquire(p.gate) == 0 && now_ns() < deadline) pause();
  for (u64 i = threadIdx.x; i < p.count; i += blockDim.x) p.numbers[i] = u32(p.value);
}
