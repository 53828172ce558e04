//! The expert layer over an exchange, against the same layer in one process.

use tenon::ep::{Exchange, Mode, Placement, Settings};
use tenon::gemm::{Format, QuantisedWeights, Weights};
use tenon::moe::{Activation, Experts, Gate, Layer, Router};
use tenon::{ErrorKind, Float, Group, bf16};
use tenon_cpu_kernels::threads;

use crate::allocator::ALLOCATIONS;
use crate::in_both_modes;

const HIDDEN: usize = 136;
const INNER: usize = 40;
const EXPERTS: usize = 7;
const TOP_K: usize = 3;
const MOST_TOKENS: usize = 23;

fn random<T: Float>(seed: u64, len: usize) -> Vec<T> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| T::from_f32(rng.f32() - 0.5)).collect()
}

/// Some experts, which are the same whichever rank holds them. `up` is in int4.
struct Model {
    up: QuantisedWeights,
    down: Vec<bf16>,
    bias: Vec<bf16>,
}

impl Model {
    fn new(ids: &[u32]) -> Self {
        let all = |seed: u64, len| -> Vec<bf16> {
            ids.iter().flat_map(|&id| random(seed << 32 | u64::from(id), len)).collect()
        };
        let up = all(1, 2 * INNER * HIDDEN);
        let up = Weights::new(&up, ids.len(), 2 * INNER, HIDDEN).unwrap();
        let up = QuantisedWeights::new(up, Format::Int4 { group_size: 8, zero_points: true });
        Self { up: up.unwrap(), down: all(2, HIDDEN * INNER), bias: all(3, HIDDEN) }
    }

    fn experts(&self) -> Experts<'_, bf16> {
        let down = Weights::new(&self.down, self.bias.len() / HIDDEN, HIDDEN, INNER).unwrap();
        let experts = Experts::new(self.up.weights(), down, Gate::Halves, Activation::Silu);
        experts.unwrap().with_biases(None, Some(&self.bias)).unwrap()
    }
}

struct Batch {
    tokens: Vec<bf16>,
    ids: Vec<i32>,
    weights: Vec<f32>,
}

impl Batch {
    fn new(seed: u64, count: usize) -> Self {
        let (mut ids, mut weights) = (vec![0; count * TOP_K], vec![0.0; count * TOP_K]);
        let logits = random::<f32>(seed, count * EXPERTS);
        Router::softmax(EXPERTS, TOP_K).route(&logits, &mut ids, &mut weights).unwrap();
        ids.iter_mut().step_by(11).for_each(|id| *id = -1);
        Self { tokens: random(!seed, count * HIDDEN), ids, weights }
    }
}

fn settings(mode: Mode) -> Settings {
    Settings::new(HIDDEN, EXPERTS, TOP_K, MOST_TOKENS).mode(mode).chunk(5)
}

/// How far the layer's output over `exchange` is from its output in one process, relatively.
fn distance(exchange: &mut Exchange<bf16>, layer: &mut Layer<bf16>, batch: &Batch) -> f32 {
    let (own, whole) = (Model::new(exchange.local_experts()), Model::new(&[0, 1, 2, 3, 4, 5, 6]));
    let Batch { tokens, ids, weights } = batch;
    let (mut found, mut due) = (tokens.clone(), tokens.clone());
    layer.forward_over(exchange, &own.experts(), tokens, ids, weights, &mut found).unwrap();
    layer.forward(&whole.experts(), tokens, ids, weights, &mut due).unwrap();
    let errors = found.iter().zip(&due).map(|(found, due)| (found.to_f32() - due.to_f32()).powi(2));
    let size: f32 = due.iter().map(|due| due.to_f32().powi(2)).sum();
    (errors.sum::<f32>() / size.max(f32::MIN_POSITIVE)).sqrt()
}

#[test]
fn ranks_give_what_one_process_does_with_any_placement_and_in_fp8() {
    in_both_modes(3, |world, mode| {
        // One rank has no experts, one expert has a replica, and one rank has no tokens.
        let uneven = Placement::new(vec![vec![6, 0, 3], vec![], vec![1, 2, 3, 4, 5]]);
        let batch = Batch::new(world.rank() as u64, [MOST_TOKENS, 4, 0][world.rank()]);
        let mut layer = Layer::new();
        for settings in [settings(mode), settings(mode).placement(uneven).alignment(8)] {
            let mut exchange = Exchange::new(world, settings).unwrap();
            layer.set_fp8_dispatch(false);
            assert!(distance(&mut exchange, &mut layer, &batch) < 5e-4);
            layer.set_fp8_dispatch(true);
            let in_fp8 = distance(&mut exchange, &mut layer, &batch);
            assert!(batch.tokens.is_empty() || (0.005..0.06).contains(&in_fp8), "{in_fp8}");
        }
    });
}

#[test]
fn a_world_of_one_gives_the_same_bits_as_no_exchange() {
    in_both_modes(1, |world, mode| {
        let mut exchange = Exchange::new(world, settings(mode)).unwrap();
        assert_eq!(distance(&mut exchange, &mut Layer::new(), &Batch::new(5, MOST_TOKENS)), 0.0);
    });
}

#[test]
fn one_ranks_bad_argument_fails_all_and_is_named() {
    let fails = |world: &mut Group, mode, fault: usize, words: &str| {
        let mut exchange = Exchange::new(world, settings(mode)).unwrap();
        let fault = if world.rank() == 1 { fault } else { 0 };
        let model = Model::new(&exchange.local_experts()[usize::from(fault == 1)..]);
        let Batch { tokens, mut ids, weights } = Batch::new(1, 2);
        ids[4] = if fault == 2 { EXPERTS as i32 } else { ids[4] };
        let output = &mut tokens.clone()[usize::from(fault == 3)..];
        let error = Layer::new()
            .forward_over(&mut exchange, &model.experts(), &tokens, &ids, &weights, output)
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
        assert!(error.to_string().contains(words), "{error}");
        world.barrier().unwrap();
    };
    in_both_modes(2, |world, mode| {
        fails(world, mode, 1, "`experts` has");
        fails(world, mode, 2, "token 1");
        fails(world, mode, 3, "`output` has");
    });
}

#[test]
fn a_warm_call_allocates_nothing() {
    // Enough work for several threads, and enough calls to fill any queue that leads to them.
    let (whole, mut layer) = (Model::new(&[0, 1, 2, 3, 4, 5, 6]), Layer::new());
    let batches = [400, 1, 399, 0, 150].map(|count| Batch::new(count as u64, count));
    let mut output = batches[0].tokens.clone();
    for (call, Batch { tokens, ids, weights }) in batches.iter().cycle().take(200).enumerate() {
        let before = ALLOCATIONS.get();
        let output = &mut output[..tokens.len()];
        threads::with(3, None, || layer.forward(&whole.experts(), tokens, ids, weights, output))
            .unwrap();
        assert!(call == 0 || ALLOCATIONS.get() == before, "call {call}");
    }

    in_both_modes(3, |world, mode| {
        let mut exchange = Exchange::new(world, settings(mode)).unwrap();
        let (own, mut layer) = (Model::new(exchange.local_experts()), Layer::new());
        let Batch { tokens, ids, weights } = &Batch::new(world.rank() as u64, MOST_TOKENS);
        let mut output = tokens.clone();
        let mut allocations = |calls| {
            let (before, experts) = (ALLOCATIONS.get(), own.experts());
            for _ in 0..calls {
                layer
                    .forward_over(&mut exchange, &experts, tokens, ids, weights, &mut output)
                    .unwrap();
            }
            ALLOCATIONS.get() - before
        };
        assert!(allocations(20) > 0);
        // A call that stalls for 50 ms asks its peers why, and that allocates on both sides.
        let counts = [(); 10].map(|()| allocations(10));
        assert!(counts.contains(&0), "in {mode} mode: {counts:?}");
    });
}
