// The bytes are those of rdma-core's providers/bnxt_re: bnxt_re-abi.h, db.c and verbs.c.

#include "bnxt_re.cuh"
#include "fixture.h"

// The last request of the first lap, and the first of the second.
void requests() {
  Fixture b(32, 63);
  b.queue.first_packet = 0xfffffe - 63;
  expect(b.put());
  // Opcode, flags, slots; immediate; length. Remote address and key. Address, key and length.
  expect(holds(b.requests + 63 * 48, "04 01 03 00 00000000 3412000000000000"
                                     "2827262524232221 64636261 00000000"
                                     "1817161514131211 54535251 34120000"));
  // The first packet, the one five later, and slot 189.
  expect(holds(&b.extra[63], "feffff 030000 bd00"));
  // The tail, the lap, the queue; valid, and for a send queue.
  expect(holds(&b.doorbell, "000000 01 debc0a 04"));

  b.queue.completed = 64;
  expect(b.write());
  expect(holds(b.requests, "04 11 03 00 00000000 0800000000000000"
                           "2827262524232221 64636261 00000000 0102030405060708"));
  expect(holds(&b.extra[64], "030000 040000 0000"));
  expect(holds(&b.doorbell, "030000 01 debc0a 04"));

  card::encode(b.queue, {128, 1, 2}, {0, 0, 0, 0, 1, false}, false);
  expect(holds(b.requests, "04 00 03 00") && holds(&b.extra[0], "010000 020000 0000"));
}

void completions() {
  Fixture b(32, 190, 63);
  b.queue.cq_doorbell_tag = 0x12345;
  // What the first lap left.
  b.complete(0, "0000000000000000 01000000 00000000 0000000000000000 01 00 0000");
  expect(b.put() && !b.flush());
  // The handle; the requests that have completed; kind and phase, then status.
  b.complete(63, "0000000000000000 bf000000 00000000 0000000000000000 01 00 0000");
  expect(b.flush() && b.queue.completed == 191);
  // The head, the lap, the queue; valid, and for a completion queue.
  expect(holds(&b.cq_doorbell, "000000 01 452301 44"));

  b.complete(0, "0000000000000000 00000000 00000000 0000000000000000 00 0a 0000");
  expect(b.put() && !b.flush() && b.peer_status.failure == 0x10000000a);

  // The entry with which a queue pair stops has no status.
  Fixture stopped(32);
  stopped.complete(0, "0000000000000000 01000000 00000000 0000000000000000 1d 00 0000");
  expect(stopped.put() && !stopped.flush() && stopped.peer_status.failure == 0x10000000b);
}

int main() {
  requests();
  completions();
}
