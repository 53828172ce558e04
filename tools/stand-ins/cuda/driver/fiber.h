// Stacks for a kernel's threads, and a switch between them that is ten times as fast as libc's.

#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>

#ifndef __x86_64__
#error "the stand-in switches stacks only on x86-64"
#endif

// Suspends the caller into `*from`, and resumes what was suspended into `to`.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** from, void* to);

asm(R"(
  .pushsection .text
switch_stack:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");

namespace stand_in {

// The stacks have no guard pages: kernels do not recurse, and g++ is told to refuse large frames.
class Stacks {
 public:
  explicit Stacks(size_t count) : count_(count) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
    start_ = static_cast<char*>(mmap(nullptr, count * BYTES, PROT_READ | PROT_WRITE, flags, -1, 0));
    if (start_ == MAP_FAILED) abort();
    madvise(start_, count * BYTES, MADV_NOHUGEPAGE);
  }
  Stacks(const Stacks&) = delete;
  ~Stacks() { munmap(start_, count_ * BYTES); }

  // Makes a stack look as if it had been suspended at the start of `main`, which never returns.
  void* prepare(size_t index, void (*main)()) {
    constexpr int SAVED_REGISTERS = 6;
    auto top = reinterpret_cast<uintptr_t*>(start_ + (index + 1) * BYTES);
    top[-1] = 0;
    top[-2] = uintptr_t(main);
    return top - 2 - SAVED_REGISTERS;
  }

 private:
  // Not a power of two, or the tops would all compete for the same lines of the cache.
  static constexpr size_t BYTES = (64 << 10) + 320;

  size_t count_;
  char* start_;
};

}  // namespace stand_in
