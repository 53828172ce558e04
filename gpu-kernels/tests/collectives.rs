//! Collectives and messages on device memory, by every path.

#[path = "../../tests/common/mod.rs"]
mod common;

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use common::processes::{Job, as_rank, await_release, report};
use common::reference::{Case, Place, TINY, check_each_kind, check_in};
use common::{assert_blames, assert_error, with};
use fastrand::Rng;
use tenon::{
    Algorithm, Config, DevicePath, Element, ErrorKind, Group, Op, Operation, Reduction, Registry,
    Result, bf16, f16,
};
use tenon_gpu_kernels::runtime::Pinned;
use tenon_gpu_kernels::{Gpu, GpuBuffer, KernelSource, Launch, Stream};
use tenon_testkit::{self as testkit, Network};

const SOURCE: KernelSource = KernelSource::new("collectives.cu", include_str!("collectives.cu"));

fn stream() -> Stream {
    Gpu::open(0).unwrap().stream().unwrap()
}

/// Whether the driver is the stand-in, whose device memory is memory of this process.
fn is_emulated() -> bool {
    Gpu::open(0).unwrap().name().contains("stand-in")
}

/// Starts ranks on nodes of `together` ranks each.
fn start(ranks: usize, together: usize, settings: &str) -> Job {
    let transport = if together == 1 { "tcp" } else { "shm,tcp" };
    Job::start(ranks, "", |rank| {
        format!("transport={transport} node=n{} {settings}", rank / together)
    })
}

/// Runs two ranks by IPC, and then by staging.
fn by_both_paths() {
    [2, 1].into_iter().for_each(|together| start(2, together, "").expect_success(0..2));
}

#[derive(Clone, Copy)]
struct Device<'a>(&'a Stream);

impl Device<'_> {
    /// Whether the ranks are threads of the test itself, which cannot enqueue on one GPU.
    fn is_on_threads(self) -> bool {
        std::env::var_os("JOB_ARGUMENT").is_none()
    }
}

impl Place for Device<'_> {
    fn call(
        self,
        world: &mut Group,
        case: &Case,
        buffer: Vec<u32>,
        input: Option<Vec<u32>>,
    ) -> Result<Vec<u32>> {
        let Self(stream) = self;
        let (mut buffer, input) =
            (stream.upload(&buffer)?, input.map(|input| stream.upload(&input)).transpose()?);
        // Ranks mix the two forms, and the multiprocessors that they take.
        let mut rng = Rng::with_seed((buffer.len() << 8 | world.rank()) as u64);
        let enqueues = rng.bool() && !self.is_on_threads();
        let stream = stream.limited_to(rng.u32(1..8))?;
        let input = input.as_ref().map(|input| stream.on(input));
        case.make(world, enqueues, stream.on(&mut buffer), input)?;
        let buffer = stream.download(&buffer)?;
        world.check().map(|()| buffer)
    }
}

/// Work on a stream that does not end until the gate is dropped, and then fills a buffer.
struct Gate(Pinned);

impl Gate {
    fn close(stream: &Stream, numbers: &mut GpuBuffer<u32>, value: u32) -> Self {
        let kernel = stream.gpu().kernel(&SOURCE, "fill_when_opened").unwrap();
        let gate = Pinned::new(stream.gpu(), 8).unwrap();
        let parameters = [gate.address(), numbers.address(), numbers.len() as u64, value.into()];
        let launch = Launch::new(1, 32);
        // SAFETY: the kernel takes these four words, and freeing either memory waits for it.
        unsafe { kernel.launch(stream, launch, &parameters) }.unwrap();
        Self(gate)
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        // SAFETY: the word is aligned, and is only ever used atomically.
        unsafe { AtomicU64::from_ptr(self.0.memory().as_ptr().cast()) }.store(1, Ordering::Release);
    }
}

/// Makes a first call, which allocates, maps and loads. Those may wait for a [`Gate`].
fn warm_up(world: &mut Group, stream: &Stream) {
    let zeros = stream.zeros::<u32>(100).unwrap();
    world.run(Operation::all_reduce(stream.on(zeros), Op::Sum)).unwrap();
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn every_collective_matches_the_reference_by_every_algorithm() {
    let Some((mut world, _)) = as_rank() else {
        for (ranks, together, settings) in
            [(1, 1, ""), (2, 2, TINY), (3, 1, TINY), (3, 3, ""), (4, 2, "")]
        {
            start(ranks, together, settings).expect_success(0..ranks);
        }
        return;
    };
    let (rank, seed) = (world.rank(), world.size() as u64);
    check_in(Device(&stream()), &mut world, seed, 90, 1);
    for peer in (0..world.size()).filter(|&peer| peer != rank) {
        let near = world.node(peer) == world.node(rank);
        let path = if near { DevicePath::Ipc } else { DevicePath::Staged };
        assert_eq!(world.device_path(peer), Some(path));
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn calls_of_many_slices_match_the_reference() {
    let Some((mut world, _)) = as_rank() else {
        return [2, 3].into_iter().for_each(|together| start(3, together, "").expect_success(0..3));
    };
    check_each_kind(Device(&stream()), &mut world, 7, 1 << 20);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn cards_put_device_memory_if_both_can_register_it_and_else_it_is_staged() {
    let by = |network: Network, path, settings: &str| {
        let registry = Registry::new().with("simulated", network.opener());
        testkit::threads(3, &Config::new(), |rank, config| {
            let config = with(config, &format!("transport=simulated node=n{rank} {settings}"));
            let mut world = Group::connect(config, &registry).unwrap();
            check_each_kind(Device(&stream()), &mut world, 1, 300);
            assert_eq!(world.device_path((rank + 1) % 3), Some(path));
            world.barrier().unwrap();
        });
        network.injected().bytes_put
    };
    by(Network::new(1).with_puts(), DevicePath::Staged, "");
    // A simulated card cannot reach a real GPU.
    if is_emulated() {
        // Every one of these puts is short enough to be copied, were it in the host's memory.
        for settings in ["", "frame_size=40 segment_size=256"] {
            // SAFETY: the stand-in's device memory is a mapping of the host's.
            let put =
                by(unsafe { Network::new(2).with_device_puts() }, DevicePath::GpuDirect, settings);
            assert!(put >= 8 * 300 * 4 * 2 / 3, "only {put} bytes were put");
        }
    }
}

/// Compares every operation on `T` with the host's, on random bits and on extremes.
fn compare_with_the_host<T: Element>(world: &mut Group, stream: &Stream, len: usize) {
    let (mut rng, size) = (Rng::with_seed(world.rank() as u64), size_of::<T>());
    let mut values = vec![T::zeroed(); 1 + len];
    for bytes in bytemuck::cast_slice_mut::<T, u8>(&mut values).chunks_mut(size) {
        // Zeros of both signs, NaNs, subnormals, and the limits of integers.
        let edges = [[0, 0], [0, 0x80], [0xff, 0xff], [0xff, 0x7f], [1, 0]];
        rng.fill(bytes);
        match edges.get(rng.usize(..12)) {
            Some(&[rest, top]) => {
                bytes.fill(rest);
                bytes[size - 1] = top;
            }
            // Floats near each other, whose sums round.
            None if rng.bool() => bytes[size - 1] = 0x40,
            None => {}
        }
    }
    let is_float = T::DTYPE.to_string().contains('f');
    for &op in &Op::ALL[..if is_float { 5 } else { 8 }] {
        let (mut due, mut buffer) = (values.clone(), stream.upload(&values).unwrap());
        // Skipping an element leaves the rest unaligned.
        let first = (op as usize + size) % 2;
        world.all_reduce(&mut due[first..], op).unwrap();
        world.run(Operation::all_reduce(stream.on(buffer.get_mut(first..).unwrap()), op)).unwrap();
        let got = stream.download(&buffer).unwrap();
        let [got, due] = [&got, &due].map(|values| bytemuck::cast_slice::<T, u8>(values));
        assert_eq!(got, due, "{op} of {} by {:?}", T::DTYPE, world.last_algorithm());
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn reductions_have_the_bits_of_the_hosts() {
    let Some((mut world, _)) = as_rank() else {
        for settings in ["", "deterministic=on", "accumulate=native"] {
            start(3, 3, settings).expect_success(0..3);
        }
        return;
    };
    let stream = stream();
    macro_rules! compare {
        ($($type:ty)*) => { $(compare_with_the_host::<$type>(&mut world, &stream, 3 * 48 + 5);)* };
    }
    world.set_algorithm(Some(Algorithm::Ring));
    compare!(f32 f64 f16 bf16 i8 i16 i32 i64 u8 u16 u32 u64);
    for algorithm in [None, Some(Algorithm::DirectSplit)] {
        world.set_algorithm(algorithm);
        compare!(f32 bf16 i64);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn sixteen_bit_partial_results_have_the_bits_of_the_hosts() {
    let Some((mut world, _)) = as_rank() else {
        for (ranks, together) in [(2, 2), (5, 2), (6, 4)] {
            start(ranks, together, "").expect_success(0..ranks);
        }
        return;
    };
    let stream = stream();
    // The messages are large enough for partial results to be packed.
    for algorithm in [Algorithm::Hierarchical, Algorithm::HalvingDoubling, Algorithm::Tree] {
        // The host would use the shared scratch instead of an algorithm that does not fit.
        if algorithm != Algorithm::Hierarchical || world.size() > 2 {
            world.set_algorithm(Some(algorithm));
            compare_with_the_host::<f16>(&mut world, &stream, 2101);
            compare_with_the_host::<bf16>(&mut world, &stream, 2101);
        }
    }
    // Most nodes' partial sums are beyond the range of f16, and many totals are within it.
    world.set_algorithm(Some(Algorithm::Hierarchical));
    let (mut rng, size) = (Rng::with_seed(world.rank() as u64), world.size());
    let mut large =
        |_| f16::from_f32((30_000.0 + 35_000.0 * rng.f32()) * [1.0, -1.0][rng.usize(..2)]);
    let values: Vec<_> = (0..1027 * size).map(&mut large).collect();
    macro_rules! compare {
        ($($call:ident($($argument:expr),*))*) => {$(
            let (mut due, mut buffer) = (values.clone(), stream.upload(&values).unwrap());
            world.run(Operation::$call(&mut due[..], $($argument),*)).unwrap();
            world.run(Operation::$call(stream.on(&mut buffer), $($argument),*)).unwrap();
            assert_eq!(stream.download(&buffer).unwrap(), due, stringify!($call));
        )*};
    }
    compare!(all_reduce(Op::Sum) reduce(Op::Sum, size - 1) reduce_scatter(Op::Sum));
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn messages_match_by_tag_and_in_order_with_no_collective_before_them() {
    let Some((mut world, _)) = as_rank() else { return by_both_paths() };
    let (stream, rank) = (stream(), world.rank());
    // More messages than there are slots, and the last sent is the first received.
    let message = |index: usize| vec![index as u16; [0, 3, 700_000][index % 3]];
    if rank == 0 {
        let buffers: Vec<_> =
            (0..21).map(|index| stream.upload(&message(index)).unwrap()).collect();
        let sent = world.scope(|scope| {
            for (index, buffer) in buffers.iter().enumerate() {
                scope.start(Operation::send(stream.on(buffer), 1).tag((index == 20).into()));
            }
            Ok(())
        });
        sent.unwrap();
    } else {
        let mut buffer = stream.zeros::<u16>(700_001).unwrap();
        for index in [20].into_iter().chain(0..20) {
            let receive = Operation::recv(stream.on(&mut buffer), tenon::Source::Any);
            let received = world.run(receive.tag((index == 20).into())).unwrap().unwrap();
            assert_eq!(received.source, 0);
            assert!(stream.download(&buffer).unwrap()[..received.count] == message(index));
        }
    }
    for peer in [1 - rank, rank] {
        let (mine, theirs) = (stream.upload(&[rank; 5]).unwrap(), stream.zeros(5).unwrap());
        let swap = Operation::send_recv(stream.on(mine), peer, stream.on(theirs), peer);
        let theirs = world.start(swap).wait().unwrap().output.into_inner();
        assert_eq!(stream.download(&theirs).unwrap(), [peer; 5]);
    }
    // A receive that nothing matches is withdrawn, and the group lives on.
    let mut request = world.start(Operation::recv(stream.on(stream.zeros::<u8>(1).unwrap()), 0));
    assert_eq!(
        request.wait_timeout(Duration::from_millis(20)).unwrap_err().kind(),
        ErrorKind::Timeout
    );
    assert!(request.reclaim().is_some());
    warm_up(&mut world, &stream);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn overlapped_collectives_take_turns_at_the_rings_and_the_scratch_memory() {
    let Some((mut world, _)) = as_rank() else {
        return start(3, 2, "deterministic=on").expect_success(0..3);
    };
    let (stream, rank) = (stream(), world.rank());
    let upload = |layer| stream.upload(&vec![(layer + rank) as f32; 200 + layer]).unwrap();
    let mut layers: Vec<_> = (0..24).map(upload).collect();
    let reduced = world.scope(|scope| {
        for layer in &mut layers {
            scope.start(Operation::all_reduce(stream.on(layer), Op::Average));
        }
        Ok(())
    });
    reduced.unwrap();
    for (layer, buffer) in layers.iter().enumerate() {
        assert_eq!(stream.download(buffer).unwrap(), vec![layer as f32 + 1.0; 200 + layer]);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_call_comes_after_the_work_on_its_stream() {
    let Some((mut world, _)) = as_rank() else { return by_both_paths() };
    let (stream, rank) = (stream(), world.rank());
    warm_up(&mut world, &stream);
    // The sender's kernel writes what is sent, and the receiver's what the message must replace.
    for (is_message, held, due) in [(false, 0, 8), (true, 0, 7), (true, 1, 1)] {
        let mut buffer = stream.upload(&[1u32; 100]).unwrap();
        let gate = (rank == held).then(|| Gate::close(&stream, &mut buffer, 7));
        let mut request = world.start(match (is_message, rank) {
            (false, _) => Operation::all_reduce(stream.on(buffer), Op::Sum),
            (true, 0) => Operation::send(stream.on(buffer), 1),
            (true, _) => Operation::recv(stream.on(buffer), 0),
        });
        if let Some(gate) = gate {
            let error = request.wait_timeout(Duration::from_millis(100)).unwrap_err();
            assert_error(&error, ErrorKind::Timeout, &["its own GPU has not run"]);
            drop(gate);
        }
        let buffer = request.wait().unwrap().into_inner();
        assert_eq!(stream.download(&buffer).unwrap(), [due; 100]);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_send_whose_stream_is_held_up_keeps_no_other_waiting() {
    let Some((mut world, _)) = as_rank() else { return by_both_paths() };
    let ([held, free], rank) = ([stream(), stream()], world.rank());
    let start = |world: &mut Group, stream: &Stream, buffer: GpuBuffer<u32>, tag| match rank {
        0 => world.start(Operation::send(stream.on(buffer), 1).tag(tag)),
        _ => world.start(Operation::recv(stream.on(buffer), 0).tag(tag)),
    };
    let [warm, mut first, second] = [(); 3].map(|()| free.upload(&[1 - rank as u32; 9]).unwrap());
    start(&mut world, &free, warm, 0).wait().unwrap();
    let gate = (rank == 0).then(|| Gate::close(&held, &mut first, 7));
    let mut first = start(&mut world, &held, first, 1);
    let second = start(&mut world, &free, second, 2).wait().unwrap().into_inner();
    drop(gate);
    assert_eq!(free.download(&first.wait().unwrap().into_inner()).unwrap(), [7; 9]);
    assert_eq!(free.download(&second).unwrap(), [1; 9]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_dropped_request_runs_on_after_its_group_has_been_dropped() {
    let Some((mut world, _)) = as_rank() else { return by_both_paths() };
    let (stream, mut group) = (stream(), world.duplicate().unwrap());
    let mut buffer = stream.upload(&[1 - world.rank() as u32; 9]).unwrap();
    if world.rank() == 0 {
        drop(group.start(Operation::send(stream.on(buffer), 1)));
        drop(group);
        world.barrier().unwrap();
        return world.close().unwrap();
    }
    world.barrier().unwrap();
    std::thread::sleep(Duration::from_millis(100));
    group.run(Operation::recv(stream.on(&mut buffer), 0)).unwrap();
    assert_eq!(stream.download(&buffer).unwrap(), [1; 9]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_timeout_blames_the_rank_that_has_not_called_and_not_one_that_waits_for_it() {
    let Some((mut world, _)) = as_rank() else { return start(3, 1, "").expect_success(0..3) };
    let stream = stream();
    for is_warm in [false, true] {
        let mut group = world.duplicate().unwrap();
        group.set_algorithm(Some(Algorithm::Ring));
        if is_warm {
            warm_up(&mut group, &stream);
        }
        if world.rank() != 1 {
            // Rank 0 gives up first, and in the ring it waits for rank 2.
            group.set_timeout(Duration::from_secs(2 + 9 * world.rank() as u64));
            let zeros = stream.on(stream.zeros::<u32>(100).unwrap());
            let error = group.run(Operation::all_reduce(zeros, Op::Sum)).unwrap_err();
            assert_error(&error, ErrorKind::Timeout, &["has not arrived"]);
            assert_eq!(error.ranks(), [1], "{error}");
        }
        world.barrier().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn dropping_a_matched_receive_loses_no_message_in_silence() {
    let Some((mut world, _)) = as_rank() else { return by_both_paths() };
    let (stream, mut side) = (stream(), world.duplicate().unwrap());
    let buffer = || stream.on(stream.upload(&[1u32; 100]).unwrap());
    if world.rank() == 0 {
        side.barrier().unwrap();
        world.run(Operation::send(buffer(), 1)).unwrap();
        side.barrier().unwrap();
    } else {
        drop(world.start(Operation::recv(buffer(), 0)));
        let request = world.start(Operation::recv(buffer(), 0));
        (0..2).for_each(|_| side.barrier().unwrap());
        drop(request);
    }
    assert_error(&world.barrier().unwrap_err(), ErrorKind::Aborted, &["a message was lost"]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn another_librarys_memory_and_stream_are_used_where_they_are() {
    let Some((mut world, _)) = as_rank() else { return by_both_paths() };
    let theirs = stream();
    let tensor = theirs.upload(&[1i32, 2, 3, 4, 5]).unwrap();
    // SAFETY: both outlive their wrappers.
    let (stream, middle) = unsafe {
        let middle = GpuBuffer::<i32>::from_raw_parts(theirs.gpu(), tensor.address() + 4, 3, ());
        (Stream::from_raw(theirs.gpu(), theirs.as_raw()), middle.unwrap())
    };
    world.run(Operation::all_reduce(stream.on(middle), Op::Sum)).unwrap();
    assert_eq!(theirs.download(&tensor).unwrap(), [1, 4, 6, 8, 5]);
    drop(world);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn ranks_that_differ_in_memory_or_count_are_told_so() {
    let Some((mut world, _)) = as_rank() else { return by_both_paths() };
    let (stream, rank) = (stream(), world.rank());
    let on_gpu = |len| stream.on(stream.zeros::<f32>(len).unwrap());
    let mut differ = |words: &[&str], call: &dyn Fn(&mut Group) -> Result<_>| {
        let mut group = world.duplicate().unwrap();
        let error = call(&mut group).and_then(|_| group.barrier()).unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, words);
    };
    differ(&["all_reduce(8 × f32, sum) in GPU memory"], &|group| match rank {
        0 => group.run(Operation::all_reduce(on_gpu(8), Op::Sum)),
        _ => group.run(Operation::all_reduce([0f32; 8], Op::Sum)),
    });
    differ(&["in GPU memory", "one kind of memory"], &|group| match rank {
        0 => group.run(Operation::send(on_gpu(8), 1)),
        _ => group.run(Operation::recv([0f32; 8], 0)),
    });
    differ(&["8 × f32", "9 × f32"], &|group| {
        group.run(Operation::all_reduce(on_gpu(8 + rank), Op::Sum))
    });
    differ(&["sent 8 elements", "a buffer for 7"], &|group| match rank {
        0 => group.run(Operation::send(on_gpu(8), 1)),
        _ => group.run(Operation::recv(on_gpu(7), 0)),
    });
    differ(&["sent 2 elements", "a buffer for 3"], &|group| {
        let mut counts = [2, 2];
        counts[0] += rank;
        let exchange = Operation::all_to_all(on_gpu(4 + rank)).input(on_gpu(4));
        group.run(exchange.counts(&counts).input_counts(&[2, 2]))
    });
    warm_up(&mut world, &stream);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn bad_input_is_named_and_leaves_the_gpu_usable() {
    let Some((mut world, _)) = as_rank() else { return start(1, 1, "").expect_success(0..1) };
    let stream = stream();
    let on_gpu = |len| stream.on(stream.zeros::<f32>(len).unwrap());
    warm_up(&mut world, &stream);
    let mut refuse = |words: &[&str], call: &dyn Fn(&mut Group) -> Result<_>| {
        let error = call(&mut world.duplicate().unwrap()).unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, words);
        warm_up(&mut world, &stream);
    };
    refuse(&["`output` has 4 elements", "needs 3"], &|group| {
        group.run(Operation::all_gather(on_gpu(4)).input(on_gpu(3)))
    });
    refuse(&["`input` is in the host's memory"], &|group| {
        group.run(Operation::all_gather(on_gpu(3)).input([0f32; 3]))
    });
    refuse(&["bit-and is not defined on f32"], &|group| {
        group.run(Operation::all_reduce(on_gpu(3), Op::BitAnd))
    });
    refuse(&["a user's function, which a GPU cannot run"], &|group| {
        group.run(Operation::all_reduce(on_gpu(3), Reduction::custom(f32::hypot)))
    });
    if let Ok(other) = Gpu::open(1).and_then(|gpu| gpu.stream()) {
        let elsewhere = other.zeros::<f32>(3).unwrap();
        refuse(&["`input` is on GPU 1, but the stream is on GPU 0"], &|group| {
            group.run(Operation::all_gather(on_gpu(3)).input(stream.on(&elsewhere)))
        });
        refuse(&["`output` is on GPU 0, but this rank uses GPU 1"], &|group| {
            group.run(Operation::all_gather(on_gpu(3)).input(other.on(&elsewhere)))
        });
    }
}

#[test]
#[ignore = "needs the stand-in's small GPU; run `cargo xtask cuda`"]
fn on_the_stand_in_a_rank_with_no_memory_for_the_rings_is_named_on_all() {
    let Some((mut world, _)) = as_rank() else {
        let program = |_| {
            let mut command = std::process::Command::new(std::env::current_exe().unwrap());
            command.env("STAND_IN_MIB", "64");
            command
        };
        return Job::start_with(2, "", |_| String::new(), program).expect_success(0..2);
    };
    let (stream, mut group) = (stream(), world.duplicate().unwrap());
    let hoard = stream.zeros::<u8>(world.rank() * (63 << 20)).unwrap();
    let error =
        group.run(Operation::all_reduce(stream.on(stream.zeros::<f32>(3).unwrap()), Op::Sum));
    assert_error(&error.unwrap_err(), ErrorKind::InvalidArgument, &["rank 1", "out of memory"]);
    drop(hoard);
    warm_up(&mut world, &stream);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_killed_rank_fails_the_call_and_the_survivors_carry_on() {
    let Some((mut world, _)) = as_rank() else {
        let mut job = start(3, 2, "");
        assert_eq!(job.line(1), "under way");
        job.signal(1, libc::SIGKILL);
        return job.expect_success([0, 2]);
    };
    let stream = stream();
    warm_up(&mut world, &stream);
    world.barrier().unwrap();
    let mut buffer = stream.zeros::<u32>(3 << 20).unwrap();
    if world.rank() == 1 {
        let _request = world.start(Operation::all_to_all(stream.on(buffer)));
        report("under way");
        return await_release();
    }
    let mut calls = (0..2).map(|_| world.run(Operation::all_to_all(stream.on(&mut buffer))));
    assert_blames(&calls.find_map(Result::err).unwrap(), ErrorKind::RankFailed, 1);
    let mut world = world.shrink().unwrap();
    let mut ones = stream.upload(&[1u32; 9]).unwrap();
    world.run(Operation::all_reduce(stream.on(&mut ones), Op::Sum)).unwrap();
    assert_eq!(stream.download(&ones).unwrap(), [2; 9]);
}
