//! `cargo xtask rdma`: runs each step of the RDMA tests in an emulated guest, and lists those that
//! failed.

mod guest;
mod steps;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;

use self::guest::Guest;
use self::steps::{STEPS, Skipped};

/// Runs the RDMA tests in an emulated guest with two Soft-RoCE devices, installing what that needs.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only this step
    #[arg(value_parser = PossibleValuesParser::new(STEPS.iter().map(|step| step.name)))]
    step: Option<String>,

    /// Run only the step's tests whose names contain this
    filter: Option<String>,

    /// The seconds after which a guest is stopped
    #[arg(long, default_value_t = 600)]
    limit: u32,

    /// Run this in the guest instead
    #[arg(last = true, conflicts_with = "step")]
    command: Vec<OsString>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let guest = Guest::prepare(args.limit)?;
    if !args.command.is_empty() {
        return Err(guest.boot().args(&args.command).exec()).context("cannot boot the guest");
    }
    let mut failed = Vec::new();
    for step in STEPS.iter().filter(|step| args.step.as_ref().is_none_or(|name| name == step.name))
    {
        println!("\n-- {}", step.name);
        let start = Instant::now();
        match (step.run)(&guest, args.filter.as_deref().unwrap_or_default()) {
            Ok(()) => println!("-- {} passed in {:.0?}", step.name, start.elapsed()),
            Err(error) if error.is::<Skipped>() => println!("-- {} {error}", step.name),
            Err(error) => {
                eprintln!("-- {} failed: {error:#}", step.name);
                failed.push(step.name);
            }
        }
    }
    ensure!(failed.is_empty(), "these steps failed: {}", failed.join(", "));
    Ok(())
}
