// Kernels for channel.rs.

#include "channel.cuh"

using namespace tenon;

struct Errand {
  const Channel* channel;
  u64 bytes;
  u64 rounds;
  u64* result;
};

// A window is an inbox and an outbox. Each round, a rank fills its outbox and puts it to the next,
// and counts the right words among those that the one before put.
extern "C" __global__ void __launch_bounds__(WARP) pass_round_the_ring(Errand errand) {
  enum { FULL, EMPTY };
  const Channel& channel = *errand.channel;
  const int next = (channel.rank + 1) % channel.ranks;
  const int before = (channel.rank + channel.ranks - 1) % channel.ranks;
  const bool leads = threadIdx.x == 0;
  const u64 words = errand.bytes / sizeof(u64);
  u64* inbox = reinterpret_cast<u64*>(window(channel));
  u64* outbox = inbox + words;

  for (u64 round = 1; round <= errand.rounds; round++) {
    if (ballot(leads && !(flush(channel) && wait(channel, next, EMPTY, round - 1)))) return;
    __syncwarp();
    for (u64 i = threadIdx.x; i < words; i += WARP) outbox[i] = round << 40 | i << 8 | channel.rank;
    put_signal(channel, next, 0, errand.bytes, errand.bytes, FULL, round);

    if (ballot(leads && !wait(channel, before, FULL, round))) return;
    __syncwarp();
    u64 right = 0;
    for (u64 i = threadIdx.x; i < words; i += WARP) right += inbox[i] == (round << 40 | i << 8 | before);
    atomic_add(errand.result, right);
    __syncwarp();
    if (leads) signal(channel, before, EMPTY, round);
  }
}

// Leaves 1 in the result if the signal came from the other of two ranks, and otherwise 2.
extern "C" __global__ void __launch_bounds__(WARP) await_the_other(Errand errand) {
  const Channel& channel = *errand.channel;
  if (threadIdx.x == 0) *errand.result = wait(channel, 1 - channel.rank, 0, 1) ? 1 : 2;
}

extern "C" __global__ void __launch_bounds__(WARP) put_to_the_other(Errand errand) {
  const Channel& channel = *errand.channel;
  put_signal(channel, 1 - channel.rank, 0, 0, errand.bytes, 0, 1);
}
