//! The order of the steps in a call on the host, whose arguments have been checked.
//!
//! Throughput mode is a [`pipeline`] of rounds. Low-latency mode is a single round, whose sending
//! and receiving are the two halves of a call.

use std::task::Waker;

use tenon_collectives::Group;
use tenon_cpu_kernels::DType;
use tenon_engine::Pending;
use tenon_transport_core::Result;

use super::dispatch::{self, Delivery, Input, RowCursors, Tokens};
use super::footprint::scratch_len;
use super::rings::Rings;
use super::routes::Route;
use super::{combine, scalars};
use crate::memory::zeros;
use crate::paths::pipeline;
use crate::peers::Peers;
use crate::settings::ExchangePlan;
use crate::space::{HostRows, Routing, Storage};
use crate::{Host, Mode};

/// All that a thread needs to carry out a call.
pub(super) struct Schedule {
    rings: Rings,
    cursors: RowCursors,
    /// A round of this rank's tokens in FP8, or its tokens or sums between the halves of a call.
    scratch: Vec<f32>,
    /// The buffer for [`Peers::exchange_counts`].
    counts: Vec<u32>,
    group: Group,
}

impl Schedule {
    pub(super) fn open(mut group: Group, Peers { communicator, plan, .. }: &Peers) -> Result<Self> {
        let (ranks, reject) = (group.size(), |error| communicator.reject("Exchange::new", error));
        let cursors = RowCursors::new(ranks, plan.local_experts.len()).map_err(reject)?;
        let counts = zeros(ranks * plan.counts_stride).map_err(reject)?;
        let rings = Rings::open(&mut group, plan)?;
        Ok(Self { rings, cursors, scratch: Vec::new(), counts, group })
    }

    pub(super) fn dispatch(
        &mut self,
        peers: &Peers,
        routing: &mut Routing,
        input: Input<'_>,
        rows: &mut dyn HostRows,
    ) -> Result<()> {
        self.rings.enter(peers);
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
    pub(super) fn send_dispatch(
        &mut self,
        peers: &Peers,
        routing: &Routing,
        input: Input<'_>,
    ) -> Result<()> {
        self.rings.enter(peers);
        let encoded = input.encode(&peers.plan, &mut self.scratch)?;
        dispatch::send(&self.rings, routing, 0, encoded)?;
        if !input.is_fp8() {
            let len = input.bytes.len().div_ceil(size_of::<f32>());
            Host.grow(&mut self.scratch, len, scratch_len(&peers.plan))?;
            tenon_cpu_kernels::copy(bytemuck::cast_slice_mut(&mut self.scratch), input.bytes);
        }
        Ok(())
    }

    pub(super) fn receive_dispatch(
        &mut self,
        peers: &Peers,
        routing: &mut Routing,
        fp8: bool,
        rows: &mut dyn HostRows,
    ) -> Result<()> {
        self.rings.enter(peers);
        let (scratch, format) =
            (std::mem::take(&mut self.scratch), peers.plan.layout.token_format(fp8));
        let bytes = &bytemuck::cast_slice(&scratch)[..routing.tokens * format.len];
        self.receive_tokens(&peers.plan, routing, Tokens { bytes, format }, rows)?;
        self.scratch = scratch;
        Ok(())
    }

    /// Whether the second half of a low-latency call has all its chunks.
    pub(super) fn poll(
        &self,
        peers: &Peers,
        wait: &mut Option<Pending>,
        waker: Option<&Waker>,
    ) -> Result<bool> {
        self.rings.poll_all(peers, wait, waker)
    }

    /// A whole combine. `results` and `output` hold elements of `dtype`.
    pub(super) fn combine(
        &mut self,
        peers: &Peers,
        dtype: DType,
        routing: &Routing,
        (results, output): (&[u8], &mut [u8]),
        weighted: bool,
    ) -> Result<()> {
        peers.compare_calls(&mut self.group)?;
        self.rings.enter(peers);
        combine::whole(dtype, &self.rings, routing, results, output, weighted)
    }

    /// Sends the peers their results, and leaves this rank's own sums in `scratch`.
    pub(super) fn send_combine(
        &mut self,
        peers: &Peers,
        dtype: DType,
        routing: &Routing,
        results: &[u8],
    ) -> Result<()> {
        self.rings.enter(peers);
        combine::send_half(dtype, &self.rings, routing, results, &peers.plan, &mut self.scratch)
    }

    pub(super) fn receive_combine(
        &mut self,
        peers: &Peers,
        dtype: DType,
        routing: &Routing,
        output: &mut [u8],
    ) -> Result<()> {
        self.rings.enter(peers);
        combine::receive_half(dtype, &self.rings, routing, &self.scratch, output)
    }

    pub(super) fn combine_scalars(
        &mut self,
        peers: &Peers,
        routing: &Routing,
        scalars: &[f32],
        output: &mut [f32],
    ) -> Result<()> {
        peers.compare_calls(&mut self.group)?;
        self.rings.enter(peers);
        scalars::combine(&self.rings, routing, scalars, output)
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
        peers: &Peers,
        routing: &mut Routing,
        input: Input<'_>,
        rows: &mut dyn HostRows,
        scratch: &mut Vec<f32>,
    ) -> Result<()> {
        self.exchange_counts(peers, routing)?;
        let (rings, plan, rounds) = (&self.rings, &*peers.plan, routing.rounds);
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
    fn exchange_counts(&mut self, peers: &Peers, routing: &mut Routing) -> Result<()> {
        let (me, counts_stride) = (peers.plan.paths.me, peers.plan.counts_stride);
        self.counts.fill(0);
        for Route { pick, .. } in &routing.metadata[me].routes {
            if let Some(holder) = pick.holder() {
                self.counts[holder * counts_stride + 1 + usize::from(pick.local_expert)] += 1;
            }
        }
        routing.rounds =
            peers.exchange_counts(&mut self.group, routing.tokens, &mut self.counts)?;
        self.cursors.reset();
        for (source, block) in self.counts.chunks_exact(counts_stride).enumerate() {
            self.cursors.expect(source, &block[1..]);
        }
        Ok(())
    }
}
