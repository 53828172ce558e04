//! The checker's second pass: pairs each send with its receive. As in the engine, they match by the
//! two ranks and the message's number.

use super::{BrokenRule, Call, Rule, Violation};
use crate::{Range, SEGMENT_SHIFT, Step};

/// For each rank and each of its transfers, the index of the matching step in the peer's plan.
pub(super) type Matches = Vec<Vec<Option<u32>>>;

/// One end of a message.
pub(super) struct End<'a> {
    pub(super) peer: usize,
    nth: usize,
    sends: bool,
    range: &'a Range,
}

impl<'a> End<'a> {
    #[inline]
    pub(super) fn of(step: &'a Step) -> Option<Self> {
        match *step {
            Step::Send { peer, nth, ref from } => {
                Some(Self { peer, nth, sends: true, range: from })
            }
            Step::Recv { peer, nth, ref into } | Step::RecvReduce { peer, nth, ref into, .. } => {
                Some(Self { peer, nth, sends: false, range: into })
            }
            _ => None,
        }
    }
}

/// Orders a rank's sends by peer, and then by number. The first pass has checked that `nth` fits.
#[inline]
fn key(peer: usize, nth: usize) -> u64 {
    (peer as u64) << SEGMENT_SHIFT | nth as u64
}

pub(super) fn pair(call: &Call<'_>) -> Result<Matches, Violation> {
    let ends = |rank| {
        let steps = call.plan(rank).steps.iter().enumerate();
        steps.filter_map(|(index, step)| Some((index, End::of(step)?)))
    };
    let violation =
        |rule, detail, rank, index| Err(call.violation(BrokenRule(rule, detail), rank, index));
    let mut matches: Matches =
        call.parts.iter().map(|(_, plan)| vec![None; plan.steps.len()]).collect();

    // Each rank's sends, sorted for the receivers to search.
    let mut sends_by_rank = Vec::new();
    for rank in 0..call.ranks() {
        let sends = ends(rank).filter(|(_, end)| end.sends);
        let mut sorted_sends: Vec<_> =
            sends.map(|(index, end)| (key(end.peer, end.nth), index, end.range)).collect();
        // Plans send to their peers in a few ascending runs, which a stable sort merges quickly.
        sorted_sends.sort_by_key(|send| send.0);
        sends_by_rank.push(sorted_sends);
    }

    for rank in 0..call.ranks() {
        for (index, End { peer, nth, range, .. }) in ends(rank).filter(|(_, end)| !end.sends) {
            let sorted_sends = &sends_by_rank[peer];
            let Ok(found) = sorted_sends.binary_search_by_key(&key(rank, nth), |send| send.0)
            else {
                let detail = format!("rank {peer} never sends it message {nth}");
                return violation(Rule::Matching, detail, rank, index);
            };
            let (_, send, sent) = sorted_sends[found];
            if let Some(earlier) = matches[peer][send].replace(index as u32) {
                let detail = format!("step {earlier} has already taken message {nth}");
                return violation(Rule::Matching, detail, rank, index);
            }
            if call.size(peer, sent) != call.size(rank, range) {
                let detail = format!("step {send} of rank {peer} sends other blocks, in {sent}");
                return violation(Rule::Size, detail, rank, index);
            }
            matches[rank][index] = Some(send as u32);
        }
    }

    for (rank, sorted_sends) in sends_by_rank.iter().enumerate() {
        let unmatched = sorted_sends.iter().find(|send| matches[rank][send.1].is_none());
        if let Some(&(_, index, _)) = unmatched
            && let Some(End { peer, nth, .. }) = End::of(&call.plan(rank).steps[index])
        {
            let detail = format!("rank {peer} has no receive left for message {nth}");
            return violation(Rule::Matching, detail, rank, index);
        }
    }
    Ok(matches)
}
