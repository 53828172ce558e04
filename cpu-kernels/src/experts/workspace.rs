//! Runs experts on tokens or on dispatched rows, in memory that is kept from call to call.
//!
//! For tokens in one process, the picks are sorted by expert, `up` reads each row from its token
//! with no copy, and each token's results are then added up in the order of its picks.

use std::fmt;

use bytemuck::{Zeroable, cast_slice};
use tenon_transport_core::{Error, Result};

use super::checks::{MOST_PICKS, top_k};
use super::waves::Waves;
use super::{Experts, first};
use crate::gemm::error::check_length;
use crate::gemm::ext::LayoutExt;
use crate::gemm::{Input, Layout};
use crate::rows::{Encoding, SCALE_BLOCK, Term, weighted_sum};
use crate::{Element, Float, threads};

/// Tokens are taken in passes whose results have about this size, so that a very long prompt does
/// not leave a very large workspace.
const PASS_BYTES: usize = 256 << 20;

/// The values that a thread adds up at a time: some microseconds of work.
const VALUES_PER_TASK: usize = 1 << 16;

/// The memory in which experts run. It grows to what the largest call needs.
pub struct Workspace<T> {
    sorted: SortedPicks,
    waves: Waves,
    /// A row for each pick.
    results: Vec<T>,
}

impl<T: Float> Workspace<T> {
    /// Writes to `output` the weighted sum of the results of each token's experts.
    ///
    /// # Errors
    /// `InvalidArgument` if the lengths do not fit together, an id is out of range, or there is no
    /// memory.
    pub fn forward<I: Element + Into<i64>>(
        &mut self,
        experts: &Experts<'_, T>,
        tokens: &[T],
        ids: &[I],
        weights: &[f32],
        output: &mut [T],
    ) -> Result<()> {
        let hidden = experts.hidden();
        let top_k = top_k(hidden, [tokens.len(), ids.len(), weights.len(), output.len()])?;
        let wrong = |&id: &I| !(-1..experts.count() as i64).contains(&id.into());
        if let Some(pick) = ids.iter().position(wrong) {
            return Err(Error::invalid_argument(format!(
                "`ids` has {} for token {}, but there are {} experts, and -1 means none",
                ids[pick].into(),
                pick / top_k,
                experts.count()
            )));
        }
        if ids.is_empty() {
            output.fill(Zeroable::zeroed());
            return Ok(());
        }
        let pass = (PASS_BYTES / size_of::<T>() / hidden / top_k).max(1);
        let picks = ids.chunks(pass * top_k).zip(weights.chunks(pass * top_k));
        let rows = tokens.chunks(pass * hidden).zip(output.chunks_mut(pass * hidden));
        for ((ids, weights), (tokens, output)) in picks.zip(rows) {
            let ids = ids.iter().map(|&id| usize::try_from(id.into()).ok());
            self.sorted.sort(ids, experts.count(), top_k)?;
            self.pass(experts, tokens, weights, output)?;
        }
        Ok(())
    }

    /// Runs the picks that have been sorted.
    fn pass(
        &mut self,
        experts: &Experts<'_, T>,
        tokens: &[T],
        weights: &[f32],
        output: &mut [T],
    ) -> Result<()> {
        let (hidden, SortedPicks { offsets, tokens: sources, rows }) =
            (experts.hidden(), &self.sorted);
        let results = first(&mut self.results, weights.len() * hidden)?;
        let layout = Layout::contiguous(&offsets[..=experts.count()]);
        self.waves.run(experts, Input::gathered(tokens, sources), layout, results)?;

        let top_k = weights.len() / (tokens.len() / hidden);
        let task = (VALUES_PER_TASK / hidden / top_k).max(1);
        let picks = rows.chunks(task * top_k).zip(weights.chunks(task * top_k));
        let (results, tasks) = (&*results, output.chunks_mut(task * hidden).zip(picks));
        threads::for_each(tasks.len(), tasks, |(output, (rows, weights))| {
            let mut terms = [Term::Partial(&[]); MOST_PICKS];
            let picks = rows.chunks(top_k).zip(weights.chunks(top_k));
            for (output, (rows, weights)) in output.chunks_mut(hidden).zip(picks) {
                let mut count = 0;
                for (&row, &weight) in rows.iter().zip(weights).filter(|(row, _)| **row != NO_ROW) {
                    terms[count] =
                        Term::Weighted(&results[row as usize * hidden..][..hidden], weight);
                    count += 1;
                }
                weighted_sum(&terms[..count], output);
            }
        });
        Ok(())
    }

    /// The result of each of the rows that a dispatch has brought, which are grouped by `layout`.
    /// Those of no group are unspecified.
    ///
    /// # Errors
    /// `InvalidArgument` if the lengths do not fit together, or there is no memory.
    pub fn apply<R: Encoding<T>>(
        &mut self,
        experts: &Experts<'_, T>,
        values: &[R],
        scales: &[f32],
        layout: Layout<'_>,
    ) -> Result<&[T]> {
        let (rows, hidden) = (layout.check(experts.count())?, experts.hidden());
        check_length("values", values.len(), &[("rows", rows), ("hidden", hidden)])?;
        let blocks = if R::FP8 { hidden.div_ceil(SCALE_BLOCK) } else { 0 };
        check_length("scales", scales.len(), &[("rows", rows), ("blocks", blocks)])?;
        let x = match R::FORMAT {
            Some(format) => Input::fp8(format, cast_slice(values), scales),
            None => Input::new::<T>(cast_slice(values)),
        };
        let results = first(&mut self.results, values.len())?;
        self.waves.run(experts, x, layout, results)?;
        Ok(results)
    }
}

impl<T> Default for Workspace<T> {
    fn default() -> Self {
        Self { sorted: SortedPicks::default(), waves: Waves::default(), results: Vec::new() }
    }
}

impl<T> fmt::Debug for Workspace<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workspace").finish_non_exhaustive()
    }
}

/// The row of a pick of no expert.
const NO_ROW: u32 = u32::MAX;

/// Picks as rows, in the order of their experts. The lists may be longer than what is in them.
#[derive(Default)]
struct SortedPicks {
    /// Each expert's first row, and then the number of rows.
    offsets: Vec<u32>,
    /// Each row's token.
    tokens: Vec<u32>,
    /// Each pick's row.
    rows: Vec<u32>,
}

impl SortedPicks {
    /// A counting sort of fewer than 2³² `ids`, all below `experts`.
    fn sort(
        &mut self,
        ids: impl ExactSizeIterator<Item = Option<usize>> + Clone,
        experts: usize,
        top_k: usize,
    ) -> Result<()> {
        // An expert's picks are counted in `offsets[id + 2]`, so the running sum leaves its first row
        // in `offsets[id + 1]`. Handing out its rows advances that to the next expert's first.
        let offsets = first(&mut self.offsets, experts.saturating_add(2))?;
        let (tokens, rows) =
            (first(&mut self.tokens, ids.len())?, first(&mut self.rows, ids.len())?);
        offsets.fill(0);
        ids.clone().flatten().for_each(|id| offsets[id + 2] += 1);
        (1..offsets.len()).for_each(|index| offsets[index] += offsets[index - 1]);
        for (pick, (id, row)) in ids.zip(rows).enumerate() {
            *row = id.map_or(NO_ROW, |id| offsets[id + 1]);
            if let Some(id) = id {
                tokens[*row as usize] = (pick / top_k) as u32;
                offsets[id + 1] += 1;
            }
        }
        Ok(())
    }
}
