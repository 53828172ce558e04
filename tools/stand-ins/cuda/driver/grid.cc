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

#include "fiber.h"
#include "guarded.h"

namespace stand_in {

__thread Thread* current;

namespace {

constexpr unsigned LANES = 32;
constexpr std::chrono::microseconds LONGEST_SLEEP(250);
// STAND_IN_BRISK makes the scheduler sleep more rarely, for tests that post requests by the hundred
// thousand. It would otherwise sleep after many of their flag stores, and whenever a kernel that
// reads their completions looks idle.
const bool is_brisk = getenv("STAND_IN_BRISK");

struct Copy {
  void* to;
  unsigned group;
  char bytes[16];
};

struct Fiber : Thread {
  enum State { READY, YIELDED, AT_WARP, AT_BARRIER, DONE } state;
  void* stack;
  int line;
  WarpOperation operation;
  void* operand;
  std::vector<Copy> copies;
  unsigned groups;
};

// The fibers and shared memory of one running block.
struct Slot {
  explicit Slot(const Grid& grid) : fibers(grid.threads), shared(grid.shared_bytes, 128) {}

  std::vector<Fiber> fibers;
  Guarded shared;
  size_t first_stack;
  unsigned steps_since_yield;
};

uint64_t seed() {
  const char* text = getenv("STAND_IN_SEED");
  static std::atomic<uint64_t> launches;
  return (text ? strtoull(text, nullptr, 10) : 0) * 1000003 + launches++;
}

class Scheduler {
 public:
  explicit Scheduler(const Grid& grid) : grid(grid), random(seed()), blocks(grid.blocks) {
    std::iota(blocks.begin(), blocks.end(), 0);
    std::shuffle(blocks.begin(), blocks.end(), random);
    size_t room = MULTIPROCESSORS * occupancy(grid.threads, grid.shared_bytes);
    while (slots.size() < room && !blocks.empty()) {
      auto slot = std::make_unique<Slot>(grid);
      slot->first_stack = slots.size() * grid.threads;
      start_block(*slot);
      slots.push_back(std::move(slot));
    }
  }

  void run() {
    for (unsigned idle_rounds = 0; !slots.empty() && !grid.context->error;) {
      progressed = false;
      std::shuffle(slots.begin(), slots.end(), random);
      for (auto& slot : slots) {
        if (take_turn(*slot)) continue;
        if (slot->shared.margin_written()) fail(ILLEGAL_ADDRESS, "a store outside shared memory");
        blocks.empty() ? slot.reset() : start_block(*slot);
      }
      slots.erase(std::remove(slots.begin(), slots.end(), nullptr), slots.end());
      idle_rounds = progressed ? 0 : idle_rounds + 1;
      if (idle_rounds > 16 && (!is_brisk || idle_rounds % 64 == 0)) {
        std::this_thread::sleep_for(LONGEST_SLEEP * std::min(idle_rounds, 128u) / 128);
      }
    }
  }

  // Records the fault and jumps back to `execute`, from a fiber or from the scheduler. Neither has
  // destructors to run.
  [[noreturn]] void fail(Fault fault, const char* why) {
    Thread* thread = std::exchange(current, nullptr);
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

 private:
  static void fiber_main();

  void start_block(Slot& slot) {
    // A stream keeps its stacks, since fresh pages cost more than most kernels.
    static thread_local Stacks stacks(MULTIPROCESSORS * MULTIPROCESSOR_THREADS);
    slot.shared.poison();
    slot.steps_since_yield = 0;
    for (unsigned i = 0; i < grid.threads; i++) {
      Thread thread{{i},           {blocks.back()},    {grid.threads},
                    {grid.blocks}, slot.shared.data(), grid.shared_bytes};
      slot.fibers[i] = {thread, Fiber::READY, stacks.prepare(slot.first_stack + i, fiber_main)};
    }
    blocks.pop_back();
  }

  // Takes a block through a few barriers, or until it yields. Returns whether it has more to do.
  bool take_turn(Slot& slot) {
    unsigned warps = (grid.threads + LANES - 1) / LANES, order[BLOCK_THREADS / LANES];
    std::iota(order, order + warps, 0);
    for (unsigned steps = 1 + random() % 8; steps > 0; steps--) {
      std::shuffle(order, order + warps, random);
      bool yielded = false;
      for (unsigned i = 0; i < warps; i++) {
        unsigned first = order[i] * LANES;
        yielded |= run_warp(&slot.fibers[first], std::min(LANES, grid.threads - first));
      }
      if (yielded) {
        slot.steps_since_yield = 0;
        return true;
      }
      if (!pass_barrier(slot)) return false;
      // A polling loop would not pass this many barriers without yielding, so count it as progress.
      if (++slot.steps_since_yield > 8) progressed = true;
    }
    return true;
  }

  // Returns whether a lane yielded. If none did, each is at a barrier or done.
  bool run_warp(Fiber* lanes, unsigned count) {
    while (true) {
      unsigned first = random() % LANES, stride = random() % LANES | 1, in_state[5] = {};
      for (unsigned i = 0; i < LANES; i++) {
        unsigned lane = (first + i * stride) % LANES;
        if (lane >= count) continue;
        if (lanes[lane].state == Fiber::READY || lanes[lane].state == Fiber::YIELDED) {
          current = &lanes[lane];
          switch_stack(&stack, lanes[lane].stack);
          current = nullptr;
        }
        in_state[lanes[lane].state]++;
      }
      if (in_state[Fiber::YIELDED] > 0) return true;
      if (in_state[Fiber::AT_WARP] == 0) return false;
      if (in_state[Fiber::AT_BARRIER] > 0) {
        fail(ILLEGAL_INSTRUCTION, "deadlock: a barrier holds lanes that their warp waits for");
      }
      operate(lanes, count);
    }
  }

  void operate(Fiber* lanes, unsigned count) {
    Fiber* leader = std::find_if(lanes, lanes + count, [](auto& lane) {
      return lane.state == Fiber::AT_WARP;
    });
    current = leader;
    void* operands[LANES];
    unsigned present = 0;
    for (Fiber* lane = lanes; lane < lanes + count; lane++) {
      if (lane->state == Fiber::DONE) continue;
      if (lane->operation != leader->operation || lane->line != leader->line) {
        fail(ILLEGAL_INSTRUCTION, "the lanes of a warp are at different warp operations");
      }
      operands[present++] = lane->operand;
      lane->state = Fiber::READY;
    }
    if (leader->operation) {
      if (present < LANES) fail(ILLEGAL_INSTRUCTION, "a warp operation lacks some of its lanes");
      leader->operation(operands);
    }
    current = nullptr;
  }

  // Releases the block's threads from their barrier. Returns false if all of them have finished.
  bool pass_barrier(Slot& slot) {
    Fiber* first = nullptr;
    for (Fiber& fiber : slot.fibers) {
      if (fiber.state == Fiber::DONE) continue;
      if (!first) first = &fiber;
      if (fiber.line != first->line) {
        char why[80];
        snprintf(why, 80, "a block is at barriers on lines %d and %d", first->line, fiber.line);
        fail(ILLEGAL_INSTRUCTION, why);
      }
      fiber.state = Fiber::READY;
    }
    return first;
  }

  // The blocks that have not started.
  std::vector<unsigned> blocks;
  std::vector<std::unique_ptr<Slot>> slots;
};

__thread Scheduler* scheduler __attribute__((tls_model("initial-exec")));

Fiber& this_fiber() { return *static_cast<Fiber*>(current); }

void suspend(Fiber::State state) {
  this_fiber().state = state;
  switch_stack(&this_fiber().stack, scheduler->stack);
}

void Scheduler::fiber_main() {
  scheduler->grid.entry->call(scheduler->grid.parameters.data());
  scheduler->progressed = true;
  suspend(Fiber::DONE);
}

}  // namespace

void execute(const Grid& grid) {
  catch_faults();
  auto owner = std::make_unique<Scheduler>(grid);
  scheduler = owner.get();
  if (setjmp(scheduler->failure) == 0) scheduler->run();
}

void fault(Fault fault, const char* why) { scheduler->fail(fault, why); }

void barrier(int line) {
  this_fiber().line = line;
  suspend(Fiber::AT_BARRIER);
}

void join_warp(WarpOperation operation, void* operand, int line) {
  Fiber& fiber = this_fiber();
  fiber.operation = operation;
  fiber.operand = operand;
  fiber.line = line;
  suspend(Fiber::AT_WARP);
}

void yield() { suspend(Fiber::YIELDED); }

void publish() {
  scheduler->progressed = true;
  // Sometimes sleep for long enough that an idle launch in another process wakes and sees the flag.
  if (scheduler->random() % (is_brisk ? 4096 : 8) == 0) std::this_thread::sleep_for(2 * LONGEST_SLEEP);
  yield();
}

void start_copy(void* to, const void* from, unsigned valid) {
  Copy copy{to, this_fiber().groups, {}};
  memcpy(copy.bytes, from, valid);
  memset(to, POISON, sizeof copy.bytes);
  this_fiber().copies.push_back(copy);
}

void commit_copies() { this_fiber().groups++; }

void await_copies(unsigned pending) {
  Fiber& fiber = this_fiber();
  auto copy = fiber.copies.begin();
  for (; copy != fiber.copies.end() && copy->group + pending < fiber.groups; ++copy) {
    memcpy(copy->to, copy->bytes, sizeof copy->bytes);
  }
  fiber.copies.erase(fiber.copies.begin(), copy);
}

unsigned long long now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace stand_in
