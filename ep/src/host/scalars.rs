//! A combine of scalars: one number for each row travels up its source's [tree](crate::paths), to
//! the pick that made the row.
//!
//! Nothing is added up. A chunk has the numbers for the picks that its sender and the ranks below
//! it hold, in the order of the picks, so both ends know from the routing where each belongs.

use tenon_transport_core::Result;

use super::rings::Rings;
use super::routes::{Route, RouteTable};
use crate::memory::reserve;
use crate::paths::pipeline;
use crate::peers::Violation;
use crate::space::Routing;

/// Writes the `scalars` of all ranks' rows to the positions of their picks in `output`.
pub(super) fn combine(
    rings: &Rings,
    routing: &Routing,
    scalars: &[f32],
    output: &mut [f32],
) -> Result<()> {
    let (paths, mut gathered) = (&rings.paths, Vec::new());
    reserve(&mut gathered, longest_round(routing), 0)?;
    for [first, second, third] in pipeline(routing.rounds) {
        for (round, direct) in [(first, false), (second, true)] {
            let Some(round) = round else { continue };
            for source in paths.sources(direct) {
                let table = &routing.metadata[source];
                let routes = &table.routes[table.round(round)];
                gathered.resize(routes.len(), 0.0);
                gather(rings, (source, round), routes, scalars, &mut gathered)?;
                let held = |to| to == paths.me || paths.next_hop(source, to).is_some();
                let mut routes = routes.iter();
                gathered.retain(|_| routes.next().and_then(|s| s.pick.holder()).is_some_and(held));
                rings.send(paths.parent(source), (source, round), |body| {
                    let bytes = bytemuck::cast_slice(&gathered);
                    body[..bytes.len()].copy_from_slice(bytes);
                    Ok((gathered.len().div_ceil(rings.layout.top_k), bytes.len()))
                })?;
            }
        }
        if let Some(round) = third {
            let own = &routing.metadata[paths.me];
            let (routes, output) = (&own.routes[own.round(round)], &mut output[own.round(round)]);
            gather(rings, (paths.me, round), routes, scalars, output)?;
        }
    }
    Ok(())
}

/// The most picks that one source has in one round.
fn longest_round(routing: &Routing) -> usize {
    let rounds =
        |table: &RouteTable| (0..routing.rounds).map(|round| table.round(round).len()).max();
    routing.metadata.iter().filter_map(rounds).max().unwrap_or(0)
}

/// Finds the number for each of `routes`, among this rank's `scalars` or in its children's chunks.
/// It is zero for a pick that none of them holds.
fn gather(
    rings: &Rings,
    (source, round): (usize, usize),
    routes: &[Route],
    scalars: &[f32],
    output: &mut [f32],
) -> Result<()> {
    let Rings { layout, paths, .. } = rings;
    for (route, slot) in routes.iter().zip(&mut *output) {
        *slot =
            if route.pick.holder() == Some(paths.me) { scalars[route.row as usize] } else { 0.0 };
    }
    for child in paths.children(source) {
        let chunk = rings.receive(child, (source, round))?;
        let below = routes.iter().zip(&mut *output).filter(|(route, _)| {
            route.pick.holder().and_then(|to| paths.next_hop(source, to)) == Some(child)
        });
        // A slot has room for a round's picks, which are larger than their numbers.
        let sent = bytemuck::cast_slice(chunk.body);
        let taken = below.zip(sent).map(|((_, slot), &scalar)| *slot = scalar).count();
        if chunk.count != taken.div_ceil(layout.top_k) {
            return Err(rings.violation(child, Violation::Results));
        }
        rings.release(chunk);
    }
    Ok(())
}
