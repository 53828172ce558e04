//! Compiles only if the tables in `gpu-kernels/src/runtime/sys` agree with cudarc's bindings, which
//! are generated from NVIDIA's headers. The tables are copied beside this file.

#![allow(non_camel_case_types)]

/// Reads a table as Tenon's own `table!` does, but takes its names to mean cudarc's items.
macro_rules! table {
    (
        $library:ident -> $status:ident;
        handles { $($handle:ident),* }
        integers { $($alias:ident = $integer:ty;)* }
        structs { $($structure:ident { $field:ident: $field_type:ty })* }
        flags { $($flag:ident = $bits:literal,)* }
        enums { $($enum:ident { $($variant:ident = $value:literal),* $(,)? })* }
        functions { $($function:ident($($argument:ident: $type:ty),* $(,)?);)* }
    ) => {
        use super::$library::*;

        const _: () = {
            $(let _: $handle = std::ptr::null_mut();)*
            $(let _: $alias = 0 as $integer;)*
            $(let _ = |$field: $field_type| $structure { $field };)*
            $(assert!($flag == $bits);)*
            $(
                assert!(size_of::<$enum>() == size_of::<i32>());
                $(assert!($enum::$variant as i32 == $value);)*
            )*
            $(let _: unsafe fn($($type),*) -> $status = $function;)*
        };
    };
}

use cudarc::cublas::sys as Cublas;
use cudarc::driver::sys as Driver;
use cudarc::nvrtc::sys as Nvrtc;

#[path = "cublas.rs"]
mod cublas;
#[path = "cuda.rs"]
mod cuda;
#[path = "nvrtc.rs"]
mod nvrtc;
