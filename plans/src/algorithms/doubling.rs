//! Exchanges between partners whose indices differ in one bit.
//!
//! That needs a power of two, the core. Each member beyond it hands its data to a member of the
//! core first, and gets the result back last. Partners compute the same reduction, and every
//! built-in reduction is exactly commutative, so they end with the same bits.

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

/// The `len` blocks, aligned to their number, among which is block `index`.
fn around(index: usize, len: usize) -> Blocks {
    index / len * len..(index / len + 1) * len
}

/// The form in which the core's member at `index` sends in its exchange number `hop`.
fn form(plan: &Builder, team: &Team, index: usize, hop: usize) -> Form {
    let has_guest = index + core(team.len()) < team.len();
    if hop > 0 || has_guest { plan.form(true) } else { team.first_form(plan, index) }
}

pub(super) fn plan(mut plan: Builder) -> Builder {
    let team = Team::everyone(&plan);
    if plan.plan_spec.collective == Collective::AllGather {
        plan.keep(one(team.me));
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
                // This rank goes on with what it sends, rounded or not, just as its partner does.
                plan.convert(0..1, form(plan, team, team.me, hop));
                plan.send(team.ranks[partner], 0..1);
                plan.recv_reduce(team.ranks[partner], 0..1, form(plan, team, partner, hop));
                plan.join();
            }
            return plan.finish(0..1);
        }
        let theirs = plan.spare(0);
        for distance in distances(team) {
            let partner = team.ranks[team.me ^ distance];
            plan.recv_into(partner, theirs);
            plan.send(partner, 0..1);
            plan.join();
            if plan.plan_spec.collective.reduces() {
                let (with, into) = (plan.place(0..1), plan.home(0..1));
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
            let (partner, kept) = (team.me ^ distance, around(team.me, distance));
            plan.make_room([kept.clone()]);
            plan.recv_reduce(team.ranks[partner], kept, form(plan, &team, partner, hop));
            plan.send(team.ranks[partner], around(partner, distance));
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
        plan.recv(team.ranks[partner], around(partner, distance));
        plan.send(team.ranks[partner], around(team.me, distance));
        plan.join();
    }
}

/// Runs `all_reduce` on the core, on behalf of the whole team.
fn in_core(plan: &mut Builder, team: &Team, blocks: Blocks, all_reduce: impl FnOnce(&mut Builder)) {
    let core = core(team.len());
    if team.me >= core {
        let host = team.ranks[team.me - core];
        plan.convert(blocks.clone(), team.first_form(plan, team.me));
        plan.send(host, blocks.clone());
        plan.join();
        plan.recv(host, blocks);
    } else if let Some(&guest) = team.ranks.get(team.me + core) {
        plan.make_room([blocks.clone()]);
        plan.recv_reduce(guest, blocks.clone(), team.first_form(plan, team.me + core));
        plan.join();
        all_reduce(plan);
        plan.send(guest, blocks);
    } else {
        all_reduce(plan);
    }
    plan.join();
}
