//! Default streams, the one queue, frees, contexts, pinned memory and counters.

use std::collections::HashSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use crate::driver::{
    Kernels, LEGACY, PER_THREAD, alone, becomes, give_time, new_event, new_stream,
    on_another_thread, use_gpu, words,
};
use crate::stand_in::{Counters, ONE_QUEUE};

/// Whether work on `second` waits for a kernel that was queued on `first` before it.
fn is_held_up(kernels: &Kernels, first: u64, second: u64) -> bool {
    let [gate, log] = words();
    kernels.hold(first, gate);
    kernels.append(second, log, 1);
    give_time();
    let is_held_up = log.load(SeqCst) == 0;
    gate.store(1, SeqCst);
    call!(cuCtxSynchronize());
    assert_eq!(log.load(SeqCst), 1);
    is_held_up
}

/// Checks that what `append` queues runs while a kernel waits on `first`.
fn assert_overtakes(kernels: &Kernels, first: u64, append: impl FnOnce(&AtomicU64)) {
    let [gate, log] = words();
    kernels.hold(first, gate);
    append(log);
    assert!(becomes(log, 1));
    gate.store(1, SeqCst);
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_only_blocking_streams_synchronise_with_the_legacy_one() {
    alone(&[], || {
        let (kernels, blocking, free) = (Kernels::load(), get!(cuStreamCreate(0)), new_stream());
        for (first, second) in
            [(0, LEGACY), (0, blocking), (blocking, 0), (LEGACY, PER_THREAD), (PER_THREAD, LEGACY)]
        {
            assert!(is_held_up(&kernels, first, second));
        }
        for (first, second) in [(LEGACY, free), (free, LEGACY), (blocking, PER_THREAD)] {
            assert_overtakes(&kernels, first, |log| kernels.append(second, log, 1));
        }
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_each_thread_has_a_default_stream_and_each_stream_an_id() {
    fn id_of(stream: u64) -> u64 {
        let mut id = 0u64;
        call!(cuStreamGetId(stream, &raw mut id));
        id
    }
    alone(&[], || {
        let kernels = Kernels::load();
        assert_overtakes(&kernels, PER_THREAD, |log| {
            on_another_thread(|| kernels.append(PER_THREAD, log, 1));
        });
        let (gone, others) = (new_stream(), on_another_thread(|| id_of(PER_THREAD)));
        let mut ids = HashSet::from([id_of(0), id_of(PER_THREAD), others]);
        assert!(ids.len() == 3 && !ids.insert(id_of(LEGACY)) && ids.insert(id_of(gone)));
        call!(cuStreamDestroy_v2(gone));
        assert!(ids.insert(id_of(new_stream())));
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_one_queue_holds_up_every_stream_of_its_context_and_no_other() {
    alone(&[ONE_QUEUE], || {
        let (kernels, first) = (Kernels::load(), new_stream());
        assert!(is_held_up(&kernels, first, new_stream()) && is_held_up(&kernels, first, LEGACY));
        assert_overtakes(&kernels, first, |log| {
            use_gpu(1);
            Kernels::load().append(new_stream(), log, 1);
        });
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_a_free_waits_for_its_gpu_and_for_those_with_peer_access() {
    alone(&[], || {
        // Frees memory of one GPU while a kernel spins on GPU 0.
        let kernels = Kernels::load();
        let free_during_a_kernel = |ordinal| {
            let ([gate], stream) = (words(), new_stream());
            kernels.hold(stream, gate);
            let free = thread::spawn(move || {
                use_gpu(ordinal);
                call!(cuMemFree_v2(get!(cuMemAlloc_v2(64))));
            });
            (gate, free)
        };
        let assert_waits = |ordinal| {
            let (gate, free) = free_during_a_kernel(ordinal);
            give_time();
            assert!(!free.is_finished());
            gate.store(1, SeqCst);
            free.join().unwrap();
        };
        assert_waits(0);
        let (gate, free) = free_during_a_kernel(1);
        free.join().unwrap();
        gate.store(1, SeqCst);

        let peer = get!(cuDevicePrimaryCtxRetain(1));
        call!(cuCtxEnablePeerAccess(peer, 0));
        assert_eq!(status!(cuCtxEnablePeerAccess(peer, 0)), "PEER_ACCESS_ALREADY_ENABLED");
        assert_waits(1);
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_contexts_are_pushed_and_popped() {
    alone(&[], || {
        let [first, second] = [0, 1].map(|ordinal| get!(cuDevicePrimaryCtxRetain(ordinal)));
        call!(cuCtxPushCurrent_v2(second));
        assert_eq!(get!(cuCtxGetDevice()), 1);
        assert_eq!([get!(cuCtxPopCurrent_v2()), get!(cuCtxPopCurrent_v2())], [second, first]);
        assert_eq!(status!(cuCtxPopCurrent_v2(0)), "INVALID_CONTEXT");
        assert_eq!(status!(cuCtxSynchronize()), "INVALID_CONTEXT");
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_static_shared_memory_lowers_the_limit_on_dynamic() {
    const MOST_THREADS: u64 = 0;
    const STATIC: u64 = 1;
    const DYNAMIC: u64 = 8;
    alone(&[], || {
        let kernels = Kernels::load();
        let [plain, other] = [c"append_digit", c"use_static_shared"].map(|it| kernels.function(it));
        assert_eq!(get!(cuFuncGetAttribute(MOST_THREADS, plain)), 512);
        assert_eq!([plain, other].map(|it| get!(cuFuncGetAttribute(STATIC, it))), [0, 100]);
        call!(cuFuncSetAttribute(plain, DYNAMIC, 227 << 10));
        assert_eq!(status!(cuFuncSetAttribute(other, DYNAMIC, 227 << 10)), "INVALID_VALUE");
        call!(cuFuncSetAttribute(other, DYNAMIC, (227 << 10) - 100));
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_pinned_memory_has_a_device_and_is_copied_and_filled_in_stream_order() {
    const DEVICE_ORDINAL: u64 = 9;
    alone(&[], || {
        use_gpu(1);
        let ([gate, from, to], device, stream) = (words(), get!(cuMemAlloc_v2(8)), new_stream());
        assert_eq!(get!(cuPointerGetAttribute(DEVICE_ORDINAL, to.as_ptr())), 1);
        Kernels::load().hold(stream, gate);
        call!(cuMemsetD8Async(from.as_ptr(), 7, 1, stream));
        call!(cuMemcpyAsync(device, from.as_ptr(), 8, stream));
        call!(cuMemcpyAsync(to.as_ptr(), device, 8, stream));
        assert_eq!([from, to].map(|word| word.load(SeqCst)), [0, 0]);
        gate.store(1, SeqCst);
        assert!(becomes(to, 7));
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_calls_are_counted_for_the_process_and_for_the_thread() {
    alone(&[], || {
        let ([word], stream, event) = (words(), new_stream(), new_event());
        let counted = Counters::on_this_thread(|| {
            let memory = get!(cuMemAlloc_v2(8));
            Kernels::load().append(stream, word, 1);
            call!(cuMemsetD8Async(memory, 0, 8, stream));
            call!(cuStreamSynchronize(stream));
            call!(cuMemcpyDtoH_v2(word.as_ptr(), memory, 8));
            call!(cuEventQuery(event));
            call!(cuMemFree_v2(memory));
        });
        let due = Counters {
            calls: counted.calls.max(9),
            launches: 1,
            graph_launches: 0,
            synchronizations: 2,
            queries: 1,
            allocations: 1,
            frees: 1,
            copies: 1,
            fills: 1,
            module_loads: 1,
        };
        assert_eq!(counted, due);
        let elsewhere = || on_another_thread(|| call!(cuCtxSynchronize()));
        assert_eq!(Counters::during(elsewhere).synchronizations, 1);
        assert_eq!(Counters::on_this_thread(elsewhere), Counters::default());
    });
}
