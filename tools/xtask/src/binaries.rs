//! Building programs to run outside Cargo, and finding where it put them.
//!
//! Debug builds select the same packages and features as `cargo test --workspace`, so that they
//! share its artifacts and cause no rebuild.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::{install, process, workspace};

const TESTS: &str = "test --no-run";
const CROSSCHECK: &str = "tools/crosscheck";
/// What the build scripts of `rdma-sys` and `ibverbs` need. `.ci/run` reads the same file.
const CROSSCHECK_PACKAGES: &str = include_str!("../../crosscheck/debian-packages.txt");

/// A line of Cargo's output that tells of a program or a library.
#[derive(Deserialize)]
struct Artifact {
    manifest_path: PathBuf,
    target: Target,
    executable: Option<PathBuf>,
    filenames: Vec<PathBuf>,
    profile: Profile,
}

#[derive(Deserialize)]
struct Target {
    name: String,
}

#[derive(Deserialize)]
struct Profile {
    test: bool,
}

/// The test programs of the package in `folder`, among those that Cargo's `targets` options select.
pub(crate) fn tests(folder: &str, targets: &str) -> Result<Vec<PathBuf>> {
    Ok(select(build(TESTS, "", &format!("--workspace {targets}"))?, folder, true))
}

/// The `tenon` command, as the tests build it.
pub(crate) fn tenon() -> Result<PathBuf> {
    // Cargo builds a package's programs along with any of its integration tests.
    select(build(TESTS, "", "--workspace --test bench")?, "cli", false)
        .pop()
        .context("no `tenon` was built")
}

/// The `tenon` command, optimised for benchmarks.
pub(crate) fn tenon_release() -> Result<PathBuf> {
    let built = build("build", "", "--release --package tenon-cli")?;
    select(built, "cli", false).pop().context("no `tenon` was built")
}

/// These programs and examples, optimised, in the same order.
pub(crate) fn release(names: &[&str]) -> Result<Vec<PathBuf>> {
    let built = build("build", "", "--release --bins --examples")?;
    let find = |name: &&str| {
        let named = built.iter().filter(|artifact| artifact.target.name == *name);
        let program = named.filter_map(|artifact| artifact.executable.clone()).next();
        program.with_context(|| format!("no `{name}` was built"))
    };
    names.iter().map(find).collect()
}

pub(crate) fn example(name: &str) -> Result<PathBuf> {
    let programs = select(build("build", "", &format!("--workspace --example {name}"))?, "", false);
    programs.into_iter().next().with_context(|| format!("no `{name}` was built"))
}

pub(crate) fn soak() -> Result<PathBuf> {
    // With an example, Cargo gives the crates the features that the tests do.
    let built = build("build", "", "--workspace --example hello --bin soak")?;
    select(built, "tools/soak", false).pop().context("no `soak` was built")
}

/// The options with which `rustc` or `rustdoc` links to the tests' builds of these `crates`, which
/// the root package or its examples must use.
pub(crate) fn library_options(crates: &[&str]) -> Result<Vec<String>> {
    let built = build("build", "", "--workspace --example hello")?;
    let files = || built.iter().flat_map(|it| it.filenames.iter().map(|file| (&it.target, file)));
    let folders = BTreeSet::from_iter(files().filter_map(|(_, file)| file.parent()));
    let mut options =
        Vec::from_iter(folders.iter().map(|folder| format!("-Ldependency={}", folder.display())));
    for name in crates {
        let found = Vec::from_iter(files().filter(|(target, file)| {
            target.name == *name && file.extension().is_some_and(|kind| kind == "rlib")
        }));
        let [(_, library)] = found[..] else {
            bail!("the examples are built with {} libraries called `{name}`", found.len());
        };
        options.push(format!("--extern={name}={}", library.display()));
    }
    Ok(options)
}

/// The test programs of `tools/crosscheck`, which is a workspace of its own.
pub(crate) fn crosscheck() -> Result<Vec<PathBuf>> {
    install::debian(&Vec::from_iter(CROSSCHECK_PACKAGES.lines()))?;
    Ok(select(build(TESTS, CROSSCHECK, "--tests")?, CROSSCHECK, true))
}

/// Fails unless the output of test programs shows that a test ran.
pub(crate) fn some_passed(output: &str) -> Result<()> {
    let mut results = output.lines().filter_map(|line| line.strip_prefix("test result: ok. "));
    ensure!(results.any(|result| !result.starts_with("0 passed")), "no test ran");
    Ok(())
}

/// Runs a Cargo `command` in `folder`, and returns what it built or found up to date.
fn build(command: &str, folder: &str, options: &str) -> Result<Vec<Artifact>> {
    let mut cargo = workspace::cargo();
    cargo
        .args(command.split_whitespace())
        .args(["--quiet", "--message-format=json-render-diagnostics"]);
    cargo.args(options.split_whitespace()).current_dir(workspace::path(folder));
    let messages = process::output(&mut cargo)?;
    Ok(messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
}

/// The programs of the package in `folder`: its tests if `test` is set, and else the others.
fn select(artifacts: Vec<Artifact>, folder: &str, test: bool) -> Vec<PathBuf> {
    let manifest = workspace::path(folder).join("Cargo.toml");
    let wanted = |built: &Artifact| built.manifest_path == manifest && built.profile.test == test;
    let mut programs: Vec<_> =
        artifacts.into_iter().filter(wanted).filter_map(|built| built.executable).collect();
    programs.sort();
    programs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_of_no_test_fails() {
        let none = "test result: ok. 0 passed; 0 failed\n";
        assert!(some_passed("").is_err() && some_passed(none).is_err());
        some_passed(&format!("{none}test result: ok. 10 passed; 0 failed\n")).unwrap();
    }
}
