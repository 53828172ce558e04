//! Windows in device memory, which kernels put into and wait on. `kernels/channel.cuh` is the
//! device's side.
//!
//! A rank's *block* is each writer's signals, the slots for test writes, and then the window. Other
//! ranks write to it through a conduit where their transport has one, and else map it by CUDA IPC.

mod accelerator;
mod lease;
mod periodic;
mod remote;
mod watch;

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use tenon_collectives::Group;
use tenon_collectives::ext::GroupExt;
use tenon_engine::RmaEndpoint;
use tenon_transport_core::rma::DeviceSide;
use tenon_transport_core::{Error, Result};

use self::accelerator::Feeder;
use self::lease::{Claim, Lease};
use self::remote::Remote;
use self::watch::Watch;
use crate::runtime::{compiler, ipc};
use crate::{Gpu, GpuBuffer, GpuSlice, Kernel, KernelSource, Stream, invalid};

/// Signals of different writers, and the window, start this many bytes apart at least.
const LINE: usize = 256;
const CALL: &str = "Channel::new";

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
    lanes: u64,
    outlet: u64,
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
    remote: u64,
}

/// What a rank tells the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    handle: ipc::Handle,
    /// Where its block starts in the buffer of `handle`.
    start: u64,
    claim: lease::Name,
    ordinal: u64,
    shape: [u64; 2],
}

/// Where things start in a block, in bytes.
#[derive(Clone, Copy)]
struct Layout {
    /// The words of a signal.
    lanes: usize,
    stride: usize,
    slots: usize,
    window: usize,
    end: usize,
}

impl Layout {
    fn new(ranks: usize, lanes: usize, bytes: usize, signals: usize) -> Result<Self> {
        let (trials, lanes) = (2 * ranks * lanes * remote::SLOT, lanes.max(1));
        let layout = || {
            let stride = signals.checked_mul(8 * lanes)?.checked_next_multiple_of(LINE)?;
            let slots = stride.checked_mul(ranks)?;
            let window = slots.checked_add(trials)?;
            Some(Self { lanes, stride, slots, window, end: window.checked_add(bytes)? })
        };
        layout().ok_or_else(|| invalid("`bytes` and `signals` come to more than memory holds"))
    }
}

/// The most device memory that a channel takes, in bytes.
pub(crate) struct Footprint {
    pub(crate) block: usize,
    /// Its tables, and what its conduit holds.
    pub(crate) rest: usize,
    /// The peers' blocks that it maps.
    pub(crate) mapped: usize,
}

/// A rank's block, and those of its peers that it has mapped.
struct Blocks {
    // In this order: the claim ends only once the mappings are closed.
    mapped: Vec<Option<GpuBuffer<u8>>>,
    _claim: Option<Claim>,
    own: Lease,
    layout: Layout,
}

impl Blocks {
    /// `remote` says which ranks a conduit reaches.
    fn allocate(
        stream: &Stream,
        layout: Layout,
        remote: &[bool],
        shape: [u64; 2],
    ) -> Result<(Self, Card)> {
        let (whole, block) = if remote.contains(&true) {
            accelerator::pages(stream, layout.end)?
        } else {
            let whole = stream.zeros(layout.end)?;
            let block = GpuBuffer::sharing(whole.address(), layout.end, whole.owner.clone());
            (whole, block)
        };
        stream.synchronize()?;
        let is_shared = remote.iter().filter(|&&remote| !remote).count() > 1;
        let claim = is_shared.then(Claim::new).transpose()?;
        let card = Card {
            handle: if is_shared { ipc::export(&whole) } else { ipc::Handle::empty() }?,
            start: block.address() - whole.address(),
            claim: claim.as_ref().map(|claim| claim.name).unwrap_or_default(),
            ordinal: stream.gpu().ordinal() as u64,
            shape,
        };
        let own = Lease { block, claims: Vec::new() };
        Ok((Self { mapped: Vec::new(), _claim: claim, own, layout }, card))
    }

    /// Maps the block of each rank that has a card here.
    fn map(&mut self, cards: &[Option<&Card>]) -> Result<()> {
        let (gpu, len) = (self.own.block.gpu(), self.layout.end);
        let import = |card: &Card| {
            let whole = ipc::import(gpu, &card.handle)?;
            let block = whole.get(card.start as usize..).and_then(|rest| rest.get(..len));
            let block = block.ok_or_else(|| invalid("it has another size"))?;
            Ok(GpuBuffer::sharing(block.address(), len, whole.owner.clone()))
        };
        for (peer, card) in cards.iter().enumerate() {
            self.mapped.push(card.map(import).transpose().map_err(|error: Error| {
                error.during(format!(
                    "mapping the window of rank {peer} (for one on another host, set \
                     transport=\"ibgda\")"
                ))
            })?);
        }
        Ok(())
    }
}

/// A window of device memory on every rank of a group, for kernels that communicate by themselves
/// with the put, put_signal, signal, wait and flush of `channel.cuh`. Two ranks must be on one host,
/// unless their transport lets kernels send, as `ibgda` does.
///
/// A wait on the device ends when the group fails or its timeout passes. A fault on the device
/// fails the group. Dropping the channel waits for the work that is queued on its GPU, and then for
/// the puts that are under way.
pub struct Channel {
    remote: Option<Remote>,
    side: Option<DeviceSide>,
    rank: usize,
    window: GpuBuffer<u8>,
    descriptor: GpuBuffer<Descriptor>,
    _tables: (GpuBuffer<Peer>, GpuBuffer<u64>),
    /// It has the outlet.
    watch: Watch,
    _blocks: Blocks,
}

impl Channel {
    /// Makes a channel with `bytes` of zeros on every rank, and `signals` signals for each writer.
    /// Every member must call it, with the same sizes. Across a network it fails unless the GPU
    /// keeps a card's writes in order, and a test write arrives intact from every peer.
    pub fn new(group: &mut Group, gpu: &Gpu, bytes: usize, signals: usize) -> Result<Self> {
        lease::sweep(gpu);
        let engine = group.communicator().share()?;
        let reject = |error| engine.reject(CALL, error);
        let (rank, ranks) = (group.rank(), group.size());
        let (lanes, remote) = (engine.rma_queues(true), engine.rma_peers(true));
        if remote.contains(&true) {
            remote::require_order(gpu).map_err(reject)?;
        }
        let layout = Layout::new(ranks, lanes, bytes, signals).map_err(reject)?;
        let (stream, shape) = (gpu.stream().map_err(reject)?, [bytes as u64, signals as u64]);
        let (mut blocks, card) =
            Blocks::allocate(&stream, layout, &remote, shape).map_err(reject)?;
        let mut cards = vec![card; ranks];
        group.all_gather(&[card], &mut cards)?;
        let near = |peer: usize| (peer != rank && !remote[peer]).then_some(&cards[peer]);
        let near: Vec<_> = (0..ranks).map(near).collect();
        blocks.own.claims = near.iter().flatten().map(|card| card.claim).collect();
        let shares_context =
            |other: &&Card| other.handle.is_from_this_process() && other.ordinal == card.ordinal;
        if cards.iter().filter(shares_context).count() > 1 {
            // One rank's freeing of memory would wait for the other's kernel, which waits for it.
            return Err(reject(invalid(
                "two ranks are threads on one GPU; give each a GPU or a process",
            )));
        }
        if let Some(other) = cards.iter().position(|other| other.shape != card.shape) {
            let asked =
                |rank: usize| format!("asked for {:?} bytes and signals", cards[rank].shape);
            return Err(engine.mismatch(other, &asked(other), &asked(rank), "make them agree"));
        }
        blocks.map(&near).map_err(reject)?;

        let mut outlet = None;
        if lanes > 0 {
            let (block, feeder) = (blocks.own.block.for_card(), Arc::new(Feeder(stream.clone())));
            let swap = |mine: &[u8], theirs: &mut [u8]| group.all_to_all(mine, theirs);
            outlet = RmaEndpoint::open(&engine, CALL, &block, Some(feeder), swap)?;
        }
        let channel = Self::describe(group, &stream, blocks, outlet, shape).map_err(reject)?;
        group.barrier()?;
        if lanes > 0 {
            if let Some(remote) = &channel.remote {
                remote.try_out(layout.slots, group.timeout()).map_err(reject)?;
            }
            channel.watch.end_trial()?;
            group.barrier()?;
        }
        Ok(channel)
    }

    /// What [`new`](Self::new) would take with these arguments. No other rank takes part.
    pub(crate) fn footprint(group: &Group, bytes: usize, signals: usize) -> Result<Footprint> {
        let (engine, ranks) = (group.communicator(), group.size());
        let lanes = engine.rma_queues(true);
        let end = Layout::new(ranks, lanes, bytes, signals)?.end;
        let block = if lanes > 0 { accelerator::padded(end)? } else { end };
        let tables = size_of::<Descriptor>() + ranks * size_of::<Peer>() + size_of::<u64>();
        let near = engine.rma_peers(true).iter().filter(|&&remote| !remote).count() - 1;
        let rest = tables + engine.rma_bytes(true)?;
        Ok(Footprint { block, rest, mapped: block.saturating_mul(near) })
    }

    /// Tells the device where everything is.
    fn describe(
        group: &Group,
        stream: &Stream,
        blocks: Blocks,
        outlet: Option<RmaEndpoint>,
        [bytes, signals]: [u64; 2],
    ) -> Result<Self> {
        let (rank, gpu, layout, own) =
            (group.rank(), stream.gpu(), blocks.layout, &blocks.own.block);
        let side = outlet.as_ref().map(|outlet| {
            outlet
                .rma_channel()
                .device_side()
                .ok_or_else(|| invalid("kernels cannot feed its conduit"))
        });
        let side = side.transpose()?;
        let allows_stores = group.communicator().settings().gpu_peer_stores();
        let peers = blocks.mapped.iter().enumerate().map(|(peer, block)| {
            match block.as_ref().or((peer == rank).then_some(own)) {
                Some(block) => Peer {
                    window: block.address() + layout.window as u64,
                    signals: block.address() + (rank * layout.stride) as u64,
                    mapped: (peer == rank || allows_stores).into(),
                    remote: 0,
                },
                None => Peer { remote: 1, ..Peer::zeroed() },
            }
        });
        let (peers, broken) = (stream.upload(&peers.collect::<Vec<_>>())?, stream.zeros(1)?);
        let watch = Watch::start(group, gpu, outlet)?;
        let descriptor = stream.upload(&[Descriptor {
            rank: rank as u32,
            ranks: group.size() as u32,
            signals,
            bytes,
            timeout_ns: group.timeout().as_nanos().min(i64::MAX as u128) as u64,
            peers: peers.address(),
            inbox: own.address(),
            stride: layout.stride as u64 / 8,
            lanes: layout.lanes as u64,
            outlet: side.map_or(0, |side| side.state),
            broken: broken.address(),
            status: watch.address(),
        }])?;
        let start = own.address() + layout.window as u64;
        let window = GpuBuffer::sharing(start, bytes as usize, own.owner.clone());
        let _tables = (peers, broken);
        let mut this =
            Self { remote: None, side, rank, window, descriptor, _tables, watch, _blocks: blocks };
        this.remote = side.map(|_| Remote::load(&this, stream)).transpose()?;
        Ok(this)
    }

    /// Like [`Gpu::kernel`], for a kernel that sends on this channel: it is compiled with the code
    /// for the channel's transport and network card. One that lacks that fails the channel.
    pub fn kernel(&self, source: &KernelSource, name: &str) -> Result<Kernel> {
        let headers = self.side.map(|side| side.headers).unwrap_or_default();
        self.window.gpu().kernel(&compiler::with_headers(*source, headers), name)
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
    pub(crate) fn explain_faults(&mut self, explain: impl Fn([u64; 4]) -> Error + Send + 'static) {
        self.watch.explain_faults(Box::new(explain));
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // The watch must outlast the kernels, since it ends their waits.
        self.window.gpu().quiesce();
        if let Some(remote) = &self.remote
            && !std::thread::panicking()
            && self.check().is_ok()
        {
            // The check tells the peers if their data was lost.
            let _ = remote.flush().and_then(|()| self.check());
        }
    }
}

impl std::fmt::Debug for Channel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Channel").field("rank", &self.rank).field("window", &self.window).finish()
    }
}
