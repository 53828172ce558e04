// The plain types of Tenon's kernels, which include no header of CUDA's or of C++'s.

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

// The most that a thread moves in one access.
struct alignas(16) Bytes16 {
  u32 words[4];
};

constexpr int WARP = 32;

}  // namespace tenon
