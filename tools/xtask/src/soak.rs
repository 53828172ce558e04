//! `cargo xtask soak`: builds and starts `tools/soak`. That is a crate of its own because it links
//! Tenon, which the other tasks should not have to build.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use crate::binaries;

/// Runs seeded random collectives on real processes, under random faults of ranks and the network
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Args {
    #[arg(allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    Err(Command::new(binaries::soak()?).args(&args.arguments).exec()).context("cannot start soak")
}
