//! A mistake on one rank is an error on all of them, and leaves the world usable.

use std::mem;

use tenon::ep::{Exchange, Mode, Placement, Rows, Settings};
use tenon::{ErrorKind, Group, bf16, f16};

use crate::common::assert_error;
use crate::common::experts::{Buffers, Case, Input};
use crate::{in_both_modes, on_nodes};

/// The rank that makes the mistakes.
const CULPRIT: usize = 1;

fn exchange(world: &mut Group, mode: Mode) -> Exchange<f32> {
    Case::default().exchange(world, mode)
}

/// Has one rank spoil its input, and checks what all ranks hear.
fn spoil(words: &[&str], mistake: impl Fn(&mut Input<f32>) + Sync) {
    in_both_modes(4, |world, mode| {
        let (mut exchange, mut rows) = (exchange(world, mode), Rows::<f32>::new());
        let mut input = Case::default().input(world.rank());
        if world.rank() == CULPRIT {
            mistake(&mut input);
        }
        let error = exchange.dispatch(&input.tokens, &input.ids, &input.weights, &mut rows);
        assert_error(&error.unwrap_err(), ErrorKind::InvalidArgument, words);
        // The exchange stays failed, and a new one works.
        Case::default().dispatch(&mut exchange, world.rank(), &mut Buffers::new()).unwrap_err();
        let mut exchange = Case::default().exchange::<f32>(world, mode);
        Case::default().round(world, &mut exchange, &mut Buffers::new());
    });
}

#[test]
fn an_expert_out_of_range_is_named_with_its_token() {
    spoil(&["token 5", "expert 12"], |input| input.ids[5 * 3 + 1] = 12);
    spoil(&["token 0", "expert -2"], |input| input.ids[2] = -2);
}

#[test]
fn a_wide_id_is_not_cut_down_to_a_valid_one() {
    on_nodes(&[0], |mut world| {
        let (mut exchange, mut rows) = (exchange(&mut world, Mode::LowLatency), Rows::<f32>::new());
        let error = exchange.dispatch(&[0.0; 40], &[0, 1i64 << 32, 2], &[1.0; 3], &mut rows);
        assert_error(&error.unwrap_err(), ErrorKind::InvalidArgument, &["4294967296"]);
    });
}

#[test]
fn too_many_tokens_are_refused_rather_than_dropped() {
    spoil(&["31", "30"], |input| *input = Case { tokens: vec![31], ..Case::default() }.input(0));
}

#[test]
fn slices_of_the_wrong_length_are_refused() {
    spoil(&["679"], |input| _ = input.tokens.pop());
    spoil(&["50"], |input| _ = input.ids.pop());
    spoil(&["52"], |input| input.weights.push(1.0));
}

#[test]
fn scalars_of_the_wrong_length_are_refused() {
    in_both_modes(3, |world, mode| {
        for (spoilt, word) in ["`scalars`", "`output`"].into_iter().enumerate() {
            let (case, mut exchange) = (Case::default(), exchange(world, mode));
            let handle = case.dispatch(&mut exchange, world.rank(), &mut Buffers::new()).unwrap();
            world.barrier().unwrap();
            let mut slices = [handle.rows(), handle.tokens() * case.top_k].map(|n| vec![0.0; n]);
            if world.rank() == CULPRIT {
                slices[spoilt].pop();
            }
            let [scalars, output] = &mut slices;
            let error = exchange.combine_scalars(&handle, scalars, output).unwrap_err();
            assert_error(&error, ErrorKind::InvalidArgument, &[word]);
        }
    });
}

#[test]
fn results_and_outputs_of_the_wrong_length_are_refused() {
    in_both_modes(3, |world, mode| {
        for spoilt in 0..2 {
            let (case, mut exchange) = (Case::default(), exchange(world, mode));
            let handle = case.dispatch(&mut exchange, world.rank(), &mut Buffers::new()).unwrap();
            world.barrier().unwrap();
            let mut slices = [vec![0.0; handle.rows() * case.hidden], case.blank(&handle)];
            if world.rank() == CULPRIT {
                slices[spoilt].pop();
            }
            let [results, output] = &mut slices;
            let error = exchange.combine(&handle, results, output).unwrap_err();
            assert_error(&error, ErrorKind::InvalidArgument, &[["result", "output"][spoilt]]);
        }
    });
}

#[test]
fn ranks_with_different_settings_are_told_which() {
    in_both_modes(3, |world, mode| {
        let other = if mode == Mode::Throughput { Mode::LowLatency } else { Mode::Throughput };
        let backwards = Placement::new([8, 4, 0].map(|first| (first..first + 4).collect()).into());
        let usual = || Settings::new(40, 12, 3, 30).mode(mode);
        for (word, odd) in [
            ("hidden", Settings::new(41, 12, 3, 30).mode(mode)),
            ("experts", Settings::new(40, 13, 3, 30).mode(mode)),
            ("top", Settings::new(40, 12, 4, 30).mode(mode)),
            ("tokens", Settings::new(40, 12, 3, 31).mode(mode)),
            ("low-latency", usual().mode(other)),
            ("placement", usual().placement(backwards)),
        ] {
            let settings = if world.rank() == CULPRIT { odd } else { usual() };
            let error = Exchange::<bf16>::new(world, settings).unwrap_err();
            assert_error(&error, ErrorKind::Mismatch, &[word]);
        }
        let error = match world.rank() {
            CULPRIT => Exchange::<f16>::new(world, usual()).unwrap_err(),
            _ => Exchange::<bf16>::new(world, usual()).unwrap_err(),
        };
        assert_error(&error, ErrorKind::Mismatch, &["bf16"]);
    });
}

#[test]
fn impossible_settings_are_refused_even_if_only_one_rank_has_them() {
    on_nodes(&[0, 0], |mut world| {
        let usual = || Settings::new(8, 3, 2, 4);
        let placed = |lists: &[&[u32]]| {
            usual().placement(Placement::new(lists.iter().map(|list| list.to_vec()).collect()))
        };
        for settings in [
            Settings::new(0, 3, 2, 4),
            Settings::new(8, 0, 2, 4),
            Settings::new(8, 3, 0, 4),
            Settings::new(usize::MAX, 3, 2, 4),
            Settings::new(8, usize::MAX, 2, 4),
            Settings::new(8, 3, usize::MAX, 4),
            Settings::new(8, 3, 2, usize::MAX),
            usual().alignment(0),
            usual().alignment(usize::MAX),
            usual().mode(Mode::Throughput).chunk(0),
            placed(&[&[0, 1, 2]]),
            placed(&[&[0], &[2]]),
            placed(&[&[0, 1], &[2, 3]]),
        ] {
            assert!(settings.footprint::<f32>(&world).is_err(), "{settings:?}");
            let error = Exchange::<f32>::new(&mut world, settings.clone()).unwrap_err();
            assert_error(&error, ErrorKind::InvalidArgument, &[]);
            let settings = if world.rank() == CULPRIT { settings } else { usual() };
            let error = Exchange::<f32>::new(&mut world, settings).unwrap_err();
            assert!(
                matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Mismatch),
                "{error}"
            );
        }
        world.barrier().unwrap();
    });
}

#[test]
fn experts_cannot_be_balanced_over_too_few_slots() {
    for (ranks, slots) in [(2, 2), (0, 9), (9, 0)] {
        let error = Placement::balanced(&[1; 5], ranks, slots).unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, &[]);
    }
}

#[test]
fn a_foreign_or_stale_handle_is_refused() {
    in_both_modes(3, |world, mode| {
        for word in ["foreign", "stale"] {
            let (case, mut buffers) = (Case::default(), Buffers::new());
            let (mut old, mut new) = (exchange(world, mode), exchange(world, mode));
            let wrong = case.dispatch(&mut old, world.rank(), &mut buffers).unwrap();
            let right = case.dispatch(&mut new, world.rank(), &mut buffers).unwrap();
            world.barrier().unwrap();
            let _kept = (word == "foreign").then_some(old);
            let handle = if world.rank() == CULPRIT { wrong } else { right };
            let error = new.combine(&handle, buffers.plain.values(), &mut case.blank(&handle));
            assert_error(&error.unwrap_err(), ErrorKind::InvalidArgument, &[word]);
        }
    });
}

#[test]
fn ranks_that_make_different_calls_are_told_so() {
    in_both_modes(4, |world, mode| {
        for mistake in ["another handle", "dispatch", "unweighted", "scalars", "fp8"] {
            let (me, case, mut buffers) = (world.rank(), Case::default(), Buffers::new());
            let mut exchange = exchange(world, mode);
            let [first, second] =
                [(); 2].map(|()| case.dispatch(&mut exchange, me, &mut buffers).unwrap());
            world.barrier().unwrap();
            let (results, output) = (&buffers.plain.values().to_vec(), &mut case.blank(&first));
            let outcome = match (mistake, me == CULPRIT) {
                ("fp8", fp8) => {
                    Case { fp8, ..case }.dispatch(&mut exchange, me, &mut buffers).map(drop)
                }
                ("another handle", true) => exchange.combine(&first, results, output),
                ("dispatch", true) => case.dispatch(&mut exchange, me, &mut buffers).map(drop),
                ("unweighted", true) => exchange.combine_unweighted(&second, results, output),
                ("scalars", true) => {
                    let output = &mut vec![0.0; second.tokens() * case.top_k];
                    exchange.combine_scalars(&second, buffers.plain.weights(), output)
                }
                _ => exchange.combine(&second, results, output),
            };
            assert_error(&outcome.expect_err(mistake), ErrorKind::Mismatch, &[]);
        }
    });
}

#[test]
fn a_forgotten_receive_half_is_an_error_at_the_next_call() {
    in_both_modes(3, |world, mode| {
        for leak in [false, true] {
            let (me, case, mut buffers) = (world.rank(), Case::default(), Buffers::new());
            let (mut exchange, input) = (exchange(world, mode), case.input::<f32>(me));
            let sent = exchange.send_dispatch(&input.tokens, &input.ids, &input.weights).unwrap();
            world.barrier().unwrap();
            let mut outcome = Ok(());
            match (me == CULPRIT, leak) {
                (true, true) => mem::forget(sent),
                (true, false) => drop(sent),
                (false, _) => outcome = sent.receive(&mut buffers.plain).map(drop),
            }
            let error = outcome.and_then(|()| case.dispatch(&mut exchange, me, &mut buffers));
            assert_error(&error.unwrap_err(), ErrorKind::InvalidArgument, &["receive"]);
        }
        world.barrier().unwrap();
    });
}
