//! Messages round a ring, with requests dropped at random moments as `select!` would drop them.
//!
//! A dropped send must still be delivered, and a dropped receive must leave its message, at
//! whatever stage it was, to the next receive.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use tenon::{Group, Operation, Request, Source};

use crate::messages::Messages;
use crate::round::{pick, up_to};

/// One exchange, in which every rank sends a few messages to one rank and receives from another.
#[derive(Debug)]
pub(crate) struct RingExchange {
    /// Rank `r` sends to rank `r + shift`, modulo the size.
    shift: usize,
    messages: Messages,
    /// Each rank derives from it which requests it drops, and when.
    seed: u64,
}

impl RingExchange {
    pub(crate) fn draw(rng: &mut Rng, size: usize, max_len: usize) -> Self {
        Self { shift: rng.usize(..size), messages: Messages::draw(rng, max_len), seed: rng.u64(..) }
    }

    /// Runs the exchange, and returns how many requests were dropped. The error is a
    /// [`tenon::Error`] unless a message was wrong. Sends may still be in flight afterwards.
    pub(crate) fn check(&self, group: &mut Group) -> Result<u64> {
        let (me, size) = (group.rank(), group.size());
        let mut runner = Runner {
            group,
            messages: &self.messages,
            to: (me + self.shift) % size,
            from: (me + size - self.shift) % size,
            rng: Rng::with_seed(self.seed ^ me as u64),
            dropped: 0,
        };
        let count = self.messages.count();
        let mut kept = Vec::from_iter((0..count).filter_map(|index| runner.send(index)));
        (0..count).try_for_each(|index| runner.receive(index))?;
        kept.iter_mut().try_for_each(|send| send.wait().map(drop))?;
        Ok(runner.dropped)
    }
}

/// One rank's part in an exchange.
struct Runner<'a> {
    group: &'a mut Group,
    messages: &'a Messages,
    to: usize,
    from: usize,
    rng: Rng,
    dropped: u64,
}

impl Runner<'_> {
    /// Starts sending the message at `index`, and at random drops the request or returns it.
    fn send(&mut self, index: usize) -> Option<Request<Vec<u32>>> {
        let (message, tag) = (self.messages.nth(self.group.rank(), index), self.messages.tag);
        if self.rng.u8(..3) == 0 {
            let both =
                Operation::send_recv(message, self.to, self.messages.buffer(), self.source());
            let request = self.group.start(both.tag(tag));
            self.drop_request(request);
            return None;
        }
        let request = self.group.start(Operation::send(message, self.to).tag(tag));
        if self.rng.bool() {
            return Some(request);
        }
        self.drop_request(request);
        None
    }

    fn receive(&mut self, index: usize) -> Result<()> {
        let (request, buffer) = self.receive_after_dropping_some()?;
        let received = request.received().context("a receive does not say what it got")?;
        self.messages.expect(self.from, index, received, &buffer)
    }

    fn receive_after_dropping_some(&mut self) -> Result<(Request<Vec<u32>>, Vec<u32>)> {
        for _ in 0..self.rng.u8(..4) {
            let mut first = self.start_receive();
            // A second receive may match the next message, which it must give back when dropped.
            let second = self.rng.bool().then(|| self.start_receive());
            for _ in 0..pick(&mut self.rng, &[0, 1, 3, 20]) {
                if let Some(buffer) = first.test()? {
                    second.into_iter().for_each(|request| self.drop_request(request));
                    return Ok((first, buffer));
                }
            }
            let mut requests = Vec::from_iter([first].into_iter().chain(second));
            self.rng.shuffle(&mut requests);
            requests.into_iter().for_each(|request| self.drop_request(request));
        }
        // A receive from any rank would wait for its timeout if the sender had left.
        let receive = Operation::recv(self.messages.buffer(), self.from);
        let mut request = self.group.start(receive.tag(self.messages.tag));
        let buffer = request.wait()?;
        Ok((request, buffer))
    }

    fn start_receive(&mut self) -> Request<Vec<u32>> {
        let receive = Operation::recv(self.messages.buffer(), self.source());
        self.group.start(receive.tag(self.messages.tag))
    }

    fn source(&mut self) -> Source {
        pick(&mut self.rng, &[Source::Rank(self.from), Source::Any])
    }

    /// Drops a request, at once or after the progress thread has had a moment to work on it.
    fn drop_request<B: Send>(&mut self, request: Request<B>) {
        if self.rng.bool() {
            thread::sleep(up_to(&mut self.rng, Duration::from_millis(2)));
        }
        drop(request);
        self.dropped += 1;
    }
}
