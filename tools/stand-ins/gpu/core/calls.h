// The calls behind both vendors' entry points.
//
// Each returns an `Error`, or zero. Its flags and attributes have the numbers that CUDA and HIP share.
// They have C's names only so that an entry point can be an alias of one.

#pragma once

#include "driver.h"

namespace stand_in {

struct Event;
struct Executable;
struct Function;
struct Graph;
struct Module;

struct IpcHandle {
  int64_t process, descriptor;
  uint64_t inode, bytes, is_cached, unused[3];
};
static_assert(sizeof(IpcHandle) == 64);

#pragma GCC visibility push(hidden)

// ---- copies.cc. A `plain` copy or fill is one of those that take no stream.

enum class Side { HOST, DEVICE, EITHER };

int transfer(void* to, Side to_side, const void* from, Side from_side, size_t bytes,
             const void* stream, bool plain);
template <class T>
int fill(T* to, T value, size_t count, const void* stream, bool plain);

extern "C" {

// ---- devices.cc

int initialize(unsigned flags);
int count_devices(int* count);
int get_device(int* device, int ordinal);
int device_name(char* name, int bytes, int device);
int device_pci_address(char* id, int bytes, int device);
int device_uuid(char* uuid, int device);
int device_memory(size_t* bytes, int device);
int can_access_peer(int* can, int device, int peer);
int enable_peer_access(Context* peer, unsigned flags);
int retain_context(Context** handle, int device);
int release_context(int device);
int context_state(int device, unsigned* flags, int* is_active);
int set_context(Context* context);
int set_device(int device);
int push_context(Context* context);
int take_context(Context** context);
int get_context(Context** context);
int current_device(int* device);
int synchronize_device();

// ---- memory.cc

int allocate_on_device(void** address, size_t bytes);
int allocate_uncached(void** address, size_t bytes);
int free_on_device(void* address);
int memory_info(size_t* free, size_t* total);
int address_range(void** start, size_t* bytes, void* address);
int get_pointer_attribute(void* value, int which, void* address);
int get_pointer_attributes(unsigned count, int* which, void** values, void* address);
int set_pointer_attribute(const void*, int which, void* address);
int allocate_pinned(void** address, size_t bytes, unsigned);
int free_pinned(void* address);
int register_host_memory(char* start, size_t bytes, unsigned flags);
int unregister_host_memory(void* start);
int device_address_of(void** address, void* host, unsigned flags);
int export_memory(IpcHandle* handle, void* address);
int import_memory(void** address, IpcHandle handle, unsigned flags);
int close_imported(void* address);
int export_dma_buf(int* file, void* address);

// ---- modules.cc

int load_module(Module** handle, const void* image);
int unload_module(Module* handle);
int get_function(Function** function, Module* module, const char* name);
int get_function_attribute(int* value, int which, Function* handle);
int set_function_attribute(Function* handle, int which, int value);
int resident_blocks(int* blocks, Function* handle, int threads, size_t shared_bytes);
int launch_kernel(Function* handle, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                  unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                  Stream* stream, void** parameters, void** extra);

// ---- streams.cc

int create_stream(Stream** stream, unsigned flags);
int destroy_stream(Stream* stream);
int stream_context(Stream* stream, Context** context);
int stream_id(Stream* stream, uint64_t* id);
int query_stream(Stream* handle);
int synchronize_stream(Stream* stream);
int wait_for_event(Stream* stream_handle, Event* event_handle, unsigned flags);
int launch_host_function(Stream* stream, void (*function)(void*), void* argument);
int create_event(Event** event, unsigned flags);
int destroy_event(Event* event);
int record_event_with_flags(Event* event_handle, Stream* stream_handle, unsigned flags);
int record_event(Event* event, Stream* stream);
int query_event(Event* event);
int synchronize_event(Event* event);

// ---- capture.cc

int begin_capture(Stream* handle, unsigned mode);
int end_capture(Stream* handle, Graph** graph);
int capture_info(Stream* stream, int* status, uint64_t* id, Graph** graph,
                 const void** dependencies, size_t* count);
// The nodes that a captured stream's next one will depend on. A node's handle is its index.
int last_nodes(Stream* handle, const size_t** nodes, size_t* count);
int follow_nodes(Stream* handle, const size_t* nodes, size_t count);
int capture_status(Stream* stream, int* status);
int exchange_capture_mode(unsigned* mode);

// ---- graphs.cc

int instantiate_graph(Executable** handle, Graph* graph, unsigned long long flags);
int launch_graph(Executable* executable, Stream* handle);
int destroy_graph(Graph* graph);
int destroy_executable(Executable* executable);

}  // extern "C"

#pragma GCC visibility pop

}  // namespace stand_in
