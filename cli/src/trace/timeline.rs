//! Writes the calls as JSON in the Trace Event Format, which Perfetto opens.
//!
//! Each rank is a process there, and each of its groups a thread, or several if calls overlap.

use std::collections::HashMap;
use std::io::{self, Write};

use anyhow::Result;
use serde_json::{Value, json};
use tenon_collectives::ext::describe;
use tenon_engine::trace::Header;

use super::arrivals::{Arrivals, Last};
use super::clocks::synchronising;
use super::files::{RankFile, Span, Time};

/// A shorter wait for the last rank gets no slice of its own.
const NOTABLE_WAIT: Time = 100_000;

/// Returns how many calls it wrote.
pub(super) fn write(out: impl Write, files: &[RankFile], arrivals: &Arrivals) -> Result<u64> {
    let origin = files.iter().map(|file| file.start).min().unwrap_or(0);
    let (processes, groups, tracks) = Default::default();
    let mut timeline = Timeline { out, separator: "", origin, processes, groups, tracks };
    let mut calls = 0;
    write!(timeline.out, r#"{{"displayTimeUnit":"ns","traceEvents":["#)?;
    for file in files {
        let pid = timeline.process(&file.header)?;
        file.visit(|span| {
            calls += 1;
            Ok(timeline.call(pid, &span, arrivals)?)
        })?;
    }
    writeln!(timeline.out, "\n]}}")?;
    timeline.out.flush()?;
    Ok(calls)
}

struct Timeline<'a, W> {
    out: W,
    separator: &'static str,
    origin: Time,
    /// The numbers given to processes, to groups, and to each process's lanes in a group.
    processes: HashMap<(usize, &'a str, u32), usize>,
    groups: HashMap<u64, usize>,
    tracks: HashMap<(usize, u64, usize), usize>,
}

impl<'a, W: Write> Timeline<'a, W> {
    fn process(&mut self, Header { rank, host, pid: real, .. }: &'a Header) -> io::Result<usize> {
        let (pid, is_new) = number(&mut self.processes, (*rank, host, *real));
        if is_new {
            let name = format!("rank {rank} on {host} (pid {real})");
            self.emit(
                json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}),
            )?;
        }
        Ok(pid)
    }

    fn track(&mut self, pid: usize, span: &Span) -> io::Result<usize> {
        /// Keeps threads' numbers apart from processes', since one that equals its process's is
        /// taken for the main thread.
        const FIRST: usize = 1_000_000;
        let (track, is_new) = number(&mut self.tracks, (pid, span.group, span.lane));
        let tid = FIRST + track;
        if is_new {
            let args = json!({"name": format!("group {}", number(&mut self.groups, span.group).0)});
            self.emit(
                json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": args}),
            )?;
        }
        Ok(tid)
    }

    fn call(&mut self, pid: usize, span: &Span, arrivals: &Arrivals) -> io::Result<()> {
        let (tid, last) = (self.track(pid, span)?, arrivals.last(span));
        let outcome = match span.end {
            Some((_, true)) => "succeeded",
            Some((_, false)) => "failed",
            None => "unfinished",
        };
        let mut args = json!({"outcome": outcome});
        if let Some(number) = span.number {
            args["number"] = number.into();
        }
        if let Some(last) = last {
            args["last_to_arrive"] = last.rank.into();
        }
        let end = span.end.map(|(end, _)| end);
        self.slice((pid, tid), &describe(&span.call), (span.begin, end), args)?;
        // A call that ended before the last rank came, as a broadcast's root may, did not need it.
        // One that needs all can only seem to, by what is left of the clocks' error.
        let was_needed =
            |last: &Last| end.is_none_or(|end| last.time < end) || synchronising(span).is_some();
        match last.filter(was_needed) {
            Some(last) if last.time - span.begin >= NOTABLE_WAIT => {
                let name = format!("waiting for rank {}", last.rank);
                let until = last.time.min(end.unwrap_or(Time::MAX));
                self.slice((pid, tid), &name, (span.begin, Some(until)), json!({}))
            }
            _ => Ok(()),
        }
    }

    fn slice(
        &mut self,
        (pid, tid): (usize, usize),
        name: &str,
        (begin, end): (Time, Option<Time>),
        args: Value,
    ) -> io::Result<()> {
        let microseconds = |time: Time| time as f64 / 1e3;
        let ts = microseconds(begin - self.origin);
        let mut event =
            json!({"ph": "B", "name": name, "pid": pid, "tid": tid, "ts": ts, "args": args});
        if let Some(end) = end {
            (event["ph"], event["dur"]) = ("X".into(), microseconds(end - begin).into());
        }
        self.emit(event)
    }

    fn emit(&mut self, event: Value) -> io::Result<()> {
        write!(self.out, "{}\n{event}", std::mem::replace(&mut self.separator, ","))
    }
}

/// The number of `key`, counting from 1 in the order first seen, and whether this is that time.
fn number<K: Eq + std::hash::Hash>(numbers: &mut HashMap<K, usize>, key: K) -> (usize, bool) {
    let next = numbers.len() + 1;
    let number = *numbers.entry(key).or_insert(next);
    (number, number == next)
}
