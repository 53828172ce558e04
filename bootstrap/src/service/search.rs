//! Looks for a job that runs at a store, by sending [datagrams](super::datagram) in rounds. It never
//! blocks, and goes on for as long as it is polled, since ranks come and go.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mio::net::UdpSocket;
use tenon_transport_core::net::ForkSafe;
use tenon_transport_core::{Error, ErrorKind, Result};

use super::datagram::{self, Answer, Datagram, Query, Standing};
use crate::auth::{self, JobKey, Nonce};
use crate::config::{JobSettings, StoreChoice};
use crate::rendezvous::MembersRecord;
use crate::{WIRE_VERSION, clock, net};

/// A host where nothing listens usually says so at once. This is the wait behind a firewall.
const ANSWER_WAIT: Duration = Duration::from_millis(200);
/// The bounds on the time between two rounds, which grows while nothing changes.
const PAUSES: [Duration; 2] = [Duration::from_millis(4), Duration::from_millis(500)];
/// How many of the ranks that a store lists are asked in one round.
const RANKS_PER_ROUND: usize = 8;
/// How often a round asks at the store's port. The kernel spreads the queries over the ranks that
/// share it, some of which may be stopped, or of another job.
const STORE_QUERIES: usize = 4;
/// The most queries that are open at once.
const MAX_OPEN: usize = 32;

/// An answer from a rank of a running job.
#[derive(Clone)]
pub(crate) struct Sighting {
    pub run: Nonce,
    /// The service's key, or else how this process differs from the job.
    pub key: Result<JobKey>,
    /// Where the service of the rank that answered listens.
    pub addresses: Vec<SocketAddr>,
    pub standing: Standing,
}

pub(crate) struct Search {
    settings: JobSettings,
    query: Query,
    /// The addresses of ranks that may still run, and the next of them to ask.
    members: Vec<SocketAddr>,
    cursor: usize,
    /// The job that the store lists, if it lists one. Answers from any other are ignored.
    listed_run: Option<Nonce>,
    /// A socket for each query that is unanswered, when that was sent, and whether to a number's
    /// holder. Only a connected socket is told that nothing listens.
    open: Vec<(ForkSafe<UdpSocket>, Instant, bool)>,
    /// The store's port, once it has turned out that no rank answers there. Beacons arrive on it.
    store_port: Vec<ForkSafe<UdpSocket>>,
    /// The last answer with a valid proof, and when it came.
    latest: Option<(Sighting, Instant)>,
    changed: Instant,
    due: Instant,
}

impl Search {
    pub(crate) fn new(settings: &JobSettings) -> Result<Self> {
        let ((name, launch), is_of_launch) = (datagram::digests(settings), !settings.only_joins());
        let query = Query {
            nonce: auth::nonce()?,
            name,
            launch: is_of_launch.then_some(launch),
            rank: settings.wanted_rank(),
            process: is_of_launch.then(net::this_process),
        };
        let (now, (members, open, store_port)) = (clock::now(), Default::default());
        let settings = settings.clone();
        let (cursor, listed_run, latest) = (0, None, None);
        Ok(Self {
            settings,
            query,
            members,
            cursor,
            listed_run,
            open,
            store_port,
            latest,
            changed: now,
            due: now,
        })
    }

    /// Looks for the job that the store's `record` lists, and no other.
    pub(crate) fn follow(&mut self, record: Option<MembersRecord>) {
        if let Some(MembersRecord { run, addresses }) = record {
            self.listed_run = Some(run);
            self.set_members(&addresses);
        }
    }

    /// Replaces the ranks to ask, unless `members` is empty.
    pub(crate) fn set_members(&mut self, members: &[Vec<SocketAddr>]) {
        let interface = self.settings.ip_interface();
        let members = Vec::from_iter(members.iter().filter_map(|it| interface.pick(it).ok()));
        if !members.is_empty() && members != self.members {
            self.members = members;
            self.hurry();
        }
    }

    /// Has the next rounds come quickly, since the job is changing.
    pub(crate) fn hurry(&mut self) {
        self.changed = clock::now();
        self.due = self.due.min(self.changed);
    }

    /// Whether a job may yet be heard from: a query is unanswered, or its ranks may all be on other
    /// hosts and have yet to send a beacon. A launcher's new launch is no part of an earlier job.
    pub(crate) fn is_asking(&self) -> bool {
        let is_reachable =
            |store: &StoreChoice| matches!(store, StoreChoice::Hosted(at) if !at.is_loopback());
        let awaits_beacon = !self.store_port.is_empty()
            && self.latest.is_none()
            && self.settings.launch().is_none();
        !self.open.is_empty() || awaits_beacon && self.settings.store().is_some_and(is_reachable)
    }

    /// How soon it would like to be polled again.
    pub(crate) fn pause(&self) -> Duration {
        let now = clock::now();
        let newest =
            self.open.last().map(|&(_, sent, _)| (now - sent).max(Duration::from_micros(200)));
        newest.into_iter().fold(self.due.saturating_duration_since(now), Duration::min)
    }

    /// Sends the queries that are due, and returns the answers that have come.
    pub(crate) fn poll(&mut self) -> Vec<Sighting> {
        let now = clock::now();
        if now >= self.due {
            self.due = now + ((now - self.changed) / 2).clamp(PAUSES[0], PAUSES[1]);
            self.begin_round();
        }
        self.serve_store_port();
        let mut sightings = Vec::new();
        for (socket, sent, is_to_holder) in std::mem::take(&mut self.open) {
            match Datagram::receive(&socket) {
                Ok((Datagram::Answer(answer), _)) if self.expects(&answer, is_to_holder) => {
                    sightings.push(self.sighting(answer, now))
                }
                Ok((Datagram::Referral(address), _)) if self.responder().is_none() => {
                    self.ask(address, false)
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.open.extend((now < sent + ANSWER_WAIT).then_some((
                        socket,
                        sent,
                        is_to_holder,
                    )));
                }
                // The rank that the job still counts has ended, or is no longer part of it.
                _ if is_to_holder => sightings.extend(self.vacated()),
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => self.stand_in(),
                _ => {}
            }
        }
        sightings
    }

    fn begin_round(&mut self) {
        let mut addresses = Vec::new();
        if let Some(StoreChoice::Hosted(store)) = self.settings.store() {
            addresses = store.resolve().unwrap_or_default().repeat(STORE_QUERIES);
        }
        let count = self.members.len().min(RANKS_PER_ROUND);
        addresses.extend(self.members.iter().cycle().skip(self.cursor).take(count));
        self.cursor = (self.cursor + count) % self.members.len().max(1);
        addresses.extend(self.responder());
        addresses.into_iter().for_each(|address| self.ask(address, false));
    }

    fn ask(&mut self, address: SocketAddr, is_to_holder: bool) {
        let send = || {
            let socket = net::udp_socket_to(address)?;
            socket.set_nonblocking(true)?;
            socket.send(&Datagram::Query(self.query.clone()).bytes())?;
            Ok(UdpSocket::from_std(socket))
        };
        if let Ok(socket) = ForkSafe::open(send) {
            if self.open.len() == MAX_OPEN {
                self.open.remove(0);
            }
            self.open.push((socket, clock::now(), is_to_holder));
        }
    }

    fn sighting(&mut self, answer: Answer, now: Instant) -> Sighting {
        let key = answer.verify(self.settings.secret(), &self.query);
        let Answer { version, run, addresses, standing, .. } = answer;
        if let (Some(_), Standing::Held(holder)) = (&key, &standing)
            && let Ok(holder) = self.settings.ip_interface().pick(holder)
            && !self.open.iter().any(|&(.., is_to_holder)| is_to_holder)
        {
            self.ask(holder, true);
        }
        let key = key.ok_or_else(|| difference(version));
        let sighting = Sighting { run, key, addresses, standing };
        if sighting.key.is_ok() {
            self.latest = Some((sighting.clone(), now));
        }
        sighting
    }

    /// Whether `answer` is from the job that was asked, and not from one that has been given the port
    /// of a rank that died.
    fn expects(&self, answer: &Answer, is_to_holder: bool) -> bool {
        let seen = self.latest.as_ref().map(|(sighting, _)| sighting.run);
        let expected = if is_to_holder { seen } else { self.listed_run };
        expected.is_none_or(|run| run == answer.run)
    }

    /// The latest sighting, corrected for a holder that has turned out to be gone.
    fn vacated(&self) -> Option<Sighting> {
        Some(Sighting { standing: Standing::Free, ..self.latest.clone()?.0 })
    }

    /// The address of a rank that has answered lately.
    fn responder(&self) -> Option<SocketAddr> {
        let (sighting, seen) = self.latest.as_ref()?;
        let address = self.settings.ip_interface().pick(&sighting.addresses).ok();
        address.filter(|_| clock::now() < *seen + 4 * PAUSES[1])
    }

    /// Takes the store's port if it is on this host. Only rank 0 of a new job does, so that it never
    /// waits for the answer of a rank that started before it.
    fn stand_in(&mut self) {
        let may = self.settings.rank() == 0 || self.settings.only_joins();
        if may && self.store_port.is_empty() && self.responder().is_none() {
            self.store_port = datagram::bind_store_port(&self.settings);
        }
    }

    /// Follows beacons, and refers other newcomers to the job.
    fn serve_store_port(&mut self) {
        let reply = self.responder().map_or(Datagram::NoJob, Datagram::Referral);
        let mut beacon = None;
        for socket in &self.store_port {
            for received in (0..MAX_OPEN).map_while(|_| Datagram::receive(socket).ok()) {
                match received {
                    (Datagram::Query(_), sender) => drop(socket.send_to(&reply.bytes(), sender)),
                    (Datagram::Beacon, sender) => beacon = Some(sender),
                    _ => {}
                }
            }
        }
        beacon.into_iter().for_each(|sender| self.ask(sender, false));
    }
}

/// The error for a job whose answer does not verify.
fn difference(version: u8) -> Error {
    let message = if version == WIRE_VERSION {
        "the running job and this process have different secrets; give it the job's `secret` \
         (TENON_SECRET)"
            .into()
    } else {
        format!(
            "the running job speaks wire version {version}, but this process speaks version \
             {WIRE_VERSION}; use the job's release of Tenon"
        )
    };
    Error::new(ErrorKind::Rendezvous, message)
}
