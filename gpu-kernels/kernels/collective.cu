// Collectives, sends and receives, each as one kernel. collective.cuh explains the terms.

#include "collective_plan.cuh"

using namespace tenon;
using namespace tenon::collective;

// For a lambda so large that a compiler might call it instead, which would take a stack.
#define INLINED __attribute__((always_inline))

// ---- One-shot and two-shot collectives, on up to 32 ranks.

// In a shot, every rank sends a block to every other, and then uses all that it was sent. Block `r`
// lies at `address + r * stride`.
struct Shot {
  u64 from, from_stride;
  u64 into, into_stride;
  // Whether the blocks are reduced, in the order of the ranks, and not just stored.
  u64 reduces;
};

struct DirectCall {
  Attempt attempt;
  reduce::Arithmetic arithmetic;
  Shot first, second;
  // The size of a block, and of all blocks together. The last ones may be short.
  u64 block_bytes, total;
  // The number of shots, and the size of a slice.
  u32 shots, width;
};

// The next job of a worker. Lane `r` deals with rank `r`.
TENON_INLINE Outcome next_in_shots(Leader& leader, const DirectCall& call) {
  Place& place = leader.place;
  const u64 index = leader.worker - 1 + place.turn * (call.attempt.workers - 1);
  const u64 at = index * call.width;
  if (index > 0 && at >= call.block_bytes) return DONE;

  const Shot shot = place.phase < 2 ? call.first : call.second;
  const u32 rank = lane(), me = leader.channel().rank, ranks = leader.channel().ranks;
  const bool sends = place.phase % 2 == 0, is_peer = rank < ranks && rank != me;
  if (!leader.await(is_peer, rank, sends)) return STOPPED;

  // With a block for each reader, the reader decides a block's size, and otherwise its writer.
  const u64 block = (shot.from_stride != 0) == sends ? rank : me;
  const u64 whole = least(call.block_bytes, call.total - least(call.total, block * call.block_bytes));
  const u32 bytes = rank < ranks ? slice_of(whole, at, call.width) : 0;
  const u64 from = shot.from + rank * shot.from_stride + at;
  const u64 into = shot.into + rank * shot.into_stride + at;
  u64 slot = 0;
  if (is_peer) slot = sends ? leader.reserve(rank, bytes, whole) : leader.take(rank, whole);
  if (ballot(is_peer && slot == 0)) return STOPPED;

  if (++place.phase == 2 * call.shots) place.phase = 0, place.turn++;
  if (sends) return leader.copy({is_peer ? slot : into, from, is_peer || !shot.reduces ? bytes : 0});
  if (!shot.reduces) return leader.copy({into, slot, is_peer ? bytes : 0});
  if (rank < ranks) leader.shared.operands()[rank] = {is_peer ? slot : from};
  if (rank == me) leader.reduce(Shared::FOLD, ranks, {into}, bytes);
  return WORK;
}

TENON_INLINE reduce::Task task_of(Shared& shared, const reduce::Arithmetic& arithmetic) {
  return {arithmetic, shared.operands(), shared.count, shared.into, shared.bytes};
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) collective_direct(DirectCall given) {
  const DirectCall& call = in_place(given);
  const auto next = [&](Leader& leader) {
    return leader.worker == 0 ? leader.check_neighbours() : next_in_shots(leader, call);
  };
  run(call.attempt, blockIdx.x, gridDim.x, next, [&](Shared& shared) INLINED {
    reduce::fold(task_of(shared, call.arithmetic), true);
  });
}

// ---- Any collective, by its plan.

extern "C" __global__ void __launch_bounds__(THREADS, 1) collective_plan(PlanCall given) {
  const PlanCall& call = in_place(given);
  const auto next = [&](Leader& leader) {
    return leader.worker == 0 ? leader.check_neighbours() : next_in_plan(leader, call);
  };
  run(call.attempt, blockIdx.x, gridDim.x, next, [&](Shared& shared) INLINED {
    const reduce::Task task = task_of(shared, call.arithmetic);
    if (shared.job == Shared::MERGE) return reduce::merge(task);
    reduce::fold(task, shared.job == Shared::FOLD);
  });
}

// A part of the offsets of a call with uneven blocks. They come as a kernel's parameters, so that a
// graph holds them itself.
constexpr u32 OFFSETS = 126;

struct Offsets {
  u64* to;
  u64 count;
  u64 values[OFFSETS];
};

extern "C" __global__ void __launch_bounds__(128, 1) collective_offsets(Offsets offsets) {
  if (threadIdx.x < offsets.count) offsets.to[threadIdx.x] = offsets.values[threadIdx.x];
}

// ---- Messages.

// A send or a receive.
struct Half {
  Attempt attempt;
  u64 address, bytes;
  u32 width, peer, sends;
  // How many blocks of the grid take it. A second half with none is absent.
  u32 blocks;
};

// With two halves, which have as many blocks, the even blocks take the first.
struct MessageCall {
  Half first, second;
};

TENON_INLINE void run_half(const Half& half, u32 block) {
  const auto next = [&](Leader& leader) {
    const u64 index = leader.worker + leader.place.turn * half.attempt.workers;
    const u64 at = index * half.width;
    if (index > 0 && at >= half.bytes) return DONE;
    const u32 bytes = slice_of(half.bytes, at, half.width);
    const Outcome outcome =
        leader.transfer(half.peer, half.sends, half.address + at, bytes, half.bytes);
    leader.place.turn += outcome == WORK;
    return outcome;
  };
  run(half.attempt, block, half.blocks, next, [](Shared&) {});
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) collective_message(MessageCall given) {
  const MessageCall& call = in_place(given);
  const u32 halves = call.second.blocks == 0 ? 1 : 2, block = blockIdx.x / halves;
  // Two calls, since choosing a half first would copy it from the parameters into registers.
  blockIdx.x % halves == 0 ? run_half(call.first, block) : run_half(call.second, block);
}
