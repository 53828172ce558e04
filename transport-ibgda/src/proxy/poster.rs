//! Turns writes into requests on queue pairs, and counts them as they end.
//!
//! A write waits in its lane's backlog, so a lane that is slow holds up no other until the ring is
//! full. Each round posts a lane's backlog as one chain, of which only the last request asks for a
//! completion. Writes to a peer that has failed never end, unless it is abandoned.
//!
//! A card may place the writes of one queue pair in any order, as it does under adaptive routing.
//! So a word stays in the backlog until all that was posted on its lane has completed, and a put
//! until all that was posted to the same bytes has. The writes behind them wait too.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Zeroable;
use tenon_transport_core::{Error, ErrorKind, Memory, Result};
use tenon_verbs::sys::{IBV_WC_SUCCESS, ibv_wc};
use tenon_verbs::{
    Capacity, CompletionChannel, CompletionQueue, MemoryRegion, Nic, Operation, QueuePair,
    RemoteBuffer, SendRequest,
};

use super::SLOTS;
use super::ring::{Source, Write};
use crate::lanes::{self, Address};

/// The most requests under way on one lane. On all lanes together it is [`SLOTS`].
const SENDS: usize = 256;
const WORD: usize = size_of::<u64>();

/// What is left to post of a write that has been checked.
struct Pending {
    ticket: u64,
    is_word: bool,
    start: usize,
    len: usize,
    offset: u64,
}

/// A request that is under way.
struct Posted {
    /// The ticket of the write that ends with it, if one does.
    ticket: Option<u64>,
    /// The bytes of the peer's block that it writes.
    target: Range<u64>,
}

struct Lane {
    queue: QueuePair,
    backlog: VecDeque<Pending>,
    posted: VecDeque<Posted>,
    /// The number of the first of those.
    first: u32,
}

struct Peer {
    /// None are left once it has been abandoned.
    lanes: Vec<Lane>,
    /// This end, as the peer is told of it.
    address: Address,
    block: RemoteBuffer,
    failed: bool,
}

/// Which writes have ended. They end in order only within a lane.
#[derive(Default)]
struct Tally {
    /// All tickets below it have.
    ended: u64,
    /// Whether each of the later ones has.
    later: VecDeque<bool>,
}

impl Tally {
    fn end(&mut self, ticket: u64) {
        self.later[(ticket - self.ended) as usize] = true;
        while self.later.front() == Some(&true) {
            self.later.pop_front();
            self.ended += 1;
        }
    }
}

/// What has been posted, for the log.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Costs {
    pub(super) requests: usize,
    pub(super) signalled: usize,
    pub(super) inlined: usize,
}

pub(super) struct Poster {
    // The queue pairs come first, so that they stop before the memory goes.
    peers: Vec<Option<Peer>>,
    completions: Arc<CompletionQueue>,
    block: MemoryRegion,
    /// A word for each slot of the ring, where its value lies while it is sent.
    words: MemoryRegion,
    nic: Arc<Nic>,
    lanes: usize,
    pub(super) max_message: usize,
    /// The peers and lanes that have a backlog.
    waiting: VecDeque<(usize, usize)>,
    under_way: usize,
    tally: Tally,
    chain: Vec<SendRequest<'static>>,
    /// Each blames its peer, if it has one.
    pub(super) failures: Vec<Error>,
    pub(super) costs: Costs,
}

impl Poster {
    /// The most memory that one holds, with the queues that the card's provider makes for it.
    pub(super) fn footprint(peers: &[bool], lanes: usize) -> usize {
        // Allowances for an entry of a provider's queue. The largest known are mlx5's: 256 bytes for
        // a request, and 128 for a completion in a ring of twice the entries that were asked for.
        const REQUEST: usize = 512;
        const COMPLETION: usize = 256;
        // For doorbells, records, addresses, and rounding each queue up to pages.
        let pages = 8 * rustix::param::page_size();
        // A list that doubles holds its old memory too for a moment, hence the factors of two.
        let lane = SENDS * (REQUEST + 2 * size_of::<Posted>()) + 2 * SLOTS * size_of::<Pending>();
        let shared = SLOTS * (2 * COMPLETION + WORD + 2) + 2 * SENDS * size_of::<SendRequest<'_>>();
        let table = 2 * peers.len() * size_of::<Option<Peer>>();
        lanes::count(peers, lanes) * (lane + pages) + shared + table + pages
    }

    pub(super) fn new(
        nic: &Arc<Nic>,
        block: &Memory,
        peers: &[bool],
        lanes: usize,
    ) -> Result<Self> {
        let domain = nic.domain();
        let block = MemoryRegion::strictly_ordered(domain, block)?;
        let words = MemoryRegion::new(domain, &Memory::zeroed(SLOTS * WORD)?)?;
        // A failure completes every request, and those of an abandoned peer may linger.
        let channel = CompletionChannel::new(domain.context())?;
        let completions = CompletionQueue::new(&channel, 2 * SLOTS)?;
        let lane = |_| {
            let capacity = Capacity { sends: SENDS as u32, receives: 1, inline: WORD as u32 };
            let queue = QueuePair::reliable(domain, &completions, nic.route().port, capacity)?;
            Ok(Lane { queue, backlog: VecDeque::new(), posted: VecDeque::new(), first: 0 })
        };
        let peer = || {
            let lanes = (0..lanes).map(lane).collect::<Result<Vec<_>>>()?;
            let numbers = lanes.iter().map(|lane| lane.queue.number()).collect();
            let address = Address::new(nic, &block, numbers)?;
            Ok(Peer { lanes, address, block: RemoteBuffer::default(), failed: false })
        };
        let peers = peers.iter().map(|reached| reached.then(peer).transpose());
        Ok(Self {
            max_message: nic.port()?.max_message.clamp(WORD, 1 << 30),
            peers: peers.collect::<Result<_>>()?,
            completions,
            block,
            words,
            nic: nic.clone(),
            lanes,
            waiting: VecDeque::new(),
            under_way: 0,
            tally: Tally::default(),
            chain: Vec::new(),
            failures: Vec::new(),
            costs: Costs::default(),
        })
    }

    /// This end's address for each rank. It is empty for one that is no peer.
    pub(super) fn addresses(&self) -> Vec<Vec<u8>> {
        let encode = |peer: &Peer| peer.address.encode();
        self.peers.iter().map(|peer| peer.as_ref().map(encode).unwrap_or_default()).collect()
    }

    pub(super) fn connect(&mut self, addresses: &[&[u8]]) -> Result<()> {
        for (rank, peer) in self.peers.iter_mut().enumerate() {
            let Some(Peer { lanes, address, block, .. }) = peer else { continue };
            let other = addresses.get(rank).copied().unwrap_or_default();
            let paths;
            (*block, paths) =
                address.meet(other, self.nic.route()).map_err(|e| e.during(self.nic.name()))?;
            for (lane, path) in lanes.iter().zip(&paths) {
                lanes::connect(&lane.queue, path, address.psn)?;
            }
        }
        Ok(())
    }

    /// The ticket of the next write.
    pub(super) fn taken(&self) -> u64 {
        self.tally.ended + self.tally.later.len() as u64
    }

    /// The ticket of the first write that has not ended.
    pub(super) fn ended(&self) -> u64 {
        self.tally.ended
    }

    /// Takes the next write, unless it names what is not there.
    pub(super) fn accept(&mut self, write: Write) -> Result<()> {
        let (Write { peer: rank, lane, offset, source }, ticket) = (write, self.taken());
        let size = self.block.memory().len() as u64;
        let fits = |start: u64, len| start.checked_add(len).is_some_and(|end| end <= size);
        let (sound, start, len) = match source {
            Source::Block { start, len } => (fits(start, len), start, len),
            Source::Word(_) => (offset % 8 == 0, ticket % SLOTS as u64 * 8, 8),
        };
        let peer = self.peers.get_mut(rank).and_then(Option::as_mut);
        let Some(peer) = peer.filter(|_| sound && fits(offset, len) && lane < self.lanes) else {
            let lanes = self.lanes;
            return Err(self.refusal(&format!(
                "{write:?} does not fit a conduit of {size} bytes and {lanes} lanes, or its peers"
            )));
        };
        self.tally.later.push_back(false);
        let Some(Lane { backlog, .. }) = peer.lanes.get_mut(lane).filter(|_| len > 0) else {
            self.tally.end(ticket);
            return Ok(());
        };
        let (start, len) = (start as usize, len as usize);
        if let Source::Word(value) = source {
            // SAFETY: the word lies in the region, to which nothing refers. The write that used it
            // last has ended, since the caller takes no more than `SLOTS` beyond those that have.
            unsafe { self.words.memory().as_ptr().add(start).cast::<u64>().write(value) };
        }
        if backlog.is_empty() {
            self.waiting.push_back((rank, lane));
        }
        let is_word = matches!(source, Source::Word(_));
        backlog.push_back(Pending { ticket, is_word, start, len, offset });
        Ok(())
    }

    /// The error for a descriptor that makes no sense.
    #[cold]
    pub(super) fn refusal(&self, cause: &str) -> Error {
        let (name, remedy) = (self.nic.name(), "look for a wrong argument or a stray store");
        let message = format!("{name}: the ibgda proxy refused a write: {cause}; {remedy}");
        Error::new(ErrorKind::InvalidArgument, message)
    }

    /// Posts as much of each backlog as there is room for and as may be under way together.
    pub(super) fn post(&mut self) {
        for _ in 0..self.waiting.len() {
            let Some((rank, lane)) = self.waiting.pop_front() else { break };
            if let Err(error) = self.post_lane(rank, lane) {
                self.fail(rank, error);
            }
        }
    }

    fn post_lane(&mut self, rank: usize, index: usize) -> Result<()> {
        let Some(peer) = self.peers[rank].as_mut().filter(|peer| !peer.failed) else {
            return Ok(());
        };
        let Some(lane) = peer.lanes.get_mut(index) else { return Ok(()) };
        let room = (SENDS - lane.posted.len()).min(SLOTS - self.under_way);
        self.chain.clear();
        while self.chain.len() < room
            && let Some(write) = lane.backlog.front_mut()
        {
            let len = write.len.min(self.max_message);
            let target = write.offset..write.offset + len as u64;
            let must_follow = |earlier: &Posted| {
                write.is_word
                    || (earlier.target.start < target.end && target.start < earlier.target.end)
            };
            if lane.posted.iter().any(must_follow) {
                break;
            }
            let region = if write.is_word { &self.words } else { &self.block };
            let (address, key) = (peer.block.address + write.offset, peer.block.key);
            let number = lane.first.wrapping_add(lane.posted.len() as u32);
            self.chain.push(SendRequest {
                id: ((rank * self.lanes + index) as u64) << 32 | u64::from(number),
                operation: Operation::Write { address, key, immediate: None },
                source: region.segment(write.start..write.start + len),
                signalled: false,
                inline: write.is_word && lane.queue.inline_limit() >= WORD,
            });
            (write.start, write.len) = (write.start + len, write.len - len);
            write.offset += len as u64;
            lane.posted
                .push_back(Posted { ticket: (write.len == 0).then_some(write.ticket), target });
            if write.len == 0 {
                lane.backlog.pop_front();
            }
        }
        if !lane.backlog.is_empty() {
            self.waiting.push_back((rank, index));
        }
        let Some(last) = self.chain.last_mut() else { return Ok(()) };
        last.signalled = true;
        self.under_way += self.chain.len();
        self.costs.requests += self.chain.len();
        self.costs.signalled += 1;
        self.costs.inlined += self.chain.iter().filter(|request| request.inline).count();
        // SAFETY: only words are sent inline, and they are the host's. The card reads any other
        // source through its region, which outlives the queue pair.
        unsafe { lane.queue.post(&self.chain) }
    }

    /// Takes all the completions that there are.
    pub(super) fn reap(&mut self) -> Result<()> {
        let mut room = [ibv_wc::zeroed(); 32];
        while let completions @ [_, ..] = self.completions.poll(&mut room)? {
            completions.iter().for_each(|completion| self.complete(completion));
        }
        Ok(())
    }

    fn complete(&mut self, completion: &ibv_wc) {
        let (place, number) = ((completion.wr_id >> 32) as usize, completion.wr_id as u32);
        let (rank, index) = (place / self.lanes, place % self.lanes);
        let peer = self.peers.get_mut(rank).and_then(Option::as_mut).filter(|peer| !peer.failed);
        let Some(lane) = peer.and_then(|peer| peer.lanes.get_mut(index)) else { return };
        if completion.status != IBV_WC_SUCCESS {
            return self.fail(rank, self.nic.completion_error(completion));
        }
        let count = (number.wrapping_sub(lane.first) as usize + 1).min(lane.posted.len());
        let tickets = lane.posted.drain(..count).filter_map(|request| request.ticket);
        tickets.for_each(|ticket| self.tally.end(ticket));
        lane.first = lane.first.wrapping_add(count as u32);
        self.under_way -= count;
    }

    #[cold]
    fn fail(&mut self, rank: usize, error: Error) {
        self.peers[rank].iter_mut().for_each(|peer| peer.failed = true);
        self.failures.push(error.blaming([rank]));
    }

    /// Destroys the lanes to a peer, and counts its writes as ended.
    pub(super) fn abandon(&mut self, rank: usize) {
        let lanes = self.peers[rank].iter_mut().flat_map(|peer| peer.lanes.drain(..));
        for Lane { queue, backlog, posted, .. } in lanes {
            // The card must stop reading before a flush says that it has.
            drop(queue);
            self.under_way -= posted.len();
            let tickets = posted.iter().filter_map(|request| request.ticket);
            let tickets = tickets.chain(backlog.iter().map(|write| write.ticket));
            tickets.for_each(|ticket| self.tally.end(ticket));
        }
        self.failures.retain(|error| error.ranks() != [rank]);
    }
}
