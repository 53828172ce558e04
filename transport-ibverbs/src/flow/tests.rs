//! Two flows joined by a simulated link. The simulation keeps its own count of slots, receives and
//! ring bytes, and fails where a card would run out.

use fastrand::Rng;

use super::*;

struct Side {
    flow: Flow,
    /// What it has yet to send: to the stream, and by puts.
    unsent: [usize; 2],
    /// Its writes that have not arrived.
    wire: VecDeque<Reservation>,
    /// Its writes that have arrived, and whose completion it has not yet seen.
    acknowledged: VecDeque<Reservation>,
    posted_receives: u32,
    /// Totals of the stream's bytes, which modulo the ring are offsets.
    written: usize,
    read: usize,
    borrowed: u64,
}

impl Side {
    fn new(unsent: [usize; 2]) -> Self {
        let (flow, wire, acknowledged) = (Flow::new(), VecDeque::new(), VecDeque::new());
        let posted_receives = RECEIVES;
        Self { flow, unsent, wire, acknowledged, posted_receives, written: 0, read: 0, borrowed: 0 }
    }

    fn post(&mut self, reservation: Reservation) {
        self.wire.push_back(reservation);
        assert!(self.wire.len() + self.acknowledged.len() <= SENDS as usize, "no slot");
    }

    fn give_credit(&mut self) {
        self.flow.update().into_iter().for_each(|update| self.post(update));
    }

    /// Takes one of the steps that a connection takes, and returns whether it could.
    fn step(&mut self, other: &mut Self, step: usize, size: usize) -> bool {
        match step {
            0..3 => {
                let kind = [WriteKind::Copied, WriteKind::Borrowed, WriteKind::Put][step];
                let unsent = &mut self.unsent[step / 2];
                let Some(reservation) = self.flow.write(kind, size.min(*unsent)) else {
                    return false;
                };
                *unsent -= reservation.len;
                self.borrowed += if kind == WriteKind::Copied { 0 } else { reservation.len as u64 };
                if kind != WriteKind::Put {
                    assert_eq!(reservation.offset, self.written % RING);
                    assert!(reservation.offset + reservation.len <= RING);
                    self.written += reservation.len;
                    assert!(self.written - other.read <= RING, "unread bytes are overwritten");
                }
                self.post(reservation);
                return true;
            }
            3 => {
                let Some(reservation) = other.wire.pop_front() else { return false };
                other.acknowledged.push_back(reservation);
                self.posted_receives = self.posted_receives.checked_sub(1).expect("no receive");
                self.flow.arrived(reservation.immediate, reservation.len).unwrap();
                self.posted_receives += if self.flow.refill() { REFILL } else { 0 };
            }
            4 => {
                let signalled =
                    self.acknowledged.iter().position(|reservation| reservation.signalled);
                let Some(last) = signalled else { return false };
                self.acknowledged.drain(..=last);
                self.flow.completed();
            }
            _ => {
                let readable = self.flow.readable();
                if readable.is_empty() {
                    return false;
                }
                assert_eq!(readable.start, self.read % RING);
                self.flow.consume(size);
                self.read += size.min(readable.len());
            }
        }
        self.give_credit();
        true
    }
}

#[test]
fn under_any_schedule_all_arrives_nothing_overflows_and_the_wire_falls_silent() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let largest = [8, 3000, 300_000][rng.usize(..3)];
        let mut load = || [(); 2].map(|()| largest * [0, 10, 700][rng.usize(..3)]);
        let loads = [load(), load()];
        let [mut a, mut b] = loads.map(Side::new);
        // Long runs of one step are what exhaust a resource. It ends when no step is possible.
        let mut failed = [false; 12];
        for turn in 0.. {
            assert!(turn < 1_000_000, "seed {seed}: the sides talk for ever");
            let choice = rng.usize(..failed.len());
            let (side, other) = if choice < 6 { (&mut a, &mut b) } else { (&mut b, &mut a) };
            let run = 0..[1, 20, 400][rng.usize(..3)];
            match run.take_while(|_| side.step(other, choice % 6, rng.usize(1..=largest))).count() {
                0 => failed[choice] = true,
                _ => failed.fill(false),
            }
            if !failed.contains(&false) {
                break;
            }
        }
        for (from, to, [streamed, put]) in [(&a, &b, loads[0]), (&b, &a, loads[1])] {
            assert_eq!((to.read, to.flow.landed()), (streamed, put as u64), "seed {seed}");
            assert_eq!(from.flow.released(), from.borrowed, "seed {seed}");
        }
    }
}

#[test]
fn a_buffer_is_released_only_by_its_completion() {
    let mut flow = Flow::new();
    assert!(!flow.write(WriteKind::Copied, 5).unwrap().signalled);
    assert!(flow.write(WriteKind::Put, 10).unwrap().signalled);
    assert!(flow.write(WriteKind::Borrowed, 20).unwrap().signalled);
    for released in [0, 10] {
        assert_eq!(flow.released(), released);
        flow.completed();
    }
    assert_eq!(flow.released(), 30);
}

#[test]
fn a_peer_that_breaks_the_rules_is_an_error() {
    let refusal = |writes: &[(u32, usize)]| {
        let mut flow = Flow::new();
        let ((immediate, len), allowed) = writes.split_last().unwrap();
        allowed.iter().for_each(|&(immediate, len)| flow.arrived(immediate, len).unwrap());
        flow.arrived(*immediate, *len).unwrap_err().to_string()
    };
    assert!(refusal(&[(1, 0)]).contains("more credit"));
    assert!(refusal(&[(1 << BYTE_BITS, 0)]).contains("more credit"));
    assert!(refusal(&[(0, RING), (0, 1)]).contains("past its room"));
    assert!(refusal(&[(0, usize::MAX)]).contains("past its room"));
    assert!(refusal(&[(PUT, 1); RECEIVES as usize + 1]).contains("no credit"));
}
