//! Results coming up their sources' trees.
//!
//! For each token, a rank adds up its own rows in the order of the picks, and then what its
//! children sent in the order of the children. So a sum does not depend on timing. Only the token's
//! home rounds it: on the way it is `f32`, unless it is a lone row, which travels as it is.

use bytemuck::Pod;
use tenon_cpu_kernels::Float;
use tenon_cpu_kernels::rows::{Term, weighted_sum};
use tenon_transport_core::Result;

use super::mailbox::{Letter, Mailbox};
use super::visits::Stop;
use crate::memory::reserve;
use crate::peers::Violation;
use crate::space::Routing;

/// Where the terms for this rank's own experts come from.
#[derive(Clone, Copy)]
pub(super) enum Own<'a, T> {
    /// The experts' results.
    Rows(&'a [T]),
    /// Their sum for each of this rank's tokens, made when the results were at hand.
    Sums(&'a [f32]),
}

#[derive(Clone, Copy)]
pub(super) struct Combine<'a, T> {
    pub(super) mail: &'a Mailbox,
    pub(super) routing: &'a Routing,
    pub(super) own: Own<'a, T>,
    pub(super) weighted: bool,
}

impl<'a, T: Float> Combine<'a, T> {
    /// Sends the parent the sums for a round of the tokens of `source`.
    pub(super) fn send(self, source: usize, round: usize) -> Result<()> {
        let Mailbox { layout, paths, .. } = self.mail;
        let mut letters = self.letters(source, round)?;
        self.mail.send(paths.parent(source), (source, round), |body| {
            let (mut count, mut len) = (0, 0);
            self.each_token(source, round, &mut letters, |_, terms| {
                let element = if let [Term::Weighted(row, _)] = terms {
                    tenon_cpu_kernels::copy(&mut body[len..], bytemuck::cast_slice(row));
                    size_of::<T>()
                } else {
                    let sum = &mut body[len..][..layout.hidden * size_of::<f32>()];
                    weighted_sum::<T, f32>(terms, bytemuck::cast_slice_mut(sum));
                    size_of::<f32>()
                };
                (count, len) = (count + 1, len + layout.result(element));
            })?;
            Ok((count, len))
        })?;
        letters.into_iter().for_each(|letter| self.mail.close(letter));
        Ok(())
    }

    /// Writes the output for a round of this rank's own tokens.
    pub(super) fn receive(self, round: usize, output: &mut [T]) -> Result<()> {
        let mut letters = self.letters(self.mail.paths.me, round)?;
        self.sum_own(round, &mut letters, output)?;
        letters.into_iter().for_each(|letter| self.mail.close(letter));
        Ok(())
    }

    /// Adds up this rank's own terms, and those in `letters`, for a round of its own tokens.
    pub(super) fn sum_own<O: Float>(
        self,
        round: usize,
        letters: &mut [Letter<'a>],
        sums: &mut [O],
    ) -> Result<()> {
        let hidden = self.mail.layout.hidden;
        self.each_token(self.mail.paths.me, round, letters, |token, terms| {
            weighted_sum(terms, &mut sums[token * hidden..][..hidden]);
        })
    }

    fn letters(self, source: usize, round: usize) -> Result<Vec<Letter<'a>>> {
        let children = self.mail.paths.children(source);
        children.map(|child| self.mail.receive(child, (source, round))).collect()
    }

    /// Shows `take` the number and the terms of each token, using up `letters`.
    fn each_token(
        self,
        source: usize,
        round: usize,
        letters: &mut [Letter<'a>],
        mut take: impl FnMut(usize, &[Term<'a, T>]),
    ) -> Result<()> {
        let (Mailbox { layout, paths, .. }, visits) = (self.mail, &self.routing.metadata[source]);
        let (hidden, range) = (layout.hidden, visits.round(round));
        let weight = |stop: &Stop| if self.weighted { stop.pick.weight } else { 1.0 };
        let mut terms = Vec::new();
        reserve(&mut terms, layout.top_k, 0)?;
        for (token, stops) in
            (range.start / layout.top_k..).zip(visits.stops[range].chunks_exact(layout.top_k))
        {
            let mut here = stops.iter().filter(|stop| stop.pick.holder() == Some(paths.me));
            terms.clear();
            match self.own {
                Own::Rows(rows) => terms.extend(here.map(|stop| {
                    Term::Weighted(&rows[stop.row as usize * hidden..][..hidden], weight(stop))
                })),
                Own::Sums(sums) => terms
                    .extend(here.next().map(|_| Term::Partial(&sums[token * hidden..][..hidden]))),
            }
            for letter in &mut *letters {
                let child = Some(letter.from);
                let mut behind = stops.iter().filter(|stop| {
                    stop.pick.holder().and_then(|to| paths.branch(source, to)) == child
                });
                match (behind.next(), behind.next()) {
                    (None, _) => {}
                    (Some(only), None) => {
                        terms.push(Term::Weighted(self.next(letter)?, weight(only)))
                    }
                    (Some(_), Some(_)) => terms.push(Term::Partial(self.next(letter)?)),
                }
            }
            take(token, &terms);
        }
        match letters.iter().find(|letter| letter.count > 0) {
            Some(letter) => Err(self.mail.violation(letter.from, Violation::Results)),
            None => Ok(()),
        }
    }

    /// Takes a record off the front of `letter`.
    fn next<E: Pod>(self, letter: &mut Letter<'a>) -> Result<&'a [E]> {
        let left = letter.count.checked_sub(1);
        letter.count = left.ok_or_else(|| self.mail.violation(letter.from, Violation::Results))?;
        // A slot has room for as many of the longest records as a letter may count.
        let record;
        (record, letter.body) = letter.body.split_at(self.mail.layout.result(size_of::<E>()));
        Ok(&bytemuck::cast_slice(record)[..self.mail.layout.hidden])
    }
}
