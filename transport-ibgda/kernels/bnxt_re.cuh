// The queues of Broadcom's Thor2, as rdma-core's bnxt_re provider drives them when requests vary in
// size. All is little-endian. The send ring counts slots of 16 bytes, and every request takes
// three.

#pragma once

#include "queue.cuh"

namespace tenon::rma {

constexpr u64 KIND = 3;

namespace card {

using namespace direct;

constexpr u32 SLOTS = 3, RDMA_WRITE = 0x04, SIGNALLED = 0x01, INLINE = 0x10;
// The kind of completion that a send request gets, and the status of a request that was flushed.
constexpr u32 REQUEST_DONE = 0, FLUSHED = 0x0b;

// The bits of a doorbell above the queue's number: a valid bit, and the kind of queue.
constexpr u64 SEND_QUEUE = 1ull << 58, COMPLETION_QUEUE = 1ull << 58 | 4ull << 60;

TENON_INLINE u64 doorbell(u64 kind, u64 queue_number, bool odd_lap, u32 index) {
  return kind | (queue_number & 0xfffff) << 32 | u32(odd_lap) << 24 | index;
}

TENON_INLINE void encode(const Queue& queue, Ticket ticket, const Request& r, bool signalled) {
  u32 first = index_of(ticket.number, queue.depth) * SLOTS;
  u32 flags = (signalled ? SIGNALLED : 0) | (r.is_word ? INLINE : 0);
  char* slot = queue.requests + first * 16;
  store16(slot, {{SLOTS << 16 | flags << 8 | RDMA_WRITE, 0, r.bytes, 0}});
  store16(slot + 16, {{low(r.target), high(r.target), r.target_key, 0}});
  store16(slot + 32, {{low(r.source), high(r.source), r.source_key, r.is_word ? 0 : r.bytes}});
  // To send a lost packet again, the card looks for its request in this table. Its size is half
  // the slots, rounded up to a power of two.
  queue.extra[index_of(ticket.number, 2 * queue.depth)] =
      u64(first) << 48 | u64(ticket.next_packet & 0xffffff) << 24 | (ticket.packet & 0xffffff);
}

TENON_INLINE void ring(const Queue& queue, u64 count) {
  store_register(queue.doorbell,
                 doorbell(SEND_QUEUE, queue.doorbell_tag, is_odd_lap(count, queue.depth),
                          index_of(count, queue.depth) * SLOTS));
}

TENON_INLINE Completion read(const Queue& queue, u64 number) {
  const u64* entry = completion_at(queue, number);
  // The phase is 1 on the first lap.
  u32 last = low(load_acquire(entry + 3)), kind = last >> 1 & 15, status = last >> 8 & 0xff;
  if (bool(last & 1) == is_odd_lap(number, queue.completion_depth)) return {Completion::ABSENT, 0};
  // Nothing is received, so any other kind says that the queue pair has stopped.
  if (kind != REQUEST_DONE) return {Completion::FAILURE, FLUSHED};
  if (status) return {Completion::FAILURE, status};
  // This field counts requests, whereas the doorbell counts slots.
  return {Completion::PROGRESS, low(load_acquire(entry + 1))};
}

TENON_INLINE void acknowledge(const Queue& queue, u64 count) {
  u32 depth = queue.completion_depth;
  store_register(queue.cq_doorbell, doorbell(COMPLETION_QUEUE, queue.cq_doorbell_tag,
                                             is_odd_lap(count, depth), index_of(count, depth)));
}

}  // namespace card
}  // namespace tenon::rma
