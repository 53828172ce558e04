//! `cargo xtask ibgda`.

mod models;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use self::models::{Card, Models};

/// Runs a program on a model of a card.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The card
    #[arg(long)]
    card: Card,

    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let (program, arguments) = (&args.command[0], &args.command[1..]);
    let environment = Models::prepare()?.environment(args.card)?;
    let error = Command::new(program).args(arguments).envs(environment).exec();
    Err(error).with_context(|| format!("cannot start {program:?}"))
}
