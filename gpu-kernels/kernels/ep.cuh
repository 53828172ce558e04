// What the kernels of dispatch and combine share. `src/ep/step.rs` has the same structs, and
// `ep/src/layout.rs` defines the chunks, records and rings in which tokens travel.
//
// A token's own rank is its *source*, and each of its top-k experts is a *pick*. Each source is the
// root of a tree of ranks: dispatch goes down the tree, and combine comes up. A source sends its
// tokens in *rounds* of at most one chunk to each child.
//
// A *step* takes one round of some sources through this rank, as a few kernels in stream order:
//
//     dispatch: ep_wait, ep_route, ep_scatter, ep_send
//     combine:  ep_wait, ep_gather, ep_send
//
// Only `ep_wait` waits, and only for other ranks. It and `ep_route` check whatever a peer or the
// caller wrote, so the kernels that move data can trust their tables.

#pragma once

#include "channel.cuh"

namespace tenon {

// The signals and the flag that `ep/src/layout.rs` defines.
constexpr int WRITTEN = 0, READ = 1;
constexpr u64 CLOSED = 1ull << 62;
constexpr u64 LINE = 64;
constexpr u32 SCALE_BLOCK = 128;

// The `place` of an id of -1.
constexpr u16 NO_EXPERT = 0xffff;
// Values of `Route::link` that name no link: the expert is on this rank, or the token reaches it by
// a path that does not go through this rank.
constexpr u32 HERE = 0, NONE = ~0u;

// The codes that these kernels pass to `fail`, which `src/ep/faults.rs` turns into errors. For each
// but the first, the first detail is the rank at fault.
enum ExchangeFault : u64 {
  UNKNOWN_EXPERT = 256,
  OTHER_CALL,
  DROPPED,
  OUT_OF_ORDER,
  UNKNOWN_RANK,
  UNCOUNTED,
  MISSING,
  OTHER_RESULTS,
};

// `ChunkHeader` of `ep/src/layout.rs`.
struct Header {
  u64 call[3];
  u32 source, round, count, spare[7];
};

struct alignas(8) Pick {
  u16 rank, place;
  float weight;
};

// An edge of a source's tree that has this rank at one end. Sources are numbered by their
// *position*: first this rank, then those that send to it directly, and then those whose tokens are
// forwarded to it. Link `p` leads to the parent for position `p`. The links to children follow, in
// the order in which their results are added.
struct Link {
  u32 source, peer;
  // How many of a step's chunks go through the same ring before this link's chunk, and after it.
  u32 before, after;
};

// The two rings between this rank and a peer: their length and their first slots, and the number of
// chunks that this rank has written to one and read from the other.
struct Rings {
  u64 slots, recv_start, send_start, written, consumed;
};

// Where one pick of a token goes from this rank.
struct Route {
  Pick pick;
  u32 link;
  // For an expert on this rank, the pick's row among those that the source has for the expert. For
  // a link to a child, the token's record in that link's chunk; a token travels there only once, so
  // its later routes on the same link have NONE.
  u32 number;
  // The index of its term in the token's sum.
  u32 order;
};

// What one route adds to its token's sum in combine: nothing, a row of this rank's results, or a
// record from a child, which is a single unweighted row or a weighted sum in f32.
struct alignas(16) Term {
  enum Kind : u32 { NOTHING, ROW, LONE_ROW, SUM } kind;
  u32 link;
  // A row of the results, or the cache line at which the record starts in the link's chunk.
  u32 at;
  float weight;
};

// The cache line at which a token's result starts in the chunk to the parent, and whether the
// result is a single row instead of a sum.
struct Reply {
  u32 line, is_lone;
};

// The number of records in a link's chunk of one round, and how many of them are sums in combine.
struct Tally {
  u32 records, sums;
};

struct Range {
  u32 start, end;
};

// What stays the same for the life of an exchange. Sizes are in bytes.
struct Fixed {
  const Channel* channel;
  // By expert id, where its replicas start.
  const u32* first_replicas;
  const Pick* replicas;
  const u32* local_ids;
  u64* load;
  const Link* links;
  // By position, where its links to children start.
  const u32* first_children;
  // By position and then by rank, the link that leads there.
  const u32* branches;
  Rings* rings;
  // By link, the slot that holds this step's incoming chunk.
  const char** arrived;
  // Each has `width` entries for each source's rank: one that kernels skip, and then one for each
  // local expert. They are the rows that the source has said it will send, those that have arrived,
  // and the index of the first of them.
  u32 *expected, *received, *starts;
  // How many blocks of the running `ep_route` have finished.
  u32* finished_blocks;
  // Whether a wait has failed. A peer may then still be reading its slots, so none may be written.
  u32* halted;
  // The size of a slot, the start of the window's staging half, the start of a token in its record,
  // and the sizes of combine's two kinds of record.
  u64 slot, mirror, token_at, lone_record, sum_record;
  u32 rank, ranks, experts, local_experts, width, alignment;
  u32 hidden, top_k, chunk, most_rounds, link_count;
  u32 is_pipelined, power_of_two_scales, spare;
};

// The routing tables of one dispatch, which its handle keeps for combine. The counts of records are
// indexed by round and link, and the rest by position, round and token.
struct RouteTables {
  Term* terms;
  Route* routes;
  Reply* replies;
  Tally* tallies;
};

// Where this rank's own picks come from: an `earlier` handle if there is one.
struct Picks {
  const Route* earlier;
  const void* ids;
  const float* weights;
  u64 id_bytes;
};

// The output of a dispatch: the device's addresses of the parts of the caller's `Rows`.
struct Rows {
  char* values;
  float *scales, *weights;
  u32 *offsets, *counts;
};

// Flags that say what a step does.
enum Task : u32 {
  COMBINES = 1,
  // `ep_route` ends by laying out the rows, as `ep_arrange` would.
  ARRANGES = 2,
  // The rows are added to the experts' load counters.
  ADDS_LOAD = 4,
  // `ep_scatter` writes tokens into outgoing chunks, into this rank's rows, or both.
  SENDS = 8,
  DELIVERS = 16,
  // Combine multiplies each row by its pick's weight.
  WEIGHS = 32,
  // Between the halves of a combine, `kept` has the sums of this rank's own rows.
  KEEPS_SUMS = 64,
  TAKES_SUMS = 128,
};

// The parameters of every kernel.
struct Step {
  Fixed fixed;
  RouteTables routing;
  Picks picks;
  Rows rows;
  // The caller's tokens or results, and its output.
  const char* input;
  char* output;
  float* kept;
  u64 call[3];
  // A token's values as they travel, where its scales start, and its record.
  u64 values, scales_at, record;
  // The step's sources, and the links whose chunks it reads and writes.
  Range positions, incoming, outgoing;
  u32 round, rounds, tokens;
  // The most tokens that one of the sources has in this round.
  u32 depth;
  u32 scales, tasks;
};

TENON_INLINE u32 lane() { return threadIdx.x % WARP; }
TENON_INLINE u32 lanes_below() { return (1u << lane()) - 1; }
TENON_INLINE u32 least(u32 a, u32 b) { return a < b ? a : b; }

TENON_INLINE Tally& tally(const Step& s, u32 link) {
  return s.routing.tallies[u64(s.round) * s.fixed.link_count + link];
}

// The index in the routing tables of a source's first token of this round.
TENON_INLINE u64 first_token(const Step& s, u32 position) {
  return (u64(position) * s.fixed.most_rounds + s.round) * s.fixed.chunk;
}

// The cache lines that so many records of combine take up.
TENON_INLINE u32 lines(const Fixed& f, Tally t) {
  return ((t.records - t.sums) * f.lone_record + t.sums * f.sum_record) / LINE;
}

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
  return {theirs ? theirs + target : window(*f.channel) + source, !theirs, target, source};
}

}  // namespace tenon
