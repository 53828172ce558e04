//! Takes rows that are grouped by expert through `up`, the activation and `down`.
//!
//! They go in *waves*, each short enough that what passes between the three steps stays in the
//! processor's cache. That also bounds the memory, however many rows there are.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use tenon_transport_core::Result;

use super::{Experts, first};
use crate::gemm::code::Code;
use crate::gemm::ext::LayoutExt;
use crate::gemm::{self, Input, Layout, Output};
use crate::{Float, threads};

/// The sums of `up` in a wave, for each thread.
const WAVE_BYTES: usize = 4 << 20;

/// The fewest rows in a wave. An expert whose rows fall in two waves is read twice.
const LEAST_WAVE: usize = 768;

/// The sums that a thread activates at a time: some microseconds of work.
const VALUES_PER_TASK: usize = 1 << 14;

/// The memory of one wave.
#[derive(Default)]
pub(super) struct Waves {
    /// The layout of its rows.
    offsets: Vec<u32>,
    counts: Vec<u32>,
    sums: Vec<f32>,
    /// Numbers of the tokens' type, in memory that suits any.
    activated: Vec<f32>,
}

impl Waves {
    /// Fills the rows of `results` that `layout`, which has been checked, gives to an expert.
    pub(super) fn run<T: Float>(
        &mut self,
        experts: &Experts<'_, T>,
        x: Input<'_>,
        layout: Layout<'_>,
        results: &mut [T],
    ) -> Result<()> {
        let (hidden, width) = (experts.hidden(), experts.up.n());
        let longest = threads::count().saturating_mul(WAVE_BYTES) / size_of::<f32>() / width;
        let longest = longest.max(LEAST_WAVE).min(results.len() / hidden);
        // Sized for all of `results`, so that the memory does not depend on how many picks were -1.
        first(&mut self.sums, longest.saturating_mul(width))?;
        first(&mut self.activated, longest.saturating_mul(experts.down.k()))?;

        let rows = experts.count().checked_sub(1).map_or(0, |last| layout.rows(last).end);
        for start in (0..rows).step_by(longest.max(1)) {
            let wave = start..rows.min(start + longest);
            let results = &mut results[wave.start * hidden..wave.end * hidden];
            self.wave(experts, x.rows(wave.clone(), hidden), layout, wave, results)?;
        }
        Ok(())
    }

    fn wave<T: Float>(
        &mut self,
        experts: &Experts<'_, T>,
        x: Input<'_>,
        all: Layout<'_>,
        wave: Range<usize>,
        results: &mut [T],
    ) -> Result<()> {
        let Experts { up, down, up_bias, down_bias, gate, activation } = *experts;
        let (offsets, counts) =
            (first(&mut self.offsets, up.groups() + 1)?, first(&mut self.counts, up.groups())?);
        let place = |row: usize| (row.clamp(wave.start, wave.end) - wave.start) as u32;
        for (expert, rows) in (0..up.groups()).map(|expert| all.rows(expert)).enumerate() {
            (offsets[expert], counts[expert]) =
                (place(rows.start), place(rows.end) - place(rows.start));
        }
        offsets[up.groups()] = place(wave.end);
        let (layout, width, inner) = (Layout::padded(offsets, counts), up.n(), down.k());

        let sums = &mut self.sums[..wave.len() * width];
        gemm::multiply(x, &up.matrices, up_bias.map(Input::new), layout, Output::new(sums))?;

        let activated = &mut cast_slice_mut::<_, T>(&mut self.activated)[..wave.len() * inner];
        let task = (VALUES_PER_TASK / width).max(1);
        let tasks = activated.chunks_mut(task * inner).enumerate();
        threads::for_each(tasks.len(), tasks, |(index, activated)| {
            for (row, out) in (index * task..).zip(activated.chunks_mut(inner)) {
                // Skips the padding between experts.
                let after = offsets.partition_point(|&offset| offset as usize <= row);
                if after > 0 && layout.rows(after - 1).contains(&row) {
                    let sums = &sums[row * width..][..width];
                    activation.apply(gate, sums, Code::of::<T>(), cast_slice_mut(out));
                }
            }
        });

        let (x, y) = (Input::new(activated), Output::new(results));
        Ok(gemm::multiply(x, &down.matrices, down_bias.map(Input::new), layout, y)?)
    }
}
