// A conduit whose kernels drive the card's own queues: all of it that does not depend on the card.
//
// Each lane is a send ring and a completion ring. Requests are numbered from 0 in 64 bits, and the
// card's short indices and phase bits are derived from that. A thread takes a number, waits for its
// slot to be free, fills it, and publishes it once all earlier ones are. Whoever has a successor
// leaves the doorbell to it, and only a request that rings asks for a completion.
//
// A card may place the writes of one queue pair in any order, as it does under adaptive routing. So
// a word is posted only once all earlier requests have ended, and a put only once those to the same
// bytes have. Both wait before they take a number, since a predecessor may be counting on whoever
// has the next number to ring.
//
// A thread waits only for the card and for threads with lower numbers, which are running. One that
// gives up leaves a gap, and the lane then sends nothing more.

#pragma once

#include "ptx.cuh"

namespace tenon::rma {

// What the host and the kernels tell each other about a peer. It is in the host's memory.
struct Notes {
  u64 abandoned;
  // Zero, or an error completion: its lane plus one in the high half, and its status in the low.
  u64 failure;
};

// The bytes that a request writes, as the peer's addresses.
struct alignas(16) Span {
  u64 start, end;
};

// The ring sizes are powers of two. src/direct/state.rs has the same layout.
struct Lane {
  char* requests;
  const char* completions;
  u64* doorbell;
  // Where the card is told how many completions have been read.
  u64* receipt;
  // The bits that name the queue in each of those two.
  u64 doorbell_tag, receipt_tag;
  // The doorbell record on mlx5, and the table of packet numbers on bnxt_re.
  u64* extra;
  u32 depth, completion_depth, completion_bytes;
  // The most requests under way: fewer than either ring holds, and at least `BATCH`.
  u32 room;

  Notes* notes;
  // The host's copy of `completions_read`. It looks there for failures that no kernel polls for.
  u64* bookmark;
  // The spans of the last `SPANS` requests, in the GPU's memory.
  Span* spans;
  u64 target;
  u32 target_key, first_packet, packet_bytes;
  // The most that one request moves.
  u32 piece_bytes;

  // Requests numbered, plus their packets times 2^COUNT_BITS, modulo 2^64.
  u64 reserved;
  u64 published, ended, completions_read;
  // Held by the one thread that reads completions, which never waits meanwhile.
  u64 polling;
  // Set for good by an error completion, or once the peer is seen to be abandoned.
  u64 stopped;
};

// The lanes follow it, peer by peer. Those of a peer that is not reached are all zeros.
struct State {
  u64 kind;
  u64 source;
  u32 source_key, peers, lanes, unused;
};

// `bytes` from the address `source`, or if `is_word`, the eight bytes of `source` itself.
struct Request {
  u64 target, source;
  u32 target_key, source_key, bytes;
  bool is_word;
};

// A request's number, and its first packet and the one after its last, in their low 24 bits.
struct Ticket {
  u64 number;
  u32 packet, next_packet;
};

struct Completion {
  enum Kind { ABSENT, PROGRESS, FAILURE, OTHER } kind;
  // How many requests have ended, modulo the ring's depth; or the card's own status for a failure.
  u32 value;
};

// ---- What each card's header defines

namespace card {

// Fills the ticket's slot.
TENON_INLINE void encode(const Lane&, Ticket, const Request&, bool signalled);
// Tells the card that `count` requests are ready. A fence has come before.
TENON_INLINE void ring(const Lane&, u64 count);
// Looks at the completion of this number.
TENON_INLINE Completion read(const Lane&, u64 number);
// Hands the first `count` completions back. A fence has come before.
TENON_INLINE void acknowledge(const Lane&, u64 count);

}  // namespace card

// ---- What they define it with

namespace queue {

TENON_INLINE u32 big_endian(u32 v) {
  return v << 24 | (v & 0xff00) << 8 | (v >> 8 & 0xff00) | v >> 24;
}

TENON_INLINE u32 low(u64 value) { return u32(value); }
TENON_INLINE u32 high(u64 value) { return u32(value >> 32); }

// Where entry `number` is in a ring of `depth`, and whether it is on the second, fourth... lap.
TENON_INLINE u32 index_of(u64 number, u32 depth) { return low(number) & (depth - 1); }
TENON_INLINE bool is_odd_lap(u64 number, u32 depth) { return (number & depth) != 0; }

TENON_INLINE const u64* completion_at(const Lane& lane, u64 number) {
  u64 offset = u64(index_of(number, lane.completion_depth)) * lane.completion_bytes;
  return reinterpret_cast<const u64*>(lane.completions + offset);
}

// ---- The queue

// However many threads overlap, every so many requests ring.
constexpr u32 BATCH = 32;
// The spans that a lane remembers: a power of two, and no less than its `room`.
constexpr u32 SPANS = 1024;
// Packet numbers take the other 24 bits of `reserved`.
constexpr int COUNT_BITS = 40;

TENON_INLINE Lane& lane_at(const State& state, u32 index) {
  return reinterpret_cast<Lane*>(const_cast<State*>(&state) + 1)[index];
}

// The whole count in a value of `reserved`, given one that is near it, on either side.
TENON_INLINE u64 count_in(u64 reserved, u64 near) {
  return near + (i64((reserved - near) << (64 - COUNT_BITS)) >> (64 - COUNT_BITS));
}

// One addition takes the slot and the packet numbers, so that both are in the same order.
TENON_INLINE Ticket reserve(Lane& lane, u32 bytes) {
  u32 packets = (bytes - 1) / lane.packet_bytes + 1;
  u64 before = atomic_add(&lane.reserved, u64(packets) << COUNT_BITS | 1);
  u64 number = count_in(before, load_acquire(&lane.ended));
  // The subtraction also takes out what the count has carried into the packets.
  u32 packet = lane.first_packet + u32((before - number) >> COUNT_BITS);
  return {number, packet, packet + packets};
}

// Reads the completions that have come, unless another thread is at it.
TENON_INLINE void poll(const State& state, Lane& lane) {
  if (load_acquire(&lane.polling) || atomic_compare_swap(&lane.polling, 0, 1)) return;
  fence();
  u64 first = load_acquire(&lane.completions_read), next = first, ended = load_acquire(&lane.ended);
  bool stopped = load_acquire(&lane.stopped);
  for (; !stopped; next++) {
    Completion completion = card::read(lane, next);
    if (completion.kind == Completion::ABSENT) break;
    if (completion.kind == Completion::PROGRESS) {
      ended += index_of(completion.value - ended, lane.depth);
    } else if (completion.kind == Completion::FAILURE) {
      u64 which = u64(&lane - &lane_at(state, 0)) % state.lanes;
      if (!load_acquire(&lane.notes->failure)) {
        store_release(&lane.notes->failure, (which + 1) << 32 | completion.value);
      }
      stopped = true;
    }
  }
  if (next != first) {
    // Before any slot is freed, so that the completion ring cannot overflow.
    fence();
    card::acknowledge(lane, next);
    store_release(&lane.completions_read, next);
    store_release(lane.bookmark, next);
    store_release(&lane.ended, ended);
  } else {
    // This load crosses the bus, so it is left until there is nothing better to do.
    stopped = stopped || load_acquire(&lane.notes->abandoned);
  }
  if (stopped) store_release(&lane.stopped, 1);
  store_release(&lane.polling, 0);
}

// Waits until `count` requests have ended. False if it gave up or the lane has stopped.
template <class Patient>
TENON_INLINE bool await_ended(const State& state, Lane& lane, u64 count, Patient& patient) {
  for (bool polled = false; load_acquire(&lane.ended) < count; polled = true) {
    if (load_acquire(&lane.stopped) || (polled && !patient())) return false;
    poll(state, lane);
  }
  return true;
}

// Waits until all the requests that have taken a number have ended.
template <class Patient>
TENON_INLINE bool await_all(const State& state, Lane& lane, Patient& patient) {
  u64 count = count_in(load_acquire(&lane.reserved), load_acquire(&lane.ended));
  return await_ended(state, lane, count, patient);
}

// Waits until the published requests that write any part of `span` have ended.
template <class Patient>
TENON_INLINE bool await_overlapping(const State& state, Lane& lane, Span span, Patient& patient) {
  const u64 published = load_acquire(&lane.published);
  // Nothing else reads completions until the ring is full, and the search would be that long.
  if (published > load_acquire(&lane.ended) + BATCH) poll(state, lane);
  u64 count = 0;
  // If a later request takes an entry meanwhile, the one that it replaces has ended.
  for (u64 number = load_acquire(&lane.ended); number < published; number++) {
    const Bytes16 entry = load16(&lane.spans[index_of(number, SPANS)]);
    const u64 start = u64(entry.words[1]) << 32 | entry.words[0];
    const u64 end = u64(entry.words[3]) << 32 | entry.words[2];
    if (start < span.end && span.start < end) count = number + 1;
  }
  return await_ended(state, lane, count, patient);
}

// Hands one request to the card. False if it gave up or the lane has stopped.
template <class Patient>
TENON_INLINE bool post(const State& state, Lane& lane, const Request& request, Patient& patient) {
  if (load_acquire(&lane.stopped)) return false;
  Ticket ticket = reserve(lane, request.bytes);
  u64 count = ticket.number + 1;
  if (count > lane.room && !await_ended(state, lane, count - lane.room, patient)) return false;

  bool rings = count % BATCH == 0 || count_in(load_acquire(&lane.reserved), count) == count;
  card::encode(lane, ticket, request, rings);
  const u64 start = request.target, end = start + request.bytes;
  store16(&lane.spans[index_of(ticket.number, SPANS)],
          {{low(start), high(start), low(end), high(end)}});
  while (load_acquire(&lane.published) != ticket.number) {
    if (load_acquire(&lane.stopped) || !patient()) return false;
  }
  if (rings) {
    // The card must see these requests and their sources, whichever threads stored them.
    fence();
    card::ring(lane, count);
  }
  // After the doorbell, or the next one could overtake it and the card's index would go back.
  store_release(&lane.published, count);
  return true;
}

// Whether what was not done on this lane counts as done.
TENON_INLINE bool is_excused(const Lane& lane) { return load_acquire(&lane.notes->abandoned); }

}  // namespace queue

// ---- The conduit

template <class Patient>
TENON_INLINE bool put(const State& state, int peer, int lane, u64 offset, u64 source, u64 bytes,
                      Patient& patient) {
  Lane& to = queue::lane_at(state, peer * state.lanes + lane);
  const Span span{to.target + offset, to.target + offset + bytes};
  if (!queue::await_overlapping(state, to, span, patient)) return queue::is_excused(to);
  for (u64 at = 0; at < bytes; at += to.piece_bytes) {
    u32 piece = bytes - at < to.piece_bytes ? u32(bytes - at) : to.piece_bytes;
    Request request{to.target + offset + at, state.source + source + at, to.target_key,
                    state.source_key, piece, false};
    if (!queue::post(state, to, request, patient)) return queue::is_excused(to);
  }
  return true;
}

template <class Patient>
TENON_INLINE bool write(const State& state, int peer, int lane, u64 offset, u64 value,
                        Patient& patient) {
  Lane& to = queue::lane_at(state, peer * state.lanes + lane);
  Request request{to.target + offset, value, to.target_key, 0, 8, true};
  if (!queue::await_all(state, to, patient)) return queue::is_excused(to);
  return queue::post(state, to, request, patient) || queue::is_excused(to);
}

template <class Patient>
TENON_INLINE bool flush(const State& state, Patient& patient) {
  for (u32 index = 0; index < state.peers * state.lanes; index++) {
    Lane& lane = queue::lane_at(state, index);
    if (!lane.depth) continue;
    if (!queue::await_all(state, lane, patient) && !queue::is_excused(lane)) return false;
  }
  return true;
}

}  // namespace tenon::rma
