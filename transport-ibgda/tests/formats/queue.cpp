// The shared queue, over a card that only takes notes.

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
std::vector<Completion> completed;

void card::encode(const Lane&, Ticket ticket, const Request& request, bool signalled) {
  encoded.push_back({ticket, request, signalled});
}
void card::ring(const Lane& lane, u64 count) { *lane.doorbell = count; }
Completion card::read(const Lane&, u64 number) {
  return number < completed.size() ? completed[number] : Completion{Completion::ABSENT, 0};
}
void card::acknowledge(const Lane& lane, u64 count) { *lane.receipt = count; }

}  // namespace tenon::rma

#include "bench.h"

void a_huge_put_goes_in_pieces() {
  Bench b(32);
  b.lane.piece_bytes = 1u << 31;
  expect(b.put((2ull << 31) + 5) && encoded.size() == 3);
  for (u64 i = 0; i < 3; i++) {
    Request& r = encoded[i].request;
    expect(r.target == TARGET + 0x2728 + (i << 31) && r.source == SOURCE + 0x1718 + (i << 31));
    expect(r.bytes == (i < 2 ? 1u << 31 : 5));
  }
}

void packet_numbers_run_on_where_the_count_carries_into_them() {
  u64 start = (1ull << queue::COUNT_BITS) - 2;
  Bench b(32, start);
  for (u32 i = 0; i < 4; i++) {
    expect(b.put_next(2049));
    Ticket ticket = encoded.back().ticket;
    expect(ticket.number == start + i && b.doorbell == start + i + 1);
    expect((ticket.packet & 0xffffff) == ((start + 3 * i) & 0xffffff));
    expect(ticket.next_packet == ticket.packet + 3);
  }
}

void a_full_ring_waits_for_the_card() {
  Bench b(32);
  for (u32 i = 0; i < ROOM; i++) expect(b.put_next());
  int waits = 0;
  auto patient = [&] {
    expect(encoded.size() == ROOM);
    if (++waits == 3) completed.push_back({Completion::PROGRESS, 1});
    return waits < 10;
  };
  expect(put(b.state, 0, 0, 0, 0, 8, patient) && waits == 3 && b.receipt == 1);
  expect(b.bookmark == 1);
  expect(!b.put_next() && encoded.size() == ROOM + 1 && !b.notes.failure);
}

// Each request waits for room, and meanwhile another thread takes the next number.
void a_request_with_a_successor_rings_only_at_the_end_of_a_batch() {
  for (u64 number : {62, 63}) {
    completed.clear();
    Bench b(32, number);
    b.lane.ended = number - ROOM;
    auto overlap = [&] {
      queue::reserve(b.lane, 8);
      completed.push_back({Completion::PROGRESS, u32(number)});
      return true;
    };
    expect(put(b.state, 0, 0, 0, 0, 8, overlap) && b.lane.published == number + 1);
    expect(encoded.back().signalled == (number == 63) && b.doorbell == (number == 63 ? 64 : 0));
  }
}

void a_request_is_not_published_before_its_predecessor() {
  Bench b(32);
  queue::reserve(b.lane, 8);
  auto predecessor = [&] {
    expect(b.doorbell == 0 && b.lane.published == 0);
    b.lane.published = 1;
    return true;
  };
  expect(put(b.state, 0, 0, 0, 0, 8, predecessor) && b.doorbell == 2);
}

void a_word_waits_for_all_earlier_requests_and_takes_no_number_meanwhile() {
  Bench b(32);
  expect(b.put_next() && b.put_next() && !b.write());
  completed.push_back({Completion::PROGRESS, 1});
  expect(!b.write() && encoded.size() == 2);
  completed.push_back({Completion::PROGRESS, 2});
  expect(b.write() && encoded.back().ticket.number == 2 && !b.write());
}

void a_put_waits_only_for_the_last_request_to_any_of_its_bytes() {
  // The table of spans wraps among these requests.
  const u32 first = queue::SPANS - 2;
  Bench b(32, first);
  auto put_at = [&](u64 offset, u64 bytes) { return put(b.state, 0, 0, offset, 0, bytes, impatient); };
  expect(put_at(100, 10) && put_at(110, 10) && put_at(90, 10) && put_at(0, 10));
  expect(!put_at(119, 5) && !put_at(80, 11) && !put_at(103, 1) && !put_at(50, 100));
  completed.push_back({Completion::PROGRESS, first + 2});
  expect(!put_at(99, 2) && put_at(100, 20) && encoded.size() == 5);
}

void the_first_failure_is_kept_and_stops_the_lane() {
  Bench b(32);
  completed = {{Completion::FAILURE, 7}, {Completion::FAILURE, 5}};
  expect(b.put() && b.put_next() && !b.flush() && b.notes.failure == 0x100000007);
  expect(!b.put() && !b.write() && !b.flush() && encoded.size() == 2);
  b.notes.abandoned = 1;
  expect(b.put() && b.write() && b.flush() && encoded.size() == 2);
}

void writes_to_an_abandoned_peer_count_as_done() {
  Bench b(32);
  b.notes.abandoned = 1;
  for (u32 i = 0; i < 2 * DEPTH; i++) expect(b.put_next());
  expect(b.flush() && encoded.size() <= ROOM && !b.notes.failure);
}

int main() {
  for (auto test : {a_huge_put_goes_in_pieces,
                    packet_numbers_run_on_where_the_count_carries_into_them,
                    a_full_ring_waits_for_the_card,
                    a_request_with_a_successor_rings_only_at_the_end_of_a_batch,
                    a_request_is_not_published_before_its_predecessor,
                    a_word_waits_for_all_earlier_requests_and_takes_no_number_meanwhile,
                    a_put_waits_only_for_the_last_request_to_any_of_its_bytes,
                    the_first_failure_is_kept_and_stops_the_lane,
                    writes_to_an_abandoned_peer_count_as_done}) {
    encoded.clear();
    completed.clear();
    test();
  }
}
