//! Corrects the hosts' clocks, so that a rank does not seem late because its clock is ahead.
//!
//! No member ends an all-reduce, say, before every member has begun it. So each such call bounds
//! from both sides how far one host's clock can be from another's.

use std::collections::HashMap;

use anyhow::Result;
use tenon_plans::Collective::{AllGather, AllReduce, Barrier, ReduceScatter};

use super::files::{CollectiveId, RankFile, Span, Time};

/// Moves each host's files to the clock of the first file's host. A clock that the calls do not
/// contradict is left alone, as is that of a host which shares no such call with the first.
pub(super) fn align(files: &mut [RankFile]) -> Result<()> {
    let Some(reference) = files.first().map(|file| file.header.host.clone()) else { return Ok(()) };
    let (home, away): (Vec<_>, Vec<_>) =
        files.iter_mut().partition(|it| it.header.host == reference);
    if away.is_empty() {
        return Ok(());
    }
    // For each call, the latest beginning and the earliest end on the reference host.
    let mut windows = HashMap::<CollectiveId, (Time, Time)>::new();
    for file in home {
        file.visit(|span| {
            if let Some((id, begin, end)) = synchronising(&span) {
                narrow(windows.entry(id).or_insert((begin, end)), begin, end);
            }
            Ok(())
        })?;
    }
    let mut bounds = HashMap::<String, (Time, Time)>::new();
    for file in &away {
        let bounds = bounds.entry(file.header.host.clone()).or_insert((Time::MIN, Time::MAX));
        file.visit(|span| {
            if let Some((id, begin, end)) = synchronising(&span)
                && let Some((last_begin, first_end)) = windows.get(&id)
            {
                narrow(bounds, last_begin - end, first_end - begin);
            }
            Ok(())
        })?;
    }
    for file in away {
        let (least, most) = bounds[&file.header.host];
        if !(least..=most).contains(&0) {
            file.start += least.midpoint(most);
        }
    }
    Ok(())
}

fn narrow(range: &mut (Time, Time), least: Time, most: Time) {
    *range = (range.0.max(least), range.1.min(most));
}

/// The call and its times, if it succeeded and needs something from every member. For a call on a
/// GPU, only the launch is traced.
pub(super) fn synchronising(span: &Span) -> Option<(CollectiveId, Time, Time)> {
    let (call, (end, has_succeeded)) = (span.call, span.end?);
    let needs_all = call.kind == Barrier as u8
        || [AllReduce, AllGather, ReduceScatter].iter().any(|&kind| call.kind == kind as u8)
            && call.count > 0
            && call.counts_hash == 0;
    let is_on_host = call.algorithm & tenon_collectives::ext::ON_DEVICE == 0;
    (needs_all && has_succeeded && is_on_host).then_some((span.collective()?, span.begin, end))
}
