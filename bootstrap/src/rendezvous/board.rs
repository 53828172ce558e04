//! The keys that rendezvous keeps in the store.
//!
//! | JobKey | Written by | Holds |
//! |---|---|---|
//! | `clock` | every other rank | a counter that only grows |
//! | `leader` | rank 0 | a [`Record`] |
//! | `outsider` | a rank that cannot verify the record | its rank and wire version |
//!
//! Each job has its own set of them, under a prefix made of its `job` name and of the launch that
//! gave it its ranks. A store that rank 0 serves also has the key [`OWNER`], which holds that
//! rank's prefix, so that other jobs that want the port know to wait for it.
//!
//! Nothing is ever cleaned up, and nothing needs to be. A record whose clock has reached a rank's
//! ticket was written after that rank started, so the rank never connects to a stale address.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tenon_transport_core::{Error, ErrorKind, Result};

use super::messages::{self, refusal};
use super::{GRACE, pause};
use crate::auth::{JobKey, Nonce};
use crate::config::{JobSettings, StoreChoice};
use crate::store::{
    FileStore, PrefixStore, Scratch, Store, StoreAddress, TcpStore, block_on, file_name,
};
use crate::{WIRE_VERSION, clock};

const OWNER: &str = "tenon/owner";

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
    pub(super) fn new(key: &JobKey, job: Nonce, clock: i64, addresses: Vec<SocketAddr>) -> Self {
        let record = Self { version: WIRE_VERSION, job, clock, addresses, proof: [0; 32] };
        Self { proof: key.prove(&[b"leader", &record.signed()]), ..record }
    }

    /// The job's key, if the record was made with `secret` and our wire version.
    pub(super) fn unlock(&self, secret: &[u8]) -> Option<JobKey> {
        let key = JobKey::derive(secret, &self.job);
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
    /// The same store without this job's prefix.
    whole: Arc<dyn Store>,
    prefix: String,
    /// Where this process serves the store, if it does.
    served_at: Vec<SocketAddr>,
    deadline: Instant,
    /// Keeps a temporary store's folder in being.
    _scratch: Option<Scratch>,
}

impl Board {
    /// No operation will outlast `deadline`.
    pub(super) fn visit(
        settings: &JobSettings,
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
                Arc::new(crate::store::RedisStore::at(url.clone())?.until(deadline))
            }
        };
        Ok(Self { _scratch: scratch, ..Self::on(store, settings, deadline) })
    }

    /// Serves the store for as long as the board lives. If another job is meeting at the port, this
    /// waits for it until `give_up`. An error that blames rank 0 means that the port is taken,
    /// perhaps by a rank 0 of this job.
    pub(super) fn host(
        settings: &JobSettings,
        at: &StoreAddress,
        give_up: Instant,
        deadline: Instant,
    ) -> Result<Self> {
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
        let started = clock::now();
        // The port's owner may be just starting or stopping, so it gets a moment to name itself.
        let mut named_by = started + GRACE;
        let store = loop {
            match TcpStore::bind(&candidates) {
                Ok(store) => break store,
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {
                    return Err(elsewhere(error));
                }
                Err(error) => {
                    return Err(
                        Error::from(error).during(format_args!("serving the store at {at}"))
                    );
                }
            }
            let client = Arc::new(TcpStore::at(at.clone()).until(named_by));
            let owner = Self::on(client, settings, named_by).is_another_jobs().ok().flatten();
            let now = clock::now();
            match owner {
                Some(true) if now >= give_up => {
                    return Err(messages::held(format_args!("it is still meeting at {at}")));
                }
                Some(true) => named_by = now + GRACE,
                None if now < named_by => {}
                _ => return Err(port_in_use(at)),
            }
            pause(started, named_by)?;
        };
        let served_at = store.served_at().to_vec();
        let board =
            Self { served_at, ..Self::on(Arc::new(store.until(deadline)), settings, deadline) };
        block_on(board.whole.set(OWNER, board.prefix.as_bytes()), deadline)?;
        Ok(board)
    }

    fn on(whole: Arc<dyn Store>, settings: &JobSettings, deadline: Instant) -> Self {
        let launch = settings.launch().filter(|launch| launch.gave_rank);
        // No `job` name can hold a `=`.
        let launch = launch.map(|launch| format!("launch={}", file_name(&launch.name)));
        let parts = [Some("tenon"), settings.job(), launch.as_deref()];
        let prefix = parts.into_iter().flatten().collect::<Vec<_>>().join("/");
        let store = PrefixStore::new(&prefix, whole.clone());
        Self { store, whole, prefix, served_at: Vec::new(), deadline, _scratch: None }
    }

    pub(super) fn served_at(&self) -> &[SocketAddr] {
        &self.served_at
    }

    /// Whether the rank 0 that serves the store is of another job; `None` if it has not said.
    pub(super) fn is_another_jobs(&self) -> Result<Option<bool>> {
        let owner = block_on(self.whole.get(OWNER), self.deadline)?;
        Ok(owner.map(|owner| owner != self.prefix.as_bytes()))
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

fn port_in_use(at: &StoreAddress) -> Error {
    let message = format!(
        "the store's port at {at} is in use: either two ranks have the number 0, or another job \
         holds the store, or another program the port; give every process its own rank, or choose \
         another port in `store` (MASTER_PORT)"
    );
    refusal(0, message)
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("derived records have known lengths")
}
