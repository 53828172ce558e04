//! Kernels of different processes that put, signal and wait. They take their transport from
//! `TENON_TRANSPORT` and the like, so the same tests run over IPC and over a network.

#[path = "../../tests/common/mod.rs"]
mod common;

use std::time::{Duration, Instant};

use common::assert_error;
use common::processes::{Job, as_rank, await_release, report};
use tenon::{ErrorKind, Group};
use tenon_collectives::ext::GroupExt;
use tenon_gpu_kernels::{Channel, Gpu, Kernel, KernelSource, Launch};

const SOURCE: KernelSource = KernelSource::new("channel.cu", include_str!("channel.cu"));

fn one_warp(gpu: &Gpu) -> Launch {
    Launch::new(1, gpu.lanes())
}

/// Runs a kernel to its end, and returns its result.
fn finish(gpu: &Gpu, channel: &Channel, kernel: &Kernel, launch: Launch, sizes: [u64; 3]) -> u64 {
    let (stream, [bytes, rounds, piece]) = (gpu.stream().unwrap(), sizes);
    let result = stream.zeros::<u64>(1).unwrap();
    let parameters = [channel.descriptor(), bytes, rounds, result.address(), piece];
    // SAFETY: the kernels take these five words, and the window has room for what they write.
    unsafe { kernel.launch(&stream, launch, &parameters) }.unwrap();
    stream.download(&result).unwrap()[0]
}

/// The same, for a kernel of one warp.
fn run(gpu: &Gpu, channel: &Channel, kernel: &str, bytes: u64, rounds: u64) -> u64 {
    finish(
        gpu,
        channel,
        &channel.kernel(&SOURCE, kernel).unwrap(),
        one_warp(gpu),
        [bytes, rounds, 0],
    )
}

/// Has the four warps of each of `blocks` send `bytes` to every other rank, a `piece` at a time.
fn flood(
    world: &mut Group,
    blocks: u32,
    sizes @ [bytes, rounds, _piece]: [u64; 3],
) -> (Gpu, Channel) {
    let (ranks, outbox) = (world.size() as u64, u64::from(blocks) * 4 * bytes);
    let (gpu, channel) = open(world, ((1 + ranks) * outbox) as usize);
    let kernel = channel.kernel(&SOURCE, "flood_the_others").unwrap();
    let right = finish(&gpu, &channel, &kernel, Launch::new(blocks, 4 * gpu.lanes()), sizes);
    channel.check().unwrap();
    assert_eq!(right, rounds * (ranks - 1) * outbox / 8);
    (gpu, channel)
}

/// The last of the transports that the tests were given.
fn network() -> String {
    let transports = std::env::var("TENON_TRANSPORT").unwrap_or("tcp".into());
    transports.rsplit(',').next().unwrap().into()
}

fn open(world: &mut Group, bytes: usize) -> (Gpu, Channel) {
    let gpu = Gpu::open(0).unwrap();
    let channel = Channel::new(world, &gpu, bytes, 8).unwrap();
    (gpu, channel)
}

/// With several queues unless told otherwise, since only then can a signal overtake a put.
fn start(ranks: usize) -> Job {
    let queues = std::env::var("TENON_IBGDA_QUEUES").unwrap_or("3".into());
    Job::start(ranks, "", |_| format!("ibgda_queues={queues}"))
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
fn one_signal_vouches_for_the_small_puts_of_many_warps() {
    let Some((mut world, _)) = as_rank() else { return start(3).expect_success(0..3) };
    flood(&mut world, 4, [100 * 48, 3, 48]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn large_puts_keep_their_order_and_a_flush_frees_their_source() {
    let Some((mut world, _)) = as_rank() else { return start(2).expect_success(0..2) };
    flood(&mut world, 1, [2 * 150_000, 8, 150_000]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn near_ranks_are_mapped_and_far_ones_are_reached_by_their_transport() {
    let Some((mut world, _)) = as_rank() else {
        let settings = |rank| format!("transport=shm,{} node=node-{}", network(), rank / 2);
        return Job::start(3, "", settings).expect_success(0..3);
    };
    let (gpu, channel) = flood(&mut world, 2, [20_000, 2, 10_000]);
    let due = match network().as_str() {
        // Staging puts every rank's window in pinned memory.
        "tcp" => 1 << world.rank(),
        _ => [0b011, 0b011, 0b100][world.rank()],
    };
    assert_eq!(run(&gpu, &channel, "list_the_mapped", 0, 0), due);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn stress_of_puts_between_hosts_fills_the_proxys_fifo() {
    let Some((mut world, _)) = as_rank() else {
        let settings = |rank| format!("transport={} node=node-{rank}", network());
        return Job::start(3, "", settings).expect_success(0..3);
    };
    flood(&mut world, 4, [100 * 48, 2, 48]);
    let (gpu, mut channel) = open(&mut world, 1 << 20);
    let stream = gpu.stream().unwrap();
    // A rank may drop its end as soon as its kernel has ended.
    if world.rank() == 0 {
        stream.write(channel.window_mut(), &vec![7; 1 << 20]).unwrap();
        run(&gpu, &channel, "put_to_the_other", 1 << 20, 0);
    } else if world.rank() == 1 {
        assert_eq!(run(&gpu, &channel, "await_the_other", 0, 0), 1);
        assert!(stream.download(channel.window()).unwrap() == vec![7; 1 << 20]);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn without_peer_stores_only_a_ranks_own_window_is_mapped_and_puts_still_arrive() {
    let Some((mut world, _)) = as_rank() else {
        return Job::start(2, "", |_| "gpu_peer_stores=false".into()).expect_success(0..2);
    };
    let (gpu, channel) = flood(&mut world, 1, [480, 2, 48]);
    assert_eq!(run(&gpu, &channel, "list_the_mapped", 0, 0), 1 << world.rank());
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_new_window_is_zeros_and_a_kernel_must_suit_its_channel() {
    let Some((mut world, _)) = as_rank() else { return start(2).expect_success(0..2) };
    let (gpu, channel) = open(&mut world.duplicate().unwrap(), 4096);
    assert_eq!(gpu.stream().unwrap().download(channel.window()).unwrap(), [0; 4096]);
    let is_mapped = run(&gpu, &channel, "list_the_mapped", 0, 0) == 0b11;
    let plain = gpu.kernel(&SOURCE, "pass_round_the_ring").unwrap();
    world.barrier().unwrap();
    let right = finish(&gpu, &channel, &plain, one_warp(&gpu), [64, 1, 0]);
    match channel.check() {
        Ok(()) => assert!(is_mapped && right == 8),
        Err(error) => {
            assert_error(&error, ErrorKind::InvalidArgument, &["`Channel::kernel`"]);
            assert!(!is_mapped && right == 0);
        }
    }
    world.barrier().unwrap();
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn puts_outlive_their_channel_and_a_rank_that_has_dropped_its_own_causes_no_fault() {
    const BYTES: usize = 1 << 20;
    let Some((mut world, _)) = as_rank() else { return start(2).expect_success(0..2) };
    let (gpu, mut channel) = open(&mut world, BYTES);
    let stream = gpu.stream().unwrap();
    if world.rank() == 0 {
        stream.write(channel.window_mut(), &vec![7; BYTES]).unwrap();
        run(&gpu, &channel, "put_to_the_other", BYTES as u64, 0);
        drop(channel);
        world.barrier().unwrap();
    } else {
        world.barrier().unwrap();
        assert_eq!(run(&gpu, &channel, "await_the_other", 0, 0), 1);
        assert!(stream.download(channel.window()).unwrap() == vec![7; BYTES]);
        run(&gpu, &channel, "put_to_the_other", BYTES as u64, 0);
        drop(channel);
    }
    world.barrier().unwrap();
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_rank_that_has_left_the_job_causes_no_fault() {
    let Some((mut world, _)) = as_rank() else {
        let mut job = start(2);
        job.expect_success([1]);
        job.release(0);
        return job.expect_success([0]);
    };
    let (gpu, channel) = open(&mut world, 64);
    if world.rank() == 0 {
        await_release();
        run(&gpu, &channel, "put_to_the_other", 64, 0);
        drop(channel);
        world.communicator().check().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_rank_that_is_killed_among_puts_is_blamed() {
    let Some((mut world, _)) = as_rank() else {
        let mut job = start(2);
        (0..2).for_each(|rank| drop(job.line(rank)));
        std::thread::sleep(Duration::from_millis(200));
        job.signal(1, libc::SIGKILL);
        return job.expect_success([0]);
    };
    let (gpu, channel) = open(&mut world, 200_000);
    run(&gpu, &channel, "list_the_mapped", 0, 0);
    report("loaded");
    run(&gpu, &channel, "pass_round_the_ring", 100_000, 1 << 23);
    let error = channel.check().unwrap_err();
    assert!(error.ranks() == [1] && error.kind() != ErrorKind::Timeout, "{error}");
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
fn a_suspension_does_not_count_against_a_kernels_wait() {
    const TIMEOUT: Duration = Duration::from_secs(3);
    let Some((mut world, _)) = as_rank() else {
        let mut job = start(2);
        job.line(0);
        for (pause, signal) in [(TIMEOUT / 10, libc::SIGSTOP), (TIMEOUT, libc::SIGCONT)] {
            std::thread::sleep(pause);
            (0..2).for_each(|rank| job.signal(rank, signal));
        }
        return job.expect_success(0..2);
    };
    let mut group = world.duplicate().unwrap();
    group.set_timeout(TIMEOUT);
    let (gpu, channel) = open(&mut group, 0);
    if world.rank() == 0 {
        channel.kernel(&SOURCE, "await_the_other").unwrap();
        let began = Instant::now();
        report("waiting");
        assert_eq!(run(&gpu, &channel, "await_the_other", 0, 0), 2);
        assert!(began.elapsed() > TIMEOUT * 3 / 2, "it ended after {:?}", began.elapsed());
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
    // Compiling it is no part of the wait.
    channel.kernel(&SOURCE, "await_the_other").unwrap();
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
#[ignore = "needs an AMD GPU or the stand-in; run `cargo xtask hip`"]
fn on_amd_a_put_from_half_a_wave_is_an_error() {
    let Some((mut world, _)) = as_rank() else { return start(2).expect_success(0..2) };
    let (gpu, channel) = open(&mut world.duplicate().unwrap(), 1024);
    let kernel = channel.kernel(&SOURCE, "put_to_the_other").unwrap();
    world.barrier().unwrap();
    match world.rank() {
        0 => assert_eq!(run(&gpu, &channel, "await_the_other", 0, 0), 2),
        _ => drop(finish(&gpu, &channel, &kernel, Launch::new(1, 32), [1024, 0, 0])),
    }
    let words = ["on rank 1", "a block of 32 threads", "has 64", "`Gpu::lanes`"];
    assert_error(&channel.check().unwrap_err(), ErrorKind::InvalidArgument, &words);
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

#[test]
#[ignore = "needs the stand-in's two GPUs; run `cargo xtask cuda`"]
fn on_the_stand_in_threads_that_drop_a_channel_wait_for_no_other_gpu() {
    let rank = |mut world: Group| {
        let gpu = Gpu::open(world.rank()).unwrap();
        let [first, second] = [(); 2].map(|()| Channel::new(&mut world, &gpu, 64, 8).unwrap());
        let kernel = second.kernel(&SOURCE, "pass_round_the_ring").unwrap();
        world.barrier().unwrap();
        if world.rank() == 0 {
            // Until the other has dropped its own, and its kernel waits for this rank's.
            std::thread::sleep(std::time::Duration::from_millis(300));
        }
        drop(first);
        assert_eq!(finish(&gpu, &second, &kernel, one_warp(&gpu), [16, 1, 0]), 2);
        second.check().unwrap();
    };
    common::world_of(2, |_| "timeout=10s".into(), rank);
}
