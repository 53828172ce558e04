// Finds the slots of chunks in their rings, and writes, awaits and checks their headers.

#pragma once

#include "ep.cuh"

namespace tenon {

// The slot of a chunk that this step sends.
struct SendSlot {
  // Where to write the chunk: straight into the reader's window if that is mapped. Otherwise it is
  // staged in the second half of this rank's window, at `source`, and later put to `target`.
  char* slot;
  bool is_staged;
  u64 target, source;
};

TENON_INLINE SendSlot send_slot(const Fixed& f, Link link) {
  const Rings& rings = f.rings[link.peer];
  const u64 index = (rings.written + link.before) % rings.slots;
  const u64 target = (rings.send_start + index) * f.slot;
  const u64 source = f.mirror + (rings.recv_start + index) * f.slot;
  char* theirs = mapped(*f.channel, link.peer);
  char* slot = theirs ? theirs + target : window(*f.channel, link.peer) + source;
  return {slot, !theirs, target, source};
}

TENON_INLINE Call current_call(const Step& s) {
  return {s.call_count ? *s.call_count : s.call.count, {s.call.rest[0], s.call.rest[1]}};
}

TENON_INLINE void write_header(const Step& s, char* slot, u32 source, u32 records) {
  // Field by field, since AMD's compiler builds a whole `Header` in scratch memory first.
  Header& h = *reinterpret_cast<Header*>(slot);
  h.call = current_call(s), h.source = source, h.round = s.round, h.count = records;
  for (u32& word : h.spare) word = 0;
}

// Packs enough of a call into one word for the host to describe it in an error: the high half of
// its last word, which says what kind of call it is, and the low half of its count.
TENON_INLINE u64 call_digest(const Call& call) {
  return call.rest[1] >> 32 << 32 | u32(call.count);
}

// Waits for a peer's signal to reach `count`. Fails the channel if the peer drops its exchange
// first.
TENON_INLINE bool await(const Step& s, u32 peer, int number, u64 count) {
  u64 seen;
  if (!wait(*s.fixed.channel, peer, number, count, &seen)) return false;
  if ((seen & ~CLOSED) >= count) return true;
  fail(*s.fixed.channel, DROPPED, peer, 0, call_digest(current_call(s)));
  return false;
}

// Waits for the chunk on link `index`, which has this `number` in its ring, and fails the channel
// unless its header matches the step.
TENON_INLINE void receive_chunk(const Step& s, u32 index, u64 number) {
  const Fixed& f = s.fixed;
  const Link link = f.links[index];
  const Rings& rings = f.rings[link.peer];
  const Call call = current_call(s);
  const char* slot =
      window(*f.channel, link.peer) + (rings.recv_start + number % rings.slots) * f.slot;
  f.arrived[index] = slot;
  if (!await(s, link.peer, WRITTEN, number + 1)) return;

  const Header h = *reinterpret_cast<const Header*>(slot);
  if (h.call.count != call.count || h.call.rest[0] != call.rest[0] ||
      h.call.rest[1] != call.rest[1]) {
    fail(*f.channel, OTHER_CALL, link.peer, call_digest(h.call), call_digest(call));
  } else if (h.source != link.source || h.round != s.round || h.count > f.chunk) {
    fail(*f.channel, OUT_OF_ORDER, link.peer, 0, 0);
  } else if (s.tasks & COMBINES && h.count != record_counts(s, index).records) {
    fail(*f.channel, OTHER_RESULTS, link.peer, 0, 0);
  }
}

}  // namespace tenon
