// Tests of queue.cuh, over a fake card that only records what it is given.

#include <vector>

#include "queue.cuh"

namespace tenon::rma {

constexpr u64 KIND = 0;

struct Encoded {
  Ticket ticket;
  Request request;
  bool signalled;
};

std::vector<Encoded> encoded;
std::vector<Completion> written;

void card::encode(const Queue&, Ticket ticket, const Request& request, bool signalled) {
  encoded.push_back({ticket, request, signalled});
}
void card::ring(const Queue& queue, u64 count) { *queue.doorbell = count; }
Completion card::read(const Queue&, u64 number) {
  return number < written.size() ? written[number] : Completion{Completion::ABSENT, 0};
}
void card::acknowledge(const Queue& queue, u64 count) { *queue.cq_doorbell = count; }

}  // namespace tenon::rma

#include "fixture.h"

void a_huge_put_goes_in_pieces() {
  Fixture b(32);
  b.queue.max_request_bytes = 1u << 31;
  expect(b.put((2ull << 31) + 5) && encoded.size() == 3);
  for (u64 i = 0; i < 3; i++) {
    Request& r = encoded[i].request;
    expect(r.target == TARGET + 0x2728 + (i << 31) && r.source == SOURCE + 0x1718 + (i << 31));
    expect(r.bytes == (i < 2 ? 1u << 31 : 5));
  }
}

void packet_numbers_run_on_where_the_count_carries_into_them() {
  u64 start = (1ull << direct::COUNT_BITS) - 2;
  Fixture b(32, start);
  for (u32 i = 0; i < 4; i++) {
    expect(b.put_next(2049));
    Ticket ticket = encoded.back().ticket;
    expect(ticket.number == start + i && b.doorbell == start + i + 1);
    expect((ticket.packet & 0xffffff) == ((start + 3 * i) & 0xffffff));
    expect(ticket.next_packet == ticket.packet + 3);
  }
}

void a_full_ring_waits_for_the_card() {
  Fixture b(32);
  for (u32 i = 0; i < MAX_IN_FLIGHT; i++) expect(b.put_next());
  int waits = 0;
  auto keep_waiting = [&] {
    expect(encoded.size() == MAX_IN_FLIGHT);
    if (++waits == 3) written.push_back({Completion::PROGRESS, 1});
    return waits < 10;
  };
  expect(put(b.state, 0, 0, 0, 0, 8, keep_waiting) && waits == 3 && b.cq_doorbell == 1);
  expect(b.read_count == 1);
  expect(!b.put_next() && encoded.size() == MAX_IN_FLIGHT + 1 && !b.peer_status.failure);
}

// Each request waits for room, and meanwhile another thread takes the next number.
void a_request_with_a_successor_rings_only_at_the_end_of_a_batch() {
  for (u64 number : {62, 63}) {
    written.clear();
    Fixture b(32, number);
    b.queue.completed = number - MAX_IN_FLIGHT;
    auto overlap = [&] {
      direct::reserve(b.queue, 8);
      written.push_back({Completion::PROGRESS, u32(number)});
      return true;
    };
    expect(put(b.state, 0, 0, 0, 0, 8, overlap) && b.queue.published == number + 1);
    expect(encoded.back().signalled == (number == 63) && b.doorbell == (number == 63 ? 64 : 0));
  }
}

void a_request_is_not_published_before_its_predecessor() {
  Fixture b(32);
  direct::reserve(b.queue, 8);
  auto predecessor = [&] {
    expect(b.doorbell == 0 && b.queue.published == 0);
    b.queue.published = 1;
    return true;
  };
  expect(put(b.state, 0, 0, 0, 0, 8, predecessor) && b.doorbell == 2);
}

// The lanes of an AMD GPU take each step together, so no step may wait for another lane's. There
// are more lanes here than the ring has room for, and those with later numbers go first.
void lanes_in_step_all_publish_their_requests() {
  Fixture b(32);
  const Request request{TARGET, SOURCE, TARGET_KEY, SOURCE_KEY, 8, false};
  std::vector<direct::Posting> lanes;
  for (u32 lane = 0; lane < 64; lane++) lanes.push_back({direct::reserve(b.queue, 8)});
  u64 rung = 0;
  bool is_published[64] = {};
  for (u32 step = 0; step < 64; step++) {
    for (u32 lane = 64; lane-- > 0;) {
      if (!is_published[lane]) is_published[lane] = lanes[lane].advance(b.state, b.queue, request);
    }
    expect(encoded.size() <= rung + MAX_IN_FLIGHT);
    if (b.doorbell > rung) written.push_back({Completion::PROGRESS, u32(rung = b.doorbell)});
  }
  expect(b.queue.published == 64 && b.doorbell == 64 && encoded.size() == 64);
}

void a_word_waits_for_all_earlier_requests_and_takes_no_number_meanwhile() {
  Fixture b(32);
  expect(b.put_next() && b.put_next() && !b.write());
  written.push_back({Completion::PROGRESS, 1});
  expect(!b.write() && encoded.size() == 2);
  written.push_back({Completion::PROGRESS, 2});
  expect(b.write() && encoded.back().ticket.number == 2 && !b.write());
}

void a_put_waits_only_for_the_last_request_to_any_of_its_bytes() {
  // The table of spans wraps among these requests.
  const u32 first = direct::SPANS - 2;
  Fixture b(32, first);
  auto put_at = [&](u64 offset, u64 bytes) { return put(b.state, 0, 0, offset, 0, bytes, give_up); };
  expect(put_at(100, 10) && put_at(110, 10) && put_at(90, 10) && put_at(0, 10));
  expect(!put_at(119, 5) && !put_at(80, 11) && !put_at(103, 1) && !put_at(50, 100));
  written.push_back({Completion::PROGRESS, first + 2});
  expect(!put_at(99, 2) && put_at(100, 20) && encoded.size() == 5);
}

void the_first_failure_is_kept_and_stops_the_queue() {
  Fixture b(32);
  written = {{Completion::FAILURE, 7}, {Completion::FAILURE, 5}};
  expect(b.put() && b.put_next() && !b.flush() && b.peer_status.failure == 0x100000007);
  expect(!b.put() && !b.write() && !b.flush() && encoded.size() == 2);
  b.peer_status.abandoned = 1;
  expect(b.put() && b.write() && b.flush() && encoded.size() == 2);
}

void writes_to_an_abandoned_peer_count_as_done() {
  Fixture b(32);
  b.peer_status.abandoned = 1;
  for (u32 i = 0; i < 2 * DEPTH; i++) expect(b.put_next());
  expect(b.flush() && encoded.size() <= MAX_IN_FLIGHT && !b.peer_status.failure);
}

int main() {
  for (auto test : {a_huge_put_goes_in_pieces,
                    packet_numbers_run_on_where_the_count_carries_into_them,
                    a_full_ring_waits_for_the_card,
                    a_request_with_a_successor_rings_only_at_the_end_of_a_batch,
                    a_request_is_not_published_before_its_predecessor,
                    lanes_in_step_all_publish_their_requests,
                    a_word_waits_for_all_earlier_requests_and_takes_no_number_meanwhile,
                    a_put_waits_only_for_the_last_request_to_any_of_its_bytes,
                    the_first_failure_is_kept_and_stops_the_queue,
                    writes_to_an_abandoned_peer_count_as_done}) {
    encoded.clear();
    written.clear();
    test();
  }
}
