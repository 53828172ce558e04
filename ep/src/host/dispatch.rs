//! Tokens going down their sources' trees.
//!
//! The number of rows from each source for each expert is known before any is delivered, and each
//! source's tokens come in order. So a row's place does not depend on timing.

use std::ops::Range;

use bytemuck::Pod;
use tenon_transport_core::Result;

use super::mailbox::{Letter, Mailbox};
use super::visits::Stop;
use crate::Rows;
use crate::layout::{Pick, TokenFormat};
use crate::memory::collect;
use crate::peers::Violation;
use crate::settings::ExchangePlan;
use crate::space::Routing;

/// Some of this rank's tokens, in the form in which they travel.
#[derive(Clone, Copy)]
pub(super) struct Tokens<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) form: TokenFormat,
}

impl<'a> Tokens<'a> {
    fn each(self) -> impl Iterator<Item = &'a [u8]> {
        self.bytes.chunks_exact(self.form.len)
    }
}

/// Sends a round of this rank's own tokens to its children.
pub(super) fn send(
    mail: &Mailbox,
    routing: &Routing,
    round: usize,
    tokens: Tokens<'_>,
) -> Result<()> {
    let own = &routing.metadata[mail.paths.me];
    pass_on(mail, (mail.paths.me, round), &own.stops[own.round(round)], tokens.form, || {
        tokens.each()
    })
}

/// Sends each child the tokens that it, or a rank behind it, has an expert for.
fn pass_on<'a, I: Iterator<Item = &'a [u8]>>(
    mail: &Mailbox,
    (source, round): (usize, usize),
    stops: &[Stop],
    form: TokenFormat,
    tokens: impl Fn() -> I,
) -> Result<()> {
    let Mailbox { layout, paths, .. } = mail;
    paths.children(source).try_for_each(|child| {
        let leads_there =
            |stop: &Stop| stop.pick.holder().and_then(|to| paths.branch(source, to)) == Some(child);
        let wanted = stops
            .chunks_exact(layout.top_k)
            .zip(tokens())
            .filter(|(stops, _)| stops.iter().any(leads_there));
        mail.send(child, (source, round), |body| {
            let mut count = 0;
            for ((stops, token), record) in wanted.zip(body.chunks_exact_mut(layout.record(form))) {
                let (picks, rest) = record.split_at_mut(layout.token_at);
                let picks = bytemuck::cast_slice_mut::<_, Pick>(picks);
                picks.iter_mut().zip(stops).for_each(|(pick, stop)| *pick = stop.pick);
                rest[..token.len()].copy_from_slice(token);
                count += 1;
            }
            Ok((count, count * layout.record(form)))
        })
    })
}

/// The picks and the token of each record.
fn records<'a>(
    mail: &Mailbox,
    letter: &Letter<'a>,
    form: TokenFormat,
) -> impl Iterator<Item = (&'a [Pick], &'a [u8])> + use<'a> {
    let layout = mail.layout;
    letter.body.chunks_exact(layout.record(form)).take(letter.count).map(move |record| {
        let (picks, token) = record.split_at(layout.token_at);
        (&bytemuck::cast_slice(picks)[..layout.top_k], &token[..form.len])
    })
}

/// The rows that each source has yet to deliver to each local expert.
pub(super) struct Places {
    experts: usize,
    /// By source, then by expert.
    open: Vec<Range<u32>>,
}

impl Places {
    pub(super) fn new(sources: usize, experts: usize) -> Result<Self> {
        Ok(Self { experts, open: collect(std::iter::repeat_n(0..0, sources * experts))? })
    }

    /// Starts to count.
    pub(super) fn reset(&mut self) {
        self.open.fill(0..0);
    }

    fn of(&mut self, source: usize) -> &mut [Range<u32>] {
        &mut self.open[source * self.experts..][..self.experts]
    }

    pub(super) fn expect(&mut self, source: usize, counts: &[u32]) {
        self.of(source).iter_mut().zip(counts).for_each(|(rows, &count)| rows.end = count);
    }

    /// Counts the `picks` that are for the rank `me`. Any that is for no expert there fails later.
    pub(super) fn count(&mut self, source: usize, me: usize, picks: impl Iterator<Item = Pick>) {
        let rows = self.of(source);
        for pick in picks.filter(|pick| pick.holder() == Some(me)) {
            rows.get_mut(usize::from(pick.place)).into_iter().for_each(|rows| rows.end += 1);
        }
    }

    pub(super) fn count_letter(&mut self, mail: &Mailbox, letter: &Letter<'_>, form: TokenFormat) {
        let picks = records(mail, letter, form).flat_map(|(picks, _)| picks.iter().copied());
        self.count(letter.from, mail.paths.me, picks);
    }

    /// Lays out `rows` for what has been counted.
    fn arrange<R: Pod>(
        &mut self,
        rows: &mut Rows<R>,
        plan: &ExchangePlan,
        form: TokenFormat,
    ) -> Result<()> {
        let of_expert = |expert| self.open.iter().skip(expert).step_by(self.experts);
        rows.arrange(
            (0..self.experts).map(|e| of_expert(e).map(|rows| rows.end).sum()),
            plan,
            form,
        )?;
        for (expert, &start) in rows.offsets()[..self.experts].iter().enumerate() {
            self.open.iter_mut().skip(expert).step_by(self.experts).fold(start, |start, rows| {
                *rows = start..start + rows.end;
                rows.end
            });
        }
        Ok(())
    }
}

/// Turns the tokens that reach this rank into rows.
pub(super) struct Delivery<'a, R: Pod> {
    mail: &'a Mailbox,
    plan: &'a ExchangePlan,
    pub(super) routing: &'a mut Routing,
    places: &'a mut Places,
    rows: &'a mut Rows<R>,
    form: TokenFormat,
}

impl<'a, R: Pod> Delivery<'a, R> {
    /// Begins, once `places` has all its counts.
    pub(super) fn new(
        mail: &'a Mailbox,
        routing: &'a mut Routing,
        places: &'a mut Places,
        rows: &'a mut Rows<R>,
        (plan, form): (&'a ExchangePlan, TokenFormat),
    ) -> Result<Self> {
        places.arrange(rows, plan, form)?;
        routing.rows = rows.len();
        Ok(Self { mail, plan, routing, places, rows, form })
    }

    /// Delivers a round of this rank's own tokens.
    pub(super) fn keep(&mut self, round: usize, tokens: Tokens<'_>) -> Result<()> {
        let me = self.mail.paths.me;
        self.deliver(me, self.routing.metadata[me].round(round), tokens.each())
    }

    /// Passes on the tokens of a letter, delivers them, and closes it.
    pub(super) fn take(
        &mut self,
        letter: Letter<'_>,
        (source, round): (usize, usize),
    ) -> Result<()> {
        let (mail, form, visits) = (self.mail, self.form, &mut self.routing.metadata[source]);
        let picks = records(mail, &letter, form).flat_map(|(picks, _)| picks);
        visits.reserve(self.plan, letter.count * mail.layout.top_k, 1)?;
        visits.stops.extend(picks.map(|&pick| Stop { pick, row: 0 }));
        visits.ends.push(visits.stops.len());
        let stops = &visits.stops[visits.round(round)];
        if stops.iter().any(|stop| stop.pick.holder() >= Some(mail.paths.size())) {
            return Err(mail.violation(letter.from, Violation::UnknownRank));
        }
        let tokens = || records(mail, &letter, form).map(|(_, token)| token);
        pass_on(mail, (source, round), stops, form, tokens)?;
        let stops = visits.round(round);
        self.deliver(source, stops, tokens())?;
        mail.close(letter);
        Ok(())
    }

    fn deliver<'t>(
        &mut self,
        source: usize,
        stops: Range<usize>,
        tokens: impl Iterator<Item = &'t [u8]>,
    ) -> Result<()> {
        let (mail, open) = (self.mail, self.places.of(source));
        let stops = self.routing.metadata[source].stops[stops].chunks_exact_mut(mail.layout.top_k);
        for (stops, token) in stops.zip(tokens) {
            let mut stays = false;
            for stop in stops.iter_mut().filter(|stop| stop.pick.holder() == Some(mail.paths.me)) {
                let row = open.get_mut(usize::from(stop.pick.place)).and_then(Range::next);
                stop.row = row.ok_or_else(|| mail.violation(source, Violation::Uncounted))?;
                self.rows.set(stop.row as usize, token, self.form, stop.pick.weight);
                stays = true;
            }
            self.routing.received += usize::from(stays);
        }
        Ok(())
    }

    /// Fails unless every row has come.
    pub(super) fn finish(self) -> Result<()> {
        match self.places.open.iter().position(|rows| !rows.is_empty()) {
            Some(at) => Err(self.mail.violation(at / self.places.experts, Violation::Missing)),
            None => Ok(()),
        }
    }
}
