//! Graphs, changes of stream, and what a warm call costs.

use tenon_cpu_kernels::{E4m3, bf16};
use tenon_gpu_kernels::gemm::{Gemm, Layout, Weights};
use tenon_gpu_kernels::{Gpu, Graph, Stream};
use tenon_transport_core::Result;

use crate::stand_in::Counters;
use crate::{Case, Rows, UNTOUCHED, assert_refused};

/// More groups than two blocks start with, so that they claim the rest.
const SHAPE: [usize; 3] = [6, 8, 16];
const FULL: Rows<'_> = Rows::Masked(3, &[3; 6]);

fn new_stream() -> Stream {
    Gpu::open(0).unwrap().stream().unwrap().limited_to(2).unwrap()
}

fn capture(stream: &Stream, body: impl FnOnce() -> Result<()>) -> Graph {
    // SAFETY: each test keeps what it captures until it has waited for the last replay.
    unsafe { stream.capture(body) }.unwrap().0
}

impl Case<bf16> {
    fn on(stream: &Stream) -> Self {
        let mut case = Self::new(18, SHAPE);
        case.gemm.set_stream(stream).unwrap();
        Self { stream: stream.clone(), ..case }
    }

    fn reset(&mut self) {
        self.stream.write(&mut self.y, &[bf16::from_f32(UNTOUCHED); 18 * 8]).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn each_replay_reads_the_layout_anew_and_finds_all_its_tiles() {
    let (mut case, unseen) = (Case::on(&new_stream()), new_stream());
    let mut counts = case.stream.zeros(6).unwrap();
    let graph = capture(&unseen, || {
        case.gemm.set_stream(&unseen)?;
        case.multiply(Layout::masked(3, &counts))
    });
    case.gemm.set_stream(&case.stream).unwrap();
    let mut rng = fastrand::Rng::with_seed(0);
    for round in 0..20 {
        let sizes = [(); 6].map(|()| rng.u32(0..=3));
        case.stream.write(&mut counts, &sizes).unwrap();
        case.reset();
        match round % 4 {
            3 => case.multiply(Layout::masked(3, &counts)).unwrap(),
            _ => graph.launch(&case.stream).unwrap(),
        }
        case.assert_holds(Rows::Masked(3, &sizes));
    }

    case.stream.write(&mut counts, &[1, 1, 4, 1, 1, 1]).unwrap();
    graph.launch(&unseen).unwrap();
    assert_refused(unseen.synchronize(), "`counts[2]` is 4");
    case.stream.write(&mut counts, &[3; 6]).unwrap();
    graph.launch(&case.stream).unwrap();
    case.assert_holds(FULL);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn graphs_of_one_gemm_and_the_calls_of_another_may_run_at_once() {
    let mut cases = [(); 3].map(|()| Case::on(&new_stream()));
    let counts = cases[0].stream.upload(&[3; 6]).unwrap();
    let (mut gemm, layout) = (Gemm::new(&new_stream()).unwrap(), Layout::masked(3, &counts));
    let graphs = [0, 1].map(|i| {
        let Case { stream, x, w, y, .. } = &mut cases[i];
        gemm.set_stream(stream).unwrap();
        capture(stream, || gemm.grouped(x, Weights::new(w, 6, 8, 16)?, layout, y))
    });
    for _ in 0..10 {
        cases.iter_mut().for_each(Case::reset);
        graphs.iter().zip(&cases).for_each(|(graph, case)| graph.launch(&case.stream).unwrap());
        cases[2].multiply(layout).unwrap();
        cases.iter().for_each(|case| case.assert_holds(FULL));
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_call_that_cannot_be_captured_says_why_and_leaves_the_capture_intact() {
    let (stream, mut case) = (new_stream(), Case::on(&new_stream()));
    let counts = stream.upload(&[3; 6]).unwrap();
    let (values, scales) =
        (stream.zeros::<E4m3>(6 * 8 * 16).unwrap(), stream.zeros::<f32>(6).unwrap());
    let (fp8, layout) =
        (Weights::fp8(&values, &scales, 6, 8, 16).unwrap(), Layout::masked(3, &counts));
    case.with_host_layout(Rows::Masked(3, &[0; 6])).unwrap();
    case.gemm.set_stream(&stream).unwrap();
    let graph = capture(&stream, || {
        assert_refused(Gemm::new(&stream).map(drop), "kernels cannot be captured");
        assert_refused(case.with_host_layout(FULL), "layout on the host cannot be captured");
        let cold = case.gemm.grouped(&case.x, fp8, layout, &mut case.y);
        assert_refused(cold, "FP8 kernels of the grouped GEMM cannot be captured");
        case.multiply(layout)
    });
    graph.launch(&case.stream).unwrap();
    case.assert_holds(FULL);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_new_stream_of_any_kind_follows_the_work_on_the_old() {
    let gpu = Gpu::open(0).unwrap();
    let mut case = Case::on(&new_stream());
    let counts = case.stream.upload(&[3; 6]).unwrap();
    for stream in [gpu.default_stream(), gpu.per_thread_stream(), new_stream()] {
        for by_kernel in [true, false] {
            case.reset();
            case.gemm.set_stream(&stream).unwrap();
            match by_kernel {
                true => case.multiply(Layout::masked(3, &counts)).unwrap(),
                false => case.with_host_layout(FULL).unwrap(),
            }
            case.gemm.set_stream(&case.stream).unwrap();
            case.assert_holds(FULL);
        }
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_fault_outlives_its_gemm() {
    let mut case = Case::on(&new_stream());
    case.by_kernel(Rows::Masked(3, &[4; 6])).unwrap();
    drop(case.gemm);
    assert_refused(case.stream.synchronize(), "`counts[0]` is 4");
    case.stream.synchronize().unwrap();
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_a_warm_call_on_a_passing_stream_is_one_launch_and_no_wait() {
    let mut case = Case::on(&new_stream());
    let counts = case.stream.upload(&[3; 6]).unwrap();
    let passing = new_stream();
    let counted = Counters::on_this_thread(|| {
        case.gemm.set_stream(&passing).unwrap();
        drop(passing);
        case.multiply(Layout::masked(3, &counts)).unwrap();
        case.gemm.set_stream(&case.stream).unwrap();
    });
    assert_eq!(counted, Counters { calls: counted.calls, launches: 1, ..Counters::default() });
    case.assert_holds(FULL);
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_a_stream_or_scales_of_the_second_gpu_are_refused() {
    let (mut case, other) = (Case::on(&new_stream()), Gpu::open(1).unwrap().stream().unwrap());
    assert_refused(case.gemm.set_stream(&other), "on GPU 0, but the stream on GPU 1");
    let (values, scales) = (case.stream.zeros(6 * 8 * 16).unwrap(), other.zeros::<f32>(6).unwrap());
    let (weights, counts) =
        (Weights::fp8(&values, &scales, 6, 8, 16), case.stream.zeros(6).unwrap());
    let queued =
        case.gemm.grouped(&case.x, weights.unwrap(), Layout::masked(3, &counts), &mut case.y);
    assert_refused(queued, "`scales` is on GPU 1");
    case.by_kernel(FULL).unwrap();
    case.assert_holds(FULL);
}
