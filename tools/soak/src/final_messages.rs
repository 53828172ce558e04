//! The messages that a rank sends to each of the others just before it exits early. They must
//! arrive even if the group has failed by the time that they are asked for.

use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use fastrand::Rng;
use tenon::{Group, Operation};

use crate::messages::Messages;
use crate::round::{Exit, Round, up_to};

/// Sends the messages, on the rank that is about to exit.
pub(crate) fn send(round: &Round, exit: Exit, group: &mut Group) -> Result<()> {
    let messages = draw(round);
    for to in round.survivors() {
        for index in 0..messages.count() {
            let message = messages.nth(round.victim, index);
            let send = Operation::send(message, to).tag(messages.tag);
            match exit {
                Exit::DropAndClose => drop(group.start(send)),
                Exit::Close | Exit::Abrupt => _ = group.run(send)?,
            }
        }
    }
    Ok(())
}

/// Receives and checks the messages, on a surviving rank.
pub(crate) fn receive(round: &Round, exit: Exit, group: &mut Group) -> Result<()> {
    let messages = draw(round);
    let rng = &mut Rng::with_seed(round.seed ^ group.rank() as u64);
    for index in 0..messages.count() {
        // Vary whether this rank learns of the exit before the receive, or during it.
        thread::sleep(up_to(rng, Duration::from_millis(40)));
        let mut buffer = messages.buffer();
        match group.recv(&mut buffer, round.victim, messages.tag) {
            Ok(received) => messages.expect(round.victim, index, received, &buffer)?,
            Err(error) => bail!("last message {index} of {messages:?} is lost: {error:?}"),
        }
    }
    // The next call on the whole group would fail it, and with it any of the exiting rank's sends
    // that are still in flight. So wait until every survivor has its messages.
    if exit == Exit::DropAndClose {
        group.named_subgroup(&round.survivors(), "receivers")?.barrier()?;
    }
    Ok(())
}

fn draw(round: &Round) -> Messages {
    Messages::draw(&mut Rng::with_seed(!round.seed), round.max_len)
}
