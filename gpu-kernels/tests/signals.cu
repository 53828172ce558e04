// Kernels for signals.rs. Each rank passes messages to the next, and counts the right words among
// those of the one before. A wrong word fails the channel, so that no rank waits for the deadline.

#include "channel.cuh"

using namespace tenon;

struct Counts {
  u64 right_words, wrong_words;
  // The blocks that have written their part of a message.
  u64 blocks;
};

struct Parameters {
  const Channel* channel;
  u64 rounds;
  Counts* counts;
};

constexpr u64 WORDS_PER_THREAD = 4, WRONG_WORD = 256;
constexpr u64 WARP_BYTES = WARP * WORDS_PER_THREAD * sizeof(u64);

TENON_INLINE u64 thread_in_grid() { return blockIdx.x * blockDim.x + threadIdx.x; }

// A window is an inbox and an outbox, and each thread of the grid has words in both. A `link` is a
// pair of signals, through which some of the threads pass their words.
struct Ring {
  const Channel& channel;
  Counts* counts;
  int link;

  TENON_INLINE int next() const { return (channel.rank + 1) % channel.ranks; }
  TENON_INLINE int before() const { return (channel.rank + channel.ranks - 1) % channel.ranks; }
  TENON_INLINE int full() const { return 2 * link; }
  TENON_INLINE int empty() const { return 2 * link + 1; }

  // This thread's first word in a box, and the outbox's first in the window.
  TENON_INLINE u64 first() const { return thread_in_grid() * WORDS_PER_THREAD; }
  TENON_INLINE u64 outbox() const { return gridDim.x * blockDim.x * WORDS_PER_THREAD; }
  TENON_INLINE u64* words(int peer) const { return reinterpret_cast<u64*>(window(channel, peer)); }

  TENON_INLINE void write(u64* box, u64 round) const {
    for (u64 i = first(); i < first() + WORDS_PER_THREAD; i++) box[i] = round << 32 | i;
  }

  // Where this warp's bytes are in the inbox, and in the outbox.
  TENON_INLINE u64 target() const { return thread_in_grid() / WARP * WARP_BYTES; }
  TENON_INLINE u64 source() const { return outbox() * sizeof(u64) + target(); }

  TENON_INLINE void read(u64 round) const { read(round, first(), WORDS_PER_THREAD); }

  TENON_INLINE void read(u64 round, u64 start, u64 count) const {
    u64 right = 0;
    for (u64 i = start; i < start + count; i++) right += words(before())[i] == (round << 32 | i);
    atomic_add(&counts->right_words, right);
    if (right == count) return;
    // Once the channel has failed, no wait vouches for anything.
    if (!failed(channel)) atomic_add(&counts->wrong_words, count - right);
    fail(channel, WRONG_WORD, round, start, 0);
  }

  // Writes this thread's words into the next rank's inbox: directly, if that is mapped.
  TENON_INLINE void send(u64 round) const {
    if (char* inbox = mapped(channel, next())) return write(reinterpret_cast<u64*>(inbox), round);
    write(words(next()) + outbox(), round);
    put(channel, next(), target(), source(), WARP_BYTES);
  }
};

// Each warp has a link, and uses `put_signal`.
extern "C" __global__ void __launch_bounds__(128, 1) signal_for_each_warp(Parameters p) {
  const Channel& channel = *p.channel;
  const Ring ring{channel, p.counts, int(thread_in_grid() / WARP)};
  const bool leads = threadIdx.x % WARP == 0;
  for (u64 round = 1; round <= p.rounds; round++) {
    if (leads && flush(channel)) wait(channel, ring.next(), ring.empty(), round - 1);
    sync_warp();
    ring.write(ring.words(ring.next()) + ring.outbox(), round);
    put_signal(channel, ring.next(), ring.target(), ring.source(), WARP_BYTES, ring.full(), round);
    if (leads) wait(channel, ring.before(), ring.full(), round);
    sync_warp();
    ring.read(round);
    sync_warp();
    if (leads) signal(channel, ring.before(), ring.empty(), round);
  }
}

// Each block has a link, and one thread signals for all of it.
extern "C" __global__ void __launch_bounds__(128, 1) signal_for_each_block(Parameters p) {
  const Channel& channel = *p.channel;
  const Ring ring{channel, p.counts, int(blockIdx.x)};
  const bool leads = threadIdx.x == 0;
  for (u64 round = 1; round <= p.rounds; round++) {
    if (leads && flush(channel)) wait(channel, ring.next(), ring.empty(), round - 1);
    __syncthreads();
    ring.send(round);
    __syncthreads();
    if (leads) signal(channel, ring.next(), ring.full(), round);
    if (leads) wait(channel, ring.before(), ring.full(), round);
    __syncthreads();
    ring.read(round);
    __syncthreads();
    if (leads) signal(channel, ring.before(), ring.empty(), round);
  }
}

// The grid has one link, and its last block to arrive signals for all of them. A launch is round
// number `rounds`.
extern "C" __global__ void __launch_bounds__(128, 1) signal_for_the_grid(Parameters p) {
  const Channel& channel = *p.channel;
  const Ring ring{channel, p.counts, 0};
  ring.send(p.rounds);
  __syncthreads();
  if (threadIdx.x != 0) return;
  fence();  // Releases this block's words.
  const bool is_last = atomic_add(&p.counts->blocks, u64(1)) + 1 == p.rounds * gridDim.x;
  if (!is_last) return;
  fence();
  signal(channel, ring.next(), ring.full(), p.rounds);
  // The launch goes on until the message has been read, so its end cannot stand in for a release.
  wait(channel, ring.before(), ring.full(), p.rounds);
  ring.read(p.rounds, 0, ring.outbox());
  signal(channel, ring.before(), ring.empty(), p.rounds);
  if (flush(channel)) wait(channel, ring.next(), ring.empty(), p.rounds);
}
