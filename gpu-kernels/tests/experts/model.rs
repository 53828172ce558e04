//! Experts and tokens that lie on both the host and the GPU.
//!
//! Elements are -1, 0 or 1 and scales are powers of two. With `Relu2` every sum is then exact in any
//! order, so results must equal the CPU's.

use fastrand::Rng;
use tenon::gpu::gemm::Weights;
use tenon::gpu::moe::Experts;
use tenon::gpu::{Gpu, GpuBuffer, Graph, Stream};
use tenon::moe::{self, Activation, Gate};
use tenon::{E4m3, Float, Result, gemm};

pub(crate) fn new_stream() -> Stream {
    Gpu::open(0).unwrap().stream().unwrap()
}

pub(crate) fn capture(stream: &Stream, body: impl FnOnce() -> Result<()>) -> Graph {
    // SAFETY: each test keeps what it captures until it has waited for the last replay.
    unsafe { stream.capture(body) }.unwrap().0
}

pub(crate) struct Twin<E> {
    pub(crate) host: Vec<E>,
    pub(crate) device: GpuBuffer<E>,
}

impl<E: bytemuck::Pod> Twin<E> {
    pub(crate) fn new(stream: &Stream, elements: impl IntoIterator<Item = E>) -> Self {
        let host = Vec::from_iter(elements);
        Self { device: stream.upload(&host).unwrap(), host }
    }

    pub(crate) fn set(&mut self, stream: &Stream, mut element: impl FnMut(usize) -> E) {
        self.host = (0..self.host.len()).map(&mut element).collect();
        stream.write(&mut self.device, &self.host).unwrap();
    }
}

fn small(rng: &mut Rng) -> f32 {
    rng.i8(-1..=1).into()
}

/// A projection in both formats, with a bias.
pub(crate) struct Matrices<T> {
    pub(crate) plain: Twin<T>,
    fp8: Twin<E4m3>,
    scales: Twin<f32>,
    bias: Twin<T>,
    shape: [usize; 3],
}

impl<T: Float> Matrices<T> {
    fn random(stream: &Stream, rng: &mut Rng, shape @ [groups, n, k]: [usize; 3]) -> Self {
        let blocks = groups * n.div_ceil(128) * k.div_ceil(128);
        Self {
            plain: Twin::new(stream, (0..groups * n * k).map(|_| T::from_f32(small(rng)))),
            fp8: Twin::new(stream, (0..groups * n * k).map(|_| E4m3::from_f32(small(rng)))),
            // Neighbouring blocks always differ.
            scales: Twin::new(stream, (0..blocks).map(|block| [0.5, 1.0, 0.25][block % 3])),
            bias: Twin::new(stream, (0..groups * n).map(|_| T::from_f32(small(rng)))),
            shape,
        }
    }

    fn on_host(&self, in_fp8: bool) -> gemm::Weights<'_, T> {
        let [groups, n, k] = self.shape;
        match in_fp8 {
            true => gemm::Weights::fp8(&self.fp8.host, &self.scales.host, groups, n, k).unwrap(),
            false => gemm::Weights::new(&self.plain.host, groups, n, k).unwrap(),
        }
    }

    fn on_gpu(&self, in_fp8: bool) -> Weights<'_, T> {
        let [groups, n, k] = self.shape;
        match in_fp8 {
            true => Weights::fp8(&self.fp8.device, &self.scales.device, groups, n, k).unwrap(),
            false => Weights::new(&self.plain.device, groups, n, k).unwrap(),
        }
    }
}

pub(crate) struct Model<T> {
    pub(crate) up: Matrices<T>,
    pub(crate) down: Matrices<T>,
    gate: Gate,
    pub(crate) activation: Activation,
    pub(crate) in_fp8: bool,
    pub(crate) has_biases: bool,
}

impl<T: Float> Model<T> {
    pub(crate) fn new(stream: &Stream, seed: u64, shape: [usize; 3], gate: Gate) -> Self {
        let ([experts, hidden, inner], rng) = (shape, &mut Rng::with_seed(seed));
        let rows = if gate == Gate::None { inner } else { 2 * inner };
        let up = Matrices::random(stream, rng, [experts, rows, hidden]);
        let down = Matrices::random(stream, rng, shape);
        Self { up, down, gate, activation: Activation::Relu2, in_fp8: false, has_biases: true }
    }

    pub(crate) fn on_host(&self) -> moe::Experts<'_, T> {
        let [up, down] = [&self.up, &self.down].map(|each| each.on_host(self.in_fp8));
        let [a, b] = [&self.up, &self.down].map(|each| self.has_biases.then_some(&*each.bias.host));
        moe::Experts::new(up, down, self.gate, self.activation).unwrap().with_biases(a, b).unwrap()
    }

    pub(crate) fn on_gpu(&self) -> Result<Experts<'_, T>> {
        let [up, down] = [&self.up, &self.down].map(|each| each.on_gpu(self.in_fp8));
        let [a, b] =
            [&self.up, &self.down].map(|each| self.has_biases.then_some(&*each.bias.device));
        Experts::new(up, down, self.gate, self.activation)?.with_biases(a, b)
    }
}

/// The arguments of a call.
pub(crate) struct Batch<T> {
    pub(crate) stream: Stream,
    pub(crate) tokens: Twin<T>,
    pub(crate) ids: Twin<i32>,
    pub(crate) weights: Twin<f32>,
    pub(crate) output: Twin<T>,
    experts: i32,
}

impl<T: Float> Batch<T> {
    pub(crate) fn new(
        stream: &Stream,
        [count, hidden]: [usize; 2],
        top_k: usize,
        experts: i32,
    ) -> Self {
        let rows = || Twin::new(stream, vec![T::zeroed(); count * hidden]);
        let ids = Twin::new(stream, vec![0; count * top_k]);
        let weights = Twin::new(stream, vec![0.0; count * top_k]);
        let mut batch =
            Self { stream: stream.clone(), tokens: rows(), ids, weights, output: rows(), experts };
        batch.draw(0);
        batch
    }

    /// Fills the same memory with other tokens, some of whose ids are -1, and spoils the output.
    pub(crate) fn draw(&mut self, seed: u64) {
        let (stream, rng) = (&self.stream, &mut Rng::with_seed(seed));
        self.tokens.set(stream, |_| T::from_f32(small(rng)));
        self.ids.set(stream, |_| rng.i32(-1..self.experts));
        self.weights.set(stream, |_| rng.f32());
        self.output.set(stream, |_| T::from_f32(f32::NAN));
    }

    /// Each value of the output, from the GPU and then from the host.
    pub(crate) fn outputs(&self) -> impl Iterator<Item = (f32, f32)> {
        let pairs =
            self.stream.download(&self.output.device).unwrap().into_iter().zip(&self.output.host);
        pairs.map(|(device, host)| (device.to_f32(), host.to_f32()))
    }

    #[track_caller]
    pub(crate) fn assert_outputs_agree(&self, context: &str) {
        for (i, (device, host)) in self.outputs().enumerate() {
            assert_eq!(device, host, "at {i} with {context}");
        }
    }
}
