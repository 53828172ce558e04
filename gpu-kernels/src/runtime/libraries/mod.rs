//! Loads the vendors' libraries, and finds their symbols. A library is loaded when it is first
//! needed, and is never unloaded. If it is missing, the next call searches again.

mod search;

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use libloading::os::unix::Library as Loaded;
use tenon_transport_core::{Error, ErrorKind, Result};

use super::sys::{cublas, cuda, hip, nvrtc};
use crate::Vendor;

static LOADED: [OnceLock<Loaded>; Library::ALL.len()] =
    [const { OnceLock::new() }; Library::ALL.len()];

/// A library that Tenon loads at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    /// `libcuda`, NVIDIA's driver.
    Driver,
    /// NVIDIA's compiler of kernels.
    Nvrtc,
    /// Needed only for a grouped GEMM on NVIDIA's GPUs whose sizes are on the host.
    Cublas,
    /// `libamdhip64`, AMD's runtime.
    Hip,
    /// AMD's compiler of kernels.
    Hiprtc,
    /// The library that does hipRTC's work, and lists the chips that it knows.
    Comgr,
}

impl Library {
    /// All the libraries.
    pub const ALL: [Self; 6] =
        [Self::Driver, Self::Nvrtc, Self::Cublas, Self::Hip, Self::Hiprtc, Self::Comgr];

    /// The stem of its file's name.
    pub fn name(self) -> &'static str {
        ["libcuda", "libnvrtc", "libcublas", "libamdhip64", "libhiprtc", "libamd_comgr"]
            [self as usize]
    }

    /// The vendor whose GPUs it serves.
    pub fn vendor(self) -> Vendor {
        match self {
            Self::Driver | Self::Nvrtc | Self::Cublas => Vendor::Nvidia,
            Self::Hip | Self::Hiprtc | Self::Comgr => Vendor::Amd,
        }
    }

    /// Checks that the library can be loaded and has `symbol`.
    ///
    /// # Errors
    /// `Unavailable`, saying what to install.
    pub fn require(self, symbol: &str) -> Result<()> {
        self.address_of(symbol).map(drop)
    }

    /// Its major and minor version. That of NVIDIA's driver is the newest CUDA that it runs.
    ///
    /// # Errors
    /// `Unavailable` if the library cannot be loaded.
    pub fn version(self) -> Result<(u32, u32)> {
        let (mut major, mut minor): (c_int, c_int) = (0, 0);
        // SAFETY: each function writes one number to each pointer. A failure leaves zero.
        unsafe {
            match self {
                Self::Driver => {
                    cuda::cuDriverGetVersion(&mut major)?;
                    (major, minor) = (major / 1000, major % 1000 / 10);
                }
                Self::Nvrtc => {
                    nvrtc::nvrtcVersion(&mut major, &mut minor)?;
                }
                Self::Cublas => {
                    cublas::cublasGetProperty(cublas::MAJOR_VERSION, &mut major)?;
                    cublas::cublasGetProperty(cublas::MINOR_VERSION, &mut minor)?;
                }
                Self::Hip => {
                    hip::hipRuntimeGetVersion(&mut major)?;
                    (major, minor) = (major / 10_000_000, major / 100_000 % 100);
                }
                // `hiprtcVersion` answers 9.0 in every release, but hipRTC comes with HIP.
                Self::Hiprtc => {
                    return self.version_in_name()?.map_or_else(|| Self::Hip.version(), Ok);
                }
                Self::Comgr => {
                    let (mut major, mut minor) = (0, 0);
                    type GetVersion = unsafe extern "C" fn(*mut usize, *mut usize);
                    let address = self.address_of("amd_comgr_get_version")?;
                    std::mem::transmute::<*mut c_void, GetVersion>(address)(&mut major, &mut minor);
                    return Ok((major as u32, minor as u32));
                }
            }
        }
        Ok((major as u32, minor as u32))
    }

    /// The version in a file's name such as `libhiprtc.so.6.3.42134`, if the name has one.
    fn version_in_name(self) -> Result<Option<(u32, u32)>> {
        let file = self.file()?;
        let file = file.canonicalize().unwrap_or(file);
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let mut numbers = name.split('.').skip(2).map(|number| number.parse().ok());
        Ok(numbers.next().flatten().zip(numbers.next().flatten()))
    }

    /// The file that it was loaded from.
    ///
    /// # Errors
    /// `Unavailable` if the library cannot be loaded.
    pub fn file(self) -> Result<PathBuf> {
        let own_symbols = [
            "cuInit",
            "nvrtcVersion",
            "cublasGetProperty",
            "hipGetDeviceCount",
            "hiprtcCompileProgram",
            "amd_comgr_get_isa_count",
        ];
        let address = self.address_of(own_symbols[self as usize])?;
        // SAFETY: the struct is made of pointers, which may be null. `dladdr` points its name at a
        // string that lasts as long as the library is loaded.
        let name = unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(address, &mut info);
            if info.dli_fname.is_null() { c"" } else { CStr::from_ptr(info.dli_fname) }
        };
        Ok(Path::new(OsStr::from_bytes(name.to_bytes())).into())
    }

    /// Whether this library of AMD's is in the process although Tenon has not loaded it.
    pub(super) fn was_loaded_by_another(self) -> bool {
        LOADED[self as usize].get().is_none() && self.rocm_in_process().is_some()
    }

    fn address_of(self, symbol: &str) -> Result<*mut c_void> {
        let name = self.name();
        let library = self.load()?;
        // SAFETY: the symbol is only looked up.
        let found = unsafe { library.get::<*mut c_void>(symbol.as_bytes()) };
        found
            .map(|found| found.into_raw())
            .map_err(|_| self.unavailable(format!("this {name} is too old to have {symbol}")))
    }

    fn unavailable(self, problem: String) -> Error {
        let remedy = match self {
            Self::Driver => "install NVIDIA's driver, and give a container `--gpus all`",
            Self::Nvrtc => {
                "install CUDA 12.8 or later, or the Python package nvidia-cuda-nvrtc, and put its \
                 folder on LD_LIBRARY_PATH"
            }
            Self::Cublas => {
                "install CUDA 12 or later, or the Python package nvidia-cublas, and put its folder \
                 on LD_LIBRARY_PATH"
            }
            Self::Hip | Self::Hiprtc | Self::Comgr => {
                "install ROCm 6.3 or later, and set ROCM_PATH unless it is in /opt/rocm"
            }
        };
        Error::new(ErrorKind::Unavailable, format!("{problem}; {remedy}"))
    }

    fn load(self) -> Result<&'static Loaded> {
        let slot = &LOADED[self as usize];
        if let Some(loaded) = slot.get() {
            return Ok(loaded);
        }
        self.search().map(|found| slot.get_or_init(|| found)).map_err(|refusal| {
            let reason = refusal.map(|reason| format!(" ({reason})")).unwrap_or_default();
            self.unavailable(format!("cannot load {}{reason}", self.name()))
        })
    }
}

/// A function of a library, whose address is remembered once it has been found.
pub(super) struct Symbol {
    library: Library,
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Symbol {
    pub(super) const fn new(library: Library, name: &'static str) -> Self {
        Self { library, name, address: AtomicPtr::new(null_mut()) }
    }

    #[inline]
    pub(super) fn address(&self) -> Result<*mut c_void> {
        let address = self.address.load(Acquire);
        if address.is_null() { self.look_up() } else { Ok(address) }
    }

    #[cold]
    fn look_up(&self) -> Result<*mut c_void> {
        self.library.address_of(self.name).inspect(|&address| self.address.store(address, Release))
    }
}
