// How a kernel tells the host of a bad argument that only the GPU ever sees.

#pragma once

#include "vendor.cuh"

namespace tenon {

// It is in the host's memory, where src/runtime/fault.rs reads it and then sets `found` to zero.
struct FaultRecord {
  u64 found;
  u64 details[5];

  // Keeps `what` unless an earlier fault has yet to be reported. One thread of a launch may call
  // it.
  TENON_INLINE void report(const u64 (&what)[5]) {
    if (load_acquire(&found)) return;
#pragma unroll
    for (u32 i = 0; i < 5; i++) details[i] = what[i];
    store_release(&found, 1);
  }
};

}  // namespace tenon
