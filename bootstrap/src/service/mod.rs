//! The *service*: a thread on each rank that answers processes outside the job, which are
//! newcomers and `tenon inspect`. It lasts for as long as the process has any world of the job, so
//! its addresses stay the same when the job grows. It never changes the state of a world.
//!
//! An outsider finds a rank by a `datagram`, in a `search`, or through the `local` socket. It then
//! connects as a `client`, proves the secret, and exchanges `messages` with the rank's `server`.

mod client;
mod datagram;
pub(crate) mod local;
mod messages;
mod responder;
mod search;
mod server;
mod world;

use std::net::SocketAddr;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

pub(crate) use client::Client;
pub(crate) use datagram::Standing;
pub(crate) use messages::{Application, Reply, Request};
use mio::Poll;
pub(crate) use search::{Search, Sighting};
use serde::{Deserialize, Serialize};
use server::{Server, State};
use tenon_transport_core::Result;
pub(crate) use world::{Listing, World};
pub use world::{Losses, Observer};

use crate::auth::{self, JobKey, Nonce};
use crate::config::JobSettings;
use crate::net::PollThread;
use crate::rendezvous::RendezvousKeys;
use crate::{lock, net};

/// What all the worlds of one job share. The leader's is passed to the others at each rendezvous.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct JobIdentity {
    /// The nonce of the job's first world, from which the service's key is derived.
    pub run: Nonce,
    /// What stands in for the secret, if there is none, when the job is inspected. An outsider can
    /// get it only from the `local` socket.
    pub token: Nonce,
    /// Digests of its `job` name, and of the launch or the Slurm job that it started in.
    name: Nonce,
    launch: Nonce,
    /// Where in the store its members are recorded.
    pub prefixes: Vec<String>,
}

impl JobIdentity {
    pub(crate) fn new(settings: &JobSettings, run: Nonce) -> Result<Self> {
        let (name, launch) = datagram::digests(settings);
        let prefixes = RendezvousKeys::prefixes(settings);
        Ok(Self { run, token: auth::nonce()?, name, launch, prefixes })
    }
}

impl Listing {
    /// This rank's, in the world that has `settings`.
    pub(crate) fn new(service: &Service, settings: &JobSettings) -> Self {
        Self {
            rank: settings.rank(),
            host: settings.host(),
            pid: std::process::id(),
            process: net::this_process(),
            addresses: service.addresses.clone(),
            holds_store_port: service.holds_store_port,
        }
    }
}

/// What the service's thread shares with the rank's own.
struct Shared {
    settings: JobSettings,
    key: JobKey,
    state: Mutex<State>,
    /// Signalled whenever the thread has done something.
    changed: Condvar,
}

/// A running service. Dropping it closes its sockets, which sends waiting newcomers elsewhere.
pub(crate) struct Service {
    shared: Arc<Shared>,
    /// Where it listens for TCP and UDP. It is empty if `ports` had none left.
    addresses: Vec<SocketAddr>,
    /// Whether it also answers datagrams at the port of a store that rank 0 served.
    holds_store_port: bool,
    _thread: PollThread,
}

impl Service {
    /// Starts the thread for the job that began with the nonce `run`. It answers nobody until it is
    /// given a [`World`].
    pub(crate) fn start(settings: &JobSettings, run: Nonce) -> Result<Self> {
        let (key, state) = (JobKey::derive(settings.secret(), &run), Mutex::default());
        let shared =
            Arc::new(Shared { settings: settings.clone(), key, state, changed: Condvar::new() });
        let poll = Poll::new()?;
        let server = Server::open(shared.clone(), run, poll.registry())?;
        let (addresses, holds_store_port) = (server.addresses(), server.holds_store_port());
        let serve = Box::new(move |poll| server.run(poll));
        let thread = PollThread::spawn("tenon-service", poll, server::STOP, serve)?;
        Ok(Self { shared, addresses, holds_store_port, _thread: thread })
    }

    pub(crate) fn settings(&self) -> &JobSettings {
        &self.shared.settings
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.shared.state)
    }

    /// Waits for at most `limit` until `is_done` holds, and returns whether it does.
    pub(crate) fn wait(&self, limit: Duration, is_done: impl Fn(&State) -> bool) -> bool {
        let waited = self.shared.changed.wait_timeout_while(self.state(), limit, |it| !is_done(it));
        waited.is_ok_and(|(state, _)| is_done(&state))
    }
}
