//! Compiles kernels with NVRTC or hipRTC, and keeps the results on disk.
//!
//! The sources are embedded in the program. To try changes without building it again, put edited
//! copies in the folder that `TENON_KERNELS` names.

mod cache;
mod program;
#[macro_use]
mod source;
mod target;

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs, io};

use etcetera::BaseStrategy;
use sha2::{Digest, Sha256};
use tenon_transport_core::Result;

use self::program::Program;
use self::source::HEADERS;
pub use self::source::KernelSource;
pub use self::target::Target;
use crate::runtime::Library;
use crate::{Vendor, invalid};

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

/// The code of `source` for `target`, from the user's cache if it is there.
pub(super) fn cached(source: &KernelSource, target: Target) -> Result<Vec<u8>> {
    match etcetera::choose_base_strategy() {
        Ok(folders) => cached_in(&folders.cache_dir().join("tenon/kernels"), source, target),
        Err(_) => compile(source, target, &[]),
    }
}

/// The code of `source` for `target`, from the cache in `folder` if it is there.
///
/// # Errors
/// Those of [`compile`].
pub fn cached_in(
    folder: &Path,
    source: &KernelSource,
    target: impl Into<Target>,
) -> Result<Vec<u8>> {
    let target = target.into();
    let unit = Unit::of(source, target)?;
    let inputs = format!("{:?}", (compiler_release(target.vendor())?, target.options(), &unit));
    let extension = if target.vendor() == Vendor::Nvidia { "cubin" } else { "hsaco" };
    let name = format!("{:x}.{extension}", Sha256::digest(inputs));
    cache::get(folder, &name, cache::LONGEST_WAIT, || {
        tracing::info!("compiling {} for {}", source.name, target.architecture);
        unit.compile(&[])
    })
}

/// Compiles `source` to a cubin or an AMD code object, with `extra` options for the compiler.
///
/// # Errors
/// `Unavailable` if the compiler is missing or hipRTC does not know the chip, and `InvalidArgument`,
/// with the compiler's log, if the source does not compile.
pub fn compile(
    source: &KernelSource,
    target: impl Into<Target>,
    extra: &[&str],
) -> Result<Vec<u8>> {
    Unit::of(source, target.into())?.compile(extra)
}

/// Fails unless a compiler for `target` is installed.
pub(super) fn check(target: Target) -> Result<()> {
    target.require_known().and_then(|()| compiler_release(target.vendor()).map(drop))
}

/// The name and version of a vendor's compiler.
fn compiler_name(vendor: Vendor) -> Result<String> {
    let (name, library) = match vendor {
        Vendor::Nvidia => ("NVRTC", Library::Nvrtc),
        Vendor::Amd => ("hipRTC", Library::Hiprtc),
    };
    library.version().map(|(major, minor)| format!("{name} {major}.{minor}"))
}

/// What tells one release of a vendor's compiler from another. hipRTC reports no version of its own,
/// so the size of the library that holds its LLVM tells apart the builds of one release of ROCm.
fn compiler_release(vendor: Vendor) -> Result<(String, Option<u64>)> {
    let name = compiler_name(vendor)?;
    let llvm = (vendor == Vendor::Amd).then(|| Library::Comgr.file()).transpose()?;
    Ok((name, llvm.and_then(|file| file.metadata().ok()).map(|metadata| metadata.len())))
}

/// All the text that the compiler is given.
#[derive(Debug)]
struct Unit {
    name: &'static str,
    target: Target,
    text: String,
    headers: BTreeMap<String, String>,
}

impl Unit {
    fn of(source: &KernelSource, target: Target) -> Result<Self> {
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
        text.extend(source.layouts.iter().map(|layout| layout.assertions(target.vendor())));
        files.extend(source.headers.iter().map(owned));
        Ok(Self { name: source.name, target, text, headers: files })
    }

    fn compile(&self, extra: &[&str]) -> Result<Vec<u8>> {
        let Self { name, target, text, headers } = self;
        target.require_known()?;
        let program = Program::new(target.vendor(), name, text, headers)?;
        let mut options = target.options();
        options.extend(extra.iter().map(ToString::to_string));
        match program.compile(options)? {
            Some(code) => Ok(code),
            None => Err(invalid(format!(
                "{} cannot compile {name} for {}:\n{}",
                compiler_name(target.vendor())?,
                target.architecture,
                program.log()?
            ))),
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
