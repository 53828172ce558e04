//! A sequence: the calls that use one set of rings, one after another. This holds what its kernels
//! count in, and keeps enqueued calls in order when they are on different streams.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tenon_transport_core::Result;

use super::parameters::{self, Attempt, Counters, Link, Place, Report};
use super::rings::Rings;
use crate::channel::nanoseconds;
use crate::runtime::stream::StreamKey;
use crate::runtime::{Event, Pinned};
use crate::{Channel, GpuBuffer, Stream};

/// How many times a kernel that the host will launch again polls a peer before it gives up. That
/// takes a few hundred microseconds.
const PATIENCE: u32 = 256;

/// The end of the latest call that was enqueued eagerly, or in a capture.
struct Latest {
    event: Event,
    /// Its stream and its capture, once there has been such a call.
    place: Option<(StreamKey, Option<u64>)>,
}

/// A sequence's [`Report`], in pinned memory.
#[derive(Clone)]
pub(super) struct Reports(Pinned);

impl Reports {
    pub(super) fn address(&self) -> u64 {
        self.0.address()
    }

    pub(super) fn get(&self) -> &Report {
        // SAFETY: the bytes are aligned and initialised, and the host touches them only as atomics.
        unsafe { &*self.0.memory().as_ptr().cast() }
    }
}

pub(super) struct Sequence {
    parameters: parameters::Sequence,
    pub(super) reports: Reports,
    /// For the launches of calls that are run or started.
    pub(super) stream: Stream,
    last_id: u64,
    /// Indexed by whether the call was captured.
    latest: [Latest; 2],
    _memory: (GpuBuffer<Counters>, GpuBuffer<Place>, GpuBuffer<Link>),
}

impl Sequence {
    /// A sequence on the rings number `set` of a channel of `ranks`.
    pub(super) fn new(channel: &Channel, ranks: usize, rings: &Rings, set: usize) -> Result<Self> {
        let gpu = channel.gpu();
        let (stream, workers) = (gpu.stream()?, rings.all_workers());
        let memory = (stream.zeros(1)?, stream.zeros(workers)?, stream.zeros(workers * ranks)?);
        stream.synchronize()?;
        let reports = Reports(Pinned::new(gpu, size_of::<Report>())?);
        let parameters = parameters::Sequence {
            channel: channel.descriptor(),
            counters: memory.0.address(),
            places: memory.1.address(),
            links: memory.2.address(),
            report: reports.address(),
            incoming: (2 * set * rings.incoming_bytes()) as u64,
            outgoing: ((2 * set + 1) * rings.incoming_bytes()) as u64,
            slot_bytes: rings.slot_bytes as u32,
            first_signal: (set * rings.signals()) as u32,
        };
        let latest = || Event::new(gpu).map(|event| Latest { event, place: None });
        let latest = [latest()?, latest()?];
        Ok(Self { parameters, reports, stream, last_id: 0, latest, _memory: memory })
    }

    /// An id for a new call.
    pub(super) fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Completes the attempt of an enqueued call, whose kernel waits until `timeout`.
    pub(super) fn waiting(
        &mut self,
        attempt: Attempt,
        timeout: Duration,
        capture: Option<u64>,
    ) -> Attempt {
        let (sequence, id) = (self.parameters, self.next_id());
        let (timeout_ns, is_captured) = (nanoseconds(timeout), capture.is_some().into());
        Attempt { sequence, id, timeout_ns, is_captured, ..attempt }
    }

    /// Completes an attempt at the call `id`, whose kernel soon gives up. The deadline is the host's.
    pub(super) fn yielding(&self, attempt: Attempt, id: u64) -> Attempt {
        let (sequence, timeout_ns) = (self.parameters, nanoseconds(Duration::MAX));
        Attempt { sequence, id, timeout_ns, patience: PATIENCE, ..attempt }
    }

    /// After an attempt at the call `id` has ended: the channel's rank for which it gave up waiting,
    /// or `None` if the call is complete.
    pub(super) fn awaited_by(&self, id: u64) -> Option<usize> {
        let report = self.reports.get();
        (report.completed.load(Relaxed) != id).then(|| report.awaited.load(Relaxed) as usize)
    }

    /// Whether an attempt has moved any data since this was last asked.
    pub(super) fn has_moved(&self) -> bool {
        self.reports.get().has_moved.swap(0, Relaxed) != 0
    }

    /// Where kernels count the requests that streams have reached, if a graph may have to know.
    pub(super) fn requested(&self) -> Option<u64> {
        let [_, captured] = &self.latest;
        captured.place.map(|_| self.parameters.counters + offset_of!(Counters, requested) as u64)
    }

    /// Whether an enqueued call has ended unfinished.
    pub(super) fn has_lost_a_call(&self) -> bool {
        self.reports.get().lost.load(Relaxed) != 0
    }

    /// Whether the calls that were enqueued eagerly have ended.
    pub(super) fn is_idle(&self) -> Result<bool> {
        let [eager, _] = &self.latest;
        if eager.place.is_some() { eager.event.is_done() } else { Ok(true) }
    }

    /// Has `stream`, which is in the given `capture`, wait for the call before if that was on
    /// another. Nothing orders a capture with what is outside it.
    pub(super) fn follow(&self, stream: &Stream, capture: Option<u64>) -> Result<()> {
        let Latest { event, place } = &self.latest[usize::from(capture.is_some())];
        match *place {
            Some((other, its)) if its == capture && other != stream.key() => event.block(stream),
            _ => Ok(()),
        }
    }

    /// Notes that a call has just been queued on `stream`.
    pub(super) fn note(&mut self, stream: &Stream, capture: Option<u64>) -> Result<()> {
        let latest = &mut self.latest[usize::from(capture.is_some())];
        latest.place = Some((stream.key(), capture));
        latest.event.record(stream)
    }
}
