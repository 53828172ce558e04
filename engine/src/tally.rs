//! Compares the ranks' calls when a group is closed.
//!
//! A rank can finish a rooted collective without hearing from the others, and a mismatch in it
//! shows only at the next call. For the last call, this is that check: a rank that closes a group
//! sends a tally of its calls to both its neighbours in the group. Of two neighbours, the one that
//! closes later therefore holds both tallies, and neither has to wait for the other to close.

use serde::{Deserialize, Serialize};
use tenon_transport_core::Error;

use super::call::Stamp;
use super::context::{Describe, GroupId, Remains, SAME_CALLS, contrast};
use super::notice::Notice;
use super::progress::Engine;
use super::rank_set::RankSet;

/// All the collective calls that a rank has made on a group.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Tally {
    pub(super) calls: u64,
    /// Its history stands for all the earlier calls.
    pub(super) last: Stamp,
}

/// What is remembered of a group that this rank has closed.
#[derive(Clone, Copy)]
pub(super) struct Closed {
    pub(super) tally: Tally,
    /// Whether the group has not been known to fail, so that a mismatch would be news.
    pub(super) is_sound: bool,
    describe: Describe,
}

impl Engine {
    /// Notes that this rank will make no more calls on a group, and has its calls compared.
    pub(super) fn close_group(&mut self, group: usize) {
        let contexts = &mut self.ledger.contexts;
        let context = &contexts.open[group];
        if contexts.closed.contains_key(&context.id) {
            return;
        }
        // A caller that has given a call up knows already that the ranks are out of step.
        let is_given_up = self
            .ledger
            .tasks
            .iter()
            .any(|(_, entry)| entry.context == group && entry.collective && !entry.is_promised);
        context.is_reported.set(context.is_reported.get() || is_given_up);
        let (id, is_sound) = (context.id, context.failure.is_none() && !is_given_up);
        let last = context.log.last().unwrap_or_default();
        let tally = Tally { calls: context.log.calls(), last };
        contexts.closed.insert(id, Closed { tally, is_sound, describe: context.describe });
        if context.remains != Remains::Nothing {
            self.departure.recipients.extend(context.members.iter());
        }
        if is_sound && tally.calls > 0 {
            for peer in context.neighbours() {
                self.links.tell(peer, &Notice::Closed { group: id, tally });
                self.departure.comparing.extend((!self.failures.is_gone(peer)).then_some(peer));
            }
        }
        for (peer, theirs) in contexts.tallies.remove(&id).unwrap_or_default() {
            self.compare_tally(peer, id, theirs);
        }
    }

    /// Compares as much of a neighbour's tally as this rank can so far.
    pub(super) fn compare_tally(&mut self, peer: usize, group: GroupId, theirs: Tally) {
        let contexts = &mut self.ledger.contexts;
        let open = contexts.index(group).map(|index| &contexts.open[index]);
        let closed = contexts.closed.get(&group).copied();
        if open.is_some_and(|context| context.failure.is_some())
            || closed.is_some_and(|closed| !closed.is_sound)
        {
            return;
        }
        let so_far = open.and_then(|context| {
            let last = context.log.get(theirs.last.seq)?;
            Some((Tally { last, ..theirs }, context.describe))
        });
        if closed.is_none() {
            contexts.tallies.entry(group).or_default().push((peer, theirs));
        }
        let mut own = so_far.into_iter().chain(closed.map(|c| (c.tally, c.describe)));
        if let Some(error) =
            own.find_map(|(mine, describe)| self.difference(peer, theirs, mine, describe))
        {
            self.announce(group, RankSet::of([self.links.me, peer]), error);
        }
    }

    fn difference(
        &self,
        peer: usize,
        theirs: Tally,
        mine: Tally,
        describe: Describe,
    ) -> Option<Error> {
        let differ = |place: String, deed: &dyn Fn(Tally) -> String| {
            let deeds = [(peer, &*deed(theirs)), (self.links.me, &*deed(mine))];
            contrast(&self.links.names, deeds, SAME_CALLS).during(place)
        };
        let called = |tally: Tally| format!("called {}", describe(&tally.last.call));
        if theirs.calls != mine.calls {
            let place = "the ranks closed a group after different numbers of calls".into();
            Some(differ(place, &|tally| format!("made {}", tally.calls)))
        } else if theirs.last.call != mine.last.call {
            Some(differ(format!("the ranks differ in call #{}", mine.calls), &called))
        } else if theirs.last.history != mine.last.history {
            let deeds = [(peer, "made one call"), (self.links.me, "made another")];
            let place = format!("the ranks differ in a call before #{}", mine.calls);
            Some(contrast(&self.links.names, deeds, SAME_CALLS).during(place))
        } else {
            None
        }
    }
}
