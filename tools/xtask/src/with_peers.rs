//! `cargo xtask with-peers`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, iter};

use anyhow::{Context, Result};

use crate::toolbox;

/// Runs a command with PyTorch and Open MPI first on PATH, installing them if need be.
#[derive(clap::Args)]
pub(crate) struct Args {
    program: OsString,
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let inherited = env::var_os("PATH").unwrap_or_default();
    let path = iter::once(toolbox::conda_programs()?).chain(env::split_paths(&inherited));
    let error = Command::new(&args.program)
        .args(&args.arguments)
        .env("PATH", env::join_paths(path)?)
        .exec();
    Err(error).with_context(|| format!("cannot start {:?}", args.program))
}
