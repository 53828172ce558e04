// How the lanes of a warp share the operands and the sums of an `mma`, for either vendor.
//
// An operand is read by *lines*: rows of X, or rows of W. Four lanes share each line, and have a
// *quarter* of it each, so a warp spans 8 lines on NVIDIA's GPUs and 16 on AMD's. An `mma`
// multiplies 16 lines of X by that many lines of W, over `WARP` bytes of each.

#pragma once

#include "vendor.cuh"

namespace tenon {
namespace gemm {

// The lines that a warp spans, which are the columns of an `mma`'s sums.
constexpr u32 SPAN = WARP / 4;
// The pieces of 16 bytes that an `mma` takes of each line. A lane gives it as many words of W.
constexpr u32 MMA_PIECES = WARP / 16;

// A lane's four sums are *runs* of adjacent columns: sum `i` is in row
// `i / RUN * SPAN + fragment_line()`, and in column `fragment_quarter() * RUN + i % RUN`.
constexpr u32 RUN = SPAN / 4;

// The row of W, of every 32, that lies in `line`. In this order a lane's runs join up to eight
// adjacent columns of Y, which it stores at once.
TENON_INLINE u32 column_of_line(u32 line) {
  return line % SPAN / RUN * 8 + line / SPAN * RUN + line % RUN;
}

}  // namespace gemm
}  // namespace tenon
