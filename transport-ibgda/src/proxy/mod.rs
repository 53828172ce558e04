//! `ibgda_mode="proxy"`: kernels or threads describe their writes in a [`ring`], and a thread of
//! the conduit's own posts them on ordinary queue pairs. It needs nothing of a card but verbs.

mod poster;
mod ring;
#[cfg(test)]
mod tests;
mod worker;

use std::ops::{Deref, Range};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, atomic};
use std::thread::{self, JoinHandle};

use poster::Poster;
use ring::{Source, Write};
use tenon_transport_core::net::forks;
use tenon_transport_core::rma::{
    Accelerator, DeviceSide, Mapped, ProxyFifo, RmaChannel, RmaProvider,
};
use tenon_transport_core::{Error, ErrorKind, Memory, Result};
use tenon_verbs::Nic;
use worker::Shared;

use crate::lanes;

/// The most writes that have been described and have not ended: a power of two.
const SLOTS: usize = 2048;
const HEADERS: &[(&str, &str)] = &[("rma.cuh", include_str!("../../kernels/proxy.cuh"))];
/// The stack of a proxy's thread.
const STACK: usize = 512 << 10;
/// The words of the header's `State`.
const STATE_WORDS: usize = 17;
/// The header's `KIND`.
const KIND: u64 = 1;

/// Makes conduits that have a proxy.
pub(crate) struct Proxies {
    pub(crate) nic: Arc<Nic>,
    pub(crate) lanes: usize,
}

// SAFETY: the block's region holds on to it until the card has let go. Only a write that bears the
// region's key can change it, and only peers are told that key.
unsafe impl RmaProvider for Proxies {
    fn queues(&self) -> usize {
        self.lanes
    }

    fn serves_threads(&self) -> bool {
        true
    }

    fn footprint(&self, peers: &[bool], lanes: usize, for_kernels: bool) -> usize {
        match for_kernels {
            true => 8 * STATE_WORDS + lanes::UPLOAD_PADDING,
            false => ring_bytes() + STACK + Poster::footprint(peers, lanes),
        }
    }

    fn open(
        &self,
        block: &Memory,
        peers: &[bool],
        lanes: usize,
        accelerator: Option<Arc<dyn Accelerator>>,
    ) -> Result<Box<dyn RmaChannel>> {
        lanes::check(lanes, self.lanes)?;
        let poster = Poster::new(&self.nic, block, peers, lanes)?;
        Ok(Box::new(Proxy::new(poster, accelerator.as_deref())?))
    }
}

fn ring_bytes() -> usize {
    (8 * ring::words(SLOTS)).next_multiple_of(rustix::param::page_size())
}

/// The ring's memory: whole pages of the host's, so that kernels can be given them.
struct Words(Memory);

impl Deref for Words {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the memory starts on a page, and this process reaches it in no other way.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / 8) }
    }
}

/// What kernels need to feed a ring.
struct Kernels {
    /// The header's `State`.
    state: Memory,
    _ring: Mapped,
}

impl Kernels {
    fn new(accelerator: &dyn Accelerator, ring: &Memory) -> Result<Self> {
        let ring = accelerator.map(ring)?;
        let slots = ring.address() + 8 * ring::FIRST_SLOT as u64;
        let mut state = [0; STATE_WORDS];
        state[..4].copy_from_slice(&[KIND, slots, ring.address(), SLOTS.ilog2().into()]);
        Ok(Self { state: accelerator.upload(bytemuck::cast_slice(&state))?, _ring: ring })
    }
}

struct Proxy {
    /// Until it connects. The thread then has it, and gives it back as it stops.
    poster: Option<Poster>,
    thread: Option<JoinHandle<Poster>>,
    kernels: Option<Kernels>,
    shared: Arc<Shared>,
    addresses: Vec<Vec<u8>>,
    forks: u64,
}

impl Proxy {
    fn new(poster: Poster, accelerator: Option<&dyn Accelerator>) -> Result<Self> {
        let (ring, addresses) = (Memory::zeroed(ring_bytes())?, poster.addresses());
        Ok(Self {
            poster: Some(poster),
            thread: None,
            kernels: accelerator.map(|accelerator| Kernels::new(accelerator, &ring)).transpose()?,
            shared: Arc::new(Shared::new(Words(ring), addresses.len())),
            addresses,
            forks: forks(),
        })
    }

    fn wake(&self) {
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }

    #[inline]
    fn try_push(&self, peer: usize, lane: usize, offset: usize, source: Source) -> bool {
        let write = Write { peer, lane, offset: offset as u64, source };
        self.shared.ring.try_push(write, || self.wake())
    }

    /// Stops the thread, if there is one.
    fn stop(&mut self) -> Option<Poster> {
        self.shared.stop.store(true, Release);
        self.wake();
        self.thread.take()?.join().ok()
    }
}

// SAFETY: the poster checks each write against both blocks. The drop ends the thread, and destroys
// the queue pairs and then the regions.
unsafe impl RmaChannel for Proxy {
    fn address(&self, peer: usize) -> Vec<u8> {
        self.addresses.get(peer).cloned().unwrap_or_default()
    }

    fn connect(&mut self, addresses: &[&[u8]]) -> Result<()> {
        self.check()?;
        let mut poster = self.poster.take().ok_or_else(|| {
            Error::new(ErrorKind::InvalidArgument, "a conduit connects only once")
        })?;
        poster.connect(addresses)?;
        let (shared, for_kernels) = (self.shared.clone(), self.kernels.is_some());
        let builder = thread::Builder::new().name("tenon-proxy".into()).stack_size(STACK);
        let thread = builder.spawn(move || {
            shared.serve(&mut poster, for_kernels);
            poster
        });
        self.thread = Some(thread.map_err(|e| Error::from(e).during("starting the ibgda proxy"))?);
        Ok(())
    }

    fn abandon(&self, peer: usize) {
        self.shared.abandon(peer);
        self.wake();
    }

    fn check(&self) -> Result<()> {
        if self.forks != forks() {
            let message = "a forked child cannot use its parent's conduit; connect again";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        self.shared.check()
    }

    fn proxy_fifo(&self) -> Option<&dyn ProxyFifo> {
        self.kernels.is_none().then_some(self)
    }

    fn device_side(&self) -> Option<DeviceSide> {
        Some(DeviceSide { state: self.kernels.as_ref()?.state.as_ptr() as u64, headers: HEADERS })
    }
}

impl ProxyFifo for Proxy {
    fn try_put(&self, peer: usize, lane: usize, offset: usize, source: Range<usize>) -> bool {
        let (start, len) = (source.start as u64, source.len() as u64);
        self.try_push(peer, lane, offset, Source::Block { start, len })
    }

    fn try_write(&self, peer: usize, lane: usize, offset: usize, value: u64) -> bool {
        self.try_push(peer, lane, offset, Source::Word(value))
    }

    fn is_flushed(&self) -> bool {
        self.shared.ring.is_flushed()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if self.forks != forks() {
            // The thread, the queues and the accelerator are the parent's.
            std::mem::forget((self.poster.take(), self.thread.take(), self.kernels.take()));
        } else if let Some(poster) = self.stop() {
            tracing::debug!("an ibgda proxy ended {} writes: {:?}", poster.ended(), poster.costs);
        }
    }
}
