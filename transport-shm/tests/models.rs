//! The ring's own source, run by loom through the interleavings and stale reads that the memory
//! model allows, on a ring of four bytes.
//!
//! Each byte has a loom cell as its shadow, so an access that the cursors do not order is reported
//! as a race. A side that can do nothing sleeps as the device does, with no timeout, so a lost
//! wake-up is reported as a deadlock.

#[allow(dead_code, unused_imports, reason = "the models do not use the mapped storage")]
#[path = "../src/ring/mod.rs"]
mod ring;

use std::cell::UnsafeCell;
use std::io::IoSlice;
use std::rc::Rc;

use loom::sync::Notify;
use ring::{Consumer, Cursors, Producer, Storage, Watcher};

/// The atomics that the ring is compiled with.
mod atomic {
    use loom::sync::atomic::Ordering;
    pub(crate) use loom::sync::atomic::fence;

    /// Loom leaves a store unordered with another thread's swap, so both may seem to come last,
    /// which the memory model forbids. Storing by a swap restores the one order of a location's
    /// writes. Loads may still be stale.
    #[derive(Default)]
    pub(crate) struct AtomicU64(loom::sync::atomic::AtomicU64);

    impl AtomicU64 {
        pub(crate) fn load(&self, order: Ordering) -> u64 {
            self.0.load(order)
        }

        pub(crate) fn store(&self, value: u64, order: Ordering) {
            self.swap(value, order);
        }

        pub(crate) fn swap(&self, value: u64, order: Ordering) -> u64 {
            self.0.swap(value, order)
        }
    }
}

const CAPACITY: usize = 4;
/// Schedules that interrupt a running thread more often than this are not tried, unless
/// `LOOM_MAX_PREEMPTIONS` says so. Each one more takes several times as long.
const PREEMPTIONS: usize = 3;

#[derive(Default)]
struct Shadowed {
    cursors: Cursors,
    bytes: UnsafeCell<[u8; CAPACITY]>,
    shadows: [loom::cell::UnsafeCell<()>; CAPACITY],
}

/// Loom's threads take turns on one real thread, so they may share an `Rc`.
type Tiny = Rc<Shadowed>;

impl Storage for Tiny {
    const CAPACITY: usize = CAPACITY;
    const STRIDE: usize = 2;

    fn cursors(&self) -> &Cursors {
        &self.cursors
    }

    unsafe fn write(&self, offset: usize, bytes: &[u8]) {
        self.shadows[offset..][..bytes.len()].iter().for_each(|shadow| shadow.with_mut(drop));
        // SAFETY: the shadows have just been found in bounds, and free of other accesses.
        unsafe { self.bytes.get().cast::<u8>().add(offset).copy_from(bytes.as_ptr(), bytes.len()) };
    }

    unsafe fn read(&self, offset: usize, len: usize) -> &[u8] {
        self.shadows[offset..][..len].iter().for_each(|shadow| shadow.with(drop));
        // SAFETY: the shadows have just been found in bounds, and free of writes.
        unsafe { std::slice::from_raw_parts(self.bytes.get().cast::<u8>().add(offset), len) }
    }
}

/// One side of a pair. The notifiers stand for its socket, which also keeps a wake-up that comes
/// before the sleep.
struct Side {
    producer: Producer<Tiny>,
    consumer: Consumer<Tiny>,
    watcher: Watcher<Tiny>,
    notifier: Rc<Notify>,
    peer: Rc<Notify>,
}

impl Side {
    fn pair() -> [Self; 2] {
        let rings: [Tiny; 2] = Default::default();
        let notifiers = [(); 2].map(|()| Rc::new(Notify::new()));
        [0, 1].map(|me| {
            // SAFETY: the rings are new, and the two sides take opposite ends of them.
            let (producer, consumer, watcher) =
                unsafe { ring::ends(rings[me].clone(), rings[1 - me].clone()) };
            let (notifier, peer) = (notifiers[me].clone(), notifiers[1 - me].clone());
            Self { producer, consumer, watcher, notifier, peer }
        })
    }

    fn sleep(&self) {
        if self.watcher.prepare_sleep() {
            self.notifier.wait();
        }
        self.watcher.finish_sleep();
    }

    fn send(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            match self.producer.write(&[IoSlice::new(bytes)], || self.peer.notify()).unwrap() {
                0 => self.sleep(),
                count => bytes = &bytes[count..],
            }
        }
    }

    /// Receives `due`, at most `step` bytes at a time.
    fn expect(&mut self, mut due: &[u8], step: usize) {
        while !due.is_empty() {
            let lent = self.consumer.peek().unwrap();
            let count = lent.len().min(step).min(due.len());
            assert_eq!(lent[..count], due[..count]);
            due = &due[count..];
            match count {
                0 => self.sleep(),
                _ => self.consumer.consume(count, || self.peer.notify()),
            }
        }
    }
}

/// Runs `prepare` on a new pair, and then `left` and `right` on its two sides at once.
fn model(prepare: fn(&mut Side, &mut Side), left: fn(&mut Side), right: fn(&mut Side)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(PREEMPTIONS);
    builder.check(move || {
        let [mut first, mut second] = Side::pair();
        prepare(&mut first, &mut second);
        let other = loom::thread::spawn(move || right(&mut second));
        left(&mut first);
        other.join().unwrap();
    });
}

#[test]
fn a_sleeping_consumer_is_woken_by_each_write() {
    model(
        |_, _| {},
        |left| [[1], [2]].iter().for_each(|byte| left.send(byte)),
        |right| right.expect(&[1, 2], 2),
    );
}

#[test]
fn a_producer_asleep_on_a_full_ring_is_woken_by_room() {
    model(
        |left, _| left.send(&[1, 2, 3, 4]),
        |left| left.send(&[5, 6, 7]),
        |right| right.expect(&[1, 2, 3, 4], 2),
    );
}

#[test]
fn a_write_that_wraps_around_arrives_in_order() {
    model(
        |left, right| {
            left.send(&[1, 2, 3]);
            right.expect(&[1, 2, 3], 2);
        },
        |left| left.send(&[4, 5, 6]),
        |right| right.expect(&[4, 5, 6], 2),
    );
}

#[test]
fn a_head_that_is_published_lazily_does_not_strand_the_producer() {
    model(
        |left, right| {
            left.send(&[1, 2, 3, 4]);
            right.expect(&[1], 1);
        },
        |left| left.send(&[5, 6]),
        |right| right.expect(&[2, 3, 4, 5, 6], 1),
    );
}

#[test]
fn a_message_longer_than_the_ring_passes_while_both_sides_sleep_in_turn() {
    model(|_, _| {}, |left| left.send(&[1, 2, 3, 4, 5]), |right| right.expect(&[1, 2, 3, 4, 5], 2));
}

#[test]
fn a_question_and_its_answer_never_leave_both_sides_asleep() {
    model(
        |_, _| {},
        |left| {
            left.send(&[1]);
            left.expect(&[2], 1);
        },
        |right| {
            right.expect(&[1], 1);
            right.send(&[2]);
        },
    );
}
