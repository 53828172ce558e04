//! Which transport joins each two ranks, and which ranks share a node.
//!
//! This takes two all-gathers through rank 0. In the first, each rank publishes its [`RankInfo`].
//! It then probes which lower-numbered ranks its devices reach, and publishes the result, its
//! [`Domains`], in the second. Every rank derives the topology from the same gathered facts, so
//! choices made from it agree.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use tenon_transport_core::{Error, ErrorKind, Result};

use crate::cpus::Cpus;
use crate::members::Members;
use crate::net;
use crate::rendezvous::Rendezvous;
use crate::transports::Candidate;

/// What a rank publishes about itself in the first round of the rendezvous.
#[derive(Serialize, Deserialize)]
struct RankInfo {
    cpus: Cpus,
    /// The `node` setting. Ranks that differ in it never use a node-local transport between them.
    node: Option<String>,
    /// For each transport in the config: what its device offers, or why it could not be opened.
    transports: Vec<Result<TransportInfo, String>>,
}

#[derive(Serialize, Deserialize)]
struct TransportInfo {
    /// Only a node-local transport, such as `shm`, has one. Another rank passes it to its own
    /// device's `reaches`, to find out whether the two can connect.
    locator: Option<Vec<u8>>,
    shares_memory: bool,
    /// If the transport has RMA channels, for one-sided writes that bypass the engine: how many
    /// queues one has to each peer, and whether CPU threads can post writes, besides GPU kernels.
    rma: Option<(u8, bool)>,
}

/// What the RMA channels of a group are like.
#[derive(Clone, Copy, Debug)]
pub struct RmaSupport {
    /// The index of the transport that provides them, as [`Topology::route`] gives it.
    pub route: usize,
    /// How many queues a channel has to each peer: the fewest that any member offers.
    pub queues: usize,
    /// Whether CPU threads can post writes to them, besides GPU kernels.
    pub serves_threads: bool,
}

/// For each transport in the config, a rank's *domain*: the set of ranks that it reaches there,
/// named by the lowest of them. It is `None` if the rank could not open the transport. Two ranks
/// reach each other on a transport exactly when they are in the same domain.
type Domains = Vec<Option<usize>>;

/// The layout of a world. Ranks are numbered as in the world, not as in a subgroup.
#[derive(Debug)]
pub struct Topology {
    transports: Vec<String>,
    layouts: Vec<RankLayout>,
}

/// The default is that of a number which no rank has.
#[derive(Debug, Default)]
struct RankLayout {
    node: usize,
    domains: Domains,
    shares_memory: Vec<bool>,
    rma: Vec<Option<(u8, bool)>>,
    cpus: usize,
}

impl Topology {
    /// This rank's encoded [`RankInfo`], for the rendezvous to gather.
    pub(crate) fn rank_info(candidates: &mut [Candidate], node: Option<&str>) -> Vec<u8> {
        let transports = candidates.iter_mut().map(|candidate| {
            let device = candidate.device.as_mut().map_err(|error| error.to_string())?;
            let queues = |count: usize| count.try_into().unwrap_or(u8::MAX);
            // SAFETY: no RMA channel is opened, and the provider is not passed on.
            let provider = unsafe { device.rma_provider() };
            Ok(TransportInfo {
                locator: device.info().locator,
                shares_memory: device.allocator().is_some(),
                rma: provider.map(|it| (queues(it.queues()), it.serves_threads())),
            })
        });
        net::encode(&RankInfo {
            cpus: Cpus::here(),
            node: node.map(Into::into),
            transports: transports.collect(),
        })
    }

    /// Probes which ranks this one can reach, and shares the findings with all ranks.
    pub(crate) fn discover(rendezvous: &mut Rendezvous, candidates: &[Candidate]) -> Result<Self> {
        let infos: Vec<Option<RankInfo>> = rendezvous.decode(rendezvous.infos())?;
        let mine = probe(rendezvous.settings().rank(), &infos, candidates);
        let domains: Vec<Option<Domains>> = rendezvous.all_gather(Ok(mine))?;
        let transports = candidates.iter().map(|candidate| candidate.name.clone()).collect();
        let topology = Self { transports, layouts: layouts(&infos, domains, rendezvous.members()) };
        topology.require_routes(&infos, rendezvous.members())?;
        Ok(topology)
    }

    /// One more than the highest number of a rank.
    #[inline]
    pub fn size(&self) -> usize {
        self.layouts.len()
    }

    /// The node of `rank`, named by its lowest rank.
    #[inline]
    pub fn node(&self, rank: usize) -> usize {
        self.layouts.get(rank).map_or(rank, |layout| layout.node)
    }

    /// Whether `rank`'s machine has more ranks than CPUs.
    #[inline]
    pub fn crowded(&self, rank: usize) -> bool {
        self.layouts.get(rank).is_some_and(|layout| layout.cpus == 0)
    }

    /// The whole CPUs that `rank`'s machine has for each of its ranks.
    pub fn cpus_per_rank(&self, rank: usize) -> usize {
        self.layouts.get(rank).map_or(0, |layout| layout.cpus)
    }

    /// The name of the transport between two ranks.
    pub fn transport(&self, a: usize, b: usize) -> Option<&str> {
        self.transports.get(self.route(a, b)?).map(String::as_str)
    }

    /// Whether two ranks can load and store each other's buffers.
    #[inline]
    pub fn shares_memory(&self, a: usize, b: usize) -> bool {
        self.route(a, b).is_some_and(|route| {
            [a, b].iter().all(|&rank| self.layouts[rank].shares_memory.get(route) == Some(&true))
        })
    }

    /// The first transport with RMA channels that joins some two of `ranks`.
    pub fn rma_support(&self, ranks: &[usize]) -> Option<RmaSupport> {
        (0..self.transports.len()).find_map(|route| {
            let offer = |rank: usize| *self.layouts[rank].rma.get(route)?;
            let offers = || ranks.iter().filter_map(|&rank| offer(rank));
            let queues = offers().map(|(queues, _)| queues).min()?.max(1).into();
            let joins = |a, b| a != b && self.route(a, b) == Some(route);
            let used = ranks.iter().any(|&a| ranks.iter().any(|&b| joins(a, b)));
            used.then(|| RmaSupport {
                route,
                queues,
                serves_threads: offers().all(|(_, does)| does),
            })
        })
    }

    /// The index of the first transport in the config that joins two ranks.
    #[inline]
    pub fn route(&self, a: usize, b: usize) -> Option<usize> {
        let (a, b) = (self.layouts.get(a)?, self.layouts.get(b)?);
        a.domains.iter().zip(&b.domains).position(|(a, b)| a.is_some() && a == b)
    }

    /// Fails if some two ranks have no transport between them.
    fn require_routes(&self, infos: &[Option<RankInfo>], members: &Members) -> Result<()> {
        // Ranks whose domains are all equal reach the same peers. So check only the first rank with
        // each list of domains, and not every two ranks.
        let mut kinds = HashMap::new();
        for rank in members.ranks() {
            kinds.entry(&self.layouts[rank].domains).or_insert(rank);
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
            let transports = infos[rank].iter().flat_map(|info| &info.transports);
            for reason in transports.filter_map(|transport| transport.as_ref().err()) {
                message += &format!(" (on rank {rank}, {reason})");
            }
        }
        Err(Error::new(ErrorKind::Unavailable, message).blaming([a, b]))
    }
}

/// Finds the domains of the rank `me`. A transport with no locator is not node-local, and is taken
/// to reach every rank that has opened it.
fn probe(me: usize, infos: &[Option<RankInfo>], candidates: &[Candidate]) -> Domains {
    let node = infos[me].as_ref().map(|info| &info.node);
    let domains = candidates.iter().enumerate().map(|(index, candidate)| {
        let device = candidate.device.as_ref().ok()?;
        let reached = |info: &RankInfo| match info.transports.get(index) {
            Some(Ok(TransportInfo { locator: None, .. })) => true,
            Some(Ok(TransportInfo { locator: Some(locator), .. })) => {
                Some(&info.node) == node && device.reaches(locator)
            }
            _ => false,
        };
        Some(infos[..me].iter().position(|info| info.as_ref().is_some_and(reached)).unwrap_or(me))
    });
    domains.collect()
}

fn layouts(
    infos: &[Option<RankInfo>],
    domains: Vec<Option<Domains>>,
    members: &Members,
) -> Vec<RankLayout> {
    let mut machines: HashMap<_, Vec<_>> = HashMap::new();
    for info in infos.iter().flatten() {
        machines.entry(&info.cpus.machine).or_default().push(&info.cpus);
    }
    let cpus: HashMap<_, _> = machines.iter().map(|(&m, on)| (m, Cpus::for_each(on))).collect();
    let mut hosts = HashMap::new();
    let layouts = infos.iter().zip(domains).enumerate().map(|(rank, found)| {
        let (Some(info), Some(domains)) = found else { return RankLayout::default() };
        let transports = || info.transports.iter().map(|transport| transport.as_ref().ok());
        // A node-local transport shows which ranks share a node. Host names, which containers may
        // repeat or vary, count only where there is no such transport.
        let local = transports()
            .position(|transport| transport.is_some_and(|transport| transport.locator.is_some()));
        let probed = local.and_then(|index| *domains.get(index)?);
        RankLayout {
            node: probed.unwrap_or_else(|| *hosts.entry(members.host(rank)).or_insert(rank)),
            shares_memory: transports()
                .map(|transport| transport.is_some_and(|p| p.shares_memory))
                .collect(),
            rma: transports().map(|transport| transport?.rma).collect(),
            cpus: cpus[&info.cpus.machine],
            domains,
        }
    });
    layouts.collect()
}
