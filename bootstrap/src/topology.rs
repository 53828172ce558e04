//! Which transport joins each two ranks, and which ranks share a node.
//!
//! Every rank derives the topology from the same gathered facts, so choices made from it agree.

use std::collections::HashMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tenon_transport_core::{Error, ErrorKind, Result};

use crate::cpus::Cpus;
use crate::members::Members;
use crate::rendezvous::Meeting;
use crate::transports::Candidate;

/// What a rank publishes before anyone has probed anything.
#[derive(Serialize, Deserialize)]
struct Card {
    cpus: Cpus,
    node: Option<String>,
    /// For each transport in the config: its port, or why it has none.
    ports: Vec<Result<Port, String>>,
}

#[derive(Serialize, Deserialize)]
struct Port {
    locator: Option<Vec<u8>>,
    shares_memory: bool,
    /// The lanes of its conduits, and whether threads can feed them.
    conduits: Option<(u8, bool)>,
}

/// What the RMA channels of a group are like.
#[derive(Clone, Copy, Debug)]
pub struct RmaSupport {
    /// The transport that makes them.
    pub route: usize,
    /// The queues that every member has to each peer.
    pub queues: usize,
    /// Whether threads can post to them, besides kernels.
    pub serves_threads: bool,
}

/// For each transport, the lowest rank that a rank reaches with it. Ranks reach each other
/// exactly when they name the same one.
type Islands = Vec<Option<usize>>;

/// The layout of a world. Ranks are the world's.
#[derive(Debug)]
pub struct Topology {
    transports: Vec<String>,
    places: Vec<Place>,
}

#[derive(Debug)]
struct Place {
    node: usize,
    islands: Islands,
    shares_memory: Vec<bool>,
    conduits: Vec<Option<(u8, bool)>>,
    crowded: bool,
}

impl Topology {
    /// This rank's card, to be gathered by the rendezvous.
    pub(crate) fn card(candidates: &mut [Candidate], node: Option<&str>) -> Result<Vec<u8>> {
        let ports = candidates.iter_mut().map(|candidate| {
            let device = candidate.device.as_mut().map_err(|error| error.to_string())?;
            let lanes = |count: usize| count.try_into().unwrap_or(u8::MAX);
            Ok(Port {
                locator: device.info().locator,
                shares_memory: device.allocator().is_some(),
                conduits: device.rma_provider().map(|it| (lanes(it.queues()), it.serves_threads())),
            })
        });
        encode(&Card { cpus: Cpus::here(), node: node.map(Into::into), ports: ports.collect() })
    }

    /// Probes who can be reached, and shares the findings with all ranks.
    pub(crate) fn survey(meeting: &mut Meeting, candidates: &[Candidate]) -> Result<Self> {
        let cards: Vec<Card> = decode(meeting.cards())?;
        let mine = probe(meeting.settings().rank(), &cards, candidates);
        let islands: Vec<Islands> = decode(&meeting.exchange(encode(&mine))?)?;
        let transports = candidates.iter().map(|candidate| candidate.name.clone()).collect();
        let topology = Self { transports, places: places(&cards, islands, meeting.members()) };
        topology.require_routes(&cards, meeting.members())?;
        Ok(topology)
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.places.len()
    }

    /// The node of `rank`, named by its lowest rank.
    pub fn node(&self, rank: usize) -> usize {
        self.places.get(rank).map_or(rank, |place| place.node)
    }

    /// Whether `rank`'s machine has more ranks than CPUs.
    pub fn crowded(&self, rank: usize) -> bool {
        self.places.get(rank).is_some_and(|place| place.crowded)
    }

    /// The name of the transport between two ranks.
    pub fn transport(&self, a: usize, b: usize) -> Option<&str> {
        self.transports.get(self.route(a, b)?).map(String::as_str)
    }

    /// Whether two ranks can load and store each other's buffers.
    pub fn shares_memory(&self, a: usize, b: usize) -> bool {
        self.route(a, b).is_some_and(|route| {
            [a, b].iter().all(|&rank| self.places[rank].shares_memory.get(route) == Some(&true))
        })
    }

    /// The first transport with RMA channels that joins some two of `ranks`.
    pub fn rma_support(&self, ranks: &[usize]) -> Option<RmaSupport> {
        (0..self.transports.len()).find_map(|route| {
            let offer = |rank: usize| *self.places[rank].conduits.get(route)?;
            let offers = || ranks.iter().filter_map(|&rank| offer(rank));
            let lanes = offers().map(|(lanes, _)| lanes).min()?.max(1).into();
            let joins = |a, b| a != b && self.route(a, b) == Some(route);
            let used = ranks.iter().any(|&a| ranks.iter().any(|&b| joins(a, b)));
            used.then(|| RmaSupport {
                route,
                queues: lanes,
                serves_threads: offers().all(|(_, does)| does),
            })
        })
    }

    /// The first transport in the config that joins two ranks.
    pub fn route(&self, a: usize, b: usize) -> Option<usize> {
        let (a, b) = (self.places.get(a)?, self.places.get(b)?);
        a.islands.iter().zip(&b.islands).position(|(a, b)| a.is_some() && a == b)
    }

    fn require_routes(&self, cards: &[Card], members: &Members) -> Result<()> {
        // Ranks on the same islands fare alike, so one of each kind is enough.
        let mut kinds = HashMap::new();
        for (rank, place) in self.places.iter().enumerate() {
            kinds.entry(&place.islands).or_insert(rank);
        }
        let pairs = kinds.values().flat_map(|&a| kinds.values().map(move |&b| (a, b)));
        let Some((a, b)) = pairs.filter(|&(a, b)| self.route(a, b).is_none()).min() else {
            return Ok(());
        };
        let mut message = format!(
            "{} cannot reach {} with transport={}; add one that crosses nodes, as in \
             transport=shm,tcp",
            members.name(a),
            members.name(b),
            self.transports.join(",")
        );
        for rank in [a, b] {
            for reason in cards[rank].ports.iter().filter_map(|port| port.as_ref().err()) {
                message += &format!(" (on rank {rank}, {reason})");
            }
        }
        Err(Error::new(ErrorKind::Unavailable, message).blaming([a, b]))
    }
}

fn probe(me: usize, cards: &[Card], candidates: &[Candidate]) -> Islands {
    let islands = candidates.iter().enumerate().map(|(index, candidate)| {
        let device = candidate.device.as_ref().ok()?;
        let reached = |card: &Card| match card.ports.get(index) {
            Some(Ok(Port { locator: None, .. })) => true,
            Some(Ok(Port { locator: Some(locator), .. })) => {
                card.node == cards[me].node && device.reaches(locator)
            }
            _ => false,
        };
        Some(cards[..me].iter().position(reached).unwrap_or(me))
    });
    islands.collect()
}

fn places(cards: &[Card], islands: Vec<Islands>, members: &Members) -> Vec<Place> {
    let mut machines: HashMap<_, Vec<_>> = HashMap::new();
    for card in cards {
        machines.entry(&card.cpus.machine).or_default().push(&card.cpus);
    }
    let crowded: HashMap<_, _> = machines.iter().map(|(&m, on)| (m, Cpus::crowded(on))).collect();
    let mut hosts = HashMap::new();
    let places = cards.iter().zip(islands).enumerate().map(|(rank, (card, islands))| {
        let ports = || card.ports.iter().map(|port| port.as_ref().ok());
        // What a probe found outranks what the host calls itself.
        let local = ports().position(|port| port.is_some_and(|port| port.locator.is_some()));
        let probed = local.and_then(|index| *islands.get(index)?);
        Place {
            node: probed.unwrap_or_else(|| *hosts.entry(&members.get(rank).host).or_insert(rank)),
            shares_memory: ports().map(|port| port.is_some_and(|p| p.shares_memory)).collect(),
            conduits: ports().map(|port| port?.conduits).collect(),
            crowded: crowded[&card.cpus.machine],
            islands,
        }
    });
    places.collect()
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|error| Error::new(ErrorKind::Protocol, error.to_string()))
}

fn decode<T: DeserializeOwned>(records: &[Vec<u8>]) -> Result<Vec<T>> {
    let decoded = records.iter().enumerate().map(|(rank, record)| {
        postcard::from_bytes(record).map_err(|_| {
            let message = format!("rank {rank} sent an unreadable record; run one build of Tenon");
            Error::new(ErrorKind::Protocol, message).blaming([rank])
        })
    });
    decoded.collect()
}
