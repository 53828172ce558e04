//! `cargo xtask python`: the wheel, and checking it as a user would get it.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::{process, toolbox, workspace};

const CHECKERS: [&str; 4] = ["mypy", "pytest", "pytest-timeout", "ruff"];
const MYPY: &str = "mypy python/tenon python/_tenon_torch python/examples";

/// Runs where neither PyTorch nor NumPy is installed.
const ALONE: &str = "
import array, importlib.util, tenon
assert not any(map(importlib.util.find_spec, ['numpy', 'torch']))
numbers, out = array.array('f', [1, 2]), array.array('f', [0, 0])
tenon.connect().all_gather(numbers, out)
assert out == numbers
";

/// Builds the wheel, installs it in a fresh environment, and lints and tests it with real PyTorch.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Skip the linters, and pass these to pytest, such as -k ddp
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    pytest: Vec<String>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let (python, wheel) = Environment::with_tenon()?;
    python.install(CHECKERS)?;
    if args.pytest.is_empty() {
        for line in ["ruff check", "ruff format --check", MYPY] {
            let mut linter = python.command();
            process::run(linter.arg("-m").args(line.split(' ')).current_dir(workspace::path("")))?;
        }
        // The one wheel must also suit another version of Python.
        Environment::try_alone(wheel)?;
    }
    let mut pytest = python.command();
    pytest.args(["-m", "pytest", "-rs", "-p", "no:cacheprovider", "--durations=5"]);
    pytest.arg(workspace::path("python/tests")).args(&args.pytest);
    let output = process::watch(pytest)?;
    ensure!(!output.contains("SKIPPED"), "this environment should lack nothing that a test needs");
    Ok(())
}

/// A virtual environment outside the checkout, which is deleted with this.
pub(crate) struct Environment(TempDir);

impl Environment {
    /// One that sees the peers' PyTorch, and has a wheel that was built just now.
    pub(crate) fn with_tenon() -> Result<(Self, PathBuf)> {
        let base = toolbox::conda_programs()?.join("python");
        let this = Self::new(&base, &["--system-site-packages"])?;
        this.install(["maturin"])?;
        let wheel = this.build()?;
        this.install([&wheel])?;
        Ok((this, wheel))
    }

    /// Installs Tenon from `source` where there is nothing else, and makes a call.
    pub(crate) fn try_alone(source: impl AsRef<OsStr>) -> Result<()> {
        let bare = Self::new("python3".as_ref(), &[])?;
        bare.install([source])?;
        process::run(bare.command().args(["-c", ALONE]))
    }

    fn new(python: &Path, flags: &[&str]) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        process::run(Command::new(python).args(["-m", "venv"]).args(flags).arg(folder.path()))?;
        Ok(Self(folder))
    }

    pub(crate) fn python(&self) -> PathBuf {
        self.0.path().join("bin/python")
    }

    /// Its Python, in a folder from which the sources cannot be imported.
    fn command(&self) -> Command {
        let mut command = Command::new(self.python());
        command.current_dir(&self.0).env_remove("PYTHONPATH");
        command
    }

    fn install(&self, packages: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
        let mut pip = self.command();
        pip.args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]);
        process::run(pip.args(packages))
    }

    fn build(&self) -> Result<PathBuf> {
        let folder = self.0.path().join("wheels");
        let mut maturin = Command::new(self.0.path().join("bin/maturin"));
        maturin.args(["build", "--release", "--locked", "--out"]).arg(&folder);
        process::run(maturin.current_dir(workspace::path("")))?;
        let wheel = fs::read_dir(folder)?.next().context("maturin made no wheel")??.path();
        ensure!(wheel.to_string_lossy().contains("-abi3-"), "{wheel:?} is not an abi3 wheel");
        Ok(wheel)
    }
}
