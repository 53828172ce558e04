//! Pairs each send with its receive, as the engine does: by the two ranks and the message's number.

use super::{Breach, Call, Flaw, Rule};
use crate::{Range, Step};

/// For each rank and each of its transfers, the index of the matching step in the peer's plan.
pub(super) type Matches = Vec<Vec<Option<usize>>>;

/// One end of a message.
pub(super) struct End<'a> {
    pub(super) peer: usize,
    nth: usize,
    sends: bool,
    range: &'a Range,
}

impl<'a> End<'a> {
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

pub(super) fn pair(call: &Call<'_>) -> Result<Matches, Flaw> {
    let ends = |rank| {
        let steps = call.plan(rank).steps.iter().enumerate();
        steps.filter_map(|(index, step)| Some((index, End::of(step)?)))
    };
    let flaw = |rule, detail, rank, index| Err(call.flaw(Breach(rule, detail), rank, index));
    let mut matches: Matches =
        call.parts.iter().map(|(_, plan)| vec![None; plan.steps.len()]).collect();

    // Each rank's sends, sorted for the receivers to search.
    let mut outboxes = Vec::new();
    for rank in 0..call.ranks() {
        let sends = ends(rank).filter(|(_, end)| end.sends);
        let mut outbox: Vec<_> =
            sends.map(|(index, end)| ((end.peer, end.nth), index, end.range)).collect();
        outbox.sort_unstable_by_key(|send| send.0);
        outboxes.push(outbox);
    }

    for rank in 0..call.ranks() {
        for (index, End { peer, nth, range, .. }) in ends(rank).filter(|(_, end)| !end.sends) {
            let outbox = &outboxes[peer];
            let Ok(found) = outbox.binary_search_by_key(&(rank, nth), |send| send.0) else {
                let detail = format!("rank {peer} never sends it message {nth}");
                return flaw(Rule::Matching, detail, rank, index);
            };
            let (_, send, sent) = outbox[found];
            if let Some(earlier) = matches[peer][send].replace(index) {
                let detail = format!("step {earlier} has already taken message {nth}");
                return flaw(Rule::Matching, detail, rank, index);
            }
            if call.size(peer, sent) != call.size(rank, range) {
                let detail = format!("step {send} of rank {peer} sends other blocks, in {sent}");
                return flaw(Rule::Size, detail, rank, index);
            }
            matches[rank][index] = Some(send);
        }
    }

    for (rank, outbox) in outboxes.iter().enumerate() {
        let unmatched = outbox.iter().find(|send| matches[rank][send.1].is_none());
        if let Some(&((peer, nth), index, _)) = unmatched {
            let detail = format!("rank {peer} has no receive left for message {nth}");
            return flaw(Rule::Matching, detail, rank, index);
        }
    }
    Ok(matches)
}
