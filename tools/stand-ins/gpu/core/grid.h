// A launch of a kernel.

#pragma once

#include <vector>

#include "driver.h"

namespace stand_in {

// A bit for each lane of a warp.
using LaneMask = uint64_t;
constexpr LaneMask ALL_LANES = ~LaneMask(0) >> (64 - LANES);

struct alignas(64) ParameterLine {
  char bytes[64];
};

struct Grid {
  Context* context;
  std::string name;
  const Entry* entry;
  unsigned blocks, threads, shared_bytes;
  std::vector<ParameterLine> parameters;
};

// How many such blocks a multiprocessor holds. A launch keeps exactly that many running on each.
unsigned occupancy(unsigned threads, size_t shared_bytes);

// From now on, a signal that a kernel causes is a `fault`.
void catch_faults();

// Runs every block on the calling thread, unless the context gets a sticky error first.
void execute(const Grid&);

}  // namespace stand_in
