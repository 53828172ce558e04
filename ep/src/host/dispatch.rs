//! Dispatch on the host: each source's tokens travel down its [tree](crate::paths), and become rows
//! on the ranks that hold their experts.
//!
//! The number of rows from each source for each expert is known before any is delivered, and each
//! source's tokens arrive in order. So a row's position does not depend on timing.
//!
//! Everything here works on bytes, and so is compiled once for all element types.

use std::ops::Range;

use tenon_cpu_kernels::rows::{Encoding, quantise};
use tenon_cpu_kernels::{E4m3, E4m3Fnuz, Float, Fp8, Fp8Format};
use tenon_transport_core::Result;

use super::footprint::scratch_len;
use super::rings::{Chunk, Rings};
use super::routes::Route;
use crate::layout::{Pick, TokenFormat};
use crate::memory::collect;
use crate::peers::Violation;
use crate::settings::ExchangePlan;
use crate::space::{Host, HostRows, Routing, RowsMut, Storage};

/// Some of this rank's tokens as the caller passed them, with their element type erased.
#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    pub(super) bytes: &'a [u8],
    /// Converts one token, if the tokens are to travel in FP8.
    quantise: Option<Quantise>,
}

/// [`quantise`], for a token that is given as bytes.
type Quantise = fn(&[u8], &mut [u8], &mut [f32], bool);

fn quantise_bytes<T: Float, X: Fp8>(
    token: &[u8],
    values: &mut [u8],
    scales: &mut [f32],
    round: bool,
) {
    let values = bytemuck::cast_slice_mut::<u8, X>(values);
    quantise::<T>(bytemuck::cast_slice(token), values, scales, round);
}

impl<'a> Input<'a> {
    pub(super) fn new<T: Float, R: Encoding<T>>(tokens: &'a [T]) -> Self {
        let quantise = R::FORMAT.map(|format| match format {
            Fp8Format::E4m3 => quantise_bytes::<T, E4m3> as Quantise,
            Fp8Format::E4m3Fnuz => quantise_bytes::<T, E4m3Fnuz>,
        });
        Self { bytes: bytemuck::cast_slice(tokens), quantise }
    }

    /// The same kind of tokens, in other `bytes`.
    pub(super) fn at(self, bytes: &[u8]) -> Input<'_> {
        Input { bytes, quantise: self.quantise }
    }

    pub(super) fn is_fp8(self) -> bool {
        self.quantise.is_some()
    }

    /// The tokens of `round`. There are none if this rank has fewer rounds than another.
    pub(super) fn round(self, plan: &ExchangePlan, round: usize) -> Self {
        let mut rounds = self.bytes.chunks(plan.layout.chunk * plan.layout.plain.len);
        Self { bytes: rounds.nth(round).unwrap_or_default(), ..self }
    }

    /// The tokens in the form in which they travel. FP8 is written to `scratch`.
    pub(super) fn encode(
        self,
        plan: &ExchangePlan,
        scratch: &'a mut Vec<f32>,
    ) -> Result<Tokens<'a>> {
        let (layout, format) = (&plan.layout, plan.layout.token_format(self.is_fp8()));
        let Some(quantise) = self.quantise else {
            return Ok(Tokens { bytes: self.bytes, format });
        };
        let tokens = self.bytes.chunks_exact(layout.plain.len);
        let words = tokens.len() * format.len / size_of::<f32>();
        Host.grow(scratch, words, scratch_len(plan))?;
        let bytes = bytemuck::cast_slice_mut::<_, u8>(&mut scratch[..words]);
        for (token, encoded) in tokens.zip(bytes.chunks_exact_mut(format.len)) {
            let (values, scales) = encoded.split_at_mut(format.scales_at);
            let values = &mut values[..layout.hidden];
            quantise(token, values, bytemuck::cast_slice_mut(scales), plan.power_of_two_scales);
        }
        Ok(Tokens { bytes, format })
    }
}

/// Some of this rank's tokens, in the form in which they travel.
#[derive(Clone, Copy)]
pub(super) struct Tokens<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) format: TokenFormat,
}

impl<'a> Tokens<'a> {
    fn each(self) -> impl Iterator<Item = &'a [u8]> {
        self.bytes.chunks_exact(self.format.len)
    }
}

/// Sends a round of this rank's own tokens to its children.
pub(super) fn send(
    rings: &Rings,
    routing: &Routing,
    round: usize,
    tokens: Tokens<'_>,
) -> Result<()> {
    let own = &routing.metadata[rings.paths.me];
    forward(rings, (rings.paths.me, round), &own.routes[own.round(round)], tokens.format, || {
        tokens.each()
    })
}

/// Sends each child the tokens that it, or a rank below it in the tree, has an expert for.
fn forward<'a, I: Iterator<Item = &'a [u8]>>(
    rings: &Rings,
    (source, round): (usize, usize),
    routes: &[Route],
    format: TokenFormat,
    tokens: impl Fn() -> I,
) -> Result<()> {
    let Rings { layout, paths, .. } = rings;
    paths.children(source).try_for_each(|child| {
        let leads_there = |route: &Route| {
            route.pick.holder().and_then(|to| paths.next_hop(source, to)) == Some(child)
        };
        let wanted = routes
            .chunks_exact(layout.top_k)
            .zip(tokens())
            .filter(|(routes, _)| routes.iter().any(leads_there));
        rings.send(child, (source, round), |body| {
            let mut count = 0;
            for ((routes, token), record) in
                wanted.zip(body.chunks_exact_mut(layout.record(format)))
            {
                let (picks, rest) = record.split_at_mut(layout.token_at);
                let picks = bytemuck::cast_slice_mut::<_, Pick>(picks);
                picks.iter_mut().zip(routes).for_each(|(pick, route)| *pick = route.pick);
                rest[..token.len()].copy_from_slice(token);
                count += 1;
            }
            Ok((count, count * layout.record(format)))
        })
    })
}

/// The picks and the token of each record.
fn records<'a>(
    rings: &Rings,
    chunk: &Chunk<'a>,
    format: TokenFormat,
) -> impl Iterator<Item = (&'a [Pick], &'a [u8])> + use<'a> {
    let layout = rings.layout;
    chunk.body.chunks_exact(layout.record(format)).take(chunk.count).map(move |record| {
        let (picks, token) = record.split_at(layout.token_at);
        (&bytemuck::cast_slice(picks)[..layout.top_k], &token[..format.len])
    })
}

/// The rows that each source has yet to deliver to each local expert.
///
/// While rows are being counted, each range is `0..count`. `arrange` then moves it to the rows that
/// it will fill, and each delivered token takes the first row of its range.
pub(super) struct RowCursors {
    experts: usize,
    /// By source, then by expert.
    open: Vec<Range<u32>>,
}

impl RowCursors {
    pub(super) fn new(sources: usize, experts: usize) -> Result<Self> {
        Ok(Self { experts, open: collect(std::iter::repeat_n(0..0, sources * experts))? })
    }

    /// Sets every count to zero.
    pub(super) fn reset(&mut self) {
        self.open.fill(0..0);
    }

    fn of(&mut self, source: usize) -> &mut [Range<u32>] {
        &mut self.open[source * self.experts..][..self.experts]
    }

    /// Takes the `counts` that `source` has announced, one for each local expert.
    pub(super) fn expect(&mut self, source: usize, counts: &[u32]) {
        self.of(source).iter_mut().zip(counts).for_each(|(rows, &count)| rows.end = count);
    }

    /// Counts the `picks` that are for the rank `me`. A pick of an expert that `me` does not have
    /// is skipped here, and fails when it is delivered.
    pub(super) fn count(&mut self, source: usize, me: usize, picks: impl Iterator<Item = Pick>) {
        let rows = self.of(source);
        for pick in picks.filter(|pick| pick.holder() == Some(me)) {
            rows.get_mut(usize::from(pick.local_expert)).into_iter().for_each(|rows| rows.end += 1);
        }
    }

    pub(super) fn count_chunk(&mut self, rings: &Rings, chunk: &Chunk<'_>, format: TokenFormat) {
        let picks = records(rings, chunk, format).flat_map(|(picks, _)| picks.iter().copied());
        self.count(chunk.from, rings.paths.me, picks);
    }

    /// Lays out `rows` for what has been counted.
    fn arrange<'a>(
        &mut self,
        rows: &'a mut dyn HostRows,
        plan: &ExchangePlan,
        format: TokenFormat,
    ) -> Result<RowsMut<'a>> {
        let of_expert = |expert| self.open.iter().skip(expert).step_by(self.experts);
        let counts = (0..self.experts).map(|e| of_expert(e).map(|rows| rows.end).sum());
        let rows = RowsMut::arrange(rows, counts, plan, format)?;
        for expert in 0..self.experts {
            let mut start = rows.offset(expert);
            for range in self.open.iter_mut().skip(expert).step_by(self.experts) {
                *range = start..start + range.end;
                start = range.end;
            }
        }
        Ok(rows)
    }
}

/// Turns the tokens that reach this rank into rows.
pub(super) struct Delivery<'a> {
    rings: &'a Rings,
    plan: &'a ExchangePlan,
    pub(super) routing: &'a mut Routing,
    cursors: &'a mut RowCursors,
    rows: RowsMut<'a>,
    format: TokenFormat,
}

impl<'a> Delivery<'a> {
    /// Lays out `rows`. Every source must have been counted in `cursors`.
    pub(super) fn new(
        rings: &'a Rings,
        routing: &'a mut Routing,
        cursors: &'a mut RowCursors,
        rows: &'a mut dyn HostRows,
        (plan, format): (&'a ExchangePlan, TokenFormat),
    ) -> Result<Self> {
        let rows = cursors.arrange(rows, plan, format)?;
        routing.rows = rows.len();
        Ok(Self { rings, plan, routing, cursors, rows, format })
    }

    /// Delivers a round of this rank's own tokens.
    pub(super) fn deliver_own(&mut self, round: usize, tokens: Tokens<'_>) -> Result<()> {
        let me = self.rings.paths.me;
        self.deliver(me, self.routing.metadata[me].round(round), tokens.each())
    }

    /// Forwards a chunk's tokens to this rank's children, delivers them, and releases its slot.
    pub(super) fn deliver_chunk(
        &mut self,
        chunk: Chunk<'_>,
        (source, round): (usize, usize),
    ) -> Result<()> {
        let (rings, format, table) = (self.rings, self.format, &mut self.routing.metadata[source]);
        let picks = records(rings, &chunk, format).flat_map(|(picks, _)| picks);
        table.reserve(self.plan, chunk.count * rings.layout.top_k, 1)?;
        table.routes.extend(picks.map(|&pick| Route { pick, row: 0 }));
        table.ends.push(table.routes.len());
        let routes = &table.routes[table.round(round)];
        if routes.iter().any(|route| route.pick.holder() >= Some(rings.paths.size())) {
            return Err(rings.violation(chunk.from, Violation::UnknownRank));
        }
        let tokens = || records(rings, &chunk, format).map(|(_, token)| token);
        forward(rings, (source, round), routes, format, tokens)?;
        let routes = table.round(round);
        self.deliver(source, routes, tokens())?;
        rings.release(chunk);
        Ok(())
    }

    fn deliver<'t>(
        &mut self,
        source: usize,
        routes: Range<usize>,
        tokens: impl Iterator<Item = &'t [u8]>,
    ) -> Result<()> {
        let (rings, open) = (self.rings, self.cursors.of(source));
        let routes =
            self.routing.metadata[source].routes[routes].chunks_exact_mut(rings.layout.top_k);
        for (routes, token) in routes.zip(tokens) {
            let mut is_local = false;
            for route in
                routes.iter_mut().filter(|route| route.pick.holder() == Some(rings.paths.me))
            {
                let row = open.get_mut(usize::from(route.pick.local_expert)).and_then(Range::next);
                route.row = row.ok_or_else(|| rings.violation(source, Violation::Uncounted))?;
                self.rows.set(route.row as usize, token, route.pick.weight);
                is_local = true;
            }
            self.routing.received += usize::from(is_local);
        }
        Ok(())
    }

    /// Fails unless every row that was counted has been delivered.
    pub(super) fn finish(self) -> Result<()> {
        match self.cursors.open.iter().position(|rows| !rows.is_empty()) {
            Some(at) => Err(self.rings.violation(at / self.cursors.experts, Violation::Missing)),
            None => Ok(()),
        }
    }
}
