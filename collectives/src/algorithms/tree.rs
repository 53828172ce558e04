//! A tree sends the fewest messages, in a number of hops that grows with the logarithm.
//!
//! A member's parent is its index with the lowest non-zero digit, in base `RADIX`, cleared.

use super::Team;
use crate::plan::{Builder, Collective};

/// A small message costs its sender far less than a hop, so a flatter tree beats a binary one.
const RADIX: usize = 4;

pub(super) fn plan(mut plan: Builder) -> Builder {
    let (team, collective) =
        (Team::everyone(&plan).led_by(plan.recipe.root), plan.recipe.collective);
    if collective != Collective::Broadcast {
        reduce(&mut plan, &team);
        if team.me == 0 {
            plan.finish(0..1);
        }
    }
    if collective != Collective::Reduce {
        broadcast(&mut plan, &team);
    }
    plan
}

/// This rank's parent, and its children from the nearest.
fn family(team: &Team) -> (Option<usize>, Vec<usize>) {
    let (mut children, mut unit) = (Vec::new(), 1);
    while unit < team.len() {
        if !team.me.is_multiple_of(unit * RADIX) {
            return (Some(team.ranks[team.me - team.me % (unit * RADIX)]), children);
        }
        children.extend((1..RADIX).filter_map(|digit| team.ranks.get(team.me + digit * unit)));
        unit *= RADIX;
    }
    (None, children)
}

/// Reduces the only block to the team's first member.
pub(super) fn reduce(plan: &mut Builder, team: &Team) {
    let (parent, children) = family(team);
    for child in children {
        plan.recv_reduce(child, 0..1);
        plan.join();
    }
    if let Some(parent) = parent {
        plan.give(parent, 0..1);
        plan.join();
    }
}

/// Gives every member the first member's only block.
pub(super) fn broadcast(plan: &mut Builder, team: &Team) {
    let (parent, children) = family(team);
    if let Some(parent) = parent {
        plan.recv(parent, 0..1);
        plan.join();
    }
    for &child in children.iter().rev() {
        plan.send(child, 0..1);
    }
}
