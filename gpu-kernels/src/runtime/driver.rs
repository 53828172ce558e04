//! Macros that call the CUDA driver and turn its status into a Tenon error. They never panic, even
//! if the driver is missing or too old to have the function.

use tenon_transport_core::{Error, ErrorKind, Result};

use super::sys::cuda::*;

/// Calls a function of [`sys::cuda`](super::sys::cuda), or fails if the driver lacks it.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        status!($function($($argument),*))
            .and_then(|status| $crate::runtime::driver::check(stringify!($function), status))
    };
}

/// Like `call!`, but leaves the driver's answer to the caller.
macro_rules! status {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::runtime::sys::cuda::$function($($argument),*)
    };
}

#[inline]
pub(crate) fn check(function: &str, status: CUresult) -> Result<()> {
    if status == CUDA_SUCCESS { Ok(()) } else { Err(failure(function, status)) }
}

#[cold]
fn failure(function: &str, status: CUresult) -> Error {
    let (kind, remedy) = match status {
        CUDA_ERROR_NO_DEVICE | CUDA_ERROR_STUB_LIBRARY => {
            (ErrorKind::Unavailable, "there is no GPU; check CUDA_VISIBLE_DEVICES and `nvidia-smi`")
        }
        CUDA_ERROR_OUT_OF_MEMORY => {
            (ErrorKind::InvalidArgument, "the GPU is out of memory; free some, or ask for less")
        }
        CUDA_ERROR_NOT_INITIALIZED => {
            (ErrorKind::Unavailable, "a forked child cannot use CUDA; fork before opening a GPU")
        }
        CUDA_ERROR_ILLEGAL_ADDRESS | CUDA_ERROR_MISALIGNED_ADDRESS | CUDA_ERROR_LAUNCH_FAILED => {
            (ErrorKind::Transport, "a kernel has crashed; find it with compute-sanitizer")
        }
        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED | CUDA_ERROR_CAPTURED_EVENT => (
            ErrorKind::InvalidArgument,
            "this cannot be done during the capture of a CUDA graph; do it before or after",
        ),
        CUDA_ERROR_STREAM_CAPTURE_INVALIDATED => (
            ErrorKind::InvalidArgument,
            "an earlier call has spoiled the capture; look for one that allocates or waits",
        ),
        CUDA_ERROR_STREAM_CAPTURE_UNJOINED | CUDA_ERROR_STREAM_CAPTURE_ISOLATION => (
            ErrorKind::InvalidArgument,
            "another stream must join a capture, and leave it, by events recorded within it",
        ),
        CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => (
            ErrorKind::InvalidArgument,
            "the legacy default stream would wait for a stream that is being captured; use that one",
        ),
        _ => (ErrorKind::Transport, "run `tenon doctor`"),
    };
    // Ask the driver for the error's name, since the table lists only a few.
    let mut name = std::ptr::null();
    // SAFETY: the driver writes a pointer to a string that it keeps for good, or leaves it null.
    let name = unsafe {
        let _ = status!(cuGetErrorName(status, &mut name));
        if name.is_null() { c"an unknown error" } else { std::ffi::CStr::from_ptr(name) }
    };
    Error::new(kind, format!("{function} failed with {}: {remedy}", name.to_string_lossy()))
}
