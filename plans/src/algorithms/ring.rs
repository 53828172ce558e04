//! Each rank talks only to its two neighbours, and sends no byte twice.

use super::{Builder, Share, Team, one, own_block};
use crate::Collective;

pub(super) fn plan(mut plan: Builder) -> Builder {
    let (team, own, root) = (Team::everyone(&plan), one(plan.rank), plan.plan_spec.root);
    match plan.plan_spec.collective {
        Collective::Broadcast => pass_down(&mut plan, &team.led_by(root)),
        Collective::Reduce => {
            let team = team.led_by(root);
            pass_up(&mut plan, &team);
            if team.me == 0 {
                plan.finish(0..1);
            }
        }
        Collective::AllGather => {
            all_gather(&mut plan, &team, &own_block);
            plan.keep(own);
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

/// Leaves each member with the team's reduction of its share.
pub(super) fn reduce_scatter(plan: &mut Builder, team: &Team, share: Share<'_>) {
    let (next, previous) = (team.ranks[team.after(1)], team.ranks[team.before(1)]);
    for hop in 1..team.len() {
        share(team.before(hop + 1))
            .into_iter()
            .for_each(|block| plan.recv_reduce(previous, one(block), plan.form(hop > 1)));
        share(team.before(hop)).into_iter().for_each(|block| plan.give(next, one(block)));
        plan.join();
    }
}

/// Gives every member the others' shares.
pub(super) fn all_gather(plan: &mut Builder, team: &Team, share: Share<'_>) {
    let (next, previous) = (team.ranks[team.after(1)], team.ranks[team.before(1)]);
    for hop in 1..team.len() {
        share(team.before(hop)).into_iter().for_each(|block| plan.recv(previous, one(block)));
        share(team.before(hop - 1)).into_iter().for_each(|block| plan.send(next, one(block)));
        plan.join();
    }
}

/// Passes the only block along the team from its first member. Segments make it a pipeline.
pub(super) fn pass_down(plan: &mut Builder, team: &Team) {
    if team.me > 0 {
        plan.recv(team.ranks[team.me - 1], 0..1);
        plan.join();
    }
    if let Some(&next) = team.ranks.get(team.me + 1) {
        plan.send(next, 0..1);
    }
}

/// Reduces the only block along the team to its first member.
pub(super) fn pass_up(plan: &mut Builder, team: &Team) {
    if let Some(&next) = team.ranks.get(team.me + 1) {
        plan.recv_reduce(next, 0..1, plan.form(team.me + 2 < team.len()));
        plan.join();
    }
    if team.me > 0 {
        plan.give(team.ranks[team.me - 1], 0..1);
    }
}
