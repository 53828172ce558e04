//! Whether what the ranks reported is what Tenon promises for the round's fault.

use anyhow::{Context, Result, bail, ensure};
use tenon::ErrorKind;

use crate::job::Story;
use crate::round::{Fault, Round};
use crate::talk::Report;

/// Returns how many results the survivors checked.
pub(crate) fn judge(round: &Round, stories: &[Story]) -> Result<u64> {
    let survivors = round.survivors();
    if matches!(round.fault, Fault::LongStop(_) | Fault::Abort) {
        outcast(round, &stories[round.victim]).context("the victim")?;
    }
    let mut checked = 0;
    for &rank in &survivors {
        let story = &stories[rank];
        checked += survivor(round, story).with_context(|| format!("rank {rank}"))?;
        let agreed = groups(story).eq(groups(&stories[survivors[0]]));
        ensure!(agreed, "ranks {} and {rank} shrank to different groups", survivors[0]);
    }
    Ok(checked)
}

fn survivor(round: &Round, story: &Story) -> Result<u64> {
    let lost = round.lost();
    let kind = if round.fault == Fault::Abort { ErrorKind::Aborted } else { ErrorKind::RankFailed };
    for report in &story.reports {
        if let Report::Failed(error) = report {
            ensure!(!lost.is_empty(), "an error with no fault");
            let blamed = error.ranks();
            let just = !blamed.is_empty() && blamed.iter().all(|rank| lost.contains(rank));
            ensure!(just, "an error blames {blamed:?}, not {lost:?}");
            ensure!(error.kind() == kind, "an error is {:?}, not {kind:?}", error.kind());
        }
    }
    // Silence proves no death, and one of two is no majority.
    let outvoted = matches!(round.fault, Fault::LongStop(_)) && round.size == 2;
    match last_words(story)? {
        Report::Refused(error) if outvoted && error.kind() == ErrorKind::Fenced => Ok(0),
        &Report::Finished(checked) if !outvoted => {
            let members = groups(story).last().cloned().unwrap_or((0..round.size).collect());
            ensure!(members == round.survivors(), "it finished among {members:?}");
            Ok(checked)
        }
        report => bail!("it ended with {report:?}"),
    }
}

/// A rank that lives on after the others have given it up.
fn outcast(round: &Round, story: &Story) -> Result<()> {
    ensure!(groups(story).next().is_none(), "it made a group of its own");
    match last_words(story)? {
        Report::Refused(error) if error.kind() == ErrorKind::Fenced => Ok(()),
        Report::Refused(error) if round.fault == Fault::Abort => {
            ensure!(error.kind() == ErrorKind::Aborted, "it ended with {error:?}");
            Ok(())
        }
        report => bail!("it ended with {report:?}"),
    }
}

fn last_words(story: &Story) -> Result<&Report> {
    ensure!(story.exit.is_some_and(|status| status.success()), "it crashed");
    story.reports.last().context("it said nothing")
}

fn groups(story: &Story) -> impl Iterator<Item = &Vec<usize>> {
    story.reports.iter().filter_map(|report| match report {
        Report::Shrunk(members) => Some(members),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use std::process::ExitStatus;

    use super::*;

    /// The verdict on three ranks that all tell the same story, of which rank 2 meets `fault`.
    fn verdict(fault: Fault, blamed: &[usize], members: &[usize]) -> Result<u64, String> {
        let mut round = Round::draw(0);
        (round.size, round.victim, round.fault) = (3, 2, fault);
        let story = |_| {
            let error = tenon::Error::new(ErrorKind::RankFailed, "").blaming(blamed.to_vec());
            let reports =
                vec![Report::Failed(error), Report::Shrunk(members.into()), Report::Finished(8)];
            Story { reports, exit: Some(ExitStatus::default()) }
        };
        judge(&round, &[0, 1, 2].map(story)).map_err(|error| error.root_cause().to_string())
    }

    #[test]
    fn only_a_story_that_fits_the_fault_passes() {
        let stop = Fault::LongStop(crate::round::Resume::Failed);
        assert_eq!(verdict(Fault::Kill, &[2], &[0, 1]), Ok(16));
        for (verdict, complaint) in [
            (verdict(Fault::None, &[2], &[0, 1]), "an error with no fault"),
            (verdict(Fault::Kill, &[], &[0, 1]), "an error blames [], not [2]"),
            (verdict(Fault::Kill, &[1, 2], &[0, 1]), "an error blames [1, 2], not [2]"),
            (verdict(Fault::Kill, &[2], &[0]), "it finished among [0]"),
            (verdict(stop, &[2], &[0, 1]), "it made a group of its own"),
        ] {
            assert_eq!(verdict, Err(complaint.into()));
        }
    }
}
