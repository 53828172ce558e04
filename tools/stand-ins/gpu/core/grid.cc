// Runs a launch, with a fiber for each of its threads.
//
// The order is seeded, and as uneven as CUDA allows: a lane runs until it needs its warp, and a
// warp until it needs its block. So code that lacks a barrier reads what is stale or poisoned.

#include "grid.h"

#include <algorithm>
#include <chrono>
#include <csetjmp>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>
#include <utility>

#include "delayed.h"
#include "fiber.h"
#include "guarded.h"

namespace stand_in {

__thread Thread* current;

namespace {

// Between the polls of an idle launch: at most the first, and the second once it has waited long.
constexpr std::chrono::microseconds SLEEP(250), LONG_SLEEP(1000);
// A GPU hides no store for ever. A launch that only polls reveals one of each block this often.
constexpr std::chrono::milliseconds LONGEST_DELAY(20);
// STAND_IN_BRISK makes the scheduler sleep more rarely, for tests that post requests by the hundred
// thousand. It would otherwise sleep after many of their flag stores, and whenever a kernel that
// reads their completions looks idle.
const bool is_brisk = getenv("STAND_IN_BRISK");
const bool delays_stores = getenv("STAND_IN_DELAY_STORES");

struct Copy {
  void* to;
  unsigned size, group;
  char bytes[16];
};

// Of a lane. A paused one is between two polls.
enum State { UNSTARTED, READY, PAUSED, AT_WARP, AT_BARRIER, DONE, STATES };

struct Warp;

struct Fiber : Thread {
  Warp* warp;
  size_t stack_index;
  void* stack;
  State state;
  int line;
  WarpOperation operation;
  void* operand;
  std::vector<Copy> copies;
  unsigned groups;
  // The line of the last loop that it entered, and how many it has entered. Lanes that agree in
  // both would be in that loop together on a GPU.
  std::pair<int, unsigned> loop;
};

struct Warp {
  LaneMask in_state[STATES], in_loop;
  Fiber* lanes[LANES];
};

// A block that is running.
struct Block {
  unsigned index;
  Guarded* shared;
  std::vector<Warp> warps;
  DelayedStores* stores;
  // The line of the barrier that its threads are at, and of another if some are at that one.
  int barrier_line = 0, other_line = 0;
  unsigned barriers_since_yield = 0;
};

// What one launch leaves to the next, since fresh pages cost more than most kernels.
class Workspace {
 public:
  Stacks stacks{MULTIPROCESSORS * MULTIPROCESSOR_THREADS};

  static std::unique_ptr<Workspace> take() {
    std::lock_guard guard(lock);
    if (spare().empty()) return std::make_unique<Workspace>();
    auto workspace = std::move(spare().back());
    spare().pop_back();
    return workspace;
  }

  static void give_back(std::unique_ptr<Workspace> workspace) {
    constexpr size_t MOST_SHARED = 256;
    if (workspace->shared_.size() > MOST_SHARED) workspace->shared_.clear();
    std::lock_guard guard(lock);
    spare().push_back(std::move(workspace));
  }

  // The one that ended last, whose stack is still in the cache.
  Fiber* take_fiber() {
    if (idle_.empty()) return &fibers_.emplace_back(Fiber{{}, nullptr, fibers_.size()});
    Fiber* fiber = idle_.back();
    idle_.pop_back();
    return fiber;
  }

  void give_back(Fiber* fiber) { idle_.push_back(fiber); }

  Guarded* shared_memory(size_t slot, unsigned bytes) {
    return &shared_.try_emplace({slot, bytes}, bytes, 128).first->second;
  }

 private:
  static std::vector<std::unique_ptr<Workspace>>& spare() {
    static auto& spare = *new std::vector<std::unique_ptr<Workspace>>;
    return spare;
  }

  std::deque<Fiber> fibers_;
  std::vector<Fiber*> idle_;
  std::map<std::pair<size_t, unsigned>, Guarded> shared_;
};

uint64_t seed() {
  const char* text = getenv("STAND_IN_SEED");
  static std::atomic<uint64_t> launches;
  return (text ? strtoull(text, nullptr, 10) : 0) * 1000003 + launches++;
}

class Scheduler {
 public:
  Scheduler(const Grid& grid, Workspace& workspace)
      : grid(grid), random(seed()), workspace(workspace), unstarted(grid.blocks) {
    std::iota(unstarted.begin(), unstarted.end(), 0);
    std::shuffle(unstarted.begin(), unstarted.end(), random);
    size_t room = MULTIPROCESSORS * occupancy(grid.threads, grid.shared_bytes);
    while (blocks.size() < room && !unstarted.empty()) {
      blocks.push_back(start_block(workspace.shared_memory(blocks.size(), grid.shared_bytes)));
    }
  }

  // Returns false if a sticky error ended the launch first.
  bool run() {
    for (unsigned round = 1; !blocks.empty(); round++) {
      if (grid.context->error) return false;
      progressed = false;
      bool is_busy = run_round();
      if (progressed) {
        idle_polls = 0;
      } else if (!is_busy || round % 1024 == 0) {
        rest();
      }
      // Lanes poll again when there may be news, and now and then for news from outside.
      if (progressed || !is_busy || round % 16 == 0) resume_polling();
    }
    for (auto& stores : all_stores) stores.reveal_all();
    return true;
  }

  // Records the fault and jumps back to `execute`, from a fiber or from the scheduler. Neither has
  // destructors to run.
  [[noreturn]] void fail(Fault fault, const char* why) {
    Thread* thread = std::exchange(current, nullptr);
    delayed = nullptr;
    char place[64] = "";
    if (thread) snprintf(place, 64, ", block %u, thread %u", thread->block.x, thread->thread.x);
    grid.context->set_sticky_error(fault, grid.name + place + ": " + why);
    longjmp(failure, 1);
  }

  const Grid& grid;
  std::mt19937_64 random;
  void* stack;
  bool progressed;
  jmp_buf failure;
  // What `check_coherent` has passed.
  std::vector<Extent> coherent;

 private:
  static void fiber_main();

  Block start_block(Guarded* shared) {
    Block block{unstarted.back(), shared, std::vector<Warp>((grid.threads + LANES - 1) / LANES)};
    unstarted.pop_back();
    shared->poison();
    for (unsigned i = 0; i < block.warps.size(); i++) {
      unsigned lanes = std::min(LANES, grid.threads - i * LANES);
      block.warps[i].in_state[UNSTARTED] = ALL_LANES >> (LANES - lanes);
    }
    if (delays_stores) {
      block.stores = &all_stores.emplace_back(grid.threads, workspace.stacks, *shared);
    }
    return block;
  }

  Fiber* start_fiber(Block& block, unsigned thread) {
    Fiber* fiber = workspace.take_fiber();
    static_cast<Thread&>(*fiber) = {{thread},      {block.index},        {grid.threads},
                                    {grid.blocks}, block.shared->data(), grid.shared_bytes};
    fiber->stack = workspace.stacks.prepare(fiber->stack_index, fiber_main);
    fiber->copies.clear();
    fiber->groups = 0;
    fiber->warp = &block.warps[thread / LANES];
    fiber->loop = {};
    return fiber;
  }

  // Gives each block a turn. Returns whether any has more to do than to poll.
  bool run_round() {
    bool is_busy = false;
    std::shuffle(blocks.begin(), blocks.end(), random);
    for (Block& block : blocks) {
      State state = take_turn(block);
      is_busy |= state != PAUSED;
      if (state != DONE) continue;
      if (block.shared->margin_written()) fail(ILLEGAL_ADDRESS, "a store outside shared memory");
      block = unstarted.empty() ? Block{} : start_block(block.shared);
    }
    auto has_ended = [](const Block& block) { return block.warps.empty(); };
    blocks.erase(std::remove_if(blocks.begin(), blocks.end(), has_ended), blocks.end());
    return is_busy;
  }

  // Gives up the CPU, for longer the longer that the launch has only polled.
  void rest() {
    auto now = std::chrono::steady_clock::now();
    if (idle_polls++ == 0) idle_since = now;
    if (now - idle_since > LONGEST_DELAY) {
      for (auto& stores : all_stores) stores.reveal_newest();
      idle_since = now;
    }
    if (idle_polls > 1024) {
      std::this_thread::sleep_for(LONG_SLEEP);
    } else if (idle_polls % (is_brisk ? 32 : 1) == 0 && idle_polls > 1) {
      std::this_thread::sleep_for(SLEEP * std::min(idle_polls, 64u) / 64);
    }
  }

  void resume_polling() {
    for (Block& block : blocks) {
      for (Warp& warp : block.warps) warp.in_state[READY] |= std::exchange(warp.in_state[PAUSED], 0);
    }
  }

  // Takes a block through a few barriers, or until a lane yields. Returns READY if it can go on,
  // PAUSED if only a poll can move it, or DONE.
  State take_turn(Block& block) {
    unsigned warps = block.warps.size(), order[BLOCK_THREADS / LANES];
    std::iota(order, order + warps, 0);
    for (unsigned steps = 1 + random() % 8; steps > 0; steps--) {
      auto can_run = [&](unsigned warp) {
        return (block.warps[warp].in_state[UNSTARTED] | block.warps[warp].in_state[READY]) != 0;
      };
      unsigned* end = std::partition(order, order + warps, can_run);
      std::shuffle(order, end, random);
      std::for_each(order, end, [&](unsigned warp) { run_warp(block, warp); });
      for (State state : {READY, PAUSED}) {
        if (!any_lane(block, state)) continue;
        block.barriers_since_yield = 0;
        return state;
      }
      if (!any_lane(block, AT_BARRIER)) return DONE;
      pass_barrier(block);
      // A polling loop would not pass this many barriers without yielding, so count it as progress.
      if (++block.barriers_since_yield > 8) progressed = true;
    }
    return READY;
  }

  static bool any_lane(const Block& block, State state) {
    return std::any_of(block.warps.begin(), block.warps.end(),
                       [&](const Warp& warp) { return warp.in_state[state] != 0; });
  }

  // Runs until a lane has yielded or paused, or each one is at a barrier or done.
  void run_warp(Block& block, unsigned index) {
    Warp& warp = block.warps[index];
    LaneMask* in_state = warp.in_state;
    while (true) {
      LaneMask fresh = std::exchange(in_state[UNSTARTED], 0);
      LaneMask due = fresh | std::exchange(in_state[READY], 0);
      uint64_t dice = random();
      for (unsigned lane = dice % LANES, stride = dice / LANES | 1; due != 0;
           lane = (lane + stride) % LANES) {
        LaneMask bit = LaneMask(1) << lane;
        if (!(due & bit)) continue;
        due &= ~bit;
        if (fresh & bit) warp.lanes[lane] = start_fiber(block, index * LANES + lane);
        in_state[run_lane(block, *warp.lanes[lane])] |= bit;
      }
      if (in_state[READY] || in_state[PAUSED] || !in_state[AT_WARP]) return;
      if (in_state[AT_BARRIER]) {
        fail(ILLEGAL_INSTRUCTION, "deadlock: a barrier holds lanes that their warp waits for");
      }
      operate(block, index);
    }
  }

  State run_lane(Block& block, Fiber& fiber) {
    current = &fiber;
    delayed = block.stores;
    switch_stack(&stack, fiber.stack);
    if (delayed) std::exchange(delayed, nullptr)->conceal();
    current = nullptr;
    if (fiber.state == DONE) workspace.give_back(&fiber);
    if (fiber.state == AT_BARRIER) {
      if (block.barrier_line == 0) block.barrier_line = fiber.line;
      if (block.barrier_line != fiber.line) block.other_line = fiber.line;
    }
    return fiber.state;
  }

  void operate(Block& block, unsigned index) {
    Warp& warp = block.warps[index];
    LaneMask present = warp.in_state[READY] = std::exchange(warp.in_state[AT_WARP], 0);
    Fiber* leader = warp.lanes[__builtin_ctzll(present)];
    current = leader;
    void* operands[LANES];
    for (unsigned lane = 0; lane < LANES; lane++) {
      if (!(present >> lane & 1)) continue;
      Fiber& fiber = *warp.lanes[lane];
      if (fiber.operation != leader->operation || fiber.line != leader->line) {
        fail(ILLEGAL_INSTRUCTION, "the lanes of a warp are at different warp operations");
      }
      operands[lane] = fiber.operand;
    }
    if (leader->operation) {
      if (present != ALL_LANES) fail(ILLEGAL_INSTRUCTION, "a warp operation lacks some of its lanes");
      leader->operation(operands);
    } else if (block.stores) {
      // Of the warp operations, only `sync_warp` orders memory.
      block.stores->order_warp(index, present);
    }
    current = nullptr;
  }

  void pass_barrier(Block& block) {
    if (block.other_line != 0) {
      char why[80];
      snprintf(why, 80, "a block is at barriers on lines %d and %d", block.barrier_line,
               block.other_line);
      fail(ILLEGAL_INSTRUCTION, why);
    }
    block.barrier_line = 0;
    for (unsigned i = 0; i < block.warps.size(); i++) {
      LaneMask* in_state = block.warps[i].in_state;
      in_state[READY] = std::exchange(in_state[AT_BARRIER], 0);
      if (block.stores) block.stores->order_block(i, in_state[READY]);
    }
  }

  Workspace& workspace;
  std::vector<unsigned> unstarted;
  std::vector<Block> blocks;
  // Those of each block that has started. They outlive it, since its end is no release.
  std::deque<DelayedStores> all_stores;
  unsigned idle_polls = 0;
  std::chrono::steady_clock::time_point idle_since;
};

__thread Scheduler* scheduler __attribute__((tls_model("initial-exec")));

Fiber& this_fiber() { return *static_cast<Fiber*>(current); }

void suspend(State state) {
  this_fiber().state = state;
  switch_stack(&this_fiber().stack, scheduler->stack);
}

void Scheduler::fiber_main() {
  scheduler->grid.entry->call(scheduler->grid.parameters.data());
  scheduler->progressed = true;
  suspend(DONE);
}

}  // namespace

void execute(const Grid& grid) {
  catch_faults();
  auto workspace = Workspace::take();
  auto owner = std::make_unique<Scheduler>(grid, *workspace);
  scheduler = owner.get();
  if (setjmp(scheduler->failure) != 0) return;
  // A launch that is cut short keeps some of the fibers, so its workspace is not used again.
  if (scheduler->run()) Workspace::give_back(std::move(workspace));
}

void fault(Fault fault, const char* why) { scheduler->fail(fault, why); }

void barrier(int line) {
  this_fiber().line = line;
  suspend(AT_BARRIER);
}

void join_warp(WarpOperation operation, void* operand, int line) {
  Fiber& fiber = this_fiber();
  fiber.operation = operation;
  fiber.operand = operand;
  fiber.line = line;
  suspend(AT_WARP);
}

void enter_loop(int line) {
  Fiber& fiber = this_fiber();
  fiber.loop = {line, fiber.loop.second + 1};
  fiber.warp->in_loop |= LaneMask(1) << fiber.thread.x % LANES;
}

void leave_loop() {
  Fiber& fiber = this_fiber();
  Warp& warp = *fiber.warp;
  warp.in_loop &= ~(LaneMask(1) << fiber.thread.x % LANES);
  auto has_company = [&] {
    for (LaneMask rest = warp.in_loop; rest != 0; rest &= rest - 1) {
      if (warp.lanes[__builtin_ctzll(rest)]->loop == fiber.loop) return true;
    }
    return false;
  };
  while (has_company()) back_off();
}

void yield() { suspend(READY); }

void back_off() { suspend(PAUSED); }

void publish() {
  scheduler->progressed = true;
  // Sometimes sleep for long enough that an idle launch in another process wakes and sees the flag.
  if (scheduler->random() % (is_brisk ? 4096 : 8) == 0) std::this_thread::sleep_for(2 * SLEEP);
  yield();
}

void check_coherent(const void* flag) {
  auto& known = scheduler->coherent;
  if (std::any_of(known.begin(), known.end(), [&](Extent it) { return it.contains(flag); })) return;
  lock.lock();
  Extent extent = coherent_extent(flag, *scheduler->grid.context);
  lock.unlock();
  if (!extent.contains(flag)) {
    fault(ILLEGAL_ADDRESS, "a flag is in cached memory that a card, a process or a GPU shares");
  }
  known.push_back(extent);
}

void start_copy(void* to, const void* from, unsigned size, unsigned valid) {
  Copy copy{to, size, this_fiber().groups, {}};
  if (delayed) delayed->before_load(from, valid);
  memcpy(copy.bytes, from, valid);
  memset(to, POISON, size);
  this_fiber().copies.push_back(copy);
}

void commit_copies() { this_fiber().groups++; }

void await_copies(unsigned pending) {
  Fiber& fiber = this_fiber();
  auto copy = fiber.copies.begin();
  for (; copy != fiber.copies.end() && copy->group + pending < fiber.groups; ++copy) {
    memcpy(copy->to, copy->bytes, copy->size);
  }
  fiber.copies.erase(fiber.copies.begin(), copy);
}

unsigned long long now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace stand_in
