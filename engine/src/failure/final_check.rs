//! Compares the ranks' calls when a group is closed.
//!
//! A rank can finish a rooted collective without hearing from the others, so a mismatch in it shows
//! only at the next call. For the last call, this is that check. A rank that closes a group sends a
//! summary of its calls to both its neighbours in the group. Of two neighbours, the one that closes
//! later therefore holds both summaries, and neither has to wait for the other to close.

use rustc_hash::FxHashMap;
use tenon_transport_core::Error;

use super::groups;
use crate::connections::Connections;
use crate::groups::{Closed, Describe, SAME_CALLS, mismatch_between};
use crate::scheduler::{RankStatus, Scheduler};
use crate::wire::{CallSummary, ControlMessage, GroupId, RankSet};

/// The comparisons that are under way.
#[derive(Default)]
pub(crate) struct FinalCheck {
    /// The summaries of neighbours that have closed a group before this rank.
    early: FxHashMap<GroupId, Vec<(usize, CallSummary)>>,
    /// A rank for each summary that this rank has sent, and that has not been answered.
    unanswered: Vec<usize>,
}

impl FinalCheck {
    /// Notes that this rank will make no more calls on a group, and has its calls compared.
    pub(crate) fn close(&mut self, scheduler: &mut Scheduler, group: usize) {
        let Scheduler { tasks, connections, ranks, .. } = scheduler;
        let state = &tasks.groups.open[group];
        // A caller that has given a call up knows already that the ranks are out of step.
        let mut entries = tasks.entries.iter().map(|(_, entry)| entry);
        let is_given_up = entries.any(|it| it.group == group && it.collective && !it.must_complete);
        let is_silent = is_given_up || state.is_internal;
        if is_silent {
            state.health.mark_reported();
        }
        let (id, is_healthy) = (state.id, !state.health.has_failed() && !is_silent);
        let last = state.log.last().unwrap_or_default();
        let summary = CallSummary { calls: state.log.calls(), last };
        tasks.groups.closed.insert(id, Closed { summary, is_healthy, describe: state.describe });
        if is_healthy && summary.calls > 0 {
            for peer in state.neighbours() {
                connections.send_control(peer, &ControlMessage::Closed { group: id, summary });
                self.unanswered.extend((!ranks.is_gone(peer)).then_some(peer));
            }
        }
        for (peer, theirs) in self.early.remove(&id).unwrap_or_default() {
            self.compare(scheduler, peer, id, theirs);
        }
    }

    /// Compares the summary of a neighbour that has closed a group, and answers it.
    pub(crate) fn on_closed(
        &mut self,
        scheduler: &mut Scheduler,
        peer: usize,
        id: GroupId,
        theirs: CallSummary,
    ) {
        self.compare(scheduler, peer, id, theirs);
        scheduler.connections.send_control(peer, &ControlMessage::Compared);
    }

    /// Notes that `peer` has answered one summary.
    pub(crate) fn on_compared(&mut self, peer: usize) {
        if let Some(index) = self.unanswered.iter().position(|&other| other == peer) {
            self.unanswered.swap_remove(index);
        }
    }

    /// A neighbour whose answer is still to come.
    pub(crate) fn awaited(&self, ranks: &RankStatus) -> Option<usize> {
        self.unanswered.iter().copied().find(|&peer| ranks.fatal.is_none() && !ranks.is_gone(peer))
    }

    /// Compares as much of a neighbour's summary as this rank can so far, and keeps it for later if
    /// this rank may still make more calls.
    fn compare(
        &mut self,
        scheduler: &mut Scheduler,
        peer: usize,
        id: GroupId,
        theirs: CallSummary,
    ) {
        let table = &scheduler.tasks.groups;
        let open = table.index(id).map(|group| &table.open[group]);
        let closed = table.closed.get(&id).copied();
        if open.is_some_and(|state| state.health.has_failed())
            || closed.is_some_and(|closed| !closed.is_healthy)
        {
            return;
        }
        let so_far = open.and_then(|state| {
            let last = state.log.get(theirs.last.seq)?;
            Some((CallSummary { last, ..theirs }, state.describe))
        });
        if closed.is_none() {
            self.early.entry(id).or_default().push((peer, theirs));
        }
        let connections = &scheduler.connections;
        let mut own = so_far.into_iter().chain(closed.map(|it| (it.summary, it.describe)));
        if let Some(error) =
            own.find_map(|(mine, describe)| difference(connections, peer, theirs, mine, describe))
        {
            groups::flood_failure(scheduler, id, RankSet::of([connections.me, peer]), error);
        }
    }
}

/// The error for the first way in which two summaries differ, if they do.
fn difference(
    connections: &Connections,
    peer: usize,
    theirs: CallSummary,
    mine: CallSummary,
    describe: Describe,
) -> Option<Error> {
    let (place, [they, we]) = if theirs.calls != mine.calls {
        let place = "the ranks closed a group after different numbers of calls".into();
        (place, [theirs, mine].map(|summary| format!("made {}", summary.calls)))
    } else if theirs.last.call != mine.last.call {
        let called = |summary: CallSummary| format!("called {}", describe(&summary.last.call));
        (format!("the ranks differ in call #{}", mine.calls), [theirs, mine].map(called))
    } else if theirs.last.history != mine.last.history {
        let place = format!("the ranks differ in a call before #{}", mine.calls);
        (place, ["made one call", "made another"].map(String::from))
    } else {
        return None;
    };
    let ranks = [(peer, &*they), (connections.me, &*we)];
    Some(mismatch_between(&connections.names, ranks, SAME_CALLS).during(place))
}
