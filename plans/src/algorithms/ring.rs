//! Ring and chain algorithms. Each rank exchanges data only with its two neighbours, which takes
//! the fewest bytes but the most hops.

use super::{BlocksOf, Builder, Team, one, own_block};
use crate::Collective;

pub(super) fn plan(mut plan: Builder) -> Builder {
    let (team, own, root) = (Team::everyone(&plan), one(plan.rank), plan.plan_spec.root);
    match plan.plan_spec.collective {
        Collective::Broadcast => chain_broadcast(&mut plan, &team.rooted_at(root)),
        Collective::Reduce => {
            let team = team.rooted_at(root);
            chain_reduce(&mut plan, &team);
            if team.me == 0 {
                plan.finish(0..1);
            }
        }
        Collective::AllGather => {
            all_gather(&mut plan, &team, &own_block);
            plan.copy_to_destination(own);
        }
        collective => {
            reduce_scatter(&mut plan, &team, &own_block);
            plan.finish(own);
            if collective == Collective::AllReduce {
                all_gather(&mut plan, &team, &own_block);
            }
        }
    }
    plan
}

/// Leaves each member with the team's reduction of its own blocks.
pub(super) fn reduce_scatter(plan: &mut Builder, team: &Team, blocks_of: BlocksOf<'_>) {
    let (next, previous) = (team.ranks[team.after(1)], team.ranks[team.before(1)]);
    for hop in 1..team.len() {
        blocks_of(team.before(hop + 1))
            .into_iter()
            .for_each(|block| plan.recv_reduce(previous, one(block), plan.form(hop > 1)));
        blocks_of(team.before(hop))
            .into_iter()
            .for_each(|block| plan.send_and_free(next, one(block)));
        plan.join();
    }
}

/// Gives every member the other members' blocks.
pub(super) fn all_gather(plan: &mut Builder, team: &Team, blocks_of: BlocksOf<'_>) {
    let (next, previous) = (team.ranks[team.after(1)], team.ranks[team.before(1)]);
    for hop in 1..team.len() {
        blocks_of(team.before(hop)).into_iter().for_each(|block| plan.recv(previous, one(block)));
        blocks_of(team.before(hop - 1)).into_iter().for_each(|block| plan.send(next, one(block)));
        plan.join();
    }
}

/// Passes the only block along the team from its first member. Segments make it a pipeline.
pub(super) fn chain_broadcast(plan: &mut Builder, team: &Team) {
    if team.me > 0 {
        plan.recv(team.ranks[team.me - 1], 0..1);
        plan.join();
    }
    if let Some(&next) = team.ranks.get(team.me + 1) {
        plan.send(next, 0..1);
    }
}

/// Reduces the only block along the team to its first member.
pub(super) fn chain_reduce(plan: &mut Builder, team: &Team) {
    if let Some(&next) = team.ranks.get(team.me + 1) {
        plan.recv_reduce(next, 0..1, plan.form(team.me + 2 < team.len()));
        plan.join();
    }
    if team.me > 0 {
        plan.send_and_free(team.ranks[team.me - 1], 0..1);
    }
}
