//! The handle on one group, through which calls enter the engine.

mod endpoint;
mod grow;
mod leave;
mod pending;
mod probe;
mod rma;
mod shrink;
mod span;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use bytemuck::Pod;
use tenon_bootstrap::{Config, JobSettings, Topology, interrupt};
use tenon_transport_core::{Error, ErrorKind, Memory, Registry, Result};

use self::endpoint::Endpoint;
pub use self::endpoint::Membership;
pub use self::pending::Pending;
pub use self::probe::Probed;
pub use self::rma::RmaEndpoint;
pub use self::span::TraceSpan;
use crate::connections::Traffic;
use crate::groups::{Describe, GroupState};
use crate::memory::{Allocation, Registration};
use crate::progress::{Driver, Engine};
use crate::scheduler::Report;
use crate::task::{Finished, Work};
use crate::wire::{Call, GroupId};
use crate::{failure, panics};

/// A handle on one group, like an MPI communicator. The rank leaves the job when its last
/// communicator and its last [`Pending`] task are gone.
///
/// Methods that take the engine's lock return `InvalidArgument` in a forked child, which must not
/// use its parent's engine, and inside a user's reduction, which already runs under that lock.
pub struct Communicator {
    endpoint: Arc<Endpoint>,
    /// The index of its group among the open ones.
    pub(crate) group: usize,
    id: GroupId,
    members: Arc<[usize]>,
    rank: usize,
    describe: Describe,
    /// Whether [`close`](Self::close) will return what the drop finds.
    is_closing: bool,
}

impl Communicator {
    /// Joins the job, and returns the group of all its ranks. An error from `check` reaches the
    /// other ranks like any other failure to set up.
    ///
    /// # Errors
    /// `Config`, `UnknownTransport`, `NotBuiltIn` or `Unavailable` if the settings cannot be used,
    /// `Rendezvous` if the ranks disagree or the store fails, and `Timeout` if some never arrive.
    /// An error from `check`, or an interrupt, is returned as it is.
    pub fn connect(
        config: &Config,
        registry: &Registry,
        describe: Describe,
        check: &mut dyn FnMut(&JobSettings) -> Result<()>,
    ) -> Result<Self> {
        // Whichever step an interrupt broke off would blame the store or a peer.
        let endpoint = Endpoint::connect(config, registry, check)
            .map_err(|error| interrupt::check().err().unwrap_or(error));
        Self::world(endpoint?, describe)
    }

    /// The group of all the ranks of `endpoint`'s world.
    fn world(endpoint: Endpoint, describe: Describe) -> Result<Self> {
        let everyone = endpoint.names.ranks().collect();
        Self::open(Arc::new(endpoint), GroupId::WORLD, GroupId::WORLD, everyone, describe)
    }

    fn open(
        endpoint: Arc<Endpoint>,
        family: GroupId,
        id: GroupId,
        members: Arc<[usize]>,
        describe: Describe,
    ) -> Result<Self> {
        let me = endpoint.settings.rank();
        let rank = members.iter().position(|&member| member == me).ok_or_else(|| {
            Error::new(ErrorKind::InvalidArgument, format!("rank {me} is not in the new group"))
        })?;
        let mut state =
            GroupState::new(id, members.clone(), rank, describe, endpoint.names.clone());
        state.family = family;
        let group = endpoint.driver.with(|engine| {
            engine.scheduler.tasks.groups.index(id).is_none().then(|| engine.open_group(state))
        })?;
        let taken = || Error::new(ErrorKind::InvalidArgument, "a group of that name is open");
        let group = group.ok_or_else(taken)?;
        Ok(Self { endpoint, group, id, members, rank, describe, is_closing: false })
    }

    /// Runs `act` under the engine's lock, for anything that does not have to wait. Fails in a
    /// forked child, and inside a user's reduction.
    pub(crate) fn with_engine<T>(&self, act: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        self.endpoint.driver.with(act)
    }

    fn with_group<T>(&self, act: impl FnOnce(&mut GroupState) -> T) -> Result<T> {
        self.with_engine(|engine| act(&mut engine.scheduler.tasks.groups.open[self.group]))
    }

    /// Makes a group of the given ranks of this one, with no communication. Its members must all
    /// pass the same `ranks` and `name`, and never use that name on this communicator again.
    ///
    /// # Errors
    /// `InvalidArgument` if `ranks` leaves this rank out or such a group is open already, and also
    /// in a forked child or inside a user's reduction.
    pub fn derive(&self, ranks: &[usize], name: impl IntoIterator<Item = u64>) -> Result<Self> {
        let members = ranks.iter().filter_map(|&rank| self.members.get(rank).copied());
        self.derive_from_world(members.collect(), name)
    }

    /// Like [`derive`](Self::derive), for a group of Tenon's own that serves this one. Closing it
    /// compares no calls and reports nothing.
    ///
    /// # Errors
    /// As for [`derive`](Self::derive).
    pub fn derive_internal(&self, ranks: &[usize], purpose: u64) -> Result<Self> {
        // A name of three numbers cannot equal that of a user's group.
        let derived = self.derive(ranks, [0, 0, purpose])?;
        derived.with_group(|group| group.is_internal = true).map(|()| derived)
    }

    fn derive_from_world(
        &self,
        members: Arc<[usize]>,
        name: impl IntoIterator<Item = u64>,
    ) -> Result<Self> {
        let family = self.id.derive(name);
        let id = family.derive(members.iter().map(|&member| member as u64));
        Self::open(self.endpoint.clone(), family, id, members, self.describe)
    }

    /// Says that this rank will never [derive](Self::derive) its group of that `name`, because of
    /// `error`. The group fails on the members that have made it or go on to.
    #[cold]
    pub fn fail_derive(&self, name: impl IntoIterator<Item = u64>, error: &Error) {
        let family = self.id.derive(name);
        let _ = self.with_engine(|engine| {
            failure::groups::flood_absence(&mut engine.scheduler, family, error.clone())
        });
    }

    /// Another handle on the same group.
    ///
    /// # Errors
    /// `InvalidArgument` in a forked child, and inside a user's reduction.
    pub fn share(&self) -> Result<Self> {
        self.with_group(|group| group.holders += 1)?;
        Ok(Self { endpoint: self.endpoint.clone(), members: self.members.clone(), ..*self })
    }

    /// This rank's number in the group.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The world rank of each member.
    #[inline]
    pub fn members(&self) -> &Arc<[usize]> {
        &self.members
    }

    /// The member `rank` as errors name it, with its host and process.
    pub fn name(&self, rank: usize) -> String {
        self.endpoint.names.name(self.members[rank])
    }

    /// The settings that the world was made with.
    pub fn settings(&self) -> &JobSettings {
        &self.endpoint.settings
    }

    /// The layout of the world.
    pub fn topology(&self) -> &Topology {
        &self.endpoint.topology
    }

    /// Allocates `len` zeroed elements, and registers them with the devices that can put.
    ///
    /// # Errors
    /// `Transport` if the memory cannot be allocated or registered. `InvalidArgument` if `T` is
    /// aligned to more than a page, and also in a forked child or inside a user's reduction.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Allocation<T>> {
        let everyone = 0..self.settings().size();
        Allocation::new(len, |memory| {
            self.with_engine(|engine| engine.scheduler.connections.register(memory, everyone))?
        })
    }

    /// For each member, whether it and this rank can put into each other's registered memory.
    ///
    /// # Errors
    /// `InvalidArgument` in a forked child, and inside a user's reduction.
    pub fn put_peers(&self) -> Result<Vec<bool>> {
        let members = self.members.iter();
        self.with_engine(|engine| {
            members.map(|&peer| engine.scheduler.connections.puts_to(peer)).collect()
        })
    }

    /// Registers `memory` with the devices that can put to a member, for as long as the result
    /// lives.
    ///
    /// # Errors
    /// The device's error if it cannot register the memory. `InvalidArgument` in a forked child,
    /// and inside a user's reduction.
    pub fn register(&self, memory: &Memory) -> Result<Vec<Registration>> {
        self.with_engine(|engine| {
            engine.scheduler.connections.register(memory, self.members.iter().copied())
        })?
    }

    /// Carries out `work`, cancelling it after `limit`. Whether this returns or unwinds, the task
    /// is no longer in the engine.
    // This and its steps are always inlined: as calls, they add a tenth to a small collective.
    #[inline(always)]
    pub fn run(&self, mut work: Work, limit: Duration) -> Finished {
        struct Evict<'a>(&'a Driver, usize);
        impl Drop for Evict<'_> {
            fn drop(&mut self) {
                drop(self.0.with(|engine| engine.evict(self.1)));
            }
        }
        let driver = &*self.endpoint.driver;
        // Declared before the lock's guard, so that it is dropped after it.
        let on_unwind;
        let mut state = match driver.enter() {
            Ok(state) => state,
            Err(error) => return Finished { task: work.task, result: Err(error) },
        };
        let stamp = state.engine.stamp(self.group, &work);
        // A traced call takes the longer way, on which it is recorded.
        let is_brief = work.task.is_brief() && self.endpoint.recorder.is_none();
        if is_brief && state.engine.try_inline(self.group, &mut *work.task, &stamp) {
            driver.exit_blocking_call(state);
            return Finished { task: work.task, result: Ok(()) };
        }
        let id = state.engine.scheduler.admit(self.group, work, stamp, Some(limit));
        on_unwind = Evict(driver, id);
        state.engine.launch(id);
        state = driver.wait(state, |engine| engine.scheduler.is_ready(id));
        state.engine.scheduler.note_interrupt(id);
        if let Some(error) = state.engine.scheduler.timers[id].expired.take() {
            failure::groups::cancel(&mut state.engine.scheduler, id, error);
        }
        let finished = state.engine.scheduler.collect(id);
        std::mem::forget(on_unwind);
        driver.exit_blocking_call(state);
        finished
    }

    /// Starts `work`, which goes on in the background.
    pub fn start(&self, work: Work) -> Pending {
        Pending::start(self.endpoint.clone(), self.group, work)
    }

    /// Fails the group on all its members because this rank's `call` had a bad argument. Returns
    /// `error`, with the call and this rank named in it, as that call's result.
    #[cold]
    pub fn reject(&self, call: &str, error: Error) -> Error {
        let error = self.blame_self(call, error);
        self.fail(error.clone());
        error
    }

    /// Has [`refuse`](Self::refuse) keep the group usable where it can, on this rank.
    ///
    /// # Errors
    /// `InvalidArgument` in a forked child, and inside a user's reduction.
    pub fn tolerate_refusals(&self) -> Result<()> {
        self.with_group(|group| group.tolerates_refusals = true)
    }

    /// Like [`reject`](Self::reject), unless the group tolerates refusals.
    ///
    /// Then a refused collective sends nothing, but takes its place among this rank's calls. If
    /// every member refused it, their histories still agree. If one made it, the comparison of
    /// calls fails the group with `error`, so this rank's next call is never taken for it.
    #[cold]
    pub fn refuse(&self, call: &str, is_collective: bool, error: Error) -> Error {
        let error = self.blame_self(call, error);
        let _ = self.with_engine(|engine| {
            let state = &mut engine.scheduler.tasks.groups.open[self.group];
            if !state.tolerates_refusals {
                failure::groups::fail(&mut engine.scheduler, self.group, error.clone());
            } else if is_collective {
                state.record_refusal(error.clone());
            }
        });
        error
    }

    /// Names `call` and this rank in `error`, and blames this rank.
    fn blame_self(&self, call: &str, error: Error) -> Error {
        let me = self.members[self.rank];
        error.during(format!("{call} on {}", self.endpoint.names.name(me))).blaming([me])
    }

    /// Fails the group on all its members, unless it has failed already.
    pub fn fail(&self, error: Error) {
        let _ = self
            .with_engine(|engine| failure::groups::fail(&mut engine.scheduler, self.group, error));
    }

    /// How many collectives this rank has made or refused on the group.
    ///
    /// # Errors
    /// `InvalidArgument` in a forked child, and inside a user's reduction.
    pub fn calls(&self) -> Result<u64> {
        self.with_group(|group| group.log.calls())
    }

    /// Checks that the group has not failed.
    ///
    /// # Errors
    /// The first cause of the group's failure. `InvalidArgument` in a forked child, and inside a
    /// user's reduction.
    pub fn check(&self) -> Result<()> {
        self.with_group(|group| group.health.check())?
    }

    /// The group's failure, if it has one. Unlike [`check`](Self::check), this does not count as
    /// telling the user.
    pub fn failure(&self) -> Option<Error> {
        self.with_group(|group| group.health.failure().cloned()).unwrap_or_else(Some)
    }

    /// Returns `error`, which a caller is about to get. If it is the group's failure, closing the
    /// group will not repeat it.
    #[cold]
    pub fn reported(&self, error: Error) -> Error {
        if self.failure().is_some_and(|failure| failure.to_string() == error.to_string()) {
            let _ = self.check();
        }
        error
    }

    /// Notes that the group's failure ended work for which no caller is left to be told, so that
    /// closing or dropping the group reports it.
    pub fn note_lost_work(&self) {
        let _ = self.with_group(|group| group.health.has_lost_request = true);
    }

    /// Counts a collective on a GPU, which takes no place among the group's other calls. Returns its
    /// number, unless this rank has captured one, after which it cannot know.
    ///
    /// # Errors
    /// The group's [`failure`](Self::failure).
    pub fn count_device_call(&self, call: Call, is_captured: bool) -> Result<Option<u64>> {
        self.with_group(|group| {
            group.device_calls.record(call, is_captured);
            group.health.failure().cloned().map_or_else(|| Ok(group.device_calls.exact()), Err)
        })?
    }

    /// Ends this rank's collective calls on the group, has its neighbours compare them with theirs,
    /// and drops this handle. If it is the last handle, the rank leaves the job.
    ///
    /// # Errors
    /// What a drop would only print: a `Mismatch` in the last calls, the failure of a dropped
    /// request, or a `Timeout` or broken connection that may have lost this rank's last messages.
    pub fn close(mut self) -> Result<()> {
        self.is_closing = true;
        let (endpoint, id) = (self.endpoint.clone(), self.id);
        if self.is_inherited() {
            return Ok(());
        }
        if !thread::panicking() {
            endpoint.driver.with(|engine| engine.close_group(self.group))?;
        }
        drop(self);
        let endpoint = match Arc::try_unwrap(endpoint) {
            Ok(mut endpoint) => return endpoint.stop(Some(id)),
            Err(endpoint) => endpoint,
        };
        let compared = endpoint.await_final_check(id);
        // Another thread may have closed the only other group meanwhile.
        compared
            .and(Arc::into_inner(endpoint).map_or(Ok(()), |mut endpoint| endpoint.stop(Some(id))))
    }

    /// Whether this process is a forked child of the one that made it.
    pub fn is_inherited(&self) -> bool {
        self.endpoint.driver.is_inherited()
    }

    /// A `Mismatch` error which says that the member `rank` did `theirs`, but this rank did `mine`.
    #[cold]
    pub fn mismatch(&self, rank: usize, theirs: &str, mine: &str, remedy: &str) -> Error {
        let error =
            self.with_group(|group| group.mismatch(self.members[rank], theirs, mine, remedy));
        error.unwrap_or_else(|error| error)
    }

    /// Takes this rank out of the job: every group that holds it fails, on every rank.
    pub fn abort(&self, reason: &str) {
        let _ = self.with_engine(|engine| engine.abort(&format!("aborted: {reason}")));
    }

    /// A weak handle with which to make this rank leave the job.
    pub fn membership(&self) -> Membership {
        Membership(Arc::downgrade(&self.endpoint))
    }

    /// What has moved between this rank and each peer that it has a data connection to.
    pub fn traffic(&self) -> Vec<Traffic> {
        self.with_engine(|engine| engine.scheduler.connections.traffic()).unwrap_or_default()
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let report = self.with_engine(|engine| {
            if let Some(what) = panics::current() {
                engine.abort(&what);
            }
            engine.scheduler.release(self.group);
            if self.is_closing { Report::default() } else { engine.report(None) }
        });
        let _ = report.and_then(Report::deliver);
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank)
            .field("members", &self.members)
            .finish()
    }
}
