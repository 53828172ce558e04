//! `cargo xtask gpu-bundle`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{StandIn, Vendor, target_name, test_programs};
use crate::wheel::Wheel;
use crate::{binaries, install, process, workspace};

const MOST_MIB: u64 = 50;
/// The command and the examples, which a real bundle takes from a release build.
const PROGRAMS: [&str; 3] = ["tenon", "device_put", "moe_layer"];
/// What a rehearsal, which has no wheel, must leave for one.
const WHEEL_MIB: u64 = 5;
const SCRIPT: &str = "run.py";
const SCRIPTS: [&str; 3] = [
    "tools/xtask/bundle/run.py",
    "tools/xtask/peers/grouped_gemm.py",
    "python/tests/gpu_pytorch.py",
];

/// Makes a folder that tests and times Tenon on a host with a GPU, and no Rust or network.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Make one with no release build instead, and run it here on this vendor's stand-in
    #[arg(long, num_args = 0..=1, default_missing_value = "nvidia")]
    stand_in: Option<Vendor>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    if let Some(vendor) = args.stand_in {
        return rehearse(&StandIn::prepare(vendor)?);
    }
    let programs = binaries::release(&PROGRAMS)?;
    let folder = make("gpu-bundle", &programs)?;
    let wheel = Wheel::build()?;
    copy_into(&folder, &wheel.path())?;
    check_size(&folder, MOST_MIB)?;
    println!("Copy {} to the host, and run `python3 {SCRIPT}` in it.", folder.display());
    Ok(())
}

/// Runs the script on the stand-in, with the programs that the tests have built.
pub(super) fn rehearse(stand_in: &StandIn) -> Result<()> {
    let [_, first, second] = PROGRAMS;
    let programs = [binaries::tenon()?, binaries::example(first)?, binaries::example(second)?];
    let folder = make("gpu-bundle-rehearsal", &programs)?;
    check_size(&folder, MOST_MIB - WHEEL_MIB)?;
    let mut script = Command::new("python3");
    process::run(script.arg(SCRIPT).current_dir(folder).envs(stand_in.environment()?))
}

/// Makes the folder `name` in the target directory anew, from these builds of [`PROGRAMS`].
fn make(name: &str, builds: &[PathBuf]) -> Result<PathBuf> {
    install::debian(&["binutils", "xz-utils"])?;
    let mut programs =
        Vec::from_iter(builds.iter().cloned().zip(PROGRAMS.map(|name| format!("bin/{name}"))));
    for program in test_programs()? {
        let for_a_gpu = ["--list", "--ignored", "--skip", "on_the_stand_in"];
        let listed = process::output(Command::new(&program).args(for_a_gpu))?;
        if listed.lines().any(|line| line.ends_with(": test")) {
            let name = target_name(&program).context("a test program has an odd name")?;
            let name = format!("tests/{name}");
            programs.push((program, name));
        }
    }

    let folder = workspace::target()?.join(name);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let kernels = folder.join("kernels");
    fs::create_dir_all(&kernels)?;
    for file in fs::read_dir(workspace::path("gpu-kernels/kernels"))? {
        copy_into(&kernels, &file?.path())?;
    }
    SCRIPTS.iter().try_for_each(|script| copy_into(&folder, &workspace::path(script)))?;
    pack(&programs, &folder.join("programs.tar.xz"))?;
    Ok(folder)
}

fn copy_into(folder: &Path, file: &Path) -> Result<()> {
    let copy = folder.join(file.file_name().context("a file has no name")?);
    fs::copy(file, copy).map(drop).with_context(|| format!("cannot copy {}", file.display()))
}

/// Strips and compresses programs, each of which is given with its path in the `archive`.
fn pack(programs: &[(PathBuf, String)], archive: &Path) -> Result<()> {
    let stripped = tempfile::tempdir_in(workspace::target()?)?;
    let parts = ["bin", "tests"];
    parts.iter().try_for_each(|part| fs::create_dir(stripped.path().join(part)))?;
    for (program, name) in programs {
        process::run(Command::new("strip").arg("-o").arg(stripped.path().join(name)).arg(program))?;
    }
    let mut tar = Command::new("tar");
    tar.args(["--create", "--use-compress-program=xz -1 --threads=0", "--file"]).arg(archive);
    process::run(tar.args(parts).current_dir(&stripped))
}

fn check_size(folder: &Path, most_mib: u64) -> Result<()> {
    let mut bytes = 0;
    for file in fs::read_dir(folder)?.chain(fs::read_dir(folder.join("kernels"))?) {
        bytes += file?.metadata()?.len();
    }
    let size = format!("{} has {:.1} MiB", folder.display(), bytes as f64 / f64::from(1 << 20));
    ensure!(bytes < most_mib << 20, "{size}, but must stay under {most_mib}; merge programs");
    println!("{size}");
    Ok(())
}
