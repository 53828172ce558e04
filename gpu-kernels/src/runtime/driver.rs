//! Macros that call the CUDA driver and turn its status into a Tenon error. They never panic, even
//! if the driver is missing or too old to have the function.

use cudarc::driver::sys::CUresult::{self, *};
use tenon_transport_core::{Error, ErrorKind, Result};

/// Calls a function of `cudarc::driver::sys`, or fails if the driver lacks it.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        status!($function($($argument),*))
            .and_then(|status| $crate::runtime::driver::check(stringify!($function), status))
    };
}

/// Like `call!`, but leaves the driver's answer to the caller.
macro_rules! status {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        static PRESENT: std::sync::OnceLock<tenon_transport_core::Result<()>> =
            std::sync::OnceLock::new();
        match PRESENT.get_or_init(|| $crate::runtime::Library::Driver.require(stringify!($function))) {
            Ok(()) => Ok(cudarc::driver::sys::$function($($argument),*)),
            Err(error) => Err(error.clone()),
        }
    }};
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
        _ => (ErrorKind::Transport, "run `tenon doctor`"),
    };
    // Ask the driver for the error's name, since a newer driver may return a code that cudarc does
    // not know.
    let mut name = std::ptr::null();
    // SAFETY: the driver writes a pointer to a string that it keeps for good, or leaves it null.
    let name = unsafe {
        let _ = status!(cuGetErrorName(status, &mut name));
        if name.is_null() { c"an unknown error" } else { std::ffi::CStr::from_ptr(name) }
    };
    Error::new(kind, format!("{function} failed with {}: {remedy}", name.to_string_lossy()))
}
