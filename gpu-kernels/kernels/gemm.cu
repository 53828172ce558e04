// Grouped GEMM on tensor cores, for groups whose sizes are in device memory.
//
// A *tile* is up to 128 rows of one group by 256 columns of Y. A *stage* is 64 elements of each of
// the tile's rows of X and of W, in shared memory. One block stays on each multiprocessor and takes
// tiles in turn. Its copies run a few stages ahead of its arithmetic, and on into the next tile, so
// memory never idles: with four stages, 96 KiB of weights are on their way at any time.
//
// Experts have few rows, so the cost is that of reading W. A tile is tall so that W is read once
// for up to 128 rows, and wide so that reading X again adds only half to the traffic from L2. A
// tile with fewer rows skips their arithmetic.
//
// Offsets and counts are read once. If any is wrong the launch computes nothing, and tells the host.

#include "ptx.cuh"

namespace tenon {
namespace gemm {

// src/gemm/kernel.rs has the same five constants.
constexpr u32 THREADS = 256;
constexpr u32 MAX_GROUPS = THREADS;
constexpr u32 TILE_ROWS = 128;
constexpr u32 TILE_COLUMNS = 256;
constexpr u32 DEPTH = 64;

// A stage has a *line* for each row of X, and then for each row of W.
constexpr u32 LINE_BYTES = DEPTH * 2;
constexpr u32 STAGE_BYTES = (TILE_ROWS + TILE_COLUMNS) * LINE_BYTES;
// The number of `mma` instructions that cover one stage's depth.
constexpr u32 STEPS = DEPTH / 16;

// The first wrong group that a launch has found. It is in the host's memory, where
// src/runtime/fault.rs reads it and then sets `found` to zero.
struct Fault {
  u64 found;
  u64 group, start, end, count, rows;
};

struct Parameters {
  u64 x, w, y;
  const u32* offsets;  // or null, for slabs
  const u32* counts;   // or null, where groups fill their room
  Fault* fault;
  u32 slab_rows, rows;
  u32 first_group, groups;  // those of this launch
  u32 n, k;                 // multiples of 8
  u32 stages;               // 2 to 4
};

TENON_INLINE u32 least(u32 a, u32 b) { return a < b ? a : b; }
TENON_INLINE u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }

// Where the 16-byte `piece` of a line lies, so that eight lines hold it in different banks.
TENON_INLINE u32 swizzled(u32 line, u32 piece) {
  return line * LINE_BYTES + (piece ^ line % 8) * 16;
}

struct Tile {
  u32 group, row, rows, column, columns;
};

// The list of tiles, in shared memory.
struct Tiles {
  u32 starts[MAX_GROUPS], counts[MAX_GROUPS];
  u32 ends[MAX_GROUPS];  // the tiles of each group and all before it

  // Builds the list. The whole block calls it. Returns the number of tiles, which is zero if a
  // group's offsets or count are wrong.
  TENON_INLINE u32 list(const Parameters& p) {
    // No real count is this large, since there are under 2^31 rows.
    constexpr u32 WRONG = ~0u;
    const u32 own = threadIdx.x, group = p.first_group + own;
    u32 start = 0, end = 0, count = 0;
    if (own < p.groups) {
      start = p.offsets ? p.offsets[group] : group * p.slab_rows;
      end = p.offsets ? p.offsets[group + 1] : start + p.slab_rows;
      count = p.counts ? p.counts[group] : end - start;
      starts[own] = start;
      counts[own] = start <= end && end <= p.rows && count <= end - start ? count : WRONG;
    }
    __syncthreads();
    if (own < p.groups) {
      u32 bands = 0, wrong = 0;
      for (u32 i = 0; i <= own; i++) {
        bands += divide_up(counts[i], TILE_ROWS);
        wrong += counts[i] == WRONG;
      }
      ends[own] = wrong ? 0 : bands * divide_up(p.n, TILE_COLUMNS);
      const bool is_first_wrong = wrong == 1 && counts[own] == WRONG;
      if (is_first_wrong && blockIdx.x == 0 && !load_acquire(&p.fault->found)) {
        Fault& fault = *p.fault;
        fault.group = group, fault.start = start, fault.end = end;
        fault.count = count, fault.rows = p.rows;
        store_release(&fault.found, 1);
      }
    }
    __syncthreads();
    return ends[p.groups - 1];
  }

  // Tiles that share weights are neighbours, so they run together. Past the last, they are empty.
  TENON_INLINE Tile find(const Parameters& p, u32 index) const {
    u32 low = 0;
    for (u32 high = p.groups; low < high;) {
      const u32 middle = (low + high) / 2;
      if (ends[middle] <= index) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    if (low == p.groups) return {};
    const u32 within = index - (low ? ends[low - 1] : 0), bands = divide_up(counts[low], TILE_ROWS);
    const u32 row = within % bands * TILE_ROWS, column = within / bands * TILE_COLUMNS;
    return {p.first_group + low, starts[low] + row, least(counts[low] - row, TILE_ROWS), column,
            least(p.n - column, TILE_COLUMNS)};
  }
};

// A ring of stages, and this thread's part in filling them: one piece of every 32nd line. Whatever
// lies outside the matrices becomes zeros.
class Pipeline {
 public:
  // For the block's tiles, which are `stride` apart.
  TENON_INLINE Pipeline(const Parameters& p, const Tiles& tiles, char* ring, u32 stride)
      : p(p), tiles(tiles), ring(ring), stride(stride), index(blockIdx.x) {
    seek();
    for (u32 stage = 1; stage < p.stages; stage++) {
#pragma unroll
      for (u32 step = 0; step < STEPS; step++) fetch(step);
    }
  }

  // Waits for the oldest stage. The one before it is then free, for `fetch` to fill.
  TENON_INLINE const char* next() {
    if (p.stages == 4) {
      await_copies<2>();
    } else if (p.stages == 3) {
      await_copies<1>();
    } else {
      await_copies<0>();
    }
    __syncthreads();
    return ring + after(filling);
  }

  // Starts a share of a stage's copies. Spread over the steps, they hide behind the arithmetic.
  TENON_INLINE void fetch(u32 step) {
    char* to = ring + filling + swizzled(line(), piece());
    const bool inside = depth + piece() * 8 < p.k;
    const auto copy = [&](u32 first_line, u64 from, u32 row, i32 rows) {
      const u64 source = from + (u64(row) * p.k + depth) * 2;
      copy_async16(to + (first_line + row) * LINE_BYTES, reinterpret_cast<const void*>(source),
                   inside && i32(row) < rows ? 16 : 0);
    };
    copy(TILE_ROWS, w, step * 64, w_rows);
    copy(TILE_ROWS, w, step * 64 + 32, w_rows);
    copy(0, x, step * 32, x_rows);
    if (step < STEPS - 1) return;

    commit_copies();
    filling = after(filling);
    depth += DEPTH;
    if (depth >= p.k) {
      index += stride;
      seek();
    }
  }

 private:
  static TENON_INLINE u32 line() { return threadIdx.x / 8; }
  static TENON_INLINE u32 piece() { return threadIdx.x % 8; }

  TENON_INLINE u32 after(u32 stage) const {
    return stage == (p.stages - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
  }

  TENON_INLINE void seek() {
    const Tile tile = tiles.find(p, index);
    // A lane gets two of every eight lines' results. With each 32 rows of W in this order, those
    // are eight adjacent columns of Y, which it stores at once.
    const u32 w_row = line() % 8 / 2 * 8 + line() / 8 * 2 + line() % 2;
    x = p.x + (u64(tile.row + line()) * p.k + piece() * 8) * 2;
    w = p.w + ((u64(tile.group) * p.n + tile.column + w_row) * p.k + piece() * 8) * 2;
    x_rows = i32(tile.rows - line());
    w_rows = i32(tile.columns - w_row);
    depth = 0;
  }

  const Parameters& p;
  const Tiles& tiles;
  char* const ring;
  const u32 stride;
  u32 index, depth;    // the tile being fetched, and how far along its rows
  u32 filling = 0;     // in bytes of the ring
  u64 x, w;            // this thread's piece of its first row
  i32 x_rows, w_rows;  // from that row to the tile's edge
};

// Computes a tile of at most `32 * Height` rows. The warps stand two by four: each has 64 columns,
// and 16 of every 32 rows.
template <class T, u32 Height>
TENON_INLINE void multiply(const Parameters& p, const Tile& tile, Pipeline& pipeline) {
  const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const u32 first_row = warp / 4 * 16, first_column = warp % 4 * 64;
  float sums[Height][8][4] = {};

  for (u32 depth = 0; depth < p.k; depth += DEPTH) {
    const char* stage = pipeline.next();
    // One step's fragments load while those of the step before are multiplied.
    u32 x[2][Height][4], w[2][4][4];
    const auto load = [&](u32 step) {
      const u32 x_line = first_row + lane % 16;
      const u32 w_line = TILE_ROWS + first_column + lane / 16 * 8 + lane % 8;
      const char* x_from = stage + swizzled(x_line, step * 2 + lane / 16);
      const char* w_from = stage + swizzled(w_line, step * 2 + lane / 8 % 2);
#pragma unroll
      for (u32 i = 0; i < Height; i++) load_matrices(x[step % 2][i], x_from + i * 32 * LINE_BYTES);
#pragma unroll
      for (u32 j = 0; j < 4; j++) load_matrices(w[step % 2][j], w_from + j * 16 * LINE_BYTES);
    };
    load(0);
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
      if (step + 1 < STEPS) load(step + 1);
#pragma unroll
      for (u32 j = 0; j < 8; j++) {
        const u32* pair = &w[step % 2][j / 2][j % 2 * 2];
#pragma unroll
        for (u32 i = 0; i < Height; i++) mma<T>(sums[i][j], x[step % 2][i], pair[0], pair[1]);
      }
      pipeline.fetch(step);
    }
  }

#pragma unroll
  for (u32 i = 0; i < Height * 2; i++) {
    const u32 row = first_row + i / 2 * 32 + i % 2 * 8 + lane / 4;
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      const u32 column = first_column + half * 32 + lane % 4 * 8;
      Bytes16 eight;
#pragma unroll
      for (u32 j = 0; j < 4; j++) {
        const float* adjacent = &sums[i / 2][half * 4 + j][i % 2 * 2];
        eight.words[j] = narrow_pair<T>(adjacent[0], adjacent[1]);
      }
      const u64 to = p.y + (u64(tile.row + row) * p.n + tile.column + column) * 2;
      if (row < tile.rows && column < tile.columns) store16(reinterpret_cast<void*>(to), eight);
    }
  }
}

template <class T>
TENON_INLINE void run(const Parameters& p) {
  Tiles& tiles = *reinterpret_cast<Tiles*>(shared_memory());
  const u32 total = tiles.list(p);
  if (total == 0) return;
  // Uses the fewest blocks that finish in the same number of rounds. Two rounds of 120 blocks keep
  // memory busy to the end, where a last round of a few blocks could not.
  const u32 blocks = divide_up(total, divide_up(total, gridDim.x));
  if (blockIdx.x >= blocks) return;

  Pipeline pipeline(p, tiles, shared_memory() + sizeof(Tiles), blocks);
  for (u32 index = blockIdx.x; index < total; index += blocks) {
    const Tile tile = tiles.find(p, index);
    if (tile.rows <= 32) {
      multiply<T, 1>(p, tile, pipeline);
    } else if (tile.rows <= 64) {
      multiply<T, 2>(p, tile, pipeline);
    } else {
      multiply<T, 4>(p, tile, pipeline);
    }
  }
  await_copies<0>();
}

extern "C" __global__ void __launch_bounds__(THREADS) gemm_bf16(Parameters p) { run<bf16>(p); }
extern "C" __global__ void __launch_bounds__(THREADS) gemm_f16(Parameters p) { run<f16>(p); }

// For cuBLAS, which wants the addresses of its matrices in device memory.
constexpr u32 TABLE_ENTRIES = 3 * 128;

struct Table {
  u64* to;
  u64 addresses[TABLE_ENTRIES];
};

extern "C" __global__ void __launch_bounds__(TABLE_ENTRIES) gemm_write_table(Table p) {
  p.to[threadIdx.x] = p.addresses[threadIdx.x];
}

}  // namespace gemm
}  // namespace tenon
