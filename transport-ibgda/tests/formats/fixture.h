// A test fixture: one queue in plain memory. Include a card's header before this one.

#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

using namespace tenon;
using namespace tenon::rma;

// All that the device code asks of the stand-in driver, when there is one thread.
namespace stand_in {
Thread only;
__thread Thread* current = &only;
void yield() {}
void publish() {}
void check_coherent(const void*) {}
void enter_loop(int) {}
void leave_loop() {}
void fault(Fault, const char* why) {
  fprintf(stderr, "%s\n", why);
  exit(1);
}
}  // namespace stand_in

inline void expect(bool holds, int line = __builtin_LINE()) {
  if (holds) return;
  fprintf(stderr, "line %d does not hold\n", line);
  exit(1);
}

// Bytes in hexadecimal, in the order of their addresses. Spaces mean nothing.
inline std::string bytes_of(const std::string& text) {
  std::string bytes;
  for (size_t at = 0; at < text.size(); at += text[at] == ' ' ? 1 : 2) {
    if (text[at] != ' ') bytes += char(std::stoi(text.substr(at, 2), nullptr, 16));
  }
  return bytes;
}

inline bool holds(const void* at, const std::string& text) {
  std::string bytes = bytes_of(text);
  return memcmp(at, bytes.data(), bytes.size()) == 0;
}

inline bool give_up() { return false; }

constexpr u32 DEPTH = 64, MAX_IN_FLIGHT = 48, QUEUE = 0xabcde;
constexpr u32 SOURCE_KEY = 0x51525354, TARGET_KEY = 0x61626364;
constexpr u64 SOURCE = 0x1112131415160000, TARGET = 0x2122232425260000, WORD = 0x0807060504030201;

struct Fixture {
  State state{KIND, SOURCE, SOURCE_KEY, 1, 1, 0};
  Queue queue{};
  PeerStatus peer_status{};
  u64 doorbell = 0, cq_doorbell = 0, read_count = 0, extra[2 * DEPTH] = {};
  Span spans[direct::SPANS] = {};
  // Where `put_next` writes.
  u64 next = 0x10000;
  alignas(128) char requests[DEPTH * 64] = {}, completions[DEPTH * 128] = {};

  // As if `count` requests of one packet each had come and gone, and `read` completions.
  Fixture(u32 completion_bytes, u64 count = 0, u64 read = 0) {
    queue = {requests, completions, &doorbell, &cq_doorbell, QUEUE, 0, extra, DEPTH, DEPTH,
             completion_bytes, MAX_IN_FLIGHT, &peer_status, &read_count, spans, TARGET, TARGET_KEY,
             0, 1024, 1 << 20};
    queue.reserved = count + (count << direct::COUNT_BITS);
    queue.published = queue.completed = count;
    queue.completions_read = read;
  }

  bool put(u64 bytes = 0x1234) { return rma::put(state, 0, 0, 0x2728, 0x1718, bytes, give_up); }
  // A put that overlaps no other.
  bool put_next(u64 bytes = 8) { return rma::put(state, 0, 0, next += bytes, 0, bytes, give_up); }
  bool write() { return rma::write(state, 0, 0, 0x2728, WORD, give_up); }
  bool flush() { return rma::flush(state, give_up); }

  void complete(u32 index, const std::string& text) {
    bytes_of(text).copy(completions + index * queue.completion_bytes, queue.completion_bytes);
  }
};
