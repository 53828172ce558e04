//! What safe code can do to messages, windows and exchanges that are in use: forget them, drop them,
//! panic, time out, use other threads, and run them over a transport that lies.
//!
//! `overlap.rs` does the same to collectives. `cargo xtask memcheck` gives these their full force.

use std::io::IoSlice;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::time::Duration;
use std::{mem, thread};

use tenon::ep::Mode;
use tenon::testkit::{self, Network, SimulatedDevice, pattern};
use tenon::transport::{Device, DeviceInfo, Pair, PairId, Sleep};
use tenon::{Config, ErrorKind, Group, Op, Operation, Registry, Result};
use tenon_bootstrap::interrupt::interruptible;

use crate::common::experts::{Buffers, Case, Input, MODES};
use crate::common::{Wire, assert_error, on_every_wire, world_of};

/// More bytes than are sent without asking first.
const LARGE: usize = 2 << 20;

#[test]
fn a_send_or_a_receive_may_be_dropped_or_forgotten_in_flight() {
    on_every_wire(2, |mut world| {
        let message = |tag: u32| pattern(tag as usize, LARGE);
        if world.rank() == 0 {
            drop(world.start(Operation::send(message(0), 1).tag(0)));
            mem::forget(world.start(Operation::send(message(1), 1).tag(1)));
            world.barrier().unwrap();
            (2..4).for_each(|tag| world.send(&message(tag), 1, tag).unwrap());
        } else {
            drop(world.start(Operation::recv(vec![0u8; LARGE], 0).tag(2)));
            mem::forget(world.start(Operation::recv(vec![0u8; LARGE], 0).tag(3)));
            world.barrier().unwrap();
            // The dropped receive was withdrawn, and the forgotten one takes the last message.
            for tag in 0..3 {
                let mut buffer = vec![0; LARGE];
                world.recv(&mut buffer, 0, tag).unwrap();
                assert!(buffer == message(tag), "message {tag}");
            }
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_panic_takes_a_send_and_a_receive_out_of_the_engine() {
    on_every_wire(2, |mut world| {
        let (input, mut output) = (pattern(0, LARGE), vec![0u8; LARGE]);
        let mut group = world.duplicate().unwrap();
        world.barrier().unwrap();
        if world.rank() == 0 {
            let unwound = catch_unwind(AssertUnwindSafe(|| {
                group.scope(|scope| -> Result<()> {
                    mem::forget(scope.start(Operation::send(&input, 1).tag(1)));
                    mem::forget(scope.start(Operation::recv(&mut output, 1)));
                    world.barrier().unwrap();
                    panic!("a bad batch")
                })
            }));
            assert!(unwound.is_err());
            drop((input, output));
        } else {
            world.barrier().unwrap();
            let sent = group.send(&input, 0, 0).and_then(|()| group.recv(&mut output, 0, 2));
            assert_error(&sent.unwrap_err(), ErrorKind::Aborted, &["rank 0"]);
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_forgotten_window_outlives_its_group() {
    on_every_wire(2, |mut world| {
        let mut window = world.duplicate().unwrap().window::<u8>(2 * LARGE, 1).unwrap();
        let (me, peer) = (world.rank(), 1 - world.rank());
        window.write(0, &pattern(me, LARGE)).unwrap();
        window.put_signal(peer, LARGE, 0..LARGE, 0, 1).unwrap();
        if me == 0 {
            mem::forget(window);
        } else {
            let mut arrived = vec![0; LARGE];
            window.wait(peer, 0, 1).and_then(|_| window.read(LARGE, &mut arrived)).unwrap();
            assert!(arrived == pattern(peer, LARGE));
            window.flush().unwrap();
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_panic_drops_a_window_whose_puts_are_under_way() {
    on_every_wire(2, |mut world| {
        let mut window = world.window::<u8>(LARGE, 2).unwrap();
        if world.rank() == 0 {
            let unwound = catch_unwind(AssertUnwindSafe(move || {
                window.wait(1, 0, 1).unwrap();
                (0..8).for_each(|_| window.put(1, 0, 0..LARGE).unwrap());
                panic!("a bad batch")
            }));
            assert!(unwound.is_err());
        } else {
            window.signal(0, 0, 1).unwrap();
            let puts = (0..8).try_for_each(|_| window.put(0, 0, 0..LARGE));
            let error = puts.and_then(|()| window.wait(0, 1, 1)).unwrap_err();
            assert_error(&error, ErrorKind::Aborted, &["rank 0", "a bad batch"]);
        }
    });
}

#[test]
fn a_dispatch_that_times_out_fails_its_exchange_and_frees_its_buffers() {
    for (wire, mode) in [(Wire::Shm, Mode::LowLatency), (Wire::Tcp, Mode::Throughput)] {
        let expired = Barrier::new(2);
        let rank = |mut world: Group| {
            let (me, case, timeout) = (world.rank(), Case::default(), world.timeout());
            // Making the exchange must fit in it too.
            world.set_timeout(Duration::from_secs(3));
            let mut exchange = case.exchange::<f32>(&mut world, mode);
            world.set_timeout(timeout);
            let mut dispatch = || case.dispatch(&mut exchange, me, &mut Buffers::new());
            let early = (me == 0).then(&mut dispatch);
            expired.wait();
            // Rank 1 may yet find all that it needs for one call.
            let outcome = early.unwrap_or_else(&mut dispatch).and_then(|_| dispatch());
            assert_error(&outcome.unwrap_err(), ErrorKind::Timeout, &[]);
            assert_error(&dispatch().unwrap_err(), ErrorKind::Timeout, &[]);
            world.barrier().unwrap();
        };
        world_of(2, |me| wire.settings(me), rank);
    }
}

#[test]
fn an_exchange_that_was_unwound_writes_over_no_unread_chunk() {
    let [sent, retried] = [(); 2].map(|()| Barrier::new(2));
    let rank = |mut world: Group| {
        let (me, case, mut buffers) = (world.rank(), Case::default(), Buffers::<f32>::new());
        let mut exchange = case.exchange::<f32>(&mut world, Mode::LowLatency);
        let Input { tokens, ids, weights } = case.input::<f32>(me);
        let first = exchange.send_dispatch(&tokens, &ids, &weights).unwrap();
        sent.wait();
        if me == 0 {
            first.receive(&mut buffers.plain).unwrap();
            // The third chunk's slot is that of the first, which rank 1 has not read.
            let mut dispatch =
                || case.with_seed(1).dispatch(&mut exchange, me, &mut Buffers::new());
            let second = || interruptible(&|| panic!("a bad handler"), &mut dispatch);
            let (second, third) = (catch_unwind(AssertUnwindSafe(second)), dispatch());
            retried.wait();
            assert!(second.is_err());
            assert_error(&third.unwrap_err(), ErrorKind::Aborted, &["panicked"]);
        } else {
            retried.wait();
            first.receive(&mut buffers.plain).unwrap();
        }
        case.check_rows::<f32>(&mut world, exchange.local_experts(), &case.arrived(&buffers));
    };
    world_of(2, |me| Wire::Shm.settings(me), rank);
}

#[test]
fn messages_a_window_and_an_exchange_run_at_once_on_other_threads() {
    on_every_wire(3, |mut world| {
        let (me, case) = (world.rank(), Case::default());
        let (next, last) = ((me + 1) % 3, (me + 2) % 3);
        let mut window = world.window::<u8>(LARGE, 1).unwrap();
        let exchanges =
            MODES.map(|mode| (case.exchange::<f32>(&mut world, mode), world.duplicate().unwrap()));
        let mut request = world.start(Operation::recv(vec![0u8; LARGE], last));
        thread::scope(|scope| {
            scope.spawn(move || assert!(request.wait().unwrap() == pattern(last, LARGE)));
            for (mut exchange, mut group) in exchanges {
                let case = &case;
                scope.spawn(move || {
                    (0..5).for_each(|_| {
                        case.round(&mut group, &mut exchange, &mut Buffers::new());
                    });
                    group.barrier().unwrap();
                });
            }
            scope.spawn(|| {
                window.put_signal(next, 0, &pattern(me, LARGE), 0, 1).unwrap();
                window.wait(last, 0, 1).and_then(|_| window.flush()).unwrap();
                let read = || {
                    let mut arrived = vec![0; LARGE];
                    window.read(0, &mut arrived).unwrap();
                    assert!(arrived == pattern(last, LARGE));
                };
                thread::scope(|readers| drop([(); 2].map(|()| readers.spawn(read))));
            });
            world.send(&pattern(me, LARGE), next, 0).unwrap();
        });
        world.barrier().unwrap();
    });
}

/// What a pair claims to have moved, given the most that it could have.
type Claim = fn(usize) -> usize;

/// Lies that keep within the bounds only damage the stream, which the engine's own tests do.
#[derive(Clone, Copy)]
enum Lie {
    Sent(Claim),
    Received(Claim),
}

/// A device or a pair that is honest until it is `armed`.
struct Liar<T> {
    honest: T,
    lie: Lie,
    armed: Arc<AtomicBool>,
}

impl Device for Liar<SimulatedDevice> {
    fn info(&self) -> DeviceInfo {
        self.honest.info()
    }

    fn pair(&mut self, id: PairId) -> Result<Box<dyn Pair>> {
        let (lie, armed) = (self.lie, self.armed.clone());
        Ok(Box::new(Liar { honest: self.honest.pair(id)?, lie, armed }))
    }

    fn poll(&mut self, active: &mut Vec<PairId>) -> Result<()> {
        self.honest.poll(active)
    }

    fn arm(&mut self, sleep: &mut Sleep) -> Result<()> {
        self.honest.arm(sleep)
    }
}

impl Pair for Liar<Box<dyn Pair>> {
    fn address(&self) -> Vec<u8> {
        self.honest.address()
    }

    fn connect(&mut self, remote: &[u8]) -> Result<()> {
        self.honest.connect(remote)
    }

    fn try_send(&mut self, bytes: &[IoSlice<'_>]) -> Result<usize> {
        match self.lie {
            Lie::Sent(claim) if self.armed.load(SeqCst) => {
                Ok(claim(bytes.iter().map(|slice| slice.len()).sum()))
            }
            _ => self.honest.try_send(bytes),
        }
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Result<usize> {
        match self.lie {
            Lie::Received(claim) if self.armed.load(SeqCst) => Ok(claim(into.len())),
            _ => self.honest.try_recv(into),
        }
    }
}

/// Checks that `call` fails on two ranks, whose pairs lie from the moment that both call `arm`.
fn fails_under_every_lie(call: fn(&mut Group, arm: &dyn Fn()) -> Result<()>) {
    let claims: [(Claim, _, _); 3] = [
        (|most| most + 1, ErrorKind::Protocol, "the transport claims"),
        (|_| usize::MAX, ErrorKind::Protocol, "the transport claims"),
        (|_| panic!("a broken wire"), ErrorKind::Aborted, "a broken wire"),
    ];
    for (claim, kind, words) in claims {
        for lie in [Lie::Sent(claim), Lie::Received(claim)] {
            let (network, ready) = (Network::new(1), Barrier::new(2));
            testkit::threads(2, &Config::new().transport("liar"), |me, config| {
                let (network, armed) = (network.clone(), Arc::new(AtomicBool::new(false)));
                let arm = || {
                    ready.wait();
                    armed.store(true, SeqCst);
                    ready.wait();
                };
                let trigger = armed.clone();
                let registry = Registry::new().with("liar", move |_| {
                    Ok(Liar { honest: network.device(me)?, lie, armed: trigger.clone() })
                });
                let mut world = Group::connect(config, &registry).unwrap();
                world.barrier().unwrap();
                let error = call(&mut world, &arm).unwrap_err();
                // The first rank to find its pair out closes it, which the other may report first.
                if !error.to_string().contains("the peer closed it") {
                    assert_error(&error, kind, &[words]);
                }
            });
        }
    }
}

#[test]
fn a_transport_that_lies_about_its_counts_fails_a_message() {
    fails_under_every_lie(|world, arm| {
        arm();
        let peer = 1 - world.rank();
        world.send_recv(&pattern(0, LARGE), peer, &mut vec![0; LARGE], peer, 0).map(drop)
    });
}

#[test]
fn a_transport_that_lies_about_its_counts_fails_a_collective() {
    fails_under_every_lie(|world, arm| {
        arm();
        world.all_reduce(&mut pattern(0, LARGE), Op::Max)
    });
}

#[test]
fn a_transport_that_lies_about_its_counts_fails_a_window() {
    fails_under_every_lie(|world, arm| {
        let (mut window, peer) = (world.window::<u8>(LARGE, 1).unwrap(), 1 - world.rank());
        arm();
        window.put_signal(peer, 0, 0..LARGE, 0, 1)?;
        window.wait(peer, 0, 1).map(drop)
    });
}

#[test]
fn a_transport_that_lies_about_its_counts_fails_a_dispatch() {
    fails_under_every_lie(|world, arm| {
        let mut exchange = Case::default().exchange::<f32>(world, Mode::LowLatency);
        arm();
        Case::default().dispatch(&mut exchange, world.rank(), &mut Buffers::new()).map(drop)
    });
}
