// Kernels for channel.rs.

#include "channel.cuh"

using namespace tenon;

struct Parameters {
  const Channel* channel;
  u64 bytes;
  u64 rounds;
  u64* result;
  u64 piece;
};

// A window is an inbox and an outbox. Each round, a rank fills its outbox and puts it to the next,
// and counts the right words among those that the one before put.
extern "C" __global__ void __launch_bounds__(WARP, 1) pass_round_the_ring(Parameters p) {
  enum { FULL, EMPTY };
  const Channel& channel = *p.channel;
  const int next = (channel.rank + 1) % channel.ranks;
  const int before = (channel.rank + channel.ranks - 1) % channel.ranks;
  const bool leads = threadIdx.x == 0;
  const u64 words = p.bytes / sizeof(u64);
  u64* inbox = reinterpret_cast<u64*>(window(channel));
  u64* outbox = inbox + words;

  for (u64 round = 1; round <= p.rounds; round++) {
    if (ballot(leads && !(flush(channel) && wait(channel, next, EMPTY, round - 1)))) return;
    sync_warp();
    for (u64 i = threadIdx.x; i < words; i += WARP) outbox[i] = round << 40 | i << 8 | channel.rank;
    put_signal(channel, next, 0, p.bytes, p.bytes, FULL, round);

    if (ballot(leads && !wait(channel, before, FULL, round))) return;
    sync_warp();
    u64 right = 0;
    for (u64 i = threadIdx.x; i < words; i += WARP) right += inbox[i] == (round << 40 | i << 8 | before);
    atomic_add(p.result, right);
    sync_warp();
    if (leads) signal(channel, before, EMPTY, round);
  }
}

// Leaves 1 in the result if the signal came from the other of two ranks, and otherwise 2.
extern "C" __global__ void __launch_bounds__(WARP, 1) await_the_other(Parameters p) {
  const Channel& channel = *p.channel;
  if (threadIdx.x == 0) *p.result = wait(channel, 1 - channel.rank, 0, 1) ? 1 : 2;
}

extern "C" __global__ void __launch_bounds__(WARP, 1) put_to_the_other(Parameters p) {
  const Channel& channel = *p.channel;
  put_signal(channel, 1 - channel.rank, 0, 0, p.bytes, 0, 1);
}

// A window is an outbox and then an inbox for each rank, and every warp has `bytes` of each. Each
// round, it puts its part to all other ranks, a `piece` at a time. One thread signals for its whole
// block. The outbox is overwritten as soon as it is flushed. Counts the right words that came.
extern "C" __global__ void __launch_bounds__(4 * WARP, 1) flood_the_others(Parameters p) {
  const Channel& channel = *p.channel;
  const int me = channel.rank, full = 2 * blockIdx.x, empty = full + 1;
  const u64 box = p.bytes * gridDim.x * (blockDim.x / WARP);
  const u64 part = p.bytes * ((blockIdx.x * blockDim.x + threadIdx.x) / WARP);
  const u64 first = part / sizeof(u64) + threadIdx.x % WARP, end = (part + p.bytes) / sizeof(u64);
  const u64 target = (1 + me) * box + part;
  u64* words = reinterpret_cast<u64*>(window(channel));
  // Thread `peer` of the block signals that rank, and waits for it.
  const int peer = threadIdx.x;
  const bool has_peer = peer < channel.ranks && peer != me;
  const auto clear_outbox = [&] {
    if (threadIdx.x == 0) flush(channel);
    __syncthreads();
    for (u64 i = first; i < end; i += WARP) words[i] = 0;
  };

  for (u64 round = 1; round <= p.rounds; round++) {
    if (has_peer) wait(channel, peer, empty, round - 1);
    __syncthreads();
    for (u64 i = first; i < end; i += WARP) words[i] = round << 40 | i << 8 | me;
    for (int to = 0; to < channel.ranks; to++) {
      if (to == me) continue;
      // Zeros from the inbox that nobody fills, which the later puts must overwrite.
      put(channel, to, target, target, p.bytes);
      for (u64 at = 0; at < p.bytes; at += p.piece) {
        put(channel, to, target + at, part + at, p.piece);
      }
    }
    __syncthreads();
    if (has_peer) signal(channel, peer, full, round);
    // A flush would give late data the time to come, so every other round reads first.
    if (round % 2 == 0) clear_outbox();
    if (has_peer) wait(channel, peer, full, round);
    __syncthreads();
    u64 right = 0;
    for (int from = 0; from < channel.ranks; from++) {
      const u64* inbox = words + (1 + from) * box / sizeof(u64);
      for (u64 i = first; i < end; i += WARP) right += inbox[i] == (round << 40 | i << 8 | from);
    }
    atomic_add(p.result, right);
    if (round % 2 == 1) clear_outbox();
    __syncthreads();
    if (has_peer) signal(channel, peer, empty, round);
  }
}

// Leaves a bit in the result for each rank whose window is mapped.
extern "C" __global__ void __launch_bounds__(WARP, 1) list_the_mapped(Parameters p) {
  *p.result = ballot(mapped(*p.channel, threadIdx.x) != nullptr);
}

// Raises a signal on the other of two ranks `rounds` times in a row, and waits for those writes.
extern "C" __global__ void __launch_bounds__(WARP, 1) count_up(Parameters p) {
  const Channel& channel = *p.channel;
  if (threadIdx.x != 0) return;
  for (u64 round = 1; round <= p.rounds; round++) signal(channel, 1 - channel.rank, 0, round);
  flush(channel);
}

// Leaves the value of that signal in the result.
extern "C" __global__ void __launch_bounds__(WARP, 1) read_the_count(Parameters p) {
  const Channel& channel = *p.channel;
  if (threadIdx.x == 0) wait(channel, 1 - channel.rank, 0, 0, p.result);
}
