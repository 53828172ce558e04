//! What a channel adds for the peers that its kernels cannot reach: a FIFO in which they describe
//! their puts to the engine, and pinned memory for those peers' signals and bytes.

use std::ptr::NonNull;
use std::time::Duration;

use tenon_collectives::ext::CallKind;
use tenon_engine::{Call, Communicator, Landing, ProxiedMemory, ProxiedWindow, Registration};
use tenon_transport_core::fifo::{self, Fifo, Words};
use tenon_transport_core::{Memory, Result};

use super::Purpose;
use super::routes::{Blocks, Route};
use crate::runtime::Pinned;
use crate::runtime::release::Later;
use crate::{Gpu, GpuBuffer, Stream, invalid};

/// The `len` bytes of `memory` at `offset`, for the engine. It may let go of them under its lock,
/// where a free would wait for kernels that wait for the engine.
fn lend(memory: &Memory, offset: usize, len: usize) -> Result<Memory> {
    let start = NonNull::new(memory.as_ptr().wrapping_add(offset)).unwrap_or(NonNull::dangling());
    let (owner, dma_buf) = (Later::new(memory.clone()), memory.dma_buf());
    let dma_buf =
        dma_buf.map(|(file, at)| file.try_clone_to_owned().map(|file| (file, at + offset as u64)));
    // SAFETY: callers name bytes within `memory`, which the owner keeps, and a dma-buf's offset has
    // moved with the start.
    Ok(unsafe {
        match memory.is_host() {
            true => Memory::from_raw_parts(start, len, owner),
            false => {
                Memory::from_device(start, len, dma_buf.transpose()?, owner).on_gpu(memory.gpu())
            }
        }
    })
}

/// Registers `block` with the cards that the engine puts with.
pub(super) fn register(group: &Communicator, block: &GpuBuffer<u8>) -> Result<Vec<Registration>> {
    // A card's writes reach such a GPU by PCIe, and the signals that the proxy stores by the faster
    // link to the CPU, so a signal could overtake its data. No flush by the driver prevents that.
    if block.gpu().is_coherent() {
        return Err(invalid("the GPU has a coherent link to the CPU"));
    }
    flusher(block.gpu())()?;
    let block = block.for_card();
    group.register(&lend(&block, 0, block.len())?)
}

/// A function that makes what a card has written to `gpu` visible to running kernels.
fn flusher(gpu: &Gpu) -> Box<dyn Fn() -> Result<()> + Send> {
    if gpu.orders_card_writes() {
        return Box::new(|| Ok(()));
    }
    let gpu = gpu.clone();
    Box::new(move || gpu.bind().and_then(|_bound| gpu.driver().flush_card_writes()))
}

/// One channel's proxy.
pub(super) struct Proxy {
    window: ProxiedWindow,
    pub(super) timeout: Duration,
    /// `fifo::State` of `fifo.cuh`.
    pub(super) state: GpuBuffer<u64>,
    /// Laid out like the signals of a block.
    pub(super) signals: Pinned,
    /// The window of the peers that are staged. It is empty if none is.
    pub(super) pinned: Pinned,
    _fifo: Pinned,
}

impl Proxy {
    /// The device memory that it takes.
    pub(super) const BYTES: usize = size_of::<[u64; 16]>();

    /// Starts the proxy, unless no peer needs it. All members call it after the same collective.
    pub(super) fn open(
        group: &Communicator,
        stream: &Stream,
        blocks: &mut Blocks,
        purpose: Purpose,
        timeout: Duration,
    ) -> Result<Option<Self>> {
        let landing = |route: &Route| if let &Route::Proxy(to) = route { Some(to) } else { None };
        let landings: Vec<_> = blocks.routes.iter().map(landing).collect();
        if landings.iter().all(Option::is_none) {
            return Ok(None);
        }
        let (gpu, layout) = (stream.gpu(), blocks.layout);
        let staged =
            if landings.contains(&Some(Landing::Pinned)) { layout.window_bytes() } else { 0 };
        let (fifo, signals) = (Pinned::new(gpu, fifo::BYTES)?, Pinned::new(gpu, layout.slots)?);
        // A card registers whole pages.
        let pinned = Pinned::new(gpu, staged.next_multiple_of(rustix::param::page_size()))?;
        let state = stream.upload(&fifo::kernel_state(fifo.address()))?;

        let whole = |pinned: &Pinned| lend(pinned.memory(), 0, pinned.memory().len());
        let mut registrations = std::mem::take(&mut blocks.registrations);
        // If pinned memory cannot be registered, staging merely costs another copy.
        registrations.extend(group.register(&whole(&pinned)?).unwrap_or_default());
        let memory = ProxiedMemory {
            landings,
            // SAFETY: the memory is new, and only this channel's kernels are told of it.
            fifo: Fifo::new(unsafe { Words::new(whole(&fifo)?) }),
            signals: whole(&signals)?,
            signal_bytes: layout.stride,
            pinned: lend(pinned.memory(), 0, staged)?,
            device: lend(&blocks.own.block.for_card(), layout.window, layout.window_bytes())?,
            registrations,
            flush: flusher(gpu),
        };
        let count = layout.window_bytes() as u64;
        let kind = if purpose == Purpose::Exchange { CallKind::Exchange } else { CallKind::Window };
        let call = Call { count, element_size: 1, dtype: u8::MAX, ..kind.call() };
        let window = ProxiedWindow::open(group, call, memory)?;
        Ok(Some(Self { window, timeout, state, signals, pinned, _fifo: fifo }))
    }

    /// Waits until puts can be made. The members must have passed a barrier since `open`.
    pub(super) fn connect(&self) -> Result<()> {
        self.window.connect(self.timeout)
    }

    /// Waits until the puts of the kernels that have ended have been sent. Fails only if some may
    /// not have been.
    pub(super) fn flush(&self) -> Result<()> {
        if self.window.is_flushed() { Ok(()) } else { self.window.flush(self.timeout) }
    }
}
