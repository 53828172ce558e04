//! Bugs that are planted in copies of the real kernels, to show that the tests would catch them.

mod channel;
mod collective;
mod ep;
mod gemm;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::sources::{self, Source};
use super::{StandIn, Vendor, ignored_tests, target_name};
use crate::{binaries, process};

/// A test called `name`, in the test program `part`.
struct Test {
    part: &'static str,
    name: &'static str,
}

struct Bug {
    name: &'static str,
    /// The vendors on whose stand-ins it is planted.
    on: &'static [Vendor],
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

const NVIDIA: &[Vendor] = &[Vendor::Nvidia];
const AMD: &[Vendor] = &[Vendor::Amd];
const BOTH: &[Vendor] = &Vendor::ALL;

/// Starts a mode that picks the chip, such as `STAND_IN_ARCHITECTURE=gfx90a`.
const ARCHITECTURE: &str = "STAND_IN_ARCHITECTURE=";

const WRONG_RESULT: &str = "assertion `left == right` failed";

const TABLES: &[&[Bug]] = &[channel::BUGS, collective::BUGS, ep::BUGS, gemm::BUGS];

fn bugs() -> impl Iterator<Item = &'static Bug> {
    TABLES.iter().copied().flatten()
}

/// Plants the vendor's bugs whose names contain `filter`, one at a time.
pub(super) fn check(stand_in: &StandIn, filter: &str, seconds: u32) -> Result<()> {
    let is_wanted = |bug: &&Bug| bug.on.contains(&stand_in.vendor) && bug.name.contains(filter);
    let bugs: Vec<_> = bugs().filter(is_wanted).collect();
    ensure!(!bugs.is_empty(), "no planted bug has {filter:?} in its name");
    let targets = String::from_iter(bugs.iter().map(|bug| format!("--test {} ", bug.test.part)));
    let (programs, sources) = (binaries::tests("gpu-kernels", &targets)?, sources::all()?);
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
        let is_its = |program: &&PathBuf| target_name(program) == Some(part);
        let program = programs.iter().find(is_its).context("its test program is gone")?;
        let mut test = ignored_tests(stand_in, program, seconds)?;
        test.args(["--exact", name]);
        test.envs(self.modes.iter().map(|mode| mode.split_once('=').unwrap_or((mode, "1"))));
        // `ignored_tests` sets the limit that counts.
        let limit = Duration::from_secs(u64::from(seconds) + 60);
        let sound = process::capture(&mut test, limit)?;
        let passed = sound.check().and_then(|()| binaries::some_passed(&sound.stdout));
        passed.context("its test must pass without it")?;

        let chip = self.modes.iter().find_map(|mode| mode.strip_prefix(ARCHITECTURE));
        let kernels = stand_in.variant(self.name, &self.plant(sources)?, self.rebuild, chip)?;
        let broken = process::capture(test.env("STAND_IN_KERNELS", kernels), limit)?;
        let failure = broken.check().err().context("its test passed")?;
        let said = format!("{}{failure}", broken.stdout);
        ensure!(said.contains(self.symptom), "the failure lacks {:?}:\n{said}", self.symptom);
        Ok(())
    }

    fn plant(&self, sources: &[Source]) -> Result<Vec<Source>> {
        sources::change(sources.to_vec(), self.file, self.change)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bug_applies_to_the_kernels_as_they_are() {
        let sources = sources::all().unwrap();
        for bug in bugs() {
            bug.plant(&sources).unwrap();
        }
    }
}
