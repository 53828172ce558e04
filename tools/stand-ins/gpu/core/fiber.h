// Stacks for a kernel's threads, and a switch between them that is ten times as fast as libc's.

#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>

#ifndef __x86_64__
#error "the stand-in switches stacks only on x86-64"
#endif

namespace stand_in {

// Suspends the caller into `*from`, and resumes what was suspended into `to`. It jumps, since the
// CPU would mispredict a return onto another stack.
[[gnu::always_inline]] inline void switch_stack(void** from, void* to) {
  asm volatile(R"(
    lea -128(%%rsp), %%rsp  # Past the red zone.
    push %%rbp
    lea 1f(%%rip), %%rax
    push %%rax
    mov %%rsp, (%0)
    mov %1, %%rsp
    pop %%rax
    jmp *%%rax
1:  pop %%rbp
    lea 128(%%rsp), %%rsp
  )"
               : "+D"(from), "+S"(to)
               :
               : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
                 "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",
                 "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
}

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
    auto top = reinterpret_cast<uintptr_t*>(start_ + (index + 1) * BYTES);
    top[-1] = 0;
    top[-2] = uintptr_t(main);
    return top - 2;
  }

  bool contains(const void* address) const {
    return uintptr_t(address) - uintptr_t(start_) < count_ * BYTES;
  }

 private:
  // Not a power of two, or the tops would all compete for the same lines of the cache.
  static constexpr size_t BYTES = (64 << 10) + 320;

  size_t count_;
  char* start_;
};

}  // namespace stand_in
