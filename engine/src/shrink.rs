//! Carries an [agreement](super::agreement) over the control channel, and makes its group.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tenon_transport_core::{Error, ErrorKind, Result};

use super::agreement::{Agreement, Verdict};
use super::call::Call;
use super::channel::Communicator;
use super::context::{GroupId, Remains};
use super::notice::Notice;
use super::progress::{Engine, Work};
use super::rank_set::RankSet;
use super::task::{Io, Task};

/// Names of derived groups that no ordinary child has.
const SHRUNK: u64 = u64::MAX;
const WAITING_ROOM: u64 = u64::MAX - 1;
const SECOND_AGREEMENT: u64 = u64::MAX - 2;

/// It outlives its group, since a slower rank may still ask what was decided.
#[derive(Default)]
pub(super) struct Shrinking {
    pub(super) agreement: Agreement,
    over: Arc<AtomicBool>,
    /// Whether the caller has been given the new group.
    claimed: bool,
}

/// A task that completes when a flag is raised.
struct Await(Arc<AtomicBool>);

// SAFETY: it makes no transfers.
unsafe impl Task for Await {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        io.activity.polls = true;
        Ok(self.0.load(Relaxed))
    }
}

impl Engine {
    /// Moves every agreement on, after any news.
    pub(super) fn reconsider(&mut self) {
        let failures = &mut self.failures;
        for (&group, shrinking) in &mut failures.shrinking {
            let failed = |rank| failures.ranks.get(&rank).map(|failure| failure.dead);
            shrinking.agreement.reconsider(failed, |rank| failures.left.get(&rank).copied());
            for (to, vote) in shrinking.agreement.outbox.drain(..) {
                self.links.tell(to, &Notice::Vote { group, vote });
            }
            shrinking.over.store(shrinking.agreement.verdict().is_some(), Relaxed);
        }
    }

    /// What fails a group that is shrunk before it has failed. A receive from a rank that has left
    /// fails alone, and the other members must still get what that rank had sent them.
    fn reason_to_shrink(&self, members: &[usize]) -> Error {
        let has_left = |&&rank: &&usize| {
            self.failures.left.contains_key(&rank)
                || self.links.get(rank).is_some_and(|link| link.is_closing)
        };
        if let Some(&rank) = members.iter().find(has_left) {
            return self.has_left(rank);
        }
        let me = self.links.names.name(self.links.me);
        Error::new(ErrorKind::Aborted, format!("{me} is shrinking the group; call shrink too"))
    }

    /// Takes part in the agreement named `group`. The task completes once there is a verdict.
    fn join_agreement(&mut self, group: GroupId, members: &[usize]) -> Await {
        let is_cut =
            |&rank: &usize| self.links.require(rank).is_err() && !self.failures.is_gone(rank);
        let unreachable = RankSet::of(members.iter().copied().filter(is_cut));
        let shrinking = self.failures.shrinking.entry(group).or_default();
        shrinking.agreement.join(self.links.me, members, unreachable);
        let over = shrinking.over.clone();
        self.reconsider();
        Await(over)
    }

    /// The survivors of `group`, if they are decided and two of them have no data connection.
    fn survivors_with_a_cut(&self, group: GroupId) -> Option<Vec<usize>> {
        let agreement = &self.failures.shrinking.get(&group)?.agreement;
        match agreement.verdict()? {
            Verdict::Survivors(survivors) => agreement.cut.map(|_| survivors.clone()),
            _ => None,
        }
    }

    /// The survivors of `group`, once the wait for them has ended with `waited`.
    fn survivors(
        &mut self,
        group: GroupId,
        waited: Result<()>,
        limit: Duration,
    ) -> Result<Vec<usize>> {
        let shrinking = self.failures.shrinking.entry(group).or_default();
        let names = |ranks: &[usize]| {
            ranks.iter().map(|&rank| self.links.names.name(rank)).collect::<Vec<_>>().join(", ")
        };
        let (kind, ranks, message) = match (waited, shrinking.agreement.verdict()) {
            (Err(error), _) if error.kind() != ErrorKind::Timeout => return Err(error),
            (_, Some(Verdict::Survivors(survivors))) if !shrinking.claimed => {
                let Some(ends) = shrinking.agreement.cut else {
                    shrinking.claimed = true;
                    return Ok(survivors.clone());
                };
                let message = format!(
                    "the data connection between {} and {} is broken, though both live; check the \
                     network and the firewall, and restart the job",
                    names(&ends[..1]),
                    names(&ends[1..]),
                );
                self.departure.blamed.extend(ends);
                (ErrorKind::Transport, ends.to_vec(), message)
            }
            (_, Some(Verdict::Survivors(_))) => (
                ErrorKind::InvalidArgument,
                Vec::new(),
                "this group has been shrunk; shrink the new one".into(),
            ),
            (_, Some(Verdict::Outnumbered(silent))) => {
                let message = format!(
                    "this side has no majority, and {} may be running still; restart the job",
                    names(silent)
                );
                (ErrorKind::Fenced, silent.clone(), message)
            }
            (_, Some(&Verdict::ExcludedBy(rank))) => (
                ErrorKind::Fenced,
                vec![self.links.me],
                format!("{} has gone on without this rank", names(&[rank])),
            ),
            (_, None) => {
                let awaited: Vec<_> = shrinking.agreement.awaited().collect();
                let message = format!(
                    "timed out after {limit:?} waiting for {}; every survivor must call it",
                    names(&awaited)
                );
                (ErrorKind::Timeout, awaited, message)
            }
        };
        Err(Error::new(kind, message)
            .blaming(ranks)
            .during(format!("shrink on rank {}", self.links.me)))
    }
}

impl Communicator {
    /// The members that are known to have died, fallen silent or aborted, as the world's ranks.
    pub fn failed_ranks(&self) -> Vec<usize> {
        let failed = self.endpoint.driver.with(|engine| {
            engine.guarded(Engine::read_mail);
            let members = self.members().iter().copied();
            members.filter(|rank| engine.failures.ranks.contains_key(rank)).collect()
        });
        failed.unwrap_or_default()
    }

    /// Agrees with the other survivors on a group without the failed ranks. `call` describes this
    /// in errors.
    ///
    /// A member may be known to have died since. Its group is returned all the same, already
    /// failed: others may not know yet, and all must get the same one.
    pub fn shrink(&self, call: Call, limit: Duration) -> Result<Self> {
        let driver = &self.endpoint.driver;
        // No task runs on a failed group, so the wait needs one that holds this rank alone.
        let room = self.derive(&[self.rank()], [WAITING_ROOM])?;
        driver.with(|engine| {
            engine.guarded(Engine::read_mail);
            engine.revoke(self.group, engine.reason_to_shrink(self.members()));
            engine.ledger.contexts.open[self.group].is_reported.set(true);
            engine.keep_at_most(self.group, Remains::Messages);
        })?;
        // A silent rank is given up only at the heartbeat limit.
        let limit = limit.max(2 * self.settings().heartbeat());
        let agree = |group: GroupId, members: &[usize]| {
            let task = Box::new(driver.with(|engine| engine.join_agreement(group, members))?);
            Ok::<_, Error>(room.run(Work { call, collective: false, task }, limit).result)
        };
        let (mut group, mut waited) = (self.id, agree(self.id, self.members())?);
        // What broke a data connection may have broken the control link beside it too, after its
        // ends had voted. One of them is then about to be given up, and a second agreement leaves
        // it out.
        if let Some(members) = driver.with(|engine| engine.survivors_with_a_cut(group))? {
            group = group.derive([SECOND_AGREEMENT]);
            waited = agree(group, &members)?;
        }
        let survivors = driver.with(|engine| engine.survivors(group, waited, limit))??;
        self.derive_from_world(survivors.into(), [SHRUNK])
    }
}
