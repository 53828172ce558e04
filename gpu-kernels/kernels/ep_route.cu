// Routing: finds each pick's row, and each token's record in each chunk, for dispatch and for
// combine.
//
// The index of a row or record is the count of earlier picks of its kind, found by ballots and
// prefix sums, so no index depends on timing. Atomics are used only for totals.

#include "ep.cuh"

using namespace tenon;

constexpr int THREADS = 1024;
// The most experts whose rows are numbered in one pass over the routes.
constexpr u32 KEYS = 256;

// A block's shared memory. Only the warps that it has need their row of `counts`.
struct Shared {
  u32 word;
  u32 totals[KEYS];
  u32 counts[THREADS / WARP][KEYS];
};

TENON_INLINE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

// Gives all threads of the block the `value` of thread 0. It includes a barrier.
TENON_INLINE u32 broadcast(u32 value) {
  if (threadIdx.x == 0) shared().word = value;
  __syncthreads();
  value = shared().word;
  __syncthreads();
  return value;
}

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
    return {replica.rank, replica.place, weight};
  }
  if (id != -1) {
    // The error names the first such id, whichever thread gets here first.
    u32 first = 0;
    while (first < index && u64(id_at(s.picks, first)) + 1 <= f.experts) first++;
    if (first == index) fail(*f.channel, UNKNOWN_EXPERT, index / f.top_k, id, 0);
  }
  return {0, NO_EXPERT, 0.0f};
}

// Adds up this rank's rows for each expert of each rank, in `expected`.
extern "C" __global__ void __launch_bounds__(THREADS, 1) ep_count(Step s) {
  const Fixed& f = s.fixed;
  const u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= s.tokens * f.top_k) return;
  const Pick pick = own_pick(s, index);
  if (pick.place != NO_EXPERT) {
    atomic_add(&f.expected[u64(pick.rank) * f.width + 1 + pick.place], 1);
  }
}

// One source's tokens of one round.
struct SourceRound {
  u32 position, source, tokens;
  Route* routes;
  Term* terms;
};

// Reads and checks every pick of the round, and looks up the link that leads to its expert.
TENON_INLINE void find_routes(const Step& s, const SourceRound& v) {
  const Fixed& f = s.fixed;
  for (u32 i = threadIdx.x; i < v.tokens * f.top_k; i += blockDim.x) {
    Pick pick;
    if (v.position == 0) {
      pick = own_pick(s, s.round * f.chunk * f.top_k + i);
    } else {
      const char* record = f.arrived[v.position] + sizeof(Header) + i / f.top_k * s.record;
      pick = reinterpret_cast<const Pick*>(record)[i % f.top_k];
    }
    u32 link = NONE;
    if (pick.place != NO_EXPERT) {
      if (pick.rank >= f.ranks) {
        fail(*f.channel, UNKNOWN_RANK, f.links[v.position].peer, 0, 0);
      } else if (pick.rank == f.rank && pick.place >= f.local_experts) {
        fail(*f.channel, UNCOUNTED, v.source, 0, 0);
      } else {
        link = f.branches[u64(v.position) * f.ranks + pick.rank];
      }
    }
    v.routes[i] = {pick, link, NONE, 0};
  }
}

// Sorts each token's terms into the order in which the host adds them: first this rank's rows, by
// pick, and then the children's records.
TENON_INLINE void order_terms(const Fixed& f, const SourceRound& v) {
  for (u32 i = threadIdx.x; i < v.tokens * f.top_k; i += blockDim.x) {
    const u32 first = i - i % f.top_k, link = v.routes[i].link;
    u32 order = 0;
    for (u32 other = first; other < first + f.top_k; other++) {
      order += v.routes[other].link < link || (v.routes[other].link == link && other < i);
    }
    v.routes[i].order = order;
    v.terms[first + order] = {link == HERE ? Term::ROW : Term::NOTHING, link, 0,
                             v.routes[i].pick.weight};
  }
}

// Numbers the rows of `keys` experts from `first` on, continuing the counts of the previous round.
TENON_INLINE void number_rows(const Step& s, const SourceRound& v, u32 first, u32 keys) {
  const Fixed& f = s.fixed;
  const u64 block = u64(v.source) * f.width + 1 + first;
  u32 *totals = shared().totals, *of_warp = shared().counts[threadIdx.x / WARP];
  for (u32 key = threadIdx.x; key < keys; key += blockDim.x) {
    totals[key] = s.round == 0 ? 0 : f.received[block + key];
  }
  for (u32 tile = 0; tile < v.tokens * f.top_k; tile += blockDim.x) {
    const u32 i = tile + threadIdx.x;
    const bool is_here = i < v.tokens * f.top_k && v.routes[i].link == HERE;
    const u32 own = is_here ? v.routes[i].pick.place - first : NONE;
    u32 alike = ballot(own < keys);
    for (u32 bit = 1; bit < keys; bit <<= 1) alike &= ballot(own & bit) ^ (own & bit ? 0 : ~0u);

    for (u32 key = lane(); key < keys; key += WARP) of_warp[key] = 0;
    __syncwarp();
    if (own < keys && (alike & lanes_below()) == 0) of_warp[own] = popcount(alike);
    __syncthreads();
    for (u32 key = threadIdx.x; key < keys; key += blockDim.x) {
      u32 total = totals[key];
      for (u32 warp = 0; warp < blockDim.x / WARP; warp++) {
        const u32 count = shared().counts[warp][key];
        shared().counts[warp][key] = total;
        total += count;
      }
      totals[key] = total;
    }
    __syncthreads();
    if (own < keys) v.routes[i].number = of_warp[own] + popcount(alike & lanes_below());
    __syncwarp();
  }
  for (u32 key = threadIdx.x; key < keys; key += blockDim.x) {
    f.received[block + key] = totals[key];
    if (!f.is_pipelined) continue;
    const u32 due = f.expected[block + key];
    if (totals[key] > due) fail(*f.channel, UNCOUNTED, v.source, 0, 0);
    if (totals[key] < due && s.round + 1 == s.rounds) fail(*f.channel, MISSING, v.source, 0, 0);
  }
}

// Numbers the records of one link's chunks, in both directions. A whole warp calls it.
TENON_INLINE void number_records(const Step& s, const SourceRound& v, u32 link) {
  const Fixed& f = s.fixed;
  const bool to_parent = link == v.position;
  Tally total = {};
  for (u32 tile = 0; tile < v.tokens; tile += WARP) {
    const u32 token = tile + lane();
    u32 rows = 0, leader = 0;
    for (u32 i = token * f.top_k; token < v.tokens && i < (token + 1) * f.top_k; i++) {
      const bool is_behind = to_parent ? v.routes[i].link != NONE : v.routes[i].link == link;
      if (is_behind && rows++ == 0) leader = i;
    }
    const bool travels = to_parent ? token < v.tokens : rows > 0;
    const u32 records = ballot(travels), sums = ballot(travels && rows != 1);
    const Tally before = {total.records + popcount(records & lanes_below()),
                          total.sums + popcount(sums & lanes_below())};
    total = {total.records + popcount(records), total.sums + popcount(sums)};
    if (travels && to_parent) {
      s.routing.replies[first_token(s, v.position) + token] = {lines(f, before), rows == 1};
    } else if (travels) {
      v.routes[leader].number = before.records;
      Term& term = v.terms[token * f.top_k + v.routes[leader].order];
      term.kind = rows == 1 ? Term::LONE_ROW : Term::SUM;
      term.at = lines(f, before);
    }
  }
  if (lane() == 0) tally(s, link) = total;
}

// Lays out the rows by expert and then by source. A whole block calls it.
TENON_INLINE void arrange(const Step& s) {
  const Fixed& f = s.fixed;
  const u32* counts = f.is_pipelined ? f.expected : f.received;
  u32 *of_warps = shared().totals, end = 0;
  for (u32 tile = 0; tile < f.local_experts; tile += blockDim.x) {
    const u32 expert = tile + threadIdx.x, sources = expert < f.local_experts ? f.ranks : 0;
    u32 rows = 0;
    for (u64 source = 0; source < sources; source++) rows += counts[source * f.width + 1 + expert];
    const u32 padded = (rows + f.alignment - 1) / f.alignment * f.alignment;

    u32 through = padded;
    for (u32 delta = 1; delta < WARP; delta <<= 1) {
      const u32 below = shuffle_up(through, delta);
      if (lane() >= delta) through += below;
    }
    __syncthreads();
    if (lane() == WARP - 1) of_warps[threadIdx.x / WARP] = through;
    __syncthreads();
    u32 start = end + through - padded;
    for (u32 warp = 0; warp < blockDim.x / WARP; warp++) {
      if (warp < threadIdx.x / WARP) start += of_warps[warp];
      end += of_warps[warp];
    }

    if (expert >= f.local_experts) continue;
    s.rows.offsets[expert] = start;
    s.rows.counts[expert] = rows;
    if (s.tasks & ADDS_LOAD) atomic_add(&f.load[f.local_ids[expert]], u64(rows));
    for (u64 source = 0; source < sources; source++) {
      f.starts[source * f.width + 1 + expert] = start;
      start += counts[source * f.width + 1 + expert];
    }
  }
  if (threadIdx.x == 0) s.rows.offsets[f.local_experts] = end;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) ep_arrange(Step s) { arrange(s); }

// Whether every other block has already made this call, in which case their writes are visible.
TENON_INLINE bool is_last_block(const Fixed& f) {
  if (gridDim.x == 1) return true;
  bool is_last = false;
  if (threadIdx.x == 0) {
    fence();
    is_last = atomic_add(f.finished_blocks, 1) == gridDim.x - 1;
    fence();
    if (is_last) *f.finished_blocks = 0;
  }
  return broadcast(is_last);
}

TENON_INLINE u32 tokens_in_round(const Step& s, u32 position) {
  const Fixed& f = s.fixed;
  if (*f.halted) return 0;
  if (position == 0) return s.depth;
  return least(reinterpret_cast<const Header*>(f.arrived[position])->count, f.chunk);
}

// Routing is a chain of dependent loads, and the model's layers between two dispatches evict all of
// their data from the cache. Prefetching lets those misses overlap.
TENON_INLINE void prefetch_tables(const Step& s, u32 position) {
  constexpr u32 CACHE_LINE = 128;
  const auto all = [](const void* start, u64 bytes) {
    for (u64 at = threadIdx.x * CACHE_LINE; at < bytes; at += blockDim.x * CACHE_LINE) {
      prefetch(static_cast<const char*>(start) + at);
    }
  };
  const Fixed& f = s.fixed;
  if (position == 0 && !s.picks.earlier) {
    const u64 first = u64(s.round) * f.chunk * f.top_k, picks = s.depth * f.top_k;
    all(static_cast<const char*>(s.picks.ids) + first * s.picks.id_bytes, picks * s.picks.id_bytes);
    all(s.picks.weights + first, picks * sizeof(float));
    all(f.first_replicas, (f.experts + 1) * sizeof(u32));
    all(f.replicas, f.experts * sizeof(Pick));
  }
  all(f.branches + u64(position) * f.ranks, f.ranks * sizeof(u32));
  all(f.first_children + position, 2 * sizeof(u32));
  all(f.local_ids, f.local_experts * sizeof(u32));
  all(f.links + position, sizeof(Link));
  if (threadIdx.x == blockDim.x - 1) prefetch(f.channel->broken);
}

// Fills the routing tables for one round. Each source has a block of threads.
extern "C" __global__ void __launch_bounds__(THREADS, 1) ep_route(Step s) {
  const Fixed& f = s.fixed;
  const u32 position = s.positions.start + blockIdx.x;
  prefetch_tables(s, position);
  const u64 first = first_token(s, position) * f.top_k;
  const SourceRound v = {position, f.links[position].source,
                         broadcast(tokens_in_round(s, position)), s.routing.routes + first,
                         s.routing.terms + first};
  find_routes(s, v);
  __syncthreads();
  order_terms(f, v);
  __syncthreads();
  for (u32 expert = 0; expert < f.local_experts; expert += KEYS) {
    number_rows(s, v, expert, least(KEYS, f.local_experts - expert));
  }
  const u32 child = f.first_children[position], children = f.first_children[position + 1] - child;
  for (u32 i = threadIdx.x / WARP; i < children + (position > 0); i += blockDim.x / WARP) {
    number_records(s, v, i < children ? child + i : position);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    // After a fault the numbers may be out of bounds, so no token may move.
    if (failed(*f.channel)) {
      tally(s, position) = {};
    } else if (position == 0) {
      tally(s, position) = {v.tokens, 0};
    }
  }
  if (s.tasks & ARRANGES && is_last_block(f)) arrange(s);
}
