// Low-latency mode. A call is two kernels, which are also its two halves:
//
//     dispatch: ep_ll_send_tokens, ep_ll_receive_tokens
//     combine:  ep_ll_send_results, ep_ll_receive_results
//
// A send kernel never waits for a peer. No block of any kernel waits for another block, so a grid
// may have any size and need not be resident at once. Instead, each block works out for itself the
// indices that it needs, in a *workspace* of its own.
//
// Nothing that changes from call to call is a parameter, so a graph can replay the kernels: the
// positions in the rings and the numbers of dispatches are in device memory.
//
// A chunk of a combine is as `ep/src/layout.rs` has it. In a dispatch, the sender has done most of
// the routing, so that the receiver can place a record without reading any other:
//
//     chunk:  Header, the sender's rows for each of the receiver's experts as `u32`, records
//     record: RecordHead, top-k of RecordRow, the token's values, and for FP8 their scales

#pragma once

#include "ep_rings.cuh"
#include "ep_tokens.cuh"

namespace tenon {

constexpr int LL_THREADS = 512;
// The most tokens that a block routes, moves and puts at a time.
constexpr u32 BATCH = 8;

struct alignas(16) RecordHead {
  // How many of the `RecordRow`s are in use.
  u32 rows;
  // The cache line at which the token's result must start in the chunk that comes back. In a rank's
  // chunk to itself, the index of the token.
  u32 reply;
};

// A pick whose expert is on the receiver. They are in the order of the token's picks.
struct alignas(16) RecordRow {
  u32 local_expert;
  // The row's index among those that the sender has for the expert.
  u32 number;
  float weight;
};

// What a block knows of its dispatch's chunk to one rank.
struct Destination {
  SendSlot send;
  // The records of all tokens, and of those before the block's current batch.
  RecordCounts total, earlier;
  // The first of the block's records that it has not put.
  u32 unsent;
};

// A block's tables in a dispatch. `src/ep/sizes.rs` adds up their sizes.
struct Workspace {
  // By pick of the current batch.
  Target* targets;
  // By rank.
  Destination* destinations;
  // By pick of this rank: the pick, and the link that leads to its expert.
  Pick* picks;
  u32* links;
  // Tables of counts. When sending, their ranks are the destinations, and `earlier` has the rows of
  // the tokens before the current batch. When receiving, their ranks are the sources.
  u32 *counts, *earlier, *starts;
  // By position, the records that have arrived.
  u32* records;
};

TENON_INLINE Workspace workspace(const Fixed& f) {
  char* start = f.workspaces ? f.workspaces + blockIdx.x * f.workspace_bytes
                             : shared_memory() + sizeof(BlockScratch);
  const u32 picks = f.chunk * f.top_k, counts = f.ranks * f.counts_stride;
  Workspace w;
  w.targets = reinterpret_cast<Target*>(start);
  w.destinations = reinterpret_cast<Destination*>(w.targets + BATCH * f.top_k);
  w.picks = reinterpret_cast<Pick*>(w.destinations + f.ranks);
  w.links = reinterpret_cast<u32*>(w.picks + picks);
  w.counts = w.links + picks;
  w.earlier = w.counts + counts;
  w.starts = w.earlier + counts;
  w.records = w.starts + counts;
  return w;
}

}  // namespace tenon
