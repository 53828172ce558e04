// The queues of AMD's AINIC, as rdma-core's ionic provider drives them with version 2 of the
// firmware's opcodes. All is big-endian but a request's index and the doorbells.

#pragma once

#include "queue.cuh"

namespace tenon::rma {

constexpr u64 KIND = 4;

namespace card {

using namespace direct;

constexpr u32 REQUEST_BYTES = 64, RDMA_WRITE = 0x21, INLINE = 4, SIGNALLED = 8, COLOUR = 16;
// The kind of completion that counts the messages which the peer has acknowledged.
constexpr u32 ACKNOWLEDGED = 2;

TENON_INLINE void encode(const Queue& queue, Ticket ticket, const Request& r, bool signalled) {
  u32 index = index_of(ticket.number, queue.depth);
  char* slot = queue.requests + index * REQUEST_BYTES;
  store16(slot + 16, {{big_endian(high(r.target)), big_endian(low(r.target)),
                       big_endian(r.target_key), big_endian(r.bytes)}});
  if (r.is_word) {
    store16(slot + 32, {{low(r.source), high(r.source), 0, 0}});
  } else {
    store16(slot + 32, {{big_endian(high(r.source)), big_endian(low(r.source)), big_endian(r.bytes),
                         big_endian(r.source_key)}});
  }
  // The card may read ahead of the doorbell, and takes a request as complete once its colour bit is
  // that of the present lap. So the header, which has that bit, is stored last.
  fence();
  u32 flags = (r.is_word ? INLINE : 0) | (signalled ? SIGNALLED : 0) |
              (is_odd_lap(ticket.number, queue.depth) ? 0 : COLOUR);
  u32 segments = r.is_word ? 0 : 1;
  store16(slot, {{index, 0, big_endian(RDMA_WRITE << 24 | segments << 16 | flags), 0}});
}

TENON_INLINE void ring(const Queue& queue, u64 count) {
  store_register(queue.doorbell, queue.doorbell_tag | index_of(count, queue.depth));
}

TENON_INLINE Completion read(const Queue& queue, u64 number) {
  const u64* entry = completion_at(queue, number);
  u64 last = load_acquire(entry + 3);
  // The colour is 1 on the first lap.
  u32 status = big_endian(low(last)), flags = big_endian(high(last));
  if (bool(flags & 1) == is_odd_lap(number, queue.completion_depth)) return {Completion::ABSENT, 0};
  if (flags & 2) return {Completion::FAILURE, status};
  if ((flags >> 5 & 7) != ACKNOWLEDGED) return {Completion::OTHER, 0};
  // The card counts messages, and every request is one message.
  return {Completion::PROGRESS, big_endian(high(load_acquire(entry)))};
}

TENON_INLINE void acknowledge(const Queue& queue, u64 count) {
  store_register(queue.cq_doorbell,
                 queue.cq_doorbell_tag | index_of(count, queue.completion_depth));
}

}  // namespace card
}  // namespace tenon::rma
