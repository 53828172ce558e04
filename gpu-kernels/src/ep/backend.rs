//! The GPU's back end of an exchange: it queues the kernels of each call, whose arguments have been
//! checked already. It follows the host's schedule, but handles all the sources of a [`Stage`] in
//! one step.

use bytemuck::Pod;
use tenon_collectives::Group;
use tenon_collectives::ext::GroupExt;
use tenon_cpu_kernels::{DType, Element, Float};
use tenon_ep::backend::{
    Backend, ExchangePlan, Peers, RingLimits, Routing, RowsExt, Usage, pipeline,
};
use tenon_ep::layout::SIGNALS;
use tenon_ep::{Encoding, Mode, Rows};
use tenon_transport_core::Result;

use super::faults;
use super::kernels::Kernels;
use super::step::{
    self, ADDS_LOAD, ARRANGES, COMBINES, DELIVERS, KEEPS_SUMS, Picks, Range, SENDS, Step,
    TAKES_SUMS, WEIGHS,
};
use super::tables::{Stage, Tables, Trees};
use crate::{Channel, GpuBuffer, GpuSlice, Stream, invalid};

/// Queues each call on a stream.
#[derive(Debug)]
pub struct GpuBackend {
    stream: Stream,
    kernels: Kernels,
    tables: Tables,
    /// Where the picks of the current dispatch come from.
    picks: Picks,
    /// What a call keeps between its send and receive halves: this rank's tokens in a dispatch, and
    /// the sums of its own rows in a combine.
    kept: GpuBuffer<f32>,
    channel: Channel,
}

impl Backend<Stream> for GpuBackend {
    // Chunks are large, so that moving one takes far longer than launching its kernels.
    const RING_LIMITS: RingLimits =
        RingLimits { chunk_bytes: 8 << 20, window_bytes: 1 << 30, maps_neighbours: false };

    fn footprint(plan: &ExchangePlan, group: &Group) -> Result<Usage> {
        let (channel, trees) =
            (Channel::footprint(group, plan.window_bytes, SIGNALS)?, Trees::new(&plan.paths)?);
        let kept = kept_len(plan) * size_of::<f32>();
        Ok(Usage {
            window_bytes: channel.block,
            scratch_bytes: channel.rest + kept + Tables::footprint(plan, &trees)?,
            handle_bytes: trees.handle_ends(plan)[3],
            mapped_bytes: channel.mapped,
        })
    }

    fn open<T: Float>(stream: &Stream, peers: &mut Peers) -> Result<Self> {
        let Peers { group, plan, .. } = peers;
        Kernels::check_size(plan)?;
        let mut channel = Channel::new(group, stream.gpu(), plan.window_bytes, SIGNALS)?;
        let kernels = Kernels::load(stream, &channel, plan, T::DTYPE)?;
        let (group, experts) = (group.communicator().share()?, plan.replicas.experts());
        channel.explain_faults(move |fault| faults::explain(&group, experts, fault));
        let (kept, tables) = (stream.zeros(kept_len(plan))?, Tables::new(stream, plan, &channel)?);
        Ok(Self { stream: stream.clone(), kernels, tables, picks: Picks::default(), kept, channel })
    }

    fn space(&self) -> &Stream {
        &self.stream
    }

    fn set_space(&mut self, stream: &Stream) -> Result<()> {
        let (own, other) = (self.stream.gpu().ordinal(), stream.gpu().ordinal());
        if own != other {
            return Err(invalid(format!(
                "the exchange is on GPU {own}, but the stream is on GPU {other}; use one GPU for both"
            )));
        }
        (self.stream, self.kernels.stream) = (stream.clone(), stream.clone());
        Ok(())
    }

    fn check_argument<E: Pod>(&self, name: &str, slice: &GpuSlice<E>) -> Result<()> {
        self.stream.gpu().check(name, slice, align_of::<E>())
    }

    fn check(&self) -> Result<()> {
        self.channel.check()
    }

    fn synchronize(&self) -> Result<()> {
        self.stream.synchronize()
    }

    fn load(&self) -> &GpuSlice<u64> {
        &self.tables.load
    }

    fn reset_load(&mut self) -> Result<()> {
        self.stream.clear(&mut self.tables.load)
    }

    fn route<I: Element + Into<i64>>(
        &mut self,
        _: &Peers,
        routing: &mut Routing<Stream>,
        ids: &GpuSlice<I>,
        weights: &GpuSlice<f32>,
    ) -> Result<()> {
        if !matches!(I::DTYPE, DType::I32 | DType::I64) {
            return Err(invalid(format!(
                "`ids` are {}, but on a GPU must be i32 or i64",
                I::DTYPE
            )));
        }
        let (ids, weights, id_bytes) = (ids.address(), weights.address(), size_of::<I>() as u64);
        self.picks = Picks { earlier: 0, ids, weights, id_bytes };
        self.allocate_routes(routing)
    }

    fn reuse_routing(
        &mut self,
        _: &Peers,
        routing: &mut Routing<Stream>,
        earlier: &Routing<Stream>,
    ) -> Result<()> {
        self.picks = Picks {
            earlier: self.tables.route_tables(&earlier.metadata).routes,
            ..Picks::default()
        };
        self.allocate_routes(routing)
    }

    fn dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &mut Peers,
        routing: &mut Routing<Stream>,
        tokens: &GpuSlice<T>,
        rows: &mut Rows<R, Stream>,
    ) -> Result<()> {
        let call = self.dispatch_step(peers, routing, tokens.address(), R::FP8);
        if peers.plan.mode == Mode::Throughput {
            return self.dispatch_in_rounds(peers, routing, call, rows);
        }
        let call = self.with_rows(&peers.plan, routing, call, rows, peers.plan.max_rows)?;
        if peers.group.size() == 1 {
            // With no chunks to wait for, `ep_route` can lay out the rows at once.
            self.pass_down(call.and(ARRANGES | DELIVERS), self.tables.stages[0], 0)?;
            return self.kernels.pad(&call);
        }
        self.pass_down(call.and(SENDS), self.tables.stages[0], 0)?;
        self.receive_tokens(call)
    }

    fn send_dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing<Stream>,
        tokens: &GpuSlice<T>,
    ) -> Result<()> {
        let call = self.dispatch_step(peers, routing, tokens.address(), R::FP8);
        self.pass_down(call.and(SENDS), self.tables.stages[0], 0)?;
        // The caller may reuse `tokens` at once, so copy them. `kept` has an `f32` for each value,
        // and no token's type is wider.
        let mut kept =
            GpuBuffer::sharing(self.kept.address(), tokens.len(), self.kept.owner.clone());
        self.stream.copy(&mut kept, tokens)
    }

    fn receive_dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing<Stream>,
        rows: &mut Rows<R, Stream>,
    ) -> Result<()> {
        let call = self.dispatch_step(peers, routing, self.kept.address(), R::FP8);
        self.receive_tokens(self.with_rows(
            &peers.plan,
            routing,
            call,
            rows,
            peers.plan.max_rows,
        )?)
    }

    fn combine<T: Float>(
        &mut self,
        peers: &Peers,
        routing: &Routing<Stream>,
        results: &GpuSlice<T>,
        output: &mut GpuSlice<T>,
        weighted: bool,
    ) -> Result<()> {
        let call = self.call(peers, routing).and(COMBINES | if weighted { WEIGHS } else { 0 });
        let call = Step { input: results.address(), output: output.address(), ..call };
        for turn in pipeline(routing.rounds) {
            for (round, &stage) in turn.into_iter().zip(self.tables.stages.iter().rev()) {
                round.map_or(Ok(()), |round| self.pass_up(call, stage, round))?;
            }
        }
        Ok(())
    }

    fn send_combine<T: Float>(
        &mut self,
        peers: &Peers,
        routing: &Routing<Stream>,
        results: &GpuSlice<T>,
    ) -> Result<()> {
        let call = Step { input: results.address(), ..self.call(peers, routing) };
        let [own, others, _] = self.tables.stages;
        self.pass_up(call.and(COMBINES | WEIGHS), others, 0)?;
        self.kernels.gather(&at(call.and(WEIGHS | KEEPS_SUMS), own.positions, 0))
    }

    fn receive_combine<T: Float>(
        &mut self,
        peers: &Peers,
        routing: &Routing<Stream>,
        output: &mut GpuSlice<T>,
    ) -> Result<()> {
        let call = Step { output: output.address(), ..self.call(peers, routing) };
        self.pass_up(call.and(COMBINES | WEIGHS | TAKES_SUMS), self.tables.stages[0], 0)
    }
}

impl GpuBackend {
    /// Allocates the routing tables of a handle, unless it has them from an earlier dispatch.
    fn allocate_routes(&self, routing: &mut Routing<Stream>) -> Result<()> {
        let bytes = self.tables.handle_bytes();
        if routing.metadata.is_none() {
            routing.metadata = Some(self.stream.zeros(bytes)?);
        }
        Ok(())
    }

    /// What all the steps of a call have in common.
    fn call(&self, peers: &Peers, routing: &Routing<Stream>) -> Step {
        Step {
            fixed: self.tables.fixed,
            routing: self.tables.route_tables(&routing.metadata),
            kept: self.kept.address(),
            call: peers.call,
            rounds: routing.rounds as u32,
            tokens: routing.tokens as u32,
            ..Step::default()
        }
    }

    /// What all the steps of a dispatch of the tokens at `input` have in common.
    fn dispatch_step(
        &self,
        peers: &Peers,
        routing: &Routing<Stream>,
        input: u64,
        fp8: bool,
    ) -> Step {
        let format = peers.plan.layout.token_format(fp8);
        Step {
            picks: self.picks,
            input,
            values: format.values,
            scales_at: format.scales_at,
            record: peers.plan.layout.record(format),
            scales: (format.scales() / size_of::<f32>()) as u32,
            tasks: if routing.is_new() { ADDS_LOAD } else { 0 },
            ..self.call(peers, routing)
        }
    }

    /// Makes room for `len` rows, and has the dispatch `call` fill them.
    fn with_rows<R: Pod>(
        &self,
        plan: &ExchangePlan,
        routing: &mut Routing<Stream>,
        call: Step,
        rows: &mut Rows<R, Stream>,
        len: usize,
    ) -> Result<Step> {
        rows.resize(&self.stream, plan, len, plan.layout.token_format(call.scales > 0))?;
        routing.rows = len;
        let rows = step::Rows {
            values: rows.values().address(),
            scales: rows.scales().address(),
            weights: rows.weights().address(),
            offsets: rows.offsets().address(),
            counts: rows.counts().address(),
        };
        Ok(Step { rows, ..call })
    }

    /// The receive half of a low-latency dispatch. The rows are counted from the chunks themselves.
    fn receive_tokens(&self, call: Step) -> Result<()> {
        let Stage { positions, parents, .. } = self.tables.stages[1];
        let others = Step { incoming: parents, ..at(call.and(ARRANGES), positions, 0) };
        self.kernels.wait(&others)?;
        match positions.len() {
            0 => self.kernels.arrange(&others)?,
            _ => self.kernels.route(&others)?,
        }
        self.kernels.scatter(&at(call.and(DELIVERS), Range { start: 0, ..positions }, 0))?;
        self.kernels.pad(&call)
    }

    /// A dispatch in throughput mode. The ranks first exchange their row counts through the host,
    /// so that each token can go straight to its final row, and then the rounds are pipelined.
    fn dispatch_in_rounds<R: Pod>(
        &mut self,
        peers: &mut Peers,
        routing: &mut Routing<Stream>,
        call: Step,
        rows: &mut Rows<R, Stream>,
    ) -> Result<()> {
        self.stream.clear(&mut self.tables.expected)?;
        self.kernels.count(&call)?;
        let mut counts = self.stream.download(&self.tables.expected)?;
        self.channel.check()?;
        routing.rounds = peers.exchange_counts(routing.tokens, &mut counts)?;
        self.stream.write(&mut self.tables.expected, &counts)?;

        let plan = &peers.plan;
        let padded = (1..=plan.local_experts.len()).map(|place| {
            let of_sources = counts[place..].iter().step_by(plan.counts_stride);
            of_sources.map(|&rows| rows as usize).sum::<usize>().next_multiple_of(plan.alignment)
        });
        let call = Step { rounds: routing.rounds as u32, ..call.and(SENDS | DELIVERS) };
        let call = self.with_rows(plan, routing, call, rows, padded.sum())?;
        self.kernels.arrange(&call)?;
        for turn in pipeline(routing.rounds) {
            for (round, stage) in turn.into_iter().zip(self.tables.stages) {
                round.map_or(Ok(()), |round| self.pass_down(call, stage, round))?;
            }
        }
        self.kernels.pad(&call)
    }

    /// Takes a round of tokens from the parents to the children.
    fn pass_down(&self, call: Step, stage: Stage, round: usize) -> Result<()> {
        let Stage { positions, parents: incoming, children: outgoing } = stage;
        let step = Step { incoming, outgoing, ..at(call, positions, round) };
        self.kernels.wait(&step)?;
        self.kernels.route(&step)?;
        self.kernels.scatter(&step)?;
        self.kernels.send(&step)
    }

    /// Takes a round of results from the children to the parents.
    fn pass_up(&self, call: Step, stage: Stage, round: usize) -> Result<()> {
        let Stage { positions, parents: outgoing, children: incoming } = stage;
        let step = Step { incoming, outgoing, ..at(call, positions, round) };
        self.kernels.wait(&step)?;
        self.kernels.gather(&step)?;
        self.kernels.send(&step)
    }
}

/// Tells the peers that nothing more will come. After a failure or a panic it does not, so that
/// they report the real cause.
impl Drop for GpuBackend {
    fn drop(&mut self) {
        if !std::thread::panicking() && self.channel.check().is_ok() {
            let _ = self.kernels.close(&Step { fixed: self.tables.fixed, ..Step::default() });
        }
    }
}

/// The step of `call` for one round of the sources at `positions`.
fn at(call: Step, positions: Range, round: usize) -> Step {
    let (round, chunk) = (round as u32, call.fixed.chunk);
    let own = call.tokens.saturating_sub(round * chunk).min(chunk);
    Step { positions, round, depth: if positions.end == 1 { own } else { chunk }, ..call }
}

/// The length of [`GpuBackend::kept`].
fn kept_len(plan: &ExchangePlan) -> usize {
    if plan.mode == Mode::LowLatency { plan.max_tokens * plan.layout.hidden } else { 0 }
}
