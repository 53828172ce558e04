// Helpers for the kernels that move rows: loads and stores of 16-byte *pieces*, one for each lane,
// and the division of a step's tokens among the warps of a grid.

#pragma once

#include "ep.cuh"

namespace tenon {

constexpr u32 PIECE = sizeof(Bytes16);

TENON_INLINE bool is_whole(const char* piece, u64 left) {
  return left >= PIECE && reinterpret_cast<u64>(piece) % PIECE == 0;
}

// The piece that starts `at` bytes into a row of `len`. What lies beyond the row reads as zeros. A
// piece that is not whole is shifted in a byte at a time, by a loop that takes few registers.
TENON_INLINE Bytes16 load_piece(const char* row, u32 at, u32 len) {
  Bytes16 piece = {};
  if (at >= len) return piece;
  if (is_whole(row + at, len - at)) return load16(row + at);
  u32(&w)[4] = piece.words;
#pragma unroll 1
  for (u32 end = least(at + PIECE, len); end > at; end--) {
    piece = {{w[0] << 8 | u8(row[end - 1]), w[1] << 8 | w[0] >> 24, w[2] << 8 | w[1] >> 24,
              w[3] << 8 | w[2] >> 24}};
  }
  return piece;
}

TENON_INLINE void store_piece(char* row, u32 at, u32 len, Bytes16 piece) {
  if (at >= len) return;
  if (is_whole(row + at, len - at)) return store16(row + at, piece);
  u32(&w)[4] = piece.words;
#pragma unroll 1
  for (const u32 end = least(at + PIECE, len); at < end; at++) {
    row[at] = w[0];
    piece = {{w[0] >> 8 | w[1] << 24, w[1] >> 8 | w[2] << 24, w[2] >> 8 | w[3] << 24, w[3] >> 8}};
  }
}

// Value `i` of some pieces of `T`. With an index that the compiler knows, they stay in registers.
template <class T>
TENON_INLINE float value_of(const Bytes16* pieces, u32 i) {
  if constexpr (sizeof(T) == 4) {
    return float_of(pieces[i / 4].words[i % 4]);
  } else {
    return widen(T{u16(pieces[i / 8].words[i % 8 / 2] >> i % 2 * 16)});
  }
}

// Rounds as many `values` to `T` as fill a piece.
template <class T>
TENON_INLINE Bytes16 piece_of(const float* values) {
  Bytes16 piece;
#pragma unroll
  for (u32 i = 0; i < 4; i++) {
    if constexpr (sizeof(T) == 4) {
      piece.words[i] = bits_of(narrow<T>(values[i]));
    } else {
      piece.words[i] = narrow<T>(values[2 * i]).bits | u32(narrow<T>(values[2 * i + 1]).bits) << 16;
    }
  }
  return piece;
}

// Cuts each token of the step into `parts`, and calls `work` for this warp's share of all those
// parts.
template <class Work>
TENON_INLINE void each_part(const Step& s, u32 parts, Work work) {
  const u32 items = (s.positions.end - s.positions.start) * s.depth * parts;
  for (u32 item = warp_in_grid(); item < items; item += warps_in_grid()) {
    const u32 position = s.positions.start + item / parts / s.depth, token = item / parts % s.depth;
    if (token < record_counts(s, position).records) work(position, token, item % parts);
  }
}

}  // namespace tenon
