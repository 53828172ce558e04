//! Each block goes straight to the rank that needs it.
//!
//! As an algorithm of its own, it gathers all operands of a block on one rank and folds them in the
//! order of the ranks. The result therefore depends on neither the layout nor the message's size.

use super::{Builder, Share, Team, one, own_block};
use crate::Collective;

pub(super) fn plan(mut plan: Builder) -> Builder {
    let team = Team::everyone(&plan);
    match plan.plan_spec.collective {
        Collective::AllGather => {
            all_gather(&mut plan, &team, &own_block);
            plan.keep(one(team.me));
        }
        Collective::Gather => gather(&mut plan, &team),
        Collective::Scatter | Collective::Broadcast => scatter(&mut plan, &team),
        Collective::AllToAll => all_to_all(&mut plan, &team),
        Collective::ReduceScatter | Collective::Barrier => fold_scatter(&mut plan, &team),
        Collective::Reduce => {
            fold_scatter(&mut plan, &team);
            gather(&mut plan, &team);
        }
        Collective::AllReduce => {
            fold_scatter(&mut plan, &team);
            all_gather(&mut plan, &team, &own_block);
        }
    }
    plan
}

/// Gives every member the others' shares, by the next join.
pub(super) fn all_gather(plan: &mut Builder, team: &Team, share: Share<'_>) {
    let mine = share(team.me);
    for distance in 1..team.len() {
        let (from, to) = (team.before(distance), team.after(distance));
        share(from).into_iter().for_each(|block| plan.recv(team.ranks[from], one(block)));
        mine.iter().for_each(|&block| plan.send(team.ranks[to], one(block)));
    }
}

/// Leaves each member with the team's reduction of its share, taking one member at a time, or as
/// many as a merge does.
pub(super) fn reduce_scatter(plan: &mut Builder, team: &Team, share: Share<'_>) {
    let mine = share(team.me);
    for distance in 1..team.len() {
        let (from, to) = (team.before(distance), team.after(distance));
        plan.make_room(mine.iter().copied().map(one));
        for &block in &mine {
            plan.recv_reduce(team.ranks[from], one(block), team.first_form(plan, from));
        }
        for block in share(to) {
            plan.convert(one(block), team.first_form(plan, team.me));
            plan.give(team.ranks[to], one(block));
        }
    }
    plan.join();
}

fn fold_scatter(plan: &mut Builder, team: &Team) {
    let operands: Vec<_> = (1..team.len()).map(|_| plan.spare(team.me)).collect();
    for (distance, &operand) in (1..).zip(&operands) {
        plan.recv_into(team.before(distance), operand);
        plan.send(team.after(distance), one(team.after(distance)));
    }
    plan.join();
    plan.fold(team.me, |rank| operands[(team.me + team.len() - rank - 1) % team.len()]);
}

fn gather(plan: &mut Builder, team: &Team) {
    if team.me == plan.plan_spec.root {
        (1..team.len())
            .map(|distance| team.after(distance))
            .for_each(|rank| plan.recv(rank, one(rank)));
        plan.keep(one(team.me));
    } else {
        plan.send(plan.plan_spec.root, one(team.me));
    }
}

fn scatter(plan: &mut Builder, team: &Team) {
    if team.me == plan.plan_spec.root {
        (1..team.len())
            .map(|distance| team.after(distance))
            .for_each(|rank| plan.send(rank, one(rank)));
        plan.keep(one(team.me));
    } else {
        plan.recv(plan.plan_spec.root, one(team.me));
    }
}

fn all_to_all(plan: &mut Builder, team: &Team) {
    let others = || (1..team.len()).map(|distance| team.after(distance));
    others().for_each(|rank| plan.send(rank, one(rank)));
    let mut parked = Vec::new();
    for rank in others() {
        if plan.plan_spec.in_place {
            // The block's place is taken until its send has completed.
            let spare = plan.spare(rank);
            plan.recv_into(rank, spare);
            parked.push(spare);
        } else {
            plan.recv(rank, one(rank));
        }
    }
    plan.keep(one(team.me));
    plan.join();
    for spare in parked {
        let home = plan.home(one(spare.block));
        plan.copy(spare, home);
    }
}
