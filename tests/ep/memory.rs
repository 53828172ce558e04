//! The footprint against what is really allocated and mapped, and running out of memory.

use tenon::ep::{Encoding, Exchange, Handle, Mode, Placement, Rows};
use tenon::{E4m3, ErrorKind, Float, Group, Op, Result, bf16, f16};

use crate::allocator::{REFUSE_AFTER, held_by, peak_of};
use crate::common::experts::{Buffers, Case, Input, MODES};
use crate::common::processes::{Job, as_rank, shared_mappings, status};
use crate::common::{WIRES, Wire, assert_error, world_of};

/// The caller's own memory for [`make_every_call`], which is no part of the exchange's.
struct Arguments<T> {
    /// Nearly the most tokens and then the most, so that whatever grows does so at its limit.
    inputs: [Input<T>; 2],
    results: Vec<T>,
    scalars: Vec<f32>,
    output: Vec<T>,
    picks: Vec<f32>,
}

impl<T: Float> Arguments<T> {
    fn new(case: &Case, world: &Group, mode: Mode) -> Self {
        let fewer = Case { tokens: vec![case.tokens[0] * 15 / 16], ..case.clone() };
        let inputs = [&fewer, case].map(|case| case.input::<T>(world.rank()));
        let rows = case.settings(mode).footprint::<T>(world).unwrap().max_rows;
        let (output, picks) = (inputs[1].tokens.clone(), inputs[1].weights.clone());
        let (results, scalars) = (vec![T::from_f32(1.0); rows * case.hidden], vec![1.0; rows]);
        Self { inputs, results, scalars, output, picks }
    }
}

/// Returns the one handle that is alive at a time.
fn make_every_call<T: Float, R: Encoding<T>>(
    exchange: &mut Exchange<T>,
    rows: &mut Rows<R>,
    (hidden, in_halves): (usize, bool),
    Arguments { inputs: [fewer, most], results, scalars, output, picks }: &mut Arguments<T>,
) -> Result<Handle> {
    exchange.dispatch(&fewer.tokens, &fewer.ids, &fewer.weights, rows)?;
    let Input { tokens, ids, weights } = most;
    let mut handle = exchange.dispatch(tokens, ids, weights, rows)?;
    let results = &results[..handle.rows() * hidden];
    if in_halves {
        drop(handle);
        handle = exchange.send_dispatch::<R, _>(tokens, ids, weights)?.receive(rows)?;
        exchange.send_combine(&handle, results)?.receive(output)?;
    }
    exchange.combine(&handle, results, output)?;
    exchange.combine_scalars(&handle, &scalars[..handle.rows()], picks)?;
    exchange.dispatch_again(&handle, tokens, rows)?;
    Ok(handle)
}

fn assert_bounded<T: Float, R: Encoding<T>>(
    world: &mut Group,
    case: &Case,
    mode: Mode,
    in_halves: bool,
) {
    let (settings, mut arguments) = (case.settings(mode), Arguments::<T>::new(case, world, mode));
    let said = settings.footprint::<T>(world).unwrap();
    let context = format!("on rank {} in {mode} mode: {said:?}, {case:?}", world.rank());
    world.barrier().unwrap();

    let (private, shared) = (status("VmData:"), shared_mappings());
    let ((exchange, rows, handle, private), heap) = peak_of(|| {
        let (mut exchange, mut rows) = (Exchange::new(world, settings).unwrap(), Rows::<R>::new());
        // Only a window is mapped privately. Later the heap would be counted twice.
        let private = status("VmData:").saturating_sub(private) << 10;
        let handle =
            make_every_call(&mut exchange, &mut rows, (case.hidden, in_halves), &mut arguments);
        (exchange, rows, handle.unwrap(), private)
    });
    let shared = shared_mappings().saturating_sub(shared) << 10;
    world.barrier().unwrap();
    drop(exchange);
    let (rows, handle) = (held_by(rows), held_by(handle));

    assert!(rows <= said.rows_bytes, "the rows hold {rows} {context}");
    assert!(handle <= said.handle_bytes, "the handle holds {handle} {context}");
    let heap = heap.saturating_sub(rows + handle);
    let scratch = said.scratch_bytes + if in_halves { said.halves_bytes } else { 0 };
    assert!(heap <= scratch, "the heap held {heap} {context}");
    let (used, most) = (heap + private + shared, said.window_bytes + scratch + said.mapped_bytes);
    assert!(used <= most, "{heap} + {private} + {shared} were in use {context}");
    // On the rank that gets every token, the bounds are close too.
    if world.rank() == 0 {
        assert!(said.handle_bytes < handle + 1024, "the handle holds only {handle} {context}");
        let slack = said.handle_bytes + (1 << 20);
        assert!(most < used + used / 4 + slack, "only {used} were in use {context}");
    }
}

#[test]
fn the_footprint_is_the_memory_that_an_exchange_needs_at_most() {
    let Some((mut world, _)) = as_rank() else {
        let layouts = WIRES.map(|wire| (4, wire)).into_iter().chain([(1, Wire::Shm)]);
        for (ranks, wire) in layouts {
            Job::start(ranks, "", |rank| wire.settings(rank)).expect_success(0..ranks);
        }
        return;
    };
    // The first exchanges make the world's connections, and start its threads.
    for mode in MODES {
        let mut first = Case::default().exchange::<bf16>(&mut world, mode);
        Case::default().round(&mut world, &mut first, &mut Buffers::new());
    }
    // Expert 0 gets every pick.
    let worst = Case { route: |_, _| 0, ..Case::default() };
    let mut homes = vec![Vec::from_iter(1..6000); world.size()];
    homes[0].push(0);
    let cases = [
        Case { hidden: 2048, top_k: 2, tokens: vec![129], alignment: 8, ..worst.clone() },
        Case { hidden: 3, top_k: 9, tokens: vec![4099], chunk: Some(100), ..worst.clone() },
        Case { experts: 6000, placement: Some(Placement::new(homes)), tokens: vec![17], ..worst },
    ];
    for (case, mode) in cases.iter().flat_map(|case| MODES.map(|mode| (case, mode))) {
        // In throughput mode, one type checks the bound of an exchange that makes only whole calls.
        assert_bounded::<f32, f32>(&mut world, case, mode, mode == Mode::LowLatency);
        assert_bounded::<f16, f16>(&mut world, case, mode, true);
        assert_bounded::<bf16, E4m3>(&mut world, case, mode, true);
    }
    world.barrier().unwrap();
}

#[test]
fn any_large_allocation_that_is_refused_fails_the_exchange_on_every_rank_and_no_more() {
    let case =
        Case { hidden: 64, experts: 20_000, top_k: 16, tokens: vec![600], ..Case::default() };
    let rank = |mut world: Group| {
        // The connection between the ranks is the world's, so it is made beforehand.
        world.barrier().unwrap();
        for mode in MODES {
            let mut arguments = Arguments::<f32>::new(&case, &world, mode);
            // Each time, rank 0 gets one allocation further.
            for granted in 0.. {
                let settings = case.settings(mode);
                REFUSE_AFTER.set((world.rank() == 0).then_some(granted));
                let outcome = Exchange::new(&mut world, settings).and_then(|mut exchange| {
                    let rows = &mut Rows::<E4m3>::new();
                    make_every_call(&mut exchange, rows, (case.hidden, true), &mut arguments)?;
                    // So that a rank which has finished still hears of a failure in the last call.
                    exchange.dispatch::<_, i32>(&[], &[], &[], rows).map(drop)
                });
                let mut refused = [u8::from(REFUSE_AFTER.take().is_none() && world.rank() == 0)];
                world.all_reduce(&mut refused, Op::Max).unwrap();
                if refused == [0] {
                    outcome.unwrap();
                    assert!(granted > 12, "only {granted} allocations were large");
                    break;
                }
                assert_error(
                    &outcome.unwrap_err(),
                    ErrorKind::InvalidArgument,
                    &["cannot allocate"],
                );
            }
        }
    };
    world_of(2, |me| Wire::Shm.settings(me), rank);
}

#[test]
fn a_placement_for_more_ranks_than_an_exchange_can_have_is_refused() {
    let error = Placement::balanced(&[1, 2], usize::MAX, 1).unwrap_err();
    assert_error(&error, ErrorKind::InvalidArgument, &["the most is 65536"]);
}
