// The plain types of Tenon's kernels, which include no header of CUDA's, of HIP's or of C++'s.

#pragma once

#define TENON_INLINE __device__ __forceinline__

namespace tenon {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

struct bf16 {
  u16 bits;
};

struct f16 {
  u16 bits;
};

// FP8, as PyTorch's `float8_e4m3fn`.
struct e4m3 {
  u8 bits;
};

// FP8, as PyTorch's `float8_e4m3fnuz`. The same bits are worth half as much as an `e4m3`'s, the
// largest number is 240, and the only NaN takes the place of minus zero.
struct e4m3fnuz {
  u8 bits;
};

struct alignas(8) Bytes8 {
  u32 words[2];
};

// The most that a thread moves in one access.
struct alignas(16) Bytes16 {
  u32 words[4];
};

}  // namespace tenon
