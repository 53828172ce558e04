// The sums of a combine. Each lane adds up 16 bytes of each of a token's terms, in the host's order
// and with its roundings, so the results have the same bits as the host's.

#pragma once

#include "ep_rings.cuh"
#include "ep_rows.cuh"

namespace tenon {

// The terms that are loaded before the first of them is added.
constexpr u32 IN_FLIGHT = 4;

// A term, with its place in memory.
struct Addend {
  // Null if it adds nothing.
  const char* row;
  bool is_sum;
  float weight;
};

TENON_INLINE Addend addend(const Step& s, Term term, u32 order, const float* kept, u32 len) {
  if (order >= s.fixed.top_k) return {};
  const float weight = s.tasks & WEIGHS ? term.weight : 1.0f;
  if (term.kind == Term::ROW) {
    if (!(s.tasks & TAKES_SUMS)) return {s.input + u64(term.at) * len, false, weight};
    return {order == 0 ? reinterpret_cast<const char*>(kept) : nullptr, true, weight};
  }
  if (term.kind == Term::NOTHING || s.tasks & KEEPS_SUMS) return {};
  const char* body = s.fixed.arrived[term.link] + sizeof(Header);
  return {body + term.at * LINE, term.kind == Term::SUM, weight};
}

// The parts into which `gather` cuts a token.
template <class T>
TENON_INLINE u32 result_parts(const Fixed& f) {
  return (f.hidden * sizeof(T) - 1) / (WARP * PIECE) + 1;
}

// Adds up one part of a token's terms: into the chunk to its parent, or for one of this rank's own
// tokens into the output or `kept`. A whole warp calls it.
template <class T>
TENON_INLINE void gather(const Step& s, u32 position, u32 token, u32 part) {
  // A lane's values are one piece of `T`, or `WIDE` pieces of a sum.
  constexpr u32 VALUES = PIECE / sizeof(T), WIDE = sizeof(float) / sizeof(T);
  const Fixed& f = s.fixed;
  const u32 at = (part * WARP + lane()) * PIECE, len = f.hidden * sizeof(T);
  const u64 entry = first_token(s, position) + token, own = u64(s.round) * f.chunk + token;
  const Term* terms = s.routing.terms + entry * f.top_k;
  float* kept = reinterpret_cast<float*>(f.kept) + own * f.hidden;

  char* wide = s.tasks & KEEPS_SUMS ? reinterpret_cast<char*>(kept) : nullptr;
  if (position > 0) {
    const Reply reply = s.routing.replies[entry];
    wide = send_slot(f, f.links[position]).slot + sizeof(Header) + reply.line * LINE;
    if (reply.is_lone) {
      const char* row = addend(s, terms[0], 0, kept, len).row;
      return store_piece(wide, at, len, load_piece(row, at, len));
    }
  }

  // Sums start from -0, the only value that changes no addend: +0 would turn a -0 into +0.
  const float zero = terms[0].kind == Term::NOTHING ? 0.0f : -0.0f;
  float totals[VALUES];
#pragma unroll
  for (u32 v = 0; v < VALUES; v++) totals[v] = zero;
  for (u32 order = 0; order < f.top_k; order += IN_FLIGHT) {
    Term next[IN_FLIGHT];
    Addend addends[IN_FLIGHT];
    Bytes16 pieces[IN_FLIGHT][WIDE] = {};
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; i++) next[i] = terms[least(order + i, f.top_k - 1)];
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; i++) addends[i] = addend(s, next[i], order + i, kept, len);
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; i++) {
      const Addend a = addends[i];
      const u32 width = a.is_sum ? WIDE : 1;
#pragma unroll
      for (u32 j = 0; j < WIDE; j++) {
        if (!a.row || j >= width) break;
        pieces[i][j] = load_piece(a.row, at * width + j * PIECE, len * width);
      }
    }
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; i++) {
      const Addend a = addends[i];
      if (!a.row) continue;
#pragma unroll
      for (u32 v = 0; v < VALUES; v++) {
        totals[v] +=
            a.is_sum ? value_of<float>(pieces[i], v) : value_of<T>(pieces[i], v) * a.weight;
      }
    }
  }

  if (!wide) return store_piece(s.output + own * len, at, len, piece_of<T>(totals));
#pragma unroll
  for (u32 j = 0; j < WIDE; j++) {
    store_piece(wide, at * WIDE + j * PIECE, len * WIDE, piece_of<float>(totals + 4 * j));
  }
}

// Adds up all the tokens of the step. The whole grid calls it.
template <class T>
TENON_INLINE void gather_all(const Step& s) {
  each_part(s, result_parts<T>(s.fixed),
            [&](u32 position, u32 token, u32 part) { gather<T>(s, position, token, part); });
}

}  // namespace tenon
