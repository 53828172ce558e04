// The kernels' end of a proxy FIFO: they describe their writes in the host's memory, and a host
// thread carries them out. transport-core/src/fifo/ring.rs has the layout and the protocol.
//
// The ticket counter is in the GPU's memory, since not every bus carries atomics to the host. A put
// reads the host's memory only when the FIFO looks full, so only then can it learn of a failure. A
// thread that gives up leaves its slot empty, and no later write is carried out.
//
// `put`, `write` and `flush` behave as those of `rma.cuh` do.

#pragma once

#include "vendor.cuh"

namespace tenon::fifo {

struct Slot {
  u64 head, offset, source, bytes;
};

struct State {
  Slot* slots;
  // In the host's memory: the count of writes that have completed, with the bit FAILED.
  const u64* progress;
  // The logarithm of the number of slots.
  u64 order;
  mutable u64 tickets;
  // Padding, which puts `seen` and `tickets` on different cache lines.
  u64 gap[11];
  // The last value read from `progress`, kept in the GPU's memory.
  mutable u64 seen;
};

constexpr u64 FAILED = 1ull << 63;
constexpr u64 WORD = 1ull << 31;

template <class KeepWaiting>
TENON_INLINE bool push(const State& state, int peer, int queue, Slot write,
                       KeepWaiting& keep_waiting) {
  const u64 ticket = atomic_add(&state.tickets, u64(1)), slots = u64(1) << state.order;
  bool has_slot = false;
  // Lanes of this warp may be waiting for this write to complete, so it is made inside the loop.
  repeat_until([&] {
    u64 seen = load_acquire(&state.seen);
    // Only the first thread that lacks a free slot reads the host's count. So thousands of waiting
    // threads do not crowd the bus, and `seen` has one writer at a time.
    if (ticket == seen + slots) {
      const u64 progress = load_acquire(state.progress);
      if (progress != seen) store_release(&state.seen, progress);
      seen = progress;
    }
    if (seen & FAILED) return true;
    if (ticket >= seen + slots) return !keep_waiting();
    Slot& slot = state.slots[ticket & (slots - 1)];
    slot.offset = write.offset;
    slot.source = write.source;
    slot.bytes = write.bytes;
    const u64 stamp = (ticket >> state.order) + 1;
    store_release(&slot.head, stamp << 32 | write.head | u64(queue) << 24 | u64(peer));
    return has_slot = true;
  });
  return has_slot;
}

template <class KeepWaiting>
TENON_INLINE bool put(const State& state, int peer, int queue, u64 offset, u64 source, u64 bytes,
                      KeepWaiting& keep_waiting) {
  return push(state, peer, queue, Slot{0, offset, source, bytes}, keep_waiting);
}

template <class KeepWaiting>
TENON_INLINE bool write(const State& state, int peer, int queue, u64 offset, u64 value,
                        KeepWaiting& keep_waiting) {
  return push(state, peer, queue, Slot{WORD, offset, value, 8}, keep_waiting);
}

template <class KeepWaiting>
TENON_INLINE bool flush(const State& state, KeepWaiting& keep_waiting) {
  const u64 tickets = load_acquire(&state.tickets);
  for (;;) {
    const u64 progress = load_acquire(state.progress);
    if (progress & FAILED) return false;
    if (progress >= tickets) return true;
    if (!keep_waiting()) return false;
  }
}

}  // namespace tenon::fifo
