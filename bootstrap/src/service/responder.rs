//! A rank's UDP sockets, on which it answers queries and sends beacons.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::net::UdpSocket;
use mio::{Interest, Registry, Token};
use tenon_transport_core::net::ForkSafe;

use super::datagram::{self, Answer, Datagram, Query};
use super::{Standing, World};
use crate::auth::JobKey;
use crate::config::{JobSettings, StoreChoice};

/// The most datagrams that are read from a socket before the thread sees to other things.
const BATCH: usize = 64;
/// The time between a rank's beacons. A new job's rank 0 listens for over twice as long.
const BEACON_INTERVAL: Duration = Duration::from_millis(100);
/// How many ranks send them, however large the job. It is several, since one may be stopped.
const BEACON_SENDERS: usize = 3;

pub(super) struct Responder {
    /// Those at the service's own `addresses` come first, and then those at the store's port.
    sockets: Vec<ForkSafe<UdpSocket>>,
    addresses: Vec<SocketAddr>,
    pub holds_store_port: bool,
    next_beacon: Option<Instant>,
}

impl Responder {
    /// Binds what it can. A port that another program has only keeps newcomers from asking here.
    pub(super) fn open(
        settings: &JobSettings,
        addresses: Vec<SocketAddr>,
        (registry, token): (&Registry, Token),
    ) -> io::Result<Self> {
        let mut sockets = Vec::new();
        let mut holds_store_port = false;
        if !settings.is_merged() {
            let bind = |&address| ForkSafe::open(|| UdpSocket::bind(address)).ok();
            let at_store = datagram::bind_store_port(settings);
            holds_store_port = !at_store.is_empty();
            sockets.extend(addresses.iter().filter_map(bind).chain(at_store));
        }
        for socket in &mut sockets {
            registry.register(&mut **socket, token, Interest::READABLE)?;
        }
        Ok(Self { sockets, addresses, holds_store_port, next_beacon: None })
    }

    /// Answers the queries that have arrived, from `worlds`, whose first is the newest. Returns whether
    /// there may be more.
    pub(super) fn answer(&self, key: &JobKey, worlds: &[Arc<World>]) -> bool {
        let is_drained = |socket: &UdpSocket| {
            (0..BATCH).any(|_| match Datagram::receive(socket) {
                Ok((Datagram::Query(query), sender)) => {
                    let answer = self.answer_for(key, worlds, &query);
                    let reply = answer.map_or(Datagram::NoJob, Datagram::Answer);
                    let _ = socket.send_to(&reply.bytes(), sender);
                    false
                }
                other => other.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock),
            })
        };
        self.sockets.iter().filter(|socket| !is_drained(socket)).count() > 0
    }

    fn answer_for(&self, key: &JobKey, worlds: &[Arc<World>], query: &Query) -> Option<Answer> {
        let job = &worlds.first()?.job;
        if query.name != job.name || query.launch.is_some_and(|launch| launch != job.launch) {
            return None;
        }
        let standings =
            worlds.iter().filter_map(|it| Some(it.standing(query.rank?, query.process)));
        let is_vacant = |standing: &Standing| matches!(standing, Standing::Free | Standing::Failed);
        let standing = standings.min_by_key(is_vacant).unwrap_or(Standing::Free);
        Some(Answer::new(key, query, job.run, self.addresses.clone(), standing))
    }

    /// Sends a beacon if one is due from this rank. Returns when to come back, if ever.
    pub(super) fn beacon(
        &mut self,
        settings: &JobSettings,
        world: Option<&World>,
        now: Instant,
    ) -> Option<Instant> {
        let Some(StoreChoice::Hosted(store)) = settings.store() else { return None };
        if self.holds_store_port || self.sockets.is_empty() {
            return None;
        }
        if self.next_beacon.is_none_or(|due| now >= due) {
            self.next_beacon = Some(now + BEACON_INTERVAL);
            if world.is_some_and(sends_beacons) {
                for address in store.resolve().unwrap_or_default() {
                    let send =
                        |socket: &UdpSocket| socket.send_to(&Datagram::Beacon.bytes(), address);
                    let _sent = self.sockets.iter().any(|socket| send(socket).is_ok());
                }
            }
        }
        self.next_beacon
    }
}

/// Whether this rank is one of the first on other hosts, and the store's may have none left. Only a
/// rank's neighbours hear that it has left, so any one loss there is cause enough.
fn sends_beacons(world: &World) -> bool {
    let mut senders = world.live().filter(|it| !it.holds_store_port).take(BEACON_SENDERS);
    let mut holders = world.listings.iter().filter(|it| it.holds_store_port).peekable();
    senders.any(|it| it.rank == world.rank)
        && (holders.peek().is_none() || holders.any(|it| world.losses.of(it.rank).is_some()))
}
