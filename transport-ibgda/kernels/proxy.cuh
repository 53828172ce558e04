// rma.cuh for ibgda_mode="proxy": kernels describe their writes in a ring in the host's memory,
// and a thread there posts them. src/proxy/ring.rs has the layout and the protocol.
//
// Tickets are drawn in the GPU's own memory, since not every bus carries atomics to the host. A put
// reads nothing of the host's unless the ring looks full, so that is when it learns of a failure.
// A thread that gives up leaves its slot empty, and no later write is posted.

#pragma once

#include "ptx.cuh"

namespace tenon::rma {

struct Slot {
  u64 head, offset, source, bytes;
};

struct State {
  u64 kind;
  Slot* slots;
  // The host's count of the writes that have ended, with FAILED.
  const u64* progress;
  // The logarithm of the number of slots.
  u64 order;
  mutable u64 tickets;
  // Keeps the threads that watch `seen` off the line of those that draw tickets.
  u64 gap[11];
  // A copy of `progress`.
  mutable u64 seen;
};

constexpr u64 KIND = 1;

namespace proxy {

constexpr u64 FAILED = 1ull << 63;
constexpr u64 WORD = 1ull << 31;

template <class Patient>
TENON_INLINE bool push(const State& state, int peer, int lane, Slot write, Patient& patient) {
  const u64 ticket = atomic_add(&state.tickets, u64(1)), slots = u64(1) << state.order;
  for (;;) {
    u64 seen = load_acquire(&state.seen);
    // Only the first thread without room asks the host. So thousands that wait do not crowd the
    // bus, and the copy has one writer at a time.
    if (ticket == seen + slots) {
      const u64 progress = load_acquire(state.progress);
      if (progress != seen) store_release(&state.seen, progress);
      seen = progress;
    }
    if (seen & FAILED) return false;
    if (ticket < seen + slots) break;
    if (!patient()) return false;
  }
  Slot& slot = state.slots[ticket & (slots - 1)];
  slot.offset = write.offset;
  slot.source = write.source;
  slot.bytes = write.bytes;
  const u64 stamp = (ticket >> state.order) + 1;
  store_release(&slot.head, stamp << 32 | write.head | u64(lane) << 24 | u64(peer));
  return true;
}

}  // namespace proxy

template <class Patient>
TENON_INLINE bool put(const State& state, int peer, int lane, u64 offset, u64 source, u64 bytes,
                      Patient& patient) {
  return proxy::push(state, peer, lane, Slot{0, offset, source, bytes}, patient);
}

template <class Patient>
TENON_INLINE bool write(const State& state, int peer, int lane, u64 offset, u64 value,
                        Patient& patient) {
  return proxy::push(state, peer, lane, Slot{proxy::WORD, offset, value, 8}, patient);
}

template <class Patient>
TENON_INLINE bool flush(const State& state, Patient& patient) {
  const u64 tickets = load_acquire(&state.tickets);
  for (;;) {
    const u64 progress = load_acquire(state.progress);
    if (progress & proxy::FAILED) return false;
    if (progress >= tickets) return true;
    if (!patient()) return false;
  }
}

}  // namespace tenon::rma
