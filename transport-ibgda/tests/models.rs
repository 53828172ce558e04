//! The source of the proxy's ring, run by loom through the interleavings and stale reads that the
//! memory model allows, on a ring of two slots.
//!
//! Each write has a loom cell for its source, so a card that could read it too early or too late is
//! reported as a race. The proxy sleeps with no timeout, so a lost wake-up is reported as a deadlock.

#[allow(dead_code, reason = "the models use a part")]
#[path = "../src/proxy/ring.rs"]
mod ring;

use std::rc::Rc;

use loom::cell::UnsafeCell;
use loom::sync::Notify;
use loom::thread::{spawn, yield_now};
use ring::{Ring, Source, Write};

/// The atomics that the ring is compiled with.
mod atomic {
    use loom::cell::UnsafeCell;
    use loom::sync::atomic::Ordering;
    pub(crate) use loom::sync::atomic::fence;

    /// Kernels fill a slot with plain stores. So those words have a shadow, on which an access that
    /// nothing orders is a race.
    #[derive(Default)]
    pub(crate) struct AtomicU64(loom::sync::atomic::AtomicU64, Option<UnsafeCell<()>>);

    impl AtomicU64 {
        pub(crate) fn word_of_ring(index: usize) -> Self {
            let is_plain = index > super::ring::FIRST_SLOT && !index.is_multiple_of(4);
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

struct World {
    ring: Ring<Vec<atomic::AtomicU64>, SLOTS>,
    sources: [UnsafeCell<()>; 8],
    /// Stands for the thread's parking, which also remembers an early call.
    bell: Notify,
}

/// Every word of it differs from that of any other, and from a new ring's.
fn write(number: usize) -> Write {
    let source = Source::Block { start: 20 + number as u64, len: 30 + number as u64 };
    Write { peer: number, lane: number + 1, offset: 10 + number as u64, source }
}

impl World {
    fn try_feed(&self, number: usize) -> bool {
        self.ring.try_push(write(number), || self.bell.notify())
    }

    fn feed(&self, number: usize) {
        self.sources[number].with_mut(drop);
        while !self.try_feed(number) {
            yield_now();
        }
    }

    /// Plays the proxy for one ticket, and returns the number of its write.
    fn serve(&self, ticket: u64) -> usize {
        let taken = loop {
            match self.ring.take(ticket).unwrap() {
                Some(taken) => break taken,
                None => self.ring.doze(ticket, || self.bell.wait()),
            }
        };
        assert_eq!(taken, write(taken.peer), "it was half written");
        self.sources[taken.peer].with(drop);
        self.ring.publish(ticket + 1, false);
        taken.peer
    }
}

/// Runs `prepare` on a new ring, and then `proxy` and all `feeders` at once.
fn model(prepare: fn(&World), feeders: &'static [fn(&World)], proxy: fn(&World)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(PREEMPTIONS);
    builder.check(move || {
        let ring =
            Ring::new((0..ring::words(SLOTS)).map(atomic::AtomicU64::word_of_ring).collect());
        // Loom's threads take turns on one real thread, so they may share an `Rc`.
        let world = Rc::new(World { ring, sources: Default::default(), bell: Notify::new() });
        prepare(&world);
        let start = |&feeder: &fn(&World)| {
            let world = world.clone();
            spawn(move || feeder(&world))
        };
        let feeders: Vec<_> = feeders.iter().map(start).collect();
        proxy(&world);
        feeders.into_iter().for_each(|feeder| feeder.join().unwrap());
    });
}

#[test]
fn a_sleeping_proxy_is_woken_by_each_write_and_sees_it_whole() {
    model(
        |_| {},
        &[|world| [0, 1].into_iter().for_each(|number| world.feed(number))],
        |world| assert_eq!([0, 1].map(|ticket| world.serve(ticket)), [0, 1]),
    );
}

#[test]
fn two_feeders_get_a_slot_each_across_the_end_of_the_ring() {
    model(
        |world| {
            world.feed(0);
            world.serve(0);
        },
        &[|world| world.feed(1), |world| world.feed(2)],
        |world| assert!(matches!([1, 2].map(|ticket| world.serve(ticket)), [1, 2] | [2, 1])),
    );
}

#[test]
fn a_full_ring_takes_a_write_only_once_its_oldest_has_ended() {
    model(
        |world| assert_eq!([0, 1, 2].map(|number| world.try_feed(number)), [true, true, false]),
        &[|world| {
            world.feed(2);
            world.sources[0].with_mut(drop);
        }],
        |world| assert_eq!([0, 1, 2].map(|ticket| world.serve(ticket)), [0, 1, 2]),
    );
}

#[test]
fn a_source_may_be_changed_once_the_ring_is_flushed() {
    model(
        |_| {},
        &[|world| {
            world.feed(0);
            while !world.ring.is_flushed() {
                yield_now();
            }
            world.sources[0].with_mut(drop);
        }],
        |world| assert_eq!(world.serve(0), 0),
    );
}
