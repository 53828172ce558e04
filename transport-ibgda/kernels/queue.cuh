// The part of direct mode's `rma.cuh` that is the same for every card. Kernels write requests into
// the card's send rings, ring its doorbell, and read its completions.
//
// Each queue is a queue pair's send ring and a completion ring. Requests are numbered from 0 in 64
// bits, and the card's short indices and phase bits are derived from that number. A thread takes a
// number, waits for its slot to be free, fills it, and publishes it once all earlier requests are
// published. If another thread has already taken the next number, the doorbell is left to that
// thread. Only a request that rings the doorbell asks for a completion.
//
// A card may place the writes of one queue pair in any order, as it does under adaptive routing. So
// a word is posted only once all earlier requests have completed, and a put only once those to the
// same bytes have. Both wait before they take a number, since the thread with the previous number
// may be relying on them to ring the doorbell.
//
// A thread waits only for the card and for threads with lower numbers, which are already running,
// so there is no deadlock. A thread that gives up leaves a gap in the numbers, and the queue then
// sends nothing more.
//
// The thread with a lower number, or with the lock on the completions, may be a lane of the same
// warp. So where lanes are in step, all that a thread does while it holds either is inside one
// `repeat_until`.

#pragma once

#include "vendor.cuh"

namespace tenon::rma {

// What the host and the kernels tell each other about a peer. It is in the host's memory.
struct PeerStatus {
  // Set by the host once the peer has dropped its end. Writes to it then count as done.
  u64 abandoned;
  // Zero, or the first error completion that a kernel read: the index of its queue plus one in the
  // high half, and the card's status in the low half.
  u64 failure;
};

// The bytes that a request writes, as the peer's addresses.
struct alignas(16) Span {
  u64 start, end;
};

// One queue to one peer. The ring sizes are powers of two. src/direct/state.rs has the same layout.
struct Queue {
  char* requests;
  const char* completions;
  u64* doorbell;
  // Where the card is told how many completions have been read.
  u64* cq_doorbell;
  // The bits that identify the queue in a store to `doorbell`, and in one to `cq_doorbell`.
  u64 doorbell_tag, cq_doorbell_tag;
  // The doorbell record on mlx5, and the table of packet numbers on bnxt_re.
  u64* extra;
  u32 depth, completion_depth, completion_bytes;
  // The most requests in flight: fewer than either ring holds, and at least `BATCH`.
  u32 max_in_flight;

  PeerStatus* peer_status;
  // A copy of `completions_read` in the host's memory. From that entry on, the host looks in the
  // completion ring for failures that no kernel has polled for.
  u64* read_count;
  // The spans of the last `SPANS` requests, in the GPU's memory.
  Span* spans;
  // The address of the peer's block.
  u64 target;
  // The block's remote key, the queue's first packet sequence number, and the path's MTU.
  u32 target_key, first_packet, packet_bytes;
  // The most bytes that one request moves. A longer put is split.
  u32 max_request_bytes;

  // The count of requests that have taken a number, plus the count of their packets times
  // 2^COUNT_BITS, modulo 2^64.
  u64 reserved;
  // The counts of requests that are ready for the card, of those that have completed, and of the
  // completions that have been read.
  u64 published, completed, completions_read;
  // A lock, held by the one thread that reads completions. That thread never waits while it holds
  // it.
  u64 polling;
  // Set for good by an error completion, or once the peer is seen to be abandoned.
  u64 stopped;
};

// The queues follow this struct in memory, peer by peer. Those of a rank that is not a peer are all
// zeros.
struct State {
  u64 kind;
  u64 source;
  u32 source_key, peers, queues, unused;
};

// An RDMA write of `bytes` from the address `source`. If `is_word`, it writes the value `source`
// itself, inline.
struct Request {
  u64 target, source;
  u32 target_key, source_key, bytes;
  bool is_word;
};

// A request's number, the sequence number of its first packet, and that of the next request's first
// packet. Only the low 24 bits of a sequence number count.
struct Ticket {
  u64 number;
  u32 packet, next_packet;
};

struct Completion {
  enum Kind { ABSENT, PROGRESS, FAILURE, OTHER } kind;
  // For PROGRESS, how many requests have completed, modulo the ring's depth. For FAILURE, the
  // card's own status.
  u32 value;
};

// ---- What each card's header defines

namespace card {

// Fills the ticket's slot.
TENON_INLINE void encode(const Queue&, Ticket, const Request&, bool signalled);
// Rings the doorbell, to say that the first `count` requests are ready. The caller has fenced.
TENON_INLINE void ring(const Queue&, u64 count);
// Decodes the completion of this number, which may not have been written yet.
TENON_INLINE Completion read(const Queue&, u64 number);
// Tells the card that the first `count` completions have been read. The caller has fenced.
TENON_INLINE void acknowledge(const Queue&, u64 count);

}  // namespace card

// ---- Helpers for those headers

namespace direct {

TENON_INLINE u32 big_endian(u32 v) {
  return v << 24 | (v & 0xff00) << 8 | (v >> 8 & 0xff00) | v >> 24;
}

TENON_INLINE u32 low(u64 value) { return u32(value); }
TENON_INLINE u32 high(u64 value) { return u32(value >> 32); }

// Where entry `number` is in a ring of `depth`, and whether it is on the second, fourth... lap.
TENON_INLINE u32 index_of(u64 number, u32 depth) { return low(number) & (depth - 1); }
TENON_INLINE bool is_odd_lap(u64 number, u32 depth) { return (number & depth) != 0; }

TENON_INLINE const u64* completion_at(const Queue& queue, u64 number) {
  u64 offset = u64(index_of(number, queue.completion_depth)) * queue.completion_bytes;
  return reinterpret_cast<const u64*>(queue.completions + offset);
}

// ---- The queue

// However many threads overlap, one request in this many rings the doorbell.
constexpr u32 BATCH = 32;
// The number of spans that a queue remembers: a power of two, and at least its `max_in_flight`.
constexpr u32 SPANS = 1024;
// Packet numbers take the other 24 bits of `reserved`.
constexpr int COUNT_BITS = 40;

TENON_INLINE Queue& queue_at(const State& state, u32 index) {
  return reinterpret_cast<Queue*>(const_cast<State*>(&state) + 1)[index];
}

// Recovers the 64-bit count of requests from the low `COUNT_BITS` of `reserved`, given a count that
// is `near` it, above or below.
TENON_INLINE u64 count_in(u64 reserved, u64 near) {
  return near + (i64((reserved - near) << (64 - COUNT_BITS)) >> (64 - COUNT_BITS));
}

// Takes the next request number and its packet sequence numbers. One atomic addition takes both, so
// that they are in the same order.
TENON_INLINE Ticket reserve(Queue& queue, u32 bytes) {
  u32 packets = (bytes - 1) / queue.packet_bytes + 1;
  u64 before = atomic_add(&queue.reserved, u64(packets) << COUNT_BITS | 1);
  u64 number = count_in(before, load_acquire(&queue.completed));
  // Subtracting the count also removes what it has carried into the bits of the packets.
  u32 packet = queue.first_packet + u32((before - number) >> COUNT_BITS);
  return {number, packet, packet + packets};
}

// Reads the completions that have arrived, unless another thread is already reading them.
TENON_INLINE void poll(const State& state, Queue& queue) {
  if (load_acquire(&queue.polling) || atomic_compare_swap(&queue.polling, 0, 1)) return;
  fence();
  u64 first = load_acquire(&queue.completions_read), next = first;
  u64 completed = load_acquire(&queue.completed);
  bool stopped = load_acquire(&queue.stopped);
  for (; !stopped; next++) {
    Completion completion = card::read(queue, next);
    if (completion.kind == Completion::ABSENT) break;
    if (completion.kind == Completion::PROGRESS) {
      completed += index_of(completion.value - completed, queue.depth);
    } else if (completion.kind == Completion::FAILURE) {
      u64 which = u64(&queue - &queue_at(state, 0)) % state.queues;
      if (!load_acquire(&queue.peer_status->failure)) {
        store_release(&queue.peer_status->failure, (which + 1) << 32 | completion.value);
      }
      stopped = true;
    }
  }
  if (next != first) {
    // Acknowledge the completions before any send slot is freed, so that the completion ring cannot
    // overflow.
    fence();
    card::acknowledge(queue, next);
    store_release(&queue.completions_read, next);
    store_release(queue.read_count, next);
    store_release(&queue.completed, completed);
  } else {
    // This load reads the host's memory over the bus, so it is made only when no completion has
    // arrived.
    stopped = stopped || load_acquire(&queue.peer_status->abandoned);
  }
  if (stopped) store_release(&queue.stopped, 1);
  store_release(&queue.polling, 0);
}

// Waits until `count` requests have completed. False if it gave up or the queue has stopped.
template <class KeepWaiting>
TENON_INLINE bool await_completed(const State& state, Queue& queue, u64 count,
                                  KeepWaiting& keep_waiting) {
  bool has_polled = false, gave_up = false;
  repeat_until([&] {
    if (load_acquire(&queue.completed) >= count) return true;
    gave_up = load_acquire(&queue.stopped) || (has_polled && !keep_waiting());
    if (!gave_up) poll(state, queue);
    has_polled = true;
    return gave_up;
  });
  return !gave_up;
}

// Waits until all the requests that have taken a number have completed.
template <class KeepWaiting>
TENON_INLINE bool await_all(const State& state, Queue& queue, KeepWaiting& keep_waiting) {
  u64 count = count_in(load_acquire(&queue.reserved), load_acquire(&queue.completed));
  return await_completed(state, queue, count, keep_waiting);
}

// Waits until the published requests that write any part of `span` have completed.
template <class KeepWaiting>
TENON_INLINE bool await_overlapping(const State& state, Queue& queue, Span span,
                                    KeepWaiting& keep_waiting) {
  const u64 published = load_acquire(&queue.published);
  // Nothing else reads completions until the ring is full, so poll here to keep the search below
  // short.
  if (published > load_acquire(&queue.completed) + BATCH) poll(state, queue);
  u64 count = 0;
  // A later request may overwrite an entry meanwhile, but only one whose request has completed.
  for (u64 number = load_acquire(&queue.completed); number < published; number++) {
    const Bytes16 entry = load16(&queue.spans[index_of(number, SPANS)]);
    const u64 start = u64(entry.words[1]) << 32 | entry.words[0];
    const u64 end = u64(entry.words[3]) << 32 | entry.words[2];
    if (start < span.end && span.start < end) count = number + 1;
  }
  return await_completed(state, queue, count, keep_waiting);
}

// Fills a request's slot, which is free. Returns whether the request must ring the doorbell.
TENON_INLINE bool fill(Queue& queue, Ticket ticket, const Request& request) {
  const u64 count = ticket.number + 1;
  const bool rings = count % BATCH == 0 || count_in(load_acquire(&queue.reserved), count) == count;
  card::encode(queue, ticket, request, rings);
  const u64 start = request.target, end = start + request.bytes;
  store16(&queue.spans[index_of(ticket.number, SPANS)],
          {{low(start), high(start), low(end), high(end)}});
  return rings;
}

// Publishes the last of `count` requests. All the earlier ones are published.
TENON_INLINE void publish(Queue& queue, u64 count, bool rings) {
  if (rings) {
    // The card must see these requests and their sources, whichever threads stored them.
    fence();
    card::ring(queue, count);
  }
  // Publish after the doorbell. Otherwise the next thread's doorbell could overtake this one, and
  // the card's index would go backwards.
  store_release(&queue.published, count);
}

// A request that has a number, where the lanes of a warp take their steps together.
struct Posting {
  Ticket ticket;
  bool is_filled = false, rings = false;

  // Goes as far as it can without waiting, and returns whether the request is published.
  TENON_INLINE bool advance(const State& state, Queue& queue, const Request& request) {
    const u64 count = ticket.number + 1;
    if (!is_filled) {
      const auto is_full = [&] {
        return count > load_acquire(&queue.completed) + queue.max_in_flight;
      };
      if (is_full()) {
        poll(state, queue);
        if (is_full()) return false;
      }
      rings = fill(queue, ticket, request);
      is_filled = true;
    }
    if (load_acquire(&queue.published) != ticket.number) return false;
    publish(queue, count, rings);
    return true;
  }
};

// Hands one request to the card. False if it gave up or the queue has stopped.
template <class KeepWaiting>
TENON_INLINE bool post(const State& state, Queue& queue, const Request& request,
                       KeepWaiting& keep_waiting) {
  if (load_acquire(&queue.stopped)) return false;
  const Ticket ticket = reserve(queue, request.bytes);
  if constexpr (LANES_ARE_IN_STEP) {
    Posting posting{ticket};
    bool is_published = false;
    repeat_until([&] {
      is_published = posting.advance(state, queue, request);
      return is_published || load_acquire(&queue.stopped) || !keep_waiting();
    });
    return is_published;
  }
  // Lanes that progress independently can wait in two loops, which take fewer registers.
  const u64 count = ticket.number + 1;
  if (count > queue.max_in_flight &&
      !await_completed(state, queue, count - queue.max_in_flight, keep_waiting)) {
    return false;
  }
  const bool rings = fill(queue, ticket, request);
  while (load_acquire(&queue.published) != ticket.number) {
    if (load_acquire(&queue.stopped) || !keep_waiting()) return false;
  }
  publish(queue, count, rings);
  return true;
}

// Whether the peer has dropped its end, so that writes which could not be made count as done.
TENON_INLINE bool is_abandoned(const Queue& queue) {
  return load_acquire(&queue.peer_status->abandoned);
}

}  // namespace direct

// ---- What `rma.cuh` must define

template <class KeepWaiting>
TENON_INLINE bool put(const State& state, int peer, int queue, u64 offset, u64 source, u64 bytes,
                      KeepWaiting& keep_waiting) {
  Queue& to = direct::queue_at(state, peer * state.queues + queue);
  const Span span{to.target + offset, to.target + offset + bytes};
  if (!direct::await_overlapping(state, to, span, keep_waiting)) return direct::is_abandoned(to);
  for (u64 at = 0; at < bytes; at += to.max_request_bytes) {
    u32 piece = bytes - at < to.max_request_bytes ? u32(bytes - at) : to.max_request_bytes;
    Request request{to.target + offset + at, state.source + source + at, to.target_key,
                    state.source_key, piece, false};
    if (!direct::post(state, to, request, keep_waiting)) return direct::is_abandoned(to);
  }
  return true;
}

template <class KeepWaiting>
TENON_INLINE bool write(const State& state, int peer, int queue, u64 offset, u64 value,
                        KeepWaiting& keep_waiting) {
  Queue& to = direct::queue_at(state, peer * state.queues + queue);
  Request request{to.target + offset, value, to.target_key, 0, 8, true};
  if (!direct::await_all(state, to, keep_waiting)) return direct::is_abandoned(to);
  return direct::post(state, to, request, keep_waiting) || direct::is_abandoned(to);
}

template <class KeepWaiting>
TENON_INLINE bool flush(const State& state, KeepWaiting& keep_waiting) {
  for (u32 index = 0; index < state.peers * state.queues; index++) {
    Queue& queue = direct::queue_at(state, index);
    if (!queue.depth) continue;
    if (!direct::await_all(state, queue, keep_waiting) && !direct::is_abandoned(queue)) {
      return false;
    }
  }
  return true;
}

}  // namespace tenon::rma
