// The way of timing that the C and C++ drivers share. docs/performance.md describes it.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

// The first batch only warms up.
enum { BATCHES = 8 };

static inline int calls_per_batch(long bytes) {
  return bytes <= (64 << 10) ? 300 : bytes <= (1 << 20) ? 40 : 4;
}

static inline double now_us(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

// Signs alternate by rank, so that repeated sums over an even number of ranks stay finite.
static inline void fill(float *data, long count, int rank) {
  for (long i = 0; i < count; i++) data[i] = (rank % 2 ? -1.0f : 1.0f) * (float)(i % 97 + 1);
}

static inline int by_value(const void *a, const void *b) {
  double x = *(const double *)a, y = *(const double *)b;
  return (x > y) - (x < y);
}

// Prints "bytes microseconds" at once, so that the row survives a later hang.
static inline void print_median(long bytes, double batches[BATCHES]) {
  qsort(batches + 1, BATCHES - 1, sizeof *batches, by_value);
  printf("%ld %.3f\n", bytes, batches[BATCHES / 2]);
  fflush(stdout);
}
