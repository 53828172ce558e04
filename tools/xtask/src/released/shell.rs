//! Runs the steps of the check in the released tree, and remembers which ones failed.
//!
//! The tree is laid out as its docs assume: today's `tenon` is `target/release/tenon`, and first on
//! `PATH`. It is the tests' debug build, since a release build would take minutes.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Result, anyhow, ensure};

use super::release::Release;
use crate::{binaries, process};

const TIME_LIMIT: Duration = Duration::from_secs(300);

pub(super) struct Shell {
    root: PathBuf,
    path: OsString,
    failed: Mutex<Vec<String>>,
}

impl Shell {
    /// `programs` is another folder to put on `PATH`.
    pub(super) fn new(release: &Release, programs: Option<&Path>) -> Result<Self> {
        let ours = release.path("target/release");
        fs::create_dir_all(ours.join("examples"))?;
        symlink(binaries::tenon()?, ours.join("tenon"))?;
        let inherited = env::var_os("PATH").unwrap_or_default();
        let folders = [ours].into_iter().chain(programs.map(Path::to_owned));
        let path = env::join_paths(folders.chain(env::split_paths(&inherited)))?;
        Ok(Self { root: release.path(""), path, failed: Mutex::default() })
    }

    pub(super) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.root).env("PATH", &self.path).env("TENON_TIMEOUT", "60s");
        command.env_remove("PYTHONPATH").env_remove("PYTHONDONTWRITEBYTECODE");
        command
    }

    /// A command that gives `line` to bash.
    pub(super) fn bash(&self, line: &str) -> Command {
        let mut bash = self.command("bash");
        bash.args(["-ec", line]);
        bash
    }

    /// Runs one step, and prints how it ended. A failure does not stop the later steps, so that one
    /// run shows all that is broken.
    pub(super) fn step(&self, name: &str, step: impl FnOnce() -> Result<()>) {
        let start = Instant::now();
        match step() {
            Ok(()) => println!("{:5.1} s  {name}", start.elapsed().as_secs_f64()),
            Err(error) => {
                println!(" FAILED  {name}\n{error:#}\n");
                self.failed.lock().unwrap().push(name.into());
            }
        }
    }

    /// Fails if any step so far has.
    pub(super) fn finish(&self) -> Result<()> {
        let failed = self.failed.lock().unwrap().join("\n");
        ensure!(failed.is_empty(), "these worked in the release, and no longer do:\n{failed}");
        Ok(())
    }
}

/// Runs `command` quietly, and returns its standard output. An error holds all that it printed.
pub(super) fn output(command: &mut Command) -> Result<String> {
    let captured = process::capture(command, TIME_LIMIT)?;
    captured.check().map_err(|error| anyhow!("{}{error}", captured.stdout))?;
    Ok(captured.stdout)
}
