// The bookkeeping of delayed stores, which delayed.h explains.

#include "delayed.h"

#include <cstring>

namespace stand_in {

__thread DelayedStores* delayed;

// Copies the bytes of `mask`. An aligned word among them is copied whole, so no reader sees it torn.
template <size_t Width = 16>
static void copy_masked(char* to, const char* from, unsigned mask) {
  constexpr unsigned ALL = (1u << Width) - 1;
  if ((mask & ALL) == ALL) {
    memcpy(to, from, Width);
  } else if constexpr (Width > 1) {
    if ((mask & ALL) == 0) return;
    copy_masked<Width / 2>(to, from, mask);
    copy_masked<Width / 2>(to + Width / 2, from + Width / 2, mask >> Width / 2);
  }
}

template <class Visit>
void DelayedStores::for_each_piece(const void* address, size_t bytes, Visit visit) {
  for (uintptr_t at = uintptr_t(address), end = at + bytes; at < end;) {
    size_t offset = at % LINE, length = std::min(LINE - offset, end - at);
    visit(Piece{reinterpret_cast<char*>(at - offset), ((1u << length) - 1) << offset});
    at += length;
  }
}

void DelayedStores::append(Log& to, Log& from) {
  to.insert(to.end(), from.begin(), from.end());
  from.clear();
}

void DelayedStores::expose(Piece piece, Line& line) {
  Mask fresh = piece.bytes & ~line.exposed;
  if (fresh == 0) return;
  if (line.exposed == 0) exposed_.push_back({piece.start, &line});
  copy_masked(line.old, piece.start, fresh);
  copy_masked(piece.start, line.own, fresh & line.hidden);
  line.exposed |= fresh;
}

void DelayedStores::conceal() {
  for (auto [start, line] : exposed_) {
    copy_masked(line->own, start, line->exposed);
    copy_masked(start, line->old, line->exposed);
    line->exposed = 0;
  }
  exposed_.clear();
}

bool DelayedStores::reveal(Piece piece) {
  auto found = lines_.find(piece.start);
  if (found == lines_.end()) return false;
  Line& line = found->second;
  Mask bytes = piece.bytes & line.hidden;
  copy_masked(piece.start, line.own, bytes);
  line.hidden &= ~bytes;
  if (line.hidden == 0) lines_.erase(found);
  return bytes != 0;
}

void DelayedStores::before_load(const void* address, size_t bytes) {
  if (lines_.empty() || stacks_.contains(address)) return;
  for_each_piece(address, bytes, [&](Piece piece) {
    auto found = lines_.find(piece.start);
    if (found == lines_.end()) return;
    expose({piece.start, piece.bytes & found->second.hidden}, found->second);
  });
}

void DelayedStores::before_store(unsigned thread, const void* address, size_t bytes) {
  if (stacks_.contains(address) || shared_.surrounds(address)) return;
  if (lines_.empty()) in_order_.clear();
  for_each_piece(address, bytes, [&](Piece piece) {
    Line& line = lines_[piece.start];
    expose(piece, line);
    line.hidden |= piece.bytes;
    of_thread_[thread].push_back(piece);
    in_order_.push_back(piece);
  });
}

void DelayedStores::before_atomic(const void* address, size_t bytes) {
  conceal();
  for_each_piece(address, bytes, [&](Piece piece) { reveal(piece); });
}

void DelayedStores::order_warp(unsigned warp, LaneMask lanes) {
  for (; lanes != 0; lanes &= lanes - 1) {
    append(of_warp_[warp], of_thread_[warp * LANES + __builtin_ctzll(lanes)]);
  }
}

void DelayedStores::order_block(unsigned warp, LaneMask lanes) {
  order_warp(warp, lanes);
  if (lanes != 0) append(of_block_, of_warp_[warp]);
}

void DelayedStores::release(unsigned thread) {
  conceal();
  for (Log* log : {&of_block_, &of_warp_[thread / LANES], &of_thread_[thread]}) {
    for (Piece piece : *log) reveal(piece);
    log->clear();
  }
}

void DelayedStores::reveal_newest() {
  for (bool revealed = false; !revealed && !in_order_.empty(); in_order_.pop_back()) {
    revealed = reveal(in_order_.back());
  }
}

void DelayedStores::reveal_all() {
  while (!lines_.empty()) reveal_newest();
}

}  // namespace stand_in
