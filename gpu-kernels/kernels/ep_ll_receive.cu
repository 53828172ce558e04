// The receive kernels of low-latency mode. Every block waits for the peers' signals by itself, and
// then takes its share of the data.

#include "ep_ll.cuh"
#include "ep_routing.cuh"
#include "ep_sums.cuh"

using namespace tenon;

// Waits for the chunks that answer those which the send kernel has just written. All blocks store
// the same slots in `arrived`. It ends with a barrier.
TENON_INLINE void receive_chunks(const Step& s) {
  const Fixed& f = s.fixed;
  for (u32 i = s.incoming.start + threadIdx.x; i < s.incoming.end; i += blockDim.x) {
    receive_chunk(s, i, f.rings[f.links[i].peer].written - 1);
  }
  __syncthreads();
}

// Whether the channel has failed, in which case no later kernel may write a chunk or trust the
// handle's tables. A whole block calls it, and it includes a barrier.
TENON_INLINE bool halts(const Fixed& f) {
  const bool has_failed = threadIdx.x == 0 && failed(*f.channel);
  if (has_failed) *f.halted = true;
  return broadcast(has_failed);
}

// ---- Dispatch

TENON_INLINE const char* chunk_at(const Fixed& f, u32 position) {
  return position == 0 ? f.kept : f.arrived[position];
}

// Copies each source's counts of rows and of records into the workspace.
TENON_INLINE void read_counts(const Fixed& f, const Workspace& w) {
  for (u32 position = threadIdx.x; position < f.ranks; position += blockDim.x) {
    const Header* header = reinterpret_cast<const Header*>(chunk_at(f, position));
    w.records[position] = least(header->count, f.chunk);
  }
  for (u32 i = threadIdx.x; i < f.ranks * f.local_experts; i += blockDim.x) {
    const u32 position = i / f.local_experts, expert = i % f.local_experts;
    const u32* counts = reinterpret_cast<const u32*>(chunk_at(f, position) + sizeof(Header));
    w.counts[count_index(f, f.links[position].source, expert)] = counts[expert];
  }
}

// Fails the channel for a record whose indices are out of bounds.
TENON_INLINE void refuse_record(const Fixed& f, u32 source) {
  fail(*f.channel, UNCOUNTED, source, 0, 0);
  *f.halted = true;
}

// Copies one part of a record to all its rows. A whole warp calls it. The warp that has the first
// part also stores the rows' weights, and what combine needs to send their results back.
template <class Large>
TENON_INLINE void deliver(const Step& s, const Workspace& w, u32 position, u32 record, u32 index) {
  const Fixed& f = s.fixed;
  const char* from = chunk_at(f, position) + f.records_at + record * s.record;
  const RecordHead head = *reinterpret_cast<const RecordHead*>(from);
  const RecordRow* picks = reinterpret_cast<const RecordRow*>(from + sizeof(RecordHead));
  Large part = {index};
  part.load(s, from + f.token_at);

  const u32 source = f.links[position].source;
  const u64 last_reply = (f.chunk - 1) * (position == 0 ? 1 : f.sum_record / LINE);
  if (head.reply > last_reply) return refuse_record(f, source);
  const u64 entry = position == 0 ? head.reply : first_token(s, position) + record;
  if (index == 0 && lane() == 0) s.routing.replies[entry] = {head.reply, head.rows == 1};

  // Each lane finds one row, and then the whole warp writes to each row in turn.
  for (u32 tile = 0; tile < f.top_k; tile += WARP) {
    const u32 order = tile + lane();
    const RecordRow pick = picks[least(order, f.top_k - 1)];
    bool has_row = order < least(head.rows, f.top_k);
    u32 row = NONE;
    if (has_row && pick.local_expert < f.local_experts) {
      row = w.starts[count_index(f, source, pick.local_expert)] + pick.number;
    }
    if (has_row && row >= f.max_rows) {
      refuse_record(f, source);
      has_row = false;
    }
    if (index == 0 && has_row) {
      s.rows.weights[row] = pick.weight;
      s.routing.terms[entry * f.top_k + order] = {Term::ROW, HERE, row, pick.weight};
    } else if (index == 0 && position > 0 && order < f.top_k) {
      s.routing.terms[entry * f.top_k + order] = {};
    }
    for (Lanes left = ballot(has_row); left != 0; left &= left - 1) {
      const Target to = row_target(s, shuffle(row, lowest(left)));
      part.store(s, to.values, to.scales);
    }
  }
}

// Copies all the records to their rows. The whole grid calls it.
template <bool FP8>
TENON_INLINE void deliver_all(const Step& s, const Workspace& w) {
  // A record has few rows, so it takes large parts to keep enough loads in flight.
  using Large = Part<FP8, 4>;
  const u32 ranks = s.fixed.ranks, parts = Large::count(s);
  u32 longest = 0;
  const auto include = [&](u32 records) { longest = records > longest ? records : longest; };
  for (u32 position = lane(); position < ranks; position += WARP) include(w.records[position]);
  for (u32 mask = 1; mask < WARP; mask <<= 1) include(shuffle_xor(longest, mask));

  for (u32 item = warp_in_grid(); item < longest * ranks * parts; item += warps_in_grid()) {
    const u32 position = item / parts % ranks, record = item / parts / ranks;
    if (record < w.records[position]) deliver<Large>(s, w, position, record, item % parts);
  }
}

// With no rows to fill, it only waits, which keeps this rank in step with its peers.
extern "C" __global__ void __launch_bounds__(LL_THREADS, 1) ep_ll_receive_tokens(Step step) {
  const Step& s = in_place(step);
  const Fixed& f = s.fixed;
  const Workspace w = workspace(f);
  const bool leads = blockIdx.x == 0;
  if (leads) prefetch_all(f.local_ids, f.local_experts * sizeof(u32));
  receive_chunks(s);
  read_counts(f, w);
  if (halts(f) || !s.rows.offsets) return;

  for (u32 position = 1 + threadIdx.x; leads && position < f.ranks; position += blockDim.x) {
    record_counts(s, position) = {w.records[position], 0};
  }
  arrange(s, w.counts, w.starts, leads);
  __syncthreads();
  s.scales == 0 ? deliver_all<false>(s, w) : deliver_all<true>(s, w);
  pad(s, w.counts, w.starts);
}

// ---- Combine

extern "C" __global__ void __launch_bounds__(LL_THREADS, 1) ep_ll_receive_results(Step step) {
  const Step& s = in_place(step);
  const Fixed& f = s.fixed;
  // The experts have evicted the terms from the cache, and there is time to fetch them now.
  if (blockIdx.x == 0) prefetch_all(s.routing.terms, u64(s.tokens) * f.top_k * sizeof(Term));
  receive_chunks(s);
  if (!halts(f)) CALL_TYPED(f, gather_all, s);
}
