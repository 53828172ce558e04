// Moves the data of a dispatch in throughput mode. A warp reads a part of a token once, and writes
// it to every row and outgoing chunk that needs it.

#include "ep_rings.cuh"
#include "ep_tokens.cuh"

using namespace tenon;

constexpr int THREADS = 512;

template <class T>
TENON_INLINE T* shuffle_pointer(T* pointer, int from) {
  const u64 address = reinterpret_cast<u64>(pointer);
  return reinterpret_cast<T*>(u64(shuffle(address >> 32, from)) << 32 | shuffle(address, from));
}

// Finds the target of one of the routes of a token. The warp that has the token's first part sets
// `records_row`, and so also stores the row's weight for the experts, and its index for combine.
TENON_INLINE Target target_of(const Step& s, u32 position, u64 first_route, Route route,
                              bool records_row) {
  const Fixed& f = s.fixed;
  if (route.link == HERE) {
    const u32 source = f.links[position].source;
    const u64 row = f.starts[count_index(f, source, route.pick.local_expert)] + route.number;
    if (records_row) {
      s.rows.weights[row] = route.pick.weight;
      s.routing.terms[first_route + route.order].at = row;
    }
    return row_target(s, row);
  }
  if (route.number == NONE) return {};
  char* records = send_slot(f, f.links[route.link]).slot + f.records_at;
  return record_target(s, records + route.number * s.record);
}

// In FP8, this rank's own tokens are of type `T`.
template <bool FP8, class T, u32 PIECES>
TENON_INLINE void scatter(const Step& s, u32 position, u32 token, u32 index) {
  const Fixed& f = s.fixed;
  Part<FP8, PIECES> part = {index};
  if (position == 0) {
    part.template load_input<T>(s, u64(s.round) * f.chunk + token);
  } else {
    part.load(s, f.arrived[position] + f.records_at + token * s.record + f.token_at);
  }

  // Each lane looks up one pick's target, and then the whole warp writes to each target in turn.
  const u64 first_route = (first_token(s, position) + token) * f.top_k;
  const Route* routes = s.routing.routes + first_route;
  for (u32 tile = 0; tile < f.top_k; tile += WARP) {
    const Route route = tile + lane() < f.top_k ? routes[tile + lane()] : Route{{}, NONE, NONE};
    const Target mine = target_of(s, position, first_route, route, index == 0);
    const Lanes records = index == 0 ? ballot(route.link != HERE) : 0;
    for (Lanes left = ballot(mine.values != nullptr); left != 0; left &= left - 1) {
      const int from = lowest(left);
      char* to = shuffle_pointer(mine.values, from);
      part.store(s, to, FP8 ? shuffle_pointer(mine.scales, from) : nullptr);
      for (u32 pick = lane(); records >> from & 1 && pick < f.top_k; pick += WARP) {
        reinterpret_cast<Pick*>(to - f.token_at)[pick] = routes[pick].pick;
      }
    }
  }
}

// `BLOCKS` of them must fit on a multiprocessor, which limits the registers.
#define SCATTER(name, FP8, T, PIECES, BLOCKS)                                          \
  extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) name(Step step) {      \
    const Step& s = in_place(step);                                                    \
    each_part(s, Part<FP8, PIECES>::count(s), [&](u32 position, u32 token, u32 part) { \
      scatter<FP8, T, PIECES>(s, position, token, part);                               \
    });                                                                                \
  }

SCATTER(ep_scatter, false, float, 4, 2)
SCATTER(ep_scatter_fp8_f32, true, float, 2, 1)
SCATTER(ep_scatter_fp8_f16, true, f16, 2, 1)
SCATTER(ep_scatter_fp8_bf16, true, bf16, 2, 1)

extern "C" __global__ void __launch_bounds__(THREADS) ep_pad(Step step) {
  const Step& s = in_place(step);
  pad(s, s.fixed.expected, s.fixed.starts);
}
