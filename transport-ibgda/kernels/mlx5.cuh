// The queues of NVIDIA's ConnectX, as <infiniband/mlx5dv.h> lays them out. All is big-endian.

#pragma once

#include "queue.cuh"

namespace tenon::rma {

constexpr u64 KIND = 2;

namespace card {

using namespace queue;

constexpr u32 REQUEST_BYTES = 64, RDMA_WRITE = 0x08, SIGNALLED = 0x08, INLINE = 1u << 31;
// The kinds of completion: a request has ended, or the card has never written the entry.
constexpr u32 ENDED = 0, INVALID = 15;

// The first eight bytes of a request, which are also its doorbell. The tag is the queue's number,
// and both kinds of request have three segments of 16 bytes.
TENON_INLINE u64 control(const Lane& lane, u64 number) {
  u32 first = (low(number) & 0xffff) << 8 | RDMA_WRITE, second = low(lane.doorbell_tag) << 8 | 3;
  return u64(big_endian(second)) << 32 | big_endian(first);
}

TENON_INLINE void encode(const Lane& lane, Ticket ticket, const Request& r, bool signalled) {
  char* slot = lane.requests + index_of(ticket.number, lane.depth) * REQUEST_BYTES;
  u64 start = control(lane, ticket.number);
  store16(slot, {{low(start), high(start), big_endian(signalled ? SIGNALLED : 0), 0}});
  store16(slot + 16, {{big_endian(high(r.target)), big_endian(low(r.target)),
                       big_endian(r.target_key), 0}});
  if (r.is_word) {
    store16(slot + 32, {{big_endian(INLINE | r.bytes), low(r.source), high(r.source), 0}});
  } else {
    store16(slot + 32, {{big_endian(r.bytes), big_endian(r.source_key), big_endian(high(r.source)),
                         big_endian(low(r.source))}});
  }
}

TENON_INLINE void ring(const Lane& lane, u64 count) {
  // The record's first word counts receives, of which there are none.
  store_release(lane.extra, u64(big_endian(low(count) & 0xffff)) << 32);
  fence();
  store_register(lane.doorbell, control(lane, count - 1));
}

TENON_INLINE Completion read(const Lane& lane, u64 number) {
  // An entry of 128 bytes has these fields in its second half.
  const u64* end = completion_at(lane, number) + lane.completion_bytes / 8;
  // The request's index in 16 bits, a signature in 8, the kind in 4, and last of all the owner.
  u32 last = big_endian(high(load_acquire(end - 1))), kind = last >> 4 & 15;
  if (kind == INVALID || bool(last & 1) != is_odd_lap(number, lane.completion_depth)) {
    return {Completion::ABSENT, 0};
  }
  if (kind == ENDED) return {Completion::PROGRESS, (last >> 16) + 1};
  return {Completion::FAILURE, u32(load_acquire(end - 2) >> 56)};
}

// The record's second word asks for interrupts.
TENON_INLINE void acknowledge(const Lane& lane, u64 count) {
  store_release(lane.receipt, big_endian(low(count) & 0xffffff));
}

}  // namespace card
}  // namespace tenon::rma
