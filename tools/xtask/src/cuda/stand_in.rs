//! Building the stand-ins for the CUDA driver and cuBLAS, and the kernels that they run.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use anyhow::{Context, Result, ensure};

use super::entries;
use crate::{install, process, workspace};

const NVRTC: &str = "nvidia-cuda-nvrtc==13.0.88";

const FLAGS: &str = "-std=c++17 -fPIC -ffp-contract=off -fno-strict-aliasing -Wall";
const LIBRARY_FLAGS: &str = "-O2 -U_FORTIFY_SOURCE -pthread -Wl,-z,now,-z,nodelete";
/// A misaligned access traps, as on a GPU, and no frame may come near the size of a fiber's stack.
const KERNEL_FLAGS: &str = "-O2 -g1 -fvisibility=hidden -fno-exceptions -Wno-unknown-pragmas \
    -fsanitize=alignment -fsanitize-undefined-trap-on-error -Werror=stack-usage=16384";

/// The headers that may stand as `rma.cuh`, from the default on.
const RMA_HEADERS: [&str; 5] = ["rma", "proxy", "mlx5", "bnxt_re", "ionic"];
/// Tells the driver which of them a library was built with.
const KIND: &str = r#"
extern "C" [[gnu::visibility("default")]] const tenon::u64 stand_in_rma = tenon::rma::KIND;
"#;

pub(crate) struct StandIn {
    folder: PathBuf,
    nvrtc: PathBuf,
}

impl StandIn {
    /// Installs NVRTC, and builds whatever has changed.
    pub(crate) fn prepare() -> Result<Self> {
        install::debian(&["g++"])?;
        let packages = install::cache("nvrtc")?;
        install::pypi(&packages, NVRTC)?;
        let folder = workspace::target()?.join("stand-in");
        fs::create_dir_all(folder.join("cublas-12.4"))?;
        let _lock = lock_folder(&folder)?;

        let this = Self { folder, nvrtc: packages.join("nvidia/cu13/lib") };
        this.library("driver", "libcuda.so.1", "")?;
        thread::scope(|scope| {
            let cublas = scope.spawn(|| {
                this.library("cublas", "libcublas.so.13", "-DVERSION=130000")?;
                this.library("cublas", "cublas-12.4/libcublas.so.12", "-DVERSION=120400")
            });
            this.kernels(&this.folder.join("kernels"), &sources()?, |_| true)?;
            cublas.join().ok().context("cannot build the stand-in for cuBLAS")?
        })?;
        Ok(this)
    }

    /// The variables that put a program on the stand-ins.
    ///
    /// A test that wants a cuBLAS with no grouped GEMM starts a process with the folder in
    /// `STAND_IN_OLD_CUBLAS` first on the loader's path.
    pub(crate) fn environment(&self) -> Result<Vec<(&'static str, OsString)>> {
        let inherited = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
        let ours = [self.folder.clone(), self.nvrtc.clone()];
        let path = ours.into_iter().chain(inherited.iter().flat_map(env::split_paths));
        Ok(vec![
            ("LD_LIBRARY_PATH", env::join_paths(path)?),
            ("STAND_IN_OLD_CUBLAS", self.folder.join("cublas-12.4").into()),
        ])
    }

    /// Builds one `file` from other `sources`, and returns a folder for `STAND_IN_KERNELS`. The
    /// kernels of other files stay as they are.
    pub(crate) fn variant(&self, name: &str, sources: &[Source], file: &str) -> Result<PathBuf> {
        let (_lock, folder) = (lock_folder(&self.folder)?, self.folder.join("variants").join(name));
        self.kernels(&folder, sources, |source| source.name == file)?;
        Ok(folder)
    }

    /// Builds the C++ files of one part as a single unit, which is quickest.
    fn library(&self, part: &str, name: &str, flags: &str) -> Result<()> {
        let library = self.folder.join(name);
        let soname = name.rsplit('/').next().unwrap_or(name);
        let flags = format!("{LIBRARY_FLAGS} {flags} -Wl,-soname,{soname}");
        let mut preprocess = compiler(&flags);
        preprocess.arg("-I").arg(workspace::path("gpu-kernels/kernels"));
        for file in files(&workspace::path("tools/stand-ins/cuda").join(part), &["cc"])? {
            preprocess.arg("-include").arg(file);
        }
        self.compile(&process::output(preprocess.args(["-E", "-xc++", "-"]))?, &flags, &library)?;

        // Loaders try the name without a version first, and must not find a real library by it.
        let bare = library.with_extension("");
        if !bare.is_symlink() {
            std::os::unix::fs::symlink(soname, bare)?;
        }
        Ok(())
    }

    /// Makes `folder` hold a library for each `.cu` among `sources` that is `wanted`. One that sends
    /// gets a library for each version of `rma.cuh`.
    fn kernels(
        &self,
        folder: &Path,
        sources: &[Source],
        wanted: impl Fn(&Source) -> bool,
    ) -> Result<()> {
        let mut stale = files(folder, &["so"])?;
        for version in RMA_HEADERS {
            let header = format!("{version}.cuh");
            let Some(header) = sources.iter().find(|source| source.name == header) else {
                continue;
            };
            // Side by side, as NVRTC sees them.
            let copies = folder.join("sources").join(version);
            fs::create_dir_all(&copies)?;
            for source in sources {
                let text = if source.name == "rma.cuh" { &header.text } else { &source.text };
                fs::write(copies.join(&source.name), text)?;
            }
            let is_due = |source: &&Source| {
                source.name.ends_with(".cu")
                    && wanted(source)
                    && (version == RMA_HEADERS[0] || source.sends())
            };
            for source in sources.iter().filter(is_due) {
                let mut preprocess = compiler(KERNEL_FLAGS);
                preprocess.arg("-I").arg(workspace::path("tools/stand-ins/cuda"));
                preprocess.arg("-I").arg(&copies).arg("-include").arg(copies.join("ptx.cuh"));
                preprocess.args(["-E", "-xc++"]).arg(copies.join(&source.name));
                let mut text = entries::add(&process::output(&mut preprocess)?)
                    .with_context(|| format!("cannot find the kernels in {}", source.name))?;
                if source.sends() {
                    text += KIND;
                }
                let library = folder.join(source.name.replace(".cu", &format!("-{version}.so")));
                self.compile(&text, KERNEL_FLAGS, &library)?;
                stale.retain(|path| *path != library);
            }
        }
        Ok(stale.iter().try_for_each(fs::remove_file)?)
    }

    /// Compiles preprocessed `text`, unless `library` was made from the same.
    fn compile(&self, text: &str, flags: &str, library: &Path) -> Result<()> {
        let text = format!("{text}// {flags}\n");
        let (built, next) = (library.with_extension("ii"), library.with_extension("next.ii"));
        if library.exists() && fs::read_to_string(&built).is_ok_and(|built| built == text) {
            return Ok(());
        }
        fs::write(&next, text)?;
        let (driver, output) = (self.folder.join("libcuda.so.1"), library.with_extension("next"));
        let mut compile = compiler(flags);
        compile.args(["-shared", "-Wl,--no-undefined", "-o"]).arg(&output).arg(&next);
        process::run(compile.args((library != driver).then_some(&driver)))?;
        fs::rename(output, library)?;
        Ok(fs::rename(next, built)?)
    }
}

/// A kernel's file or header.
#[derive(Clone)]
pub(crate) struct Source {
    pub(crate) name: String,
    pub(crate) text: String,
}

impl Source {
    /// Whether it calls one of the channel's functions that use `rma.cuh`.
    fn sends(&self) -> bool {
        let calls = self.text.split('(');
        let mut names =
            calls.filter_map(|text| text.rsplit(|c: char| !c.is_alphanumeric() && c != '_').next());
        names.any(|name| ["put", "put_signal", "signal", "flush"].contains(&name))
    }
}

/// Those of the product, its tests and its examples, but with the stand-in's `ptx.cuh`.
pub(crate) fn sources() -> Result<Vec<Source>> {
    let mut sources: Vec<Source> = Vec::new();
    let folders = [
        "tools/stand-ins/cuda",
        "gpu-kernels/kernels",
        "gpu-kernels/tests",
        "examples",
        "transport-ibgda/kernels",
    ];
    for folder in folders.map(workspace::path) {
        for path in files(&folder, &["cu", "cuh"])? {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            if sources.iter().all(|source| source.name != name) {
                sources.push(Source { name, text: fs::read_to_string(&path)? });
            } else {
                ensure!(name == "ptx.cuh", "two kernel files are called {name}");
            }
        }
    }
    Ok(sources)
}

/// Replaces text that `file` has exactly once.
pub(crate) fn change(
    mut sources: Vec<Source>,
    file: &str,
    [old, new]: [&str; 2],
) -> Result<Vec<Source>> {
    let source = sources.iter_mut().find(|source| source.name == file);
    let text = &mut source.with_context(|| format!("there is no {file}"))?.text;
    let count = text.matches(old).count();
    ensure!(count == 1, "{file} has {old:?} {count} times; bring the table up to date");
    *text = text.replace(old, new);
    Ok(sources)
}

/// Keeps other builds out of `folder` until the file is dropped.
fn lock_folder(folder: &Path) -> Result<File> {
    let file = File::create(folder.join("lock"))?;
    file.lock()?;
    Ok(file)
}

fn compiler(flags: &str) -> Command {
    let mut compiler = Command::new("g++");
    compiler.args(FLAGS.split_whitespace()).args(flags.split_whitespace());
    compiler.arg("-fno-working-directory");
    compiler
}

/// The files at any depth in `folder`, if it exists, that have one of these extensions.
fn files(folder: &Path, extensions: &[&str]) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten() {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(files(&path, extensions)?);
        } else if extensions.iter().any(|wanted| path.extension() == Some(wanted.as_ref())) {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}
