// How a kernel's writes cross a network. This version is for channels that have none. A transport
// replaces it with a header of its own, which defines the same names.
//
// Each rank has a block of memory, and numbered lanes to each of its peers. On one lane, a word lands
// after all earlier writes, and a put after the earlier ones to any of the same bytes. A call is
// earlier if it is the same thread's, or if a barrier or an acquire orders it so. Offsets count from
// the start of a block, and the caller has checked all arguments.
//
// Each function is called by single threads, any number of them at once, in one warp too. Every
// loop that waits calls `patient()`, which pauses, and gives up when that returns false. A function
// returns false if it gave up or if a write has failed, and the host's `Conduit::check` then has
// the cause of the latter. Writes to a peer that the host has abandoned count as done.

#pragma once

#include "ptx.cuh"

namespace tenon::rma {

struct State {
  // The first word of every version. A kernel that finds another than `KIND` was compiled for some
  // other channel.
  u64 kind;
};

constexpr u64 KIND = 0;

// Writes `bytes`, which may be any number but zero, from `source` in this block to `offset` in the
// peer's. The card sees all stores that are ordered before the call.
template <class Patient>
TENON_INLINE bool put(const State&, int peer, int lane, u64 offset, u64 source, u64 bytes,
                      Patient& patient) {
  return false;
}

// Writes one aligned word. It may wait for the lane's earlier writes to end.
template <class Patient>
TENON_INLINE bool write(const State&, int peer, int lane, u64 offset, u64 value, Patient& patient) {
  return false;
}

// Waits until all the writes that are ordered before the call have ended.
template <class Patient>
TENON_INLINE bool flush(const State&, Patient& patient) {
  return false;
}

}  // namespace tenon::rma
