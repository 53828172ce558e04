//! Stream capture and graphs, after "Creating a Graph Using Stream Capture" in CUDA's programming
//! guide, and the reference for `cuThreadExchangeStreamCaptureMode`.

use std::sync::atomic::Ordering::SeqCst;

use crate::driver::{
    Kernels, LEGACY, PER_THREAD, SUCCESS, alone, becomes, give_time, new_event, new_stream,
    on_another_thread, words,
};
use crate::stand_in::Counters;

const GLOBAL: u32 = 0;
const THREAD_LOCAL: u32 = 1;
const RELAXED: u32 = 2;

const UNSUPPORTED: &str = "STREAM_CAPTURE_UNSUPPORTED";
const INVALIDATED: &str = "STREAM_CAPTURE_INVALIDATED";
const IMPLICIT: &str = "STREAM_CAPTURE_IMPLICIT";

/// The statuses of `body` and of the end of the capture around it.
fn captured(stream: u64, mode: u32, body: impl FnOnce() -> &'static str) -> [&'static str; 2] {
    call!(cuStreamBeginCapture_v2(stream, mode));
    let (status, mut graph) = (body(), 0u64);
    let end = status!(cuStreamEndCapture(stream, &raw mut graph));
    assert_eq!(graph != 0, end == SUCCESS);
    [status, end]
}

/// An executable graph of what `body` queues.
fn graph_of(stream: u64, body: impl FnOnce()) -> u64 {
    let mut graph = 0u64;
    call!(cuStreamBeginCapture_v2(stream, GLOBAL));
    body();
    call!(cuStreamEndCapture(stream, &raw mut graph));
    let executable = get!(cuGraphInstantiateWithFlags(graph, 0));
    call!(cuGraphDestroy(graph));
    executable
}

/// Makes `later` wait for what has been queued on `earlier`.
fn order(earlier: u64, later: u64) -> &'static str {
    let event = new_event();
    call!(cuEventRecord(event, earlier));
    status!(cuStreamWaitEvent(later, event, 0))
}

/// The stream's status, which is 0, 1 or 2 for no capture, a capture or a spoiled one, and its id.
fn capture_info(stream: u64) -> (u32, u64) {
    let (mut status, mut same, mut id) = (9, 9, 0);
    call!(cuStreamGetCaptureInfo_v2(stream, &raw mut status, &raw mut id, 0, 0, 0));
    call!(cuStreamIsCapturing(stream, &raw mut same));
    assert_eq!(status, same);
    (status, id)
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_a_graph_keeps_parameters_and_addresses_and_runs_only_when_launched() {
    alone(&[], || {
        let (kernels, [log, copy], device) = (Kernels::load(), words(), get!(cuMemAlloc_v2(8)));
        let (mut parameters, mut pageable) = ([log.as_ptr() as u64, 0, 0, 0], 5u64);
        let pageable = &raw mut pageable;
        let graph = graph_of(PER_THREAD, || {
            for digit in [1, 2] {
                parameters[1] = digit;
                assert_eq!(
                    kernels.launch(c"append_digit", [1, 1], PER_THREAD, &parameters),
                    SUCCESS
                );
            }
            call!(cuMemcpyAsync(device, pageable, 8, PER_THREAD));
            call!(cuMemcpyAsync(copy.as_ptr(), device, 8, PER_THREAD));
        });
        call!(cuCtxSynchronize());
        assert_eq!(log.load(SeqCst), 0);
        // SAFETY: it points to a local, and no copy of it has been launched.
        unsafe { *pageable = 6 };
        let counted = Counters::during(|| (0..2).for_each(|_| call!(cuGraphLaunch(graph, LEGACY))));
        call!(cuGraphExecDestroy(graph));
        call!(cuCtxSynchronize());
        assert_eq!([log, copy].map(|word| word.load(SeqCst)), [1212, 6]);
        assert_eq!((counted.graph_launches, counted.launches), (2, 0));
        assert_eq!(status!(cuGraphLaunch(graph, LEGACY)), "INVALID_VALUE");
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_branches_overlap_and_launches_of_one_graph_do_not() {
    alone(&[], || {
        let (kernels, [gate, log]) = (Kernels::load(), words());
        let (stream, branch) = (new_stream(), new_stream());
        let graph = graph_of(stream, || {
            kernels.append(stream, log, 1);
            assert_eq!(order(stream, branch), SUCCESS);
            assert_eq!(capture_info(branch), capture_info(stream));
            kernels.hold(branch, gate);
            kernels.append(branch, log, 3);
            kernels.append(stream, log, 2);
            assert_eq!(order(branch, stream), SUCCESS);
            kernels.append(stream, log, 4);
        });
        assert_eq!(capture_info(branch).0, 0);
        (0..2).for_each(|_| call!(cuGraphLaunch(graph, new_stream())));
        assert!(becomes(log, 12));
        give_time();
        assert_eq!(log.load(SeqCst), 12);
        gate.store(1, SeqCst);
        call!(cuCtxSynchronize());
        assert!(log.load(SeqCst).to_string().starts_with("12341"));
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_no_mode_lets_the_host_ask_after_captured_work() {
    alone(&[], || {
        let (stream, event) = (new_stream(), new_event());
        let graph = graph_of(stream, || ());
        let recorded = || {
            call!(cuEventRecord(event, stream));
            event
        };
        let mistakes: [(&(dyn Fn() -> &'static str + Sync), _); 6] = [
            (&|| status!(cuStreamSynchronize(stream)), UNSUPPORTED),
            (&|| status!(cuStreamQuery(stream)), UNSUPPORTED),
            (&|| status!(cuCtxSynchronize()), UNSUPPORTED),
            (&|| status!(cuGraphLaunch(graph, stream)), UNSUPPORTED),
            (&|| status!(cuEventSynchronize(recorded())), "CAPTURED_EVENT"),
            (&|| status!(cuEventQuery(recorded())), "CAPTURED_EVENT"),
        ];
        for mode in [GLOBAL, THREAD_LOCAL, RELAXED] {
            for (mistake, error) in mistakes {
                assert_eq!(captured(stream, mode, mistake), [error, INVALIDATED]);
                assert_eq!(
                    captured(stream, mode, || on_another_thread(mistake)),
                    [error, INVALIDATED]
                );
            }
        }
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_a_spoiled_capture_takes_no_work_until_it_has_ended() {
    alone(&[], || {
        let (stream, [word]) = (new_stream(), words());
        let fill = || status!(cuMemsetD8Async(word.as_ptr(), 1, 1, stream));
        let statuses = captured(stream, GLOBAL, || {
            assert_eq!((capture_info(stream).0, fill()), (1, SUCCESS));
            assert_eq!(status!(cuStreamQuery(stream)), UNSUPPORTED);
            assert_eq!(capture_info(stream).0, 2);
            fill()
        });
        assert_eq!(statuses, [INVALIDATED; 2]);
        call!(cuStreamSynchronize(stream));
        assert_eq!((word.load(SeqCst), fill()), (0, SUCCESS));
        assert!(becomes(word, 1));
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_the_modes_of_the_capture_and_of_the_thread_decide_on_unsafe_calls() {
    alone(&[], || {
        let (stream, other, event) = (new_stream(), new_stream(), new_event());
        // Each takes device memory and pinned memory, which it may free.
        let calls: [&(dyn Fn([u64; 2]) -> &'static str + Sync); 8] = [
            &|mut answer| status!(cuMemAlloc_v2(&raw mut answer, 8)),
            &|mut answer| status!(cuMemHostAlloc(&raw mut answer, 8, 0)),
            &|[device, _]| status!(cuMemFree_v2(device)),
            &|[_, pinned]| status!(cuMemFreeHost(pinned)),
            &|_| status!(cuStreamSynchronize(other)),
            &|_| status!(cuStreamQuery(other)),
            &|_| status!(cuEventSynchronize(event)),
            &|_| status!(cuEventQuery(event)),
        ];
        // The capture's mode and the thread's, and whether its own thread and another are refused.
        for (capture, thread, refused) in [
            (GLOBAL, GLOBAL, [true, true]),
            (GLOBAL, THREAD_LOCAL, [true, false]),
            (GLOBAL, RELAXED, [false, false]),
            (THREAD_LOCAL, GLOBAL, [true, false]),
            (THREAD_LOCAL, THREAD_LOCAL, [true, false]),
            (THREAD_LOCAL, RELAXED, [false, false]),
            (RELAXED, GLOBAL, [false, false]),
            (RELAXED, THREAD_LOCAL, [false, false]),
        ] {
            for call in calls {
                let in_mode = || {
                    let memory = [get!(cuMemAlloc_v2(8)), get!(cuMemHostAlloc(8, 0))];
                    move || {
                        let mut mode = thread;
                        call!(cuThreadExchangeStreamCaptureMode(&raw mut mode));
                        let status = call(memory);
                        call!(cuThreadExchangeStreamCaptureMode(&raw mut mode));
                        status
                    }
                };
                let (here, there) = (in_mode(), in_mode());
                let statuses = [
                    captured(stream, capture, here),
                    captured(stream, capture, || on_another_thread(there)),
                ];
                let due =
                    refused.map(|it| if it { [UNSUPPORTED, INVALIDATED] } else { [SUCCESS; 2] });
                assert_eq!(statuses, due, "capture mode {capture}, thread mode {thread}");
            }
        }
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_the_legacy_stream_is_never_captured_nor_waits_for_a_capture() {
    alone(&[], || {
        let ([word], free) = (words(), new_stream());
        let fill = || status!(cuMemsetD8Async(word.as_ptr(), 1, 1, LEGACY));
        let ask = || status!(cuStreamIsCapturing(LEGACY, word.as_ptr()));
        assert_eq!(status!(cuStreamBeginCapture_v2(LEGACY, RELAXED)), UNSUPPORTED);
        for blocking in [get!(cuStreamCreate(0)), PER_THREAD] {
            assert_eq!(captured(blocking, RELAXED, ask), [IMPLICIT, SUCCESS]);
            assert_eq!(captured(blocking, RELAXED, fill), [IMPLICIT, INVALIDATED]);
        }
        assert_eq!(captured(free, GLOBAL, fill), [SUCCESS; 2]);
        assert_eq!(captured(free, GLOBAL, || order(free, LEGACY)), [IMPLICIT, INVALIDATED]);
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_events_cross_the_edge_of_a_capture_only_as_external_ones() {
    const EXTERNAL: u64 = 1;
    alone(&[], || {
        let (kernels, [gate, log]) = (Kernels::load(), words());
        let ([stream, other], [before, after]) =
            ([(); 2].map(|()| new_stream()), [(); 2].map(|()| new_event()));
        let isolated = captured(stream, RELAXED, || order(other, stream));
        assert_eq!(isolated, ["STREAM_CAPTURE_ISOLATION", INVALIDATED]);
        let merged = captured(stream, RELAXED, || {
            let [status, end] = captured(other, RELAXED, || order(other, stream));
            assert_eq!(end, INVALIDATED);
            status
        });
        assert_eq!(merged, ["STREAM_CAPTURE_MERGE", INVALIDATED]);
        graph_of(stream, || call!(cuEventRecord(after, stream)));
        assert_eq!(status!(cuEventQuery(after)), "CAPTURED_EVENT");
        assert_eq!(status!(cuStreamWaitEvent(other, after, 0)), "INVALID_VALUE");

        let graph = graph_of(stream, || {
            call!(cuStreamWaitEvent(stream, before, EXTERNAL));
            kernels.append(stream, log, 1);
            call!(cuEventRecordWithFlags(after, stream, EXTERNAL));
        });
        kernels.hold(other, gate);
        call!(cuEventRecord(before, other));
        call!(cuGraphLaunch(graph, stream));
        give_time();
        assert_eq!((status!(cuEventQuery(after)), log.load(SeqCst)), ("NOT_READY", 0));
        gate.store(1, SeqCst);
        call!(cuEventSynchronize(after));
        assert_eq!(log.load(SeqCst), 1);
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_a_capture_ends_joined_on_its_own_stream_and_thread() {
    alone(&[], || {
        let (stream, branch, [word]) = (new_stream(), new_stream(), words());
        let end = |stream: u64| status!(cuStreamEndCapture(stream, word.as_ptr()));
        let forked = |then: &dyn Fn() -> &'static str| {
            captured(stream, GLOBAL, || {
                assert_eq!(order(stream, branch), SUCCESS);
                then()
            })
        };
        let unjoined = forked(&|| status!(cuMemsetD8Async(word.as_ptr(), 1, 1, branch)));
        assert_eq!(unjoined, [SUCCESS, "STREAM_CAPTURE_UNJOINED"]);
        assert_eq!(forked(&|| end(branch)), ["STREAM_CAPTURE_UNMATCHED", INVALIDATED]);
        let again = forked(&|| status!(cuStreamBeginCapture_v2(branch, GLOBAL)));
        assert_eq!((again, end(stream)), (["ILLEGAL_STATE", SUCCESS], "ILLEGAL_STATE"));
        for (mode, due) in [(THREAD_LOCAL, "STREAM_CAPTURE_WRONG_THREAD"), (RELAXED, SUCCESS)] {
            call!(cuStreamBeginCapture_v2(stream, mode));
            assert_eq!(on_another_thread(|| end(stream)), due);
        }
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_a_graph_that_outlives_its_memory_faults() {
    alone(&[], || {
        let (stream, memory) = (new_stream(), get!(cuMemAlloc_v2(8)));
        let graph = graph_of(stream, || call!(cuMemsetD8Async(memory, 0, 8, stream)));
        call!(cuMemFree_v2(memory));
        call!(cuGraphLaunch(graph, stream));
        assert_eq!(status!(cuStreamSynchronize(stream)), "ILLEGAL_ADDRESS");
    });
}
