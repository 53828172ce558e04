//! Prints a job's ranks for people to read.

use std::collections::BTreeMap;
use std::io::{self, Write};

use indicatif::HumanBytes;
use tenon_bootstrap::inspect::TransportTraffic;

use super::rows::Row;
use crate::columns;

const HEADINGS: [&str; 8] = ["rank", "host", "pid", "state", "call", "for", "waits for", "traffic"];
/// The most ranks that a list names.
const LISTED: usize = 8;

pub(super) fn print(out: &mut impl Write, job: &str, rows: &[Row]) -> io::Result<()> {
    writeln!(out, "job {job}")?;
    columns::print(out, HEADINGS, rows.iter().map(cells))?;
    for row in rows.iter().filter(|row| row.is_behind()) {
        let reason = match row.behind_by {
            0 => format!("it is {}, and holds up {}", row.state, list(&row.holds_up)),
            1 => "it has not begun a collective that others wait in".into(),
            count => format!("it has begun {count} fewer collectives than others that wait"),
        };
        writeln!(out, "rank {} is behind: {reason}", row.view.rank)?;
    }
    let mut failures = BTreeMap::<&str, Vec<usize>>::new();
    for row in rows {
        row.failures().for_each(|error| failures.entry(error).or_default().push(row.view.rank));
    }
    for (error, mut ranks) in failures {
        ranks.dedup();
        writeln!(out, "a group has failed on {}: {error}", list(&ranks))?;
    }
    writeln!(out)
}

fn cells(Row { view, state, call, traffic, .. }: &Row) -> [String; 8] {
    [
        view.rank.to_string(),
        view.host.clone(),
        view.pid.to_string(),
        state.to_string(),
        call.map(|it| it.call.clone()).unwrap_or_default(),
        call.map(|it| format!("{:.1} s", it.age.as_secs_f64())).unwrap_or_default(),
        call.filter(|it| !it.waits_for.is_empty())
            .map(|it| list(&it.waits_for))
            .unwrap_or_default(),
        Vec::from_iter(traffic.iter().map(bytes)).join("; "),
    ]
}

fn bytes(traffic: &TransportTraffic) -> String {
    let (sent, received) = (HumanBytes(traffic.bytes_sent), HumanBytes(traffic.bytes_received));
    let text = format!("{}: {sent} sent, {received} received", traffic.transport);
    match traffic.bytes_mapped {
        0 => text,
        mapped => format!("{text}, {} mapped", HumanBytes(mapped)),
    }
}

fn list(ranks: &[usize]) -> String {
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    let first = Vec::from_iter(ranks.iter().take(LISTED).map(usize::to_string)).join(", ");
    match ranks.len().saturating_sub(LISTED) {
        0 => format!("{noun} {first}"),
        rest => format!("{noun} {first} and {rest} more"),
    }
}
