//! Events between streams, threads and captures, in the cases that HIP 6 does not handle by itself.

#[path = "../../tests/common/mod.rs"]
mod common;
mod stand_in;

use std::ffi::c_void;
use std::sync::Barrier;
use std::thread;

use common::assert_error;
use tenon::ErrorKind::InvalidArgument;
use tenon::Result;
use tenon_gpu_kernels::ext::{clear, is_done};
use tenon_gpu_kernels::runtime::Event;
use tenon_gpu_kernels::{Gpu, Stream};

fn streams<const N: usize>() -> ([Stream; N], Event) {
    let gpu = Gpu::open(0).unwrap();
    ([(); N].map(|()| gpu.stream().unwrap()), Event::new(&gpu).unwrap())
}

fn order(event: &Event, earlier: &Stream, later: &Stream) -> Result<()> {
    event.record(earlier).and_then(|()| event.block(later))
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask hip`"]
fn an_event_outlives_the_thread_on_whose_default_stream_it_was_recorded() {
    let ([stream], event) = streams();
    let mut bytes = stream.upload(&vec![1u8; 1 << 20]).unwrap();
    let own = stream.gpu().per_thread_stream();
    let work = || clear(&own, &mut bytes).and_then(|()| event.record(&own));
    thread::scope(|scope| scope.spawn(work).join()).unwrap().unwrap();
    is_done(&event).unwrap();
    event.synchronize().unwrap();
    assert!(stream.download(&bytes).unwrap().iter().all(|&byte| byte == 0));
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask hip`"]
fn waiting_for_an_earlier_event_of_another_threads_default_stream_leaves_its_capture_intact() {
    let ([stream], event) = streams();
    let (own, barrier) = (stream.gpu().per_thread_stream(), Barrier::new(2));
    thread::scope(|scope| {
        let waiter = scope.spawn(|| {
            barrier.wait();
            let result = event.synchronize();
            barrier.wait();
            result
        });
        event.record(&own).unwrap();
        // SAFETY: it captures nothing.
        unsafe { own.capture(|| Ok([barrier.wait(), barrier.wait()])) }.unwrap();
        waiter.join().unwrap().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask hip`"]
fn forks_may_wait_for_each_other_and_their_event_serves_a_second_capture() {
    let ([origin, left, right], event) = streams();
    for value in [1u8, 2] {
        let first = origin.upload(&[value; 4096]).unwrap();
        let [mut second, mut third, mut last] = [(); 3].map(|()| origin.zeros(4096).unwrap());
        let body = || {
            order(&event, &origin, &left)?;
            left.copy(&mut second, &first)?;
            order(&event, &left, &right)?;
            right.copy(&mut third, &second)?;
            order(&event, &right, &left)?;
            left.copy(&mut last, &third)?;
            order(&event, &left, &origin)
        };
        // SAFETY: the buffers outlive the launch, which the download waits for.
        unsafe { origin.capture(body) }.unwrap().0.launch(&origin).unwrap();
        assert_eq!(origin.download(&last).unwrap(), [value; 4096]);
    }
}

#[test]
#[ignore = "needs an AMD GPU or the stand-in; run `cargo xtask hip`"]
fn for_amd_streams_work_again_after_a_capture_that_was_spoiled_or_not_joined() {
    let ([origin, fork], event) = streams();
    let mut bytes = origin.zeros::<u8>(8).unwrap();
    let wait = stand_in::symbol(c"hipStreamSynchronize");
    // SAFETY: that is the function's type.
    let wait: unsafe extern "C" fn(*mut c_void) -> i32 =
        unsafe { std::mem::transmute(wait.unwrap()) };
    for (spoils, cause) in [(true, "spoiled the capture"), (false, "must join a capture")] {
        let body = || {
            order(&event, &origin, &fork)?;
            clear(&fork, &mut bytes)?;
            // SAFETY: the stream is live.
            assert!(!spoils || unsafe { wait(origin.as_raw()) } != 0);
            Ok(())
        };
        // SAFETY: no graph is made.
        assert_error(&unsafe { origin.capture(body) }.unwrap_err(), InvalidArgument, &[cause]);
        for stream in [&origin, &fork] {
            assert_eq!(stream.download(&stream.upload(&[7u8]).unwrap()).unwrap(), [7]);
        }
    }
}

#[test]
#[ignore = "needs an AMD GPU or the stand-in; run `cargo xtask hip`"]
fn for_amd_following_the_earlier_work_of_a_captured_stream_is_refused_until_the_capture_ends() {
    let ([captured, eager], event) = streams();
    event.record(&captured).unwrap();
    // SAFETY: it captures nothing.
    let (_, refusal) = unsafe { captured.capture(|| Ok(event.block(&eager))) }.unwrap();
    assert_error(&refusal.unwrap_err(), InvalidArgument, &["now being captured", "after that"]);
    event.block(&eager).unwrap();
}
