//! A signal vouches for all the stores that are ordered before it, round after round. On a GPU only
//! many rounds would catch a missing fence. The stand-in's delayed stores catch it in the first.

#[path = "../../tests/common/mod.rs"]
mod common;

use common::processes::{Job, as_rank};
use tenon_gpu_kernels::{Channel, Gpu, KernelSource, Launch};

const SOURCE: KernelSource = KernelSource::new("signals.cu", include_str!("signals.cu"));

const RANKS: usize = 3;
const ROUNDS: u64 = 100;
const GRID: Launch = Launch::new(3, 128);
/// Those of a message, which has four for each thread.
const WORDS: u64 = 4 * (GRID.blocks * GRID.threads) as u64;
/// Two for each warp, at the narrowest.
const SIGNALS: usize = 2 * (GRID.blocks * GRID.threads / 32) as usize;

/// Launches the kernel once with each of `parameters`, which must add up to `ROUNDS` messages.
fn pass_messages(kernel: &str, parameters: impl IntoIterator<Item = u64>) {
    let Some((mut world, _)) = as_rank() else {
        let mut job = Job::start(RANKS, "", |_| String::new());
        // All of them first, so that the rank that saw a wrong word gets to say so.
        let statuses = Vec::from_iter((0..RANKS).map(|rank| job.status(rank)));
        return assert!(statuses.iter().all(|status| status.success()), "{statuses:?}");
    };
    let gpu = Gpu::open(0).unwrap();
    let channel = Channel::new(&mut world, &gpu, 2 * 8 * WORDS as usize, SIGNALS).unwrap();
    let (kernel, stream) = (channel.kernel(&SOURCE, kernel).unwrap(), gpu.stream().unwrap());
    let counts = stream.zeros::<u64>(3).unwrap();
    for rounds in parameters {
        // SAFETY: the kernels take these three words, and the window holds an inbox and an outbox.
        unsafe { kernel.launch(&stream, GRID, &[channel.descriptor(), rounds, counts.address()]) }
            .unwrap();
    }
    let counts = stream.download(&counts).unwrap();
    assert_eq!(counts[1], 0, "a signal came before its words");
    channel.check().unwrap();
    assert_eq!(counts[0], ROUNDS * WORDS);
    world.barrier().unwrap();
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn under_stress_a_signal_vouches_for_its_warp() {
    pass_messages("signal_for_each_warp", [ROUNDS]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn under_stress_a_signal_vouches_for_its_block() {
    pass_messages("signal_for_each_block", [ROUNDS]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn under_stress_a_signal_vouches_for_the_blocks_that_have_fenced() {
    pass_messages("signal_for_the_grid", 1..=ROUNDS);
}
