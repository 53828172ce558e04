//! Low-latency calls in CUDA graphs.

use tenon::ep::{Exchange, Mode, Rows};
use tenon::{ErrorKind, Result};
use tenon_gpu_kernels::Gpu;

use crate::common::assert_error;
use crate::common::processes::{Job, as_rank, await_release, report};
use crate::layer::{Layer, Reference};
use crate::on_nodes;

/// Rank 0 replays two graphs, with an eager call now and then. Rank 1 makes only eager calls.
fn replay_against_an_eager_peer(rounds: u64) {
    on_nodes(&[0, 0], |world, gpu| {
        let (mut layer, mut due) =
            (Layer::warm(world, gpu), Reference::new(world, Mode::LowLatency));
        let graphs = (world.rank() == 0)
            .then(|| [layer.capture(Layer::forward).0, layer.capture(Layer::forward_in_halves).0]);
        layer.exchange.reset_load();
        for seed in 0..rounds {
            layer.set_input(seed);
            match &graphs {
                Some(graphs) if seed % 11 != 10 => {
                    graphs[seed as usize / 3 % 2].launch(&layer.stream)
                }
                _ => layer.forward(),
            }
            .unwrap();
            assert_eq!(layer.output(), due.output(seed), "in round {seed}");
        }
        assert_eq!(layer.stream.download(layer.exchange.load()).unwrap(), due.exchange.load());
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_thousand_replays_with_new_inputs_agree_with_an_eager_peer() {
    replay_against_an_eager_peer(1100);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_few_replays_agree_with_an_eager_peer() {
    replay_against_an_eager_peer(12);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_captured_handle_stands_for_the_dispatch_of_the_latest_replay() {
    on_nodes(&[0, 0], |world, gpu| {
        let (mut layer, mut due) =
            (Layer::warm(world, gpu), Reference::new(world, Mode::LowLatency));
        let error = if world.rank() == 0 {
            let (graph, handle) = layer.capture(Layer::dispatch);
            for seed in 1..4 {
                layer.set_input(seed);
                graph.launch(&layer.stream).unwrap();
                layer.exchange.dispatch_again(&handle, &layer.tokens, &mut layer.rows).unwrap();
                layer.combine(&handle).unwrap();
                assert_eq!(layer.output(), due.output(seed));
            }
            graph.launch(&layer.stream).and_then(|()| layer.combine(&handle))
        } else {
            let handles = Vec::from_iter((1..4).map(|seed| {
                layer.set_input(seed);
                let handle = layer.dispatch().unwrap();
                layer.exchange.dispatch_again(&handle, &layer.tokens, &mut layer.rows).unwrap();
                layer.combine(&handle).unwrap();
                layer.exchange.synchronize().unwrap();
                due.output(seed);
                handle
            }));
            layer.dispatch().and_then(|_| layer.combine(&handles[2]))
        };
        let error = error.and_then(|()| layer.exchange.synchronize()).unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, &["dispatch #4", "dispatch #5"]);
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_graph_keeps_the_memory_of_the_handles_and_rows_that_were_dropped() {
    on_nodes(&[0], |world, gpu| {
        let (mut layer, mut due) =
            (Layer::warm(world, gpu), Reference::new(world, Mode::LowLatency));
        let (graph, ()) = layer.capture(Layer::forward);
        layer.rows = Rows::new();

        // The replay comes between an eager dispatch and its combine, and must disturb neither.
        layer.set_input(1);
        let handle = layer.dispatch().unwrap();
        layer.set_input(2);
        graph.launch(&layer.stream).unwrap();
        assert_eq!(layer.output(), due.output(2));
        layer.combine(&handle).unwrap();
        assert_eq!(layer.output(), due.output(1));

        // This graph reads a handle from before its capture, and then has a dispatch of its own.
        let (mut rows, mut unused) = (Rows::<f32, _>::new(), layer.stream.zeros(6 * 40).unwrap());
        layer.exchange.dispatch_again(&handle, &layer.tokens, &mut rows).unwrap();
        let (graph, ()) = layer.capture(|layer| {
            layer.combine(&handle)?;
            drop(handle);
            let own =
                layer.exchange.dispatch(&layer.tokens, &layer.ids, &layer.weights, &mut rows)?;
            layer.exchange.combine(&own, rows.values(), &mut unused)
        });
        for _ in 0..2 {
            graph.launch(&layer.stream).unwrap();
            assert_eq!(layer.output(), due.output(1));
        }
    });
}

#[track_caller]
fn assert_refused<R>(outcome: Result<R>, words: &[&str]) {
    let error = outcome.map(drop).unwrap_err();
    assert_error(&error, ErrorKind::InvalidArgument, &[&["cannot be captured"], words].concat());
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_call_that_cannot_be_captured_says_why_and_spoils_nothing() {
    on_nodes(&[0, 0], |world, gpu| {
        let (mut layer, mut due) =
            (Layer::warm(world, gpu), Reference::new(world, Mode::LowLatency));
        let mut cold = Layer::on(world, layer.stream.clone(), Mode::LowLatency);
        let mut slow = Layer::on(world, layer.stream.clone(), Mode::Throughput);
        let handle = slow.dispatch().unwrap();
        slow.exchange.synchronize().unwrap();
        layer.set_input(1);

        if world.rank() == 0 {
            let (graph, ()) = layer.capture(|layer| {
                let settings = Layer::case().settings(Mode::LowLatency);
                let made = Exchange::<f32, _>::on(world, settings, &layer.stream);
                assert_refused(made, &["making an exchange"]);
                assert_refused(cold.dispatch(), &["first dispatch", "once before the capture"]);
                assert_refused(cold.forward_in_halves(), &["send_dispatch", "first dispatch"]);
                assert_refused(slow.dispatch(), &["throughput mode", "low-latency"]);
                assert_refused(slow.combine(&handle), &["combine", "throughput mode"]);
                assert_refused(layer.exchange.synchronize(), &["`synchronize`"]);

                let Layer { exchange, tokens, ids, weights, .. } = &mut *layer;
                let mut rows = Rows::<f32, _>::new();
                assert_refused(exchange.dispatch(tokens, ids, weights, &mut rows), &["`Rows`"]);
                // Its first half is in the graph, so the peer makes this dispatch too.
                let sent = exchange.send_dispatch(tokens, ids, weights)?;
                assert_refused(sent.receive(&mut rows), &["`Rows`"]);
                layer.forward()
            });
            graph.launch(&layer.stream).unwrap();
        } else {
            layer.dispatch().and_then(|_| layer.forward()).unwrap();
        }
        assert_eq!(layer.output(), due.output(1));
        cold.run().unwrap();
        slow.combine(&handle).and_then(|()| slow.run()).unwrap();
        assert_eq!(cold.output(), due.output(0));
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_peer_that_dies_during_a_replay_is_named() {
    let Some((mut world, _)) = as_rank() else {
        let mut job = Job::start(2, "", |_| String::new());
        (0..2).for_each(|rank| drop(job.line(rank)));
        job.signal(1, libc::SIGKILL);
        return job.expect_success([0]);
    };
    let mut layer = Layer::warm(&mut world, &Gpu::open(0).unwrap());
    let (graph, ()) = layer.capture(Layer::forward);
    graph.launch(&layer.stream).unwrap();
    layer.exchange.synchronize().unwrap();
    world.barrier().unwrap();
    if world.rank() == 1 {
        layer.dispatch().and_then(|_| layer.exchange.synchronize()).unwrap();
        report("between a dispatch and its combine");
        await_release();
    }
    (0..3).for_each(|_| graph.launch(&layer.stream).unwrap());
    report("replaying");
    layer.stream.synchronize().unwrap();
    assert_error(&layer.exchange.check().unwrap_err(), ErrorKind::RankFailed, &["rank 1"]);
    graph.launch(&layer.stream).unwrap();
    assert_error(&layer.exchange.synchronize().unwrap_err(), ErrorKind::RankFailed, &["rank 1"]);
}
