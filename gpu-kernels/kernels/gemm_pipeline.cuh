// Brings the operands of a grouped GEMM's tiles into shared memory.
//
// A *stage* is 128 bytes of each of a tile's rows of W, and as many elements of each of its rows of
// X. A block's copies run a few stages ahead of its arithmetic, and on into the next tile, so
// memory never idles: with four stages, 96 KiB of weights are on their way at any time.
//
// AMD's GPUs have no asynchronous copies, and shared memory for only one stage. There the next
// stage is *held*: it is loaded into registers during the arithmetic, and stored after it.

#pragma once

#include "e4m3.cuh"
#include "gemm_fragments.cuh"
#include "gemm_tiles.cuh"

namespace tenon {
namespace gemm {

// A stage has *lines* for X, then a line for each row of W, then the scale of each row of X.
constexpr u32 LINE_BYTES = 128;
constexpr u32 X_LINES = 128;
constexpr u32 SCALES_AT = (X_LINES + TILE_COLUMNS) * LINE_BYTES;
constexpr u32 STAGE_BYTES = SCALES_AT + X_LINES * sizeof(float);
// The lines of which a block copies a piece with each thread: 32 or 64.
constexpr u32 PASS = THREADS / 8;
// The shares in which a stage is fetched. It has the depth of as many `mma`.
constexpr u32 STEPS = X_LINES / PASS;
static_assert(STEPS * MMA_PIECES * 16 == LINE_BYTES);
// The FP8 values of a row that share a scale, and also the rows of W that do.
constexpr u32 SCALE_BLOCK = 128;

// Where the 16-byte `piece` of a line lies, so that lanes which read together meet in no bank.
// `load_matrices` reads one piece of eight lines, and loads of 8 bytes read two pieces of four.
template <u32 PiecesRead = 1>
TENON_INLINE u32 swizzled(u32 line, u32 piece) {
  return line * LINE_BYTES + (piece ^ line * PiecesRead % 8) * 16;
}

// The elements of X and of W, and the type in which tensor cores multiply them.
template <class XElement, class WElement, class Multiplied>
struct Operands {
  using X = XElement;
  using W = WElement;
  using As = Multiplied;

  // The elements of a row in a stage.
  static constexpr u32 DEPTH = LINE_BYTES / sizeof(W);
  // Weights that are widened take twice the registers, and 16-bit rows beside them take two lines.
  static constexpr u32 TILE_ROWS = sizeof(As) > sizeof(W) ? X_LINES / 2 : X_LINES;
  // An operand of 16 bits is read by plain loads if the other is in FP8. If a lane's words are
  // adjacent, those take whole pieces too.
  template <class E>
  static constexpr u32 PIECES_READ = sizeof(X) == sizeof(W) || WORD_STRIDE == 1 ? 1 : sizeof(E);
};

// A ring of stages, and this thread's part in filling them: one piece of a line in each pass.
// Whatever lies outside the matrices becomes zeros.
//
// FP8 in a stage is always the chip's own `fp8`. Where that is `e4m3fnuz`, an operand in `e4m3` is
// halved on its way there, and `gain` makes up for it.
template <class O>
class Pipeline {
  using X = typename O::X;
  using W = typename O::W;
  // A thread's rows of X. If they are fewer than the steps, the later steps fetch their second
  // lines.
  static constexpr u32 X_ROWS = O::TILE_ROWS / PASS;

 public:
  TENON_INLINE Pipeline(const Parameters& p, Schedule<O::TILE_ROWS>& schedule, char* ring)
      : p(p), schedule(schedule), ring(ring) {
    seek();
    for (u32 stage = 1; stage < (HAS_ASYNC_COPIES ? p.stages : 2); stage++) {
      if (ends_tile()) {
        schedule.claim();
        __syncthreads();
      }
#pragma unroll
      for (u32 step = 0; step < STEPS; step++) start(step);
    }
  }

  // Waits for the oldest stage. The one before it is then free, for `fetch` to fill.
  TENON_INLINE const char* next() {
    // A tile is claimed as late as possible, and while copies are in flight to hide the delay.
    if (ends_tile()) schedule.claim();
    if constexpr (!HAS_ASYNC_COPIES) return replace_stage();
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
    if constexpr (HAS_ASYNC_COPIES) start(step);
  }

  // What the products of a stage's elements must be multiplied by.
  TENON_INLINE float gain() const {
    return FP8_IS_FNUZ ? float(1 << (p.x_is_e4m3 + p.w_is_e4m3)) : 1;
  }

 private:
  static TENON_INLINE u32 line() { return threadIdx.x / 8; }
  static TENON_INLINE u32 piece() { return threadIdx.x % 8; }

  TENON_INLINE void start(u32 step) {
    fetch_w(step * 2 * PASS);
    fetch_w(step * 2 * PASS + PASS);
    fetch_x(step);
    if (step < STEPS - 1) return;

    if (sizeof(X) == 1 && threadIdx.x < O::TILE_ROWS) {
      const float* from = scales + depth / SCALE_BLOCK;
      if constexpr (HAS_ASYNC_COPIES) {
        copy_async4(place_of_scale(), from, has_scales ? 4 : 0);
      } else {
        held_scale = has_scales ? load_global(from) : 0;
      }
    }
    commit_copies();
    filling = after(filling);
    depth += O::DEPTH;
    if (depth >= p.k) seek();
  }

  // Stores the held stage over the last one. The next starts to load at once, since no other is on
  // its way.
  TENON_INLINE const char* replace_stage() {
    __syncthreads();
#pragma unroll
    for (u32 lines = 0; lines < X_LINES; lines += PASS) store_held<X>(lines, p.x_is_e4m3);
#pragma unroll
    for (u32 lines = 0; lines < TILE_COLUMNS; lines += PASS) {
      store_held<W>(X_LINES + lines, p.w_is_e4m3);
    }
    if (sizeof(X) == 1 && threadIdx.x < O::TILE_ROWS) *place_of_scale() = held_scale;
    __syncthreads();
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) start(step);
    return ring;
  }

  template <class E>
  TENON_INLINE void store_held(u32 lines, bool is_e4m3) const {
    Bytes16 bytes = held[lines / PASS];
    if (FP8_IS_FNUZ && sizeof(E) == 1 && is_e4m3) {
#pragma unroll
      for (u32& four : bytes.words) four = fnuz_of_halved_e4m3(four);
    }
    *reinterpret_cast<Bytes16*>(place<E>(lines)) = bytes;
  }

  TENON_INLINE u32 after(u32 stage) const {
    if constexpr (!HAS_ASYNC_COPIES) return 0;
    return stage == (p.stages - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
  }

  // Whether the stage that is fetched next is its tile's last.
  TENON_INLINE bool ends_tile() const { return depth + O::DEPTH >= p.k; }

  // This thread's piece of the line that lies `lines` below its first.
  template <class E>
  TENON_INLINE char* place(u32 lines) const {
    char* first = ring + filling + swizzled<O::template PIECES_READ<E>>(line(), piece());
    return first + lines * LINE_BYTES;
  }

  TENON_INLINE float* place_of_scale() const {
    return reinterpret_cast<float*>(ring + filling + SCALES_AT + threadIdx.x * sizeof(float));
  }

  template <class E>
  TENON_INLINE void copy(u32 lines, const E* from, bool is_inside) {
    if constexpr (HAS_ASYNC_COPIES) {
      copy_async16(place<E>(lines), from, is_inside ? 16 : 0);
    } else {
      held[lines / PASS] = {};
      if (is_inside) held[lines / PASS] = load_global(reinterpret_cast<const Bytes16*>(from));
    }
  }

  TENON_INLINE void fetch_w(u32 column) {
    // The gate's rows and the others alternate in a tile, so each kind advances half as fast.
    const u32 stride = p.output.gate == Gate::HALVES ? p.k / 2 : p.k;
    const bool is_inside = depth + piece() * (16 / u32(sizeof(W))) < p.k && i32(column) < w_rows;
    copy(X_LINES + column, w + (u64(column) * stride + depth), is_inside);
  }

  TENON_INLINE void fetch_x(u32 step) {
    const u32 row = step % X_ROWS, skipped = step / X_ROWS * (LINE_BYTES / sizeof(X));
    const u32 along = skipped + piece() * (16 / u32(sizeof(X)));
    const bool is_inside = along < O::DEPTH && depth + along < p.k && i32(row * PASS) < x_rows;
    copy(step * PASS, x[row] + depth + skipped, is_inside);
  }

  // Moves on to the tile that was claimed last.
  TENON_INLINE void seek() {
    const Tile tile = schedule.latest();
    const u32 above = line() % PASS / 32 * 32, column = above + column_of_line(line() - above);
    const u64 w_row = u64(tile.group) * p.output.n + p.output.weight_row(tile.column + column);
    w = reinterpret_cast<const W*>(p.w + piece() * 16) + w_row * p.k;
    w_rows = i32(tile.columns - column);
    x_rows = i32(tile.rows - line());
#pragma unroll
    for (u32 i = 0; i < X_ROWS; i++) {
      const u32 row = tile.row + line() + i * PASS;
      const u32 source = p.sources && i32(i * PASS) < x_rows ? p.sources[row] : row;
      x[i] = reinterpret_cast<const X*>(p.x + piece() * 16) + u64(source) * p.k;
    }
    scales = reinterpret_cast<const float*>(p.x_scales) +
             u64(tile.row + threadIdx.x) * divide_up(p.k, SCALE_BLOCK);
    has_scales = threadIdx.x < tile.rows && p.k > 0;
    depth = 0;
  }

  const Parameters& p;
  Schedule<O::TILE_ROWS>& schedule;
  char* const ring;
  u32 depth;           // how far along its rows the tile has been fetched
  u32 filling = 0;     // in bytes of the ring
  const X* x[X_ROWS];  // this thread's piece of each of its rows
  const W* w;          // the same, of its first row
  i32 x_rows, w_rows;  // from its first row to the tile's edge
  const float* scales;  // of the row that has this thread's number
  bool has_scales;
  Bytes16 held[(X_LINES + TILE_COLUMNS) / PASS];
  float held_scale = 0;
};

// The body of a kernel, which has `multiply` compute each of the block's tiles from a pipeline.
template <class O, class Multiply>
TENON_INLINE void each_tile(const Parameters& p, Multiply multiply) {
  Schedule<O::TILE_ROWS> schedule(p, *reinterpret_cast<Claims*>(shared_memory()));
  char* ring = shared_memory() + sizeof(Claims);
  if (schedule.start(reinterpret_cast<u32*>(ring))) {
    Pipeline<O> pipeline(p, schedule, ring);
    for (u32 turn = 0; schedule.tile(turn).rows > 0; turn++) {
      multiply(schedule.tile(turn), pipeline);
    }
    await_copies<0>();
  }
  schedule.finish();
}

}  // namespace gemm
}  // namespace tenon
