//! Each test has a history that passes, and shows that small changes to it do not.

use std::process::ExitStatus;
use std::time::Duration;

use tenon::ErrorKind::{Aborted, Fenced, Mismatch, RankFailed, Timeout, Transport};

use super::*;
use crate::round::Resume;

const FINISHED: Report =
    Report::Finished(Counts { results: 8, dropped_requests: 1, grows: 0, broken_grows: 0 });
const CLOSED: Report = Report::Closed(Ok(()));

/// The oracle's answer for three ranks, of which rank 2 is the victim of `fault`.
fn outcome(fault: Fault, reports: [&[Report]; 3]) -> String {
    let mut round = Round::draw(0);
    (round.size, round.victim, round.fault) = (3, 2, fault);
    let history =
        |reports: &[_]| History { reports: reports.into(), exit: Some(ExitStatus::default()) };
    match judge(&round, &reports.map(history)) {
        Ok(counts) => format!("{} results", counts.results),
        Err(error) => error.root_cause().to_string(),
    }
}

fn error(kind: ErrorKind, blamed: &[usize]) -> Error {
    let names = String::from_iter(blamed.iter().map(|rank| format!("rank {rank} (host) ")));
    Error::new(kind, names).blaming(blamed.to_vec())
}

fn failed(kind: ErrorKind, blamed: &[usize]) -> Report {
    Report::Failed(error(kind, blamed), FailureScope::Group)
}

fn recovers(failure: Report, members: &[usize]) -> Vec<Report> {
    vec![failure, Report::Shrunk(members.into()), FINISHED, CLOSED]
}

fn cannot_shrink(kind: ErrorKind, blamed: &[usize]) -> Vec<Report> {
    vec![failed(kind, blamed), Report::ShrinkFailed(error(kind, blamed)), CLOSED]
}

#[test]
fn survivors_must_blame_the_victim_and_carry_on_without_it() {
    let right = recovers(failed(RankFailed, &[2]), &[0, 1]);
    let twice = [&right[..2], &right].concat();
    for (history, expected) in [
        (right.clone(), "16 results"),
        (recovers(failed(RankFailed, &[]), &[0, 1]), "an error blames [], not [2]"),
        (recovers(failed(RankFailed, &[1, 2]), &[0, 1]), "an error blames [1, 2], not [2]"),
        (recovers(failed(Timeout, &[2]), &[0, 1]), "an error is Timeout, not RankFailed"),
        (recovers(failed(RankFailed, &[2]), &[0]), "it finished among [0]"),
        (twice, "it had to shrink 2 times"),
    ] {
        assert_eq!(outcome(Fault::Kill, [&history, &right, &[]]), expected);
    }
    let stop = Fault::LongStop(Resume::Failed);
    assert_eq!(outcome(stop, [&right, &right, &cannot_shrink(Fenced, &[2])]), "16 results");
    assert_eq!(outcome(stop, [&right; 3]), "it made a group of its own");
}

#[test]
fn a_harmless_fault_allows_no_error_even_from_close() {
    let fault = Fault::Suspension(Duration::ZERO);
    for (history, expected) in [
        (vec![FINISHED, CLOSED], "24 results"),
        (recovers(failed(Timeout, &[2]), &[0, 1, 2]), "an error with no fault"),
        (vec![FINISHED, Report::Closed(Err(error(Mismatch, &[])))], "`close` failed with Mismatch"),
        (vec![FINISHED], "it did not close its group"),
    ] {
        assert_eq!(outcome(fault, [&[FINISHED, CLOSED], &[FINISHED, CLOSED], &history]), expected);
    }
}

#[test]
fn a_call_to_shrink_stands_for_the_cause_only_if_that_may_have_spared_the_group() {
    let refused = |failure| [&[failure], &cannot_shrink(Transport, &[0, 2])[1..]].concat();
    let called = refused(failed(Aborted, &[]));
    for (failure_scope, expected) in [
        (FailureScope::MaybeOnlyTheCall, "0 results"),
        (FailureScope::Group, "an error blames [], not [0, 2]"),
    ] {
        let caller = refused(Report::Failed(error(Transport, &[0, 2]), failure_scope));
        assert_eq!(outcome(Fault::Reset { peer: 0 }, [&caller, &called, &caller]), expected);
    }
}

#[test]
fn a_rank_that_leaves_early_must_not_give_up_on_its_messages() {
    let right = recovers(failed(RankFailed, &[2]), &[0, 1]);
    let gave_up = [FINISHED, Report::Closed(Err(error(Timeout, &[0])))];
    let fault = Fault::Exit { exit: Exit::DropAndClose, after: 0 };
    assert_eq!(outcome(fault, [&right, &right, &gave_up]), "`close` failed with Timeout");
}

#[test]
fn a_broken_connection_must_give_all_ranks_one_error_that_names_both_ends() {
    let right = cannot_shrink(Transport, &[0, 2]);
    let nameless = Report::ShrinkFailed(Error::new(Transport, "rank 0 (host)").blaming([0, 2]));
    let shrunk = [right[0].clone(), Report::Shrunk(vec![0, 1, 2])];
    for (history, expected) in [
        (right.clone(), "0 results"),
        (cannot_shrink(Transport, &[2]), "an error blames [2], not [0, 2]"),
        (cannot_shrink(Timeout, &[0, 2]), "an error is Timeout, not Transport"),
        (vec![nameless, CLOSED], "an error does not name both ends"),
        ([&shrunk[..], &right].concat(), "it got a group with a broken connection"),
    ] {
        assert_eq!(outcome(Fault::BlackHole { peer: 0 }, [&right, &history, &right]), expected);
    }
}

#[test]
fn resets_may_cost_ranks_but_never_make_two_groups() {
    let (brief, lasting) = (Fault::ResetAll(Some(Duration::ZERO)), Fault::ResetAll(None));
    let (fenced, pair) = (cannot_shrink(Fenced, &[]), recovers(failed(RankFailed, &[2]), &[0, 1]));
    let alone = recovers(failed(RankFailed, &[0]), &[2]);
    let death = Error::new(RankFailed, "rank 0 (host) died").blaming([0]);
    let fooled = [&[Report::Failed(death, FailureScope::Group)], &fenced[1..]].concat();
    for (fault, histories, expected) in [
        (brief, [&pair, &pair, &fenced], "16 results"),
        (brief, [&pair, &pair, &alone], "ranks 0 and 2 shrank to different groups"),
        (brief, [&pair, &pair, &pair], "rank 2 is not in its group"),
        (brief, [&pair, &pair, &cannot_shrink(Timeout, &[])], "an error is Timeout"),
        (lasting, [&fenced, &fenced, &fenced], "0 results"),
        (lasting, [&fenced, &fenced, &alone], "it made a group of its own"),
        (lasting, [&fenced, &fenced, &fooled], "it took a live rank for dead"),
    ] {
        assert_eq!(outcome(fault, histories.map(Vec::as_slice)), expected);
    }
}
