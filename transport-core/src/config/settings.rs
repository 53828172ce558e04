//! Resolves a [`Config`] against an environment and this host's interfaces.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::keys::{KEYS, Values};
use super::launcher::{self, Launch};
use super::values::show_size;
use super::{Config, Environment, IbgdaMode, invalid};
use crate::net::Interface;
use crate::store::{Store, StoreAddress};
use crate::{Error, Result};

const DEFAULT_TRANSPORTS: [&str; 2] = ["shm", "tcp"];
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const DEFAULT_HEARTBEAT: Duration = Duration::from_secs(60);

/// Where the ranks meet.
#[derive(Clone)]
pub(crate) enum StoreChoice {
    /// A TCP store that rank 0 serves.
    Hosted(StoreAddress),
    /// A TCP store that the launcher serves.
    Launcher(StoreAddress),
    /// A folder that the user named.
    File(PathBuf),
    /// A temporary folder, for ranks on one host.
    Scratch(PathBuf),
    #[cfg(feature = "redis")]
    Redis(crate::store::RedisUrl),
    /// The user's own.
    Given(Arc<dyn Store>),
}

impl StoreChoice {
    pub(crate) fn address(&self) -> Option<&StoreAddress> {
        match self {
            Self::Hosted(address) | Self::Launcher(address) => Some(address),
            #[cfg(feature = "redis")]
            Self::Redis(url) => Some(&url.address),
            Self::File(_) | Self::Scratch(_) | Self::Given(_) => None,
        }
    }
}

impl fmt::Debug for StoreChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hosted(address) => write!(f, "the store at {address}"),
            Self::Launcher(address) => write!(f, "the launcher's store at {address}"),
            Self::File(folder) | Self::Scratch(folder) => {
                write!(f, "the store at file://{}", folder.display())
            }
            #[cfg(feature = "redis")]
            Self::Redis(url) => write!(f, "the store at {url}"),
            Self::Given(_) => f.write_str("the given store"),
        }
    }
}

/// A configuration that cannot be used.
#[derive(Debug)]
pub(crate) struct Unresolved {
    pub error: Error,
    /// Settings that are good only for telling the other ranks so, if they can be found at all.
    /// The rank may lie outside the size.
    pub fallback: Option<Box<Settings>>,
}

/// A [`Config`] with the environment, the launcher and the defaults applied, and every value
/// checked.
#[derive(Clone, Debug)]
pub struct Settings {
    values: Values,
    rank: usize,
    local_rank: usize,
    size: usize,
    launch: Option<Launch>,
    allocation: Option<u32>,
    store: Option<StoreChoice>,
    /// Never empty.
    interfaces: Vec<Interface>,
}

impl Config {
    /// What this comes to in this process's environment. It opens nothing and meets nobody.
    ///
    /// # Errors
    /// The first thing that [`Config`] or the environment has wrong.
    pub fn settings(&self) -> Result<Settings> {
        self.resolve(&Environment::of_process()).map_err(|unresolved| unresolved.error)
    }

    /// Reports the first thing that is wrong, but reads on, to learn whom to tell.
    pub(crate) fn resolve(&self, env: &Environment) -> Result<Settings, Unresolved> {
        let mut problems = Vec::from_iter(env.check_names().err());
        let mut values = Values::default();
        let mut misplaced = false;
        for key in KEYS {
            let variable = key.variable();
            let outcome = match (self.values.get(key.name), env.get(&variable)) {
                (Some(text), _) => key.apply(&mut values, text),
                (None, Some(text)) => key.apply(&mut values, text).map_err(|e| e.during(variable)),
                (None, None) => Ok(()),
            };
            // Falling back to the launcher's value here could disturb some other job.
            misplaced |= outcome.is_err() && matches!(key.name, "rank" | "size" | "store" | "job");
            problems.extend(outcome.err());
        }
        match (self.settle(values, env, &mut problems), problems.into_iter().next()) {
            (Ok(settings), None) => Ok(settings),
            (Err(error), None) => Err(Unresolved { error, fallback: None }),
            (settings, Some(error)) => {
                let fallback = settings.ok().filter(|_| !misplaced).map(Box::new);
                Err(Unresolved { error, fallback })
            }
        }
    }

    /// Fails if the other ranks cannot be found; anything less goes into `problems`.
    fn settle(
        &self,
        mut values: Values,
        env: &Environment,
        problems: &mut Vec<Error>,
    ) -> Result<Settings> {
        let (launcher, launch) = launcher::place(&mut values, self.store.is_some(), env, problems)?;
        let store = match (&self.store, values.store.take()) {
            (Some(store), _) => Some(StoreChoice::Given(store.clone())),
            (None, Some(url)) => Some(launcher::choose(url, env)?),
            (None, None) if values.size > Some(1) => launcher.store(&mut values, env)?,
            (None, None) => None,
        };
        let (rank, size) = place(&values, store.is_some())?;
        if rank >= size {
            let message = format!(
                "rank {rank} is outside a world of size {size}, whose ranks are 0 to {}; correct \
                 `rank` (RANK) or `size` (WORLD_SIZE)",
                size - 1
            );
            problems.push(invalid(message));
        }
        let store = store.filter(|_| size > 1);
        if size > 1 && store.is_none() {
            return Err(invalid(format!(
                "{size} ranks need a store to meet at; set `store=tcp://host:port`, or \
                 MASTER_ADDR and MASTER_PORT, to a free port on rank 0's host"
            )));
        }

        let named = Interface::named(values.interface.as_deref().unwrap_or_default());
        problems.extend(named.clone().err());
        let mut interfaces = named.unwrap_or_default();
        if interfaces.is_empty() {
            interfaces.push(default_interface(store.as_ref())?);
        }
        let store_port = store.as_ref().and_then(StoreChoice::address).map(StoreAddress::port);
        let confine = |one: Interface| one.with_ports(values.ports.clone()).sparing(store_port);
        let interfaces = interfaces.into_iter().map(confine).collect();
        let local_rank = launcher.local_rank(env).unwrap_or(rank);
        values.transport.get_or_insert_with(|| DEFAULT_TRANSPORTS.map(String::from).into());
        let allocation = launcher::allocation(env);
        Ok(Settings { values, rank, local_rank, size, launch, allocation, store, interfaces })
    }
}

fn default_interface(store: Option<&StoreChoice>) -> Result<Interface> {
    match store {
        None => Interface::loopback("this is a world of one"),
        Some(StoreChoice::Given(store)) if store.is_local() => {
            Interface::loopback("the store is local to this host")
        }
        Some(StoreChoice::Given(store)) => {
            let parse = |(host, port): (String, u16)| StoreAddress::new(&host, &port.to_string());
            Interface::towards(store.server().and_then(|server| parse(server).ok()).as_ref())
        }
        Some(StoreChoice::Scratch(_)) => {
            Interface::loopback("mpirun started every rank on this host")
        }
        Some(store) => Interface::towards(store.address()),
    }
}

fn place(values: &Values, has_store: bool) -> Result<(usize, usize)> {
    let missing = match (values.rank, values.size) {
        (Some(rank), Some(size)) => return Ok((rank, size)),
        (None, Some(1)) => return Ok((0, 1)),
        (None, None) if !has_store => return Ok((0, 1)),
        (None, None) => {
            "a store is set, but no rank or size; set `rank` and `size`, or RANK and WORLD_SIZE"
        }
        (Some(_), None) => "the rank is set, but not the size; set `size` or WORLD_SIZE",
        (None, Some(_)) => "the size is set, but not the rank; set `rank` or RANK",
    };
    Err(invalid(missing))
}

impl Settings {
    /// The transports to try, in order and in lower case. `auto` is not expanded.
    pub fn transports(&self) -> &[String] {
        self.values.transport.as_deref().unwrap_or_default()
    }

    /// The entries of the `interface` key; each transport takes those of its kind.
    pub fn interfaces(&self) -> &[String] {
        self.values.interface.as_deref().unwrap_or_default()
    }

    /// The IP interface that this rank listens on: the first of
    /// [`ip_interfaces`](Self::ip_interfaces).
    #[doc(hidden)]
    pub fn ip_interface(&self) -> &Interface {
        &self.interfaces[0]
    }

    /// The IP interfaces that the `interface` key names, or else the one that was chosen.
    #[doc(hidden)]
    pub fn ip_interfaces(&self) -> &[Interface] {
        &self.interfaces
    }

    /// This rank's number, below [`size`](Self::size).
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// This rank's number on its host, if the launcher gives one, and otherwise its rank. It serves
    /// to spread ranks over devices, and need not be unique.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// The number of ranks, from 1 to 65,536.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The longest that any call waits. Adding it to an `Instant` cannot overflow.
    pub fn timeout(&self) -> Duration {
        self.values.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    /// The silence after which a rank is given up; never more than the timeout.
    pub fn heartbeat(&self) -> Duration {
        self.values.heartbeat.unwrap_or(DEFAULT_HEARTBEAT).min(self.timeout())
    }

    /// The name that overrides this host's identity.
    pub fn node(&self) -> Option<&str> {
        self.values.node.as_deref()
    }

    /// The collective algorithm that was forced, in lower case.
    #[doc(hidden)]
    pub fn algorithm(&self) -> Option<&str> {
        self.values.algorithm.as_deref().filter(|&name| name != "auto")
    }

    /// Whether the bits of a reduction must be reproducible.
    #[doc(hidden)]
    pub fn deterministic(&self) -> bool {
        self.values.deterministic.unwrap_or(false)
    }

    /// Whether 16-bit floats are summed in `f32`.
    #[doc(hidden)]
    pub fn accumulate_f32(&self) -> bool {
        self.values.accumulate != Some("native")
    }

    /// The largest message to send eagerly, if set; 0 turns eager sends off.
    pub fn eager_limit(&self) -> Option<usize> {
        self.values.eager_limit
    }

    /// The largest payload of a frame, if set.
    pub fn frame_size(&self) -> Option<usize> {
        self.values.frame_size
    }

    /// The unit in which collectives are pipelined, if set.
    #[doc(hidden)]
    pub fn segment_size(&self) -> Option<usize> {
        self.values.segment_size
    }

    /// The entry of an RDMA port's GID table to send from, if set.
    pub fn gid_index(&self) -> Option<u8> {
        self.values.gid_index
    }

    /// The traffic class of RDMA packets.
    pub fn traffic_class(&self) -> u8 {
        self.values.traffic_class.unwrap_or(0)
    }

    /// The service level of RDMA packets, from 0 to 15.
    pub fn service_level(&self) -> u8 {
        self.values.service_level.unwrap_or(0)
    }

    /// Who posts the puts of kernels on the `ibgda` transport.
    #[doc(hidden)]
    pub fn ibgda_mode(&self) -> IbgdaMode {
        if self.values.ibgda_mode == Some("direct") { IbgdaMode::Direct } else { IbgdaMode::Proxy }
    }

    /// The queue pairs that each window or channel has to each peer on `ibgda`, from 1 to 16.
    #[doc(hidden)]
    pub fn ibgda_queues(&self) -> usize {
        self.values.ibgda_queues.unwrap_or(1)
    }

    /// The keys that all ranks must agree on, each spelt one way however it was typed.
    pub(crate) fn shared(&self) -> Vec<(&'static str, String)> {
        let size = |bytes: Option<usize>| bytes.map_or("(default)".into(), show_size);
        vec![
            // Two releases may speak one wire version, and still choose different plans.
            ("release", env!("CARGO_PKG_VERSION").into()),
            ("transport", self.transports().join(",")),
            ("algorithm", self.algorithm().unwrap_or("auto").into()),
            ("deterministic", self.deterministic().to_string()),
            ("accumulate", self.values.accumulate.unwrap_or("f32").into()),
            ("eager_limit", size(self.eager_limit())),
            ("frame_size", size(self.frame_size())),
            ("segment_size", size(self.segment_size())),
            ("ibgda_mode", self.ibgda_mode().to_string()),
            ("ibgda_queues", self.ibgda_queues().to_string()),
        ]
    }

    /// `None` in a world of one.
    pub(crate) fn store(&self) -> Option<&StoreChoice> {
        self.store.as_ref()
    }

    pub(crate) fn secret(&self) -> &[u8] {
        self.values.secret.as_ref().map_or(&[], |secret| secret.0.as_bytes())
    }

    pub(crate) fn job(&self) -> Option<&str> {
        self.values.job.as_deref()
    }

    /// The launch that started the whole of this world, if one is known to have.
    pub(crate) fn launch(&self) -> Option<&Launch> {
        self.launch.as_ref()
    }

    /// The Slurm job that this rank runs in, if nothing else says which ranks belong together.
    pub(crate) fn allocation(&self) -> Option<u32> {
        self.allocation.filter(|_| self.launch.is_none() && self.values.job.is_none())
    }
}
