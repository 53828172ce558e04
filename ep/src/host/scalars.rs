//! One number for each row, coming up its source's tree to the pick that made the row.
//!
//! Nothing is added up. A letter has the numbers for the picks that its writer and the ranks behind
//! it hold, in the order of the picks, so both ends know from the routing where each belongs.

use tenon_transport_core::Result;

use super::mailbox::Mailbox;
use super::visits::{Stop, Visits};
use crate::memory::reserve;
use crate::paths::pipeline;
use crate::peers::Violation;
use crate::space::Routing;

/// Writes the `scalars` of all ranks' rows to the places of their picks in `output`.
pub(super) fn bring_home(
    mail: &Mailbox,
    routing: &Routing,
    scalars: &[f32],
    output: &mut [f32],
) -> Result<()> {
    let (paths, mut gathered) = (&mail.paths, Vec::new());
    reserve(&mut gathered, longest_round(routing), 0)?;
    for [first, second, third] in pipeline(routing.rounds) {
        for (round, direct) in [(first, false), (second, true)] {
            let Some(round) = round else { continue };
            for source in paths.sources(direct) {
                let visits = &routing.metadata[source];
                let stops = &visits.stops[visits.round(round)];
                gathered.resize(stops.len(), 0.0);
                gather(mail, (source, round), stops, scalars, &mut gathered)?;
                let held = |to| to == paths.me || paths.branch(source, to).is_some();
                let mut stops = stops.iter();
                gathered.retain(|_| stops.next().and_then(|s| s.pick.holder()).is_some_and(held));
                mail.send(paths.parent(source), (source, round), |body| {
                    let bytes = bytemuck::cast_slice(&gathered);
                    body[..bytes.len()].copy_from_slice(bytes);
                    Ok((gathered.len().div_ceil(mail.layout.top_k), bytes.len()))
                })?;
            }
        }
        if let Some(round) = third {
            let own = &routing.metadata[paths.me];
            let (stops, output) = (&own.stops[own.round(round)], &mut output[own.round(round)]);
            gather(mail, (paths.me, round), stops, scalars, output)?;
        }
    }
    Ok(())
}

/// The most picks that one source has in one round.
fn longest_round(routing: &Routing) -> usize {
    let rounds = |visits: &Visits| (0..routing.rounds).map(|round| visits.round(round).len()).max();
    routing.metadata.iter().filter_map(rounds).max().unwrap_or(0)
}

/// Finds the number for each of `stops`, among this rank's `scalars` or in its children's letters.
/// It is zero for a pick that none of them holds.
fn gather(
    mail: &Mailbox,
    (source, round): (usize, usize),
    stops: &[Stop],
    scalars: &[f32],
    output: &mut [f32],
) -> Result<()> {
    let Mailbox { layout, paths, .. } = mail;
    for (stop, slot) in stops.iter().zip(&mut *output) {
        *slot = if stop.pick.holder() == Some(paths.me) { scalars[stop.row as usize] } else { 0.0 };
    }
    for child in paths.children(source) {
        let letter = mail.receive(child, (source, round))?;
        let behind = stops.iter().zip(&mut *output).filter(|(stop, _)| {
            stop.pick.holder().and_then(|to| paths.branch(source, to)) == Some(child)
        });
        // A slot has room for a round's picks, which are larger than their numbers.
        let sent = bytemuck::cast_slice(letter.body);
        let taken = behind.zip(sent).map(|((_, slot), &scalar)| *slot = scalar).count();
        if letter.count != taken.div_ceil(layout.top_k) {
            return Err(mail.violation(child, Violation::Results));
        }
        mail.close(letter);
    }
    Ok(())
}
