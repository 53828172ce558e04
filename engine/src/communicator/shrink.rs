//! Carrying on without the ranks that have failed.

use std::time::Duration;

use tenon_transport_core::Result;

use super::Communicator;
use crate::failure::{self, reason_to_shrink};
use crate::progress::Engine;
use crate::protocol::Receivable;
use crate::task::Work;
use crate::wire::{Call, GroupId};

/// Names for derived groups and agreements, which no ordinary child of a group has.
const SHRUNK: u64 = u64::MAX;
const ALONE: u64 = u64::MAX - 1;
const SECOND_AGREEMENT: u64 = u64::MAX - 2;
pub(super) const GROWN: u64 = u64::MAX - 3;

impl Communicator {
    /// The members that are known to have died, fallen silent or aborted, as the world's ranks.
    pub fn failed_ranks(&self) -> Vec<usize> {
        let failed = self.with_engine(|engine| {
            engine.catch_up();
            let members = self.members().iter().copied();
            members.filter(|&rank| engine.scheduler.ranks.failed(rank).is_some()).collect()
        });
        failed.unwrap_or_default()
    }

    /// Agrees with the other survivors on a group without the failed ranks. `call` describes this
    /// in errors.
    ///
    /// A member may be known to have died since. Its group is returned all the same, already
    /// failed: others may not know yet, and all must get the same one.
    ///
    /// # Errors
    /// `Fenced` if the others have gone on without this rank or it has no majority, `Transport` if
    /// two survivors cannot reach each other, `Timeout` if a survivor has not called within
    /// `limit`, and `InvalidArgument` if this group has been shrunk before.
    pub fn shrink(&self, call: Call, limit: Duration) -> Result<Self> {
        self.with_engine(|engine| {
            engine.catch_up();
            let scheduler = &mut engine.scheduler;
            let reason = reason_to_shrink(scheduler, self.members());
            failure::groups::fail(scheduler, self.group, reason);
            scheduler.tasks.groups.open[self.group].health.mark_reported();
            scheduler.keep_at_most(self.group, Receivable::PointToPoint);
        })?;
        let limit = self.agreement_limit(limit);
        let agree =
            |name: GroupId, members: &[usize]| self.await_verdict(call, name, members, limit);
        let (mut name, mut waited) = (self.id, agree(self.id, self.members())?);
        // What broke a data connection may have broken the control link beside it too, after its
        // ends had voted. One of them is then about to be given up, and a second agreement leaves
        // it out.
        if let Some(members) = self.with_engine(|it| it.agreements.survivors_with_a_cut(name))? {
            name = name.derive([SECOND_AGREEMENT]);
            waited = agree(name, &members)?;
        }
        let survivors = self.with_engine(|Engine { agreements, scheduler, .. }| {
            agreements.survivors(scheduler, ("shrink", name), waited, limit)
        })??;
        self.derive_from_world(survivors.into(), [SHRUNK])
    }

    /// How long to wait for an agreement. A silent rank is given up only at the heartbeat limit.
    pub(super) fn agreement_limit(&self, timeout: Duration) -> Duration {
        timeout.max(2 * self.settings().heartbeat())
    }

    /// Takes part in the agreement `name` among `members`, and returns how the wait for it ended.
    pub(super) fn await_verdict(
        &self,
        call: Call,
        name: GroupId,
        members: &[usize],
        limit: Duration,
    ) -> Result<Result<()>> {
        // No task runs on a failed group, so the wait needs a group that holds this rank alone.
        let alone = self.derive(&[self.rank()], [ALONE])?;
        let task = self.with_engine(|it| it.agreements.join(&it.scheduler, name, members))?;
        Ok(alone.run(Work { call, collective: false, task }, limit).result)
    }
}
