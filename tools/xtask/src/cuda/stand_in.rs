//! Building the stand-ins for CUDA, cuBLAS and HIP, and the kernels that they run.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, iter, thread};

use anyhow::{Context, Result};

use super::sources::{self, Source, files, find};
use super::{Vendor, entries};
use crate::{install, process, rocm, workspace};

const NVRTC: &str = "nvidia-cuda-nvrtc==13.0.88";

const FLAGS: &str = "-std=c++17 -fPIC -ffp-contract=off -fno-strict-aliasing -Wall";
/// With no unique symbols, the two vendors' stand-ins share nothing in a process that loads both.
const LIBRARY_FLAGS: &str = "-O2 -U_FORTIFY_SOURCE -fno-gnu-unique -pthread -Wl,-z,now,-z,nodelete";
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
/// Tells the driver which version of `rma.cuh` a library was built with.
const KIND: &str = r#"
extern "C" [[gnu::visibility("default")]] const tenon::u64 stand_in_rma = tenon::rma::KIND;
"#;

pub(crate) struct StandIn {
    pub(crate) vendor: Vendor,
    folder: PathBuf,
    /// Whether kernels that send are built for `CARD_HEADERS` too.
    has_cards: bool,
}

/// One library of kernels.
struct Build<'a> {
    source: &'a Source,
    /// The folder with a copy of every source.
    copies: PathBuf,
    chip: &'a str,
    library: PathBuf,
}

impl StandIn {
    /// Installs the vendor's compiler, and builds whatever has changed.
    pub(crate) fn prepare(vendor: Vendor) -> Result<Self> {
        Self::build(vendor, false)
    }

    /// The same, for programs whose kernels may send through `ibgda`.
    pub(crate) fn prepare_with_cards(vendor: Vendor) -> Result<Self> {
        Self::build(vendor, true)
    }

    fn build(vendor: Vendor, has_cards: bool) -> Result<Self> {
        install::debian(&["g++"])?;
        let this = Self { vendor, folder: folder_of(vendor)?, has_cards };
        fs::create_dir_all(&this.folder)?;
        let _lock = lock_folder(&this.folder)?;
        let kernels = || {
            this.kernels(&this.folder.join("kernels"), &sources::all()?, vendor.chips(), |_| true)
        };
        match vendor {
            Vendor::Nvidia => {
                install::pypi(&install::cache("nvrtc")?, NVRTC)?;
                this.library(&["core", "cuda"], vendor.library(), &[])?;
                thread::scope(|scope| {
                    let cublas = scope.spawn(|| this.cublas());
                    kernels()?;
                    cublas.join().ok().context("cannot build the stand-in for cuBLAS")?
                })?;
            }
            Vendor::Amd => {
                this.hip(&rocm::install()?)?;
                kernels()?;
            }
        }
        Ok(this)
    }

    fn cublas(&self) -> Result<()> {
        fs::create_dir_all(self.folder.join("cublas-12.4"))?;
        self.library(&["cublas"], "libcublas.so.13", &["-DVERSION=130000".into()])?;
        self.library(&["cublas"], "cublas-12.4/libcublas.so.12", &["-DVERSION=120400".into()])
    }

    fn hip(&self, rocm: &Path) -> Result<()> {
        // A process has one copy of each of these. The stand-in is loaded before hipRTC, which needs
        // newer ones than the system's.
        for name in ["libstdc++.so.6", "libgcc_s.so.1"] {
            link(rocm.join("lib").join(name), &self.folder.join(name))?;
        }
        // After the system's, since the folder also has those of ROCm's many dependencies.
        let headers = ["-idirafter".into(), rocm.join("include").into()];
        let options = [&headers[..], &["-D__HIP_PLATFORM_AMD__".into()]].concat();
        self.library(&["core", "hip"], self.vendor.library(), &options)
    }

    /// The `LD_LIBRARY_PATH` that puts a program on the stand-ins.
    pub(super) fn library_path(&self) -> Result<OsString> {
        let inherited = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
        let ours = loader_path(self.vendor)?.into_iter();
        Ok(env::join_paths(ours.chain(inherited.iter().flat_map(env::split_paths)))?)
    }

    /// The variables that put a program on the stand-ins.
    ///
    /// A test that wants a cuBLAS with no grouped GEMM starts a process with the folder in
    /// `STAND_IN_OLD_CUBLAS` first on the loader's path. One that wants CUDA beside HIP, or in its
    /// place, takes the path in `STAND_IN_OTHER_VENDOR`.
    pub(crate) fn environment(&self) -> Result<Vec<(&'static str, OsString)>> {
        let mut variables = vec![
            ("LD_LIBRARY_PATH", self.library_path()?),
            ("STAND_IN_VENDOR", self.vendor.to_string().into()),
        ];
        match self.vendor {
            Vendor::Nvidia => {
                variables.push(("STAND_IN_OLD_CUBLAS", self.folder.join("cublas-12.4").into()));
            }
            Vendor::Amd => variables.extend([
                ("ROCM_PATH", rocm::install()?.into()),
                ("STAND_IN_OTHER_VENDOR", env::join_paths(loader_path(Vendor::Nvidia)?)?),
            ]),
        }
        if self.vendor == Vendor::Amd && Path::new("/dev/nvidiactl").exists() {
            // Tenon would otherwise prefer this host's real GPU.
            variables.push(("TENON_GPU_RUNTIME", "hip".into()));
        }
        Ok(variables)
    }

    /// Builds one `file` from other `sources`, and returns a folder for `STAND_IN_KERNELS`. The
    /// kernels of other files stay as they are. So do those of all chips but one, which is the
    /// default unless `chip` names it.
    pub(crate) fn variant(
        &self,
        name: &str,
        sources: &[Source],
        file: &str,
        chip: Option<&str>,
    ) -> Result<PathBuf> {
        let (_lock, folder) = (lock_folder(&self.folder)?, self.folder.join("variants").join(name));
        let chips = self.vendor.chips();
        let chip = chip.filter(|chip| chips.contains(chip)).unwrap_or(chips[0]);
        self.kernels(&folder, sources, &[chip], |source| source.name == file)?;
        Ok(folder)
    }

    /// Builds the C++ files of some `parts` as a single unit, which is quickest. The `options` are
    /// the preprocessor's.
    fn library(&self, parts: &[&str], name: &str, options: &[OsString]) -> Result<()> {
        let (library, root) = (self.folder.join(name), workspace::path("tools/stand-ins/gpu"));
        let soname = name.rsplit('/').next().unwrap_or(name);
        let flags = format!("{LIBRARY_FLAGS} -Wl,-soname,{soname}");
        let mut preprocess = compiler(&flags);
        preprocess.args(options).arg("-I").arg(workspace::path("gpu-kernels/kernels"));
        preprocess.arg("-I").arg(root.join(self.vendor.runtime()));
        for part in parts {
            for file in files(&root.join(part), &["cc"])? {
                preprocess.arg("-include").arg(file);
            }
        }
        self.compile(&process::output(preprocess.args(["-E", "-xc++", "-"]))?, &flags, &library)?;
        // Loaders try the name without a version first, and must not find a real library by it.
        link(soname, &library.with_extension(""))
    }

    /// Makes `folder` hold a library for each `.cu` among `sources` that is `wanted`. One that sends
    /// gets a library for each version of `rma.cuh`, and one that depends on the chip gets one for
    /// each of `chips`. The cards' versions are built only for the first of those.
    fn kernels(
        &self,
        folder: &Path,
        sources: &[Source],
        chips: &[&str],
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
            // Side by side, as the real compiler sees them.
            let copies = folder.join("sources").join(version);
            fs::create_dir_all(&copies)?;
            for source in sources {
                let text = if source.name == "rma.cuh" { &header.text } else { &source.text };
                fs::write(copies.join(&source.name), text)?;
                let Some(stem) = source.name.strip_suffix(".cu") else { continue };
                let is_default = version == RMA_HEADERS[0];
                if !wanted(source) || !(is_default || source.sends(sources)) {
                    continue;
                }
                let count =
                    if is_default && source.depends_on_chip(sources) { chips.len() } else { 1 };
                for chip in &chips[..count] {
                    let library = libraries.join(format!("{stem}-{version}-{chip}.so"));
                    stale.retain(|path| *path != library);
                    due.push(Build { source, copies: copies.clone(), chip, library });
                }
            }
        }
        in_parallel(&due, |build| self.kernel(build, sources))?;
        Ok(stale.iter().try_for_each(fs::remove_file)?)
    }

    /// Builds a source that is among `all`.
    fn kernel(&self, build: &Build, all: &[Source]) -> Result<()> {
        let Build { source, copies, chip, library } = build;
        let mut preprocess = compiler(KERNEL_FLAGS);
        preprocess
            .args(self.vendor.macros(chip))
            .arg("-I")
            .arg(workspace::path("tools/stand-ins/gpu"));
        preprocess.arg("-I").arg(copies).arg("-include").arg(copies.join(self.vendor.header()));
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
        if source.depends_on_chip(all) {
            text += &format!(
                "extern \"C\" [[gnu::visibility(\"default\")]] const char stand_in_chip[] = {chip:?};\n"
            );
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
        let (driver, output) =
            (self.folder.join(self.vendor.library()), library.with_extension("next"));
        let mut compile = compiler(flags);
        compile.args(["-shared", "-Wl,--no-undefined", "-o"]).arg(&output).arg(&next);
        process::run(
            compile.args((library != driver).then_some(&driver)).args(["-lm", "-lc", "-lgcc"]),
        )?;
        fs::rename(output, library)?;
        Ok(fs::rename(next, built)?)
    }
}

fn folder_of(vendor: Vendor) -> Result<PathBuf> {
    Ok(workspace::target()?.join("stand-in").join(vendor.runtime()))
}

/// Where the loader must look. ROCm's own folder has the real HIP, so it stays off the path, and
/// Tenon finds hipRTC through `ROCM_PATH`.
fn loader_path(vendor: Vendor) -> Result<Vec<PathBuf>> {
    let mut path = vec![folder_of(vendor)?];
    if vendor == Vendor::Nvidia {
        path.push(install::cache("nvrtc")?.join("nvidia/cu13/lib"));
    }
    Ok(path)
}

fn link(target: impl AsRef<Path>, link: &Path) -> Result<()> {
    if fs::read_link(link).is_ok_and(|old| old == target.as_ref()) {
        return Ok(());
    }
    if link.is_symlink() {
        fs::remove_file(link)?;
    }
    Ok(std::os::unix::fs::symlink(target, link)?)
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
