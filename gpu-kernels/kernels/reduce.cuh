// Element-wise reductions of any number of operands, from left to right, in one pass over memory.
//
// The results have the bits of the CPU's: floats round to nearest, every NaN becomes the positive
// quiet one, -0 is less than +0, and integers wrap, except that an average of them is exact before
// it is rounded toward zero. A thread reads all operands of its elements before it writes them, so
// an operand may be the result.

#pragma once

#include "vendor.cuh"

namespace tenon::reduce {

// The discriminants of `Op` and `DType`.
enum Op : u32 { SUM, PRODUCT, MIN, MAX, AVERAGE, AND, OR, XOR };
enum Type : u32 { F32, F64, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64 };

// How a call reduces.
struct Arithmetic {
  Type dtype;
  Op op;
  // Whether partial results of f16 and bf16 stay in f32.
  u32 widened;
  // By which a finished average is divided.
  u32 ranks;
};

// How 16-bit floats are stored. `cpu-kernels/src/reduce/packing.rs` explains the packed form.
enum Form : u32 { ELEMENT, WIDE, PACKED };

struct Operand {
  u64 address;
  Form form;
  // How many ranks a packed partial result has come from.
  u32 ranks;
};

// One reduction, which all the threads of a block share.
struct Task {
  const Arithmetic& arithmetic;
  const Operand* operands;
  u32 count;
  Operand into;
  // The size of an operand in the form ELEMENT.
  u32 bytes;

  // How many of the first bytes can go 16 aligned ones at a time.
  TENON_INLINE u32 aligned_bytes() const {
    u64 addresses = into.address;
    for (u32 i = 0; i < count; i++) addresses |= operands[i].address;
    return addresses % 16 == 0 ? bytes / 16 * 16 : 0;
  }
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

// Reduces the `N` elements at `offset` bytes, and divides them by `divisor` unless that is zero.
template <class Partial, int N>
TENON_INLINE void fold_at(const Task& task, u32 divisor, u32 offset) {
  using Elements = Pack<typename Partial::Element, N>;
  // So many operands are loaded before any is used, which hides the latency of all but one.
  constexpr u32 BATCH = N == 1 ? 1 : 4;
  const bool widened = task.arithmetic.widened;
  Partial partials[N] = {};
  Elements packs[BATCH] = {};
#pragma unroll 1
  for (u32 operand = 0; operand < task.count; ++operand) {
    if (operand % BATCH == 0) {
#pragma unroll
      for (u32 i = 0; i < BATCH; ++i) {
        if (operand + i >= task.count) break;
        packs[i] = Elements::load(task.operands[operand + i].address + offset);
      }
    }
    if (operand == 0) {
#pragma unroll
      for (int i = 0; i < N; ++i) partials[i] = Partial::of(packs[0].elements[i]);
    } else {
      // One branch for all the elements, each of whose operations is then a constant.
      switch (task.arithmetic.op) {
        case PRODUCT: take<PRODUCT>(partials, packs[0], widened); break;
        case MIN: take<MIN>(partials, packs[0], widened); break;
        case MAX: take<MAX>(partials, packs[0], widened); break;
        case AND: take<AND>(partials, packs[0], widened); break;
        case OR: take<OR>(partials, packs[0], widened); break;
        case XOR: take<XOR>(partials, packs[0], widened); break;
        default: take<SUM>(partials, packs[0], widened);
      }
    }
#pragma unroll
    for (u32 i = 1; i < BATCH; ++i) packs[i - 1] = packs[i];
  }
  if (divisor != 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) partials[i].divide(divisor);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) packs[0].elements[i] = partials[i].element();
  packs[0].store(task.into.address + offset);
}

template <class Partial>
TENON_INLINE void fold_as(const Task& task, u32 divisor, u32 aligned) {
  constexpr u32 SIZE = sizeof(typename Partial::Element);
  for (u32 at = threadIdx.x * 16; at < aligned; at += blockDim.x * 16) {
    fold_at<Partial, 16 / SIZE>(task, divisor, at);
  }
  for (u32 at = aligned + threadIdx.x * SIZE; at < task.bytes; at += blockDim.x * SIZE) {
    fold_at<Partial, 1>(task, divisor, at);
  }
}

// Reduces operands in the form ELEMENT. If this `finishes` the reduction, an average is divided.
TENON_INLINE void fold(const Task& task, bool finishes) {
  const Arithmetic& arithmetic = task.arithmetic;
  const u32 divisor = finishes && arithmetic.op == AVERAGE ? arithmetic.ranks : 0;
  const u32 aligned = task.aligned_bytes();
  switch (arithmetic.dtype) {
    case F32: return fold_as<Real<float, float>>(task, divisor, aligned);
    case F64: return fold_as<Real<double, double>>(task, divisor, aligned);
    case F16: return fold_as<Real<f16, float>>(task, divisor, aligned);
    case BF16: return fold_as<Real<bf16, float>>(task, divisor, aligned);
    case I8: return fold_as<Short<i8, i32, u32>>(task, divisor, aligned);
    case I16: return fold_as<Short<i16, i64, u64>>(task, divisor, aligned);
    case I32: return fold_as<Short<i32, i64, u64>>(task, divisor, aligned);
    case I64: return fold_as<Long<i64>>(task, divisor, aligned);
    case U8: return fold_as<Short<u8, u32, u32>>(task, divisor, aligned);
    case U16: return fold_as<Short<u16, u64, u64>>(task, divisor, aligned);
    case U32: return fold_as<Short<u32, u64, u64>>(task, divisor, aligned);
    case U64: return fold_as<Long<u64>>(task, divisor, aligned);
  }
}

// ---- Stages of a reduction of 16-bit floats, whose partial results pass between ranks.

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
TENON_INLINE void load_values(float (&values)[N], const Operand from, u32 op, u64 first) {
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
TENON_INLINE void store_values(const float (&values)[N], const Task& task, u64 first) {
  const Operand into = task.into;
  if (into.form == WIDE) {
    constexpr int M = N == 1 ? 1 : 4;
#pragma unroll
    for (int part = 0; part < N; part += M) {
      Pack<float, M> pack;
#pragma unroll
      for (int i = 0; i < M; ++i) pack.elements[i] = narrow<float>(values[part + i]);
      pack.store(into.address + (first + part) * 4);
    }
    return;
  }
  const u32 ranks = into.form == PACKED ? into.ranks : task.arithmetic.ranks;
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    pack.elements[i] = task.arithmetic.op == AVERAGE ? narrow<T>(values[i] / float(ranks))
                       : into.form == PACKED ? pack_total(values[i], ranks, narrow<T>(values[i]))
                                             : narrow<T>(values[i]);
  }
  pack.store(into.address + first * 2);
}

template <class T, int N>
TENON_INLINE void merge_at(const Task& task, u64 first) {
  const Op op = task.arithmetic.op;
  float partials[N], values[N];
  load_values<T>(partials, task.operands[0], op, first);
  for (u32 operand = 1; operand < task.count; ++operand) {
    load_values<T>(values, task.operands[operand], op, first);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      partials[i] = op == PRODUCT ? partials[i] * values[i] : partials[i] + values[i];
    }
  }
  store_values<T>(partials, task, first);
}

template <class T>
TENON_INLINE void merge_as(const Task& task) {
  const u32 count = task.bytes / 2, aligned = task.aligned_bytes() / 2;
  for (u32 i = threadIdx.x * 8; i < aligned; i += blockDim.x * 8) merge_at<T, 8>(task, i);
  for (u32 i = aligned + threadIdx.x; i < count; i += blockDim.x) merge_at<T, 1>(task, i);
}

// Reduces operands of any forms in f32. A result in the form ELEMENT is finished.
TENON_INLINE void merge(const Task& task) {
  task.arithmetic.dtype == F16 ? merge_as<f16>(task) : merge_as<bf16>(task);
}

}  // namespace tenon::reduce
