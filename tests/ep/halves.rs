//! Calls in halves, in both modes: testing, awaiting and keeping them, and their timeouts.

use std::pin::pin;
use std::sync::{Arc, Barrier};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use tenon::ep::{DetachedCombine, DetachedDispatch, Exchange, Mode, Rows, Settings};
use tenon::{E4m3, Error, ErrorKind, bf16};

use crate::common::assert_error;
use crate::common::experts::{Buffers, Case, Input, MODES};
use crate::{in_both_modes, on_nodes};

/// The least of executors. It polls again only when it is woken, so a lost wake-up is a hang.
fn block_on<F: Future + Send>(future: F) -> F::Output {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Waker::from(Arc::new(Unpark(thread::current()))), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

/// Polls `future` once, and drops it.
fn is_pending(future: impl Future) -> bool {
    pin!(future).poll(&mut Context::from_waker(Waker::noop())).is_pending()
}

fn send(exchange: &mut Exchange<f32>, rank: usize) -> DetachedDispatch<f32, f32> {
    let Input { tokens, ids, weights } = Case::default().input::<f32>(rank);
    exchange.send_dispatch(&tokens, &ids, &weights).unwrap().detach()
}

/// Checks that `error` starts with the name of `call`, and has neither that again nor a window.
#[track_caller]
fn assert_names(error: &Error, call: &str) {
    let message = error.to_string();
    assert!(message.starts_with(call) && !message.contains("window"), "{message}");
    assert!(!message.contains(&format!(": {call}")), "{message}");
}

#[test]
fn send_halves_wait_for_nobody_and_keep_nothing_borrowed() {
    let (turn, case) = (Barrier::new(3), Case::default());
    in_both_modes(3, |world, mode| {
        let me = world.rank();
        let mut exchange = case.exchange::<bf16>(world, mode);
        let mut buffers = Buffers::<bf16>::new();
        // Each rank starts to send only when the one before it has finished.
        let pass = |turns| (0..turns).for_each(|_| _ = turn.wait());
        for case in (0..4).map(|seed| case.with_seed(seed)) {
            let Input { mut tokens, ids, weights } = case.input::<bf16>(me);
            pass(me);
            let sent = exchange.send_dispatch(&tokens, &ids, &weights).unwrap();
            tokens.fill(bf16::NAN);
            pass(3 - me);
            let handle = sent.receive(&mut buffers.plain).unwrap();
            let arrived = case.arrived(&buffers);
            case.check_rows::<bf16>(world, exchange.local_experts(), &arrived);

            let mut results = case.results(exchange.local_experts(), &arrived);
            let mut output = case.blank(&handle);
            pass(me);
            let sent = exchange.send_combine(&handle, &results).unwrap();
            results.fill(bf16::NAN);
            pass(3 - me);
            sent.receive(&mut output).unwrap();
            case.check_output(me, &output);
            world.barrier().unwrap();
        }
    });
}

#[test]
fn two_exchanges_overlap_as_microbatches_do() {
    in_both_modes(4, |world, mode| {
        let (me, cases) = (world.rank(), [1, 2].map(|seed| Case::default().with_seed(seed)));
        let [mut first, mut second] = [0, 1].map(|at| cases[at].exchange::<f32>(world, mode));
        let (input, mut buffers) = (cases[0].input::<f32>(me), Buffers::new());
        let sent = first.send_dispatch(&input.tokens, &input.ids, &input.weights).unwrap();
        cases[1].round(world, &mut second, &mut buffers);
        sent.receive(&mut buffers.plain).unwrap();
        cases[0].check_rows::<f32>(world, first.local_experts(), &cases[0].arrived(&buffers));
    });
}

#[test]
fn a_half_is_not_ready_until_the_last_peer_has_called() {
    in_both_modes(3, |world, mode| {
        let (me, case) = (world.rank(), Case { chunk: Some(4), ..Case::default() });
        let (mut exchange, mut buffers) = (case.exchange::<f32>(world, mode), Buffers::new());
        let Input { tokens, ids, weights } = case.input::<f32>(me);
        // Rank 0 tests, rank 1 awaits, and rank 2 is late with the whole call.
        macro_rules! finish {
            ($sent:expr, $into:expr) => {{
                let mut sent = $sent.unwrap();
                assert!(!sent.test().unwrap() && is_pending(sent.ready()));
                world.barrier().unwrap();
                while me == 0 && !sent.test().unwrap() {
                    thread::yield_now();
                }
                block_on(sent.ready()).unwrap();
                assert!(sent.test().unwrap());
                sent.receive($into)
            }};
        }
        let handle = match me {
            2 => world.barrier().and_then(|()| case.dispatch(&mut exchange, me, &mut buffers)),
            _ => finish!(exchange.send_dispatch(&tokens, &ids, &weights), &mut buffers.plain),
        };
        let (handle, arrived) = (handle.unwrap(), case.arrived(&buffers));
        case.check_rows::<f32>(world, exchange.local_experts(), &arrived);
        assert_eq!(exchange.load().iter().sum::<u64>(), handle.rows() as u64);

        let results = case.results(exchange.local_experts(), &arrived);
        let mut output = case.blank(&handle);
        let combined = match me {
            2 => world.barrier().and_then(|()| exchange.combine(&handle, &results, &mut output)),
            _ => finish!(exchange.send_combine(&handle, &results), &mut output),
        };
        combined.unwrap();
        case.check_output(me, &output);
    });
}

#[test]
fn halves_are_kept_beside_their_exchange_and_outlive_their_handle() {
    struct Stage {
        exchange: Exchange<bf16>,
        dispatch: Option<DetachedDispatch<bf16, E4m3>>,
        combine: Option<DetachedCombine<bf16>>,
    }
    in_both_modes(3, |world, mode| {
        let (me, case) = (world.rank(), Case { fp8: true, chunk: Some(7), ..Case::default() });
        let mut stage =
            Stage { exchange: case.exchange(world, mode), dispatch: None, combine: None };
        let mut buffers = Buffers::<bf16>::new();
        for case in (0..3).map(|seed| case.with_seed(seed)) {
            let Input { tokens, ids, weights } = case.input::<bf16>(me);
            stage.dispatch =
                Some(stage.exchange.send_dispatch(&tokens, &ids, &weights).unwrap().detach());
            stage = *Box::new(stage);
            block_on(stage.dispatch.as_ref().unwrap().ready(&mut stage.exchange)).unwrap();
            let handle = stage
                .dispatch
                .take()
                .unwrap()
                .receive(&mut stage.exchange, &mut buffers.fp8)
                .unwrap();
            let arrived = case.arrived(&buffers);
            case.check_rows::<bf16>(world, stage.exchange.local_experts(), &arrived);

            let results = case.results(stage.exchange.local_experts(), &arrived);
            let mut output = case.blank(&handle);
            stage.combine = Some(stage.exchange.send_combine(&handle, &results).unwrap().detach());
            drop((handle, results));
            stage.combine.take().unwrap().receive(&mut stage.exchange, &mut output).unwrap();
            case.check_output(me, &output);

            // The other encoding may come in between.
            let sent = stage.exchange.send_dispatch(&tokens, &ids, &weights).unwrap();
            sent.receive(&mut buffers.plain).unwrap();
        }
    });
}

#[test]
fn the_same_halves_work_whatever_max_tokens_is() {
    on_nodes(&[0, 0], |mut world| {
        for max_tokens in [256, 257] {
            let mut exchange =
                Exchange::new(&mut world, Settings::new(1, 2, 2, max_tokens)).unwrap();
            let (mut rows, mut output) = (Rows::<f32>::new(), [0.0]);
            let sent = exchange.send_dispatch(&[2.0], &[0, 1], &[1.0, 0.5]).unwrap();
            let handle = sent.receive(&mut rows).unwrap();
            exchange.send_combine(&handle, rows.values()).unwrap().receive(&mut output).unwrap();
            assert_eq!(output, [3.0]);
        }
    });
}

#[test]
fn a_half_of_another_exchange_fails_both() {
    in_both_modes(2, |world, mode| {
        let [mut own, mut other] = [(); 2].map(|()| Case::default().exchange::<f32>(world, mode));
        let (sent, others) = (send(&mut own, world.rank()), send(&mut other, world.rank()));
        world.barrier().unwrap();
        let error = sent.receive(&mut other, &mut Rows::new()).unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, &["half is foreign"]);
        assert_error(
            &others.test(&mut other).unwrap_err(),
            ErrorKind::InvalidArgument,
            &["foreign"],
        );
        let next = Case::default().dispatch(&mut own, world.rank(), &mut Buffers::new());
        assert_eq!(next.unwrap_err().kind(), ErrorKind::InvalidArgument);
        world.barrier().unwrap();
    });
}

#[test]
fn a_timeout_can_be_changed_and_its_error_names_the_call_once_on_every_rank() {
    in_both_modes(2, |world, mode| {
        for way in ["whole", "receive", "await", "combine"] {
            let (me, case, mut buffers) = (world.rank(), Case::default(), Buffers::<f32>::new());
            let mut exchange = case.exchange::<f32>(world, mode);
            assert_eq!(exchange.timeout(), world.timeout());
            let handle = case.dispatch(&mut exchange, me, &mut buffers).unwrap();
            let mut output = case.blank(&handle);
            world.barrier().unwrap();
            if me == 0 {
                exchange.set_timeout(Duration::from_millis(30));
                assert_eq!(exchange.timeout(), Duration::from_millis(30));
                let outcome = match way {
                    "whole" => case.dispatch(&mut exchange, me, &mut buffers).map(drop),
                    "receive" => {
                        send(&mut exchange, me).receive(&mut exchange, &mut buffers.plain).map(drop)
                    }
                    "await" => block_on(send(&mut exchange, me).ready(&mut exchange)),
                    _ => exchange.combine(&handle, buffers.plain.values(), &mut output),
                };
                let error = outcome.unwrap_err();
                assert_error(&error, ErrorKind::Timeout, &["30ms"]);
                assert_names(&error, if way == "combine" { "combine" } else { "dispatch" });
            }
            world.barrier().unwrap();
            // What rank 0 had sent may complete the late rank's first call.
            let error = (0..2).try_for_each(|_| match way {
                "combine" => exchange.combine(&handle, buffers.plain.values(), &mut output),
                _ => case.dispatch(&mut exchange, me, &mut buffers).map(drop),
            });
            let error = error.unwrap_err();
            assert_error(&error, ErrorKind::Timeout, &["rank 0 timed out"]);
            assert_names(&error, if way == "combine" { "combine" } else { "dispatch" });
            world.barrier().unwrap();
        }
    });
}

#[test]
fn an_await_that_was_given_up_leaves_no_deadline_in_low_latency_mode() {
    on_nodes(&[0, 0], |mut world| {
        let mut exchange = Case::default().exchange::<f32>(&mut world, Mode::LowLatency);
        let sent = (world.rank() == 0).then(|| {
            let sent = send(&mut exchange, 0);
            exchange.set_timeout(Duration::from_millis(20));
            assert!(is_pending(sent.ready(&mut exchange)));
            thread::sleep(Duration::from_millis(100));
            assert!(!sent.test(&mut exchange).unwrap());
            exchange.set_timeout(world.timeout());
            sent
        });
        world.barrier().unwrap();
        let sent = sent.unwrap_or_else(|| send(&mut exchange, 1));
        sent.receive(&mut exchange, &mut Rows::new()).unwrap();
    });
}

#[test]
fn a_peers_failure_ends_an_await() {
    in_both_modes(2, |world, mode| {
        let mut exchange = Case::default().exchange::<f32>(world, mode);
        let sent = (world.rank() == 0).then(|| send(&mut exchange, 0));
        world.barrier().unwrap();
        let error = match sent {
            Some(sent) => block_on(sent.ready(&mut exchange)),
            None => exchange.send_dispatch::<f32, i32>(&[0.0], &[], &[]).map(drop),
        };
        assert_error(&error.unwrap_err(), ErrorKind::InvalidArgument, &["on rank 1", "`tokens`"]);
        world.barrier().unwrap();
    });
}

#[test]
fn dropping_an_exchange_between_halves_waits_for_no_peer() {
    on_nodes(&[0, 0], |mut world| {
        for mode in MODES {
            let (case, mut buffers) = (Case::default(), Buffers::new());
            world.set_timeout(Duration::from_secs(3600));
            let mut exchange = case.exchange::<f32>(&mut world, mode);
            if world.rank() == 0 {
                drop((send(&mut exchange, 0), exchange));
                world.barrier().unwrap();
            } else {
                world.barrier().unwrap();
                let mut dispatch = |_| case.dispatch(&mut exchange, 1, &mut buffers).map(drop);
                let error = (0..2).try_for_each(&mut dispatch).unwrap_err().to_string();
                assert!(error.contains("dropped the exchange"), "{error}");
            }
            world.barrier().unwrap();
        }
    });
}

#[test]
fn rings_that_cannot_be_allocated_are_an_error_of_the_exchange() {
    on_nodes(&[0, 0], |mut world| {
        let settings = Settings::new(1 << 24, 2, 1, 1 << 24).mode(Mode::LowLatency);
        let error = Exchange::<f32>::new(&mut world, settings).unwrap_err().to_string();
        assert!(error.starts_with("Exchange::new") && !error.contains("window"), "{error}");
        world.barrier().unwrap();
    });
}
