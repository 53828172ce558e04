//! Finds NVIDIA's libraries, and their symbols. A library is loaded when it is first needed, and is
//! never unloaded. If it is missing, the next call searches again.
//!
//! A host often has several copies of NVRTC and cuBLAS. The search takes the first of these:
//!
//! 1. One that the process has loaded already, such as PyTorch's. A second cuBLAS could bind to the
//!    first one's cuBLASLt, whatever its version.
//! 2. One that the driver can run: of the driver's major version, or else older. The folders given
//!    to [`Library::search_in`] come before the loader's path.
//! 3. A newer one, which can still compile kernels and report its version.

use std::ffi::{c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, OnceLock, PoisonError};

use libloading::os::unix::{Library as Loaded, RTLD_LAZY, RTLD_LOCAL};
use tenon_transport_core::{Error, ErrorKind, Result};

use super::sys::{cublas, nvrtc};

/// The major versions of CUDA that the tables in `sys` suit, newest first.
const MAJORS: [u32; 2] = [13, 12];

static FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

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

    /// Adds a folder in which to look for NVRTC and cuBLAS before the loader's path, such as
    /// `site-packages/nvidia/cu13/lib`. It loads nothing, and the folder need not exist.
    pub fn search_in(folder: impl Into<PathBuf>) {
        FOLDERS.lock().unwrap_or_else(PoisonError::into_inner).push(folder.into());
    }

    /// Checks that the library can be loaded and has `symbol`.
    ///
    /// # Errors
    /// `Unavailable`, saying what to install.
    pub fn require(self, symbol: &str) -> Result<()> {
        self.address_of(symbol).map(drop)
    }

    /// Its major and minor version. The driver's is the newest CUDA that it runs.
    ///
    /// # Errors
    /// `Unavailable` if the library cannot be loaded.
    pub fn version(self) -> Result<(u32, u32)> {
        let (mut major, mut minor): (c_int, c_int) = (0, 0);
        // SAFETY: each function writes one number to each pointer. A failure leaves zero.
        unsafe {
            match self {
                Self::Driver => {
                    call!(cuDriverGetVersion(&mut major))?;
                    (major, minor) = (major / 1000, major % 1000 / 10);
                }
                Self::Nvrtc => {
                    nvrtc::nvrtcVersion(&mut major, &mut minor)?;
                }
                Self::Cublas => {
                    cublas::cublasGetProperty(cublas::MAJOR_VERSION, &mut major)?;
                    cublas::cublasGetProperty(cublas::MINOR_VERSION, &mut minor)?;
                }
            }
        }
        Ok((major as u32, minor as u32))
    }

    fn address_of(self, symbol: &str) -> Result<*mut c_void> {
        let name = self.name();
        let library = self.load().ok_or_else(|| self.unavailable(format!("cannot load {name}")))?;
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
        };
        Error::new(ErrorKind::Unavailable, format!("{problem}; {remedy}"))
    }

    fn load(self) -> Option<&'static Loaded> {
        static LOADED: [OnceLock<Loaded>; 3] = [const { OnceLock::new() }; 3];
        let slot = &LOADED[self as usize];
        slot.get().or_else(|| self.search().map(|found| slot.get_or_init(|| found)))
    }

    fn search(self) -> Option<Loaded> {
        if self == Self::Driver {
            return open(Path::new("libcuda.so.1"), 0);
        }
        let driver = Self::Driver.version().map_or(u32::MAX, |(major, _)| major);
        let (usable, newer): (Vec<_>, Vec<_>) = MAJORS.iter().partition(|&&major| major <= driver);
        let folders = FOLDERS.lock().unwrap_or_else(PoisonError::into_inner).clone();

        let in_process = |&major: &u32| open(&self.file(major), libc::RTLD_NOLOAD);
        let in_folders = |&major: &u32| folders.iter().find_map(|at| self.open_in(at, major));
        let on_path = |&major: &u32| open(&self.file(major), 0);
        let on_disk = |majors: &[u32]| {
            majors.iter().find_map(in_folders).or_else(|| majors.iter().find_map(on_path))
        };
        let loaded = usable.iter().chain(&newer).find_map(in_process);
        loaded.or_else(|| on_disk(&usable)).or_else(|| on_disk(&newer))
    }

    fn file(self, major: u32) -> PathBuf {
        format!("{}.so.{major}", self.name()).into()
    }

    /// Opens the library in a folder that the loader does not search. The library asks for its
    /// companion by name alone, which succeeds only if the companion is loaded by then.
    fn open_in(self, folder: &Path, major: u32) -> Option<Loaded> {
        let path = Some(folder.join(self.file(major))).filter(|path| path.exists())?;
        let companion = if self == Self::Nvrtc { "libnvrtc-builtins" } else { "libcublasLt" };
        let prefix = format!("{companion}.so.{major}");
        for entry in folder.read_dir().ok()?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(&prefix) {
                std::mem::forget(open(&entry.path(), 0));
            }
        }
        open(&path, 0)
    }
}

fn open(file: &Path, flags: c_int) -> Option<Loaded> {
    // SAFETY: loading NVIDIA's libraries asks nothing of the program.
    unsafe { Loaded::open(Some(file), RTLD_LAZY | RTLD_LOCAL | flags) }.ok()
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
