//! `cargo xtask gpu-bundle`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{StandIn, test_programs};
use crate::{binaries, install, process, workspace};

const MOST_MIB: u64 = 50;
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
    let folder = make("gpu-bundle", &binaries::tenon_release()?)?;
    println!("Copy {} to the host, and run `python3 {SCRIPT}` in it.", folder.display());
    Ok(())
}

/// Runs the script on the stand-in, with the programs that the tests have built.
pub(super) fn rehearse(stand_in: &StandIn) -> Result<()> {
    let folder = make("gpu-bundle-rehearsal", &binaries::tenon()?)?;
    let mut script = Command::new("python3");
    process::run(script.arg(SCRIPT).current_dir(folder).envs(stand_in.environment()?))
}

/// Makes the folder `name` in the target directory anew.
fn make(name: &str, tenon: &Path) -> Result<PathBuf> {
    install::debian(&["binutils"])?;
    let mut programs = vec![
        (tenon.to_owned(), "bin/tenon".to_owned()),
        (binaries::example("device_put")?, "bin/device_put".to_owned()),
        (binaries::example("moe_layer")?, "bin/moe_layer".to_owned()),
    ];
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
    let mut bytes = 0;
    for (part, script) in [("bundle", SCRIPT), ("peers", "grouped_gemm.py")] {
        bytes +=
            fs::copy(workspace::path("tools/xtask").join(part).join(script), folder.join(script))?;
    }
    for (program, name) in programs {
        let copy = folder.join(name);
        process::run(Command::new("strip").arg("-o").arg(&copy).arg(program))?;
        bytes += copy.metadata()?.len();
    }
    let size = format!("{} has {:.1} MiB", folder.display(), bytes as f64 / f64::from(1 << 20));
    ensure!(bytes < MOST_MIB << 20, "{size}, but must stay under {MOST_MIB}; merge test programs");
    println!("{size}");
    Ok(folder)
}
