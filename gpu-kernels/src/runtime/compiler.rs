//! Compiles kernels with NVRTC, and keeps the results on disk.
//!
//! A file in the cache is named by a hash of all that went into it, and starts with a hash of its
//! contents. One that is damaged, or cannot be read or written, only costs a compilation.
//!
//! The sources are embedded in the program. To try changes without building it again, put edited
//! copies in the folder that `TENON_KERNELS` names.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int};
use std::io::Write;
use std::path::Path;
use std::ptr::null_mut;
use std::{env, fs, io};

use etcetera::BaseStrategy;
use sha2::{Digest, Sha256};
use tenon_transport_core::Result;

use super::sys::nvrtc::{self as sys, NVRTC_SUCCESS, nvrtcProgram};
use crate::runtime::Library;
use crate::runtime::kernel::HEADERS;
use crate::{KernelSource, invalid};

/// Without fused multiply-adds, sums have the same bits as on the CPU.
const OPTIONS: [&str; 3] = ["--std=c++17", "--fmad=false", "--generate-line-info"];
/// Names a folder whose `.cu` and `.cuh` files take the places of those with the same names.
const EDITED_SOURCES: &str = "TENON_KERNELS";

/// The same source, to be compiled with a transport's `headers`, which are pairs of a name and a
/// text. Each joins Tenon's own headers, or replaces the one that has its name.
pub const fn with_headers(
    source: KernelSource,
    headers: &'static [(&'static str, &'static str)],
) -> KernelSource {
    KernelSource { headers, ..source }
}

/// The cubin of `source` for an architecture such as 90, from the user's cache if it is there.
pub(super) fn cached(source: &KernelSource, architecture: u32) -> Result<Vec<u8>> {
    match etcetera::choose_base_strategy() {
        Ok(folders) => cached_in(&folders.cache_dir().join("tenon/kernels"), source, architecture),
        Err(_) => compile(source, architecture, &[]),
    }
}

/// The cubin of `source` for `architecture`, from the cache in `folder` if it is there.
///
/// # Errors
/// Those of [`compile`].
pub fn cached_in(folder: &Path, source: &KernelSource, architecture: u32) -> Result<Vec<u8>> {
    let unit = Unit::of(source)?;
    let inputs = format!("{:?}", (Library::Nvrtc.version()?, architecture, OPTIONS, &unit));
    let path = folder.join(format!("{:x}.cubin", Sha256::digest(inputs)));
    if let Ok(file) = fs::read(&path)
        && let Some((hash, cubin)) = file.split_first_chunk::<32>()
        && Sha256::digest(cubin)[..] == *hash
    {
        return Ok(cubin.to_vec());
    }
    tracing::info!("compiling {} for sm_{architecture}", source.name);
    let cubin = unit.compile(architecture, &[])?;
    let keep = || -> io::Result<()> {
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&[&Sha256::digest(&cubin)[..], &cubin].concat())?;
        Ok(file.persist(&path).map(drop)?)
    };
    if let Err(error) = keep() {
        tracing::info!("cannot keep {}: {error}", path.display());
    }
    Ok(cubin)
}

/// Compiles `source` to a cubin, for an architecture such as 90, with `extra` options for NVRTC.
///
/// # Errors
/// `Unavailable` if NVRTC is missing, and `InvalidArgument`, with the compiler's log, if the source
/// does not compile.
pub fn compile(source: &KernelSource, architecture: u32, extra: &[&str]) -> Result<Vec<u8>> {
    Unit::of(source)?.compile(architecture, extra)
}

/// All the text that the compiler is given.
#[derive(Debug)]
struct Unit {
    name: &'static str,
    text: String,
    headers: BTreeMap<String, String>,
}

impl Unit {
    fn of(source: &KernelSource) -> Result<Self> {
        let owned = |&(name, text): &(&str, &str)| (name.to_owned(), text.to_owned());
        let embedded = HEADERS.iter().chain([source]).map(|file| owned(&(file.name, file.text)));
        let mut files: BTreeMap<_, _> = embedded.collect();
        if let Some(folder) = env::var_os(EDITED_SOURCES).filter(|folder| !folder.is_empty()) {
            files.extend(read_edited(folder.as_ref(), source.name).map_err(|error| {
                let folder = folder.display();
                invalid(format!("cannot read {EDITED_SOURCES}={folder}: {error}; unset it"))
            })?);
        }
        let mut text = files.remove(source.name).unwrap_or_default() + "\n";
        text.extend(source.layouts.iter().map(ToString::to_string));
        files.extend(source.headers.iter().map(owned));
        Ok(Self { name: source.name, text, headers: files })
    }

    fn compile(&self, architecture: u32, extra: &[&str]) -> Result<Vec<u8>> {
        let target = format!("--gpu-architecture=sm_{architecture}");
        let options = Strings::new(OPTIONS.iter().chain(extra).copied().chain([&*target]))?;
        let own = Strings::new([&*self.text, self.name])?;
        let texts = Strings::new(self.headers.values().map(String::as_str))?;
        let names = Strings::new(self.headers.keys().map(String::as_str))?;

        let mut program = Program(null_mut());
        // SAFETY: the strings and their lists outlive the calls. Each
        // buffer has the size that NVRTC asked for, and a program that was not made is refused.
        unsafe {
            let (text, name) = (own.pointers[0], own.pointers[1]);
            sys::nvrtcCreateProgram(
                &mut program.0,
                text,
                name,
                texts.len(),
                texts.list(),
                names.list(),
            )?;
            let mut size = 0;
            if sys::nvrtcCompileProgram(program.0, options.len(), options.list())? == NVRTC_SUCCESS
                && sys::nvrtcGetCUBINSize(program.0, &mut size)? == NVRTC_SUCCESS
            {
                let mut cubin = vec![0u8; size];
                if sys::nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast())? == NVRTC_SUCCESS {
                    return Ok(cubin);
                }
            }
            sys::nvrtcGetProgramLogSize(program.0, &mut size)?;
            let mut log = vec![0u8; size.max(1)];
            sys::nvrtcGetProgramLog(program.0, log.as_mut_ptr().cast())?;
            let ((major, minor), log) = (Library::Nvrtc.version()?, String::from_utf8_lossy(&log));
            let (name, log) = (self.name, log.trim_end_matches(['\0', '\n']));
            Err(invalid(format!(
                "NVRTC {major}.{minor} cannot compile {name} for sm_{architecture}:\n{log}"
            )))
        }
    }
}

/// The names and texts of the headers in `folder`, and of the file `source` if it is there.
fn read_edited(folder: &Path, source: &str) -> io::Result<Vec<(String, String)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name == source || name.ends_with(".cuh") {
            let text = fs::read_to_string(folder.join(&name))?;
            files.push((name, text));
        }
    }
    Ok(files)
}

struct Program(nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: nothing else has the program, and one that was not made is refused.
        let _ = unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

/// A list of C strings.
struct Strings {
    pointers: Vec<*const c_char>,
    _owned: Vec<CString>,
}

impl Strings {
    fn new<'a>(strings: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let owned: Result<Vec<_>, _> = strings.into_iter().map(CString::new).collect();
        let owned = owned.map_err(|_| invalid("a kernel's source has a zero byte"))?;
        Ok(Self { pointers: owned.iter().map(|string| string.as_ptr()).collect(), _owned: owned })
    }

    fn len(&self) -> c_int {
        self.pointers.len() as c_int
    }

    fn list(&self) -> *const *const c_char {
        self.pointers.as_ptr()
    }
}
