//! Combine on the host: results travel up each source's [tree](crate::paths), and are summed on
//! the way.
//!
//! For each token, a rank adds up its own rows in the order of the picks, and then what its
//! children sent in the order of the children. So a sum does not depend on timing. Only the token's
//! source rounds the sum: on the way it is `f32`, unless it is a single row, which is sent
//! unchanged.
//!
//! The entry points take bytes and a [`DType`], so that the code for each element type is compiled
//! in this crate and not in every caller.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use tenon_cpu_kernels::rows::{Term, partial_sum, weighted_sum};
use tenon_cpu_kernels::{DType, Float, bf16, f16};
use tenon_transport_core::Result;

use super::footprint::scratch_len;
use super::rings::{Chunk, Rings};
use super::routes::Route;
use crate::memory::reserve;
use crate::paths::pipeline;
use crate::peers::Violation;
use crate::settings::ExchangePlan;
use crate::space::{Host, Routing, Storage};

/// Evaluates `$body` with `$type` as the [`Float`] that `$dtype` names.
macro_rules! with_float {
    ($dtype:expr, $type:ident => $body:expr) => {
        with_float!($dtype, $type => $body; F32 f32, F16 f16, Bf16 bf16)
    };
    ($dtype:expr, $type:ident => $body:expr; $($variant:ident $float:ty),*) => {
        match $dtype {
            $(DType::$variant => {
                type $type = $float;
                $body
            })*
            other => unreachable!("{other} is not a `Float`"),
        }
    };
}

/// A whole combine. `results` and `output` hold elements of `dtype`.
pub(super) fn whole(
    dtype: DType,
    rings: &Rings,
    routing: &Routing,
    results: &[u8],
    output: &mut [u8],
    weighted: bool,
) -> Result<()> {
    with_float!(dtype, T => {
        let own = Own::<T>::Rows(cast_slice(results));
        Combine { rings, routing, own, weighted }.run(cast_slice_mut(output))
    })
}

/// The first half of a low-latency combine. It leaves this rank's terms for its own tokens in
/// `sums`.
pub(super) fn send_half(
    dtype: DType,
    rings: &Rings,
    routing: &Routing,
    results: &[u8],
    plan: &ExchangePlan,
    sums: &mut Vec<f32>,
) -> Result<()> {
    with_float!(dtype, T => {
        let own = Own::<T>::Rows(cast_slice(results));
        Combine { rings, routing, own, weighted: true }.send_half(plan, sums)
    })
}

/// The second half, given the `sums` that [`send_half`] left.
pub(super) fn receive_half(
    dtype: DType,
    rings: &Rings,
    routing: &Routing,
    sums: &[f32],
    output: &mut [u8],
) -> Result<()> {
    with_float!(dtype, T => {
        let own = Own::<T>::Sums(sums);
        Combine { rings, routing, own, weighted: true }.receive(0, cast_slice_mut(output))
    })
}

/// Where the terms for this rank's own experts come from.
#[derive(Clone, Copy)]
enum Own<'a, T> {
    /// The experts' results.
    Rows(&'a [T]),
    /// Their sum for each of this rank's tokens, which the first half of the call made.
    Sums(&'a [f32]),
}

/// One combine in progress.
#[derive(Clone, Copy)]
struct Combine<'a, T> {
    rings: &'a Rings,
    routing: &'a Routing,
    own: Own<'a, T>,
    weighted: bool,
}

impl<'a, T: Float> Combine<'a, T> {
    /// Runs every round: first the sources whose tokens were forwarded here, then the direct ones.
    fn run(self, output: &mut [T]) -> Result<()> {
        for [first, second, third] in pipeline(self.routing.rounds) {
            for (round, direct) in [(first, false), (second, true)] {
                let Some(round) = round else { continue };
                self.rings.paths.sources(direct).try_for_each(|source| self.send(source, round))?;
            }
            third.map_or(Ok(()), |round| self.receive(round, output))?;
        }
        Ok(())
    }

    /// Sends every source its results, and adds up this rank's terms for its own tokens in `sums`.
    fn send_half(self, plan: &ExchangePlan, sums: &mut Vec<f32>) -> Result<()> {
        let (paths, hidden) = (&self.rings.paths, self.rings.layout.hidden);
        paths.sources(true).try_for_each(|source| self.send(source, 0))?;
        Host.grow(sums, self.routing.tokens * hidden, scratch_len(plan))?;
        self.each_token(paths.me, 0, &mut [], |token, terms| {
            partial_sum(terms, &mut sums[token * hidden..][..hidden]);
        })
    }

    /// Sends the parent the sums for a round of the tokens of `source`.
    fn send(self, source: usize, round: usize) -> Result<()> {
        let Rings { layout, paths, .. } = self.rings;
        let mut chunks = self.chunks(source, round)?;
        self.rings.send(paths.parent(source), (source, round), |body| {
            let (mut count, mut len) = (0, 0);
            self.each_token(source, round, &mut chunks, |_, terms| {
                let element = if let [Term::Weighted(row, _)] = terms {
                    tenon_cpu_kernels::copy(&mut body[len..], cast_slice(row));
                    size_of::<T>()
                } else {
                    let sum = &mut body[len..][..layout.hidden * size_of::<f32>()];
                    partial_sum(terms, cast_slice_mut(sum));
                    size_of::<f32>()
                };
                (count, len) = (count + 1, len + layout.result(element));
            })?;
            Ok((count, len))
        })?;
        self.rings.release_all(chunks);
        Ok(())
    }

    /// Writes the output for a round of this rank's own tokens.
    fn receive(self, round: usize, output: &mut [T]) -> Result<()> {
        let mut chunks = self.chunks(self.rings.paths.me, round)?;
        let hidden = self.rings.layout.hidden;
        self.each_token(self.rings.paths.me, round, &mut chunks, |token, terms| {
            weighted_sum(terms, &mut output[token * hidden..][..hidden]);
        })?;
        self.rings.release_all(chunks);
        Ok(())
    }

    /// Waits for each child's chunk for a round of the tokens of `source`.
    fn chunks(self, source: usize, round: usize) -> Result<Vec<Chunk<'a>>> {
        let children = self.rings.paths.children(source);
        self.rings.receive_all(children.map(|child| (child, source)), round)
    }

    /// Calls `take` with the index and the terms of each token in a round, consuming the records of
    /// the children's `chunks`.
    fn each_token(
        self,
        source: usize,
        round: usize,
        chunks: &mut [Chunk<'a>],
        mut take: impl FnMut(usize, &[Term<'a, T>]),
    ) -> Result<()> {
        let (Rings { layout, paths, .. }, table) = (self.rings, &self.routing.metadata[source]);
        let (hidden, range) = (layout.hidden, table.round(round));
        let weight = |route: &Route| if self.weighted { route.pick.weight } else { 1.0 };
        let mut terms = self.rings.terms.take();
        reserve(&mut terms, layout.top_k, 0)?;
        for (token, routes) in
            (range.start / layout.top_k..).zip(table.routes[range].chunks_exact(layout.top_k))
        {
            let mut here = routes.iter().filter(|route| route.pick.holder() == Some(paths.me));
            terms.clear();
            match self.own {
                Own::Rows(rows) => terms.extend(here.map(|route| {
                    Term::Weighted(&rows[route.row as usize * hidden..][..hidden], weight(route))
                })),
                Own::Sums(sums) => terms
                    .extend(here.next().map(|_| Term::Partial(&sums[token * hidden..][..hidden]))),
            }
            for chunk in &mut *chunks {
                let child = Some(chunk.from);
                let mut below = routes.iter().filter(|route| {
                    route.pick.holder().and_then(|to| paths.next_hop(source, to)) == child
                });
                match (below.next(), below.next()) {
                    (None, _) => {}
                    (Some(only), None) => {
                        terms.push(Term::Weighted(self.next(chunk)?, weight(only)))
                    }
                    (Some(_), Some(_)) => terms.push(Term::Partial(self.next(chunk)?)),
                }
            }
            take(token, &terms);
        }
        self.rings.terms.keep(terms);
        match chunks.iter().find(|chunk| chunk.count > 0) {
            Some(chunk) => Err(self.rings.violation(chunk.from, Violation::Results)),
            None => Ok(()),
        }
    }

    /// Takes a record off the front of `chunk`.
    fn next<E: Pod>(self, chunk: &mut Chunk<'a>) -> Result<&'a [E]> {
        let left = chunk.count.checked_sub(1);
        chunk.count = left.ok_or_else(|| self.rings.violation(chunk.from, Violation::Results))?;
        // A slot has room for as many of the longest records as a chunk may count.
        let record;
        (record, chunk.body) = chunk.body.split_at(self.rings.layout.result(size_of::<E>()));
        Ok(&cast_slice(record)[..self.rings.layout.hidden])
    }
}
