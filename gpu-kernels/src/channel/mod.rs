//! Windows in device memory, which kernels put into and wait on. `kernels/channel.cuh` is the
//! device's side.
//!
//! Each rank allocates one *block*, which holds each writer's signals, the slots for the self-test,
//! and then the window. `routes` decides how each peer reaches it: by stores, through an RMA channel,
//! or through the `proxy`, which works on any transport.

mod accelerator;
mod exported;
mod layout;
mod periodic;
mod proxy;
mod remote;
mod routes;
mod watchdog;

use std::mem::offset_of;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;
use tenon_collectives::ext::GroupExt;
use tenon_collectives::{DevicePath, Group};
use tenon_engine::{Communicator, Landing, RmaEndpoint};
use tenon_transport_core::rma::DeviceSide;
use tenon_transport_core::{Error, Result};

use self::accelerator::GpuAccelerator;
use self::layout::{BY_PROXY, BY_RMA, BY_STORES, Descriptor, Layout, Peer};
use self::proxy::Proxy;
use self::remote::RmaKernels;
use self::routes::{Blocks, Route};
use self::watchdog::Watchdog;
pub(crate) use self::watchdog::nanoseconds;
use crate::runtime::compiler;
use crate::{Gpu, GpuBuffer, GpuSlice, Kernel, KernelSource, Stream, invalid};

/// What a channel is made for, which its errors speak of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The user's own kernels.
    User,
    /// A group's collectives.
    Collectives,
    /// Dispatch and combine.
    Exchange,
}

impl Purpose {
    /// The name that errors give the making of the channel.
    fn call(self) -> &'static str {
        if self == Self::Exchange { "Exchange::new" } else { "Channel::new" }
    }

    fn windows(self) -> Windows {
        if self == Self::User { Windows::One } else { Windows::PerRoute }
    }
}

/// How many windows a rank may have, if some peers' bytes must be staged in pinned memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Windows {
    /// One. It is then in pinned memory on every rank.
    One,
    /// One for those peers, and one in the GPU's memory for the others. Kernels must find the
    /// right one with `window(channel, peer)`.
    PerRoute,
}

/// The most device memory that a channel takes, in bytes.
pub(crate) struct Footprint {
    pub(crate) block: usize,
    /// The channel's tables, and the device memory of its RMA channel.
    pub(crate) rest: usize,
    /// The peers' blocks that it maps.
    pub(crate) mapped: usize,
}

/// A window on every rank of a group, for kernels that communicate by themselves with the put,
/// put_signal, signal, wait and flush of `channel.cuh`. It works over any transport. The window is
/// in device memory, unless two of the ranks have to stage their bytes through their hosts, as over
/// TCP. Then every rank's is in pinned host memory, which kernels use in the same way.
///
/// A wait on the device ends when the group fails or its timeout passes. A fault on the device
/// fails the group. Dropping the channel waits for the work that is queued on its GPU, and then for
/// the puts that are under way.
pub struct Channel {
    rma_kernels: Option<RmaKernels>,
    side: Option<DeviceSide>,
    rank: usize,
    proxy: Option<Proxy>,
    window: GpuBuffer<u8>,
    descriptor: GpuBuffer<Descriptor>,
    _tables: (GpuBuffer<Peer>, GpuBuffer<u64>),
    /// Owns the RMA endpoint, so it must be dropped before the block that the endpoint has
    /// registered.
    watchdog: Watchdog,
    blocks: Blocks,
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
    /// - `Transport` if a kernel's test write across the network does not arrive intact.
    pub fn new(group: &mut Group, gpu: &Gpu, bytes: usize, signals: usize) -> Result<Self> {
        Self::with_purpose(group, gpu, [bytes, signals], Purpose::User)
    }

    /// Like [`new`](Self::new), for any [`Purpose`].
    pub(crate) fn with_purpose(
        group: &mut Group,
        gpu: &Gpu,
        shape: [usize; 2],
        purpose: Purpose,
    ) -> Result<Self> {
        let channel = Self::open(group, gpu, shape, purpose, None)?;
        match channel.require_own_context() {
            Ok(()) => Ok(channel),
            Err(error) => Err(group.communicator().reject(purpose.call(), error)),
        }
    }

    /// Makes a channel whose ranks may be threads on one GPU. If `group` only serves another group,
    /// its `parent`, then the two fail together.
    pub(crate) fn open(
        group: &mut Group,
        gpu: &Gpu,
        shape: [usize; 2],
        purpose: Purpose,
        parent: Option<Communicator>,
    ) -> Result<Self> {
        exported::free_retired(gpu);
        let communicator = group.communicator().share()?;
        let reject = |error| communicator.reject(purpose.call(), error);
        let stream = gpu.stream().map_err(reject)?;
        let mut blocks = Blocks::connect(group, &stream, shape, purpose)?;
        let proxy = Proxy::open(&communicator, &stream, &mut blocks, purpose, group.timeout())
            .map_err(reject)?;
        let mut endpoint = None;
        if blocks.has_rma {
            let (block, accelerator) =
                (blocks.own.block.for_card(), Arc::new(GpuAccelerator(stream.clone())));
            let swap = |mine: &[u8], theirs: &mut [u8]| group.all_to_all(mine, theirs);
            endpoint =
                RmaEndpoint::open(&communicator, purpose.call(), &block, Some(accelerator), swap)?;
        }
        let side = endpoint.as_ref().map(|endpoint| {
            endpoint.rma_channel().device_side().ok_or_else(|| {
                reject(invalid("the transport gives kernels no way to post to its RMA channel"))
            })
        });
        let side = side.transpose()?;
        let watchdog = Watchdog::start(group, gpu, endpoint, purpose, parent).map_err(reject)?;
        let channel = Self::assemble(group, &stream, blocks, (proxy, side), watchdog, shape[1])
            .map_err(reject)?;
        group.barrier()?;
        channel.proxy.as_ref().map_or(Ok(()), Proxy::connect).map_err(reject)?;
        if channel.blocks.has_rma {
            if let Some(kernels) = &channel.rma_kernels {
                kernels.self_test(channel.blocks.layout.slots, group.timeout()).map_err(reject)?;
            }
            channel.watchdog.end_self_test()?;
            group.barrier()?;
        }
        Ok(channel)
    }

    /// What [`new`](Self::new) would take with these arguments. No other rank takes part.
    pub(crate) fn footprint(group: &Group, bytes: usize, signals: usize) -> Result<Footprint> {
        let (communicator, ranks) = (group.communicator(), group.size());
        let end = Layout::new(ranks, communicator.rma_queues(true), bytes, signals)?.end;
        let block = if routes::needs_card(group)? { accelerator::padded(end)? } else { end };
        let block = GpuBuffer::<u8>::exportable_bytes(block);
        let tables = size_of::<Descriptor>() + ranks * size_of::<Peer>() + size_of::<u64>();
        let near = routes::neighbours(group).into_iter().filter(|&near| near).count();
        let rest = tables + Proxy::BYTES + communicator.rma_bytes(true)?;
        Ok(Footprint { block, rest, mapped: block.saturating_mul(near) })
    }

    /// Uploads the descriptor that tells kernels where everything is.
    fn assemble(
        group: &Group,
        stream: &Stream,
        blocks: Blocks,
        (proxy, side): (Option<Proxy>, Option<DeviceSide>),
        watchdog: Watchdog,
        signals: usize,
    ) -> Result<Self> {
        let (rank, layout, own) = (group.rank(), blocks.layout, &blocks.own.block);
        let (bytes, on_device) = (layout.window_bytes(), own.address() + layout.window as u64);
        let window = match proxy.as_ref().filter(|_| blocks.is_all_pinned) {
            Some(Proxy { pinned, .. }) => {
                GpuBuffer::owning(stream.gpu(), pinned.address(), bytes, pinned.clone())
            }
            None => GpuBuffer::sharing(on_device, bytes, own.owner.clone()),
        };
        let allows_stores = group.communicator().settings().gpu_peer_stores();
        let describe = |(peer, &route): (usize, &Route)| {
            let from_peer = (peer * layout.stride) as u64;
            let (own_window, own_signals) = (window.address(), own.address() + from_peer);
            let far = Peer { own_window, own_signals, route: BY_RMA, ..Peer::zeroed() };
            match (route, &proxy, &blocks.mapped[peer]) {
                (Route::Proxy(landing), Some(proxy), _) => Peer {
                    own_window: match landing {
                        Landing::Pinned => proxy.pinned.address(),
                        Landing::Device => on_device,
                    },
                    own_signals: proxy.signals.address() + from_peer,
                    route: BY_PROXY,
                    ..far
                },
                (Route::Stores, _, Some(block)) => Peer {
                    window: block.address() + layout.window as u64,
                    signals: block.address() + (rank * layout.stride) as u64,
                    mapped: allows_stores.into(),
                    route: BY_STORES,
                    ..far
                },
                _ if peer == rank => Peer {
                    window: own_window,
                    signals: own_signals,
                    mapped: 1,
                    route: BY_STORES,
                    ..far
                },
                _ => far,
            }
        };
        let peers: Vec<_> = blocks.routes.iter().enumerate().map(describe).collect();
        let (peers, broken) = (stream.upload(&peers)?, stream.zeros(1)?);
        let descriptor = stream.upload(&[Descriptor {
            rank: rank as u32,
            ranks: group.size() as u32,
            signals: signals as u64,
            bytes: bytes as u64,
            timeout_ns: nanoseconds(group.timeout()),
            peers: peers.address(),
            block: own.address(),
            stride: layout.stride as u64 / 8,
            queues: layout.queues as u64,
            rma_state: side.map_or(0, |side| side.state),
            proxy: proxy.as_ref().map_or(0, |proxy| proxy.state.address()),
            broken: broken.address(),
            status: watchdog.address(),
        }])?;
        let (rma_kernels, _tables) = (None, (peers, broken));
        let mut this =
            Self { rma_kernels, side, rank, proxy, window, descriptor, _tables, watchdog, blocks };
        this.rma_kernels = side.map(|_| RmaKernels::load(&this, stream)).transpose()?;
        Ok(this)
    }

    /// Fails if another rank is a thread on the same GPU. A kernel that waits for such a rank could
    /// wait for ever, since that rank's own calls of the driver may wait for the kernel.
    pub(crate) fn require_own_context(&self) -> Result<()> {
        match self.blocks.shares_context {
            true => Err(invalid("two ranks are threads on one GPU; give each a GPU or a process")),
            false => Ok(()),
        }
    }

    pub(crate) fn gpu(&self) -> &Gpu {
        self.window.gpu()
    }

    /// How bytes travel between this rank and the member `peer`, if that is another.
    pub(crate) fn path(&self, peer: usize) -> Option<DevicePath> {
        self.blocks.routes.get(peer).filter(|_| peer != self.rank).map(|route| route.path())
    }

    /// Changes the timeout of every wait, including those of kernels that are queued or running.
    /// It waits for `side_stream`, which should have no other work.
    pub(crate) fn set_timeout(&mut self, side_stream: &Stream, timeout: Duration) -> Result<()> {
        self.watchdog.set_timeout(timeout);
        self.proxy.iter_mut().for_each(|proxy| proxy.timeout = timeout);
        let address = self.descriptor.address() + offset_of!(Descriptor, timeout_ns) as u64;
        // SAFETY: it is one aligned field of the descriptor, which `self` keeps alive. Kernels only
        // read it, and may see either value.
        let field = unsafe { GpuSlice::from_raw_parts_mut(address, 1) };
        side_stream.write(field, &[nanoseconds(timeout)])
    }

    /// Whether kernels need code of the transport's to send on it.
    pub(crate) fn has_rma(&self) -> bool {
        self.side.is_some()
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
    /// get. One that blames no rank is blamed on this rank's kernel.
    pub(crate) fn explain_faults(&mut self, explain: impl Fn([u64; 4]) -> Error + Send + 'static) {
        self.watchdog.explain_faults(Box::new(explain));
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // Wait for the kernels while the watchdog still runs, since it is what ends their waits if
        // a peer dies.
        self.window.gpu().quiesce();
        if std::thread::panicking() {
            return;
        }
        if let Some(Err(error)) = self.proxy.as_ref().map(Proxy::flush) {
            self.watchdog.lose_puts(error);
        }
        if let Some(kernels) = &self.rma_kernels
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
