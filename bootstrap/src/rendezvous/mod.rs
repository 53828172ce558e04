//! How ranks find each other and agree that they are one job.
//!
//! The store serves only to find rank 0, the *leader* (`keys`). Every other rank, a *follower*,
//! dials it, and the rest is rounds of all-gather over those connections. The first round
//! (`join_round`) also checks that the ranks agree. A round ends the same way on every rank that
//! took part: with all the parts, or with the first error that rank 0 heard of. Every wait has a
//! deadline.

mod follower;
#[cfg(test)]
mod golden;
mod join_round;
mod keys;
mod latecomer;
mod leader;
mod messages;
mod publisher;
#[cfg(test)]
pub(crate) mod tests;

use std::time::{Duration, Instant};
use std::{mem, thread};

use follower::Follower;
use join_round::{JoinRound, Joined};
use keys::RendezvousKeys;
use leader::Leader;
use messages::{Agreed, JoinRequest, MAX_PART, MAX_RANK_INFO, Request, RosterEntry};
use tenon_transport_core::{Error, ErrorKind, Result};

use crate::auth::{self, Endpoint, JobKey, Listeners};
use crate::config::{Config, Environment, JobSettings, StoreChoice, Unresolved};
use crate::control::{Control, Parameters};
use crate::members::{Member, Members};
use crate::{clock, interrupt, net};

/// How long a rank that has failed keeps trying to reach ranks that may not have started yet.
const LINGER: Duration = Duration::from_secs(2);
/// How long to wait for a rank that should answer at once.
const GRACE: Duration = Duration::from_secs(1);

/// The back-off between two polls of a store in which nothing has changed for `idle`.
fn pause_after(idle: Duration) -> Duration {
    (idle / 8).clamp(Duration::from_millis(1), Duration::from_millis(100))
}

/// Sleeps between two polls of a store, for a rank that began to wait at `since`.
fn pause(since: Instant, deadline: Instant) -> Result<()> {
    let now = clock::now();
    let pause = pause_after(now - since).min(deadline.saturating_duration_since(now));
    clock::sleep(pause, thread::sleep);
    interrupt::check()
}

/// Finds the other ranks, and gathers every rank's info.
///
/// `prepare` opens whatever this rank needs, and returns that with its rank info, of at most 4 KiB.
/// If it fails, or `config` is wrong, the other ranks are sent the error if they can be reached.
pub(crate) fn start<T>(
    config: &Config,
    prepare: impl FnOnce(&JobSettings) -> Result<(T, Vec<u8>)>,
) -> Result<(Rendezvous, T)> {
    start_in(&Environment::of_process(), config, prepare)
}

fn start_in<T>(
    env: &Environment,
    config: &Config,
    prepare: impl FnOnce(&JobSettings) -> Result<(T, Vec<u8>)>,
) -> Result<(Rendezvous, T)> {
    let settings = config.resolve(env).map_err(|Unresolved { error, fallback }| {
        fallback.inspect(|settings| report(settings, open_keys(settings, clock::now()), &error));
        error
    })?;
    let interface = settings.ip_interface();
    tracing::info!("using {interface}, because {}", interface.reason());

    // The store's port is bound first, before the kernel can give it to another socket as an
    // ephemeral port.
    let deadline = clock::now() + settings.timeout();
    let keys = open_keys(&settings, deadline);
    let ready = keys.as_ref().map_err(Error::clone).and_then(|_| {
        let (prepared, info) = prepare(&settings)?;
        let listeners = settings.store().map(|_| Listeners::open(interface)).transpose()?;
        Ok((prepared, check_size(MAX_RANK_INFO, info)?, listeners.unwrap_or_default()))
    });
    match ready {
        Ok((prepared, info, listeners)) => {
            Ok((Rendezvous::first_round(settings, keys?, listeners, info, deadline)?, prepared))
        }
        Err(error) => {
            report(&settings, keys, &error);
            Err(error)
        }
    }
}

/// Rank 0's handle on the store; `None` for other ranks, and in a world of one. If another job is
/// using the store's port, it waits for the port until `give_up`.
fn open_keys(settings: &JobSettings, give_up: Instant) -> Result<Option<RendezvousKeys>> {
    let deadline = clock::now() + settings.timeout() + LINGER;
    match settings.store().filter(|_| settings.rank() == 0) {
        Some(StoreChoice::Hosted(address)) => {
            RendezvousKeys::host(settings, address, give_up, deadline).map(Some)
        }
        store => store.map(|store| RendezvousKeys::open(settings, store, deadline)).transpose(),
    }
}

/// Passes this rank's own error to the others, as far as that can be done in about [`LINGER`].
fn report(settings: &JobSettings, keys: Result<Option<RendezvousKeys>>, error: &Error) {
    let request = JoinRequest::new(settings, this_member(settings, vec![]), Err(error.clone()));
    let deadline = clock::now() + LINGER.min(settings.timeout());
    match (keys, settings.store()) {
        (Ok(Some(keys)), Some(store)) => {
            let keys = match store {
                StoreChoice::Hosted(_) => Ok(keys),
                // Someone else's store may never answer, so it gets the shorter deadline.
                _ => RendezvousKeys::open(settings, store, deadline),
            };
            // The error to report may itself be that no port in `ports` is free.
            let interface = settings.ip_interface();
            let _ = Listeners::open(interface)
                .or_else(|_| Listeners::open(&interface.clone().with_ports(None)))
                .and_then(|listeners| JoinRound::open(settings, keys?, listeners, request))
                .map(|join_round| join_round.run(deadline));
        }
        // This rank 0 has no store, and no other rank 0 of its job can have taken the port.
        (Err(error), _) if error.ranks().is_empty() => {}
        (_, Some(store)) => {
            let endpoint = Endpoint { rank: settings.rank(), addresses: vec![] };
            if let Ok((follower, _)) = Follower::find(settings, store, endpoint, deadline) {
                follower.send_error(&Request::Join(request));
            }
        }
        (_, None) => {}
    }
}

fn this_member(settings: &JobSettings, addresses: Vec<std::net::SocketAddr>) -> Member {
    let host = settings.node().map_or_else(net::host_name, String::from);
    Member { host, pid: std::process::id(), addresses }
}

fn check_size(limit: usize, bytes: Vec<u8>) -> Result<Vec<u8>> {
    if bytes.len() > limit {
        let length = bytes.len();
        let message = format!("{length} bytes of start-up data are over the limit of {limit}");
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    Ok(bytes)
}

enum Role {
    Alone,
    Leader(Leader),
    Follower(Follower),
    /// A round failed, and the connections are closed.
    Failed(Error),
}

/// A rendezvous that every rank has joined. The ranks are still connected through rank 0.
pub(crate) struct Rendezvous {
    settings: JobSettings,
    members: Members,
    key: JobKey,
    infos: Vec<Vec<u8>>,
    shortest_heartbeat: Duration,
    listeners: Listeners,
    role: Role,
}

impl Rendezvous {
    fn first_round(
        settings: JobSettings,
        keys: Option<RendezvousKeys>,
        listeners: Listeners,
        info: Vec<u8>,
        deadline: Instant,
    ) -> Result<Self> {
        let member = this_member(&settings, listeners.addresses());
        let endpoint = Endpoint { rank: settings.rank(), addresses: member.addresses.clone() };
        let own = JoinRequest::new(&settings, member, Ok(info));
        let (mut role, key, listeners, roster) = match (keys, settings.store()) {
            (Some(keys), _) => {
                let join_round = JoinRound::open(&settings, keys, listeners, own)?;
                let Joined { mut leader, listeners, key, roster } =
                    join_round.run(deadline).map_err(|(error, displaced)| {
                        if displaced {
                            report(&settings, Ok(None), &error);
                        }
                        error
                    })?;
                if let Err(error) = leader.broadcast(&roster) {
                    leader.abort(&error);
                    return Err(error);
                }
                (Role::Leader(leader), key, listeners, roster)
            }
            (None, Some(store)) => {
                let (mut follower, key) = Follower::find(&settings, store, endpoint, deadline)?;
                let roster: Vec<RosterEntry> = follower.ask(&Request::Join(own), deadline)?;
                (Role::Follower(follower), key, listeners, roster)
            }
            (None, None) => {
                let key = JobKey::derive(settings.secret(), &auth::nonce()?);
                (Role::Alone, key, listeners, vec![own.check(0, &mut Agreed::default())?])
            }
        };
        let heartbeats = roster.iter().map(|entry| entry.heartbeat);
        let shortest_heartbeat = heartbeats.fold(settings.heartbeat(), Duration::min);
        let (members, infos): (Vec<_>, _) = roster.into_iter().map(|e| (e.member, e.info)).unzip();
        let members = Members::from_iter(members);
        if let Role::Follower(follower) = &mut role {
            follower.set_leader_name(&members);
        }
        tracing::info!("{} has joined a world of {}", members.name(settings.rank()), members.len());
        Ok(Self { settings, members, key, infos, shortest_heartbeat, listeners, role })
    }

    pub(crate) fn settings(&self) -> &JobSettings {
        &self.settings
    }

    pub(crate) fn members(&self) -> &Members {
        &self.members
    }

    pub(crate) fn key(&self) -> &JobKey {
        &self.key
    }

    /// What each rank's `prepare` returned.
    pub(crate) fn infos(&self) -> &[Vec<u8>] {
        &self.infos
    }

    /// One more all-gather, of at most 1 MiB a rank. An error from any rank becomes everyone's, and
    /// ends the rendezvous.
    pub(crate) fn exchange(&mut self, mine: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let mine = mine.and_then(|part| check_size(MAX_PART, part));
        let own_error = mine.as_ref().err().cloned();
        self.round(mine).map_err(|shared| own_error.unwrap_or(shared))
    }

    /// Starts the control thread, and returns once every rank's links to its neighbours are up.
    pub(crate) fn into_control(mut self, wake: Box<dyn Fn() + Send + Sync>) -> Result<Control> {
        let parameters = Parameters {
            settings: &self.settings,
            members: &self.members,
            key: &self.key,
            shortest_heartbeat: self.shortest_heartbeat,
        };
        let control = Control::start(&parameters, mem::take(&mut self.listeners), wake);
        let linked = control.as_ref().map_err(Error::clone).and_then(Control::wait_for_links);
        self.round(linked.map(|()| Vec::new()))?;
        control
    }

    /// Runs one all-gather. On failure it returns the error that rank 0 chose for all ranks, even
    /// if `mine` is an error too.
    fn round(&mut self, mine: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let outcome = match (mem::replace(&mut self.role, Role::Alone), mine) {
            (Role::Alone, mine) => mine.map(|part| (Role::Alone, vec![part])),
            (Role::Failed(error), _) => Err(error),
            (Role::Leader(mut leader), mine) => {
                let parts = leader.gather(mine, &self.members);
                match parts.and_then(|parts| leader.broadcast(&parts).map(|()| parts)) {
                    Ok(parts) => Ok((Role::Leader(leader), parts)),
                    Err(error) => {
                        leader.abort(&error);
                        Err(error)
                    }
                }
            }
            (Role::Follower(follower), Err(error)) => {
                Err(follower.send_error(&Request::Exchange(Err(error.clone()))).unwrap_or(error))
            }
            (Role::Follower(mut follower), mine) => {
                let deadline = clock::now() + self.settings.timeout();
                let parts = follower.ask(&Request::Exchange(mine), deadline);
                parts.map(|parts| (Role::Follower(follower), parts))
            }
        };
        let (role, parts) = outcome.inspect_err(|error| self.role = Role::Failed(error.clone()))?;
        self.role = role;
        Ok(parts)
    }
}
