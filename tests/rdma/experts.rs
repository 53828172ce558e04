//! Dispatch and combine, on windows that the card writes to.

use tenon::{ErrorKind, bf16};

use crate::common::assert_error;
use crate::common::experts::{Buffers, Case, MODES};
use crate::common::processes::as_rank;
use crate::fabric::{self, alternating, two_rails};

#[test]
#[ignore = "needs an RDMA device; run `cargo xtask rdma`"]
fn dispatch_and_combine_match_the_reference() {
    let Some((mut world, _)) = as_rank() else {
        fabric::run(3, "", alternating);
        return fabric::run(2, "", two_rails);
    };
    Case { tokens: vec![0, 9], alignment: 4, ..Case::default() }.check::<f32>(&mut world);
    Case { chunk: Some(1), route: |_, _| 11, ..Case::default() }.check::<bf16>(&mut world);
    Case { hidden: 2880, tokens: vec![8], fp8: true, ..Case::default() }.check::<bf16>(&mut world);
    world.barrier().unwrap();
}

#[test]
#[ignore = "needs an RDMA device; run `cargo xtask rdma`"]
fn tokens_that_crossed_by_verbs_are_forwarded_over_shm() {
    let Some((mut world, _)) = as_rank() else {
        let settings =
            |node| format!("transport=shm,ibverbs interface=mlx5_{node} node=node-{node}");
        return fabric::run(4, "", |rank| settings(rank / 3));
    };
    assert_eq!(world.transport(if world.rank() == 3 { 0 } else { 3 }), Some("ibverbs"));
    Case { top_k: 6, chunk: Some(4), ..Case::default() }.check::<bf16>(&mut world);
    world.barrier().unwrap();
}

#[test]
#[ignore = "needs an RDMA device; run `cargo xtask rdma`"]
fn a_bad_expert_fails_the_dispatch_on_both_ranks() {
    let Some((mut world, _)) = as_rank() else { return fabric::run(2, "", alternating) };
    let case = Case { tokens: vec![0, 4], route: |_, _| 12, ..Case::default() };
    for mode in MODES {
        let mut exchange = case.exchange::<bf16>(&mut world, mode);
        let error = case.dispatch(&mut exchange, world.rank(), &mut Buffers::new()).unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, &["token 0", "expert 12"]);
    }
    world.barrier().unwrap();
}
