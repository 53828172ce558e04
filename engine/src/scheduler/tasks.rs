//! The table of tasks, with all that a link consults to serve them.
//!
//! Links and `wildcards` name a task only while it is running: it completes once it has no
//! transfers left, and it fails only after they have been detached.

use std::collections::VecDeque;

use slab::Slab;
use tenon_transport_core::{Error, Result};

use super::requeue::{Match, Requeued};
use super::unmatched::Withdrawal;
use crate::groups::{GroupState, Groups};
use crate::memory::Mapping;
use crate::protocol::{MatchQueue, Owner, Receive, UpperLayer};
use crate::rma::{GroupRma, RmaTable};
use crate::task::{Task, Work};
use crate::wire::{Envelope, GroupId, Header, Stamp};

/// One task, and the engine's state for it.
pub(crate) struct Entry {
    pub(crate) task: Box<dyn Task>,
    /// The index of its group among the open ones.
    pub(crate) group: usize,
    /// Its call, and that call's place in the group's history. Every message of the task carries
    /// it.
    pub(crate) stamp: Stamp,
    pub(crate) collective: bool,
    /// Whether its caller may count on it to finish with nobody waiting. That is not so of a
    /// blocking call, nor of a request that has been reported as timed out.
    pub(crate) must_complete: bool,
    /// Whether it has nothing left to start.
    pub(crate) posted: bool,
    /// Whether it has received a whole message, or seen a peer's signal.
    pub(super) received: bool,
    /// The last point-to-point message that it has matched.
    pub(super) matched: Option<Match>,
    /// Transfers that have been posted and have not completed.
    pub(crate) transfers: usize,
    /// Whether anything it did can be seen by a peer, which makes it too late to withdraw.
    pub(crate) committed: bool,
    pub(crate) withdrawal: Withdrawal,
    /// Whether it is in [`Tasks::runnable`].
    pub(super) queued: bool,
    /// A world rank that it waits for other than through a transfer.
    pub(crate) awaits: Option<usize>,
    /// Whether that rank's history of calls differs from this rank's. `failure::stalls` finds out
    /// in which call.
    pub(crate) history_differs: bool,
    /// `None` while it is running.
    pub(crate) outcome: Option<Result<()>>,
    /// Its buffers, if its request was dropped and nobody will collect it.
    pub(crate) orphaned_buffers: Option<Box<dyn Send>>,
}

impl Entry {
    #[inline]
    pub(crate) fn new(work: Work, group: usize, stamp: Stamp, must_complete: bool) -> Self {
        Self {
            task: work.task,
            group,
            stamp,
            collective: work.collective,
            must_complete,
            posted: false,
            received: false,
            matched: None,
            transfers: 0,
            committed: work.collective,
            withdrawal: Withdrawal::NotAsked,
            queued: false,
            awaits: None,
            history_differs: false,
            outcome: None,
            orphaned_buffers: None,
        }
    }

    /// Whether this rank must wait for it before it leaves the job.
    pub(crate) fn delays_leaving(&self) -> bool {
        self.committed && self.must_complete && self.outcome.is_none()
    }
}

/// The tasks and their groups. It is separate from the connections, so that a link can borrow it as
/// its [`UpperLayer`].
#[derive(Default)]
pub(crate) struct Tasks {
    /// A task's key here is its id.
    pub(crate) entries: Slab<Entry>,
    pub(crate) groups: Groups,
    pub(crate) rma: RmaTable,
    /// The tasks to advance on the next pass.
    pub(super) runnable: VecDeque<usize>,
    /// Unmatched receives from any rank, oldest first.
    pub(crate) wildcards: MatchQueue<Envelope, Receive>,
    pub(super) requeued: Requeued,
    /// The indices of groups that must be failed, with the causes. They are found while a link is
    /// borrowed, and acted on at the end of the step.
    pub(crate) faults: Vec<(usize, Error)>,
    /// Likewise, tasks that must be cancelled because they need a rank which is gone.
    pub(crate) stranded: Vec<(usize, Error)>,
    /// How many tasks have no outcome yet.
    pub(crate) running: usize,
    /// The sum of their transfers.
    pub(crate) transfers: usize,
    last_serial: u64,
}

impl Tasks {
    /// Has the task advanced on the next pass.
    pub(crate) fn schedule(&mut self, id: usize) {
        if !std::mem::replace(&mut self.entries[id].queued, true) {
            self.runnable.push_back(id);
        }
    }

    pub(crate) fn group_of(&self, id: usize) -> &GroupState {
        &self.groups.open[self.entries[id].group]
    }

    /// The tasks that have no outcome yet, with their ids.
    pub(crate) fn unfinished(&self) -> impl Iterator<Item = (usize, &Entry)> {
        self.entries.iter().filter(|(_, entry)| entry.outcome.is_none())
    }

    /// Tells a task that one of its transfers is done, and has it advanced.
    pub(super) fn complete(&mut self, owner: Owner, peer: usize, len: usize) {
        let entry = &mut self.entries[owner.task];
        entry.task.completed(owner.transfer, peer, len);
        entry.transfers -= 1;
        self.transfers -= 1;
        self.schedule(owner.task);
    }

    /// Works out how a message differs from the receive that it matched, and fails the group.
    #[cold]
    fn refuse(&mut self, peer: usize, receive: Receive, header: &Header) {
        let entry = &mut self.entries[receive.owner.task];
        let group = &self.groups.open[entry.group];
        let (theirs, mine) = (&header.stamp, &entry.stamp);
        let error = if theirs.history != mine.history {
            // An earlier call differed. The task stalls, and the watchdog finds out which.
            (entry.awaits, entry.history_differs) = (Some(peer), true);
            return;
        } else if theirs.call != mine.call && entry.collective {
            group.calls_differ(peer, theirs, mine)
        } else if theirs.call != mine.call {
            let sent = format!("sent a {}", (group.describe)(&theirs.call));
            let wanted = format!("expected a {}", (group.describe)(&mine.call));
            let remedy = "use one element type and one kind of memory on both sides";
            group.mismatch(peer, &sent, &wanted, remedy)
        } else {
            let elements = |bytes: u64| bytes / u64::from(mine.call.element_size.max(1));
            let sent = format!("sent {} elements", elements(header.len));
            let wanted = format!("passed a buffer for {}", elements(receive.len as u64));
            group.mismatch(peer, &sent, &wanted, "make the counts agree")
        };
        self.faults.push((entry.group, error));
    }

    /// The group that a `Put` or `Signal` frame names, and its windows, unless it has been dropped.
    fn windows(&self, header: &Header) -> Option<(&GroupState, &GroupRma)> {
        let index = self.groups.index(header.group)?;
        Some((&self.groups.open[index], &self.rma.groups[index]))
    }
}

impl UpperLayer for Tasks {
    #[inline]
    fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    #[inline]
    fn open_transfers(&self) -> usize {
        self.transfers
    }

    #[inline]
    fn wildcards(&mut self) -> &mut MatchQueue<Envelope, Receive> {
        &mut self.wildcards
    }

    #[inline]
    fn source(&self, owner: Owner) -> &[u8] {
        self.entries[owner.task].task.source(owner.transfer)
    }

    #[inline]
    fn target(&mut self, owner: Owner) -> Option<&mut [u8]> {
        self.entries[owner.task].task.target(owner.transfer)
    }

    #[inline]
    fn absorb(&mut self, owner: Owner, offset: usize, piece: &[u8]) {
        self.entries[owner.task].task.absorb(owner.transfer, offset, piece);
    }

    fn accept(&mut self, peer: usize, receive: Receive, header: &Header) -> Option<Receive> {
        let entry = &mut self.entries[receive.owner.task];
        entry.committed = true;
        let room = receive.len as u64;
        let fits = if entry.collective { header.len == room } else { header.len <= room };
        if !fits || header.stamp != entry.stamp {
            self.refuse(peer, receive, header);
            return None;
        }
        let (transfer, len) = (receive.owner.transfer, header.len as usize);
        if !entry.collective {
            if let Err(error) = entry.task.make_room(transfer, len) {
                let me = self.groups.open[entry.group].me();
                let error = error.during(format!("a receive from rank {peer} on rank {me}"));
                self.faults.push((entry.group, error.blaming([me])));
                return None;
            }
            self.last_serial += 1;
            let order = self.last_serial;
            entry.matched = Some(Match { peer, transfer, tag: header.tag, len, order });
        }
        Some(receive.with_len(len))
    }

    fn check_unmatched(&mut self, peer: usize, header: &Header) -> bool {
        if let Some(index) = self.groups.index(header.group).filter(|_| header.is_collective())
            && let Err(error) = self.groups.open[index].compare(peer, &header.stamp)
        {
            self.faults.push((index, error));
        }
        self.groups.receivable(header.group).includes(header.is_collective())
    }

    #[inline]
    fn sent(&mut self, owner: Owner, peer: usize, len: usize) {
        self.complete(owner, peer, len);
    }

    fn withdrawn(&mut self, owner: Owner) -> bool {
        let entry = &mut self.entries[owner.task];
        let only_sends = entry.task.sends_message() && !entry.task.receives_message();
        entry.withdrawal = match entry.withdrawal {
            Withdrawal::Asked | Withdrawal::Done => Withdrawal::Done,
            _ if only_sends => Withdrawal::Declined,
            _ => return false,
        };
        entry.transfers -= 1;
        self.transfers -= 1;
        self.schedule(owner.task);
        true
    }

    fn declines(&self, group: GroupId) -> bool {
        let is_healthy = self.groups.closed.get(&group).is_some_and(|closed| closed.is_healthy);
        is_healthy && self.groups.index(group).is_none() && !self.groups.open.is_empty()
    }

    #[inline]
    fn received(&mut self, receive: Receive, peer: usize) {
        self.entries[receive.owner.task].received = true;
        self.complete(receive.owner, peer, receive.len);
        if !self.requeued.is_empty() {
            self.complete_requeued(receive.owner.task);
        }
    }

    fn has_failed(&self, task: usize) -> bool {
        self.group_of(task).health.has_failed()
    }

    fn is_over(&self, group: GroupId) -> bool {
        self.groups.is_over(group)
    }

    fn window_target(&self, header: &Header) -> Result<Option<(Mapping, usize)>> {
        let Some((_, rma)) = self.windows(header) else { return Ok(None) };
        match rma.windows.get(&header.tag) {
            Some(window) => window.put_target(header).map(Some),
            None => rma.proxied.get(&header.tag).map(|it| it.put_target(header)).transpose(),
        }
    }

    fn raise_signal(&self, peer: usize, header: &Header) -> Result<()> {
        let Some((group, rma)) = self.windows(header) else { return Ok(()) };
        match (rma.windows.get(&header.tag), rma.proxied.get(&header.tag)) {
            (Some(window), _) => window.apply_signal(group, peer, header),
            (_, Some(window)) => window.apply_signal(group, peer, header),
            (None, None) => Ok(()),
        }
    }
}
