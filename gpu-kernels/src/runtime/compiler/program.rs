//! One run of NVRTC or hipRTC. Their interfaces differ only in their names.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;

use tenon_transport_core::Result;

use crate::runtime::sys::hiprtc::*;
use crate::runtime::sys::nvrtc::*;
use crate::{Vendor, invalid};

/// Calls NVRTC's function or hipRTC's, and returns whether it succeeded.
macro_rules! succeeds {
    ($vendor:expr, $nvrtc:ident | $hiprtc:ident $arguments:tt) => {
        match $vendor {
            Vendor::Nvidia => $nvrtc $arguments.map(|status| status == NVRTC_SUCCESS),
            Vendor::Amd => $hiprtc $arguments.map(|status| status == HIPRTC_SUCCESS),
        }
    };
}

/// A source and its headers, in the hands of a vendor's compiler.
pub(super) struct Program {
    vendor: Vendor,
    handle: *mut c_void,
}

impl Program {
    pub(super) fn new(
        vendor: Vendor,
        name: &str,
        text: &str,
        headers: &BTreeMap<String, String>,
    ) -> Result<Self> {
        // hipRTC refuses a header that is empty.
        let mut texts = Strings::new(headers.values().map(|text| format!("{text}\n")))?;
        let mut names = Strings::new(headers.keys().cloned())?;
        let own = Strings::new([text.into(), name.into()])?;
        let (mut handle, count) = (null_mut(), texts.len());
        // SAFETY: the compiler copies the strings, and writes one program.
        let is_made = unsafe {
            succeeds!(
                vendor,
                nvrtcCreateProgram
                    | hiprtcCreateProgram(
                        &mut handle,
                        own.pointers[0],
                        own.pointers[1],
                        count,
                        texts.list(),
                        names.list()
                    )
            )
        }?;
        match is_made {
            true => Ok(Self { vendor, handle }),
            false => Err(invalid(format!("{vendor}'s compiler refuses {name:?} or its headers"))),
        }
    }

    /// The compiled code, or `None` if the source does not compile.
    pub(super) fn compile(&self, options: Vec<String>) -> Result<Option<Vec<u8>>> {
        let (&Self { vendor, handle }, mut options, mut size) = (self, Strings::new(options)?, 0);
        // SAFETY: the options outlive the call, and the buffer has the size that the compiler asked
        // for.
        unsafe {
            let (count, list) = (options.len(), options.list());
            if !succeeds!(vendor, nvrtcCompileProgram | hiprtcCompileProgram(handle, count, list))?
                || !succeeds!(vendor, nvrtcGetCUBINSize | hiprtcGetCodeSize(handle, &mut size))?
            {
                return Ok(None);
            }
            let mut code = vec![0u8; size];
            let start = code.as_mut_ptr().cast();
            Ok(succeeds!(vendor, nvrtcGetCUBIN | hiprtcGetCode(handle, start))?.then_some(code))
        }
    }

    /// The compiler's messages.
    pub(super) fn log(&self) -> Result<String> {
        let (&Self { vendor, handle }, mut size) = (self, 0);
        // SAFETY: the buffer has at least the size that the compiler asked for.
        let log = unsafe {
            succeeds!(vendor, nvrtcGetProgramLogSize | hiprtcGetProgramLogSize(handle, &mut size))?;
            let mut log = vec![0u8; size + 1];
            let start = log.as_mut_ptr().cast();
            succeeds!(vendor, nvrtcGetProgramLog | hiprtcGetProgramLog(handle, start)).map(|_| log)
        }?;
        Ok(String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).into())
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: nothing else has the program.
        let _ = unsafe {
            succeeds!(self.vendor, nvrtcDestroyProgram | hiprtcDestroyProgram(&mut self.handle))
        };
    }
}

/// A list of C strings.
struct Strings {
    pointers: Vec<*const c_char>,
    _owned: Vec<CString>,
}

impl Strings {
    fn new(strings: impl IntoIterator<Item = String>) -> Result<Self> {
        let owned: Result<Vec<_>, _> = strings.into_iter().map(CString::new).collect();
        let owned = owned.map_err(|_| invalid("a kernel's source has a zero byte"))?;
        Ok(Self { pointers: owned.iter().map(|string| string.as_ptr()).collect(), _owned: owned })
    }

    fn len(&self) -> c_int {
        self.pointers.len() as c_int
    }

    fn list(&mut self) -> *mut *const c_char {
        self.pointers.as_mut_ptr()
    }
}
