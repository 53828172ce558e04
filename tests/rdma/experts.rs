//! Dispatch and combine, on windows that the card writes to.

use tenon::ep::{Exchange, Settings};
use tenon::gemm::Weights;
use tenon::moe::{Activation, Experts, Gate, Layer};
use tenon::{ErrorKind, bf16};

use crate::allocator::ALLOCATIONS;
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
fn a_warm_layer_allocates_nothing() {
    // A row is long enough to be written from where it lies.
    const HIDDEN: usize = 1024;
    let Some((mut world, _)) = as_rank() else { return fabric::run(2, "", alternating) };
    let ones = [1f32; HIDDEN];
    let (up, down) = (Weights::new(&ones, 1, 1, HIDDEN), Weights::new(&ones, 1, HIDDEN, 1));
    let experts = Experts::new(up.unwrap(), down.unwrap(), Gate::None, Activation::Silu).unwrap();
    for mode in MODES {
        let settings = Settings::new(HIDDEN, 2, 2, 1).mode(mode);
        let (mut exchange, mut layer) =
            (Exchange::new(&mut world, settings).unwrap(), Layer::new());
        let mut output = [0.0; HIDDEN];
        // A call that stalls for 50 ms asks its peers why, and that allocates on both sides.
        let counts = [(); 40].map(|()| {
            let before = ALLOCATIONS.get();
            layer
                .forward_over(&mut exchange, &experts, &ones, &[0, 1], &[0.5; 2], &mut output)
                .unwrap();
            ALLOCATIONS.get() - before
        });
        assert_eq!(output, [HIDDEN as f32; HIDDEN]);
        assert!(counts[0] > 0 && counts.contains(&0), "in {mode} mode: {counts:?}");
        world.barrier().unwrap();
    }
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
