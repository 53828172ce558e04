//! One rank's part: checked calls until the group agrees to finish, shrinking whenever one fails.

use std::sync::mpsc::{Receiver, channel};
use std::{io, process, thread};

use anyhow::Result;
use fastrand::Rng;
use tenon::{Group, Op};

use crate::call::Call;
use crate::resources::Resources;
use crate::round::Round;
use crate::talk::{Order, Report};

/// The calls between two votes on whether to finish.
const CALLS_PER_VOTE: usize = 8;

struct Rank<'a> {
    round: &'a Round,
    orders: Receiver<Order>,
    may_finish: bool,
    checked: u64,
}

pub(crate) fn play(round: &Round, rank: usize) -> Result<()> {
    let mut player = Rank { round, orders: listen(), may_finish: false, checked: 0 };
    let before = Resources::held()?;
    if let Err(error) = player.live(rank).and_then(|()| before.expect_again()) {
        report(&Report::Complaint(format!("{error:#}")));
    }
    Ok(())
}

impl Rank<'_> {
    fn live(&mut self, rank: usize) -> Result<()> {
        let mut group = tenon::connect(self.round.settings(rank).parse()?)?;
        report(&Report::Connected);
        while let Err(error) = self.work(&mut group) {
            report(&Report::Failed(error.downcast()?));
            match group.shrink() {
                Ok(smaller) => group = smaller,
                Err(error) => {
                    report(&Report::Refused(error));
                    return Ok(());
                }
            }
            report(&Report::Shrunk(group.members().to_vec()));
        }
        report(&Report::Finished(self.checked));
        Ok(())
    }

    fn work(&mut self, group: &mut Group) -> Result<()> {
        let mut rng = Rng::with_seed(self.round.seed.rotate_left(8) ^ group.size() as u64);
        loop {
            for _ in 0..CALLS_PER_VOTE {
                self.obey(group);
                Call::draw(&mut rng, group.size(), self.round.most).check(group)?;
                self.checked += 1;
            }
            let mut finish = [u8::from(self.may_finish)];
            group.all_reduce(&mut finish, Op::Min)?;
            if finish == [1] {
                return Ok(());
            }
        }
    }

    fn obey(&mut self, group: &Group) {
        for order in self.orders.try_iter() {
            match order {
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
