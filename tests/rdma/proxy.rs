//! `transport=ibgda`, whose windows go through a proxy thread.

#![cfg(feature = "ibgda")]

use tenon::ep::Mode;
use tenon::{Config, ErrorKind, bf16};

use crate::common::experts::{Buffers, Case};
use crate::common::processes::{Job, as_rank, report, shared_mappings, status};
use crate::common::{assert_blames, assert_error};
use crate::fabric::{self, Fabric, queue_pairs};

fn two_queues(rank: usize) -> String {
    format!("transport=ibgda interface=mlx5_{} ibgda_queues=2", rank % 2)
}

#[test]
#[ignore = "needs an RDMA device; run `cargo xtask rdma`"]
fn dispatch_and_combine_match_the_reference() {
    let Some((mut world, _)) = as_rank() else {
        let settings = |node| format!("transport=shm,ibgda interface=mlx5_{node} node=node-{node}");
        return fabric::run(3, "", |rank| settings(rank / 2) + " ibgda_queues=2");
    };
    assert_eq!(world.transport(if world.rank() == 2 { 0 } else { 2 }), Some("ibgda"));
    Case { tokens: vec![0, 9], alignment: 4, ..Case::default() }.check::<f32>(&mut world);
    Case { chunk: Some(1), route: |_, _| 11, ..Case::default() }.check::<bf16>(&mut world);
    world.barrier().unwrap();
}

#[test]
#[ignore = "needs an RDMA device; run `cargo xtask rdma`"]
fn the_footprint_covers_the_proxy_and_its_queues() {
    let Some((mut world, _)) = as_rank() else { return fabric::run(2, "", two_queues) };
    let (case, mode) = (Case::default(), Mode::Throughput);
    let mut open = || {
        let mut exchange = case.exchange::<bf16>(&mut world, mode);
        case.round(&mut world, &mut exchange, &mut Buffers::new());
        (exchange, status("VmData:") + shared_mappings())
    };
    // The first also makes the world's connections. It stays, so that nothing of it is reused.
    let [(_first, before), (_second, after)] = [open(), open()];
    let (said, used) = (case.settings(mode).footprint::<bf16>(&world).unwrap(), after - before);
    assert!(
        used > 512 && used << 10 <= said.window_bytes + said.scratch_bytes,
        "{used} KiB, {said:?}"
    );
    world.barrier().unwrap();
}

#[test]
#[ignore = "needs an RDMA device; run `cargo xtask rdma`"]
fn a_rank_that_is_killed_amid_puts_is_named_and_the_queues_to_it_are_freed() {
    let Some((mut world, _)) = as_rank() else {
        let _fabric = Fabric::take();
        let mut job = Job::start(2, "", two_queues);
        (0..2).for_each(|rank| assert_eq!(job.line(rank), "working"));
        job.signal(1, libc::SIGKILL);
        return job.expect_success([0]);
    };
    world.barrier().unwrap();
    let (peer, before) = (1 - world.rank(), queue_pairs());
    let mut window = world.window::<u32>(2048, 1).unwrap();
    let queues = &queue_pairs() - &before;
    assert_eq!(queues.len(), 2);
    let mut round = |number| {
        window.put_signal(peer, 1024, 0..1024, 0, number)?;
        window.wait(peer, 0, number)?;
        window.flush()
    };
    round(1).unwrap();
    report("working");
    let error = (2..100_000).find_map(|number| round(number).err()).expect("a fault");
    assert_blames(&error, ErrorKind::RankFailed, 1);
    drop(window);
    assert!(queue_pairs().is_disjoint(&queues));
}

#[test]
#[ignore = "needs an RDMA device; run `cargo xtask rdma`"]
fn direct_mode_on_a_card_without_it_suggests_the_proxy_even_in_a_list() {
    let _fabric = Fabric::take();
    for (transport, kind) in [("ibgda", ErrorKind::Unavailable), ("ibgda,tcp", ErrorKind::Config)] {
        let settings = format!("transport={transport} interface=mlx5_0 ibgda_mode=direct");
        let error = tenon::connect(settings.parse::<Config>().unwrap()).unwrap_err();
        assert_error(&error, kind, &["mlx5_0", r#"ibgda_mode="proxy""#]);
    }
}
