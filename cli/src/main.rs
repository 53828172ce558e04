//! The `tenon` command.

mod bench;
mod doctor;
mod launch;
mod plan;
mod run;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// Moves tensors between processes.
#[derive(Parser)]
#[command(name = "tenon", version)]
enum Command {
    Run(run::Args),
    Bench(bench::Args),
    Plan(plan::Args),
    Doctor(doctor::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Plan(args) => plan::run(&args),
        Command::Doctor(args) => doctor::run(&args),
    };
    outcome.unwrap_or_else(|error| {
        report(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

/// Tells the user something on standard error, in one write so that no rank's output splits it.
fn report(message: impl Display) {
    // If standard error is closed there is nobody to tell.
    let _ = io::stderr().write_all(format!("tenon: {message}\n").as_bytes());
}
