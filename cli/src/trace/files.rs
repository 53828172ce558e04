//! Finds the ranks' files, and reads each as a series of calls.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tenon_engine::Call;
use tenon_engine::trace::{EXTENSION, Header, Reader, Record};

use crate::stderr::report;

/// Nanoseconds since 1970. No sum of a file's numbers overflows it.
pub(super) type Time = i128;

/// Names a collective, the same on all its members: its group, kind and number.
pub(super) type CollectiveId = (u64, u8, u64);

/// One rank's trace of one world.
pub(super) struct RankFile {
    path: PathBuf,
    pub(super) header: Header,
    /// What its times count from, once its host's clock has been corrected.
    pub(super) start: Time,
}

/// One call of one rank.
pub(super) struct Span {
    pub(super) group: u64,
    pub(super) call: Call,
    pub(super) number: Option<u64>,
    /// Calls of one group that overlap have different lanes, which count from zero.
    pub(super) lane: usize,
    pub(super) begin: Time,
    /// When it ended and whether it succeeded, unless the trace ended first.
    pub(super) end: Option<(Time, bool)>,
}

impl Span {
    pub(super) fn collective(&self) -> Option<CollectiveId> {
        Some((self.group, self.call.kind, self.number?))
    }
}

impl RankFile {
    /// The traces at `paths`, in the order of their ranks, and then of time.
    pub(super) fn find(paths: &[PathBuf]) -> Result<Vec<Self>> {
        let mut found = BTreeSet::new();
        for path in paths {
            let list = || -> Result<Vec<PathBuf>> {
                let path = path.canonicalize()?;
                if !path.is_dir() {
                    return Ok(vec![path]);
                }
                let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
                let mut traces = entries.collect::<Result<Vec<_>>>()?;
                traces.retain(|path| has_extension(path));
                ensure!(
                    !traces.is_empty(),
                    "it holds no trace; run a job with TENON_TRACE set to it"
                );
                Ok(traces)
            };
            found.extend(list().with_context(|| unreadable(path))?);
        }
        let mut files = Vec::new();
        for path in found {
            match File::open(&path).and_then(Reader::open) {
                Ok((header, _)) => files.push(Self { path, start: header.epoch.into(), header }),
                // Its rank was killed at once, or the disk was full.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    report(format_args!("skipping {}: {error}", path.display()));
                }
                Err(error) => return Err(error).context(unreadable(&path)),
            }
        }
        files.sort_by_key(|file| (file.header.rank, file.start));
        Ok(files)
    }

    /// Passes each call to `visit` as it ends, and then those that never do.
    pub(super) fn visit(&self, mut visit: impl FnMut(Span) -> Result<()>) -> Result<()> {
        let (mut open_spans, mut lanes) = (HashMap::new(), HashMap::<u64, Lanes>::new());
        for record in open(&self.path)?.1 {
            match record.with_context(|| unreadable(&self.path))? {
                Record::Begin { time, id, group, call, number } => {
                    let (lane, begin) = (lanes.entry(group).or_default().take(), self.at(time));
                    let span = Span { group, call, number, lane, begin, end: None };
                    open_spans.insert(id, span).map_or(Ok(()), &mut visit)?;
                }
                Record::End { time, id, has_succeeded } => {
                    if let Some(span) = open_spans.remove(&id) {
                        lanes.entry(span.group).or_default().free.insert(span.lane);
                        visit(Span { end: Some((self.at(time), has_succeeded)), ..span })?;
                    }
                }
            }
        }
        open_spans.into_values().try_for_each(visit)
    }

    fn at(&self, time: u64) -> Time {
        self.start + Time::from(time)
    }
}

#[derive(Default)]
struct Lanes {
    count: usize,
    free: BTreeSet<usize>,
}

impl Lanes {
    fn take(&mut self) -> usize {
        self.free.pop_first().unwrap_or_else(|| {
            self.count += 1;
            self.count - 1
        })
    }
}

/// Fails if writing to `output` would destroy a rank's trace.
pub(super) fn refuse_to_overwrite(output: &Path) -> Result<()> {
    let is_trace = has_extension(output) || output.is_file() && open(output).is_ok();
    ensure!(!is_trace, "{} names a rank's trace; give --output a .json file", output.display());
    Ok(())
}

fn has_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == EXTENSION)
}

fn open(path: &Path) -> Result<(Header, Reader<File>)> {
    File::open(path).and_then(Reader::open).with_context(|| unreadable(path))
}

fn unreadable(path: &Path) -> String {
    format!("cannot read {}", path.display())
}
