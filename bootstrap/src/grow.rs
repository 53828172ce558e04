//! The members' side of growing: calling for newcomers, and making a new world with them.
//!
//! The new world has connections, devices and a control plane of its own, so nothing that goes
//! wrong with it touches the old one. The first member of the growing group leads. It chooses among
//! the newcomers that wait at its service, and invites them and the members to a rendezvous. Whether
//! the members then take the new world is for the engine to agree on.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use mio::Token;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tenon_transport_core::{Error, ErrorKind, Result};

use crate::config::MAX_SIZE;
use crate::job::{Equipment, Job};
use crate::presence::Presence;
use crate::rendezvous::{Entrant, Invitation};
use crate::service::{Reply, Service};
use crate::{auth, interrupt, net};

/// The longest that the leader waits for a newcomer between two collectives. The other members wait
/// for it in those, and so see failures and interrupts as in any call.
const SLICE: Duration = Duration::from_millis(20);
/// How long a newcomer has to accept its invitation, in case it has stopped while it waited. From then
/// on it has the heartbeat limit, as a member has, since opening devices can be slow.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a member in the rendezvous checks that its group and the newcomers are still there.
const WATCH_INTERVAL: Duration = Duration::from_millis(5);

/// The group that grows.
pub trait Growing {
    /// Each member's number in the job.
    fn members(&self) -> &[usize];

    /// This rank's place among them.
    fn rank(&self) -> usize;

    /// Gives every member the bytes of all.
    ///
    /// # Errors
    /// If the group fails.
    fn all_gather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Whether the group has failed.
    fn has_failed(&self) -> bool;
}

/// One attempt to make a new world.
#[derive(Debug)]
pub struct Attempt {
    /// The new world, if this member has come that far. Others may have, or may not.
    pub job: Result<Job>,
    /// The newcomers, who wait to hear how it ends.
    pub invitees: Invitees,
}

/// The newcomers of an [`Attempt`], as the leader knows them. On other members there are none. If
/// it is dropped, they go back to waiting.
#[derive(Default)]
pub struct Invitees {
    service: Option<Arc<Service>>,
    /// Each one's connection, and its number.
    invited: Vec<(Token, usize)>,
}

impl Presence {
    /// Waits until `until` for newcomers, and holds a rendezvous with those that have come by then.
    /// Returns `None`, on every member, if there are none. All members call it, and only the
    /// leader's `until` counts. `waker` makes the waker for the new control thread.
    ///
    /// # Errors
    /// If the group fails, or a member cannot open its devices. No member then has a new world.
    pub fn attempt(
        &self,
        group: &mut dyn Growing,
        until: Instant,
        waker: &mut dyn FnMut() -> Result<Waker>,
    ) -> Result<Option<Attempt>> {
        let Some((service, world)) = self.service()? else { return Ok(None) };
        let is_leader = group.rank() == 0;
        let chosen = loop {
            let mut chosen = Vec::new();
            if is_leader {
                let slice = SLICE.min(until.saturating_duration_since(Instant::now()));
                chosen = choose(&service, group.members(), until, slice);
            }
            match from_leader(group, Ok((!chosen.is_empty(), Instant::now() >= until)))? {
                (true, _) => break chosen,
                (false, true) => return Ok(None),
                (false, false) => {}
            }
        };

        let me = group.members()[group.rank()];
        let settings = service.settings().at(me, me + 1);
        let opened = waker()
            .and_then(|waker| Equipment::with_entrant(&self.origin.registry, &settings, waker))
            .map_err(|error| error.during(format_args!("grow on rank {me}")).blaming([me]));
        let invitation = opened.as_ref().map_err(Error::clone).and_then(|(_, entrant)| {
            is_leader.then(|| invitation(entrant, group.members(), &chosen)).transpose()
        });
        let invitation: Invitation = from_leader(group, invitation)?.ok_or_else(unreadable)?;
        let (equipment, entrant) = opened?;

        let invitees = Invitees::invite(&service, chosen, &invitation);
        let (invited_at, defector) = (Instant::now(), Cell::new(None));
        let watch = || {
            defector.set(invitees.defector(invited_at));
            (defector.get().is_none() && !group.has_failed()).then_some(WATCH_INTERVAL)
        };
        let job = interrupt::watching(&watch, || {
            let rendezvous = entrant.accept(&invitation)?;
            let (service, job) = (Some(Ok(service.clone())), is_leader.then(|| world.job.clone()));
            equipment.finish(rendezvous, &self.origin, service, job, Some(&invitation))
        });
        let job = job.map_err(|error| defector.get().map_or(error, defected));
        Ok(Some(Attempt { job, invitees }))
    }
}

/// Gives every member the leader's value, or else the error of the first member that has one.
fn from_leader<T: Serialize + DeserializeOwned>(
    group: &mut dyn Growing,
    mine: Result<T>,
) -> Result<T> {
    let parts = group.all_gather(&net::encode(&mine))?;
    let decode = |part: &Vec<u8>| postcard::from_bytes(part).unwrap_or_else(|_| Err(unreadable()));
    let values: Vec<T> = parts.iter().map(decode).collect::<Result<_>>()?;
    values.into_iter().next().ok_or_else(unreadable)
}

fn unreadable() -> Error {
    Error::new(
        ErrorKind::Protocol,
        "grow: a member sent an unreadable record; run one build of Tenon",
    )
}

fn defected(rank: usize) -> Error {
    let message = format!("the newcomer that was to be rank {rank} died or did not answer in time");
    Error::new(ErrorKind::RankFailed, message).blaming([rank])
}

/// Waits for at most `slice` for newcomers that can be admitted, and gives each its number. Those
/// that arrive after `until` are left for the next call, so that a newcomer which keeps crashing
/// cannot keep this one going.
fn choose(
    service: &Service,
    members: &[usize],
    until: Instant,
    slice: Duration,
) -> Vec<(Token, usize)> {
    let chosen = Cell::new(Vec::new());
    service.wait(slice, |state| {
        let applicants = || state.applicants().filter(|(_, visitor, _)| visitor.arrived <= until);
        let (mut taken, mut list) = (BTreeSet::from_iter(members.iter().copied()), Vec::new());
        for (token, _, application) in applicants() {
            let is_free = |&rank: &usize| rank < MAX_SIZE && taken.insert(rank);
            list.extend(application.rank.filter(is_free).map(|rank| (token, rank)));
        }
        // The group may be only a part of the job, whose other ranks keep their numbers.
        taken.extend(state.live().map(|listing| listing.rank));
        let free = (0..MAX_SIZE).filter(|rank| !taken.contains(rank));
        let unnumbered = applicants().filter(|(.., application)| application.rank.is_none());
        list.extend(unnumbered.map(|(token, ..)| token).zip(free));
        let is_any = !list.is_empty();
        chosen.set(list);
        is_any
    });
    chosen.take()
}

fn invitation(
    leader: &Entrant,
    members: &[usize],
    chosen: &[(Token, usize)],
) -> Result<Invitation> {
    let newcomers = BTreeSet::from_iter(chosen.iter().map(|&(_, rank)| rank));
    let ranks = BTreeSet::from_iter(members.iter().chain(&newcomers).copied());
    Ok(Invitation {
        run: auth::nonce()?,
        leader: leader.endpoint(),
        ranks: ranks.into_iter().collect(),
        newcomers: newcomers.into_iter().collect(),
    })
}

impl Invitees {
    fn invite(
        service: &Arc<Service>,
        invited: Vec<(Token, usize)>,
        invitation: &Invitation,
    ) -> Self {
        let mut state = service.state();
        for &(token, rank) in &invited {
            if let Some(visitor) = state.visitors.get_mut(&token) {
                visitor.has_accepted = false;
                visitor.send(&Reply::Invited(rank, invitation.clone()));
            }
        }
        Self { service: Some(service.clone()), invited }
    }

    /// The number of a newcomer that has gone, or has not accepted in time.
    fn defector(&self, invited_at: Instant) -> Option<usize> {
        let state = self.service.as_ref()?.state();
        let is_early = invited_at.elapsed() < ACCEPT_TIMEOUT;
        let is_coming =
            |token| state.visitors.get(token).is_some_and(|it| it.has_accepted || is_early);
        self.invited.iter().find(|(token, _)| !is_coming(token)).map(|&(_, rank)| rank)
    }

    /// Tells the newcomers that the members have taken the new world.
    pub fn admit(mut self) {
        self.tell(|_, _| Reply::Admitted);
    }

    /// Ends an attempt that failed with `error` though every member lives. The newcomers that it
    /// blames get that error, or all of them if it blames none, and the others go on waiting.
    pub fn dismiss(mut self, error: &Error) {
        let is_blamed = |rank| error.ranks().contains(&rank);
        let is_any_blamed = self.invited.iter().any(|&(_, rank)| is_blamed(rank));
        if !self.invited.is_empty() {
            tracing::warn!("a newcomer could not be admitted: {error}");
        }
        let refusal = error.clone().during("the running job could not admit this process");
        self.tell(|rank, has_accepted| match has_accepted && (is_blamed(rank) || !is_any_blamed) {
            true => Reply::Refused(refusal.clone()),
            false => Reply::Postponed,
        });
    }

    /// Sends each its last reply, and takes it off the list. One that is postponed applies afresh.
    fn tell(&mut self, reply: impl Fn(usize, bool) -> Reply) {
        let Some(service) = &self.service else { return };
        let mut state = service.state();
        for (token, rank) in self.invited.drain(..) {
            if let Some(visitor) = state.visitors.get_mut(&token) {
                visitor.application = None;
                visitor.send(&reply(rank, visitor.has_accepted));
            }
        }
    }
}

impl Drop for Invitees {
    fn drop(&mut self) {
        self.tell(|_, _| Reply::Postponed);
    }
}

impl std::fmt::Debug for Invitees {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Invitees").field("invited", &self.invited).finish_non_exhaustive()
    }
}
