// The parameters of a grouped GEMM, and how its blocks share out the work.
//
// A *tile* is up to 128 rows of one group by 256 columns of Y. One block stays on each
// multiprocessor. It starts with the tile that has its number, and claims each further one from a
// counter, so a block that starts late or has taller tiles leaves more of them to the others.
//
// Offsets and counts are read once. If any is wrong the launch computes nothing, and tells the
// host.

#pragma once

#include "fault.cuh"

namespace tenon {
namespace gemm {

constexpr u32 THREADS = 8 * WARP;
constexpr u32 MAX_GROUPS = 256;
constexpr u32 TILE_COLUMNS = 256;

enum class Gate : u32 { NONE, HALVES, INTERLEAVED };
enum class Activation : u32 { NONE, SILU, GELU, GELU_TANH, RELU2, CLAMPED_SWIGLU };
enum class ScaleType : u32 { F32, F16, BF16 };

// What becomes of the sums. With a gate, each even *column* of sums is the gate of the next, and
// the two make one element of Y.
struct Output {
  u64 y;
  u64 bias;  // for each row of each group's weights, or null
  u32 n;     // the columns of sums: a multiple of 8
  Gate gate;
  Activation activation;
  float alpha, limit;

  // The row of a group's weights that makes a column.
  TENON_INLINE u32 weight_row(u32 column) const {
    return gate == Gate::HALVES ? column % 2 * (n / 2) + column / 2 : column;
  }
};

struct Parameters {
  u64 x, w;
  u64 x_scales, w_scales;  // of whichever is in FP8
  const u32* sources;      // each row's place in `x`, or null if that is its place in Y
  const u32* offsets;      // or null, for slabs
  const u32* counts;       // or null, where groups fill their room
  u64* counter;            // zero before and after a launch
  FaultRecord* fault;
  Output output;
  u32 slab_rows, rows;
  u32 first_group, groups;  // those of this launch
  u32 k;                    // a whole number of 16 bytes, in X and in W
  u32 stages;               // 2 to 4, where copies are asynchronous
  ScaleType w_scale_type;
  bool x_is_e4m3, w_is_e4m3;  // as opposed to `e4m3fnuz`, or to 16 bits
};

TENON_INLINE u32 least(u32 a, u32 b) { return a < b ? a : b; }
TENON_INLINE u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }

// It has no rows if it is past the last.
struct Tile {
  u32 group, row, rows, column, columns;
};

// The tiles that a block has claimed, in shared memory. Its copies may be four tiles ahead of its
// arithmetic.
struct alignas(128) Claims {
  static constexpr u32 KEPT = 8;
  Tile tiles[KEPT];
  u32 total;   // the tiles of the launch
  u32 blocks;  // those that take any
  u32 index;   // of the tile that is being claimed
};

// Hands a block its tiles, of up to `TileRows` rows. A thread keeps the sizes of one group.
template <u32 TileRows>
class Schedule {
 public:
  TENON_INLINE Schedule(const Parameters& p, Claims& claims) : p(p), claims(claims) {}

  // Reads the layout and claims the first tile, or returns false if this block gets none. The whole
  // block calls it, and lends it a word of shared memory for each group.
  TENON_INLINE bool start(u32* counts) {
    // No real count is this large, since there are under 2^31 rows.
    constexpr u32 WRONG = ~0u;
    const u32 own = threadIdx.x, group = p.first_group + own;
    u32 end = 0;
    if (own < p.groups) {
      row = p.offsets ? p.offsets[group] : group * p.slab_rows;
      end = p.offsets ? p.offsets[group + 1] : row + p.slab_rows;
      count = p.counts ? p.counts[group] : end - row;
      counts[own] = row <= end && end <= p.rows && count <= end - row ? count : WRONG;
    }
    __syncthreads();
    if (own < p.groups) {
      u32 bands = 0, wrong = 0;
      for (u32 i = 0; i <= own; i++) {
        bands += divide_up(counts[i], TileRows);
        wrong += counts[i] == WRONG;
      }
      first_tile = (bands - divide_up(count, TileRows)) * tiles_across();
      if (own == p.groups - 1) claims.total = wrong ? 0 : bands * tiles_across();
      const bool is_first_wrong = wrong == 1 && counts[own] == WRONG;
      if (is_first_wrong && blockIdx.x == 0) p.fault->report({group, row, end, count, p.rows});
    }
    __syncthreads();
    if (claims.total == 0) return false;
    // Uses the fewest blocks that finish in the same number of rounds. Two rounds of 120 blocks
    // keep memory busy to the end, where a last round of a few blocks could not.
    const u32 blocks = divide_up(claims.total, divide_up(claims.total, gridDim.x));
    if (blockIdx.x >= blocks) return false;
    if (own == 0) claims.blocks = blocks;
    describe(blockIdx.x);
    __syncthreads();
    return true;
  }

  // Claims another tile. The whole block calls it, and can read the tile after its next barrier.
  TENON_INLINE void claim() {
    if (threadIdx.x == 0) {
      claims.index = claims.blocks + u32(atomic_add(p.counter, u64(1)));
      claims.tiles[claimed % Claims::KEPT] = {};
    }
    __syncthreads();
    describe(claims.index);
  }

  TENON_INLINE const Tile& tile(u32 turn) const { return claims.tiles[turn % Claims::KEPT]; }
  TENON_INLINE const Tile& latest() const { return tile(claimed - 1); }

  // Every block calls this last. The counter's upper half counts them, and the last one clears it
  // for the next launch, which may be a graph's replay of this one.
  TENON_INLINE void finish() const {
    if (threadIdx.x == 0 && atomic_add(p.counter, u64(1) << 32) >> 32 == gridDim.x - 1) {
      *p.counter = 0;
    }
  }

 private:
  TENON_INLINE u32 tiles_across() const { return divide_up(p.output.n, TILE_COLUMNS); }

  // The thread whose group has the tile writes it down. Tiles that share weights are neighbours, so
  // they run together.
  TENON_INLINE void describe(u32 index) {
    Tile& tile = claims.tiles[claimed++ % Claims::KEPT];
    const u32 within = index - first_tile, bands = divide_up(count, TileRows);
    if (within >= bands * tiles_across()) return;
    const u32 above = within % bands * TileRows, column = within / bands * TILE_COLUMNS;
    tile = {p.first_group + threadIdx.x, row + above, least(count - above, TileRows), column,
            least(p.output.n - column, TILE_COLUMNS)};
  }

  const Parameters& p;
  Claims& claims;
  u32 row = 0, count = 0, first_tile = 0;  // of this thread's group
  u32 claimed = 0;
};

}  // namespace gemm
}  // namespace tenon
