// Each rank's kernel sends squares to the next rank, and adds up those from the one before.

#include "channel.cuh"

using namespace tenon;

struct Greeting {
  const Channel* channel;
  u64 count;
  u64* sum;
};

// One warp. The window has `count` words to send, and then as many to receive.
extern "C" __global__ void greet(Greeting g) {
  const Channel& channel = *g.channel;
  const int next = (channel.rank + 1) % channel.ranks;
  const int before = (channel.rank + channel.ranks - 1) % channel.ranks;
  const u64 bytes = g.count * sizeof(u64);
  u64* words = reinterpret_cast<u64*>(window(channel));

  for (u64 i = threadIdx.x; i < g.count; i += WARP) words[i] = i * i + channel.rank;
  put_signal(channel, next, bytes, 0, bytes, 0, 1);

  if (!wait(channel, before, 0, 1)) return;
  u64 sum = 0;
  for (u64 i = threadIdx.x; i < g.count; i += WARP) sum += words[g.count + i];
  atomic_add(g.sum, sum);
}
