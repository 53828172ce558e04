//! Dispatch and combine, in both modes and on every wire.

mod allocator;
mod bad_input;
#[path = "../common/mod.rs"]
mod common;
mod costs;
mod faults;
mod halves;
mod handles;
mod layer;
mod memory;
mod placement;
mod shapes;
mod timing;

use common::experts::MODES;
use common::{on_every_wire, world_of};
use tenon::Group;
use tenon::ep::Mode;

/// Runs ranks as threads, once for each wire and mode.
fn in_both_modes(size: usize, rank: impl Fn(&mut Group, Mode) + Sync) {
    on_every_wire(size, |mut world| {
        for mode in MODES {
            rank(&mut world, mode);
            world.barrier().unwrap();
        }
    });
}

/// Runs a rank on each of `nodes`, with shm within nodes and tcp between them.
fn on_nodes<R: Send>(nodes: &[usize], rank: impl Fn(Group) -> R + Sync) -> Vec<R> {
    world_of(nodes.len(), |me| format!("transport=shm,tcp node=node-{}", nodes[me]), rank)
}
