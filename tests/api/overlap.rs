//! Operations in flight, scoped and owned: they move on by themselves, end in any order, and
//! survive whatever the caller does with their requests.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};
use std::{mem, thread};

use fastrand::Rng;
use tenon::{Algorithm, Error, ErrorKind, Group, Op, Operation};

use crate::common::{WIRES, assert_error, on_every_wire, world_of};

const RANKS: usize = 3;
/// More elements than any buffer on the way holds, so that no rank ends without the others' help.
const LARGE: usize = 1 << 20;
const BRIEF: Duration = Duration::from_millis(30);
const LIMIT: Duration = Duration::from_secs(60);

/// What `rank` brings to the call numbered `call`.
fn share(call: usize, rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| ((index % 1009 + call) * (rank + 1)) as u32).collect()
}

#[track_caller]
fn assert_summed(call: usize, len: usize, sums: &[u32]) {
    let due = share(call, RANKS * (RANKS + 1) / 2 - 1, len);
    assert!(sums == due, "call {call} has a wrong sum");
}

#[track_caller]
fn until(mut done: impl FnMut() -> bool, pass_time: impl Fn()) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < LIMIT, "waited in vain");
        pass_time();
    }
}

fn nap() {
    thread::sleep(Duration::from_millis(1));
}

/// A barrier that makes no call to Tenon, and gives up if a rank has panicked.
#[derive(Default)]
struct Gate(AtomicUsize);

impl Gate {
    fn pass(&self) {
        self.pass_while(nap);
    }

    fn pass_while(&self, pass_time: impl Fn()) {
        let goal = (self.0.fetch_add(1, SeqCst) + 1).next_multiple_of(RANKS);
        until(|| self.0.load(SeqCst) >= goal, pass_time);
    }
}

fn with_a_gate(rank: impl Fn(Group, &Gate) + Sync) {
    for wire in WIRES {
        println!("{wire:?}");
        let gate = Gate::default();
        world_of(RANKS, |me| wire.settings(me), |world| rank(world, &gate));
    }
}

/// An executor that polls only when it has been woken.
fn block_on<F: Future>(future: F) -> F::Output {
    struct Wakeups(Sender<()>);
    impl Wake for Wakeups {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let (wakeups, rung) = channel();
    let (waker, mut future) = (Waker::from(Arc::new(Wakeups(wakeups))), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => rung.recv_timeout(LIMIT).expect("a wake-up"),
        }
    }
}

#[test]
fn many_operations_in_flight_may_be_waited_for_in_any_order() {
    let len = |call: usize| [0, 1, 1000, 70_001, 300_000][call % 5];
    on_every_wire(RANKS, |mut world| {
        let me = world.rank();
        let mut rng = Rng::with_seed(me as u64);
        let mut owned = Vec::new();
        for (call, &algorithm) in Algorithm::ALL.repeat(3).iter().enumerate() {
            world.set_algorithm(Some(algorithm));
            owned.push((call, world.start_all_reduce(share(call, me, len(call)), Op::Sum)));
        }
        world.set_algorithm(None);
        rng.shuffle(&mut owned);

        let mut layers: Vec<_> = (0..20).map(|call| share(call, me, len(call))).collect();
        let (next, previous) = ((me + 1) % RANKS, (me + RANKS - 1) % RANKS);
        let (outgoing, mut incoming) = (share(0, me, LARGE), vec![0; LARGE]);
        let outcome = world.scope(|scope| {
            scope.start(Operation::send_recv(&outgoing, next, &mut incoming, previous));
            let start = |layer| scope.start(Operation::all_reduce(layer, Op::Sum));
            let mut scoped: Vec<_> = layers.iter_mut().map(start).enumerate().collect();
            rng.shuffle(&mut scoped);
            // The rest of the scoped ones are left to the scope, and of the owned ones outlive it.
            for (call, mut scoped) in scoped.into_iter().take(10) {
                assert_summed(call, len(call), scoped.wait()?);
                let (call, mut request) = owned.pop().unwrap();
                assert_summed(call, len(call), &request.wait()?);
            }
            Ok(())
        });
        outcome.unwrap();
        assert!(incoming == share(0, previous, LARGE));
        for (call, layer) in layers.iter().enumerate() {
            assert_summed(call, len(call), layer);
        }
        for (call, mut request) in owned {
            assert_summed(call, len(call), &request.wait().unwrap());
        }
    });
}

#[test]
fn a_request_moves_on_while_its_caller_sleeps_or_computes() {
    let compute = || drop(std::hint::black_box(share(0, 0, 10_000)));
    with_a_gate(|mut world, gate| {
        for (call, pass_time) in [nap, compute].into_iter().enumerate() {
            let mut request = world.start_all_reduce(share(call, world.rank(), LARGE), Op::Sum);
            // The others reach the gate only with the result, and rank 0 waits only after it.
            if world.rank() == 0 {
                gate.pass_while(pass_time);
            }
            assert_summed(call, LARGE, &request.wait().unwrap());
            if world.rank() != 0 {
                gate.pass();
            }
        }
    });
}

#[test]
fn polling_alone_completes_both_kinds_of_request() {
    on_every_wire(RANKS, |mut world| {
        let mut request = world.start_all_reduce(share(0, world.rank(), LARGE), Op::Sum);
        let mut arrived = || request.test().unwrap().inspect(|sums| assert_summed(0, LARGE, sums));
        until(|| arrived().is_some(), thread::yield_now);
        assert_error(&request.test().unwrap_err(), ErrorKind::InvalidArgument, &["already"]);

        let mut data = share(1, world.rank(), LARGE);
        let polled = world.scope(|scope| {
            let mut request = scope.start(Operation::all_reduce(&mut data, Op::Sum));
            until(|| request.test().unwrap().is_some(), thread::yield_now);
            assert_error(&request.wait().unwrap_err(), ErrorKind::InvalidArgument, &["already"]);
            Ok(())
        });
        polled.unwrap();
        assert_summed(1, LARGE, &data);
    });
}

#[test]
fn futures_match_in_the_order_of_their_calls_and_not_of_their_polls() {
    on_every_wire(RANKS, |mut world| {
        let me = world.rank();
        // The calls look alike, so that a mix-up would give wrong sums and no error.
        let start = |call| (call, world.start_all_reduce(share(call, me, 100_000), Op::Sum));
        let mut requests: Vec<_> = (0..RANKS).map(start).collect();
        requests.rotate_left(me);
        block_on(async {
            for (call, request) in requests {
                assert_summed(call, 100_000, &request.await.unwrap());
            }
        });
    });
}

#[test]
fn requests_may_be_spawned_as_tasks_on_tokio() {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
    on_every_wire(RANKS, |mut world| {
        let (me, len) = (world.rank(), |call: usize| 1 << call);
        let start = |call| world.start_all_reduce(share(call, me, len(call)), Op::Sum);
        let tasks: Vec<_> = (0..20).map(start).map(|request| runtime.spawn(request)).collect();
        for (call, task) in tasks.into_iter().enumerate().rev() {
            assert_summed(call, len(call), &block_on(task).unwrap().unwrap());
        }
    });
}

#[test]
fn a_future_wakes_the_executor_that_polled_it_last() {
    with_a_gate(|mut world, gate| {
        let (me, late) = (world.rank(), world.rank() != 0);
        if late {
            gate.pass();
            thread::sleep(BRIEF);
        }
        let mut request = world.start_all_reduce(share(0, me, 10), Op::Sum);
        if !late {
            assert!(pin!(&mut request).poll(&mut Context::from_waker(Waker::noop())).is_pending());
            gate.pass();
        }
        assert_summed(0, 10, &block_on(request).unwrap());
    });
}

#[test]
fn an_expired_wait_or_await_leaves_the_request_pending_and_the_group_usable() {
    with_a_gate(|mut world, gate| {
        let me = world.rank();
        let early = (me == 0).then(|| {
            world.set_timeout(BRIEF);
            let mut request = world.start_all_reduce(share(0, me, LARGE), Op::Sum);
            world.set_timeout(LIMIT);
            for _ in 0..2 {
                assert_error(&request.wait().unwrap_err(), ErrorKind::Timeout, &["all_reduce"]);
                let error = block_on(&mut request).unwrap_err();
                assert_error(&error, ErrorKind::Timeout, &["all_reduce"]);
            }
            assert!(request.test().unwrap().is_none() && request.reclaim().is_none());
            request
        });
        gate.pass();
        let mut greeting = [usize::MAX];
        world.send_recv(&[me], (me + 1) % RANKS, &mut greeting, tenon::Source::Any, 0).unwrap();
        assert_eq!((greeting[0] + 1) % RANKS, me);

        let start = || world.start_all_reduce(share(0, me, LARGE), Op::Sum);
        assert_summed(0, LARGE, &early.unwrap_or_else(start).wait_timeout(LIMIT).unwrap());
        world.barrier().unwrap();
    });
}

/// A buffer whose owner can see, by the count of references, whether it has been freed.
struct Watched {
    data: Vec<u32>,
    _alive: Arc<()>,
}

impl AsMut<[u32]> for Watched {
    fn as_mut(&mut self) -> &mut [u32] {
        &mut self.data
    }
}

#[test]
fn a_dropped_or_forgotten_request_runs_on_and_keeps_its_buffer_meanwhile() {
    with_a_gate(|mut world, gate| {
        for (call, forgets) in [false, true].into_iter().enumerate() {
            let (mut data, alive) = (share(call, world.rank(), LARGE), Arc::new(()));
            if world.rank() == 0 {
                let buffer = Watched { data, _alive: alive.clone() };
                let request = world.start_all_reduce(buffer, Op::Sum);
                (if forgets { mem::forget } else { drop })(request);
                assert_eq!(Arc::strong_count(&alive), 2, "the buffer was freed in flight");
                gate.pass();
                until(|| forgets || Arc::strong_count(&alive) == 1, nap);
            } else {
                gate.pass();
                world.all_reduce(&mut data, Op::Sum).unwrap();
                assert_summed(call, LARGE, &data);
            }
            gate.pass();
            world.barrier().unwrap();
        }
    });
}

#[test]
fn a_scope_completes_operations_whose_requests_were_dropped_or_forgotten() {
    on_every_wire(RANKS, |mut world| {
        let [mut dropped, mut forgotten] = [0, 1].map(|call| share(call, world.rank(), LARGE));
        let owned = share(2, world.rank(), LARGE);
        let kept = world.rank() == 0;
        let outcome = world.scope(|scope| {
            drop(scope.start(Operation::all_reduce(&mut dropped, Op::Sum)));
            mem::forget(scope.start(Operation::all_reduce(&mut forgotten, Op::Sum)));
            // The other ranks' requests own their buffers when they are dropped.
            let mut request = scope.start(Operation::all_reduce(owned, Op::Sum));
            if kept {
                assert_summed(2, LARGE, &request.wait()?);
            }
            Ok(())
        });
        outcome.unwrap();
        assert_summed(0, LARGE, &dropped);
        assert_summed(1, LARGE, &forgotten);
    });
}

#[test]
fn a_failed_request_gives_its_buffers_back_once() {
    with_a_gate(|mut world, gate| {
        if world.rank() == 0 {
            gate.pass();
            return world.abort("out of memory");
        }
        let (input, output) = (share(0, world.rank(), LARGE), vec![0; LARGE]);
        let address = output.as_ptr();
        let mut request = world.start(Operation::all_reduce(output, Op::Sum).input(input));
        assert!(request.reclaim().is_none(), "the buffers are in use");
        gate.pass();
        for _ in 0..2 {
            assert_error(&request.wait().unwrap_err(), ErrorKind::Aborted, &["out of memory"]);
        }
        let buffers = request.reclaim().unwrap();
        assert!(buffers.input == share(0, world.rank(), LARGE));
        assert_eq!(buffers.output.as_ptr(), address);
        assert!(request.reclaim().is_none());
    });
}

#[test]
fn a_failed_scoped_request_gives_its_buffers_back_once() {
    with_a_gate(|mut world, gate| {
        if world.rank() == 0 {
            gate.pass();
            return world.abort("out of memory");
        }
        let mut data = share(0, world.rank(), LARGE);
        let outcome = world.scope(|scope| {
            let mut request = scope.start(Operation::all_reduce(&mut data, Op::Sum));
            assert!(request.reclaim().is_none(), "the buffer is in use");
            gate.pass();
            assert_error(&request.wait().unwrap_err(), ErrorKind::Aborted, &["out of memory"]);
            assert_error(&request.test().unwrap_err(), ErrorKind::Aborted, &["out of memory"]);
            Ok([(); 2].map(|()| request.reclaim().map(|data| data.len())))
        });
        assert_eq!(outcome.unwrap(), [Some(LARGE), None]);
    });
}

/// Rank 0 starts an allreduce in a scope that `leave` then ends, and `check` is shown how.
fn peers_outlive_a_scope_ended_by(
    leave: fn() -> tenon::Result<()>,
    check: fn(thread::Result<tenon::Result<()>>),
) {
    with_a_gate(|mut world, gate| {
        let mut data = share(0, world.rank(), LARGE);
        // The last rank never joins in, so that the operation cannot complete first.
        match world.rank() {
            0 => check(catch_unwind(AssertUnwindSafe(|| {
                world.scope(|scope| {
                    mem::forget(scope.start(Operation::all_reduce(&mut data, Op::Sum)));
                    thread::sleep(BRIEF);
                    leave()
                })
            }))),
            1 => {
                let error = world.all_reduce(&mut data, Op::Sum).unwrap_err();
                assert_error(&error, ErrorKind::Aborted, &["rank 0"]);
            }
            // Until it has heard of the failure, its barrier would be a call that differs.
            _ => {
                let error = world.recv(&mut [0u8], 0, 0).unwrap_err();
                assert_error(&error, ErrorKind::Aborted, &["rank 0"]);
            }
        }
        data.fill(7);
        gate.pass();
        let error = world.barrier().unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Aborted, &[0][..]), "{error}");
        gate.pass();
        assert!(data.iter().all(|&element| element == 7), "a buffer was written after its call");
    });
}

#[test]
fn an_error_inside_a_scope_gives_peers_an_error() {
    peers_outlive_a_scope_ended_by(
        || Err(Error::new(ErrorKind::InvalidArgument, "a bad batch")),
        |ended| assert_eq!(ended.unwrap().unwrap_err().to_string(), "a bad batch"),
    );
}

#[test]
fn a_panic_inside_a_scope_gives_peers_an_error() {
    peers_outlive_a_scope_ended_by(
        || panic!("a bad batch"),
        |ended| assert_eq!(ended.unwrap_err().downcast_ref(), Some(&"a bad batch")),
    );
}

#[test]
fn a_subscriber_that_panics_leaves_no_borrowed_buffer_in_the_engine() {
    let mut world = tenon::connect(tenon::Config::new().rank(0).size(1)).unwrap();
    let logged = Arc::new(AtomicUsize::new(0));
    let counter = logged.clone();
    let broken = move || -> std::io::Sink { panic!("line {}", counter.fetch_add(1, SeqCst)) };
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
    let (mut buffer, stop) = (share(0, 0, LARGE), Error::new(ErrorKind::Aborted, "stop"));
    let ended = tracing::subscriber::with_default(subscriber.with_writer(broken).finish(), || {
        world.scope(|scope| {
            scope.start(Operation::send(&buffer, 0));
            Err::<(), _>(stop)
        })
    });
    assert_error(&ended.unwrap_err(), ErrorKind::Aborted, &["stop"]);
    assert_eq!(logged.load(SeqCst), 1);
    assert_error(&world.recv(&mut buffer, 0, 0).unwrap_err(), ErrorKind::Aborted, &["half way"]);
}
