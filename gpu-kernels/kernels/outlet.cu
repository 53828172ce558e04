// The first and the last use of a channel's conduit.

#include "channel.cuh"

using namespace tenon;

// A test write is a put and then one word, which together fill a slot.
constexpr int WORDS = 16;

struct Trial {
  const Channel* channel;
  // Where in a block the slots start, in words: one from each rank on each lane, and then as many
  // to them.
  u64 slots;
  u64 timeout_ns;
};

// Never zero, and different in every byte from one word to the next.
TENON_INLINE u64 pattern(u64 from, u64 to, u64 lane, u64 word) {
  return (from << 40 | to << 16 | lane << 5 | word << 1 | 1) * 0x9e3779b97f4a7c15;
}

// Writes to every remote peer on every lane, and checks what each has written. It is one block.
extern "C" __global__ void __launch_bounds__(256, 1) outlet_try(Trial trial) {
  Channel channel = *trial.channel;
  channel.timeout_ns = trial.timeout_ns;
  const int me = channel.rank, lanes = channel.lanes, count = channel.ranks * lanes;
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const int peer = i / lanes, lane = i % lanes;
    if (!channel.peers[peer].remote) continue;
    const u64 source = trial.slots + (count + i) * WORDS;
    const u64 target = trial.slots + (me * lanes + lane) * WORDS, last = WORDS - 1;
    for (u64 k = 0; k < last; k++) channel.inbox[source + k] = pattern(me, peer, lane, k);
    through_conduit(channel, peer, [&](const rma::State& state, Patience& patient) {
      const u64 flag = pattern(me, peer, lane, last);
      return rma::put(state, peer, lane, 8 * target, 8 * source, 8 * last, patient) &&
             rma::write(state, peer, lane, 8 * (target + last), flag, patient);
    });
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const int peer = i / lanes, lane = i % lanes;
    if (!channel.peers[peer].remote) continue;
    const u64* slot = channel.inbox + trial.slots + i * WORDS;
    Patience patient{channel, TIMED_OUT, u64(peer), u64(lane), 0};
    while (load_acquire(slot + WORDS - 1) == 0 && patient()) {}
    for (int k = 0; k < WORDS; k++) {
      if (slot[k] != pattern(peer, me, lane, k)) fail(channel, GARBLED, peer, lane, 0);
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) flush(channel);
}

extern "C" __global__ void __launch_bounds__(1, 1) outlet_flush(const Channel* channel) {
  flush(*channel);
}
