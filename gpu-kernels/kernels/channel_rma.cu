// The kernels that the host runs on a channel whose kernels start RDMA writes: a self-test of the RMA channel
// when the channel is made, and a flush when it is dropped.

#include "channel.cuh"

using namespace tenon;

// A test write is a put and then one word, which together fill a slot.
constexpr int WORDS = 16;

struct SelfTest {
  const Channel* channel;
  // Where in a block the slots start, in words. There is a receive slot for each rank and queue,
  // and then as many send slots.
  u64 slots;
  u64 timeout_ns;
};

// A word of a test write. It is never zero, and every byte differs from one word to the next.
TENON_INLINE u64 pattern(u64 from, u64 to, u64 queue, u64 word) {
  return (from << 40 | to << 16 | queue << 5 | word << 1 | 1) * 0x9e3779b97f4a7c15;
}

// Writes to every such peer on every queue, and checks what each peer has written. It runs as one
// block.
extern "C" __global__ void __launch_bounds__(256, 1) rma_self_test(SelfTest test) {
  Channel channel = *test.channel;
  channel.timeout_ns = test.timeout_ns;
  const int me = channel.rank, queues = channel.queues, count = channel.ranks * queues;
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const int peer = i / queues, queue = i % queues;
    if (channel.peers[peer].route != Peer::BY_RMA) continue;
    const u64 source = test.slots + (count + i) * WORDS;
    const u64 target = test.slots + (me * queues + queue) * WORDS, last = WORDS - 1;
    for (u64 k = 0; k < last; k++) channel.block[source + k] = pattern(me, peer, queue, k);
    post_rma(channel, peer, [&](const rma::State& state, SpinWait& keep_waiting) {
      const u64 flag = pattern(me, peer, queue, last);
      return rma::put(state, peer, queue, 8 * target, 8 * source, 8 * last, keep_waiting) &&
             rma::write(state, peer, queue, 8 * (target + last), flag, keep_waiting);
    });
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const int peer = i / queues, queue = i % queues;
    if (channel.peers[peer].route != Peer::BY_RMA) continue;
    const u64* slot = channel.block + test.slots + i * WORDS;
    SpinWait keep_waiting{channel, TIMED_OUT, u64(peer), u64(queue), 0};
    while (load_acquire(slot + WORDS - 1) == 0 && keep_waiting()) {}
    for (int k = 0; k < WORDS; k++) {
      if (slot[k] != pattern(peer, me, queue, k)) fail(channel, CORRUPTED, peer, queue, 0);
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) flush(channel);
}

// Waits until the writes of earlier kernels have completed.
extern "C" __global__ void __launch_bounds__(1, 1) rma_flush(const Channel* channel) {
  flush(*channel);
}
