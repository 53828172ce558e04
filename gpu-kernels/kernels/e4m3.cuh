// Widens FP8 numbers to `f16` or `bf16`. Both hold every one of them exactly, and NaN stays NaN.

#pragma once

#include "vendor.cuh"

namespace tenon {

// Two `f16`, from the `e4m3` in the upper byte of each half of a word.
TENON_INLINE u32 f16_pair_by_shifts(u32 bytes) {
  constexpr u32 BOTH = 0x00010001, F16_256 = 0x5c00;
  // With its fields in the places of an `f16`'s, a number is 256 times too small, even if
  // subnormal.
  const u32 magnitudes = (bytes & 0x7f00 * BOTH) >> 1;
  // Only a NaN has all seven bits set. Adding one then carries into the exponent's top bit.
  const u32 nans = (magnitudes + 0x0080 * BOTH) & 0x4000 * BOTH;
  return multiply_f16_pairs((bytes & 0x8000 * BOTH) | nans | magnitudes, F16_256 * BOTH);
}

// Four `e4m3` as four of `T`, in the same order.
template <class T>
TENON_INLINE Bytes8 widen_four(u32 four);

template <>
TENON_INLINE Bytes8 widen_four<f16>(u32 four) {
  if (architecture() >= 89) return f16_of_e4m3(four);
  return {{f16_pair_by_shifts(pick_bytes(four, 0, 0x1100)),
           f16_pair_by_shifts(pick_bytes(four, 0, 0x3322))}};
}

template <>
TENON_INLINE Bytes8 widen_four<bf16>(u32 four) {
  Bytes8 wide = widen_four<f16>(four);
#pragma unroll
  for (u32& pair : wide.words) {
    // The upper half of each `f32` has all the bits that are set.
    const float low = widen(f16{u16(pair)}), high = widen(f16{u16(pair >> 16)});
    pair = pick_bytes(bits_of(low), bits_of(high), 0x7632);
  }
  return wide;
}

}  // namespace tenon
