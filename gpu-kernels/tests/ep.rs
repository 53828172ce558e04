//! Dispatch and combine on a GPU, compared byte for byte with an exchange on the host.

#[path = "../../tests/common/mod.rs"]
mod common;

use std::time::Duration;

use bytemuck::{Pod, cast_slice};
use common::assert_error;
use common::experts::{Case, Input, MODES};
use common::processes::{Job, as_rank, await_release, report};
use fastrand::Rng;
use tenon::ep::{Encoding, Exchange, Handle, Mode, Rows, Settings};
use tenon::{E4m3, ErrorKind, Float, Group, Result, bf16, f16};
use tenon_gpu_kernels::{Gpu, GpuBuffer, GpuSlice, Stream};

/// Runs `rank` in a process on each of `nodes`.
fn on_nodes(nodes: &[usize], rank: impl FnOnce(&mut Group, &Gpu)) {
    in_jobs(nodes, &[true], |world, gpu, _| rank(world, gpu));
}

/// The same, in one job for each of the values of the setting `gpu_peer_stores`, which `rank` is
/// also given.
fn in_jobs(nodes: &[usize], peer_stores: &[bool], rank: impl FnOnce(&mut Group, &Gpu, bool)) {
    if let Some((mut world, stores)) = as_rank() {
        rank(&mut world, &Gpu::open(0).unwrap(), stores.parse().unwrap());
        return world.barrier().unwrap();
    }
    for stores in peer_stores {
        let settings = |rank| format!("node=node-{} gpu_peer_stores={stores}", nodes[rank]);
        Job::start(nodes.len(), &stores.to_string(), settings).expect_success(0..nodes.len());
    }
}

/// The same exchange in both spaces.
struct Twins<'a, T> {
    case: &'a Case,
    stream: &'a Stream,
    host: Exchange<T>,
    gpu: Exchange<T, Stream>,
}

impl<'a, T: Float> Twins<'a, T> {
    fn new(world: &mut Group, stream: &'a Stream, case: &'a Case, mode: Mode) -> Self {
        let gpu = Exchange::on(world, case.settings(mode), stream).unwrap();
        Self { case, stream, host: case.exchange(world, mode), gpu }
    }

    #[track_caller]
    fn assert_starts_with<E: Pod>(&self, what: &str, got: &GpuSlice<E>, due: &[E]) {
        let got = self.stream.download(got.get(..due.len()).unwrap()).unwrap();
        let mut pairs = cast_slice::<_, u8>(&got).iter().zip(cast_slice::<_, u8>(due));
        let (wrong, mode) = (pairs.position(|(got, due)| got != due), self.gpu.mode());
        assert_eq!(wrong, None, "the first wrong byte of {what}, in {mode} mode: {:?}", self.case);
    }

    fn assert_same_rows<R: Pod>(&mut self, got: &Rows<R, Stream>, due: &Rows<R>) {
        self.gpu.synchronize().unwrap();
        assert_eq!(self.stream.download(got.offsets()).unwrap(), due.offsets(), "{:?}", self.case);
        assert_eq!(self.stream.download(got.counts()).unwrap(), due.counts());
        assert_eq!(self.stream.download(self.gpu.load()).unwrap(), self.host.load());
        assert!(self.gpu.mode() == Mode::LowLatency || got.len() == due.len());
        self.assert_starts_with("the values", got.values(), due.values());
        self.assert_starts_with("the scales", got.scales(), due.scales());
        self.assert_starts_with("the weights", got.weights(), due.weights());
    }

    /// Makes every kind of call, with the ids as `i32` and then as `i64`.
    fn compare<R: Encoding<T>>(&mut self, first: &Input<T>, second: &Input<T>) {
        let (stream, has_halves) = (self.stream, self.gpu.mode() == Mode::LowLatency);
        let (mut got, mut due) = (Rows::<R, _>::new(), Rows::<R>::new());
        let (tokens, ids, weights) = upload(stream, first);
        let earlier = (
            self.gpu.dispatch(&tokens, &ids, &weights, &mut got).unwrap(),
            self.host.dispatch(&first.tokens, &first.ids, &first.weights, &mut due).unwrap(),
        );
        self.assert_same_rows(&got, &due);
        self.compare_combine(&earlier, false, false);

        self.gpu.reset_load();
        self.host.reset_load();
        let (mut tokens, _, weights) = upload(stream, second);
        let ids: Vec<i64> = second.ids.iter().map(|&id| id.into()).collect();
        let ids = stream.upload(&ids).unwrap();
        let handle = if has_halves {
            let sent = self.gpu.send_dispatch(&tokens, &ids, &weights).unwrap();
            // The caller has its memory back at once.
            stream.write(&mut tokens, &first.tokens).unwrap();
            sent.receive(&mut got)
        } else {
            self.gpu.dispatch(&tokens, &ids, &weights, &mut got)
        };
        let twin = self.host.dispatch(&second.tokens, &second.ids, &second.weights, &mut due);
        self.assert_same_rows(&got, &due);
        self.compare_combine(&(handle.unwrap(), twin.unwrap()), has_halves, false);

        stream.write(&mut tokens, &second.tokens).unwrap();
        self.gpu.dispatch_again(&earlier.0, &tokens, &mut got).unwrap();
        self.host.dispatch_again(&earlier.1, &second.tokens, &mut due).unwrap();
        self.assert_same_rows(&got, &due);
        self.compare_combine(&earlier, false, true);
    }

    fn compare_combine(&mut self, handles: &(Handle<Stream>, Handle), halves: bool, plain: bool) {
        let ((handle, twin), stream, hidden) = (handles, self.stream, self.case.hidden);
        let mut rng = Rng::with_seed(self.case.seed ^ twin.rows() as u64);
        let used = twin.rows() * hidden;
        let mut results: Vec<_> = (0..used).map(|_| T::from_f32(rng.f32() - 0.5)).collect();
        plant_oddities(&mut results);
        results.resize(handle.rows() * hidden, T::from_f32(f32::NAN));
        let mut due = self.case.blank::<T>(twin);
        let (mut theirs, mut got) =
            (stream.upload(&results).unwrap(), stream.upload(&due).unwrap());
        if plain {
            self.gpu.combine_unweighted(handle, &theirs, &mut got).unwrap();
            self.host.combine_unweighted(twin, &results[..used], &mut due).unwrap();
        } else {
            if halves {
                let sent = self.gpu.send_combine(handle, &theirs).unwrap();
                stream.write(&mut theirs, &vec![T::zeroed(); results.len()]).unwrap();
                sent.receive(&mut got).unwrap();
            } else {
                self.gpu.combine(handle, &theirs, &mut got).unwrap();
            }
            self.host.combine(twin, &results[..used], &mut due).unwrap();
        }
        self.gpu.synchronize().unwrap();
        self.assert_starts_with("the output", &got, &due);
    }
}

fn upload<T: Pod>(
    stream: &Stream,
    input: &Input<T>,
) -> (GpuBuffer<T>, GpuBuffer<i32>, GpuBuffer<f32>) {
    let Input { tokens, ids, weights } = input;
    (stream.upload(tokens).unwrap(), stream.upload(ids).unwrap(), stream.upload(weights).unwrap())
}

fn plant_oddities<T: Float>(values: &mut [T]) {
    let oddities = [-0.0, 1e-3, -f32::NAN, 1e-40, f32::INFINITY, 6e4, -2e-5];
    for (value, &odd) in values.iter_mut().step_by(211).zip(oddities.iter().cycle()) {
        *value = T::from_f32(odd);
    }
}

fn compare<T: Float>(world: &mut Group, gpu: &Gpu, case: &Case) {
    let stream = gpu.stream().unwrap();
    let [mut first, second] = [0, 1].map(|n| case.with_seed(case.seed ^ n).input(world.rank()));
    plant_oddities(&mut first.tokens);
    for mode in MODES {
        let mut twins = Twins::<T>::new(world, &stream, case, mode);
        match case.fp8 {
            true => twins.compare::<E4m3>(&first, &second),
            false => twins.compare::<T>(&first, &second),
        }
    }
}

/// Random shapes, in each type, stored straight into peers' windows and then put there.
fn compare_random_shapes(nodes: &[usize], cases: usize) {
    in_jobs(nodes, &[true, false], |world, gpu, stores| {
        let mut rng = Rng::with_seed(nodes.iter().sum::<usize>() as u64 + 10 * nodes.len() as u64);
        for index in 0..cases {
            let mut case = Case { fp8: index / 2 % 2 == 1, ..Case::draw(&mut rng, nodes.len()) };
            // Ranks take turns on the GPU in every round, so there must be few.
            case.tokens.iter_mut().for_each(|tokens| *tokens /= 2);
            case.chunk = case.chunk.map(|chunk| chunk + 2);
            if stores == (index % 2 == 0) {
                [compare::<bf16>, compare::<f32>, compare::<f16>][index % 3](world, gpu, &case);
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn one_rank_gets_the_hosts_bytes() {
    compare_random_shapes(&[0], 12);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn two_ranks_get_the_hosts_bytes() {
    compare_random_shapes(&[0, 0], 6);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn nodes_of_three_and_one_get_the_hosts_bytes() {
    compare_random_shapes(&[0, 0, 0, 1], 4);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn two_nodes_of_two_get_the_hosts_bytes() {
    compare_random_shapes(&[0, 1, 0, 1], 4);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn rings_that_carry_several_sources_wrap_around() {
    in_jobs(&[0, 0, 0, 1, 1], &[true, false], |world, gpu, stores| {
        let tokens = vec![21, 0, 9, 20, 3];
        let case = Case { hidden: 12, top_k: 6, tokens, chunk: Some(2), ..Case::default() };
        match stores {
            true => compare::<f32>(world, gpu, &case),
            false => compare::<bf16>(world, gpu, &Case { fp8: true, ..case }),
        }
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn shapes_wider_than_a_warp_or_a_block_get_the_hosts_bytes() {
    on_nodes(&[0, 0], |world, gpu| {
        let long = Case { hidden: 2200, tokens: vec![3, 2], alignment: 4, ..Case::default() };
        compare::<bf16>(world, gpu, &long);
        compare::<f16>(world, gpu, &Case { fp8: true, ..long });
        let many =
            Case { hidden: 2, experts: 2100, top_k: 35, tokens: vec![31, 2], ..Case::default() };
        compare::<f32>(world, gpu, &many);
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn tokens_and_output_may_start_at_any_element() {
    on_nodes(&[0], |world, gpu| {
        let stream = gpu.stream().unwrap();
        let values: Vec<_> = (0..65).map(|n| bf16::from_f32(n as f32)).collect();
        let (tokens, mut output) = (stream.upload(&values).unwrap(), stream.zeros(66).unwrap());
        let (ids, weights) = (stream.upload(&[1, 0]).unwrap(), stream.upload(&[1.0; 2]).unwrap());
        let mut exchange = Exchange::on(world, Settings::new(32, 2, 1, 2), &stream).unwrap();
        let mut rows = Rows::<bf16, _>::new();
        let handle =
            exchange.dispatch(tokens.get(1..).unwrap(), &ids, &weights, &mut rows).unwrap();
        exchange.combine(&handle, rows.values(), output.get_mut(1..65).unwrap()).unwrap();
        assert_eq!(stream.download(&output).unwrap(), [&values[..], &[bf16::ZERO]].concat());
    });
}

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

/// An exchange of a small layer, and a rank's input for it.
struct Layer {
    exchange: Exchange<f32, Stream>,
    tokens: GpuBuffer<f32>,
    ids: GpuBuffer<i32>,
    weights: GpuBuffer<f32>,
    rows: Rows<f32, Stream>,
    output: GpuBuffer<f32>,
    stream: Stream,
}

impl Layer {
    fn case() -> Case {
        Case { tokens: vec![6], ..Case::default() }
    }

    fn new(world: &mut Group, gpu: &Gpu, mode: Mode) -> Self {
        let (case, stream) = (Self::case(), gpu.stream().unwrap());
        let (tokens, ids, weights) = upload(&stream, &case.input(world.rank()));
        let output = stream.zeros(tokens.len()).unwrap();
        let exchange = Exchange::on(world, case.settings(mode), &stream).unwrap();
        Self { exchange, tokens, ids, weights, rows: Rows::new(), output, stream }
    }

    fn dispatch(&mut self) -> Result<Handle<Stream>> {
        self.exchange.dispatch(&self.tokens, &self.ids, &self.weights, &mut self.rows)
    }

    fn combine(&mut self, handle: &Handle<Stream>) -> Result<()> {
        self.exchange.combine(handle, self.rows.values(), &mut self.output)
    }

    fn run(&mut self) -> Result<()> {
        let handle = self.dispatch()?;
        self.combine(&handle)?;
        self.exchange.synchronize()
    }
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

        let mut hasty = world.duplicate().unwrap();
        hasty.set_timeout(Duration::from_secs(3));
        let mut layer = Layer::new(&mut hasty, gpu, Mode::LowLatency);
        if world.rank() == 0 {
            let error = layer.run().unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[1][..]), "{error}");
        }
        world.barrier().unwrap();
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
