//! Each block goes straight to the rank that needs it.
//!
//! As an algorithm of its own, it gathers all operands of a block on one rank and folds them in the
//! order of the ranks. The result therefore depends on neither the layout nor the message's size.

use super::{BlocksOf, Builder, Team, one, own_block};
use crate::Collective;

pub(super) fn plan(mut plan: Builder) -> Builder {
    let team = Team::everyone(&plan);
    match plan.plan_spec.collective {
        Collective::AllGather => {
            all_gather(&mut plan, &team, &own_block);
            plan.copy_to_destination(one(team.me));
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

/// Gives every member the other members' blocks. The caller must join.
pub(super) fn all_gather(plan: &mut Builder, team: &Team, blocks_of: BlocksOf<'_>) {
    let mine = blocks_of(team.me);
    for distance in 1..team.len() {
        let (from, to) = (team.before(distance), team.after(distance));
        blocks_of(from).into_iter().for_each(|block| plan.recv(team.ranks[from], one(block)));
        mine.iter().for_each(|&block| plan.send(team.ranks[to], one(block)));
    }
}

/// Leaves each member with the team's reduction of its own blocks. It receives from one member at a
/// time or, if the plan widens, from as many as one merge takes.
pub(super) fn reduce_scatter(plan: &mut Builder, team: &Team, blocks_of: BlocksOf<'_>) {
    let mine = blocks_of(team.me);
    for distance in 1..team.len() {
        let (from, to) = (team.before(distance), team.after(distance));
        plan.prepare_to_reduce(mine.iter().copied().map(one));
        for &block in &mine {
            plan.recv_reduce(team.ranks[from], one(block), team.first_form(plan, from));
        }
        for block in blocks_of(to) {
            plan.convert(one(block), team.first_form(plan, team.me));
            plan.send_and_free(team.ranks[to], one(block));
        }
    }
    plan.join();
}

/// A reduce-scatter in the order of the ranks: receives every rank's operand, and then folds them.
fn fold_scatter(plan: &mut Builder, team: &Team) {
    let operands: Vec<_> = (1..team.len()).map(|_| plan.alloc_cell(team.me)).collect();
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
        plan.copy_to_destination(one(team.me));
    } else {
        plan.send(plan.plan_spec.root, one(team.me));
    }
}

fn scatter(plan: &mut Builder, team: &Team) {
    if team.me == plan.plan_spec.root {
        (1..team.len())
            .map(|distance| team.after(distance))
            .for_each(|rank| plan.send(rank, one(rank)));
        plan.copy_to_destination(one(team.me));
    } else {
        plan.recv(plan.plan_spec.root, one(team.me));
    }
}

fn all_to_all(plan: &mut Builder, team: &Team) {
    let others = || (1..team.len()).map(|distance| team.after(distance));
    others().for_each(|rank| plan.send(rank, one(rank)));
    let mut staged = Vec::new();
    for rank in others() {
        if plan.plan_spec.in_place {
            // In place, the block cannot be overwritten until its send has completed.
            let cell = plan.alloc_cell(rank);
            plan.recv_into(rank, cell);
            staged.push(cell);
        } else {
            plan.recv(rank, one(rank));
        }
    }
    plan.copy_to_destination(one(team.me));
    plan.join();
    for cell in staged {
        let destination = plan.destination(one(cell.block));
        plan.copy(cell, destination);
    }
}
