//! Growing: the members of a group and the newcomers that wait make a new world.
//!
//! `tenon_bootstrap::grow` holds the rendezvous. That may succeed on some members and fail on
//! others, so they then agree whether to take its world. Otherwise some could carry on there while
//! the rest shrank the old group, and the job would be two.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use tenon_bootstrap::grow::{Attempt, Growing};
use tenon_bootstrap::{Config, Presence};
use tenon_transport_core::parse::LONGEST;
use tenon_transport_core::{Error, ErrorKind, Registry, Result};

use super::Communicator;
use super::endpoint::Endpoint;
use super::shrink::GROWN;
use crate::progress::{Engine, Wakeup};
use crate::wire::{Call, GroupId};

/// A collective that gives every member the bytes of all.
type AllGather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<Vec<u8>>>;

struct OldGroup<'a>(&'a Communicator, AllGather<'a>);

impl Growing for OldGroup<'_> {
    fn members(&self) -> &[usize] {
        self.0.members()
    }

    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn all_gather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.1(mine)
    }

    fn has_failed(&self) -> bool {
        self.0.failure().is_some()
    }
}

impl Communicator {
    /// How many processes wait at this rank to be admitted to the job.
    ///
    /// # Errors
    /// If a world of one cannot start to listen for them. `InvalidArgument` in a forked child, and
    /// inside a user's reduction.
    pub fn waiting(&self) -> Result<usize> {
        self.presence()?.waiting()
    }

    /// The members that a running job admitted to make this world, as ranks of the group.
    pub fn newcomers(&self) -> Vec<usize> {
        let is_new = |rank| self.endpoint.newcomers.binary_search(&self.members[rank]).is_ok();
        (0..self.members.len()).filter(|&rank| is_new(rank)).collect()
    }

    /// Waits for at most `wait` for newcomers, and returns the group of a new world that holds them
    /// and this group's members. `all_gather` must be that collective on this group, `call`
    /// describes this in errors, and `timeout` is the group's.
    ///
    /// # Errors
    /// The group's failure, a member's error in opening its devices, or `Fenced`.
    pub fn grow(
        &self,
        call: Call,
        (wait, timeout): (Duration, Duration),
        all_gather: AllGather,
    ) -> Result<Option<Self>> {
        let (mut old, until) = (OldGroup(self, all_gather), Instant::now() + wait.min(LONGEST));
        loop {
            let mut wakeup = None;
            let mut waker = || Ok(Waker::from(wakeup.insert(Arc::new(Wakeup::new()?)).clone()));
            let attempt = self.presence()?.attempt(&mut old, until, &mut waker)?;
            let Some((Attempt { job, invitees }, wakeup)) = attempt.zip(wakeup) else {
                return Ok(None);
            };
            let name = self.id.derive([GROWN, self.calls()?]);
            let grown =
                job.and_then(|job| Self::world(Endpoint::start(job, wakeup)?, self.describe));
            let error = match grown {
                Ok(grown) if self.agree_to_grow(call, name, timeout)? => {
                    invitees.admit();
                    grown.endpoint.presence.publish();
                    return Ok(Some(grown));
                }
                Ok(_) => Error::new(
                    ErrorKind::Rendezvous,
                    "a member lost it at the last step; try again",
                ),
                Err(error) => {
                    self.with_engine(|it| {
                        it.agreements.refuse(&it.scheduler, name, self.members())
                    })?;
                    error
                }
            };
            // If a member is to blame, this fails, and the newcomers go on waiting.
            old.all_gather(&[])?;
            invitees.dismiss(&error);
        }
    }

    /// Whether every survivor has the new world, as this rank does.
    fn agree_to_grow(&self, call: Call, name: GroupId, timeout: Duration) -> Result<bool> {
        let limit = self.agreement_limit(timeout);
        let waited = self.await_verdict(call, name, self.members(), limit)?;
        self.with_engine(|engine| {
            let Engine { agreements, scheduler, .. } = engine;
            if let Some(is_decided) = agreements.is_decided(name) {
                return Ok(is_decided);
            }
            let error = agreements.survivors(scheduler, ("grow", name), waited, limit).err();
            // The others may yet decide on this rank's vote, and leave the old world to it alone.
            if let Some(error) = error.as_ref().filter(|error| error.kind() != ErrorKind::Fenced) {
                engine.abort(&format!("gave up half way: {error}"));
            }
            error.map_or(Ok(true), Err)
        })?
    }

    /// The config and the transports for a world that this group makes with another job's.
    ///
    /// # Errors
    /// As for [`Presence::for_merge`].
    pub fn for_merge(
        &self,
        given: &Config,
        timeout: Duration,
        suffix: &str,
    ) -> Result<(Config, &Registry)> {
        self.presence()?.for_merge(given, timeout, suffix)
    }

    fn presence(&self) -> Result<&Presence> {
        self.endpoint.driver.admit().map(|()| &self.endpoint.presence)
    }
}
