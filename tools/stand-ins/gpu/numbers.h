// The conversions of both vendors' headers, which the stand-in for cuBLAS uses too.

#pragma once

#include "types.cuh"

namespace tenon {

inline u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
inline u64 bits_of(double value) { return __builtin_bit_cast(u64, value); }
inline float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
inline double double_of(u64 bits) { return __builtin_bit_cast(double, bits); }

inline float widen(float value) { return value; }
inline float widen(bf16 value) { return float_of(u32(value.bits) << 16); }
inline float widen(e4m3 value) {
  int exponent = value.bits >> 3 & 15, mantissa = value.bits & 7;
  if (exponent == 15 && mantissa == 7) return __builtin_nanf("");
  float magnitude = (exponent ? (8 + mantissa) << (exponent - 1) : mantissa) / 512.0f;
  return value.bits & 0x80 ? -magnitude : magnitude;
}
inline float widen(e4m3fnuz value) {
  if (value.bits == 0x80) return __builtin_nanf("");
  int exponent = value.bits >> 3 & 15, mantissa = value.bits & 7;
  float magnitude = (exponent ? (8 + mantissa) << (exponent - 1) : mantissa) / 1024.0f;
  return value.bits & 0x80 ? -magnitude : magnitude;
}
inline float widen(f16 value) { return __builtin_bit_cast(_Float16, value.bits); }

template <class T>
T narrow(float value);

template <>
inline float narrow<float>(float value) {
  return value == value ? value : float_of(0x7fc00000);
}

template <>
inline bf16 narrow<bf16>(float value) {
  u32 bits = bits_of(narrow<float>(value));
  return {u16((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

template <>
inline f16 narrow<f16>(float value) {
  return {__builtin_bit_cast(u16, _Float16(narrow<float>(value)))};
}

template <class T>
u32 narrow_pair(float low, float high) {
  return narrow<T>(low).bits | u32(narrow<T>(high).bits) << 16;
}

}  // namespace tenon
