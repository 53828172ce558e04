// Allocations that reveal out-of-bounds accesses.

#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "driver.h"

namespace stand_in {

// An allocation between guard pages, which ends as close to them as its alignment allows. The
// margins that are left stay poisoned, so that a store to them can be found afterwards.
class Guarded {
 public:
  // Maps `file`, or private memory if that is -1.
  Guarded(size_t bytes, size_t alignment, int file = -1) : bytes_(bytes), alignment_(alignment) {
    void* all = mmap(nullptr, mapped(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(all != MAP_FAILED, OUT_OF_MEMORY);
    pages_ = static_cast<char*>(all) + GUARD;
    int flags = MAP_FIXED | MAP_POPULATE | (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
    if (bytes > 0 &&
        mmap(pages_, in_pages(bytes), PROT_READ | PROT_WRITE, flags, file, 0) == MAP_FAILED) {
      munmap(all, mapped());
      throw OUT_OF_MEMORY;
    }
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() { munmap(pages_ - GUARD, mapped()); }

  static size_t in_pages(size_t bytes) { return round_up(bytes, PAGE); }

  char* data() const { return end() - round_up(bytes_, alignment_); }
  void poison() { memset(pages_, POISON, in_pages(bytes_)); }

  // Whether the address is in it, its margins or its guard pages.
  bool surrounds(const void* address) const {
    return uintptr_t(address) - uintptr_t(pages_ - GUARD) < mapped();
  }

  bool margin_written() const {
    return !poisoned(std::max(pages_, data() - alignment_), data()) ||
           !poisoned(data() + bytes_, end());
  }

 private:
  static constexpr size_t PAGE = 4096, GUARD = 1 << 20;

  static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

  static bool poisoned(const char* from, const char* to) {
    return from == to || (uint8_t(*from) == POISON && memcmp(from, from + 1, to - from - 1) == 0);
  }

  size_t mapped() const { return in_pages(bytes_) + 2 * GUARD; }
  char* end() const { return pages_ + in_pages(bytes_); }

  size_t bytes_, alignment_;
  char* pages_;
};

}  // namespace stand_in
