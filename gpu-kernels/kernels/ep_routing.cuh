// The parts of routing that both modes have: reading this rank's picks, and laying out its rows.

#pragma once

#include "ep.cuh"

namespace tenon {

TENON_INLINE i64 id_at(const Picks& p, u32 index) {
  return p.id_bytes == sizeof(i64) ? static_cast<const i64*>(p.ids)[index]
                                   : static_cast<const i32*>(p.ids)[index];
}

// One of this rank's own picks. An id out of range fails the channel.
TENON_INLINE Pick own_pick(const Step& s, u32 index) {
  const Fixed& f = s.fixed;
  if (s.picks.earlier) return s.picks.earlier[index].pick;
  const i64 id = id_at(s.picks, index);
  const float weight = s.picks.weights[index];
  if (u64(id) < f.experts) {
    const u32 first = f.first_replicas[id], replicas = f.first_replicas[id + 1] - first;
    const Pick replica = f.replicas[first + (index / f.top_k + f.rank) % replicas];
    return {replica.rank, replica.local_expert, weight};
  }
  if (id != -1) {
    // The error names the first such id, whichever thread gets here first.
    u32 first = 0;
    while (first < index && u64(id_at(s.picks, first)) + 1 <= f.experts) first++;
    if (first == index) fail(*f.channel, UNKNOWN_EXPERT, index / f.top_k, id, 0);
  }
  return {0, NO_EXPERT, 0.0f};
}

// Routing is a chain of dependent loads, and the model's layers between two dispatches evict all of
// their data from the cache. Prefetching lets those misses overlap. A whole block calls it.
TENON_INLINE void prefetch_tables(const Step& s, u32 position) {
  const Fixed& f = s.fixed;
  if (position == 0 && !s.picks.earlier) {
    const u64 first = u64(s.round) * f.chunk * f.top_k, picks = s.depth * f.top_k;
    const char* ids = static_cast<const char*>(s.picks.ids);
    prefetch_all(ids + first * s.picks.id_bytes, picks * s.picks.id_bytes);
    prefetch_all(s.picks.weights + first, picks * sizeof(float));
    prefetch_all(f.first_replicas, (f.experts + 1) * sizeof(u32));
    prefetch_all(f.replicas, f.experts * sizeof(Pick));
  }
  prefetch_all(f.next_hops + u64(position) * f.ranks, f.ranks * sizeof(u32));
}

// Lays out the rows by expert and then by source: fills the table of `starts` from that of
// `counts`. A whole block calls it. One block of a dispatch `publishes` the offsets, counts and
// load.
TENON_INLINE void arrange(const Step& s, const u32* counts, u32* starts, bool publishes) {
  const Fixed& f = s.fixed;
  u32 *of_warps = scratch().of_warps, end = 0;
  for (u32 tile = 0; tile < f.local_experts; tile += blockDim.x) {
    const u32 expert = tile + threadIdx.x, sources = expert < f.local_experts ? f.ranks : 0;
    u32 rows = 0;
    for (u32 source = 0; source < sources; source++) rows += counts[count_index(f, source, expert)];
    const u32 padded = (rows + f.alignment - 1) / f.alignment * f.alignment;

    u32 through = padded;
    for (u32 delta = 1; delta < WARP; delta <<= 1) {
      const u32 below = shuffle_up(through, delta);
      if (lane() >= delta) through += below;
    }
    __syncthreads();
    if (lane() == WARP - 1) of_warps[warp_in_block()] = through;
    __syncthreads();
    u32 start = end + through - padded;
    for (u32 warp = 0; warp < warps_in_block(); warp++) {
      if (warp < warp_in_block()) start += of_warps[warp];
      end += of_warps[warp];
    }

    if (publishes && expert < f.local_experts) {
      s.rows.offsets[expert] = start;
      s.rows.counts[expert] = rows;
      if (s.tasks & IS_NEW) atomic_add(&f.load[f.local_ids[expert]], u64(rows));
    }
    for (u32 source = 0; source < sources; source++) {
      starts[count_index(f, source, expert)] = start;
      start += counts[count_index(f, source, expert)];
    }
  }
  if (publishes && threadIdx.x == 0) s.rows.offsets[f.local_experts] = end;
}

}  // namespace tenon
