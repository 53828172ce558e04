//! Windows in device memory, which kernels put into and wait on. `kernels/channel.cuh` is the
//! device's side.
//!
//! A rank's *block* is each writer's signals, and then the window. Every other rank maps it by CUDA
//! IPC.

mod lease;
mod watch;

use bytemuck::{Pod, Zeroable};
use tenon_collectives::Group;
use tenon_transport_core::{Error, Result};

use self::lease::{Claim, Lease};
use self::watch::Watch;
use crate::{Gpu, GpuBuffer, GpuSlice, Stream, invalid, ipc};

/// Signals of different writers, and the window, start this many bytes apart at least.
const LINE: usize = 256;

/// `tenon::Channel` of the header.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Descriptor {
    rank: u32,
    ranks: u32,
    signals: u64,
    bytes: u64,
    timeout_ns: u64,
    peers: u64,
    inbox: u64,
    stride: u64,
    broken: u64,
    status: u64,
}

/// `tenon::Peer` of the header.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Peer {
    window: u64,
    signals: u64,
    mapped: u64,
}

/// What a rank tells the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    handle: ipc::Handle,
    claim: lease::Name,
    ordinal: u64,
    shape: [u64; 2],
}

/// Where things start in a block, in bytes.
#[derive(Clone, Copy)]
struct Layout {
    stride: usize,
    window: usize,
    end: usize,
}

impl Layout {
    fn new(ranks: usize, bytes: usize, signals: usize) -> Option<Self> {
        let stride = signals.checked_mul(8)?.checked_next_multiple_of(LINE)?;
        let window = stride.checked_mul(ranks)?;
        Some(Self { stride, window, end: window.checked_add(bytes)? })
    }
}

/// A window of device memory on every rank of a group, for kernels that communicate by themselves
/// with the put, put_signal, signal, wait and flush of `channel.cuh`. Its ranks must be on one host.
///
/// A wait on the device ends when the group fails or its timeout passes. A fault on the device
/// fails the group. Dropping the channel waits for the work that is queued on its GPU.
pub struct Channel {
    // In this order: closing the mappings waits for the kernels, which the watch must outlast, and
    // only then does the claim end.
    /// Every rank's block, this rank's included.
    _blocks: Vec<GpuBuffer<u8>>,
    _claim: Claim,
    _own: Lease,
    rank: usize,
    window: GpuBuffer<u8>,
    descriptor: GpuBuffer<Descriptor>,
    _tables: (GpuBuffer<Peer>, GpuBuffer<u64>),
    watch: Watch,
}

impl Channel {
    /// Makes a channel with `bytes` of zeros on every rank, and `signals` signals for each writer.
    /// Every member must call it, with the same sizes.
    pub fn new(group: &mut Group, gpu: &Gpu, bytes: usize, signals: usize) -> Result<Self> {
        lease::sweep();
        let engine = group.channel().share()?;
        let reject = |error| engine.reject("Channel::new", error);
        let (rank, ranks) = (group.rank(), group.size());
        let allocate = || {
            let layout = Layout::new(ranks, bytes, signals)
                .ok_or_else(|| invalid("`bytes` and `signals` come to more than memory holds"))?;
            let stream = gpu.stream()?;
            let block = stream.zeros(layout.end)?;
            stream.synchronize()?;
            Ok((layout, ipc::export(&block)?, block, Claim::new()?, stream))
        };
        let (layout, handle, block, claim, stream) = allocate().map_err(reject)?;
        let (shape, ordinal) = ([bytes as u64, signals as u64], gpu.ordinal() as u64);
        let card = Card { handle, claim: claim.name, ordinal, shape };
        let mut cards = vec![card; ranks];
        group.all_gather(&[card], &mut cards)?;
        let own = Lease { block, claims: cards.iter().map(|card| card.claim).collect() };
        let shares_context =
            |other: &&Card| other.handle.is_from_this_process() && other.ordinal == ordinal;
        if cards.iter().filter(shares_context).count() > 1 {
            // One rank's freeing of memory would wait for the other's kernel, which waits for it.
            return Err(reject(invalid(
                "two ranks are threads on one GPU; give each a GPU or a process",
            )));
        }
        if let Some(other) = cards.iter().position(|other| other.shape != card.shape) {
            let asked =
                |rank: usize| format!("asked for {:?} bytes and signals", cards[rank].shape);
            return Err(engine.contrast(other, &asked(other), &asked(rank), "make them agree"));
        }
        let channel = Self::map(group, &stream, (own, claim), layout, &cards).map_err(reject)?;
        group.barrier().map(|()| channel)
    }

    fn map(
        group: &Group,
        stream: &Stream,
        (own, claim): (Lease, Claim),
        layout: Layout,
        cards: &[Card],
    ) -> Result<Self> {
        let rank = group.rank();
        let (gpu, [bytes, signals]) = (stream.gpu(), cards[rank].shape);
        let blocks = cards.iter().enumerate().map(|(peer, card)| {
            let whole = |block: GpuBuffer<u8>| match block.len() == layout.end {
                true => Ok(block),
                false => Err(invalid("it has another size")),
            };
            ipc::import(gpu, &card.handle).and_then(whole).map_err(|error| {
                error.during(format!(
                    "mapping the window of rank {peer}, which must be on this host"
                ))
            })
        });
        let blocks = blocks.collect::<Result<Vec<_>>>()?;
        let peers = blocks.iter().enumerate().map(|(peer, block)| Peer {
            window: block.address() + layout.window as u64,
            signals: block.address() + (rank * layout.stride) as u64,
            mapped: (peer == rank || !gpu.hides_mappings()).into(),
        });
        let (peers, broken) = (stream.upload(&peers.collect::<Vec<_>>())?, stream.zeros(1)?);
        let (watch, start) = (Watch::start(group, gpu)?, own.block.address());
        let descriptor = stream.upload(&[Descriptor {
            rank: rank as u32,
            ranks: cards.len() as u32,
            signals,
            bytes,
            timeout_ns: group.timeout().as_nanos().min(i64::MAX as u128) as u64,
            peers: peers.address(),
            inbox: start,
            stride: layout.stride as u64 / 8,
            broken: broken.address(),
            status: watch.address(),
        }])?;
        let window = GpuBuffer::sharing(
            start + layout.window as u64,
            bytes as usize,
            own.block.owner.clone(),
        );
        Ok(Self {
            _blocks: blocks,
            _claim: claim,
            _own: own,
            rank,
            window,
            descriptor,
            _tables: (peers, broken),
            watch,
        })
    }

    /// The device's address of the `tenon::Channel`, for a kernel's parameters.
    pub fn descriptor(&self) -> u64 {
        self.descriptor.address()
    }

    /// This rank's window.
    pub fn window(&self) -> &GpuSlice<u8> {
        &self.window
    }

    /// This rank's window, to be written.
    pub fn window_mut(&mut self) -> &mut GpuSlice<u8> {
        &mut self.window
    }

    /// Fails if the channel has: by a fault of a kernel on any rank, or with its group. It does not
    /// wait, so synchronise the stream first to learn whether a kernel's results are good.
    pub fn check(&self) -> Result<()> {
        self.watch.check()
    }

    /// The code and the details that a kernel of this rank passed to `fail`, if one did.
    pub fn fault(&self) -> Option<[u64; 4]> {
        self.watch.fault()
    }

    /// Has `explain` put this rank's faults with codes from 256 up into words, for all ranks.
    pub fn explain_faults(&mut self, explain: impl Fn([u64; 4]) -> Error + Send + 'static) {
        self.watch.explain_faults(Box::new(explain));
    }
}

impl std::fmt::Debug for Channel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Channel").field("rank", &self.rank).field("window", &self.window).finish()
    }
}
