//! The calls of a mixture-of-experts block on a GPU, and the checks of their arguments.
//!
//! A call does all that can fail, such as allocating, before it queues anything. So a call that is
//! refused during a capture adds nothing to the graph.

use std::fmt;

use bytemuck::Pod;
use tenon_cpu_kernels::experts::checks;
use tenon_cpu_kernels::rows::Encoding;
use tenon_cpu_kernels::{DType, Element, Float};
use tenon_ep::backend::{LocalExperts, RoundTrip};
use tenon_ep::{Exchange, Rows};
use tenon_transport_core::Result;

use super::Experts;
use super::picks::{Batch, Picks};
use super::projections::Projections;
use crate::gemm::{ALIGNMENT, Gemm, Input, OnDevice};
use crate::{GpuSlice, Stream, invalid};

/// Runs tokens through the [`Experts`] that they picked, and adds up the weighted results. `T` is
/// `bf16` or `f16`.
///
/// It holds no weights, only working memory, so one serves all the blocks of a model. That memory
/// grows to what the largest call needs. After that a call only queues kernels on the layer's
/// stream, and may be [captured](Stream::capture).
///
/// The layer's graphs use the same memory as its other calls, so no two of them may run at once.
/// Memory that a graph has captured is kept until the layer is dropped.
pub struct Layer<T: Pod> {
    projections: Projections<T>,
    picks: Picks,
    round_trip: RoundTrip<T, Stream>,
}

impl<T: Float> Layer<T> {
    /// Loads the kernels. That waits for whatever the GPU is running, so do it at set-up.
    ///
    /// # Errors
    /// `InvalidArgument` if `T` is `f32`, and otherwise as for [`Gemm::new`].
    pub fn new(stream: &Stream) -> Result<Self> {
        if !matches!(T::DTYPE, DType::Bf16 | DType::F16) {
            return Err(invalid(format!(
                "experts on a GPU take bf16 or f16, not {}; convert the tokens and the weights",
                T::DTYPE
            )));
        }
        let projections = Projections::new(Gemm::new(stream)?);
        let picks = Picks::load(stream.gpu(), T::DTYPE)?;
        stream.faults().add(&picks.fault);
        Ok(Self { projections, picks, round_trip: RoundTrip::default() })
    }

    /// The stream on which calls are queued.
    pub fn stream(&self) -> &Stream {
        self.projections.gemm.stream()
    }

    /// Queues later calls on another stream of the same GPU, as [`Gemm::set_stream`] does.
    ///
    /// # Errors
    /// `InvalidArgument` if `stream` is on another GPU. The layer then keeps its stream.
    pub fn set_stream(&mut self, stream: &Stream) -> Result<()> {
        self.projections.gemm.set_stream(stream)?;
        stream.faults().add(&self.picks.fault);
        Ok(())
    }

    /// Whether [`forward_over`](Self::forward_over) rounds tokens to FP8 for their journey, which
    /// halves their bytes. By default it does not. All ranks must choose the same.
    pub fn set_fp8_dispatch(&mut self, fp8: bool) {
        self.round_trip.fp8_dispatch = fp8;
    }

    /// Queues writing a row of `output` for each of `tokens`, when this GPU has all the experts.
    ///
    /// `ids` are `i32` or `i64`. They and `weights` have the same number of entries for each token,
    /// at most 256. An id of -1 means no expert, and a token that has none gets zeros. An id that is
    /// out of range counts as -1, and is an error at the next [`check`](Self::check).
    ///
    /// # Errors
    /// `InvalidArgument` if the lengths do not fit together, an argument is misaligned or on another
    /// GPU, there is no memory, or a call that needs more memory or kernels is being captured. Then
    /// nothing is queued. Also if [`check`](Self::check) fails.
    pub fn forward<I: Element + Into<i64>>(
        &mut self,
        experts: &Experts<'_, T>,
        tokens: &GpuSlice<T>,
        ids: &GpuSlice<I>,
        weights: &GpuSlice<f32>,
        output: &mut GpuSlice<T>,
    ) -> Result<()> {
        self.check()?;
        let (stream, hidden) = (&self.stream().clone(), experts.hidden());
        let top_k = checks::top_k(hidden, [tokens.len(), ids.len(), weights.len(), output.len()])?;
        if !matches!(I::DTYPE, DType::I32 | DType::I64) {
            return Err(invalid(format!("`ids` is {}, but a GPU takes i32 or i64", I::DTYPE)));
        }
        stream.gpu().check("tokens", tokens, ALIGNMENT)?;
        stream.gpu().check("ids", ids, size_of::<I>())?;
        stream.gpu().check("weights", weights, size_of::<f32>())?;
        stream.gpu().check("output", output, ALIGNMENT)?;
        self.projections.prepare(experts, false)?;
        if ids.is_empty() {
            return stream.clear(output);
        }

        let batch = Batch { tokens: tokens.len() / hidden, top_k, experts: experts.count() };
        self.projections.reserve(experts, batch.picks())?;
        // SAFETY: the arguments have been checked against `batch`. The sort gives an offset for each
        // expert, and a token for each row within them.
        unsafe {
            let (offsets, sources) = self.picks.sort(stream, batch, ids)?;
            let layout = OnDevice { offsets: Some(offsets), slab_rows: 0, counts: None };
            let x = Input::Gathered { tokens, sources };
            let results = self.projections.run(experts, x, layout, batch.picks())?;
            self.picks.sum(stream, batch, results, weights, output)
        }
    }

    /// Like [`forward`](Self::forward), when the experts are spread over the ranks of `exchange`. All
    /// of them call it together, each with its own tokens, and with the `experts` that
    /// [`Exchange::local_experts`] lists. The exchange must be on the layer's stream.
    ///
    /// # Errors
    /// `InvalidArgument` if `experts`, `output` or the stream does not fit the exchange, and otherwise
    /// as for [`Exchange::dispatch`]. An error fails the exchange on all ranks, unless it is that
    /// the call cannot be captured.
    pub fn forward_over<I: Element + Into<i64>>(
        &mut self,
        exchange: &mut Exchange<T, Stream>,
        experts: &Experts<'_, T>,
        tokens: &GpuSlice<T>,
        ids: &GpuSlice<I>,
        weights: &GpuSlice<f32>,
        output: &mut GpuSlice<T>,
    ) -> Result<()> {
        let local = OnGpu { experts, projections: &mut self.projections };
        self.round_trip.run::<I>(exchange, local, (tokens, ids, weights), output)
    }

    /// Checks whether the GPU has found a wrong id in an earlier [`forward`](Self::forward), or in a
    /// graph's replay of one. It does not wait. [`Stream::synchronize`] and [`Stream::download`] make
    /// the same check.
    ///
    /// # Errors
    /// `InvalidArgument`, naming the first wrong id. It is reported once, and the layer stays usable.
    pub fn check(&self) -> Result<()> {
        self.projections.gemm.check()
    }
}

/// A rank's experts, between dispatch and combine.
struct OnGpu<'a, T> {
    experts: &'a Experts<'a, T>,
    projections: &'a mut Projections<T>,
}

impl<T: Float> LocalExperts<T, Stream> for OnGpu<'_, T> {
    fn shape(&self) -> (usize, usize) {
        (self.experts.count(), self.experts.hidden())
    }

    fn prepare(&mut self, stream: &Stream, is_fp8: bool, rows: Option<usize>) -> Result<()> {
        let own = self.projections.gemm.stream();
        stream.require_gpu("layer", own.gpu())?;
        if stream.as_raw() != own.as_raw() {
            return Err(invalid(
                "the layer and the exchange are on different streams; call `set_stream` on both",
            ));
        }
        self.projections.prepare(self.experts, is_fp8)?;
        rows.map_or(Ok(()), |rows| self.projections.reserve(self.experts, rows))
    }

    fn run<R: Encoding<T>>(&mut self, rows: &Rows<R, Stream>) -> Result<&GpuSlice<T>> {
        self.projections.reserve(self.experts, rows.len())?;
        let (address, len) = (rows.values().address(), rows.values().len());
        let (offsets, counts) = (Some(rows.offsets()), Some(rows.counts()));
        let layout = OnDevice { offsets, slab_rows: 0, counts };
        // SAFETY: `R` is a byte of FP8 or else `T`. The exchange has just filled `rows` on this stream, for
        // as many experts and values as `shape` gave it, in allocations of their own.
        unsafe {
            let x = match R::FORMAT {
                Some(format) => {
                    let values = GpuSlice::from_raw_parts(address, len);
                    Input::Fp8 { values, scales: rows.scales(), format }
                }
                None => Input::Plain(GpuSlice::from_raw_parts(address, len)),
            };
            self.projections.run(self.experts, x, layout, rows.len())
        }
    }
}

impl<T: Pod> fmt::Debug for Layer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layer")
            .field("stream", self.projections.gemm.stream())
            .field("fp8_dispatch", &self.round_trip.fp8_dispatch)
            .finish_non_exhaustive()
    }
}
