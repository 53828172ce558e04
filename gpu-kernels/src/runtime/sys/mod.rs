//! The parts of NVIDIA's and AMD's C interfaces that Tenon uses, under their own names.
//!
//! Tenon has its own tables because a shared crate of bindings, such as cudarc, is configured by
//! Cargo features. Those are merged across a whole program, so another dependency would decide
//! whether Tenon links to CUDA, and for which version. The libraries of CUDA 12 and 13 both export
//! every function here, as do those of ROCm 6 and 7. Each is looked up when it is first called.
//!
//! To use another function or constant, add a line to its library's table.
//! `cargo xtask install-check` compares NVIDIA's with cudarc's generated bindings, and
//! `tests/declarations.rs` compares AMD's with ROCm's headers and libraries.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals, clippy::too_many_arguments)]
// The tables list a type's related constants together, whether or not all are used.
#![allow(dead_code)]

/// Declares a library's types, constants and functions. Each function returns the library's
/// `$status`, or fails with `Unavailable` if the library or its symbol is missing.
macro_rules! table {
    (
        $library:ident -> $status:ident;
        handles { $($handle:ident),* }
        integers { $($alias:ident = $integer:ty;)* }
        structs { $($structure:ident { $($field:ident: $field_type:ty),* })* }
        flags { $($flag:ident = $bits:literal,)* }
        enums { $($enum:ident { $($variant:ident = $value:literal),* $(,)? })* }
        functions { $($function:ident($($argument:ident: $type:ty),* $(,)?);)* }
    ) => {
        $(pub(crate) type $handle = *mut std::ffi::c_void;)*
        $(pub(crate) type $alias = $integer;)*
        $(
            #[repr(C)]
            pub(crate) struct $structure { $(pub(crate) $field: $field_type),* }
        )*
        $(pub(crate) const $flag: u32 = $bits;)*
        $(
            // Not a Rust enum, since a newer library may return a value that is not listed.
            #[derive(Clone, Copy, PartialEq, Eq)]
            #[repr(transparent)]
            pub(crate) struct $enum(pub(crate) i32);
            $(pub(crate) const $variant: $enum = $enum($value);)*

            impl std::fmt::Debug for $enum {
                fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    match *self {
                        $($variant => f.write_str(stringify!($variant)),)*
                        Self(other) => write!(f, "{}({other})", stringify!($enum)),
                    }
                }
            }
        )*
        $(
            #[inline]
            pub(crate) unsafe fn $function(
                $($argument: $type),*
            ) -> tenon_transport_core::Result<$status> {
                use $crate::runtime::libraries::{Library, Symbol};
                type Function = unsafe extern "C" fn($($type),*) -> $status;
                static SYMBOL: Symbol = Symbol::new(Library::$library, stringify!($function));
                let address = SYMBOL.address()?;
                // SAFETY: the table has the function's signature, and the library is never
                // unloaded. The caller keeps to the function's own rules.
                Ok(unsafe { std::mem::transmute::<*mut _, Function>(address)($($argument),*) })
            }
        )*
    };
}

pub(crate) mod comgr;
pub(crate) mod cublas;
pub(crate) mod cuda;
pub(crate) mod hip;
pub(crate) mod hiprtc;
pub(crate) mod hsa;
pub(crate) mod nvrtc;
