//! Bugs that are planted in copies of the real kernels, to show that the tests would catch them.

mod channel;
mod collective;
mod ep;
mod gemm;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::stand_in::{self, Source};
use super::{StandIn, ignored_tests};
use crate::{binaries, process};

/// A test called `name`, in the test program `part`.
struct Test {
    part: &'static str,
    name: &'static str,
}

struct Bug {
    name: &'static str,
    file: &'static str,
    /// Text that the file has exactly once, and what takes its place.
    change: [&'static str; 2],
    /// The `.cu` file that is built again with the change. It is `file`, or includes it.
    rebuild: &'static str,
    /// The stand-in's modes in which the test runs, such as [`super::DELAY_STORES`], and any other
    /// variable as `NAME=value`.
    modes: &'static [&'static str],
    test: Test,
    /// What the failure must say, so that no other failure counts.
    symptom: &'static str,
}

const WRONG_RESULT: &str = "assertion `left == right` failed";

const TABLES: &[&[Bug]] = &[channel::BUGS, collective::BUGS, ep::BUGS, gemm::BUGS];

fn bugs() -> impl Iterator<Item = &'static Bug> {
    TABLES.iter().copied().flatten()
}

/// Plants the bugs whose names contain `filter`, one at a time.
pub(super) fn check(stand_in: &StandIn, filter: &str, seconds: u32) -> Result<()> {
    let bugs: Vec<_> = bugs().filter(|bug| bug.name.contains(filter)).collect();
    ensure!(!bugs.is_empty(), "no planted bug has {filter:?} in its name");
    let targets = String::from_iter(bugs.iter().map(|bug| format!("--test {} ", bug.test.part)));
    let (programs, sources) = (binaries::tests("gpu-kernels", &targets)?, stand_in::sources()?);
    let mut missed = Vec::new();
    for bug in bugs {
        match bug.is_caught(stand_in, &programs, &sources, seconds) {
            Ok(()) => println!("{} fails {}", bug.name, bug.test.name),
            Err(error) => {
                eprintln!("{} was not caught: {error:#}", bug.name);
                missed.push(bug.name);
            }
        }
    }
    ensure!(missed.is_empty(), "these planted bugs were not caught: {}", missed.join(", "));
    Ok(())
}

impl Bug {
    fn is_caught(
        &self,
        stand_in: &StandIn,
        programs: &[PathBuf],
        sources: &[Source],
        seconds: u32,
    ) -> Result<()> {
        let Test { part, name } = self.test;
        let is_its = |program: &&PathBuf| {
            let file = program.file_name().and_then(|file| file.to_str()?.rsplit_once('-'));
            file.is_some_and(|(target, _hash)| target == part)
        };
        let program = programs.iter().find(is_its).context("its test program is gone")?;
        let mut test = ignored_tests(stand_in, program, seconds)?;
        test.args(["--exact", name]);
        test.envs(self.modes.iter().map(|mode| mode.split_once('=').unwrap_or((mode, "1"))));
        // `ignored_tests` sets the limit that counts.
        let limit = Duration::from_secs(u64::from(seconds) + 60);
        let sound = process::capture(&mut test, limit)?;
        let passed = sound.check().and_then(|()| binaries::some_passed(&sound.stdout));
        passed.context("its test must pass without it")?;

        let kernels = stand_in.variant(self.name, &self.plant(sources)?, self.rebuild)?;
        let broken = process::capture(test.env("STAND_IN_KERNELS", kernels), limit)?;
        let failure = broken.check().err().context("its test passed")?;
        let said = format!("{}{failure}", broken.stdout);
        ensure!(said.contains(self.symptom), "the failure lacks {:?}:\n{said}", self.symptom);
        Ok(())
    }

    fn plant(&self, sources: &[Source]) -> Result<Vec<Source>> {
        stand_in::change(sources.to_vec(), self.file, self.change)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bug_applies_to_the_kernels_as_they_are() {
        let sources = stand_in::sources().unwrap();
        for bug in bugs() {
            bug.plant(&sources).unwrap();
        }
    }
}
