//! Virtual environments outside the checkout.
//!
//! uv fills them with hard links into its cache, so a new one takes seconds even with PyTorch's
//! gigabytes in it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::Result;
use tempfile::TempDir;

use crate::{install, process};

const UV: &str = "uv==0.14.0";

/// Which PyTorch to take from PyPI.
#[derive(clap::Args)]
pub(crate) struct Torch {
    /// Use PyPI's newest PyTorch of this series, such as 2.11, instead of the newest of all
    #[arg(long = "torch", value_name = "VERSION")]
    series: Option<String>,
}

impl Torch {
    pub(crate) fn is_newest(&self) -> bool {
        self.series.is_none()
    }

    fn requirement(&self) -> String {
        self.series.as_ref().map_or("torch".into(), |series| format!("torch=={series}.*"))
    }
}

/// A Python virtual environment.
pub(crate) struct Environment {
    folder: PathBuf,
    /// Deletes the folder when dropped.
    _temporary: Option<TempDir>,
}

impl Environment {
    /// An empty environment, which is deleted when it is dropped.
    pub(crate) fn new(python: &Path) -> Result<Self> {
        // Hard links need the file system of uv's cache, and /tmp is often another.
        let parent = install::cache("environments")?;
        fs::create_dir_all(&parent)?;
        let folder = tempfile::tempdir_in(parent)?;
        Self { folder: folder.path().into(), _temporary: Some(folder) }.create(python)
    }

    /// An environment that keeps its place and its packages from run to run.
    pub(crate) fn lasting(name: &str) -> Result<Self> {
        let this = Self { folder: install::cache(name)?, _temporary: None };
        if this.program("python").exists() { Ok(this) } else { this.create("python3".as_ref()) }
    }

    /// A new environment with the wheel, PyTorch and NumPy.
    pub(crate) fn with_tenon(wheel: &Path, torch: &Torch) -> Result<Self> {
        let this = Self::new("python3".as_ref())?;
        // Without the flag, uv may choose from a cached list of releases.
        this.install(["--refresh-package=torch", &torch.requirement(), "numpy"])?;
        this.install([wheel])?;
        eprintln!("Installed PyTorch {}", this.version("torch")?);
        Ok(this)
    }

    fn create(self, python: &Path) -> Result<Self> {
        process::run(uv()?.args(["venv", "--python"]).arg(python).arg(&self.folder))?;
        Ok(self)
    }

    pub(crate) fn install(&self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
        let python = self.program("python");
        process::run(uv()?.args(["pip", "install", "--python"]).arg(python).args(arguments))
    }

    pub(crate) fn version(&self, package: &str) -> Result<String> {
        let script = "import importlib.metadata as m, sys; print(m.version(sys.argv[1]), end='')";
        process::output(self.command().args(["-c", script, package]))
    }

    /// The folder of its programs.
    pub(crate) fn programs(&self) -> PathBuf {
        self.folder.join("bin")
    }

    pub(crate) fn program(&self, name: &str) -> PathBuf {
        self.programs().join(name)
    }

    /// The environment's Python. It runs outside the checkout, so that `import tenon` finds the
    /// installed wheel and not the sources.
    pub(crate) fn command(&self) -> Command {
        let mut command = Command::new(self.program("python"));
        self.activate(command.current_dir(&self.folder));
        command
    }

    /// Has `command` and its children use this environment's programs and packages.
    pub(crate) fn activate(&self, command: &mut Command) {
        let mut path = self.programs().into_os_string();
        path.extend([":".into(), env::var_os("PATH").unwrap_or_default()]);
        command.env("PATH", path).env_remove("PYTHONPATH");
        // uv installs no bytecode, so without a cache every process would compile PyTorch again.
        command.env_remove("PYTHONDONTWRITEBYTECODE");
    }
}

fn uv() -> Result<Command> {
    let folder = install::cache("uv")?;
    install::pypi(&folder, UV)?;
    let mut uv = Command::new(folder.join("bin/uv"));
    // The system's certificates cover a company's proxy, which uv's built-in ones do not.
    uv.args(["--quiet", "--system-certs", "--no-python-downloads"]);
    Ok(uv)
}
