//! `cargo xtask gpu-bundle`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{StandIn, test_programs};
use crate::{binaries, install, process, workspace};

const MOST_MIB: u64 = 50;
/// The command and the examples, which a real bundle takes from a release build.
const PROGRAMS: [&str; 3] = ["tenon", "device_put", "moe_layer"];
/// The most that those may take of [`MOST_MIB`]. A rehearsal has larger, unoptimised ones.
const PROGRAMS_MIB: u64 = 18;
const SCRIPT: &str = "run.py";

/// Makes a folder that tests and times Tenon on a host with a GPU, and no Rust or network.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Make one with no release build instead, and run it here on the stand-in
    #[arg(long)]
    stand_in: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    if args.stand_in {
        return rehearse(&StandIn::prepare()?);
    }
    let programs = binaries::release(&PROGRAMS)?;
    let folder = make("gpu-bundle", &programs)?;
    check_size(&folder.join("bin"), PROGRAMS_MIB)?;
    println!("Copy {} to the host, and run `python3 {SCRIPT}` in it.", folder.display());
    Ok(())
}

/// Runs the script on the stand-in, with the programs that the tests have built.
pub(super) fn rehearse(stand_in: &StandIn) -> Result<()> {
    let [_, first, second] = PROGRAMS;
    let programs = [binaries::tenon()?, binaries::example(first)?, binaries::example(second)?];
    let folder = make("gpu-bundle-rehearsal", &programs)?;
    let mut script = Command::new("python3");
    process::run(script.arg(SCRIPT).current_dir(folder).envs(stand_in.environment()?))
}

/// Makes the folder `name` in the target directory anew, from these builds of [`PROGRAMS`].
fn make(name: &str, builds: &[PathBuf]) -> Result<PathBuf> {
    install::debian(&["binutils"])?;
    let mut programs =
        Vec::from_iter(builds.iter().cloned().zip(PROGRAMS.map(|name| format!("bin/{name}"))));
    for program in test_programs()? {
        let ignored = process::output(Command::new(&program).args(["--list", "--ignored"]))?;
        if ignored.lines().any(|line| line.ends_with(": test")) {
            // Cargo ends the name with a hash.
            let name = program.file_name().and_then(|name| name.to_str()?.rsplit_once('-'));
            let name = format!("tests/{}", name.context("a test program has an odd name")?.0);
            programs.push((program, name));
        }
    }

    let folder = workspace::target()?.join(name);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(folder.join("bin"))?;
    fs::create_dir_all(folder.join("tests"))?;
    for (part, script) in [("bundle", SCRIPT), ("peers", "grouped_gemm.py")] {
        fs::copy(workspace::path("tools/xtask").join(part).join(script), folder.join(script))?;
    }
    for (program, name) in programs {
        let copy = folder.join(name);
        process::run(Command::new("strip").arg("-o").arg(&copy).arg(program))?;
    }
    check_size(&folder.join("tests"), MOST_MIB - PROGRAMS_MIB)?;
    Ok(folder)
}

fn check_size(folder: &Path, most_mib: u64) -> Result<()> {
    let mut bytes = 0;
    for file in fs::read_dir(folder)? {
        bytes += file?.metadata()?.len();
    }
    let size = format!("{} has {:.1} MiB", folder.display(), bytes as f64 / f64::from(1 << 20));
    ensure!(bytes < most_mib << 20, "{size}, but must stay under {most_mib}; merge programs");
    println!("{size}");
    Ok(())
}
