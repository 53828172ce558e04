//! `forward_over`: dispatch, experts and combine on two ranks.

use tenon::ep::{Exchange, Mode, Settings};
use tenon::gpu::Stream;
use tenon::gpu::moe::Layer;
use tenon::moe::{self, Gate};
use tenon::{ErrorKind, Group, Result, bf16};

use crate::common::assert_error;
use crate::common::processes::{Job, as_rank};
use crate::model::{Batch, Model, capture, new_stream};
use crate::stand_in::Counters;

const HIDDEN: usize = 32;

/// One rank's block, with two of the four experts, on the GPU and on the host.
struct Block {
    rank: u64,
    model: Model<bf16>,
    batch: Batch<bf16>,
    gpu: (Layer<bf16>, Exchange<bf16, Stream>),
    host: (moe::Layer<bf16>, Exchange<bf16>),
}

impl Block {
    fn new(world: &mut Group, mode: Mode) -> Self {
        // Powers of two keep the sums of FP8 rows exact.
        let settings = Settings::new(HIDDEN, 4, 2, 8).mode(mode).power_of_two_scales(true);
        let (stream, rank) = (new_stream(), world.rank() as u64);
        Self {
            rank,
            model: Model::new(&stream, rank, [2, HIDDEN, 16], Gate::Halves),
            batch: Batch::new(&stream, [5 + world.rank(), HIDDEN], 2, 4),
            gpu: (
                Layer::new(&stream).unwrap(),
                Exchange::on(world, settings.clone(), &stream).unwrap(),
            ),
            host: (moe::Layer::new(), Exchange::new(world, settings).unwrap()),
        }
    }

    fn set_fp8(&mut self, rows: bool, weights: bool) {
        self.gpu.0.set_fp8_dispatch(rows);
        self.host.0.set_fp8_dispatch(rows);
        self.model.in_fp8 = weights;
    }

    fn set_stream(&mut self, stream: &Stream) -> Result<()> {
        self.gpu.0.set_stream(stream).and_then(|()| self.gpu.1.set_stream(stream))
    }

    fn forward(&mut self) -> Result<()> {
        let (Batch { tokens, ids, weights, output, .. }, (layer, exchange)) =
            (&mut self.batch, &mut self.gpu);
        let (experts, output) = (self.model.on_gpu()?, &mut output.device);
        layer.forward_over(exchange, &experts, &tokens.device, &ids.device, &weights.device, output)
    }

    /// Draws new tokens, has `queue` run them on the GPU, and compares that with the host.
    #[track_caller]
    fn check(&mut self, seed: u64, queue: impl FnOnce(&mut Self) -> Result<()>) {
        self.batch.draw(2 * seed + self.rank);
        queue(self).and_then(|()| self.gpu.1.synchronize()).unwrap();
        let (Batch { tokens, ids, weights, output, .. }, (layer, exchange)) =
            (&mut self.batch, &mut self.host);
        let (experts, output) = (self.model.on_host(), &mut output.host);
        layer
            .forward_over(exchange, &experts, &tokens.host, &ids.host, &weights.host, output)
            .unwrap();
        self.batch.assert_outputs_agree(&format!("seed {seed}"));
    }
}

fn on_two_ranks(rank: impl FnOnce(&mut Group)) {
    match as_rank() {
        Some((mut world, _)) => {
            rank(&mut world);
            world.barrier().unwrap();
        }
        None => Job::start(2, "", |_| String::new()).expect_success(0..2),
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn results_are_the_cpus_in_both_modes_and_every_format() {
    on_two_ranks(|world| {
        for mode in [Mode::Throughput, Mode::LowLatency] {
            let mut block = Block::new(world, mode);
            for seed in 0..4 {
                block.set_fp8(seed & 1 != 0, seed & 2 != 0);
                block.check(seed, Block::forward);
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_whole_layer_is_captured_and_replayed_beside_graphs_and_eager_calls() {
    on_two_ranks(|world| {
        let (mut block, unseen) = (Block::new(world, Mode::LowLatency), new_stream());
        let stream = block.batch.stream.clone();
        block.set_fp8(true, true);
        let wider = Model::new(&stream, 0, [2, HIDDEN, 64], Gate::Halves);
        let refused = |block: &mut Block| {
            let error = block.forward().unwrap_err();
            assert_error(
                &error,
                ErrorKind::InvalidArgument,
                &["cannot be captured", "once before"],
            );
            Ok(())
        };
        capture(&stream, || refused(&mut block));
        block.check(0, Block::forward);

        let graph = capture(&unseen, || {
            block.set_stream(&unseen)?;
            // The dispatch would be warm, but these experts need more memory.
            let model = std::mem::replace(&mut block.model, wider);
            refused(&mut block)?;
            block.model = model;
            block.forward()
        });
        block.set_stream(&stream).unwrap();
        for seed in 1..30 {
            match seed % (3 + block.rank) {
                0 => block.check(seed, Block::forward),
                _ => block.check(seed, |_| graph.launch(&stream)),
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_layer_on_another_stream_than_its_exchange_fails_both_ranks() {
    on_two_ranks(|world| {
        let mut block = Block::new(world, Mode::LowLatency);
        if world.rank() == 1 {
            block.gpu.0.set_stream(&new_stream()).unwrap();
        }
        let error = block.forward().and_then(|()| block.gpu.1.synchronize()).unwrap_err();
        assert!(error.to_string().contains("call `set_stream` on both"), "{error}");
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_a_warm_layer_is_six_launches_and_no_wait() {
    on_two_ranks(|world| {
        let mut block = Block::new(world, Mode::LowLatency);
        block.check(0, Block::forward);
        block.check(1, |block| {
            let counted = Counters::on_this_thread(|| block.forward().unwrap());
            assert_eq!(
                counted,
                Counters { calls: counted.calls, launches: 6, ..Counters::default() }
            );
            Ok(())
        });
    });
}
