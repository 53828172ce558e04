//! `cargo xtask cuda` and `cargo xtask hip`.

pub(crate) mod bundle;
mod entries;
mod planted;
pub(crate) mod sources;
mod stand_in;
mod vendor;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub(crate) use self::stand_in::StandIn;
pub(crate) use self::vendor::Vendor;
use crate::{binaries, process, rocm, workspace};

/// The stand-in's mode in which all of a context's streams share one hardware queue.
const ONE_QUEUE: &str = "STAND_IN_ONE_QUEUE";
/// The one in which a kernel's stores stay hidden until a fence, a release or its end.
const DELAY_STORES: &str = "STAND_IN_DELAY_STORES";
/// The test program that also uses the other vendor's stand-in.
const BOTH_VENDORS: &str = "vendors";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only the tests whose names contain this
    filter: Option<String>,

    /// Leave out the tests whose names contain this
    #[arg(long, conflicts_with = "planted")]
    skip: Option<String>,

    /// Only plant bugs in the kernels: those whose names contain the filter
    #[arg(long)]
    planted: bool,

    /// The seconds after which a test program is stopped
    #[arg(long, default_value_t = 600)]
    limit: u32,

    /// Run this on the stand-in instead
    #[arg(last = true, conflicts_with_all = ["filter", "skip", "planted"])]
    command: Vec<OsString>,
}

pub(crate) fn run(vendor: Vendor, args: &Args) -> Result<()> {
    let stand_in = StandIn::prepare(vendor)?;
    if let [program, arguments @ ..] = &args.command[..] {
        let error = Command::new(program).args(arguments).envs(stand_in.environment()?).exec();
        return Err(error).with_context(|| format!("cannot start {program:?}"));
    }
    let filter = args.filter.as_deref().unwrap_or_default();
    if !args.planted {
        let mut choice = vec![filter.to_owned(), vendor.skip_other()];
        choice.extend(args.skip.iter().map(|name| format!("--skip={name}")));
        run_tests(&stand_in, &choice, args.limit)?;
    }
    if args.planted || args.filter.is_none() {
        println!("\n-- planted bugs");
        planted::check(&stand_in, filter, args.limit)?;
    }
    if !args.planted && args.filter.is_none() {
        println!("\n-- the bundle");
        bundle::rehearse(&stand_in)?;
    }
    Ok(())
}

/// Builds both stand-ins, and returns the variables by which Python's tests put a rank on one.
pub(crate) fn variables_for_pytest() -> Result<Vec<(&'static str, OsString)>> {
    let (cuda, hip) = (StandIn::prepare(Vendor::Nvidia)?, StandIn::prepare(Vendor::Amd)?);
    Ok(vec![
        ("STAND_IN_LIBRARY_PATH", cuda.library_path()?),
        ("STAND_IN_AMD_LIBRARY_PATH", hip.library_path()?),
        ("STAND_IN_ROCM_PATH", rocm::install()?.into()),
    ])
}

/// Runs the ignored tests that the harness's arguments `choice` select.
fn run_tests(stand_in: &StandIn, choice: &[String], seconds: u32) -> Result<()> {
    let (mut output, mut failed) = (String::new(), Vec::new());
    for program in test_programs()? {
        let names = listed_tests(&program, choice)?;
        if names.is_empty() {
            continue;
        }
        if target_name(&program) == Some(BOTH_VENDORS) {
            StandIn::prepare(stand_in.vendor.other())?;
        }
        let mut usual = ignored_tests(stand_in, &program, seconds)?;
        usual.args(choice);
        let mut runs = vec![(program.display().to_string(), usual)];
        let names = Vec::from_iter(names.iter().filter(|name| name.contains("stress")));
        if !names.is_empty() {
            let mut strict = ignored_tests(stand_in, &program, seconds)?;
            strict.arg("--exact").args(names).env(ONE_QUEUE, "1").env(DELAY_STORES, "1");
            runs.push((format!("{} with one queue and delayed stores", program.display()), strict));
        }
        for (title, tests) in runs {
            println!("\n-- {title}");
            match process::watch(tests) {
                Ok(printed) => output += &printed,
                Err(error) => failed.push(format!("{title} ({error})")),
            }
        }
    }
    ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
    binaries::some_passed(&output)
}

fn listed_tests(program: &Path, choice: &[String]) -> Result<Vec<String>> {
    let list = process::output(Command::new(program).args(["--ignored", "--list"]).args(choice))?;
    Ok(list.lines().filter_map(|line| line.strip_suffix(": test")).map(String::from).collect())
}

/// A test program's name, less the hash that Cargo ends it with.
fn target_name(program: &Path) -> Option<&str> {
    Some(program.file_name()?.to_str()?.rsplit_once('-')?.0)
}

/// The programs whose ignored tests need a GPU, or its compiler.
fn test_programs() -> Result<Vec<PathBuf>> {
    let mut programs = binaries::tests("gpu-kernels", "--tests")?;
    if workspace::path("cli/tests/cuda.rs").exists() {
        programs.extend(binaries::tests("cli", "--test cuda")?);
    }
    Ok(programs)
}

fn ignored_tests(stand_in: &StandIn, program: &Path, seconds: u32) -> Result<Command> {
    let mut tests = Command::new("timeout");
    tests.args(["--kill-after=10", &seconds.to_string()]).arg(program).arg("--ignored");
    tests.envs(stand_in.environment()?);
    Ok(tests)
}
