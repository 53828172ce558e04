//! libibverbs, loaded on first use so that one binary also starts on a host without it.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io;
use std::sync::{Arc, OnceLock};

use tenon_transport_core::{Error, ErrorKind, Result};

use super::Context;
use crate::sys::*;

const FILE: &str = "libibverbs.so.1";

macro_rules! symbols {
    (
        required { $($name:ident: fn($($argument:ty),*) $(-> $result:ty)?;)* }
        optional { $($newer:ident: fn($($newer_argument:ty),*) -> $newer_result:ty;)* }
    ) => {
        #[derive(Debug)]
        pub(super) struct Symbols {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_argument),*) -> $newer_result>,)*
        }

        impl Symbols {
            /// A look-up by bare name finds a symbol's default version, which is the one that the
            /// header declares, and never the `IBVERBS_1.0` one that is kept for old binaries.
            fn find(library: &'static libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the types are those of the header, and the library is never unloaded.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        $($newer: library.get(stringify!($newer).as_bytes()).ok().map(|f| *f),)*
                    })
                }
            }
        }
    };
}

symbols! {
    required {
        ibv_fork_init: fn() -> c_int;
        ibv_get_device_list: fn(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list: fn(*mut *mut ibv_device);
        ibv_get_device_name: fn(*mut ibv_device) -> *const c_char;
        ibv_open_device: fn(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device: fn(*mut ibv_context) -> c_int;
        ibv_query_device: fn(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port: fn(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        ibv_query_gid: fn(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        ibv_query_pkey: fn(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        ibv_get_async_event: fn(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event: fn(*mut ibv_async_event);
        ibv_alloc_pd: fn(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd: fn(*mut ibv_pd) -> c_int;
        ibv_reg_mr: fn(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
        ibv_dereg_mr: fn(*mut ibv_mr) -> c_int;
        ibv_create_comp_channel: fn(*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel: fn(*mut ibv_comp_channel) -> c_int;
        ibv_create_cq:
            fn(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_destroy_cq: fn(*mut ibv_cq) -> c_int;
        ibv_get_cq_event: fn(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events: fn(*mut ibv_cq, c_uint);
        ibv_create_qp: fn(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp: fn(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        ibv_destroy_qp: fn(*mut ibv_qp) -> c_int;
        ibv_create_ah: fn(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        ibv_destroy_ah: fn(*mut ibv_ah) -> c_int;
        ibv_wc_status_str: fn(c_uint) -> *const c_char;
    }
    optional {
        ibv_is_fork_initialized: fn() -> c_uint;
        ibv_reg_mr_iova2: fn(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        ibv_reg_dmabuf_mr: fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
    }
}

/// The loaded library.
#[derive(Debug)]
pub struct Library {
    pub(super) symbols: Symbols,
    /// Whether libibverbs marks registered pages `MADV_DONTFORK`, so that a forked child lacks
    /// them.
    pub(super) uses_dontfork: bool,
}

impl Library {
    /// Loads the library on the first call. It is never unloaded, since its providers do not allow
    /// that.
    ///
    /// # Errors
    /// [`ErrorKind::Unavailable`] if the library is missing, or lacks a call that is needed.
    pub fn load() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Library>> = OnceLock::new();
        LOADED.get_or_init(|| Self::from_file(FILE)).as_ref().map_err(Error::clone)
    }

    fn from_file(file: &str) -> Result<Self> {
        // SAFETY: the initialisers of libibverbs ask nothing of the program that loads it.
        let library = unsafe { libloading::Library::new(file) };
        let symbols = library.and_then(|library| Symbols::find(Box::leak(Box::new(library))));
        let symbols = symbols.map_err(|error| {
            // The source of the error is what the dynamic loader said.
            let error = std::error::Error::source(&error).unwrap_or(&error);
            let message = format!(
                "cannot load {FILE} ({error}); install rdma-core (on Debian and Ubuntu, the \
                 packages libibverbs1 and ibverbs-providers)"
            );
            Error::new(ErrorKind::Unavailable, message)
        })?;
        Ok(Self { uses_dontfork: protect_from_forks(&symbols), symbols })
    }

    /// Opens the card `name`. `None` if the library lists no such card, which
    /// [`Host::why_unlisted`](crate::discovery::Host::why_unlisted) can explain.
    ///
    /// # Errors
    /// [`ErrorKind::Unavailable`] if the card is listed and cannot be opened.
    pub fn open(&'static self, name: &str) -> Result<Option<Arc<Context>>> {
        let opened = self.with_devices(|devices| {
            let device = devices.iter().find(|&&device| self.name(device) == name);
            // SAFETY: the device is in a list that has not been freed.
            device.map(|&device| unsafe { Context::open(self, device, name) })
        });
        opened.transpose().map_err(|error: io::Error| {
            let message = format!(
                "cannot open {name}: {error}; check that this user may read and write \
                 /dev/infiniband/uverbs*, and run `tenon doctor`"
            );
            Error::new(ErrorKind::Unavailable, message)
        })
    }

    /// The status of a completion, in words.
    pub fn describe_status(&self, status: c_uint) -> String {
        // SAFETY: the call returns a static string for any value.
        unsafe { CStr::from_ptr((self.symbols.ibv_wc_status_str)(status)) }.to_string_lossy().into()
    }

    fn with_devices<R>(&self, look: impl FnOnce(&[*mut ibv_device]) -> R) -> R {
        let mut count = 0;
        // SAFETY: a list that is not null has `count` entries, and is freed after its last use.
        unsafe {
            let list = (self.symbols.ibv_get_device_list)(&mut count);
            if list.is_null() {
                return look(&[]);
            }
            let result = look(std::slice::from_raw_parts(list, count as usize));
            (self.symbols.ibv_free_device_list)(list);
            result
        }
    }

    fn name(&self, device: *mut ibv_device) -> String {
        // SAFETY: callers pass an entry of a live list, whose name is a C string.
        let name = unsafe { CStr::from_ptr((self.symbols.ibv_get_device_name)(device)) };
        name.to_string_lossy().into()
    }
}

/// Makes sure that the parent keeps its pinned pages after a fork, and returns whether they have to
/// be left out of the child for that.
///
/// Since Linux 5.12 the child is given copies at once. On older kernels, copy-on-write moves the
/// parent to a new page at its next store, and leaves the card with the old one. libibverbs
/// prevents that with `MADV_DONTFORK`, which makes a child fault on those pages, so it is used only
/// where it is needed.
fn protect_from_forks(symbols: &Symbols) -> bool {
    // SAFETY: neither call takes an argument or has a precondition.
    unsafe {
        if symbols.ibv_is_fork_initialized.is_some_and(|status| status() == IBV_FORK_UNNEEDED) {
            return false;
        }
        if (symbols.ibv_fork_init)() == 0 {
            return true;
        }
    }
    tracing::warn!("a fork may corrupt RDMA transfers; set RDMAV_FORK_SAFE=1, or use Linux 5.12");
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_named_with_its_package() {
        let error = Library::from_file("/nonexistent/library.so").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains("cannot load libibverbs.so.1"), "{error}");
        assert!(error.to_string().contains("/nonexistent/library.so"), "{error}");
        assert!(error.to_string().contains("install rdma-core"), "{error}");
    }
}
