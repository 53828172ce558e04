//! Chooses among the copies of a library that a host has.
//!
//! For NVRTC and cuBLAS, the search takes the first of these:
//!
//! 1. One that the process has loaded already, such as PyTorch's. A second cuBLAS could bind to the
//!    first one's cuBLASLt, whatever its version.
//! 2. One that the driver can run: of the driver's major version, or else older. The folders given
//!    to [`Library::search_in`] come before the loader's path.
//! 3. A newer one, which can still compile kernels and report its version.
//!
//! For AMD's libraries, which must all come from one release of ROCm, it takes the first of these:
//!
//! 1. The hipRTC in the folder of the HIP that is in use, and the comgr in hipRTC's folder.
//! 2. One that the process has loaded already. A second HIP would know nothing of the first one's
//!    streams and memory.
//! 3. One in the folders given to [`Library::search_in`], on the loader's path, in `$ROCM_PATH/lib`
//!    or in `/opt/rocm/lib`.

use std::cell::Cell;
use std::env;
use std::error::Error;
use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use libloading::os::unix::{Library as Loaded, RTLD_LAZY, RTLD_LOCAL};

use super::Library;

static FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

thread_local! {
    /// Why the loader refused a copy that exists, during this thread's current search.
    static REFUSAL: Cell<Option<String>> = const { Cell::new(None) };
}

impl Library {
    /// Adds a folder in which to look for any library but NVIDIA's driver before the loader's path,
    /// such as `site-packages/nvidia/cu13/lib`. It loads nothing, and the folder need not exist.
    pub fn search_in(folder: impl Into<PathBuf>) {
        FOLDERS.lock().unwrap_or_else(PoisonError::into_inner).push(folder.into());
    }

    /// Loads the best copy. If there is none, the error has the loader's reason for refusing one
    /// that exists, such as a dependency that is missing or too old.
    pub(super) fn search(self) -> Result<Loaded, Option<String>> {
        let folders = FOLDERS.lock().unwrap_or_else(PoisonError::into_inner).clone();
        // These may be searches themselves, so they come before this one's refusals are collected.
        let (driver, sibling) = match self {
            Self::Nvrtc | Self::Cublas => (Self::Driver.version().ok(), None),
            Self::Hiprtc => (None, Self::Hip.file().ok()),
            Self::Comgr => (None, Self::Hiprtc.file().ok()),
            Self::Driver | Self::Hip => (None, None),
        };
        let found = match self {
            Self::Driver => open(&self.versioned(1), 0),
            Self::Nvrtc | Self::Cublas => {
                self.search_toolkits(driver.map_or(u32::MAX, |it| it.0), &folders)
            }
            Self::Hip | Self::Hiprtc | Self::Comgr => self.search_rocm(sibling, &folders),
        };
        found.ok_or(REFUSAL.take())
    }

    /// The major versions that the tables in `sys` suit, newest first.
    fn majors(self) -> &'static [u32] {
        match self {
            Self::Driver => &[1],
            Self::Nvrtc | Self::Cublas => &[13, 12],
            Self::Hip | Self::Hiprtc => &[7, 6],
            Self::Comgr => &[3, 2],
        }
    }

    fn versioned(self, major: u32) -> PathBuf {
        format!("{}.so.{major}", self.name()).into()
    }

    /// Searches for NVRTC or cuBLAS, for a `driver` of that major version.
    fn search_toolkits(self, driver: u32, folders: &[PathBuf]) -> Option<Loaded> {
        let (usable, newer): (Vec<_>, Vec<_>) =
            self.majors().iter().partition(|&&major| major <= driver);

        let in_process = |&major: &u32| open(&self.versioned(major), libc::RTLD_NOLOAD);
        let in_folders =
            |&major: &u32| folders.iter().find_map(|at| self.open_with_companion(at, major));
        let on_path = |&major: &u32| open(&self.versioned(major), 0);
        let on_disk = |majors: &[u32]| {
            majors.iter().find_map(in_folders).or_else(|| majors.iter().find_map(on_path))
        };
        let loaded = usable.iter().chain(&newer).find_map(in_process);
        loaded.or_else(|| on_disk(&usable)).or_else(|| on_disk(&newer))
    }

    /// Opens NVRTC or cuBLAS in a folder that the loader does not search. The library asks for its
    /// companion by name alone, which succeeds only if the companion is loaded by then.
    fn open_with_companion(self, folder: &Path, major: u32) -> Option<Loaded> {
        let path = Some(folder.join(self.versioned(major))).filter(|path| path.exists())?;
        let companion = if self == Self::Nvrtc { "libnvrtc-builtins" } else { "libcublasLt" };
        let prefix = format!("{companion}.so.{major}");
        for entry in folder.read_dir().ok()?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(&prefix) {
                std::mem::forget(open(&entry.path(), 0));
            }
        }
        open(&path, 0)
    }

    /// Searches for one of AMD's libraries, first beside the file `sibling`.
    fn search_rocm(self, sibling: Option<PathBuf>, folders: &[PathBuf]) -> Option<Loaded> {
        let in_folder =
            |folder: &Path| self.rocm_files().find_map(|file| open(&folder.join(file), 0));
        let roots = env::var_os("ROCM_PATH").filter(|root| !root.is_empty()).into_iter();
        let mut installed =
            roots.chain(["/opt/rocm".into()]).map(|root| Path::new(&root).join("lib"));
        sibling
            .and_then(|file| in_folder(file.parent()?))
            .or_else(|| self.rocm_in_process())
            .or_else(|| folders.iter().find_map(|folder| in_folder(folder)))
            .or_else(|| self.majors().iter().find_map(|&major| open(&self.versioned(major), 0)))
            .or_else(|| installed.find_map(|folder| in_folder(&folder)))
    }

    /// The copy of one of AMD's libraries that the process has loaded, if any.
    pub(super) fn rocm_in_process(self) -> Option<Loaded> {
        self.rocm_files().find_map(|file| open(&file, libc::RTLD_NOLOAD))
    }

    /// The names that one of AMD's libraries may have. In PyTorch's wheels they have no version.
    fn rocm_files(self) -> impl Iterator<Item = PathBuf> {
        let versioned = self.majors().iter().map(move |&major| self.versioned(major));
        versioned.chain([format!("{}.so", self.name()).into()])
    }
}

fn open(file: &Path, flags: c_int) -> Option<Loaded> {
    // SAFETY: loading the vendors' libraries asks nothing of the program.
    let loaded = unsafe { Loaded::open(Some(file), RTLD_LAZY | RTLD_LOCAL | flags) };
    let reason = loaded.as_ref().err().and_then(Error::source).map(ToString::to_string);
    let is_absent =
        |reason: &String| reason.starts_with(&format!("{}: cannot open", file.display()));
    if let Some(reason) = reason.filter(|reason| flags == 0 && !is_absent(reason)) {
        REFUSAL.set(Some(reason));
    }
    loaded.ok()
}
