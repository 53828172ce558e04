//! What the providers share: loading a vendor's library, and reading what it returns.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use libloading::Library;
use tenon_transport_core::{Error, ErrorKind, Result};
use tenon_verbs::ParentDomain;

use super::Location;

/// Declares a struct of a vendor library's functions, and `load`, which on its first call finds
/// them in the first of the files that has them all.
macro_rules! library {
    (
        $provider:ident in $files:expr, from $source:literal;
        $($name:ident: fn($($argument:ty),*) -> $result:ty;)*
    ) => {
        struct $provider {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        static LOADED: std::sync::OnceLock<Result<$provider, String>> = std::sync::OnceLock::new();

        pub(super) fn load() -> Result<&'static dyn Provider, String> {
            let find = |library| {
                // SAFETY: the types are those of the vendor's header.
                unsafe { Ok($provider { $($name: vendor::symbol(library, stringify!($name))?,)* }) }
            };
            match LOADED.get_or_init(|| vendor::search(&$files, $source, find)) {
                Ok(provider) => Ok(provider),
                Err(cause) => Err(cause.clone()),
            }
        }
    };
}
pub(super) use library;

/// The headers for kernels, with one vendor's in the place of `rma.cuh`.
macro_rules! headers {
    ($file:literal) => {
        &[
            ("rma.cuh", include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $file))),
            ("queue.cuh", include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/queue.cuh"))),
        ]
    };
}
pub(super) use headers;

/// Tries `find` on each of `files` that loads. None is unloaded, since a provider of libibverbs
/// registers itself when it is loaded.
pub(super) fn search<T>(
    files: &[&str],
    source: &str,
    find: impl Fn(&'static Library) -> Result<T, &'static str>,
) -> Result<T, String> {
    let (mut lacking, mut unloadable) = (None, None);
    for file in files {
        // SAFETY: the initialisers of a provider ask nothing of the program that loads it.
        match unsafe { Library::new(*file) }.map(|library| find(Box::leak(Box::new(library)))) {
            Ok(Ok(found)) => return Ok(found),
            Ok(Err(symbol)) => _ = lacking.get_or_insert(format!("{file} has no {symbol}")),
            Err(error) => {
                // The source of the error is what the dynamic loader said.
                let error = std::error::Error::source(&error).unwrap_or(&error);
                unloadable.get_or_insert(format!("cannot load {file} ({error})"));
            }
        }
    }
    Err(format!("{}, and direct mode needs {source}", lacking.or(unloadable).unwrap_or_default()))
}

/// # Safety
/// `F` must be the type of the function `name`.
pub(super) unsafe fn symbol<F: Copy>(
    library: &'static Library,
    name: &'static str,
) -> Result<F, &'static str> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    unsafe { library.get(name.as_bytes()) }.map(|found| *found).map_err(|_| name)
}

/// Converts the status that the vendor's function `name` returned.
pub(super) fn check(name: &str, code: c_int) -> Result<()> {
    tenon_verbs::check(code).map_err(|error| unsupported(format!("{name} failed: {error}")))
}

/// The error for a card, library or GPU that cannot do what direct mode needs.
pub(super) fn unsupported(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, cause)
}

/// The location of the ring of `len` bytes at `start`. Fails unless the vendor's library took it
/// from the allocator of `parent`.
pub(super) fn ring(parent: &ParentDomain, start: *mut c_void, len: usize) -> Result<Location> {
    // Kernels store 16 bytes at a time to a ring, and 8 to a doorbell record.
    let aligned = start.addr().is_multiple_of(len.clamp(8, 16));
    let pages = parent.pages_of(start, len).filter(|_| aligned);
    let pages =
        pages.ok_or_else(|| unsupported("its library did not put a ring where it was told"))?;
    let offset = start.addr() - pages.as_ptr().addr();
    Ok(Location::Host(pages, offset))
}

/// The location of the doorbell register at `address`.
pub(super) fn register(address: *mut u64) -> Result<Location> {
    let address = NonNull::new(address).filter(|address| address.is_aligned());
    address.map(|at| Location::Register(at.cast())).ok_or_else(|| unsupported("it has no doorbell"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lookup(files: &[&str], name: &'static str) -> Result<unsafe extern "C" fn(), String> {
        // SAFETY: the function is not called.
        search(files, "a library", |library| unsafe { symbol(library, name) })
    }

    #[test]
    fn a_missing_library_or_symbol_is_named() {
        let files = ["libabsent.so", "libc.so.6"];
        assert!(lookup(&files, "getpid").is_ok());
        let error = lookup(&files, "absent").unwrap_err();
        assert_eq!(error, "libc.so.6 has no absent, and direct mode needs a library");
        let error = lookup(&files[..1], "getpid").unwrap_err();
        assert!(error.starts_with("cannot load libabsent.so (libabsent.so: "), "{error}");
    }
}
