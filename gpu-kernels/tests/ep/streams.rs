//! Calls on default streams, on several streams, in borrowed memory, and far ahead of the GPU.

use std::sync::{Arc, Mutex};

use tenon::ep::Mode;
use tenon_gpu_kernels::GpuBuffer;
use tenon_gpu_kernels::ep::{RowsArray, borrowed_rows};

use crate::common::experts::MODES;
use crate::layer::{Layer, Reference};
use crate::{in_jobs, on_nodes, upload};

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn the_default_streams_give_the_hosts_bytes() {
    on_nodes(&[0, 0], |world, gpu| {
        for mode in MODES {
            let due = Reference::new(world, mode).output(0);
            for stream in [gpu.default_stream(), gpu.per_thread_stream()] {
                let mut layer = Layer::on(world, stream, mode);
                layer.forward().unwrap();
                assert_eq!(layer.output(), due);
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn calls_stay_in_order_when_the_stream_changes() {
    on_nodes(&[0, 0], |world, gpu| {
        let (mut layer, mut due) =
            (Layer::warm(world, gpu), Reference::new(world, Mode::LowLatency));
        let other = gpu.stream().unwrap().limited_to(1).unwrap();
        layer.set_input(1);
        // Rank 0's dispatch cannot end before its combine has been queued on the other stream.
        if world.rank() == 1 {
            world.barrier().unwrap();
        }
        let handle = layer.dispatch().unwrap();
        layer.exchange.set_stream(&other).unwrap();
        layer.combine(&handle).unwrap();
        if world.rank() == 0 {
            world.barrier().unwrap();
        }
        assert_eq!(layer.output(), due.output(1));

        // As PyTorch does, capture on a stream that the exchange has not seen.
        layer.stream = gpu.stream().unwrap();
        let (graph, ()) = layer.capture(|layer| {
            layer.exchange.set_stream(&layer.stream)?;
            layer.forward()
        });
        layer.set_input(2);
        graph.launch(&layer.stream).unwrap();
        assert_eq!(layer.output(), due.output(2));
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn dispatch_fills_rows_that_another_allocator_owns() {
    on_nodes(&[0, 0], |world, gpu| {
        for mode in MODES {
            let (mut layer, mut due) = (Layer::new(world, gpu, mode), Reference::new(world, mode));
            let arrays = Arc::new(Mutex::new(Vec::<(RowsArray, GpuBuffer<f32>)>::new()));
            let (stream, owner) = (layer.stream.clone(), arrays.clone());
            let allocate = move |which, len| {
                let array = stream.zeros(len)?;
                let address = array.address();
                owner.lock().unwrap().push((which, array));
                Ok(address)
            };
            // SAFETY: every array's elements have four bytes, and `arrays` outlives the work.
            layer.rows = unsafe { borrowed_rows(allocate) };
            layer.forward().unwrap();
            assert_eq!(layer.output(), due.output(0));

            let arrays = arrays.lock().unwrap();
            let (which, values) = &arrays[0];
            assert_eq!((arrays.len(), *which), (5, RowsArray::Values));
            let filled = layer.rows.values();
            assert_eq!((filled.address(), filled.len()), (values.address(), values.len()));
        }
    });
}

/// No rank waits for its GPU between the calls, so only signals keep the rings' slots apart.
#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn stress_many_calls_in_flight_give_the_hosts_bytes() {
    in_jobs(&[0, 0, 0], &[true, false], |world, gpu, _| {
        for (mode, rounds) in [(Mode::LowLatency, 30), (Mode::Throughput, 4)] {
            let (mut layer, mut due) = (Layer::new(world, gpu, mode), Reference::new(world, mode));
            let mut calls = Vec::from_iter((0..rounds).map(|seed| {
                let input = Layer::case().with_seed(seed).input(world.rank());
                (upload(&layer.stream, &input), layer.stream.zeros(input.tokens.len()).unwrap())
            }));
            for (round, ((tokens, ids, weights), output)) in calls.iter_mut().enumerate() {
                let Layer { exchange, rows, .. } = &mut layer;
                if mode == Mode::LowLatency && (round + world.rank()).is_multiple_of(3) {
                    let sent = exchange.send_dispatch(tokens, ids, weights).unwrap();
                    let handle = sent.receive(rows).unwrap();
                    exchange.send_combine(&handle, rows.values()).unwrap().receive(output).unwrap();
                } else {
                    let handle = exchange.dispatch(tokens, ids, weights, rows).unwrap();
                    exchange.combine(&handle, rows.values(), output).unwrap();
                }
            }
            layer.exchange.synchronize().unwrap();
            for (seed, (_, output)) in (0..).zip(&calls) {
                assert_eq!(
                    layer.stream.download(output).unwrap(),
                    due.output(seed),
                    "{mode}, {seed}"
                );
            }
        }
    });
}
