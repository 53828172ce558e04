//! What the benchmark needs of buffers and clocks, so that one workload runs both on the host and
//! on a GPU.

use std::borrow::Cow;
use std::hint::black_box;
use std::ops::DerefMut;
use std::time::Instant;

use bytemuck::Pod;
use tenon::Result;
use tenon::ep::{Host, Space};
use tenon::gpu::{GpuBuffer, GpuSlice, Stream};
use tenon_gpu_kernels::runtime::Event;

use crate::bench::device::Timer;

/// The host's memory or a GPU's, with the ways to fill and inspect buffers in it.
pub(super) trait Memory: Space + Clone {
    type Buffer<E: Pod>: DerefMut<Target = Self::Slice<E>>;

    /// Moves `elements` into a buffer in this memory.
    fn buffer<E: Pod>(&self, elements: Vec<E>) -> Result<Self::Buffer<E>>;

    /// The elements of `from`, where the host can read them.
    fn read<'a, E: Pod>(&self, from: &'a Self::Slice<E>) -> Result<Cow<'a, [E]>>;

    /// Lets the host change `slice`.
    fn edit<E: Pod>(&self, slice: &mut Self::Slice<E>, edit: impl FnOnce(&mut [E])) -> Result<()>;

    /// Fills `to` from the start of `from`, if that is long enough.
    fn copy_front<E: Pod>(&self, to: &mut Self::Slice<E>, from: &Self::Slice<E>) -> Result<()>;
}

pub(super) trait Clock {
    /// Runs `phase`, and returns its microseconds too.
    fn time<R>(&mut self, phase: impl FnOnce() -> Result<R>) -> Result<(R, f64)>;
}

impl Memory for Host {
    type Buffer<E: Pod> = Vec<E>;

    fn buffer<E: Pod>(&self, elements: Vec<E>) -> Result<Vec<E>> {
        Ok(elements)
    }

    fn read<'a, E: Pod>(&self, from: &'a [E]) -> Result<Cow<'a, [E]>> {
        Ok(from.into())
    }

    fn edit<E: Pod>(&self, slice: &mut [E], edit: impl FnOnce(&mut [E])) -> Result<()> {
        edit(slice);
        Ok(())
    }

    fn copy_front<E: Pod>(&self, to: &mut [E], from: &[E]) -> Result<()> {
        if let Some(front) = from.get(..to.len()) {
            black_box(to).copy_from_slice(front);
        }
        Ok(())
    }
}

impl Clock for Host {
    fn time<R>(&mut self, phase: impl FnOnce() -> Result<R>) -> Result<(R, f64)> {
        let start = Instant::now();
        phase().map(|outcome| (outcome, start.elapsed().as_secs_f64() * 1e6))
    }
}

impl Memory for Stream {
    type Buffer<E: Pod> = GpuBuffer<E>;

    fn buffer<E: Pod>(&self, elements: Vec<E>) -> Result<GpuBuffer<E>> {
        self.upload(&elements)
    }

    fn read<'a, E: Pod>(&self, from: &'a GpuSlice<E>) -> Result<Cow<'a, [E]>> {
        self.download(from).map(Cow::Owned)
    }

    fn edit<E: Pod>(&self, slice: &mut GpuSlice<E>, edit: impl FnOnce(&mut [E])) -> Result<()> {
        let mut elements = self.download(slice)?;
        edit(&mut elements);
        self.write(slice, &elements)
    }

    fn copy_front<E: Pod>(&self, to: &mut GpuSlice<E>, from: &GpuSlice<E>) -> Result<()> {
        from.get(..to.len()).map_or(Ok(()), |front| self.copy(to, front))
    }
}

/// More bytes than any GPU's cache holds.
const FLUSH_BYTES: usize = 256 << 20;

/// Times work on a GPU.
pub(super) struct GpuClock {
    stream: Stream,
    start: Event,
    end: Event,
    /// One is copied to the other before each phase. That flushes the cache, and keeps the GPU busy
    /// while the host queues the phase, as a model's previous layer would.
    flush: [GpuBuffer<u8>; 2],
}

impl GpuClock {
    pub(super) fn new(stream: &Stream, timer: &Timer) -> Result<Self> {
        let flush = [stream.zeros(FLUSH_BYTES)?, stream.zeros(FLUSH_BYTES)?];
        Ok(Self { stream: stream.clone(), start: timer.event()?, end: timer.event()?, flush })
    }
}

impl Clock for GpuClock {
    fn time<R>(&mut self, phase: impl FnOnce() -> Result<R>) -> Result<(R, f64)> {
        let Self { stream, start, end, flush: [to, from] } = self;
        stream.copy(to, from)?;
        start.record(stream)?;
        let outcome = phase()?;
        end.record(stream)?;
        Ok((outcome, end.since(start)?.as_secs_f64() * 1e6))
    }
}
