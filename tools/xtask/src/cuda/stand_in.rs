//! Building the stand-ins for the CUDA driver and cuBLAS, and the kernels that they run.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, iter, thread};

use anyhow::{Context, Result, ensure};

use super::entries;
use crate::{install, process, workspace};

const NVRTC: &str = "nvidia-cuda-nvrtc==13.0.88";

const FLAGS: &str = "-std=c++17 -fPIC -ffp-contract=off -fno-strict-aliasing -Wall";
const LIBRARY_FLAGS: &str = "-O2 -U_FORTIFY_SOURCE -pthread -Wl,-z,now,-z,nodelete";
/// A misaligned access traps, as on a GPU, and no frame may come near the size of a fiber's stack.
const KERNEL_FLAGS: &str = "-O2 -g1 -fvisibility=hidden -fno-exceptions -Wno-unknown-pragmas \
    -fsanitize=alignment -fsanitize-undefined-trap-on-error -Werror=stack-usage=16384";

/// For a kernel that uses the channel: calls of the driver's `hooks.cc` at each access to memory.
/// Without the default libraries, g++ leaves out its own sanitizer.
const INSTRUMENTED: &str = "-O1 -fsanitize=thread -Wno-tsan -fno-plt -nodefaultlibs \
    --param=tsan-instrument-func-entry-exit=0 --param=tsan-distinguish-volatile=1";

/// The headers that may stand as `rma.cuh`: the default, and then those that need a network card.
const RMA_HEADERS: [&str; 1] = ["rma"];
const CARD_HEADERS: [&str; 4] = ["proxy", "mlx5", "bnxt_re", "ionic"];
const CHANNEL: &str = "channel.cuh";
/// Tells the driver which version of `rma.cuh` a library was built with.
const KIND: &str = r#"
extern "C" [[gnu::visibility("default")]] const tenon::u64 stand_in_rma = tenon::rma::KIND;
"#;

pub(crate) struct StandIn {
    folder: PathBuf,
    nvrtc: PathBuf,
    /// Whether kernels that send are built for `CARD_HEADERS` too.
    has_cards: bool,
}

impl StandIn {
    /// Installs NVRTC, and builds whatever has changed.
    pub(crate) fn prepare() -> Result<Self> {
        Self::build(false)
    }

    /// The same, for programs whose kernels may send through `ibgda`.
    pub(crate) fn prepare_with_cards() -> Result<Self> {
        Self::build(true)
    }

    fn build(has_cards: bool) -> Result<Self> {
        install::debian(&["g++"])?;
        let packages = install::cache("nvrtc")?;
        install::pypi(&packages, NVRTC)?;
        let folder = workspace::target()?.join("stand-in");
        fs::create_dir_all(folder.join("cublas-12.4"))?;
        let _lock = lock_folder(&folder)?;

        let this = Self { folder, nvrtc: packages.join("nvidia/cu13/lib"), has_cards };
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
        let cards = folder.join("cards");
        let mut stale = files(folder, &["so"])?;
        let mut versions = Vec::from_iter(RMA_HEADERS.map(|version| (version, folder)));
        if self.has_cards {
            fs::create_dir_all(&cards)?;
            versions.extend(CARD_HEADERS.map(|version| (version, &*cards)));
        } else {
            stale.retain(|path| !path.starts_with(&cards));
        }
        let mut due = Vec::new();
        for (version, libraries) in versions {
            let Some(header) = find(sources, &format!("{version}.cuh")) else { continue };
            // Side by side, as NVRTC sees them.
            let copies = folder.join("sources").join(version);
            fs::create_dir_all(&copies)?;
            for source in sources {
                let text = if source.name == "rma.cuh" { &header.text } else { &source.text };
                fs::write(copies.join(&source.name), text)?;
                let Some(stem) = source.name.strip_suffix(".cu") else { continue };
                if wanted(source) && (version == RMA_HEADERS[0] || source.sends(sources)) {
                    let library = libraries.join(format!("{stem}-{version}.so"));
                    stale.retain(|path| *path != library);
                    due.push((source, copies.clone(), library));
                }
            }
        }
        in_parallel(&due, |(source, copies, library)| {
            self.kernel(source, sources, copies, library)
        })?;
        Ok(stale.iter().try_for_each(fs::remove_file)?)
    }

    /// Builds `source`, which is among `all`, from the `copies` of those.
    fn kernel(&self, source: &Source, all: &[Source], copies: &Path, library: &Path) -> Result<()> {
        let mut preprocess = compiler(KERNEL_FLAGS);
        preprocess.arg("-I").arg(workspace::path("tools/stand-ins/cuda"));
        preprocess.arg("-I").arg(copies).arg("-include").arg(copies.join("ptx.cuh"));
        preprocess.args(["-E", "-xc++"]).arg(copies.join(&source.name));
        // g++ does not instrument a struct that a call takes or returns, so all calls are inlined.
        let (attributes, flags) = match source.uses_channel(all) {
            true => ("[[gnu::flatten]]", INSTRUMENTED),
            false => ("", ""),
        };
        let mut text = entries::add(&process::output(&mut preprocess)?, attributes)
            .with_context(|| format!("cannot find the kernels in {}", source.name))?;
        if source.sends(all) {
            text += KIND;
        }
        self.compile(&text, &format!("{KERNEL_FLAGS} {flags}"), library)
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
        process::run(
            compile.args((library != driver).then_some(&driver)).args(["-lm", "-lc", "-lgcc"]),
        )?;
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
    /// Itself, and those of `all` that it includes at any depth. It does not look into the channel's
    /// header.
    fn with_includes<'a>(&'a self, all: &'a [Self]) -> Vec<&'a Self> {
        let (mut found, mut unread) = (Vec::<&Self>::new(), vec![self]);
        while let Some(source) = unread.pop() {
            if found.iter().any(|it| it.name == source.name) {
                continue;
            }
            found.push(source);
            let lines = source.text.lines().filter(|_| source.name != CHANNEL);
            let names =
                lines.filter_map(|line| line.strip_prefix("#include \"")?.split('"').next());
            unread.extend(names.filter_map(|name| find(all, name)));
        }
        found
    }

    fn uses_channel(&self, all: &[Self]) -> bool {
        self.with_includes(all).iter().any(|source| source.name == CHANNEL)
    }

    /// Whether it, or a header of its own, calls one of the channel's functions that use `rma.cuh`.
    fn sends(&self, all: &[Self]) -> bool {
        let own = self.with_includes(all).into_iter().filter(|source| source.name != CHANNEL);
        let calls = own.flat_map(|source| source.text.split('('));
        let mut names =
            calls.filter_map(|text| text.rsplit(|c: char| !c.is_alphanumeric() && c != '_').next());
        let senders = ["put", "signal", "flush", "post_rma"];
        self.uses_channel(all)
            && names.any(|name| senders.iter().any(|sender| name.starts_with(sender)))
    }
}

fn find<'a>(sources: &'a [Source], name: &str) -> Option<&'a Source> {
    sources.iter().find(|source| source.name == name)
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

/// Does the jobs on a thread for each processor, and returns the first failure.
fn in_parallel<T: Sync>(jobs: &[T], run: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    let (jobs, threads) = (Mutex::new(jobs.iter()), thread::available_parallelism()?.get());
    let work = || iter::from_fn(|| jobs.lock().ok()?.next()).try_for_each(&run);
    thread::scope(|scope| {
        let workers = Vec::from_iter((0..threads).map(|_| scope.spawn(work)));
        workers.into_iter().try_for_each(|worker| worker.join().ok().context("a build panicked")?)
    })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_sends_if_it_or_a_header_but_the_channels_calls_a_sender() {
        let all = [
            ("channel.cuh", "#include \"rma.cuh\"\nvoid put() { rma::put(); }"),
            ("rma.cuh", "void put();"),
            ("outer.cuh", "#include \"inner.cuh\""),
            ("inner.cuh", "#include \"outer.cuh\"\n#include \"channel.cuh\"\n put_signal(c);"),
            ("far.cu", "#include \"outer.cuh\""),
            ("waits.cu", "#include \"channel.cuh\"\n wait(c); output(c);"),
            ("alone.cu", "flush(tile);"),
        ]
        .map(|(name, text)| Source { name: name.into(), text: text.into() });
        let facts = |name| find(&all, name).map(|it| (it.uses_channel(&all), it.sends(&all)));
        assert_eq!(facts("far.cu"), Some((true, true)));
        assert_eq!(facts("waits.cu"), Some((true, false)));
        assert_eq!(facts("alone.cu"), Some((false, false)));
    }
}
