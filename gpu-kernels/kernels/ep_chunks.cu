// The first and the last kernel of a step: one waits for incoming chunks and for free slots, and
// the other sends chunks. Each kernel runs as one block.

#include "ep.cuh"

using namespace tenon;

constexpr int THREADS = 256;

// Packs enough of a call into one word for the host to describe it in an error: the high half of
// its last word, which says what kind of call it is, and the low half of its count.
TENON_INLINE u64 call_digest(const u64 (&call)[3]) { return call[2] >> 32 << 32 | u32(call[0]); }

// Waits for a peer's signal to reach `count`. Fails the channel if the peer drops its exchange
// first.
TENON_INLINE bool await(const Step& s, u32 peer, int number, u64 count) {
  u64 seen;
  if (!wait(*s.fixed.channel, peer, number, count, &seen)) return false;
  if ((seen & ~CLOSED) >= count) return true;
  fail(*s.fixed.channel, DROPPED, peer, 0, call_digest(s.call));
  return false;
}

// Waits for the chunk on link `index`, and checks that its header matches this step.
TENON_INLINE void receive_chunk(const Step& s, u32 index) {
  const Fixed& f = s.fixed;
  const Link link = f.links[index];
  const Rings& rings = f.rings[link.peer];
  const u64 number = rings.consumed + link.before;
  const char* slot = window(*f.channel) + (rings.recv_start + number % rings.slots) * f.slot;
  f.arrived[index] = slot;
  if (!await(s, link.peer, WRITTEN, number + 1)) return;

  const Header& h = *reinterpret_cast<const Header*>(slot);
  if (h.call[0] != s.call[0] || h.call[1] != s.call[1] || h.call[2] != s.call[2]) {
    fail(*f.channel, OTHER_CALL, link.peer, call_digest(h.call), call_digest(s.call));
  } else if (h.source != link.source || h.round != s.round || h.count > f.chunk) {
    fail(*f.channel, OUT_OF_ORDER, link.peer, 0, 0);
  } else if (s.tasks & COMBINES && h.count != tally(s, index).records) {
    fail(*f.channel, OTHER_RESULTS, link.peer, 0, 0);
  }
}

// Waits for the chunks that the step reads, and for free slots for those that it writes.
extern "C" __global__ void __launch_bounds__(THREADS, 1) ep_wait(Step s) {
  const Fixed& f = s.fixed;
  for (u32 i = s.incoming.start + threadIdx.x; i < s.incoming.end; i += blockDim.x) {
    receive_chunk(s, i);
  }
  for (u32 i = s.outgoing.start + threadIdx.x; i < s.outgoing.end; i += blockDim.x) {
    const Link link = f.links[i];
    const Rings& rings = f.rings[link.peer];
    const u64 sent = rings.written + link.before + 1;
    if (f.is_pipelined && link.after == 0 && sent > rings.slots) {
      await(s, link.peer, READ, sent - rings.slots);
    }
  }
  __syncthreads();
  for (u32 i = s.incoming.start + threadIdx.x; i < s.incoming.end; i += blockDim.x) {
    const Link link = f.links[i];
    if (link.after == 0) f.rings[link.peer].consumed += link.before + 1;
  }
  if (threadIdx.x == 0) *f.halted = failed(*f.channel);
}

// Gives a header to each chunk that the step has written, puts it if it was staged, and signals it.
// Then frees the slots of the chunks that the step has read.
extern "C" __global__ void __launch_bounds__(THREADS, 1) ep_send(Step s) {
  const Fixed& f = s.fixed;
  if (*f.halted) return;
  for (u32 i = s.outgoing.start + threadIdx.x / WARP; i < s.outgoing.end; i += blockDim.x / WARP) {
    const Link link = f.links[i];
    const SendSlot send = send_slot(f, link);
    const Tally t = tally(s, i);
    if (lane() == 0) {
      *reinterpret_cast<Header*>(send.slot) = {
          {s.call[0], s.call[1], s.call[2]}, link.source, s.round, t.records, {}};
    }
    const u64 body = s.tasks & COMBINES ? lines(f, t) * LINE : t.records * s.record;
    if (send.is_staged) put(*f.channel, link.peer, send.target, send.source, sizeof(Header) + body);
  }
  // One signal covers all the chunks to a peer, whichever warps put them, so those must finish
  // first.
  __syncthreads();
  for (u32 i = s.outgoing.start + threadIdx.x; i < s.outgoing.end; i += blockDim.x) {
    const Link link = f.links[i];
    if (link.after == 0) {
      signal(*f.channel, link.peer, WRITTEN, f.rings[link.peer].written += link.before + 1);
    }
  }
  for (u32 i = s.incoming.start + threadIdx.x; i < s.incoming.end; i += blockDim.x) {
    const Link link = f.links[i];
    if (f.is_pipelined && link.after == 0) {
      signal(*f.channel, link.peer, READ, f.rings[link.peer].consumed);
    }
  }
}

// Tells the peers that nothing more will come, and waits for the last puts to complete.
extern "C" __global__ void __launch_bounds__(THREADS, 1) ep_close(Step s) {
  const Fixed& f = s.fixed;
  for (u32 peer = threadIdx.x; peer < f.ranks; peer += blockDim.x) {
    const Rings& rings = f.rings[peer];
    if (rings.slots > 0) {
      signal(*f.channel, peer, WRITTEN, rings.written | CLOSED);
      signal(*f.channel, peer, READ, rings.consumed | CLOSED);
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) flush(*f.channel);
}
