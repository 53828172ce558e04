//! Bad arguments, ranks that disagree, and ranks that are gone.

use std::time::Duration;

use tenon::ep::{Exchange, Mode, Settings};
use tenon::{ErrorKind, bf16};
use tenon_gpu_kernels::Gpu;

use crate::common::assert_error;
use crate::common::experts::{Case, MODES};
use crate::common::processes::{Job, as_rank, await_release, report};
use crate::layer::Layer;
use crate::on_nodes;
use crate::twins::compare;

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn an_id_out_of_range_names_its_token_on_every_rank_and_the_gpu_lives_on() {
    on_nodes(&[0, 0], |world, gpu| {
        for mode in MODES {
            let mut layer = Layer::new(world, gpu, mode);
            if world.rank() == 1 {
                layer.stream.write(layer.ids.get_mut(13..16).unwrap(), &[12, -1, -7]).unwrap();
            }
            let error = layer.run().unwrap_err();
            let words = ["on rank 1", "token 4 names expert 12, but there are 12"];
            assert_error(&error, ErrorKind::InvalidArgument, &words);
            assert_error(&layer.dispatch().unwrap_err(), ErrorKind::InvalidArgument, &words);
        }
        Layer::new(world, gpu, Mode::LowLatency).run().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_wrong_length_or_type_and_exhausted_memory_are_named() {
    on_nodes(&[0], |world, gpu| {
        let mut layer = Layer::new(world, gpu, Mode::LowLatency);
        layer.output = layer.stream.zeros(7).unwrap();
        assert_error(&layer.run().unwrap_err(), ErrorKind::InvalidArgument, &["`output` has 7"]);

        let Layer { mut exchange, tokens, weights, mut rows, stream, .. } =
            Layer::new(world, gpu, Mode::LowLatency);
        let ids = stream.zeros::<u16>(weights.len()).unwrap();
        let error = exchange.dispatch(&tokens, &ids, &weights, &mut rows).unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, &["`ids` are u16", "i32 or i64"]);

        let vast = Settings::new(1 << 20, 8, 8, 1 << 17).mode(Mode::LowLatency);
        let vast = Exchange::<bf16, _>::on(world, vast, &stream).unwrap_err();
        assert!(vast.to_string().contains("lower `max_tokens`"), "{vast}");
        let deep = Settings::new(1 << 12, 1, 1, 1).alignment(1 << 24);
        let mut exchange = Exchange::<f32, _>::on(world, deep, &stream).unwrap();
        let (ids, weights) = (stream.zeros::<i32>(1).unwrap(), stream.zeros(1).unwrap());
        let tokens = stream.zeros(1 << 12).unwrap();
        let error = exchange.dispatch(&tokens, &ids, &weights, &mut rows).unwrap_err();
        assert!(error.to_string().contains("allocating 274877906944 bytes"), "{error}");
        Layer::new(world, gpu, Mode::Throughput).run().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn ranks_that_differ_in_space_or_in_a_call_are_shown_both() {
    on_nodes(&[0, 0], |world, gpu| {
        let (settings, stream) = (Settings::new(8, 2, 1, 4), gpu.stream().unwrap());
        let error = match world.rank() {
            0 => Exchange::<f32>::new(world, settings).unwrap_err(),
            _ => Exchange::<f32, _>::on(world, settings, &stream).unwrap_err(),
        };
        assert_error(&error, ErrorKind::Mismatch, &["`space` host", "`space` GPU"]);

        for mode in MODES {
            let mut layer = Layer::new(world, gpu, mode);
            let handle = layer.dispatch().unwrap();
            layer.exchange.synchronize().unwrap();
            world.barrier().unwrap();
            let queued = match world.rank() {
                0 => layer.combine(&handle),
                _ => layer.dispatch().map(drop),
            };
            let error = queued.and_then(|()| layer.exchange.synchronize()).unwrap_err();
            let words = ["called dispatch", "called combine(the handle of dispatch #1)"];
            assert_error(&error, ErrorKind::Mismatch, &words);
        }
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_peer_that_drops_its_exchange_or_never_calls_is_named() {
    on_nodes(&[0, 0], |world, gpu| {
        let mut layer = Layer::new(world, gpu, Mode::LowLatency);
        if world.rank() == 0 {
            let error = layer.run().unwrap_err();
            assert_error(&error, ErrorKind::Mismatch, &["rank 1", "dropped the exchange"]);
        }
        drop(layer);

        for mode in [Mode::LowLatency, Mode::Throughput] {
            let mut layer = Layer::new(world, gpu, mode);
            layer.exchange.set_timeout(Duration::from_secs(1));
            if world.rank() == 0 {
                let error = layer.run().unwrap_err();
                assert_error(&error, ErrorKind::Timeout, &["dispatch", "after 1s"]);
                assert_eq!(error.ranks(), [1], "{error}");
            }
            world.barrier().unwrap();
        }
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn the_survivors_of_a_killed_rank_shrink_and_go_on() {
    let Some((mut world, _)) = as_rank() else {
        let mut job = Job::start(3, "", |_| String::new());
        (0..3).for_each(|rank| drop(job.line(rank)));
        job.signal(2, libc::SIGKILL);
        return job.expect_success(0..2);
    };
    let gpu = Gpu::open(0).unwrap();
    let mut layers = MODES.map(|mode| Layer::new(&mut world, &gpu, mode));
    layers.iter_mut().for_each(|layer| layer.run().unwrap());
    world.barrier().unwrap();
    if world.rank() == 2 {
        report("idle");
        await_release();
    }
    // The rank dies while these kernels wait for it.
    layers[1].dispatch().unwrap();
    report("waiting");
    for layer in &mut layers {
        assert_error(&layer.run().unwrap_err(), ErrorKind::RankFailed, &["rank 2"]);
    }
    drop(layers);
    let mut survivors = world.shrink().unwrap();
    compare::<bf16>(&mut survivors, &gpu, &Case { tokens: vec![5], ..Case::default() });
    survivors.barrier().unwrap();
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_a_tensor_or_a_stream_of_another_gpu_is_named() {
    on_nodes(&[0], |world, gpu| {
        let (mut layer, other) = (Layer::warm(world, gpu), Gpu::open(1).unwrap().stream().unwrap());
        let error = layer.exchange.set_stream(&other).unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, &["exchange is on GPU 0", "on GPU 1"]);
        layer.run().unwrap();

        layer.tokens = other.zeros(layer.tokens.len()).unwrap();
        let (_, error) = layer.capture(|layer| Ok(layer.forward().unwrap_err()));
        assert_error(&error, ErrorKind::InvalidArgument, &["`tokens` is on GPU 1"]);
    });
}
