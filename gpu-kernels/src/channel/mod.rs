//! Windows in device memory, which kernels put into and wait on. `kernels/channel.cuh` is the
//! device's side.
//!
//! Each rank allocates one *block*, which holds each writer's signals, the slots for the self-test,
//! and then the window. A peer whose transport offers RMA to kernels is *remote*, and writes to the
//! block through an RMA channel. Any other peer is *local*, and maps the block by CUDA IPC.

mod accelerator;
mod exported;
mod periodic;
mod remote;
mod watchdog;

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use tenon_collectives::Group;
use tenon_collectives::ext::GroupExt;
use tenon_engine::RmaEndpoint;
use tenon_transport_core::rma::DeviceSide;
use tenon_transport_core::{Error, Result};

use self::accelerator::CudaAccelerator;
use self::exported::{ExportedBlock, ImportGuard};
use self::remote::RmaKernels;
use self::watchdog::Watchdog;
use crate::runtime::{compiler, ipc};
use crate::{Gpu, GpuBuffer, GpuSlice, Kernel, KernelSource, Stream, invalid};

/// Signals of different writers, and the window, start this many bytes apart at least.
const LINE: usize = 256;
const CALL: &str = "Channel::new";

/// `tenon::Channel` of `channel.cuh`, which explains the fields.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Descriptor {
    rank: u32,
    ranks: u32,
    signals: u64,
    bytes: u64,
    timeout_ns: u64,
    peers: u64,
    block: u64,
    stride: u64,
    queues: u64,
    rma_state: u64,
    broken: u64,
    status: u64,
}

/// `tenon::Peer` of `channel.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Peer {
    window: u64,
    signals: u64,
    mapped: u64,
    remote: u64,
}

/// What each rank tells the others when a channel is made.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RankInfo {
    handle: ipc::Handle,
    /// Where its block starts in the buffer of `handle`.
    start: u64,
    guard: exported::GuardName,
    ordinal: u64,
    /// The `bytes` and `signals` that it asked for.
    shape: [u64; 2],
}

/// Where things start in a block, in bytes.
#[derive(Clone, Copy)]
struct Layout {
    /// The words in one signal: one for each queue of the RMA channel, and at least one.
    queues: usize,
    /// The distance between two writers' signals.
    stride: usize,
    /// The slots of the self-test.
    slots: usize,
    window: usize,
    end: usize,
}

impl Layout {
    fn new(ranks: usize, queues: usize, bytes: usize, signals: usize) -> Result<Self> {
        let (test_bytes, queues) = (2 * ranks * queues * remote::SLOT, queues.max(1));
        let layout = || {
            let stride = signals.checked_mul(8 * queues)?.checked_next_multiple_of(LINE)?;
            let slots = stride.checked_mul(ranks)?;
            let window = slots.checked_add(test_bytes)?;
            Some(Self { queues, stride, slots, window, end: window.checked_add(bytes)? })
        };
        layout().ok_or_else(|| invalid("`bytes` and `signals` come to more than memory holds"))
    }
}

/// The most device memory that a channel takes, in bytes.
pub(crate) struct Footprint {
    pub(crate) block: usize,
    /// The channel's tables, and the device memory of its RMA channel.
    pub(crate) rest: usize,
    /// The peers' blocks that it maps.
    pub(crate) mapped: usize,
}

/// A rank's block, and those of its peers that it has mapped.
struct Blocks {
    // Fields are dropped in order, and the guard must outlive the mappings.
    mapped: Vec<Option<GpuBuffer<u8>>>,
    _guard: Option<ImportGuard>,
    own: ExportedBlock,
    layout: Layout,
}

impl Blocks {
    /// Allocates and zeroes this rank's block. `remote` says which ranks the RMA channel reaches.
    fn allocate(
        stream: &Stream,
        layout: Layout,
        remote: &[bool],
        shape: [u64; 2],
    ) -> Result<(Self, RankInfo)> {
        let (whole, block) = if remote.contains(&true) {
            accelerator::pages(stream, layout.end)?
        } else {
            let mut whole = GpuBuffer::exportable(stream.gpu(), layout.end)?;
            stream.clear(&mut whole)?;
            let block = GpuBuffer::sharing(whole.address(), layout.end, whole.owner.clone());
            (whole, block)
        };
        stream.synchronize()?;
        let is_shared = remote.iter().filter(|&&remote| !remote).count() > 1;
        let guard = is_shared.then(ImportGuard::new).transpose()?;
        let info = RankInfo {
            handle: if is_shared { ipc::export(&whole) } else { ipc::Handle::empty() }?,
            start: block.address() - whole.address(),
            guard: guard.as_ref().map(|guard| guard.name).unwrap_or_default(),
            ordinal: stream.gpu().ordinal() as u64,
            shape,
        };
        let own = ExportedBlock { block, guards: Vec::new() };
        Ok((Self { mapped: Vec::new(), _guard: guard, own, layout }, info))
    }

    /// Maps the block of each rank whose entry in `infos` is not `None`.
    fn map(&mut self, infos: &[Option<&RankInfo>]) -> Result<()> {
        let (gpu, len) = (self.own.block.gpu(), self.layout.end);
        let import = |info: &RankInfo| {
            let whole = ipc::import(gpu, &info.handle)?;
            let block = whole.get(info.start as usize..).and_then(|rest| rest.get(..len));
            let block = block.ok_or_else(|| invalid("it has another size"))?;
            Ok(GpuBuffer::sharing(block.address(), len, whole.owner.clone()))
        };
        for (peer, info) in infos.iter().enumerate() {
            self.mapped.push(info.map(import).transpose().map_err(|error: Error| {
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
    rma_kernels: Option<RmaKernels>,
    side: Option<DeviceSide>,
    rank: usize,
    window: GpuBuffer<u8>,
    descriptor: GpuBuffer<Descriptor>,
    _tables: (GpuBuffer<Peer>, GpuBuffer<u64>),
    /// Owns the RMA endpoint, so it must be dropped before the block that the endpoint has
    /// registered.
    watchdog: Watchdog,
    _blocks: Blocks,
}

impl Channel {
    /// Makes a channel with `bytes` of zeros on every rank, and `signals` signals for each writer.
    /// Every member must call it, with the same sizes.
    ///
    /// # Errors
    /// Any error fails the group.
    ///
    /// - `Mismatch` if the ranks ask for different sizes.
    /// - `InvalidArgument` if the GPU is out of memory, or two ranks are threads that share a GPU.
    /// - `Unavailable` if a peer is across a network, and the GPU does not keep a network card's
    ///   writes in order.
    /// - `Transport` if a peer's window cannot be mapped, or a test write across the network does
    ///   not arrive intact.
    pub fn new(group: &mut Group, gpu: &Gpu, bytes: usize, signals: usize) -> Result<Self> {
        exported::free_retired(gpu);
        let communicator = group.communicator().share()?;
        let reject = |error| communicator.reject(CALL, error);
        let (rank, ranks) = (group.rank(), group.size());
        let (queues, remote) = (communicator.rma_queues(true), communicator.rma_peers(true));
        if remote.contains(&true) {
            remote::require_order(gpu).map_err(reject)?;
        }
        let layout = Layout::new(ranks, queues, bytes, signals).map_err(reject)?;
        let (stream, shape) = (gpu.stream().map_err(reject)?, [bytes as u64, signals as u64]);
        let (mut blocks, info) =
            Blocks::allocate(&stream, layout, &remote, shape).map_err(reject)?;
        let mut infos = vec![info; ranks];
        group.all_gather(&[info], &mut infos)?;
        let local = |peer: usize| (peer != rank && !remote[peer]).then_some(&infos[peer]);
        let local: Vec<_> = (0..ranks).map(local).collect();
        blocks.own.guards = local.iter().flatten().map(|info| info.guard).collect();
        let shares_context = |other: &&RankInfo| {
            other.handle.is_from_this_process() && other.ordinal == info.ordinal
        };
        if infos.iter().filter(shares_context).count() > 1 {
            // One rank's freeing of memory would wait for the other's kernel, which waits for it.
            return Err(reject(invalid(
                "two ranks are threads on one GPU; give each a GPU or a process",
            )));
        }
        if let Some(other) = infos.iter().position(|other| other.shape != info.shape) {
            let asked =
                |rank: usize| format!("asked for {:?} bytes and signals", infos[rank].shape);
            return Err(communicator.mismatch(
                other,
                &asked(other),
                &asked(rank),
                "make them agree",
            ));
        }
        blocks.map(&local).map_err(reject)?;

        let mut endpoint = None;
        if queues > 0 {
            let (block, accelerator) =
                (blocks.own.block.for_card(), Arc::new(CudaAccelerator(stream.clone())));
            let swap = |mine: &[u8], theirs: &mut [u8]| group.all_to_all(mine, theirs);
            endpoint = RmaEndpoint::open(&communicator, CALL, &block, Some(accelerator), swap)?;
        }
        let channel = Self::assemble(group, &stream, blocks, endpoint, shape).map_err(reject)?;
        group.barrier()?;
        if queues > 0 {
            if let Some(kernels) = &channel.rma_kernels {
                kernels.self_test(layout.slots, group.timeout()).map_err(reject)?;
            }
            channel.watchdog.end_self_test()?;
            group.barrier()?;
        }
        Ok(channel)
    }

    /// What [`new`](Self::new) would take with these arguments. No other rank takes part.
    pub(crate) fn footprint(group: &Group, bytes: usize, signals: usize) -> Result<Footprint> {
        let (communicator, ranks) = (group.communicator(), group.size());
        let queues = communicator.rma_queues(true);
        let end = Layout::new(ranks, queues, bytes, signals)?.end;
        let block = if queues > 0 { accelerator::padded(end)? } else { end };
        let tables = size_of::<Descriptor>() + ranks * size_of::<Peer>() + size_of::<u64>();
        let local = communicator.rma_peers(true).iter().filter(|&&remote| !remote).count() - 1;
        let rest = tables + communicator.rma_bytes(true)?;
        Ok(Footprint { block, rest, mapped: block.saturating_mul(local) })
    }

    /// Starts the watchdog, and uploads the descriptor that tells kernels where everything is.
    fn assemble(
        group: &Group,
        stream: &Stream,
        blocks: Blocks,
        endpoint: Option<RmaEndpoint>,
        [bytes, signals]: [u64; 2],
    ) -> Result<Self> {
        let (rank, gpu, layout, own) =
            (group.rank(), stream.gpu(), blocks.layout, &blocks.own.block);
        let side = endpoint.as_ref().map(|endpoint| {
            endpoint.rma_channel().device_side().ok_or_else(|| {
                invalid("the transport gives kernels no way to post to its RMA channel")
            })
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
        let watchdog = Watchdog::start(group, gpu, endpoint)?;
        let descriptor = stream.upload(&[Descriptor {
            rank: rank as u32,
            ranks: group.size() as u32,
            signals,
            bytes,
            timeout_ns: group.timeout().as_nanos().min(i64::MAX as u128) as u64,
            peers: peers.address(),
            block: own.address(),
            stride: layout.stride as u64 / 8,
            queues: layout.queues as u64,
            rma_state: side.map_or(0, |side| side.state),
            broken: broken.address(),
            status: watchdog.address(),
        }])?;
        let start = own.address() + layout.window as u64;
        let window = GpuBuffer::sharing(start, bytes as usize, own.owner.clone());
        let _tables = (peers, broken);
        let mut this = Self {
            rma_kernels: None,
            side,
            rank,
            window,
            descriptor,
            _tables,
            watchdog,
            _blocks: blocks,
        };
        this.rma_kernels = side.map(|_| RmaKernels::load(&this, stream)).transpose()?;
        Ok(this)
    }

    /// Like [`Gpu::kernel`], for a kernel that sends on this channel: it is compiled with the code
    /// for the channel's transport and network card. A kernel without that code fails the channel
    /// when it sends across the network.
    ///
    /// # Errors
    /// As for [`Gpu::kernel`].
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

    /// Checks whether the channel has failed. It does not wait, so synchronise the stream first to
    /// learn whether a kernel's results are good.
    ///
    /// # Errors
    /// The first cause of the group's failure, which may be a fault of a kernel on any rank.
    pub fn check(&self) -> Result<()> {
        self.watchdog.check()
    }

    /// The code and the details that a kernel of this rank passed to `fail`, if one did.
    pub fn fault(&self) -> Option<[u64; 4]> {
        self.watchdog.fault()
    }

    /// Sets the function that turns a fault with a code from 256 up into the error that all ranks
    /// get.
    pub(crate) fn explain_faults(&mut self, explain: impl Fn([u64; 4]) -> Error + Send + 'static) {
        self.watchdog.explain_faults(Box::new(explain));
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // Wait for the kernels while the watchdog still runs, since it is what ends their waits if
        // a peer dies.
        self.window.gpu().quiesce();
        if let Some(kernels) = &self.rma_kernels
            && !std::thread::panicking()
            && self.check().is_ok()
        {
            // If the flush finds that a write was lost, the check fails the group, which tells the
            // peers.
            let _ = kernels.flush().and_then(|()| self.check());
        }
    }
}

impl std::fmt::Debug for Channel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Channel").field("rank", &self.rank).field("window", &self.window).finish()
    }
}
