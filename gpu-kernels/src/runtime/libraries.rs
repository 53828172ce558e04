//! Finds out whether NVIDIA's libraries are installed. cudarc panics if one is missing or lacks a
//! symbol, so every call through it is checked here first.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use cudarc::{cublas, driver, nvrtc};
use tenon_transport_core::{Error, ErrorKind, Result};

/// A library that Tenon loads at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    /// `libcuda`.
    Driver,
    /// The compiler of kernels.
    Nvrtc,
    /// Needed only for a grouped GEMM whose sizes are on the host.
    Cublas,
}

impl Library {
    /// All three libraries.
    pub const ALL: [Self; 3] = [Self::Driver, Self::Nvrtc, Self::Cublas];

    /// The stem of its file's name.
    pub fn name(self) -> &'static str {
        ["libcuda", "libnvrtc", "libcublas"][self as usize]
    }

    fn remedy(self) -> &'static str {
        match self {
            Self::Driver => "install NVIDIA's driver, and give a container `--gpus all`",
            Self::Nvrtc => {
                "install CUDA 12.8 or later, or the Python package nvidia-cuda-nvrtc, and put its \
                 folder on LD_LIBRARY_PATH"
            }
            Self::Cublas => {
                "install CUDA 12 or later, or the Python package nvidia-cublas, and put its folder \
                 on LD_LIBRARY_PATH"
            }
        }
    }

    /// Checks that the library can be loaded and has `symbol`.
    ///
    /// # Errors
    /// `Unavailable`, saying what to install.
    pub fn require(self, symbol: &str) -> Result<()> {
        static PRESENT: [OnceLock<bool>; 3] = [const { OnceLock::new() }; 3];
        // SAFETY: loading NVIDIA's libraries asks nothing of the program, and the symbol is only
        // looked up.
        let found = unsafe {
            let (is_present, load): (unsafe fn() -> bool, unsafe fn() -> _) = match self {
                Self::Driver => (driver::sys::is_culib_present, driver::sys::culib),
                Self::Nvrtc => (nvrtc::sys::is_culib_present, nvrtc::sys::culib),
                Self::Cublas => (cublas::sys::is_culib_present, cublas::sys::culib),
            };
            let present = *PRESENT[self as usize].get_or_init(|| is_present());
            present.then(|| load().get::<*const c_void>(symbol.as_bytes()).is_ok())
        };
        let (name, remedy) = (self.name(), self.remedy());
        let message = match found {
            Some(true) => return Ok(()),
            Some(false) => format!("this {name} is too old to have {symbol}; {remedy}"),
            None => format!("cannot load {name}; {remedy}"),
        };
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    /// Its major and minor version. The driver's is the newest CUDA that it runs.
    ///
    /// # Errors
    /// `Unavailable` if the library cannot be loaded.
    pub fn version(self) -> Result<(u32, u32)> {
        let (mut major, mut minor): (c_int, c_int) = (0, 0);
        // SAFETY: each symbol is there, and writes one number. A failure leaves zero.
        unsafe {
            match self {
                Self::Driver => {
                    call!(cuDriverGetVersion(&mut major))?;
                    (major, minor) = (major / 1000, major % 1000 / 10);
                }
                Self::Nvrtc => {
                    self.require("nvrtcVersion")?;
                    nvrtc::sys::nvrtcVersion(&mut major, &mut minor);
                }
                Self::Cublas => {
                    use cublas::sys::libraryPropertyType_t::{MAJOR_VERSION, MINOR_VERSION};
                    self.require("cublasGetProperty")?;
                    cublas::sys::cublasGetProperty(MAJOR_VERSION, &mut major);
                    cublas::sys::cublasGetProperty(MINOR_VERSION, &mut minor);
                }
            }
        }
        Ok((major as u32, minor as u32))
    }
}
