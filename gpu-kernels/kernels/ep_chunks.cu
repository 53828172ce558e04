// The first and the last kernel of a step in throughput mode: one waits for incoming chunks and for
// free slots, and the other sends chunks. Each kernel runs as one block.

#include "ep_rings.cuh"

using namespace tenon;

constexpr int THREADS = 256;

// Waits for the chunks that the step reads, and for free slots for those that it writes.
extern "C" __global__ void __launch_bounds__(THREADS, 1) ep_wait(Step step) {
  const Step& s = in_place(step);
  const Fixed& f = s.fixed;
  for (u32 i = s.incoming.start + threadIdx.x; i < s.incoming.end; i += blockDim.x) {
    const Link link = f.links[i];
    receive_chunk(s, i, f.rings[link.peer].consumed + link.before);
  }
  for (u32 i = s.outgoing.start + threadIdx.x; i < s.outgoing.end; i += blockDim.x) {
    const Link link = f.links[i];
    const Rings& rings = f.rings[link.peer];
    const u64 sent = rings.written + link.before + 1;
    if (link.after == 0 && sent > rings.slots) await(s, link.peer, READ, sent - rings.slots);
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
extern "C" __global__ void __launch_bounds__(THREADS, 1) ep_send(Step step) {
  const Step& s = in_place(step);
  const Fixed& f = s.fixed;
  if (*f.halted) return;
  for (u32 i = s.outgoing.start + warp_in_block(); i < s.outgoing.end; i += warps_in_block()) {
    const Link link = f.links[i];
    const SendSlot send = send_slot(f, link);
    const RecordCounts n = record_counts(s, i);
    if (lane() == 0) write_header(s, send.slot, link.source, n.records);
    const u64 body = s.tasks & COMBINES ? lines(f, n) * LINE : n.records * s.record;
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
    if (link.after == 0) signal(*f.channel, link.peer, READ, f.rings[link.peer].consumed);
  }
}

// Tells the peers that nothing more will come, and waits for the last puts to complete.
extern "C" __global__ void __launch_bounds__(THREADS, 1) ep_close(Step step) {
  const Step& s = in_place(step);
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
