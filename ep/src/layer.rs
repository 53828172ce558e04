//! The whole of a mixture-of-experts block after its router, in one process or over an exchange.

use std::fmt;

use bytemuck::Pod;
use tenon_cpu_kernels::experts::{Experts, Workspace};
use tenon_cpu_kernels::gemm::Layout;
use tenon_cpu_kernels::rows::Encoding;
use tenon_cpu_kernels::{Element, Float};
use tenon_transport_core::Result;

use crate::round_trip::{LocalExperts, RoundTrip};
use crate::{Exchange, Host, Rows};

/// Runs tokens through the [`Experts`] that they picked, and adds up the weighted results.
///
/// It holds no weights, only working memory, so one serves all the blocks of a model. That memory
/// grows to what the largest call needs, and after that a call allocates nothing. Each thread
/// also keeps memory for the GEMM, which it allocates when it first helps.
///
/// A token's output depends on nothing but the token, its picks and their experts. Over an exchange
/// the placement also fixes the order in which its results are added.
pub struct Layer<T: Pod> {
    workspace: Workspace<T>,
    round_trip: RoundTrip<T, Host>,
}

impl<T: Float> Layer<T> {
    /// A layer with no memory yet.
    pub fn new() -> Self {
        Self { workspace: Workspace::default(), round_trip: RoundTrip::default() }
    }

    /// Whether [`forward_over`](Self::forward_over) rounds tokens to FP8 for their journey, which
    /// halves the bytes of `bf16`. By default it does not. All ranks must choose the same.
    pub fn set_fp8_dispatch(&mut self, fp8: bool) {
        self.round_trip.fp8_dispatch = fp8;
    }

    /// Writes a row of `output` for each of `tokens`, when this process has all the experts.
    ///
    /// `ids` and `weights` have the same number of entries for each token, at most 256. An id of -1
    /// means no expert, and a token that has none gets zeros.
    ///
    /// # Errors
    /// `InvalidArgument` if the lengths do not fit together or an id is out of range, and then
    /// `output` is unchanged. Also if there is no memory.
    pub fn forward<I: Element + Into<i64>>(
        &mut self,
        experts: &Experts<'_, T>,
        tokens: &[T],
        ids: &[I],
        weights: &[f32],
        output: &mut [T],
    ) -> Result<()> {
        self.workspace.forward(experts, tokens, ids, weights, output)
    }

    /// Like [`forward`](Self::forward), when the experts are spread over the ranks of `exchange`. All
    /// of them call it together, each with its own tokens, and with the `experts` that
    /// [`Exchange::local_experts`] lists.
    ///
    /// # Errors
    /// `InvalidArgument` if `experts` or `output` does not fit the exchange, and otherwise as for
    /// [`Exchange::dispatch`]. Any error fails the exchange on all ranks.
    pub fn forward_over<I: Element + Into<i64>>(
        &mut self,
        exchange: &mut Exchange<T>,
        experts: &Experts<'_, T>,
        tokens: &[T],
        ids: &[I],
        weights: &[f32],
        output: &mut [T],
    ) -> Result<()> {
        let local = OnHost { experts, workspace: &mut self.workspace };
        self.round_trip.run::<I>(exchange, local, (tokens, ids, weights), output)
    }
}

/// A rank's experts, between dispatch and combine.
struct OnHost<'a, T> {
    experts: &'a Experts<'a, T>,
    workspace: &'a mut Workspace<T>,
}

impl<T: Float> LocalExperts<T, Host> for OnHost<'_, T> {
    fn shape(&self) -> (usize, usize) {
        (self.experts.count(), self.experts.hidden())
    }

    fn prepare(&mut self, _: &Host, _: bool, _: Option<usize>) -> Result<()> {
        Ok(())
    }

    fn run<R: Encoding<T>>(&mut self, rows: &Rows<R>) -> Result<&[T]> {
        let layout = Layout::padded(rows.offsets(), rows.counts());
        self.workspace.apply(self.experts, rows.values(), rows.scales(), layout)
    }
}

impl<T: Float> Default for Layer<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Pod> fmt::Debug for Layer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layer")
            .field("fp8_dispatch", &self.round_trip.fp8_dispatch)
            .finish_non_exhaustive()
    }
}
