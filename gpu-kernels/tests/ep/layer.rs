//! A small layer whose experts return their rows unchanged.

use tenon::ep::{Exchange, Handle, Mode, Rows};
use tenon::{Group, Result};
use tenon_gpu_kernels::{Gpu, GpuBuffer, Graph, Stream};

use crate::common::experts::{Case, Input};
use crate::upload;

/// An exchange, and a rank's input for it.
pub(crate) struct Layer {
    pub(crate) exchange: Exchange<f32, Stream>,
    pub(crate) tokens: GpuBuffer<f32>,
    pub(crate) ids: GpuBuffer<i32>,
    pub(crate) weights: GpuBuffer<f32>,
    pub(crate) rows: Rows<f32, Stream>,
    pub(crate) output: GpuBuffer<f32>,
    pub(crate) stream: Stream,
    rank: usize,
}

impl Layer {
    pub(crate) fn case() -> Case {
        Case { tokens: vec![6], ..Case::default() }
    }

    pub(crate) fn new(world: &mut Group, gpu: &Gpu, mode: Mode) -> Self {
        Self::on(world, gpu.stream().unwrap(), mode)
    }

    pub(crate) fn on(world: &mut Group, stream: Stream, mode: Mode) -> Self {
        let (case, rank) = (Self::case(), world.rank());
        let (tokens, ids, weights) = upload(&stream, &case.input(rank));
        let output = stream.zeros(tokens.len()).unwrap();
        let exchange = Exchange::on(world, case.settings(mode), &stream).unwrap();
        Self { exchange, tokens, ids, weights, rows: Rows::new(), output, stream, rank }
    }

    /// A low-latency layer that has run once.
    pub(crate) fn warm(world: &mut Group, gpu: &Gpu) -> Self {
        let mut layer = Self::new(world, gpu, Mode::LowLatency);
        layer.run().unwrap();
        layer
    }

    /// Replaces the input with the one for `seed`, in the same memory.
    pub(crate) fn set_input(&mut self, seed: u64) {
        let Input { tokens, ids, weights } = Self::case().with_seed(seed).input(self.rank);
        self.stream.write(&mut self.tokens, &tokens).unwrap();
        self.stream.write(&mut self.ids, &ids).unwrap();
        self.stream.write(&mut self.weights, &weights).unwrap();
    }

    pub(crate) fn dispatch(&mut self) -> Result<Handle<Stream>> {
        self.exchange.dispatch(&self.tokens, &self.ids, &self.weights, &mut self.rows)
    }

    pub(crate) fn combine(&mut self, handle: &Handle<Stream>) -> Result<()> {
        self.exchange.combine(handle, self.rows.values(), &mut self.output)
    }

    /// Queues a dispatch and a combine.
    pub(crate) fn forward(&mut self) -> Result<()> {
        let handle = self.dispatch()?;
        self.combine(&handle)
    }

    /// The same, each in two halves.
    pub(crate) fn forward_in_halves(&mut self) -> Result<()> {
        let sent = self.exchange.send_dispatch(&self.tokens, &self.ids, &self.weights)?;
        let handle = sent.receive(&mut self.rows)?;
        self.exchange.send_combine(&handle, self.rows.values())?.receive(&mut self.output)
    }

    pub(crate) fn run(&mut self) -> Result<()> {
        self.forward()?;
        self.exchange.synchronize()
    }

    /// The graph of `body`, which must use only this layer's memory.
    pub(crate) fn capture<R>(&mut self, body: impl FnOnce(&mut Self) -> Result<R>) -> (Graph, R) {
        let stream = self.stream.clone();
        // SAFETY: every test waits for its graphs before it drops their layer.
        unsafe { stream.capture(|| body(self)) }.unwrap()
    }

    /// Waits for the layer's stream, and returns the output.
    pub(crate) fn output(&mut self) -> Vec<f32> {
        self.exchange.synchronize().unwrap();
        self.stream.download(&self.output).unwrap()
    }
}

/// The same layer on the host.
pub(crate) struct Reference {
    pub(crate) exchange: Exchange<f32>,
    rows: Rows<f32>,
    rank: usize,
}

impl Reference {
    pub(crate) fn new(world: &mut Group, mode: Mode) -> Self {
        Self {
            exchange: Layer::case().exchange(world, mode),
            rows: Rows::new(),
            rank: world.rank(),
        }
    }

    /// The output for the input of `seed`. All ranks call it together.
    pub(crate) fn output(&mut self, seed: u64) -> Vec<f32> {
        let Input { tokens, ids, weights } = Layer::case().with_seed(seed).input(self.rank);
        let handle = self.exchange.dispatch(&tokens, &ids, &weights, &mut self.rows).unwrap();
        let mut output = vec![0.0; tokens.len()];
        self.exchange.combine(&handle, self.rows.values(), &mut output).unwrap();
        output
    }
}
