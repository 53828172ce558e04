//! Compares the model's estimates with closed forms.

use super::*;
use crate::Algorithm::*;
use crate::Collective::*;
use crate::{Algorithm, Collective, Partials};

const LOCAL: Link = Link { overhead_us: 0.25, latency_us: 0.5, bandwidth_gb_s: 20.0 };
const NETWORK: Link = Link { overhead_us: 1.0, latency_us: 10.0, bandwidth_gb_s: 2.0 };
const MODEL: Model = Model { local: LOCAL, network: NETWORK, reduce_gb_s: 8.0, copy_gb_s: 16.0 };

fn call(collective: Collective, algorithm: Algorithm, bytes: usize) -> (Workload, PlanSpec) {
    let (uneven, ordered, partials) = (false, false, Partials::Native);
    let workload = Workload { collective, bytes, element_size: 4, uneven, ordered, partials };
    (workload, PlanSpec { collective, algorithm, root: 0, in_place: true, partials })
}

fn time(collective: Collective, algorithm: Algorithm, bytes: usize, cluster: &Cluster) -> f64 {
    let (workload, plan_spec) = call(collective, algorithm, bytes);
    MODEL.time_us(&workload, plan_spec, cluster).unwrap()
}

fn at(gb_s: f64, bytes: usize) -> f64 {
    bytes as f64 / gb_s / 1e3
}

fn hop(link: Link, bytes: usize) -> f64 {
    2.0 * link.overhead_us + link.latency_us + at(link.bandwidth_gb_s, bytes)
}

#[track_caller]
fn assert_near(time: f64, expected: f64, tolerance: f64) {
    assert!((time - expected).abs() <= tolerance * expected, "{time} µs instead of {expected}");
}

#[test]
fn a_ring_takes_two_hops_and_a_reduction_for_each_other_rank() {
    for ranks in [1, 2, 7, 256] {
        let each = 2.0 * hop(NETWORK, 4096) + at(MODEL.reduce_gb_s, 4096);
        let time = time(AllReduce, Ring, 4096 * ranks, &Cluster::new(0..ranks));
        assert_near(time, (ranks - 1) as f64 * each, 1e-6);
    }
}

#[test]
fn recursive_doubling_takes_a_hop_and_a_reduction_for_each_bit() {
    for bits in [1, 5, 12] {
        let time = time(AllReduce, RecursiveDoubling, 1024, &Cluster::new(0..1 << bits));
        assert_near(time, f64::from(bits) * (hop(NETWORK, 1024) + at(8.0, 1024)), 1e-6);
    }
}

#[test]
fn the_ranks_of_a_node_share_its_link() {
    let cluster = Cluster::new((0..8).map(|rank| rank / 4));
    let expected = 2.0 * hop(LOCAL, 8192) + hop(NETWORK, 4 * 8192) + 3.0 * at(8.0, 8192);
    assert_near(time(AllReduce, RecursiveDoubling, 8192, &cluster), expected, 1e-6);
}

#[test]
fn a_gather_is_bound_by_the_link_of_its_root() {
    let expected = NETWORK.latency_us + 15.0 * (at(2.0, 65_536) + NETWORK.overhead_us);
    assert_near(time(Gather, Pairwise, 16 * 65_536, &Cluster::new(0..16)), expected, 1e-6);
}

#[test]
fn a_direct_allreduce_is_a_copy_a_signal_and_a_fold() {
    let cluster = Cluster::new([0; 4]).sharing_memory(true);
    let expected = at(16.0, 4096) + LOCAL.overhead_us + LOCAL.latency_us + 3.0 * at(8.0, 4096);
    assert_near(time(AllReduce, Direct, 4096, &cluster), expected, 1e-6);
}

#[test]
fn a_full_pipeline_runs_at_the_rate_of_the_link() {
    let (bytes, cluster) = (1 << 32, Cluster::new(0..16));
    assert_near(time(Broadcast, Ring, bytes, &cluster), at(2.0, bytes), 0.01);
    assert_near(time(AllReduce, Ring, bytes, &cluster), at(2.0, bytes) * 2.0 * 15.0 / 16.0, 0.01);
    let layered = Cluster::new((0..16).map(|rank| rank / 4));
    assert_near(time(AllReduce, Hierarchical, bytes, &layered), at(2.0, bytes) * 1.5, 0.01);
}

#[test]
fn a_long_latency_is_hidden_only_up_to_the_pipeline_depth() {
    let model = Model { network: Link { latency_us: 1e6, ..NETWORK }, ..MODEL };
    let ((workload, plan_spec), cluster) = (call(AllReduce, Ring, 1 << 30), Cluster::new(0..2));
    let segments = Plan::new(plan_spec, &cluster, 0).segments(&workload, Ring) as f64;
    let expected = 2e6 * segments / crate::MAX_PIPELINE_DEPTH as f64;
    assert_near(model.time_us(&workload, plan_spec, &cluster).unwrap(), expected, 0.01);
}

#[test]
fn every_plan_takes_longer_on_more_bytes() {
    let shared = Cluster::new([0; 5]).sharing_memory(true);
    for cluster in [shared, Cluster::new([0, 0, 0, 1]), Cluster::new((0..11).map(|r| r % 3))] {
        for &collective in Collective::ALL {
            for &algorithm in Algorithm::ALL {
                if algorithm.fits(&call(collective, algorithm, 0).0, &cluster) {
                    let time = |bytes| time(collective, algorithm, bytes, &cluster);
                    assert!(0.0 < time(0), "{collective} by {algorithm}");
                    assert!(collective == Barrier || time(1 << 10) < time(1 << 24));
                }
            }
        }
    }
}

#[test]
fn what_cannot_be_modelled_is_an_error() {
    let (workload, plan_spec) = call(AllReduce, Ring, 8);
    let error = |model: Model, plan_spec, ranks| {
        model.time_us(&workload, plan_spec, &Cluster::new(0..ranks)).unwrap_err().to_string()
    };
    let undefined = Link { latency_us: f64::NAN, ..LOCAL };
    assert!(error(Model { local: undefined, ..MODEL }, plan_spec, 2).contains("a time of NaN"));
    assert!(error(Model { copy_gb_s: 0.0, ..MODEL }, plan_spec, 2).contains("a rate of 0"));
    assert!(error(MODEL, plan_spec, 0).contains("not 0"));
    assert!(error(MODEL, plan_spec, 4097).contains("not 4097"));
    assert!(error(MODEL, PlanSpec { root: 2, ..plan_spec }, 2).contains("the root is 2"));
    assert!(error(MODEL, PlanSpec { algorithm: Direct, ..plan_spec }, 2).contains("does not fit"));
}

#[test]
fn a_barrier_of_eight_ranks_takes_three_latencies() {
    let link = Link { overhead_us: 0.0, latency_us: 5.0, bandwidth_gb_s: 10.0 };
    let model = Model { local: link, network: link, reduce_gb_s: 10.0, copy_gb_s: 10.0 };
    let (collective, algorithm) = (Collective::Barrier, Algorithm::RecursiveDoubling);
    let (uneven, ordered, partials) = (false, false, Partials::Native);
    let workload = Workload { collective, bytes: 0, element_size: 1, uneven, ordered, partials };
    let plan_spec = PlanSpec { collective, algorithm, root: 0, in_place: true, partials };
    assert_eq!(model.time_us(&workload, plan_spec, &Cluster::new(0..8)).unwrap(), 3.0 * 5.0);
}
