//! Whether what the ranks reported is what Tenon promises for the round's fault.

#[cfg(test)]
mod tests;

use anyhow::{Context, Result, bail, ensure};
use tenon::{Error, ErrorKind};

use crate::job::Story;
use crate::round::{Exit, Fault, Round};
use crate::talk::{Reach, Report, Tally};

/// Returns what the ranks that finished had checked.
pub(crate) fn judge(round: &Round, stories: &[Story]) -> Result<Tally> {
    let is_aside = |report: &Report| matches!(report, Report::Failed(_, Reach::MaybeOnlyTheCall));
    let failed_aside = stories.iter().flat_map(|story| &story.reports).any(is_aside);
    let mut tally = Tally::default();
    for (rank, story) in stories.iter().enumerate() {
        let judged = match round.fault {
            Fault::ResetAll(lasting) => amid_resets(story, lasting.is_some()),
            _ if round.lost().contains(&rank) => lost(round, story).map(|()| Tally::default()),
            _ => survivor(round, story, failed_aside),
        };
        tally += judged.with_context(|| format!("rank {rank}"))?;
    }
    one_line_of_groups(round, stories)?;
    Ok(tally)
}

/// A rank may drop out of the line of groups, but the line never forks. Only a rank that is
/// killed may have had a group that the others never got, since its vote can die with it.
fn one_line_of_groups(round: &Round, stories: &[Story]) -> Result<()> {
    let mut lines = Vec::from_iter(stories.iter().map(|story| Vec::from_iter(groups(story))));
    round.lost().into_iter().for_each(|rank| lines[rank].clear());
    let longest = (0..lines.len()).max_by_key(|&rank| lines[rank].len()).unwrap_or(0);
    for (rank, line) in lines.iter().enumerate() {
        let agreed = lines[longest].starts_with(line);
        ensure!(agreed, "ranks {rank} and {longest} shrank to different groups");
        ensure!(line.iter().all(|group| group.contains(&rank)), "rank {rank} is not in its group");
    }
    Ok(())
}

fn survivor(round: &Round, story: &Story, failed_aside: bool) -> Result<Tally> {
    // A broken connection fails only what needs it, and no group can be made with both its ends.
    let unmendable = round.broken_pair().is_some();
    for error in failures(story) {
        let is_call_to_shrink = error.kind() == ErrorKind::Aborted && error.ranks().is_empty();
        if !(is_call_to_shrink && unmendable && failed_aside) {
            fits_the_fault(round, error)?;
        }
    }
    let (ending, closed) = ending(story)?;
    closed_cleanly(closed)?;
    // Silence proves no death, and one of two is no majority.
    let outvoted = matches!(round.fault, Fault::LongStop(_)) && round.size == 2;
    match ending {
        Report::Refused(error) if outvoted && error.kind() == ErrorKind::Fenced => {}
        Report::Refused(error) if unmendable => {
            ensure!(groups(story).next().is_none(), "it got a group with a broken connection");
            fits_the_fault(round, error)?;
        }
        &Report::Finished(tally) if !outvoted && !unmendable => {
            let members = groups(story).last().cloned().unwrap_or((0..round.size).collect());
            ensure!(members == round.survivors(), "it finished among {members:?}");
            // Only a second death can fail the group that replaces the first.
            let shrinks = groups(story).count();
            ensure!(shrinks <= round.lost().len(), "it had to shrink {shrinks} times");
            return Ok(tally);
        }
        report => bail!("it ended with {report:?}"),
    }
    Ok(Tally::default())
}

fn fits_the_fault(round: &Round, error: &Error) -> Result<()> {
    let (blamed, lost) = (error.ranks(), round.lost());
    let kind = if let Some(ends) = round.broken_pair() {
        ensure!(blamed == ends, "an error blames {blamed:?}, not {ends:?}");
        let is_named = |end| error.to_string().contains(&format!("rank {end} ("));
        ensure!(ends.into_iter().all(is_named), "an error does not name both ends");
        ErrorKind::Transport
    } else {
        ensure!(!lost.is_empty(), "an error with no fault");
        let just = !blamed.is_empty() && blamed.iter().all(|rank| lost.contains(rank));
        ensure!(just, "an error blames {blamed:?}, not {lost:?}");
        if round.fault == Fault::Abort { ErrorKind::Aborted } else { ErrorKind::RankFailed }
    };
    ensure!(error.kind() == kind, "an error is {:?}, not {kind:?}", error.kind());
    Ok(())
}

/// A rank that the fault takes out of the job.
fn lost(round: &Round, story: &Story) -> Result<()> {
    match round.fault {
        Fault::Exit { exit: Exit::Abrupt, .. } => exited(story),
        Fault::Exit { .. } => closed_cleanly(ending(story)?.1),
        Fault::LongStop(_) | Fault::Abort => outcast(round, story),
        _ => Ok(()),
    }
}

/// A rank that lives on after the others have given it up.
fn outcast(round: &Round, story: &Story) -> Result<()> {
    ensure!(groups(story).next().is_none(), "it made a group of its own");
    let (ending, closed) = ending(story)?;
    closed_cleanly(closed)?;
    match ending {
        Report::Refused(error) if error.kind() == ErrorKind::Fenced => Ok(()),
        Report::Refused(error) if round.fault == Fault::Abort => {
            ensure!(error.kind() == ErrorKind::Aborted, "it ended with {error:?}");
            Ok(())
        }
        report => bail!("it ended with {report:?}"),
    }
}

/// Which connections a firewall catches depends on timing, so any rank may be lost if the resets
/// stop. If they do not, no two ranks can talk, and none may carry on.
fn amid_resets(story: &Story, they_stop: bool) -> Result<Tally> {
    use ErrorKind::{Aborted, Fenced, RankFailed, Transport};
    for error in failures(story) {
        let kind = error.kind();
        ensure!(matches!(kind, Aborted | Fenced | RankFailed | Transport), "an error is {kind:?}");
        ensure!(!error.to_string().contains(" died"), "it took a live rank for dead");
    }
    ensure!(they_stop || groups(story).next().is_none(), "it made a group of its own");
    let (ending, closed) = ending(story)?;
    // A peer that cannot be reached cannot confirm that it has read the last messages.
    if !closed.as_ref().is_err_and(|error| matches!(error.kind(), Fenced | RankFailed | Transport))
    {
        closed_cleanly(closed)?;
    }
    match *ending {
        Report::Refused(ref error) if error.kind() == Fenced => Ok(Tally::default()),
        Report::Refused(ref error) if they_stop && error.kind() == Transport => {
            Ok(Tally::default())
        }
        Report::Finished(tally) if they_stop => Ok(tally),
        ref report => bail!("it ended with {report:?}"),
    }
}

/// All ranks make the same calls, and none is slow to read, so `close` has nothing to report.
fn closed_cleanly(closed: &tenon::Result<()>) -> Result<()> {
    let Err(error) = closed else { return Ok(()) };
    bail!("`close` failed with {:?}", error.kind())
}

/// Why a rank closed its group, and what that returned.
fn ending(story: &Story) -> Result<(&Report, &tenon::Result<()>)> {
    exited(story)?;
    match &story.reports[..] {
        [.., ending, Report::Closed(closed)] => Ok((ending, closed)),
        _ => bail!("it did not close its group"),
    }
}

fn exited(story: &Story) -> Result<()> {
    ensure!(story.exit.is_some_and(|status| status.success()), "it crashed");
    Ok(())
}

fn failures(story: &Story) -> impl Iterator<Item = &Error> {
    story.reports.iter().filter_map(|report| match report {
        Report::Failed(error, _) => Some(error),
        _ => None,
    })
}

fn groups(story: &Story) -> impl Iterator<Item = &Vec<usize>> {
    story.reports.iter().filter_map(|report| match report {
        Report::Shrunk(members) => Some(members),
        _ => None,
    })
}
