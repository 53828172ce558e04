//! The whole of a mixture-of-experts block after its router, in one process or over an exchange.

use std::fmt;

use bytemuck::Pod;
use tenon_cpu_kernels::experts::{Experts, Workspace};
use tenon_cpu_kernels::gemm::Layout;
use tenon_cpu_kernels::rows::Encoding;
use tenon_cpu_kernels::{E4m3, Element, Float};
use tenon_transport_core::Result;

use crate::error::invalid;
use crate::{Exchange, Rows};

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
    rows: Rows<T>,
    fp8_rows: Rows<E4m3>,
    fp8_dispatch: bool,
}

impl<T: Float> Layer<T> {
    /// A layer with no memory yet.
    pub fn new() -> Self {
        let (workspace, rows, fp8_rows, fp8_dispatch) = Default::default();
        Self { workspace, rows, fp8_rows, fp8_dispatch }
    }

    /// Whether [`forward_over`](Self::forward_over) rounds tokens to FP8 for their journey, which
    /// halves the bytes of `bf16`. By default it does not. All ranks must choose the same.
    pub fn set_fp8_dispatch(&mut self, fp8: bool) {
        self.fp8_dispatch = fp8;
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
        exchange.begin(CALL, |exchange| check(exchange, experts, tokens.len(), output.len()))?;
        let (workspace, batch) = (&mut self.workspace, (tokens, ids, weights));
        match self.fp8_dispatch {
            true => round_trip(exchange, experts, batch, &mut self.fp8_rows, workspace, output),
            false => round_trip(exchange, experts, batch, &mut self.rows, workspace, output),
        }
    }
}

/// The name that errors give the call.
const CALL: &str = "forward_over";

fn check<T: Float>(
    exchange: &Exchange<T>,
    experts: &Experts<'_, T>,
    tokens: usize,
    output: usize,
) -> Result<()> {
    let (count, hidden) = (exchange.local_experts().len(), exchange.peers.plan.layout.hidden);
    if (experts.count(), experts.hidden()) != (count, hidden) {
        return Err(invalid(format!(
            "`experts` has {} experts for tokens of {} values, but the exchange gives this rank \
             {count} for tokens of {hidden}; pass those that `local_experts` lists",
            experts.count(),
            experts.hidden()
        )));
    }
    if output != tokens {
        return Err(invalid(format!("`output` has {output} values, but `tokens` has {tokens}")));
    }
    Ok(())
}

/// Dispatches the tokens as rows of `R`, runs this rank's experts, and combines their results.
fn round_trip<T: Float, R: Encoding<T>, I: Element + Into<i64>>(
    exchange: &mut Exchange<T>,
    experts: &Experts<'_, T>,
    (tokens, ids, weights): (&[T], &[I], &[f32]),
    rows: &mut Rows<R>,
    workspace: &mut Workspace<T>,
    output: &mut [T],
) -> Result<()> {
    let handle = exchange.dispatch(tokens, ids, weights, rows)?;
    let layout = Layout::padded(rows.offsets(), rows.counts());
    // If this rank cannot run its experts, the others must hear of it, or they would wait in vain.
    let results =
        exchange.begin(CALL, |_| workspace.apply(experts, rows.values(), rows.scales(), layout))?;
    exchange.combine(&handle, results, output)
}

impl<T: Float> Default for Layer<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Pod> fmt::Debug for Layer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layer").field("fp8_dispatch", &self.fp8_dispatch).finish_non_exhaustive()
    }
}
