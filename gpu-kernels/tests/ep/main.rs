//! Dispatch and combine on a GPU, compared byte for byte with an exchange on the host.

#[path = "../../../tests/common/mod.rs"]
mod common;
#[path = "../stand_in/mod.rs"]
mod stand_in;

mod costs;
mod faults;
mod fp8;
mod graphs;
mod layer;
mod networks;
mod shapes;
mod streams;
mod twins;

use bytemuck::Pod;
use common::experts::Input;
use common::processes::{Job, as_rank};
use tenon::Group;
use tenon_gpu_kernels::{Gpu, GpuBuffer, Stream};

/// Runs `rank` in a process on each of `nodes`.
fn on_nodes(nodes: &[usize], rank: impl FnOnce(&mut Group, &Gpu)) {
    in_jobs(nodes, &[true], |world, gpu, _| rank(world, gpu));
}

/// The same, in one job for each of the values of the setting `gpu_peer_stores`, which `rank` is
/// also given.
fn in_jobs(nodes: &[usize], peer_stores: &[bool], rank: impl FnOnce(&mut Group, &Gpu, bool)) {
    if let Some((mut world, stores)) = as_rank() {
        rank(&mut world, &Gpu::open(0).unwrap(), stores.parse().unwrap());
        return world.barrier().unwrap();
    }
    for stores in peer_stores {
        let settings = |rank| format!("node=node-{} gpu_peer_stores={stores}", nodes[rank]);
        Job::start(nodes.len(), &stores.to_string(), settings).expect_success(0..nodes.len());
    }
}

/// A group of only this rank.
fn alone(world: &mut Group) -> Group {
    world.split(world.rank(), 0).unwrap()
}

fn upload<T: Pod>(
    stream: &Stream,
    input: &Input<T>,
) -> (GpuBuffer<T>, GpuBuffer<i32>, GpuBuffer<f32>) {
    let Input { tokens, ids, weights } = input;
    (stream.upload(tokens).unwrap(), stream.upload(ids).unwrap(), stream.upload(weights).unwrap())
}
