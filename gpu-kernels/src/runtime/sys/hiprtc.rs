//! hipRTC, from `hip/hiprtc.h`.

use std::ffi::{c_char, c_int};

table! {
    Hiprtc -> hiprtcResult;

    handles { hiprtcProgram }
    integers {}
    structs {}
    flags {}

    enums {
        hiprtcResult { HIPRTC_SUCCESS = 0 }
    }

    functions {
        hiprtcCreateProgram(
            program: *mut hiprtcProgram, text: *const c_char, name: *const c_char, headers: c_int,
            header_texts: *mut *const c_char, header_names: *mut *const c_char,
        );
        hiprtcDestroyProgram(program: *mut hiprtcProgram);
        hiprtcCompileProgram(program: hiprtcProgram, count: c_int, options: *mut *const c_char);
        hiprtcGetCode(program: hiprtcProgram, code: *mut c_char);
        hiprtcGetCodeSize(program: hiprtcProgram, bytes: *mut usize);
        hiprtcGetProgramLog(program: hiprtcProgram, log: *mut c_char);
        hiprtcGetProgramLogSize(program: hiprtcProgram, bytes: *mut usize);
    }
}
