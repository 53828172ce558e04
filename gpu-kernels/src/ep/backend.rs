//! The GPU's back end of an exchange. It turns each call, whose arguments have been checked
//! already, into the parameters of kernels, which the schedule of its mode then queues. It also
//! keeps the memory that captured graphs refer to.

use std::sync::Arc;

use bytemuck::Pod;
use tenon_collectives::Group;
use tenon_collectives::ext::GroupExt;
use tenon_cpu_kernels::{DType, Element, Float, Fp8Format};
use tenon_ep::backend::{
    Backend, ExchangePlan, Peers, RingLimits, Routing, RowsExt, Storage, Usage,
};
use tenon_ep::layout::SIGNALS;
use tenon_ep::{Encoding, Mode, Rows};
use tenon_transport_core::{Error, Result};

use super::copies::Copies;
use super::handles::HandleMemory;
use super::kernels::{CommonKernels, LowLatencyKernels, ThroughputKernels};
use super::low_latency::LowLatency;
use super::sizes::{LEAST_SHARED_BYTES, Sizes};
use super::step::{self, COMBINES, IS_NEW, Picks, Step, WEIGHS};
use super::tables::{Tables, Trees};
use super::throughput::Throughput;
use super::{faults, rows};
use crate::channel::Purpose;
use crate::runtime::buffer::Owner;
use crate::runtime::{Background, Event};
use crate::{Channel, GpuSlice, Stream, invalid};

/// Queues each call on a stream.
pub struct GpuBackend {
    stream: Stream,
    /// For work that must run at once even while `stream` is being captured.
    side_stream: Stream,
    /// Makes a new `stream` wait for the one before.
    handover: Event,
    common: CommonKernels,
    kernels: Kernels,
    sizes: Sizes,
    tables: Tables,
    /// Where the picks of the current dispatch come from.
    picks: Picks,
    copies: Copies,
    /// For `dispatch_again`, the address of the number of the dispatch that it repeats, or else
    /// zero.
    repeated: u64,
    /// Whether there has been a dispatch outside a capture.
    is_warm: bool,
    /// The allocations of the [`Rows`] that graphs write to.
    captured_rows: Vec<Arc<Owner>>,
    channel: Channel,
    group: Group,
}

/// The kernels that only the exchange's mode has.
enum Kernels {
    Throughput(ThroughputKernels),
    LowLatency(LowLatencyKernels),
}

enum Schedule<'a> {
    Throughput(Throughput<'a>),
    LowLatency(LowLatency<'a>),
}

impl Backend<Stream> for GpuBackend {
    // Chunks are large, so that moving one takes far longer than launching its kernels.
    const RING_LIMITS: RingLimits =
        RingLimits { chunk_bytes: 8 << 20, window_bytes: 1 << 30, maps_neighbours: false };

    fn footprint(plan: &ExchangePlan, group: &Group) -> Result<Usage> {
        // The GPU is not known, and one with less shared memory needs more device memory.
        let (sizes, trees) = (Sizes::new(plan, LEAST_SHARED_BYTES)?, Trees::new(&plan.paths)?);
        let channel = Channel::footprint(group, sizes.window, SIGNALS)?;
        let copies = Copies::most_bytes(plan).iter().sum();
        Ok(Usage {
            window_bytes: channel.block,
            scratch_bytes: channel.rest + Tables::footprint(plan, &sizes, &trees)?,
            handle_bytes: trees.handle_ends(plan)[4],
            halves_bytes: if plan.mode == Mode::Throughput { copies } else { 0 },
            mapped_bytes: channel.mapped,
        })
    }

    fn open<T: Float>(stream: &Stream, group: Group, peers: &Peers) -> Result<Self> {
        Self::new(stream, group, &peers.plan, T::DTYPE)
    }

    fn space(&self) -> &Stream {
        &self.stream
    }

    fn set_space(&mut self, stream: &Stream) -> Result<()> {
        stream.require_gpu("exchange", self.stream.gpu())?;
        self.handover.hand_over(&self.stream, stream)?;
        self.stream = stream.clone();
        Ok(())
    }

    fn update_timeout(&mut self, peers: &Peers) -> Result<()> {
        self.channel.set_timeout(&self.side_stream, peers.timeout)
    }

    fn admit(&self, plan: &ExchangePlan) -> Result<()> {
        if plan.mode == Mode::Throughput && self.stream.is_capturing()? {
            return Err(not_capturable());
        }
        if self.is_warm {
            Ok(())
        } else {
            self.stream.require_eager("an exchange's first dispatch")
        }
    }

    fn admit_rows<R: Pod>(
        &self,
        plan: &ExchangePlan,
        rows: &Rows<R, Stream>,
        fp8: bool,
    ) -> Result<()> {
        match rows::have_room(rows, &self.stream, plan, plan.layout.token_format(fp8)) {
            true => Ok(()),
            false => self.stream.require_eager("the first dispatch into a `Rows`"),
        }
    }

    fn can_reuse(&self, memory: &HandleMemory) -> bool {
        self.stream.capture_id().is_ok_and(|capture| memory.is_free_for(capture))
    }

    fn check_argument<E: Pod>(&self, name: &str, slice: &GpuSlice<E>) -> Result<()> {
        self.stream.gpu().check(name, slice, align_of::<E>())
    }

    fn check_fp8(&self, format: Fp8Format) -> Result<()> {
        if format == Fp8Format::E4m3 || format == self.stream.preferred_fp8() {
            return Ok(());
        }
        Err(invalid(format!(
            "`rows` are in {format}, which among GPUs only AMD's gfx942 has; dispatch in the variant \
             of FP8 that `fp8_format` gives"
        )))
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
        (self.picks, self.repeated) = (Picks { earlier: 0, ids, weights, id_bytes }, 0);
        self.claim(&mut routing.metadata)
    }

    fn reuse_routing(
        &mut self,
        _: &Peers,
        routing: &mut Routing<Stream>,
        earlier: &Routing<Stream>,
    ) -> Result<()> {
        let tables = self.use_tables(earlier)?;
        self.picks = Picks { earlier: tables.routes, ..Picks::default() };
        self.repeated = tables.dispatch;
        self.claim(&mut routing.metadata)
    }

    fn dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing<Stream>,
        tokens: &GpuSlice<T>,
        rows: &mut Rows<R, Stream>,
    ) -> Result<()> {
        self.dispatch_at(peers, routing, tokens.address(), rows, R::FORMAT)
    }

    fn send_dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing<Stream>,
        tokens: &GpuSlice<T>,
    ) -> Result<()> {
        if let Schedule::LowLatency(schedule) = self.schedule() {
            let call = self.dispatch_call(peers, routing, R::FORMAT)?;
            return schedule.send_dispatch(Step { input: tokens.address(), ..call });
        }
        let (copies, stream) = (&mut self.copies, &self.stream);
        // SAFETY: `route` has just taken them from this call's slices, whose lengths are checked.
        self.picks = unsafe { copies.keep_picks(stream, &peers.plan, self.picks, routing.tokens) }?;
        copies.keep_input(stream, &peers.plan, tokens)
    }

    fn receive_dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing<Stream>,
        rows: &mut Rows<R, Stream>,
    ) -> Result<()> {
        if peers.plan.mode == Mode::Throughput {
            return self.dispatch_at(peers, routing, self.copies.input(), rows, R::FORMAT);
        }
        let call = self.dispatch_call(peers, routing, R::FORMAT)?;
        let rows = self.make_room(&peers.plan, routing, rows, peers.plan.max_rows, R::FP8)?;
        self.low_latency()?.receive_dispatch(Step { rows, ..call })
    }

    fn discard_dispatch(&mut self, peers: &Peers, routing: &Routing<Stream>) -> Result<()> {
        self.low_latency()?.receive_dispatch(self.dispatch_call(peers, routing, None)?)
    }

    fn combine<T: Float>(
        &mut self,
        peers: &Peers,
        routing: &Routing<Stream>,
        results: &GpuSlice<T>,
        output: &mut GpuSlice<T>,
        weighted: bool,
    ) -> Result<()> {
        self.combine_at(peers, routing, [results.address(), output.address()], weighted)
    }

    fn send_combine<T: Float>(
        &mut self,
        peers: &Peers,
        routing: &Arc<Routing<Stream>>,
        results: &GpuSlice<T>,
    ) -> Result<()> {
        let Schedule::LowLatency(schedule) = self.schedule() else {
            return self.copies.keep_input(&self.stream, &peers.plan, results);
        };
        let call = self.combine_call(peers, routing, true)?;
        schedule.send_combine(Step { input: results.address(), ..call })
    }

    fn receive_combine<T: Float>(
        &mut self,
        peers: &Peers,
        routing: &Routing<Stream>,
        output: &mut GpuSlice<T>,
    ) -> Result<()> {
        let Schedule::LowLatency(schedule) = self.schedule() else {
            self.admit(&peers.plan)?;
            return self.combine_at(peers, routing, [self.copies.input(), output.address()], true);
        };
        let call = self.combine_call(peers, routing, true)?;
        schedule.receive_combine(Step { output: output.address(), ..call })
    }
}

impl GpuBackend {
    fn new(stream: &Stream, mut group: Group, plan: &ExchangePlan, dtype: DType) -> Result<Self> {
        let gpu = stream.gpu();
        let sizes = Sizes::new(plan, gpu.shared_memory()? as usize)?;
        let mut channel =
            Channel::with_purpose(&mut group, gpu, [sizes.window, SIGNALS], Purpose::Exchange)?;
        let (communicator, experts) = (group.communicator().share()?, plan.replicas.experts());
        channel.explain_faults(move |fault| faults::explain(&communicator, experts, fault));
        let kernels = match plan.mode {
            Mode::LowLatency => {
                Kernels::LowLatency(LowLatencyKernels::load(&channel, plan, stream, sizes, &group)?)
            }
            _ => Kernels::Throughput(ThroughputKernels::load(&channel, stream, dtype)?),
        };
        Ok(Self {
            stream: stream.clone(),
            side_stream: gpu.stream()?,
            handover: Event::new(gpu)?,
            common: CommonKernels::load(&channel, plan, stream, dtype)?,
            kernels,
            sizes,
            tables: Tables::new(stream, plan, &sizes, dtype, &channel)?,
            picks: Picks::default(),
            copies: Copies::default(),
            repeated: 0,
            is_warm: false,
            captured_rows: Vec::new(),
            channel,
            group,
        })
    }

    /// A whole dispatch of the tokens at the address `input`.
    fn dispatch_at<R: Pod>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing<Stream>,
        input: u64,
        rows: &mut Rows<R, Stream>,
        fp8: Option<Fp8Format>,
    ) -> Result<()> {
        let call = Step { input, ..self.dispatch_call(peers, routing, fp8)? };
        let len = match peers.plan.mode {
            Mode::LowLatency => peers.plan.max_rows,
            _ => self.exchange_counts(peers, routing, call)?,
        };
        let rows = self.make_room(&peers.plan, routing, rows, len, fp8.is_some())?;
        let call = Step { rows, rounds: routing.rounds as u32, ..call };
        match self.schedule() {
            Schedule::Throughput(schedule) => schedule.dispatch(call),
            Schedule::LowLatency(schedule) => schedule.dispatch(call),
        }
    }

    /// A whole combine, from and to these addresses.
    fn combine_at(
        &mut self,
        peers: &Peers,
        routing: &Routing<Stream>,
        [input, output]: [u64; 2],
        weighted: bool,
    ) -> Result<()> {
        peers.compare_calls(&mut self.group)?;
        let call = Step { input, output, ..self.combine_call(peers, routing, weighted)? };
        match self.schedule() {
            Schedule::Throughput(schedule) => schedule.combine(call),
            Schedule::LowLatency(schedule) => schedule.combine(call),
        }
    }

    fn schedule(&self) -> Schedule<'_> {
        let (stream, common, stages) = (&self.stream, &self.common, self.tables.stages);
        match &self.kernels {
            Kernels::Throughput(kernels) => {
                Schedule::Throughput(Throughput { stream, common, kernels, stages })
            }
            Kernels::LowLatency(kernels) => {
                let [own, others, _] = stages;
                Schedule::LowLatency(LowLatency { stream, common, kernels, own, others })
            }
        }
    }

    /// The schedule for a step that may be in a capture.
    fn low_latency(&self) -> Result<LowLatency<'_>> {
        match self.schedule() {
            Schedule::LowLatency(schedule) => Ok(schedule),
            Schedule::Throughput(_) => Err(not_capturable()),
        }
    }

    /// Takes a handle's `memory` for a dispatch, and allocates it unless an earlier one has.
    fn claim(&mut self, memory: &mut HandleMemory) -> Result<()> {
        let (capture, bytes) = (self.stream.capture_id()?, self.tables.handle_bytes());
        if memory.tables.is_none() && capture.is_some() {
            // Each graph keeps its handles' memory, so calls before the capture cannot provide it.
            let _background = Background::enter();
            memory.tables = Some(self.side_stream.zeros(bytes)?);
            self.side_stream.synchronize()?;
        } else if memory.tables.is_none() {
            memory.tables = Some(self.stream.zeros(bytes)?);
        }
        memory.note_dispatch(capture);
        self.is_warm = true;
        Ok(())
    }

    /// The routing tables of a handle, for a call that is about to be queued.
    fn use_tables(&self, routing: &Routing<Stream>) -> Result<step::RouteTables> {
        routing.metadata.note_use(self.stream.capture_id()?);
        Ok(self.tables.route_tables(&routing.metadata))
    }

    /// What all the steps of a call have in common. `dispatch` is the address of the number of the
    /// dispatch whose handle the call was given, if any. Only low-latency mode keeps it there.
    fn call(&self, peers: &Peers, routing: &Routing<Stream>, dispatch: u64) -> Step {
        Step {
            fixed: self.tables.fixed,
            call: peers.call,
            call_count: if peers.plan.mode == Mode::LowLatency { dispatch } else { 0 },
            rounds: routing.rounds as u32,
            tokens: routing.tokens as u32,
            ..Step::default()
        }
    }

    fn dispatch_call(
        &self,
        peers: &Peers,
        routing: &Routing<Stream>,
        fp8: Option<Fp8Format>,
    ) -> Result<Step> {
        let format = peers.plan.layout.token_format(fp8.is_some());
        Ok(Step {
            routing: self.use_tables(routing)?,
            picks: self.picks,
            values: format.values,
            scales_at: format.scales_at,
            record: self.sizes.record(format),
            scales: (format.scales() / size_of::<f32>()) as u32,
            tasks: if routing.is_new() { IS_NEW } else { 0 },
            is_fnuz: (fp8 == Some(Fp8Format::E4m3Fnuz)).into(),
            ..self.call(peers, routing, self.repeated)
        })
    }

    fn combine_call(
        &self,
        peers: &Peers,
        routing: &Routing<Stream>,
        weighted: bool,
    ) -> Result<Step> {
        let (tables, tasks) =
            (self.use_tables(routing)?, COMBINES | if weighted { WEIGHS } else { 0 });
        Ok(Step { routing: tables, tasks, ..self.call(peers, routing, tables.dispatch) })
    }

    /// Starts a dispatch in throughput mode, and returns the number of rows that it will bring. The
    /// ranks exchange their counts through the host, so that each token can go straight to its row.
    fn exchange_counts(
        &mut self,
        peers: &Peers,
        routing: &mut Routing<Stream>,
        call: Step,
    ) -> Result<usize> {
        self.stream.clear(&mut self.tables.expected)?;
        if let Schedule::Throughput(schedule) = self.schedule() {
            schedule.count(call)?;
        }
        let mut counts = self.stream.download(&self.tables.expected)?;
        self.channel.check()?;
        routing.rounds = peers.exchange_counts(&mut self.group, routing.tokens, &mut counts)?;
        self.stream.write(&mut self.tables.expected, &counts)?;

        let plan = &peers.plan;
        let padded = (1..=plan.local_experts.len()).map(|index| {
            let of_sources = counts[index..].iter().step_by(plan.counts_stride);
            of_sources.map(|&rows| rows as usize).sum::<usize>().next_multiple_of(plan.alignment)
        });
        Ok(padded.sum())
    }

    /// Makes room for `len` of `rows`, and returns their addresses.
    fn make_room<R: Pod>(
        &mut self,
        plan: &ExchangePlan,
        routing: &mut Routing<Stream>,
        rows: &mut Rows<R, Stream>,
        len: usize,
        fp8: bool,
    ) -> Result<step::Rows> {
        rows.resize(&self.stream, plan, len, plan.layout.token_format(fp8))?;
        routing.rows = len;
        if self.stream.is_capturing()? {
            for owner in rows::owners(rows) {
                if !self.captured_rows.iter().any(|kept| Arc::ptr_eq(kept, owner)) {
                    self.captured_rows.push(owner.clone());
                }
            }
        }
        Ok(step::Rows {
            values: rows.values().address(),
            scales: rows.scales().address(),
            weights: rows.weights().address(),
            offsets: rows.offsets().address(),
            counts: rows.counts().address(),
        })
    }
}

fn not_capturable() -> Error {
    invalid(
        "throughput mode cannot be captured in a CUDA graph, since the host waits for the other \
         ranks; make the exchange in low-latency mode",
    )
}

/// Tells the peers that nothing more will come. After a failure or a panic it does not, so that
/// they report the real cause.
impl Drop for GpuBackend {
    fn drop(&mut self) {
        // The last calls may be in a graph that is being replayed, on any stream.
        self.stream.gpu().quiesce();
        if !std::thread::panicking() && self.channel.check().is_ok() {
            let step = Step { fixed: self.tables.fixed, ..Step::default() };
            let _ = self.common.close(&self.side_stream, &step);
            let _ = self.side_stream.synchronize();
        }
    }
}

impl std::fmt::Debug for GpuBackend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("GpuBackend").field("channel", &self.channel).finish_non_exhaustive()
    }
}
