//! Checks of the traits' contracts, on two devices in one thread.
//!
//! The harness touches a pair only when its device has reported it, and otherwise sleeps on what
//! the devices arm, so a missing report or wake-up shows as a stall.

use std::io::IoSlice;
use std::time::{Duration, Instant};

use tenon_transport_core::{Device, Error, Pair, PairId, Sleep};

use crate::{Subject, pattern};

/// How long the harness may move no byte before the test fails.
const STALL: Duration = Duration::from_secs(10);
/// The sizes of successive writes and reads.
const STEPS: [usize; 7] = [1, 63, 64, 1000, 70_001, 3, 300_000];

/// One side of a connection, and what it has to do.
struct End {
    pair: Option<Box<dyn Pair>>,
    unsent: Vec<u8>,
    sent: usize,
    received: Vec<u8>,
    reads: bool,
    error: Option<Error>,
    active: bool,
    steps: usize,
}

/// Ends `2n` and `2n + 1` are connected, and lie on devices 0 and 1.
struct Harness {
    ends: Vec<End>,
    devices: [Box<dyn Device>; 2],
}

impl End {
    /// Makes one write and one read, and returns whether either moved anything.
    fn step(&mut self) -> Result<bool, Error> {
        let Some(pair) = &mut self.pair else { return Ok(false) };
        self.steps += 1;
        let size = STEPS[self.steps % STEPS.len()];
        let rest = &self.unsent[self.sent..];
        let (first, second) = rest[..size.min(rest.len())].split_at(size.min(rest.len()) / 3);
        let sent =
            if rest.is_empty() { 0 } else { pair.try_send(&[first, second].map(IoSlice::new))? };
        self.sent += sent;
        let before = self.received.len();
        match pair.lender().filter(|_| self.steps.is_multiple_of(2)) {
            _ if !self.reads => {}
            Some(lender) => {
                self.received.extend(lender.peek()?.iter().take(size));
                lender.consume(self.received.len() - before);
            }
            None => {
                let mut bytes = vec![0; size];
                let count = pair.try_recv(&mut bytes)?;
                self.received.extend(&bytes[..count]);
            }
        }
        Ok(sent > 0 || self.received.len() > before)
    }
}

impl Harness {
    fn new(subject: &Subject, connections: usize) -> Self {
        let alone = subject.config.clone().rank(0).size(1);
        let settings = alone.settings().expect("the config under test");
        let open = || subject.registry.open(&settings.transports()[0], &settings).unwrap();
        let mut devices = [open(), open()];
        let ends = (0..2 * connections).map(|id| End {
            pair: Some(devices[id % 2].pair(PairId(id)).unwrap()),
            unsent: Vec::new(),
            sent: 0,
            received: Vec::new(),
            reads: true,
            error: None,
            active: false,
            steps: id,
        });
        Self { ends: ends.collect(), devices }
    }

    fn connect(&mut self, id: usize) {
        let address = self.ends[id ^ 1].pair.as_ref().unwrap().address();
        self.ends[id].pair.as_mut().unwrap().connect(&address).unwrap();
        self.ends[id].active = true;
    }

    /// Polls both devices, steps every end that they have reported, and returns whether any end may
    /// still have work to do.
    fn poll_once(&mut self) -> bool {
        let mut active = Vec::new();
        self.devices.iter_mut().for_each(|device| device.poll(&mut active).unwrap());
        active.into_iter().for_each(|PairId(id)| self.ends[id].active = true);
        for end in self.ends.iter_mut().filter(|end| end.active) {
            end.active = end.step().unwrap_or_else(|error| {
                (end.error, end.pair) = (Some(error), None);
                false
            });
        }
        self.ends.iter().any(|end| end.active)
    }

    fn run_until(&mut self, done: impl Fn(&[End]) -> bool) {
        let mut last_moved = Instant::now();
        while !done(&self.ends) {
            if self.poll_once() {
                last_moved = Instant::now();
            } else if !done(&self.ends) {
                let mut sleep = Sleep::default();
                self.devices.iter_mut().for_each(|device| device.arm(&mut sleep).unwrap());
                sleep.wait(STALL);
            }
            let errors: Vec<_> = self.ends.iter().map(|end| &end.error).collect();
            assert!(last_moved.elapsed() < STALL, "stalled, with errors {errors:?}");
        }
    }

    fn deliver_all(&mut self) {
        self.run_until(|ends| {
            (0..ends.len()).all(|id| ends[id].received.len() >= ends[id ^ 1].unsent.len())
        });
        for (id, end) in self.ends.iter().enumerate() {
            assert!(end.received == self.ends[id ^ 1].unsent, "end {id} received other bytes");
        }
    }
}

pub fn bytes_arrive_in_order_whichever_side_connects_first(subject: &Subject) {
    for round in 0..8 {
        let (mut harness, first) = (Harness::new(subject, 1), round % 2);
        (0..2).for_each(|id| harness.ends[id].unsent = pattern(id, 1_500_000));
        harness.connect(first);
        harness.poll_once();
        harness.connect(1 - first);
        harness.deliver_all();
    }
}

pub fn a_full_pair_takes_more_once_it_is_read(subject: &Subject) {
    let mut harness = Harness::new(subject, 1);
    (0..2).for_each(|id| harness.connect(id));
    harness.ends[0].unsent = vec![1];
    harness.deliver_all();

    harness.ends[0].unsent.extend(pattern(0, 48 << 20));
    (harness.ends[0].active, harness.ends[1].reads) = (true, false);
    while harness.poll_once() {}
    assert!(harness.ends[0].sent < 48 << 20, "the pair buffers without limit");
    (harness.ends[1].active, harness.ends[1].reads) = (true, true);
    harness.deliver_all();
}

pub fn a_dropped_pair_is_an_error_after_its_last_byte(subject: &Subject) {
    let mut harness = Harness::new(subject, 1);
    (0..2).for_each(|id| harness.connect(id));
    harness.ends[0].unsent = pattern(0, 10_000);
    harness.run_until(|ends| ends[0].sent == 10_000);
    if !subject.reports_close {
        harness.deliver_all();
        (harness.ends[1].unsent, harness.ends[1].active) = (pattern(1, 10_000), true);
    }
    harness.ends[0].pair = None;
    harness.run_until(|ends| ends[1].error.is_some());
    assert!(harness.ends[1].received == harness.ends[0].unsent);
}

pub fn pairs_of_one_device_do_not_mix(subject: &Subject) {
    let mut harness = Harness::new(subject, 12);
    for id in (0..24).map(|index| index * 7 % 24) {
        harness.ends[id].unsent = pattern(id, 100_000);
        harness.connect(id);
    }
    harness.deliver_all();
}
