//! NVRTC, from `nvrtc.h`.

use std::ffi::{c_char, c_int};

table! {
    Nvrtc -> nvrtcResult;

    handles { nvrtcProgram }
    integers {}
    structs {}
    flags {}

    enums {
        nvrtcResult { NVRTC_SUCCESS = 0 }
    }

    functions {
        nvrtcVersion(major: *mut c_int, minor: *mut c_int);
        nvrtcCreateProgram(
            program: *mut nvrtcProgram, text: *const c_char, name: *const c_char, headers: c_int,
            header_texts: *const *const c_char, header_names: *const *const c_char,
        );
        nvrtcDestroyProgram(program: *mut nvrtcProgram);
        nvrtcCompileProgram(program: nvrtcProgram, count: c_int, options: *const *const c_char);
        nvrtcGetCUBIN(program: nvrtcProgram, cubin: *mut c_char);
        nvrtcGetCUBINSize(program: nvrtcProgram, bytes: *mut usize);
        nvrtcGetProgramLog(program: nvrtcProgram, log: *mut c_char);
        nvrtcGetProgramLogSize(program: nvrtcProgram, bytes: *mut usize);
    }
}
