//! Algorithms for ranks that share memory, which send no messages. Each rank *publishes* what the
//! others need, by copying it to its slot in shared scratch and signalling. The others copy or
//! reduce straight out of that slot.

use super::{Builder, Team, one};
use crate::{Area, Collective, Form, Range, Step};

fn slot(rank: usize, cell: usize, block: usize) -> Range {
    Range { area: Area::Shared(rank), cell, block, len: 1, form: Form::Element }
}

/// The cell in which `rank` puts a block for `reader`.
fn cell_for(plan: &Builder, rank: usize, reader: usize) -> usize {
    (reader + plan.size - rank - 1) % plan.size
}

fn others(plan: &Builder) -> impl Iterator<Item = usize> + use<> {
    let team = Team::everyone(plan);
    (1..team.len()).map(move |distance| team.after(distance))
}

fn publish(plan: &mut Builder, block: usize, cell: usize, phase: u8) {
    plan.copy(plan.location(one(block)), slot(plan.rank, cell, block));
    plan.push(Step::Signal { phase });
}

/// Publishes block `r` for each other rank `r`, in a cell of its own.
fn publish_per_rank(plan: &mut Builder) {
    for reader in others(plan) {
        let cell = cell_for(plan, plan.rank, reader);
        plan.copy(plan.location(one(reader)), slot(plan.rank, cell, reader));
    }
    plan.push(Step::Signal { phase: 0 });
}

/// Waits for `peer` to publish `block` in `cell`, and copies it to its destination.
fn fetch(plan: &mut Builder, peer: usize, cell: usize, block: usize, phase: u8) {
    plan.push(Step::Wait { peer, phase });
    let destination = plan.destination(one(block));
    plan.copy(slot(peer, cell, block), destination);
}

/// Waits for every other rank, and reduces `block` from the `cell` of each one's slot.
fn fold(plan: &mut Builder, block: usize, cell: impl Fn(&Builder, usize) -> usize) {
    others(plan).for_each(|peer| plan.push(Step::Wait { peer, phase: 0 }));
    let slots: Vec<_> = (0..plan.size).map(|rank| slot(rank, cell(plan, rank), block)).collect();
    plan.fold(block, |rank| slots[rank]);
}

fn reduce_scatter(plan: &mut Builder) {
    publish_per_rank(plan);
    fold(plan, plan.rank, |plan, rank| cell_for(plan, rank, plan.rank));
}

pub(super) fn plan(mut builder: Builder) -> Builder {
    use Collective::*;
    let plan = &mut builder;
    let (me, root, collective) = (plan.rank, plan.plan_spec.root, plan.plan_spec.collective);
    let has_cell_per_peer = matches!(collective, ReduceScatter | Scatter | AllToAll);
    plan.use_shared_scratch(if has_cell_per_peer { plan.size - 1 } else { 1 });
    match collective {
        Barrier => {
            plan.push(Step::Signal { phase: 0 });
            fold(plan, 0, |_, _| 0);
        }
        AllReduce => {
            publish(plan, 0, 0, 0);
            fold(plan, 0, |_, _| 0);
        }
        Reduce if me == root => fold(plan, 0, |_, _| 0),
        Broadcast if me != root => fetch(plan, root, 0, 0, 0),
        Reduce | Broadcast => publish(plan, 0, 0, 0),
        Gather if me != root => publish(plan, me, 0, 0),
        Gather | AllGather => {
            if collective == AllGather {
                publish(plan, me, 0, 0);
            }
            plan.copy_to_destination(one(me));
            others(plan).for_each(|peer| fetch(plan, peer, 0, peer, 0));
        }
        ReduceScatter => reduce_scatter(plan),
        Scatter if me != root => fetch(plan, root, cell_for(plan, root, me), me, 0),
        Scatter | AllToAll => {
            publish_per_rank(plan);
            plan.copy_to_destination(one(me));
            if collective == AllToAll {
                others(plan).for_each(|peer| fetch(plan, peer, cell_for(plan, peer, me), peer, 0));
            }
        }
    }
    builder
}

/// An allreduce in which each rank reduces one block, and publishes it in its last cell.
pub(super) fn split(mut plan: Builder) -> Builder {
    let (me, last) = (plan.rank, plan.size - 1);
    plan.use_shared_scratch(plan.size);
    reduce_scatter(&mut plan);
    publish(&mut plan, me, last, 1);
    others(&plan).for_each(|peer| fetch(&mut plan, peer, last, peer, 1));
    plan
}
