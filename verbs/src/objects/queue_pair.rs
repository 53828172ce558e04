//! Queue pairs, and the requests that are posted to them.

use std::any::Any;
use std::ffi::{c_int, c_uint};
use std::io;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;
use tenon_transport_core::{Error, ErrorKind, Result};

use super::{AddressHandle, CompletionQueue, Handle, Path, ProtectionDomain, Segment, check};
use crate::sys::*;

/// A packet is sent again after 4.096 µs × 2¹⁷, about half a second.
const ACK_TIMEOUT: u8 = 17;
/// The most that is finite everywhere: 7 can mean for ever.
const RETRIES: u8 = 6;
/// 0.64 ms, for which a sender holds back when no receive is posted.
const RNR_TIMER: u8 = 12;
/// What an entry of a work queue takes, roughly.
const ENTRY_BYTES: usize = 256;

/// How much a queue pair holds.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// Requests posted and not yet known, by a completion, to have ended.
    pub sends: u32,
    /// Receives posted.
    pub receives: u32,
    /// The bytes that a request may carry in itself. A card that has less room gives less.
    pub inline: u32,
}

impl Capacity {
    pub(super) fn raw(self) -> ibv_qp_cap {
        ibv_qp_cap {
            max_send_wr: self.sends,
            max_recv_wr: self.receives,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: self.inline,
        }
    }
}

/// What a [`SendRequest`] does.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub enum Operation<'a> {
    /// Fills the peer's next receive.
    #[default]
    Send,
    /// Writes to the peer's memory. With an immediate, it also completes the peer's next receive.
    Write { address: u64, key: u32, immediate: Option<u32> },
    /// Fills the next receive of a datagram queue pair, or is lost.
    Datagram { to: &'a AddressHandle, qpn: u32, qkey: u32 },
}

/// An entry for the send queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendRequest<'a> {
    /// Comes back in the completion.
    pub id: u64,
    /// What to do.
    pub operation: Operation<'a>,
    /// The bytes to do it with.
    pub source: Segment,
    /// Whether success makes a completion. Failure always does.
    pub signalled: bool,
    /// Whether the CPU copies the bytes into the request, which saves the card a read.
    pub inline: bool,
}

/// An entry for the receive queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReceiveRequest {
    /// Comes back in the completion.
    pub id: u64,
    /// Where a send lands. A write needs no room.
    pub target: Segment,
}

/// `ibv_modify_qp`, or a vendor's call in its place.
pub type Modify = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;

/// A send queue and a receive queue. Dropping it stops all their work at once.
#[derive(Debug)]
pub struct QueuePair {
    handle: Handle<ibv_qp>,
    modify: Modify,
    post_send: Post<ibv_send_wr>,
    post_recv: Post<ibv_recv_wr>,
    inline: usize,
    domain: Arc<ProtectionDomain>,
    /// Its completion queue, and whatever else the card uses on its behalf.
    parts: Arc<dyn Any + Send + Sync>,
}

impl QueuePair {
    /// The most entries that are handed to the card at once.
    pub const CHAIN: usize = 16;

    /// Makes a reliable queue pair, which takes receives at once and requests once connected.
    pub fn reliable(
        domain: &Arc<ProtectionDomain>,
        completions: &Arc<CompletionQueue>,
        port: u8,
        capacity: Capacity,
    ) -> Result<Self> {
        Self::new(domain, completions, IBV_QPT_RC, capacity)?.prepare(port)
    }

    /// Takes over a reliable queue pair whose rings the caller drives, and prepares it as
    /// [`reliable`](Self::reliable) does. `parts` is dropped only once it has been destroyed.
    ///
    /// # Safety
    /// It must be new, of `domain`, and one that `modify` takes. `parts` must keep alive all else
    /// that it uses.
    pub unsafe fn adopt(
        domain: &Arc<ProtectionDomain>,
        handle: Handle<ibv_qp>,
        modify: Modify,
        parts: Arc<dyn Any + Send + Sync>,
        port: u8,
    ) -> Result<Self> {
        unsafe extern "C" fn refuse<T>(_: *mut ibv_qp, _: *mut T, _: *mut *mut T) -> c_int {
            libc::EOPNOTSUPP
        }
        let domain = domain.clone();
        Self { handle, modify, post_send: refuse, post_recv: refuse, inline: 0, domain, parts }
            .prepare(port)
    }

    fn prepare(self, port: u8) -> Result<Self> {
        let context = self.domain.context();
        let mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        self.enter(IBV_QPS_INIT, mask, |to| {
            (to.port_num, to.qp_access_flags) = (port, IBV_ACCESS_REMOTE_WRITE);
            to.pkey_index = context.partition(port);
        })
        .map_err(|error| context.error("prepare a queue pair", error))?;
        Ok(self)
    }

    /// Makes a queue pair for datagrams, which is ready at once and takes those that bear `qkey`.
    pub fn datagram(
        domain: &Arc<ProtectionDomain>,
        completions: &Arc<CompletionQueue>,
        port: u8,
        capacity: Capacity,
        qkey: u32,
    ) -> Result<Self> {
        let this = Self::new(domain, completions, IBV_QPT_UD, capacity)?;
        let mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
        let partition = domain.context().partition(port);
        this.enter(IBV_QPS_INIT, mask, |to| {
            (to.port_num, to.qkey, to.pkey_index) = (port, qkey, partition)
        })
        .and_then(|()| this.enter(IBV_QPS_RTR, 0, |_| ()))
        .and_then(|()| this.enter(IBV_QPS_RTS, IBV_QP_SQ_PSN, |_| ()))
        .map_err(|error| domain.context().error("prepare a datagram queue pair", error))?;
        Ok(this)
    }

    fn new(
        domain: &Arc<ProtectionDomain>,
        completions: &Arc<CompletionQueue>,
        kind: c_uint,
        Capacity { sends, receives, mut inline }: Capacity,
    ) -> Result<Self> {
        let (context, symbols) = (domain.context(), domain.context().symbols());
        if !Arc::ptr_eq(context, completions.context()) {
            let message = "a queue pair's domain and completion queue must be of one device";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        // No call tells how much a card can inline, so ask for less until it agrees.
        let handle = loop {
            let mut wanted = ibv_qp_init_attr::zeroed();
            (wanted.send_cq, wanted.recv_cq) = (completions.as_ptr(), completions.as_ptr());
            wanted.qp_type = kind;
            wanted.cap = Capacity { sends, receives, inline }.raw();
            // SAFETY: the domain and the queue are live, and the queue pair is new.
            let handle = unsafe {
                let raw = (symbols.ibv_create_qp)(domain.as_ptr(), &mut wanted);
                Handle::new(raw, symbols.ibv_destroy_qp)
            };
            match handle {
                Ok(handle) => break handle,
                Err(_) if inline > 0 => inline = (inline - 1) / 32 * 32,
                Err(error) => {
                    let bytes = (sends as usize + receives as usize) * ENTRY_BYTES;
                    return Err(context.pinning_error("make a queue pair", bytes, error));
                }
            }
        };
        Ok(Self {
            handle,
            modify: symbols.ibv_modify_qp,
            post_send: context.operation(|ops| ops.post_send)?,
            post_recv: context.operation(|ops| ops.post_recv)?,
            inline: inline as usize,
            domain: domain.clone(),
            parts: completions.clone(),
        })
    }

    /// The C object, for a vendor's own calls.
    pub fn as_ptr(&self) -> *mut ibv_qp {
        self.handle.as_ptr()
    }

    /// Its number, for an [`Endpoint`].
    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is live.
        unsafe { (*self.as_ptr()).qp_num }
    }

    /// The most bytes of an inline request.
    #[inline]
    pub fn inline_limit(&self) -> usize {
        self.inline
    }

    /// Connects a reliable queue pair whose own first packet is `psn`. A request fails within
    /// seconds unless the other side has connected too.
    pub fn connect(&self, path: &Path, psn: u32) -> Result<()> {
        let receiving = IBV_QP_AV
            | IBV_QP_PATH_MTU
            | IBV_QP_DEST_QPN
            | IBV_QP_RQ_PSN
            | IBV_QP_MAX_DEST_RD_ATOMIC
            | IBV_QP_MIN_RNR_TIMER;
        let sending = IBV_QP_SQ_PSN
            | IBV_QP_TIMEOUT
            | IBV_QP_RETRY_CNT
            | IBV_QP_RNR_RETRY
            | IBV_QP_MAX_QP_RD_ATOMIC;
        self.enter(IBV_QPS_RTR, receiving, |to| {
            (to.ah_attr, to.path_mtu) = (path.attributes(), path.mtu);
            (to.dest_qp_num, to.rq_psn) = (path.remote.qpn, path.remote.psn);
            (to.max_dest_rd_atomic, to.min_rnr_timer) = (1, RNR_TIMER);
        })
        .and_then(|()| {
            self.enter(IBV_QPS_RTS, sending, |to| {
                (to.sq_psn, to.max_rd_atomic) = (psn, 1);
                (to.timeout, to.retry_cnt, to.rnr_retry) = (ACK_TIMEOUT, RETRIES, RETRIES);
            })
        })
        .map_err(|error| path.error(self.domain.context(), error))
    }

    fn enter(&self, state: c_uint, mask: c_int, set: impl Fn(&mut ibv_qp_attr)) -> io::Result<()> {
        let mut attributes = ibv_qp_attr { qp_state: state, ..Zeroable::zeroed() };
        set(&mut attributes);
        // SAFETY: the queue pair is live, and the attributes hold no pointer.
        check(unsafe { (self.modify)(self.as_ptr(), &mut attributes, mask | IBV_QP_STATE) })
    }

    /// Posts `requests`, with one doorbell for every [`CHAIN`](Self::CHAIN) of them. The caller
    /// counts the queue's slots, since not every provider reports an overflow.
    ///
    /// # Safety
    /// The source of an inline request must be host memory that can be read now. Any other source
    /// may be read until the request ends, and an address handle must last as long.
    #[inline]
    pub unsafe fn post(&self, requests: &[SendRequest<'_>]) -> Result<()> {
        let fill = |request: &SendRequest<'_>, sg_list, next| {
            let mut entry = ibv_send_wr::zeroed();
            (entry.wr_id, entry.next, entry.sg_list) = (request.id, next, sg_list);
            entry.num_sge = (request.source.len > 0).into();
            entry.send_flags = if request.signalled { IBV_SEND_SIGNALED } else { 0 }
                | if request.inline { IBV_SEND_INLINE } else { 0 };
            entry.opcode = match request.operation {
                Operation::Send => IBV_WR_SEND,
                Operation::Write { address, key, immediate } => {
                    entry.wr.rdma = ibv_send_wr_rdma { remote_addr: address, rkey: key };
                    entry.imm_data = immediate.unwrap_or(0).to_be();
                    immediate.map_or(IBV_WR_RDMA_WRITE, |_| IBV_WR_RDMA_WRITE_WITH_IMM)
                }
                Operation::Datagram { to, qpn, qkey } => {
                    let ah = to.handle.as_ptr();
                    entry.wr.ud = ibv_send_wr_ud { ah, remote_qpn: qpn, remote_qkey: qkey };
                    IBV_WR_SEND
                }
            };
            entry
        };
        // SAFETY: the caller vouches for the sources.
        unsafe { self.chain(self.post_send, requests, |request| request.source, fill) }
    }

    /// Posts `receives`.
    ///
    /// # Safety
    /// No Rust reference may cover a target until its receive has completed.
    pub unsafe fn receive(&self, receives: &[ReceiveRequest]) -> Result<()> {
        let fill = |receive: &ReceiveRequest, sg_list, next| {
            let num_sge = (receive.target.len > 0).into();
            ibv_recv_wr { wr_id: receive.id, next, sg_list, num_sge }
        };
        // SAFETY: the caller vouches for the targets.
        unsafe { self.chain(self.post_recv, receives, |receive| receive.target, fill) }
    }

    /// Links the entries that `fill` makes of `items`, given their segment and their successor.
    ///
    /// # Safety
    /// The card must be free to do what the entries say.
    #[inline]
    unsafe fn chain<Item, Entry>(
        &self,
        post: Post<Entry>,
        items: &[Item],
        segment: impl Fn(&Item) -> Segment,
        fill: impl Fn(&Item, *mut ibv_sge, *mut Entry) -> Entry,
    ) -> Result<()> {
        for items in items.chunks(Self::CHAIN) {
            let mut room = [const { MaybeUninit::<(ibv_sge, Entry)>::uninit() }; Self::CHAIN];
            let mut first = null_mut();
            for (item, slot) in items.iter().zip(&mut room).rev() {
                let (Segment { address, len, key }, slot) = (segment(item), slot.as_mut_ptr());
                let piece = ibv_sge { addr: address, length: len, lkey: key };
                // SAFETY: `slot` points into `room`, which outlives the post.
                unsafe {
                    slot.write((piece, fill(item, &raw mut (*slot).0, first)));
                    first = &raw mut (*slot).1;
                }
            }
            // SAFETY: the queue pair is live, and the provider copies the chain before it returns.
            check(unsafe { post(self.as_ptr(), first, &mut null_mut()) })
                .map_err(|error| self.domain.context().error("post a request", error))?;
        }
        Ok(())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.handle.is_inherited() {
            // Its rings are not mapped here, and something else may be.
            return std::mem::forget(self.parts.clone());
        }
        // This stops the work even if the queue pair then cannot be destroyed.
        let _ = self.enter(IBV_QPS_ERR, 0, |_| ());
        // SAFETY: this is the last use.
        if !unsafe { self.handle.destroy() } {
            self.domain.haunted.store(true, Relaxed);
            std::mem::forget(self.parts.clone());
        }
    }
}
