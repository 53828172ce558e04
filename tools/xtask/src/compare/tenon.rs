//! Building the `tenon` command, and measuring with it.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::job::{ALL_REDUCE, Gemm, Job, Layer, OVERHEAD, Size, THREADS, Weights, World};
use super::pytorch::{GraniteSetup, PyTorch};
use super::timings;
use crate::{binaries, process};

const TIME_LIMIT: Duration = Duration::from_secs(300);

/// The release builds of the command and, if a case needs it, of the Python package.
pub(crate) struct Tenon {
    program: PathBuf,
    pytorch: Option<PyTorch>,
}

/// One line of `tenon bench --json`.
#[derive(Debug)]
pub(crate) struct Row {
    pub(crate) time_us: f64,
    /// See [`Job::choice`].
    pub(crate) choice: String,
    fields: Value,
}

impl Row {
    /// A line with a wrong element, or from another transport, is an error.
    fn parse(line: &str, job: Job) -> Result<Self> {
        let fields: Value = serde_json::from_str(line)?;
        let time_us = match job {
            Job::Ep(_) => number(&fields, "dispatch_us")? + number(&fields, "combine_us")?,
            _ => number(&fields, "time_us")?,
        };
        let (wrong, transport) = (number(&fields, "wrong")?, &fields["transport"]);
        ensure!(wrong == 0.0, "{wrong} wrong elements");
        ensure!(time_us > 0.0, "a time of {time_us} µs");
        let as_asked = job.world().is_none_or(|world| transport == world.transport.name());
        ensure!(as_asked, "it went over {transport}");
        let choice =
            fields[job.choice()].as_str().with_context(|| format!("no {}", job.choice()))?;
        Ok(Self { time_us, choice: choice.into(), fields })
    }

    pub(crate) fn number(&self, field: &str) -> Result<f64> {
        number(&self.fields, field)
    }
}

fn number(fields: &Value, field: &str) -> Result<f64> {
    fields[field].as_f64().with_context(|| format!("tenon bench gave no {field}"))
}

impl Tenon {
    pub(crate) fn build() -> Result<Self> {
        Ok(Self { program: binaries::tenon_release()?, pytorch: None })
    }

    pub(crate) fn with_pytorch(self, pytorch: PyTorch) -> Self {
        Self { pytorch: Some(pytorch), ..self }
    }

    pub(crate) fn pytorch(&self) -> Result<&PyTorch> {
        self.pytorch.as_ref().context("PyTorch was not prepared for this case")
    }

    /// A command that starts `ranks` copies of the program given as its next argument.
    pub(crate) fn launcher(&self, ranks: usize) -> Command {
        let mut command = Command::new(&self.program);
        command.args(["run", "--plain-rank-0", "-n", &ranks.to_string(), "--"]);
        command
    }

    /// Runs `job`, and returns one row for each size. A missing row or a wrong element is an error.
    pub(crate) fn bench(&self, job: Job, sizes: &[Size]) -> Result<Vec<Row>> {
        self.bench_with(job, Weights::Plain, sizes)
    }

    /// Like [`Self::bench`], with the experts' weights in another form.
    pub(crate) fn bench_with(
        &self,
        job: Job,
        weights: Weights,
        sizes: &[Size],
    ) -> Result<Vec<Row>> {
        let list = |sizes: &[Size]| Vec::from_iter(sizes.iter().map(Size::as_argument)).join(",");
        let flag = weights.flag().map(|flag| format!(" {flag}")).unwrap_or_default();
        let options = format!("--dtype bf16 --threads {THREADS}{flag}");
        let runs = match job {
            Job::Collective(name, _) => vec![format!("{name} --sizes {}", list(sizes))],
            Job::Ep(_) => sizes.iter().map(|size| format!("ep --tokens {}", size.0)).collect(),
            Job::GroupedGemm(gemm @ Gemm { n, k, .. }) => {
                let run = |sizes: &[Size]| {
                    let (groups, m) = (gemm.groups_at(sizes[0]), list(sizes));
                    format!("grouped-gemm --groups {groups} --n {n} --k {k} --m {m} {options}")
                };
                sizes.chunk_by(|&a, &b| gemm.groups_at(a) == gemm.groups_at(b)).map(run).collect()
            }
            Job::Layer(Layer { experts, hidden, inner, top_k }) => vec![format!(
                "moe-layer --experts {experts} --hidden {hidden} --inner {inner} --top-k {top_k} \
                 --tokens {} {options}",
                list(sizes)
            )],
            Job::Granite(_) => return self.in_transformers(job.world(), weights, sizes),
            Job::PyTorch(name, world) => return self.in_pytorch(name, world, sizes),
        };
        let output = runs.iter().map(|run| self.output(run, job)).collect::<Result<String>>()?;
        parse(&output, job, sizes.len())
    }

    /// Times Granite with the same script as its peers.
    fn in_transformers(
        &self,
        world: Option<World>,
        weights: Weights,
        sizes: &[Size],
    ) -> Result<Vec<Row>> {
        let setup = GraniteSetup { experts: "tenon", ranks: world.map(|_| ["tenon"; 2]) };
        let mut command = self.launcher(world.map_or(1, |world| world.ranks));
        let store = tempfile::tempdir()?;
        self.pytorch()?.add_granite(&mut command, setup, store.path());
        command.args(sizes.iter().map(Size::as_argument));
        command.args(weights.flag());
        command.envs(world.map(|world| ("TENON_TRANSPORT", world.transport.name())));
        let output = capture(&mut command)?;
        if let Some(reason) = timings::unusable(&output) {
            bail!("Granite is wrong on Tenon: {reason}");
        }
        let times = timings::parse(&output, sizes);
        let row = |size| {
            let time_us = *times.get(size).with_context(|| format!("no time at {size:?}"))?;
            Ok(Row { time_us, choice: setup.experts.into(), fields: Value::Null })
        };
        sizes.iter().map(row).collect()
    }

    /// Times Tenon with the same script as its peers. For an all-reduce it also times the call
    /// from Rust, to show what Python and PyTorch add.
    fn in_pytorch(&self, name: &str, world: World, sizes: &[Size]) -> Result<Vec<Row>> {
        let (mut command, store) = (self.launcher(world.ranks), tempfile::tempdir()?);
        self.pytorch()?.add_driver(&mut command, name, "tenon", store.path());
        let transport = world.transport.name();
        command.args(sizes.iter().map(Size::as_argument)).env("TENON_TRANSPORT", transport);
        let output = capture(&mut command)?;
        if name == OVERHEAD {
            let row = |line: &str| {
                let fields = serde_json::from_str(line)?;
                Ok(Row { time_us: number(&fields, "time_us")?, choice: transport.into(), fields })
            };
            return one_for_each_size(&output, sizes.len(), row);
        }
        let times = timings::parse(&output, sizes);
        let from_rust = match name {
            ALL_REDUCE => self.bench(Job::Collective(ALL_REDUCE, world), sizes)?,
            _ => Vec::new(),
        };
        let row = |(index, size)| {
            let time_us = *times.get(size).with_context(|| format!("no time at {size:?}"))?;
            let rust_us = from_rust.get(index).map(|row: &Row| row.time_us);
            let fields =
                json!({"rust_us": rust_us, "added_us": rust_us.map(|rust| time_us - rust)});
            Ok(Row { time_us, choice: transport.into(), fields })
        };
        sizes.iter().enumerate().map(row).collect()
    }

    fn output(&self, arguments: &str, job: Job) -> Result<String> {
        let mut command = Command::new(&self.program);
        command.arg("bench").args(arguments.split(' ')).arg("--json");
        if let Some(World { transport, ranks }) = job.world() {
            command.args(["-n", &ranks.to_string(), "--transport", transport.name()]);
        }
        capture(&mut command)
    }
}

fn capture(command: &mut Command) -> Result<String> {
    let captured = process::capture(command, TIME_LIMIT)?;
    captured.check().with_context(|| format!("{command:?} failed"))?;
    Ok(captured.stdout)
}

fn parse(output: &str, job: Job, expected: usize) -> Result<Vec<Row>> {
    one_for_each_size(output, expected, |line| Row::parse(line, job))
}

fn one_for_each_size(
    output: &str,
    expected: usize,
    read: impl Fn(&str) -> Result<Row>,
) -> Result<Vec<Row>> {
    let row = |line| read(line).with_context(|| format!("cannot use {line}"));
    let rows = output.lines().map(row).collect::<Result<Vec<_>>>()?;
    ensure!(rows.len() == expected, "{} rows for {expected} sizes", rows.len());
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compare::job::{ALL_REDUCE, Transport};

    const JOB: Job = Job::Collective(ALL_REDUCE, Transport::Shm.between(2));
    const LINE: &str =
        r#"{"bytes":8,"time_us":0.25,"transport":"shm","algorithm":"ring","wrong":0,"more":1}"#;

    #[test]
    fn a_row_may_have_more_fields_than_are_needed() {
        let rows = parse(LINE, JOB, 1).unwrap();
        assert_eq!((rows[0].time_us, &*rows[0].choice), (0.25, "ring"));
    }

    #[test]
    fn the_time_of_an_exchange_is_that_of_both_phases() {
        let line = r#"{"dispatch_us":3,"combine_us":5,"copy_us":2,"transport":"shm","mode":"m","wrong":0}"#;
        let row = Row::parse(line, Job::Ep(Transport::Shm.between(2))).unwrap();
        let ratio = crate::compare::metric::Metric::ratio("", "combine_us", "copy_us", None);
        assert_eq!((row.time_us, ratio.read(&row).unwrap()), (8.0, 2.5));
    }

    #[test]
    fn results_that_cannot_be_trusted_are_errors() {
        let error = |output: &str| parse(output, JOB, 1).unwrap_err().root_cause().to_string();
        assert_eq!(error(&LINE.replace(":0,", ":2,")), "2 wrong elements");
        assert_eq!(error(&LINE.replace("shm", "tcp")), "it went over \"tcp\"");
        assert_eq!(error(&LINE.replace("0.25", "0")), "a time of 0 µs");
        assert_eq!(error(""), "0 rows for 1 sizes");
        assert_eq!(error("{}"), "tenon bench gave no time_us");
        assert_eq!(parse("oops", JOB, 1).unwrap_err().to_string(), "cannot use oops");
    }
}
