//! A conduit over any provider's queues. The host connects them and then only watches.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use bytemuck::{Zeroable, bytes_of, cast_slice};
use tenon_transport_core::net::forks;
use tenon_transport_core::rma::{Accelerator, DeviceSide, Mapped, RmaChannel};
use tenon_transport_core::{Error, ErrorKind, Memory, Result};
use tenon_verbs::sys::*;
use tenon_verbs::{MemoryRegion, Nic, QueuePair};

use super::state::{BATCH, Lane, Notes, SPANS, Span, State};
use super::vendor::refusal;
use super::watch::Watch;
use super::{DEPTH, Format, Place, Provider, Queue, unavailable};
use crate::lanes;
use crate::lanes::Address;

/// The most packets of one request. A full ring then spans a quarter of the 24-bit packet numbers,
/// so that a card can always tell which request a packet belongs to.
const PIECE_PACKETS: u32 = (1 << 22) / DEPTH;
/// The size of one lane's table of spans.
const SPAN_BYTES: usize = SPANS as usize * size_of::<Span>();
const _: () = assert!(DEPTH <= SPANS);

/// The fields are dropped in this order: the card stops, and only then does memory go.
pub(super) struct DirectConduit {
    peers: Vec<Option<Peer>>,
    block: MemoryRegion,
    reach: Reach,
    /// A [`Notes`] for each peer.
    notes: Memory,
    /// Peer by peer.
    lanes: Vec<Lane>,
    format: &'static Format,
    nic: Arc<Nic>,
}

struct Peer {
    pairs: Vec<QueuePair>,
    watches: Vec<Watch>,
    address: Address,
}

/// All that the accelerator has been given.
struct Reach {
    state: Option<Memory>,
    /// The lanes' tables of spans, end to end.
    spans: Option<Memory>,
    /// By the host's address.
    mapped: HashMap<usize, Mapped>,
    /// What has been mapped, which must outlast that.
    owners: Vec<Arc<dyn Send + Sync>>,
    accelerator: Arc<dyn Accelerator>,
    forks: u64,
}

impl Reach {
    /// Where kernels see `place`.
    fn address(&mut self, place: &Place) -> Result<u64> {
        let (start, offset) = match place {
            Place::Host(pages, offset) => (pages.as_ptr(), *offset as u64),
            Place::Register(register) => (register.as_ptr(), 0),
        };
        let entry = match self.mapped.entry(start.addr()) {
            Entry::Occupied(entry) => return Ok(entry.get().address() + offset),
            Entry::Vacant(entry) => entry,
        };
        let mapped = match place {
            Place::Host(pages, _) => {
                self.owners.push(Arc::new(pages.clone()));
                let mapped = self.accelerator.map(pages);
                mapped.map_err(|e| refusal(format!("the GPU cannot map its rings ({e})")))
            }
            // SAFETY: `lane` has put the register's owner among `owners`.
            Place::Register(register) => unsafe { self.accelerator.map_registers(*register) }
                .map_err(|error| refusal(error.to_string())),
        };
        Ok(entry.insert(mapped?).address() + offset)
    }

    /// The part of a lane that does not depend on the other end.
    fn lane(&mut self, queue: &Queue) -> Result<Lane> {
        let &Queue { depth, completion_depth, completion_bytes, spare, .. } = queue;
        let room = depth.min(completion_depth).min(DEPTH).saturating_sub(spare);
        let fits = |depth: u32| depth.is_power_of_two() && depth <= 1 << 16;
        if !fits(depth) || !fits(completion_depth) || room < BATCH {
            let sizes = format!("{depth} requests and {completion_depth} completions");
            return Err(refusal(format!("its library made rings of {sizes}")));
        }
        self.owners.push(queue.registers.clone());
        Ok(Lane {
            requests: self.address(&queue.requests)?,
            completions: self.address(&queue.completions)?,
            doorbell: self.address(&queue.doorbell)?,
            receipt: self.address(&queue.receipt)?,
            doorbell_tag: queue.doorbell_tag,
            receipt_tag: queue.receipt_tag,
            extra: queue.extra.as_ref().map_or(Ok(0), |extra| self.address(extra))?,
            depth,
            completion_depth,
            completion_bytes,
            room,
            ..Lane::zeroed()
        })
    }
}

impl Drop for Reach {
    fn drop(&mut self) {
        if self.forks != forks() {
            // The GPU's driver is the parent's, and the rings are not mapped here.
            let Self { state, spans, mapped, owners, accelerator, .. } = self;
            let (mapped, owners) = (std::mem::take(mapped), std::mem::take(owners));
            std::mem::forget((state.take(), spans.take(), mapped, owners, accelerator.clone()));
        }
    }
}

fn pages(len: usize) -> Result<Memory> {
    Memory::zeroed(len.max(1).next_multiple_of(rustix::param::page_size()))
}

impl DirectConduit {
    /// The most that one holds of the accelerator's memory: its state, and its tables of spans.
    pub(super) fn footprint(reached: &[bool], lanes: usize) -> usize {
        let state = size_of::<State>() + reached.len() * lanes * size_of::<Lane>();
        state + lanes::count(reached, lanes) * SPAN_BYTES + 2 * lanes::UPLOAD_PADDING
    }

    pub(super) fn new(
        provider: &'static dyn Provider,
        nic: &Arc<Nic>,
        block: &Memory,
        reached: &[bool],
        lanes: usize,
        accelerator: Arc<dyn Accelerator>,
    ) -> Result<Self> {
        let (mapped, owners) = Default::default();
        let mut this = Self {
            peers: Vec::new(),
            block: MemoryRegion::strictly_ordered(nic.domain(), block)?,
            reach: Reach { state: None, spans: None, mapped, owners, accelerator, forks: forks() },
            notes: pages(reached.len() * size_of::<Notes>())?,
            lanes: vec![Lane::zeroed(); reached.len() * lanes],
            format: provider.format(),
            nic: nic.clone(),
        };
        let made = this.make_lanes(provider, reached, lanes);
        made.map(|()| this).map_err(|error| unavailable(nic.context(), error))
    }

    fn make_lanes(
        &mut self,
        provider: &'static dyn Provider,
        reached: &[bool],
        lanes: usize,
    ) -> Result<()> {
        let count = lanes::count(reached, lanes);
        let mut queues = provider.queues(&self.nic, count)?.into_iter();
        let bookmarks = pages(self.lanes.len() * size_of::<u64>())?;
        let zeros = pages(count * SPAN_BYTES)?;
        // SAFETY: the pages are initialised, and nothing else refers to them.
        let zeros = unsafe { std::slice::from_raw_parts(zeros.as_ptr(), zeros.len()) };
        let tables = self.reach.spans.insert(self.reach.accelerator.upload(zeros)?);
        let mut spans = tables.as_ptr() as u64;
        for (peer, &reached) in reached.iter().enumerate() {
            if !reached {
                self.peers.push(None);
                continue;
            }
            let notes = Place::Host(self.notes.clone(), peer * size_of::<Notes>());
            let (notes, mut pairs, mut watches) = (self.reach.address(&notes)?, vec![], vec![]);
            for (index, queue) in (peer * lanes..).take(lanes).zip(&mut queues) {
                let mark = index * size_of::<u64>();
                let bookmark = self.reach.address(&Place::Host(bookmarks.clone(), mark))?;
                self.lanes[index] = Lane { notes, bookmark, spans, ..self.reach.lane(&queue)? };
                spans += SPAN_BYTES as u64;
                watches.extend(Watch::new(&queue, &bookmarks, mark));
                pairs.push(queue.pair);
            }
            let numbers = pairs.iter().map(QueuePair::number).collect();
            let address = Address::new(&self.nic, &self.block, numbers)?;
            self.peers.push(Some(Peer { pairs, watches, address }));
        }
        Ok(())
    }

    fn notes(&self) -> &[Notes] {
        // SAFETY: the pages are zeroed and large enough, and kernels too use them only as atomics.
        unsafe { std::slice::from_raw_parts(self.notes.as_ptr().cast(), self.peers.len()) }
    }

    /// Puts the card's `own` status into words.
    #[cold]
    fn failure(&self, peer: usize, lane: u64, own: u32) -> Error {
        let known = self.format.statuses.iter().find(|&&(status, _)| status == own);
        let status = known.map_or(IBV_WC_GENERAL_ERR, |&(_, status)| status);
        let remedy = match status {
            IBV_WC_RETRY_EXC_ERR => "check that the peer is alive and that the link is up",
            _ => "check the kernel's log on both hosts, or set ibgda_mode=\"proxy\"",
        };
        let context = self.nic.context();
        let (card, words) = (context.name(), context.library().describe_status(status));
        let message = format!(
            "{card} reported {words} on lane {lane} ({} status {own:#x}); {remedy}",
            self.format.name
        );
        Error::new(ErrorKind::Transport, message).blaming([peer])
    }
}

// SAFETY: requests bear only the keys of the two blocks, and dropping the queue pairs stops them.
unsafe impl RmaChannel for DirectConduit {
    fn address(&self, peer: usize) -> Vec<u8> {
        self.peers.get(peer).into_iter().flatten().flat_map(|peer| peer.address.encode()).collect()
    }

    fn connect(&mut self, addresses: &[&[u8]]) -> Result<()> {
        let (route, lanes) = (self.nic.route(), self.lanes.len() / self.peers.len().max(1));
        let most = self.nic.context().port(route.port)?.max_message;
        for (rank, peer) in self.peers.iter().enumerate() {
            let Some(Peer { pairs, address, .. }) = peer else { continue };
            let (block, paths) = address.meet(addresses.get(rank).unwrap_or(&&[][..]), route)?;
            for ((pair, path), lane) in pairs.iter().zip(paths).zip(&mut self.lanes[rank * lanes..])
            {
                lanes::connect(pair, &path, address.psn)?;
                (lane.target, lane.target_key) = (block.address, block.key);
                (lane.first_packet, lane.packet_bytes) = (address.psn, 128 << path.mtu);
                lane.piece_bytes =
                    most.clamp(8, (lane.packet_bytes * PIECE_PACKETS) as usize) as u32;
            }
        }
        let state = State {
            kind: self.format.kind,
            source: self.block.address(),
            source_key: self.block.local_key(),
            peers: self.peers.len() as u32,
            lanes: lanes as u32,
            unused: 0,
        };
        let bytes = [bytes_of(&state), cast_slice(&self.lanes)].concat();
        self.reach.state = Some(self.reach.accelerator.upload(&bytes)?);
        Ok(())
    }

    fn abandon(&self, peer: usize) {
        if let Some(notes) = self.notes().get(peer) {
            notes.abandoned.store(1, Release);
        }
    }

    fn check(&self) -> Result<()> {
        if self.reach.forks != forks() {
            // The rings are the parent's, and are not mapped here.
            return Ok(());
        }
        for (rank, (peer, notes)) in self.peers.iter().zip(self.notes()).enumerate() {
            let mut watches = (0..).zip(peer.iter().flat_map(|peer| &peer.watches));
            let seen = watches.find_map(|(lane, watch)| Some((lane, watch.look(self.format)?)));
            // A kernel's note comes first: it may have moved the bookmark past the cause.
            let failure = match notes.failure.load(Acquire) {
                0 => seen,
                noted => Some(((noted >> 32).wrapping_sub(1), noted as u32)),
            };
            if let Some((lane, status)) = failure.filter(|_| notes.abandoned.load(Acquire) == 0) {
                return Err(self.failure(rank, lane, status));
            }
        }
        Ok(())
    }

    fn device_side(&self) -> Option<DeviceSide> {
        let state = self.reach.state.as_ref()?.as_ptr() as u64;
        Some(DeviceSide { state, headers: self.format.headers })
    }
}
