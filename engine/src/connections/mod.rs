//! The devices, and this rank's link to each peer. A pair is made when either side first needs it.

mod ending;
pub(crate) mod io;
mod loopback;
mod memory;
mod probe;
mod reader;
mod traffic;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tenon_bootstrap::control::Control;
use tenon_bootstrap::{JobKey, JobSettings, Members, Topology};
use tenon_transport_core::{Device, Error, ErrorKind, Pair, PairId, Result, Sleep};

use self::io::Receiver;
use self::loopback::Loopback;
use self::probe::Probe;
pub use self::traffic::Traffic;
use crate::memory::Regions;
use crate::panics;
use crate::protocol::{Limits, Link, Receivable, UpperLayer};
use crate::wire::{ControlMessage, GroupId};

/// The open device of one transport.
struct Route {
    device: Box<dyn Device>,
    description: String,
    limits: Limits,
    /// Whether bytes can still arrive from a peer whose process has ended.
    sends_after_exit: bool,
    /// What is registered with it; `None` if it cannot put.
    regions: Option<Regions>,
    /// Whether it has made a pair. Others are not polled.
    used: bool,
}

struct Connection {
    link: Link,
    receiver: Receiver,
    /// `None` once it has ended or broken. The link keeps what it had received.
    pair: Option<Box<dyn Pair>>,
    /// What this side published, until the other side's address arrives.
    published: Option<(Vec<u8>, [u8; 16])>,
    /// Whether it is in `Connections::readable`, in `Connections::writable`, and counted in `Connections::busy`.
    readable: bool,
    writable: bool,
    busy: bool,
    /// The peer has said that it is leaving, and awaits a farewell.
    leaving: bool,
    /// The peer is gone, but more of what it had sent may arrive. Nothing is written meanwhile,
    /// since that could make its kernel discard the rest.
    draining: bool,
    /// Whether it has broken. A pair that is still there then is only read.
    is_broken: bool,
    /// Whether the peer has been told that this rank starts no more sends or receives.
    told_closing: bool,
    /// How many bytes in all the peer has said are on their way.
    promised: u64,
    probe: Probe,
}

/// A pair that broke for no reason known yet. The control channel usually supplies one shortly.
pub(crate) struct Breakage {
    pub(crate) peer: usize,
    pub(crate) error: Error,
    pub(crate) when: Instant,
}

pub(crate) struct Connections {
    pub(crate) me: usize,
    /// Whether this machine has more ranks than CPUs.
    pub(crate) crowded: bool,
    pub(crate) names: Members,
    pub(crate) control: Control,
    topology: Arc<Topology>,
    key: JobKey,
    routes: Vec<Option<Route>>,
    slots: Vec<Option<Box<Connection>>>,
    /// The peers that have a connection.
    pub(crate) peers: Vec<usize>,
    /// Why each peer that can no longer be talked to cannot.
    gone: Vec<Option<Error>>,
    /// Peers that have said goodbye and have nothing left to read.
    pub(crate) departed: Vec<usize>,
    /// Peers that will meet no more transfers, and whose tasks have yet to be told.
    pub(crate) exhausted: Vec<usize>,
    pub(crate) broken: Vec<Breakage>,
    /// Peers that may still reach the memory of a call that has ended.
    pub(crate) unrevoked: Vec<usize>,
    readable: Vec<usize>,
    writable: Vec<usize>,
    active: Vec<PairId>,
    /// How many connections need driving even if no task does.
    pub(crate) busy: usize,
    /// Whether this rank has begun to leave the job.
    pub(crate) closing: bool,
    /// Whether this rank has said goodbye, and so makes no new pairs.
    pub(crate) leaving: bool,
    /// The next pass must poll the devices.
    pub(crate) poll_soon: bool,
    heartbeat: Duration,
    next_probe: Instant,
}

impl Connections {
    pub(crate) fn new(
        settings: &JobSettings,
        devices: Vec<Option<Box<dyn Device>>>,
        topology: Arc<Topology>,
        control: Control,
        names: Members,
        key: JobKey,
    ) -> Self {
        let route = |mut device: Box<dyn Device>| {
            let info = device.info();
            let eager = settings.eager_limit().unwrap_or(info.eager_limit);
            let limits = Limits::new(eager, settings.frame_size().unwrap_or(info.frame_size));
            tracing::info!("opened {}, with {limits:?}", info.description);
            // SAFETY: this is the engine.
            let regions = unsafe { device.registrar() }.map(|_| Regions::default());
            // A pair that can put must go at once, since only that stops the device's writes.
            let sends_after_exit = info.sends_after_exit && regions.is_none();
            let description = info.description;
            Route { device, description, limits, sends_after_exit, regions, used: false }
        };
        let size = settings.size();
        Self {
            me: settings.rank(),
            crowded: topology.crowded(settings.rank()),
            names,
            control,
            topology,
            key,
            routes: devices.into_iter().map(|device| device.map(route)).collect(),
            slots: (0..size).map(|_| None).collect(),
            peers: Vec::new(),
            gone: vec![None; size],
            departed: Vec::new(),
            exhausted: Vec::new(),
            broken: Vec::new(),
            unrevoked: Vec::new(),
            readable: Vec::with_capacity(size),
            writable: Vec::with_capacity(size),
            active: Vec::with_capacity(2 * size),
            busy: 0,
            closing: false,
            leaving: false,
            poll_soon: false,
            heartbeat: settings.heartbeat(),
            next_probe: Instant::now(),
        }
    }

    pub(crate) fn send_control(&self, peer: usize, notice: &ControlMessage) {
        if peer != self.me {
            self.control.send(peer, &notice.encode());
        }
    }

    /// Sends `message` to every other live rank, even if this one dies straight afterwards.
    pub(crate) fn flood(&self, message: &ControlMessage) {
        self.control.flood(&message.encode());
    }

    /// Fails if `peer` can no longer be talked to.
    #[inline]
    pub(crate) fn require(&self, peer: usize) -> Result<()> {
        self.gone[peer].clone().map_or(Ok(()), Err)
    }

    pub(crate) fn get(&self, peer: usize) -> Option<&Link> {
        self.slots[peer].as_ref().map(|connection| &connection.link)
    }

    /// The link to `peer`, for changes that queue no frame.
    #[inline]
    pub(crate) fn get_mut(&mut self, peer: usize) -> Option<&mut Link> {
        self.slots[peer].as_mut().map(|connection| &mut connection.link)
    }

    /// The link to `peer`, connected if need be, and due to be flushed.
    pub(crate) fn open(&mut self, peer: usize) -> Result<&mut Link> {
        Ok(&mut self.connection(peer)?.link)
    }

    fn connection(&mut self, peer: usize) -> Result<&mut Connection> {
        let connection = match self.slots[peer].take() {
            Some(connection) => connection,
            None => self.dial(peer)?,
        };
        let connection = self.slots[peer].insert(connection);
        if !std::mem::replace(&mut connection.writable, true) {
            self.writable.push(peer);
        }
        Ok(connection)
    }

    #[cold]
    fn dial(&mut self, peer: usize) -> Result<Box<Connection>> {
        self.require(peer)?;
        let route = self.topology.route(self.me, peer);
        let Some(route) = route.and_then(|index| self.routes[index].as_mut()) else {
            let message = format!("no transport reaches {}", self.names.name(peer));
            return Err(Error::new(ErrorKind::Unavailable, message));
        };
        let link =
            Link::new(peer, route.limits, route.regions.clone().filter(|_| peer != self.me))?;
        let receiver = Receiver::new()?;
        let (pair, published) = if peer == self.me {
            (Box::<Loopback>::default() as Box<dyn Pair>, None)
        } else {
            let pair = route.device.pair(PairId(peer));
            route.used = true;
            let pair = pair.map_err(|error| error.during(self.over(peer)))?;
            let (address, nonce) = (pair.address(), tenon_transport_core::net::nonce()?);
            let why = "that is the first transport listed that reaches it";
            panics::log(|| tracing::info!("opening {}: {why}", self.over(peer)));
            self.send_control(peer, &ControlMessage::Address { address: address.clone(), nonce });
            (pair, Some((address, nonce)))
        };
        self.peers.push(peer);
        Ok(Box::new(Connection {
            link,
            receiver,
            pair: Some(pair),
            published,
            readable: false,
            writable: false,
            busy: false,
            leaving: false,
            draining: false,
            is_broken: false,
            told_closing: false,
            promised: 0,
            probe: Probe::default(),
        }))
    }

    fn route(&self, peer: usize) -> Option<&Route> {
        self.routes[self.topology.route(self.me, peer)?].as_ref()
    }

    /// Names the connection to `peer`, for messages.
    fn over(&self, peer: usize) -> String {
        let transport = self.topology.transport(self.me, peer).unwrap_or_default();
        let (own, theirs) = (self.names.name(self.me), self.names.name(peer));
        format!("the {transport} connection from {own} to {theirs}")
    }

    /// Connects to the address that `peer` has published.
    pub(crate) fn join(&mut self, peer: usize, address: &[u8], nonce: &[u8; 16]) -> Result<()> {
        let (key, me) = (self.key.clone(), (self.me as u64).to_le_bytes());
        let connection = self.connection(peer)?;
        if let (Some((own, own_nonce)), Some(pair)) =
            (connection.published.take(), &mut connection.pair)
        {
            let them = (peer as u64).to_le_bytes();
            let ours = key.prove(&[b"data", &me, &own, &own_nonce, &them, address, nonce]);
            let theirs = key.prove(&[b"data", &them, address, nonce, &me, &own, &own_nonce]);
            connection.link.greet(ours, theirs);
            match pair.connect(address) {
                Ok(()) => self.mark_readable(peer),
                Err(error) => self.break_connection(peer, error),
            }
        }
        Ok(())
    }

    fn mark_readable(&mut self, peer: usize) {
        if let Some(Some(connection)) = self.slots.get_mut(peer)
            && !std::mem::replace(&mut connection.readable, true)
        {
            self.readable.push(peer);
        }
    }

    #[inline]
    pub(crate) fn has_readable(&self) -> bool {
        !self.readable.is_empty()
    }

    #[inline]
    pub(crate) fn has_writable(&self) -> bool {
        !self.writable.is_empty()
    }

    /// Asks the devices which pairs need attention.
    pub(crate) fn poll(&mut self) -> Result<()> {
        self.poll_soon = false;
        for route in self.routes.iter_mut().flatten().filter(|route| route.used) {
            route.device.poll(&mut self.active)?;
        }
        while let Some(PairId(peer)) = self.active.pop() {
            self.mark_readable(peer);
            self.check_sending(peer);
        }
        Ok(())
    }

    pub(crate) fn arm(&mut self, sleep: &mut Sleep) -> Result<()> {
        self.poll_soon = true;
        let mut used = self.routes.iter_mut().flatten().filter(|route| route.used);
        used.try_for_each(|route| route.device.arm(sleep))
    }

    /// Gives each readable link a turn. Returns whether anything arrived.
    pub(crate) fn read(&mut self, tasks: &mut impl UpperLayer) -> bool {
        let mut progressed = false;
        for index in (0..self.readable.len()).rev() {
            let peer = self.readable[index];
            let Some(connection) = &mut self.slots[peer] else { continue };
            let turn = match &mut connection.pair {
                Some(pair) if connection.published.is_none() => {
                    Some(connection.receiver.read(&mut **pair, &mut connection.link, tasks))
                }
                _ => None,
            };
            // While one receive is all that is awaited, trying it again is the quickest way to poll.
            let awaited = tasks.open_transfers() == 1 && connection.link.is_receiving();
            if !matches!(&turn, Some(Ok(turn)) if !turn.drained || awaited) {
                connection.readable = false;
                self.readable.swap_remove(index);
            }
            // What was read may need an answer, and the device may have meant room to write.
            if connection.link.has_output() && !std::mem::replace(&mut connection.writable, true) {
                self.writable.push(peer);
            }
            if connection.link.is_closing {
                self.exhausted.extend(connection.link.unmatchable().next().map(|_| peer));
            }
            if connection.link.ended {
                connection.pair = None;
                connection.link.release_all(tasks);
                self.close(peer);
            } else if connection.busy {
                self.review(peer);
            }
            match turn {
                Some(Ok(turn)) => progressed |= turn.progressed,
                Some(Err(error)) => self.break_connection(peer, error),
                None => {}
            }
        }
        progressed
    }

    /// Makes one write on each link that may have room. Returns whether anything left.
    pub(crate) fn flush(&mut self, tasks: &mut impl UpperLayer) -> bool {
        let mut progressed = false;
        for index in (0..self.writable.len()).rev() {
            let peer = self.writable[index];
            let Some(connection) = &mut self.slots[peer] else { continue };
            let is_read_only = connection.draining || connection.is_broken;
            let wrote = match &mut connection.pair {
                Some(pair) if connection.published.is_none() && !is_read_only => {
                    io::write(&mut **pair, &mut connection.link, tasks)
                }
                _ => Ok(false),
            };
            if !(matches!(wrote, Ok(true)) && connection.link.has_output()) {
                connection.writable = false;
                self.writable.swap_remove(index);
            }
            match wrote {
                Ok(true) if peer == self.me => self.mark_readable(peer),
                Err(ref error) => self.stop_sending(peer, error.clone(), tasks),
                Ok(_) => {}
            }
            progressed |= matches!(wrote, Ok(true));
            self.review(peer);
        }
        progressed
    }

    /// Brings the count of busy connections, and the lists of departed peers and of debtors, up to date.
    fn review(&mut self, peer: usize) {
        let Some(connection) = &mut self.slots[peer] else { return };
        if connection.leaving && connection.pair.is_none() {
            connection.leaving = false;
            self.departed.push(peer);
        }
        let Connection { link, pair, leaving, draining, promised, .. } = &**connection;
        let revoking = link.is_revoking();
        if revoking || !self.unrevoked.is_empty() {
            self.unrevoked.retain(|&other| other != peer);
            self.unrevoked.extend(link.holds_callers_memory().then_some(peer));
        }
        let expects_more = *leaving || *draining || link.counters.bytes_received < *promised;
        let busy = pair.is_some() && (expects_more || revoking || link.has_output());
        self.busy = self.busy + usize::from(busy) - usize::from(connection.busy);
        connection.busy = busy;
    }

    /// Drops what peers sent for a group that is over, except the messages that are `receivable`.
    pub(crate) fn forget(&mut self, group: GroupId, receivable: Receivable) {
        for &peer in &self.peers {
            if let Some(connection) = &mut self.slots[peer] {
                connection.link.forget(group, receivable);
                connection.receiver.forget(group);
            }
        }
    }

    pub(crate) fn traffic(&self) -> Vec<Traffic> {
        let reports = self.slots.iter().enumerate().filter(|&(peer, _)| peer != self.me);
        let reports = reports.filter_map(|(peer, connection)| {
            let transport = self.topology.transport(self.me, peer)?;
            Some(Traffic::new(peer, transport, connection.as_ref()?.link.counters))
        });
        reports.collect()
    }
}
