//! Building the `tenon` command, and measuring with it.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::case::{Job, Size};
use crate::{process, workspace};

const TIME_LIMIT: Duration = Duration::from_secs(300);

/// The release build of the command.
pub(crate) struct Tenon(PathBuf);

/// One line of `tenon bench --json`.
#[derive(Debug, Deserialize)]
pub(crate) struct Row {
    bytes: u64,
    pub(crate) time_us: f64,
    transport: String,
    pub(crate) algorithm: String,
    wrong: u64,
}

impl Tenon {
    pub(crate) fn build() -> Result<Self> {
        let mut cargo = workspace::cargo();
        cargo.args(["build", "--release", "--package", "tenon-cli", "--manifest-path"]);
        process::run(cargo.arg(workspace::path("Cargo.toml")))?;
        Ok(Self(workspace::target()?.join("release/tenon")))
    }

    /// A command that starts `ranks` copies of the program given as its next argument.
    pub(crate) fn launcher(&self, ranks: usize) -> Command {
        let mut command = Command::new(&self.0);
        command.args(["run", "--plain-rank-0", "-n", &ranks.to_string(), "--"]);
        command
    }

    /// One row for each size. Anything less, or a wrong element, is an error.
    pub(crate) fn bench(&self, job: Job, sizes: &[Size]) -> Result<Vec<Row>> {
        let list: Vec<_> = sizes.iter().map(Size::as_argument).collect();
        let mut command = Command::new(&self.0);
        command.args(["bench", job.collective, "-n", &job.ranks.to_string()]);
        command.args(["--transport", job.transport.name(), "--sizes", &list.join(","), "--json"]);
        let captured = process::capture(&mut command, TIME_LIMIT)?;
        let rows = captured.check().and_then(|()| parse(&captured.stdout, job, sizes.len()));
        rows.with_context(|| format!("{command:?} failed"))
    }
}

fn parse(output: &str, job: Job, expected: usize) -> Result<Vec<Row>> {
    let row = |line| serde_json::from_str(line).with_context(|| format!("cannot read {line:?}"));
    let rows = output.lines().map(row).collect::<Result<Vec<Row>>>()?;
    ensure!(rows.len() == expected, "{} rows for {expected} sizes", rows.len());
    for Row { bytes, time_us, transport, wrong, .. } in &rows {
        ensure!(*wrong == 0, "{wrong} wrong elements at {bytes} bytes");
        ensure!(*time_us > 0.0, "a time of {time_us} µs at {bytes} bytes");
        ensure!(transport == job.transport.name(), "{bytes} bytes went over {transport}");
    }
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::{ALL_REDUCE, Transport};

    const JOB: Job = Job { collective: ALL_REDUCE, transport: Transport::Shm, ranks: 2 };
    const LINE: &str =
        r#"{"bytes":8,"time_us":0.25,"transport":"shm","algorithm":"ring","wrong":0,"more":1}"#;

    #[test]
    fn a_row_may_have_more_fields_than_are_needed() {
        let rows = parse(LINE, JOB, 1).unwrap();
        assert_eq!((rows[0].time_us, &*rows[0].algorithm), (0.25, "ring"));
    }

    #[test]
    fn results_that_cannot_be_trusted_are_errors() {
        let error = |output: &str| parse(output, JOB, 1).unwrap_err().to_string();
        assert_eq!(error(&LINE.replace(":0,", ":2,")), "2 wrong elements at 8 bytes");
        assert_eq!(error(&LINE.replace("shm", "tcp")), "8 bytes went over tcp");
        assert_eq!(error(&LINE.replace("0.25", "0")), "a time of 0 µs at 8 bytes");
        assert_eq!(error(""), "0 rows for 1 sizes");
        assert_eq!(error("oops"), "cannot read \"oops\"");
    }
}
