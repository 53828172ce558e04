//! Chooses a rank's rails: for each a card, a port and a GID.
//!
//! Cards that `interface` names come first, then the cards under the Linux interfaces that it
//! names. Interfaces with no card are taken to be meant for the control connections, and leave the
//! choice as open as no entry does. What is named is never replaced by something else.

use std::collections::BTreeMap;
use std::net::IpAddr;

use tenon_transport_core::{Error, ErrorKind, Result, Settings};

use super::{Card, Gid, Host, LinkLayer, Port, unavailable};

/// The card, port and GID that one rail sends from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The card's name.
    pub card: String,
    /// The port's number, from 1.
    pub port: u8,
    /// The entry of the port's GID table.
    pub gid_index: u8,
}

/// The settings that bear on the choice. Unlike [`Settings`], it can name a made-up host's cards.
#[derive(Clone, Debug, Default)]
pub struct Criteria {
    /// The entries of the `interface` key.
    pub entries: Vec<String>,
    /// For each IP address of this host that an entry may give, the Linux interface that has it.
    pub owners: BTreeMap<IpAddr, String>,
    /// The `gid_index` key.
    pub gid_index: Option<u8>,
    /// This rank's number on its host.
    pub local_rank: usize,
}

impl Criteria {
    /// The criteria in `settings`, with the value of the transport's `gid_index` key.
    pub fn new(settings: &Settings, gid_index: Option<u8>) -> Self {
        let owners = settings.ip_interfaces().iter().flat_map(|interface| {
            interface.addresses().iter().map(|&address| (address, interface.name().into()))
        });
        Self {
            entries: settings.interfaces().to_vec(),
            owners: owners.collect(),
            gid_index,
            local_rank: settings.local_rank(),
        }
    }
}

#[derive(Clone, Copy)]
struct Rail<'a> {
    card: &'a Card,
    port: &'a Port,
    gid: &'a Gid,
}

impl Rail<'_> {
    /// Ranks a port by whether it has a routable address, then its speed, then its link layer.
    /// Ports of one grade are assumed to be on one fabric, and the fabric with the highest to be
    /// the job's.
    fn grade(&self) -> (bool, u64, LinkLayer) {
        let layer = self.port.link_layer;
        let configured = layer == LinkLayer::InfiniBand || !self.gid.is_link_local();
        (configured, self.port.rate as u64, layer)
    }
}

impl Host {
    /// The rails that `criteria` lead to, in order, of which there is at least one. They are
    /// logged.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] if the settings name what does not exist, and
    /// [`ErrorKind::Unavailable`] if it cannot be used.
    pub fn choose(&self, criteria: &Criteria) -> Result<Vec<Choice>> {
        let (choices, reason) = self.explain(criteria)?;
        for Choice { card, port, gid_index } in &choices {
            tracing::info!("RDMA uses {card}:{port} with GID {gid_index}, because {reason}");
        }
        Ok(choices)
    }

    /// The rails that `criteria` lead to, and why, as a clause that can follow "because".
    ///
    /// # Errors
    /// As for [`choose`](Self::choose).
    pub fn explain(&self, criteria: &Criteria) -> Result<(Vec<Choice>, String)> {
        let (rails, reason) = self.rails(criteria)?;
        let choice = |Rail { card, port, gid }| Choice {
            card: card.name.clone(),
            port: port.number,
            gid_index: gid.index,
        };
        Ok((rails.into_iter().map(choice).collect(), reason))
    }

    fn rails(&self, criteria: &Criteria) -> Result<(Vec<Rail<'_>>, String)> {
        let (mut named, mut indirect) = (Vec::new(), Vec::new());
        for entry in &criteria.entries {
            let (name, number) = entry.split_once(':').unzip();
            let name = name.unwrap_or(entry);
            let address = entry.trim_matches(['[', ']']).parse().ok();
            match self.card(name) {
                Ok(card) => named.push(self.on_card(card, number, criteria.gid_index)?),
                Err(_) if address.is_some() => {
                    let owner = address.and_then(|address| criteria.owners.get(&address));
                    indirect.extend(self.port_under(owner, address, criteria.gid_index));
                }
                Err(error) => match self.port_under(Some(entry), None, criteria.gid_index) {
                    Some(rail) => indirect.push(rail),
                    None if self.is_interface(entry, criteria) => {}
                    None => return Err(error),
                },
            }
        }
        if !named.is_empty() {
            return Ok((named, "the `interface` setting names it".into()));
        }
        if !indirect.is_empty() {
            let reason = "the `interface` setting names an interface on it";
            return Ok((indirect.into_iter().collect::<Result<_>>()?, reason.into()));
        }
        let (rail, mut reason) = self.nearest(criteria)?;
        if !criteria.entries.is_empty() {
            reason = format!("no card is under {}, and {reason}", criteria.entries.join(" or "));
        }
        Ok((vec![rail], reason))
    }

    fn is_interface(&self, name: &str, criteria: &Criteria) -> bool {
        criteria.owners.values().any(|owner| owner == name)
            || self.tree.names("/sys/class/net").iter().any(|interface| interface == name)
    }

    fn ports(&self) -> impl Iterator<Item = (&Card, &Port)> {
        self.cards.iter().flat_map(|card| card.ports.iter().map(move |port| (card, port)))
    }

    fn rail<'a>(&self, card: &'a Card, port: &'a Port, gid: Result<&'a Gid>) -> Result<Rail<'a>> {
        self.access(card)?;
        Ok(Rail { card, port, gid: gid? })
    }

    /// The rail on the port `number` of `card`, or on its best port if no number is given.
    fn on_card<'a>(
        &self,
        card: &'a Card,
        number: Option<&str>,
        gid_index: Option<u8>,
    ) -> Result<Rail<'a>> {
        let meant = |port: &&Port| number.is_none_or(|number| number.parse() == Ok(port.number));
        let ports: Vec<_> = card.ports.iter().filter(meant).collect();
        if ports.is_empty() {
            let present: Vec<_> = card.ports.iter().map(Port::to_string).collect();
            let (name, number) = (&card.name, number.unwrap_or("1"));
            let message =
                format!("{name} has no port `{number}`; choose from {}", present.join(", "));
            return Err(Error::new(ErrorKind::Config, message));
        }
        Ok(best(ports.into_iter().map(|port| self.rail(card, port, port.gid(gid_index))))?[0])
    }

    /// The port that carries an interface or an address, if any does.
    fn port_under(
        &self,
        interface: Option<&String>,
        address: Option<IpAddr>,
        gid_index: Option<u8>,
    ) -> Option<Result<Rail<'_>>> {
        let its = |gid: &Gid| match address {
            Some(address) => gid.address == address,
            None => gid.interface.as_ref() == interface,
        };
        if let Some((card, port)) = self.ports().find(|(_, port)| port.gids.iter().any(its)) {
            return Some(self.rail(card, port, port.gid_among(gid_index, its)));
        }
        // No GID names an IP-over-InfiniBand interface, one that is down, or a bond's member.
        let interface = interface?;
        let (card, port) = self.ports().find(|(_, port)| port.interfaces.contains(interface))?;
        Some(self.rail(card, port, port.gid(gid_index)))
    }

    /// Picks one of the best ports by local rank, preferring those on the NUMA nodes of this rank's
    /// CPUs. Also returns the reason.
    fn nearest(&self, criteria: &Criteria) -> Result<(Rail<'_>, String)> {
        let rail = |(card, port)| self.rail(card, port, Port::gid(port, criteria.gid_index));
        let all = best(self.ports().map(rail))?;
        let is_near = |rail: &Rail| rail.card.numa_node.is_some_and(|node| self.runs_on(node));
        let near: Vec<_> = all.iter().copied().filter(is_near).collect();
        let (rails, place) = match near.len() {
            count if count == 0 || count == all.len() => (all, ""),
            _ => (near, " beside this rank's CPUs"),
        };
        let rank = criteria.local_rank;
        let reason = match rails.len() {
            1 => format!("it is the best port{place}"),
            count => format!("it falls to local rank {rank} among the {count} best ports{place}"),
        };
        Ok((rails[rank % rails.len()], reason))
    }

    /// Whether this thread may run on a CPU of that NUMA node.
    fn runs_on(&self, node: u32) -> bool {
        let allowed = cpu_ranges(self.tree.field("/proc/thread-self/status", "Cpus_allowed_list:"));
        let own =
            cpu_ranges(self.tree.text(&format!("/sys/devices/system/node/node{node}/cpulist")));
        allowed.iter().any(|a| own.iter().any(|b| a.0 <= b.1 && b.0 <= a.1))
    }
}

/// The rails of the highest grade, of which there is at least one, or all the reasons why not.
fn best<'a>(candidates: impl Iterator<Item = Result<Rail<'a>>>) -> Result<Vec<Rail<'a>>> {
    let (mut rails, mut errors) = (Vec::new(), Vec::new());
    for candidate in candidates {
        match candidate {
            Ok(rail) => rails.push(rail),
            Err(error) => errors.push(error),
        }
    }
    if let Some(top) = rails.iter().map(Rail::grade).max() {
        rails.retain(|rail| rail.grade() == top);
        return Ok(rails);
    }
    // Report a wrong setting as such. As `Unavailable`, it would make a list of transports skip
    // RDMA in silence.
    if let Some(error) = errors.iter().find(|error| error.kind() == ErrorKind::Config) {
        return Err(error.clone());
    }
    let mut reasons: Vec<_> = errors.iter().map(Error::to_string).collect();
    reasons.dedup();
    Err(unavailable(match reasons.is_empty() {
        true => "this host has no RDMA card in /sys/class/infiniband; load the card's RDMA driver \
                 (mlx5_ib, bnxt_re or ionic_rdma), or use another transport"
            .into(),
        false => reasons.join("; "),
    }))
}

/// The first and last CPU of each part of a list such as `0-3,8`.
fn cpu_ranges(list: Option<String>) -> Vec<(u32, u32)> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some((first.parse().ok()?, last.parse().ok()?))
    };
    list.unwrap_or_default().split(',').filter_map(range).collect()
}
