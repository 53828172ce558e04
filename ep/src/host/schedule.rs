//! The host's back end: the order of the steps in a call whose arguments have been checked.
//!
//! Throughput mode is a [`pipeline`] of rounds. Low-latency mode is a single round. The generic
//! methods only erase their types, so that the work is compiled here and not in every caller.

use std::fmt;

use bytemuck::Pod;
use tenon_collectives::Group;
use tenon_collectives::ext::GroupExt;
use tenon_cpu_kernels::rows::Encoding;
use tenon_cpu_kernels::{Element, Float};
use tenon_transport_core::Result;

use super::dispatch::{self, Delivery, Input, RowCursors, Tokens};
use super::footprint::{self, scratch_len};
use super::rings::Rings;
use super::routes::{Route, RouteTable};
use super::{combine, scalars};
use crate::layout::Pick;
use crate::memory::{reserve, zeros};
use crate::paths::pipeline;
use crate::peers::{Peers, unknown_expert};
use crate::settings::{ExchangePlan, RingLimits};
use crate::space::{Backend, HostRows, Routing, Storage, Usage};
use crate::{Host, Mode, Rows};

/// The back end for [`Host`]. Each call is complete when it returns.
pub struct HostBackend {
    rings: Rings,
    cursors: RowCursors,
    /// A round of this rank's tokens in FP8, or its tokens or sums between the halves of a call.
    scratch: Vec<f32>,
    /// The buffer for [`Peers::exchange_counts`].
    counts: Vec<u32>,
    load: Vec<u64>,
}

impl Backend<Host> for HostBackend {
    const RING_LIMITS: RingLimits =
        RingLimits { chunk_bytes: 256 << 10, window_bytes: 256 << 20, maps_neighbours: true };

    fn footprint(plan: &ExchangePlan, group: &Group) -> Result<Usage> {
        footprint::usage(plan, group)
    }

    fn open<T: Float>(_: &Host, peers: &mut Peers) -> Result<Self> {
        let Peers { group, plan, .. } = peers;
        let (ranks, reject) =
            (group.size(), |error| group.communicator().reject("Exchange::new", error));
        let cursors = RowCursors::new(ranks, plan.local_experts.len()).map_err(reject)?;
        let counts = zeros(ranks * plan.counts_stride).map_err(reject)?;
        let load = zeros(plan.replicas.experts()).map_err(reject)?;
        Ok(Self { rings: Rings::open(group, plan)?, cursors, scratch: Vec::new(), counts, load })
    }

    fn space(&self) -> &Host {
        &Host
    }

    fn set_space(&mut self, _: &Host) -> Result<()> {
        Ok(())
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
        let routes = start(&peers.plan, routing)?;
        for (index, (id, &weight)) in ids.iter().map(|&id| id.into()).zip(weights).enumerate() {
            let token = index / layout.top_k;
            let pick = match usize::try_from(id).ok().and_then(|id| replicas.of(id)) {
                Some(replicas) => Pick { weight, ..replicas[(token + paths.me) % replicas.len()] },
                None if id == -1 => Pick { rank: 0, local_expert: Pick::NO_EXPERT, weight: 0.0 },
                None => return Err(unknown_expert(token, id, replicas.experts())),
            };
            routes.push(Route { pick, row: 0 });
        }
        Ok(())
    }

    fn reuse_routing(
        &mut self,
        peers: &Peers,
        routing: &mut Routing,
        earlier: &Routing,
    ) -> Result<()> {
        start(&peers.plan, routing)?.extend(&earlier.metadata[peers.plan.paths.me].routes);
        Ok(())
    }

    fn dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &mut Peers,
        routing: &mut Routing,
        tokens: &[T],
        rows: &mut Rows<R>,
    ) -> Result<()> {
        self.dispatch_bytes(peers, routing, Input::new::<T, R>(tokens), rows)?;
        self.add_load(&peers.plan, routing, rows.counts());
        Ok(())
    }

    fn send_dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing,
        tokens: &[T],
    ) -> Result<()> {
        self.send_dispatch_bytes(peers, routing, Input::new::<T, R>(tokens))
    }

    fn receive_dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing,
        rows: &mut Rows<R>,
    ) -> Result<()> {
        self.receive_dispatch_bytes(peers, routing, R::FP8, rows)?;
        self.add_load(&peers.plan, routing, rows.counts());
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
        self.rings.call = peers.call;
        let (results, output) = (bytemuck::cast_slice(results), bytemuck::cast_slice_mut(output));
        combine::whole(T::DTYPE, &self.rings, routing, results, output, weighted)
    }

    fn send_combine<T: Float>(
        &mut self,
        peers: &Peers,
        routing: &Routing,
        results: &[T],
    ) -> Result<()> {
        self.rings.call = peers.call;
        let results = bytemuck::cast_slice(results);
        combine::send_half(T::DTYPE, &self.rings, routing, results, &peers.plan, &mut self.scratch)
    }

    fn receive_combine<T: Float>(
        &mut self,
        _: &Peers,
        routing: &Routing,
        output: &mut [T],
    ) -> Result<()> {
        combine::receive_half(
            T::DTYPE,
            &self.rings,
            routing,
            &self.scratch,
            bytemuck::cast_slice_mut(output),
        )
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
        self.rings.call = peers.call;
        scalars::combine(&self.rings, routing, scalars, output)
    }

    fn dispatch_bytes(
        &mut self,
        peers: &mut Peers,
        routing: &mut Routing,
        input: Input<'_>,
        rows: &mut dyn HostRows,
    ) -> Result<()> {
        self.rings.call = peers.call;
        let mut scratch = std::mem::take(&mut self.scratch);
        match peers.plan.mode {
            Mode::Throughput => self.stream_tokens(peers, routing, input, rows, &mut scratch)?,
            Mode::LowLatency => {
                let tokens = input.encode(&peers.plan, &mut scratch)?;
                dispatch::send(&self.rings, routing, 0, tokens)?;
                self.receive_tokens(&peers.plan, routing, tokens, rows)?;
            }
        }
        self.scratch = scratch;
        Ok(())
    }

    /// Sends this rank's tokens, and leaves them in `scratch`, encoded, for the second half.
    fn send_dispatch_bytes(
        &mut self,
        peers: &Peers,
        routing: &Routing,
        input: Input<'_>,
    ) -> Result<()> {
        self.rings.call = peers.call;
        let encoded = input.encode(&peers.plan, &mut self.scratch)?;
        dispatch::send(&self.rings, routing, 0, encoded)?;
        if !input.is_fp8() {
            let len = input.bytes.len().div_ceil(size_of::<f32>());
            Host.grow(&mut self.scratch, len, scratch_len(&peers.plan))?;
            tenon_cpu_kernels::copy(bytemuck::cast_slice_mut(&mut self.scratch), input.bytes);
        }
        Ok(())
    }

    fn receive_dispatch_bytes(
        &mut self,
        peers: &Peers,
        routing: &mut Routing,
        fp8: bool,
        rows: &mut dyn HostRows,
    ) -> Result<()> {
        let (scratch, format) =
            (std::mem::take(&mut self.scratch), peers.plan.layout.token_format(fp8));
        let bytes = &bytemuck::cast_slice(&scratch)[..routing.tokens * format.len];
        self.receive_tokens(&peers.plan, routing, Tokens { bytes, format }, rows)?;
        self.scratch = scratch;
        Ok(())
    }

    /// Receives a low-latency dispatch. No counts were exchanged, so the chunks are counted first.
    fn receive_tokens(
        &mut self,
        plan: &ExchangePlan,
        routing: &mut Routing,
        own: Tokens<'_>,
        rows: &mut dyn HostRows,
    ) -> Result<()> {
        let (rings, me) = (&self.rings, plan.paths.me);
        self.cursors.reset();
        self.cursors.count(me, me, routing.metadata[me].routes.iter().map(|route| route.pick));
        let senders = rings.paths.sources(true).map(|source| (source, source));
        let mut chunks = rings.receive_all(senders, 0)?;
        chunks.iter().for_each(|chunk| self.cursors.count_chunk(rings, chunk, own.format));

        let shape = (plan, own.format);
        let mut delivery = Delivery::new(rings, routing, &mut self.cursors, rows, shape)?;
        delivery.deliver_own(0, own)?;
        for chunk in chunks.drain(..) {
            let source = chunk.from;
            delivery.deliver_chunk(chunk, (source, 0))?;
        }
        rings.release_all(chunks);
        delivery.finish()
    }

    /// A dispatch in throughput mode.
    fn stream_tokens(
        &mut self,
        peers: &mut Peers,
        routing: &mut Routing,
        input: Input<'_>,
        rows: &mut dyn HostRows,
        scratch: &mut Vec<f32>,
    ) -> Result<()> {
        self.exchange_counts(peers, routing)?;
        let (rings, plan, rounds) = (&self.rings, &peers.plan, routing.rounds);
        let shape = (plan, plan.layout.token_format(input.is_fp8()));
        let mut delivery = Delivery::new(rings, routing, &mut self.cursors, rows, shape)?;
        for [first, second, third] in pipeline(rounds) {
            if let Some(round) = first {
                let tokens = input.round(plan, round).encode(plan, scratch)?;
                dispatch::send(rings, delivery.routing, round, tokens)?;
                delivery.deliver_own(round, tokens)?;
            }
            for (round, direct) in [(second, true), (third, false)] {
                let Some(round) = round else { continue };
                for source in rings.paths.sources(direct) {
                    let chunk = rings.receive(rings.paths.parent(source), (source, round))?;
                    delivery.deliver_chunk(chunk, (source, round))?;
                }
            }
        }
        delivery.finish()
    }

    /// Learns how many rows each rank has for this one, and how many rounds there will be.
    fn exchange_counts(&mut self, peers: &mut Peers, routing: &mut Routing) -> Result<()> {
        let (me, counts_stride) = (peers.group.rank(), peers.plan.counts_stride);
        self.counts.fill(0);
        for Route { pick, .. } in &routing.metadata[me].routes {
            if let Some(holder) = pick.holder() {
                self.counts[holder * counts_stride + 1 + usize::from(pick.local_expert)] += 1;
            }
        }
        routing.rounds = peers.exchange_counts(routing.tokens, &mut self.counts)?;
        self.cursors.reset();
        for (source, block) in self.counts.chunks_exact(counts_stride).enumerate() {
            self.cursors.expect(source, &block[1..]);
        }
        Ok(())
    }

    /// Adds each local expert's `counts` to the load, unless the routing has been counted before.
    fn add_load(&mut self, plan: &ExchangePlan, routing: &Routing, counts: &[u32]) {
        if routing.is_new() {
            for (&expert, &count) in plan.local_experts.iter().zip(counts) {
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

/// Empties `routing`, cuts this rank's own tokens into rounds, and returns the list for their
/// routes, with room for them all.
fn start<'a>(plan: &ExchangePlan, routing: &'a mut Routing) -> Result<&'a mut Vec<Route>> {
    let ExchangePlan { layout, paths, .. } = plan;
    let missing = paths.size() - routing.metadata.len();
    reserve(&mut routing.metadata, missing, paths.size())?;
    routing.metadata.resize_with(paths.size(), RouteTable::default);
    for RouteTable { routes, ends } in &mut routing.metadata {
        routes.clear();
        ends.clear();
    }
    let own = &mut routing.metadata[paths.me];
    let firsts = (0..routing.tokens).step_by(layout.chunk);
    own.reserve(plan, routing.tokens * layout.top_k, firsts.len())?;
    own.ends.extend(firsts.skip(1).map(|token| token * layout.top_k));
    Ok(&mut own.routes)
}
