//! The tasks in the engine, and everything that a link must consult to serve them.
//!
//! A task is named in links and in `from_any` only while it is running: it completes once it has
//! no transfers, and fails only after they have been struck out.

use std::collections::VecDeque;

use slab::Slab;
use tenon_transport_core::{Error, Result};

use super::call::Stamp;
use super::context::Contexts;
use super::frame::{Header, Kind, Label, violation};
use super::progress::Work;
use super::requeue::{Match, Requeued};
use super::task::Task;
use super::watchdog::Watch;

/// One task and the engine's notes on it.
pub(super) struct Entry {
    pub(super) task: Box<dyn Task>,
    pub(super) context: usize,
    pub(super) stamp: Stamp,
    pub(super) collective: bool,
    /// Whether its caller may count on it to finish with nobody waiting. That is not so of a
    /// blocking call, nor of a request that has been reported as timed out.
    pub(super) is_promised: bool,
    /// Whether it has nothing left to start.
    pub(super) posted: bool,
    /// Whether it has received a whole message, or seen a peer's signal.
    pub(super) received: bool,
    /// The last point-to-point message that it has matched.
    pub(super) matched: Option<Match>,
    /// Transfers that have been posted and have not completed.
    pub(super) transfers: usize,
    /// Whether anything it did can be seen by a peer, which makes it too late to withdraw.
    pub(super) committed: bool,
    /// Whether it is in `Ledger::runnable`.
    pub(super) queued: bool,
    /// A rank that it waits for other than through a transfer.
    pub(super) awaits: Option<usize>,
    /// Whether that rank is known to have made other calls, though not yet which.
    pub(super) disputed: bool,
    pub(super) outcome: Option<Result<()>>,
    /// Its buffers, if nobody will collect it.
    pub(super) estate: Option<Box<dyn Send>>,
}

impl Entry {
    #[inline]
    pub(super) fn new(work: Work, context: usize, stamp: Stamp, is_promised: bool) -> Self {
        Self {
            task: work.task,
            context,
            stamp,
            collective: work.collective,
            is_promised,
            posted: false,
            received: false,
            matched: None,
            transfers: 0,
            committed: work.collective,
            queued: false,
            awaits: None,
            disputed: false,
            outcome: None,
            estate: None,
        }
    }
}

/// One transfer of one task.
#[derive(Clone, Copy, Debug)]
pub(super) struct Owner {
    pub(super) task: usize,
    pub(super) transfer: usize,
}

/// A posted receive.
#[derive(Clone, Copy, Debug)]
pub(super) struct Receive {
    pub(super) owner: Owner,
    pub(super) label: Label,
    /// Grows with each receive, so it both orders them and names them in grants.
    pub(super) ticket: u64,
    /// The room for the message, and once matched its length.
    pub(super) len: usize,
    pub(super) filled: usize,
    pub(super) granted: bool,
    /// Whether the grant lets the sender put into the receive's memory.
    pub(super) exposed: bool,
}

impl Receive {
    pub(super) fn new(owner: Owner, label: Label, ticket: u64, len: usize) -> Self {
        Self { owner, label, ticket, len, filled: 0, granted: false, exposed: false }
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    pub(super) tasks: Slab<Entry>,
    /// Indexed like `tasks`, and kept apart so that an entry stays cheap to move.
    pub(super) watches: Vec<Watch>,
    pub(super) contexts: Contexts,
    pub(super) runnable: VecDeque<usize>,
    /// Unmatched receives from any rank, oldest first.
    pub(super) from_any: VecDeque<Receive>,
    pub(super) requeued: Requeued,
    /// Failures found in the middle of serving a link, to be acted on after it.
    pub(super) faults: Vec<(usize, Error)>,
    /// Likewise, tasks that need a rank which is gone.
    pub(super) stranded: Vec<(usize, Error)>,
    /// Tasks that have no outcome yet.
    pub(super) running: usize,
    /// The sum of their transfers.
    pub(super) transfers: usize,
    /// Open windows that some peer cannot map, whose frames must be read even if nobody waits.
    pub(super) emulated_windows: usize,
    tickets: u64,
}

impl Ledger {
    pub(super) fn ticket(&mut self) -> u64 {
        self.tickets += 1;
        self.tickets
    }

    pub(super) fn schedule(&mut self, task: usize) {
        if !std::mem::replace(&mut self.tasks[task].queued, true) {
            self.runnable.push_back(task);
        }
    }

    pub(super) fn source(&self, owner: Owner) -> &[u8] {
        self.tasks[owner.task].task.source(owner.transfer)
    }

    pub(super) fn placed(&self, owner: Owner) -> Option<*const [u8]> {
        self.tasks[owner.task].task.placed(owner.transfer)
    }

    pub(super) fn complete(&mut self, owner: Owner, peer: usize, len: usize) {
        let entry = &mut self.tasks[owner.task];
        entry.task.completed(owner.transfer, peer, len);
        entry.transfers -= 1;
        self.transfers -= 1;
        self.schedule(owner.task);
    }

    /// Completes a receive whose message is whole.
    #[inline]
    pub(super) fn received(&mut self, receive: Receive, peer: usize) {
        self.tasks[receive.owner.task].received = true;
        self.complete(receive.owner, peer, receive.len);
        if !self.requeued.is_empty() {
            self.complete_requeued(receive.owner.task);
        }
    }

    /// Hands a task the next piece of a matched message.
    pub(super) fn deliver(&mut self, receive: &mut Receive, piece: &[u8]) {
        let (task, transfer) = (&mut self.tasks[receive.owner.task].task, receive.owner.transfer);
        match task.target(transfer) {
            Some(target) => target[receive.filled..][..piece.len()].copy_from_slice(piece),
            None => task.absorb(transfer, receive.filled, piece),
        }
        receive.filled += piece.len();
    }

    /// Matches `receive` with the message that `header` heads, unless they disagree.
    pub(super) fn accept(
        &mut self,
        peer: usize,
        receive: Receive,
        header: &Header,
    ) -> Option<Receive> {
        let entry = &mut self.tasks[receive.owner.task];
        entry.committed = true;
        let room = receive.len as u64;
        let fits = if entry.collective { header.len == room } else { header.len <= room };
        if fits && header.stamp == entry.stamp {
            // The engine cannot write to an accelerator, so such a receive would keep its old bytes.
            if entry.task.placed(receive.owner.transfer).is_some()
                && (header.len != room || matches!(header.kind(), Ok(Kind::Eager)))
            {
                let error = violation("bytes that it should have put").blaming([peer]);
                self.faults.push((entry.context, error));
                return None;
            }
            let (transfer, len) = (receive.owner.transfer, header.len as usize);
            if !entry.collective {
                self.tickets += 1;
                let order = self.tickets;
                entry.matched = Some(Match { peer, transfer, tag: header.tag, len, order });
            }
            return Some(Receive { len, ..receive });
        }
        self.refuse(peer, receive, header);
        None
    }

    #[cold]
    fn refuse(&mut self, peer: usize, receive: Receive, header: &Header) {
        let entry = &mut self.tasks[receive.owner.task];
        let context = &self.contexts.open[entry.context];
        let (theirs, mine) = (&header.stamp, &entry.stamp);
        let error = if theirs.history != mine.history {
            // An earlier call differed. The task stalls, and the watchdog finds out which.
            (entry.awaits, entry.disputed) = (Some(peer), true);
            return;
        } else if theirs.call != mine.call && entry.collective {
            context.mismatch(peer, theirs, mine)
        } else if theirs.call != mine.call {
            let sent = format!("sent a {}", (context.describe)(&theirs.call));
            let wanted = format!("expected a {}", (context.describe)(&mine.call));
            context.contrast(
                peer,
                &sent,
                &wanted,
                "use one element type and one kind of memory on both sides",
            )
        } else {
            let elements = |bytes: u64| bytes / u64::from(mine.call.element_size.max(1));
            let sent = format!("sent {} elements", elements(header.len));
            let wanted = format!("passed a buffer for {}", elements(receive.len as u64));
            context.contrast(peer, &sent, &wanted, "make the counts agree")
        };
        self.faults.push((entry.context, error));
    }

    /// Checks the call behind a frame that matched nothing. Returns whether to keep the frame.
    pub(super) fn admit(&mut self, peer: usize, header: &Header) -> bool {
        if let Some(index) = self.contexts.index(header.group).filter(|_| header.is_collective())
            && let Err(error) = self.contexts.open[index].compare(peer, &header.stamp)
        {
            self.faults.push((index, error));
        }
        self.contexts.remains(header.group).includes(header.is_collective())
    }
}
