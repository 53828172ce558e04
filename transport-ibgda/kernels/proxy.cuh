// rma.cuh for ibgda_mode="proxy": kernels describe their writes in a proxy FIFO, and the RMA
// channel's own thread posts them.

#pragma once

#include "fifo.cuh"

namespace tenon::rma {

struct State {
  u64 kind;
  fifo::State fifo;
};

constexpr u64 KIND = 1;

template <class KeepWaiting>
TENON_INLINE bool put(const State& state, int peer, int queue, u64 offset, u64 source, u64 bytes,
                      KeepWaiting& keep_waiting) {
  return fifo::put(state.fifo, peer, queue, offset, source, bytes, keep_waiting);
}

template <class KeepWaiting>
TENON_INLINE bool write(const State& state, int peer, int queue, u64 offset, u64 value,
                        KeepWaiting& keep_waiting) {
  return fifo::write(state.fifo, peer, queue, offset, value, keep_waiting);
}

template <class KeepWaiting>
TENON_INLINE bool flush(const State& state, KeepWaiting& keep_waiting) {
  return fifo::flush(state.fifo, keep_waiting);
}

}  // namespace tenon::rma
