// The send kernels of low-latency mode. Each block writes some consecutive records of each chunk,
// straight into a peer's window if that is mapped. Otherwise it puts them as soon as it has staged
// them, while other blocks are still writing theirs. The block that finishes last signals the
// peers.

#include "ep_ll.cuh"
#include "ep_routing.cuh"
#include "ep_sums.cuh"

using namespace tenon;

// Whether every other block has already made this call, in which case their writes are visible.
TENON_INLINE bool is_last_block(const Fixed& f) {
  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    fence();
    is_last = atomic_add(f.finished_blocks, 1) == gridDim.x - 1;
    if (is_last) {
      fence();
      *f.finished_blocks = 0;
    }
  }
  return broadcast(is_last);
}

// Ends a send kernel. Its last block signals all the chunks, and moves on to the rings' next slots.
TENON_INLINE void signal_chunks(const Fixed& f) {
  if (!is_last_block(f)) return;
  for (u32 peer = threadIdx.x; peer < f.ranks; peer += blockDim.x) {
    if (peer != f.rank) signal(*f.channel, peer, WRITTEN, ++f.rings[peer].written);
  }
}

// Sends the bytes from `start` to `end` of a chunk, if it is staged. A whole warp calls it.
TENON_INLINE void put_staged(const Fixed& f, u32 peer, const SendSlot& send, u64 start, u64 end) {
  if (send.is_staged && start < end) {
    put(*f.channel, peer, send.target + start, send.source + start, end - start);
  }
}

// The index of this warp, such that the first warps of the grid are all in different blocks.
TENON_INLINE u32 warp_across_blocks() { return warp_in_block() * gridDim.x + blockIdx.x; }

// ---- Dispatch
//
// The index of a row or record is the count of earlier picks of its kind. Every block reads all the
// picks, which are a few KiB, and counts those before its own tokens. Atomics are used only for
// such totals, so no index depends on timing.

// Fills the workspace with all of this rank's picks, and with empty counts.
TENON_INLINE void read_picks(const Step& s, const Workspace& w) {
  const Fixed& f = s.fixed;
  for (u32 i = threadIdx.x; i < f.ranks * f.counts_stride; i += blockDim.x) {
    w.counts[i] = w.earlier[i] = 0;
  }
  for (u32 rank = blockDim.x - 1 - threadIdx.x; rank < f.ranks; rank += blockDim.x) {
    w.destinations[rank] = {rank == f.rank ? SendSlot{f.kept} : send_slot(f, {f.rank, rank})};
  }
  for (u32 i = threadIdx.x; i < s.tokens * f.top_k; i += blockDim.x) {
    const Pick pick = own_pick(s, i);
    w.picks[i] = pick;
    w.links[i] = pick.local_expert == NO_EXPERT ? NONE : f.next_hops[pick.rank];
  }
}

// The picks of one token that take some link.
struct Siblings {
  u32 count;
  // How many of them come before a given pick, and how many other picks have earlier terms.
  u32 before, on_earlier_links;
};

TENON_INLINE Siblings siblings(const Fixed& f, const Workspace& w, u32 token, u32 link, u32 pick) {
  Siblings found = {};
  for (u32 other = token * f.top_k; other < (token + 1) * f.top_k; other++) {
    const u32 theirs = w.links[other];
    found.count += theirs == link;
    found.before += theirs == link && other < pick;
    found.on_earlier_links += theirs < link;
  }
  return found;
}

// Counts the rows and records of some `tokens`: as earlier ones if they come before token `next`,
// and also in the totals if `in_totals`.
TENON_INLINE void count_picks(const Step& s, const Workspace& w, Range tokens, u32 next,
                              bool in_totals) {
  const Fixed& f = s.fixed;
  for (u32 i = tokens.start * f.top_k + threadIdx.x; i < tokens.end * f.top_k; i += blockDim.x) {
    const Pick pick = w.picks[i];
    if (pick.local_expert == NO_EXPERT) continue;
    const bool is_earlier = i < next * f.top_k;
    const u64 expert = count_index(f, pick.rank, pick.local_expert);
    if (in_totals) atomic_add(&w.counts[expert], 1);
    if (is_earlier) atomic_add(&w.earlier[expert], 1);
    if (s.tasks & IS_LOCAL) continue;

    const Siblings same = siblings(f, w, i / f.top_k, w.links[i], i);
    const auto add_record = [&](RecordCounts& to) {
      atomic_add(&to.records, 1);
      if (same.count > 1) atomic_add(&to.sums, 1);
    };
    if (same.before == 0 && in_totals) add_record(w.destinations[pick.rank].total);
    if (same.before == 0 && is_earlier) add_record(w.destinations[pick.rank].earlier);
  }
}

// Routes pick `i`, of the batch that starts at token `first`: writes its entries in the handle and
// in its record, and returns where the token's values must go on its account.
TENON_INLINE Target route_pick(const Step& s, const Workspace& w, u32 first, u32 i) {
  const Fixed& f = s.fixed;
  const Pick pick = w.picks[i];
  const u32 token = i / f.top_k, link = w.links[i];
  const Siblings same = siblings(f, w, token, link, i);
  Term& term = s.routing.terms[token * f.top_k + same.on_earlier_links + same.before];
  s.routing.routes[i].pick = pick;
  if (link == NONE) {
    term = {};
    return {};
  }

  const u64 expert = count_index(f, pick.rank, pick.local_expert);
  u32 number = w.earlier[expert];
  for (u32 other = first * f.top_k; other < i; other++) {
    const Pick theirs = w.picks[other];
    number += theirs.rank == pick.rank && theirs.local_expert == pick.local_expert;
  }
  if (s.tasks & IS_LOCAL) {
    const u32 row = w.starts[expert] + number;
    term = {Term::ROW, HERE, row, pick.weight};
    s.rows.weights[row] = pick.weight;
    return row_target(s, row);
  }

  const Destination& to = w.destinations[pick.rank];
  RecordCounts before = to.earlier;
  for (u32 other = first; other < token; other++) {
    const u32 rows = siblings(f, w, other, link, 0).count;
    before = {before.records + (rows > 0), before.sums + (rows > 1)};
  }
  char* record = to.send.slot + f.records_at + before.records * s.record;
  RecordRow* rows = reinterpret_cast<RecordRow*>(record + sizeof(RecordHead));
  rows[same.before] = {pick.local_expert, number, pick.weight};
  // A token travels to a rank once, with its first pick there. The terms of this rank's own rows
  // are left to the receive kernel.
  const u32 reply = link == HERE ? token : lines(f, before);
  const Term::Kind kind = same.count == 1 ? Term::LONE_ROW : Term::SUM;
  term = link != HERE && same.before == 0 ? Term{kind, link, reply, pick.weight} : Term{};
  if (same.before > 0) return {};
  *reinterpret_cast<RecordHead*>(record) = {same.count, reply};
  return record_target(s, record);
}

// Reads each token of a `batch` once, and writes it to all its targets. Only in FP8 does it matter
// that the tokens are of type `T`.
template <class T, bool FP8 = true>
TENON_INLINE void move_batch(const Step& s, const Workspace& w, Range batch) {
  // A part is small, so that a single token keeps all the warps of a block busy.
  using Small = Part<FP8, FP8 ? 1 : 2>;
  const u32 parts = Small::count(s), top_k = s.fixed.top_k;
  for (u32 i = warp_in_block(); i < (batch.end - batch.start) * parts; i += warps_in_block()) {
    Small part = {i % parts};
    part.template load_input<T>(s, batch.start + i / parts);
    for (u32 pick = 0; pick < top_k; pick++) {
      const Target to = w.targets[i / parts * top_k + pick];
      if (to.values) part.store(s, to.values, to.scales);
    }
  }
}

// Starts to bring the batch that begins at token `first` into the cache, while it is routed.
TENON_INLINE void prefetch_batch(const Step& s, u32 first, u32 end) {
  const u64 len = s.fixed.hidden * (s.fixed.element == F32 ? sizeof(float) : sizeof(u16));
  prefetch_all(s.input + first * len, least(BATCH, end - first) * len);
}

// Sends the block's `own` tokens, a batch at a time.
TENON_INLINE void send_batches(const Step& s, const Workspace& w, Range own) {
  const Fixed& f = s.fixed;
  for (u32 rank = threadIdx.x; rank < f.ranks; rank += blockDim.x) {
    w.destinations[rank].unsent = w.destinations[rank].earlier.records;
  }
  for (u32 first = own.start; first < own.end; first += BATCH) {
    const Range batch = {first, least(first + BATCH, own.end)};
    for (u32 i = threadIdx.x; i < (batch.end - first) * f.top_k; i += blockDim.x) {
      w.targets[i] = route_pick(s, w, first, first * f.top_k + i);
    }
    __syncthreads();
    prefetch_batch(s, batch.end, own.end);
    if (s.scales == 0) {
      move_batch<float, false>(s, w, batch);
    } else {
      CALL_TYPED(f, move_batch, s, w, batch);
    }
    count_picks(s, w, batch, batch.end, false);
    __syncthreads();
    for (u32 rank = warp_in_block(); rank < f.ranks; rank += warps_in_block()) {
      Destination& to = w.destinations[rank];
      const u32 start = to.unsent, end = to.earlier.records;
      put_staged(f, rank, to.send, f.records_at + start * s.record, f.records_at + end * s.record);
      sync_warp();
      if (lane() == 0) to.unsent = end;
    }
  }
}

// Sends the header and the counts of each chunk. The whole grid calls it.
TENON_INLINE void send_counts(const Step& s, const Workspace& w) {
  const Fixed& f = s.fixed;
  for (u32 rank = warp_across_blocks(); rank < f.ranks; rank += warps_in_grid()) {
    const Destination& to = w.destinations[rank];
    u32* counts = reinterpret_cast<u32*>(to.send.slot + sizeof(Header));
    for (u32 expert = lane(); expert < f.counts_stride - 1; expert += WARP) {
      counts[expert] = w.counts[count_index(f, rank, expert)];
    }
    if (lane() == 0) {
      write_header(s, to.send.slot, f.rank, to.total.records);
      if (rank != f.rank) record_counts(s, f.next_hops[rank]) = to.total;
    }
    put_staged(f, rank, to.send, 0, f.records_at);
  }
}

extern "C" __global__ void __launch_bounds__(LL_THREADS, 1) ep_ll_send_tokens(Step step) {
  const Step& s = in_place(step);
  const Fixed& f = s.fixed;
  const Workspace w = workspace(f);
  const u32 first = least(blockIdx.x * s.share, s.tokens);
  const Range own = {first, least(first + s.share, s.tokens)};
  const bool is_local = s.tasks & IS_LOCAL, leads = blockIdx.x == 0;
  prefetch_tables(s, 0);
  prefetch_batch(s, own.start, own.end);
  if (leads) {
    prefetch_all(f.dispatches, sizeof(u64));
    prefetch_all(f.local_ids, f.local_experts * sizeof(u32));
  }
  if (!is_local && *f.halted) return;

  read_picks(s, w);
  __syncthreads();
  count_picks(s, w, {0, s.tokens}, own.start, true);
  __syncthreads();
  if (is_local) {
    arrange(s, w.counts, w.starts, leads);
    __syncthreads();
  }
  if (leads && threadIdx.x == blockDim.x - 1) {
    record_counts(s, 0) = {s.tokens, 0};
    if (s.tasks & IS_NEW) *s.routing.dispatch = ++*f.dispatches;
  }
  send_batches(s, w, own);
  if (is_local) return pad(s, w.counts, w.starts);
  send_counts(s, w);
  signal_chunks(f);
}

// ---- Combine

template <class T>
TENON_INLINE void gather_records(const Step& s, u32 position, Range records) {
  const u32 parts = result_parts<T>(s.fixed), items = (records.end - records.start) * parts;
  for (u32 item = warp_in_block(); item < items; item += warps_in_block()) {
    gather<T>(s, position, records.start + item / parts, item % parts);
  }
}

// Sends the results for some `records` of the source at `position`. A whole block calls it.
TENON_INLINE void send_results(const Step& s, u32 position, Range records) {
  const Fixed& f = s.fixed;
  CALL_TYPED(f, gather_records, s, position, records);
  if (position == 0) return;
  const Link link = f.links[position];
  const SendSlot send = send_slot(f, link);
  if (!send.is_staged) return;
  __syncthreads();
  if (warp_in_block() == 0) {
    const Reply* replies = s.routing.replies + first_token(s, position);
    const Reply last = replies[records.end - 1];
    const u64 end = last.line * LINE + (last.is_lone ? f.lone_record : f.sum_record);
    put_staged(f, link.peer, send, sizeof(Header) + replies[records.start].line * LINE,
               sizeof(Header) + end);
  }
}

// The step's positions include this rank's own only if it keeps their sums for a second half.
extern "C" __global__ void __launch_bounds__(LL_THREADS, 1) ep_ll_send_results(Step step) {
  const Step& s = in_place(step);
  const Fixed& f = s.fixed;
  prefetch_all(s.routing.record_counts, f.ranks * sizeof(RecordCounts));
  if (*f.halted) return;
  for (u32 position = 1 + warp_across_blocks(); position < f.ranks; position += warps_in_grid()) {
    const Link link = f.links[position];
    const SendSlot send = send_slot(f, link);
    if (lane() == 0) write_header(s, send.slot, link.source, record_counts(s, position).records);
    put_staged(f, link.peer, send, 0, sizeof(Header));
  }
  // The sources take turns, so that the shares that have records come first, and all links are
  // busy.
  const u32 sources = s.positions.end - s.positions.start;
  const u32 shares = sources * ((f.chunk - 1) / s.share + 1);
  for (u32 share = blockIdx.x; share < shares; share += gridDim.x) {
    const u32 position = s.positions.start + share % sources, first = share / sources * s.share;
    const u32 records = record_counts(s, position).records;
    if (first < records) send_results(s, position, {first, least(first + s.share, records)});
  }
  signal_chunks(f);
}
