//! Recursive doubling and halving-doubling: exchanges between partners whose indices differ in one
//! bit.
//!
//! That needs a power of two of members, called the *core*. As in MPICH, each *extra* member first
//! sends its data to a member of the core, and gets the result from it at the end. Partners compute
//! the same reduction, and every built-in reduction is exactly commutative, so they end with the
//! same bits.

use super::{Builder, Team, one};
use crate::plan::Blocks;
use crate::{Collective, Form, Step};

/// The largest power of two that is at most `size`.
pub(super) fn core(size: usize) -> usize {
    1 << size.ilog2()
}

fn distances(team: &Team) -> impl DoubleEndedIterator<Item = usize> + use<> {
    (0..team.len().ilog2()).map(|bit| 1 << bit)
}

/// The run of `len` blocks that starts at a multiple of `len` and contains block `index`.
fn aligned_run(index: usize, len: usize) -> Blocks {
    index / len * len..(index / len + 1) * len
}

/// The form in which the core's member at `index` sends in its exchange number `hop`.
fn form(plan: &Builder, team: &Team, index: usize, hop: usize) -> Form {
    let has_extra = index + core(team.len()) < team.len();
    if hop > 0 || has_extra { plan.form(true) } else { team.first_form(plan, index) }
}

pub(super) fn plan(mut plan: Builder) -> Builder {
    let team = Team::everyone(&plan);
    if plan.plan_spec.collective == Collective::AllGather {
        plan.copy_to_destination(one(team.me));
        all_gather(&mut plan, &team);
    } else {
        all_reduce(&mut plan, &team);
    }
    plan
}

/// Recursive doubling of the only block.
pub(super) fn all_reduce(plan: &mut Builder, team: &Team) {
    in_core(plan, team, 0..1, |plan| {
        if plan.widens() {
            for (hop, distance) in distances(team).enumerate() {
                let partner = team.me ^ distance;
                // Partners must reduce the same two values to get the same bits. So if this rank
                // rounds what it sends, it also continues with the rounded value.
                plan.convert(0..1, form(plan, team, team.me, hop));
                plan.send(team.ranks[partner], 0..1);
                plan.recv_reduce(team.ranks[partner], 0..1, form(plan, team, partner, hop));
                plan.join();
            }
            return plan.finish(0..1);
        }
        let theirs = plan.alloc_cell(0);
        for distance in distances(team) {
            let partner = team.ranks[team.me ^ distance];
            plan.recv_into(partner, theirs);
            plan.send(partner, 0..1);
            plan.join();
            if plan.plan_spec.collective.reduces() {
                let (with, into) = (plan.location(0..1), plan.destination(0..1));
                plan.push(Step::Reduce { from: theirs, with, into });
            }
        }
        plan.finish(0..1);
    });
}

/// Halving and doubling, with a block for each member of the core.
pub(super) fn halving(mut plan: Builder) -> Builder {
    let team = Team::everyone(&plan);
    in_core(&mut plan, &team, 0..core(team.len()), |plan| {
        for (hop, distance) in distances(&team).rev().enumerate() {
            let (partner, kept) = (team.me ^ distance, aligned_run(team.me, distance));
            plan.prepare_to_reduce([kept.clone()]);
            plan.recv_reduce(team.ranks[partner], kept, form(plan, &team, partner, hop));
            plan.send(team.ranks[partner], aligned_run(partner, distance));
            plan.join();
        }
        plan.finish(one(team.me));
        all_gather(plan, &team);
    });
    plan
}

fn all_gather(plan: &mut Builder, team: &Team) {
    for distance in distances(team) {
        let partner = team.me ^ distance;
        plan.recv(team.ranks[partner], aligned_run(partner, distance));
        plan.send(team.ranks[partner], aligned_run(team.me, distance));
        plan.join();
    }
}

/// Runs `all_reduce` on the core, and has the extra members send their data before it and receive
/// the result after it.
fn in_core(plan: &mut Builder, team: &Team, blocks: Blocks, all_reduce: impl FnOnce(&mut Builder)) {
    let core = core(team.len());
    if team.me >= core {
        let core_member = team.ranks[team.me - core];
        plan.convert(blocks.clone(), team.first_form(plan, team.me));
        plan.send(core_member, blocks.clone());
        plan.join();
        plan.recv(core_member, blocks);
    } else if let Some(&extra) = team.ranks.get(team.me + core) {
        plan.prepare_to_reduce([blocks.clone()]);
        plan.recv_reduce(extra, blocks.clone(), team.first_form(plan, team.me + core));
        plan.join();
        all_reduce(plan);
        plan.send(extra, blocks);
    } else {
        all_reduce(plan);
    }
    plan.join();
}
