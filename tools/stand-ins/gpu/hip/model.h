// An MI300's limits.

#pragma once

#include <cstdlib>
#include <string>

namespace stand_in {

constexpr unsigned LANES = 64;
constexpr unsigned DEFAULT_SHARED = 64 << 10, BLOCK_SHARED = DEFAULT_SHARED;
constexpr unsigned MULTIPROCESSOR_SHARED = 64 << 10, RESERVED_SHARED = 0;

// HIP 6 takes an event to be captured while the stream of its last recording is, even if that
// recording came before the capture.
constexpr bool EVENTS_FOLLOW_THEIR_STREAMS = true;
// It keeps the streams of a capture that has failed in it, until another begins on the first.
constexpr bool FAILED_CAPTURES_LINGER = true;
// It cannot end a capture whose forks have waited for each other's events. And an event that is
// recorded before a capture's first node keeps the nodes of an earlier capture.
constexpr bool CAPTURED_WAITS_ARE_FRAGILE = true;

// The chip that it claims to be. It has kernels only for gfx90a and gfx942.
inline std::string chip_name() {
  const char* other = getenv("STAND_IN_ARCHITECTURE");
  return other ? other : "gfx942";
}

}  // namespace stand_in
