//! How the survivors of a group agree on who they are, as `MPI_Comm_shrink` does. There is no I/O
//! here.
//!
//! A rank's *view* is the set of members that it counts as gone. It proposes its view to all the
//! other members, with which of them are proven dead, and again whenever the view grows. It decides
//! once all those members have proposed that same view. A rank that has decided answers any later
//! proposal with the decision, which a rank that still counts it as a survivor adopts.
//!
//! A rank never trusts one that it has excluded, and never takes it back. So two ranks decide
//! differently only if one has excluded the other. A decision needs more survivors than silent
//! ranks, so the two sides of a network partition cannot both decide.
//!
//! A proposal also lists the peers that its sender had lost its data connection to when it joined.
//! That list never changes, so all who decide on one view find the same broken connection, if any.
//!
//! A group that grows uses the same agreement to take its new world: a decision means that every
//! survivor has that world. A member that lacks it *refuses*, and so does each rank that hears of a
//! refusal from a member it has not excluded. Every view that such a rank has proposed needs the
//! vote of the member it heard from, and so in the end of the first to refuse, which proposed
//! none. So no rank that counts a refuser as a survivor has decided, or ever will.

use std::collections::{BTreeMap, BTreeSet};

use crate::wire::{RankSet, Vote};

/// How an agreement has ended on this rank.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Verdict {
    /// The members that carry on, in their order.
    Survivors(Vec<usize>),
    /// This rank's side has no majority over the given silent ranks, and never will.
    Outnumbered(Vec<usize>),
    /// The given rank has gone on without this one.
    ExcludedBy(usize),
    /// A member has refused.
    Refused,
}

/// One rank's part in shrinking one group. All ranks here are world ranks.
#[derive(Default)]
pub(super) struct Agreement {
    /// The latest vote of each rank. Votes may come before this rank takes part.
    votes: BTreeMap<usize, Vote>,
    /// Empty until this rank joins.
    members: Vec<usize>,
    me: usize,
    /// This rank's view: the members that it has excluded.
    gone: BTreeSet<usize>,
    /// Those of them that are proven to have stopped. The others are only silent.
    dead: BTreeSet<usize>,
    /// The peers that this rank had no data connection to when it joined.
    unreachable: RankSet,
    /// The view that this rank last sent.
    proposed: Option<RankSet>,
    verdict: Option<Verdict>,
    /// Part of the decision: two survivors whose data connection is broken.
    pub(super) cut: Option<[usize; 2]>,
    /// Votes for the caller to send, each with its recipient.
    pub(super) outbox: Vec<(usize, Vote)>,
}

impl Agreement {
    /// Begins to take part, unless this rank has already.
    pub(super) fn join(&mut self, me: usize, members: &[usize], unreachable: RankSet) {
        if self.members.is_empty() {
            (self.me, self.members, self.unreachable) = (me, members.to_vec(), unreachable);
        }
    }

    /// Ends this rank's part without a decision, and tells the others. It must have joined.
    pub(super) fn refuse(&mut self) {
        let refusals: Vec<_> = self.others().map(|rank| (rank, Vote::Refusal)).collect();
        self.outbox.extend(refusals);
        self.verdict = Some(Verdict::Refused);
    }

    pub(super) fn verdict(&self) -> Option<&Verdict> {
        self.verdict.as_ref()
    }

    /// Records a vote. Call [`reconsider`](Self::reconsider) afterwards.
    pub(super) fn on_vote(&mut self, from: usize, vote: Vote) {
        if matches!((&self.verdict, &vote), (Some(Verdict::Survivors(_)), Vote::Proposal { .. })) {
            self.outbox.push((from, Vote::Decision { gone: self.view(), cut: self.cut }));
        }
        self.votes.insert(from, vote);
    }

    /// The survivors that have not sent this rank's view.
    pub(super) fn awaited(&self) -> impl Iterator<Item = usize> {
        let view = self.view();
        self.others().filter(move |&rank| !self.agrees(rank, &view))
    }

    /// Updates the view from the votes and the ranks' status, proposes it if it has changed, and
    /// decides if it can. `failed` says whether a rank is known to have failed, and if so whether
    /// it is proven dead. `left` says the same of its having left.
    pub(super) fn reconsider(
        &mut self,
        failed: impl Fn(usize) -> Option<bool>,
        left: impl Fn(usize) -> Option<bool>,
    ) {
        if self.members.is_empty() || self.verdict.is_some() {
            return;
        }
        loop {
            let view = self.view();
            for rank in self.others().collect::<Vec<_>>() {
                // A rank that agreed and then left may have decided first, so it stays in.
                let departed = left(rank).filter(|_| !self.agrees(rank, &view));
                match (failed(rank), self.votes.get(&rank).cloned()) {
                    _ if self.gone.contains(&rank) => {}
                    (Some(dead), _) => self.exclude(rank, dead),
                    (_, Some(Vote::Refusal)) => return self.refuse(),
                    (_, Some(Vote::Proposal { gone, .. } | Vote::Decision { gone, .. }))
                        if gone.contains(self.me) =>
                    {
                        return self.verdict = Some(Verdict::ExcludedBy(rank));
                    }
                    (_, Some(Vote::Decision { gone, cut })) => {
                        self.cut =
                            cut.filter(|ends| ends.iter().all(|end| self.members.contains(end)));
                        self.gone = self
                            .members
                            .iter()
                            .copied()
                            .filter(|&rank| gone.contains(rank))
                            .collect();
                        return self.decide();
                    }
                    (_, Some(Vote::Proposal { gone, dead, .. })) if !gone.is_within(&view) => {
                        let theirs =
                            self.members.clone().into_iter().filter(|&rank| gone.contains(rank));
                        theirs.for_each(|rank| self.exclude(rank, dead.contains(rank)));
                    }
                    _ => departed.into_iter().for_each(|proven| self.exclude(rank, proven)),
                }
            }
            if self.view() == view {
                break;
            }
        }
        // Another survivor's proof is as good as this rank's own.
        let proven = |rank: usize| {
            let mut votes = self.others().filter_map(|other| self.votes.get(&other));
            votes.any(|vote| matches!(vote, Vote::Proposal { dead, .. } if dead.contains(rank)))
        };
        let silent: Vec<_> =
            self.gone.difference(&self.dead).copied().filter(|&rank| !proven(rank)).collect();
        if self.members.len() - self.gone.len() <= silent.len() {
            return self.verdict = Some(Verdict::Outnumbered(silent));
        }
        if self.proposed.replace(self.view()) != Some(self.view()) {
            let (dead, cut) = (RankSet::of(self.dead.iter().copied()), self.unreachable.clone());
            let proposal = Vote::Proposal { gone: self.view(), dead, cut };
            let votes: Vec<_> = self.others().map(|rank| (rank, proposal.clone())).collect();
            self.outbox.extend(votes);
        }
        if self.awaited().next().is_none() {
            self.cut = self.first_cut();
            self.decide();
        }
    }

    /// The first two survivors whose data connection is broken, in an order that all ranks share.
    fn first_cut(&self) -> Option<[usize; 2]> {
        let survivors = || self.members.iter().copied().filter(|rank| !self.gone.contains(rank));
        survivors().find_map(|rank| {
            let unreachable = match self.votes.get(&rank) {
                Some(Vote::Proposal { cut, .. }) => cut,
                _ => &self.unreachable,
            };
            let peer = unreachable.iter().find(|peer| survivors().any(|other| other == *peer))?;
            Some([rank.min(peer), rank.max(peer)])
        })
    }

    /// Makes the current view final, and tells the survivors that have not proposed it.
    fn decide(&mut self) {
        let decision = Vote::Decision { gone: self.view(), cut: self.cut };
        let behind: Vec<_> = self.awaited().map(|rank| (rank, decision.clone())).collect();
        self.outbox.extend(behind);
        let survivors = self.members.iter().copied().filter(|rank| !self.gone.contains(rank));
        self.verdict = Some(Verdict::Survivors(survivors.collect()));
    }

    fn exclude(&mut self, rank: usize, dead: bool) {
        self.gone.insert(rank);
        self.dead.extend(dead.then_some(rank));
    }

    fn view(&self) -> RankSet {
        RankSet::of(self.gone.iter().copied())
    }

    /// The survivors, without this rank.
    fn others(&self) -> impl Iterator<Item = usize> {
        self.members.iter().copied().filter(|rank| *rank != self.me && !self.gone.contains(rank))
    }

    fn agrees(&self, rank: usize, view: &RankSet) -> bool {
        matches!(self.votes.get(&rank), Some(Vote::Proposal { gone, .. } | Vote::Decision { gone, .. }) if gone == view)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;
    use crate::wire::mix;

    /// Runs `size` ranks to the end, with random delays. The first `cut` cannot talk to the rest,
    /// and `kills` ranks die at random moments, losing what they had not yet delivered.
    fn simulate(seed: u64, size: usize, cut: usize, kills: usize) -> Vec<Option<Verdict>> {
        simulate_with_refuser(seed, size, cut, kills, None)
    }

    fn simulate_with_refuser(
        seed: u64,
        size: usize,
        cut: usize,
        kills: usize,
        refuser: Option<usize>,
    ) -> Vec<Option<Verdict>> {
        let mut state = seed;
        let mut draw = move |bound: usize| {
            state = mix(state, 1);
            state as usize % bound
        };
        let members: Vec<_> = (0..size).collect();
        let mut ranks: Vec<_> = (0..size).map(|_| Agreement::default()).collect();
        let mut wires = vec![VecDeque::new(); size * size];
        let mut known = vec![None; size * size];
        let deaths: Vec<_> = (0..kills).map(|_| (draw(size * size * 8), draw(size))).collect();
        let mut dead = vec![false; size];
        for step in 0..size * size * 200 {
            deaths.iter().filter(|death| death.0 == step).for_each(|death| dead[death.1] = true);
            let (me, other) = (draw(size), draw(size));
            if dead[me] {
                continue;
            }
            if (me < cut) != (other < cut) {
                known[me * size + other] = Some(false);
            } else if dead[other] && draw(2) == 0 {
                known[me * size + other] = Some(true);
            } else if let Some(vote) = wires[other * size + me].pop_front() {
                ranks[me].on_vote(other, vote);
            } else if me == other {
                ranks[me].join(me, &members, RankSet::default());
                if refuser == Some(me) && ranks[me].verdict.is_none() {
                    ranks[me].refuse();
                }
            }
            ranks[me].reconsider(|rank| known[me * size + rank], |_| None);
            for (to, vote) in ranks[me].outbox.drain(..) {
                wires[me * size + to].push_back(vote);
            }
        }
        let verdict = |(rank, dead): (&Agreement, bool)| {
            (!dead).then(|| rank.verdict.clone().expect("a verdict"))
        };
        ranks.iter().zip(dead).map(verdict).collect()
    }

    #[test]
    fn all_survivors_decide_alike_whoever_dies_meanwhile() {
        for seed in 0..1500 {
            let size = 2 + seed as usize % 5;
            let verdicts = simulate(seed, size, 0, seed as usize % 4);
            let first = verdicts.iter().flatten().next();
            for (rank, verdict) in
                verdicts.iter().enumerate().filter(|(_, verdict)| verdict.is_some())
            {
                assert_eq!(verdict.as_ref(), first, "seed {seed}");
                assert!(
                    matches!(first, Some(Verdict::Survivors(all)) if all.contains(&rank)),
                    "seed {seed}"
                );
            }
        }
    }

    #[test]
    fn after_a_refusal_no_rank_decides_on_a_survivor_that_refused() {
        let mut has_decided = false;
        for seed in 0..3000 {
            let size = 3 + seed as usize % 4;
            let (cut, kills) = (seed as usize / 4 % 3, seed as usize / 12 % 3);
            let verdicts = simulate_with_refuser(seed, size, cut, kills, Some(1));
            for verdict in verdicts.iter().flatten() {
                let Verdict::Survivors(survivors) = verdict else { continue };
                has_decided = true;
                let is_refuser = |&rank: &usize| verdicts[rank] == Some(Verdict::Refused);
                assert!(
                    !survivors.contains(&1) && !survivors.iter().any(is_refuser),
                    "seed {seed}"
                );
            }
        }
        assert!(has_decided, "the refuser was never lost first");
    }

    #[test]
    fn a_refused_dial_is_no_proof_but_a_goodbye_is() {
        for (proven, due) in
            [(false, Verdict::Outnumbered(vec![1])), (true, Verdict::Survivors(vec![0]))]
        {
            let mut agreement = Agreement::default();
            agreement.join(0, &[0, 1], RankSet::default());
            agreement.reconsider(|_| None, |_| Some(proven));
            assert_eq!(agreement.verdict(), Some(&due));
        }
    }

    #[test]
    fn all_hear_of_a_broken_connection_that_one_end_knows_of_unless_the_other_is_gone() {
        for (dead, due) in [(0, Some([1, 3])), (1, None)] {
            let mut ranks: Vec<_> = (0..4).map(|_| Agreement::default()).collect();
            for (me, rank) in ranks.iter_mut().enumerate() {
                rank.join(me, &[0, 1, 2, 3], RankSet::of((me == 3).then_some(1)));
            }
            let alive = || (0..4).filter(|&me| me != dead);
            for me in alive().chain(alive()) {
                ranks[me].reconsider(|rank| (rank == dead).then_some(true), |_| None);
                for (to, vote) in std::mem::take(&mut ranks[me].outbox) {
                    ranks[to].on_vote(me, vote);
                }
            }
            assert!(alive().all(|me| ranks[me].verdict().is_some() && ranks[me].cut == due));
        }
    }

    #[test]
    fn only_the_larger_side_of_a_cut_decides() {
        for seed in 0..500 {
            let size = 2 + seed as usize % 5;
            let cut = 1 + seed as usize % (size - 1);
            for (rank, verdict) in simulate(seed, size, cut, 0).into_iter().enumerate() {
                let side: Vec<_> = if rank < cut { 0..cut } else { cut..size }.collect();
                match verdict {
                    Some(Verdict::Outnumbered(_)) => assert!(2 * side.len() <= size, "seed {seed}"),
                    other => {
                        assert!(2 * side.len() > size && other == Some(Verdict::Survivors(side)))
                    }
                }
            }
        }
    }
}
