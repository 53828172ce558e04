// Kernels for the tests of streams, graphs and frees.

#include "vendor.cuh"

using namespace tenon;

#if !defined(__CUDACC_RTC__) && !defined(__HIPCC_RTC__)
// The stand-in reads the size from the compiled code, and only one block runs at a time here.
#define __shared__ static
#endif

struct Parameters {
  u64* counter;
  // The kernel waits for this word to be set, unless it is null.
  const u64* gate;
};

// If the gate stays shut, the counter stays as it is.
extern "C" __global__ void __launch_bounds__(1) count_when_opened(Parameters p) {
  u64 deadline = now_ns() + 10000000000;
  while (p.gate && load_acquire(p.gate) == 0) {
    if (now_ns() > deadline) return;
    pause();
  }
  *p.counter += 1;
}

extern "C" __global__ void __launch_bounds__(1) count_through_shared_memory(Parameters p) {
  __shared__ volatile u64 words[256];
  u64 count = *p.counter;
  words[count % 256] = count + 1;
  *p.counter = words[count % 256];
}
