//! What an exchange allocates, launches and waits for.

use tenon::ep::{Encoding, Exchange, Mode, Rows};
use tenon::{E4m3, Group, bf16};
use tenon_gpu_kernels::Stream;

use crate::common::experts::{Case, MODES};
use crate::layer::Layer;
use crate::stand_in::{Counters, largest_grid};
use crate::twins::compare_on;
use crate::{alone, in_jobs, on_nodes, upload};

#[test]
#[ignore = "needs the stand-in's exact count of memory; run `cargo xtask cuda`"]
fn on_the_stand_in_the_footprint_bounds_the_device_memory_of_an_exchange() {
    on_nodes(&[0, 0], |world, gpu| {
        let used = || gpu.memory().map(|(free, total)| total - free).unwrap();
        let stream = gpu.stream().unwrap();
        // All tokens go to rank 0. The first call brings few, so that the second has rows grow.
        let case = Case { tokens: vec![6], route: |_, id| id % 6, ..Case::default() };
        let inputs = [Case { tokens: vec![5], ..case.clone() }, case.clone()]
            .map(|case| upload(&stream, &case.input::<bf16>(world.rank())));
        // A dropped channel's memory is freed when its peers let go, which would spoil a count.
        let _exchanges = MODES.map(|mode| {
            let said = case.settings(mode).footprint_in::<bf16, Stream>(world).unwrap();
            let before = used();
            let mut exchange = Exchange::on(world, case.settings(mode), &stream).unwrap();
            let mut rows = Rows::<bf16, _>::new();
            let handles = inputs.each_ref().map(|(tokens, ids, weights)| {
                exchange.dispatch(tokens, ids, weights, &mut rows).unwrap()
            });
            exchange.dispatch_again(&handles[1], &inputs[1].0, &mut rows).unwrap();
            exchange.synchronize().unwrap();

            let with_rows = used();
            drop(rows);
            let (rows, rest) = (with_rows - used(), used() - before);
            assert!(rows <= said.rows_bytes && (world.rank() > 0 || rows == said.rows_bytes));
            let most = said.window_bytes + said.scratch_bytes + 2 * said.handle_bytes;
            // Only the padding of an RMA channel's memory is an estimate.
            assert!(rest <= most && most - rest < 128 << 10, "{mode}: {rest} for {said:?}");
            exchange
        });
        world.barrier().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn warm_low_latency_calls_return_before_the_peer_has_begun_and_keep_their_memory() {
    on_nodes(&[0, 0], |world, gpu| {
        let mut layer = Layer::new(world, gpu, Mode::LowLatency);
        layer.run().unwrap();
        let (due, rows) =
            (layer.stream.download(&layer.output).unwrap(), layer.rows.values().address());
        let settings = Layer::case().settings(Mode::LowLatency);
        let footprint = settings.footprint_in::<f32, Stream>(world).unwrap();
        assert_eq!([layer.rows.len(), footprint.max_rows], [2 * 6 * 3; 2]);
        layer.stream.write(&mut layer.output, &[0.0; 6 * 40]).unwrap();
        // Rank 0 could not reach its barrier if a call waited, or allocated, which waits too.
        if world.rank() == 1 {
            world.barrier().unwrap();
        }
        for _ in 0..3 {
            let handle = layer.dispatch().unwrap();
            layer.combine(&handle).unwrap();
        }
        if world.rank() == 0 {
            world.barrier().unwrap();
        }
        layer.exchange.synchronize().unwrap();
        assert_eq!(
            (layer.stream.download(&layer.output).unwrap(), layer.rows.values().address()),
            (due, rows)
        );
    });
}

#[test]
#[ignore = "needs the stand-in's exact count of memory; run `cargo xtask cuda`"]
fn on_the_stand_in_first_halves_of_throughput_mode_wait_for_no_peer_and_keep_to_the_footprint() {
    on_nodes(&[0, 0], |world, gpu| {
        let used = || gpu.memory().map(|(free, total)| total - free).unwrap();
        let mut layer = Layer::new(world, gpu, Mode::Throughput);
        layer.run().unwrap();
        let (due, before) = (layer.stream.download(&layer.output).unwrap(), used());
        layer.stream.write(&mut layer.output, &vec![0.0; due.len()]).unwrap();
        // Rank 1 starts each whole call only when rank 0's first half has returned.
        if world.rank() == 0 {
            let Layer { exchange, tokens, ids, weights, rows, output, .. } = &mut layer;
            let sent = exchange.send_dispatch(tokens, ids, weights).unwrap();
            let handle = world.barrier().and_then(|()| sent.receive(rows)).unwrap();
            let sent = exchange.send_combine(&handle, rows.values()).unwrap();
            world.barrier().and_then(|()| sent.receive(output)).unwrap();
        } else {
            let handle = world.barrier().and_then(|()| layer.dispatch()).unwrap();
            world.barrier().and_then(|()| layer.combine(&handle)).unwrap();
        }
        layer.exchange.synchronize().unwrap();
        assert_eq!(layer.stream.download(&layer.output).unwrap(), due);
        let said = Layer::case().settings(Mode::Throughput).footprint_in::<f32, Stream>(world);
        assert!(used() - before <= said.unwrap().halves_bytes);
        world.barrier().unwrap();
    });
}

/// Asserts that `call` makes so many `launches`, and nothing else that takes the GPU's time.
#[track_caller]
fn assert_launches<R>(launches: u64, call: impl FnOnce() -> R) -> R {
    let before = Counters::of_thread();
    let result = call();
    let made = Counters::of_thread() - before;
    assert_eq!(made, Counters { calls: made.calls, launches, ..Counters::default() });
    result
}

fn count_launches<R: Encoding<bf16>>(world: &mut Group, stream: &Stream) {
    let case = Case { alignment: 4, ..Case::default() };
    let (tokens, ids, weights) = upload(stream, &case.input::<bf16>(world.rank()));
    let mut exchange = Exchange::on(world, case.settings(Mode::LowLatency), stream).unwrap();
    let mut rows = Rows::<R, _>::new();
    let earlier = exchange.dispatch(&tokens, &ids, &weights, &mut rows).unwrap();
    exchange.dispatch_again(&earlier, &tokens, &mut rows).unwrap();
    let results = stream.zeros(rows.len() * case.hidden).unwrap();
    let mut output = stream.zeros(tokens.len()).unwrap();

    let whole = world.size().min(2) as u64;
    let handle = assert_launches(whole, || exchange.dispatch(&tokens, &ids, &weights, &mut rows));
    let handle = handle.unwrap();
    assert_launches(whole, || exchange.combine(&handle, &results, &mut output)).unwrap();
    assert_launches(0, || drop(handle));
    assert_launches(whole, || exchange.dispatch_again(&earlier, &tokens, &mut rows)).unwrap();

    let sent = assert_launches(1, || exchange.send_dispatch(&tokens, &ids, &weights)).unwrap();
    let handle = assert_launches(1, || sent.receive(&mut rows)).unwrap();
    let sent = assert_launches(1, || exchange.send_combine(&handle, &results)).unwrap();
    assert_launches(1, || sent.receive(&mut output)).unwrap();
    assert_launches(0, || exchange.set_stream(&stream.gpu().per_thread_stream())).unwrap();
    exchange.synchronize().unwrap();
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_a_warm_low_latency_call_is_two_launches_and_nothing_else() {
    in_jobs(&[0, 0], &[true, false], |world, gpu, _| {
        for group in [&mut alone(world), world] {
            count_launches::<bf16>(group, &gpu.stream().unwrap());
            count_launches::<E4m3>(group, &gpu.stream().unwrap());
        }
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_the_layers_of_a_graph_share_the_memory_of_one_handle() {
    on_nodes(&[0], |world, gpu| {
        let mut layer = Layer::warm(world, gpu);
        let allocations = [(); 2].map(|()| {
            let layers = |layer: &mut Layer| (0..5).try_for_each(|_| layer.forward());
            Counters::on_this_thread(|| drop(layer.capture(layers))).allocations
        });
        // The first graph has taken the memory of the warm-up's handle.
        assert_eq!(allocations, [0, 1]);
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_no_kernel_has_more_blocks_than_the_cap_on_multiprocessors() {
    on_nodes(&[0, 0, 0, 0], |world, gpu| {
        let case = Case { top_k: 9, tokens: vec![130, 2], alignment: 32, ..Case::default() };
        let stream = gpu.stream().unwrap().limited_to(2).unwrap();
        for mode in MODES {
            assert_eq!(largest_grid(|| compare_on::<bf16>(world, &stream, &case, &[mode])), 2);
        }
    });
}
