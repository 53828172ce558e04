// The device's side of a `tenon::gpu::Channel`: one-sided communication from inside a kernel.
//
// Every rank has a window of bytes, and signals for each writer. A signal is a 64-bit counter that
// only grows, and whoever sees its value also sees all that its writer put before. Ranks are the
// group's. An argument out of bounds fails the channel, and no wait outlasts that or the deadline.
//
// A peer's window is either mapped, or behind a conduit. That orders writes only within a lane, so a
// signal is written on every lane, to a word for each, and its value is the least of those words.

#pragma once

#include "rma.cuh"
#include "ptx.cuh"

// Says in a cubin which version of `rma.cuh` went into it.
extern "C" {
__device__ tenon::u64 tenon_conduit_kind = tenon::rma::KIND;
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
  char* window;
  // Where this rank's signals to it start.
  u64* signals;
  // Whether kernels may store to its window.
  u64 mapped;
  // Whether the conduit leads to it, and then both addresses are null.
  u64 remote;
};

struct Channel {
  int rank;
  int ranks;
  u64 signals;
  u64 bytes;
  u64 timeout_ns;
  const Peer* peers;
  // The start of this rank's block: the signals to it, by writer, `stride` words apart.
  u64* inbox;
  u64 stride;
  // The words of a signal, of which a mapped writer uses the first.
  u64 lanes;
  // Null if no peer is remote.
  const rma::State* outlet;
  // Not zero once the channel has failed.
  u64* broken;
  Status* status;
};

// The codes of a fault that are the channel's own. Those from 256 up are for its users.
enum Fault : u64 { TIMED_OUT = 1, BAD_PUT, BAD_SIGNAL, STALLED, UNSENT, FOREIGN, GARBLED };

TENON_INLINE bool failed(const Channel& channel) { return load_acquire(channel.broken) != 0; }

// Fails the channel on every rank. The host hears of the first call.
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

// The window of `rank` if stores reach it from here, and otherwise null. They count as puts.
TENON_INLINE char* mapped(const Channel& channel, int rank) {
  return is_rank(channel, rank) && channel.peers[rank].mapped ? channel.peers[rank].window : nullptr;
}

// Stands in every loop that waits. A call pauses, and returns false once the channel has failed,
// which it does with this fault at the deadline.
struct Patience {
  const Channel& channel;
  u64 code, a, b, c;
  u64 start = 0, host_start = 0, looks = 0;

  TENON_INLINE bool operator()() {
    // The host's flag is a trip over PCIe away, so it is read once in this many looks.
    constexpr u32 PERIOD = 64;
    if (failed(channel)) return false;
    if (looks++ == 0) start = now_ns();
    if (looks % PERIOD == 0) {
      if (load_acquire(&channel.status->aborted)) store_release(channel.broken, 1);
      if (looks == PERIOD) host_start = load_acquire(&channel.status->host_ns);
      if (i64(now_ns() - start) > i64(channel.timeout_ns) &&
          load_acquire(&channel.status->host_ns) - host_start > channel.timeout_ns) {
        fail(channel, code, a, b, c);
      }
    }
    pause();
    return true;
  }
};

// Calls `send` with the conduit and a `Patience`, unless the channel has failed. `to` is the rank to
// blame, or -1.
template <class Send>
TENON_INLINE bool through_conduit(const Channel& channel, int to, Send send) {
  if (channel.outlet->kind != rma::KIND) fail(channel, FOREIGN, 0, 0, 0);
  if (failed(channel)) return false;
  Patience patient{channel, STALLED, u64(to), 0, 0};
  if (send(*channel.outlet, patient)) return true;
  fail(channel, UNSENT, to, 0, 0);
  return false;
}

// The lanes take turns at stripes of the peer's window. That spreads a large put over them, and
// keeps two puts to the same bytes in order. Each thread of the warp sends other stripes.
TENON_INLINE void put_stripes(const Channel& channel, int to, u64 offset, u64 source, u64 bytes) {
  constexpr u64 STRIPE = 64 << 10;
  const u64 base = window(channel) - reinterpret_cast<char*>(channel.inbox), end = offset + bytes;
  for (u64 stripe = offset / STRIPE + threadIdx.x % WARP; stripe * STRIPE < end; stripe += WARP) {
    const u64 first = stripe * STRIPE > offset ? stripe * STRIPE : offset;
    const u64 last = (stripe + 1) * STRIPE < end ? (stripe + 1) * STRIPE : end;
    through_conduit(channel, to, [&](const rma::State& state, Patience& patient) {
      return first == last || rma::put(state, to, u32(stripe) % u32(channel.lanes), base + first,
                                           base + source + (first - offset), last - first, patient);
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
  __syncwarp();
  if (channel.peers[to].remote) {
    put_stripes(channel, to, offset, source, bytes);
    return __syncwarp();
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
  __syncwarp();
}

// Raises this rank's signal `number` on `to`. One thread calls it. It vouches for that thread's
// puts and stores, and for those that a barrier or an acquire has ordered before it. So once the
// channel has failed, when those may be missing, it does nothing.
TENON_INLINE void signal(const Channel& channel, int to, int number, u64 value) {
  if (!is_rank(channel, to) || u64(number) >= channel.signals) {
    return fail(channel, BAD_SIGNAL, to, number, 0);
  }
  const u64 word = number * channel.lanes;
  if (channel.peers[to].remote) {
    through_conduit(channel, to, [&](const rma::State& state, Patience& patient) {
      for (int lane = 0; lane < int(channel.lanes); lane++) {
        const u64 offset = (channel.rank * channel.stride + word + lane) * sizeof(u64);
        if (!rma::write(state, to, lane, offset, value, patient)) return false;
      }
      return true;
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

// Waits until the signal `number` from `from` is at least `value`. One thread calls it. Returns
// false if the channel has failed instead, as it does at the deadline.
TENON_INLINE bool wait(const Channel& channel, int from, int number, u64 value,
                       u64* seen = nullptr) {
  if (!is_rank(channel, from) || u64(number) >= channel.signals) {
    fail(channel, BAD_SIGNAL, from, number, 0);
    return false;
  }
  const u64* words = &channel.inbox[from * channel.stride + number * channel.lanes];
  const int lanes = channel.peers[from].remote ? channel.lanes : 1;
  Patience patient{channel, TIMED_OUT, u64(from), u64(number), value};
  do {
    u64 least = load_acquire(words);
    for (int lane = 1; lane < lanes; lane++) {
      const u64 word = load_acquire(words + lane);
      least = word < least ? word : least;
    }
    if (seen) *seen = least;
    if (least >= value) return true;
  } while (patient());
  return false;
}

// Waits until the sources of earlier puts may be changed. One thread calls it. Returns false if
// the channel has failed.
TENON_INLINE bool flush(const Channel& channel) {
  // Over mapped memory, a put has read its source by the time that it returns.
  if (!channel.outlet) return !failed(channel);
  return through_conduit(channel, -1, [](const rma::State& state, Patience& patient) {
    return rma::flush(state, patient);
  });
}

}  // namespace tenon
