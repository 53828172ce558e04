//! `cargo xtask with-peers`: gives tests the real `torchrun` and `mpirun`, from the same conda
//! environment as the libraries that `cargo xtask compare` measures.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, iter};

use anyhow::{Context, Result};

use crate::compare::peer_programs;

/// Runs a command with PyTorch and Open MPI first on PATH, installing them if need be.
#[derive(clap::Args)]
pub(crate) struct Args {
    program: OsString,
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let inherited = env::var_os("PATH").unwrap_or_default();
    let path = iter::once(peer_programs::conda_programs()?).chain(env::split_paths(&inherited));
    let error = Command::new(&args.program)
        .args(&args.arguments)
        .env("PATH", env::join_paths(path)?)
        .exec();
    Err(error).with_context(|| format!("cannot start {:?}", args.program))
}
