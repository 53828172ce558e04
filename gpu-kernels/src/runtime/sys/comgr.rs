//! AMD's code object manager, from `amd_comgr/amd_comgr.h`. It is the compiler behind hipRTC.

use std::ffi::c_char;

table! {
    Comgr -> amd_comgr_status_t;

    handles {}
    integers {}
    structs {}
    flags {}

    enums {
        amd_comgr_status_t { AMD_COMGR_STATUS_SUCCESS = 0 }
    }

    functions {
        amd_comgr_get_isa_count(count: *mut usize);
        amd_comgr_get_isa_name(index: usize, name: *mut *const c_char);
    }
}
