//! `cargo xtask cuda`.

pub(crate) mod bundle;
mod entries;
mod planted;
pub(crate) mod stand_in;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub(crate) use self::stand_in::StandIn;
use crate::{binaries, process, workspace};

/// The stand-in's mode in which all of a context's streams share one hardware queue.
const ONE_QUEUE: &str = "STAND_IN_ONE_QUEUE";
/// The one in which a kernel's stores stay hidden until a fence, a release or its end.
const DELAY_STORES: &str = "STAND_IN_DELAY_STORES";

/// Compiles every kernel with NVRTC, and runs the GPU tests on a stand-in for the driver.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only the tests whose names contain this
    filter: Option<String>,

    /// Only plant bugs in the kernels: those whose names contain the filter
    #[arg(long)]
    planted: bool,

    /// The seconds after which a test program is stopped
    #[arg(long, default_value_t = 300)]
    limit: u32,

    /// Run this on the stand-in instead
    #[arg(last = true, conflicts_with_all = ["filter", "planted"])]
    command: Vec<OsString>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let stand_in = StandIn::prepare()?;
    if let [program, arguments @ ..] = &args.command[..] {
        let error = Command::new(program).args(arguments).envs(stand_in.environment()?).exec();
        return Err(error).with_context(|| format!("cannot start {program:?}"));
    }
    let filter = args.filter.as_deref().unwrap_or_default();
    if !args.planted {
        run_tests(&stand_in, filter, args.limit)?;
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

/// Builds the stand-in, and returns the `LD_LIBRARY_PATH` that puts a program on it.
pub(crate) fn library_path() -> Result<OsString> {
    let mut variables = StandIn::prepare()?.environment()?.into_iter();
    let (_, path) = variables.find(|(name, _)| *name == "LD_LIBRARY_PATH").context("no path")?;
    Ok(path)
}

fn run_tests(stand_in: &StandIn, filter: &str, seconds: u32) -> Result<()> {
    let (mut output, mut failed) = (String::new(), Vec::new());
    for program in test_programs()? {
        let mut usual = ignored_tests(stand_in, &program, seconds)?;
        usual.arg(filter);
        let mut runs = vec![(program.display().to_string(), usual)];
        let names = stress_tests(&program, filter)?;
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

/// The program's ignored tests whose names contain both `stress` and `filter`.
fn stress_tests(program: &Path, filter: &str) -> Result<Vec<String>> {
    let list = process::output(Command::new(program).args(["--ignored", "--list", "stress"]))?;
    let names = list.lines().filter_map(|line| line.strip_suffix(": test"));
    Ok(names.filter(|name| name.contains(filter)).map(String::from).collect())
}

/// The programs whose ignored tests need a GPU, or NVRTC.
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
