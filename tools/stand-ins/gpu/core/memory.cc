// Device memory, pinned memory and IPC.
//
// Device memory is a mapped file, so that another process can open it and an RDMA card can
// register it by its address.

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "calls.h"
#include "guarded.h"

namespace stand_in {

constexpr size_t ALIGNMENT = 256;

struct File {
  int descriptor;

  explicit File(int descriptor) : descriptor(descriptor) {}
  File(const File&) = delete;
  ~File() {
    if (descriptor >= 0) close(descriptor);
  }

  ino_t inode() const {
    struct stat status;
    return fstat(descriptor, &status) == 0 ? status.st_ino : 0;
  }
};

struct Allocation {
  enum Kind { DEVICE, IMPORTED, PINNED, REGISTERED } kind;
  Context* context;
  char* start;
  size_t bytes;
  std::unique_ptr<Guarded> memory;
  std::unique_ptr<File> file;
  int references = 1;
  // Of device memory: whether the GPU's L2 may keep it, and whether a card or another process has
  // been given it.
  bool is_cached = true, is_shared = false;

  bool on_device() const { return kind == DEVICE || kind == IMPORTED; }
};

static auto& allocations = *new std::map<const char*, Allocation>;

static Allocation* holding(const void* pointer) {
  auto address = static_cast<const char*>(pointer);
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  Allocation& allocation = std::prev(after)->second;
  return address < allocation.start + allocation.bytes ? &allocation : nullptr;
}

static bool overlaps_any(const char* start, size_t bytes) {
  auto after = allocations.lower_bound(start);
  return holding(start) || (after != allocations.end() && size_t(after->first - start) < bytes);
}

Space space_of(const void* address, size_t bytes) {
  auto start = static_cast<const char*>(address);
  Allocation* allocation = holding(start);
  if (!allocation) {
    require(start && !overlaps_any(start, bytes));
    return Space::PAGEABLE;
  }
  require(bytes <= size_t(allocation->start + allocation->bytes - start));
  return allocation->on_device() ? Space::DEVICE : Space::PINNED;
}

int device_of(const void* address) {
  Allocation* allocation = holding(address);
  return allocation && allocation->on_device() ? allocation->context->device : -1;
}

Extent coherent_extent(const void* address, const Context& context) {
  Allocation* allocation = holding(address);
  if (!allocation) return {static_cast<const char*>(address), 1};
  bool is_private = !allocation->is_shared && allocation->context == &context;
  if (allocation->on_device() && allocation->is_cached && !is_private) return {};
  return {allocation->start, allocation->bytes};
}

bool any_margin_written(const Context& context) {
  return std::any_of(allocations.begin(), allocations.end(), [&](auto& entry) {
    auto& allocation = entry.second;
    return allocation.context == &context && allocation.memory &&
           allocation.memory->margin_written();
  });
}

static char* map(Allocation::Kind kind, size_t bytes, std::unique_ptr<File> file) {
  size_t alignment = kind == Allocation::PINNED ? 4096 : ALIGNMENT;
  auto memory = std::make_unique<Guarded>(bytes, alignment, file ? file->descriptor : -1);
  if (kind != Allocation::IMPORTED) memory->poison();
  char* start = memory->data();
  allocations[start] = {kind, &context(), start, bytes, std::move(memory), std::move(file)};
  return start;
}

static char* map_on_device(Context& context, size_t bytes) {
  require(bytes > 0);
  require(bytes <= MEMORY - context.allocated, OUT_OF_MEMORY);
  auto file = std::make_unique<File>(memfd_create("stand-in", MFD_CLOEXEC));
  require(ftruncate(file->descriptor, Guarded::in_pages(bytes)) == 0, OUT_OF_MEMORY);
  char* start = map(Allocation::DEVICE, bytes, std::move(file));
  context.allocated += bytes;
  return start;
}

// Runs the body of an entry point that allocates or maps memory.
template <class Body>
static int allocate(Body body, const char* name = __builtin_FUNCTION()) {
  auto counted = [&](Context& context) {
    require_safe_for_captures();
    body(context);
    count(ALLOCATIONS);
  };
  return in_context(counted, name);
}

// Frees memory even if the context has a sticky error, since a GPU would free it with the context.
static int release(const void* start, Allocation::Kind kind, Error otherwise = INVALID_VALUE,
                   const char* name = __builtin_FUNCTION()) {
  auto body = [&] {
    auto find = [&]() -> Allocation& {
      Allocation* allocation = holding(start);
      require(allocation && allocation->start == start && allocation->kind == kind, otherwise);
      return *allocation;
    };
    require_safe_for_captures();
    drain_with_peers(*find().context);
    count(FREES);
    Allocation& allocation = find();
    if (kind == Allocation::DEVICE) allocation.context->allocated -= allocation.bytes;
    if (--allocation.references == 0) allocations.erase(allocations.find(allocation.start));
    context();
  };
  return locked(body, name);
}

// Memory that the driver does not know has zeros for attributes.
static void pointer_attribute(void* value, int which, const void* address) {
  Allocation* known = holding(address);
  auto give = [&](auto answer) { *static_cast<decltype(answer)*>(value) = answer; };
  switch (which) {
    case 1: return give(known ? known->context : nullptr);
    case 2: return give(!known ? 0u : known->on_device() ? 2u : 1u);  // The type of memory.
    case 3: return give(known ? address : nullptr);  // The device's pointer, and the host's.
    case 4: return give(known && !known->on_device() ? address : nullptr);
    case 8: return give(false);  // Managed.
    case 9: return give(known ? known->context->device : -2);
    case 10: return give(known && known->kind == Allocation::DEVICE);  // Can be exported.
    case 11: return give(known ? known->start : nullptr);
    case 12: return give(known ? known->bytes : 0);
    default: throw INVALID_VALUE;
  }
}

extern "C" {

int allocate_on_device(void** address, size_t bytes) {
  return allocate([&](Context& context) { *address = map_on_device(context, bytes); });
}

int allocate_uncached(void** address, size_t bytes) {
  return allocate([&](Context& context) {
    *address = map_on_device(context, bytes);
    holding(*address)->is_cached = false;
  });
}

int free_on_device(void* address) { return address ? release(address, Allocation::DEVICE) : 0; }

int memory_info(size_t* free, size_t* total) {
  return in_context([&](Context& context) {
    *free = MEMORY - context.allocated;
    *total = MEMORY;
  });
}

int address_range(void** start, size_t* bytes, void* address) {
  return in_context([&](Context&) {
    Allocation* allocation = holding(address);
    require(allocation, NOT_FOUND);
    if (start) *start = allocation->start;
    if (bytes) *bytes = allocation->bytes;
  });
}

int get_pointer_attribute(void* value, int which, void* address) {
  return locked([&] {
    require(holding(address));
    pointer_attribute(value, which, address);
  });
}

int get_pointer_attributes(unsigned count, int* which, void** values, void* address) {
  return locked([&] {
    for (unsigned i = 0; i < count; i++) pointer_attribute(values[i], which[i], address);
  });
}

int set_pointer_attribute(const void*, int which, void* address) {
  constexpr int SYNC_MEMOPS = 6;
  return locked([&] { require(which == SYNC_MEMOPS && holding(address)); });
}

int allocate_pinned(void** address, size_t bytes, unsigned) {
  return allocate([&](Context&) {
    require(bytes <= MEMORY, OUT_OF_MEMORY);
    *address = bytes > 0 ? map(Allocation::PINNED, bytes, nullptr) : nullptr;
  });
}

int free_pinned(void* address) { return address ? release(address, Allocation::PINNED) : 0; }

int register_host_memory(char* start, size_t bytes, unsigned flags) {
  constexpr unsigned IO_MEMORY = 4, ALL_FLAGS = 15;
  return allocate([&](Context& context) {
    require(start && bytes > 0 && flags <= ALL_FLAGS);
    if (flags & IO_MEMORY) {
      require((uintptr_t(start) | bytes) % getpagesize() == 0);
      // As a driver does that lacks the option PeerMappingOverride.
      require(!getenv("STAND_IN_NO_IO_MEMORY"), NOT_PERMITTED);
    }
    require(!overlaps_any(start, bytes), HOST_MEMORY_ALREADY_REGISTERED);
    allocations[start] = {Allocation::REGISTERED, &context, start, bytes};
  });
}

int unregister_host_memory(void* start) {
  return release(start, Allocation::REGISTERED, HOST_MEMORY_NOT_REGISTERED);
}

int device_address_of(void** address, void* host, unsigned flags) {
  return in_context([&](Context&) {
    require(flags == 0 && space_of(host, 1) == Space::PINNED);
    *address = host;
  });
}

// As on a GPU, the handle is that of the whole allocation, wherever in it `address` lies.
int export_memory(IpcHandle* handle, void* address) {
  return in_context([&](Context&) {
    Allocation* allocation = holding(address);
    require(allocation && allocation->kind == Allocation::DEVICE);
    File& file = *allocation->file;
    *handle = {getpid(), file.descriptor, file.inode(), allocation->bytes, allocation->is_cached};
    allocation->is_shared = true;
  });
}

int import_memory(void** address, IpcHandle handle, unsigned flags) {
  constexpr unsigned LAZY_ENABLE_PEER_ACCESS = 1;
  return allocate([&](Context& context) {
    require(flags == LAZY_ENABLE_PEER_ACCESS);
    require(handle.process != getpid(), INVALID_CONTEXT);
    for (auto& [_, open] : allocations) {
      if (open.kind == Allocation::IMPORTED && open.context == &context &&
          open.file->inode() == handle.inode) {
        open.references++;
        *address = open.start;
        return;
      }
    }
    auto path = "/proc/" + std::to_string(handle.process) + "/fd/";
    path += std::to_string(handle.descriptor);
    struct stat status;
    require(stat(path.c_str(), &status) == 0 && status.st_ino == handle.inode &&
                size_t(status.st_size) == Guarded::in_pages(handle.bytes),
            INVALID_HANDLE);
    auto file = std::make_unique<File>(open(path.c_str(), O_RDWR | O_CLOEXEC));
    require(file->inode() == handle.inode, INVALID_HANDLE);
    *address = map(Allocation::IMPORTED, handle.bytes, std::move(file));
    holding(*address)->is_cached = handle.is_cached;
    holding(*address)->is_shared = true;
  });
}

int close_imported(void* address) { return release(address, Allocation::IMPORTED); }

// The descriptor is no real dma-buf, so only a model of a card can register it.
int export_dma_buf(int* file, void* address) {
  return in_context([&](Context&) {
    require(getenv("STAND_IN_DMA_BUF"), NOT_SUPPORTED);
    Allocation* allocation = holding(address);
    require(allocation && allocation->on_device());
    allocation->is_shared = true;
    *file = open("/dev/null", O_RDONLY | O_CLOEXEC);
  });
}

// For the models of the cards. Returns whether this is device memory, and notes that a card has it.
bool stand_in_share_with_card(void* address) {
  std::lock_guard guard(lock);
  Allocation* allocation = holding(address);
  return allocation && allocation->on_device() && (allocation->is_shared = true);
}

}  // extern "C"
}  // namespace stand_in
