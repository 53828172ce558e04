// What the kernels of dispatch and combine share. `src/ep/step.rs` has the same structs, and
// `ep/src/layout.rs` defines the chunks, records and rings in which tokens travel.
//
// A token's own rank is its *source*, and each of its top-k experts is a *pick*. Each source is the
// root of a tree of ranks: dispatch goes down the tree, and combine comes up. A source sends its
// tokens in *rounds* of at most one chunk to each child.
//
// In throughput mode, a *step* takes one round of some sources through this rank, as a few kernels
// in stream order:
//
//     dispatch: ep_wait, ep_route, ep_scatter, ep_send
//     combine:  ep_wait, ep_gather, ep_send
//
// Only `ep_wait` waits, and only for other ranks. It and `ep_route` check whatever a peer or the
// caller wrote, so the kernels that move data can trust their tables.
//
// A low-latency call is a single round, and a single step of two kernels, which `ep_ll.cuh`
// describes. Both modes leave the same tables in a handle.

#pragma once

#include "channel.cuh"

namespace tenon {

// The signals and the flag that `ep/src/layout.rs` defines.
constexpr int WRITTEN = 0, READ = 1;
constexpr u64 CLOSED = 1ull << 62;
constexpr u64 LINE = 64;
constexpr u32 SCALE_BLOCK = 128;

// The `local_expert` of an id of -1.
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

// `Call` of the engine. Its count is the number of the dispatch that the call's handle came from.
struct Call {
  u64 count, rest[2];
};

// `ChunkHeader` of `ep/src/layout.rs`.
struct Header {
  Call call;
  u32 source, round, count, spare[7];
};

struct alignas(8) Pick {
  u16 rank, local_expert;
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
// chunks that this rank has written to one and read from the other. A low-latency call is one chunk
// each way, so there `written` counts both.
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
struct RecordCounts {
  u32 records, sums;
};

struct Range {
  u32 start, end;
};

enum FloatType : u32 { F32, F16, BF16 };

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
  const u32* next_hops;
  Rings* rings;
  // By link, the slot that holds this step's incoming chunk.
  const char** arrived;
  // Throughput mode's tables of counts, as `count_index` lays them out: the rows that a source has
  // said it will send for an expert, those that have arrived, and the index of the first of them.
  u32 *expected, *received, *starts;
  // The number of low-latency dispatches so far, with those that graphs have replayed.
  u64* dispatches;
  // How many blocks of the running low-latency send kernel have finished.
  u32* finished_blocks;
  // Whether a wait has failed. A peer may then still be reading its slots, so none may be written.
  u32* halted;
  // What a low-latency call keeps between its two kernels: this rank's chunk to itself in a
  // dispatch, and the sums of its own rows in a combine.
  char* kept;
  // The blocks' workspaces of `ep_ll.cuh`, or null if they fit in shared memory.
  char* workspaces;
  u64 workspace_bytes;
  // The size of a slot, and the start of the window's staging half.
  u64 slot, mirror;
  // In a dispatch, the start of the records in their chunk, and of a token in its record.
  u64 records_at, token_at;
  // The sizes of combine's two kinds of record.
  u64 lone_record, sum_record;
  u32 rank, ranks, experts, local_experts, counts_stride, alignment;
  u32 hidden, top_k, chunk, most_rounds, link_count, max_rows;
  u32 power_of_two_scales;
  FloatType element;
};

// The routing tables of one dispatch, which its handle keeps for combine. The counts of records are
// indexed by round and link, and the rest by position, round and token.
struct RouteTables {
  Term* terms;
  Route* routes;
  Reply* replies;
  RecordCounts* record_counts;
  // The number of a low-latency dispatch.
  u64* dispatch;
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
  // The dispatch is no repeat of an earlier one, so its rows are added to the experts' load.
  IS_NEW = 2,
  // There is only one rank, and the send kernel of a low-latency dispatch fills the rows itself.
  IS_LOCAL = 4,
  // Combine multiplies each row by its pick's weight.
  WEIGHS = 8,
  // Between the halves of a combine, `kept` has the sums of this rank's own rows.
  KEEPS_SUMS = 16,
  TAKES_SUMS = 32,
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
  Call call;
  // Unless it is null, this holds the call's count. A graph's parameters are frozen, but each of
  // its replays has new dispatches.
  const u64* call_count;
  // A token's values as they travel, where its scales start, and its record.
  u64 values, scales_at, record;
  // The step's sources, and the links whose chunks it reads and writes.
  Range positions, incoming, outgoing;
  u32 round, rounds, tokens;
  // The most tokens that one of the sources has in this round.
  u32 depth;
  // The consecutive tokens or records that a block of a low-latency send kernel takes.
  u32 share;
  u32 scales, tasks;
  // Whether FP8 is the FNUZ variant. The host asks for that only where `FP8_IS_FNUZ`.
  u32 is_fnuz;
};

TENON_INLINE u32 lane() { return threadIdx.x % WARP; }
TENON_INLINE Lanes lanes_below() { return (Lanes(1) << lane()) - 1; }
TENON_INLINE u32 lowest(Lanes lanes) { return popcount(~lanes & (lanes - 1)); }
TENON_INLINE u32 least(u32 a, u32 b) { return a < b ? a : b; }
TENON_INLINE u32 warp_in_block() { return threadIdx.x / WARP; }
TENON_INLINE u32 warps_in_block() { return blockDim.x / WARP; }
TENON_INLINE u32 warp_in_grid() { return blockIdx.x * warps_in_block() + warp_in_block(); }
TENON_INLINE u32 warps_in_grid() { return gridDim.x * warps_in_block(); }

// What every kernel that has shared memory keeps at its start.
struct alignas(16) BlockScratch {
  u32 word;
  // A block has at most 1,024 threads, and a warp at least 32.
  u32 of_warps[32];
};

TENON_INLINE BlockScratch& scratch() { return *reinterpret_cast<BlockScratch*>(shared_memory()); }

// Gives all threads of the block the `value` of thread 0. It includes a barrier.
TENON_INLINE u32 broadcast(u32 value) {
  if (threadIdx.x == 0) scratch().word = value;
  __syncthreads();
  value = scratch().word;
  __syncthreads();
  return value;
}

// Starts to bring some bytes into the cache. A whole block calls it.
TENON_INLINE void prefetch_all(const void* start, u64 bytes) {
  constexpr u32 CACHE_LINE = 128;
  for (u64 at = threadIdx.x * CACHE_LINE; at < bytes; at += blockDim.x * CACHE_LINE) {
    prefetch(static_cast<const char*>(start) + at);
  }
}

// Calls the version of the function template `name` for the exchange's element type.
#define CALL_TYPED(f, name, ...)                  \
  ((f).element == BF16  ? name<bf16>(__VA_ARGS__) \
   : (f).element == F16 ? name<f16>(__VA_ARGS__)  \
                        : name<float>(__VA_ARGS__))

// A table of counts has a row for each rank: one entry that is the host's, and then one for each
// local expert.
TENON_INLINE u64 count_index(const Fixed& f, u32 rank, u32 local_expert) {
  return u64(rank) * f.counts_stride + 1 + local_expert;
}

TENON_INLINE RecordCounts& record_counts(const Step& s, u32 link) {
  return s.routing.record_counts[u64(s.round) * s.fixed.link_count + link];
}

// The index in the routing tables of a source's first token of this round.
TENON_INLINE u64 first_token(const Step& s, u32 position) {
  return (u64(position) * s.fixed.most_rounds + s.round) * s.fixed.chunk;
}

// The cache lines that so many records of combine take up.
TENON_INLINE u32 lines(const Fixed& f, RecordCounts n) {
  return ((n.records - n.sums) * f.lone_record + n.sums * f.sum_record) / LINE;
}

}  // namespace tenon
