//! The order of the steps of a call whose arguments have been checked.
//!
//! Throughput mode is a [`pipeline`] of rounds. Low-latency mode is a single round.

use std::fmt;

use bytemuck::Pod;
use tenon_collectives::Group;
use tenon_collectives::ext::GroupExt;
use tenon_cpu_kernels::rows::{Encoding, quantise};
use tenon_cpu_kernels::{Element, Float};
use tenon_transport_core::Result;

use super::combine::{Combine, Own};
use super::dispatch::{self, Delivery, Places, Tokens};
use super::footprint::{self, scratch_len};
use super::mailbox::Mailbox;
use super::scalars::bring_home;
use super::visits::{Stop, Visits};
use crate::layout::Pick;
use crate::memory::{reserve, zeros};
use crate::paths::pipeline;
use crate::peers::{Peers, unknown_expert};
use crate::settings::{Budget, ExchangePlan};
use crate::space::{Backend, Routing, Storage, Usage};
use crate::{Host, Mode, Rows};

/// Carries out each call before it returns.
pub struct HostBackend {
    mail: Mailbox,
    places: Places,
    /// A round of this rank's tokens or sums, when the caller's own memory will not do.
    scratch: Vec<f32>,
    /// What [`Peers::exchange_counts`] swaps.
    counts: Vec<u32>,
    load: Vec<u64>,
}

impl Backend<Host> for HostBackend {
    const BUDGET: Budget =
        Budget { chunk_bytes: 256 << 10, window_bytes: 256 << 20, maps_neighbours: true };

    fn footprint(plan: &ExchangePlan, group: &Group) -> Result<Usage> {
        footprint::usage(plan, group)
    }

    fn open<T: Float>(_: &Host, peers: &mut Peers) -> Result<Self> {
        let Peers { group, plan, .. } = peers;
        let (ranks, reject) =
            (group.size(), |error| group.communicator().reject("Exchange::new", error));
        let places = Places::new(ranks, plan.local.len()).map_err(reject)?;
        let counts = zeros(ranks * plan.width).map_err(reject)?;
        let load = zeros(plan.replicas.experts()).map_err(reject)?;
        Ok(Self { mail: Mailbox::open(group, plan)?, places, scratch: Vec::new(), counts, load })
    }

    fn check_argument<E: Pod>(&self, _: &str, _: &[E]) -> Result<()> {
        Ok(())
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn load(&self) -> &[u64] {
        &self.load
    }

    fn reset_load(&mut self) -> Result<()> {
        self.load.fill(0);
        Ok(())
    }

    fn route<I: Element + Into<i64>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing,
        ids: &[I],
        weights: &[f32],
    ) -> Result<()> {
        let ExchangePlan { layout, paths, replicas, .. } = &peers.plan;
        let stops = start(&peers.plan, routing)?;
        for (index, (id, &weight)) in ids.iter().map(|&id| id.into()).zip(weights).enumerate() {
            let token = index / layout.top_k;
            let pick = match usize::try_from(id).ok().and_then(|id| replicas.of(id)) {
                Some(replicas) => Pick { weight, ..replicas[(token + paths.me) % replicas.len()] },
                None if id == -1 => Pick { rank: 0, place: Pick::NO_EXPERT, weight: 0.0 },
                None => return Err(unknown_expert(token, id, replicas.experts())),
            };
            stops.push(Stop { pick, row: 0 });
        }
        Ok(())
    }

    fn reuse_routing(
        &mut self,
        peers: &Peers,
        routing: &mut Routing,
        earlier: &Routing,
    ) -> Result<()> {
        start(&peers.plan, routing)?.extend(&earlier.metadata[peers.plan.paths.me].stops);
        Ok(())
    }

    fn dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &mut Peers,
        routing: &mut Routing,
        tokens: &[T],
        rows: &mut Rows<R>,
    ) -> Result<()> {
        self.mail.call = peers.call;
        let mut scratch = std::mem::take(&mut self.scratch);
        match peers.plan.mode {
            Mode::Throughput => self.stream_tokens(peers, routing, tokens, rows, &mut scratch)?,
            Mode::LowLatency => {
                let tokens = encode::<T, R>(&peers.plan, tokens, &mut scratch)?;
                dispatch::send(&self.mail, routing, 0, tokens)?;
                self.take_tokens(&peers.plan, routing, tokens, rows)?;
            }
        }
        self.scratch = scratch;
        self.note_load(&peers.plan, routing, rows);
        Ok(())
    }

    fn send_dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing,
        tokens: &[T],
    ) -> Result<()> {
        self.mail.call = peers.call;
        let encoded = encode::<T, R>(&peers.plan, tokens, &mut self.scratch)?;
        dispatch::send(&self.mail, routing, 0, encoded)?;
        if !R::FP8 {
            let len = size_of_val(tokens).div_ceil(size_of::<f32>());
            Host.grow(&mut self.scratch, len, scratch_len(&peers.plan))?;
            tenon_cpu_kernels::copy(
                bytemuck::cast_slice_mut(&mut self.scratch),
                bytemuck::cast_slice(tokens),
            );
        }
        Ok(())
    }

    fn receive_dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing,
        rows: &mut Rows<R>,
    ) -> Result<()> {
        let (scratch, form) = (std::mem::take(&mut self.scratch), peers.plan.layout.form(R::FP8));
        let bytes = &bytemuck::cast_slice(&scratch)[..routing.tokens * form.len];
        self.take_tokens(&peers.plan, routing, Tokens { bytes, form }, rows)?;
        self.scratch = scratch;
        self.note_load(&peers.plan, routing, rows);
        Ok(())
    }

    fn combine<T: Float>(
        &mut self,
        peers: &Peers,
        routing: &Routing,
        results: &[T],
        output: &mut [T],
        weighted: bool,
    ) -> Result<()> {
        self.mail.call = peers.call;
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

    fn send_combine<T: Float>(
        &mut self,
        peers: &Peers,
        routing: &Routing,
        results: &[T],
    ) -> Result<()> {
        self.mail.call = peers.call;
        let combine =
            Combine { mail: &self.mail, routing, own: Own::Rows(results), weighted: true };
        self.mail.paths.sources(true).try_for_each(|source| combine.send(source, 0))?;
        let len = routing.tokens * peers.plan.layout.hidden;
        Host.grow(&mut self.scratch, len, scratch_len(&peers.plan))?;
        combine.sum_own(0, &mut [], &mut self.scratch)
    }

    fn receive_combine<T: Float>(
        &mut self,
        _: &Peers,
        routing: &Routing,
        output: &mut [T],
    ) -> Result<()> {
        let own = Own::Sums(&self.scratch);
        Combine { mail: &self.mail, routing, own, weighted: true }.receive(0, output)
    }
}

impl HostBackend {
    /// Carries out a combine of scalars.
    pub(crate) fn combine_scalars(
        &mut self,
        peers: &Peers,
        routing: &Routing,
        scalars: &[f32],
        output: &mut [f32],
    ) -> Result<()> {
        self.mail.call = peers.call;
        bring_home(&self.mail, routing, scalars, output)
    }

    /// The second half of a low-latency dispatch, whose letters bring their own counts.
    fn take_tokens<R: Pod>(
        &mut self,
        plan: &ExchangePlan,
        routing: &mut Routing,
        own: Tokens<'_>,
        rows: &mut Rows<R>,
    ) -> Result<()> {
        let (mail, me) = (&self.mail, plan.paths.me);
        self.places.reset();
        self.places.count(me, me, routing.metadata[me].stops.iter().map(|stop| stop.pick));
        let letters = mail.paths.sources(true).map(|source| mail.receive(source, (source, 0)));
        let letters = letters.collect::<Result<Vec<_>>>()?;
        letters.iter().for_each(|letter| self.places.count_letter(mail, letter, own.form));

        let shape = (plan, own.form);
        let mut delivery = Delivery::new(mail, routing, &mut self.places, rows, shape)?;
        delivery.keep(0, own)?;
        for letter in letters {
            let source = letter.from;
            delivery.take(letter, (source, 0))?;
        }
        delivery.finish()
    }

    fn stream_tokens<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &mut Peers,
        routing: &mut Routing,
        tokens: &[T],
        rows: &mut Rows<R>,
        scratch: &mut Vec<f32>,
    ) -> Result<()> {
        self.exchange_counts(peers, routing)?;
        let (mail, plan, rounds) = (&self.mail, &peers.plan, routing.rounds);
        let shape = (plan, plan.layout.form(R::FP8));
        let mut delivery = Delivery::new(mail, routing, &mut self.places, rows, shape)?;
        let mut chunks = tokens.chunks(mail.layout.chunk * mail.layout.hidden);
        for [first, second, third] in pipeline(rounds) {
            if let Some(round) = first {
                let tokens = encode::<T, R>(plan, chunks.next().unwrap_or_default(), scratch)?;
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
        delivery.finish()
    }

    /// Learns how many rows each rank has for this one, and how many rounds there will be.
    fn exchange_counts(&mut self, peers: &mut Peers, routing: &mut Routing) -> Result<()> {
        let (me, width) = (peers.group.rank(), peers.plan.width);
        self.counts.fill(0);
        for Stop { pick, .. } in &routing.metadata[me].stops {
            if let Some(holder) = pick.holder() {
                self.counts[holder * width + 1 + usize::from(pick.place)] += 1;
            }
        }
        routing.rounds = peers.exchange_counts(routing.tokens, &mut self.counts)?;
        self.places.reset();
        for (source, block) in self.counts.chunks_exact(width).enumerate() {
            self.places.expect(source, &block[1..]);
        }
        Ok(())
    }

    fn note_load<R: Pod>(&mut self, plan: &ExchangePlan, routing: &Routing, rows: &Rows<R>) {
        if routing.is_new() {
            for (&expert, &count) in plan.local.iter().zip(rows.counts()) {
                self.load[expert as usize] += u64::from(count);
            }
        }
    }
}

impl fmt::Debug for HostBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostBackend").finish_non_exhaustive()
    }
}

/// Empties `routing`, cuts this rank's own tokens into rounds, and returns the list for their stops,
/// with room for them all.
fn start<'a>(plan: &ExchangePlan, routing: &'a mut Routing) -> Result<&'a mut Vec<Stop>> {
    let ExchangePlan { layout, paths, .. } = plan;
    let missing = paths.size() - routing.metadata.len();
    reserve(&mut routing.metadata, missing, paths.size())?;
    routing.metadata.resize_with(paths.size(), Visits::default);
    for Visits { stops, ends } in &mut routing.metadata {
        stops.clear();
        ends.clear();
    }
    let own = &mut routing.metadata[paths.me];
    let firsts = (0..routing.tokens).step_by(layout.chunk);
    own.reserve(plan, routing.tokens * layout.top_k, firsts.len())?;
    own.ends.extend(firsts.skip(1).map(|token| token * layout.top_k));
    Ok(&mut own.stops)
}

/// Puts `tokens` into the form in which they travel, in `scratch` if that is another.
fn encode<'a, T: Float, R: Encoding<T>>(
    plan: &ExchangePlan,
    tokens: &'a [T],
    scratch: &'a mut Vec<f32>,
) -> Result<Tokens<'a>> {
    let (form, hidden) = (plan.layout.form(R::FP8), plan.layout.hidden);
    if !R::FP8 {
        return Ok(Tokens { bytes: bytemuck::cast_slice(tokens), form });
    }
    let words = tokens.len() / hidden * form.len / size_of::<f32>();
    Host.grow(scratch, words, scratch_len(plan))?;
    let bytes = bytemuck::cast_slice_mut::<_, u8>(&mut scratch[..words]);
    for (token, encoded) in tokens.chunks_exact(hidden).zip(bytes.chunks_exact_mut(form.len)) {
        let (values, scales) = encoded.split_at_mut(form.scales_at);
        let (values, scales) =
            (bytemuck::cast_slice_mut(&mut values[..hidden]), bytemuck::cast_slice_mut(scales));
        quantise(token, values, scales, plan.power_of_two_scales);
    }
    Ok(Tokens { bytes, form })
}
