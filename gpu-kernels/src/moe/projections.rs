//! Runs experts on rows that are grouped by expert, in two launches: `up` with its bias, activation
//! and gate, and then `down` with its bias.

use tenon_cpu_kernels::Float;
use tenon_transport_core::Result;

use super::Experts;
use super::experts::check_width;
use super::scratch::Scratch;
use crate::gemm::{Gemm, Input, OnDevice, Product};
use crate::{GpuSlice, invalid};

pub(super) struct Projections<T> {
    pub(super) gemm: Gemm,
    /// The rows between the two.
    activated: Scratch<T>,
    results: Scratch<T>,
}

impl<T: Float> Projections<T> {
    pub(super) fn new(gemm: Gemm) -> Self {
        Self { gemm, activated: Scratch::new(), results: Scratch::new() }
    }

    /// Checks `experts`, and loads the kernels that they need for rows that may be in FP8.
    pub(super) fn prepare(&mut self, experts: &Experts<'_, T>, has_fp8_rows: bool) -> Result<()> {
        experts.check(self.gemm.stream().gpu())?;
        check_width("hidden", experts.hidden(), has_fp8_rows)?;
        if has_fp8_rows || experts.up.is_fp8() || experts.down.is_fp8() {
            self.gemm.load_fp8()?;
        }
        Ok(())
    }

    /// Makes room for so many rows.
    pub(super) fn reserve(&mut self, experts: &Experts<'_, T>, rows: usize) -> Result<()> {
        if i32::try_from(rows).is_err() {
            return Err(invalid(format!(
                "{rows} rows are too many for the experts; split the call"
            )));
        }
        self.activated.reserve(self.gemm.stream(), rows * experts.inner())?;
        self.results.reserve(self.gemm.stream(), rows * experts.hidden())
    }

    /// Queues the experts, and returns the result of each row. Those of no group are unspecified.
    ///
    /// # Safety
    /// `experts` must have been [prepared](Self::prepare) for this kind of `x`, and `rows`
    /// [reserved](Self::reserve). `x` and `layout` must be as [`Gemm::queue`] requires.
    pub(super) unsafe fn run(
        &mut self,
        experts: &Experts<'_, T>,
        x: Input<'_, T>,
        layout: OnDevice<'_>,
        rows: usize,
    ) -> Result<&GpuSlice<T>> {
        let Experts { up, down, after_up, after_down } = *experts;
        let activated = self.activated.first(rows * experts.inner());
        let results = self.results.first(rows * experts.hidden());
        // SAFETY: the caller vouches for `x` and `layout`, `Experts::new` has checked the shapes,
        // and both outputs are allocations of this GPU with `rows` rows.
        unsafe {
            let y = &mut *activated;
            self.gemm.queue(&Product { x, weights: up, layout, rows, epilogue: after_up, y })?;
            let (x, y) = (Input::Plain(activated), &mut *results);
            self.gemm.queue(&Product {
                x,
                weights: down,
                layout,
                rows,
                epilogue: after_down,
                y,
            })?;
        }
        Ok(results)
    }
}
