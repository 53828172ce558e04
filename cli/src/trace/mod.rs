//! `tenon trace`: merges the ranks' traces into one file for Perfetto.
//!
//! It reads the files up to three times: to align the hosts' clocks, to find who came last to each
//! collective, and to write. So it holds a few numbers for each collective, and no events.

mod arrivals;
mod clocks;
mod files;
mod timeline;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

use self::arrivals::Arrivals;
use self::files::RankFile;
use crate::columns;

/// Merges the ranks' traces into one file for Perfetto, and says which ranks arrived late
///
/// A job writes traces if it runs with TENON_TRACE=FOLDER. Open the merged file at ui.perfetto.dev.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The folders that hold the traces, or single files
    #[arg(required = true, value_name = "FOLDER")]
    paths: Vec<PathBuf>,

    /// The file to write
    #[arg(short, long, value_name = "FILE", default_value = "tenon-trace.json")]
    output: PathBuf,
}

pub(crate) fn run(Args { paths, output }: &Args) -> Result<ExitCode> {
    let mut files = RankFile::find(paths)?;
    files::refuse_to_overwrite(output)?;
    clocks::align(&mut files)?;
    let arrivals = Arrivals::of(&files)?;
    let write = || timeline::write(BufWriter::new(File::create(output)?), &files, &arrivals);
    let calls = write().with_context(|| format!("cannot write {}", output.display()))?;

    let mut out = io::stdout().lock();
    writeln!(out, "{}: {calls} calls from {} files", output.display(), files.len())?;
    let rows = arrivals.lateness().into_iter().map(|(rank, times, delay)| {
        [rank.to_string(), times.to_string(), format!("{:.3} ms", delay as f64 / 1e6)]
    });
    columns::print(&mut out, ["rank", "arrived last", "kept all others waiting for"], rows)?;
    Ok(ExitCode::SUCCESS)
}
