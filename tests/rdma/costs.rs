//! What calls cost, in the counts of the devices beneath the whole library.

use std::sync::{Arc, OnceLock};

use tenon::transport::ibverbs::{Counters, IbverbsDevice};
use tenon::{Group, Op, Registry};

use crate::common::processes::as_unconnected_rank;
use crate::common::reference::Memory;
use crate::fabric::{self, alternating, packets_sent, two_rails};

const LARGE: usize = 2 << 20;
const LARGE_BYTES: u64 = 4 * LARGE as u64;
/// Room for 64-byte headers and for CTS messages. One frame of payload would be far more.
const OVERHEAD: u64 = 8 << 10;

/// A rank that has kept the counters of its rails.
struct Counted {
    world: Group,
    rails: Vec<Arc<Counters>>,
}

#[derive(Debug)]
struct Cost {
    requests: u64,
    signalled: u64,
    copied: u64,
    registrations: u64,
}

impl Counted {
    fn as_rank() -> Option<Self> {
        let (config, _) = as_unconnected_rank()?;
        let rails = Arc::new(OnceLock::new());
        let kept = rails.clone();
        let registry = Registry::new().with_rails("ibverbs", move |settings| {
            let devices = IbverbsDevice::open(settings)?;
            kept.set(Vec::from_iter(devices.iter().map(IbverbsDevice::counters))).unwrap();
            Ok(devices)
        });
        let mut world = Group::connect(config, &registry).unwrap();
        world.barrier().unwrap();
        Some(Self { world, rails: rails.get().unwrap().clone() })
    }

    fn total(&self, count: impl Fn(&Counters) -> u64) -> u64 {
        self.rails.iter().map(|rail| count(rail)).sum()
    }

    fn so_far(&self) -> Cost {
        Cost {
            requests: self.total(|rail| rail.requests.get()),
            signalled: self.total(|rail| rail.signalled.get()),
            copied: self.total(|rail| rail.copied_in.get() + rail.copied_out.get()),
            registrations: self.total(|rail| rail.registrations.get()),
        }
    }

    fn cost(&mut self, calls: impl FnOnce(&mut Group)) -> Cost {
        let before = self.so_far();
        calls(&mut self.world);
        let after = self.so_far();
        Cost {
            requests: after.requests - before.requests,
            signalled: after.signalled - before.signalled,
            copied: after.copied - before.copied,
            registrations: after.registrations - before.registrations,
        }
    }

    /// The cost of moving a large buffer in `memory` from rank 0 to rank 1.
    fn cost_of_moving(&mut self, memory: Memory, how: fn(&mut Group, &mut [u32])) -> Cost {
        let sent = Vec::from_iter(0..LARGE as u32);
        let start = if self.world.rank() == 0 { sent.clone() } else { vec![0; LARGE] };
        let mut buffer = memory.hold(&self.world, start);
        let cost = self.cost(|world| {
            how(world, &mut buffer);
            world.barrier().unwrap();
        });
        assert!(buffer[..] == sent);
        cost
    }
}

fn send(world: &mut Group, buffer: &mut [u32]) {
    match world.rank() {
        0 => world.send(buffer, 1, 0).unwrap(),
        _ => assert_eq!(world.recv(buffer, 0, 0).unwrap().count, buffer.len()),
    }
}

fn broadcast(world: &mut Group, buffer: &mut [u32]) {
    world.broadcast(buffer, 0).unwrap();
}

fn on_one_rail_and_on_two() {
    fabric::run(2, "", alternating);
    fabric::run(2, "", two_rails);
}

#[test]
#[ignore = "needs an RDMA device; run `cargo xtask rdma`"]
fn a_small_send_costs_one_work_request_and_few_are_signalled() {
    const MESSAGES: u64 = 640;
    let Some(mut rank) = Counted::as_rank() else { return fabric::run(2, "", alternating) };
    // Each message is answered, so none can wait for credit and then share a request.
    let mut converse = |messages| {
        rank.cost(|world| {
            let (me, peer, mut heard) = (world.rank(), 1 - world.rank(), [0]);
            for number in 0..messages {
                if me == 0 {
                    world.send(&[number], peer, 0).unwrap();
                }
                world.recv(&mut heard, peer, 0).unwrap();
                assert_eq!(heard, [number]);
                if me == 1 {
                    world.send(&heard, peer, 0).unwrap();
                }
            }
        })
    };
    converse(1);
    let cost = converse(MESSAGES);
    assert_eq!(cost.requests, MESSAGES, "{cost:?}");
    assert!((1..=MESSAGES / 16).contains(&cost.signalled), "{cost:?}");
    rank.world.barrier().unwrap();
}

#[test]
#[ignore = "needs an RDMA device; run `cargo xtask rdma`"]
fn a_large_transfer_between_allocations_copies_no_payload() {
    let Some(mut rank) = Counted::as_rank() else { return on_one_rail_and_on_two() };
    for how in [send, broadcast] {
        let cost = rank.cost_of_moving(Memory::Allocated, how);
        assert!(cost.copied < OVERHEAD, "{cost:?}");
        // The same counter does see the copy that a plain source needs.
        let cost = rank.cost_of_moving(Memory::Plain, how);
        assert!(rank.world.rank() == 1 || cost.copied >= LARGE_BYTES, "{cost:?}");
    }
}

#[test]
#[ignore = "needs an RDMA device; run `cargo xtask rdma`"]
fn a_put_from_a_window_copies_no_payload() {
    let Some(mut rank) = Counted::as_rank() else { return on_one_rail_and_on_two() };
    let (peer, sent) = (1 - rank.world.rank(), Vec::from_iter(0..LARGE as u32));
    let mut window = rank.world.window::<u32>(2 * LARGE, 1).unwrap();
    window.write(0, &sent).unwrap();
    let cost = rank.cost(|world| {
        window.put_signal(peer, LARGE, 0..LARGE, 0, 1).unwrap();
        window.wait(peer, 0, 1).unwrap();
        window.flush().unwrap();
        world.barrier().unwrap();
    });
    assert!(cost.copied < OVERHEAD && cost.registrations == 0, "{cost:?}");
    let mut arrived = vec![0; LARGE];
    window.read(LARGE, &mut arrived).unwrap();
    assert!(arrived == sent);
}

#[test]
#[ignore = "needs an RDMA device; run `cargo xtask rdma`"]
fn memory_is_registered_when_it_is_allocated_and_never_by_a_call() {
    let Some(mut rank) = Counted::as_rank() else { return on_one_rail_and_on_two() };
    let before = rank.so_far().registrations;
    let mut allocated = rank.world.alloc::<u32>(LARGE / 8).unwrap();
    assert_eq!(rank.so_far().registrations - before, rank.rails.len() as u64);

    let cost = rank.cost(|world| {
        for buffer in [&mut allocated[..], &mut vec![0; LARGE / 8]] {
            send(world, buffer);
            broadcast(world, buffer);
            world.all_reduce(buffer, Op::Sum).unwrap();
            world.all_reduce(&mut buffer[1..9], Op::Sum).unwrap();
        }
    });
    assert_eq!(cost.registrations, 0);
}

#[test]
#[ignore = "needs an RDMA device; run `cargo xtask rdma`"]
fn two_rails_share_a_large_transfer() {
    let Some(mut rank) = Counted::as_rank() else { return fabric::run(2, "", two_rails) };
    for memory in [Memory::Plain, Memory::Allocated] {
        let before = [0, 1].map(packets_sent);
        rank.world.barrier().unwrap();
        rank.cost_of_moving(memory, send);
        let [first, second] = [0, 1].map(|rail| packets_sent(rail) - before[rail]);
        // A packet holds at most 4 KiB.
        assert!(first + second >= LARGE_BYTES >> 12, "{memory:?}: {first} and {second}");
        assert!(5 * first.min(second) > 2 * (first + second), "{memory:?}: {first} and {second}");
        rank.world.barrier().unwrap();
    }
}
