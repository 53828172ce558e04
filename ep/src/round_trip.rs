//! Dispatch, a rank's own experts, and combine, as one call in any [`Space`].

use std::fmt;

use bytemuck::Pod;
use tenon_cpu_kernels::rows::Encoding;
use tenon_cpu_kernels::{E4m3, E4m3Fnuz, Element, Float, Fp8Format};
use tenon_transport_core::Result;

use crate::error::invalid;
use crate::space::Backend;
use crate::{Exchange, Mode, Rows, Space};

/// The name that errors give the call.
const CALL: &str = "forward_over";

/// The experts of one rank, with the means to run them in the space `S`.
pub trait LocalExperts<T: Pod, S: Space> {
    /// The number of experts, and of values in a token.
    fn shape(&self) -> (usize, usize);

    /// Does all that can fail before the dispatch in `space` starts. `rows` is the most that can
    /// come, if the exchange is in low-latency mode.
    ///
    /// # Errors
    /// If the experts cannot run there, or on rows in that format.
    fn prepare(&mut self, space: &S, is_fp8: bool, rows: Option<usize>) -> Result<()>;

    /// The result of each of `rows`.
    ///
    /// # Errors
    /// If there is no memory for them.
    fn run<R: Encoding<T>>(&mut self, rows: &Rows<R, S>) -> Result<&S::Slice<T>>;
}

/// A call's tokens, their experts' ids, and their weights.
type Batch<'a, T, I, S> =
    (&'a <S as Space>::Slice<T>, &'a <S as Space>::Slice<I>, &'a <S as Space>::Slice<f32>);

/// The rows that a layer keeps from one call over an exchange to the next.
pub struct RoundTrip<T: Pod, S: Space> {
    rows: Rows<T, S>,
    fp8_rows: Rows<E4m3, S>,
    fnuz_rows: Rows<E4m3Fnuz, S>,
    /// Whether tokens travel in FP8, in the variant that the exchange has chosen.
    pub fp8_dispatch: bool,
}

impl<T: Float, S: Space> RoundTrip<T, S> {
    /// Dispatches the tokens, runs this rank's `experts`, and combines their results in `output`.
    ///
    /// # Errors
    /// As for [`Layer::forward_over`](crate::Layer::forward_over).
    pub fn run<I: Element + Into<i64>>(
        &mut self,
        exchange: &mut Exchange<T, S>,
        mut experts: impl LocalExperts<T, S>,
        batch: Batch<'_, T, I, S>,
        output: &mut S::Slice<T>,
    ) -> Result<()> {
        exchange.admit(CALL)?;
        exchange.begin(CALL, |exchange| {
            check(exchange, experts.shape(), S::len::<T>(batch.0), S::len::<T>(output))?;
            exchange.backend.check_argument::<T>("output", output)
        })?;
        let rows = (exchange.mode() == Mode::LowLatency).then_some(exchange.peers.plan.max_rows);
        if let Err(error) = experts.prepare(exchange.stream(), self.fp8_dispatch, rows) {
            // No peer waits for a call that is being captured, so the exchange can live on.
            return match exchange.stream().check_can_wait(CALL) {
                Ok(()) => exchange.begin(CALL, |_| Err(error)),
                Err(_) => Err(error.during(CALL)),
            };
        }
        match self.fp8_dispatch.then(|| exchange.fp8_format()) {
            Some(Fp8Format::E4m3) => {
                travel::<T, S, E4m3, I>(exchange, experts, batch, &mut self.fp8_rows, output)
            }
            Some(Fp8Format::E4m3Fnuz) => {
                travel::<T, S, E4m3Fnuz, I>(exchange, experts, batch, &mut self.fnuz_rows, output)
            }
            None => travel::<T, S, T, I>(exchange, experts, batch, &mut self.rows, output),
        }
    }
}

fn check<T: Float, S: Space>(
    exchange: &Exchange<T, S>,
    (given, values): (usize, usize),
    tokens: usize,
    output: usize,
) -> Result<()> {
    let (count, hidden) = (exchange.local_experts().len(), exchange.peers.plan.layout.hidden);
    if (given, values) != (count, hidden) {
        return Err(invalid(format!(
            "`experts` has {given} experts for tokens of {values} values, but the exchange gives this \
             rank {count} for tokens of {hidden}; pass those that `local_experts` lists"
        )));
    }
    if output != tokens {
        return Err(invalid(format!("`output` has {output} values, but `tokens` has {tokens}")));
    }
    Ok(())
}

/// Makes the round trip with rows of `R`.
fn travel<T: Float, S: Space, R: Encoding<T>, I: Element + Into<i64>>(
    exchange: &mut Exchange<T, S>,
    mut experts: impl LocalExperts<T, S>,
    (tokens, ids, weights): Batch<'_, T, I, S>,
    rows: &mut Rows<R, S>,
    output: &mut S::Slice<T>,
) -> Result<()> {
    let handle = exchange.dispatch::<R, I>(tokens, ids, weights, rows)?;
    // If this rank cannot run its experts, the others must hear of it, or they would wait in vain.
    let results = exchange.begin(CALL, |_| experts.run(rows))?;
    exchange.combine(&handle, results, output)
}

impl<T: Pod, S: Space> Default for RoundTrip<T, S> {
    fn default() -> Self {
        Self {
            rows: Rows::new(),
            fp8_rows: Rows::new(),
            fnuz_rows: Rows::new(),
            fp8_dispatch: false,
        }
    }
}

impl<T: Pod, S: Space> fmt::Debug for RoundTrip<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RoundTrip")
            .field("fp8_dispatch", &self.fp8_dispatch)
            .finish_non_exhaustive()
    }
}
