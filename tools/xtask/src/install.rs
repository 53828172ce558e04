//! Getting packages from Debian, conda-forge and PyPI. Nothing is fetched that is already there.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use etcetera::BaseStrategy;

use crate::process;

/// The user's cache folder: `$XDG_CACHE_HOME`, or else `~/.cache`.
pub(crate) fn cache_home() -> Result<PathBuf> {
    Ok(etcetera::choose_base_strategy().context("set HOME")?.cache_dir())
}

/// Where to keep something that is too large for the checkout, or that checkouts can share.
pub(crate) fn cache(name: &str) -> Result<PathBuf> {
    Ok(cache_home()?.join("tenon").join(name))
}

/// Installs those of Debian's `packages` that are missing.
pub(crate) fn debian(packages: &[&str]) -> Result<()> {
    let missing: Vec<_> = packages.iter().filter(|name| debian_version(name).is_none()).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let install = ["install", "--yes", "--no-install-recommends"];
    process::run(apt_as_root().arg("update"))
        .and_then(|()| process::run(apt_as_root().args(install).args(&missing)))
        .with_context(|| format!("cannot install Debian's {missing:?}, which takes root or sudo"))
}

/// The version of a package that is installed.
pub(crate) fn debian_version(package: &str) -> Option<String> {
    let format = "${db:Status-Status} ${Version}\n";
    let answer = process::answer(Command::new("dpkg-query").args(["-Wf", format, package]))?;
    answer.lines().find_map(|line| line.strip_prefix("installed ")).map(str::to_owned)
}

/// Unpacks into `folder` the Linux kernel that Debian's `metapackage` depends on, without
/// installing it.
pub(crate) fn unpack_kernel(metapackage: &str, folder: &Path) -> Result<()> {
    if folder.exists() {
        return Ok(());
    }
    // Mirrors drop a kernel once it has a successor, so a stale index may name one that is gone.
    process::run(apt_as_root().arg("update"))?;
    let mut depends = Command::new("apt-cache");
    let depends = process::answer(depends.args(["depends", metapackage])).unwrap_or_default();
    let package = depends
        .split_whitespace()
        .find(|&word| word.starts_with("linux-image-") && word != metapackage)
        .with_context(|| format!("apt has no {metapackage}; add Debian 12's security archive"))?;

    let parent = folder.parent().context("the kernel needs a folder of its own")?;
    fs::create_dir_all(parent)?;
    let work = tempfile::tempdir_in(parent)?;
    let script = r#"apt-get download "$1" && dpkg --extract ./*.deb files"#;
    process::run(Command::new("sh").args(["-c", script, "sh", package]).current_dir(&work))?;
    Ok(fs::rename(work.path().join("files"), folder)?)
}

fn apt_as_root() -> Command {
    let mut command =
        Command::new(if rustix::process::geteuid().is_root() { "env" } else { "sudo" });
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "--quiet"]);
    command
}

/// Unpacks a wheel, given as `NAME==VERSION`, into `folder`.
pub(crate) fn pypi(folder: &Path, package: &str) -> Result<()> {
    let record = format!("{}.dist-info", package.replace('-', "_").replace("==", "-"));
    if folder.join(record).is_dir() {
        return Ok(());
    }
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "install", "--quiet", "--upgrade", "--no-deps", "--target"]);
    process::run(pip.arg(folder).arg(package))
        .with_context(|| format!("cannot install {package}, which takes Python 3 with pip"))
}

/// Installs packages into a conda environment, which is made if need be.
pub(crate) fn conda(environment: &Path, packages: &[&str]) -> Result<()> {
    let mut micromamba = Command::new("micromamba");
    let verb = if environment.join("conda-meta").is_dir() { "install" } else { "create" };
    micromamba.args([verb, "--yes", "--channel", "conda-forge", "--prefix"]);
    process::run(micromamba.arg(environment).args(packages))
        .with_context(|| format!("cannot install {packages:?}, which takes micromamba on PATH"))
}

/// Installs one package into a conda environment, unless that has it already.
pub(crate) fn conda_once(environment: &Path, package: &str, version: &str) -> Result<()> {
    match conda_version(environment, package) {
        Some(_) => Ok(()),
        None => conda(environment, &[&format!("{package}={version}")]),
    }
}

/// The installed version of `package`. Conda records each package in a file called
/// `NAME-VERSION-BUILD.json`.
pub(crate) fn conda_version(environment: &Path, package: &str) -> Option<String> {
    fs::read_dir(environment.join("conda-meta")).ok()?.flatten().find_map(|entry| {
        let file = entry.file_name();
        let (name, version) = file.to_str()?.rsplit_once('-')?.0.rsplit_once('-')?;
        (name == package).then(|| version.to_owned())
    })
}
