//! Macros that call a function of CUDA or HIP, and turn its status into a Tenon error.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use tenon_transport_core::{Error, ErrorKind, Result, net};

use crate::runtime::sys::cuda::*;
use crate::runtime::sys::hip::*;

/// Calls a function of [`sys::cuda`](crate::runtime::sys::cuda). With `except`, that status is no
/// error, and the result says whether the call succeeded.
macro_rules! cuda {
    ($function:ident $arguments:tt) => {
        cuda!($function $arguments except CUDA_SUCCESS).map(drop)
    };
    ($function:ident $arguments:tt except $expected:ident) => {
        match $function $arguments {
            Ok(CUDA_SUCCESS) => Ok(true),
            Ok(status) if status == $expected => Ok(false),
            Ok(status) => Err(super::status::cuda_failure(stringify!($function), status)),
            Err(missing) => Err(missing),
        }
    };
}

/// Like `cuda!`, for a function of [`sys::hip`](crate::runtime::sys::hip).
macro_rules! hip {
    ($function:ident $arguments:tt) => {
        hip!($function $arguments except hipSuccess).map(drop)
    };
    ($function:ident $arguments:tt except $expected:ident) => {
        match super::status::refuse_forked_child().and_then(|()| $function $arguments) {
            Ok(status) if status == hipSuccess => Ok(true),
            Ok(status) => super::status::hip_failure(stringify!($function), status, $expected),
            Err(error) => Err(error),
        }
    };
}

/// A failure that both runtimes report, for which Tenon knows a remedy.
#[derive(Clone, Copy)]
enum Cause {
    OutOfMemory,
    NotCapturable,
    SpoiledCapture,
    UnjoinedCapture,
    LegacyStream,
    Other,
}

impl Cause {
    fn explained(self) -> (ErrorKind, &'static str) {
        let remedy = match self {
            Self::OutOfMemory => "the GPU is out of memory; free some, or ask for less",
            Self::NotCapturable => {
                "this cannot be done during the capture of a graph; do it before or after"
            }
            Self::SpoiledCapture => {
                "an earlier call has spoiled the capture; look for one that allocates or waits"
            }
            Self::UnjoinedCapture => {
                "another stream must join a capture, and leave it, by events recorded within it"
            }
            Self::LegacyStream => {
                "the legacy default stream would wait for a stream that is being captured; use that one"
            }
            Self::Other => return (ErrorKind::Transport, "run `tenon doctor`"),
        };
        (ErrorKind::InvalidArgument, remedy)
    }
}

#[cold]
pub(super) fn cuda_failure(function: &str, status: CUresult) -> Error {
    let explanation = match status {
        CUDA_ERROR_NO_DEVICE | CUDA_ERROR_STUB_LIBRARY => {
            (ErrorKind::Unavailable, "there is no GPU; check CUDA_VISIBLE_DEVICES and `nvidia-smi`")
        }
        CUDA_ERROR_NOT_INITIALIZED => {
            (ErrorKind::Unavailable, "a forked child cannot use CUDA; fork before opening a GPU")
        }
        CUDA_ERROR_ILLEGAL_ADDRESS | CUDA_ERROR_MISALIGNED_ADDRESS | CUDA_ERROR_LAUNCH_FAILED => {
            (ErrorKind::Transport, "a kernel has crashed; find it with compute-sanitizer")
        }
        CUDA_ERROR_OUT_OF_MEMORY => Cause::OutOfMemory.explained(),
        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED | CUDA_ERROR_CAPTURED_EVENT => {
            Cause::NotCapturable.explained()
        }
        CUDA_ERROR_STREAM_CAPTURE_INVALIDATED => Cause::SpoiledCapture.explained(),
        CUDA_ERROR_STREAM_CAPTURE_UNJOINED | CUDA_ERROR_STREAM_CAPTURE_ISOLATION => {
            Cause::UnjoinedCapture.explained()
        }
        CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => Cause::LegacyStream.explained(),
        _ => Cause::Other.explained(),
    };
    // SAFETY: the driver writes a pointer to a string that it keeps for good, or leaves it null.
    unsafe { failure(function, explanation, |name| drop(cuGetErrorName(status, name))) }
}

/// Handles a `status` other than success, which is no error if it is the `expected` one.
#[cold]
pub(super) fn hip_failure(
    function: &str,
    status: hipError_t,
    expected: hipError_t,
) -> Result<bool> {
    // HIP also keeps the status as this thread's last error. PyTorch checks that after each of its
    // own launches, and would report Tenon's failure as its kernel's. Reading it clears it.
    // SAFETY: it takes no argument.
    let _ = unsafe { hipGetLastError() };
    if status == expected {
        return Ok(false);
    }
    let explanation = match status {
        self::hipErrorNoDevice | self::hipErrorInsufficientDriver => {
            (ErrorKind::Unavailable, NO_AMD_GPU)
        }
        self::hipErrorIllegalAddress | self::hipErrorLaunchFailure => {
            (ErrorKind::Transport, "a kernel has crashed; find it with rocgdb")
        }
        self::hipErrorOutOfMemory => Cause::OutOfMemory.explained(),
        self::hipErrorStreamCaptureUnsupported | self::hipErrorCapturedEvent => {
            Cause::NotCapturable.explained()
        }
        self::hipErrorStreamCaptureInvalidated => Cause::SpoiledCapture.explained(),
        self::hipErrorStreamCaptureUnjoined | self::hipErrorStreamCaptureIsolation => {
            Cause::UnjoinedCapture.explained()
        }
        self::hipErrorStreamCaptureImplicit => Cause::LegacyStream.explained(),
        _ => Cause::Other.explained(),
    };
    // SAFETY: as in `cuda_failure`.
    Err(unsafe { failure(function, explanation, |name| drop(hipDrvGetErrorName(status, name))) })
}

pub(super) const NO_AMD_GPU: &str = "there is no GPU; check HIP_VISIBLE_DEVICES, \
    ROCR_VISIBLE_DEVICES and `rocminfo`, and that this user or container may open /dev/kfd and /dev/dri";

/// The error for a failed `function`. The runtime names the status, since the tables list only a few.
///
/// # Safety
/// `get_name` must leave its argument null, or point it at a C string that is never freed.
unsafe fn failure(
    function: &str,
    (kind, remedy): (ErrorKind, &str),
    get_name: impl FnOnce(&mut *const c_char),
) -> Error {
    let mut name = std::ptr::null();
    get_name(&mut name);
    // SAFETY: the caller's promise.
    let name = if name.is_null() { c"an unknown error" } else { unsafe { CStr::from_ptr(name) } };
    Error::new(kind, format!("{function} failed with {}: {remedy}", name.to_string_lossy()))
}

/// Fails in a child that was forked after Tenon's first call of HIP. CUDA refuses such a child
/// itself, but HIP would wait for threads and queues that only the parent has.
#[inline]
pub(super) fn refuse_forked_child() -> Result<()> {
    static FORKS_AT_FIRST_CALL: OnceLock<u64> = OnceLock::new();
    if *FORKS_AT_FIRST_CALL.get_or_init(net::forks) == net::forks() {
        return Ok(());
    }
    let message = "a forked child cannot use HIP; fork before opening a GPU";
    Err(Error::new(ErrorKind::Unavailable, message))
}
