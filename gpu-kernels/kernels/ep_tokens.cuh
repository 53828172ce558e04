// How a dispatch moves tokens: a warp reads a *part* of one into registers, turns it into FP8 if it
// must, and writes it to every row and record that needs it.

#pragma once

#include "ep_rows.cuh"

namespace tenon {

// `Fp8Format::encode` of the CPU, bit for bit. Some GPUs have no instruction for it.
TENON_INLINE u32 fp8_of(float value, bool is_fnuz) {
  constexpr u32 SHIFT = 20;
  const u32 rebias = (is_fnuz ? 127 - 8 : 127 - 7) << 23, largest = is_fnuz ? 0x7f : 0x7e;
  const float anchor = is_fnuz ? 8192.0f : 16384.0f;
  const u32 sign = bits_of(value) >> 24 & 0x80, magnitude = bits_of(value) & 0x7fffffff;
  const u32 subnormal = bits_of(float_of(magnitude) + anchor) - bits_of(anchor);
  const u32 rebiased = magnitude - rebias;
  const u32 normal = (rebiased + (1 << (SHIFT - 1)) - 1 + (rebiased >> SHIFT & 1)) >> SHIFT;
  const bool is_subnormal = magnitude < (8 << SHIFT) + rebias;
  const u32 rounded = is_subnormal ? subnormal : least(normal, largest);
  // FNUZ has no negative zero: those bits are its NaN.
  const u32 number = is_fnuz && rounded == 0 ? 0 : sign | rounded;
  return value == value ? number : is_fnuz ? 0x80 : 0x7f;
}

// Turns a lane's 16 values into FP8, and returns the scale that it shares with its neighbours.
template <class T>
TENON_INLINE float quantise(const Step& s, const Bytes16* values, Bytes16& piece) {
  constexpr u32 MANTISSA = (1 << 23) - 1, EXPONENT = 0xff << 23;
  const bool is_fnuz = FP8_IS_FNUZ && s.is_fnuz;
  // Magnitudes are ordered like their bits, and there a NaN is the largest.
  u32 largest = bits_of(1e-4f);
  const auto include = [&](u32 magnitude) { largest = magnitude > largest ? magnitude : largest; };
#pragma unroll
  for (u32 i = 0; i < PIECE; i++) include(bits_of(value_of<T>(values, i)) & 0x7fffffff);
#pragma unroll
  for (u32 mask = 1; mask < SCALE_BLOCK / PIECE; mask <<= 1) include(shuffle_xor(largest, mask));

  const u32 bits = bits_of(narrow<float>(float_of(largest) / (is_fnuz ? 240.0f : 448.0f)));
  const bool rounds = s.fixed.power_of_two_scales && bits < EXPONENT;
  const float scale = float_of(rounds ? (bits + MANTISSA) & ~MANTISSA : bits);
  piece = {};
#pragma unroll
  for (u32 i = 0; i < PIECE; i++) {
    piece.words[i / 4] |= fp8_of(value_of<T>(values, i) / scale, is_fnuz) << i % 4 * 8;
  }
  return scale;
}

// A part of a token as it travels, with `PIECES` for each lane of a warp.
template <bool FP8, u32 PIECES>
struct Part {
  u32 index;
  Bytes16 pieces[PIECES];
  float scales[PIECES];

  // The number of parts in a token.
  static TENON_INLINE u32 count(const Step& s) {
    return (s.values - 1) / (PIECES * WARP * PIECE) + 1;
  }

  TENON_INLINE u32 at(u32 i) const { return ((index * PIECES + i) * WARP + lane()) * PIECE; }

  TENON_INLINE bool has_scale(const Step& s, u32 i) const {
    return FP8 && at(i) % SCALE_BLOCK == 0 && at(i) < s.values;
  }

  // Reads it from a token that is already in the format in which it travels.
  TENON_INLINE void load(const Step& s, const char* token) {
#pragma unroll
    for (u32 i = 0; i < PIECES; i++) {
      pieces[i] = load_piece(token, at(i), s.values);
      if (has_scale(s, i)) {
        scales[i] = reinterpret_cast<const float*>(token + s.scales_at)[at(i) / SCALE_BLOCK];
      }
    }
  }

  // Reads it from one of the caller's tokens, which in FP8 are of type `T`.
  template <class T>
  TENON_INLINE void load_input(const Step& s, u64 token) {
    if (!FP8) return load(s, s.input + token * s.values);
    const u32 len = s.fixed.hidden * sizeof(T);
    Bytes16 wide[PIECES][sizeof(T)];
#pragma unroll
    for (u32 i = 0; i < PIECES; i++) {
#pragma unroll
      for (u32 j = 0; j < sizeof(T); j++) {
        wide[i][j] = load_piece(s.input + token * len, at(i) * sizeof(T) + j * PIECE, len);
      }
    }
#pragma unroll
    for (u32 i = 0; i < PIECES; i++) scales[i] = quantise<T>(s, wide[i], pieces[i]);
  }

  TENON_INLINE void store(const Step& s, char* to_values, float* to_scales) const {
#pragma unroll
    for (u32 i = 0; i < PIECES; i++) {
      store_piece(to_values, at(i), s.values, pieces[i]);
      if (has_scale(s, i)) to_scales[at(i) / SCALE_BLOCK] = scales[i];
    }
  }
};

// Where a token goes: to a row, to a record of a chunk, or nowhere if `values` is null.
struct alignas(16) Target {
  char* values;
  float* scales;
};

TENON_INLINE Target row_target(const Step& s, u64 row) {
  return {s.rows.values + row * s.values, s.rows.scales + row * s.scales};
}

TENON_INLINE Target record_target(const Step& s, char* record) {
  char* values = record + s.fixed.token_at;
  return {values, reinterpret_cast<float*>(values + s.scales_at)};
}

// Zeroes the rows between one expert's and the next's. The whole grid calls it, and each row takes
// a warp. It reads the exchange's own tables, since the caller could overwrite the offsets in its
// `Rows` from another stream.
TENON_INLINE void pad(const Step& s, const u32* counts, const u32* starts) {
  const Fixed& f = s.fixed;
  const u32 most = f.alignment - 1, items = f.local_experts * most;
  for (u32 item = warp_in_grid(); item < items; item += warps_in_grid()) {
    const u64 last = count_index(f, f.ranks - 1, item / most);
    const u64 end = starts[last] + counts[last], row = end + item % most;
    if (row >= (end + most) / f.alignment * f.alignment || row >= f.max_rows) continue;
    const Target to = row_target(s, row);
    for (u32 at = lane() * PIECE; at < s.values; at += WARP * PIECE) {
      store_piece(to.values, at, s.values, {});
    }
    for (u32 i = lane(); i < s.scales; i += WARP) to.scales[i] = 0.0f;
    if (lane() == 0) s.rows.weights[row] = 0.0f;
  }
}

}  // namespace tenon
