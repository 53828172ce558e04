//! Decides whether a job that shrank and grew was one group throughout.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;

use anyhow::{Context, Result, ensure};

use crate::job::History;
use crate::protocol::{Counts, Epoch, Report};
use crate::round::Round;

/// Checks the histories of all of a round's processes, and returns the anchor's counts.
pub(crate) fn judge(round: &Round, histories: &[History]) -> Result<Counts> {
    let anchor = &histories[round.victim];
    let last = epochs(anchor).last().context("the anchor entered no group")?;
    ensure!(last.members == Vec::from_iter(0..round.size), "it ended as {last:?}");

    let mut known = BTreeMap::new();
    for epoch in histories.iter().flat_map(epochs) {
        let first = *known.entry(epoch.number).or_insert(epoch);
        ensure!(first == epoch, "two groups: {first:?} and {epoch:?}");
        let place = epoch.members.iter().position(|&rank| rank == round.victim);
        let has_anchor = place.is_some_and(|place| epoch.pids[place] == last.pids[round.victim]);
        ensure!(has_anchor, "a second group, without the anchor: {epoch:?}");
    }

    let is_killed =
        |history: &&History| history.exit.is_some_and(|exit| exit.signal() == Some(libc::SIGKILL));
    let survivors = Vec::from_iter(histories.iter().filter(|history| !is_killed(history)));
    ensure!(survivors.len() == round.size, "{} processes were not killed", survivors.len());
    for history in survivors {
        let has_closed = matches!(history.reports.last(), Some(Report::Closed(Ok(()))));
        let has_succeeded = history.exit.is_some_and(|exit| exit.success());
        ensure!(has_closed && has_succeeded, "a rank that was not killed did not end well");
        ensure!(epochs(history).last() == Some(last), "a rank ended in another group");
    }
    let finished = |report: &Report| match report {
        Report::Finished(counts) => Some(*counts),
        _ => None,
    };
    anchor.reports.iter().find_map(finished).context("the anchor did not finish")
}

fn epochs(history: &History) -> impl Iterator<Item = &Epoch> {
    history.reports.iter().filter_map(|report| match report {
        Report::Entered(epoch) => Some(epoch),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use std::process::ExitStatus;

    use super::*;

    /// The history of a process that entered these groups, each given as its pids. A pid's last digit
    /// is its rank.
    fn history(groups: &[(u64, &[u32])], is_killed: bool) -> History {
        let enter = |&(number, pids): &(u64, &[u32])| {
            let members = pids.iter().map(|&pid| pid as usize % 10).collect();
            Report::Entered(Epoch { number, members, pids: pids.to_vec() })
        };
        let ending = [Report::Finished(Counts::default()), Report::Closed(Ok(()))];
        History {
            reports: groups.iter().map(enter).chain(ending).collect(),
            exit: Some(ExitStatus::from_raw(if is_killed { libc::SIGKILL } else { 0 })),
        }
    }

    #[test]
    fn a_group_that_the_anchor_was_not_in_is_a_second_one() {
        let mut round = Round::draw(0);
        (round.size, round.victim) = (2, 0);
        let (first, last): ((_, &[_]), (_, &[_])) = ((0, &[10, 11]), (2, &[10, 21]));
        let verdict = |of_killed: &[(u64, &[u32])]| {
            let anchor = history(&[first, (1, &[10]), last], false);
            let histories = [anchor, history(of_killed, true), history(&[last], false)];
            judge(&round, &histories).err().map(|error| error.to_string()).unwrap_or_default()
        };
        assert_eq!(verdict(&[first]), "");
        assert!(verdict(&[first, (1, &[10, 11])]).starts_with("two groups"));
        assert!(verdict(&[first, (7, &[11])]).starts_with("a second group"));
    }
}
