//! `forward`, on a GPU that has all the experts.

use tenon::gpu::Gpu;
use tenon::gpu::moe::Layer;
use tenon::moe::{self, Activation, Gate};
use tenon::{DType, ErrorKind, Float, Result, bf16, f16};

use crate::common::assert_error;
use crate::common::processes::{Job, as_rank};
use crate::model::{Batch, Model, Twin, capture, new_stream};
use crate::stand_in::{Counters, largest_grid};

const GATES: [Gate; 3] = [Gate::Halves, Gate::Interleaved, Gate::None];

impl<T: Float> Batch<T> {
    fn forward(&mut self, layer: &mut Layer<T>, model: &Model<T>) -> Result<()> {
        let Self { tokens, ids, weights, output, .. } = self;
        let experts = model.on_gpu()?;
        layer.forward(&experts, &tokens.device, &ids.device, &weights.device, &mut output.device)
    }

    fn forward_on_host(&mut self, model: &Model<T>) {
        let Self { tokens, ids, weights, output, .. } = self;
        let (experts, mut layer) = (model.on_host(), moe::Layer::new());
        layer.forward(&experts, &tokens.host, &ids.host, &weights.host, &mut output.host).unwrap();
    }

    #[track_caller]
    fn check(&mut self, layer: &mut Layer<T>, model: &Model<T>, context: &str) {
        self.forward(layer, model).unwrap();
        self.forward_on_host(model);
        self.assert_outputs_agree(context);
    }
}

/// Three small experts, and five tokens that pick two each.
fn small_case() -> (Layer<bf16>, Model<bf16>, Batch<bf16>) {
    let stream = new_stream();
    let model = Model::new(&stream, 0, [3, 16, 16], Gate::Halves);
    (Layer::new(&stream).unwrap(), model, Batch::new(&stream, [5, 16], 2, 3))
}

#[track_caller]
fn assert_refused<V>(result: Result<V>, words: &str) {
    assert_error(&result.map(drop).unwrap_err(), ErrorKind::InvalidArgument, &[words]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn results_are_the_cpus_with_every_gate_and_format() {
    let stream = new_stream();
    let (mut layer, mut batch) = (Layer::new(&stream).unwrap(), Batch::new(&stream, [7, 32], 3, 2));
    for gate in GATES {
        // The gate's rows end inside a block of scales, and the last tile is partial.
        let mut model = Model::<bf16>::new(&stream, 1, [2, 32, 176], gate);
        for (in_fp8, has_biases) in [(false, true), (true, false), (true, true)] {
            (model.in_fp8, model.has_biases) = (in_fp8, has_biases);
            batch.draw(2);
            batch.check(&mut layer, &model, &format!("{gate:?}, FP8 {in_fp8}"));
        }
    }
    let model = Model::<f16>::new(&stream, 1, [2, 8, 8], Gate::Halves);
    Batch::new(&stream, [7, 8], 5, 2).check(&mut Layer::new(&stream).unwrap(), &model, "f16");
}

fn check_activations<T: Float>() {
    const WIDTH: usize = 64;
    let stream = new_stream();
    let (mut layer, mut batch) =
        (Layer::new(&stream).unwrap(), Batch::new(&stream, [4, WIDTH], 1, 1));
    batch.ids.set(&stream, |_| 0);
    batch.weights.set(&stream, |_| 1.0);
    // The sums of `up` run from about -10 to 10, and `down` passes their activations on.
    batch.tokens.set(&stream, |i| T::from_f32((i * 7 % 31) as f32 / 16.0 - 1.0));
    // The matrix cores of gfx90a take a subnormal `f16` for zero.
    let flushes = T::DTYPE == DType::F16 && stream.gpu().architecture().to_string() == "gfx90a";
    let clamped = Activation::ClampedSwiglu { alpha: 1.702, limit: 3.0 };
    for (gate, activation) in [
        (Gate::Halves, Activation::Silu),
        (Gate::None, Activation::Gelu),
        (Gate::Halves, Activation::GeluTanh),
        (Gate::Interleaved, clamped),
    ] {
        let mut model = Model::<T>::new(&stream, 3, [1, WIDTH, WIDTH], gate);
        model.down.plain.set(&stream, |i| T::from_f32(f32::from(i % (WIDTH + 1) == 0)));
        (model.activation, model.has_biases) = (activation, false);
        batch.forward(&mut layer, &model).unwrap();
        batch.forward_on_host(&model);
        let last_place = if T::DTYPE == DType::F16 { 1.0 / 1024.0 } else { 1.0 / 128.0 };
        for (device, host) in batch.outputs() {
            let is_flushed = flushes && device == 0.0 && host.abs() <= f16::MIN_POSITIVE.to_f32();
            let is_close = is_flushed || (device - host).abs() <= host.abs() * last_place + 2e-6;
            assert!(is_close, "{activation:?} gives {device}, but {host} on the CPU");
        }
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn every_activation_is_the_cpus_to_the_last_place() {
    check_activations::<f16>();
    check_activations::<bf16>();
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn picks_and_experts_may_outnumber_the_threads_of_a_block() {
    let stream = new_stream().limited_to(1).unwrap();
    let (mut layer, mut batch) =
        (Layer::new(&stream).unwrap(), Batch::new(&stream, [1100, 8], 1, 1));
    let model = Model::<bf16>::new(&stream, 4, [1500, 8, 8], Gate::None);
    batch.ids.set(&stream, |i| [1499, -1, 0, 700, -1, 1499, 65][i % 7]);
    batch.check(&mut layer, &model, "1,500 experts");
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn there_may_be_no_tokens_no_picks_or_no_experts() {
    let (mut layer, model, batch) = small_case();
    for (count, top_k) in [(0, 2), (3, 0)] {
        Batch::new(&batch.stream, [count, 16], top_k, 3).check(&mut layer, &model, "nothing");
    }
    let model = Model::new(&batch.stream, 0, [0, 16, 16], Gate::Halves);
    Batch::new(&batch.stream, [3, 16], 2, 0).check(&mut layer, &model, "no experts");
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_wrong_id_is_an_error_at_the_next_check_and_counts_as_none() {
    let (mut layer, model, mut batch) = small_case();
    for wrong in [3, -2, 1 << 32] {
        let id =
            |pick| if pick == 5 || pick == 8 { wrong } else { i64::from(batch.ids.host[pick]) };
        let ids = Twin::new(&batch.stream, (0..10).map(id));
        let (experts, Batch { tokens, weights, output, .. }) =
            (model.on_gpu().unwrap(), &mut batch);
        layer
            .forward(&experts, &tokens.device, &ids.device, &weights.device, &mut output.device)
            .unwrap();
        let words = format!("`ids` has {wrong} for token 2, but there are 3 experts");
        assert_refused(batch.stream.synchronize(), &words);
        (batch.ids.host[5], batch.ids.host[8]) = (-1, -1);
        batch.forward_on_host(&model);
        batch.assert_outputs_agree("a wrong id");
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn bad_arguments_are_named_and_leave_the_layer_usable() {
    let (mut layer, model, mut batch) = small_case();
    let stream = &batch.stream.clone();
    assert_refused(Layer::<f32>::new(stream), "bf16 or f16, not f32");
    let odd = |shape, in_fp8| {
        let mut model = Model::<bf16>::new(stream, 0, shape, Gate::Halves);
        model.in_fp8 = in_fp8;
        model.on_gpu().map(drop)
    };
    assert_refused(odd([1, 12, 8], false), "`hidden` is 12, but a GPU takes a multiple of 8");
    assert_refused(
        odd([1, 16, 24], true),
        "`inner` is 24, but a GPU takes a multiple of 16 in FP8",
    );
    let (experts, tokens) = (model.on_gpu().unwrap(), &batch.tokens.device);
    assert_refused(experts.with_biases(Some(tokens), None), "the bias of `up` has 80 values");

    let (ids, weights, output) =
        (&batch.ids.device, &batch.weights.device, &mut batch.output.device);
    let few = weights.get(1..).unwrap();
    assert_refused(layer.forward(&experts, tokens, ids, few, output), "`weights` has 9 entries");
    let bytes = stream.zeros::<u8>(10).unwrap();
    assert_refused(layer.forward(&experts, tokens, &bytes, weights, output), "i32 or i64");
    let (shifted, one) = (tokens.get(1..17).unwrap(), output.get_mut(..16).unwrap());
    assert_refused(layer.forward(&experts, shifted, ids, weights, one), "`tokens` starts at");
    batch.check(&mut layer, &model, "good arguments");
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_graph_outlives_the_growth_of_the_layers_memory() {
    let ((mut layer, mut model, mut batch), unseen) = (small_case(), new_stream());
    let mut larger = Batch::new(&batch.stream, [40, 16], 2, 3);
    batch.check(&mut layer, &model, "the first call");
    let graph = capture(&unseen, || {
        layer.set_stream(&unseen)?;
        assert_refused(larger.forward(&mut layer, &model), "working memory cannot be captured");
        model.in_fp8 = true;
        assert_refused(batch.forward(&mut layer, &model), "FP8 kernels");
        model.in_fp8 = false;
        batch.forward(&mut layer, &model)
    });
    layer.set_stream(&batch.stream).unwrap();
    for seed in 1..6 {
        batch.draw(seed);
        graph.launch(&batch.stream).unwrap();
        batch.forward_on_host(&model);
        batch.assert_outputs_agree("a replay");
        larger.check(&mut layer, &model, "more tokens");
    }
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_a_warm_call_is_four_launches_and_no_wait() {
    let (mut layer, mut model, mut batch) = small_case();
    model.in_fp8 = true;
    batch.check(&mut layer, &model, "the first call");
    let counted = Counters::on_this_thread(|| batch.forward(&mut layer, &model).unwrap());
    assert_eq!(counted, Counters { calls: counted.calls, launches: 4, ..Counters::default() });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_memory_of_the_second_gpu_is_refused() {
    let ((mut layer, model, mut batch), other) =
        (small_case(), Gpu::open(1).unwrap().stream().unwrap());
    assert_refused(layer.set_stream(&other), "the stream on GPU 1");
    assert_refused(
        Batch::new(&other, [5, 16], 2, 3).forward(&mut layer, &model),
        "`tokens` is on GPU 1",
    );
    let elsewhere = Model::new(&other, 0, [3, 16, 16], Gate::Halves);
    assert_refused(batch.forward(&mut layer, &elsewhere), "`up` is on GPU 1");
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_no_kernel_has_more_blocks_than_the_cap_on_multiprocessors() {
    let stream = new_stream();
    let model = Model::<bf16>::new(&stream, 0, [3, 128, 8], Gate::Halves);
    let (mut layer, mut batch) =
        (Layer::new(&stream).unwrap(), Batch::new(&stream, [200, 128], 1, 3));
    assert_eq!(
        largest_grid(|| batch.check(&mut layer, &model, "no cap")),
        stream.multiprocessors()
    );
    layer.set_stream(&stream.limited_to(2).unwrap()).unwrap();
    batch.draw(1);
    assert_eq!(largest_grid(|| batch.check(&mut layer, &model, "a cap")), 2);
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_outgrown_memory_is_freed_unless_a_graph_has_it() {
    // It needs a process of its own, since another test's capture would postpone the frees.
    let Some(_world) = as_rank() else {
        return Job::start(1, "", |_| String::new()).expect_success(0..1);
    };
    let (mut layer, model, mut batch) = small_case();
    let stream = batch.stream.clone();
    batch.forward(&mut layer, &model).unwrap();
    let _graph = capture(&stream, || batch.forward(&mut layer, &model));
    let [captured, eager] = [20, 80].map(|tokens| {
        let mut larger = Batch::new(&stream, [tokens, 16], 2, 3);
        Counters::on_this_thread(|| larger.forward(&mut layer, &model).unwrap()).frees
    });
    assert!(captured == 0 && eager > 0, "{captured} and {eager} frees");
}
