//! The keys that rendezvous keeps in the store.
//!
//! | Key | Written by | Holds |
//! |---|---|---|
//! | `clock` | every other rank | a counter that only grows |
//! | `leader` | rank 0 | a [`Record`] |
//! | `outsider` | a rank that cannot verify the record | its rank and wire version |
//!
//! Nothing is ever cleaned up, and nothing needs to be. A record whose clock has reached a rank's
//! ticket was written after that rank started, so the rank never dials a stale address.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::messages::refusal;
use crate::auth::{Key, Nonce};
use crate::config::StoreChoice;
use crate::store::{FileStore, PrefixStore, Scratch, Store, StoreAddress, TcpStore, block_on};
use crate::{Error, ErrorKind, Result, Settings, WIRE_VERSION};

/// Where rank 0 is. This layout and [`Outsider`]'s must outlive every wire version, since they
/// are how ranks find out that their versions differ.
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub version: u8,
    pub job: Nonce,
    pub clock: i64,
    pub addresses: Vec<SocketAddr>,
    proof: [u8; 32],
}

impl Record {
    pub(super) fn new(key: &Key, job: Nonce, clock: i64, addresses: Vec<SocketAddr>) -> Self {
        let record = Self { version: WIRE_VERSION, job, clock, addresses, proof: [0; 32] };
        Self { proof: key.prove(&[b"leader", &record.signed()]), ..record }
    }

    /// The job's key, if the record was made with `secret` and our wire version.
    pub(super) fn unlock(&self, secret: &[u8]) -> Option<Key> {
        let key = Key::derive(secret, &self.job);
        let genuine = key.verify(&[b"leader", &self.signed()], &self.proof);
        (genuine && self.version == WIRE_VERSION).then_some(key)
    }

    fn signed(&self) -> Vec<u8> {
        encode(&(self.version, self.job, self.clock, &self.addresses))
    }
}

/// Unproven by its nature, so it carries no text.
#[derive(Serialize, Deserialize)]
pub(super) struct Outsider {
    pub job: Nonce,
    pub rank: usize,
    pub version: u8,
}

pub(super) struct Board {
    store: PrefixStore,
    deadline: Instant,
    /// Keeps a temporary store's folder in being.
    _scratch: Option<Scratch>,
}

impl Board {
    /// No operation will outlast `deadline`.
    pub(super) fn visit(
        settings: &Settings,
        choice: &StoreChoice,
        deadline: Instant,
    ) -> Result<Self> {
        let mut scratch = None;
        let store: Arc<dyn Store> = match choice {
            StoreChoice::Given(store) => store.clone(),
            StoreChoice::Hosted(address) | StoreChoice::Launcher(address) => {
                Arc::new(TcpStore::at(address.clone()).until(deadline))
            }
            StoreChoice::File(folder) => Arc::new(FileStore::open(folder)?.until(deadline)),
            StoreChoice::Scratch(folder) => {
                scratch = Some(Scratch::enter(folder, deadline)?);
                Arc::new(FileStore::open(folder)?.until(deadline))
            }
            #[cfg(feature = "redis")]
            StoreChoice::Redis(url) => {
                Arc::new(crate::RedisStore::at(url.clone())?.until(deadline))
            }
        };
        Ok(Self { _scratch: scratch, ..Self::on(store, settings, deadline) })
    }

    /// Serves the store for as long as the board lives. An error that blames rank 0 means that
    /// the port is taken.
    pub(super) fn host(settings: &Settings, at: &StoreAddress, deadline: Instant) -> Result<Self> {
        let elsewhere = |error: io::Error| {
            let message = format!(
                "rank 0 cannot serve the store at {at}: {error}; `store` (MASTER_ADDR) must name \
                 the host that rank 0 runs on"
            );
            Error::new(ErrorKind::Config, message)
        };
        let candidates = if at.is_own_name() {
            let chosen = settings.ip_interface().addresses();
            chosen.iter().map(|&ip| SocketAddr::new(ip, at.port())).collect()
        } else {
            at.resolve().map_err(elsewhere)?
        };
        let store = TcpStore::bind(&candidates).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => refusal(
                0,
                format!(
                    "the store's port at {at} is in use: either two ranks have the number 0, or \
                     another job or program holds it; give every process its own rank, or choose \
                     another port in `store` (MASTER_PORT)"
                ),
            ),
            io::ErrorKind::AddrNotAvailable => elsewhere(error),
            _ => Error::from(error).during(format_args!("serving the store at {at}")),
        })?;
        Ok(Self::on(Arc::new(store.until(deadline)), settings, deadline))
    }

    fn on(store: Arc<dyn Store>, settings: &Settings, deadline: Instant) -> Self {
        let prefix = settings.job().map_or("tenon".into(), |job| format!("tenon/{job}"));
        Self { store: PrefixStore::new(prefix, store), deadline, _scratch: None }
    }

    pub(super) fn take_ticket(&self) -> Result<i64> {
        block_on(self.store.add("clock", 1), self.deadline)
    }

    pub(super) fn clock(&self) -> Result<i64> {
        block_on(self.store.add("clock", 0), self.deadline)
    }

    pub(super) fn leader(&self) -> Result<Option<Record>> {
        self.read("leader")
    }

    pub(super) fn set_leader(&self, record: &Record) -> Result<()> {
        self.write("leader", record)
    }

    pub(super) fn outsider(&self) -> Result<Option<Outsider>> {
        self.read("outsider")
    }

    /// Moves the clock too, which is what makes rank 0 look.
    pub(super) fn set_outsider(&self, outsider: &Outsider) -> Result<()> {
        self.write("outsider", outsider)?;
        self.take_ticket().map(drop)
    }

    /// Whatever does not parse was left by someone else, and will be overwritten.
    fn read<T: for<'a> Deserialize<'a>>(&self, name: &str) -> Result<Option<T>> {
        const MAX_VALUE: usize = 1 << 10;
        let value = block_on(self.store.get(name), self.deadline)?;
        Ok(value.filter(|v| v.len() <= MAX_VALUE).and_then(|v| postcard::from_bytes(&v).ok()))
    }

    fn write(&self, name: &str, value: &impl Serialize) -> Result<()> {
        block_on(self.store.set(name, &encode(value)), self.deadline)
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("derived records have known lengths")
}
