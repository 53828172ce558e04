//! `tenon doctor`: what this host offers, what would be chosen, and what stands in the way.
//!
//! Each section is a file with one function that returns its findings. None stops the others: a
//! host is examined because something on it is broken.

mod gpus;
#[cfg(target_os = "linux")]
mod ibgda;
mod interfaces;
#[cfg(target_os = "linux")]
mod rdma;
mod report;
mod transports;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use tenon::Config;
use tenon_transport_core::Settings;

/// Shows this host's interfaces, RDMA cards, GPUs and transports, and why any cannot be used
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The transports that must work, as in the setting of that name
    #[arg(long)]
    transport: Option<String>,

    /// The interfaces and RDMA devices to use, as in the setting of that name
    #[arg(long)]
    interface: Option<String>,

    /// Print one JSON object a line instead of text
    #[arg(long)]
    json: bool,

    /// Examine only the RDMA files under this folder, as if it were the root
    #[arg(long, hide = true)]
    root: Option<PathBuf>,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let print = |sections: &[_]| report::print(&mut io::stdout().lock(), sections, args.json);
    #[cfg(target_os = "linux")]
    if let Some(root) = &args.root {
        print(&[rdma::under(root, args.interface.as_deref())])?;
        return Ok(ExitCode::SUCCESS);
    }
    let settings = settings(args);
    let known = settings.as_ref().ok();
    let mut sections = vec![interfaces::section(known)?];
    #[cfg(target_os = "linux")]
    sections.push(rdma::section(known));
    sections.push(gpus::section());
    sections.extend(known.map(transports::section));
    print(&sections)?;
    tenon_bootstrap::check_transports(&tenon::registry(), &settings?)
        .context("a job could not start on this host")?;
    Ok(ExitCode::SUCCESS)
}

/// The settings of the launched rank that this is, or else of a job that spans hosts.
fn settings(args: &Args) -> tenon::Result<Settings> {
    let config = [("transport", &args.transport), ("interface", &args.interface)]
        .into_iter()
        .filter_map(|(key, value)| Some((key, value.as_ref()?)))
        .try_fold(Config::new(), |config, (key, value)| config.set(key, value))?;
    let settings = config.settings()?;
    if settings.size() > 1 {
        return Ok(settings);
    }
    // A world of one always takes loopback, which tells nobody anything. No store is opened.
    let pair = config.rank(0).size(2);
    pair.settings().or_else(|_| pair.store("file:///shared").settings())
}
