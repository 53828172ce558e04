//! The keys that rendezvous keeps in the store.
//!
//! | Key | Written by | Holds |
//! |---|---|---|
//! | `clock` | every other rank | the ticket counter, which only grows |
//! | `leader` | rank 0 | a [`LeaderRecord`] |
//! | `outsider` | a rank that cannot verify the record | an [`AuthFailure`] |
//! | `members` | the leader, whenever the job forms or grows | a [`MembersRecord`] |
//!
//! Each job has its own set of them, under a prefix made of its `job` name and of the launch that
//! gave it its ranks. A store that rank 0 serves also has the key [`OWNER`], which holds that
//! rank's prefix, so that other jobs that want the port know to wait for it. `members` is also
//! written under the `job` name alone, for newcomers that are not of the launch.
//!
//! A follower first takes a *ticket*, by adding one to the counter. Rank 0 rewrites its record
//! whenever the counter changes, and includes the counter's value. A record whose counter has
//! reached a follower's ticket was written after that follower started, so no rank connects to an
//! address left by an earlier run, and nothing needs to be cleaned up.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tenon_transport_core::{Error, ErrorKind, Result};

use super::messages::{self, rejection};
use super::{GRACE, pause};
use crate::auth::{JobKey, Nonce};
use crate::config::{JobSettings, StoreChoice};
use crate::net::encode;
use crate::store::{
    FileStore, PrefixStore, Store, StoreAddress, TcpStore, TempFolder, block_on, file_name,
};
use crate::{WIRE_VERSION, clock};

const OWNER: &str = "tenon/owner";

/// Rank 0's addresses. The layouts of this, [`MembersRecord`] and [`AuthFailure`] must stay the same
/// in every wire version, since they are how ranks find out that their versions differ.
#[derive(Serialize, Deserialize)]
pub(super) struct LeaderRecord {
    pub version: u8,
    pub job: Nonce,
    pub counter: i64,
    pub addresses: Vec<SocketAddr>,
    proof: [u8; 32],
}

impl LeaderRecord {
    pub(super) fn new(key: &JobKey, job: Nonce, counter: i64, addresses: Vec<SocketAddr>) -> Self {
        let record = Self { version: WIRE_VERSION, job, counter, addresses, proof: [0; 32] };
        Self { proof: key.prove(&[b"leader", &record.signed()]), ..record }
    }

    /// The job's key, if the record was made with `secret` and our wire version.
    pub(super) fn verify(&self, secret: &[u8]) -> Option<JobKey> {
        let key = JobKey::derive(secret, &self.job);
        let genuine = key.verify(&[b"leader", &self.signed()], &self.proof);
        (genuine && self.version == WIRE_VERSION).then_some(key)
    }

    fn signed(&self) -> Vec<u8> {
        encode(&(self.version, self.job, self.counter, &self.addresses))
    }
}

/// Where the ranks of the latest job on a store answered newcomers. They may have ended, and their
/// ports may have passed to another job's ranks.
#[derive(Serialize, Deserialize)]
pub(crate) struct MembersRecord {
    /// The nonce of the job's first world, which its ranks' answers carry.
    pub run: Nonce,
    pub addresses: Vec<Vec<SocketAddr>>,
}

/// Left in the store by a rank that cannot verify the [`LeaderRecord`], because its secret or its
/// wire version differs. It cannot be authenticated, so it carries no text for rank 0 to print.
#[derive(Serialize, Deserialize)]
pub(super) struct AuthFailure {
    pub job: Nonce,
    pub rank: usize,
    pub version: u8,
}

/// Typed access to one job's keys in the store.
pub(crate) struct RendezvousKeys {
    store: PrefixStore,
    /// The same store without this job's prefix.
    whole: Arc<dyn Store>,
    prefix: String,
    deadline: Instant,
    /// Keeps a temporary store's folder from being removed.
    _temp_folder: Option<TempFolder>,
}

impl RendezvousKeys {
    /// Opens the store as a client. No operation will outlast `deadline`.
    pub(crate) fn open(
        settings: &JobSettings,
        choice: &StoreChoice,
        deadline: Instant,
    ) -> Result<Self> {
        let mut temp_folder = None;
        let store: Arc<dyn Store> = match choice {
            StoreChoice::Given(store) => store.clone(),
            StoreChoice::Hosted(address) | StoreChoice::Launcher(address) => {
                Arc::new(TcpStore::at(address.clone()).until(deadline))
            }
            StoreChoice::File(folder) => Arc::new(FileStore::open(folder)?.until(deadline)),
            StoreChoice::TempFolder(folder) => {
                temp_folder = Some(TempFolder::enter(folder, deadline)?);
                Arc::new(FileStore::open(folder)?.until(deadline))
            }
            #[cfg(feature = "redis")]
            StoreChoice::Redis(url) => {
                Arc::new(crate::store::RedisStore::at(url.clone())?.until(deadline))
            }
        };
        Ok(Self { _temp_folder: temp_folder, ..Self::on(store, settings, deadline) })
    }

    /// Serves the store until the result is dropped. If another job is using the port, this waits
    /// for it until `give_up`. An error that blames rank 0 means that the port is taken, perhaps by
    /// another rank 0 of this job.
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
        let candidates = at.to_bind(settings.ip_interface()).map_err(elsewhere)?;
        let started = clock::now();
        // The port's owner may be just starting or stopping, so it gets a moment to write `OWNER`.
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
            let owner =
                Self::on(client, settings, named_by).belongs_to_another_job().ok().flatten();
            let now = clock::now();
            match owner {
                Some(true) if now >= give_up => {
                    return Err(messages::store_held(format_args!(
                        "it is still connecting at {at}"
                    )));
                }
                Some(true) => named_by = now + GRACE,
                None if now < named_by => {}
                _ => return Err(port_in_use(at)),
            }
            pause(started, named_by)?;
        };
        let keys = Self::on(Arc::new(store.until(deadline)), settings, deadline);
        block_on(keys.whole.set(OWNER, keys.prefix.as_bytes()), deadline)?;
        Ok(keys)
    }

    fn on(whole: Arc<dyn Store>, settings: &JobSettings, deadline: Instant) -> Self {
        let prefix = Self::prefixes(settings).swap_remove(0);
        let store = PrefixStore::new(&prefix, whole.clone());
        Self { store, whole, prefix, deadline, _temp_folder: None }
    }

    /// The prefix of the job's keys, and then the prefix without its launch, if that differs.
    pub(crate) fn prefixes(settings: &JobSettings) -> Vec<String> {
        let named = settings.job().map_or("tenon".into(), |job| format!("tenon/{job}"));
        let launch = settings.launch().filter(|launch| launch.gave_rank);
        // No `job` name can hold a `=`.
        let launched = launch.map(|launch| format!("{named}/launch={}", file_name(&launch.name)));
        launched.into_iter().chain([named]).collect()
    }

    pub(crate) fn members(&self) -> Result<Option<MembersRecord>> {
        let value = block_on(self.store.get("members"), self.deadline)?;
        Ok(value.and_then(|value| postcard::from_bytes(&value).ok()))
    }

    pub(crate) fn set_members(&self, prefix: &str, members: &MembersRecord) -> Result<()> {
        block_on(self.whole.set(&format!("{prefix}/members"), &encode(members)), self.deadline)
    }

    /// Whether the rank 0 that serves the store belongs to another job; `None` if it has not yet
    /// written [`OWNER`].
    pub(super) fn belongs_to_another_job(&self) -> Result<Option<bool>> {
        let owner = block_on(self.whole.get(OWNER), self.deadline)?;
        Ok(owner.map(|owner| owner != self.prefix.as_bytes()))
    }

    pub(super) fn take_ticket(&self) -> Result<i64> {
        block_on(self.store.add("clock", 1), self.deadline)
    }

    pub(super) fn counter(&self) -> Result<i64> {
        block_on(self.store.add("clock", 0), self.deadline)
    }

    pub(super) fn leader(&self) -> Result<Option<LeaderRecord>> {
        self.read("leader")
    }

    pub(super) fn set_leader(&self, record: &LeaderRecord) -> Result<()> {
        self.write("leader", record)
    }

    pub(super) fn auth_failure(&self) -> Result<Option<AuthFailure>> {
        self.read("outsider")
    }

    /// Also advances the counter, since rank 0 reads the other keys only when that changes.
    pub(super) fn set_auth_failure(&self, auth_failure: &AuthFailure) -> Result<()> {
        self.write("outsider", auth_failure)?;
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
    rejection(0, message)
}
