// Copies and fills. Each happens as late as CUDA's "API synchronization behavior" allows, which
// exposes callers that forget to wait.

#include <algorithm>
#include <cstring>
#include <vector>

#include "calls.h"

namespace stand_in {

static Space check_side(const void* address, size_t bytes, Side side) {
  Space space = space_of(address, bytes);
  if (side == Side::HOST) require(space != Space::DEVICE);
  if (side == Side::DEVICE) require(space != Space::PAGEABLE);
  return space;
}

// Memory may be freed between a graph's capture and its launch, which is then a fault.
static bool is_still_in(const void* address, Space space, Context& context) {
  std::lock_guard guard(lock);
  if (space_of(address, 1) == space) return true;
  context.set_sticky_error(ILLEGAL_ADDRESS, "a copy or a fill uses memory that has been freed");
  return false;
}

int transfer(void* to, Side to_side, const void* from, Side from_side, size_t bytes,
             const void* stream, bool plain) {
  return in_context([&](Context& context) {
    if (bytes == 0) return;
    Space target = check_side(to, bytes, to_side), source = check_side(from, bytes, from_side);
    count(COPIES);
    if (is_captured(stream)) {
      // A graph keeps the addresses, even of pageable memory, and not the bytes.
      return enqueue(stream, [=, &context] {
        if (is_still_in(to, target, context) && is_still_in(from, source, context)) {
          memmove(to, from, bytes);
        }
      });
    }
    if (source == Space::PAGEABLE && target == Space::DEVICE) {
      auto first = static_cast<const char*>(from);
      enqueue(stream, [=, staged = std::vector(first, first + bytes)] {
        memcpy(to, staged.data(), bytes);
      });
      return;
    }
    enqueue(stream, [=] { memmove(to, from, bytes); });
    int ends_on_host = (source != Space::DEVICE) + (target != Space::DEVICE);
    if (ends_on_host >= (plain ? 1 : 2)) synchronize(stream);
  });
}

template <class T>
int fill(T* to, T value, size_t count, const void* stream, bool plain) {
  return in_context([&](Context& context) {
    if (count == 0) return;
    require(uintptr_t(to) % sizeof(T) == 0 && count <= MEMORY);
    Space target = check_side(to, count * sizeof(T), Side::DEVICE);
    stand_in::count(FILLS);
    enqueue(stream, [=, &context] {
      if (is_still_in(to, target, context)) std::fill_n(to, count, value);
    });
    if (plain && target == Space::PINNED) synchronize(stream);
  });
}

template int fill(uint8_t*, uint8_t, size_t, const void*, bool);
template int fill(uint32_t*, uint32_t, size_t, const void*, bool);

}  // namespace stand_in
