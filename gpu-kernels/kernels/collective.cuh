// What the kernels of collectives and messages share: rings on a channel, and the loop of a block.
//
// A call is cut into *slices*, which go to its *workers* in turn. A worker is the part that one
// block plays, and it deals only with the worker of the same number on other ranks. So no block waits
// for another of its grid, and a grid of any size will do: a block takes several workers in order.
//
// Each worker has a *ring* of slots from each peer, in this rank's window. The writer fills a slot
// and raises FILLED, and the reader raises FREED once it has used the bytes. A slot starts with a
// header, which the reader compares with its own call before it touches the data.
//
// A *sequence* is the calls that use one set of rings, one after another. All that it counts is in
// device memory, so a replayed graph and an eager rank keep in step.
//
// The first warp of a block *leads*: it waits for peers, and describes one job at a time, which the
// whole block carries out. A launch with `patience` gives up a wait after so many polls, and keeps
// its place, so that launching it again goes on from there.

#pragma once

#include "channel.cuh"
#include "reduce.cuh"

namespace tenon::collective {

constexpr u32 THREADS = 512, WARPS = THREADS / WARP;
constexpr u32 SLOTS = 2, HEADER_BYTES = 128;

// The signals of a worker.
enum Signal : u32 { FILLED, FREED, SIGNALS };

// The codes of faults. STARVED has the peer, the call's number and the timeout as its details.
enum Failure : u64 { STARVED = 256, DIFFERS, OVERLAPS };

// The engine's `Call`, which kernels only compare.
struct Call {
  u64 words[3];
};

struct Header {
  Call call;
  // How many calls the sequence had completed before.
  u64 number;
  // The size of the whole block or message of which this is a slice.
  u64 whole;
};

// Host memory, in which a sequence's kernels explain themselves.
struct Report {
  // The id of the last call with `patience` that is complete.
  u64 completed;
  // The peer for which a launch with `patience` gave up waiting.
  u64 awaited;
  // Whether a launch with `patience` has moved any data. The host clears it.
  u64 has_moved;
  // Whether a call without `patience` has ended unfinished.
  u64 lost;
  // For the fault DIFFERS.
  Header theirs, mine;
};

// How far a worker has come in the present call.
struct Place {
  // How many of its slices it has finished, and where it is in the next.
  u64 turn;
  u32 phase, step;
  // One more than the number of the last call that it has finished.
  u64 finished;
};

// What one worker has exchanged with one peer.
struct Link {
  u64 sent, received;
  // For a plan: how many receives and sends of the present phase are done.
  u32 cursors[2];
};

struct Counters {
  // The id of the call that has begun and is not complete, or zero.
  u64 owner;
  // How many calls are complete.
  u64 number;
  // How many workers have finished the call, in the high half, and how many blocks of this launch
  // have ended, in the low.
  u64 ended;
  // How many calls with `patience` the callers' streams have reached, and how many are complete.
  u64 requested, served;
  // Whether a block has filled the report's headers.
  u64 has_reported;
};

struct Sequence {
  const Channel* channel;
  Counters* counters;
  Place* places;
  // For each worker, one for each rank.
  Link* links;
  Report* report;
  // Where the rings start in a window, and where their copies do, from which slots are put to a
  // peer whose window is not mapped.
  u64 incoming, outgoing;
  // The data of a slot.
  u32 slot_bytes;
  u32 first_signal;
};

// One launch for a call.
struct Attempt {
  Sequence sequence;
  Call call;
  // Differs from that of any other call, and is not zero.
  u64 id;
  u64 timeout_ns;
  u32 workers;
  // Zero to wait until the deadline.
  u32 patience;
  // Whether it is in a graph, which the host cannot keep behind the calls that it launches itself.
  u64 is_captured;
};

struct Copy {
  u64 to, from, bytes;
};

// The shared memory of a block. A reduction's operands follow it.
struct alignas(16) Shared {
  enum Job : u32 { COPY, REDUCE, FOLD, MERGE, STOP };

  Channel channel;
  u64 number;
  Job job;
  // The number of copies or operands.
  u32 count;
  reduce::Operand into;
  u32 bytes;
  // One for each lane of the widest warp.
  Copy copies[64];

  TENON_INLINE reduce::Operand* operands() { return reinterpret_cast<reduce::Operand*>(this + 1); }
};

enum Outcome { WORK, DONE, STOPPED };

TENON_INLINE u32 lane() { return threadIdx.x % WARP; }
TENON_INLINE u32 lowest(Lanes lanes) { return popcount((lanes & -lanes) - 1); }
TENON_INLINE u64 least(u64 a, u64 b) { return a < b ? a : b; }

// The size of the slice of `width` bytes that starts at `at` of `whole` bytes.
TENON_INLINE u32 slice_of(u64 whole, u64 at, u32 width) {
  return whole > at ? least(whole - at, width) : 0;
}

// The leading warp's state. Every lane calls its methods, except where a method says otherwise.
struct Leader {
  const Attempt& attempt;
  Shared& shared;
  u32 worker;
  Place place = {};
  // What this lane must tell `peer` after the job: nothing, or the signal `owed`.
  int peer = 0;
  Signal owed = SIGNALS;
  u32 owed_bytes = 0;
  bool has_worked = false;

  TENON_INLINE const Channel& channel() const { return shared.channel; }
  TENON_INLINE Link& link(int rank) const {
    return attempt.sequence.links[worker * channel().ranks + rank];
  }
  TENON_INLINE int signal_number(Signal which) const {
    return attempt.sequence.first_signal + worker * SIGNALS + which;
  }

  // Where slot number `count` of the ring from `from` to `to` lies, among the rings.
  TENON_INLINE u64 slot(int from, int to, u64 count) const {
    const u32 ranks = channel().ranks, others = ranks > 1 ? ranks - 1 : 1;
    const u64 ring = worker * others + (from + ranks - to - 1) % ranks;
    return (ring * SLOTS + count % SLOTS) * (HEADER_BYTES + attempt.sequence.slot_bytes);
  }

  // Whether a slot can be sent to `rank`, or received from it. Any lanes may call it.
  TENON_INLINE bool is_ready(int rank, bool sends) const {
    const u64 seen = read_signal(channel(), rank, signal_number(sends ? FREED : FILLED));
    return sends ? link(rank).sent < seen + SLOTS : link(rank).received < seen;
  }

  // The back-off of a loop that waits for peers.
  struct Waiter {
    const Leader& leader;
    SpinWait spin{leader.channel(), STARVED, 0, leader.shared.number, leader.attempt.timeout_ns};

    // Returns whether to poll again. The first lane's `rank` is the one that is blamed.
    TENON_INLINE bool operator()(int rank) {
      bool goes_on = false;
      if (lane() == 0) {
        const u32 patience = leader.attempt.patience;
        spin.a = rank;
        goes_on = spin();
        if (patience != 0 && spin.polls >= patience) {
          leader.attempt.sequence.report->awaited = rank;
          if (leader.has_worked) leader.attempt.sequence.report->has_moved = 1;
          goes_on = false;
        }
      }
      return ballot(goes_on) != 0;
    }
  };

  // Waits until each lane that `wants` to can send to its `rank`, or receive from it.
  TENON_INLINE bool await(bool wants, int rank, bool sends) const {
    for (Waiter keep_waiting{*this};;) {
      wants = wants && !is_ready(rank, sends);
      const Lanes waiting = ballot(wants);
      if (waiting == 0) return true;
      if (!keep_waiting(shuffle(rank, lowest(waiting)))) return false;
    }
  }

  // Takes the next slot to `rank`, which is ready, for a slice of `whole`. Returns where the job must
  // put its `bytes`. Any lanes may call it.
  TENON_INLINE u64 reserve(int rank, u32 bytes, u64 whole) {
    const Sequence& sequence = attempt.sequence;
    const u64 at = slot(channel().rank, rank, link(rank).sent);
    char* theirs = mapped(channel(), rank);
    char* start = theirs ? theirs + sequence.incoming + at
                         : window(channel(), rank) + sequence.outgoing + staged(rank);
    *reinterpret_cast<Header*>(start) = {attempt.call, shared.number, whole};
    peer = rank, owed = FILLED, owed_bytes = bytes;
    return u64(start) + HEADER_BYTES;
  }

  // Where the copy of the next slot to `rank` lies, among the copies.
  TENON_INLINE u64 staged(int rank) const { return slot(rank, channel().rank, link(rank).sent); }

  // Takes the next slot from `rank`, which is ready, and returns where its bytes are. Fails the
  // channel and returns zero unless it is a slice of `whole` in this call. Any lanes may call it.
  TENON_INLINE u64 take(int rank, u64 whole) {
    const Sequence& sequence = attempt.sequence;
    const u64 at = sequence.incoming + slot(rank, channel().rank, link(rank).received);
    const char* start = window(channel(), rank) + at;
    const Header theirs = *reinterpret_cast<const Header*>(start);
    bool agrees = theirs.number == shared.number && theirs.whole == whole;
#pragma unroll
    for (int i = 0; i < 3; i++) agrees &= theirs.call.words[i] == attempt.call.words[i];
    if (agrees) {
      peer = rank, owed = FREED;
      return u64(start) + HEADER_BYTES;
    }
    if (atomic_compare_swap(&sequence.counters->has_reported, 0, 1) == 0) {
      sequence.report->theirs = theirs;
      sequence.report->mine = {attempt.call, shared.number, whole};
      fail(channel(), DIFFERS, rank, u64(sequence.report), 0);
    }
    return 0;
  }

  // Makes the job the copies of all the lanes. A lane with none gives no bytes.
  TENON_INLINE Outcome copy(Copy own) {
    const bool counts = own.bytes > 0 && own.to != own.from;
    const Lanes lanes = ballot(counts);
    if (counts) shared.copies[popcount(lanes & ((Lanes(1) << lane()) - 1))] = own;
    if (lane() == 0) shared.job = Shared::COPY, shared.count = popcount(lanes);
    return WORK;
  }

  // Makes the job a reduction of the first `count` operands. One lane calls it.
  TENON_INLINE void reduce(Shared::Job job, u32 count, reduce::Operand into, u32 bytes) {
    shared.job = job, shared.count = count, shared.into = into, shared.bytes = bytes;
  }

  // Sends one slice to `rank` or receives one from it, once that is possible.
  TENON_INLINE Outcome transfer(int rank, bool sends, u64 address, u32 bytes, u64 whole) {
    if (!await(lane() == 0, rank, sends)) return STOPPED;
    Copy own = {};
    if (lane() == 0) {
      own = sends ? Copy{reserve(rank, bytes, whole), address, bytes}
                  : Copy{address, take(rank, whole), bytes};
    }
    return ballot(lane() == 0 && !sends && own.from == 0) ? STOPPED : copy(own);
  }

  // The part of a collective's first worker: it shows the call to the next rank, and checks that of
  // the rank before. Calls that differ may otherwise never exchange a slot.
  TENON_INLINE Outcome check_neighbours() {
    if (place.phase == 2) return DONE;
    const bool sends = place.phase == 0;
    const int ranks = channel().ranks, rank = (channel().rank + (sends ? 1 : ranks - 1)) % ranks;
    const Outcome outcome = transfer(rank, sends, 0, 0, 0);
    place.phase += outcome == WORK;
    return outcome;
  }

  // Tells the peers of the slots that the job has filled or used.
  TENON_INLINE void settle() {
    const Sequence& sequence = attempt.sequence;
    const bool must_put = owed == FILLED && !mapped(channel(), peer);
    for (Lanes lanes = ballot(must_put); lanes != 0; lanes &= lanes - 1) {
      const int rank = shuffle(peer, lowest(lanes));
      const u64 bytes = HEADER_BYTES + (shuffle(owed_bytes, lowest(lanes)) + 15) / 16 * 16;
      const u64 at = sequence.incoming + slot(channel().rank, rank, link(rank).sent);
      put(channel(), rank, at, sequence.outgoing + staged(rank), bytes);
    }
    if (owed != SIGNALS) {
      const u64 count = owed == FILLED ? ++link(peer).sent : ++link(peer).received;
      signal(channel(), peer, signal_number(owed), count);
    }
    owed = SIGNALS;
    has_worked = true;
    sync_warp();
  }
};

template <class Word>
TENON_INLINE void copy_words(const Copy& copy, u32 start, u32 end, u32 thread, u32 threads) {
  // The loads that a thread has under way. More would spill registers.
  constexpr int IN_FLIGHT = 4;
  const u32 step = threads * sizeof(Word);
  for (u32 at = start + thread * sizeof(Word); at < end; at += IN_FLIGHT * step) {
    Word words[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      const auto from = reinterpret_cast<const Word*>(copy.from + at + i * step);
      if (at + i * step >= end) continue;
      if constexpr (sizeof(Word) == 16) words[i] = load16(from); else words[i] = *from;
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      const auto to = reinterpret_cast<Word*>(copy.to + at + i * step);
      if (at + i * step >= end) continue;
      if constexpr (sizeof(Word) == 16) store16(to, words[i]); else *to = words[i];
    }
  }
}

// Shares the copies of a job among the warps, so that all peers are served at once.
TENON_INLINE void run_copies(const Shared& shared) {
  if (shared.count == 0) return;
  const u32 threads = WARP * (shared.count < WARPS ? WARPS / shared.count : 1);
  const u32 teams = THREADS / threads, team = threadIdx.x / threads, thread = threadIdx.x % threads;
  for (u32 i = team; team < teams && i < shared.count; i += teams) {
    const Copy copy = shared.copies[i];
    const u32 bytes = copy.bytes, misalignment = (copy.to | copy.from) % 16;
    const u32 wide = misalignment == 0 ? bytes / 16 * 16 : 0;
    const u32 narrow = misalignment % 4 == 0 ? bytes / 4 * 4 : 0;
    copy_words<Bytes16>(copy, 0, wide, thread, threads);
    copy_words<u32>(copy, wide, narrow, thread, threads);
    copy_words<u8>(copy, narrow, bytes, thread, threads);
  }
}

// Joins a block to its call. Returns whether it may go on. One thread calls it.
TENON_INLINE bool enter(const Attempt& attempt, Shared& shared) {
  Counters& counters = *attempt.sequence.counters;
  const u64 owner = atomic_compare_swap(&counters.owner, 0, attempt.id);
  shared.channel = *attempt.sequence.channel;
  shared.channel.timeout_ns = attempt.timeout_ns;
  shared.number = counters.number;
  const bool overtakes = attempt.is_captured && counters.requested > counters.served;
  if (overtakes || (owner != 0 && owner != attempt.id)) fail(shared.channel, OVERLAPS, 0, 0, 0);
  return !failed(shared.channel);
}

// Counts a block that has `finished` so many workers. The last block of the launch to end completes
// the call, if all workers have finished. One thread calls it.
TENON_INLINE void leave(const Attempt& attempt, const Shared& shared, u32 blocks, u32 finished) {
  Counters& counters = *attempt.sequence.counters;
  const u64 own = u64(finished) << 32 | 1, ended = atomic_add(&counters.ended, own) + own;
  if (u32(ended) < blocks) return;
  if (ended >> 32 < attempt.workers) {
    counters.ended = ended >> 32 << 32;
    if (attempt.patience == 0) attempt.sequence.report->lost = 1;
    return;
  }
  counters.ended = counters.owner = 0;
  counters.number = shared.number + 1;
  if (attempt.patience != 0) {
    counters.served++;
    attempt.sequence.report->completed = attempt.id;
  }
}

// The body of block number `block` of the `blocks` that share a call's workers. The leading warp
// calls `next(leader)` for each job, and all threads call `compute(shared)` for one that reduces.
template <class Next, class Compute>
TENON_INLINE void run(const Attempt& attempt, u32 block, u32 blocks, Next next, Compute compute) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  Leader leader{attempt, shared, block};
  const bool leads = threadIdx.x < WARP;
  bool is_new = true, may_run = false;
  u32 finished = 0;
  if (leads) {
    may_run = ballot(lane() == 0 && enter(attempt, shared)) != 0;
    sync_warp();
  }
  for (;;) {
    if (leads) {
      Outcome outcome = STOPPED;
      while (may_run && leader.worker < attempt.workers) {
        Place& kept = attempt.sequence.places[leader.worker];
        if (is_new) leader.place = kept;
        is_new = false;
        sync_warp();
        const bool was_finished = leader.place.finished == shared.number + 1;
        outcome = was_finished ? DONE : next(leader);
        if (outcome == WORK) break;
        if (lane() == 0) kept = outcome == DONE ? Place{0, 0, 0, shared.number + 1} : leader.place;
        if (outcome == STOPPED) break;
        finished += !was_finished;
        leader.worker += blocks;
        is_new = true;
      }
      if (outcome != WORK && lane() == 0) shared.job = Shared::STOP;
    }
    __syncthreads();
    if (shared.job == Shared::STOP) break;
    shared.job == Shared::COPY ? run_copies(shared) : compute(shared);
    __syncthreads();
    if (leads) leader.settle();
  }
  if (threadIdx.x == 0) leave(attempt, shared, blocks, finished);
}

}  // namespace tenon::collective
