//! HIP, from `hip/hip_runtime_api.h`.

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

table! {
    Hip -> hipError_t;

    handles {
        hipDeviceptr_t, hipEvent_t, hipFunction_t, hipGraph_t, hipGraphExec_t, hipGraphNode_t,
        hipModule_t, hipStream_t
    }

    integers {
        hipDevice_t = c_int;
    }

    // A field whose name starts with an underscore stands for fields that Tenon does not read.
    structs {
        hipDeviceProp_tR0600 { _before: [u64; 145], gcnArchName: [c_char; 256], _after: [u64; 7] }
        hipIpcMemHandle_t { reserved: [c_char; 64] }
    }

    flags {
        hipDeviceMallocUncached = 3,
        hipEventDefault = 0,
        hipEventDisableTiming = 2,
        hipHostMallocPortable = 1,
        hipHostMallocMapped = 2,
        hipHostMallocCoherent = 0x4000_0000,
        hipHostRegisterPortable = 1,
        hipHostRegisterMapped = 2,
        hipHostRegisterIoMemory = 4,
        hipIpcMemLazyEnablePeerAccess = 1,
        hipStreamAddCaptureDependencies = 0,
        hipStreamNonBlocking = 1,
    }

    enums {
        hipError_t {
            hipSuccess = 0,
            hipErrorInvalidValue = 1,
            hipErrorOutOfMemory = 2,
            hipErrorInsufficientDriver = 35,
            hipErrorNoDevice = 100,
            hipErrorInvalidDevice = 101,
            hipErrorNotReady = 600,
            hipErrorIllegalAddress = 700,
            hipErrorPeerAccessAlreadyEnabled = 704,
            hipErrorContextIsDestroyed = 709,
            hipErrorLaunchFailure = 719,
            hipErrorNotSupported = 801,
            hipErrorStreamCaptureUnsupported = 900,
            hipErrorStreamCaptureInvalidated = 901,
            hipErrorStreamCaptureUnjoined = 904,
            hipErrorStreamCaptureIsolation = 905,
            hipErrorStreamCaptureImplicit = 906,
            hipErrorCapturedEvent = 907,
        }
        hipDeviceAttribute_t {
            hipDeviceAttributeComputeCapabilityMajor = 23,
            hipDeviceAttributeComputeCapabilityMinor = 61,
            hipDeviceAttributeMultiprocessorCount = 63,
            hipDeviceAttributePageableMemoryAccessUsesHostPageTables = 66,
            hipDeviceAttributePciBusId = 67,
            hipDeviceAttributePciDeviceId = 68,
            hipDeviceAttributePciDomainID = 69,
            hipDeviceAttributeMaxSharedMemoryPerBlock = 74,
            hipDeviceAttributeWarpSize = 87,
            hipDeviceAttributeWallClockRate = 10017,
        }
        hipFunction_attribute {
            HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0,
            HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1,
        }
        hipMemcpyKind { hipMemcpyDefault = 4 }
        hipPointer_attribute { HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9 }
        hipStreamCaptureMode {
            hipStreamCaptureModeThreadLocal = 1,
            hipStreamCaptureModeRelaxed = 2,
        }
        hipStreamCaptureStatus { hipStreamCaptureStatusNone = 0 }
    }

    functions {
        hipDrvGetErrorName(error: hipError_t, name: *mut *const c_char);
        hipGetLastError();
        hipRuntimeGetVersion(version: *mut c_int);

        hipDeviceEnablePeerAccess(peer: c_int, flags: c_uint);
        hipDeviceGetAttribute(value: *mut c_int, attribute: hipDeviceAttribute_t, device: c_int);
        hipDeviceGetName(name: *mut c_char, len: c_int, device: hipDevice_t);
        hipDeviceSynchronize();
        hipGetDevice(device: *mut c_int);
        hipGetDeviceCount(count: *mut c_int);
        hipGetDevicePropertiesR0600(properties: *mut hipDeviceProp_tR0600, device: c_int);
        hipSetDevice(device: c_int);

        hipMalloc(address: *mut *mut c_void, bytes: usize);
        hipExtMallocWithFlags(address: *mut *mut c_void, bytes: usize, flags: c_uint);
        hipFree(address: *mut c_void);
        hipMemGetAddressRange(base: *mut hipDeviceptr_t, bytes: *mut usize, of: hipDeviceptr_t);
        hipMemGetInfo(free: *mut usize, total: *mut usize);
        hipHostMalloc(start: *mut *mut c_void, bytes: usize, flags: c_uint);
        hipHostFree(start: *mut c_void);
        hipHostGetDevicePointer(address: *mut *mut c_void, start: *mut c_void, flags: c_uint);
        hipHostRegister(start: *mut c_void, bytes: usize, flags: c_uint);
        hipHostUnregister(start: *mut c_void);
        hipMemcpyAsync(
            to: *mut c_void, from: *const c_void, bytes: usize, kind: hipMemcpyKind,
            stream: hipStream_t,
        );
        hipMemsetAsync(to: *mut c_void, value: c_int, bytes: usize, stream: hipStream_t);
        hipPointerGetAttribute(value: *mut c_void, which: hipPointer_attribute, of: hipDeviceptr_t);

        hipIpcCloseMemHandle(address: *mut c_void);
        hipIpcGetMemHandle(handle: *mut hipIpcMemHandle_t, address: *mut c_void);
        hipIpcOpenMemHandle(address: *mut *mut c_void, handle: hipIpcMemHandle_t, flags: c_uint);

        hipStreamCreateWithFlags(stream: *mut hipStream_t, flags: c_uint);
        hipStreamQuery(stream: hipStream_t);
        hipStreamSynchronize(stream: hipStream_t);
        hipStreamWaitEvent(stream: hipStream_t, event: hipEvent_t, flags: c_uint);

        hipEventCreateWithFlags(event: *mut hipEvent_t, flags: c_uint);
        hipEventDestroy(event: hipEvent_t);
        hipEventElapsedTime(milliseconds: *mut f32, start: hipEvent_t, end: hipEvent_t);
        hipEventQuery(event: hipEvent_t);
        hipEventRecord(event: hipEvent_t, stream: hipStream_t);
        hipEventSynchronize(event: hipEvent_t);

        hipStreamBeginCapture(stream: hipStream_t, mode: hipStreamCaptureMode);
        hipStreamEndCapture(stream: hipStream_t, graph: *mut hipGraph_t);
        hipStreamGetCaptureInfo(
            stream: hipStream_t, status: *mut hipStreamCaptureStatus, id: *mut c_ulonglong,
        );
        hipStreamGetCaptureInfo_v2(
            stream: hipStream_t, status: *mut hipStreamCaptureStatus, id: *mut c_ulonglong,
            graph: *mut hipGraph_t, nodes: *mut *const hipGraphNode_t, count: *mut usize,
        );
        hipStreamUpdateCaptureDependencies(
            stream: hipStream_t, nodes: *mut hipGraphNode_t, count: usize, flags: c_uint,
        );
        hipStreamIsCapturing(stream: hipStream_t, status: *mut hipStreamCaptureStatus);
        hipThreadExchangeStreamCaptureMode(mode: *mut hipStreamCaptureMode);
        hipGraphDestroy(graph: hipGraph_t);
        hipGraphExecDestroy(executable: hipGraphExec_t);
        hipGraphInstantiateWithFlags(
            executable: *mut hipGraphExec_t, graph: hipGraph_t, flags: c_ulonglong,
        );
        hipGraphLaunch(executable: hipGraphExec_t, stream: hipStream_t);

        hipModuleGetFunction(function: *mut hipFunction_t, of: hipModule_t, name: *const c_char);
        hipModuleLoadData(module: *mut hipModule_t, image: *const c_void);
        hipFuncGetAttribute(value: *mut c_int, which: hipFunction_attribute, of: hipFunction_t);
        hipModuleLaunchKernel(
            function: hipFunction_t, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
            block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
            stream: hipStream_t, parameters: *mut *mut c_void, extra: *mut *mut c_void,
        );
    }
}
