//! The one layer that knows how CUDA's driver API and HIP differ. The safe wrappers call a
//! [`Driver`], whose methods cost one predictable branch on the vendor and then call its library.
//!
//! Most methods act on the calling thread's current GPU, so callers [bind](crate::Gpu::bind) first.
//! None panics, even if the library is missing or too old to have the function.

#[macro_use]
mod status;

/// Declares methods of [`Driver`] that are one call in either runtime, CUDA's before HIP's. After
/// `->` comes a variable that the call writes and the method returns.
macro_rules! calls {
    ($(
        $(#[$doc:meta])*
        fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $out:ident: $out_type:ty)? {
            $cuda:ident $cuda_arguments:tt,
            $hip:ident $hip_arguments:tt $(,)?
        }
    )*) => {
        #[allow(unused_parens)]
        impl Driver {$(
            $(#[$doc])*
            #[inline]
            pub(crate) unsafe fn $name(self, $($argument: $type),*) -> Result<($($out_type)?)> {
                // SAFETY: each result is made of numbers and pointers, for which zero is valid.
                // The caller keeps to the rules of the two functions.
                unsafe {
                    $(let mut $out: $out_type = std::mem::zeroed();)?
                    match self.0 {
                        Vendor::Nvidia => cuda!($cuda $cuda_arguments),
                        Vendor::Amd => hip!($hip $hip_arguments),
                    }
                    .map(|()| ($($out)?))
                }
            }
        )*}
    };
}

mod background;
mod choice;
mod devices;
mod events;
mod kernels;
mod memory;
mod streams;

pub(crate) use self::background::Background;
pub(crate) use self::devices::{Attribute, Context, Description};
pub(crate) use self::events::RawEvent;
pub(crate) use self::kernels::Function;
pub use self::kernels::Launch;
pub(crate) use self::streams::{CaptureMode, PER_THREAD};
use crate::Vendor;

/// A stream, event, graph or module of either runtime.
pub(crate) type Handle = *mut std::ffi::c_void;

/// The runtime of one vendor.
///
/// # Safety
/// For each `unsafe` method, the handles must be live ones of this runtime, and the addresses must
/// be of the kind that the method names.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Driver(pub(crate) Vendor);
