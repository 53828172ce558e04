//! Installing the peers, building their drivers, and saying which versions they are.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, thread};

use anyhow::Result;

use crate::{install, process, workspace};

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
        install::debian(&[GLOO_PACKAGE])?;
        toolbox.install_conda()?;
        toolbox.build()?;
        Ok(toolbox)
    }

    fn locate() -> Result<Self> {
        Ok(Self {
            environment: install::cache("peers")?,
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
        let gloo = install::debian_version(GLOO_PACKAGE);
        let [mpi, torch, gloo] =
            [self.conda_version("openmpi"), self.conda_version("pytorch"), gloo]
                .map(|version| version.unwrap_or("of unknown version".into()));
        format!("{} CPUs ({model}); Open MPI {mpi}, PyTorch {torch}, Gloo {gloo}.\n", cpus())
    }

    fn install_conda(&self) -> Result<()> {
        if ["openmpi", "pytorch"].iter().any(|package| self.conda_version(package).is_none()) {
            install::conda(&self.environment, &CONDA_PACKAGES)?;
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

    fn conda_version(&self, package: &str) -> Option<String> {
        install::conda_version(&self.environment, package)
    }
}

/// The folder of PyTorch's and Open MPI's programs, which are installed if need be.
pub(crate) fn conda_programs() -> Result<PathBuf> {
    let toolbox = Toolbox::locate()?;
    toolbox.install_conda()?;
    Ok(toolbox.environment.join("bin"))
}

/// How many CPUs this program and its children may use.
pub(crate) fn cpus() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}
