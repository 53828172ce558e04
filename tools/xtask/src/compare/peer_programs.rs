//! Installing the peers, building their drivers, and saying which versions they are.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::machine;
use super::zentorch::Zentorch;
use crate::{install, process, workspace};

const GLOO_PACKAGE: &str = "libgloo-dev";
const CONDA_PACKAGES: [&str; 5] = ["python=3.12", "pytorch-cpu", "openmpi", "mpi4py", "numpy"];

/// The peers' programs, ready to run.
pub(crate) struct PeerPrograms {
    /// A conda environment. It is about 2 GB, so it lives outside the checkout.
    environment: PathBuf,
    /// The folder of the drivers that are compiled from C and C++.
    drivers: PathBuf,
    zentorch: Option<Zentorch>,
}

impl PeerPrograms {
    pub(crate) fn prepare(with_zentorch: bool) -> Result<Self> {
        let zentorch = with_zentorch.then(Zentorch::prepare).transpose()?;
        let this = Self { zentorch, ..Self::locate()? };
        install::debian(&[GLOO_PACKAGE])?;
        this.install_conda()?;
        this.build()?;
        Ok(this)
    }

    fn locate() -> Result<Self> {
        Ok(Self {
            environment: install::cache("peers")?,
            drivers: workspace::target()?.join("peers"),
            zentorch: None,
        })
    }

    /// A program of the conda environment.
    pub(crate) fn program(&self, name: &str) -> PathBuf {
        self.environment.join("bin").join(name)
    }

    pub(crate) fn driver(&self, name: &str) -> PathBuf {
        self.drivers.join(name)
    }

    pub(crate) fn zentorch(&self) -> Result<&Zentorch> {
        self.zentorch.as_ref().context("zentorch was not prepared for this case")
    }

    /// The hardware and the peers' versions.
    pub(crate) fn describe(&self) -> String {
        let gloo = install::debian_version(GLOO_PACKAGE);
        let [mpi, torch, gloo] =
            [self.conda_version("openmpi"), self.conda_version("pytorch"), gloo]
                .map(|version| version.unwrap_or("of unknown version".into()));
        format!("{}; Open MPI {mpi}, PyTorch {torch}, Gloo {gloo}", machine::describe())
    }

    fn install_conda(&self) -> Result<()> {
        let mut names = CONDA_PACKAGES.iter().filter_map(|package| package.split('=').next());
        if names.any(|name| self.conda_version(name).is_none()) {
            install::conda(&self.environment, &CONDA_PACKAGES)?;
        }
        Ok(())
    }

    fn build(&self) -> Result<()> {
        fs::create_dir_all(&self.drivers)?;
        let compile = |compiler: &mut Command, source: &str, libraries: &[&str]| {
            compiler.args(["-O3", "-march=native", "-Wall"]);
            compiler.arg(workspace::path("tools/xtask/peers").join(source)).args(libraries);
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
    let programs = PeerPrograms::locate()?;
    programs.install_conda()?;
    Ok(programs.environment.join("bin"))
}
