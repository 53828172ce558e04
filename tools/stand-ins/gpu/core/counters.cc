// Counts of the driver's calls, with which tests check what a call of Tenon's costs.

#include <algorithm>
#include <cstring>
#include <utility>

#include "driver.h"

namespace stand_in {

// In the order of `Counter`.
constexpr const char* COUNTER_NAMES[COUNTERS] = {
    "calls",       "launches", "graph_launches", "synchronizations", "queries",
    "allocations", "frees",    "copies",         "fills",            "module_loads",
};

static std::atomic<int64_t> process_counts[COUNTERS];
static thread_local int64_t thread_counts[COUNTERS];
static thread_local unsigned largest_grid;

void count(Counter counter) {
  process_counts[counter]++;
  thread_counts[counter]++;
}

void note_grid(unsigned blocks) { largest_grid = std::max(largest_grid, blocks); }

template <class Count>
static int64_t count_named(const Count* counts, const char* name) {
  for (int i = 0; i < COUNTERS; i++) {
    if (strcmp(name, COUNTER_NAMES[i]) == 0) return counts[i];
  }
  return -1;
}

extern "C" {

// The count of this name since the process started, or -1 if there is none.
int64_t stand_in_count(const char* name) { return count_named(process_counts, name); }

// The same, for the calling thread alone.
int64_t stand_in_thread_count(const char* name) { return count_named(thread_counts, name); }

// The most blocks of a launch by the calling thread since it last asked.
unsigned stand_in_take_largest_grid() { return std::exchange(largest_grid, 0); }

}  // extern "C"
}  // namespace stand_in
