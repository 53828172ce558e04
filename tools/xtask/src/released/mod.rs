//! `cargo xtask released`: the promise that what was released keeps working.
//!
//! It takes the examples and the documented programs of the last release from git history, and
//! builds and runs them, unchanged, against the code in this checkout.
//!
//! | Module | Job |
//! |---|---|
//! | `release` | Unpacks the released commit, and finds every block of code in its docs |
//! | `tables` | Says how to treat each command line, and which blocks cannot be checked, and why |
//! | `plan` | Gives each block a treatment. A block that has none is an error |
//! | `rust`, `commands`, `python` | Build and run them, each as a step of a `shell` |
//!
//! A *fragment* is a block that assumes variables from the text around it. The *wrappers* in
//! `tools/xtask/released` supply those. The Python half needs the wheel and PyTorch, so
//! `cargo xtask python` runs it, in the environment that it has made anyway.

mod commands;
mod plan;
mod python;
mod release;
mod rust;
mod shell;
mod tables;

use std::path::Path;

use anyhow::{Result, ensure};

use self::plan::Plan;
use self::release::Release;
use self::shell::Shell;

/// Builds and runs the examples and documented programs of the last release against this checkout.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Compile everything, but run only the command lines that contain one of these
    filters: Vec<String>,

    /// Only list how each block and command line of the release is checked, or why it is not
    #[arg(long)]
    list: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let release = Release::unpack()?;
    let mut plan = Plan::new(&release)?;
    if args.list {
        print!("{}", plan.table());
        return Ok(());
    }
    let shell = Shell::new(&release, None)?;
    rust::build(&release, &plan, &shell)?;
    // Without its program, every later step would fail too, and hide the compiler's message.
    shell.finish()?;
    if !args.filters.is_empty() {
        plan.commands.retain(|(line, _)| args.filters.iter().any(|text| line.contains(text)));
        ensure!(!plan.commands.is_empty(), "no command line contains any of {:?}", args.filters);
        commands::run(&release, &plan, &shell)?;
        return shell.finish();
    }
    rust::run_tests(&shell);
    commands::run(&release, &plan, &shell)?;
    shell.finish()?;
    println!("{}", plan.summary());
    Ok(())
}

/// Runs the release's Python, with the `python` and `torchrun` that lie in the folder `programs`.
pub(crate) fn run_python(programs: &Path) -> Result<()> {
    let release = Release::unpack()?;
    let shell = Shell::new(&release, Some(programs))?;
    python::run(&release, &Plan::new(&release)?, &shell)?;
    shell.finish()
}
