//! The test oracle: decides whether what the ranks reported is what Tenon promises under the
//! round's fault. `docs/testing.md` has those promises as a table.

#[cfg(test)]
mod tests;

use anyhow::{Context, Result, bail, ensure};
use tenon::{Error, ErrorKind};

use crate::job::History;
use crate::protocol::{Counts, FailureScope, Report};
use crate::round::{Exit, Fault, Round};

/// Fails unless every rank's history is allowed. Returns how much the ranks that finished checked.
pub(crate) fn judge(round: &Round, histories: &[History]) -> Result<Counts> {
    let failed_alone =
        |report: &Report| matches!(report, Report::Failed(_, FailureScope::MaybeOnlyTheCall));
    let some_call_failed_alone =
        histories.iter().flat_map(|history| &history.reports).any(failed_alone);
    let mut counts = Counts::default();
    for (rank, history) in histories.iter().enumerate() {
        let judged = match round.fault {
            Fault::ResetAll(lasting) => under_resets(history, lasting.is_some()),
            _ if round.lost().contains(&rank) => lost(round, history).map(|()| Counts::default()),
            _ => survivor(round, history, some_call_failed_alone),
        };
        counts += judged.with_context(|| format!("rank {rank}"))?;
    }
    no_split_brain(round, histories)?;
    Ok(counts)
}

/// Checks that all ranks shrank through the same sequence of groups, though a rank may stop early.
/// Lost ranks are exempt: one that is killed may have had a group that the others never got, since
/// its vote can die with it.
fn no_split_brain(round: &Round, histories: &[History]) -> Result<()> {
    let mut sequences =
        Vec::from_iter(histories.iter().map(|history| Vec::from_iter(groups(history))));
    round.lost().into_iter().for_each(|rank| sequences[rank].clear());
    let longest = (0..sequences.len()).max_by_key(|&rank| sequences[rank].len()).unwrap_or(0);
    for (rank, sequence) in sequences.iter().enumerate() {
        let agreed = sequences[longest].starts_with(sequence);
        ensure!(agreed, "ranks {rank} and {longest} shrank to different groups");
        ensure!(
            sequence.iter().all(|group| group.contains(&rank)),
            "rank {rank} is not in its group"
        );
    }
    Ok(())
}

/// Checks a rank that the fault leaves in the job.
fn survivor(round: &Round, history: &History, some_call_failed_alone: bool) -> Result<Counts> {
    // No group can hold both ends of a broken connection, so `shrink` must fail. If the connection
    // failed only one call, the other ranks may hear just that a rank is shrinking.
    let cannot_shrink = round.broken_pair().is_some();
    for error in failures(history) {
        let is_call_to_shrink = error.kind() == ErrorKind::Aborted && error.ranks().is_empty();
        if !(is_call_to_shrink && cannot_shrink && some_call_failed_alone) {
            fits_the_fault(round, error)?;
        }
    }
    let (ending, closed) = ending(history)?;
    closed_cleanly(closed)?;
    // A stopped rank is not known to be dead, so shrinking needs a majority, which one of two lacks.
    let lacks_majority = matches!(round.fault, Fault::LongStop(_)) && round.size == 2;
    match ending {
        Report::ShrinkFailed(error) if lacks_majority && error.kind() == ErrorKind::Fenced => {}
        Report::ShrinkFailed(error) if cannot_shrink => {
            ensure!(groups(history).next().is_none(), "it got a group with a broken connection");
            fits_the_fault(round, error)?;
        }
        &Report::Finished(counts) if !lacks_majority && !cannot_shrink => {
            let members = groups(history).last().cloned().unwrap_or((0..round.size).collect());
            ensure!(members == round.survivors(), "it finished among {members:?}");
            // Only a second death can fail the group that replaces the first.
            let shrinks = groups(history).count();
            ensure!(shrinks <= round.lost().len(), "it had to shrink {shrinks} times");
            return Ok(counts);
        }
        report => bail!("it ended with {report:?}"),
    }
    Ok(Counts::default())
}

/// Checks that `error` has the kind, and blames the ranks, that the fault calls for.
fn fits_the_fault(round: &Round, error: &Error) -> Result<()> {
    let (blamed, lost) = (error.ranks(), round.lost());
    let kind = if let Some(ends) = round.broken_pair() {
        ensure!(blamed == ends, "an error blames {blamed:?}, not {ends:?}");
        let is_named = |end| error.to_string().contains(&format!("rank {end} ("));
        ensure!(ends.into_iter().all(is_named), "an error does not name both ends");
        ErrorKind::Transport
    } else {
        ensure!(!lost.is_empty(), "an error with no fault");
        let is_right = !blamed.is_empty() && blamed.iter().all(|rank| lost.contains(rank));
        ensure!(is_right, "an error blames {blamed:?}, not {lost:?}");
        if round.fault == Fault::Abort { ErrorKind::Aborted } else { ErrorKind::RankFailed }
    };
    ensure!(error.kind() == kind, "an error is {:?}, not {kind:?}", error.kind());
    Ok(())
}

/// Checks a rank that the fault takes out of the job.
fn lost(round: &Round, history: &History) -> Result<()> {
    match round.fault {
        Fault::Exit { exit: Exit::Abrupt, .. } => exited(history),
        Fault::Exit { .. } => closed_cleanly(ending(history)?.1),
        Fault::LongStop(_) | Fault::Abort => excluded(round, history),
        _ => Ok(()),
    }
}

/// Checks a rank that is still alive after the others have excluded it.
fn excluded(round: &Round, history: &History) -> Result<()> {
    ensure!(groups(history).next().is_none(), "it made a group of its own");
    let (ending, closed) = ending(history)?;
    closed_cleanly(closed)?;
    match ending {
        Report::ShrinkFailed(error) if error.kind() == ErrorKind::Fenced => Ok(()),
        Report::ShrinkFailed(error) if round.fault == Fault::Abort => {
            ensure!(error.kind() == ErrorKind::Aborted, "it ended with {error:?}");
            Ok(())
        }
        report => bail!("it ended with {report:?}"),
    }
}

/// Checks a rank in a round where every packet is answered with a reset. Which connections break
/// depends on timing, so any rank may be lost if the resets stop. If they do not, no two ranks can
/// communicate, and none may carry on.
fn under_resets(history: &History, they_stop: bool) -> Result<Counts> {
    use ErrorKind::{Aborted, Fenced, RankFailed, Transport};
    for error in failures(history) {
        let kind = error.kind();
        ensure!(matches!(kind, Aborted | Fenced | RankFailed | Transport), "an error is {kind:?}");
        ensure!(!error.to_string().contains(" died"), "it took a live rank for dead");
    }
    ensure!(they_stop || groups(history).next().is_none(), "it made a group of its own");
    let (ending, closed) = ending(history)?;
    // A peer that cannot be reached cannot confirm that it has read the last messages.
    if !closed.as_ref().is_err_and(|error| matches!(error.kind(), Fenced | RankFailed | Transport))
    {
        closed_cleanly(closed)?;
    }
    match *ending {
        Report::ShrinkFailed(ref error) if error.kind() == Fenced => Ok(Counts::default()),
        Report::ShrinkFailed(ref error) if they_stop && error.kind() == Transport => {
            Ok(Counts::default())
        }
        Report::Finished(counts) if they_stop => Ok(counts),
        ref report => bail!("it ended with {report:?}"),
    }
}

/// All ranks make the same calls, and none is slow to read, so `close` has nothing to report.
fn closed_cleanly(closed: &tenon::Result<()>) -> Result<()> {
    let Err(error) = closed else { return Ok(()) };
    bail!("`close` failed with {:?}", error.kind())
}

/// A rank's last report before it closed its group, and what `close` returned.
fn ending(history: &History) -> Result<(&Report, &tenon::Result<()>)> {
    exited(history)?;
    match &history.reports[..] {
        [.., ending, Report::Closed(closed)] => Ok((ending, closed)),
        _ => bail!("it did not close its group"),
    }
}

fn exited(history: &History) -> Result<()> {
    ensure!(history.exit.is_some_and(|status| status.success()), "it crashed");
    Ok(())
}

fn failures(history: &History) -> impl Iterator<Item = &Error> {
    history.reports.iter().filter_map(|report| match report {
        Report::Failed(error, _) => Some(error),
        _ => None,
    })
}

fn groups(history: &History) -> impl Iterator<Item = &Vec<usize>> {
    history.reports.iter().filter_map(|report| match report {
        Report::Shrunk(members) => Some(members),
        _ => None,
    })
}
