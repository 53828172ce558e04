// The entry points of `libamdhip64`. AMD's headers declare them all, so g++ checks their types.

#include <hip/hip_runtime_api.h>
#include <hsa/hsa_ext_amd.h>

#include <cstdio>
#include <type_traits>

#include "../core/calls.h"
#include "../core/guarded.h"

namespace stand_in {
namespace {

constexpr int VERSION = 60342134, CLOCK_KHZ = 100000;

// Every status but success stays here until the thread asks for it, even `hipErrorNotReady`.
thread_local hipError_t last_error;

// HIP's handles and enums are of its own types.
template <class To, class From>
To convert(From value) {
  if constexpr (std::is_pointer_v<To> && std::is_pointer_v<From>) {
    return reinterpret_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

template <class... Parameters, class... Arguments>
hipError_t call(int (*function)(Parameters...), Arguments... arguments) {
  static const bool has_no_device = hides_devices("HIP_VISIBLE_DEVICES");
  if (has_no_device) return last_error = hipErrorNoDevice;
  bind_default_device();
  int error = function(convert<Parameters>(arguments)...);
  if (error == 0) return hipSuccess;
  // HIP has no numbers for these two.
  if (error == ILLEGAL_INSTRUCTION || error == MISALIGNED_ADDRESS) error = hipErrorLaunchFailure;
  return last_error = hipError_t(error);
}

// AMD's chips for graphics have four digits in their names, and waves of 32.
int wave_size() { return chip_name().size() > sizeof "gfx942" - 1 ? 32 : LANES; }

int attribute(hipDeviceAttribute_t which, int device) {
  std::string chip = chip_name();
  switch (which) {
    case hipDeviceAttributeComputeCapabilityMajor:
      return chip.size() > 5 ? atoi(chip.substr(3, chip.size() - 5).c_str()) : 0;
    case hipDeviceAttributeComputeCapabilityMinor:
      return chip.size() > 5 ? chip[chip.size() - 2] - '0' : 0;
    case hipDeviceAttributeMaxSharedMemoryPerBlock: return BLOCK_SHARED;
    case hipDeviceAttributeMaxThreadsPerBlock: return BLOCK_THREADS;
    case hipDeviceAttributeMultiprocessorCount: return MULTIPROCESSORS;
    case hipDeviceAttributePageableMemoryAccessUsesHostPageTables: return 0;
    case hipDeviceAttributePciBusId: return device + 1;
    case hipDeviceAttributePciDeviceId: return 0;
    case hipDeviceAttributePciDomainID: return 0;
    case hipDeviceAttributeWallClockRate: return CLOCK_KHZ;
    case hipDeviceAttributeWarpSize: return wave_size();
    default: throw INVALID_VALUE;
  }
}

int get_attribute(int* value, hipDeviceAttribute_t which, int device) {
  return on_device(device, [&](Context&) { *value = attribute(which, device); });
}

// It gives only what no attribute does.
int get_properties(hipDeviceProp_tR0600* properties, int device) {
  return on_device(device, [&](Context&) {
    *properties = {};
    snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "%s%s", chip_name().c_str(),
             wave_size() == LANES ? ":sramecc+:xnack-" : "");
  });
}

int enable_access_to(int peer, unsigned flags) {
  if (peer < 0 || peer >= DEVICES) return INVALID_DEVICE;
  return enable_peer_access(&context_of(peer), flags);
}

int allocate_with_flags(void** address, size_t bytes, unsigned flags) {
  if (flags == hipDeviceMallocUncached) return allocate_uncached(address, bytes);
  return flags == hipDeviceMallocDefault ? allocate_on_device(address, bytes) : NOT_SUPPORTED;
}

int copy(void* to, const void* from, size_t bytes, hipMemcpyKind kind, Stream* stream) {
  if (kind != hipMemcpyDefault) return NOT_SUPPORTED;
  return transfer(to, Side::EITHER, from, Side::EITHER, bytes, stream, false);
}

// Unlike CUDA, HIP waits for a stream that it destroys.
int finish_stream(Stream* stream) {
  int error = synchronize_stream(stream);
  return error ? error : destroy_stream(stream);
}

int capture_state(Stream* stream, int* status, uint64_t* id) {
  int error = capture_info(stream, status, id, nullptr, nullptr, nullptr);
  return error == INVALID_HANDLE ? CONTEXT_IS_DESTROYED : error;
}

#define NAME(error) {error, #error}
const std::pair<hipError_t, const char*> ERROR_NAMES[] = {
    NAME(hipSuccess),
    NAME(hipErrorInvalidValue),
    NAME(hipErrorOutOfMemory),
    NAME(hipErrorInvalidConfiguration),
    NAME(hipErrorNoDevice),
    NAME(hipErrorInvalidDevice),
    NAME(hipErrorInvalidImage),
    NAME(hipErrorInvalidContext),
    NAME(hipErrorNoBinaryForGpu),
    NAME(hipErrorInvalidHandle),
    NAME(hipErrorIllegalState),
    NAME(hipErrorNotFound),
    NAME(hipErrorNotReady),
    NAME(hipErrorIllegalAddress),
    NAME(hipErrorPeerAccessAlreadyEnabled),
    NAME(hipErrorContextIsDestroyed),
    NAME(hipErrorHostMemoryAlreadyRegistered),
    NAME(hipErrorHostMemoryNotRegistered),
    NAME(hipErrorLaunchFailure),
    NAME(hipErrorNotSupported),
    NAME(hipErrorStreamCaptureUnsupported),
    NAME(hipErrorStreamCaptureInvalidated),
    NAME(hipErrorStreamCaptureMerge),
    NAME(hipErrorStreamCaptureUnmatched),
    NAME(hipErrorStreamCaptureUnjoined),
    NAME(hipErrorStreamCaptureIsolation),
    NAME(hipErrorStreamCaptureImplicit),
    NAME(hipErrorCapturedEvent),
    NAME(hipErrorStreamCaptureWrongThread),
};
#undef NAME

}  // namespace
}  // namespace stand_in

using namespace stand_in;

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

hipError_t hipDrvGetErrorName(hipError_t error, const char** name) {
  for (auto [known, text] : ERROR_NAMES) {
    if (known == error) return *name = text, hipSuccess;
  }
  return hipErrorInvalidValue;
}

hipError_t hipRuntimeGetVersion(int* version) { return *version = VERSION, hipSuccess; }

// ROCm has this in `libhsa-runtime64`, on which `libamdhip64` depends.
hsa_status_t hsa_amd_portable_export_dmabuf(const void* start, size_t bytes, int* file,
                                            uint64_t* offset) {
  constexpr size_t PAGE = 4096;
  bind_default_device();
  // The buffer is the whole allocation, whose mapping starts on a page.
  void* base;
  size_t all;
  if (address_range(&base, &all, const_cast<void*>(start)) != 0 ||
      uintptr_t(start) - uintptr_t(base) + bytes > Guarded::in_pages(all) ||
      export_dma_buf(file, base) != 0) {
    return HSA_STATUS_ERROR_INVALID_ALLOCATION;
  }
  *offset = uintptr_t(start) - uintptr_t(base) / PAGE * PAGE;
  return HSA_STATUS_SUCCESS;
}

// ---- Devices

hipError_t hipInit(unsigned flags) { return call(initialize, flags); }
hipError_t hipGetDeviceCount(int* count) { return call(count_devices, count); }
hipError_t hipGetDevice(int* device) { return call(current_device, device); }
hipError_t hipSetDevice(int device) { return call(set_device, device); }
hipError_t hipDeviceGetName(char* name, int bytes, hipDevice_t device) {
  return call(device_name, name, bytes, device);
}
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t which, int device) {
  return call(get_attribute, value, which, device);
}
hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600* properties, int device) {
  return call(get_properties, properties, device);
}
hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  return call(enable_access_to, peer, flags);
}
hipError_t hipDeviceSynchronize() { return call(synchronize_device); }

// ---- Memory

hipError_t hipMalloc(void** address, size_t bytes) {
  return call(allocate_on_device, address, bytes);
}
hipError_t hipExtMallocWithFlags(void** address, size_t bytes, unsigned flags) {
  return call(allocate_with_flags, address, bytes, flags);
}
hipError_t hipFree(void* address) { return call(free_on_device, address); }
hipError_t hipMemGetAddressRange(hipDeviceptr_t* start, size_t* bytes, hipDeviceptr_t address) {
  return call(address_range, start, bytes, address);
}
hipError_t hipMemGetInfo(size_t* free, size_t* total) { return call(memory_info, free, total); }
hipError_t hipHostMalloc(void** start, size_t bytes, unsigned flags) {
  return call(allocate_pinned, start, bytes, flags);
}
hipError_t hipHostFree(void* start) { return call(free_pinned, start); }
hipError_t hipHostGetDevicePointer(void** address, void* start, unsigned flags) {
  return call(device_address_of, address, start, flags);
}
hipError_t hipHostRegister(void* start, size_t bytes, unsigned flags) {
  // As those versions of HIP do that map registers without this flag.
  if (flags & hipHostRegisterIoMemory) return last_error = hipErrorInvalidValue;
  return call(register_host_memory, start, bytes, flags);
}
hipError_t hipHostUnregister(void* start) { return call(unregister_host_memory, start); }
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind,
                          hipStream_t stream) {
  return call(copy, to, from, bytes, kind, stream);
}
hipError_t hipMemsetAsync(void* to, int value, size_t bytes, hipStream_t stream) {
  return call(fill<uint8_t>, to, value, bytes, stream, false);
}
hipError_t hipPointerGetAttribute(void* value, hipPointer_attribute which, hipDeviceptr_t address) {
  return call(get_pointer_attribute, value, which, address);
}
hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* address) {
  return call(export_memory, handle, address);
}
hipError_t hipIpcOpenMemHandle(void** address, hipIpcMemHandle_t handle, unsigned flags) {
  return call(import_memory, address, __builtin_bit_cast(IpcHandle, handle), flags);
}
hipError_t hipIpcCloseMemHandle(void* address) { return call(close_imported, address); }

// ---- Streams and events

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  return call(create_stream, stream, flags);
}
hipError_t hipStreamDestroy(hipStream_t stream) { return call(finish_stream, stream); }
hipError_t hipStreamQuery(hipStream_t stream) { return call(query_stream, stream); }
hipError_t hipStreamSynchronize(hipStream_t stream) { return call(synchronize_stream, stream); }
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
  return call(wait_for_event, stream, event, flags);
}
hipError_t hipLaunchHostFunc(hipStream_t stream, hipHostFn_t function, void* argument) {
  return call(launch_host_function, stream, function, argument);
}
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  return call(create_event, event, flags);
}
hipError_t hipEventDestroy(hipEvent_t event) { return call(destroy_event, event); }
hipError_t hipEventQuery(hipEvent_t event) { return call(query_event, event); }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  return call(record_event, event, stream);
}
hipError_t hipEventSynchronize(hipEvent_t event) { return call(synchronize_event, event); }

// ---- Captures and graphs

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  return call(begin_capture, stream, mode);
}
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  return call(end_capture, stream, graph);
}
hipError_t hipStreamGetCaptureInfo(hipStream_t stream, hipStreamCaptureStatus* status,
                                   unsigned long long* id) {
  return call(capture_state, stream, status, id);
}
hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus* status,
                                      unsigned long long* id, hipGraph_t* graph,
                                      const hipGraphNode_t** nodes, size_t* count) {
  if (graph) return last_error = hipErrorNotSupported;
  hipError_t error = call(capture_state, stream, status, id);
  return error ? error : call(last_nodes, stream, nodes, count);
}
hipError_t hipStreamUpdateCaptureDependencies(hipStream_t stream, hipGraphNode_t* nodes,
                                              size_t count, unsigned flags) {
  if (flags != hipStreamAddCaptureDependencies) return last_error = hipErrorNotSupported;
  return call(follow_nodes, stream, nodes, count);
}
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
  return call(capture_state, stream, status, nullptr);
}
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  return call(exchange_capture_mode, mode);
}
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t graph,
                                        unsigned long long flags) {
  return call(instantiate_graph, executable, graph, flags);
}
hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) {
  return call(launch_graph, executable, stream);
}
hipError_t hipGraphDestroy(hipGraph_t graph) { return call(destroy_graph, graph); }
hipError_t hipGraphExecDestroy(hipGraphExec_t executable) {
  return call(destroy_executable, executable);
}

// ---- Kernels

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  return call(load_module, module, image);
}
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  return call(get_function, function, module, name);
}
hipError_t hipFuncGetAttribute(int* value, hipFunction_attribute which, hipFunction_t function) {
  return call(get_function_attribute, value, which, function);
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned blocks_y,
                                 unsigned blocks_z, unsigned threads, unsigned threads_y,
                                 unsigned threads_z, unsigned shared_bytes, hipStream_t stream,
                                 void** parameters, void** extra) {
  // HIP counts a grid in threads, with 32 bits.
  if (uint64_t(blocks) * threads > UINT32_MAX) return last_error = hipErrorInvalidConfiguration;
  return call(launch_kernel, function, blocks, blocks_y, blocks_z, threads, threads_y, threads_z,
              shared_bytes, stream, parameters, extra);
}
