// The kernels on either side of the experts' two GEMMs, when one GPU has all the experts. Each of a
// token's *picks* of an expert becomes a row of those GEMMs.

#include "fault.cuh"

namespace tenon {
namespace experts {

constexpr u32 THREADS = 1024;
// The row of a pick of no expert.
constexpr u32 NO_ROW = ~0u;

struct Sort {
  u64 ids;
  u32* offsets;  // each expert's first row, and then the number of rows
  u32* sources;  // each row's token
  u32* rows;     // each pick's row
  FaultRecord* fault;
  u32 picks, top_k, experts;
  u32 id_bytes;  // 4 or 8
};

// It is followed in shared memory by a word for each expert.
struct SortState {
  // A warp has at least 32 lanes.
  u32 warp_totals[THREADS / 32];
  u32 any_wrong;
};

TENON_INLINE i64 id_of(const Sort& p, u32 pick) {
  return p.id_bytes == 4 ? reinterpret_cast<const i32*>(p.ids)[pick]
                         : reinterpret_cast<const i64*>(p.ids)[pick];
}

TENON_INLINE bool is_wrong(const Sort& p, i64 id) { return id < -1 || id >= p.experts; }

// The sum of `value` over the threads before this one. The whole block calls it.
TENON_INLINE u32 sum_before(u32 value, SortState& state) {
  const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  u32 sum = value;
  for (u32 distance = 1; distance < WARP; distance *= 2) {
    const u32 below = shuffle_up(sum, distance);
    if (lane >= distance) sum += below;
  }
  if (lane == WARP - 1) state.warp_totals[warp] = sum;
  __syncthreads();
  for (u32 i = 0; i < warp; i++) sum += state.warp_totals[i];
  return sum - value;
}

// A counting sort of the picks by expert, in one block. Timing decides the order of an expert's
// rows, which no result depends on. A pick with a wrong id gets no row.
extern "C" __global__ void __launch_bounds__(THREADS) experts_sort(Sort p) {
  SortState& state = *reinterpret_cast<SortState*>(shared_memory());
  // First each expert's number of rows, and later its next free row.
  u32* tallies = reinterpret_cast<u32*>(&state + 1);
  for (u32 expert = threadIdx.x; expert < p.experts; expert += THREADS) tallies[expert] = 0;
  if (threadIdx.x == 0) state.any_wrong = 0;
  __syncthreads();

  for (u32 pick = threadIdx.x; pick < p.picks; pick += THREADS) {
    const i64 id = id_of(p, pick);
    if (is_wrong(p, id)) atomic_add(&state.any_wrong, 1u);
    const u32 expert = is_wrong(p, id) ? NO_ROW : u32(id);
    if (expert != NO_ROW) atomic_add(&tallies[expert], 1u);
    // Kept here so that the rows stay in bounds even if another stream changes the ids.
    p.rows[pick] = expert;
  }
  __syncthreads();

  const u32 share = (p.experts + THREADS - 1) / THREADS, first = threadIdx.x * share;
  const u32 end = first + share < p.experts ? first + share : p.experts;
  u32 own = 0;
  for (u32 expert = first; expert < end; expert++) own += tallies[expert];
  u32 row = sum_before(own, state);
  for (u32 expert = first; expert < end; expert++) {
    const u32 count = tallies[expert];
    p.offsets[expert] = tallies[expert] = row;
    row += count;
  }
  if (threadIdx.x == THREADS - 1) p.offsets[p.experts] = row;
  __syncthreads();

  for (u32 pick = threadIdx.x; pick < p.picks; pick += THREADS) {
    const u32 expert = p.rows[pick];
    if (expert == NO_ROW) continue;
    const u32 taken = atomic_add(&tallies[expert], 1u);
    p.rows[pick] = taken;
    p.sources[taken] = pick / p.top_k;
  }

  if (threadIdx.x > 0 || !state.any_wrong) return;
  for (u32 pick = 0; pick < p.picks; pick++) {
    const i64 id = id_of(p, pick);
    if (is_wrong(p, id)) return p.fault->report({u64(id), pick / p.top_k, p.experts});
  }
}

struct Sum {
  const Bytes16* results;
  const u32* rows;
  const float* weights;
  Bytes16* output;
  u32 tokens, top_k;
  u32 pieces;  // of 16 bytes, in a row
};

// Adds up each token's weighted results, in the order of its picks and with the CPU's roundings.
template <class T>
TENON_INLINE void sum(const Sum& p) {
  // The results that are loaded before the first of them is added.
  constexpr u32 IN_FLIGHT = 4;
  const u64 items = u64(p.tokens) * p.pieces;
  for (u64 item = blockIdx.x * THREADS + threadIdx.x; item < items; item += gridDim.x * THREADS) {
    const u32 first = item / p.pieces * p.top_k, end = first + p.top_k, piece = item % p.pieces;
    // Sums start from -0, the only value that changes no addend.
    float totals[8] = {-0.0f, -0.0f, -0.0f, -0.0f, -0.0f, -0.0f, -0.0f, -0.0f};
    bool has_expert = false;
    for (u32 pick = first; pick < end; pick += IN_FLIGHT) {
      u32 rows[IN_FLIGHT];
      Bytes16 results[IN_FLIGHT] = {};
#pragma unroll
      for (u32 i = 0; i < IN_FLIGHT; i++) rows[i] = pick + i < end ? p.rows[pick + i] : NO_ROW;
#pragma unroll
      for (u32 i = 0; i < IN_FLIGHT; i++) {
        if (rows[i] != NO_ROW) results[i] = load16(p.results + u64(rows[i]) * p.pieces + piece);
      }
#pragma unroll
      for (u32 i = 0; i < IN_FLIGHT; i++) {
        if (rows[i] == NO_ROW) continue;
        has_expert = true;
        const float weight = p.weights[pick + i];
#pragma unroll
        for (u32 v = 0; v < 8; v++) {
          totals[v] += widen(T{u16(results[i].words[v / 2] >> v % 2 * 16)}) * weight;
        }
      }
    }
    Bytes16 rounded;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      rounded.words[i] = has_expert ? narrow_pair<T>(totals[2 * i], totals[2 * i + 1]) : 0;
    }
    store16(p.output + item, rounded);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) experts_sum_bf16(Sum p) { sum<bf16>(p); }
extern "C" __global__ void __launch_bounds__(THREADS) experts_sum_f16(Sum p) { sum<f16>(p); }

}  // namespace experts
}  // namespace tenon
