// How a kernel's writes cross a network: the device's side of an RMA channel. This default version
// is for channels that have no network, and sends nothing. A transport replaces it with a header of
// its own, which defines the same names.
//
// Each rank has a block of memory, and numbered queues to each of its peers. On one queue, a word
// lands after all earlier writes, and a put after the earlier ones to any of the same bytes. A call
// is earlier if it is the same thread's, or if a barrier or an acquire orders it so. Offsets count
// from the start of a block, and the caller has checked all arguments.
//
// Each function is called by single threads, any number of them at once, in one warp too. Every
// loop that waits calls `keep_waiting()`, which pauses, and the loop gives up when that returns
// false. A function returns false if it gave up or if a write has failed. In the latter case, the
// host's `RmaChannel::check` has the cause. Writes to a peer that the host has abandoned count as
// done.

#pragma once

#include "vendor.cuh"

namespace tenon::rma {

struct State {
  // The first word of every version. A kernel that finds another than `KIND` was compiled for some
  // other channel.
  u64 kind;
};

constexpr u64 KIND = 0;

// Writes `bytes`, which may be any number but zero, from `source` in this block to `offset` in the
// peer's. The card sees all stores that are ordered before the call.
template <class KeepWaiting>
TENON_INLINE bool put(const State&, int peer, int queue, u64 offset, u64 source, u64 bytes,
                      KeepWaiting& keep_waiting) {
  return false;
}

// Writes one aligned word. It may wait for the queue's earlier writes to complete.
template <class KeepWaiting>
TENON_INLINE bool write(const State&, int peer, int queue, u64 offset, u64 value,
                        KeepWaiting& keep_waiting) {
  return false;
}

// Waits until all the writes that are ordered before the call have ended.
template <class KeepWaiting>
TENON_INLINE bool flush(const State&, KeepWaiting& keep_waiting) {
  return false;
}

}  // namespace tenon::rma
