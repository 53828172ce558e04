//! Kernels of different processes that put, signal and wait.

#[path = "../../tests/common/mod.rs"]
mod common;

use std::time::{Duration, Instant};

use common::assert_error;
use common::processes::{Job, as_rank, await_release, report};
use tenon::{ErrorKind, Group};
use tenon_gpu_kernels::{Channel, Gpu, Launch, Source};

const SOURCE: Source = Source::new("channel.cu", include_str!("channel.cu"));

/// Runs a kernel of one warp to its end, and returns its result.
fn run(gpu: &Gpu, channel: &Channel, kernel: &str, bytes: u64, rounds: u64) -> u64 {
    let (stream, kernel) = (gpu.stream().unwrap(), channel.kernel(&SOURCE, kernel).unwrap());
    let result = stream.zeros::<u64>(1).unwrap();
    let errand = [channel.descriptor(), bytes, rounds, result.address()];
    let launch = Launch { blocks: 1, threads: 32, shared_bytes: 0 };
    // SAFETY: the kernels take these four words, and the window has room for what they write.
    unsafe { kernel.launch(&stream, launch, &errand) }.unwrap();
    stream.download(&result).unwrap()[0]
}

fn open(world: &mut Group, bytes: usize) -> (Gpu, Channel) {
    let gpu = Gpu::open(0).unwrap();
    let channel = Channel::new(world, &gpu, bytes, 2).unwrap();
    (gpu, channel)
}

fn start(ranks: usize) -> Job {
    Job::start(ranks, "", |_| String::new())
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_signal_vouches_for_the_put_before_it() {
    let Some((mut world, _)) = as_rank() else {
        return [1, 3].into_iter().for_each(|ranks| start(ranks).expect_success(0..ranks));
    };
    for bytes in [16, 4096 + 48] {
        let (gpu, channel) = open(&mut world, 2 * bytes as usize);
        assert_eq!(run(&gpu, &channel, "pass_round_the_ring", bytes, 20), 20 * bytes / 8);
        channel.check().unwrap();
        world.barrier().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_wait_ends_at_the_deadline_and_names_the_rank() {
    let Some((mut world, _)) = as_rank() else { return start(2).expect_success(0..2) };
    let mut group = world.duplicate().unwrap();
    group.set_timeout(Duration::from_secs(3));
    let (gpu, channel) = open(&mut group, 0);
    if world.rank() == 0 {
        assert_eq!(run(&gpu, &channel, "await_the_other", 0, 0), 2);
        let error = channel.check().unwrap_err();
        assert_error(&error, ErrorKind::Timeout, &["rank 1 has not raised signal 0 to 1"]);
        assert_eq!(error.ranks(), [1]);
    }
    world.barrier().unwrap();
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_killed_rank_ends_a_wait_while_the_host_is_blocked() {
    let Some((mut world, _)) = as_rank() else {
        let mut job = start(2);
        (0..2).for_each(|rank| drop(job.line(rank)));
        job.signal(1, libc::SIGKILL);
        return job.expect_success([0]);
    };
    let (gpu, channel) = open(&mut world, 0);
    report("open");
    if world.rank() == 1 {
        await_release();
    }
    let began = Instant::now();
    assert_eq!(run(&gpu, &channel, "await_the_other", 0, 0), 2);
    assert!(began.elapsed() < world.timeout() / 2, "only the deadline ended it");
    assert_error(&channel.check().unwrap_err(), ErrorKind::RankFailed, &["rank 1"]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_put_out_of_bounds_is_an_error_on_both_sides_and_the_gpu_lives_on() {
    let Some((mut world, _)) = as_rank() else { return start(2).expect_success(0..2) };
    let (gpu, channel) = open(&mut world.duplicate().unwrap(), 64);
    world.barrier().unwrap();
    match world.rank() {
        0 => assert_eq!(run(&gpu, &channel, "await_the_other", 0, 0), 2),
        _ => drop(run(&gpu, &channel, "put_to_the_other", 80, 0)),
    }
    let error = channel.check().unwrap_err();
    assert_error(&error, ErrorKind::InvalidArgument, &["on rank 1", "80 bytes at 0 for rank 0"]);

    let (gpu, channel) = open(&mut world, 64);
    assert_eq!(run(&gpu, &channel, "pass_round_the_ring", 32, 1), 4);
    world.barrier().unwrap();
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn ranks_that_ask_for_different_sizes_are_told_so() {
    let Some((mut world, _)) = as_rank() else { return start(2).expect_success(0..2) };
    let bytes = 64 << world.rank();
    let error = Channel::new(&mut world, &Gpu::open(0).unwrap(), bytes, 1).unwrap_err();
    assert_error(&error, ErrorKind::Mismatch, &["[64, 1]", "[128, 1]"]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn threads_that_share_a_gpu_are_refused() {
    common::world_of(
        2,
        |_| String::new(),
        |mut world| {
            let error = Channel::new(&mut world, &Gpu::open(0).unwrap(), 64, 1).unwrap_err();
            assert_error(&error, ErrorKind::InvalidArgument, &["threads on one GPU"]);
        },
    );
}
