//! Allocates a rank's block, and agrees with each peer on how their puts will travel.
//!
//! Two ranks take the first of the [`Route`]s that both can. The log says why one was passed over.

use bytemuck::{Pod, Zeroable};
use tenon_collectives::ext::GroupExt;
use tenon_collectives::{DevicePath, Group};
use tenon_cpu_kernels::Op;
use tenon_engine::{Communicator, Landing, Registration};
use tenon_transport_core::{Error, Result};

use super::exported::{ExportedBlock, GuardName, ImportGuard};
use super::layout::Layout;
use super::{Purpose, Windows, accelerator, proxy};
use crate::runtime::ipc;
use crate::runtime::release::ThreadPeer;
use crate::{GpuBuffer, Stream, invalid};

/// How puts and signals travel between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// Kernels start RDMA writes, on a transport that lets them.
    Rma,
    /// Kernels store to the other's block, which they have mapped by IPC, or to their own.
    Stores,
    /// Kernels describe their puts to the engine.
    Proxy(Landing),
}

impl Route {
    pub(super) fn path(self) -> DevicePath {
        match self {
            Self::Stores => DevicePath::Ipc,
            Self::Rma | Self::Proxy(Landing::Device) => DevicePath::GpuDirect,
            Self::Proxy(Landing::Pinned) => DevicePath::Staged,
        }
    }
}

/// What each rank tells the others of its block.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RankInfo {
    handle: ipc::Handle,
    /// Where its block starts in the buffer of `handle`.
    start: u64,
    guard: GuardName,
    ordinal: u64,
    /// The `bytes` and `signals` that it asked for.
    shape: [u64; 2],
    /// Whether `handle` names the block.
    is_exported: u32,
    /// Whether it could join an RMA channel.
    allows_rma: u32,
}

// What a rank then tells each peer that it has managed to do.
const HAS_MAPPED: u8 = 1;
const HAS_REGISTERED: u8 = 2;

/// A rank's block, and the way to each peer's.
pub(super) struct Blocks {
    // Fields are dropped in order, and the guard must outlive the mappings.
    pub(super) mapped: Vec<Option<GpuBuffer<u8>>>,
    _guard: Option<ImportGuard>,
    /// Of the block with the cards that the engine uses, until the proxy takes them.
    pub(super) registrations: Vec<Registration>,
    pub(super) own: ExportedBlock,
    pub(super) layout: Layout,
    pub(super) routes: Vec<Route>,
    /// Whether any two ranks of the group may be joined by an RMA channel.
    pub(super) has_rma: bool,
    /// Whether the window is in pinned memory for everyone, this rank included.
    pub(super) is_all_pinned: bool,
    /// Whether another rank is a thread of this process, on the same GPU.
    pub(super) shares_context: bool,
    _thread_peer: Option<ThreadPeer>,
}

/// Whether a network card may have to reach this rank's block.
pub(super) fn needs_card(group: &Group) -> Result<bool> {
    let (communicator, near) = (group.communicator(), neighbours(group));
    let is_far = |(puts, near): (bool, bool)| puts && !near;
    Ok(communicator.rma_peers(true).contains(&true)
        || communicator.put_peers()?.into_iter().zip(near).any(is_far))
}

/// For each member, whether it is another rank of this node.
pub(super) fn neighbours(group: &Group) -> Vec<bool> {
    let (topology, members) = (group.communicator().topology(), group.members());
    let me = members[group.rank()];
    members.iter().map(|&peer| peer != me && topology.node(peer) == topology.node(me)).collect()
}

impl Blocks {
    /// Every member calls it. Any error fails the group.
    pub(super) fn connect(
        group: &mut Group,
        stream: &Stream,
        [bytes, signals]: [usize; 2],
        purpose: Purpose,
    ) -> Result<Self> {
        let communicator = group.communicator().share()?;
        let reject = |error| communicator.reject(purpose.call(), error);
        let (rank, ranks, near) = (group.rank(), group.size(), neighbours(group));
        let (queues, has_card) = (communicator.rma_queues(true), needs_card(group)?);
        let layout = Layout::new(ranks, queues, bytes, signals).map_err(reject)?;
        let (mut this, mut info) =
            Self::allocate(stream, layout, has_card, near.contains(&true)).map_err(reject)?;
        info.shape = [bytes as u64, signals as u64];
        info.allows_rma = this.allows_rma(&communicator).into();

        let mut infos = vec![info; ranks];
        group.all_gather(&[info], &mut infos)?;
        this.meet(&communicator, &infos, &near)?;
        this.has_rma = queues > 0 && infos.iter().all(|info| info.allows_rma != 0);
        let by_rma = communicator.rma_peers(true);
        let by_rma = |peer: usize| this.has_rma && by_rma[peer];

        let map = |peer| {
            let mapped = (near[peer] && !by_rma(peer)).then(|| this.map(&infos[peer]))?;
            let member = communicator.members()[peer];
            mapped.map_err(|error| pass_over(&format!("map rank {member}'s"), &error)).ok()
        };
        let mapped: Vec<_> = (0..ranks).map(map).collect();
        let puts = communicator.put_peers()?;
        let wants_puts = |peer: usize| puts[peer] && !by_rma(peer) && mapped[peer].is_none();
        let registrations = (has_card && (0..ranks).any(wants_puts))
            .then(|| proxy::register(&communicator, &this.own.block))
            .and_then(|made| made.map_err(|error| pass_over("register its", &error)).ok());
        let feats = |peer: usize| {
            let has_registered = puts[peer] && registrations.is_some();
            u8::from(mapped[peer].is_some()) * HAS_MAPPED
                + u8::from(has_registered) * HAS_REGISTERED
        };
        let (mine, mut theirs): (Vec<_>, _) = ((0..ranks).map(feats).collect(), vec![0; ranks]);
        group.all_to_all(&mine, &mut theirs)?;

        let route = |peer: usize| match mine[peer] & theirs[peer] {
            _ if by_rma(peer) => Route::Rma,
            both if peer == rank || both & HAS_MAPPED != 0 => Route::Stores,
            HAS_REGISTERED => Route::Proxy(Landing::Device),
            _ => Route::Proxy(Landing::Pinned),
        };
        this.routes = (0..ranks).map(route).collect();
        (this.mapped, this.registrations) = (mapped, registrations.unwrap_or_default());
        if purpose.windows() == Windows::One {
            this.keep_to_one_window(group)?;
        }
        Ok(this)
    }

    /// Allocates and zeroes this rank's block.
    fn allocate(
        stream: &Stream,
        layout: Layout,
        for_card: bool,
        has_neighbours: bool,
    ) -> Result<(Self, RankInfo)> {
        let (whole, block) = if for_card {
            accelerator::pages(stream, layout.end, GpuBuffer::exportable)?
        } else {
            let mut whole = GpuBuffer::exportable(stream.gpu(), layout.end)?;
            stream.clear(&mut whole)?;
            let block = GpuBuffer::sharing(whole.address(), layout.end, whole.owner.clone());
            (whole, block)
        };
        stream.synchronize()?;
        let guard = has_neighbours.then(ImportGuard::new).transpose()?;
        let handle = has_neighbours.then(|| ipc::export(&whole));
        let handle =
            handle.and_then(|made| made.map_err(|error| pass_over("share its", &error)).ok());
        let info = RankInfo {
            handle: handle.map_or_else(ipc::Handle::empty, Ok)?,
            start: block.address() - whole.address(),
            guard: guard.as_ref().map(|guard| guard.name).unwrap_or_default(),
            ordinal: stream.gpu().ordinal() as u64,
            shape: [0; 2],
            is_exported: handle.is_some().into(),
            allows_rma: 0,
        };
        let this = Self {
            mapped: Vec::new(),
            _guard: guard,
            registrations: Vec::new(),
            own: ExportedBlock { block, guards: Vec::new() },
            layout,
            routes: Vec::new(),
            has_rma: false,
            is_all_pinned: false,
            shares_context: false,
            _thread_peer: None,
        };
        Ok((this, info))
    }

    /// Whether this rank's kernels see a card's writes in order, and the card of its RMA channel
    /// accepts its block. A rank that has no peer on such a channel needs no card.
    fn allows_rma(&self, group: &Communicator) -> bool {
        let accepts = || {
            let checked = group.check_rma_block(&self.own.block.for_card());
            // The user chose this transport for its speed, so say that the group is without it.
            let warn = |error: &Error| {
                tracing::warn!("kernels will start no RDMA writes, and may be staged: {error}");
            };
            checked.inspect_err(warn).is_ok()
        };
        self.own.block.gpu().orders_card_writes()
            && (!group.rma_peers(true).contains(&true) || accepts())
    }

    /// Takes note of who the other ranks are, and checks that they asked for the same channel.
    fn meet(&mut self, group: &Communicator, infos: &[RankInfo], near: &[bool]) -> Result<()> {
        let (rank, own) = (group.rank(), &infos[group.rank()]);
        let importers = infos.iter().zip(near).filter(|&(_, &near)| near);
        self.own.guards = importers.map(|(info, _)| info.guard).collect();
        let threads = || infos.iter().filter(|info| info.handle.is_from_this_process());
        self._thread_peer = (threads().count() > 1).then(|| ThreadPeer::new(self.own.block.gpu()));
        self.shares_context = threads().filter(|info| info.ordinal == own.ordinal).count() > 1;
        let Some(other) = infos.iter().position(|info| info.shape != own.shape) else {
            return Ok(());
        };
        let asked = |rank: usize| format!("asked for {:?} bytes and signals", infos[rank].shape);
        let error = group.mismatch(other, &asked(other), &asked(rank), "make them agree");
        group.fail(error.clone());
        group.check().and(Err(error))
    }

    /// Maps the block of another rank of this node.
    fn map(&self, info: &RankInfo) -> Result<GpuBuffer<u8>> {
        if info.is_exported == 0 {
            return Err(invalid("that rank could not share it"));
        }
        let (whole, len) = (ipc::import(self.own.block.gpu(), &info.handle)?, self.layout.end);
        let block = whole.get(info.start as usize..).and_then(|rest| rest.get(..len));
        let block = block.ok_or_else(|| invalid("it has another size"))?;
        Ok(GpuBuffer::sharing(block.address(), len, whole.owner.clone()))
    }

    /// If the bytes of any two ranks land in pinned memory, has everyone's land there.
    fn keep_to_one_window(&mut self, group: &mut Group) -> Result<()> {
        const STAGED: Route = Route::Proxy(Landing::Pinned);
        let mut any = [u8::from(self.routes.contains(&STAGED))];
        group.all_reduce(&mut any, Op::Max)?;
        if any == [1] {
            self.routes.fill(STAGED);
            self.routes[group.rank()] = Route::Stores;
            (self.is_all_pinned, self.has_rma) = (true, false);
            self.registrations.clear();
        }
        Ok(())
    }
}

fn pass_over(what: &str, error: &Error) {
    tracing::info!("this rank cannot {what} GPU memory, so that may be staged: {error}");
}
