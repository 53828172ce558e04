// The entry points of `libcuda`.

#include <unistd.h>

#include "../core/calls.h"

namespace stand_in {

static int device_attribute(int which, int device) {
  switch (which) {
    case 1: return BLOCK_THREADS;
    case 8: return DEFAULT_SHARED;
    case 10: return LANES;  // The size of a warp.
    case 16: return MULTIPROCESSORS;
    case 18: return 0;  // Integrated.
    case 19: return 1;  // Can map host memory.
    case 20: return 0;  // The compute mode.
    case 33: return device + 1;  // The PCI bus, device and domain.
    case 34: return 0;
    case 50: return 0;
    case 36: return 2619000;  // The memory's clock in kHz, and the width of its bus.
    case 37: return 5120;
    case 38: return 1 << 20;  // The size of L2.
    case 39: return MULTIPROCESSOR_THREADS;
    case 41: return 1;  // Unified addressing.
    case 75: return CAPABILITY / 10;
    case 76: return CAPABILITY % 10;
    case 81: return MULTIPROCESSOR_SHARED;
    case 91: return 1;  // Registered memory has the host's address.
    case 97: return BLOCK_SHARED;
    case 99: return 1;  // Can register host memory.
    case 106: return MULTIPROCESSOR_BLOCKS;
    case 111: return RESERVED_SHARED;
    case 115: return 0;  // Memory pools.
    case 116: return 1;  // GPUDirect RDMA, whose writes the host can flush.
    case 117: return 1;
    case 118: return getenv("STAND_IN_UNORDERED") ? 0 : 100;  // How well it orders them.
    case 124: return getenv("STAND_IN_DMA_BUF") != nullptr;
    default: throw INVALID_VALUE;
  }
}

#define ALIAS(entry, call) [[gnu::alias(#call)]] decltype(call) entry;

#define COPY(plain, asynchronous, from_side, to_side)                                  \
  int plain(void* to, const void* from, size_t bytes) {                                \
    return transfer(to, Side::to_side, from, Side::from_side, bytes, nullptr, true);   \
  }                                                                                    \
  int asynchronous(void* to, const void* from, size_t bytes, Stream* stream) {         \
    return transfer(to, Side::to_side, from, Side::from_side, bytes, stream, false);   \
  }

#define FILL(plain, asynchronous, T)                                                   \
  int plain(T* to, T value, size_t count) {                                            \
    return fill(to, value, count, nullptr, true);                                      \
  }                                                                                    \
  int asynchronous(T* to, T value, size_t count, Stream* stream) {                     \
    return fill(to, value, count, stream, false);                                      \
  }

extern "C" {

ALIAS(cuCtxEnablePeerAccess, enable_peer_access)
ALIAS(cuCtxGetCurrent, get_context)
ALIAS(cuCtxGetDevice, current_device)
ALIAS(cuCtxPopCurrent_v2, take_context)
ALIAS(cuCtxPushCurrent_v2, push_context)
ALIAS(cuCtxSetCurrent, set_context)
ALIAS(cuCtxSynchronize, synchronize_device)
ALIAS(cuDeviceCanAccessPeer, can_access_peer)
ALIAS(cuDeviceGet, get_device)
ALIAS(cuDeviceGetCount, count_devices)
ALIAS(cuDeviceGetName, device_name)
ALIAS(cuDeviceGetPCIBusId, device_pci_address)
ALIAS(cuDeviceGetUuid, device_uuid)
ALIAS(cuDeviceGetUuid_v2, device_uuid)
ALIAS(cuDevicePrimaryCtxGetState, context_state)
ALIAS(cuDevicePrimaryCtxRelease_v2, release_context)
ALIAS(cuDevicePrimaryCtxRetain, retain_context)
ALIAS(cuDeviceTotalMem_v2, device_memory)
ALIAS(cuEventCreate, create_event)
ALIAS(cuEventDestroy_v2, destroy_event)
ALIAS(cuEventQuery, query_event)
ALIAS(cuEventRecord, record_event)
ALIAS(cuEventRecordWithFlags, record_event_with_flags)
ALIAS(cuEventSynchronize, synchronize_event)
ALIAS(cuFuncGetAttribute, get_function_attribute)
ALIAS(cuFuncSetAttribute, set_function_attribute)
ALIAS(cuGraphDestroy, destroy_graph)
ALIAS(cuGraphExecDestroy, destroy_executable)
ALIAS(cuGraphInstantiateWithFlags, instantiate_graph)
ALIAS(cuGraphLaunch, launch_graph)
ALIAS(cuIpcCloseMemHandle, close_imported)
ALIAS(cuIpcGetMemHandle, export_memory)
ALIAS(cuIpcOpenMemHandle_v2, import_memory)
ALIAS(cuLaunchHostFunc, launch_host_function)
ALIAS(cuLaunchKernel, launch_kernel)
ALIAS(cuMemAlloc_v2, allocate_on_device)
ALIAS(cuMemFreeHost, free_pinned)
ALIAS(cuMemFree_v2, free_on_device)
ALIAS(cuMemGetAddressRange_v2, address_range)
ALIAS(cuMemGetInfo_v2, memory_info)
ALIAS(cuMemHostAlloc, allocate_pinned)
ALIAS(cuMemHostGetDevicePointer_v2, device_address_of)
ALIAS(cuMemHostRegister_v2, register_host_memory)
ALIAS(cuMemHostUnregister, unregister_host_memory)
ALIAS(cuModuleGetFunction, get_function)
ALIAS(cuModuleLoadData, load_module)
ALIAS(cuModuleUnload, unload_module)
ALIAS(cuOccupancyMaxActiveBlocksPerMultiprocessor, resident_blocks)
ALIAS(cuPointerGetAttribute, get_pointer_attribute)
ALIAS(cuPointerGetAttributes, get_pointer_attributes)
ALIAS(cuPointerSetAttribute, set_pointer_attribute)
ALIAS(cuStreamBeginCapture_v2, begin_capture)
ALIAS(cuStreamCreate, create_stream)
ALIAS(cuStreamDestroy_v2, destroy_stream)
ALIAS(cuStreamEndCapture, end_capture)
ALIAS(cuStreamGetCaptureInfo_v2, capture_info)
ALIAS(cuStreamGetCtx, stream_context)
ALIAS(cuStreamGetId, stream_id)
ALIAS(cuStreamIsCapturing, capture_status)
ALIAS(cuStreamQuery, query_stream)
ALIAS(cuStreamSynchronize, synchronize_stream)
ALIAS(cuStreamWaitEvent, wait_for_event)
ALIAS(cuThreadExchangeStreamCaptureMode, exchange_capture_mode)

COPY(cuMemcpy, cuMemcpyAsync, EITHER, EITHER)
COPY(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, HOST, DEVICE)
COPY(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2, DEVICE, HOST)
COPY(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, DEVICE, DEVICE)
FILL(cuMemsetD8_v2, cuMemsetD8Async, uint8_t)
FILL(cuMemsetD32_v2, cuMemsetD32Async, uint32_t)

int cuInit(unsigned flags) {
  return hides_devices("CUDA_VISIBLE_DEVICES") ? NO_DEVICE : initialize(flags);
}

int cuDriverGetVersion(int* version) {
  *version = 13000;
  return 0;
}

// NVRTC asks any driver that it finds for this private interface, to keep a cache.
int cuGetExportTable(const void** table, const void*) {
  *table = nullptr;
  return NOT_SUPPORTED;
}

int cuGetErrorName(int error, const char** name) {
  switch (error) {
    case 0: *name = "CUDA_SUCCESS"; return 0;
#define X(error, ...) case error: *name = "CUDA_ERROR_" #error; return 0;
    STAND_IN_ERRORS(X) X(ILLEGAL_ADDRESS) X(ILLEGAL_INSTRUCTION) X(MISALIGNED_ADDRESS)
#undef X
    default: *name = nullptr; return INVALID_VALUE;
  }
}

int cuGetErrorString(int error, const char** text) {
  switch (error) {
    case OUT_OF_MEMORY: *text = "out of memory"; return 0;
    case ILLEGAL_ADDRESS: *text = "an illegal memory access was encountered"; return 0;
    default: return cuGetErrorName(error, text);
  }
}

int cuDeviceGetAttribute(int* value, int which, int device) {
  return on_device(device, [&](Context&) { *value = device_attribute(which, device); });
}

int cuMemGetHandleForAddressRange(int* file, void* start, size_t bytes, int kind,
                                  unsigned long long flags) {
  constexpr int DMA_BUF = 1;
  if (kind != DMA_BUF || flags != 0 || (size_t(start) | bytes) % getpagesize() != 0) {
    return INVALID_VALUE;
  }
  return export_dma_buf(file, start);
}

int cuFlushGPUDirectRDMAWrites(int target, int scope) {
  constexpr int TO_OWNER = 100, TO_ALL_DEVICES = 200;
  return in_context([&](Context&) {
    require(target == 0 && (scope == TO_OWNER || scope == TO_ALL_DEVICES));
  });
}

int cuStreamGetCaptureInfo_v3(Stream* stream, int* status, uint64_t* id, Graph** graph,
                              const void** dependencies, const void** edges, size_t* count) {
  if (edges) return NOT_SUPPORTED;
  return capture_info(stream, status, id, graph, dependencies, count);
}

int cuStreamCreateWithPriority(Stream** stream, unsigned flags, int) {
  return create_stream(stream, flags);
}

}  // extern "C"
}  // namespace stand_in
