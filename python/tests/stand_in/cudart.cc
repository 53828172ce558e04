// As much of CUDA's runtime as PyTorch needs for memory, streams, events and graphs, in terms of
// the driver. NVIDIA's own does not start on the stand-in driver, so tests preload this over it.
//
// The runtime and the driver share their handles, flags and error codes. PyTorch's kernels are not
// here: a launch fails, and `torch_kernels.py` computes them on the CPU instead.

#include <cstdint>
#include <cstring>

using Handle = void*;

extern "C" {
int cuInit(unsigned);
int cuGetErrorName(int, const char**);
int cuDeviceGetCount(int*);
int cuDeviceGetName(char*, int, int);
int cuDeviceGetAttribute(int*, int, int);
int cuDeviceTotalMem_v2(size_t*, int);
int cuDevicePrimaryCtxRetain(Handle*, int);
int cuCtxSetCurrent(Handle);
int cuCtxGetDevice(int*);
int cuEventCreate(Handle*, unsigned);
int cuMemcpyAsync(void*, const void*, size_t, Handle);
int cuStreamGetCaptureInfo_v2(Handle, int*, uint64_t*, Handle*, void*, size_t*);
}

constexpr int NOT_READY = 600, NOT_SUPPORTED = 801;

static thread_local int last_error;

static int note(int error) {
  if (error && error != NOT_READY) last_error = error;
  return error;
}

static int use_device(int device) {
  Handle context;
  int error = cuInit(0);
  if (!error) error = cuDevicePrimaryCtxRetain(&context, device);
  return error ? error : cuCtxSetCurrent(context);
}

// The thread's device, which is the first until it has chosen one.
static int current_device() {
  int device = 0;
  if (cuCtxGetDevice(&device)) use_device(0);
  return device;
}

// The parameters of these functions are all integers or pointers, and so lie in the same registers
// whatever their types are.
#define SAME(runtime, driver)                                       \
  int driver(intptr_t, intptr_t, intptr_t, intptr_t);               \
  int runtime(intptr_t a, intptr_t b, intptr_t c, intptr_t d) {     \
    current_device();                                               \
    return note(driver(a, b, c, d));                                \
  }

extern "C" {

SAME(cudaDeviceSynchronize, cuCtxSynchronize)
SAME(cudaDriverGetVersion, cuDriverGetVersion)
SAME(cudaEventDestroy, cuEventDestroy_v2)
SAME(cudaEventQuery, cuEventQuery)
SAME(cudaEventRecord, cuEventRecord)
SAME(cudaEventRecordWithFlags, cuEventRecordWithFlags)
SAME(cudaEventSynchronize, cuEventSynchronize)
SAME(cudaFree, cuMemFree_v2)
SAME(cudaFreeHost, cuMemFreeHost)
SAME(cudaGraphDestroy, cuGraphDestroy)
SAME(cudaGraphExecDestroy, cuGraphExecDestroy)
SAME(cudaGraphInstantiateWithFlags, cuGraphInstantiateWithFlags)
SAME(cudaGraphLaunch, cuGraphLaunch)
SAME(cudaHostAlloc, cuMemHostAlloc)
SAME(cudaMalloc, cuMemAlloc_v2)
SAME(cudaMemGetInfo, cuMemGetInfo_v2)
SAME(cudaMemsetAsync, cuMemsetD8Async)
SAME(cudaStreamBeginCapture, cuStreamBeginCapture_v2)
SAME(cudaStreamCreateWithPriority, cuStreamCreateWithPriority)
SAME(cudaStreamEndCapture, cuStreamEndCapture)
SAME(cudaStreamIsCapturing, cuStreamIsCapturing)
SAME(cudaStreamQuery, cuStreamQuery)
SAME(cudaStreamSynchronize, cuStreamSynchronize)
SAME(cudaStreamWaitEvent, cuStreamWaitEvent)
SAME(cudaThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode)

int cudaPeekAtLastError() { return last_error; }

int cudaGetLastError() {
  int error = last_error;
  last_error = 0;
  return error;
}

const char* cudaGetErrorName(int error) {
  const char* name;
  return cuGetErrorName(error, &name) ? "an unknown error" : name;
}

const char* cudaGetErrorString(int error) { return cudaGetErrorName(error); }

int cudaGetDeviceCount(int* count) {
  cuInit(0);
  return note(cuDeviceGetCount(count));
}

int cudaSetDevice(int device) { return note(use_device(device)); }

int cudaGetDevice(int* device) {
  *device = current_device();
  return 0;
}

// The start of CUDA 13's `cudaDeviceProp`.
struct Properties {
  char name[256], identifiers[32];
  size_t memory;
  char limits[64];
  int major, minor;
  size_t alignments[2];
  int multiprocessors;
};

int cudaGetDeviceProperties(Properties* properties, int device) {
  *properties = {};
  cuDeviceGetName(properties->name, sizeof properties->name, device);
  cuDeviceGetAttribute(&properties->major, 75, device);
  cuDeviceGetAttribute(&properties->minor, 76, device);
  cuDeviceGetAttribute(&properties->multiprocessors, 16, device);
  return note(cuDeviceTotalMem_v2(&properties->memory, device));
}

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return 0;
}

int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, Handle stream) {
  current_device();
  return note(cuMemcpyAsync(to, from, bytes, stream));
}

int cudaStreamGetCaptureInfo(Handle stream, int* status, uint64_t* id, Handle* graph, void*, void*,
                             size_t*) {
  current_device();
  if (graph) *graph = nullptr;
  return note(cuStreamGetCaptureInfo_v2(stream, status, id, nullptr, nullptr, nullptr));
}

// DDP times its steps, and the stand-in has no clock. It is given events that take no time.
int cudaEventCreateWithFlags(Handle* event, unsigned flags) {
  constexpr unsigned DISABLE_TIMING = 2;
  current_device();
  return note(cuEventCreate(event, flags | DISABLE_TIMING));
}

int cudaEventElapsedTime(float* milliseconds, Handle, Handle) {
  *milliseconds = 0;
  return 0;
}

// PyTorch asks only so that it can warn of an empty graph.
int cudaGraphGetNodes(Handle, Handle*, size_t* count) {
  *count = 1;
  return 0;
}

int __cudaLaunchKernel() { return note(NOT_SUPPORTED); }
int cudaLaunchKernel() { return note(NOT_SUPPORTED); }

}  // extern "C"
