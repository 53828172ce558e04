//! Checks every algorithm on many clusters, and checks that a plan that breaks each rule is
//! rejected.

use super::*;
use crate::Algorithm::*;
use crate::Collective::*;
use crate::{Algorithm, Step};

type Parts = Vec<(PlanSpec, Plan)>;
/// Whether a rank works in place.
type Placement = fn(usize) -> bool;

const IN_PLACE: Placement = |_| true;
const OUT_OF_PLACE: Placement = |_| false;
const MIXED: Placement = |rank| rank % 3 == 1;

fn parts(plan_spec: PlanSpec, cluster: &Cluster, in_place: Placement) -> Parts {
    let part = |rank| {
        let plan_spec = PlanSpec { in_place: in_place(rank), ..plan_spec };
        (plan_spec, Plan::new(plan_spec, cluster, rank))
    };
    (0..cluster.size()).map(part).collect()
}

fn one_node(ranks: usize) -> Cluster {
    Cluster::new(vec![0; ranks]).sharing_memory(true)
}

/// Checks all that `algorithms` can do on `cluster`, and returns how many calls that was.
fn check_all(
    algorithms: &[Algorithm],
    cluster: &Cluster,
    roots: &[usize],
    placements: &[Placement],
) -> usize {
    let mut checked = 0;
    let native = Collective::ALL.iter().map(|&collective| (collective, Partials::Native));
    let widened = [AllReduce, Reduce, ReduceScatter].map(|each| (each, Partials::Packed));
    for (collective, partials) in
        native.chain(widened).chain([(Reduce, Partials::Wide), (AllReduce, Partials::Wide)])
    {
        let (uneven, ordered) = (false, false);
        let workload =
            Workload { collective, bytes: 0, element_size: 4, uneven, ordered, partials };
        let is_wanted = |algorithm: Algorithm| match partials {
            Partials::Native => true,
            // Only these algorithms tell the two kinds of widening apart.
            Partials::Wide => matches!(algorithm, Hierarchical | HierarchicalTree),
            // These take long on many ranks, and only repeat the steps that they take on a few.
            Partials::Packed => cluster.size() < 100 || !matches!(algorithm, Ring | Pairwise),
        };
        for &algorithm in
            algorithms.iter().filter(|&&each| is_wanted(each) && each.fits(&workload, cluster))
        {
            for &root in if collective.has_root() { roots } else { &[0] } {
                for (index, &placement) in placements.iter().enumerate() {
                    let plan_spec =
                        PlanSpec { collective, algorithm, root, in_place: false, partials };
                    if let Err(violation) = check(cluster, &parts(plan_spec, cluster, placement)) {
                        panic!(
                            "{violation}\nin placement {index} of {plan_spec:?}\non {cluster:?}"
                        );
                    }
                    checked += 1;
                }
            }
        }
    }
    checked
}

fn check_up_to_33_ranks(cluster: impl Fn(usize) -> Cluster) {
    for ranks in 1..=33 {
        let (roots, placements) = ([0, ranks / 2, ranks - 1], [IN_PLACE, OUT_OF_PLACE, MIXED]);
        assert!(check_all(Algorithm::ALL, &cluster(ranks), &roots, &placements) > 0);
    }
}

#[test]
fn every_plan_is_right_on_one_node() {
    check_up_to_33_ranks(one_node);
}

#[test]
fn every_plan_is_right_on_nodes_of_equal_size() {
    check_up_to_33_ranks(|ranks| {
        let nodes = (2..ranks).find(|nodes| ranks % nodes == 0).unwrap_or(ranks);
        Cluster::new((0..ranks).map(|rank| rank * nodes / ranks))
    });
}

#[test]
fn every_plan_is_right_on_uneven_nodes() {
    check_up_to_33_ranks(|ranks| Cluster::new((0..ranks).map(|rank| rank / 3)));
    check_up_to_33_ranks(|ranks| Cluster::new((0..ranks).map(|rank| rank * 4 / 3 / ranks)));
}

#[test]
fn every_plan_is_right_on_interleaved_nodes() {
    check_up_to_33_ranks(|ranks| Cluster::new((0..ranks).map(|rank| rank % 3)));
}

#[test]
fn every_plan_is_right_on_1024_ranks() {
    let even = Cluster::new((0..1024).map(|rank| rank / 8));
    let uneven = Cluster::new((0..1024).map(|rank| rank % 100));
    assert!(check_all(Algorithm::ALL, &even, &[517], &[MIXED]) > 0);
    assert!(check_all(&[Hierarchical, HierarchicalTree], &uneven, &[517], &[MIXED]) > 0);
}

/// The correct plans of four ranks, which a test edits so that they break one rule.
struct Mutant(Parts);

impl Mutant {
    fn of(collective: Collective, algorithm: Algorithm) -> Self {
        Self::placed(collective, algorithm, OUT_OF_PLACE)
    }

    fn placed(collective: Collective, algorithm: Algorithm, placement: Placement) -> Self {
        let plan_spec = PlanSpec {
            collective,
            algorithm,
            root: 0,
            in_place: false,
            partials: Partials::Native,
        };
        Self(parts(plan_spec, &one_node(4), placement))
    }

    fn widened(collective: Collective, algorithm: Algorithm) -> Self {
        let partials = Partials::Packed;
        let plan_spec = PlanSpec { collective, algorithm, root: 0, in_place: false, partials };
        Self(parts(plan_spec, &one_node(4), OUT_OF_PLACE))
    }

    fn plan(mut self, rank: usize, edit: impl FnOnce(&mut Plan)) -> Self {
        edit(&mut self.0[rank].1);
        self
    }

    fn set(self, rank: usize, index: usize, step: Step) -> Self {
        self.plan(rank, |plan| plan.steps[index] = step)
    }

    fn insert(self, rank: usize, index: usize, step: Step) -> Self {
        self.plan(rank, |plan| plan.steps.insert(index, step))
    }

    fn append(self, rank: usize, step: Step) -> Self {
        self.plan(rank, |plan| plan.steps.push(step))
    }

    fn remove(self, rank: usize, index: usize) -> Self {
        self.plan(rank, |plan| drop(plan.steps.remove(index)))
    }

    fn swap(self, rank: usize, first: usize, second: usize) -> Self {
        self.plan(rank, |plan| plan.steps.swap(first, second))
    }

    #[track_caller]
    fn breaks(self, rule: Rule, words: &str) {
        let violation = check(&one_node(4), &self.0).unwrap_err();
        assert!(
            violation.rule == rule && violation.to_string().contains(words),
            "{:?}: {violation}",
            violation.rule
        );
    }
}

fn input(block: usize) -> Range {
    Range { area: Area::Input, cell: block, block, len: 1, form: Form::Element }
}

fn output(block: usize) -> Range {
    Range { area: Area::Output, ..input(block) }
}

fn scratch(cell: usize, block: usize) -> Range {
    Range { area: Area::Scratch, cell, ..input(block) }
}

fn shared(rank: usize) -> Range {
    Range { area: Area::Shared(rank), ..input(0) }
}

fn copy(from: Range, into: Range) -> Step {
    Step::Copy { from, into }
}

fn send(peer: usize, nth: usize, from: Range) -> Step {
    Step::Send { peer, nth, from }
}

fn recv(peer: usize, nth: usize, into: Range) -> Step {
    Step::Recv { peer, nth, into }
}

/// Twice a receive, a send, a join and a reduce; then a finish.
fn doubling() -> Mutant {
    Mutant::of(AllReduce, RecursiveDoubling)
}

/// A copy to shared scratch, a signal, three waits and a fold.
fn direct() -> Mutant {
    Mutant::of(AllReduce, Direct)
}

/// On the root three receives, a copy and a join; on the others a send and a join.
fn gather() -> Mutant {
    Mutant::of(Gather, Pairwise)
}

#[test]
fn a_violation_names_its_rank_and_step() {
    let violation = check(&one_node(4), &gather().remove(2, 0).0).unwrap_err();
    assert_eq!((violation.rank, violation.step), (0, Some(1)));
    assert_eq!(
        violation.to_string(),
        "rank 0, step 1: receive output[2] from rank 2: rank 2 never sends it message 0"
    );
}

#[test]
fn plans_that_disagree_are_rejected() {
    Mutant(Vec::new()).breaks(Rule::Agreement, "0 plans for 4 ranks");
    doubling().plan(2, |plan| plan.blocks = 2).breaks(Rule::Agreement, "rank 2: its spec");
    direct().plan(1, |plan| plan.shared_cells = 2).breaks(Rule::Agreement, "rank 1: its spec");
    gather().plan(0, |plan| plan.blocks = 1).breaks(Rule::Agreement, "1 blocks for 4 ranks");
    assert_eq!(check(&Cluster::new([0; 4]), &direct().0).unwrap_err().rule, Rule::Agreement);
    assert_eq!(check(&Cluster::new([]), &[]).unwrap_err().rule, Rule::Agreement);
}

#[test]
fn a_step_out_of_bounds_is_rejected() {
    let sending = |from| gather().set(1, 0, send(0, 0, from));
    sending(input(2)).breaks(Rule::Bounds, "there is no input[2]");
    sending(output(1)).breaks(Rule::Bounds, "there is no output[1]");
    sending(Range { cell: 0, ..input(1) }).breaks(Rule::Bounds, "there is no input[0]");
    sending(Range { len: usize::MAX, ..input(1) }).breaks(Rule::Bounds, "from block 1, of 4");
    sending(shared(1)).breaks(Rule::Bounds, "can reach board1[0]");
    gather().set(1, 0, send(4, 0, input(1))).breaks(Rule::Bounds, "4 is not a peer");
    gather().set(1, 0, send(0, 1 << 24, input(1))).breaks(Rule::Bounds, "does not fit a tag");
    gather().append(1, Step::Signal { phase: 0 }).breaks(Rule::Bounds, "has no shared scratch");
    doubling().plan(3, |plan| plan.scratch = 0).breaks(Rule::Bounds, "there is no scratch[0]");
    direct().set(0, 1, Step::Signal { phase: 4 }).breaks(Rule::Bounds, "only 4 phases");
    let beyond = Range { cell: 1, ..shared(0) };
    direct().set(0, 0, copy(input(0), beyond)).breaks(Rule::Bounds, "there is no board0[1]");
    let in_place = Mutant::placed(Gather, Pairwise, IN_PLACE);
    in_place.set(1, 0, send(0, 0, input(1))).breaks(Rule::Bounds, "there is no input[1]");
}

#[test]
fn a_run_of_blocks_that_may_lie_apart_is_rejected() {
    let two = |range| Range { len: 2, ..range };
    gather().set(0, 0, recv(1, 0, two(output(1)))).breaks(Rule::Bounds, "end to end");
    let doubling = Mutant::of(AllGather, RecursiveDoubling).plan(0, |plan| plan.scratch = 2);
    doubling.append(0, copy(two(output(0)), two(scratch(0, 0)))).breaks(Rule::Bounds, "end to end");
}

#[test]
fn a_write_to_what_is_only_for_reading_is_rejected() {
    doubling().append(1, copy(output(0), input(0))).breaks(Rule::ReadOnly, "input[0] is not");
    direct().set(1, 0, copy(input(0), shared(2))).breaks(Rule::ReadOnly, "board2[0] is not");
    let reduce = Mutant::placed(Reduce, Tree, IN_PLACE);
    reduce.append(1, Step::Finish(output(0))).breaks(Rule::ReadOnly, "output[0] is not");
}

#[test]
fn a_transfer_with_no_match_is_rejected() {
    gather().remove(0, 0).breaks(Rule::Matching, "rank 1, step 0");
    gather().set(1, 0, send(0, 1, input(1))).breaks(Rule::Matching, "never sends it message 0");
    gather().insert(1, 0, send(0, 0, input(1))).breaks(Rule::Matching, "no receive left");
    gather().set(0, 1, recv(1, 0, output(2))).breaks(Rule::Matching, "already taken");
}

#[test]
fn blocks_that_may_differ_in_size_are_rejected() {
    gather().set(0, 0, recv(1, 0, output(2))).breaks(Rule::Size, "sends other blocks");
    gather().set(0, 3, copy(input(0), output(1))).breaks(Rule::Size, "hold different blocks");
    let all_to_all = Mutant::of(AllToAll, Pairwise);
    all_to_all.append(0, copy(input(1), output(1))).breaks(Rule::Size, "hold different blocks");
    let staged = gather().plan(0, |plan| plan.scratch = 1).append(0, copy(input(0), scratch(0, 0)));
    staged.append(0, copy(scratch(0, 1), output(1))).breaks(Rule::Size, "not written as block 1");
}

#[test]
fn a_plan_that_may_not_finish_is_rejected() {
    // Both send first, which works only while the wire buffers.
    let sends_first = |mutant: Mutant, rank| mutant.swap(rank, 0, 1).insert(rank, 1, Step::Join);
    sends_first(sends_first(doubling(), 0), 1).breaks(Rule::Progress, "for ever for rank 1");
    direct().remove(2, 1).breaks(Rule::Progress, "wait for phase 0 of rank 2");
    gather().remove(1, 1).breaks(Rule::Progress, "no join follows it");
}

#[test]
fn conflicting_uses_of_a_cell_are_rejected() {
    doubling().swap(0, 2, 3).breaks(Rule::Conflict, "step 0 uses scratch[0]");
    let in_place = Mutant::placed(AllReduce, RecursiveDoubling, IN_PLACE);
    in_place.set(0, 0, recv(1, 0, output(0))).breaks(Rule::Conflict, "step 0 uses output[0]");
    doubling().insert(0, 6, copy(input(0), output(0))).breaks(Rule::Conflict, "step 5 uses");
    Mutant::of(Reduce, Tree).remove(0, 1).breaks(Rule::Conflict, "step 0 uses output[0]");
    doubling().append(0, copy(output(0), output(0))).breaks(Rule::Conflict, "overlaps");
}

#[test]
fn a_race_in_shared_scratch_is_rejected() {
    direct().remove(3, 2).breaks(Rule::Publication, "no signal that publishes board0[0]");
    direct().swap(0, 0, 1).breaks(Rule::Publication, "no signal that publishes board0[0]");
    direct().append(1, copy(output(0), shared(1))).breaks(Rule::Publication, "may be reading");
    direct().set(0, 1, Step::Signal { phase: 1 }).breaks(Rule::Publication, "phase 0 comes next");
}

#[test]
fn a_contribution_that_is_lost_or_repeated_is_rejected() {
    let reducing = |from| Step::Reduce { from, with: output(0), into: output(0) };
    doubling().remove(0, 7).breaks(Rule::Contribution, "2 contributions from 4 ranks");
    doubling().insert(0, 7, reducing(input(0))).breaks(Rule::Contribution, "5 contributions");
    let own_thrice = doubling().set(0, 7, reducing(input(0))).insert(0, 7, reducing(input(0)));
    own_thrice.breaks(Rule::Contribution, "output[0] ends with the wrong data");
    gather().remove(0, 3).breaks(Rule::Contribution, "nothing has been written to output[0]");
    let broadcast = Mutant::of(Broadcast, Tree);
    broadcast.append(0, reducing(input(0))).breaks(Rule::Contribution, "has no reduction");
}

#[test]
fn a_reduction_that_is_not_completed_exactly_once_is_rejected() {
    doubling().remove(1, 8).breaks(Rule::Completion, "never completed");
    doubling().append(1, Step::Finish(output(0))).breaks(Rule::Completion, "already complete");
}

#[test]
fn a_reduction_out_of_the_promised_order_is_rejected() {
    let reverse = |plan: &mut Plan| {
        let Some(Step::Fold { operands, .. }) = plan.steps.last_mut() else { unreachable!() };
        operands.reverse();
    };
    direct().plan(2, reverse).breaks(Rule::Order, "operand 0 is not rank 0's");
    let mut ring = Mutant::of(AllReduce, Ring);
    ring.0.iter_mut().for_each(|(plan_spec, _)| plan_spec.algorithm = Pairwise);
    ring.breaks(Rule::Order, "only by folding");
}

#[test]
fn a_widened_plan_that_rounds_too_often_or_mistakes_a_form_is_rejected() {
    let mut native = doubling();
    native.0.iter_mut().for_each(|(plan_spec, _)| plan_spec.partials = Partials::Wide);
    native.breaks(Rule::Rounding, "it rounds a partial result");

    // A send, a receive, a join and a merge into scratch[2..4]; the same again into the output.
    let doubling = || Mutant::widened(AllReduce, RecursiveDoubling);
    let stored = |form| Range { form, ..scratch(2, 0) };
    let merge = |count, into| Step::Merge { operands: vec![input(0); count], into };
    let merging = |count, form| doubling().insert(0, 0, merge(count, stored(form)));
    merging(2, Form::Packed(2)).breaks(Rule::Rounding, "packed only 0 times");
    merging(2, Form::Packed(3)).breaks(Rule::Contribution, "it has 2 contributions");
    merging(2, Form::Element).breaks(Rule::Contribution, "2 contributions from 4 ranks");
    merging(9, Form::Wide).breaks(Rule::Bounds, "1 to 8 operands");
    doubling().set(0, 4, send(2, 0, stored(Form::Element))).breaks(Rule::Size, "other blocks");
    let over_its_second_half = doubling().insert(0, 4, copy(input(0), scratch(3, 0)));
    over_its_second_half.breaks(Rule::Size, "was not written as block 0");
}

#[test]
fn a_barrier_that_does_not_wait_for_every_rank_is_rejected() {
    Mutant::of(Barrier, Direct).remove(0, 2).breaks(Rule::Barrier, "before rank 2 has arrived");
    // Rank 3 still sends to the root, but that may be buffered.
    let unreleased = Mutant::of(Barrier, Tree).remove(0, 6).remove(3, 2);
    unreleased.breaks(Rule::Barrier, "rank 3: it can leave before rank 0");
}

#[test]
fn a_ring_passes_until_a_step_is_removed() {
    let (collective, algorithm) = (Collective::AllReduce, Algorithm::Ring);
    let partials = Partials::Native;
    let plan_spec = PlanSpec { collective, algorithm, root: 0, in_place: true, partials };
    let cluster = Cluster::new([0, 0, 1]);
    let mut parts: Vec<_> =
        (0..3).map(|rank| (plan_spec, Plan::new(plan_spec, &cluster, rank))).collect();
    assert_eq!(check(&cluster, &parts), Ok(()));

    parts[1].1.steps.remove(0);
    assert_eq!(check(&cluster, &parts).unwrap_err().rule, Rule::Matching);
}
