//! The HSA runtime, from `hsa/hsa_ext_amd.h`. HIP is built on it, so its symbols are found through
//! HIP's library.

use std::ffi::{c_int, c_void};

table! {
    Hip -> hsa_status_t;

    handles {}
    integers {}
    structs {}
    flags {}

    enums {
        hsa_status_t { HSA_STATUS_SUCCESS = 0 }
    }

    functions {
        hsa_amd_portable_export_dmabuf(
            address: *const c_void, bytes: usize, descriptor: *mut c_int, offset: *mut u64,
        );
    }
}
