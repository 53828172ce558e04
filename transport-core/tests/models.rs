//! The source of the proxy FIFO, run by loom through the interleavings and stale reads that the
//! memory model allows, with two slots.
//!
//! Each write has a loom cell for its source, so a card that could read it too early or too late is
//! reported as a race. The proxy sleeps with no timeout, so a lost wake-up is reported as a
//! deadlock.

#[allow(dead_code, unreachable_pub, reason = "the models use a part")]
#[path = "../src/fifo/ring.rs"]
mod fifo;

use std::rc::Rc;

use fifo::{Ring, Source, Write};
use loom::cell::UnsafeCell;
use loom::sync::Notify;
use loom::thread::{spawn, yield_now};

/// The atomics that the FIFO is compiled with.
mod atomic {
    use loom::cell::UnsafeCell;
    use loom::sync::atomic::Ordering;
    pub(crate) use loom::sync::atomic::fence;

    /// Kernels fill a slot with plain stores. So those words have a shadow, on which an access that
    /// nothing orders is a race.
    #[derive(Debug, Default)]
    pub(crate) struct AtomicU64(loom::sync::atomic::AtomicU64, Option<UnsafeCell<()>>);

    impl AtomicU64 {
        pub(crate) fn word_of_fifo(index: usize) -> Self {
            let is_plain = index > super::fifo::FIRST_SLOT && !index.is_multiple_of(4);
            Self(Default::default(), is_plain.then(UnsafeCell::default))
        }

        pub(crate) fn load(&self, order: Ordering) -> u64 {
            self.1.iter().for_each(|shadow| shadow.with(drop));
            self.0.load(order)
        }

        pub(crate) fn store(&self, value: u64, order: Ordering) {
            self.1.iter().for_each(|shadow| shadow.with_mut(drop));
            self.0.store(value, order);
        }

        pub(crate) fn fetch_update(
            &self,
            set: Ordering,
            fetch: Ordering,
            next: impl FnMut(u64) -> Option<u64>,
        ) -> Result<u64, u64> {
            self.0.fetch_update(set, fetch, next)
        }
    }
}

const SLOTS: usize = 2;
/// Schedules that interrupt a running thread more often than this are not tried, unless
/// `LOOM_MAX_PREEMPTIONS` says so.
const PREEMPTIONS: usize = 2;

struct Model {
    fifo: Ring<Vec<atomic::AtomicU64>, SLOTS>,
    sources: [UnsafeCell<()>; 8],
    /// Stands for the thread's parking, which also remembers an early call.
    notifier: Notify,
}

/// A write in which every word differs from that of any other write, and from an empty slot's.
fn write(number: usize) -> Write {
    let source = Source::Block { start: 20 + number as u64, len: 30 + number as u64 };
    Write { peer: number, queue: number + 1, offset: 10 + number as u64, source }
}

impl Model {
    fn try_push(&self, number: usize) -> bool {
        self.fifo.try_push(write(number), || self.notifier.notify())
    }

    fn push(&self, number: usize) {
        self.sources[number].with_mut(drop);
        while !self.try_push(number) {
            yield_now();
        }
    }

    /// Plays the proxy for one ticket, and returns the number of its write.
    fn serve(&self, ticket: u64) -> usize {
        let taken = loop {
            match self.fifo.take(ticket).unwrap() {
                Some(taken) => break taken,
                None => self.fifo.sleep_if_empty(ticket, || self.notifier.wait()),
            }
        };
        assert_eq!(taken, write(taken.peer), "it was half written");
        self.sources[taken.peer].with(drop);
        self.fifo.publish(ticket + 1, false);
        taken.peer
    }
}

/// Runs `prepare` on a new FIFO, and then `proxy` and all `producers` at once.
fn check(prepare: fn(&Model), producers: &'static [fn(&Model)], proxy: fn(&Model)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(PREEMPTIONS);
    builder.check(move || {
        let fifo =
            Ring::new((0..fifo::words(SLOTS)).map(atomic::AtomicU64::word_of_fifo).collect());
        // Loom's threads take turns on one real thread, so they may share an `Rc`.
        let model = Rc::new(Model { fifo, sources: Default::default(), notifier: Notify::new() });
        prepare(&model);
        let start = |&producer: &fn(&Model)| {
            let model = model.clone();
            spawn(move || producer(&model))
        };
        let producers: Vec<_> = producers.iter().map(start).collect();
        proxy(&model);
        producers.into_iter().for_each(|producer| producer.join().unwrap());
    });
}

#[test]
fn a_sleeping_proxy_is_woken_by_each_write_and_sees_it_whole() {
    check(
        |_| {},
        &[|model| [0, 1].into_iter().for_each(|number| model.push(number))],
        |model| assert_eq!([0, 1].map(|ticket| model.serve(ticket)), [0, 1]),
    );
}

#[test]
fn two_producers_get_a_slot_each_across_the_end_of_the_fifo() {
    check(
        |model| {
            model.push(0);
            model.serve(0);
        },
        &[|model| model.push(1), |model| model.push(2)],
        |model| assert!(matches!([1, 2].map(|ticket| model.serve(ticket)), [1, 2] | [2, 1])),
    );
}

#[test]
fn a_full_fifo_takes_a_write_only_once_its_oldest_has_completed() {
    check(
        |model| assert_eq!([0, 1, 2].map(|number| model.try_push(number)), [true, true, false]),
        &[|model| {
            model.push(2);
            model.sources[0].with_mut(drop);
        }],
        |model| assert_eq!([0, 1, 2].map(|ticket| model.serve(ticket)), [0, 1, 2]),
    );
}

#[test]
fn a_source_may_be_changed_once_the_fifo_is_flushed() {
    check(
        |_| {},
        &[|model| {
            model.push(0);
            while !model.fifo.is_flushed() {
                yield_now();
            }
            model.sources[0].with_mut(drop);
        }],
        |model| assert_eq!(model.serve(0), 0),
    );
}
