//! The memory that a thread works on between the halves of a call in throughput mode.
//!
//! The thread borrows nothing of the caller's, who may reuse its buffers or forget the half. The
//! memory is kept for the next call, and an exchange that makes no such call has none.

use std::any::Any;
use std::mem;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use tenon_transport_core::Result;

use crate::settings::ExchangePlan;
use crate::space::{HostRows, Routing, Storage};
use crate::{Host, Rows};

/// The arguments of the call in flight, and its outcome.
pub(super) struct Copies {
    /// The tokens of a dispatch, or the results of a combine.
    input: Bytes,
    /// The sums of a combine.
    output: Bytes,
    /// The routing of a dispatch, which its handle gets back in the second half.
    routing: Routing,
    /// The rows of a dispatch. The second half swaps them with the caller's, and so copies nothing.
    rows: Box<dyn AnyRows>,
}

/// A [`Rows`] of any encoding.
trait AnyRows: HostRows + Any + Send {}

impl<R: Pod + Send> AnyRows for Rows<R> {}

impl Copies {
    /// The most bytes that it holds.
    pub(super) fn footprint(plan: &ExchangePlan) -> usize {
        let words = [plan.max_rows, plan.max_tokens].map(|rows| Bytes::words(plan, rows));
        plan.rows_bytes() + (words[0] + words[1]) * size_of::<f32>()
    }

    /// Copies the `tokens` of a dispatch into rows of `R`, and takes over its `routing`.
    pub(super) fn keep_dispatch<R: Pod + Send>(
        &mut self,
        plan: &ExchangePlan,
        routing: &mut Routing,
        tokens: &[u8],
    ) -> Result<()> {
        tenon_cpu_kernels::copy(self.input.resize(plan, routing.tokens, plan.max_rows)?, tokens);
        if self.rows_of::<R>().is_none() {
            self.rows = Box::new(Rows::<R>::new());
        }
        mem::swap(&mut self.routing, routing);
        Ok(())
    }

    /// The routing, the tokens and the rows of that dispatch.
    pub(super) fn for_dispatch(&mut self) -> (&mut Routing, &[u8], &mut dyn HostRows) {
        (&mut self.routing, self.input.get(), &mut *self.rows)
    }

    /// Hands over what the dispatch has made. `R` is the one that it was kept with.
    pub(super) fn take_dispatch<R: Pod>(&mut self, routing: &mut Routing, rows: &mut Rows<R>) {
        mem::swap(&mut self.routing, routing);
        mem::swap(self.rows_of().expect("a half's type names its encoding"), rows);
    }

    /// Copies the `results` of a combine, and makes room for its sums.
    pub(super) fn keep_combine(
        &mut self,
        plan: &ExchangePlan,
        routing: &Routing,
        results: &[u8],
    ) -> Result<()> {
        tenon_cpu_kernels::copy(self.input.resize(plan, routing.rows, plan.max_rows)?, results);
        self.output.resize(plan, routing.tokens, plan.max_tokens).map(drop)
    }

    /// The results and the output of that combine.
    pub(super) fn for_combine(&mut self) -> (&[u8], &mut [u8]) {
        (self.input.get(), self.output.get_mut())
    }

    /// Copies the sums that the combine has made to `output`.
    pub(super) fn take_combine(&self, output: &mut [u8]) {
        tenon_cpu_kernels::copy(output, self.output.get());
    }

    fn rows_of<R: Pod>(&mut self) -> Option<&mut Rows<R>> {
        (&mut *self.rows as &mut dyn Any).downcast_mut()
    }
}

impl Default for Copies {
    fn default() -> Self {
        let (input, output, routing) = Default::default();
        Self { input, output, routing, rows: Box::new(Rows::<f32>::new()) }
    }
}

/// Rows of the exchange's element type, as bytes that are aligned for any such type.
#[derive(Default)]
struct Bytes {
    words: Vec<f32>,
    len: usize,
}

impl Bytes {
    /// The words that hold so many `rows`.
    fn words(plan: &ExchangePlan, rows: usize) -> usize {
        (rows * plan.layout.plain.len).div_ceil(size_of::<f32>())
    }

    /// Makes it so many `rows` long, with spare room for no more than `most`.
    fn resize(&mut self, plan: &ExchangePlan, rows: usize, most: usize) -> Result<&mut [u8]> {
        Host.grow(&mut self.words, Self::words(plan, rows), Self::words(plan, most))?;
        self.len = rows * plan.layout.plain.len;
        Ok(self.get_mut())
    }

    fn get(&self) -> &[u8] {
        &cast_slice(&self.words)[..self.len]
    }

    fn get_mut(&mut self) -> &mut [u8] {
        &mut cast_slice_mut(&mut self.words)[..self.len]
    }
}
