//! Collectives and messages as work on the caller's stream, and in graphs.

#[path = "../../tests/common/mod.rs"]
mod common;
mod stand_in;

use std::time::{Duration, Instant};

use common::processes::{Job, as_rank, await_release, report};
use common::{assert_blames, assert_error};
use stand_in::Counters;
use tenon::{Algorithm, DevicePath, ErrorKind, Group, Op, Operation, Result, Source};
use tenon_gpu_kernels::{Gpu, GpuBuffer, Graph, Stream};

fn stream() -> Stream {
    Gpu::open(0).unwrap().stream().unwrap()
}

/// Starts ranks on nodes of `together` ranks each. Nodes are joined by `TENON_TRANSPORT`, or by TCP.
fn start(ranks: usize, together: usize) -> Job {
    let network = std::env::var("TENON_TRANSPORT").unwrap_or("tcp".into());
    Job::start(ranks, "", |rank| format!("transport=shm,{network} node=n{}", rank / together))
}

/// Runs two ranks on one node, and then on two.
fn on_one_node_and_two() {
    [2, 1].into_iter().for_each(|together| start(2, together).expect_success(0..2));
}

fn sum(world: &mut Group, stream: &Stream, buffer: &mut GpuBuffer<u32>) -> Result<()> {
    world.enqueue(Operation::all_reduce(stream.on(buffer), Op::Sum))
}

/// Waits for the stream, and returns what `buffer` holds if the group's calls have succeeded.
fn result(world: &Group, stream: &Stream, buffer: &GpuBuffer<u32>) -> Result<Vec<u32>> {
    let values = stream.download(buffer)?;
    world.check().map(|()| values)
}

fn capture(stream: &Stream, body: impl FnOnce() -> Result<()>) -> Graph {
    // SAFETY: every test keeps what it captures until it has synchronised for the last time.
    unsafe { stream.capture(body) }.unwrap().0
}

#[test]
#[ignore = "needs the stand-in's counters; run `cargo xtask cuda`"]
fn on_the_stand_in_a_warm_allreduce_is_one_launch_with_no_wait_and_no_message() {
    let Some((mut world, _)) = as_rank() else { return start(3, 3).expect_success(0..3) };
    let stream = stream();
    let (mut small, mut large) =
        (stream.zeros(1).unwrap(), stream.upload(&vec![1; 200_000]).unwrap());
    sum(&mut world, &stream, &mut small).unwrap();
    stream.synchronize().unwrap();
    world.barrier().unwrap();
    let traffic = |world: &Group| Vec::from_iter(world.traffic().iter().map(|it| it.bytes_sent));
    // The last bytes of the set-up may still be on their way out.
    std::thread::sleep(Duration::from_millis(100));
    let before = traffic(&world);
    for (buffer, algorithm) in
        [(&mut small, Algorithm::Direct), (&mut large, Algorithm::DirectSplit)]
    {
        let counted = Counters::during(|| sum(&mut world, &stream, buffer).unwrap());
        assert_eq!(counted, Counters { calls: counted.calls, launches: 1, ..Counters::default() });
        assert_eq!(world.last_algorithm(), Some(algorithm));
    }
    assert!(result(&world, &stream, &large).unwrap() == vec![3; 200_000]);
    assert_eq!(traffic(&world), before);
    // A rank that leaves sends frames, which the others would answer.
    sum(&mut world, &stream, &mut small).unwrap();
    std::thread::sleep(Duration::from_millis(300));
}

#[test]
#[ignore = "needs an AMD GPU or the stand-in; run `cargo xtask hip`"]
fn for_amd_a_call_behind_a_stream_that_is_being_captured_fails_the_group_and_says_why() {
    let Some((mut world, _)) = as_rank() else { return start(2, 2).expect_success(0..2) };
    let (first, second) = (stream(), stream());
    let mut buffer = first.upload(&[1]).unwrap();
    sum(&mut world, &first, &mut buffer).unwrap();
    first.synchronize().unwrap();
    if world.rank() == 0 {
        capture(&first, || {
            let error = sum(&mut world, &second, &mut buffer).unwrap_err();
            assert_error(&error, ErrorKind::InvalidArgument, &["now being captured"]);
            Ok(())
        });
    }
    assert_error(
        &world.barrier().unwrap_err(),
        ErrorKind::InvalidArgument,
        &["now being captured"],
    );
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_thousand_replays_agree_with_a_peer_that_runs_eagerly() {
    const REPLAYS: u32 = 1000;
    let Some((mut world, _)) = as_rank() else { return start(2, 2).expect_success(0..2) };
    let (stream, rank) = (stream(), world.rank() as u32);
    let (mut input, mut total) = (stream.zeros(33).unwrap(), stream.zeros(33).unwrap());
    let step = |world: &mut Group, input: &GpuBuffer<u32>, total: &mut GpuBuffer<u32>| {
        world.enqueue(Operation::all_reduce(stream.on(total), Op::Sum).input(stream.on(input)))
    };
    step(&mut world, &input, &mut total).unwrap();
    let graph = (rank == 0).then(|| capture(&stream, || step(&mut world, &input, &mut total)));
    for replay in 0..REPLAYS {
        let values: Vec<_> = (0..33).map(|index| (replay + index) << rank).collect();
        stream.write(&mut input, &values).unwrap();
        match &graph {
            Some(graph) => graph.launch(&stream).unwrap(),
            None => step(&mut world, &input, &mut total).unwrap(),
        }
        let due: Vec<_> = (0..33).map(|index| 3 * (replay + index)).collect();
        assert_eq!(result(&world, &stream, &total).unwrap(), due);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn stress_of_every_kernel_in_a_graph_beside_eager_and_blocking_peers() {
    let Some((mut world, _)) = as_rank() else {
        return [3, 2].into_iter().for_each(|together| start(3, together).expect_success(0..3));
    };
    let (stream, rank) = (stream(), world.rank());
    let (counts, len) = ([5, 0, 3000], 3005);
    let (mut all, mut passed) = (stream.zeros(len).unwrap(), stream.zeros(len).unwrap());
    let mut mine = stream.zeros::<u32>(counts[rank]).unwrap();
    // Rank 0 replays, rank 1 enqueues, and rank 2 blocks in its collectives.
    let step =
        |world: &mut Group, mine: &GpuBuffer<u32>, [all, passed]: [&mut GpuBuffer<u32>; 2]| {
            let gather =
                Operation::all_gather(stream.on(&mut *all)).input(stream.on(mine)).counts(&counts);
            if rank == 2 { world.run(gather).map(drop) } else { world.enqueue(gather) }?;
            let add = Operation::all_reduce(stream.on(&mut *all), Op::Sum);
            if rank == 2 { world.run(add).map(drop) } else { world.enqueue(add) }?;
            let (to, from) = ((rank + 1) % 3, (rank + 2) % 3);
            world.enqueue(Operation::send_recv(stream.on(&*all), to, stream.on(passed), from))
        };
    step(&mut world, &mine, [&mut all, &mut passed]).unwrap();
    let graph =
        (rank == 0).then(|| capture(&stream, || step(&mut world, &mine, [&mut all, &mut passed])));
    for round in 1..=12 {
        stream.write(&mut mine, &vec![round + rank as u32; counts[rank]]).unwrap();
        match &graph {
            Some(graph) => graph.launch(&stream).unwrap(),
            None => step(&mut world, &mine, [&mut all, &mut passed]).unwrap(),
        }
        let due = [vec![3 * round; 5], vec![3 * (round + 2); 3000]].concat();
        assert!(
            result(&world, &stream, &passed).unwrap() == due,
            "a wrong result in round {round}"
        );
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn stress_of_a_sender_that_runs_ahead_overwrites_nothing() {
    let Some((mut world, _)) = as_rank() else { return on_one_node_and_two() };
    let stream = stream();
    let mut buffers: Vec<_> =
        (0..8).map(|nth| stream.upload(&[nth * (1 - world.rank() as u32); 99]).unwrap()).collect();
    for (nth, buffer) in buffers.iter_mut().enumerate() {
        if world.rank() == 0 {
            world.enqueue(Operation::send(stream.on(&*buffer), 1).tag(nth as u32)).unwrap();
        } else {
            std::thread::sleep(Duration::from_millis(30));
            world.enqueue(Operation::recv(stream.on(buffer), 0).tag(nth as u32)).unwrap();
        }
    }
    for (nth, buffer) in (0..).zip(&buffers) {
        assert_eq!(result(&world, &stream, buffer).unwrap(), [nth; 99]);
    }
    let peer = 1 - world.rank();
    let path = match world.transport(peer).unwrap() {
        "shm" => DevicePath::Ipc,
        "tcp" => DevicePath::Staged,
        _ => DevicePath::GpuDirect,
    };
    // A real GPU's card may be unable to register its memory.
    assert!(world.device_path(peer) == Some(path) || !stand_in::is_loaded());
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn stress_of_requests_holds_up_no_stream_and_no_free() {
    let Some((mut world, _)) = as_rank() else { return on_one_node_and_two() };
    let (stream, rank, mut other) = (stream(), world.rank(), world.duplicate().unwrap());
    let ones = || stream.on(stream.upload(&[1u32; 50]).unwrap());
    // The first round is cold. In both, rank 1 starts nothing until rank 0 has done all this.
    for _ in 0..2 {
        if rank == 1 {
            world.recv(&mut [0u8], 0, 9).unwrap();
        }
        let [first, second] =
            if rank == 0 { [&mut world, &mut other] } else { [&mut other, &mut world] };
        let mut sums =
            [first, second].map(|group| group.start(Operation::all_reduce(ones(), Op::Sum)));
        let mut receive = world.start(Operation::recv(ones(), 1 - rank));
        let mut send = world.start(Operation::send(ones(), 1 - rank));
        stream.synchronize().unwrap();
        drop(stream.zeros::<u8>(1).unwrap());
        if rank == 0 {
            world.send(&[0u8], 1, 9).unwrap();
        }
        for request in &mut sums {
            assert_eq!(stream.download(&request.wait().unwrap().into_inner()).unwrap(), [2; 50]);
        }
        send.wait().and(receive.wait()).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn calls_keep_their_order_across_streams_and_forms() {
    let Some((mut world, _)) = as_rank() else { return start(2, 2).expect_success(0..2) };
    let (gpu, own) = (Gpu::open(0).unwrap(), stream());
    let streams = [own.clone(), gpu.default_stream(), gpu.per_thread_stream(), stream()];
    let mut buffers: Vec<_> = (0..12).map(|nth| own.upload(&[nth; 70]).unwrap()).collect();
    let mut started =
        world.start(Operation::all_reduce(own.on(own.upload(&[50u32; 70]).unwrap()), Op::Sum));
    if world.rank() == 1 {
        sum(&mut world, &own, &mut buffers[0]).unwrap();
        // Rank 0 has all its calls queued before any can end.
        std::thread::sleep(Duration::from_millis(200));
    }
    for (buffer, stream) in buffers.iter_mut().zip(streams.iter().cycle()).skip(world.rank()) {
        sum(&mut world, stream, buffer).unwrap();
    }
    let mut last = own.upload(&[60u32; 70]).unwrap();
    world.run(Operation::all_reduce(own.on(&mut last), Op::Sum)).unwrap();
    buffers.extend([started.wait().unwrap().into_inner(), last]);
    for (value, buffer) in (0..12).chain([50, 60]).zip(&buffers) {
        assert_eq!(result(&world, &own, buffer).unwrap(), [2 * value; 70]);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_cold_call_in_a_capture_is_named_and_spoils_nothing() {
    let Some((mut world, _)) = as_rank() else { return start(2, 2).expect_success(0..2) };
    let (stream, peer) = (stream(), 1 - world.rank());
    let mut buffer = stream.upload(&[1u32; 4]).unwrap();
    let refused = |result: Result<()>, words: &[&str]| {
        assert_error(&result.unwrap_err(), ErrorKind::InvalidArgument, words);
    };
    capture(&stream, || {
        refused(sum(&mut world, &stream, &mut buffer), &["first collective", "before the capture"]);
        Ok(())
    });
    sum(&mut world, &stream, &mut buffer).unwrap();
    let graph = capture(&stream, || {
        let broadcast = world.enqueue(Operation::broadcast(stream.on(&mut buffer), 0));
        refused(broadcast, &["first such broadcast", "before the capture"]);
        refused(world.enqueue(Operation::send(stream.on(&buffer), peer)), &["first message"]);
        let blocking = world.run(Operation::all_reduce(stream.on(&mut buffer), Op::Sum));
        refused(blocking.map(drop), &["use `enqueue`"]);
        sum(&mut world, &stream, &mut buffer)
    });
    graph.launch(&stream).unwrap();
    assert_eq!(result(&world, &stream, &buffer).unwrap(), [4; 4]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn what_cannot_be_enqueued_is_named() {
    let Some((mut world, _)) = as_rank() else { return start(1, 1).expect_success(0..1) };
    let (one, other) = (stream(), stream());
    let on = |stream: &Stream| stream.on(stream.zeros::<f32>(3).unwrap());
    let mut refuse = |words: &[&str], call: &dyn Fn(&mut Group) -> Result<()>| {
        let error = call(&mut world.duplicate().unwrap()).unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, words);
    };
    refuse(&["`stream.on(buffer)`"], &|it| it.enqueue(Operation::all_reduce([0f32], Op::Sum)));
    refuse(&["name its sender"], &|it| it.enqueue(Operation::recv(on(&one), Source::Any)));
    refuse(&["two streams"], &|it| it.enqueue(Operation::all_gather(on(&one)).input(on(&other))));
    if let Ok(elsewhere) = Gpu::open(1).and_then(|gpu| gpu.stream()?.zeros::<f32>(3)) {
        refuse(&["`input` is on GPU 1, but the stream is on GPU 0"], &|it| {
            it.enqueue(Operation::all_gather(on(&one)).input(one.on(&elsewhere)))
        });
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn enqueued_calls_that_differ_show_at_the_next_check() {
    let Some((mut world, _)) = as_rank() else { return on_one_node_and_two() };
    let (stream, rank) = (stream(), world.rank());
    let on = |len| stream.on(stream.zeros::<f32>(len).unwrap());
    let mut differ = |words: &[&str], call: &dyn Fn(&mut Group) -> Result<()>| {
        let mut group = world.duplicate().unwrap();
        // A rank whose own kernel saw nothing wrong hears of it from the other.
        let error =
            call(&mut group).and_then(|()| stream.synchronize()).and_then(|()| group.check());
        assert_error(
            &error.and_then(|()| group.barrier()).unwrap_err(),
            ErrorKind::Mismatch,
            words,
        );
    };
    differ(&["GPU collective #1", "8 × f32", "900000 × f32"], &|group| {
        group.enqueue(Operation::all_reduce(on([8, 900_000][rank]), Op::Sum))
    });
    // Each rank only sends, or only receives, so no data would show it.
    for roots in [[0, 1], [1, 0]] {
        differ(&["root 0", "root 1"], &|group| {
            group.enqueue(Operation::broadcast(on(8), roots[rank]))
        });
    }
    differ(&["tag 3", "tag 4"], &|group| match rank {
        0 => group.enqueue(Operation::send(on(8), 1).tag(3)),
        _ => group.enqueue(Operation::recv(on(8), 0).tag(4)),
    });
    differ(&["sent 8 elements", "a buffer for 9"], &|group| match rank {
        0 => group.enqueue(Operation::send(on(8), 1)),
        _ => group.enqueue(Operation::recv(on(9), 0)),
    });
    differ(&["all_reduce(8 × f32, sum) in GPU memory"], &|group| {
        group.enqueue(Operation::all_reduce(on(8), Op::Sum))?;
        match rank {
            0 => group.enqueue(Operation::all_reduce(on(8), Op::Sum)),
            _ => group.all_reduce(&mut [0f32; 8], Op::Sum),
        }
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_peer_that_never_calls_or_has_dropped_the_group_is_named() {
    let Some((mut world, _)) = as_rank() else { return on_one_node_and_two() };
    let (stream, rank) = (stream(), world.rank());
    let mut buffer = stream.zeros(4).unwrap();
    for (drops, blocks) in [(false, false), (false, true), (true, false)] {
        let mut group = world.duplicate().unwrap();
        sum(&mut group, &stream, &mut buffer).and_then(|()| stream.synchronize()).unwrap();
        if rank == 1 {
            let _kept = (!drops).then_some(group);
            world.barrier().unwrap();
            continue;
        }
        group.set_timeout(Duration::from_millis(if drops { 30_000 } else { 500 }));
        let call = Operation::all_reduce(stream.on(&mut buffer), Op::Sum);
        let called = if blocks { group.run(call).map(drop) } else { group.enqueue(call) };
        let error = called.and_then(|()| result(&group, &stream, &buffer)).unwrap_err();
        if drops {
            assert_error(&error, ErrorKind::Mismatch, &["GPU collective #2", "dropped the group"]);
        } else {
            assert_blames(&error, ErrorKind::Timeout, 1);
        }
        world.barrier().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn closing_reports_an_enqueued_call_that_failed_and_finishes_a_dropped_request() {
    let Some((mut world, _)) = as_rank() else { return on_one_node_and_two() };
    let (stream, mut group) = (stream(), world.duplicate().unwrap());
    let mut buffer = stream.upload(&[1; 4]).unwrap();
    sum(&mut group, &stream, &mut buffer).unwrap();
    if world.rank() == 0 {
        group.set_timeout(Duration::from_millis(500));
        sum(&mut group, &stream, &mut buffer).unwrap();
        assert_blames(&group.close().unwrap_err(), ErrorKind::Timeout, 1);
        world.barrier().unwrap();
        drop(world.start(Operation::all_reduce(stream.on(buffer), Op::Sum)));
        return world.close().unwrap();
    }
    world.barrier().unwrap();
    std::thread::sleep(Duration::from_millis(200));
    world.run(Operation::all_reduce(stream.on(&mut buffer), Op::Sum)).unwrap();
    assert_eq!(stream.download(&buffer).unwrap(), [4; 4]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn closing_reports_a_dropped_request_that_began_on_a_failed_group() {
    let Some((mut world, _)) = as_rank() else { return start(1, 1).expect_success(0..1) };
    let stream = stream();
    let buffer = || stream.on(stream.upload(&[1u32; 4]).unwrap());
    for call in ["all_reduce", "send", "send_recv", "recv", "awaited all_reduce"] {
        let mut group = world.duplicate().unwrap();
        // The bad argument fails the group, and the request that could tell of it is never asked.
        let _unasked = group.start(Operation::send(vec![0u8], 9));
        match call {
            "all_reduce" => drop(group.start(Operation::all_reduce(buffer(), Op::Sum))),
            "send" => drop(group.start(Operation::send(buffer(), 0))),
            "send_recv" => drop(group.start(Operation::send_recv(buffer(), 0, buffer(), 0))),
            "recv" => drop(group.start(Operation::recv(buffer(), 0))),
            _ => assert!(group.start(Operation::all_reduce(buffer(), Op::Sum)).wait().is_err()),
        }
        let is_lost = !matches!(call, "recv" | "awaited all_reduce");
        assert_eq!(group.close().is_err(), is_lost, "{call}");
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn two_graphs_of_one_group_at_once_are_an_error_and_not_a_wrong_result() {
    let Some((mut world, _)) = as_rank() else { return start(2, 2).expect_success(0..2) };
    let (streams, mut group) = ([stream(), stream()], world.duplicate().unwrap());
    let mut buffer = streams[0].zeros(4).unwrap();
    sum(&mut group, &streams[0], &mut buffer).and_then(|()| streams[0].synchronize()).unwrap();
    if world.rank() == 0 {
        let graphs = streams.each_ref().map(|it| capture(it, || sum(&mut group, it, &mut buffer)));
        graphs.iter().zip(&streams).for_each(|(graph, stream)| graph.launch(stream).unwrap());
        streams.iter().for_each(|stream| stream.synchronize().unwrap());
        assert_error(&group.check().unwrap_err(), ErrorKind::InvalidArgument, &["ran at once"]);
    }
    world.barrier().unwrap();
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_graph_may_follow_a_request_that_is_complete_but_cannot_overtake_one() {
    let Some((mut world, _)) = as_rank() else { return start(2, 2).expect_success(0..2) };
    let (stream, mut group) = (stream(), world.duplicate().unwrap());
    let [mut buffer, first, second] = [(); 3].map(|()| stream.upload(&[1; 4]).unwrap());
    sum(&mut group, &stream, &mut buffer).unwrap();
    let graph = capture(&stream, || sum(&mut group, &stream, &mut buffer));
    let _first = group.start(Operation::all_reduce(stream.on(first), Op::Sum)).wait().unwrap();
    graph.launch(&stream).unwrap();
    assert_eq!(result(&group, &stream, &buffer).unwrap(), [4; 4]);

    let (held, mut gate) = (self::stream(), world.duplicate().unwrap());
    let [mut token, input] = [(); 2].map(|()| held.upload(&[1; 4]).unwrap());
    sum(&mut gate, &held, &mut token).and_then(|()| held.synchronize()).unwrap();
    world.barrier().unwrap();
    if world.rank() == 0 {
        // The request's input is behind a call that rank 1 makes last, so the request cannot begin.
        sum(&mut gate, &held, &mut token).unwrap();
        let call = Operation::all_reduce(stream.on(second), Op::Sum).input(held.on(input));
        let _request = group.start(call);
        graph.launch(&stream).unwrap();
        let error = result(&group, &stream, &buffer).unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, &["wait for the group's requests"]);
    } else {
        graph.launch(&stream).unwrap();
        assert!(result(&group, &stream, &buffer).is_err());
        sum(&mut gate, &held, &mut token).unwrap();
    }
    held.synchronize().unwrap();
    world.barrier().unwrap();
    assert!(group.barrier().unwrap_err().to_string().contains("wait for the group's requests"));
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_peer_that_dies_during_a_replay_is_named() {
    let Some((mut world, _)) = as_rank() else {
        for together in [2, 1] {
            let mut job = start(2, together);
            (0..2).for_each(|rank| drop(job.line(rank)));
            job.signal(1, libc::SIGKILL);
            job.expect_success([0]);
        }
        return;
    };
    let stream = stream();
    let mut buffer = stream.zeros(4).unwrap();
    sum(&mut world, &stream, &mut buffer).and_then(|()| stream.synchronize()).unwrap();
    if world.rank() == 1 {
        report("idle");
        return await_release();
    }
    let graph = capture(&stream, || sum(&mut world, &stream, &mut buffer));
    (0..3).for_each(|_| graph.launch(&stream).unwrap());
    report("replaying");
    let began = Instant::now();
    assert_blames(&result(&world, &stream, &buffer).unwrap_err(), ErrorKind::RankFailed, 1);
    assert!(began.elapsed() < world.timeout() / 2, "only the deadline ended it");
    assert_blames(&sum(&mut world, &stream, &mut buffer).unwrap_err(), ErrorKind::RankFailed, 1);
}

#[test]
#[ignore = "needs the stand-in's two GPUs; run `cargo xtask cuda`"]
fn on_the_stand_in_threads_enqueue_on_a_gpu_each_and_are_refused_on_one() {
    let rank = |mut world: Group| {
        let stream = Gpu::open(world.rank()).unwrap().stream().unwrap();
        let mut buffer = stream.upload(&[1; 4]).unwrap();
        for _ in 0..3 {
            // This free would wait for the other rank's kernel, which waits for this rank.
            std::thread::sleep(Duration::from_millis(50 * world.rank() as u64));
            drop(stream.zeros::<u8>(1).unwrap());
            sum(&mut world, &stream, &mut buffer).unwrap();
        }
        assert_eq!(result(&world, &stream, &buffer).unwrap(), [8; 4]);

        let (shared, mut group) = (self::stream(), world.duplicate().unwrap());
        let error = sum(&mut group, &shared, &mut shared.zeros(1).unwrap()).unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, &["threads on one GPU"]);
    };
    common::world_of(2, |_| "timeout=30s".into(), rank);
}
