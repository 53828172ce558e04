// Element-wise reductions of any number of operands, from left to right, in one pass over memory.
//
// The results have the bits of the CPU's: floats round to nearest, every NaN becomes the positive
// quiet one, -0 is less than +0, and integers wrap, except that an average of them is exact before
// it is rounded toward zero. A thread reads all operands of its elements before it writes them, so
// an operand may be the result.

#include "ptx.cuh"

using namespace tenon;

constexpr int THREADS = 256;
constexpr int RUNS = 4;

// The discriminants of `Op`.
enum Op : u32 { SUM, PRODUCT, MIN, MAX, AVERAGE, AND, OR, XOR };

// Operands at evenly spaced addresses. The stride wraps, so it may run backwards.
struct Run {
  u64 first, stride, count;
};

struct Parameters {
  Run runs[RUNS];
  u64 into;
  // The elements of an operand, and how many of the first go 16 aligned bytes at a time.
  u64 count, wide;
  u32 op;
  // Zero for none.
  u32 divisor;
  // Whether partial results of f16 and bf16 stay in f32.
  u32 widened;
};

// ---- Partial results, each with the operations of its kind of element.

template <class F>
TENON_INLINE F least(F a, F b) {
  // The two choices differ only if neither is less. Then the union of their bits is a NaN if either
  // is one, and -0 for zeros of opposite sign.
  auto bits = bits_of(a < b ? a : b) | bits_of(b < a ? b : a);
  if constexpr (sizeof(F) == 8) {
    return double_of(bits);
  } else {
    return float_of(bits);
  }
}

// `T` is computed on as `F`.
template <class T, class F>
struct Real {
  using Element = T;
  F value;

  static TENON_INLINE Real of(T element) {
    if constexpr (sizeof(T) == 8) {
      return {element};
    } else {
      return {widen(element)};
    }
  }

  TENON_INLINE T element() const {
    if constexpr (sizeof(T) == 8) {
      return value == value ? value : double_of(0x7ff8000000000000);
    } else {
      return narrow<T>(value);
    }
  }

  TENON_INLINE void take(T element, u32 op, bool widened) {
    F other = of(element).value;
    value = op == PRODUCT ? value * other
            : op == MIN   ? least(value, other)
            : op == MAX   ? -least(-value, -other)
                          : value + other;
    if (sizeof(T) == 2 && !widened) *this = of(this->element());
  }

  TENON_INLINE void divide(u32 divisor) { value /= F(divisor); }
};

// Signed overflow is undefined, so sums and products are made in the unsigned `U`.
template <class U, class V>
TENON_INLINE V combine(V a, V b, u32 op) {
  switch (op) {
    case PRODUCT: return V(U(a) * U(b));
    case MIN: return a < b ? a : b;
    case MAX: return a < b ? b : a;
    case AND: return a & b;
    case OR: return a | b;
    case XOR: return a ^ b;
    default: return V(U(a) + U(b));
  }
}

// `V` holds the sum of all ranks' `T`, and `U` is its unsigned twin.
template <class T, class V, class U>
struct Short {
  using Element = T;
  V value;

  static TENON_INLINE Short of(T element) { return {V(element)}; }
  TENON_INLINE T element() const { return T(value); }
  TENON_INLINE void take(T element, u32 op, bool) { value = combine<U>(value, V(element), op); }
  TENON_INLINE void divide(u32 divisor) { value /= V(divisor); }
};

// Integers of 64 bits, whose sum carries into 32 more.
template <class T>
struct Long {
  using Element = T;
  u64 low;
  i32 high;

  static TENON_INLINE Long of(T element) {
    return {u64(element), T(-1) < T(0) ? -i32(u64(element) >> 63) : 0};
  }

  TENON_INLINE T element() const { return T(low); }

  TENON_INLINE void take(T element, u32 op, bool) {
    high += of(element).high + i32(low + u64(element) < low);
    low = u64(combine<u64>(T(low), element, op));
  }

  // Long division of the magnitude, whose quotient fits 64 bits.
  TENON_INLINE void divide(u32 divisor) {
    bool negative = high < 0;
    u64 bottom = negative ? 0 - low : low;
    u64 top = u32(negative ? ~high + i32(low == 0) : high);
    u64 upper = top << 32 | bottom >> 32;
    u64 lower = upper % divisor << 32 | u32(bottom);
    u64 quotient = upper / divisor << 32 | lower / divisor;
    low = negative ? 0 - quotient : quotient;
  }
};

// ---- Memory, either one element or 16 bytes at a time.

template <class T, int N>
union Pack {
  T elements[N];
  Bytes16 bytes;

  static TENON_INLINE Pack load(u64 address) {
    Pack pack;
    if constexpr (N == 1) {
      pack.elements[0] = *reinterpret_cast<const T*>(address);
    } else {
      pack.bytes = load16(reinterpret_cast<const void*>(address));
    }
    return pack;
  }

  TENON_INLINE void store(u64 address) const {
    if constexpr (N == 1) {
      *reinterpret_cast<T*>(address) = elements[0];
    } else {
      store16(reinterpret_cast<void*>(address), bytes);
    }
  }
};

template <Op OP, class Partial, int N>
TENON_INLINE void take(Partial (&partials)[N], const Pack<typename Partial::Element, N>& pack,
                       bool widened) {
#pragma unroll
  for (int i = 0; i < N; ++i) partials[i].take(pack.elements[i], OP, widened);
}

// Reduces the `N` elements at `offset` bytes.
template <class Partial, int N>
TENON_INLINE void fold(const Parameters& p, u64 offset) {
  using Elements = Pack<typename Partial::Element, N>;
  Partial partials[N];
  Elements pack = Elements::load(p.runs[0].first + offset);
#pragma unroll
  for (int i = 0; i < N; ++i) partials[i] = Partial::of(pack.elements[i]);
#pragma unroll
  for (int r = 0; r < RUNS; ++r) {
#pragma unroll 1
    for (u64 operand = r == 0; operand < p.runs[r].count; ++operand) {
      pack = Elements::load(p.runs[r].first + operand * p.runs[r].stride + offset);
      // One branch for all the elements, each of whose operations is then a constant.
      switch (p.op) {
        case PRODUCT: take<PRODUCT>(partials, pack, p.widened); break;
        case MIN: take<MIN>(partials, pack, p.widened); break;
        case MAX: take<MAX>(partials, pack, p.widened); break;
        case AND: take<AND>(partials, pack, p.widened); break;
        case OR: take<OR>(partials, pack, p.widened); break;
        case XOR: take<XOR>(partials, pack, p.widened); break;
        default: take<SUM>(partials, pack, p.widened);
      }
    }
  }
  if (p.divisor != 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) partials[i].divide(p.divisor);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) pack.elements[i] = partials[i].element();
  pack.store(p.into + offset);
}

template <class Partial>
TENON_INLINE void reduce(const Parameters& p) {
  constexpr u64 SIZE = sizeof(typename Partial::Element);
  constexpr int N = 16 / SIZE;
  u64 thread = u64(blockIdx.x) * THREADS + threadIdx.x, threads = u64(gridDim.x) * THREADS;
  for (u64 i = thread * N; i < p.wide; i += threads * N) fold<Partial, N>(p, i * SIZE);
  for (u64 i = p.wide + thread; i < p.count; i += threads) fold<Partial, 1>(p, i * SIZE);
}

#define TENON_REDUCE(type, ...)                                                          \
  extern "C" __global__ void __launch_bounds__(THREADS, 2) reduce_##type(Parameters p) { \
    reduce<__VA_ARGS__>(p);                                                              \
  }

TENON_REDUCE(f32, Real<float, float>)
TENON_REDUCE(f64, Real<double, double>)
TENON_REDUCE(f16, Real<f16, float>)
TENON_REDUCE(bf16, Real<bf16, float>)
TENON_REDUCE(i8, Short<i8, i32, u32>)
TENON_REDUCE(i16, Short<i16, i64, u64>)
TENON_REDUCE(i32, Short<i32, i64, u64>)
TENON_REDUCE(i64, Long<i64>)
TENON_REDUCE(u8, Short<u8, u32, u32>)
TENON_REDUCE(u16, Short<u16, u64, u64>)
TENON_REDUCE(u32, Short<u32, u64, u64>)
TENON_REDUCE(u64, Long<u64>)

// ---- Stages of a reduction of 16-bit floats, whose partial results pass between ranks.
// `cpu-kernels/src/reduce/packing.rs` explains the packed forms.

constexpr int MERGED = 8;

enum Form : u32 { ELEMENT, WIDE, PACKED };

struct Stored {
  u64 address;
  u32 form;
  // How many ranks a packed partial result has come from.
  u32 ranks;
};

struct MergeParameters {
  Stored operands[MERGED];
  Stored into;
  // The elements of an operand, and how many of the first go eight at a time.
  u64 count, wide;
  u32 operand_count, op, ranks;
};

// Sums beyond the range of f16 take its codes from FIRST up to NOT_A_NUMBER. START has the bits of
// 65,536, and TOO_LARGE those of 65,520, which is the least that rounds to infinity.
constexpr u32 FIRST = 0x7c01, NOT_A_NUMBER = 0x7fff, START = 0x47800000, TOO_LARGE = 0x477ff000;

TENON_INLINE u32 dropped_bits(u32 ranks) {
  return ranks <= 3 ? 14 : ranks <= 15 ? 15 : ranks <= 250 ? 16 : 17;
}

TENON_INLINE bf16 pack_total(float, u32, bf16 rounded) { return rounded; }
TENON_INLINE float unpack_total(bf16 code, u32) { return widen(code); }

TENON_INLINE f16 pack_total(float partial, u32 ranks, f16 rounded) {
  if (partial != partial) return {u16(NOT_A_NUMBER)};
  u32 dropped = dropped_bits(ranks), magnitude = bits_of(partial) & 0x7fffffff;
  u32 nearest = (magnitude + (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
  u32 steps = nearest - (START >> dropped);
  if (magnitude < TOO_LARGE || steps >= NOT_A_NUMBER - FIRST) return rounded;
  return {u16((rounded.bits & 0x8000) | (FIRST + steps))};
}

TENON_INLINE float unpack_total(f16 code, u32 ranks) {
  u32 steps = u32(code.bits & 0x7fff) - FIRST;
  if (steps >= NOT_A_NUMBER - FIRST) return widen(code);
  return float_of(u32(code.bits & 0x8000) << 16 | (START + (steps << dropped_bits(ranks))));
}

// Reads the `N` values from number `first` on.
template <class T, int N>
TENON_INLINE void load_values(float (&values)[N], const Stored from, u32 op, u64 first) {
  if (from.form == WIDE) {
    constexpr int M = N == 1 ? 1 : 4;
#pragma unroll
    for (int part = 0; part < N; part += M) {
      auto pack = Pack<float, M>::load(from.address + (first + part) * 4);
#pragma unroll
      for (int i = 0; i < M; ++i) values[part + i] = pack.elements[i];
    }
    return;
  }
  auto pack = Pack<T, N>::load(from.address + first * 2);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    values[i] = from.form == ELEMENT ? widen(pack.elements[i])
                : op == AVERAGE      ? widen(pack.elements[i]) * float(from.ranks)
                                     : unpack_total(pack.elements[i], from.ranks);
  }
}

template <class T, int N>
TENON_INLINE void store_values(const float (&values)[N], const MergeParameters& p, u64 first) {
  if (p.into.form == WIDE) {
    constexpr int M = N == 1 ? 1 : 4;
#pragma unroll
    for (int part = 0; part < N; part += M) {
      Pack<float, M> pack;
#pragma unroll
      for (int i = 0; i < M; ++i) pack.elements[i] = narrow<float>(values[part + i]);
      pack.store(p.into.address + (first + part) * 4);
    }
    return;
  }
  u32 ranks = p.into.form == PACKED ? p.into.ranks : p.ranks;
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    pack.elements[i] = p.op == AVERAGE         ? narrow<T>(values[i] / float(ranks))
                       : p.into.form == PACKED ? pack_total(values[i], ranks, narrow<T>(values[i]))
                                               : narrow<T>(values[i]);
  }
  pack.store(p.into.address + first * 2);
}

template <class T, int N>
TENON_INLINE void merge_values(const MergeParameters& p, u64 first) {
  float partials[N], values[N];
  load_values<T>(partials, p.operands[0], p.op, first);
#pragma unroll
  for (u32 operand = 1; operand < MERGED; ++operand) {
    if (operand < p.operand_count) {
      load_values<T>(values, p.operands[operand], p.op, first);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        partials[i] = p.op == PRODUCT ? partials[i] * values[i] : partials[i] + values[i];
      }
    }
  }
  store_values<T>(partials, p, first);
}

template <class T>
TENON_INLINE void merge(const MergeParameters& p) {
  u64 thread = u64(blockIdx.x) * THREADS + threadIdx.x, threads = u64(gridDim.x) * THREADS;
  for (u64 i = thread * 8; i < p.wide; i += threads * 8) merge_values<T, 8>(p, i);
  for (u64 i = p.wide + thread; i < p.count; i += threads) merge_values<T, 1>(p, i);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) merge_f16(MergeParameters p) {
  merge<f16>(p);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) merge_bf16(MergeParameters p) {
  merge<bf16>(p);
}
