//! What each rank's process does: it makes random calls and checks their results until the group
//! votes to finish. Whenever a call fails, it shrinks the group and carries on.

use std::sync::mpsc::{Receiver, channel};
use std::{io, process, thread};

use anyhow::{Result, ensure};
use fastrand::Rng;
use tenon::{Group, Op};

use crate::call::Call;
use crate::dropped_requests::RingExchange;
use crate::protocol::{Command, Counts, FailureScope, Report, report};
use crate::resources::Resources;
use crate::round::{Exit, Fault, Round, SHORT_TIMEOUT};
use crate::{churn, final_messages};

/// The calls between two votes on whether to finish.
const CALLS_PER_VOTE: usize = 8;
/// The size of a message that marks the data connection which the fault is to break. It is more
/// bytes than any control connection carries while the ranks connect.
const MARKER_BYTES: usize = 32 << 10;

struct Rank<'a> {
    round: &'a Round,
    commands: Receiver<Command>,
    may_finish: bool,
    /// What would have failed, if the latest call did.
    failure_scope: FailureScope,
    counts: Counts,
}

pub(crate) fn run(round: &Round, rank: usize) -> Result<()> {
    let (commands, counts, failure_scope) = (listen(), Counts::default(), FailureScope::Group);
    let before = Resources::held()?;
    let outcome = match round.fault {
        Fault::Churn => churn::play(round, rank, &commands),
        _ => Rank { round, commands, may_finish: false, failure_scope, counts }.run(rank),
    };
    if let Err(error) = outcome.and_then(|()| before.check_no_leak()) {
        report(&Report::Violation(format!("{error:#}")));
    }
    Ok(())
}

impl Rank<'_> {
    fn run(&mut self, rank: usize) -> Result<()> {
        let mut group = self.connect(rank)?;
        let outcome = match self.round.fault {
            Fault::Exit { exit, after } if rank == self.round.victim => {
                return self.exit_early(group, exit, after);
            }
            Fault::Exit { exit, after } => {
                let outcome = self.calls_before_exit(&mut group, exit, after);
                final_messages::receive(self.round, exit, &mut group)?;
                outcome
            }
            _ => Ok(()),
        };
        let mut outcome = outcome.and_then(|()| self.work(&mut group));
        let ending = loop {
            let Err(error) = outcome else { break Report::Finished(self.counts) };
            report(&Report::Failed(error.downcast()?, self.failure_scope));
            match group.shrink() {
                Ok(smaller) => group = smaller,
                Err(error) => break Report::ShrinkFailed(error),
            }
            report(&Report::Shrunk(group.members().to_vec()));
            outcome = self.work(&mut group);
        };
        report(&ending);
        report(&Report::Closed(group.close()));
        Ok(())
    }

    fn connect(&mut self, rank: usize) -> Result<Group> {
        let mut group = tenon::connect(self.round.settings(rank).parse()?)?;
        // The supervisor finds the data connection that it is to break by its count of bytes.
        match self.round.broken_pair() {
            Some([low, high]) if rank == low => group.send(&[0u8; MARKER_BYTES], high, 0)?,
            Some([low, high]) if rank == high => {
                _ = group.recv(&mut [0u8; MARKER_BYTES], low, 0)?
            }
            _ => {}
        }
        if matches!(self.round.fault, Fault::Suspension(_)) {
            group.set_timeout(SHORT_TIMEOUT);
        }
        report(&Report::Connected);
        ensure!(self.commands.recv()? == Command::Begin, "a command came too early");
        Ok(group)
    }

    fn exit_early(&mut self, mut group: Group, exit: Exit, after: usize) -> Result<()> {
        self.calls_before_exit(&mut group, exit, after)?;
        final_messages::send(self.round, exit, &mut group)?;
        report(&Report::Finished(self.counts));
        if exit == Exit::Abrupt {
            // SAFETY: it ends the process, and runs none of its code first.
            unsafe { libc::_exit(0) }
        }
        report(&Report::Closed(group.close()));
        Ok(())
    }

    /// Makes the calls that all ranks make before the victim exits early.
    fn calls_before_exit(&mut self, group: &mut Group, exit: Exit, calls: usize) -> Result<()> {
        let mut rng = Rng::with_seed(self.round.seed.rotate_left(16));
        (0..calls).try_for_each(|_| self.call(&mut rng, group))?;
        // The group may fail while the victim closes it, so its dropped sends must be over by then.
        if exit == Exit::Close {
            self.failure_scope = FailureScope::Group;
            group.barrier()?;
        }
        Ok(())
    }

    /// Makes calls until every member has been told to finish.
    fn work(&mut self, group: &mut Group) -> Result<()> {
        let mut rng = Rng::with_seed(self.round.seed.rotate_left(8) ^ group.size() as u64);
        let mut finish = [0];
        while finish == [0] {
            for _ in 0..CALLS_PER_VOTE {
                self.handle_commands(group);
                self.call(&mut rng, group)?;
            }
            (finish, self.failure_scope) = ([u8::from(self.may_finish)], FailureScope::Group);
            group.all_reduce(&mut finish, Op::Min)?;
        }
        // Unlike the vote, this call may end on one rank while its data is still on the way.
        self.call(&mut rng, group)
    }

    fn call(&mut self, rng: &mut Rng, group: &mut Group) -> Result<()> {
        let (size, max_len) = (group.size(), self.round.max_len);
        if rng.u8(..6) == 0 {
            self.failure_scope = FailureScope::MaybeOnlyTheCall;
            self.counts.dropped_requests += RingExchange::draw(rng, size, max_len).check(group)?;
        } else {
            let call = Call::draw(rng, size, max_len);
            self.failure_scope = call.failure_scope();
            call.check(group)?;
        }
        self.counts.results += 1;
        Ok(())
    }

    fn handle_commands(&mut self, group: &Group) {
        for command in self.commands.try_iter() {
            match command {
                Command::Begin => {}
                Command::Compute(time) => thread::sleep(time),
                Command::Abort => group.abort("it was told to"),
                Command::Finish => self.may_finish = true,
            }
        }
    }
}

/// Starts a thread that reads the supervisor's commands from the standard input.
fn listen() -> Receiver<Command> {
    let (sender, commands) = channel();
    thread::spawn(move || {
        let input = serde_json::Deserializer::from_reader(io::stdin());
        input.into_iter().map_while(Result::ok).for_each(|command| _ = sender.send(command));
        // The supervisor has died, and nobody else would end this process.
        process::exit(1);
    });
    commands
}
