//! How ranks find each other and agree that they are one job.
//!
//! The store serves only to find rank 0 (`board`). Every other rank dials it, and the rest is
//! rounds of all-gather over those connections. A round ends the same way on every rank that took
//! part: with all the parts, or with the first error that rank 0 heard of. Every wait has a
//! deadline.

mod admission;
mod board;
mod follower;
#[cfg(test)]
mod golden;
mod leader;
mod messages;
mod occupancy;
#[cfg(test)]
pub(crate) mod tests;

use std::time::{Duration, Instant};
use std::{mem, thread};

use admission::{Admission, Admitted};
use board::Board;
use follower::Follower;
use leader::Leader;
use messages::{Agreed, Application, Entry, MAX_CARD, MAX_PART, Request};
use tenon_transport_core::{Error, ErrorKind, Result};

use crate::auth::{self, JobKey, Listeners, Party};
use crate::config::{Config, Environment, JobSettings, StoreChoice, Unresolved};
use crate::control::{Charter, Control};
use crate::members::{Member, Members};
use crate::{clock, interrupt, net};

/// How long a rank that has failed keeps trying to reach ranks that may not have started yet.
const LINGER: Duration = Duration::from_secs(2);
/// How long to wait for a rank that should answer at once.
const GRACE: Duration = Duration::from_secs(1);

/// How long to leave the store alone when nothing has changed in it for `idle`.
fn pause_after(idle: Duration) -> Duration {
    (idle / 8).clamp(Duration::from_millis(1), Duration::from_millis(100))
}

/// Sleeps between two looks at a store, for a rank that has been waiting `since` then.
fn pause(since: Instant, deadline: Instant) -> Result<()> {
    let now = clock::now();
    let pause = pause_after(now - since).min(deadline.saturating_duration_since(now));
    clock::sleep(pause, thread::sleep);
    interrupt::check()
}

/// Finds the other ranks, and swaps cards with them.
///
/// `prepare` opens whatever this rank needs, and returns that with its card of at most 4 KiB. If
/// it fails, or `config` is wrong, the other ranks are told if they can be.
pub(crate) fn meet<T>(
    config: &Config,
    prepare: impl FnOnce(&JobSettings) -> Result<(T, Vec<u8>)>,
) -> Result<(Meeting, T)> {
    meet_in(&Environment::of_process(), config, prepare)
}

fn meet_in<T>(
    env: &Environment,
    config: &Config,
    prepare: impl FnOnce(&JobSettings) -> Result<(T, Vec<u8>)>,
) -> Result<(Meeting, T)> {
    let settings = config.resolve(env).map_err(|Unresolved { error, fallback }| {
        fallback.inspect(|settings| report(settings, open_board(settings, clock::now()), &error));
        error
    })?;
    let interface = settings.ip_interface();
    tracing::info!("using {interface}, because {}", interface.reason());

    // The store's port is claimed first, before anything else can be given it by chance.
    let deadline = clock::now() + settings.timeout();
    let board = open_board(&settings, deadline);
    let ready = board.as_ref().map_err(Error::clone).and_then(|_| {
        let (prepared, card) = prepare(&settings)?;
        let listeners = settings.store().map(|_| Listeners::open(interface)).transpose()?;
        Ok((prepared, within(MAX_CARD, card)?, listeners.unwrap_or_default()))
    });
    match ready {
        Ok((prepared, card, listeners)) => {
            Ok((Meeting::convene(settings, board?, listeners, card, deadline)?, prepared))
        }
        Err(error) => {
            report(&settings, board, &error);
            Err(error)
        }
    }
}

/// Rank 0's view of the store; `None` for other ranks, and in a world of one. It waits until
/// `give_up` for a port at which another job is meeting.
fn open_board(settings: &JobSettings, give_up: Instant) -> Result<Option<Board>> {
    let deadline = clock::now() + settings.timeout() + LINGER;
    match settings.store().filter(|_| settings.rank() == 0) {
        Some(StoreChoice::Hosted(address)) => {
            Board::host(settings, address, give_up, deadline).map(Some)
        }
        store => store.map(|store| Board::visit(settings, store, deadline)).transpose(),
    }
}

/// Passes this rank's own error to the others, as far as that can be done in about [`LINGER`].
fn report(settings: &JobSettings, board: Result<Option<Board>>, error: &Error) {
    let application = Application::new(settings, introduce(settings, vec![]), Err(error.clone()));
    let deadline = clock::now() + LINGER.min(settings.timeout());
    match (board, settings.store()) {
        (Ok(Some(board)), Some(store)) => {
            let board = match store {
                StoreChoice::Hosted(_) => Ok(board),
                // Someone else's store may never answer, so it gets the shorter deadline.
                _ => Board::visit(settings, store, deadline),
            };
            // The trouble may be that `ports` has none left.
            let interface = settings.ip_interface();
            let _ = Listeners::open(interface)
                .or_else(|_| Listeners::open(&interface.clone().with_ports(None)))
                .and_then(|listeners| Admission::open(settings, board?, listeners, application))
                .map(|admission| admission.run(deadline));
        }
        // This rank 0 has no store, and no other rank 0 of its job can have taken the port.
        (Err(error), _) if error.ranks().is_empty() => {}
        (_, Some(store)) => {
            let party = Party { rank: settings.rank(), addresses: vec![] };
            if let Ok((follower, _)) = Follower::find(settings, store, party, deadline) {
                follower.confess(&Request::Join(application));
            }
        }
        (_, None) => {}
    }
}

fn introduce(settings: &JobSettings, addresses: Vec<std::net::SocketAddr>) -> Member {
    let host = settings.node().map_or_else(net::host_name, String::from);
    Member { host, pid: std::process::id(), addresses }
}

fn within(limit: usize, bytes: Vec<u8>) -> Result<Vec<u8>> {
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

/// All ranks have met, and are still connected through rank 0.
pub(crate) struct Meeting {
    settings: JobSettings,
    members: Members,
    key: JobKey,
    cards: Vec<Vec<u8>>,
    shortest_heartbeat: Duration,
    listeners: Listeners,
    role: Role,
}

impl Meeting {
    fn convene(
        settings: JobSettings,
        board: Option<Board>,
        listeners: Listeners,
        card: Vec<u8>,
        deadline: Instant,
    ) -> Result<Self> {
        let member = introduce(&settings, listeners.addresses());
        let party = Party { rank: settings.rank(), addresses: member.addresses.clone() };
        let own = Application::new(&settings, member, Ok(card));
        let (mut role, key, listeners, roster) = match (board, settings.store()) {
            (Some(board), _) => {
                let admission = Admission::open(&settings, board, listeners, own)?;
                let Admitted { mut leader, listeners, key, roster } =
                    admission.run(deadline).map_err(|(error, displaced)| {
                        if displaced {
                            report(&settings, Ok(None), &error);
                        }
                        error
                    })?;
                if let Err(error) = leader.broadcast(&roster) {
                    leader.dismiss(&error);
                    return Err(error);
                }
                (Role::Leader(leader), key, listeners, roster)
            }
            (None, Some(store)) => {
                let (mut follower, key) = Follower::find(&settings, store, party, deadline)?;
                let roster: Vec<Entry> = follower.ask(&Request::Join(own), deadline)?;
                (Role::Follower(follower), key, listeners, roster)
            }
            (None, None) => {
                let key = JobKey::derive(settings.secret(), &auth::nonce()?);
                (Role::Alone, key, listeners, vec![own.check(0, &mut Agreed::default())?])
            }
        };
        let heartbeats = roster.iter().map(|entry| entry.heartbeat);
        let shortest_heartbeat = heartbeats.fold(settings.heartbeat(), Duration::min);
        let (members, cards): (Vec<_>, _) = roster.into_iter().map(|e| (e.member, e.card)).unzip();
        let members = Members::from_iter(members);
        if let Role::Follower(follower) = &mut role {
            follower.learn_names(&members);
        }
        tracing::info!("{} has met a world of {}", members.name(settings.rank()), members.len());
        Ok(Self { settings, members, key, cards, shortest_heartbeat, listeners, role })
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
    pub(crate) fn cards(&self) -> &[Vec<u8>] {
        &self.cards
    }

    /// One more all-gather, of at most 1 MiB a rank. An error from any rank becomes everyone's,
    /// and ends the meeting.
    pub(crate) fn exchange(&mut self, mine: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let mine = mine.and_then(|part| within(MAX_PART, part));
        let own_error = mine.as_ref().err().cloned();
        self.round(mine).map_err(|verdict| own_error.unwrap_or(verdict))
    }

    /// Starts the control thread, and returns once every rank's links to its neighbours are up.
    pub(crate) fn into_control(mut self, wake: Box<dyn Fn() + Send + Sync>) -> Result<Control> {
        let charter = Charter {
            settings: &self.settings,
            members: &self.members,
            key: &self.key,
            shortest_heartbeat: self.shortest_heartbeat,
        };
        let control = Control::start(&charter, mem::take(&mut self.listeners), wake);
        let linked = control.as_ref().map_err(Error::clone).and_then(Control::wait_for_links);
        self.round(linked.map(|()| Vec::new()))?;
        control
    }

    /// Fails with the job's verdict, even if `mine` is an error too.
    fn round(&mut self, mine: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let outcome = match (mem::replace(&mut self.role, Role::Alone), mine) {
            (Role::Alone, mine) => mine.map(|part| (Role::Alone, vec![part])),
            (Role::Failed(error), _) => Err(error),
            (Role::Leader(mut leader), mine) => {
                let parts = leader.gather(mine, &self.members);
                match parts.and_then(|parts| leader.broadcast(&parts).map(|()| parts)) {
                    Ok(parts) => Ok((Role::Leader(leader), parts)),
                    Err(error) => {
                        leader.dismiss(&error);
                        Err(error)
                    }
                }
            }
            (Role::Follower(follower), Err(error)) => {
                Err(follower.confess(&Request::Exchange(Err(error.clone()))).unwrap_or(error))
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
