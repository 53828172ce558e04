// The beginning and the end of a step: waiting for letters and for free slots, and sending letters
// off. Each kernel is one block.

#include "ep.cuh"

using namespace tenon;

constexpr int THREADS = 256;

// The half of a call's last word that says what it is, and the low half of its count.
TENON_INLINE u64 gist(const u64 (&call)[3]) { return call[2] >> 32 << 32 | u32(call[0]); }

TENON_INLINE bool await(const Step& s, u32 peer, int number, u64 count) {
  u64 seen;
  if (!wait(*s.fixed.channel, peer, number, count, &seen)) return false;
  if ((seen & ~CLOSED) >= count) return true;
  fail(*s.fixed.channel, DROPPED, peer, 0, gist(s.call));
  return false;
}

TENON_INLINE void open_letter(const Step& s, u32 index) {
  const Fixed& f = s.fixed;
  const Link link = f.links[index];
  const Rings& rings = f.rings[link.peer];
  const u64 number = rings.opened + link.before;
  const char* slot = window(*f.channel) + (rings.inbox + number % rings.slots) * f.slot;
  f.arrived[index] = slot;
  if (!await(s, link.peer, WRITTEN, number + 1)) return;

  const Header& h = *reinterpret_cast<const Header*>(slot);
  if (h.call[0] != s.call[0] || h.call[1] != s.call[1] || h.call[2] != s.call[2]) {
    fail(*f.channel, OTHER_CALL, link.peer, gist(h.call), gist(s.call));
  } else if (h.source != link.source || h.round != s.round || h.count > f.chunk) {
    fail(*f.channel, OUT_OF_TURN, link.peer, 0, 0);
  } else if (s.tasks & COMBINES && h.count != tally(s, index).records) {
    fail(*f.channel, OTHER_RESULTS, link.peer, 0, 0);
  }
}

// Waits for the letters that the step reads, and for the slots of those that it writes.
extern "C" __global__ void __launch_bounds__(THREADS, 1) ep_collect(Step s) {
  const Fixed& f = s.fixed;
  for (u32 i = s.incoming.start + threadIdx.x; i < s.incoming.end; i += blockDim.x) {
    open_letter(s, i);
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
    if (link.after == 0) f.rings[link.peer].opened += link.before + 1;
  }
  if (threadIdx.x == 0) *f.halted = failed(*f.channel);
}

// Heads, puts and signals the letters that the step has written, and frees those that it has read.
extern "C" __global__ void __launch_bounds__(THREADS, 1) ep_post(Step s) {
  const Fixed& f = s.fixed;
  if (*f.halted) return;
  for (u32 i = s.outgoing.start + threadIdx.x / WARP; i < s.outgoing.end; i += blockDim.x / WARP) {
    const Link link = f.links[i];
    const Outbox box = outbox(f, link);
    const Tally t = tally(s, i);
    if (lane() == 0) {
      *reinterpret_cast<Header*>(box.slot) = {
          {s.call[0], s.call[1], s.call[2]}, link.source, s.round, t.records, {}};
    }
    const u64 body = s.tasks & COMBINES ? lines(f, t) * LINE : t.records * s.record;
    if (box.is_staged) put(*f.channel, link.peer, box.target, box.source, sizeof(Header) + body);
  }
  // One signal vouches for all the letters to a peer, whichever warps put them.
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
      signal(*f.channel, link.peer, READ, f.rings[link.peer].opened);
    }
  }
}

// Tells the peers that nothing more will come, and sees off the last letters.
extern "C" __global__ void __launch_bounds__(THREADS, 1) ep_close(Step s) {
  const Fixed& f = s.fixed;
  for (u32 peer = threadIdx.x; peer < f.ranks; peer += blockDim.x) {
    const Rings& rings = f.rings[peer];
    if (rings.slots > 0) {
      signal(*f.channel, peer, WRITTEN, rings.written | CLOSED);
      signal(*f.channel, peer, READ, rings.opened | CLOSED);
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) flush(*f.channel);
}
