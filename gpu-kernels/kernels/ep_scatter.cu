// Moves the data of a dispatch. A warp reads a part of a token once, and writes it to every row and
// outgoing chunk that needs it.

#include "ep_rows.cuh"

using namespace tenon;

constexpr int THREADS = 128;

// `E4m3::from_f32` of the CPU. The instruction for it came only with sm_89.
TENON_INLINE u32 e4m3_of(float value) {
  constexpr u32 SHIFT = 20, REBIAS = (127 - 7) << 23, LARGEST = 0x7e;
  constexpr float SUBNORMAL_ANCHOR = 16384.0f;
  const u32 sign = bits_of(value) >> 24 & 0x80, magnitude = bits_of(value) & 0x7fffffff;
  const u32 subnormal = bits_of(float_of(magnitude) + SUBNORMAL_ANCHOR) - bits_of(SUBNORMAL_ANCHOR);
  const u32 rebiased = magnitude - REBIAS;
  const u32 normal = (rebiased + (1 << (SHIFT - 1)) - 1 + (rebiased >> SHIFT & 1)) >> SHIFT;
  const bool is_subnormal = magnitude < (8 << SHIFT) + REBIAS;
  return value == value ? sign | (is_subnormal ? subnormal : least(normal, LARGEST)) : 0x7f;
}

// Turns a lane's 16 values into FP8, and returns the scale that it shares with its neighbours.
template <class T>
TENON_INLINE float quantise(const Bytes16* values, Bytes16& piece, bool power_of_two) {
  constexpr u32 MANTISSA = (1 << 23) - 1, EXPONENT = 0xff << 23;
  // Magnitudes are ordered like their bits, and there a NaN is the largest.
  u32 largest = bits_of(1e-4f);
  const auto include = [&](u32 magnitude) { largest = magnitude > largest ? magnitude : largest; };
#pragma unroll
  for (u32 i = 0; i < PIECE; i++) include(bits_of(value_of<T>(values, i)) & 0x7fffffff);
#pragma unroll
  for (u32 mask = 1; mask < SCALE_BLOCK / PIECE; mask <<= 1) include(shuffle_xor(largest, mask));

  const u32 bits = bits_of(narrow<float>(float_of(largest) / 448.0f));
  const bool rounds = power_of_two && bits < EXPONENT;
  const float scale = float_of(rounds ? (bits + MANTISSA) & ~MANTISSA : bits);
  piece = {};
#pragma unroll
  for (u32 i = 0; i < PIECE; i++) {
    piece.words[i / 4] |= e4m3_of(value_of<T>(values, i) / scale) << i % 4 * 8;
  }
  return scale;
}

template <class T>
TENON_INLINE T* shuffle_pointer(T* pointer, int from) {
  const u64 address = reinterpret_cast<u64>(pointer);
  return reinterpret_cast<T*>(u64(shuffle(address >> 32, from)) << 32 | shuffle(address, from));
}

// Where a route takes its token: to a row, to a record of a chunk, or nowhere if `values` is null.
struct Target {
  char* values;
  float* scales;
  bool is_record;
};

// Finds the target of one pick. The warp that has the token's first part sets `records_row`, and so
// also stores the row's weight for the experts, and its index for combine.
TENON_INLINE Target target_of(const Step& s, u32 position, u64 first_route, u32 pick,
                              bool records_row) {
  const Fixed& f = s.fixed;
  if (pick >= f.top_k) return {};
  const Route route = s.routing.routes[first_route + pick];
  if (route.link == HERE && s.tasks & DELIVERS) {
    const u64 block = u64(f.links[position].source) * f.width + 1;
    const u64 row = f.starts[block + route.pick.place] + route.number;
    if (records_row) {
      s.rows.weights[row] = route.pick.weight;
      s.routing.terms[first_route + route.order].at = row;
    }
    return {s.rows.values + row * s.values, s.rows.scales + row * s.scales, false};
  }
  if (route.link != HERE && route.number != NONE && s.tasks & SENDS) {
    char* body = send_slot(f, f.links[route.link]).slot + sizeof(Header);
    char* values = body + route.number * s.record + f.token_at;
    return {values, reinterpret_cast<float*>(values + s.scales_at), true};
  }
  return {};
}

// In FP8, this rank's own tokens are of type `T`. A part has `PIECES` for each lane.
template <bool FP8, class T, u32 PIECES>
TENON_INLINE void scatter(const Step& s, u32 position, u32 token, u32 part) {
  const Fixed& f = s.fixed;
  const auto at = [&](u32 i) { return ((part * PIECES + i) * WARP + lane()) * PIECE; };
  const auto has_scale = [&](u32 i) { return FP8 && at(i) % SCALE_BLOCK == 0 && at(i) < s.values; };
  Bytes16 pieces[PIECES];
  float scales[PIECES] = {};
  const u64 own = u64(s.round) * f.chunk + token;
  if (FP8 && position == 0) {
    const u32 len = f.hidden * sizeof(T);
    Bytes16 wide[PIECES][sizeof(T)];
#pragma unroll
    for (u32 i = 0; i < PIECES; i++) {
#pragma unroll
      for (u32 j = 0; j < sizeof(T); j++) {
        wide[i][j] = load_piece(s.input + own * len, at(i) * sizeof(T) + j * PIECE, len);
      }
    }
#pragma unroll
    for (u32 i = 0; i < PIECES; i++) {
      scales[i] = quantise<T>(wide[i], pieces[i], f.power_of_two_scales);
    }
  } else {
    const char* from = position == 0
                           ? s.input + own * s.values
                           : f.arrived[position] + sizeof(Header) + token * s.record + f.token_at;
#pragma unroll
    for (u32 i = 0; i < PIECES; i++) {
      pieces[i] = load_piece(from, at(i), s.values);
      if (has_scale(i)) {
        scales[i] = reinterpret_cast<const float*>(from + s.scales_at)[at(i) / SCALE_BLOCK];
      }
    }
  }

  // Each lane looks up one pick's target, and then the whole warp writes to each target in turn.
  const u64 first_route = (first_token(s, position) + token) * f.top_k;
  for (u32 tile = 0; tile < f.top_k; tile += WARP) {
    const Target mine = target_of(s, position, first_route, tile + lane(), part == 0);
    const u32 records = part == 0 ? ballot(mine.is_record) : 0;
    for (u32 left = ballot(mine.values != nullptr); left != 0; left &= left - 1) {
      const int from = popcount(~left & (left - 1));
      char* to = shuffle_pointer(mine.values, from);
      float* to_scales = FP8 ? shuffle_pointer(mine.scales, from) : nullptr;
#pragma unroll
      for (u32 i = 0; i < PIECES; i++) {
        store_piece(to, at(i), s.values, pieces[i]);
        if (has_scale(i)) to_scales[at(i) / SCALE_BLOCK] = scales[i];
      }
      for (u32 pick = lane(); records >> from & 1 && pick < f.top_k; pick += WARP) {
        reinterpret_cast<Pick*>(to - f.token_at)[pick] = s.routing.routes[first_route + pick].pick;
      }
    }
  }
}

#define SCATTER(name, FP8, T, PIECES)                                           \
  extern "C" __global__ void __launch_bounds__(THREADS, 4) name(Step s) {       \
    const u32 parts = (s.values - 1) / (PIECES * WARP * PIECE) + 1;             \
    each_part(s, parts, [&](u32 position, u32 token, u32 part) {                \
      scatter<FP8, T, PIECES>(s, position, token, part);                        \
    });                                                                         \
  }

SCATTER(ep_scatter, false, float, 4)
SCATTER(ep_scatter_fp8_f32, true, float, 2)
SCATTER(ep_scatter_fp8_f16, true, f16, 2)
SCATTER(ep_scatter_fp8_bf16, true, bf16, 2)

// Zeroes the rows between one expert's and the next's. Each takes a warp.
extern "C" __global__ void __launch_bounds__(THREADS) ep_pad(Step s) {
  const Fixed& f = s.fixed;
  const u32 most = f.alignment - 1, items = f.local_experts * most;
  const u32* counts = f.is_pipelined ? f.expected : f.received;
  for (u32 item = warp_in_grid(); item < items; item += warps_in_grid()) {
    // The padding is found from the exchange's own tables, since the caller could overwrite the
    // offsets in its `Rows` from another stream.
    const u64 last = u64(f.ranks - 1) * f.width + 1 + item / most;
    const u64 end = f.starts[last] + counts[last], row = end + item % most;
    if (row >= (end + most) / f.alignment * f.alignment) continue;
    for (u32 at = lane() * PIECE; at < s.values; at += WARP * PIECE) {
      store_piece(s.rows.values + row * s.values, at, s.values, {});
    }
    for (u32 i = lane(); i < s.scales; i += WARP) s.rows.scales[row * s.scales + i] = 0.0f;
    if (lane() == 0) s.rows.weights[row] = 0.0f;
  }
}
