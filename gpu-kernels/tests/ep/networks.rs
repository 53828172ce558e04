//! Ranks on different nodes, whose transport cannot be driven by kernels.

use tenon::ep::Mode;
use tenon::{Config, ErrorKind, Group, Registry, bf16};
use tenon_gpu_kernels::Gpu;
use tenon_testkit::{self as testkit, Network};

use crate::common::experts::Case;
use crate::common::processes::{Job, as_rank, await_release, report};
use crate::common::{assert_error, with};
use crate::layer::{Layer, Reference};
use crate::twins::compare;

/// Starts a rank on each of `nodes`, which only TCP joins.
fn start(nodes: &[usize]) -> Job {
    Job::start(nodes.len(), "", |rank| format!("transport=shm,tcp node=node-{}", nodes[rank]))
}

/// Compares both modes with the host, in plain tokens and in FP8.
fn compare_both_formats(world: &mut Group, gpu: &Gpu) {
    for fp8 in [false, true] {
        let case = Case { hidden: 300, chunk: Some(12), fp8, ..Case::default() };
        compare::<bf16>(world, gpu, &case);
    }
    world.barrier().unwrap();
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn stress_nodes_joined_by_tcp_get_the_hosts_bytes() {
    let Some((mut world, _)) = as_rank() else {
        start(&[0, 1]).expect_success(0..2);
        return start(&[0, 0, 1]).expect_success(0..3);
    };
    compare_both_formats(&mut world, &Gpu::open(0).unwrap());
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn replays_cross_tcp_until_the_peer_dies() {
    let Some((mut world, _)) = as_rank() else {
        let mut job = start(&[0, 1]);
        (0..2).for_each(|rank| drop(job.line(rank)));
        job.signal(1, libc::SIGKILL);
        return job.expect_success([0]);
    };
    let mut layer = Layer::warm(&mut world, &Gpu::open(0).unwrap());
    let mut due = Reference::new(&mut world, Mode::LowLatency);
    let (graph, ()) = layer.capture(Layer::forward);
    for seed in 0..20 {
        layer.set_input(seed);
        if world.rank() == 0 { graph.launch(&layer.stream) } else { layer.forward() }.unwrap();
        assert_eq!(layer.output(), due.output(seed));
    }
    world.barrier().unwrap();
    if world.rank() == 1 {
        report("idle");
        await_release();
    }
    graph.launch(&layer.stream).unwrap();
    report("replaying");
    assert_error(&layer.exchange.synchronize().unwrap_err(), ErrorKind::RankFailed, &["rank 1"]);
}

#[test]
#[ignore = "needs the stand-in, whose memory a simulated card can reach; run `cargo xtask cuda`"]
fn on_the_stand_in_cards_that_put_device_memory_bring_the_hosts_bytes() {
    // The ranks are threads, in a process that no other test's kernels run in.
    if as_rank().is_none() {
        return Job::start(1, "", |_| String::new()).expect_success([0]);
    }
    // SAFETY: the stand-in's device memory is a mapping of the host's.
    let network = unsafe { Network::new(1).with_device_puts() };
    let registry = Registry::new().with("simulated", network.opener());
    testkit::threads(2, &Config::new(), |rank, config| {
        let config = with(config, &format!("transport=simulated node=n{rank}"));
        let mut world = Group::connect(config, &registry).unwrap();
        compare_both_formats(&mut world, &Gpu::open(rank).unwrap());
    });
    assert!(network.injected().bytes_put > 0);
}
