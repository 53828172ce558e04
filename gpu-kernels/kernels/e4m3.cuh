// Widens FP8 numbers to `f16` or `bf16`, and turns `e4m3` into `e4m3fnuz`. Every number is converted
// exactly, and NaN stays NaN.

#pragma once

#include "vendor.cuh"

namespace tenon {

template <bool IsFnuz>
struct Fp8Variant {
  using Type = e4m3;
};

template <>
struct Fp8Variant<true> {
  using Type = e4m3fnuz;
};

// The variant in which this chip computes.
using fp8 = Fp8Variant<FP8_IS_FNUZ>::Type;

// Four `e4m3fnuz` that are worth half as much as four `e4m3`. They have the same bits, except for
// NaN and minus zero.
TENON_INLINE u32 fnuz_of_halved_e4m3(u32 four) {
  constexpr u32 ALL = 0x01010101;
  const u32 magnitudes = four & 0x7f * ALL;
  // Each of these sums carries into a byte's top bit, and never beyond it.
  const u32 nonzero = (magnitudes + 0x7f * ALL) & 0x80 * ALL;
  const u32 nans = (magnitudes + ALL) & 0x80 * ALL;
  // Adding one to a NaN's magnitude gives 0x80, which is the other variant's NaN.
  return (magnitudes + (nans >> 7)) | (four & nonzero);
}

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

// Four `fp8` as four of `T`, in the same order.
template <class T>
TENON_INLINE Bytes8 widen_fp8(u32 four) {
  if constexpr (FP8_IS_FNUZ) {
    return widen_fnuz<T>(four);
  } else {
    return widen_four<T>(four);
  }
}

}  // namespace tenon
