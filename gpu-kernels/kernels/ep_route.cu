// Routing in throughput mode: finds each pick's row, and each token's record in each chunk, for
// dispatch and for combine.
//
// The index of a row or record is the count of earlier picks of its kind, found by ballots and
// prefix sums, so no index depends on timing. Atomics are used only for totals.

#include "ep_routing.cuh"

using namespace tenon;

constexpr int THREADS = 1024;
// The most experts whose rows are numbered in one pass over the routes.
constexpr u32 KEYS = 256;

// A block's shared memory. Only the warps that it has need their row of `counts`.
struct Shared {
  BlockScratch scratch;
  u32 totals[KEYS];
  u32 counts[THREADS / WARP][KEYS];
};

TENON_INLINE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

// Adds up this rank's rows for each expert of each rank, in `expected`.
extern "C" __global__ void __launch_bounds__(THREADS, 1) ep_count(Step step) {
  const Step& s = in_place(step);
  const Fixed& f = s.fixed;
  const u32 first = blockIdx.x * blockDim.x + threadIdx.x;
  for (u32 index = first; index < s.tokens * f.top_k; index += gridDim.x * blockDim.x) {
    const Pick pick = own_pick(s, index);
    if (pick.local_expert != NO_EXPERT) {
      atomic_add(&f.expected[count_index(f, pick.rank, pick.local_expert)], 1);
    }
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
      const char* record = f.arrived[v.position] + f.records_at + i / f.top_k * s.record;
      pick = reinterpret_cast<const Pick*>(record)[i % f.top_k];
    }
    u32 link = NONE;
    if (pick.local_expert != NO_EXPERT) {
      if (pick.rank >= f.ranks) {
        fail(*f.channel, UNKNOWN_RANK, f.links[v.position].peer, 0, 0);
      } else if (pick.rank == f.rank && pick.local_expert >= f.local_experts) {
        fail(*f.channel, UNCOUNTED, v.source, 0, 0);
      } else {
        link = f.next_hops[u64(v.position) * f.ranks + pick.rank];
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
  const u64 block = count_index(f, v.source, first);
  u32 *totals = shared().totals, *of_warp = shared().counts[warp_in_block()];
  for (u32 key = threadIdx.x; key < keys; key += blockDim.x) {
    totals[key] = s.round == 0 ? 0 : f.received[block + key];
  }
  for (u32 tile = 0; tile < v.tokens * f.top_k; tile += blockDim.x) {
    const u32 i = tile + threadIdx.x;
    const bool is_here = i < v.tokens * f.top_k && v.routes[i].link == HERE;
    const u32 own = is_here ? v.routes[i].pick.local_expert - first : NONE;
    Lanes alike = ballot(own < keys);
    for (u32 bit = 1; bit < keys; bit <<= 1) {
      alike &= ballot(own & bit) ^ (own & bit ? 0 : ~Lanes(0));
    }

    for (u32 key = lane(); key < keys; key += WARP) of_warp[key] = 0;
    sync_warp();
    if (own < keys && (alike & lanes_below()) == 0) of_warp[own] = popcount(alike);
    __syncthreads();
    for (u32 key = threadIdx.x; key < keys; key += blockDim.x) {
      u32 total = totals[key];
      for (u32 warp = 0; warp < warps_in_block(); warp++) {
        const u32 count = shared().counts[warp][key];
        shared().counts[warp][key] = total;
        total += count;
      }
      totals[key] = total;
    }
    __syncthreads();
    if (own < keys) v.routes[i].number = of_warp[own] + popcount(alike & lanes_below());
    sync_warp();
  }
  for (u32 key = threadIdx.x; key < keys; key += blockDim.x) {
    f.received[block + key] = totals[key];
    const u32 due = f.expected[block + key];
    if (totals[key] > due) fail(*f.channel, UNCOUNTED, v.source, 0, 0);
    if (totals[key] < due && s.round + 1 == s.rounds) fail(*f.channel, MISSING, v.source, 0, 0);
  }
}

// Numbers the records of one link's chunks, in both directions. A whole warp calls it.
TENON_INLINE void number_records(const Step& s, const SourceRound& v, u32 link) {
  const Fixed& f = s.fixed;
  const bool to_parent = link == v.position;
  RecordCounts total = {};
  for (u32 tile = 0; tile < v.tokens; tile += WARP) {
    const u32 token = tile + lane();
    u32 rows = 0, leader = 0;
    for (u32 i = token * f.top_k; token < v.tokens && i < (token + 1) * f.top_k; i++) {
      const bool is_behind = to_parent ? v.routes[i].link != NONE : v.routes[i].link == link;
      if (is_behind && rows++ == 0) leader = i;
    }
    const bool travels = to_parent ? token < v.tokens : rows > 0;
    const Lanes records = ballot(travels), sums = ballot(travels && rows != 1);
    const RecordCounts before = {total.records + popcount(records & lanes_below()),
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
  if (lane() == 0) record_counts(s, link) = total;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) ep_arrange(Step step) {
  const Step& s = in_place(step);
  arrange(s, s.fixed.expected, s.fixed.starts, true);
}

TENON_INLINE u32 tokens_in_round(const Step& s, u32 position) {
  const Fixed& f = s.fixed;
  if (*f.halted) return 0;
  if (position == 0) return s.depth;
  return least(reinterpret_cast<const Header*>(f.arrived[position])->count, f.chunk);
}

// Fills the routing tables for one round of one source. A whole block calls it.
TENON_INLINE void route(const Step& s, u32 position) {
  const Fixed& f = s.fixed;
  prefetch_tables(s, position);
  prefetch_all(f.first_children + position, 2 * sizeof(u32));
  prefetch_all(f.links + position, sizeof(Link));
  if (threadIdx.x == blockDim.x - 1) prefetch(f.channel->broken);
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
  for (u32 i = warp_in_block(); i < children + (position > 0); i += warps_in_block()) {
    number_records(s, v, i < children ? child + i : position);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    // After a fault the numbers may be out of bounds, so no token may move.
    if (failed(*f.channel)) {
      record_counts(s, position) = {};
    } else if (position == 0) {
      record_counts(s, position) = {v.tokens, 0};
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) ep_route(Step step) {
  const Step& s = in_place(step);
  for (u32 i = s.positions.start + blockIdx.x; i < s.positions.end; i += gridDim.x) route(s, i);
}
