// The device's side of a `tenon::gpu::Channel`: one-sided communication from inside a kernel.
//
// Every rank has a window of bytes, and signals for each writer. A signal is a 64-bit counter that
// only grows, and whoever sees its value also sees all that its writer put before. Ranks are the
// group's. An argument out of bounds fails the channel, and no wait outlasts that or the deadline.
//
// A peer is reached by one of three routes: stores to its window, the RMA channel of `rma.cuh`, or
// the engine's proxy, through `fifo.cuh`. An RMA channel orders writes only within one of its queues.
// So a signal by that route is written on every queue, to one word for each, and its value is the
// least of those words.

#pragma once

#include "fifo.cuh"
#include "rma.cuh"
#include "vendor.cuh"

// Records in the cubin which version of `rma.cuh` it was compiled with.
extern "C" {
__device__ tenon::u64 tenon_rma_kind = tenon::rma::KIND;
}

namespace tenon {

// Host memory, through which the host and the device tell each other of a failure.
struct Status {
  u64 aborted;
  u64 fault[4];
  // The time for which the host's process has run. A GPU's own clock goes on while it is suspended.
  u64 host_ns;
};

struct Peer {
  enum Route : u32 { BY_STORES, BY_RMA, BY_PROXY };

  // Its window, and where this rank's signals to it start. Both are null unless it is BY_STORES.
  char* window;
  u64* signals;
  // Where its puts land on this rank, and where its signals start.
  char* own_window;
  const u64* own_signals;
  // Whether kernels may store to its window.
  u32 mapped;
  Route route;
};

struct Channel {
  int rank;
  int ranks;
  u64 signals;
  u64 bytes;
  u64 timeout_ns;
  const Peer* peers;
  // This rank's block of memory, which holds its signals and then its window. Each writer's signals
  // start `stride` words after those of the writer before.
  u64* block;
  u64 stride;
  // The RMA channel's queues to each peer, or 1 with no RMA channel. A signal has one word for each
  // queue, and a writer by another route uses only the first.
  u64 queues;
  // Each is null if no peer takes its route.
  const rma::State* rma_state;
  const fifo::State* proxy;
  // Not zero once the channel has failed.
  u64* broken;
  Status* status;
};

// The codes of a fault that are the channel's own. Those from 256 up are for its users.
enum Fault : u64 {
  TIMED_OUT = 1,
  BAD_PUT,
  BAD_SIGNAL,
  STALLED,
  WRITE_FAILED,
  WRONG_TRANSPORT,
  CORRUPTED,
  PARTIAL_WARP,
};

TENON_INLINE bool failed(const Channel& channel) { return load_acquire(channel.broken) != 0; }

// Fails the channel on every rank. Only the first call's code and details reach the host.
TENON_INLINE void fail(const Channel& channel, u64 code, u64 a, u64 b, u64 c) {
  if (atomic_compare_swap(channel.broken, 0, 1) == 0) {
    u64* fault = channel.status->fault;
    fault[1] = a;
    fault[2] = b;
    fault[3] = c;
    store_release(&fault[0], code != 0 ? code : 256);
  }
}

TENON_INLINE bool is_rank(const Channel& channel, int rank) {
  return u32(rank) < u32(channel.ranks);
}

// This rank's window.
TENON_INLINE char* window(const Channel& channel) { return channel.peers[channel.rank].window; }

// This rank's window as `peer` knows it: where that rank's puts land, and where puts to it are read.
// It is `window(channel)` for every peer, except in the channels of Tenon's own kernels.
TENON_INLINE char* window(const Channel& channel, int peer) {
  return channel.peers[peer].own_window;
}

// The window of `rank` if this GPU may store to it, and otherwise null. A signal covers such stores
// as it covers puts.
TENON_INLINE char* mapped(const Channel& channel, int rank) {
  return is_rank(channel, rank) && channel.peers[rank].mapped ? channel.peers[rank].window : nullptr;
}

// The back-off and deadline of a polling loop, which calls it once for each poll. A call pauses,
// and returns false once the channel has failed. At the deadline, it fails the channel itself, with
// the fault `code` and the details `a`, `b` and `c`.
struct SpinWait {
  const Channel& channel;
  u64 code, a, b, c;
  u64 start = 0, host_start = 0, polls = 0;

  TENON_INLINE bool operator()() {
    // Reading the host's abort flag crosses PCIe, so it is done only once in this many polls.
    constexpr u32 PERIOD = 64;
    if (failed(channel)) return false;
    if (polls++ == 0) start = now_ns();
    if (polls % PERIOD == 0) {
      if (load_acquire(&channel.status->aborted)) store_release(channel.broken, 1);
      if (polls == PERIOD) host_start = load_acquire(&channel.status->host_ns);
      if (i64(now_ns() - start) > i64(channel.timeout_ns) &&
          load_acquire(&channel.status->host_ns) - host_start > channel.timeout_ns) {
        fail(channel, code, a, b, c);
      }
    }
    pause();
    return true;
  }
};

// Calls `send` with the RMA channel's state and a `SpinWait`, unless the channel has failed. If
// `send` fails, the fault blames rank `to`, or no rank for -1.
template <class Send>
TENON_INLINE bool post_rma(const Channel& channel, int to, Send send) {
  if (channel.rma_state->kind != rma::KIND) fail(channel, WRONG_TRANSPORT, 0, 0, 0);
  if (failed(channel)) return false;
  SpinWait keep_waiting{channel, STALLED, u64(to), 0, 0};
  if (send(*channel.rma_state, keep_waiting)) return true;
  fail(channel, WRITE_FAILED, to, 0, 0);
  return false;
}

// The same for the proxy. It cannot fail by itself, since the engine fails the group instead.
template <class Send>
TENON_INLINE bool post_proxy(const Channel& channel, int to, Send send) {
  SpinWait keep_waiting{channel, STALLED, u64(to), 0, 0};
  return !failed(channel) && send(*channel.proxy, keep_waiting);
}

// A put by the RMA channel. Stripes of the peer's window are assigned to the queues round-robin. That
// spreads a large put over all queues, and keeps two puts to the same bytes on one queue, and so in
// order. Each thread of the warp sends different stripes.
TENON_INLINE void put_stripes(const Channel& channel, int to, u64 offset, u64 source, u64 bytes) {
  constexpr u64 STRIPE = 64 << 10;
  const u64 base = window(channel) - reinterpret_cast<char*>(channel.block), end = offset + bytes;
  for (u64 stripe = offset / STRIPE + threadIdx.x % WARP; stripe * STRIPE < end; stripe += WARP) {
    const u64 first = stripe * STRIPE > offset ? stripe * STRIPE : offset;
    const u64 last = (stripe + 1) * STRIPE < end ? (stripe + 1) * STRIPE : end;
    post_rma(channel, to, [&](const rma::State& state, SpinWait& keep_waiting) {
      return first == last ||
             rma::put(state, to, u32(stripe) % u32(channel.queues), base + first,
                      base + source + (first - offset), last - first, keep_waiting);
    });
  }
}

// Puts `bytes` from `source` in this rank's window to `offset` in that of `to`. All three are
// multiples of 16. A whole warp calls it, with the same arguments.
TENON_INLINE void put(const Channel& channel, int to, u64 offset, u64 source, u64 bytes) {
  constexpr int IN_FLIGHT = 4;
  constexpr u64 STEP = WARP * sizeof(Bytes16);
  if (!is_rank(channel, to) || (offset | source | bytes) % sizeof(Bytes16) != 0 ||
      bytes > channel.bytes || offset > channel.bytes - bytes || source > channel.bytes - bytes) {
    return fail(channel, BAD_PUT, to, offset > source ? offset : source, bytes);
  }
  // A program that was written for warps of 32 may launch half of a wider one.
  if (WARP > 32 && (threadIdx.x | (WARP - 1)) >= blockDim.x) {
    return fail(channel, PARTIAL_WARP, to, blockDim.x, WARP);
  }
  sync_warp();
  if (channel.peers[to].route == Peer::BY_RMA) {
    put_stripes(channel, to, offset, source, bytes);
    return sync_warp();
  }
  if (channel.peers[to].route == Peer::BY_PROXY) {
    if (threadIdx.x % WARP == 0 && bytes > 0) {
      post_proxy(channel, to, [&](const fifo::State& state, SpinWait& keep_waiting) {
        return fifo::put(state, to, 0, offset, source, bytes, keep_waiting);
      });
    }
    return sync_warp();
  }
  const char* from = window(channel) + source;
  char* into = channel.peers[to].window + offset;
  for (u64 at = threadIdx.x % WARP * sizeof(Bytes16); at < bytes; at += IN_FLIGHT * STEP) {
    Bytes16 pieces[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      if (at + i * STEP < bytes) pieces[i] = load16(from + at + i * STEP);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      if (at + i * STEP < bytes) store16(into + at + i * STEP, pieces[i]);
    }
  }
  sync_warp();
}

// Raises this rank's signal `number` on `to`. One thread calls it. A reader that sees the value
// also sees that thread's earlier puts and stores, and those that a barrier or an acquire has
// ordered before the call. Once the channel has failed, those may be missing, so then it does
// nothing.
TENON_INLINE void signal(const Channel& channel, int to, int number, u64 value) {
  if (!is_rank(channel, to) || u64(number) >= channel.signals) {
    return fail(channel, BAD_SIGNAL, to, number, 0);
  }
  const u64 word = number * channel.queues;
  if (channel.peers[to].route == Peer::BY_RMA) {
    post_rma(channel, to, [&](const rma::State& state, SpinWait& keep_waiting) {
      for (int queue = 0; queue < int(channel.queues); queue++) {
        const u64 offset = (channel.rank * channel.stride + word + queue) * sizeof(u64);
        if (!rma::write(state, to, queue, offset, value, keep_waiting)) return false;
      }
      return true;
    });
  } else if (channel.peers[to].route == Peer::BY_PROXY) {
    post_proxy(channel, to, [&](const fifo::State& state, SpinWait& keep_waiting) {
      const u64 offset = (channel.rank * channel.stride + word) * sizeof(u64);
      return fifo::write(state, to, 0, offset, value, keep_waiting);
    });
  } else if (!failed(channel)) {
    store_release(&channel.peers[to].signals[word], value);
  }
}

// A put and then a signal. A whole warp calls it.
TENON_INLINE void put_signal(const Channel& channel, int to, u64 offset, u64 source, u64 bytes,
                             int number, u64 value) {
  put(channel, to, offset, source, bytes);
  if (threadIdx.x % WARP == 0) signal(channel, to, number, value);
}

// The present value of the signal `number` from `from`, both of which must exist. One thread calls
// it, and then sees what `wait` would let it.
TENON_INLINE u64 read_signal(const Channel& channel, int from, int number) {
  const u64* words = channel.peers[from].own_signals + number * channel.queues;
  const int queues = channel.peers[from].route == Peer::BY_RMA ? channel.queues : 1;
  u64 least = load_acquire(words);
  for (int queue = 1; queue < queues; queue++) {
    const u64 word = load_acquire(words + queue);
    least = word < least ? word : least;
  }
  return least;
}

// Waits until the signal `number` from `from` is at least `value`. One thread calls it. Returns
// false if the channel has failed instead, as it does at the deadline.
TENON_INLINE bool wait(const Channel& channel, int from, int number, u64 value,
                       u64* seen = nullptr) {
  if (!is_rank(channel, from) || u64(number) >= channel.signals) {
    fail(channel, BAD_SIGNAL, from, number, 0);
    return false;
  }
  SpinWait keep_waiting{channel, TIMED_OUT, u64(from), u64(number), value};
  do {
    const u64 now = read_signal(channel, from, number);
    if (seen) *seen = now;
    if (now >= value) return true;
  } while (keep_waiting());
  return false;
}

// Waits until the sources of earlier puts may be changed. One thread calls it. Returns false if
// the channel has failed.
TENON_INLINE bool flush(const Channel& channel) {
  if (channel.proxy) {
    const auto flush_proxy = [](const fifo::State& state, SpinWait& keep_waiting) {
      return fifo::flush(state, keep_waiting);
    };
    if (!post_proxy(channel, -1, flush_proxy)) return false;
  }
  // Over mapped memory, a put has read its source by the time that it returns.
  if (!channel.rma_state) return !failed(channel);
  return post_rma(channel, -1, [](const rma::State& state, SpinWait& keep_waiting) {
    return rma::flush(state, keep_waiting);
  });
}

}  // namespace tenon
