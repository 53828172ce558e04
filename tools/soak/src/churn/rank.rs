//! A rank that shrinks whenever a call fails, and grows whenever its job is short of ranks.

use std::process;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use tenon::{Group, Op};

use crate::call::Call;
use crate::protocol::{Command, Counts, Epoch, FailureScope, Report, report};
use crate::round::Round;

struct Rank<'a> {
    round: &'a Round,
    commands: &'a Receiver<Command>,
    may_finish: bool,
    /// The number of the current epoch. A newcomer learns it from the others.
    epoch: Option<u64>,
    counts: Counts,
}

pub(crate) fn play(round: &Round, rank: usize, commands: &Receiver<Command>) -> Result<()> {
    let mut group = tenon::connect(round.settings(rank).parse()?)?;
    report(&Report::Connected);
    let epoch = group.newcomers().is_empty().then_some(0);
    let mut this = Rank { round, commands, may_finish: false, epoch, counts: Counts::default() };
    loop {
        group = match this.work(&mut group) {
            Ok(Some(grown)) => grown,
            Ok(None) => break,
            Err(error) => {
                report(&Report::Failed(error.downcast()?, FailureScope::MaybeOnlyTheCall));
                group.shrink()?
            }
        };
        this.epoch = this.epoch.map(|number| number + 1);
    }
    report(&Report::Finished(this.counts));
    report(&Report::Closed(group.close()));
    Ok(())
}

impl Rank<'_> {
    /// Makes calls until the group has grown, or is whole and all have been told to finish.
    fn work(&mut self, group: &mut Group) -> Result<Option<Group>> {
        let mut rng = Rng::with_seed(self.round.seed ^ self.enter(group)? << 32);
        loop {
            let checked = Call::draw(&mut rng, group.size(), self.round.max_len).check(group);
            // Ranks may fail in different calls, and a shrunk group inherits its parent's choice.
            group.set_algorithm(None);
            checked?;
            self.counts.results += 1;
            self.may_finish |= self.commands.try_iter().any(|command| command == Command::Finish);
            let is_whole = group.size() == self.round.size;
            let mut vote =
                [u8::from(if is_whole { self.may_finish } else { group.waiting()? > 0 })];
            group.all_reduce(&mut vote, Op::Min)?;
            if is_whole && vote == [1] {
                return Ok(None);
            }
            if vote == [1] {
                report(&Report::Growing);
                let grown = group.grow(Duration::ZERO);
                if matches!(grown, Ok(Some(_))) {
                    self.counts.grows += 1;
                    return Ok(grown?);
                }
                self.counts.broken_grows += 1;
                grown?;
            } else if !is_whole {
                // A rank that is alone would otherwise take the core from its replacements.
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    /// Finds out who is in the group, reports that, and returns the epoch's number.
    fn enter(&mut self, group: &mut Group) -> Result<u64> {
        let mut all = vec![[0; 2]; group.size()];
        group.all_gather(&[[self.epoch.unwrap_or(0), process::id().into()]], &mut all)?;
        let number = *self.epoch.get_or_insert(all.iter().map(|it| it[0]).max().unwrap_or(0));
        let pids = all.iter().map(|it| it[1] as u32).collect();
        report(&Report::Entered(Epoch { number, members: group.members().to_vec(), pids }));
        Ok(number)
    }
}
