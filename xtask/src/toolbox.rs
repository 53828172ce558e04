//! Installing the peers, building their drivers, and saying which versions they are.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result};

use crate::{process, workspace};

const GLOO_PACKAGE: &str = "libgloo-dev";
const CONDA_PACKAGES: [&str; 4] = ["python=3.12", "pytorch-cpu", "openmpi", "numpy"];

/// The peers' programs, ready to run.
pub(crate) struct Toolbox {
    /// A conda environment. It is about 2 GB, so it lives outside the checkout.
    environment: PathBuf,
    drivers: PathBuf,
}

impl Toolbox {
    pub(crate) fn prepare() -> Result<Self> {
        let toolbox = Self::locate()?;
        install_gloo()?;
        toolbox.install_conda()?;
        toolbox.build()?;
        Ok(toolbox)
    }

    fn locate() -> Result<Self> {
        let cache =
            env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
        let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
        Ok(Self {
            environment: cache.context("set HOME or XDG_CACHE_HOME")?.join("tenon/peers"),
            drivers: workspace::target()?.join("peers"),
        })
    }

    /// A program of the conda environment.
    pub(crate) fn program(&self, name: &str) -> PathBuf {
        self.environment.join("bin").join(name)
    }

    pub(crate) fn driver(&self, name: &str) -> PathBuf {
        self.drivers.join(name)
    }

    /// One sentence on the hardware and the peers' versions.
    pub(crate) fn describe(&self) -> String {
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model =
            cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        let model = model.map_or(env::consts::ARCH, |(_, model)| model.trim());
        let gloo = answer(Command::new("dpkg-query").args(["-Wf", "${Version}", GLOO_PACKAGE]));
        let [mpi, torch, gloo] =
            [self.conda_version("openmpi"), self.conda_version("pytorch"), gloo]
                .map(|version| version.unwrap_or("of unknown version".into()));
        format!("{} CPUs ({model}); Open MPI {mpi}, PyTorch {torch}, Gloo {gloo}.\n", cpus())
    }

    fn install_conda(&self) -> Result<()> {
        if ["openmpi", "pytorch"].iter().any(|package| self.conda_version(package).is_none()) {
            let mut micromamba = Command::new("micromamba");
            micromamba.args(["create", "--yes", "--channel", "conda-forge", "--prefix"]);
            process::run(micromamba.arg(&self.environment).args(CONDA_PACKAGES))
                .context("cannot install Open MPI and PyTorch, which takes micromamba on PATH")?;
        }
        Ok(())
    }

    fn build(&self) -> Result<()> {
        fs::create_dir_all(&self.drivers)?;
        let compile = |compiler: &mut Command, source: &str, libraries: &[&str]| {
            compiler.args(["-O3", "-march=native", "-Wall"]);
            compiler.arg(workspace::path("xtask/peers").join(source)).args(libraries);
            process::run(compiler.arg("-o").arg(self.driver(source).with_extension("")))
        };
        // The wrapper would otherwise call conda's compiler, which is not installed.
        compile(Command::new(self.program("mpicc")).env("OMPI_CC", "cc"), "mpi.c", &[])?;
        compile(&mut Command::new("c++"), "gloo.cc", &["-lgloo", "-pthread"])?;
        compile(&mut Command::new("cc"), "bare_loop.c", &[])
    }

    /// Conda records each package in a file called `NAME-VERSION-BUILD.json`.
    fn conda_version(&self, package: &str) -> Option<String> {
        fs::read_dir(self.environment.join("conda-meta")).ok()?.flatten().find_map(|entry| {
            let file = entry.file_name();
            let (name, version) = file.to_str()?.rsplit_once('-')?.0.rsplit_once('-')?;
            (name == package).then(|| version.to_owned())
        })
    }
}

/// The folder of PyTorch's and Open MPI's programs, which are installed if need be.
pub(crate) fn conda_programs() -> Result<PathBuf> {
    let toolbox = Toolbox::locate()?;
    toolbox.install_conda()?;
    Ok(toolbox.environment.join("bin"))
}

fn install_gloo() -> Result<()> {
    if !Path::new("/usr/include/gloo/allreduce.h").exists() {
        process::run(Command::new("apt-get").args(["install", "--yes", GLOO_PACKAGE]))
            .with_context(|| format!("Gloo is missing; install {GLOO_PACKAGE} as root"))?;
    }
    Ok(())
}

/// How many CPUs this program and its children may use.
pub(crate) fn cpus() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

fn answer(command: &mut Command) -> Option<String> {
    let captured = process::capture(command, Duration::from_secs(10)).ok()?;
    captured.check().is_ok().then_some(captured.stdout)
}
