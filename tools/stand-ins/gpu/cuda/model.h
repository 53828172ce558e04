// An H100's limits.

#pragma once

#include <string>

namespace stand_in {

constexpr int CAPABILITY = 90;
constexpr unsigned LANES = 32;
constexpr unsigned DEFAULT_SHARED = 48 << 10, BLOCK_SHARED = 227 << 10;
constexpr unsigned MULTIPROCESSOR_SHARED = 228 << 10, RESERVED_SHARED = 1 << 10;

constexpr bool EVENTS_FOLLOW_THEIR_STREAMS = false;
constexpr bool FAILED_CAPTURES_LINGER = false;
constexpr bool CAPTURED_WAITS_ARE_FRAGILE = false;

// The chip whose images it loads.
inline std::string chip_name() { return "sm_" + std::to_string(CAPABILITY); }

}  // namespace stand_in
