// What the kernels of dispatch and combine share. `src/ep/step.rs` has the same structs, and
// `ep/src/layout.rs` defines the letters.
//
// A *step* takes one round of the tokens of some sources through this rank, as a few kernels in
// stream order. Only `ep_collect` waits, and only for other ranks. Whatever a peer or the caller
// wrote is checked by it or by `ep_survey`, so the kernels that move data trust their tables.

#pragma once

#include "channel.cuh"

namespace tenon {

constexpr int WRITTEN = 0, READ = 1;
constexpr u64 CLOSED = 1ull << 62;
constexpr u64 LINE = 64;
constexpr u32 SCALE_BLOCK = 128;

// The `place` of an id of -1.
constexpr u16 NOWHERE = 0xffff;
// In the place of a link: the expert is on this rank, or is not this rank's to reach.
constexpr u32 HERE = 0, NONE = ~0u;

// Each but the first names the rank at fault.
enum ExchangeFault : u64 {
  UNKNOWN_EXPERT = 256,
  OTHER_CALL,
  DROPPED,
  OUT_OF_TURN,
  UNKNOWN_HOLDER,
  UNCOUNTED,
  MISSING,
  OTHER_RESULTS,
};

struct Header {
  u64 call[3];
  u32 source, round, count, spare[7];
};

struct alignas(8) Pick {
  u16 rank, place;
  float weight;
};

// An edge of a source's tree that ends on this rank. Sources are numbered by their *position*:
// this rank, those that send to it themselves, and the rest. Link `p` leads to the parent for
// position `p`, and the links to children follow, in the order in which their results are added.
struct Link {
  u32 source, peer;
  // How many of a step's letters go through the same ring before this link's, and after it.
  u32 before, after;
};

// The rings between this rank and a peer, and the letters that have gone through them.
struct Rings {
  u64 slots, inbox, outbox, written, opened;
};

// A pick of a token that came to this rank.
struct Stop {
  Pick pick;
  u32 link;
  // Its row among the source's for its expert, or its token's record in the link's letter. Of a
  // token's stops on one link to a child, all but the first have NONE.
  u32 number;
  // The place of its term among the token's.
  u32 turn;
};

// What a stop adds to its token's sum.
struct alignas(16) Term {
  enum Kind : u32 { NOTHING, ROW, LONE_ROW, SUM } kind;
  u32 link;
  // A row of the results, or a line of the link's letter.
  u32 at;
  float weight;
};

// Where a token's result goes in the letter to the parent.
struct Reply {
  u32 line, is_lone;
};

// The records of a link's letters in one round, and how many of combine's are sums.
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
  // By link, the letter that has come.
  const char** arrived;
  // Each has a block of `width` for each source's rank: a spare, and a number for each expert.
  // They are the rows that it has announced, those that have come, and where they start.
  u32 *announced, *found, *starts;
  // The blocks of a survey that have ended.
  u32* surveyed;
  // Whether a wait has failed, after which no slot is this rank's to write.
  u32* halted;
  u64 slot, mirror, token_at, lone_record, sum_record;
  u32 rank, ranks, experts, local_experts, width, alignment;
  u32 hidden, top_k, chunk, most_rounds, link_count;
  u32 is_pipelined, power_of_two_scales, spare;
};

// A handle's memory. Tallies are by round and link, and the rest by position, round and token.
struct Visits {
  Term* terms;
  Stop* stops;
  Reply* replies;
  Tally* tallies;
};

// Where this rank's own picks come from: an `earlier` handle if there is one.
struct Picks {
  const Stop* earlier;
  const void* ids;
  const float* weights;
  u64 id_bytes;
};

struct Rows {
  char* values;
  float *scales, *weights;
  u32 *offsets, *counts;
};

enum Task : u32 {
  COMBINES = 1,
  // A survey ends by laying out the rows.
  ARRANGES = 2,
  ADDS_LOAD = 4,
  // Tokens go into letters, into rows, or both.
  PASSES_ON = 8,
  DELIVERS = 16,
  WEIGHS = 32,
  // Between the halves of a combine, `kept` has the sums of this rank's own rows.
  KEEPS_SUMS = 64,
  TAKES_SUMS = 128,
};

struct Step {
  Fixed fixed;
  Visits visits;
  Picks picks;
  Rows rows;
  // The caller's tokens or results, and its output.
  const char* input;
  char* output;
  float* kept;
  u64 call[3];
  // A token's values as they travel, where its scales start, and its record.
  u64 values, scales_at, record;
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
  return s.visits.tallies[u64(s.round) * s.fixed.link_count + link];
}

// Where a source's tokens of this round start in the handle.
TENON_INLINE u64 first_visit(const Step& s, u32 position) {
  return (u64(position) * s.fixed.most_rounds + s.round) * s.fixed.chunk;
}

// The lines that so many records of combine take up.
TENON_INLINE u32 lines(const Fixed& f, Tally t) {
  return ((t.records - t.sums) * f.lone_record + t.sums * f.sum_record) / LINE;
}

// The slot of a letter that this step sends.
struct Outbox {
  // Where to write it: in the reader's window, or in the mirror in this rank's.
  char* slot;
  bool is_staged;
  u64 target, source;
};

TENON_INLINE Outbox outbox(const Fixed& f, Link link) {
  const Rings& rings = f.rings[link.peer];
  const u64 index = (rings.written + link.before) % rings.slots;
  const u64 target = (rings.outbox + index) * f.slot;
  const u64 source = f.mirror + (rings.inbox + index) * f.slot;
  char* theirs = mapped(*f.channel, link.peer);
  return {theirs ? theirs + target : window(*f.channel) + source, !theirs, target, source};
}

}  // namespace tenon
