//! K-nomial trees, which send the fewest messages, in a number of hops that grows with the
//! logarithm of the number of ranks.
//!
//! A member's parent is its index with the lowest non-zero digit, in base `RADIX`, cleared.

use super::{Builder, Team};
use crate::Collective;
use crate::plan::Blocks;

/// A small message costs its sender far less than a hop, so a flatter tree beats a binary one.
const RADIX: usize = 4;

pub(super) fn plan(mut plan: Builder) -> Builder {
    let (team, collective) =
        (Team::everyone(&plan).rooted_at(plan.plan_spec.root), plan.plan_spec.collective);
    if collective != Collective::Broadcast {
        reduce(&mut plan, &team, 0..1);
        if team.me == 0 {
            plan.finish(0..1);
        }
    }
    if collective != Collective::Reduce {
        broadcast(&mut plan, &team);
    }
    plan
}

/// This rank's parent, and the indices of its children from the nearest.
fn parent_and_children(team: &Team) -> (Option<usize>, Vec<usize>) {
    let (mut children, mut unit) = (Vec::new(), 1);
    while unit < team.len() {
        if !team.me.is_multiple_of(unit * RADIX) {
            return (Some(team.ranks[team.me - team.me % (unit * RADIX)]), children);
        }
        let indices = (1..RADIX).map(|digit| team.me + digit * unit);
        children.extend(indices.filter(|&index| index < team.len()));
        unit *= RADIX;
    }
    (None, children)
}

/// Reduces `blocks` to the team's first member.
pub(super) fn reduce(plan: &mut Builder, team: &Team, blocks: Blocks) {
    let form = |plan: &Builder, index: usize| {
        let has_children = index.is_multiple_of(RADIX) && index + 1 < team.len();
        if has_children { plan.form(true) } else { team.first_form(plan, index) }
    };
    let (parent, children) = parent_and_children(team);
    for child in children {
        plan.prepare_to_reduce([blocks.clone()]);
        plan.recv_reduce(team.ranks[child], blocks.clone(), form(plan, child));
    }
    plan.join();
    if let Some(parent) = parent {
        plan.convert(blocks.clone(), form(plan, team.me));
        plan.send_and_free(parent, blocks);
        plan.join();
    }
}

/// Gives every member the first member's only block.
pub(super) fn broadcast(plan: &mut Builder, team: &Team) {
    let (parent, children) = parent_and_children(team);
    if let Some(parent) = parent {
        plan.recv(parent, 0..1);
        plan.join();
    }
    for &child in children.iter().rev() {
        plan.send(team.ranks[child], 0..1);
    }
}
