// What the driver offers to a running kernel. Like the kernels, it includes no library header.

#pragma once

namespace stand_in {

// NaN in every floating type, and out of range as an index.
constexpr unsigned char POISON = 0xff;

enum Fault { ILLEGAL_ADDRESS = 700, ILLEGAL_INSTRUCTION = 715, MISALIGNED_ADDRESS = 716 };

struct Index {
  unsigned x;
};

struct Thread {
  Index thread, block, threads, blocks;
  char* shared;
  unsigned shared_bytes;
};

// The kernel's thread that this CPU thread is running, if any.
extern __thread Thread* current __attribute__((tls_model("initial-exec")));

// Ends the launch, and gives its context a sticky error.
[[noreturn]] void fault(Fault, const char* why);

void barrier(int line);

// Once every lane has arrived with the same `operation` and `line`, it is called once, with all
// their operands. A null operation only waits, and only for the lanes that have not returned.
using WarpOperation = void (*)(void* const* operands);
void join_warp(WarpOperation operation, void* operand, int line);

// Around a loop whose lanes run in step. One that leaves stands still until the others have left.
void enter_loop(int line);
void leave_loop();

// Lets other threads run.
void yield();
// The same, between two polls. A launch whose threads all poll or wait for others sleeps.
void back_off();
// Called after a flag is stored. It lets other threads see the flag before this thread's next
// store.
void publish();

// Faults if a flag lies where an AMD GPU's cache could hide another agent's stores from it.
void check_coherent(const void* flag);

// The `size` bytes at `to` are poisoned at once, and get their value at the wait that covers them.
void start_copy(void* to, const void* from, unsigned size, unsigned valid);
void commit_copies();
void await_copies(unsigned pending);

unsigned long long now_ns();

// The architecture that kernels take themselves to be compiled for, such as 90. Only on CUDA.
unsigned architecture();

// `cargo xtask` exports one of these beside each kernel, as `entry_NAME`.
struct Entry {
  void (*call)(const void* parameters);
  unsigned parameter_bytes;
  unsigned most_threads;
};

template <auto Kernel, class Parameters>
constexpr Entry entry_of(void (*)(Parameters), unsigned most_threads, unsigned = 0) {
  static_assert(sizeof(Parameters) <= 4096, "a kernel's parameters are limited to 4 KiB");
  auto call = [](const void* bytes) { Kernel(*static_cast<const Parameters*>(bytes)); };
  return {call, sizeof(Parameters), most_threads};
}

}  // namespace stand_in
