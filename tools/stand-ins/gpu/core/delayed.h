// STAND_IN_DELAY_STORES: a block's stores to global memory stay hidden from all but that block, for
// as long as PTX's memory model allows.
//
// A fence or a release reveals the stores of its own thread, and those that a barrier or a
// `sync_warp` has ordered before it. The end of the launch reveals the rest.
//
// g++'s instrumentation announces each access (hooks.cc), but cannot send it elsewhere. So the
// bytes that a thread is about to touch are *exposed*: memory gets the block's own values for them.
// When the thread is next suspended or runs an atomic, they are *concealed*: the values are taken
// out, and memory gets its old ones back. Others can tell only if they touch the same bytes
// meanwhile, which is a data race.

#pragma once

#include <unordered_map>
#include <vector>

#include "fiber.h"
#include "grid.h"
#include "guarded.h"

namespace stand_in {

class DelayedStores {
 public:
  // Stores to `stacks` and `shared` are never delayed.
  DelayedStores(unsigned threads, const Stacks& stacks, const Guarded& shared)
      : stacks_(stacks), shared_(shared), of_thread_(threads) {}

  void before_load(const void* address, size_t bytes);
  void before_store(unsigned thread, const void* address, size_t bytes);
  // An atomic or volatile access goes to memory itself, after the block's stores to those bytes.
  void before_atomic(const void* address, size_t bytes);
  void conceal();

  // These `lanes` have passed a `sync_warp`, or a barrier.
  void order_warp(unsigned warp, LaneMask lanes);
  void order_block(unsigned warp, LaneMask lanes);

  void release(unsigned thread);
  // Reveals the newest store, ahead of all the older ones.
  void reveal_newest();
  void reveal_all();

 private:
  static constexpr size_t LINE = 16;
  // A bit for each byte of a line.
  using Mask = unsigned;

  struct Line {
    Mask hidden = 0, exposed = 0;
    char own[LINE], old[LINE];
  };

  // Some bytes of the line that starts at `start`.
  struct Piece {
    char* start;
    Mask bytes;
  };
  using Log = std::vector<Piece>;

  template <class Visit>
  static void for_each_piece(const void* address, size_t bytes, Visit);
  static void append(Log& to, Log& from);

  void expose(Piece, Line&);
  // Returns whether any of it was hidden.
  bool reveal(Piece);

  const Stacks& stacks_;
  const Guarded& shared_;
  std::unordered_map<char*, Line> lines_;
  std::vector<std::pair<char*, Line*>> exposed_;
  // The stores that a release reveals: by one thread, by any of one warp, or by any of the block.
  std::vector<Log> of_thread_;
  Log of_warp_[BLOCK_THREADS / LANES], of_block_;
  Log in_order_;
};

// Those of the kernel's thread that this CPU thread is running, if the mode is on.
extern __thread DelayedStores* delayed __attribute__((tls_model("initial-exec")));

}  // namespace stand_in
