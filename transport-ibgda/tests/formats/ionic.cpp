// The bytes are those of rdma-core's providers/ionic: ionic_fw_types.h, ionic_queue.h and
// ionic_verbs.c.

#include "ionic.cuh"
#include "fixture.h"

// The last request of the first lap, and the first of the second.
void requests() {
  Fixture b(32, 63);
  b.queue.doorbell_tag = u64(QUEUE) << 24;
  expect(b.put());
  // Index; opcode, segments, flags; immediate. Remote address, key and length. Address, length,
  // key.
  expect(holds(b.requests + 63 * 64, "3f00000000000000 21 01 0018 00000000"
                                     "2122232425262728 61626364 00001234"
                                     "1112131415161718 00001234 51525354"));
  // The index, the ring, the queue.
  expect(holds(&b.doorbell, "0000 00 debc0a 0000"));

  b.queue.completed = 64;
  expect(b.write());
  expect(holds(b.requests, "0000000000000000 21 00 000c 00000000"
                           "2122232425262728 61626364 00000008 0102030405060708"));
  expect(holds(&b.doorbell, "0100 00 debc0a 0000"));

  card::encode(b.queue, {128}, {0, 0, 0, 0, 1, false}, false);
  expect(holds(b.requests, "0000000000000000 21 01 0010"));
}

void completions() {
  Fixture b(32, 0xffffff, 62);
  b.queue.cq_doorbell_tag = 0x12345ull << 24;
  // What the first lap left. Messages acknowledged; status; the queue, then kind, error and colour.
  b.complete(0, "00000000 00000001 0000000000000000 0000000000000000 00000000 0abcde 41");
  // A local completion says nothing of the peer.
  b.complete(62, "00000000 00000000 0000000000000000 3f00000000000000 00000000 0abcde 61");
  expect(b.put() && b.put_next() && !b.flush() && b.queue.completed == 0xffffff);
  expect(holds(&b.cq_doorbell, "3f00 00 452301 0000"));
  b.complete(63, "00000000 00000001 0000000000000000 0000000000000000 00000000 0abcde 41");
  expect(b.flush() && b.queue.completed == 0x1000001);
  expect(holds(&b.cq_doorbell, "0000 00 452301 0000"));

  b.complete(0, "00000000 00000002 0000000000000000 0000000000000000 00000009 0abcde 42");
  expect(b.put() && !b.flush() && b.peer_status.failure == 0x100000009);
}

int main() {
  requests();
  completions();
}
