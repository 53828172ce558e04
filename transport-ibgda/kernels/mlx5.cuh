// The queues of NVIDIA's ConnectX, as <infiniband/mlx5dv.h> lays them out. All is big-endian.

#pragma once

#include "queue.cuh"

namespace tenon::rma {

constexpr u64 KIND = 2;

namespace card {

using namespace direct;

constexpr u32 REQUEST_BYTES = 64, RDMA_WRITE = 0x08, SIGNALLED = 0x08, INLINE = 1u << 31;
// The opcodes of a completion: a request has completed, or the card has never written the entry.
constexpr u32 REQUEST_DONE = 0, INVALID = 15;

// The first eight bytes of a request's control segment, which are also the value that rings the
// doorbell. `doorbell_tag` is the queue pair's number. Puts and words both have three segments of
// 16 bytes.
TENON_INLINE u64 control(const Queue& queue, u64 number) {
  u32 first = (low(number) & 0xffff) << 8 | RDMA_WRITE, second = low(queue.doorbell_tag) << 8 | 3;
  return u64(big_endian(second)) << 32 | big_endian(first);
}

TENON_INLINE void encode(const Queue& queue, Ticket ticket, const Request& r, bool signalled) {
  char* slot = queue.requests + index_of(ticket.number, queue.depth) * REQUEST_BYTES;
  u64 start = control(queue, ticket.number);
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

TENON_INLINE void ring(const Queue& queue, u64 count) {
  // The doorbell record's first 32 bits count receives, of which there are none.
  store_release(queue.extra, u64(big_endian(low(count) & 0xffff)) << 32);
  fence();
  store_register(queue.doorbell, control(queue, count - 1));
}

TENON_INLINE Completion read(const Queue& queue, u64 number) {
  // An entry of 128 bytes has these fields in its second half.
  const u64* end = completion_at(queue, number) + queue.completion_bytes / 8;
  // The entry's last 32 bits: the request's index in 16, a signature in 8, the opcode in 4, and the
  // ownership bit last.
  u32 last = big_endian(high(load_acquire(end - 1))), kind = last >> 4 & 15;
  if (kind == INVALID || bool(last & 1) != is_odd_lap(number, queue.completion_depth)) {
    return {Completion::ABSENT, 0};
  }
  if (kind == REQUEST_DONE) return {Completion::PROGRESS, (last >> 16) + 1};
  return {Completion::FAILURE, u32(load_acquire(end - 2) >> 56)};
}

// The completion queue's doorbell record. Its second 32 bits, which ask for interrupts, stay zero.
TENON_INLINE void acknowledge(const Queue& queue, u64 count) {
  store_release(queue.cq_doorbell, big_endian(low(count) & 0xffffff));
}

}  // namespace card
}  // namespace tenon::rma
