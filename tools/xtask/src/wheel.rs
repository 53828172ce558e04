//! `cargo xtask wheel`: a wheel that PyPI would accept, and that installs wherever PyTorch's do.

use std::env::consts::ARCH;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::venv::Environment;
use crate::{install, process, workspace};

/// The oldest glibc that PyTorch's own wheels run on.
const GLIBC: &str = "2.28";
/// The oldest Python that `pyproject.toml` admits.
pub(crate) const OLDEST_PYTHON: &str = "3.10";

/// Builds and checks the manylinux wheel, and leaves it in target/wheels.
#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) fn run(_: &Args) -> Result<()> {
    let (wheel, folder) = (Wheel::build()?, workspace::target()?.join("wheels"));
    let copy = folder.join(&wheel.name);
    fs::create_dir_all(folder)?;
    fs::copy(wheel.path(), &copy)?;
    println!("{}", copy.display());
    Ok(())
}

/// A wheel that has passed its checks. Its file is deleted with it.
pub(crate) struct Wheel {
    folder: TempDir,
    name: String,
}

impl Wheel {
    pub(crate) fn build() -> Result<Self> {
        // Cargo builds PyO3 again if the path of Python changes.
        let tools = Environment::lasting("wheel-tools")?;
        tools.install(["maturin<2", "twine"])?;

        let (folder, sysroot) = (tempfile::tempdir()?, sysroot()?);
        let platform = format!("manylinux_{}", GLIBC.replace('.', "_"));
        let mut maturin = Command::new(tools.program("maturin"));
        tools.activate(&mut maturin);
        maturin.args(["build", "--release", "--locked", "--compatibility", &platform]);
        // The audit fails on a symbol version that is too new for the platform. It also fails on
        // a link to a library such as libibverbs, which by default it would copy into the wheel.
        maturin.args(["--auditwheel", "check", "--out"]).arg(folder.path());
        // The host's C compiler would otherwise search its own folders before the sysroot.
        maturin.arg("--").arg(format!("-Clink-arg=-L{}/usr/lib64", sysroot.display()));
        maturin.arg(format!("-Clink-arg=--sysroot={}", sysroot.display()));
        process::run(maturin.current_dir(workspace::path("")))?;

        let file = fs::read_dir(&folder)?.next().context("maturin made no wheel")??;
        let wheel = Self { folder, name: file.file_name().to_string_lossy().into() };
        let python = OLDEST_PYTHON.replace('.', "");
        let tags = format!("-cp{python}-abi3-{platform}_{ARCH}.whl");
        ensure!(wheel.name.ends_with(&tags), "{} does not end with {tags}", wheel.name);
        process::run(tools.command().args(["-m", "twine", "check", "--strict"]).arg(wheel.path()))?;
        wheel.check_symbols(&tools)?;
        Ok(wheel)
    }

    /// A function that the old glibc lacks is linked with no version, so the audit overlooks it.
    fn check_symbols(&self, tools: &Environment) -> Result<()> {
        let files = tempfile::tempdir()?;
        let mut unzip = tools.command();
        process::run(unzip.args(["-m", "zipfile", "-e"]).arg(self.path()).arg(files.path()))?;
        let module = files.path().join("tenon/_tenon.abi3.so");
        let symbols = process::output(Command::new("nm").arg("--dynamic").arg(module))?;
        let missing = unresolved(&symbols);
        ensure!(missing.is_empty(), "the module calls {missing:?}, which glibc {GLIBC} lacks");
        Ok(())
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.folder.path().join(&self.name)
    }
}

/// The symbols in `nm`'s list that the module needs, and that neither a library nor Python has.
fn unresolved(symbols: &str) -> Vec<&str> {
    let needed = symbols.lines().filter_map(|line| line.trim_start().strip_prefix("U "));
    needed
        .filter(|name| !name.contains('@') && !name.trim_start_matches('_').starts_with("Py"))
        .collect()
}

/// The libraries of the old glibc, to link against in place of the host's.
///
/// Maturin's `--zig` would do that too, but it links a second unwinder into the module. That one
/// crashes when Python ends a daemon thread at exit, since glibc unwinds the thread with libgcc's.
fn sysroot() -> Result<PathBuf> {
    let subdir = if ARCH == "x86_64" { "64" } else { ARCH };
    let (folder, package) =
        (install::cache(&format!("glibc-{GLIBC}"))?, format!("sysroot_linux-{subdir}"));
    install::conda_once(&folder, &package, GLIBC)?;
    Ok(folder.join(format!("{ARCH}-conda-linux-gnu/sysroot")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_symbol_with_no_version_must_be_weak_or_pythons() {
        let symbols = "  U PyErr_Clear\n  U _Py_Dealloc\n  U close_range\n  w gettid\n  \
                       U memcpy@GLIBC_2.14\n";
        assert_eq!(unresolved(symbols), ["close_range"]);
    }
}
