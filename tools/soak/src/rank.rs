//! One rank's part: checked calls until the group agrees to finish, shrinking whenever one fails.

use std::sync::mpsc::{Receiver, channel};
use std::{io, process, thread};

use anyhow::{Result, ensure};
use fastrand::Rng;
use tenon::{Group, Op};

use crate::call::Call;
use crate::last_words;
use crate::relay::Relay;
use crate::resources::Resources;
use crate::round::{Exit, Fault, Round, SHORT_TIMEOUT};
use crate::talk::{Order, Reach, Report, Tally};

/// The calls between two votes on whether to finish.
const CALLS_PER_VOTE: usize = 8;
/// More bytes than any control connection carries while the ranks connect.
const MARK: usize = 32 << 10;

struct Rank<'a> {
    round: &'a Round,
    orders: Receiver<Order>,
    may_finish: bool,
    /// Of the latest call.
    reach: Reach,
    tally: Tally,
}

pub(crate) fn play(round: &Round, rank: usize) -> Result<()> {
    let (orders, tally) = (listen(), Tally::default());
    let mut player = Rank { round, orders, may_finish: false, reach: Reach::Group, tally };
    let before = Resources::held()?;
    if let Err(error) = player.live(rank).and_then(|()| before.expect_again()) {
        report(&Report::Complaint(format!("{error:#}")));
    }
    Ok(())
}

impl Rank<'_> {
    fn live(&mut self, rank: usize) -> Result<()> {
        let mut group = self.connect(rank)?;
        let outcome = match self.round.fault {
            Fault::Exit { exit, after } if rank == self.round.victim => {
                return self.exit_early(group, exit, after);
            }
            Fault::Exit { exit, after } => {
                let outcome = self.prelude(&mut group, exit, after);
                last_words::hear(self.round, exit, &mut group)?;
                outcome
            }
            _ => Ok(()),
        };
        let mut outcome = outcome.and_then(|()| self.work(&mut group));
        let ending = loop {
            let Err(error) = outcome else { break Report::Finished(self.tally) };
            report(&Report::Failed(error.downcast()?, self.reach));
            match group.shrink() {
                Ok(smaller) => group = smaller,
                Err(error) => break Report::Refused(error),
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
        // The conductor finds the data connection that it is to break by its count of bytes.
        match self.round.broken_pair() {
            Some([low, high]) if rank == low => group.send(&[0u8; MARK], high, 0)?,
            Some([low, high]) if rank == high => _ = group.recv(&mut [0u8; MARK], low, 0)?,
            _ => {}
        }
        if matches!(self.round.fault, Fault::Suspension(_)) {
            group.set_timeout(SHORT_TIMEOUT);
        }
        report(&Report::Connected);
        ensure!(self.orders.recv()? == Order::Begin, "an order came too early");
        Ok(group)
    }

    fn exit_early(&mut self, mut group: Group, exit: Exit, after: usize) -> Result<()> {
        self.prelude(&mut group, exit, after)?;
        last_words::say(self.round, exit, &mut group)?;
        report(&Report::Finished(self.tally));
        if exit == Exit::Abrupt {
            // SAFETY: it ends the process, and runs none of its code first.
            unsafe { libc::_exit(0) }
        }
        report(&Report::Closed(group.close()));
        Ok(())
    }

    /// The calls before an early exit.
    fn prelude(&mut self, group: &mut Group, exit: Exit, calls: usize) -> Result<()> {
        let mut rng = Rng::with_seed(self.round.seed.rotate_left(16));
        (0..calls).try_for_each(|_| self.call(&mut rng, group))?;
        // The group may fail while the victim closes it, so its dropped sends must be over by then.
        if exit == Exit::Close {
            self.reach = Reach::Group;
            group.barrier()?;
        }
        Ok(())
    }

    fn work(&mut self, group: &mut Group) -> Result<()> {
        let mut rng = Rng::with_seed(self.round.seed.rotate_left(8) ^ group.size() as u64);
        let mut finish = [0];
        while finish == [0] {
            for _ in 0..CALLS_PER_VOTE {
                self.obey(group);
                self.call(&mut rng, group)?;
            }
            (finish, self.reach) = ([u8::from(self.may_finish)], Reach::Group);
            group.all_reduce(&mut finish, Op::Min)?;
        }
        // Unlike the vote, this call may end on one rank while its data is still on the way.
        self.call(&mut rng, group)
    }

    fn call(&mut self, rng: &mut Rng, group: &mut Group) -> Result<()> {
        let (size, most) = (group.size(), self.round.most);
        if rng.u8(..6) == 0 {
            self.reach = Reach::MaybeOnlyTheCall;
            self.tally.dropped_requests += Relay::draw(rng, size, most).check(group)?;
        } else {
            let call = Call::draw(rng, size, most);
            self.reach = call.reach();
            call.check(group)?;
        }
        self.tally.results += 1;
        Ok(())
    }

    fn obey(&mut self, group: &Group) {
        for order in self.orders.try_iter() {
            match order {
                Order::Begin => {}
                Order::Compute(time) => thread::sleep(time),
                Order::Abort => group.abort("it was told to"),
                Order::Finish => self.may_finish = true,
            }
        }
    }
}

fn listen() -> Receiver<Order> {
    let (sender, orders) = channel();
    thread::spawn(move || {
        let input = serde_json::Deserializer::from_reader(io::stdin());
        input.into_iter().map_while(Result::ok).for_each(|order| _ = sender.send(order));
        // The conductor has died, and nobody else would end this process.
        process::exit(1);
    });
    orders
}

fn report(report: &Report) {
    println!("{}", serde_json::to_string(report).expect("a report is plain data"));
}
