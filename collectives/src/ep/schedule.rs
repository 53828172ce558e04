//! The order of the steps of a call whose arguments have been checked.
//!
//! Throughput mode is a pipeline of rounds. In each turn a rank starts one round, passes on the one
//! before, and finishes the one before that. All that it reads in a turn was written in the turn
//! before, in the same order, so rings that hold two turns cannot deadlock.
//! Low-latency mode is a single round.

use tenon_cpu_kernels::Float;
use tenon_cpu_kernels::rows::{Encoding, quantise};
use tenon_transport_core::Result;

use super::combine::{Combine, Own};
use super::dispatch::{self, Delivery, Tokens};
use super::layout::Form;
use super::routing::{Routing, Stop};
use super::rows::grow;
use super::{Exchange, Mode, Rows};
use crate::Operation;

impl<T: Float> Exchange<T> {
    pub(super) fn form<R: Encoding<T>>(&self) -> Form {
        if R::FP8 { self.mail.layout.fp8 } else { self.mail.layout.plain }
    }

    /// Puts `tokens` into the form in which they travel, in `scratch` if that is another.
    pub(super) fn encode<'a, R: Encoding<T>>(
        &self,
        tokens: &'a [T],
        scratch: &'a mut Vec<f32>,
    ) -> Result<Tokens<'a>> {
        let (form, hidden) = (self.form::<R>(), self.mail.layout.hidden);
        if !R::FP8 {
            return Ok(Tokens { bytes: bytemuck::cast_slice(tokens), form });
        }
        let words = tokens.len() / hidden * form.len / size_of::<f32>();
        grow(scratch, words)?;
        let bytes = bytemuck::cast_slice_mut::<_, u8>(&mut scratch[..words]);
        for (token, encoded) in tokens.chunks_exact(hidden).zip(bytes.chunks_exact_mut(form.len)) {
            let (values, scales) = encoded.split_at_mut(form.scales_at);
            let (values, scales) =
                (bytemuck::cast_slice_mut(&mut values[..hidden]), bytemuck::cast_slice_mut(scales));
            quantise(token, values, scales, self.settings.power_of_two_scales);
        }
        Ok(Tokens { bytes, form })
    }

    pub(super) fn move_tokens<R: Encoding<T>>(
        &mut self,
        routing: &mut Routing,
        tokens: &[T],
        rows: &mut Rows<R>,
    ) -> Result<()> {
        let mut scratch = std::mem::take(&mut self.scratch);
        match self.mode() {
            Mode::Throughput => self.stream_tokens(routing, tokens, rows, &mut scratch)?,
            Mode::LowLatency => {
                let tokens = self.encode::<R>(tokens, &mut scratch)?;
                dispatch::send(&self.mail, routing, 0, tokens)?;
                self.receive_tokens(routing, tokens, rows)?;
            }
        }
        self.scratch = scratch;
        Ok(())
    }

    /// The second half of a low-latency dispatch, whose letters bring their own counts.
    pub(super) fn receive_tokens<R: Encoding<T>>(
        &mut self,
        routing: &mut Routing,
        own: Tokens<'_>,
        rows: &mut Rows<R>,
    ) -> Result<()> {
        let (mail, me) = (&self.mail, self.group.rank());
        self.places.reset(self.group.size(), self.placement.experts_of(me).len());
        self.places.count(me, me, routing.visits[me].stops.iter().map(|stop| stop.pick));
        let letters = mail.paths.sources(true).map(|source| mail.receive(source, (source, 0)));
        let letters = letters.collect::<Result<Vec<_>>>()?;
        letters.iter().for_each(|letter| self.places.count_letter(mail, letter, own.form));

        let mut delivery = Delivery::new(
            mail,
            routing,
            &mut self.places,
            rows,
            (self.settings.alignment, own.form),
        )?;
        delivery.keep(0, own)?;
        for letter in letters {
            let source = letter.from;
            delivery.take(letter, (source, 0))?;
        }
        delivery.finish()
    }

    fn stream_tokens<R: Encoding<T>>(
        &mut self,
        routing: &mut Routing,
        tokens: &[T],
        rows: &mut Rows<R>,
        scratch: &mut Vec<f32>,
    ) -> Result<()> {
        self.swap_counts(routing)?;
        let (rounds, mut places) = (routing.rounds, std::mem::take(&mut self.places));
        let (mail, shape) = (&self.mail, (self.settings.alignment, self.form::<R>()));
        let mut delivery = Delivery::new(mail, routing, &mut places, rows, shape)?;
        let mut chunks = tokens.chunks(mail.layout.chunk * mail.layout.hidden);
        for [first, second, third] in pipeline(rounds) {
            if let Some(round) = first {
                let tokens = self.encode::<R>(chunks.next().unwrap_or_default(), scratch)?;
                dispatch::send(mail, delivery.routing, round, tokens)?;
                delivery.keep(round, tokens)?;
            }
            for (round, direct) in [(second, true), (third, false)] {
                let Some(round) = round else { continue };
                for source in mail.paths.sources(direct) {
                    let letter = mail.receive(mail.paths.parent(source), (source, round))?;
                    delivery.take(letter, (source, round))?;
                }
            }
        }
        delivery.finish()?;
        self.places = places;
        Ok(())
    }

    /// Tells each rank how many rows to expect, and learns how many rounds there will be.
    fn swap_counts(&mut self, routing: &mut Routing) -> Result<()> {
        let (me, size, width) = (self.group.rank(), self.group.size(), 1 + self.placement.widest());
        self.counts.clear();
        self.counts.resize(size * width, 0);
        self.counts.iter_mut().step_by(width).for_each(|tokens| *tokens = routing.tokens as u32);
        for Stop { pick, .. } in &routing.visits[me].stops {
            if let Some(holder) = pick.holder() {
                self.counts[holder * width + 1 + usize::from(pick.place)] += 1;
            }
        }
        self.group.run(Operation::all_to_all(&mut self.counts).errand(self.mail.call))?;

        self.places.reset(size, self.placement.experts_of(me).len());
        for (source, block) in self.counts.chunks_exact(width).enumerate() {
            let (tokens, rows) = (block[0] as usize, block[1..].iter().map(|&rows| rows as usize));
            if tokens > self.settings.max_tokens
                || rows.sum::<usize>() > tokens * self.mail.layout.top_k
            {
                return Err(self.mail.violation(source, "counts that do not add up"));
            }
            routing.rounds = routing.rounds.max(tokens.div_ceil(self.mail.layout.chunk));
            self.places.expect(source, &block[1..]);
        }
        Ok(())
    }

    pub(super) fn move_results(
        &mut self,
        routing: &Routing,
        results: &[T],
        output: &mut [T],
        weighted: bool,
    ) -> Result<()> {
        if self.mode() == Mode::Throughput {
            // A rank that is in a dispatch instead would be swapping counts, not reading letters.
            self.group.run(Operation::barrier().errand(self.mail.call))?;
        }
        let combine = Combine { mail: &self.mail, routing, own: Own::Rows(results), weighted };
        for [first, second, third] in pipeline(routing.rounds) {
            for (round, direct) in [(first, false), (second, true)] {
                let Some(round) = round else { continue };
                self.mail
                    .paths
                    .sources(direct)
                    .try_for_each(|source| combine.send(source, round))?;
            }
            third.map_or(Ok(()), |round| combine.receive(round, output))?;
        }
        Ok(())
    }
}

/// For each turn, the round that is at each of three stages, if one is.
fn pipeline(rounds: usize) -> impl Iterator<Item = [Option<usize>; 3]> {
    let at = move |turn: usize, stage| turn.checked_sub(stage).filter(|&round| round < rounds);
    (0..rounds + 2).map(move |turn| [0, 1, 2].map(|stage| at(turn, stage)))
}
