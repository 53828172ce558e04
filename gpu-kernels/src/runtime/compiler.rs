//! Compiles kernels with NVRTC, and keeps the results on disk.
//!
//! A file in the cache is named by a hash of all that went into it, and starts with a hash of its
//! contents. One that is damaged, or cannot be read or written, only costs a compilation.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int};
use std::fs;
use std::io::Write;
use std::path::Path;
use std::ptr::null_mut;

use etcetera::BaseStrategy;
use sha2::{Digest, Sha256};
use tenon_transport_core::Result;

use super::sys::nvrtc::{self as sys, NVRTC_SUCCESS, nvrtcProgram};
use crate::runtime::Library;
use crate::runtime::kernel::HEADERS;
use crate::{KernelSource, invalid};

/// Without fused multiply-adds, sums have the same bits as on the CPU.
const OPTIONS: [&str; 3] = ["--std=c++17", "--fmad=false", "--generate-line-info"];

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
    let inputs =
        format!("{:?}", (Library::Nvrtc.version()?, architecture, OPTIONS, source, HEADERS));
    let path = folder.join(format!("{:x}.cubin", Sha256::digest(inputs)));
    if let Ok(file) = fs::read(&path)
        && let Some((hash, cubin)) = file.split_first_chunk::<32>()
        && Sha256::digest(cubin)[..] == *hash
    {
        return Ok(cubin.to_vec());
    }
    tracing::info!("compiling {} for sm_{architecture}", source.name);
    let cubin = compile(source, architecture, &[])?;
    let keep = || -> std::io::Result<()> {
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
    let target = format!("--gpu-architecture=sm_{architecture}");
    let options = Strings::new(OPTIONS.iter().chain(extra).copied().chain([&*target]))?;
    let checks: String = source.layouts.iter().map(ToString::to_string).collect();
    let own = Strings::new([&*format!("{}\n{checks}", source.text), source.name])?;
    let usual = HEADERS.iter().map(|header| (header.name, header.text));
    let headers: BTreeMap<_, _> = usual.chain(source.headers.iter().copied()).collect();
    let texts = Strings::new(headers.values().copied())?;
    let names = Strings::new(headers.keys().copied())?;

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
        let (name, log) = (source.name, log.trim_end_matches(['\0', '\n']));
        Err(invalid(format!(
            "NVRTC {major}.{minor} cannot compile {name} for sm_{architecture}:\n{log}"
        )))
    }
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
