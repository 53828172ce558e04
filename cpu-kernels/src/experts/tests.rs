//! Experts and routing against plain loops in `f64`.

use bytemuck::cast_slice_mut;
use fastrand::Rng;
use tenon_transport_core::Error;

use super::*;
use crate::gemm::code::Code;
use crate::gemm::tests::sample::{Kind, Sample, exact, random};
use crate::gemm::{Layout, PackedWeights};
use crate::{bf16, threads};

const ACTIVATIONS: [&str; 5] = ["silu", "gelu", "gelu_tanh", "relu2", "clamped-swiglu"];

fn activate(activation: Activation, x: f64, up: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    match activation {
        Activation::Silu => x * sigmoid(x) * up,
        Activation::Gelu => {
            // The normal distribution, by its series about zero.
            let z = x.clamp(-9.0, 9.0);
            let terms = (1..200).scan(z, |term, n| {
                Some(std::mem::replace(term, *term * z * z / f64::from(2 * n + 1)))
            });
            let density = (-z * z / 2.0).exp() / std::f64::consts::TAU.sqrt();
            x * (0.5 + density * terms.sum::<f64>()) * up
        }
        Activation::GeluTanh => {
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
            0.5 * x * (1.0 + inner.tanh()) * up
        }
        Activation::Relu2 => x.max(0.0).powi(2) * up,
        Activation::ClampedSwiglu { alpha, limit } => {
            let (x, limit) = (x.min(limit.into()), f64::from(limit));
            x * sigmoid(f64::from(alpha) * x) * (up.clamp(-limit, limit) + 1.0)
        }
    }
}

#[test]
fn activations_match_f64_from_tiny_to_huge_and_keep_a_nan() {
    let mut gates: Vec<_> = (-2000..=2000).map(|step| step as f32 / 19.0).collect();
    gates.extend([1e-20, -1e-20, 1e18, -1e18, -3e38, f32::NAN]);
    let ups: Vec<_> = (0..gates.len()).map(|index| (index % 19) as f32 - 9.5).collect();
    for activation in ACTIVATIONS.map(|name| name.parse::<Activation>().unwrap()) {
        let mut out = vec![0f32; gates.len()];
        activation.apply(
            Gate::Halves,
            &[&gates[..], &ups].concat(),
            Code::F32,
            cast_slice_mut(&mut out),
        );
        assert!(out.pop().unwrap().is_nan(), "{activation:?}");
        for ((found, x), up) in exact(&out).into_iter().zip(exact(&gates)).zip(exact(&ups)) {
            let due = activate(activation, x, up);
            let allowed = 3e-7 * (due.abs() + x.abs().min(9.0) * up.abs()) + x.abs() * 1e-14;
            assert!((found - due).abs() <= allowed, "{activation:?} of {x}: {found} for {due}");
        }
    }
}

/// Random experts, and tokens that pick among all but the last.
struct Case<T> {
    sizes: [usize; 3],
    weights: [Sample<T>; 2],
    biases: [Option<Vec<T>>; 2],
    gate: Gate,
    activation: Activation,
    tokens: Vec<T>,
    ids: Vec<i32>,
    shares: Vec<f32>,
}

const TOP_K: usize = 3;

impl<T: Float> Case<T> {
    fn new(
        rng: &mut Rng,
        kind: usize,
        sizes @ [count, hidden, inner]: [usize; 3],
        tokens: usize,
    ) -> Self {
        let gate = rng.choice([Gate::Halves, Gate::Interleaved, Gate::None]).unwrap();
        let names = &ACTIVATIONS[..if gate == Gate::None { 4 } else { 5 }];
        let shapes =
            [[if gate == Gate::None { inner } else { 2 * inner }, hidden], [hidden, inner]];
        Self {
            sizes,
            weights: shapes.map(|[n, k]| {
                let kind = Kind::all(rng, k)[kind];
                Sample::new(rng, kind, [count, n, k])
            }),
            biases: shapes.map(|[n, _]| rng.bool().then(|| random(rng, count * n))),
            gate,
            activation: rng.choice(names).unwrap().parse().unwrap(),
            tokens: random(rng, tokens * hidden),
            ids: (0..tokens * TOP_K).map(|_| rng.i32(-1..count as i32 - 1)).collect(),
            shares: random(rng, tokens * TOP_K),
        }
    }

    fn experts<'a>(&'a self, [up, down]: [Weights<'a, T>; 2]) -> Experts<'a, T> {
        let experts = Experts::new(up, down, self.gate, self.activation).unwrap();
        experts.with_biases(self.biases[0].as_deref(), self.biases[1].as_deref()).unwrap()
    }

    fn views(&self) -> [Weights<'_, T>; 2] {
        self.weights.each_ref().map(Sample::weights)
    }

    /// The output for all tokens, in calls of `batch`.
    fn forward(&self, experts: &Experts<'_, T>, batch: usize) -> Vec<T> {
        let (mut workspace, row) = (Workspace::default(), batch * self.sizes[1]);
        let mut output = vec![T::from_f32(f32::NAN); self.tokens.len()];
        let picks = self.ids.chunks(batch * TOP_K).zip(self.shares.chunks(batch * TOP_K));
        for ((tokens, output), (ids, shares)) in
            self.tokens.chunks(row).zip(output.chunks_mut(row)).zip(picks)
        {
            workspace.forward(experts, tokens, ids, shares, output).unwrap();
        }
        output
    }

    fn reference(&self) -> Vec<f64> {
        let [count, hidden, inner] = self.sizes;
        let project = |stage: usize, expert: usize, n: usize, x: &[f64]| -> Vec<f64> {
            let row = |row: usize| {
                let weights = &self.weights[stage].exact[row * x.len()..];
                let bias =
                    self.biases[stage].as_ref().map_or(0.0, |bias| bias[row].to_f32().into());
                x.iter().zip(weights).map(|(x, w)| x * w).sum::<f64>() + bias
            };
            (expert * n..(expert + 1) * n).map(row).collect()
        };
        let (tokens, mut output) = (exact(&self.tokens), vec![0.0; self.tokens.len()]);
        for (pick, &id) in self.ids.iter().enumerate().filter(|(_, id)| **id >= 0) {
            let (token, width) =
                (pick / TOP_K * hidden, self.weights[0].exact.len() / count / hidden);
            let sums = project(0, id as usize, width, &tokens[token..][..hidden]);
            let activated = (0..inner).map(|at| match self.gate {
                Gate::Halves => activate(self.activation, sums[at], sums[inner + at]),
                Gate::Interleaved => activate(self.activation, sums[2 * at], sums[2 * at + 1]),
                Gate::None => activate(self.activation, sums[at], 1.0),
            });
            let result = project(1, id as usize, hidden, &activated.collect::<Vec<_>>());
            for (sum, value) in output[token..].iter_mut().zip(result) {
                *sum += f64::from(self.shares[pick]) * value;
            }
        }
        output
    }

    fn check(&self, tolerance: f64) {
        let (found, due) =
            (exact(&self.forward(&self.experts(self.views()), 1 << 16)), self.reference());
        let size = (due.iter().map(|due| due * due).sum::<f64>() / due.len() as f64).sqrt();
        for (found, due) in found.into_iter().zip(due) {
            let is_close = (found - due).abs() <= tolerance * (due.abs() + 4.0 * size);
            assert!(is_close, "{found} for {due}: {:?}", self.experts(self.views()));
        }
    }
}

#[test]
fn every_format_gate_and_activation_matches_f64_on_odd_sizes() {
    let mut rng = Rng::with_seed(1);
    for round in 0..70 {
        let (sizes, tokens) =
            ([rng.usize(2..6), rng.usize(1..80), rng.usize(1..80)], rng.usize(0..12));
        Case::<f32>::new(&mut rng, round % 7, sizes, tokens).check(1e-5);
        Case::<bf16>::new(&mut rng, round % 7, sizes, tokens).check(1e-2);
    }
    Case::<f32>::new(&mut rng, 0, [3, 40, 300], 5).check(1e-5);
}

#[test]
fn a_token_gives_the_same_bits_in_any_batch_on_any_threads_packed_or_not() {
    // On one thread, there are rows for several waves.
    let case = Case::<bf16>::new(&mut Rng::with_seed(2), 5, [4, 16, 1408], 700);
    let (experts, packed) =
        (case.experts(case.views()), case.views().map(|w| PackedWeights::new(w).unwrap()));
    let alone = threads::with(1, None, || case.forward(&experts, 1));
    for (threads, batch) in [(1, 700), (3, 700), (2, 7)] {
        assert!(threads::with(threads, None, || case.forward(&experts, batch)) == alone);
    }
    assert!(
        case.forward(&case.experts(packed.each_ref().map(PackedWeights::weights)), 700) == alone
    );
}

#[test]
fn a_batch_that_is_too_long_for_one_pass_takes_several() {
    // A pass has room for 64 of these tokens. Only one of a token's picks names an expert.
    let (hidden, top_k, count) = (4096, 256, 130);
    let (up, down) = (vec![1.0 / hidden as f32; hidden], vec![1f32; hidden]);
    let (up, down) = (Weights::new(&up, 1, 1, hidden), Weights::new(&down, 1, hidden, 1));
    let experts = Experts::new(up.unwrap(), down.unwrap(), Gate::None, Activation::Relu2).unwrap();
    let tokens: Vec<_> = (0..count * hidden).map(|index| (index / hidden) as f32).collect();
    let ids: Vec<_> =
        (0..count * top_k).map(|pick| if pick % (top_k + 1) == 0 { 0 } else { -1 }).collect();
    let mut output = vec![f32::NAN; tokens.len()];
    Workspace::default()
        .forward(&experts, &tokens, &ids, &vec![0.5; ids.len()], &mut output)
        .unwrap();
    assert!(output.iter().zip(tokens).all(|(&found, token)| found == 0.5 * token * token));
}

#[track_caller]
fn says<T: fmt::Debug>(result: Result<T>, expected: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), tenon_transport_core::ErrorKind::InvalidArgument);
    assert!(error.to_string().contains(expected), "{error}");
}

#[test]
fn errors_name_the_argument_and_leave_the_output_alone() {
    let zeros = [0f32; 24];
    let (up, down) =
        (Weights::new(&zeros, 2, 4, 3).unwrap(), Weights::new(&zeros[..12], 2, 3, 2).unwrap());
    says(Experts::new(up, down, Gate::None, Activation::Silu), "`up` is 2 × 4 × 3, but `down`");
    let clamped = |limit| Activation::ClampedSwiglu { alpha: 1.0, limit };
    says(Experts::new(up, down, Gate::Halves, clamped(-1.0)), "`limit`");
    let narrow = Weights::new(&zeros[..12], 2, 2, 3).unwrap();
    says(Experts::new(narrow, down, Gate::None, clamped(7.0)), "needs a gate");
    says(
        "swiglu".parse::<Activation>().map_err(Error::from),
        "unknown activation \"swiglu\"; use one of silu",
    );

    let experts = Experts::new(up, down, Gate::Halves, Activation::Silu).unwrap();
    says(experts.with_biases(None, Some(&zeros[..8])), "the bias of `down` has 8 values");
    let (mut workspace, mut output) = (Workspace::default(), [7.0; 6]);
    let mut run = |tokens, ids: &[i64], weights, length| {
        workspace.forward(
            &experts,
            &zeros[..tokens],
            ids,
            &vec![0.0; weights],
            &mut output[..length],
        )
    };
    says(run(6, &[0, 2], 2, 6), "`ids` has 2 for token 1, but there are 2 experts");
    says(run(6, &[i64::MIN, 0], 2, 6), "for token 0");
    says(run(5, &[0], 1, 5), "`tokens` has 5 values");
    says(run(6, &[0, 0], 2, 3), "`output` has 3 values");
    says(run(6, &[0, 0, 0], 3, 6), "`ids` has 3 entries");
    says(run(0, &[0], 1, 0), "`ids` has 1 entries");
    says(run(6, &[0, 0], 1, 6), "`weights` has 1 entries");
    says(run(3, &[0; 257], 257, 3), "at most 256");
    run(0, &[], 0, 0).unwrap();
    assert_eq!(output, [7.0; 6]);
    says(workspace.apply(&experts, &zeros[..5], &[], Layout::contiguous(&[0, 1, 2])), "`values`");
}

#[test]
fn routers_match_sorting_in_f64() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..300 {
        let (groups, size, is_softmax, normalise) =
            (rng.usize(1..5), rng.usize(2..6), rng.bool(), rng.bool());
        let (experts, top_groups) = (groups * size, rng.usize(1..=groups));
        let top_k = rng.usize(1..=top_groups * size);
        let logits: Vec<_> =
            random::<f32>(&mut rng, experts).iter().map(|logit| logit * 4.0).collect();
        let bias = rng.bool().then(|| random::<f32>(&mut rng, experts));

        let total: f64 = exact(&logits).iter().map(|logit| logit.exp()).sum();
        let score = |id: usize| {
            let power = f64::from(logits[id]).exp();
            power / if is_softmax { total } else { 1.0 + power }
        };
        let merit = |id: usize| score(id) + bias.as_ref().map_or(0.0, |bias| bias[id].into());
        let best = |mut ids: Vec<usize>, merit: &dyn Fn(usize) -> f64, count| {
            ids.sort_by(|&a, &b| merit(b).total_cmp(&merit(a)));
            ids.truncate(count);
            ids
        };
        let members = |group: usize| Vec::from_iter(group * size..(group + 1) * size);
        let best_two = |group| best(members(group), &merit, 2).into_iter().map(merit).sum();
        let open = best((0..groups).collect(), &best_two, top_groups);
        let due = best(open.into_iter().flat_map(members).collect(), &merit, top_k);
        let sum = if normalise { due.iter().copied().map(score).sum() } else { 1.0 };

        let router = if is_softmax { Router::softmax } else { Router::sigmoid }(experts, top_k);
        let router = router.groups(groups, top_groups).normalise(normalise).scale(2.5);
        let router = bias.as_ref().map_or(router, |bias| router.bias(bias));
        let (mut ids, mut weights) = (vec![-1; top_k], vec![0.0; top_k]);
        router.route(&logits, &mut ids, &mut weights).unwrap();
        for ((id, weight), due) in ids.into_iter().zip(exact(&weights)).zip(due) {
            assert_eq!(id as usize, due, "{router:?}");
            assert!((weight / (2.5 * score(due) / sum) - 1.0).abs() < 1e-5, "{router:?}");
        }
    }
}

#[test]
fn a_router_takes_masked_huge_and_nan_logits_and_explains_bad_settings() {
    let route = |router: Router<'_>, logits: &[f32]| {
        let (mut ids, mut weights) = ([-1; 2], [0.0; 2]);
        router.route(logits, &mut ids, &mut weights).map(|()| (ids, weights))
    };
    let (router, masked) = (Router::softmax(3, 2), f32::NEG_INFINITY);
    assert_eq!(route(router, &[masked, masked, 1e30]).unwrap(), ([2, 0], [1.0, 0.0]));
    let (ids, weights) = route(router, &[0.0, 1.0, f32::NAN]).unwrap();
    assert!(ids == [2, 1] && weights[0].is_nan());

    says(route(Router::softmax(0, 2), &[]), "`experts` is 0");
    says(route(Router::sigmoid(3, 4), &[]), "`top_k` is 4");
    says(route(router.groups(2, 1), &[]), "`groups` is 2");
    says(route(router.groups(3, 0), &[]), "`top_groups` is 0");
    says(route(router.groups(3, 1), &[]), "`top_k` is 2, but must be from 1 to 1");
    says(route(router.bias(&[0.0]), &[]), "`bias` has 1 values");
    says(route(router, &[0.0; 4]), "`logits` has 4 values");
    says(route(router, &[0.0; 6]), "`ids` and `weights` have 2 and 2 entries, but need 4");
}
