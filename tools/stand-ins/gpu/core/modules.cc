// Modules and launches.
//
// The compiler's image is read only for its chip, its version of `rma.cuh`, and the names and static
// shared memory of its kernels. What runs is the library that g++ made of the same source: in the
// folder `STAND_IN_KERNELS` if it is there, and else in `kernels`, beside the driver.

#include <dirent.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "calls.h"
#include "grid.h"
#include "image.h"

namespace stand_in {

struct Function {
  Context* context;
  std::string name;
  const Entry* entry;
  unsigned static_shared;
  // The most dynamic shared memory that a launch may ask for.
  unsigned most_shared = DEFAULT_SHARED - static_shared;
};

struct Module {
  std::map<std::string, Function*> functions;
};

static auto& modules = *new Handles<Module>;
static auto& functions = *new Handles<Function>;

// In the order of preference. Each has its libraries for network cards in a folder of their own.
static std::vector<std::string> kernel_folders() {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(execute), &self);
  std::string driver = self.dli_fname;
  std::string usual = driver.substr(0, driver.rfind('/')) + "/kernels";
  const char* other = getenv("STAND_IN_KERNELS");
  if (!other) return {usual, usual + "/cards"};
  return {other, other + std::string("/cards"), usual, usual + "/cards"};
}

static std::vector<void*> open_libraries(const std::string& folder) {
  std::vector<void*> libraries;
  DIR* listing = opendir(folder.c_str());
  if (!listing) return libraries;
  while (dirent* file = readdir(listing)) {
    const char* extension = strrchr(file->d_name, '.');
    if (!extension || strcmp(extension, ".so") != 0) continue;
    if (void* library = dlopen((folder + "/" + file->d_name).c_str(), RTLD_NOW)) {
      libraries.push_back(library);
    } else {
      fprintf(stderr, "stand-in: %s\n", dlerror());
    }
  }
  closedir(listing);
  return libraries;
}

static const Entry* entry_in(void* library, const std::string& kernel) {
  return static_cast<const Entry*>(dlsym(library, ("entry_" + kernel).c_str()));
}

static void* library_with(const Kernels& kernels, uint64_t rma_kind) {
  static auto& opened = *new std::map<std::string, std::vector<void*>>;
  auto has_all = [&](void* library) {
    // A source that never sends is built once, and suits every version of `rma.cuh`.
    auto kind = static_cast<const uint64_t*>(dlsym(library, "stand_in_rma"));
    // Likewise, one that is the same for every chip.
    auto chip = static_cast<const char*>(dlsym(library, "stand_in_chip"));
    return (!kind || *kind == rma_kind) && (!chip || chip == chip_name()) &&
           std::all_of(kernels.begin(), kernels.end(),
                       [&](auto& kernel) { return entry_in(library, kernel.first); });
  };
  int count = 0;
  for (auto& folder : kernel_folders()) {
    if (!opened.count(folder)) opened[folder] = open_libraries(folder);
    auto& libraries = opened[folder];
    count = std::count_if(libraries.begin(), libraries.end(), has_all);
    if (count == 1) return *std::find_if(libraries.begin(), libraries.end(), has_all);
    if (count > 1) break;
  }
  fprintf(stderr, "stand-in: %d sources that `cargo xtask` built for %s have the kernel %s\n",
          count, chip_name().c_str(), kernels.begin()->first.c_str());
  throw NO_BINARY_FOR_GPU;
}

unsigned occupancy(unsigned threads, size_t shared_bytes) {
  unsigned by_shared = MULTIPROCESSOR_SHARED / std::max<size_t>(shared_bytes + RESERVED_SHARED, 1);
  return std::min({MULTIPROCESSOR_BLOCKS, MULTIPROCESSOR_THREADS / threads, by_shared});
}

extern "C" {

// It waits for running kernels and counts as unsafe during a capture, as a GPU's driver may.
int load_module(Module** handle, const void* image) {
  return in_context([&](Context& context) {
    require_safe_for_captures();
    count(MODULE_LOADS);
    Kernels kernels = kernels_in(Image(image));
    void* library = kernels.empty() ? nullptr : library_with(kernels, Image(image).rma_kind());
    drain(context);
    auto module = std::make_shared<Module>();
    for (auto& [name, static_shared] : kernels) {
      Function function{&context, name, entry_in(library, name), static_shared};
      module->functions[name] = functions.add(std::make_shared<Function>(function));
    }
    *handle = modules.add(module);
  });
}

int unload_module(Module* handle) {
  return in_context([&](Context& context) {
    require_safe_for_captures();
    drain(context);
    for (auto& [_, function] : modules.at(handle)->functions) functions.live.erase(function);
    modules.live.erase(handle);
  });
}

int get_function(Function** function, Module* module, const char* name) {
  return in_context([&](Context&) {
    require(modules.at(module)->functions.count(name), NOT_FOUND);
    *function = module->functions[name];
  });
}

int get_function_attribute(int* value, int which, Function* handle) {
  return in_context([&](Context&) {
    auto function = functions.at(handle);
    switch (which) {
      case 0: *value = std::min(BLOCK_THREADS, function->entry->most_threads); break;
      case 1: *value = function->static_shared; break;
      case 8: *value = function->most_shared; break;
      default: throw NOT_SUPPORTED;
    }
  });
}

int set_function_attribute(Function* handle, int which, int value) {
  constexpr int MAX_DYNAMIC_SHARED_SIZE = 8, PREFERRED_CARVEOUT = 9;
  return in_context([&](Context&) {
    auto function = functions.at(handle);
    if (which == PREFERRED_CARVEOUT) return require(value >= -1 && value <= 100);
    require(which == MAX_DYNAMIC_SHARED_SIZE &&
            unsigned(value) <= BLOCK_SHARED - function->static_shared);
    function->most_shared = value;
  });
}

int resident_blocks(int* blocks, Function* handle, int threads, size_t shared_bytes) {
  return in_context([&](Context&) {
    auto function = functions.at(handle);
    require(threads > 0);
    bool fits = unsigned(threads) <= function->entry->most_threads &&
                shared_bytes <= function->most_shared;
    *blocks = fits ? occupancy(threads, shared_bytes) : 0;
  });
}

int launch_kernel(Function* handle, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                  unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                  Stream* stream, void** parameters, void** extra) {
  return in_context([&](Context& context) {
    auto function = functions.at(handle);
    const Entry* entry = function->entry;
    require(function->context == &context, INVALID_HANDLE);
    require(blocks_y == 1 && blocks_z == 1 && threads_y == 1 && threads_z == 1 && !extra,
            NOT_SUPPORTED);
    require(blocks > 0 && blocks <= INT32_MAX && parameters && parameters[0]);
    require(threads > 0 && threads <= std::min(BLOCK_THREADS, entry->most_threads));
    require(shared_bytes <= function->most_shared);

    Grid grid{&context, function->name, entry, blocks, threads, shared_bytes};
    grid.parameters.resize(entry->parameter_bytes / sizeof(ParameterLine) + 1);
    memcpy(grid.parameters.data(), parameters[0], entry->parameter_bytes);
    count(LAUNCHES);
    note_grid(blocks);
    enqueue(stream, [grid] {
      execute(grid);
      std::lock_guard guard(lock);
      if (any_margin_written(*grid.context)) {
        grid.context->set_sticky_error(ILLEGAL_ADDRESS,
                                       grid.name + ": a store just outside an allocation");
      }
    });
  });
}

}  // extern "C"
}  // namespace stand_in
